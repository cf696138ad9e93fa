import jax
import numpy as np
import pytest
from pretrained_forecasters import build_case, build_storm, extract_features, record_error_model_arguments, replace_rows

from floodfan.domain.basin import Scenarios
from floodfan.postprocessing.lead_features import Inputs
from floodfan.postprocessing.network import stack_columns
from floodfan.simulation.ensemble import ManualOverrides

STEP_COUNT = 200
LEADS = np.arange(1, STEP_COUNT + 1)


def build_raw_batch(layout_name, *, total_mm=10, inflow_m3s=10.0, flow_factor=1.0):
    case = build_case(layout_name)
    row = case.rising_row
    basin = replace_rows(case.basin, row, flow_m3s=flow_factor * case.basin.flow_m3s[row])
    overrides = ManualOverrides(inflow_m3s=np.full((STEP_COUNT, 1), inflow_m3s))
    future = build_storm(total_mm, STEP_COUNT)
    features = extract_features(case.forecaster, basin, row, LEADS, future, overrides=overrides)
    return features.build_batch(Inputs(*map(stack_columns, features.columns)))


def are_equal(first, second):
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


@pytest.mark.parametrize(
    ("change", "expected_field"),
    [({"total_mm": 80}, "wet"), ({"inflow_m3s": 500.0}, "inflow_response"), ({"flow_factor": 2.0}, "latest")],
)
def test_future_rain_inflow_and_latest_flow_each_reach_one_field(change, expected_field):
    baseline = build_raw_batch("routed")
    changed = build_raw_batch("routed", **change)
    fields = [name for name, values in changed._asdict().items() if not are_equal(values, getattr(baseline, name))]
    assert fields == [expected_field]


def test_wet_terms_are_zero_until_rain_falls():
    case = build_case("routed")
    storm = Scenarios(np.where(LEADS == 10, 50.0, 0)[None])
    features = extract_features(case.forecaster, case.basin, case.rising_row, LEADS, storm)
    terms = features.build_batch(Inputs(*map(stack_columns, features.columns))).wet.terms[0]
    assert np.flatnonzero(terms.any(1))[0] == 9


def test_correction_is_trusted_within_record_and_not_far_beyond_it():
    assert build_raw_batch("routed", total_mm=10).wet.trust.min() > 0.99
    assert build_raw_batch("routed", total_mm=3000).wet.trust.min() < 0.4


@pytest.mark.parametrize(("inflow_m3s", "expected_m3s"), [(900.0, 765), (1800.0, 1665)])
def test_loss_below_dam_persists_up_to_recent_inflow(inflow_m3s, expected_m3s):
    basin, forecaster = case = build_case("routed")
    row = case.rising_row
    rows = slice(row - 240, row + 1)
    basin = replace_rows(basin, rows, upstream_m3s=900.0, flow_m3s=765.0, rain_mm=0, subbasin_rain_mm=0)
    overrides = ManualOverrides(inflow_m3s=np.full((STEP_COUNT, 1), inflow_m3s))
    raw, profile, _ = record_error_model_arguments(forecaster, basin, row, LEADS, "unknown", overrides=overrides)
    assert raw.inflow_response[0, -1] * profile.mean_flow_m3s == pytest.approx(expected_m3s, rel=0.01)


def test_inflow_response_converges_to_constant_inflow():
    response = build_raw_batch("routed", inflow_m3s=50.0).inflow_response[0, -1]
    assert response * build_case("routed").forecaster.profile.mean_flow_m3s == pytest.approx(50, rel=0.03)


@pytest.mark.parametrize("missing_day_count", [0, 3, 11, 12, 40])
def test_age_of_last_flow_counts_across_window(missing_day_count):
    case = build_case("daily")
    row = case.rising_row
    basin = replace_rows(case.basin, slice(row - missing_day_count, row), flow_m3s=np.nan)
    columns = extract_features(case.forecaster, basin, row, [1], "unknown").columns.issue
    assert np.expm1(columns["log_age_days"]) == pytest.approx([missing_day_count])


def test_true_rain_between_segments_is_no_rain_correction():
    basin, forecaster = build_case("segmented")
    columns = extract_features(forecaster, basin, basin.inter_segment_gaps[-1].stop + 40, [1], "unknown").columns.issue
    assert abs(columns["rain_correction_45d"]) < 1
