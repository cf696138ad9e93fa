"""The training samples of a basin, and the error model that a fit adapts to them."""

from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import build_case, issue_members

from floodfan.fitting.pretrained import load_networks
from floodfan.fitting.training_data import FaultMix, SampleBuilder
from floodfan.verification.scores import compute_sorted_crps

SCORED_ROWS = slice(100, 700)


@pytest.fixture(scope="module")
def samples():
    forecaster = build_case("daily").forecaster
    scored_mask = np.zeros(len(forecaster.record), bool)
    scored_mask[SCORED_ROWS] = True
    rng = np.random.default_rng(1)
    builder = SampleBuilder(
        forecaster,
        forecaster.fault_classifier,
        forecaster.record,
        scored_mask,
        fault_mix=FaultMix(10),
        rng=rng,
    )
    return builder.draw_samples(1000, 1000)


def compute_valid_rows(samples):
    """In a basin whose time unit is one step, the phase is the log of the lead."""
    return samples.rows[:, None] + np.exp(samples.batch.phase).round().astype(int)


@pytest.mark.parametrize("assumption", ["rain_known", "rain_unknown"])
class TestSamples:
    def test_outcomes_are_flows_without_injected_faults(self, samples, assumption):
        part = getattr(samples, assumption)
        forecaster = build_case("daily").forecaster
        expected = forecaster.record.flow_m3s[compute_valid_rows(part)] / forecaster.profile.mean_flow_m3s
        np.testing.assert_allclose(part.observed[part.weights > 0], expected[part.weights > 0], rtol=1e-6)

    def test_only_scored_outcomes_have_weight(self, samples, assumption):
        part = getattr(samples, assumption)
        np.testing.assert_array_equal(part.weights > 0, compute_valid_rows(part) < SCORED_ROWS.stop)

    def test_frequencies_undo_preference_for_high_water(self, samples, assumption):
        part = getattr(samples, assumption)
        flow_m3s = build_case("daily").basin.flow_m3s
        weighted_mean_m3s = np.average(flow_m3s[part.rows], weights=part.frequencies)
        assert weighted_mean_m3s == pytest.approx(flow_m3s[SCORED_ROWS].mean(), rel=0.04)


@pytest.mark.parametrize("rain", ["observed", "unknown"])
def test_adaptation_does_not_raise_error_on_later_years(scheme, basin, rain):
    adapted = scheme.forecaster
    pretrained = replace(adapted, error_model=replace(adapted.error_model, network=load_networks().error_network))
    rows = np.arange(len(scheme.record), len(basin) - 4, 3)
    leads = np.array([1, 4])
    observed_m3s = basin.flow_m3s[rows[:, None] + leads]
    crps, pretrained_crps = (
        compute_sorted_crps(np.sort(issue_members(model.create_engine(basin), rows, leads, rain)), observed_m3s).mean()
        for model in (adapted, pretrained)
    )
    assert crps < (0.97 if rain == "observed" else 1.02) * pretrained_crps


def test_adapted_weights_stay_near_pretrained_weights(scheme):
    adapted, pretrained = (
        np.concatenate([network.weights[name].ravel() for name in sorted(network.weights)])
        for network in (scheme.forecaster.error_model.network, load_networks().error_network)
    )
    assert 0 < np.linalg.norm(adapted - pretrained) < 0.2 * np.linalg.norm(pretrained)
