"""The hourly steps that lie within longer rain totals."""

from types import SimpleNamespace

import numpy as np
import pytest

from floodfan.domain.observations import ObservedSeries, Spans
from floodfan.domain.timeline import HOUR_S, TimeGrid
from floodfan.preprocessing.resampling import find_midway_times

HOURLY = range(7)


@pytest.mark.parametrize(
    ("edges_h_by_gauge", "expected_h"),
    [
        ([HOURLY], []),
        ([[0, 3, 4, 6]], [1, 2, 5]),
        ([np.arange(7) + 0.75], []),  # each total ends less than a step later
        ([[0, 6], HOURLY], []),
        ([[0, 6], [0, 6], HOURLY], [1, 2, 3, 4, 5]),
        ([[0, 6], [0, 2, 6], [0, 4, 6]], [1, 3, 5]),
        ([[0, 24]], []),  # a daily total is untimed rain instead
    ],
)
def test_midway_times(edges_h_by_gauge, expected_h):
    series = {}
    for index, edges_h in enumerate(edges_h_by_gauge):
        edges_s = (np.array(edges_h) * HOUR_S).astype(np.int64)
        series[f"rain_{index}_mm"] = ObservedSeries("rain", Spans(edges_s[:-1], edges_s[1:], np.ones(len(edges_s) - 1)))
    times = find_midway_times(SimpleNamespace(series=series), TimeGrid(HOUR_S, HOUR_S, 6, 0))
    assert (times.astype(np.int64) // HOUR_S).tolist() == expected_h
