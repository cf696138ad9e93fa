"""Given parameters in units per step, on the synthetic 6-hourly record."""

import pytest
from assertions import raises_input_error
from known_basins import TRUTH

from floodfan.api.arguments import prepare_calibration
from floodfan.calibration.parameter_units import convert_step_units

OUTFLOW_FACTOR = (1 - (1 - 0.6) ** 0.25) / 0.6  # KI + KG is 0.6 a day
PER_STEP = TRUTH | {
    "KI": 0.35 * OUTFLOW_FACTOR,
    "KG": 0.25 * OUTFLOW_FACTOR,
    "CI": 0.6**0.25,
    "CG": 0.98**0.25,
    "L": 8.5 / 6,
}


def test_conversion_recovers_the_true_values():
    assert PER_STEP | convert_step_units(PER_STEP, 6) == pytest.approx(TRUTH)


@pytest.mark.parametrize("values", [PER_STEP, TRUTH | {"L": 8.5 / 6}])
def test_values_per_step_are_refused_unless_the_check_is_off(basin, values):
    with raises_input_error("calibration.parameters_per_step"):
        prepare_calibration(basin, {"fixed": values}, for_fit=True)
    _, settings = prepare_calibration(basin, {"fixed": values, "check_parameter_units": False}, for_fit=True)
    assert settings.fixed == values


@pytest.mark.parametrize("changes", [{}, {"K": 0.4}, {"SM": 80.0}, {"CS": 0.8}])
def test_true_or_merely_poor_values_are_accepted(basin, changes):
    assert prepare_calibration(basin, {"fixed": TRUTH | changes}, for_fit=True)[1].fixed == TRUTH | changes
