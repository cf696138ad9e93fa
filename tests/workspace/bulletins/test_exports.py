import sqlite3
from contextlib import closing
from datetime import timedelta

import pandas as pd
import pytest
from assertions import raises_input_error
from bulletin_fixtures import accept_drift, approve_and_issue, create_draft, issue_bulletin
from console_fixtures import SINGLE

from floodfan.domain import staleness
from floodfan.workspace import alerts, sources
from floodfan.workspace.bulletins import exports, records

KEY_COLUMNS = "STCD TEXT, UNITNAME TEXT, PLCD TEXT, FYMDH DATETIME, IYMDH DATETIME"
SCHEMA = f"""
    CREATE TABLE ST_FORECAST_F ({KEY_COLUMNS}, YMDH DATETIME, Z REAL, Q REAL);
    CREATE TABLE ST_FORECASTC_F ({KEY_COLUMNS}, COMMENTS TEXT);
    CREATE TABLE ST_REGLAT_F ({KEY_COLUMNS}, YMDH DATETIME, Z REAL, W REAL, OTQ REAL);
"""


@pytest.fixture
def database(workspace, tmp_path, monkeypatch, system_flood_time):
    """The source of the single station. The workspace is operational, and the system clock is at the flood."""
    workspace.connection.execute("UPDATE state SET replay_time = NULL")
    monkeypatch.setattr(
        staleness, "get_clock_time", lambda: pd.Timestamp(system_flood_time.to_pydatetime().astimezone())
    )
    (tmp_path / "basin.toml").write_text('[database]\nurl = "bureau.sqlite"\nriver = "007"\nrain = "1"\n', "utf-8")
    sources.set_source(workspace, "test", 2, tmp_path / "basin.toml")
    with closing(sqlite3.connect(tmp_path / "bureau.sqlite")) as connection:
        connection.executescript(SCHEMA)
        yield connection


def read_rows(database, table, plan):
    return pd.read_sql(f"SELECT * FROM {table} WHERE PLCD = ?", database, params=[plan], parse_dates=["YMDH"])


def test_database_gets_the_issued_hydrograph_beside_the_models(workspace, database, system_flood_time):
    peak_time = system_flood_time + timedelta(hours=12)
    bulletin = issue_bulletin(workspace, SINGLE, peak=14.5, peak_time=peak_time)
    for _ in range(2):
        assert exports.export_bulletin(workspace, "forecaster_1", bulletin.id).outcome == "succeeded"
    issued = read_rows(database, "ST_FORECAST_F", exports.ISSUED_PLAN)
    peak = issued.loc[issued.Z.idxmax()]
    assert ("007", peak_time, 14.5, pytest.approx(375, rel=1e-4)) == (peak.STCD, peak.YMDH, peak.Z, peak.Q)
    assert issued.Z.tolist() == bulletin.document.sections[0].hydrograph[1:]
    model = read_rows(database, "ST_FORECAST_F", exports.MODEL_PLAN)
    expected_m3s = bulletin.content.sections[0].forecast.find_fan("flow_m3s").median[1:]
    assert model.Q.tolist() == pytest.approx(expected_m3s, abs=0.002)
    assert set(read_rows(database, "floodfan_quantiles", exports.ISSUED_PLAN).pct) == {50}
    assert {5, 95} <= set(read_rows(database, "floodfan_quantiles", exports.MODEL_PLAN).pct)
    (comment,) = read_rows(database, "ST_FORECASTC_F", exports.ISSUED_PLAN).COMMENTS
    assert "2002-001" in comment


def test_adjusted_pool_is_exported_with_its_storage(workspace, database, monkeypatch):
    config = sources.find_source_config(workspace, 5)
    monkeypatch.setattr(exports, "find_source_config", lambda *_: config)
    bulletin = issue_bulletin(workspace, "Dam", peak=123)
    exports.export_bulletin(workspace, "forecaster_1", bulletin.id)
    issued, model = (read_rows(database, "ST_REGLAT_F", plan) for plan in (exports.ISSUED_PLAN, exports.MODEL_PLAN))
    assert (issued.Z.max(), model.Z.max()) == (123, max(bulletin.content.sections[0].forecast.fans[0].median))
    assert issued.W.max() > model.W.max()
    assert issued.OTQ.tolist() == model.OTQ.tolist()


