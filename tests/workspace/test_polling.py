"""Polls of sources and inboxes, in this process."""

import os
import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pandas as pd
import pytest
from assertions import raises_input_error
from console_fixtures import RIVER, SINGLE, get_station_id, set_replay_time, wait_until

from floodfan.domain import staleness
from floodfan.operations import ingestion
from floodfan.utils.messages import Message
from floodfan.workspace import alerts, cycle_status, observations, poller, polling, sources, stations
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.polling import SettleTracker
from floodfan.workspace.store import Workspace

STEP = timedelta(hours=3)


@pytest.fixture
def creek(workspace):
    return stations.get_station(workspace, get_station_id(workspace, SINGLE))


@pytest.fixture
def inbox(workspace, creek):
    directory = sources.get_inbox_directory(workspace, creek)
    directory.mkdir(parents=True)
    return directory


@pytest.fixture
def write_flow(system_flood_time):
    """Write a table that revises the latest flow."""

    def write_table(path, flow_m3s):
        path.write_text(f"time,flow_m3s\n{system_flood_time},{flow_m3s}\n", "utf-8")
        return path

    return write_table


@pytest.fixture
def delivered_sources(monkeypatch):
    """The sources that polls deliver, which are recorded and not stored."""
    recorded = []
    monkeypatch.setattr(polling, "deliver_observations", lambda _, __, source: recorded.append(source))
    return recorded


def get_latest_flow(workspace, station):
    return observations.list_observations(workspace, station.id).series["flow_m3s"][-1]


def get_status(workspace, station):
    return next(status for status in cycle_status.get_cycle_status(workspace).stations if status.id == station.id)


def poll_source(workspace, station):
    assert polling.poll_source(workspace, station, SettleTracker(0))


def poll_inbox(workspace, station):
    assert polling.poll_inbox(workspace, station, SettleTracker(0))


def test_poll_delivers_file_and_requests_cycle(workspace, creek, write_flow, tmp_path):
    sources.set_source(workspace, "test", creek.basin_id, write_flow(tmp_path / "creek.csv", 77))
    poll_source(workspace, creek)
    assert get_latest_flow(workspace, creek) == 77
    status = get_status(workspace, creek)
    assert (status.source_name, status.is_poll_due, status.is_cycle_due) == ("creek.csv", False, True)


def test_file_is_read_only_when_changed_and_settled(workspace, creek, write_flow, tmp_path, delivered_sources):
    path = write_flow(tmp_path / "creek.csv", 77)
    sources.set_source(workspace, "test", creek.basin_id, path)
    poll_source(workspace, creek)
    poll_source(workspace, creek)
    assert delivered_sources == [path]
    write_flow(path, 7)
    assert not polling.poll_source(workspace, creek, SettleTracker(60))
    assert delivered_sources == [path]
    poll_source(workspace, creek)
    assert delivered_sources == [path, path]


def test_growing_file_restarts_settle_period(monkeypatch):
    tracker = SettleTracker(2)
    results = []
    for time_s, fingerprint in (0, "a"), (1, "a"), (3, "b"), (4, "b"), (5, "b"):
        monkeypatch.setattr(polling.time, "monotonic", lambda time_s=time_s: time_s)
        results.append(tracker.has_settled("file", fingerprint))
    assert results == [False, False, False, False, True]


def test_second_consecutive_failure_raises_one_alert(workspace, creek, write_flow, tmp_path):
    path = write_flow(tmp_path / "creek.csv", 77)
    sources.set_source(workspace, "test", creek.basin_id, path)
    path.unlink()
    alert_counts = []
    for _ in range(3):
        poll_source(workspace, creek)
        alerts.update_alerts(workspace)
        kinds = [alert.kind for alert in alerts.list_open_alerts(workspace, 100).alerts]
        alert_counts.append(kinds.count("source_failed"))
    assert alert_counts == [0, 1, 1]
    write_flow(path, 77)
    poll_source(workspace, creek)
    assert get_status(workspace, creek).source_error is None


def test_system_source_gives_each_station_its_config(workspace, system_path):
    dam = stations.get_station(workspace, get_station_id(workspace, "Dam"))
    assert sources.find_source_config(workspace, dam.id) is None
    sources.set_source(workspace, "test", dam.basin_id, system_path)
    assert [file.path for file in sources.find_source_config(workspace, dam.id).files] == [
        str(system_path.with_name("Dam.csv"))
    ]


