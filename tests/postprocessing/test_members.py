"""The physical properties of the members. Those that draw an error model hold for any weights of the network."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from model_inputs import seeds
from pretrained_forecasters import build_case, build_storm, issue_members, record_error_model_arguments, replace_rows
from scipy.signal import find_peaks

from floodfan.domain.basin import Scenarios
from floodfan.postprocessing.features import IssueFeatures
from floodfan.postprocessing.lead_features import LeadFeatures
from floodfan.postprocessing.members import Spread, compose_members, compute_scores, run_network
from floodfan.simulation.ensemble import ManualOverrides

STEP_COUNT = 40
LEADS = np.arange(1, STEP_COUNT + 1)
RAIN_TOTALS_MM = 0, 12, 60, 500
MAX_RUNOFF_RATIO = 1.37


@cache
def record_case_arguments(*, total_mm=None, inflow_m3s=10.0, flow_factor=1.0):
    """Return the arguments of `predict_members` on a rising river below a dam. A `total_mm` of None is unknown rain."""
    case = build_case("routed")
    row = case.rising_row
    basin = replace_rows(case.basin, row, flow_m3s=flow_factor * case.basin.flow_m3s[row])
    future = "unknown" if total_mm is None else build_storm(total_mm, STEP_COUNT, 3)
    overrides = ManualOverrides(inflow_m3s=np.full((STEP_COUNT, 1), inflow_m3s))
    return record_error_model_arguments(case.forecaster, basin, row, LEADS, future, overrides=overrides)


def draw_error_model(seed):
    """Return an error model with random weights and spread factors."""
    rng = np.random.default_rng(seed)
    model = build_case("routed").forecaster.error_model
    weights = {
        name: rng.normal(0, 1 / np.sqrt(len(layer)), layer.shape).astype(np.float32)
        for name, layer in model.network.weights.items()
    }
    factors = type(model.spread_factors)(*rng.uniform(0.75, 1.8, (2, 3, 4)))
    return replace(model, network=replace(model.network, weights=weights), spread_factors=factors, min_flow=0.01)


def predict_members(model, total_mm, **options):
    """Return the (lead, member) flow in units of the mean flow."""
    return model.predict_members(*record_case_arguments(total_mm=total_mm, **options))[0]


def assert_nondecreasing(scenario_members):
    lower = np.array(scenario_members[:-1])
    np.testing.assert_array_less(lower * (1 - 1e-5) - 1e-5, scenario_members[1:])


@settings(max_examples=12)
@given(seeds)
def test_rain_lowers_no_member_below_that_without_rain(seed):
    model = draw_error_model(seed)
    for total_mm in (3, 60):
        assert_nondecreasing([predict_members(model, 0), predict_members(model, total_mm)])


@pytest.mark.parametrize("layout_name", ["daily", "snow", "ten_minutes"])
def test_peak_quantiles_of_pretrained_network_rise_with_rain(layout_name):
    basin, forecaster = build_case(layout_name)
    totals_mm = np.r_[0, np.geomspace(1, 600, 14)]
    storms = Scenarios(np.vstack([build_storm(total_mm, STEP_COUNT, 3).rain_mm for total_mm in totals_mm]))
    engine = forecaster.create_engine(basin)
    for row in np.linspace(len(forecaster.record), len(basin) - 1, 8).astype(int):
        peaks_m3s = issue_members(engine, np.full(len(totals_mm), row), LEADS, storms).max(1)
        quantiles_m3s = np.quantile(peaks_m3s, [0.05, 0.5, 0.95], axis=1)
        assert (quantiles_m3s / np.maximum.accumulate(quantiles_m3s, axis=1)).min() > 0.995


@pytest.mark.parametrize("total_mm", [None, 12])
@settings(max_examples=12)
@given(seeds)
def test_more_inflow_lowers_no_member(total_mm, seed):
    model = draw_error_model(seed)
    assert_nondecreasing([predict_members(model, total_mm, inflow_m3s=inflow) for inflow in (0.0, 10.0, 900.0)])


@pytest.mark.parametrize("total_mm", [None, 9])
@settings(max_examples=12)
@given(seeds)
def test_higher_latest_flow_lowers_no_member(total_mm, seed):
    """With more rain, random weights would exhaust the water balance, and earlier runoff would then leave less."""
    model = draw_error_model(seed)
    assert_nondecreasing([predict_members(model, total_mm, flow_factor=factor) for factor in (0, 0.1, 0.9, 1, 1.3, 10)])


@settings(max_examples=12)
@given(seeds)
def test_added_runoff_is_within_rain(seed):
    model = draw_error_model(seed)
    rain_per_mm = build_case("routed").forecaster.profile.rain_per_mm
    dry = predict_members(model, 0)
    ratios = [(predict_members(model, total) - dry).sum(0) / (total * rain_per_mm) for total in RAIN_TOTALS_MM[1:]]
    assert np.max(ratios) < MAX_RUNOFF_RATIO


def test_members_rise_to_one_peak_and_recede_without_oscillation():
    members = predict_members(build_case("routed").forecaster.error_model, 60)
    assert max(len(find_peaks(member, prominence=0.02 * member.max())[0]) for member in members.T) == 1


@pytest.mark.parametrize("total_mm", [None, 12])
def test_numpy_and_jax_give_same_members(total_mm):
    model = draw_error_model(1)
    batch = model.network.build_batch(LeadFeatures(IssueFeatures(*record_case_arguments(total_mm=total_mm))))

    def run_forward_pass(weights, batch, scores):
        return compose_members(run_network(weights, batch), batch, scores, Spread()).with_rain

    arguments = model.network.weights, batch, compute_scores(batch.phase, model.noise)
    np.testing.assert_allclose(
        jax.jit(run_forward_pass)(*arguments), run_forward_pass(*arguments), rtol=1e-3, atol=1e-3
    )


@settings(max_examples=12)
@given(seeds)
def test_member_with_known_rain_increases_with_its_score(seed):
    network = draw_error_model(seed).network
    batch = network.build_batch(LeadFeatures(IssueFeatures(*record_case_arguments(total_mm=12, flow_factor=0.5))))
    scores = np.linspace(-3, 3, 25, dtype=np.float32)[None, None]
    members = compose_members(run_network(network.weights, batch), batch, scores, Spread()).with_rain
    assert np.diff(members).min() >= 0
