from console_fixtures import SINGLE

from floodfan.workspace import cycle_status, sources, versions
from floodfan.workspace.store import Workspace


def test_add_publishes_scheme_and_reads_its_source(run_command, system_scheme, system_path, tmp_path, monkeypatch):
    versions.write_basin_scheme(system_scheme.schemes["Spring"], tmp_path / "scheme")
    monkeypatch.chdir(system_path.parent)
    exit_code, *_ = run_command("workspace", "add", tmp_path / "new", tmp_path / "scheme", "Spring.csv", "--name", "泉")
    assert exit_code == 0
    workspace = Workspace(tmp_path / "new")
    (status,) = cycle_status.get_cycle_status(workspace).stations
    assert (status.name, status.is_poll_due, status.source_error, status.is_cycle_due) == ("泉", False, None, True)
    assert status.delivered_utc is not None
    assert sources.find_source_path(workspace, status.basin_id) == system_path.with_name("Spring.csv")
    assert (workspace.directory / status.inbox).is_dir()


def test_add_with_missing_source_stores_nothing(run_command, workspace, system_scheme, tmp_path):
    versions.write_basin_scheme(system_scheme.schemes["Spring"], tmp_path / "scheme")
    run_command("workspace", "add", workspace.directory, tmp_path / "scheme", tmp_path / "missing.csv")
    assert run_command.error_codes == ["schedule.source_missing"]
    assert workspace.fetch_one("SELECT count(*) FROM basins")[0] == 2


def test_source_is_set_with_note_of_failure_and_removed(run_command, workspace, tmp_path):
    basin_id = sources.get_basin_by_name(workspace, SINGLE).id
    (tmp_path / "notes.csv").write_text("no table", "utf-8")
    run_command("workspace", "source", workspace.directory, SINGLE, tmp_path / "notes.csv")
    assert "schedule.alert_source_failed" in run_command.printed
    assert sources.find_source_path(workspace, basin_id) == tmp_path / "notes.csv"
    run_command("workspace", "source", workspace.directory, SINGLE, "--remove")
    assert sources.find_source_path(workspace, basin_id) is None
    run_command("workspace", "source", workspace.directory, "unknown")
    assert run_command.error_codes == ["schedule.basin_unknown"]
