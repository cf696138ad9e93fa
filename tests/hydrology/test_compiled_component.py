import os
import subprocess
import sys

import numpy as np
import pytest
from model_inputs import build_forcing, draw_xinanjiang_sets

from floodfan.hydrology import compiled_component
from floodfan.hydrology.compiled_component import _advance_branches
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import Channel, MuskingumReach
from floodfan.hydrology.simd import LANE_COUNT
from floodfan.hydrology.xinanjiang import Xinanjiang


def test_components_share_one_compiled_loop_and_run_their_own_kernels():
    """Without attenuation, the channel delays a pulse by L = 2 steps, and the reach by KE = 1 step."""
    parameter_set = ParameterSets.from_mapping({"CS": 0.0, "L": 2.0, "KE": 1.0, "XE": 0.5})
    pulse = np.array([[1.0], [0], [0], [0]])
    arguments = pulse, Forcing(pulse, np.zeros(4), np.zeros(4)), np.array([4])
    channel_outflow, _ = Channel(parameter_set, step_h=1, lane_count=LANE_COUNT).record_states(*arguments)
    reach_outflow, _ = MuskingumReach(parameter_set, step_h=1, index=0, lane_count=LANE_COUNT).record_states(*arguments)
    assert channel_outflow[:, 0].tolist() == [0, 0, 1, 0]
    assert reach_outflow[:, 0].tolist() == [0, 1, 0, 0]
    assert len(_advance_branches.signatures) == 1


@pytest.mark.parametrize("is_rain_shared", [True, False])
def test_flow_is_independent_of_block_width(monkeypatch, is_rain_shared):
    """The block of AVX-512 runs on any processor, because LLVM splits its registers."""
    monkeypatch.setattr(compiled_component, "get_block_width", lambda: 32)
    monkeypatch.setattr(compiled_component, "get_register_width", lambda: 8)
    parameter_sets = draw_xinanjiang_sets(40, seed=3)
    forcing = build_forcing(3, 3, 1500)
    rain_mm = forcing.rain_mm if is_rain_shared else forcing.rain_mm.repeat(40, axis=1)
    expected = Xinanjiang(parameter_sets, step_h=3, lane_count=1).run(forcing.rain_mm, forcing)
    np.testing.assert_array_equal(Xinanjiang(parameter_sets, step_h=3, lane_count=32).run(rain_mm, forcing), expected)


@pytest.mark.parametrize(("features", "expected_width"), [("", 16), ("+avx2,-avx512f", 16), ("+avx2,+avx512f", 32)])
def test_block_width_follows_features_that_numba_targets(features, expected_width):
    script = "from floodfan.hydrology.simd import get_block_width; print(get_block_width())"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    assert int(output) == expected_width
