"""The least-squares regression of a series on the preceding values of another."""

from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import ThreadpoolController


class LagRegression(NamedTuple):
    """The arrays have shape (lag,), from lag 0."""

    weights: np.ndarray
    standard_errors: np.ndarray


def find_complete_rows(inputs: np.ndarray, lag_count: int) -> np.ndarray:
    """Return a mask of the rows of `inputs` that are finite, as are the `lag_count` - 1 rows before them."""
    rows = np.arange(len(inputs))
    return rows - np.maximum.accumulate(np.where(np.isfinite(inputs), -1, rows)) >= lag_count


def fit_lag_regression(inputs: np.ndarray, targets: np.ndarray, is_used: np.ndarray, lag_count: int) -> LagRegression:
    """Regress `targets` on a constant and on `inputs` at `lag_count` lags, in the rows where `is_used`.

    The arrays have shape (row,). A used row has a finite target, and is one of `find_complete_rows`.
    """
    padded = np.r_[np.zeros(lag_count - 1), np.where(np.isfinite(inputs), inputs, 0)]
    targets = np.where(is_used, targets, 0)
    usage = is_used.astype(float)
    row_count = usage.sum()

    def sum_lagged_products(factors: np.ndarray) -> np.ndarray:
        return np.correlate(padded, factors, "valid")[::-1]

    with _limit_blas_threads():
        # Raising both lags by one shifts the used rows by one. That changes the sum of products only by the rows at
        # the edges of their runs, so the matrix of all lagged inputs is never built.
        edge_signs = np.diff(usage, append=0)
        edge_inputs = sliding_window_view(padded, lag_count)[edge_signs != 0, ::-1]
        increments = (edge_inputs.T * edge_signs[edge_signs != 0]) @ edge_inputs
        gram = np.full((lag_count + 1, lag_count + 1), row_count)
        gram[0, :-1] = sum_lagged_products(usage * padded[lag_count - 1 :])
        for lag in range(1, lag_count):
            gram[lag, lag:-1] = gram[lag - 1, lag - 1 : -2] + increments[lag - 1, lag - 1 : -1]
        gram[:-1, -1] = sum_lagged_products(usage)
        inverse_gram = np.linalg.pinv(np.triu(gram) + np.triu(gram, 1).T, hermitian=True)
        moments = np.append(sum_lagged_products(targets), targets.sum())
        weights = inverse_gram @ moments
        residual_variance = max(targets @ targets - weights @ moments, 0) / max(row_count, 1)
    return LagRegression(weights[:-1], np.sqrt(np.diag(inverse_gram)[:-1].clip(0) * residual_variance))


def _limit_blas_threads() -> AbstractContextManager[object]:
    """On a busy machine, the threads of BLAS spend far longer waiting for each other than computing."""
    return _find_thread_pools().limit(limits=1, user_api="blas")


@cache
def _find_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
