import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from known_basins import generate_known_table

from floodfan import Archive
from floodfan.operations.revisions import RevisionStore

# The write exceeds SQLite's cache, so it reaches the file before the process exits without a commit.
KILLED_WRITER = """
import os, pathlib, sys
from floodfan.operations.archive import ResumeState, open_archive
with open_archive(pathlib.Path(sys.argv[1]), writing=True) as tables:
    tables.set_resume_state(ResumeState("", 0, None, os.urandom(9_000_000)))
    os._exit(9)
"""


@pytest.fixture(scope="module")
def later_table(table):
    """The rows after the record of `scheme`."""
    return table["2004":]


@pytest.fixture(scope="module")
def window_steps(scheme):
    """A cycle simulates its new rows, and again the assimilation window of the previous cycle."""
    assert scheme.forecaster.profile.unit_steps == 1  # or step counts would depend on the position within a block
    return scheme.forecaster.profile.window_steps


@pytest.fixture
def run_cycle(scheme, archive_path):
    return lambda source, **options: scheme.forecast(source, archive=archive_path, **options)


@pytest.fixture(scope="module")
def forecast_from_cold_start(scheme):
    return replace(scheme, forecaster=replace(scheme.forecaster, checkpoints=None)).forecast


def test_cycles_with_late_and_corrected_observations_equal_continuous_runs(
    later_table, archive_path, run_cycle, forecast_from_cold_start, assert_same_members, window_steps
):
    """Each cycle delivers only its last rows. Every seventh lacks its latest rain, which the next one delivers."""
    known_rows = later_table[:200].copy()
    rain_column = known_rows.columns.get_loc("rain_mm")
    correction_ages = {30: 40, 60: 250}  # in steps, by cycle
    step_counts = []
    forecasts_by_number = {}
    run_cycle(known_rows)
    for cycle in range(100):
        known_rows = pd.concat([known_rows[:-1], later_table[len(known_rows) - 1 : len(known_rows) + 1]])
        if cycle % 7 == 0:
            known_rows.iloc[-1, rain_column] = np.nan
        if cycle in correction_ages:
            known_rows.iloc[-correction_ages[cycle], rain_column] += 25
        forecast = run_cycle(known_rows[-correction_ages.get(cycle, 3) :])
        step_counts.append(forecast.simulated_step_count)
        if cycle % 14 == 0 or cycle in (1, 30, 31, 60, 99):
            assert_same_members(forecast, forecast_from_cold_start(known_rows))
            forecasts_by_number[cycle + 2] = forecast
    assert max(np.delete(step_counts, list(correction_ages))) <= window_steps + 8  # the previous day's checkpoint
    assert 40 <= step_counts[30] < 140 + window_steps
    assert step_counts[60] < 300 + window_steps
    for number in (16, 44, 101):  # the first two precede a correction of their observations
        assert_same_members(Archive(archive_path).reproduce(number), forecasts_by_number[number])


def test_cycle_cost_is_independent_of_archive_length(
    run_cycle, forecast_from_cold_start, replace_values, assert_same_members, window_steps, monkeypatch
):
    table = generate_known_table(days=12 * 365, step_h=6, seed=1)["2004":]
    fetch_history = RevisionStore._fetch_history
    row_counts = []

    def count_fetched_rows(self, *arguments):
        rows = fetch_history(self, *arguments)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(RevisionStore, "_fetch_history", count_fetched_rows)
    costs = []
    for end_row in (5000, 5000 + 110 * 64):
        run_cycle(table[:end_row])
        row_counts.clear()
        forecast = run_cycle(table[end_row : end_row + 1])
        assert forecast.simulated_step_count == window_steps + 1
        costs.append((len(forecast.history), sum(row_counts)))
    assert costs[0] == costs[1]
    assert_same_members(forecast, forecast_from_cold_start(table[: end_row + 1]))

    # The window advances, and a correction before its start still takes effect.
    for first_row in range(end_row + 1, end_row + 200, 50):
        assert run_cycle(table[first_row : first_row + 50]).simulated_step_count == window_steps + 50
    corrected = table[: end_row + 201]
    for row in (9, end_row - 2000):  # the run then starts cold, after the years that the models have forgotten
        corrected = replace_values(corrected, row, "rain_mm", 80)
        forecast = run_cycle(corrected[row : row + 1])
        assert forecast.simulated_step_count == forecast.history.count_steps(days=4 * 365) + 1
        assert_same_members(forecast, forecast_from_cold_start(corrected))
    assert forecast.history.rain_mm[-2201] == 80