def test_source_of_wrong_kind_is_refused(workspace, creek, system_path):
    with raises_input_error("systems.basin_required"):
        sources.set_source(workspace, "test", creek.basin_id, system_path)
    river = sources.get_basin_by_name(workspace, RIVER)
    with raises_input_error("systems.system_required"):
        sources.set_source(workspace, "test", river.id, system_path.with_name("Dam.csv"))
    assert workspace.fetch_all("SELECT * FROM sources") == []


def write_database_config(directory, url):
    path = directory / "basin.toml"
    path.write_text(f'[database]\nurl = "{url}"\nriver = "100"\nrain = "001"\n', "utf-8")
    return path


def test_database_is_read_from_before_last_successful_read(workspace, creek, tmp_path, delivered_sources):
    sources.set_source(workspace, "test", creek.basin_id, write_database_config(tmp_path, "bureau.db"))
    for time in "2002-02-10 09:00", "2002-02-10 12:00", "2002-03-20 12:00":
        set_replay_time(workspace, pd.Timestamp(time))
        poll_source(workspace, creek)
    assert [config.database.since for config in delivered_sources] == [
        "2002-01-11T08:00:01",
        "2002-02-07T08:00:01",
        "2002-01-11T08:00:01",  # covers the outage
    ]


def test_database_rows_are_delivered_and_its_address_is_not_stored(workspace, creek, tmp_path, system_flood_time):
    new_time = system_flood_time + STEP
    times = [str(time) for time in pd.date_range(system_flood_time, new_time, freq="h")[1:]]
    with closing(sqlite3.connect(tmp_path / "bureau_address.db")) as connection, connection:
        connection.execute("CREATE TABLE ST_RIVER_R (STCD, TM, Z, Q)")
        connection.execute("CREATE TABLE ST_PPTN_R (STCD, TM, DRP, INTV, DYP)")
        connection.executemany("INSERT INTO ST_RIVER_R VALUES ('100', ?, NULL, 88)", zip(times))
        connection.executemany("INSERT INTO ST_PPTN_R VALUES ('001', ?, 2, 1, NULL)", zip(times))
    sources.set_source(workspace, "test", creek.basin_id, write_database_config(tmp_path, "bureau_address.db"))
    set_replay_time(workspace, new_time)
    poll_source(workspace, creek)
    assert get_status(workspace, creek).source_error is None
    assert get_latest_flow(workspace, creek) == 88
    assert "bureau_address" not in "".join(workspace.connection.iterdump())


def test_password_in_url_reaches_neither_database_nor_log(workspace, creek, tmp_path, caplog):
    path = write_database_config(tmp_path, "sqlite://reader:secret_word@/bureau.db")
    sources.set_source(workspace, "test", creek.basin_id, path)
    poll_source(workspace, creek)
    expected = Message("database.password_in_url", variable="FLOODFAN_DB_PASSWORD")
    assert get_status(workspace, creek).source_error == LocalizedText.render(expected)
    assert "secret_word" not in "".join(workspace.connection.iterdump()) + caplog.text


def test_inbox_reads_good_files_in_order_beside_bad_ones(workspace, creek, inbox, write_flow):
    os.utime(write_flow(inbox / "z.csv", 70), (1, 1))
    write_flow(inbox / "a.csv", 71)
    (inbox / "b.xlsx").write_bytes(b"PK\x03\x04 truncated")
    write_database_config(inbox, "bureau.db")
    (inbox / "~$a.xlsx").write_bytes(b"lock")
    write_flow(inbox / "c.csv.part", 5)
    poll_inbox(workspace, creek)
    assert get_latest_flow(workspace, creek) == 71
    refused_files = get_status(workspace, creek).refused_files
    assert {file.name for file in refused_files} == {"b.xlsx", "basin.toml"}
    assert str(workspace.directory) not in "".join(file.error.en for file in refused_files)
    assert polling.list_inbox_changes(workspace, creek) == {}


@pytest.mark.skipif(os.name == "nt", reason="Windows allows neither * nor : in a name")
def test_inbox_file_reaches_no_other_file(workspace, creek, inbox, write_flow, tmp_path):
    os.utime(write_flow(inbox / "08:00.txt", 70), (1, 1))
    (inbox / "!link.tsv").symlink_to(write_flow(tmp_path / "outside.csv", 5))
    (inbox / "*.tsv").touch()
    (inbox / "netcdf.csv").write_bytes(b"\x89HDF\r\n\x1a\n")
    poll_inbox(workspace, creek)
    assert get_latest_flow(workspace, creek) == 70
    netcdf_path = f"./{sources.get_inbox_name(creek.id, creek.name)}/netcdf.csv"
    assert {file.name: file.error for file in get_status(workspace, creek).refused_files} == {
        "*.tsv": LocalizedText.render(Message("formats.path_not_confined")),
        "netcdf.csv": LocalizedText.render(Message("formats.netcdf_not_confined", path=netcdf_path)),
    }


