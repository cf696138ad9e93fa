import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error

from floodfan import Archive
from floodfan.operations.archive import ArchiveTables


@pytest.fixture
def format_1_sample(stored_scheme_directory):
    return stored_scheme_directory.parent / "archive.db"


@pytest.fixture
def format_1_archive(format_1_sample, archive_path):
    shutil.copy(format_1_sample, archive_path)
    return Archive(archive_path)


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def test_deletion_survives_redelivery_and_can_be_undone(
    stored_scheme, recent, archive, deliver, replace_values, assert_same_members
):
    deletion = archive.delete("flow_m3s", start=recent.index[-2], until=recent.index[-1])
    assert deletion.observation_count == 2
    forecast = deliver(recent[-5:])
    assert_same_members(forecast, stored_scheme.forecast(replace_values(recent, [-2, -1], "flow_m3s", np.nan)))
    assert "operations.observations_still_deleted" in list_codes(forecast.history.input_notes)
    archive.undo(deletion.number)
    assert_same_members(deliver(recent[["rain_mm"]][-1:]), stored_scheme.forecast(recent))


def test_deletion_within_fitted_record_takes_effect(
    stored_scheme, river, archive_path, deliver, replace_values, assert_same_members
):
    table = river[:810]
    deliver(table)
    Archive(archive_path).delete("rain_mm", start=table.index[795])
    assert_same_members(deliver(table[-1:]), stored_scheme.forecast(replace_values(table, 795, "rain_mm", np.nan)))


def test_deletion_at_boundary_between_days_is_refused(recent, archive_path, deliver, write_config):
    deliver(write_config(recent, "day_starts_h = 8"))
    archive = Archive(archive_path)
    day = f"{recent.index[-3]:%Y-%m-%d}"
    with raises_input_error("operations.time_between_days"):
        archive.delete("rain_mm", start=f"{day} 08:00")
    archive.delete("rain_mm", start=day)
    assert list(archive.list_observations().query("action == 'delete'").start) == [pd.Timestamp(f"{day} 08:00")]


def test_delivery_can_be_undone(stored_scheme, recent, archive, deliver, assert_same_members):
    deliver(recent[-3:].shift(freq="1D").assign(rain_mm=50.0, flow_m3s=[90.0, 95, 99]))
    archive.undo(2)
    forecast = deliver(recent[["temp_c"]][-9:-8])
    assert forecast.issued == recent.index[-1]
    assert_same_members(forecast, stored_scheme.forecast(recent))


def test_changes_can_be_undone_only_in_reverse_order(recent, archive, deliver):
    for flow_m3s in (9.0, 9.5):
        deliver(recent[["flow_m3s"]][-1:].assign(flow_m3s=flow_m3s))
    with raises_input_error("operations.change_superseded", number=2):
        archive.undo(2)
    archive.undo(3)
    archive.undo(2)
    assert archive.list_observations("flow_m3s").value.iloc[-1] == recent.flow_m3s.iloc[-1]


def test_undo_removes_station_code_of_delivery(recent, archive, deliver, write_config):
    other_table = recent[-2:].shift(freq="2D")
    deliver(write_config(other_table, 'station_code = "02473000"'))
    archive.undo(2)
    deliver(write_config(recent[-2:], 'station_code = "02472000"'))
    with raises_input_error("operations.other_station", station="02473000"):
        deliver(write_config(other_table, 'station_code = "02473000"'))


def test_command_lists_deletes_and_undoes(recent, archive, run_command, tmp_path):
    day = f"{recent.index[-1]:%Y-%m-%d}"
    output_path = tmp_path / "observations.csv"
    assert "--undo 2" in run_command("archive", archive.path, "--delete", "flow_m3s", "--from", day)[1]
    assert run_command("archive", archive.path, "--undo", 2)[0] == 0
    for _ in range(2):  # the second run replaces the table
        assert run_command("archive", archive.path, "--observations", "--from", day, "--out", output_path)[0] == 0
    flows = pd.read_csv(output_path).query("variable == 'flow_m3s'")
    assert list(flows.action) == ["add", "delete", "undo"]
    np.testing.assert_allclose(flows.value, np.array([1, np.nan, 1]) * recent.flow_m3s.iloc[-1])


