from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from forecast_helpers import ISSUE_TIME, STEP, build_rain_table, get_verdict_parameters
from known_basins import generate_known_table, replace_values

import floodfan
from floodfan.forecasting.request import resolve_request
from floodfan.io.what_if import parse_forecast_options


def resolve_arguments(scheme, basin, **arguments):
    options = parse_forecast_options(basin.config, at=ISSUE_TIME, **arguments)
    return resolve_request(scheme.forecaster, basin, options)


def build_scenario_table(columns):
    return pd.DataFrame({"time": pd.date_range(ISSUE_TIME + STEP, periods=8, freq=STEP)} | columns)


def add_inflows(basin, *names):
    return replace(basin, inflows=names, upstream_m3s=np.ones((len(basin), len(names))))


def test_totals_equal_same_rain_in_table(scheme, basin):
    expected = scheme.forecast(basin, at=ISSUE_TIME, rain=build_rain_table(15, 15, 50, 0, 0, 0, 0, 0)).members
    pd.testing.assert_frame_equal(scheme.forecast(basin, at=ISSUE_TIME, rain="30mm/12h, 50 mm in 6h").members, expected)


def test_short_table_is_followed_by_unknown_rain(scheme, basin):
    forecast = scheme.forecast(basin, at=ISSUE_TIME, rain=build_rain_table(0))
    unknown = scheme.forecast(basin, at=ISSUE_TIME)
    assert forecast.rain_mm.iloc[0].max() == 0
    assert forecast.table.q95.iloc[-1] == pytest.approx(unknown.table.q95.iloc[-1], rel=0.5)
    assert forecast.table.q95.iloc[-1] > 1.5 * scheme.forecast(basin, at=ISSUE_TIME, rain="none").table.q95.iloc[-1]
    assert get_verdict_parameters(forecast)["reports.rain_continued"]["time"] == ISSUE_TIME + STEP


def test_short_ensemble_keeps_its_members_and_is_archived(scheme, basin, tmp_path):
    ensemble = build_scenario_table({"m1": 10, "m2": 20, "m3": 30})[:2]
    forecast = scheme.forecast(basin, at=ISSUE_TIME, rain=ensemble, archive=tmp_path / "cycles.db")
    np.testing.assert_array_equal(forecast.rain_mm.iloc[0], [10, 20, 30] * 85)
    parameters = get_verdict_parameters(forecast)["reports.rain_ensemble"]
    assert (parameters["count"], parameters["median_mm"]) == (3, 40)
    reproduced = floodfan.Archive(tmp_path / "cycles.db").reproduce(1)
    np.testing.assert_allclose(reproduced.members, forecast.members, rtol=1e-5)
    assert reproduced.scenario_count == 3


@pytest.mark.parametrize(("early_mm", "is_reported"), [(90, True), (0, False)])
def test_table_rain_before_issue_time_is_reported(scheme, basin, early_mm, is_reported):
    rain = build_rain_table(early_mm, 0, 0, 0, 0, 0, 50, start=ISSUE_TIME - 5 * STEP)
    forecast = scheme.forecast(basin, at=ISSUE_TIME, rain=["none", rain])
    assert ("reports.scenario_misaligned" in get_verdict_parameters(forecast)) == is_reported


def test_scalars_and_series_are_accepted(scheme, table, rising_time):
    rain_mm = table.rain_mm[rising_time + STEP : rising_time + 4 * STEP]
    forecast = scheme.forecast(table, at=rising_time, rain=rain_mm, quantiles="95", thresholds_m3s=800)
    assert list(forecast.table.columns[5:]) == ["q95"]
    assert list(forecast.thresholds_m3s) == [800]
    np.testing.assert_array_equal(forecast.rain_mm[0][:4], rain_mm)


@pytest.mark.parametrize("names", [("0", "1"), ("m01", "m02"), ("rain_1_mm", "rain_2_mm"), ("ens-1", "ens-2")])
def test_member_columns_are_recognized(scheme, basin, names):
    request = resolve_arguments(scheme, basin, rains=[build_scenario_table(dict.fromkeys(names, 9))])
    np.testing.assert_array_equal(request.rain_assumptions[0].future.rain_mm, np.full((2, 8), 9))


