"""The error of a rating, which adds to that of the flow in each member's level."""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.forecasting.water_levels import LevelEnsemble, Rating

_EXTRAPOLATION_ERROR_FRACTION = 0.2  # of the height above the curve's top; assumed, not measured
_RESIDUAL_MEMORY_H = 24
_INVERSION_POINT_COUNT = 2000


class RatingError(NamedTuple):
    """The error of `rating`, in a forecast from the last row of `history` that has the shifted rating of `levels`."""

    levels: LevelEnsemble
    rating: Rating
    history: Basin

    def perturb_levels(self, flow_m3s: np.ndarray) -> np.ndarray:
        """Return the levels in m of the (..., lead, member) `flow_m3s`, with a lasting error per member.

        Its deviation is the rating's in high flow, and shrinks with √flow below that. It is smaller while the time and
        the flow are near those of an observed level, whose residual has shifted the rating.
        """
        levels, rating, history = self
        lead_count, member_count = flow_m3s.shape[-2:]
        rated_m = levels.convert_to_level(flow_m3s)
        deviation_m = rating.deviation_m * np.sqrt(np.minimum(flow_m3s / rating.high_flow_m3s, 1))
        if levels.is_level_observed and (present_m3s := history.flow_m3s[-1]) > 0:
            lead_h = history.step_h * np.arange(1, lead_count + 1)[:, None]
            flow_ratio = np.minimum(flow_m3s, present_m3s) / np.maximum(flow_m3s, present_m3s)
            deviation_m *= np.sqrt(1 - flow_ratio * np.exp(-2 * lead_h / _RESIDUAL_MEMORY_H))
        known_level_m = max(levels.max_rated_level_m, levels.current_level_m if levels.is_level_observed else -np.inf)
        deviation_m = np.hypot(deviation_m, _EXTRAPOLATION_ERROR_FRACTION * np.maximum(rated_m - known_level_m, 0))
        return rated_m + deviation_m * _draw_scores(member_count)

    def compute_equivalent_peaks_m3s(self, flow_m3s: np.ndarray) -> np.ndarray:
        """Return the (..., member) flows that give the peaks of `perturb_levels` by the rating without its error."""
        peaks_m = self.perturb_levels(flow_m3s).max(axis=-2)
        max_m3s = self.levels.convert_to_flow(float(peaks_m.max()))
        grid_m3s = max_m3s * np.linspace(0, 1, _INVERSION_POINT_COUNT) ** 2
        return np.interp(peaks_m, np.maximum.accumulate(self.levels.convert_to_level(grid_m3s)), grid_m3s)


def add_rating_error(levels: LevelEnsemble, rating: Rating, history: Basin, flow_m3s: pd.DataFrame) -> LevelEnsemble:
    """Return `levels`, which `rating` gives for the (valid time, member) `flow_m3s`, with its `RatingError`."""
    members_m = RatingError(levels, rating, history).perturb_levels(flow_m3s.to_numpy())
    return levels._replace(members=pd.DataFrame(members_m, flow_m3s.index, flow_m3s.columns))


@cache
def _draw_scores(member_count: int) -> np.ndarray:
    """Return evenly spaced standard normal quantiles, in an order that is independent of the members' other noise."""
    scores = [NormalDist().inv_cdf((index + 0.5) / member_count) for index in range(member_count)]
    return np.random.default_rng(0).permutation(scores)
