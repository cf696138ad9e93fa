"""The minimum of a loss function within a prior's support, by differential evolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from floodfan.inference.protocols import NanLog, Prior
from floodfan.utils.deferred import special
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress

POPULATION_SIZE = 64


class OptimizerOptions(NamedTuple):
    max_generation_count: int
    tolerance: float  # the standard deviation of the population's loss at which the search stops
    crossover_probability: float = 0.7


COARSE_SEARCH = OptimizerOptions(150, 1e-3)
FINE_SEARCH = OptimizerOptions(500, 1e-4)
HIGH_DIMENSIONAL_SEARCH = OptimizerOptions(250, 2e-3, 0.9)


def minimize_loss(
    compute_loss: Callable[[np.ndarray], np.ndarray],
    prior: Prior,
    options: OptimizerOptions,
    *,
    seed: int,
    progress: Progress,
    nan_log: NanLog | None = None,
) -> np.ndarray:
    """Return the best values of `prior.names`.

    `compute_loss` maps (set, parameter) to a loss for each set, on a log scale. A set whose loss is NaN or -inf is
    rejected, and added to `nan_log`.
    """
    from scipy.optimize import differential_evolution  # slow to import

    nan_log = nan_log or NanLog()
    rng = np.random.default_rng(seed)
    stage = Message("calibration.optimizing")

    def report_progress(intermediate_result: Any) -> None:  # SciPy stops the search if a callback returns true
        progress(stage, intermediate_result.nit / options.max_generation_count)

    def evaluate_population(prior_quantiles: np.ndarray) -> np.ndarray:
        rows = prior.from_normal(special.ndtri(prior_quantiles.T))
        losses = compute_loss(rows)
        failed_mask = ~(losses > -np.inf)
        nan_log.record(prior.names, rows[failed_mask])
        return np.where(failed_mask, np.inf, losses)

    progress(stage, 0)
    result = differential_evolution(
        evaluate_population,
        bounds=[(0, 1)] * len(prior.names),
        init=rng.random((POPULATION_SIZE, len(prior.names))),
        maxiter=options.max_generation_count,
        recombination=options.crossover_probability,
        tol=0,
        atol=options.tolerance,
        polish=False,
        vectorized=True,
        updating="deferred",
        rng=rng,
        callback=report_progress,
    )
    if not np.isfinite(result.fun) and nan_log.count:
        raise InputError(nan_log.append_first_example(Message("calibration.no_finite_likelihood")))
    if not np.isfinite(result.fun):
        raise InputError(Message("calibration.no_valid_set"))
    return prior.from_normal(special.ndtri(result.x))
