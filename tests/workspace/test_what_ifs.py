from datetime import timedelta

import pytest
from console_fixtures import SINGLE, get_station_id, run_due_cycles, set_replay_time

from floodfan import InputError
from floodfan.workspace import audit, forecasts, observations, stations, what_ifs
from floodfan.workspace.models import ConflictError
from floodfan.workspace.scenarios import Scenario

STORM = Scenario(rain=[{"total_mm": 90, "duration_h": 12}])


def read_archives(workspace):
    return {path: path.read_bytes() for path in (workspace.directory / "archives").rglob("*.db")}


@pytest.fixture
def station_id(workspace):
    return get_station_id(workspace, SINGLE)


@pytest.fixture
def deliver_next_step(workspace, station_id, river_tables, system_flood_time):
    def deliver_step():
        set_replay_time(workspace, system_flood_time + timedelta(hours=3))
        observations.deliver_observations(workspace, station_id, river_tables["Spring"][system_flood_time:][:2])

    return deliver_step


def test_what_if_equals_forecast_with_the_same_options(workspace, system_scheme, river_system, system_flood_time):
    schedule = {"steps": [{"flow_m3s": 60, "duration_h": 6}], "final_m3s": 150}
    scenario = Scenario(
        rain=STORM.rain, rain_station="呈村", wetness_percent=95, releases=[{"station": "Dam", "release": schedule}]
    )
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", get_station_id(workspace, "Town"), scenario)
    rain = {"呈村": "90mm/12h", "*": "unknown"}
    expected = system_scheme.forecast(
        river_system, at=system_flood_time, rain=rain, wetness_percent=95, release="Dam:60/6h,150"
    )
    assert what_if.forecast.fans[0].median[1:] == pytest.approx(expected["Town"].table.q50.tolist(), rel=2e-3)


@pytest.mark.parametrize("name", [SINGLE, "Town"])
def test_what_if_changes_neither_the_forecast_nor_the_archive(workspace, name):
    station_id = get_station_id(workspace, name)
    before = forecasts.find_forecast(workspace, station_id), read_archives(workspace)
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM)
    run_due_cycles(workspace)
    assert what_if.forecast.fans[0].peak.q50 > before[0].fans[0].peak.q50
    assert (forecasts.find_forecast(workspace, station_id), read_archives(workspace)) == before


def test_recommended_release_has_a_schedule(workspace):
    scenario = Scenario(rain=STORM.rain, releases=[{"station": "Dam", "release": "recommended"}])
    forecast = what_ifs.run_what_if(workspace, "forecaster_1", get_station_id(workspace, "Dam"), scenario).forecast
    assert forecast.release_schedule[0].start == forecast.summary.basis_time


def test_adopted_what_if_is_operational_until_it_is_withdrawn(workspace, station_id):
    original = forecasts.find_forecast(workspace, station_id)
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM)
    what_ifs.adopt_what_if(workspace, "forecaster_1", what_if.id, "radar")
    run_due_cycles(workspace)
    assert forecasts.find_forecast(workspace, station_id).fans == what_if.forecast.fans
    what_ifs.withdraw_adoption(workspace, "forecaster_1", what_if.basin_id, "it passed to the north")
    run_due_cycles(workspace)
    assert forecasts.find_forecast(workspace, station_id).fans == original.fans


def test_adoption_lapses_with_the_next_step(workspace, station_id, deliver_next_step):
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM)
    what_ifs.adopt_what_if(workspace, "forecaster_1", what_if.id, "radar")
    deliver_next_step()
    run_due_cycles(workspace)
    assert stations.get_basin(workspace, what_if.basin_id).adopted_id is None
    assert sum(forecasts.find_forecast(workspace, station_id).rain_mm[0]) < 90
    assert audit.list_events(workspace)[0].code == "workspace.audit_lapsed"


def test_outdated_what_if_cannot_be_adopted(workspace, station_id, deliver_next_step):
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM)
    deliver_next_step()
    with pytest.raises(ConflictError):
        what_ifs.adopt_what_if(workspace, "forecaster_1", what_if.id, "radar")


def test_each_person_keeps_the_latest_what_ifs_and_sees_the_adopted_one(workspace, station_id, monkeypatch):
    monkeypatch.setattr(what_ifs, "MAX_WHAT_IF_COUNT", 1)
    adopted_id = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM).id
    what_ifs.adopt_what_if(workspace, "forecaster_1", adopted_id, "radar")
    *_, latest = (what_ifs.run_what_if(workspace, "forecaster_1", station_id, Scenario()) for _ in range(2))
    listed_ids = {
        actor: [what_if.id for what_if in what_ifs.list_what_ifs(workspace, actor, station_id)]
        for actor in ("forecaster_1", "forecaster_2")
    }
    assert listed_ids == {"forecaster_1": [adopted_id, latest.id], "forecaster_2": [adopted_id]}


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"rain": "none", "rain_station": "Town"}, "systems.station_unknown"),
        ({"releases": [{"station": SINGLE, "release": "free"}]}, "systems.release_without_reservoir"),
        ({"rain": [{"total_mm": 4000, "duration_h": 3}]}, "forecasting.rain_implausible"),
    ],
)
def test_invalid_scenario_names_its_cause(workspace, station_id, values, code):
    with pytest.raises(InputError) as error:
        what_ifs.run_what_if(workspace, "forecaster_1", station_id, Scenario(**values))
    assert error.value.code == code


def test_adoption_lapses_if_a_step_arrives_during_the_cycle(workspace, station_id, deliver_next_step, monkeypatch):
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", station_id, STORM)
    what_ifs.adopt_what_if(workspace, "forecaster_1", what_if.id, "radar")
    find_issue_time = forecasts.find_issue_time

    def find_and_deliver(*arguments):
        issue_time = find_issue_time(*arguments)
        deliver_next_step()
        return issue_time

    monkeypatch.setattr(forecasts, "find_issue_time", find_and_deliver)
    assert forecasts.run_basin_cycle(workspace, what_if.basin_id).adopted_id is None
    assert sum(forecasts.find_forecast(workspace, station_id).rain_mm[0]) < 90
