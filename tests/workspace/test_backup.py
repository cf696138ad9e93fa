"""Backups, with changes that happen between their steps."""

import os
import stat

import pytest
from assertions import raises_input_error
from bulletin_fixtures import issue_bulletin
from console_fixtures import SINGLE, get_station_id, run_due_cycles

from floodfan.operations.archive import open_archive
from floodfan.server.running import run_server
from floodfan.workspace import (
    accounts,
    alerts,
    backup,
    credentials,
    forecasts,
    observations,
    polling,
    sources,
    stations,
)
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.observations import EditRequest, edit_observation
from floodfan.workspace.store import Workspace


def read_last_change(workspace, station_id):
    path = stations.get_station_archive(workspace, stations.get_station(workspace, station_id))
    with open_archive(path, writing=False) as tables:
        return tables.revisions.get_last_change()


def test_restored_backup_makes_the_same_forecast_and_has_no_session(workspace, tmp_path):
    station_id = get_station_id(workspace, SINGLE)
    expected = forecasts.find_forecast(workspace, station_id)
    secret = credentials.create_session(workspace, None)
    workspace.connection.execute("UPDATE basins SET is_retired = is_system")
    (workspace.directory / "workspace.toml").write_text('office = "水文局"', "utf-8")
    (workspace.directory / "server.log").touch()
    backup.create_backup(workspace, tmp_path / "backup")
    workspace.close()
    workspace.directory.rename(tmp_path / "lost")

    restored = Workspace(tmp_path / "backup")
    assert restored.settings.office == "水文局"
    assert not (restored.directory / "server.log").exists()
    assert len(list(restored.directory.glob("archives/*/*.db"))) == 5
    assert credentials.authenticate_session(restored, secret) is None
    assert os.name == "nt" or stat.S_IMODE(restored.database_path.stat().st_mode) == 0o600
    run_due_cycles(restored)
    actual = forecasts.find_forecast(restored, station_id)
    assert actual.cycle_number == expected.cycle_number + 1
    assert actual.fans == expected.fans


def test_restored_inbox_is_not_read_again(workspace, tmp_path, system_flood_time):
    """Files that were read again, in the order of their copying, could revert a revised value."""
    station = stations.get_station(workspace, get_station_id(workspace, SINGLE))
    (inbox := sources.get_inbox_directory(workspace, station)).mkdir(parents=True)
    for modified_s, (name, flow_m3s) in enumerate({"z.csv": 70, "m.csv": 71, "a.csv": 72}.items(), 1):
        (inbox / name).write_text(f"time,flow_m3s\n{system_flood_time},{flow_m3s}\n", "utf-8")
        os.utime(inbox / name, (modified_s, modified_s))
    polling.poll_inbox(workspace, station, polling.SettleTracker(0))
    backup.create_backup(workspace, tmp_path / "backup")

    restored = Workspace(tmp_path / "backup")
    assert polling.list_inbox_changes(restored, station) == {}
    os.utime(sources.get_inbox_directory(restored, station) / "z.csv")
    polling.poll_inbox(restored, station, polling.SettleTracker(0))
    assert len(list(sources.get_inbox_directory(restored, station).iterdir())) == 3
    assert observations.list_observations(restored, station.id).series["flow_m3s"][-1] == 72


@pytest.mark.skipif(os.name == "nt", reason="creating a symbolic link requires a privilege")
def test_backup_omits_links_in_an_inbox_and_lock_files(tmp_path):
    workspace = Workspace(tmp_path / "workspace", create=True)
    (inbox := workspace.directory / "inbox" / "A_1").mkdir(parents=True)
    (outside_directory := tmp_path / "outside").mkdir()
    for path in outside_directory / "private.csv", inbox / "a.xlsx", inbox / "~$a.xlsx":
        path.touch()
    (inbox / "file.csv").symlink_to(outside_directory / "private.csv")
    (inbox / "directory").symlink_to(outside_directory)
    (workspace.directory / "schemes").symlink_to(outside_directory)
    backup.create_backup(workspace, tmp_path / "backup")
    assert [path.name for path in (tmp_path / "backup" / "inbox" / "A_1").iterdir()] == ["a.xlsx"]
    assert (tmp_path / "backup" / "schemes" / "private.csv").is_file()


def test_correction_during_a_backup_is_in_both_databases(workspace, tmp_path, monkeypatch, system_flood_time):
    station_id = get_station_id(workspace, SINGLE)
    correction = EditRequest(action="correct", series="flow_m3s", time=system_flood_time, value=5, reason="test")
    copy_database = backup.copy_database
    source_paths = []

    def copy_and_edit(source_path, destination_path):
        copy_database(source_path, destination_path)
        source_paths.append(source_path)
        if len(source_paths) == 1:
            edit_observation(workspace, "test", station_id, correction)

    monkeypatch.setattr(backup, "copy_database", copy_and_edit)
    backup.create_backup(workspace, tmp_path / "backup")
    restored = Workspace(tmp_path / "backup")
    assert restored.fetch_one("SELECT change FROM observation_edits")[0] == read_last_change(restored, station_id)
    assert len(source_paths) == 2 + 5  # no archive is copied twice


def test_failed_backup_leaves_nothing(workspace, tmp_path):
    next(workspace.directory.glob("archives/*/*.db")).write_bytes(b"corrupt" * 100)
    with raises_input_error("operations.archive_unusable"):
        backup.create_backup(workspace, tmp_path / "backups" / "first")
    assert list((tmp_path / "backups").iterdir()) == []


@pytest.mark.parametrize(
    ("relative_path", "code"), [("workspace/copy", "access.backup_inside_workspace"), (".", "access.backup_exists")]
)
def test_unsuitable_output_directory_is_refused(tmp_path, relative_path, code):
    with raises_input_error(code):
        backup.create_backup(Workspace(tmp_path / "workspace", create=True), tmp_path / relative_path)


def test_restored_backup_reuses_no_bulletin_number(workspace, tmp_path):
    issue_bulletin(workspace, SINGLE)
    backup.create_backup(workspace, tmp_path / "backup")
    restored = Workspace(tmp_path / "backup")
    with raises_input_error("access.backup_not_restored"):
        run_server(restored, None, "127.0.0.1", None, print)
    with raises_input_error("access.last_number_too_low"):
        backup.restore_backup(restored, "test", 0)
    backup.restore_backup(restored, "test", 7)
    assert issue_bulletin(restored, SINGLE).number == 8


@pytest.mark.parametrize(("options", "is_valid"), [([], False), (["--keep-credentials"], True)])
@pytest.mark.usefixtures("fast_password_hash")
def test_restore_revokes_credentials_by_default_and_reuses_no_alert_id(tmp_path, run_command, options, is_valid):
    workspace = Workspace(tmp_path / "workspace", create=True)
    account = accounts.NewAccount(name="chief", role="administrator", password="several plain words")
    accounts.create_account(workspace, "test", account)
    token = credentials.create_api_token(workspace, "test", credentials.NewApiToken(name="feed", role="forecaster"))
    backup.create_backup(workspace, tmp_path / "backup")
    assert run_command("workspace", "restore", tmp_path / "backup", "--last-bulletin", 0, *options)[0] == 0
    restored = Workspace(tmp_path / "backup")
    assert accounts.has_administrator(restored) == is_valid
    assert bool(credentials.authenticate_api_token(restored, token.token)) == is_valid
    for each_workspace in workspace, restored:
        alerts.raise_alert(each_workspace, "cluster_lost", LocalizedText.render("synthetic"))
    assert alerts.list_open_alerts(restored, 1).last_id > alerts.list_open_alerts(workspace, 1).last_id
