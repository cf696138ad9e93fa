"""Readings inside an unfinished step, on the system clock."""

from datetime import timedelta

import pandas as pd
import pytest
from assertions import raises_input_error
from bulletin_fixtures import create_draft, get_drift
from console_fixtures import SINGLE, get_station_id, run_due_cycles

from floodfan.domain import staleness
from floodfan.workspace import deliveries, forecasts, observations, overview, what_ifs
from floodfan.workspace.scenarios import Scenario


@pytest.fixture
def station_id(workspace, system_flood_time, monkeypatch):
    """`SINGLE`, with an all-clear, two hours into a step of three."""
    workspace.connection.execute("UPDATE state SET replay_time = NULL")
    present = pd.Timestamp((system_flood_time + timedelta(hours=2)).to_pydatetime().astimezone())
    monkeypatch.setattr(staleness, "get_clock_time", lambda: present)
    station_id = get_station_id(workspace, SINGLE)
    assert overview.get_station_state(workspace, station_id).color == "plain"
    return station_id


@pytest.fixture
def add_reading(workspace, station_id, system_flood_time):
    def add_typed_reading(hours=1.25, **values):
        row = {"time": (system_flood_time + timedelta(hours=hours)).isoformat(), "values": values}
        body = deliveries.ObservationRows(rows=[row], reason="by telephone")
        deliveries.deliver_rows(workspace, "forecaster_1", station_id, body)
        run_due_cycles(workspace)
        return overview.get_station_state(workspace, station_id)

    return add_typed_reading


@pytest.mark.parametrize(
    ("values", "color", "present"),
    [
        ({"level_m": 13.2}, "yellow", "13.20 m"),
        ({"flow_m3s": 300}, "yellow", "14.00 m (estimated)"),
        ({"level_m": 12.4}, "doubt", "12.40 m"),
    ],
)
def test_reading_above_the_forecast_ends_the_all_clear(workspace, station_id, add_reading, values, color, present):
    state = add_reading(**values)
    summary = state.forecast
    assert (state.color, state.condition, summary.present.en, summary.peak_time) == (color, "doubtful", present, None)
    assert what_ifs.run_what_if(workspace, "forecaster_1", station_id, Scenario()).forecast.summary.color == color


def test_expected_reading_keeps_the_all_clear(workspace, station_id, add_reading):
    level_m = round(forecasts.find_forecast(workspace, station_id).fans[0].median[1], 2)
    state = add_reading(level_m=level_m)
    assert (state.color, state.condition, state.forecast.present.en) == ("plain", "ok", f"{level_m:.2f} m")


def test_heavy_rain_enters_the_forecast(workspace, station_id, system_flood_time):
    dry_peak = forecasts.find_forecast(workspace, station_id).fans[0].peak.q50
    times = pd.date_range(system_flood_time, periods=5, freq="30min", name="time")[1:]
    observations.deliver_observations(workspace, station_id, pd.DataFrame({"rain_mm": 10.0}, times))
    run_due_cycles(workspace)
    forecast = forecasts.find_forecast(workspace, station_id)
    assert forecast.rain_mm[0][0] >= 40
    assert forecast.fans[0].peak.q50 > dry_peak + 0.1
    assert forecast.summary.color != "plain"


def test_pool_above_the_forecast_warns_the_stations_below(workspace, station_id, system_flood_time):
    dam_id = get_station_id(workspace, "Dam")
    fan = forecasts.find_forecast(workspace, dam_id).fans[0]
    level_m = round(fan.quantiles[-1][1] + 1, 2)
    table = pd.DataFrame({"time": [system_flood_time + timedelta(hours=1)], fan.quantity: level_m})
    observations.deliver_observations(workspace, dam_id, table)
    run_due_cycles(workspace)
    summaries = {state.name: state.forecast for state in overview.list_station_states(workspace)}
    assert {name for name in summaries if "later_readings" in summaries[name].warning_codes} == {"Dam"}
    assert "upstream_doubtful" in summaries["Town"].warning_codes
    assert summaries["Dam"].present.en == f"{level_m:.2f} m"


def test_reading_above_the_forecast_is_a_finding_of_a_draft(workspace, add_reading):
    draft = create_draft(workspace, SINGLE)
    add_reading(level_m=13.2)
    assert {"issuing.drift_color", "issuing.drift_warnings"} <= set(get_drift(workspace, draft).codes)


def test_bulletin_states_the_reading_and_takes_a_peak_above_it(workspace, add_reading, system_flood_time):
    add_reading(flow_m3s=600)
    draft = create_draft(
        workspace, SINGLE, peak=1100, quantity="flow_m3s", peak_time=system_flood_time + timedelta(hours=6)
    )
    level_row = draft.document.sections[0].peaks.rows[0]
    assert (level_row[1].en, level_row[-1].en, draft.stations[0].color) == ("18.00 m", "16.00 m", "orange")


def test_typed_time_after_the_present_step_is_refused(workspace, station_id, add_reading, system_flood_time):
    with raises_input_error("workspace.reading_in_future"):
        add_reading(hours=9, level_m=12)
    assert observations.list_observations(workspace, station_id).times[-1] == system_flood_time