def test_refused_file_is_reported_until_removed(workspace, creek, inbox):
    (inbox / "note.pdf").touch()
    poll_inbox(workspace, creek)
    alerts.update_alerts(workspace)
    assert "file_refused" in [alert.kind for alert in alerts.list_open_alerts(workspace, 100).alerts]
    cycle_status.request_run(workspace, "test", creek.basin_id)
    assert list(polling.list_inbox_changes(workspace, creek)) == ["note.pdf"]
    (inbox / "note.pdf").unlink()
    poll_inbox(workspace, creek)
    assert get_status(workspace, creek).refused_file_count == 0


def test_old_files_are_moved_out_of_inbox(workspace, creek, inbox, write_flow, delivered_sources, monkeypatch):
    for index in range(25):
        write_flow(inbox / f"{index}.csv", index)
    poll_inbox(workspace, creek)
    poll_inbox(workspace, creek)
    assert len(list(inbox.glob("*.csv"))) == 25
    later_time = staleness.get_clock_time() + timedelta(days=2)
    monkeypatch.setattr(staleness, "get_clock_time", lambda: later_time)
    poll_inbox(workspace, creek)
    poll_inbox(workspace, creek)
    assert len(list(inbox.glob("*.csv"))) == 20
    assert len(list(inbox.glob("read/*/*.csv"))) == 5
    assert len(delivered_sources) == 25
    assert workspace.fetch_one("SELECT count(*) FROM inbox_files")[0] == 20


def test_hanging_source_blocks_neither_other_stations_nor_its_archive(
    workspace, creek, inbox, write_flow, tmp_path, monkeypatch
):
    workspace.settings = workspace.settings.model_copy(update={"poll_timeout_s": 3})
    hanging_path = write_flow(tmp_path / "creek.csv", 77)
    sources.set_source(workspace, "test", creek.basin_id, hanging_path)
    release_event = threading.Event()
    read_observations = ingestion.read_observations

    def read_or_hang(source, *arguments):
        if source == hanging_path:
            write_flow(inbox / "creek.csv", 66)
            release_event.wait()
            raise TimeoutError
        return read_observations(source, *arguments)

    monkeypatch.setattr(ingestion, "read_observations", read_or_hang)
    monkeypatch.setattr(poller, "_INBOX_SCAN_INTERVAL_S", 0)
    station_poller = poller.Poller(workspace, settle_s=0)
    try:
        wait_until(lambda: station_poller.run_step() or station_poller.needs_restart)
        assert get_latest_flow(workspace, creek) == 66
        expected = LocalizedText.render(Message("schedule.poll_timed_out", limit_s=3))
        assert get_status(workspace, creek).source_error == expected
    finally:
        release_event.set()


def test_crash_of_poller_marks_only_what_it_was_reading(workspace, creek, system_path, monkeypatch):
    sources.set_source(workspace, "test", sources.get_basin_by_name(workspace, RIVER).id, system_path)
    dam = stations.get_station(workspace, get_station_id(workspace, "Dam"))

    def exit_process(*_):
        raise SystemExit

    monkeypatch.setattr(polling, "deliver_observations", exit_process)
    with pytest.raises(SystemExit):
        poll_source(workspace, dam)
    poller.record_poller_crash(workspace, Message("schedule.poll_crashed"))
    statuses = cycle_status.get_cycle_status(workspace).stations
    assert [status.name for status in statuses if status.source_error] == ["Dam"]


def test_error_of_a_source_outside_the_workspace_names_no_directory(workspace, creek, tmp_path, write_flow):
    (directory := tmp_path / "private share").mkdir()
    sources.set_source(workspace, "test", creek.basin_id, write_flow(directory / "latest.csv", 70))
    (directory / "latest.csv").unlink()
    poll_source(workspace, creek)
    expected = Message("schedule.source_missing", path="latest.csv")
    assert get_status(workspace, creek).source_error == LocalizedText.render(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"D:\水情 数据\a.csv", "a.csv"),
        (r"\\server\share\rwdb.sqlite", "rwdb.sqlite"),
        ("cannot open '/srv/my data/a.csv' now", "cannot open 'a.csv' now"),
        ("80mm/24h in m3/s", "80mm/24h in m3/s"),
    ],
)
def test_only_directories_are_hidden(tmp_path, text, expected):
    assert Workspace(tmp_path, create=True).hide_directory(Message.from_text(text)) == Message.from_text(expected)
