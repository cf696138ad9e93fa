"""The time of `floodfan.grade` on ten synthetic hourly years, and how often it names the true cause of a failure."""

import time
import timeit
from dataclasses import replace

import numpy as np
import pandas as pd
from known_causes import SNOW, generate_basin, grade_known_causes

from floodfan import grade
from floodfan.demo.synthetic import TRUE_PARAMETERS

REPEAT_COUNT = 11
SEEDS = range(11, 16)


def time_grading(basin, parameters, *, is_new):
    """Return the median processor time. A copy of `basin` has none of the arrays that an earlier call cached."""

    def grade_basin():
        return grade(replace(basin) if is_new else basin, parameters, floods=50).grades

    return np.median(timeit.repeat(grade_basin, timer=time.process_time, number=1, repeat=REPEAT_COUNT))


if __name__ == "__main__":
    snow_parameters = TRUE_PARAMETERS | SNOW
    snowy_basin = generate_basin(10, 1, snow_parameters)
    cases = {
        "flow only": (generate_basin(10, seed=1), TRUE_PARAMETERS),
        "snow, levels and a fitted rating": (
            replace(snowy_basin, level_m=20 + 0.4 * snowy_basin.flow_m3s**0.45),
            snow_parameters,
        ),
    }
    for name, (basin, parameters) in cases.items():
        new_s, repeated_s = (time_grading(basin, parameters, is_new=is_new) for is_new in (True, False))
        print(f"{name}: {new_s:.3f} s on a new basin, and {repeated_s:.3f} s on the same one")
    failures = pd.concat([grade_known_causes(10, seed) for seed in SEEDS], ignore_index=True)
    print(pd.crosstab(failures.true_cause, failures.cause, margins=True).to_string())
