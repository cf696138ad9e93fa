import os
import subprocess
import sys
from pathlib import Path

from numba.core.caching import CacheImpl

from floodfan.utils.compilation import create_kernel_decorator


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])

    @create_kernel_decorator(Path(__file__).parent)
    def double_value(value):
        return 2 * value

    assert double_value(21) == 42
    assert double_value.stats.cache_path is None


def test_cached_kernel_runs_without_the_compiler_and_another_then_compiles(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import numpy as np, pathlib\n"
        "from floodfan.utils.compilation import compile_subroutine, create_kernel_decorator\n"
        "allocate_values = compile_subroutine(lambda count: np.empty(count))\n"
        "@create_kernel_decorator(pathlib.Path(__file__).parent)\n"
        "def add_length(value): return value + len(allocate_values(3))\n",
        "utf-8",
    )
    program = (
        "import sys; from kernels import *; print(add_length(1), 'numba.np.linalg' in sys.modules, add_length({}))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    outputs = [
        subprocess.check_output([sys.executable, "-c", program.format(value)], env=environment, text=True).split()
        for value in (1, 0.5)
    ]
    assert outputs == [["4", "True", "4"], ["4", "False", "3.5"]]


def test_model_compiles_after_earlier_use_of_numba(tmp_path):
    """numba's own definitions of NumPy's functions are then tried before those for the SIMD vectors."""
    program = (
        "import numba; numba.njit(lambda: 0)()\n"
        "import floodfan, synthetic\n"
        "basin = floodfan.read_basin(synthetic.generate_weather(days=100, step_h=24, seed=1), area_km2=200)\n"
        "print(floodfan.simulate(basin, synthetic.draw_prior_sets(1, seed=1)).shape)"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == "(100, 1)"