@pytest.mark.parametrize("header", ["预报雨量", "预报雨量(mm)", "forecast rain", "rain_forecast_mm"])
def test_forecast_rain_column_is_recognized(scheme, basin, header):
    request = resolve_arguments(scheme, basin, rains=[build_rain_table(30, 5).rename(columns={"rain_mm": header})])
    assert request.rain_assumptions[0].future.rain_mm[0, :2].tolist() == [30, 5]


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"lead_h": 1, "m1": 1, "m2": 1}, "scenario_without_rain"),
        ({"rain_mm": 1, "m1": 1, "m2": 1}, "scenario_rain_and_members"),
        ({"rain_mm": 1, "rain_member_1_mm": 1}, "scenario_rain_and_members"),
        ({"q05": 1, "q50": 1, "q95": 1}, "scenario_without_rain"),
        ({"temp_1": 1, "temp_2": 1}, "scenario_without_rain"),
        ({"rain": 1, "rain_cum": 1}, "scenario_without_rain"),
        ({"m1": 1, "m2": -5}, "negative_value"),
        ({"m1": 1, "m2": np.nan}, "scenario_rain_missing"),
        ({f"m{index}": 1 for index in range(257)}, "too_many_members"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected(scheme, basin, columns, code):
    with raises_input_error(f"records.{code}"):
        resolve_arguments(scheme, basin, rains=[build_scenario_table(columns)])


def test_table_must_cover_explicit_horizon(scheme, basin):
    with raises_input_error("records.scenario_rain_missing", time=ISSUE_TIME + 5 * STEP):
        resolve_arguments(scheme, basin, rains=[build_rain_table(1, 4, 3, 2)], horizon="2d")


def test_table_is_aggregated_only_if_aligned_with_steps(scheme, basin):
    hourly = pd.DataFrame({"time": pd.date_range("2004-09-01 01:00", periods=48, freq="h"), "rain_mm": 1.0})
    assert resolve_arguments(scheme, basin, rains=[hourly]).rain_assumptions[0].future.rain_mm.tolist() == [[6] * 8]
    with raises_input_error("records.scenario_off_step"):
        resolve_arguments(scheme, basin, rains=[hourly[3::4]])


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"rains": ["80mm/4h"]}, "records.duration_off_step"),
        ({"rains": ["8000mm/6h"]}, "forecasting.rain_implausible"),
        ({"rains": ["80mm/3d"], "horizon": "1d"}, "forecasting.rain_beyond_horizon"),
        ({"horizon": "31d"}, "forecasting.lead_too_long"),
        ({"inflows": [800]}, "forecasting.no_inflow_routed"),
    ],
)
def test_option_that_does_not_suit_scheme_is_rejected(scheme, basin, arguments, code):
    with raises_input_error(code):
        resolve_arguments(scheme, basin, **arguments)


def test_alternative_plan_keeps_first_plan_of_other_inflows(scheme, basin):
    plans = ["north=80/6h,20", "south=5", "north=300"]
    request = resolve_arguments(scheme, add_inflows(basin, "north", "south", "east"), inflows=plans, horizon="12h")
    [(label, alternative_m3s)] = request.other_inflows
    np.testing.assert_array_equal(request.inflow_m3s, [[80, 5, np.nan], [20, 5, np.nan]])
    np.testing.assert_array_equal(alternative_m3s, [[300, 5, np.nan]] * 2)
    assert label == "north=300; south=5"


@pytest.mark.parametrize(
    ("names", "plans", "code"),
    [
        (("north", "south"), [800], "inflow_unknown"),
        (("",), ["dam=800"], "inflow_unnamed"),
        (("dam",), [800, 80_000_000], "inflow_implausible"),
        (("dam",), range(13), "too_many_inflow_plans"),
    ],
)
def test_invalid_inflow_plan_is_rejected(scheme, basin, names, plans, code):
    with raises_input_error(f"forecasting.{code}"):
        resolve_arguments(scheme, add_inflows(basin, *names), inflows=plans)


def test_trailing_empty_rows_do_not_move_issue_time(scheme, table, rising_time):
    forecast = scheme.forecast(table[:rising_time].reindex(table[: rising_time + 20 * STEP].index))
    assert forecast.verdict.details == scheme.forecast(table[:rising_time]).verdict.details
    assert get_verdict_parameters(forecast)["reports.empty_rows"]["duration_h"] == 120
    assert "reports.empty_rows" in list_codes(forecast.verdict.cautions[:1])


def test_forecast_rain_among_observations_is_reported(scheme, table, rising_time):
    observations = replace_values(table, slice(rising_time - 6 * STEP, None), "flow_m3s", np.nan)[
        : rising_time + 12 * STEP
    ]
    assert "reports.move_forecast_rain" in get_verdict_parameters(scheme.forecast(observations, rain="none"))


def test_observations_at_other_step_are_rejected(scheme, table):
    with raises_input_error("records.rain_coarser_than_fit", required_h=6):
        scheme.forecast(table[::4])


def test_observations_of_other_river_are_rejected(scheme):
    with raises_input_error("records.different_river"):
        scheme.forecast(generate_known_table(days=4 * 365, step_h=6, seed=2), at=ISSUE_TIME)


def test_overlapping_flows_in_other_unit_are_rejected(scheme, table):
    with raises_input_error("records.flow_unit_mismatch"):
        scheme.forecast(table.assign(flow_m3s=35.3 * table.flow_m3s), at=ISSUE_TIME)
    assert scheme.forecast(table.assign(flow_m3s=1.1 * table.flow_m3s), at=ISSUE_TIME).issued == ISSUE_TIME


@pytest.mark.parametrize(("factor", "is_reported"), [(1, False), (1.5, False), (35.3, True), (0.001, True)])
def test_later_flows_in_other_unit_are_reported(scheme, table, factor, is_reported):
    later = table["2004-01-01":ISSUE_TIME]
    forecast = scheme.forecast(later.assign(flow_m3s=factor * later.flow_m3s), at=ISSUE_TIME)
    assert ("reports.model_misfit" in get_verdict_parameters(forecast)) == is_reported
