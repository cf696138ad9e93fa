"""The mixture over explanations, and the committed rain."""

from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import (
    ZeroFlowClassifier,
    build_case,
    create_latest_engine,
    issue_members,
    replace_rows,
)

from floodfan.assimilation.analysis import GROUP_COUNT, GROUP_THRESHOLDS
from floodfan.domain.suspect_values import Ruling

LEADS = 1, 2, 7


def create_engine_with_flow(flow_m3s, probability, age_steps=0, **options):
    """Return an engine in which one flow on a rising river is `flow_m3s`, and in which a 0 has `probability`."""
    case = build_case("daily")
    forecaster = replace(case.forecaster, fault_classifier=ZeroFlowClassifier(probability))
    basin = replace_rows(case.basin, case.rising_row - age_steps, flow_m3s=flow_m3s)
    return create_latest_engine(forecaster, basin, case.rising_row, **options)


def issue_with_flow(*arguments, **options):
    return issue_members(create_engine_with_flow(*arguments, **options), build_case("daily").rising_row, LEADS)


def assimilate_basin(forecaster, basin):
    return forecaster.assimilate(forecaster.prepare_history(basin), forecaster.fault_classifier)


@pytest.mark.parametrize("age_steps", [0, 3])
@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.75, 0.99])
def test_fraction_of_members_that_ignore_flow_is_its_probability(probability, age_steps):
    is_rejecting = (issue_with_flow(0.0, probability, age_steps) == issue_with_flow(np.nan, 0, age_steps)).all(0)
    assert is_rejecting.mean() == pytest.approx(probability, abs=0.5 / GROUP_COUNT)


def test_rejection_mask_identifies_explanation_of_each_member():
    row = build_case("daily").rising_row
    engine = create_engine_with_flow(0.0, 0.3)
    rejection_mask = engine.assess_observations(row).flow_rejection_mask
    expected = np.where(rejection_mask, issue_with_flow(np.nan, 0), issue_with_flow(0.0, 0))
    np.testing.assert_array_equal(issue_members(engine, row, LEADS), expected)


@pytest.mark.parametrize(("probability", "settled_m3s"), [(0.45, 0.0), (0.55, np.nan)])
def test_flow_before_window_is_settled_by_majority(probability, settled_m3s):
    np.testing.assert_array_equal(issue_with_flow(0.0, probability, 6), issue_with_flow(settled_m3s, 0, 6))


def test_accepted_flow_is_not_doubted():
    case = build_case("daily")
    rulings = [Ruling("accept", "flow_m3s", case.basin.times[case.rising_row], 0.0)]
    np.testing.assert_array_equal(issue_with_flow(0.0, 0.9, rulings=rulings), issue_with_flow(0.0, 0))


def test_kinds_of_fault_are_nearly_independent_over_groups():
    correlations = np.corrcoef(GROUP_THRESHOLDS)
    np.testing.assert_allclose(correlations, np.eye(3), atol=0.2)


def test_clean_data_have_about_one_explanation_for_each_issue():
    basin, forecaster = build_case("daily")
    history = assimilate_basin(forecaster, basin)
    rows = history.spin_up_step_count + np.arange(len(forecaster.record), len(basin))
    assert len(history.runs.analysis.list_explanations(rows).issue_indices) < 1.2 * len(rows)


@pytest.mark.parametrize("layout_name", ["daily", "routed"])
@pytest.mark.parametrize("recorded_mm", [np.nan, 0.0])
def test_committed_rain_recovers_unrecorded_storm(layout_name, recorded_mm):
    basin, forecaster = build_case(layout_name)
    day_steps = basin.count_steps(days=1)
    first_row = len(forecaster.record)
    daily_mm = np.convolve(basin.rain_mm[first_row : -20 * day_steps], np.ones(day_steps), "valid")
    storm_row = first_row + int(daily_mm.argmax())
    rows = np.arange(storm_row - day_steps, storm_row + 2 * day_steps)
    history = assimilate_basin(forecaster, replace_rows(basin, rows, rain_mm=recorded_mm))
    committed_mm = history.runs.analysis.analyzed_mm[0][history.spin_up_step_count + rows]
    assert committed_mm.sum() == pytest.approx(basin.rain_mm[rows].sum(), rel=0.5 if recorded_mm == 0 else 0.3)


def test_assimilation_halves_simulation_error_from_noisy_rain():
    basin, forecaster = build_case("daily")
    factors = np.random.default_rng(1).lognormal(0, 0.4, len(basin))
    history = assimilate_basin(forecaster, replace(basin, rain_mm=basin.rain_mm * factors))
    rows = np.arange(100, len(basin) - 10)
    simulated = history.runs.committed.simulated[history.spin_up_step_count + rows, 0, :2]
    open_loop_error, error = abs(simulated - forecaster.profile.to_sqrt_flow(basin.flow_m3s[rows, None])).mean(0)
    assert error < 0.5 * open_loop_error


def test_smoother_restarts_from_mean_rain_of_subbasins():
    basin, forecaster = build_case("segmented")
    ratios = np.array([[0.2, 2.6], [1.0, 1.0]])
    soil_moistures = []
    for subbasin_ratios in ratios:
        subbasin_rain_mm = basin.known_rain_mm[:, None] * subbasin_ratios
        history = assimilate_basin(forecaster, replace(basin, subbasin_rain_mm=subbasin_rain_mm))
        rows = history.spin_up_step_count + np.array([gap.stop for gap in basin.inter_segment_gaps])
        soil_moistures.append(history.runs.analysis.describe_states(rows)["xinanjiang_soil_moisture"])
    np.testing.assert_allclose(*soil_moistures, atol=0.05)


def test_restart_counts_daily_rain_before_segment_once():
    basin, forecaster = build_case("segmented")
    gap = basin.inter_segment_gaps[-1]
    basin = replace_rows(basin, gap, spread_rain_mm=0.0, subbasin_rain_mm=0.0)
    day = slice(gap.stop - 16, gap.stop - 8)
    history = assimilate_basin(forecaster, replace_rows(basin, day, spread_rain_mm=2.0, subbasin_rain_mm=2.0))
    analysis = history.runs.analysis
    restart = analysis.driver.restarts[-1]
    simulated_rows = slice(restart.rows.stop, history.spin_up_step_count + gap.stop)
    assert restart.daily_forcing.rain_mm.sum() + analysis.recorded_mm[simulated_rows].sum() == pytest.approx(16)
