"""Flows from observed levels, so that a level updates a forecast or a hindcast as a flow does.

A step's flow depends only on that step and earlier ones. It is therefore the same at every later issue time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from floodfan.assimilation.screening import remove_rejected_values
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig, RatingCurve
from floodfan.domain.rating import (
    apply_rating,
    describe_rated_flows,
    find_implausible_levels,
    flow_to_level,
    level_to_flow,
)
from floodfan.domain.suspect_values import Ruling
from floodfan.forecasting.water_levels import (
    HIGH_FLOW_QUANTILE,
    MAX_SCATTER_M,
    Rating,
    collect_pairs,
    count_recent_steps,
    find_first_rating_time,
    fit_plausible_rating,
)

_REFIT_PERIOD_UNITS = "D", "M", "Y"

_ratings: WeakKeyDictionary[Basin, dict[bytes, Rating | None]] = WeakKeyDictionary()


def fill_flows_from_levels(
    basin: Basin, fitted: Basin, rulings: Sequence[Ruling] = (), reference: Basin | None = None
) -> Basin:
    """Return `basin` with a flow from the rating in each step that has a plausible level and no flow.

    `fitted` is the scheme's record. A value that `rulings` reject gives no flow, and is no part of a fitted rating.
    `reference` is as in `select_rating`.
    """
    rows = np.flatnonzero(np.isnan(basin.flow_m3s) & ~np.isnan(basin.level_m))
    if len(rows) == 0:
        return basin
    remaining = remove_rejected_values(basin, rulings)
    flow_m3s = basin.flow_m3s.copy()
    if curves := basin.config.rating:
        rows = rows[~find_implausible_levels(curves, basin.level_m[rows])]
        flow_m3s[rows], _ = apply_rating(curves, basin.times[rows], remaining.level_m[rows])
    else:
        pairs = collect_pairs(fitted, remaining)
        reference = fitted if reference is None else reference
        for curve, curve_rows in _iterate_fitted_curves(remaining, pairs, reference, rows):
            curve_rows = curve_rows[~find_implausible_levels([curve], basin.level_m[curve_rows])]
            flow_m3s[curve_rows] = level_to_flow(curve, remaining.level_m[curve_rows])
    if rated_count := int(np.isfinite(flow_m3s[rows]).sum()):
        return replace(basin, flow_m3s=flow_m3s).with_note(describe_rated_flows(rated_count))
    return basin


def _iterate_fitted_curves(
    basin: Basin, pairs: pd.DataFrame, reference: Basin, rows: np.ndarray
) -> Iterator[tuple[RatingCurve, np.ndarray]]:
    """Yield each fitted curve, with those of `rows` to which it applies.

    A row's curve is fitted to the pairs before its calendar year. If those were too few, it is fitted to the pairs
    before its month, or else before its day. A fit for every row would make a hindcast a thousand times slower.
    """
    first_time = find_first_rating_time(pairs, reference)
    if first_time is None:
        return
    times = basin.times[rows].to_numpy()
    fit_times = np.full_like(times, np.datetime64("NaT", "s"))
    for unit in _REFIT_PERIOD_UNITS:
        period_starts = times.astype(f"datetime64[{unit}]")
        fit_times = np.where(period_starts > first_time.to_datetime64(), period_starts, fit_times)
    low_pairs = pairs[pairs.flow < np.nanquantile(reference.flow_m3s, HIGH_FLOW_QUANTILE)].sort_index()
    for fit_time in np.unique(fit_times[~np.isnat(fit_times)]):
        if rating := _get_rating(pairs[pairs.index < fit_time], reference, basin.config):
            curve_rows = rows[fit_times == fit_time]
            shifts_m = _compute_recent_residuals_m(
                rating.curve, low_pairs, basin.times[curve_rows], count_recent_steps(reference)
            )
            yield rating.curve, curve_rows[~(abs(shifts_m) > MAX_SCATTER_M)]


def _get_rating(pairs: pd.DataFrame, reference: Basin, config: BasinConfig) -> Rating | None:
    """Fit each rating once, since one cycle of an archive builds its history several times."""
    digest = sha256(pairs.to_numpy().tobytes() + pairs.index.asi8.tobytes() + repr(config.levels_m).encode()).digest()
    ratings = _ratings.setdefault(reference, {})
    if digest not in ratings:
        ratings[digest] = fit_plausible_rating(pairs, reference, config)
    return ratings[digest]


def _compute_recent_residuals_m(
    curve: RatingCurve, pairs: pd.DataFrame, times: pd.DatetimeIndex, pair_count: int
) -> np.ndarray:
    """Return the median residual of the last `pair_count` of `pairs` before each of `times`. It reveals a new datum."""
    pairs = pairs.iloc[max(pairs.index.searchsorted(times[0]) - pair_count, 0) : pairs.index.searchsorted(times[-1])]
    residuals_m = pairs.level - flow_to_level(curve, pairs.flow.to_numpy())
    return residuals_m.rolling(pair_count, min_periods=1).median().reindex(times, method="ffill").to_numpy()