@pytest.mark.parametrize("options", [["--delete", "flow_m3s"], ["--undo", 1, "--alias", "x"], []])
def test_incomplete_or_conflicting_options_change_nothing(archive, run_command, options):
    original_bytes = archive.path.read_bytes()
    assert run_command("archive", archive.path, *options)[0] == 2
    assert archive.path.read_bytes() == original_bytes


INVALID_OPERATIONS = {
    "operations.unknown_variable": lambda archive: archive.delete("snow", start="2003-01-01"),
    "operations.nothing_to_delete": lambda archive: archive.delete("flow_m3s", start="1990-01-01"),
    "operations.unexpected_time_zone": lambda archive: archive.delete("flow_m3s", start="2003-06-01 08:00+08:00"),
    "operations.unknown_change": lambda archive: archive.undo(9),
    "operations.unknown_cycle": lambda archive: archive.reproduce(2**63),
    "operations.alias_empty": lambda archive: archive.add_alias(" "),
}


@pytest.mark.parametrize(("code", "operation"), INVALID_OPERATIONS.items(), ids=INVALID_OPERATIONS)
def test_invalid_operation_changes_nothing(archive, code, operation):
    original_bytes = archive.path.read_bytes()
    with raises_input_error(code):
        operation(archive)
    assert archive.path.read_bytes() == original_bytes


def test_other_database_is_refused(recent, archive_path, deliver):
    execute_sql(archive_path, "CREATE TABLE other (value)")
    with raises_input_error("operations.not_an_archive"):
        deliver(recent)


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("PRAGMA user_version = 99", "storage.newer_format"),
        ("UPDATE cycles SET request = '{}'", "operations.archive_corrupt"),
    ],
)
def test_unreadable_archive_is_refused(archive, statement, code):
    execute_sql(archive.path, statement)
    with raises_input_error(code):
        archive.reproduce(1)


def test_reproduction_that_differs_from_stored_quantiles_has_note(archive):
    assert "operations.reproduction_differs" not in list_codes(archive.reproduce(1).history.input_notes)
    execute_sql(archive.path, "UPDATE revisions SET value = 2 * value WHERE variable = 3")
    assert "operations.reproduction_differs" in list_codes(archive.reproduce(1).history.input_notes)


def test_reading_format_1_lists_all_observations_and_leaves_file_unchanged(river, format_1_archive, format_1_sample):
    np.testing.assert_allclose(format_1_archive.list_observations("flow_m3s").value, river.flow_m3s)
    assert format_1_archive.path.read_bytes() == format_1_sample.read_bytes()


def test_writing_migrates_format_1_and_leaves_backup(
    stored_scheme, recent, format_1_archive, format_1_sample, deliver, assert_same_members
):
    expected = format_1_archive.reproduce(1)
    assert_same_members(deliver(recent[-1:]), stored_scheme.forecast(recent))
    assert dump_database(format_1_archive.path.with_name("cycles.format1.db")) == dump_database(format_1_sample)
    pd.testing.assert_frame_equal(format_1_archive.reproduce(1).table, expected.table)


def test_migration_does_not_overwrite_earlier_backup(format_1_archive, format_1_sample, tmp_path):
    (tmp_path / "cycles.format1.db").write_bytes(b"earlier")
    format_1_archive.add_alias("other")
    assert (tmp_path / "cycles.format1.db").read_bytes() == b"earlier"
    assert dump_database(tmp_path / "cycles.format1-2.db") == dump_database(format_1_sample)


def test_failed_migration_leaves_format_1_intact(recent, format_1_archive, format_1_sample, deliver, monkeypatch):
    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(ArchiveTables, "add_cycle", raise_disk_full)
    with raises_input_error("operations.archive_unusable", text="database or disk is full"):
        deliver(recent[-1:])
    assert dump_database(format_1_archive.path) == dump_database(format_1_sample)
