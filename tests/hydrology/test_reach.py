import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gamma

from floodfan.hydrology.component import Forcing
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.reach import Reach, ReachLayer, compute_kernel
from floodfan.hydrology.routing import MuskingumReach

STEPS_H = st.sampled_from([0.5, 1, 6, 24])
LAYERS = st.builds(ReachLayer, st.just(0.0), st.floats(0, 60), st.floats(0, 20), st.floats(-1, 0.5), st.integers(1, 4))
REACHES = st.builds(
    lambda low, high, above_m3s, loss: Reach((low, high._replace(above_m3s=above_m3s)), loss),
    LAYERS,
    LAYERS,
    st.floats(1, 150),
    st.floats(0, 0.5),
)


def generate_flood(step_count, seed=0):
    return np.random.default_rng(seed).gamma(0.5, 120, step_count)


@given(LAYERS, STEPS_H)
def test_kernel_is_a_distribution_with_the_travel_time_as_its_mean(layer, step_h):
    kernel = compute_kernel(layer, step_h)
    assert kernel.min() >= 0
    assert kernel.sum() == pytest.approx(1, abs=1e-12)
    assert kernel @ np.arange(len(kernel)) * step_h == pytest.approx(layer.travel_time_h, rel=2e-3, abs=1e-3)


def test_short_steps_approach_the_delayed_nash_cascade():
    step_h = 0.05
    kernel = compute_kernel(ReachLayer(0, lag_h=4, KE=3, XE=0, segment_count=3), step_h)
    expected = gamma.pdf(np.arange(len(kernel)) * step_h, 3, loc=4, scale=3)
    np.testing.assert_allclose(kernel / step_h, expected, atol=2e-4)


def test_segment_equals_the_muskingum_reach_of_a_basin():
    inflow_m3s = np.r_[0, generate_flood(80)]
    component = MuskingumReach(ParameterSets.from_mapping({"KE": 7, "XE": 0.15}), step_h=3, index=0)
    zeros = np.zeros(len(inflow_m3s))
    expected_m3s = component.run(inflow_m3s[:, None], Forcing(zeros[:, None], zeros, zeros))[:, 0]
    routed_m3s = Reach((ReachLayer(0, 0, 7, 0.15, 1),)).route_series(inflow_m3s, 3)
    np.testing.assert_allclose(routed_m3s, expected_m3s, atol=0.01)


def test_lag_translates_a_flood_that_muskingum_would_flatten():
    pulse_m3s = np.r_[0, 100, np.zeros(40)]
    assert Reach((ReachLayer(0, 18, 0, 0, 1),)).route_series(pulse_m3s, 1)[19] == pytest.approx(100)
    assert Reach((ReachLayer(0, 0, 18, 0.5, 1),)).route_series(pulse_m3s, 1).max() < 10


@given(REACHES, STEPS_H)
def test_volume_is_conserved_except_for_the_stated_loss(reach, step_h):
    drain_step_count = max(map(len, reach.compute_kernels(step_h)))
    inflow_m3s = np.r_[0, generate_flood(30), np.zeros(drain_step_count)]
    assert reach.route_series(inflow_m3s, step_h).sum() == pytest.approx((1 - reach.loss_fraction) * inflow_m3s.sum())


@given(REACHES, STEPS_H, st.integers(0, 39))
def test_more_inflow_never_lowers_the_outflow(reach, step_h, row):
    inflow_m3s = generate_flood(40)
    raised_m3s = inflow_m3s + 90 * (np.arange(40) == row)
    assert (reach.route_series(raised_m3s, step_h) >= reach.route_series(inflow_m3s, step_h) - 1e-9).all()


@given(REACHES, STEPS_H)
def test_past_and_future_add_up_to_the_whole_series(reach, step_h):
    past_m3s = generate_flood(max(map(len, reach.compute_kernels(step_h))))
    future_m3s = generate_flood(36, seed=1).reshape(1, 12, 3)
    routed_m3s = reach.route_future(future_m3s, step_h) + reach.route_past(past_m3s[None, ::-1], 12, step_h)[..., None]
    expected_m3s = [reach.route_series(np.r_[past_m3s, member], step_h)[-12:] for member in future_m3s[0].T]
    np.testing.assert_allclose(routed_m3s[0].T, expected_m3s, atol=1e-9)
