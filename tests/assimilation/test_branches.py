"""The responses of members that run in groups, against runs in which all members have the same rain."""

import numpy as np
import pytest
from pretrained_forecasters import build_case, record_error_model_arguments

from floodfan.domain.basin import Scenarios
from floodfan.postprocessing.features import ASSIMILATED, MODEL_COUNT
from floodfan.simulation.ensemble import Coupling
from floodfan.simulation.members import SET_COUNT

LEADS = np.array([1, 3, 6])
MEMBER_COUNT = 256
STORMS_MM = np.array([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1e-3], [2, 0, 0.5, 0, 0, 0], [0, 40, 25, 0, 3, 0]])


def compute_responses(layout_name, issue_count, future, **options):
    case = build_case(layout_name)
    rows = case.rising_row + np.arange(issue_count)
    return record_error_model_arguments(case.forecaster, case.basin, rows, LEADS, future, **options)[0].responses


def compute_member_responses(layout_name, storm_indices):
    """`storm_indices` is (issue, member)."""
    coupling = Coupling(rain_mm=STORMS_MM[storm_indices].swapaxes(1, 2))
    return compute_responses(layout_name, len(storm_indices), "unknown", coupling=coupling)


@pytest.mark.parametrize("layout_name", ["snow", "routed"])
def test_response_of_member_is_independent_of_rain_of_other_members(layout_name):
    rng = np.random.default_rng(1)
    wet_fractions = np.array([0, 0.02, 0.3, 0.6, 1, 0.3])[:, None]
    shape = len(wet_fractions), MEMBER_COUNT
    storm_indices = rng.integers(1, len(STORMS_MM), shape) * (rng.random(shape) < wet_fractions)
    uniform = [compute_member_responses(layout_name, np.full(shape, index)) for index in range(len(STORMS_MM))]
    expected = np.choose(storm_indices[:, None], uniform)
    assert expected.any()
    np.testing.assert_array_equal(compute_member_responses(layout_name, storm_indices), expected)


@pytest.mark.parametrize("storm_index", range(len(STORMS_MM)))
def test_mean_response_of_members_equals_response_to_stated_rain(storm_index):
    members = compute_member_responses("routed", np.full((1, MODEL_COUNT * SET_COUNT), storm_index))
    stated = compute_responses("routed", 1, Scenarios(STORMS_MM[[storm_index]]))
    expected = stated[0, LEADS - 1].reshape(len(LEADS), -1, MODEL_COUNT)[:, ASSIMILATED]
    np.testing.assert_allclose(members.reshape(len(LEADS), -1, MODEL_COUNT).mean(1), expected, rtol=1e-6)
