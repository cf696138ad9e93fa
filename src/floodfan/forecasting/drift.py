"""Lasting changes in a scheme's record, from the residuals of its simulation."""

from floodfan.forecasting.scheme import FittedScheme
from floodfan.preprocessing.drift import DriftTest, detect_drift


def detect_scheme_drift(scheme: FittedScheme) -> DriftTest:
    """Test the whole record of `scheme`, with the final fit's simulation among the covariates."""
    return detect_drift(scheme.record, scheme.forecaster.simulated_m3s)