def test_superseded_bulletin_is_refused_and_its_successor_is_overdue(workspace, database):
    first = issue_bulletin(workspace, SINGLE)
    exports.export_bulletin(workspace, "forecaster_1", first.id)
    second = issue_bulletin(workspace, SINGLE, peak=13.5)
    with raises_input_error("issuing.export_not_in_force"):
        exports.export_bulletin(workspace, "forecaster_1", first.id)
    assert exports.is_export_overdue(workspace, second)
    exports.export_bulletin(workspace, "forecaster_1", second.id)
    assert not exports.is_export_overdue(workspace, second)
    rows = read_rows(database, "ST_FORECAST_F", exports.ISSUED_PLAN)
    assert rows.groupby("IYMDH").Z.max().iloc[-1] == 13.5


def test_successor_of_exported_bulletin_is_exported_without_a_request(workspace, database):
    first = issue_bulletin(workspace, SINGLE)
    exports.export_successors(workspace)
    assert exports.list_exports(workspace, first.id) == []
    exports.export_bulletin(workspace, "forecaster_1", first.id)
    issue_bulletin(workspace, SINGLE, peak=13.5)
    exports.export_successors(workspace)
    assert read_rows(database, "ST_FORECAST_F", exports.ISSUED_PLAN).groupby("IYMDH").Z.max().iloc[-1] == 13.5


def test_failed_export_of_successor_raises_one_alert_and_is_retried(workspace, database, monkeypatch):
    exports.export_bulletin(workspace, "forecaster_1", issue_bulletin(workspace, SINGLE).id)
    successor = issue_bulletin(workspace, SINGLE, peak=13.5)
    database.execute("CREATE TRIGGER fault BEFORE INSERT ON ST_FORECASTC_F BEGIN SELECT RAISE(ABORT, 'full'); END")
    start_time = staleness.get_clock_time()
    for minutes in 0, 1, 6, 12:
        monkeypatch.setattr(
            staleness, "get_clock_time", lambda minutes=minutes: start_time + timedelta(minutes=minutes)
        )
        if minutes == 12:
            database.execute("DROP TRIGGER fault")
        exports.export_successors(workspace)
    outcomes = [attempt.outcome for attempt in exports.list_exports(workspace, successor.id)]
    assert outcomes == ["succeeded", "failed", "failed"]
    assert [alert.kind for alert in alerts.list_open_alerts(workspace, 10).alerts] == ["export_failed"]


def test_bulletin_that_went_stale_as_a_draft_is_exported_as_stale(workspace, database, monkeypatch):
    draft = create_draft(workspace, SINGLE)
    later_time = staleness.get_clock_time() + timedelta(hours=12)
    monkeypatch.setattr(staleness, "get_clock_time", lambda: later_time)
    bulletin = approve_and_issue(workspace, draft, accept_drift(workspace, draft))
    exports.export_bulletin(workspace, "forecaster_1", bulletin.id)
    assert set(read_rows(database, "floodfan_quantiles", exports.ISSUED_PLAN).status) == {"stale"}


def test_failure_is_recorded_and_writes_nothing(workspace, database):
    database.execute("CREATE TRIGGER fault BEFORE INSERT ON ST_FORECASTC_F BEGIN SELECT RAISE(ABORT, 'full'); END")
    for name, code in (SINGLE, "database.write_failed"), ("Town", "issuing.export_no_database"):
        bulletin = issue_bulletin(workspace, name)
        with raises_input_error(code):
            exports.export_bulletin(workspace, "forecaster_1", bulletin.id)
        assert [attempt.outcome for attempt in exports.list_exports(workspace, bulletin.id)] == ["failed"]
        assert records.list_history(workspace, bulletin.id)[0].code == "issuing.audit_export_failed"
    assert database.execute("SELECT count(*) FROM ST_FORECAST_F").fetchone() == (0,)


def test_bulletin_of_a_replay_is_refused_after_the_replay_too(workspace, request):
    bulletin = issue_bulletin(workspace, SINGLE)
    request.getfixturevalue("database")
    with raises_input_error("issuing.export_not_operational"):
        exports.export_bulletin(workspace, "forecaster_1", bulletin.id)