@pytest.mark.parametrize("column", ["rain_mm", "flow_m3s"])
def test_correction_within_fitted_record_invalidates_checkpoints(
    scheme, table, forecast_from_cold_start, replace_values, assert_same_members, window_steps, column
):
    original = table[:"2004-01-02"]
    corrected = replace_values(original, original.index.get_loc("2003-12-20 06:00"), column, 90)
    forecast = scheme.forecast(corrected)
    assert scheme.forecast(original).simulated_step_count == window_steps + 8 < forecast.simulated_step_count
    assert_same_members(forecast, forecast_from_cold_start(corrected))


def test_forecast_is_graded_after_its_horizon(table, rising_time, archive_path, run_cycle, run_command, tmp_path):
    future_rows = table[rising_time:][:9]
    forecast = run_cycle(table[:rising_time], rain=future_rows[["rain_mm"]][1:])
    assert list(Archive(archive_path).review().status) == ["open"]
    run_cycle(future_rows)
    grade = Archive(archive_path).review().iloc[0]
    peak_m3s = future_rows.flow_m3s[1:].max()
    assert grade.status == "graded"
    assert grade.flood
    assert grade.observed_peak_m3s == peak_m3s
    assert grade.peak_error == pytest.approx(forecast.table.q50.max() / peak_m3s - 1)
    for _ in range(2):  # the second run replaces the table
        assert run_command("archive", archive_path, "--out", tmp_path / "grades.csv")[0] == 0
    assert list(pd.read_csv(tmp_path / "grades.csv").status) == ["graded", "open"]


def test_forecast_is_not_graded_with_gap_at_peak(table, rising_time, archive_path, run_cycle, replace_values):
    run_cycle(table[:rising_time])
    run_cycle(replace_values(table[rising_time:][:9], slice(2, 5), "flow_m3s", np.nan))
    assert Archive(archive_path).review().status[0] == "too few readings"


def test_failed_or_killed_cycle_leaves_archive_unchanged(
    later_table, archive_path, run_cycle, window_steps, monkeypatch
):
    run_cycle(later_table[:10])
    original_bytes = archive_path.read_bytes()
    add = RevisionStore.add

    def add_on_full_disk(self, *arguments, **options):
        self._connection.execute("PRAGMA max_page_count = 1")
        return add(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(RevisionStore, "add", add_on_full_disk)
        with raises_input_error("operations.archive_unusable", text="database or disk is full"):
            run_cycle(later_table)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, archive_path], check=False).returncode == 9
    assert archive_path.read_bytes() != original_bytes  # the next reader must roll the journal back
    assert len(Archive(archive_path).review()) == 1
    assert run_cycle(later_table[10:11]).simulated_step_count == window_steps + 1


def test_late_row_erases_no_other_and_future_row_is_not_stored(
    later_table, run_cycle, forecast_from_cold_start, assert_same_members
):
    run_cycle(later_table[:60])
    with raises_input_error("forecasting.observation_in_future"):
        run_cycle(later_table[57:61].shift(freq="400D"), now=later_table.index[60])
    assert_same_members(run_cycle(later_table.iloc[[20, 59, 60]]), forecast_from_cold_start(later_table[:61]))


def test_concurrent_cycles_are_both_stored(later_table, archive_path, run_cycle):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_cycle, (later_table[:10], later_table[:11])))
    assert list(Archive(archive_path).review().number) == [1, 2]
