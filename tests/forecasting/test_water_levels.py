from dataclasses import replace

import numpy as np
import pytest
from assertions import raises_input_error
from forecast_helpers import ISSUE_TIME, find_steepest_rise, get_verdict_parameters
from known_basins import build_basin_with_levels, compute_true_level_m, replace_values

from floodfan.domain.rating import flow_to_level
from floodfan.forecasting.water_levels import collect_pairs, fit_rating
from floodfan.reports.summaries.bulletin import determine_alert


def test_levels_follow_fitted_rating(scheme, table, rising_time):
    forecast = scheme.forecast(build_basin_with_levels(table, 0.02), at=rising_time)
    np.testing.assert_allclose(forecast.level_table.q50, compute_true_level_m(forecast.table.q50), atol=0.12)
    assert "reports.fitted_rating" in get_verdict_parameters(forecast)


def test_latest_levels_replace_missing_flows(scheme, table):
    issue_time = find_steepest_rise(table)
    with_flows = build_basin_with_levels(table, 0).until(issue_time).table()
    with_flows = replace_values(with_flows, with_flows.index[-1], "rain_mm", np.nan)
    forecast = scheme.forecast(replace_values(with_flows, with_flows.index[-4:], "flow_m3s", np.nan))
    assert forecast.issued == issue_time
    assert get_verdict_parameters(forecast)["records.rated_flows"]["count"] == 4
    np.testing.assert_allclose(forecast.table.q50, scheme.forecast(with_flows).table.q50, rtol=0.05)


def test_observed_level_above_stage_gives_alert_without_rating(scheme, table, write_basin_config):
    river = replace_values(
        table[:ISSUE_TIME].assign(level_m=np.nan), ISSUE_TIME, ["flow_m3s", "level_m"], [np.nan, 25.1]
    )
    forecast = scheme.forecast(
        write_basin_config("levels_m = { warning = 24.5, guaranteed = 26 }", river=river), at=ISSUE_TIME
    )
    assert determine_alert(forecast, has_cautions=False).color == "yellow"
    assert get_verdict_parameters(forecast)["reports.level_above_stage"]["level_m"] == 24.5
    assert get_verdict_parameters(forecast)["reports.level_without_flow"]["level_m"] == 25.1


@pytest.mark.parametrize("error_m", [-1.5, 0.5, 1, 1.5])
@pytest.mark.parametrize("rank", range(5))
def test_fitted_rating_is_robust_to_single_outlier_in_flood(table, rank, error_m):
    basin = build_basin_with_levels(table, 0)
    flow_m3s = basin.flow_m3s.copy()
    highest_rows = np.argsort(-flow_m3s)[:5]
    flow_m3s[highest_rows] *= [2, 1.9, 1.5, 1.2, 1.15]
    level_m = compute_true_level_m(flow_m3s)
    level_m[highest_rows[rank]] += error_m
    faulty = replace(basin, flow_m3s=flow_m3s, level_m=level_m)
    curve = fit_rating(collect_pairs(faulty, faulty), faulty).curve
    np.testing.assert_allclose(flow_to_level(curve, flow_m3s), compute_true_level_m(flow_m3s), atol=0.4)


def test_fitted_rating_reports_scatter(table):
    basin = build_basin_with_levels(table, 0.02)
    assert 0.02 < fit_rating(collect_pairs(basin, basin), basin).scatter_m < 0.06


@pytest.mark.parametrize("fault", ["backwater", "old datum", "new datum", "low flow only", "wrong peaks", "few pairs"])
def test_no_rating_is_fitted_to_inconsistent_or_insufficient_pairs(table, fault):
    basin = build_basin_with_levels(table, 0.02)
    rows = np.arange(len(basin))
    errors_m = {
        "backwater": 0.5 * np.sin(rows),
        "old datum": np.where(rows < len(rows) / 2, 1.5, 0),
        "new datum": np.where(rows > len(rows) - 40, 1.9, 0),
        "low flow only": np.where(basin.flow_m3s < 20, 0, np.nan),
        "wrong peaks": np.where(np.isin(rows, np.argsort(basin.flow_m3s)[[-1, -3]]), -3, 0),
        "few pairs": np.where(rows % 100, np.nan, 0),
    }
    faulty = replace(basin, level_m=basin.level_m + errors_m[fault])
    assert fit_rating(collect_pairs(faulty, faulty), faulty) is None


def test_plausible_stage_has_probability_by_fitted_rating(scheme, table, write_basin_config):
    config_path = write_basin_config(
        'levels_m = { "警戒水位" = 24.5 }', river=build_basin_with_levels(table, 0.02).table()
    )
    assert scheme.forecast(config_path, at=ISSUE_TIME).stages.chance.warning < 1


@pytest.mark.parametrize("level_m", [0, 2450])
def test_implausible_stage_disables_fitted_rating_and_fails_configured_one(scheme, table, write_basin_config, level_m):
    stages = f"levels_m = {{ warning = {level_m} }}"
    config_path = write_basin_config(stages, river=build_basin_with_levels(table, 0.02).table())
    assert scheme.forecast(config_path, at=ISSUE_TIME).stages.chance.isna().all()
    rating = "rating = [{ level_m = [20.0, 26.0], flow_m3s = [0, 400] }]"
    with raises_input_error("records.implausible_warning_level", level_m=level_m):
        scheme.forecast(write_basin_config(f"{stages}\n{rating}", river=table), at=ISSUE_TIME)
