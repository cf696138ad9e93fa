import numpy as np
import pytest

from floodfan.assimilation.assessment import detect_unexplained_rise


@pytest.mark.parametrize(
    ("sqrt_flow", "simulated_sqrt_flow", "expected"),
    [
        pytest.param([1, 1, 2.5], [1, 1, 1], True, id="jump"),
        pytest.param([1, 1.6, 2.2], [1, 1, 1], True, id="rise over two steps"),
        pytest.param([1, np.nan, 2.5, np.nan], [1, 1, 1, 1], True, id="missing flows"),
        pytest.param([1, 3, 2.9], [1, 1, 1], False, id="recession"),
        pytest.param([1, 1, 2.5], [1, 1, 2.2], False, id="simulated rise"),
        pytest.param([3, 3, 3.1], [1, 1, 1], False, id="constant bias"),
        pytest.param([1, 1, 1.1], [3, 2, 0.5], False, id="simulated recession"),
        pytest.param([1, 1, 2.5], [2, 2, 2], False, id="near the simulation"),
        pytest.param([np.nan, 3], [1, 1], False, id="one flow"),
        pytest.param([np.nan, np.nan], [1, 1], False, id="no flow"),
    ],
)
def test_unexplained_rise_is_detected(sqrt_flow, simulated_sqrt_flow, expected):
    assert detect_unexplained_rise(np.array(sqrt_flow, float), np.array(simulated_sqrt_flow, float)) is expected
