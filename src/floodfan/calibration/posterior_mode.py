"""The mode of a posterior and its Laplace approximation, by the Levenberg-Marquardt method in normal space."""

from typing import NamedTuple

import numpy as np

from floodfan.calibration.flood_likelihood import FloodLikelihood
from floodfan.inference.protocols import Prior
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_DIFFERENCE_STEP = 0.04  # wide enough to see past the kinks of the model's thresholds
_MAX_STEP = 1.5
_INITIAL_DAMPING = 2.0
_DAMPING_FACTORS = 4.0 ** np.arange(-4, 5)  # all are tried at once, each in its own lane
_ITERATION_COUNTS = 5, 25  # before and after the autocorrelation of the errors is estimated
_MIN_GAIN = 0.05  # in log density


class PosteriorMode(NamedTuple):
    point: np.ndarray  # in the prior's normal space
    values: np.ndarray
    precision: np.ndarray  # the inverse of the covariance there
    likelihood: FloodLikelihood  # with the autocorrelation time of the errors

    def draw_points(self, pair_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return antithetic pairs of points from the normal approximation."""
        factor = np.linalg.cholesky(np.linalg.inv(self.precision))
        offsets = rng.standard_normal((pair_count, len(self.point))) @ factor.T
        return self.point + np.vstack([offsets, -offsets])

    def redraw_coordinates(self, points: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `points` with the coordinates in `mask` drawn from the normal approximation, given the others."""
        covariance = np.linalg.inv(self.precision[np.ix_(mask, mask)])
        shifts = (points - self.point)[:, ~mask] @ self.precision[np.ix_(~mask, mask)] @ covariance
        redrawn = points.copy()
        redrawn[:, mask] = (
            rng.multivariate_normal(self.point[mask], covariance, len(points), method="cholesky") - shifts
        )
        return redrawn


def find_posterior_mode(likelihood: FloodLikelihood, prior: Prior) -> PosteriorMode:
    """Descend from the centre of `prior`. `likelihood` must have its names."""
    identity = np.eye(len(prior.names))
    point = np.zeros(len(identity))
    precision = identity
    damping = _INITIAL_DAMPING
    for stage, iteration_count in enumerate(_ITERATION_COUNTS):
        if stage:
            likelihood = likelihood.estimate_autocorrelation(prior.from_normal(point))
        for _ in range(iteration_count):
            nearby_points = np.vstack([point, point + _DIFFERENCE_STEP * identity])
            gradient, hessian = likelihood.linearize(prior.from_normal(nearby_points))
            gradient = gradient / _DIFFERENCE_STEP + point
            precision = hessian / _DIFFERENCE_STEP**2 + identity
            if not np.isfinite(precision).all():
                raise InputError(Message("calibration.no_finite_likelihood"))
            dampings = damping * _DAMPING_FACTORS
            steps = np.linalg.solve(precision + dampings[:, None, None] * identity, -gradient)
            candidates = np.vstack([point + steps.clip(-_MAX_STEP, _MAX_STEP), point])
            log_densities = likelihood(prior.from_normal(candidates)) - (candidates**2).sum(1) / 2
            if not np.isfinite(log_densities).any():
                raise InputError(Message("calibration.no_valid_set"))
            best = int(np.nanargmax(log_densities))
            point = candidates[best]
            if log_densities[best] - log_densities[-1] < _MIN_GAIN:
                break
            damping = dampings[best]
    return PosteriorMode(point, prior.from_normal(point), precision, likelihood)
