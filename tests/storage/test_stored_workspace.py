"""The keys of a workspace's stored JSON are its models' field names, so renaming one fails here."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from floodfan.workspace import alerts, audit, forecasts, handovers, overview, version_summaries, what_ifs
from floodfan.workspace.bulletins import records
from floodfan.workspace.store import Workspace


@pytest.fixture(params=["workspace_1", "workspace_2"])
def stored_workspace(request, tmp_path):
    return Workspace(shutil.copytree(Path(__file__).parents[1] / "stored" / request.param, tmp_path / "stored"))


def list_columns(workspace):
    query = "SELECT tables.name, columns.name FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns"
    return set(map(tuple, workspace.fetch_all(query)))


def test_stored_workspace_has_the_current_tables(stored_workspace, tmp_path):
    assert list_columns(stored_workspace) == list_columns(Workspace(tmp_path / "new", create=True))


@pytest.mark.parametrize("stored_workspace", ["workspace_1"], indirect=True)
def test_migration_gives_the_current_triggers_and_keeps_the_original(stored_workspace, tmp_path):
    query = "SELECT sql FROM sqlite_master WHERE type != 'table' ORDER BY name"
    assert stored_workspace.fetch_all(query) == Workspace(tmp_path / "new", create=True).fetch_all(query)
    with closing(sqlite3.connect(stored_workspace.directory / "workspace.format1.db")) as original:
        assert original.execute("SELECT user_version, count(*) FROM pragma_user_version, basins").fetchone() == (1, 3)


def test_stored_forecasts_and_what_if_are_read(stored_workspace):
    states = {state.name: state for state in overview.list_station_states(stored_workspace)}
    creek = states["Creek"]
    (what_if,) = what_ifs.list_what_ifs(stored_workspace, "forecaster_1", creek.id)
    assert (states["Meadow"].condition, creek.longitude, what_if.scenario.wetness_percent) == ("stale", 117.8, 95)
    assert forecasts.find_forecast(stored_workspace, creek.id).fans == what_if.forecast.fans
    assert len(version_summaries.get_version_summary(stored_workspace, 1).stations) == 3


def test_stored_bulletin_handover_and_log_are_read(stored_workspace):
    bulletin = records.get_bulletin(stored_workspace, 1)
    assert (bulletin.number, bulletin.document.sections[1].peaks.rows[0][1].en) == (1, "45.60 m")
    assert handovers.get_handover(stored_workspace, 1).note == "合成 synthetic"
    assert "workspace.audit_correct" in [event.code for event in audit.list_events(stored_workspace)]
    assert {alert.kind for alert in alerts.list_open_alerts(stored_workspace, 10).alerts} == {"color_raised"}
