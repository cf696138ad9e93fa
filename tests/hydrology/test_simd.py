import numpy as np
import pytest

from floodfan.hydrology.compiled_component import CompiledComponent
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.simd import branch_on_any, iterate_lanes


class Power(CompiledComponent):
    @classmethod
    def emit_steps(cls, block):
        with block.loop_over_steps() as step:
            block.emit_outflow(step, block.load_inflow(step) ** block.parameters[0])
        return 0


def double_repeatedly(value, count):
    """Return value × 2^count."""
    (doubled,) = branch_on_any(
        count > 1, lambda: iterate_lanes(count, lambda x: (x + x,), (value,)), lambda: (value + value,)
    )
    return doubled


class Doubling(CompiledComponent):
    @classmethod
    def emit_steps(cls, block):
        with block.loop_over_steps() as step:
            block.emit_outflow(step, double_repeatedly(block.parameters[0], block.load_inflow(step)))
        return 0


def run_kernel(component_class, parameters, inflow):
    component = component_class(parameters[:, None], np.empty((0, len(parameters))), step_h=1, lane_count=8)
    return component.run(inflow, Forcing(inflow, np.zeros(len(inflow)), np.zeros(len(inflow))))


def test_vector_power_matches_c_library():
    rng = np.random.default_rng(8)
    bases = np.vstack([rng.random((40, 100)), 10 ** rng.uniform(-25, 0, (40, 100))])
    exponents = rng.uniform(-1, 3, 100)
    np.testing.assert_allclose(run_kernel(Power, exponents, bases), bases**exponents, rtol=2e-11)


def test_vector_power_is_exact_at_base_1():
    assert (run_kernel(Power, np.linspace(-1, 100, 8), np.ones((1, 8))) == 1).all()


@pytest.mark.parametrize("max_count", [1, 6])
def test_branches_and_loops_act_on_each_lane_when_compiled_and_in_numpy(max_count):
    values = np.arange(1.0, 12)
    counts = np.random.default_rng(1).integers(1, max_count + 1, (30, len(values))).astype(float)
    expected = values * 2**counts
    np.testing.assert_array_equal(run_kernel(Doubling, values, counts), expected)
    np.testing.assert_array_equal(double_repeatedly(np.tile(values, (30, 1)), counts), expected)
