from datetime import timedelta

import numpy as np
import pytest
from bulletin_fixtures import advance_replay, correct_observation, create_draft, issue_bulletin
from console_fixtures import SINGLE, get_station_id, wait_until
from fastapi import FastAPI
from fastapi.testclient import TestClient

from floodfan.server.routes import bulletin_scores
from floodfan.verification.grades import Tolerances
from floodfan.workspace import observations
from floodfan.workspace.bulletins import scores

FLOOD_M3S = np.interp(range(17), [0, 4, 16], [85, 300, 60]).tolist()  # it peaks after 12 h, at 14 m


def score_flows(section, flows_m3s):
    table = observations.ObservationTable(times=section.forecast.times, series={"flow_m3s": flows_m3s}, edits=[])
    status, items = scores.score_section(section, table, Tolerances())
    return status, {score.item: score for score in items}


def test_errors_and_tolerances_match_a_calculation_by_hand(workspace, system_flood_time):
    draft = create_draft(workspace, SINGLE, peak=13.7, peak_time=system_flood_time + timedelta(hours=15))
    (section,) = draft.content.sections
    _, items = score_flows(section, FLOOD_M3S)
    level, flow, time = items.values()
    assert (level.observed, level.issued_error, level.tolerance) == pytest.approx((14, -0.3, 0.4), abs=1e-3)
    assert level.model_error == pytest.approx(section.model_peaks["level_m"] - 14, abs=1e-3)
    assert (flow.issued_error, flow.tolerance) == pytest.approx((255 / 300 - 1, 0.2), abs=1e-3)
    assert (time.issued_error, time.model_error, time.tolerance) == pytest.approx((3, -9, 3.6))
    assert {(score.issued_rating, score.model_rating) for score in items.values()} == {("pass", "fail")}


def test_recession_has_no_peak_time_and_a_gap_has_no_score(workspace):
    (section,) = create_draft(workspace, "Town").content.sections
    assert list(score_flows(section, np.linspace(190, 100, 17).tolist())[1]) == ["flow_m3s"]
    assert score_flows(section, [*FLOOD_M3S[:2], *[None] * 8, *FLOOD_M3S[10:]]) == ("too_few_observations", {})


def test_scores_follow_the_observations(workspace, client, river_tables, system_flood_time):
    issue_bulletin(workspace, SINGLE, peak=14.5)
    issue_bulletin(workspace, "Dam")
    assert scores.update_scores(workspace) == 0
    advance_replay(workspace, 48)
    scores.update_scores(workspace)
    assert [case.status for case in scores.list_cases(workspace)] == ["pending", "pending"]

    horizon = slice(system_flood_time + timedelta(hours=3), system_flood_time + timedelta(hours=48))
    for name, table in (SINGLE, river_tables["Spring"]), ("Dam", river_tables["Dam"]):
        observations.deliver_observations(workspace, get_station_id(workspace, name), table[horizon])
    assert (scores.update_scores(workspace), scores.update_scores(workspace)) == (2, 0)
    pool_case, river_case = scores.list_cases(workspace)
    assert pool_case.items[0].item == "pool_level_m"
    assert pool_case.items[0].observed == pytest.approx(river_tables["Dam"].pool_level_m[horizon].max(), abs=0.01)
    assert river_case.items[1].observed == pytest.approx(river_tables["Spring"].flow_m3s[horizon].max(), abs=0.01)
    level = scores.list_totals(workspace)[0]
    assert (level.case_count, level.issued_pass_rate, level.adjusted_count, level.worsened_count) == (1, 0, 1, 1)

    correct_observation(workspace, SINGLE, system_flood_time + timedelta(hours=6), 370)
    scores.update_scores(workspace)
    level = client.get("/api/bulletin-scores").json()["totals"][0]
    assert (level["issued_pass_rate"], level["model_pass_rate"], level["improved_count"]) == (1, 0, 1)
    assert "+0.03 m" in client.get("/bulletins/scores").text


def test_server_scores_in_the_background(workspace, river_tables, system_flood_time, monkeypatch):
    issue_bulletin(workspace, SINGLE)
    advance_replay(workspace, 48)
    table = river_tables["Spring"][system_flood_time : system_flood_time + timedelta(hours=48)]
    observations.deliver_observations(workspace, get_station_id(workspace, SINGLE), table)
    monkeypatch.setattr(bulletin_scores, "_IDLE_INTERVAL_S", 0.05)
    app = FastAPI()  # the whole application would also start the workers of cycles
    app.state.workspace = workspace
    app.include_router(bulletin_scores.api)
    with TestClient(app):
        assert wait_until(lambda: scores.list_totals(workspace))[0].case_count == 1
