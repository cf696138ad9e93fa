from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from assertions import raises_input_error
from known_basins import AREA_KM2, TRUTH

import floodfan
from floodfan.calibration.objectives import SquaredErrors

FIXED = {name: value for name, value in TRUTH.items() if name not in ("K", "SM")}
SHORT_SAMPLER = {"method": "am", "chains": 8, "draws": 200}
pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")


class CalibrationRun(NamedTuple):
    draws: np.ndarray | None  # None if it was interrupted
    batch_count: int


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def run_calibration(daily_basin, checkpoint_path, monkeypatch):
    """Return a function that calibrates, and raises KeyboardInterrupt in the batch number `interrupt_at`."""
    compute_mean_squares = SquaredErrors.compute_mean_squares

    def run(*, interrupt_at=None, checkpoint=checkpoint_path, record=daily_basin, seed=1, sampler=SHORT_SAMPLER):
        batch_count = 0

        def count_batch(self, parameter_sets):
            nonlocal batch_count
            batch_count += 1
            if batch_count == interrupt_at:
                raise KeyboardInterrupt
            return compute_mean_squares(self, parameter_sets)

        monkeypatch.setattr(SquaredErrors, "compute_mean_squares", count_batch)
        settings = {"fixed": FIXED, "sampler": sampler}
        with suppress(KeyboardInterrupt):
            posterior = floodfan.calibrate(record, seed=seed, settings=settings, checkpoint=checkpoint)
            return CalibrationRun(posterior.draws, batch_count)
        return CalibrationRun(None, batch_count)

    return run


@pytest.mark.parametrize(("interrupt_at", "sampler"), [(5, SHORT_SAMPLER), (100, SHORT_SAMPLER), (250, {})])
def test_interrupted_calibration_resumes_to_same_draws(run_calibration, interrupt_at, sampler):
    expected = run_calibration(checkpoint=None, sampler=sampler)
    assert run_calibration(interrupt_at=interrupt_at, sampler=sampler).draws is None
    resumed = run_calibration(sampler=sampler)
    np.testing.assert_array_equal(resumed.draws, expected.draws)
    assert resumed.batch_count <= expected.batch_count - interrupt_at + 3


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:-11], lambda content: content[:-900] + bytes(8) + content[-892:]],
    ids=["truncated", "overwritten"],
)
def test_corrupt_checkpoint_does_not_change_draws(run_calibration, checkpoint_path, corrupt):
    run_calibration(interrupt_at=150)
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    np.testing.assert_array_equal(run_calibration().draws, run_calibration(checkpoint=None).draws)


def test_checkpoint_of_other_data_or_seed_is_ignored(run_calibration, daily_table):
    corrected_table = daily_table.copy()
    corrected_table.loc["2002-06-01", "flow_m3s"] += 0.01
    for options in ({"record": floodfan.read_basin(corrected_table, area_km2=AREA_KM2)}, {"seed": 2}):
        run_calibration()
        np.testing.assert_array_equal(
            run_calibration(**options).draws, run_calibration(checkpoint=None, **options).draws
        )


def test_unrelated_file_is_not_overwritten(run_calibration, checkpoint_path):
    checkpoint_path.write_bytes(b"my notes")
    with raises_input_error("calibration.checkpoint_is_other_file", path=checkpoint_path):
        run_calibration()
    assert checkpoint_path.read_bytes() == b"my notes"
