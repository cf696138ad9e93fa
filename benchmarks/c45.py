"""floodfan.C45Classifier against scikit-learn's entropy tree, on one thread and a synthetic lake.

python benchmarks/c45.py [ROW_COUNT ...]

Speeds are scikit-learn's processor time over floodfan's. It has no rules, so rule extraction is compared with its fit.
Prediction is timed on batches of 1, 1,000 and 100,000 unseen rows, and of as many rows as the fit if that is more.
Memory is how far a fit raises the peak of a new process, floodfan's over scikit-learn's; it is measured on Linux only.
"""

import os

os.environ["NUMBA_NUM_THREADS"] = "1"

import ctypes
import multiprocessing
import re
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from sklearn.tree import DecisionTreeClassifier

import floodfan

VALUE_KINDS = "rounded", "continuous", "rounded, 10% missing"
TEST_ROW_COUNT = 100_000
BATCH_SIZES = 1, 1000, TEST_ROW_COUNT
MAX_ROW_COUNT_FOR_RULES = 100_000
MIN_MEASURABLE_KB = 5000  # a smaller fit can use memory that the process already holds


def generate_dataset(row_count, value_kind):
    """Return eight days each of rain and level and four sums of rain, and the level's class two days later."""
    rng = np.random.default_rng(7)
    day_count = row_count + 202
    rain_mm = rng.gamma(0.25, 16, day_count)
    response_m = lfilter([0.001], np.poly([0.6, 0.96]), rain_mm * rng.lognormal(0, 0.3, day_count))
    level_m = 3 + response_m + rng.normal(0, 0.01, day_count)
    rows = np.arange(200, day_count - 2)
    cumulative_mm = rain_mm.cumsum()
    rain_totals = [cumulative_mm[rows] - cumulative_mm[rows - lag] for lag in (3, 7, 15, 30)]
    rains = np.column_stack([rain_mm[rows - lag] for lag in range(8)] + rain_totals)
    levels = np.column_stack([level_m[rows - lag] for lag in range(8)])
    features = np.hstack([rains, levels] if value_kind == "continuous" else [rains.round(1), levels.round(2)])
    if "missing" in value_kind:
        features[rng.random(features.shape) < 0.1] = np.nan
    return features, np.searchsorted(np.quantile(level_m, [0.4, 0.75, 0.92, 0.98]), level_m[rows + 2])


def measure_processor_s(function, repeat_count):
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeat_count))


def measure_prediction_s(model, features, batch_size):
    """Return the time of a call. Each call gets other rows, so that the processor cannot learn their branches."""
    call_count = min(max(TEST_ROW_COUNT // batch_size, 1), 200)
    batches = np.resize(features, (call_count, batch_size, features.shape[1]))
    return measure_processor_s(lambda: [model.predict_proba(batch) for batch in batches], 5) / call_count


def read_memory_kb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text("ascii"))[1])


def measure_classifier(use_floodfan, row_count, value_kind):
    features, classes = generate_dataset(row_count + TEST_ROW_COUNT, value_kind)
    training_set = features[:row_count], classes[:row_count]
    test_features = features[row_count:]
    repeat_count = 3 if row_count < 100_000 else 1
    model = floodfan.C45Classifier() if use_floodfan else DecisionTreeClassifier(criterion="entropy", random_state=0)
    for values in (
        features[:500],
        np.arange(70_000.0)[:, None],
    ):  # loads the compiled code, for few and for many values
        model.fit(values, np.zeros(len(values), int)).predict(values[:500])

    is_linux = sys.platform == "linux"
    if is_linux:
        ctypes.CDLL(None).malloc_trim(0)  # releases the free memory that the fit could otherwise reuse
        Path("/proc/self/clear_refs").write_text("5", "ascii")  # resets this process's peak
        baseline_kb = read_memory_kb("VmRSS")
    results = {"fit": measure_processor_s(lambda: model.fit(*training_set), repeat_count)}
    results["memory"] = read_memory_kb("VmHWM") - baseline_kb if is_linux else np.nan
    batch_sizes = sorted({*BATCH_SIZES, max(row_count, TEST_ROW_COUNT)})
    results["predict"] = np.array([measure_prediction_s(model, test_features, size) for size in batch_sizes])
    results["accuracy"] = model.score(test_features, classes[row_count:])
    if use_floodfan and row_count <= MAX_ROW_COUNT_FOR_RULES:
        model.extract_rules(features[:2000], classes[:2000])
        results["rules"] = measure_processor_s(lambda: model.extract_rules(*training_set), repeat_count)
    return results


def measure_in_subprocess(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_classifier, *arguments).result()


def compare_classifiers(row_count, value_kind):
    peer = measure_in_subprocess(False, row_count, value_kind)
    own = measure_in_subprocess(True, row_count, value_kind)
    fit = f"{peer['fit'] / own['fit']:.1f}x"
    predict = ", ".join(f"{ratio:.1f}x" for ratio in peer["predict"] / own["predict"])
    rules = f"{peer['fit'] / own['rules']:.1f}x" if "rules" in own else ""
    memory = f"{own['memory'] / peer['memory']:.1f}x" if peer["memory"] > MIN_MEASURABLE_KB else ""
    accuracy = f"{own['accuracy']:.3f} / {peer['accuracy']:.3f}"
    return f"{own['fit']:.2f} | {fit} | {predict} | {rules} | {memory} | {accuracy}"


if __name__ == "__main__":
    print("| Rows | Values | Fit, s | Fit speed | Prediction speed | Rules speed | Memory | Accuracy, ours / theirs |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|")
    for row_count in map(int, sys.argv[1:] or (10_000, 100_000, 1_000_000)):
        for value_kind in VALUE_KINDS:
            print(f"| {row_count:,} | {value_kind} | {compare_classifiers(row_count, value_kind)} |", flush=True)
