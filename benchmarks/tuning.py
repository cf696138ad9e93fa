"""The processor time and the size of a slider's result, for an hourly scheme on ten synthetic hourly years.

python benchmarks/tuning.py SCHEME
"""

import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
from known_causes import generate_basin

import floodfan
from floodfan.workspace.store import Workspace
from floodfan.workspace.tuning import TuningRequest, get_tuning_start, grade_parameters
from floodfan.workspace.versions import add_version

REQUEST_COUNT = 100

if __name__ == "__main__":
    scheme = floodfan.load(sys.argv[1])
    forecaster = replace(scheme.forecaster, record=generate_basin(10, seed=1), checkpoints=None)
    scheme = replace(scheme, forecaster=forecaster, trial=None)
    with tempfile.TemporaryDirectory() as directory, closing(Workspace(directory, create=True)) as workspace:
        version_id = add_version(workspace, "benchmark", "synthetic", scheme).id
        flood_count = len(get_tuning_start(workspace, version_id).floods)
        times_s = []
        for capacity_mm in np.linspace(10, 100, REQUEST_COUNT):
            start_s = time.process_time()
            request = TuningRequest(parameters={"SM": capacity_mm})
            body = grade_parameters(workspace, version_id, request).model_dump_json()
            times_s.append(time.process_time() - start_s)
    median_ms, p95_ms = 1000 * np.percentile(times_s, [50, 95])
    print(f"{flood_count} floods: median {median_ms:.0f} ms, 95% {p95_ms:.0f} ms, {len(body) / 1000:.0f} kB")
