"""The peak levels of floods: the rating of each flood's date, and a forecast's error in level."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import RatingCurve
from floodfan.domain.floods import Flood
from floodfan.domain.rating import flow_to_level, select_curve
from floodfan.forecasting.water_levels import fit_rating
from floodfan.verification.grades import Tolerances, compute_level_errors


class FloodLevels(NamedTuple):
    """One flood's observed peak level, and the curve that turns its forecast flows into levels."""

    curve: RatingCurve
    peak_m3s: float
    peak_m: float
    is_observed: bool  # otherwise `peak_m` is the curve's level for `peak_m3s`

    def convert_flow(self, flow_m3s: float) -> float:
        return float(flow_to_level(self.curve, np.array(flow_m3s)))

    def score_peak(self, forecast_m3s: float, basis_m3s: float, tolerances: Tolerances) -> dict[str, Any]:
        """Return the level errors of the peak `forecast_m3s`, which was forecast when the flow was `basis_m3s`."""
        rated_peak_m = self.convert_flow(self.peak_m3s)
        return compute_level_errors(
            self.convert_flow(forecast_m3s),
            self.peak_m,
            # The rise is the curve's, so that a wrong datum cannot widen the tolerance.
            basis_m=self.peak_m - rated_peak_m + self.convert_flow(basis_m3s),
            flow_margin_m=rated_peak_m - self.convert_flow((1 - tolerances.min_level_flow_fraction) * self.peak_m3s),
            tolerances=tolerances,
        )


def find_flood_levels(basin: Basin, floods: Sequence[Flood]) -> dict[Flood, FloodLevels]:
    """Return the levels of every one of `floods`, or of none if `basin` has no rating.

    A flood uses the configured curve that applies at its peak, or else the one fitted to the latest levels and flows.
    """
    curves = basin.config.rating or _fit_curves(basin)
    if not curves:
        return {}
    levels = {}
    for flood in floods:
        peak_row = flood.first_row + int(np.nanargmax(basin.flow_m3s[flood.rows]))
        curve = select_curve(curves, basin.times[peak_row]) if len(curves) > 1 else curves[0]
        peak_m3s = basin.flow_m3s[peak_row]
        is_observed = bool(np.isfinite(basin.level_m[peak_row]))  # levels that miss the peak would give a lower one
        peak_m = np.nanmax(basin.level_m[flood.rows]) if is_observed else flow_to_level(curve, peak_m3s)
        levels[flood] = FloodLevels(curve, float(peak_m3s), float(peak_m), is_observed)
    return levels


@lru_cache(maxsize=1)  # one record is graded with many parameter sets
def _fit_curves(basin: Basin) -> tuple[RatingCurve, ...]:
    is_paired = ~np.isnan(basin.level_m) & (basin.flow_m3s > 0)
    pairs = pd.DataFrame({"level": basin.level_m[is_paired], "flow": basin.flow_m3s[is_paired]}, basin.times[is_paired])
    rating = fit_rating(pairs, basin) if len(pairs) else None
    return (rating.curve,) if rating else ()
