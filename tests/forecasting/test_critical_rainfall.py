"""Critical rainfall, checked by giving it back to a forecast as its rain."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from forecast_helpers import ISSUE_TIME, STEP
from pretrained_forecasters import build_case

import floodfan
from floodfan.domain.basin_config import BasinConfig
from floodfan.forecasting.critical_rainfall import list_default_step_counts
from floodfan.forecasting.critical_rainfall_study import select_reference_row
from floodfan.forecasting.storm_search import StormSimulator

CHANCE_TOLERANCE = 0.025
CURVE = {"level_m": [10.0, 11.0, 14.0], "flow_m3s": [0.0, 20.0, 300.0]}
STAGES = {"rating": [CURVE], "levels_m": {"warning": 12.0}, "flows_m3s": {"guaranteed": 200.0}}


def configure(basin, **settings):
    return replace(basin, config=BasinConfig.model_validate(settings))


def feed_back(scheme, basin, row, **options):
    """Return the forecast with the rain of `row`, which is a row of a table of critical rainfall."""
    return scheme.forecast(basin, rain=f"{row.rain_mm}mm/{row.duration_h:g}h", horizon=f"{row.horizon_h:g}h", **options)


def replace_forecaster(scheme, layout_name):
    case = build_case(layout_name)
    return replace(scheme, forecaster=case.forecaster), case.basin


@pytest.fixture(scope="module")
def station(basin):
    return configure(basin, **STAGES)


@pytest.fixture(scope="module")
def study(scheme, station):
    return floodfan.critical_rainfall(scheme, station, wetness_percent=[30, 70, 100])


def test_current_rain_gives_the_stated_chance_of_each_stage(scheme, station):
    forecast = scheme.forecast(station, at=ISSUE_TIME)
    table = forecast.critical_rainfall
    assert table.stage.unique().tolist() == ["near_warning", "warning", "guaranteed"]
    rows = table[1::3]  # every stage, duration and chance occurs
    chances = [feed_back(scheme, station, row, at=ISSUE_TIME).stages.chance[row.stage] for row in rows.itertuples()]
    assert chances == pytest.approx(rows.chance.tolist(), abs=CHANCE_TOLERANCE)


def test_tabulated_rain_gives_the_stated_chance_at_its_wetness(scheme, study):
    record = configure(scheme.record, **STAGES)
    rows = study.table[::7]
    forecasts = (
        feed_back(scheme, record, row, at=study.reference_time, wetness_percent=row.wetness_percent)
        for row in rows.itertuples()
    )
    chances = [forecast.stages.chance[stage] for forecast, stage in zip(forecasts, rows.stage, strict=True)]
    assert chances == pytest.approx(rows.chance.tolist(), abs=CHANCE_TOLERANCE)


def test_shift_of_the_rating_moves_the_flow_of_a_level(scheme, station):
    shifted = replace(station, level_m=np.interp(station.flow_m3s, CURVE["flow_m3s"], CURVE["level_m"]) + 0.6)
    row = next(scheme.forecast(shifted, at=ISSUE_TIME).critical_rainfall.query("stage == 'warning'").itertuples())
    assert row.flow_m3s < np.interp(11.98, CURVE["level_m"], CURVE["flow_m3s"])
    chance = feed_back(scheme, shifted, row, at=ISSUE_TIME).stages.chance["warning"]
    assert chance == pytest.approx(row.chance, abs=CHANCE_TOLERANCE)


def test_rain_is_additional_to_that_of_an_unfinished_step(scheme, table):
    river = table[: ISSUE_TIME + STEP].copy()
    river.loc[ISSUE_TIME + STEP, ["rain_mm", "flow_m3s"]] = 25, np.nan
    options = {"now": ISSUE_TIME + STEP / 2, "thresholds_m3s": [100]}
    forecast = scheme.forecast(river, **options)
    assert forecast.request.rain_so_far_mm == 25
    row = forecast.critical_rainfall.iloc[-1]
    assert feed_back(scheme, river, row, **options).chance_above(100) == pytest.approx(0.5, abs=CHANCE_TOLERANCE)


def test_each_inflow_plan_has_its_own_rain(scheme):
    routed_scheme, basin = replace_forecaster(scheme, "routed")
    options = {"at": basin.times[-100], "thresholds_m3s": [200]}
    forecast = routed_scheme.forecast(basin, inflow=["80", "5"], horizon="6h", **options)
    high_row, low_row = (scenario.critical_rainfall.iloc[-1] for scenario in (forecast, *forecast.others))
    assert high_row.rain_mm < 0.9 * low_row.rain_mm
    chance = feed_back(routed_scheme, basin, high_row, inflow="80", **options).chance_above(200)
    assert chance == pytest.approx(0.5, abs=1 / 32)


def test_rain_does_not_depend_on_the_forecasts_own_rain_or_horizon(scheme, station):
    expected = scheme.forecast(station, at=ISSUE_TIME).critical_rainfall
    forecast = scheme.forecast(station, at=ISSUE_TIME, rain="90mm/6h", horizon="6h")
    pd.testing.assert_frame_equal(forecast.critical_rainfall, expected)


def test_search_runs_on_first_use_only(scheme, station, monkeypatch):
    calls = []
    simulate_storms = StormSimulator.simulate_storms
    monkeypatch.setattr(StormSimulator, "simulate_storms", lambda *args: calls.append(1) or simulate_storms(*args))
    forecast = scheme.forecast(station, at=ISSUE_TIME)
    assert (forecast.status, len(calls)) == ("ok", 0)
    table = forecast.critical_rainfall
    table["rain_mm"] = -1  # the cached table is not exposed
    calls.clear()
    assert (forecast.critical_rainfall.rain_mm.min() > 0, len(calls)) == (True, 0)


def test_reproduced_and_pickled_forecasts_have_the_same_rain(scheme, table, tmp_path):
    forecast = scheme.forecast(table["2004":ISSUE_TIME], at=ISSUE_TIME, archive=tmp_path / "archive.db")
    for copy in (floodfan.Archive(tmp_path / "archive.db").reproduce(1), pickle.loads(pickle.dumps(forecast))):
        pd.testing.assert_frame_equal(copy.critical_rainfall, forecast.critical_rainfall)


def test_statuses_cover_exceeded_imminent_and_unreachable_flows(scheme, basin, rising_time):
    current_m3s = basin.flow_m3s[basin.find_row(rising_time)]
    forecast = scheme.forecast(basin, at=rising_time, thresholds_m3s=[0.5 * current_m3s, 1.01 * current_m3s, 1e6])
    rows = forecast.critical_rainfall.query("duration_h == 6 and chance == 0.2")
    assert rows.status.tolist() == ["already_exceeded", "no_rain_needed", "not_reached"]
    np.testing.assert_array_equal(rows.rain_mm, [0, 0, np.nan])


def test_status_compares_rain_with_the_records_greatest(scheme, basin):
    table = scheme.forecast(basin, at=ISSUE_TIME, thresholds_m3s=[100, 400, 600, 2000]).critical_rainfall
    rows = table[table.duration_h == 24]
    record_mm = pd.Series(scheme.record.rain_mm).rolling(4).sum().max()
    statuses = ["within_record", "beyond_record", "far_beyond_record"]
    assert rows.status.tolist() == pd.cut(rows.rain_mm / record_mm, [0, 1, 2, np.inf], labels=statuses).tolist()
    assert set(rows.status) == set(statuses)


def test_level_without_rating_has_no_rain_and_default_flows_are_added(scheme, basin):
    table = scheme.forecast(configure(basin, levels_m={"warning": 12.0}), at=ISSUE_TIME).critical_rainfall
    assert set(table.status[table.stage.notna()]) == {"no_rating"}
    assert table.rain_mm.notna().tolist() == table.stage.isna().tolist()
    assert table.flow_m3s.max() == np.nanmax(scheme.record.flow_m3s)


@pytest.mark.parametrize("column", ["wetness_percent", "chance", "flow_m3s"])
def test_rain_falls_with_wetness_and_rises_with_chance_and_flow(study, column):
    others = [name for name in ("wetness_percent", "chance", "flow_m3s", "duration_h") if name != column]
    differences_mm = study.table.sort_values(column).groupby(others).rain_mm.diff().dropna()
    assert set(np.sign(differences_mm)) == {-1 if column == "wetness_percent" else 1}


def test_table_uses_the_latest_rating(scheme, basin):
    later_curve = {"start": "2005-01-01", "level_m": [10.0, 12.0, 14.0], "flow_m3s": [0.0, 70.0, 300.0]}
    station = configure(basin, rating=[CURVE, later_curve], levels_m={"warning": 12.0})
    table = floodfan.critical_rainfall(scheme, station, wetness_percent=80, durations="6h").table
    assert set(table.flow_m3s[table.stage == "warning"]) == {70}


@pytest.mark.parametrize(
    ("step_h", "expected_h"),
    [(1 / 6, [1, 3, 6, 12, 24]), (2, [6, 12, 24]), (3, [3, 6, 12, 24]), (8, [24]), (24, [24])],
)
def test_default_durations_are_multiples_of_the_step(step_h, expected_h):
    assert np.multiply(list_default_step_counts(step_h), step_h) == pytest.approx(expected_h)


@pytest.mark.parametrize("layout_name", ["snow", "segmented", "ten_minutes"])
def test_reference_state_is_rainless_and_warm_and_within_a_segment(scheme, layout_name):
    other_scheme, _ = replace_forecaster(scheme, layout_name)
    history = other_scheme.record.head(select_reference_row(other_scheme) + 1)
    assert history.rain_mm[-history.count_steps(days=2) :].sum() < 1
    assert not history.temp_c[-history.count_steps(days=30) :].mean() < 5


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"durations": "3h"}, "records.duration_off_step"),
        ({"durations": "8d"}, "critical_rainfall.duration_invalid"),
        ({"durations": []}, "critical_rainfall.count_invalid"),
        ({"chance_percent": 0.5}, "critical_rainfall.percents_invalid"),
        ({"chance_percent": "10,20,50,80"}, "critical_rainfall.count_invalid"),
        ({"wetness_percent": "wet"}, "critical_rainfall.percents_invalid"),
        ({"thresholds_m3s": [-5]}, "forecasting.threshold_invalid"),
    ],
)
def test_invalid_option_is_refused(scheme, options, code):
    with raises_input_error(code):
        floodfan.critical_rainfall(scheme, **options)


def test_result_other_than_a_scheme_is_refused(basin):
    with raises_input_error("critical_rainfall.scheme_required", type_name="Basin"):
        floodfan.critical_rainfall(basin)


def test_rain_allows_for_the_error_of_an_extrapolated_rating(scheme, basin):
    curve = {"level_m": [10.0, 10.5, 11.0], "flow_m3s": [0.0, 5.0, 20.0]}
    settings = {"rating": [curve], "levels_m": {"warning": 14.0}}
    station = configure(basin, **settings)
    current_rows = scheme.forecast(station, at=ISSUE_TIME).critical_rainfall[-2:]
    study = floodfan.critical_rainfall(scheme, station, wetness_percent=[70], durations=["6h"])
    record = configure(scheme.record, **settings)
    forecasts = [feed_back(scheme, station, row, at=ISSUE_TIME) for row in current_rows.itertuples()]
    forecasts += [
        feed_back(scheme, record, row, at=study.reference_time, wetness_percent=70)
        for row in study.table[-2:].itertuples()
    ]
    expected = [*current_rows.chance, *study.table.chance[-2:]]
    assert [forecast.stages.chance["warning"] for forecast in forecasts] == pytest.approx(
        expected, abs=CHANCE_TOLERANCE
    )
