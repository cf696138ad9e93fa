import numpy as np
import pandas as pd
import pytest

from floodfan.preprocessing.lag_regression import find_complete_rows, fit_lag_regression


@pytest.mark.parametrize("seed", range(10))
def test_regression_equals_least_squares_on_explicit_lags(seed):
    rng = np.random.default_rng(seed)
    lag_count = int(rng.integers(1, 12))
    inputs = rng.exponential(size=500) * (rng.random(500) < 0.3)
    targets = np.convolve(inputs, rng.random(4))[:500] + rng.normal(size=500)
    inputs[rng.random(500) < 0.02] = np.nan
    targets[rng.random(500) < seed / 15] = np.nan
    features = np.column_stack([*(pd.Series(inputs).shift(lag) for lag in range(lag_count)), np.ones(500)])
    is_complete = np.isfinite(features).all(axis=1)
    assert list(find_complete_rows(inputs, lag_count)) == list(is_complete)

    is_used = is_complete & np.isfinite(targets)
    features = features[is_used]
    weights, (squared_error,), *_ = np.linalg.lstsq(features, targets[is_used])
    variances = np.diag(np.linalg.inv(features.T @ features)) * squared_error / len(features)
    regression = fit_lag_regression(inputs, targets, is_used, lag_count)
    assert regression.weights == pytest.approx(weights[:-1])
    assert regression.standard_errors == pytest.approx(np.sqrt(variances[:-1]))
