"""The status of a forecast whose scheme failed its test, or has no basis."""

from dataclasses import replace

import numpy as np
import pytest
from forecast_helpers import ISSUE_TIME

from floodfan.reports.summaries.forecast import assess_forecast


@pytest.fixture(scope="module")
def forecasts(scheme, basin):
    return {rain: scheme.forecast(basin, at=ISSUE_TIME, rain=rain) for rain in ("unknown", "none")}


@pytest.mark.parametrize(("column", "value"), [("coverage_90", 0.6), ("crps_m3s", 1e6)])
def test_failed_test_is_a_warning_under_the_same_kind_of_rain(scheme, forecasts, column, value):
    scores = scheme.trial.scores.copy()
    scores.loc[(scores.rain == "unknown") & (scores.subset == "floods"), column] = value
    failed = replace(scheme, trial=replace(scheme.trial, scores=scores))
    assert assess_forecast(forecasts["unknown"]).codes == ()
    assert assess_forecast(replace(forecasts["unknown"], scheme=failed)).codes == ("scheme_unreliable",)
    assert assess_forecast(replace(forecasts["none"], scheme=failed)).codes == ()


@pytest.mark.parametrize(("rain_factor", "is_expected"), [(1, False), (0.3, True)])
def test_ungauged_scheme_of_a_dry_basin_is_a_warning(scheme, forecasts, rain_factor, is_expected):
    record = scheme.record
    record = replace(record, rain_mm=rain_factor * record.rain_mm, flow_m3s=np.full(len(record), np.nan))
    ungauged = replace(scheme, trial=None, forecaster=replace(scheme.forecaster, record=record, is_short=True))
    codes = assess_forecast(replace(forecasts["unknown"], scheme=ungauged)).codes
    assert ("scheme_unreliable" in codes) == is_expected
