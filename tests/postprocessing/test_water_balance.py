import numpy as np
import pytest
from pretrained_forecasters import build_case

from floodfan.postprocessing.members import MemberParts
from floodfan.postprocessing.water_balance import limit_runoff

STEP_COUNT = 12
BASE_FLOW = 2.0


def compute_added_mm(rain_mm, demanded_mm, noise=0.0):
    """Return the runoff of each step, for `rain_mm` in the first step of a basin whose time unit is one step."""
    profile = build_case("daily").forecaster.profile
    rain = np.pad([rain_mm * profile.rain_per_mm], (0, STEP_COUNT - 1))
    base = np.full((1, STEP_COUNT, 1), BASE_FLOW)
    parts = MemberParts(base, base + demanded_mm * profile.rain_per_mm)
    return (limit_runoff(parts, rain[None], np.array([noise]), profile).ravel() - BASE_FLOW) / profile.rain_per_mm


def test_runoff_within_rain_is_unchanged():
    np.testing.assert_allclose(compute_added_mm(100, demanded_mm=7), 7)


@pytest.mark.parametrize(
    ("noise", "expected_mm"), [(-2, 103), (0, 103), (1, 103 * np.exp(0.14)), (5, 103 * np.exp(0.28))]
)
def test_total_runoff_stops_at_limit_of_member(noise, expected_mm):
    assert compute_added_mm(100, demanded_mm=40, noise=noise).sum() == pytest.approx(expected_mm)


def test_limited_runoff_recedes_exponentially():
    added_mm = compute_added_mm(100, demanded_mm=40)
    np.testing.assert_allclose(added_mm[3:6] / added_mm[2:5], np.exp(-2.5))


def test_light_rain_is_not_limited():
    np.testing.assert_allclose(compute_added_mm(5, demanded_mm=1), 1)
