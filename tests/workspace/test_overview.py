from datetime import timedelta

import pandas as pd
import pytest
from console_fixtures import RIVER, SINGLE, get_station_id, run_due_cycles, set_replay_time

from floodfan.workspace import forecasts, observations, overview, station_settings, stations, what_ifs
from floodfan.workspace.scenarios import Scenario


def get_state(workspace, name):
    return overview.get_station_state(workspace, get_station_id(workspace, name))


def set_stages(workspace, name, **flows_m3s):
    settings = stations.StationSettings(flows_m3s=flows_m3s)
    station_settings.update_station_settings(workspace, "test", get_station_id(workspace, name), settings)


@pytest.fixture
def calm_workspace(workspace):
    """`SINGLE` has an all-clear."""
    set_stages(workspace, SINGLE, warning=50_000)
    run_due_cycles(workspace)
    assert get_state(workspace, SINGLE).color == "plain"
    return workspace


def test_stations_are_ordered_by_color(workspace):
    set_stages(workspace, "Spring", warning=1, guaranteed=50_000)
    set_stages(workspace, SINGLE, record=1)
    set_stages(workspace, "呈村", warning=50_000)
    run_due_cycles(workspace)
    colors = {state.name: state.color for state in overview.list_station_states(workspace)}
    assert [name for name in colors if name in (SINGLE, "Spring", "呈村")] == [SINGLE, "Spring", "呈村"]
    assert (colors[SINGLE], colors["Spring"]) == ("red", "yellow")


@pytest.mark.parametrize(
    ("offset_h", "condition", "color"), [(5, "ok", "plain"), (5.1, "stale", "doubt"), (-8, "clock_mismatch", "doubt")]
)
def test_all_clear_ends_with_time_alone(calm_workspace, system_flood_time, offset_h, condition, color):
    set_replay_time(calm_workspace, system_flood_time + timedelta(hours=offset_h))
    state = get_state(calm_workspace, SINGLE)
    assert (state.condition, state.color, state.age_h) == (condition, color, pytest.approx(offset_h))


def test_warning_color_outlasts_its_forecast(workspace, system_flood_time):
    set_stages(workspace, SINGLE, record=1)
    run_due_cycles(workspace)
    set_replay_time(workspace, system_flood_time + timedelta(days=2))
    first = overview.list_station_states(workspace)[0]
    assert (first.name, first.condition, first.color) == (SINGLE, "stale", "red")


def test_rain_alone_does_not_keep_a_station_current(calm_workspace, system_flood_time):
    times = pd.date_range(system_flood_time, periods=4, freq="3h", name="time")[1:]
    set_replay_time(calm_workspace, times[-1])
    observations.deliver_observations(
        calm_workspace, get_station_id(calm_workspace, SINGLE), pd.DataFrame({"rain_mm": 0.0}, times)
    )
    run_due_cycles(calm_workspace)
    state = get_state(calm_workspace, SINGLE)
    assert (state.forecast.issued, state.age_h, state.condition) == (times[-1], 9, "stale")


def test_failed_cycle_withdraws_all_clear_and_stops_no_other(calm_workspace):
    station = stations.get_station(calm_workspace, get_station_id(calm_workspace, SINGLE))
    stations.get_station_archive(calm_workspace, station).write_bytes(b"not a database")
    for basin in stations.list_basins(calm_workspace):
        forecasts.run_basin_cycle(calm_workspace, basin.id)
    states = overview.list_station_states(calm_workspace)
    assert [(state.name, state.color) for state in states if state.condition == "failed"] == [(SINGLE, "doubt")]


@pytest.mark.parametrize(("name", "failed_names"), [("Dam", {"Dam", "Town"}), ("呈村", {"呈村", "Town"})])
def test_failing_station_stops_only_those_below_it(workspace, name, failed_names):
    def list_failed_names():
        forecasts.run_basin_cycle(workspace, station.basin_id)
        return {state.name for state in overview.list_station_states(workspace) if state.condition == "failed"}

    station = stations.get_station(workspace, get_station_id(workspace, name))
    spring_id = get_station_id(workspace, "Spring")
    path = stations.get_station_archive(workspace, station)
    content = path.read_bytes()
    path.write_bytes(b"not a database")
    assert list_failed_names() == failed_names
    assert forecasts.find_forecast(workspace, spring_id).cycle_number == 2
    assert what_ifs.run_what_if(workspace, "test", spring_id, Scenario(rain="none")).is_current
    path.write_bytes(content)
    assert list_failed_names() == set()


def test_retired_basin_leaves_the_overview(workspace):
    basin_id = next(basin.id for basin in stations.list_basins(workspace) if basin.name == RIVER)
    stations.set_retired(workspace, "test", basin_id, is_retired=True)
    assert [state.name for state in overview.list_station_states(workspace)] == [SINGLE]
