"""A run that resumes from checkpoints, against an unbroken run."""

from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import (
    LAYOUTS,
    build_case,
    create_latest_engine,
    inject_later_faults,
    issue_members,
    replace_rows,
)

from floodfan.domain.suspect_values import Ruling
from floodfan.simulation.checkpoints import CHECKPOINT_PERIOD_DAYS

LEADS = 1, 2, 7
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}  # cumulative sums start at another row, which can change a float32 input


def save_checkpoints(forecaster, basin, row):
    return create_latest_engine(forecaster, basin, row).build_checkpoints()


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_cycles_with_faulty_data_equal_unbroken_run(layout_name):
    case = build_case(layout_name)
    basin = inject_later_faults(case)
    if basin.is_segmented:
        gap = basin.inter_segment_gaps[-1]
        rows = np.array([gap.start - 9, gap.start - 1, gap.stop, gap.stop + 1, gap.stop + 25, gap.stop + 26])
    else:
        rows = case.rising_row + np.array([-40, -1, 0, 4])
    checkpoints = None
    members = []
    for row in rows:
        engine = create_latest_engine(case.forecaster, basin, row, checkpoints=checkpoints)
        members.append(issue_members(engine, row, LEADS))
        checkpoints = engine.build_checkpoints()
    expected = issue_members(case.forecaster.create_engine(basin), rows, LEADS)
    np.testing.assert_allclose(members, expected, **TOLERANCE)


@pytest.mark.parametrize("series", ["rain_mm", "flow_m3s"])
@pytest.mark.parametrize("age_steps", [0, 5, 8, 14])
def test_late_correction_equals_unbroken_run(series, age_steps):
    case = build_case("snow")
    basin, forecaster = case
    row = case.rising_row
    first_version = replace_rows(basin, row - age_steps, **{series: 0.8 * getattr(basin, series)[row - age_steps] + 3})
    checkpoints = save_checkpoints(forecaster, first_version, row)
    resumed = create_latest_engine(forecaster, basin, row + 1, checkpoints=checkpoints)
    unbroken = create_latest_engine(forecaster, basin, row + 1)
    np.testing.assert_allclose(
        issue_members(resumed, row + 1, LEADS), issue_members(unbroken, row + 1, LEADS), **TOLERANCE
    )


def test_late_acceptance_equals_unbroken_run():
    case = build_case("daily")
    row = case.rising_row
    spike_row = row - 7
    basin = replace_rows(case.basin, spike_row, flow_m3s=5000.0)
    rulings = [Ruling("accept", "flow_m3s", basin.times[spike_row], 5000.0)]
    checkpoints = save_checkpoints(case.forecaster, basin, row)
    resumed = create_latest_engine(case.forecaster, basin, row, checkpoints=checkpoints, rulings=rulings)
    unbroken = create_latest_engine(case.forecaster, basin, row, rulings=rulings)
    np.testing.assert_allclose(issue_members(resumed, row, LEADS), issue_members(unbroken, row, LEADS), **TOLERANCE)


def test_rain_gap_longer_than_kept_history_equals_unbroken_run():
    basin, forecaster = build_case("daily")
    basin = replace_rows(basin, slice(len(forecaster.record), None), rain_mm=np.nan)
    row = len(basin) - 1
    resumed = create_latest_engine(forecaster, basin, row, checkpoints=save_checkpoints(forecaster, basin, row - 1))
    unbroken = create_latest_engine(forecaster, basin, row)
    np.testing.assert_allclose(resumed.open_loop.flow_m3s[-5:], unbroken.open_loop.flow_m3s[-5:], **TOLERANCE)


def test_next_cycle_simulates_one_window_and_at_most_one_block():
    case = build_case("routed")
    basin, forecaster = case
    row = case.rising_row
    engine = create_latest_engine(forecaster, basin, row + 1, checkpoints=save_checkpoints(forecaster, basin, row))
    assert engine.simulated_step_count <= forecaster.profile.window_steps + forecaster.profile.unit_steps


def test_recent_correction_resumes_from_periodic_checkpoint():
    case = build_case("daily")
    basin, forecaster = case
    row = case.rising_row
    corrected = replace_rows(basin, row - 10, rain_mm=basin.rain_mm[row - 10] + 1)
    engine = create_latest_engine(forecaster, corrected, row, checkpoints=save_checkpoints(forecaster, basin, row))
    assert 10 < engine.simulated_step_count <= 2 * CHECKPOINT_PERIOD_DAYS + forecaster.profile.window_steps


def test_digest_is_independent_of_nan_bit_pattern():
    basin, forecaster = build_case("daily")
    positive, negative = (
        forecaster.prepare_history(replace_rows(basin, 1200, flow_m3s=value)).hasher.compute_digests([1700])
        for value in (np.nan, -np.nan)
    )
    assert positive == negative


def test_checkpoint_after_issue_time_is_not_used():
    case = build_case("daily")
    basin, forecaster = case
    row = case.rising_row
    with_later_states = replace(forecaster, checkpoints=save_checkpoints(forecaster, basin, row + 8))
    resumed = with_later_states.create_engine(basin, first_issue_row=row)
    expected = issue_members(create_latest_engine(forecaster, basin, row), row, LEADS)
    np.testing.assert_allclose(issue_members(resumed, row, LEADS), expected, **TOLERANCE)
