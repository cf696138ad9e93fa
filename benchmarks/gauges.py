"""How often does the screening of rain gauges reject recorded values, and how often does it find injected faults?

python benchmarks/gauges.py RECORD

RECORD has three or more gauges. The model is fitted to the first half of its wet steps, and tested on the second.
"""

import sys
import time

import numpy as np

import floodfan
from floodfan.assimilation.gauge_screening import MEMORY_DAYS, compute_fault_probabilities, fit_gauge_model

TRIAL_COUNT = 200
LOCAL_STORM_MM = 20  # at one gauge, with a fifth of that or less at the median gauge

basin = floodfan.read_basin(sys.argv[1], area_km2=None if sys.argv[1].endswith(".toml") else 300)
wet_rows = np.flatnonzero((basin.gauge_rain_mm > 0).any(axis=1))
training_mm, test_mm = np.split(basin.gauge_rain_mm, [wet_rows[len(wet_rows) // 2]])
start_s = time.process_time()
model = fit_gauge_model(basin.gauges, training_mm, basin.step_h)
print(f"fit: {1000 * (time.process_time() - start_s):.0f} ms")
rng = np.random.default_rng(1)


def report_fraction(name, probabilities):
    probabilities = np.asarray(probabilities)
    print(
        f"{name:48} {len(probabilities):6} cases, {(probabilities > 0.5).sum():4} rejected "
        f"({(probabilities > 0.5).mean():.2%}), {(probabilities >= 0.2).mean():.2%} named"
    )


def inject_fault(candidate_mask, change_values, step_count=1):
    """Return the last probability of each trial, in which one gauge's last `step_count` values are changed."""
    memory_steps = basin.count_steps(days=MEMORY_DAYS) + 1
    probabilities = []
    for row, gauge in rng.choice(np.argwhere(candidate_mask), TRIAL_COUNT):
        window_mm = test_mm[max(row - memory_steps, 0) : row + 1].copy()
        window_mm[-step_count:, gauge] = change_values(window_mm[-step_count:, gauge])
        probabilities.append(compute_fault_probabilities(model, basin.gauges, window_mm)[-1, gauge])
    return probabilities


recorded = compute_fault_probabilities(model, basin.gauges, test_mm)
is_valid = ~np.isnan(test_mm)
medians_mm = np.ma.median(np.ma.masked_invalid(test_mm), axis=1).filled(np.nan)[:, None]
report_fraction("recorded values above 0", recorded[test_mm > 0])
report_fraction("recorded local storms", recorded[(test_mm >= LOCAL_STORM_MM) & (test_mm >= 5 * medians_mm)])
report_fraction("recorded zeros in wet steps", recorded[(test_mm == 0) & (test_mm > 0).any(axis=1)[:, None]])
for spike_mm in (50, 100, 200, 888):
    spikes = inject_fault(is_valid & (medians_mm < 2), lambda _, spike_mm=spike_mm: spike_mm)
    report_fraction(f"spike of {spike_mm} mm, median gauge under 2 mm", spikes)
for low_mm, high_mm in ((2, 10), (10, 30), (30, 1000)):
    is_in_range = (test_mm >= low_mm) & (test_mm < high_mm)
    report_fraction(f"tenfold error of {low_mm} to {high_mm} mm", inject_fault(is_in_range, lambda mm: 10 * mm))
for outage_steps in sorted({1, basin.count_steps(days=1), basin.count_steps(days=3)}):
    zeros = inject_fault((test_mm >= 5) & (medians_mm >= 5), lambda mm: 0 * mm, outage_steps)
    report_fraction(f"0 for {outage_steps * basin.step_h:g} h, now 5 mm or more", zeros)
