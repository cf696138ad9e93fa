from dataclasses import replace

import numpy as np
import pytest
from assertions import raises_input_error
from forecast_helpers import get_verdict_parameters
from known_basins import AREA_KM2

import floodfan
from floodfan.fitting.holdout import PeakRecorder
from floodfan.forecasting.hindcast import record_forecasts


def test_peak_and_volume_intervals_are_calibrated(scheme):
    coverage = scheme.trial.outlooks.query("subset == 'all'")
    np.testing.assert_allclose(coverage[["peak_coverage_90", "volume_coverage_90"]], 0.9, atol=0.07)
    assert (coverage.peak_time_coverage_90 > 0.85).all()
    assert (coverage.rises < coverage.cases).all()


def test_exceedance_probabilities_beat_base_rate(scheme):
    scores = scheme.trial.chances.query("threshold_m3s == threshold_m3s.min()").set_index("rain")
    assert scores.brier.observed < 0.4 * scores.usual_brier.observed
    assert scores.brier.unknown < scores.usual_brier.unknown


def score_peaks_and_volumes(forecaster, basin, rain, thresholds_m3s):
    recorder = PeakRecorder(basin, forecaster, rain)
    record_forecasts(forecaster.create_engine(basin), recorder, rain)
    return recorder.compute_scores(thresholds_m3s)


def test_peak_scores_equal_those_of_separate_forecasts(scheme, basin):
    first_row = len(scheme.record) - 1
    threshold_m3s = float(np.median(basin.flow_m3s))
    basin = basin.head(first_row + 20 + 8)
    scores = score_peaks_and_volumes(scheme.forecaster, basin, "observed", [threshold_m3s, 1e9])

    forecasts = [scheme.forecast(basin, at=time, rain="observed") for time in basin.times[first_row:-8]]
    peaks_m3s = np.array([forecast.table.observed.max() for forecast in forecasts])
    lower, _, upper = np.array([forecast.outlook().peak_m3s for forecast in forecasts]).T
    assert scores.coverage.cases[0] == 20
    assert scores.coverage.peak_coverage_90[0] == np.mean((lower <= peaks_m3s) & (peaks_m3s <= upper))
    errors = np.array([forecast.chance_above(threshold_m3s) for forecast in forecasts]) - (peaks_m3s > threshold_m3s)
    expected_brier = np.mean(errors[basin.flow_m3s[first_row:-8] <= threshold_m3s] ** 2)
    assert 0 < scores.brier_scores.brier[0] == pytest.approx(expected_brier)


@pytest.mark.parametrize(("period_steps", "expected_count"), [(3, 500), (30, 0)])
def test_peaks_are_scored_only_if_horizon_has_observations(scheme, basin, period_steps, expected_count):
    sparse = replace(basin, flow_m3s=np.where(np.arange(len(basin)) % period_steps, np.nan, basin.flow_m3s))
    scores = score_peaks_and_volumes(scheme.forecaster, sparse, "unknown", [50])
    assert min(scores.coverage.cases[0], 500) == expected_count


def test_persistence_is_graded_beside_scheme_and_peaks_one_lead_late(scheme):
    grades = scheme.trial.updated_grades.set_index(["forecaster", "rain", "lead_h"]).sort_index()
    assert grades.loc[("persistence", "unknown", 6), ["peak", "peak_time"]].tolist() == [1, 1]
    assert grades.loc[("persistence", "unknown", 24), "peak_time"] == 0
    assert grades.nse["scheme", "observed", 24] > 0.9 > grades.nse["scheme", "unknown", 24]


def test_single_flood_cannot_be_split(table):
    settings = {"likelihood": "floods_gaussian", "floods": 1}
    with raises_input_error("forecasting.too_few_floods", flood_count=1):
        floodfan.fit(floodfan.read_basin(table, area_km2=AREA_KM2), settings=settings)


@pytest.mark.parametrize(
    ("area_km2", "code"),
    [
        (300, "reports.check_passed"),
        (3000, "calibration.loss_exceeds_evaporation"),
        (130, "calibration.runoff_ratio_high"),
    ],
)
def test_water_balance_detects_wrong_area_before_fit(table, area_km2, code):
    check = floodfan.check(table.assign(pet_mm=0.7 * table.pet_mm), area_km2=area_km2)
    assert code in get_verdict_parameters(check)
