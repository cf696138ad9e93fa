"""The mean rain of a basin and of its sub-basins, from its rain gauges or its own column."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin import Basin, match_gauges, to_gauge_column
from floodfan.domain.basin_config import BasinConfig, CatchmentConfig
from floodfan.domain.gap_filling import find_runs
from floodfan.domain.observations import to_subbasin_column
from floodfan.domain.timeline import DAY_S
from floodfan.preprocessing.checks import validate_dry_steps
from floodfan.preprocessing.resampling import ResampledSeries
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names

_THIESSEN_MESH_SIZE = 300  # points along each side
_MAX_GAUGE_DISTANCE_DEGREES = 5
_MIN_UNTIMED_RAIN_MM = 2
_MEAN_TOLERANCE_MM = 1e-5
_ROUNDED_MEAN_TOLERANCE_MM = 0.051  # of a mean that the input gives to one decimal
_INFERRED_MEAN_TOLERANCE = 0.01  # relative
_MAX_INFERENCE_ROW_COUNT = 500


class ArealRain(NamedTuple):
    rain_mm: np.ndarray  # (step,)
    spread_mm: np.ndarray  # (step,): daily totals divided among their steps, where `rain_mm` is missing
    subbasins_mm: np.ndarray  # (step, sub-basin), from either kind of rain
    weights: dict[str, float]  # of each gauge in `rain_mm`; empty if it is not computed from gauges


class GaugeWeighting(NamedTuple):
    """The weights of the gauges in the mean rain of one area."""

    weights: np.ndarray  # (gauge,), with a sum of 1
    fallback_weights: np.ndarray  # (gauge, gauge): row i divides the weight of gauge i when that is missing

    @classmethod
    def from_weights(cls, weights: np.ndarray) -> GaugeWeighting:
        """Return the weighting in which the other gauges replace a missing one in proportion to their `weights`."""
        return cls(weights, np.tile(weights, (len(weights), 1)))

    def compute_mean_mm(self, rain_mm: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `rain_mm`, with shape (step, gauge). It is NaN only where all used gauges are."""
        used_gauges = np.flatnonzero(self.weights + self.fallback_weights[self.weights > 0].sum(axis=0))
        weights = self.weights[used_gauges]
        # With the small term, any other gauge replaces one whose fallbacks are all missing too.
        fallback_weights = self.fallback_weights[np.ix_(used_gauges, used_gauges)] + 1e-9 * (weights + 1e-3)
        is_missing = np.isnan(rain_mm)
        has_value = ~is_missing[:, used_gauges].all(axis=1)
        mean_mm = np.zeros(len(rain_mm))
        for gauge, weight, fallbacks in zip(used_gauges, weights, fallback_weights, strict=True):
            weighted_mm = weight * rain_mm[:, gauge]
            if len(rows := np.flatnonzero(is_missing[:, gauge] & has_value)):
                others_mm = rain_mm[rows][:, used_gauges]
                other_weights = np.where(np.isnan(others_mm), 0, fallbacks)
                weighted_mm[rows] = weight * np.nansum(others_mm * fallbacks, axis=1) / other_weights.sum(axis=1)
            mean_mm += weighted_mm
        return mean_mm.round(7)


class GaugeAverager:
    """Recomputes the areal rain of `basin` without some gauge values, in the steps where it is a mean of the gauges.

    That mean has the configured weights. A column `rain_mm` that the user computed has the weights which reproduce it
    in the `fitted` record. Any other areal rain is independent of the gauges, and is never changed.
    """

    def __init__(self, basin: Basin, fitted: Basin) -> None:
        config = basin.config
        areas: list[CatchmentConfig] = [*config.subbasins] or [config]
        self._basin = basin
        self._fitted = fitted
        self._weightings = [build_gauge_weighting(area, basin.gauges, config.places) for area in areas]
        self._area_fractions = _compute_area_fractions(config)

    def recompute_rain(self, rows: np.ndarray, is_removed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rain of `rows`, and that by (row, sub-basin), without the (row, gauge) values `is_removed`."""
        basin = self._basin
        rain_mm = basin.rain_mm[rows]
        subbasins_mm = basin.subbasin_rain_mm[rows]
        recorded_mm = basin.gauge_rain_mm[rows]
        remaining_mm = np.where(is_removed, np.nan, recorded_mm)
        is_changed = is_removed.any(axis=1)

        _, old_mm = _compute_area_means(self._weightings, self._area_fractions, recorded_mm)
        new_subbasins_mm, new_mm = _compute_area_means(self._weightings, self._area_fractions, remaining_mm)
        is_mean = is_changed & (abs(rain_mm - old_mm) <= _MEAN_TOLERANCE_MM)
        rain_mm[is_mean] = new_mm[is_mean]
        subbasins_mm[is_mean] = new_subbasins_mm[is_mean, : subbasins_mm.shape[1]]

        if (is_given := is_changed & ~is_mean).any() and (weighting := self._inferred_weighting):
            old_mm = weighting.compute_mean_mm(recorded_mm)
            is_match = np.isclose(rain_mm, old_mm, rtol=_INFERRED_MEAN_TOLERANCE, atol=_ROUNDED_MEAN_TOLERANCE_MM)
            # Gauges that were copies of each other have no unique weights, but no mean exceeds all of its terms.
            max_remaining_mm = np.fmax.reduce(remaining_mm, axis=1) + _ROUNDED_MEAN_TOLERANCE_MM
            is_given &= is_match | ((rain_mm > max_remaining_mm) & (rain_mm < np.fmax.reduce(recorded_mm, axis=1)))
            rain_mm[is_given] = weighting.compute_mean_mm(remaining_mm[is_given])
            subbasins_mm[is_given] = rain_mm[is_given, None]
        return rain_mm, subbasins_mm

    @cached_property
    def _inferred_weighting(self) -> GaugeWeighting | None:
        """The weights by least squares, or None unless they reproduce nine in ten wet steps of the fitted record."""
        fitted = self._fitted
        rows = np.flatnonzero((fitted.rain_mm > 0) & ~np.isnan(fitted.gauge_rain_mm).any(axis=1))
        rows = rows[-_MAX_INFERENCE_ROW_COUNT:]
        if not fitted.gauges or len(rows) <= 2 * len(fitted.gauges):
            return None
        gauges_mm = fitted.gauge_rain_mm[rows]
        weights = np.linalg.lstsq(gauges_mm, fitted.rain_mm[rows])[0].clip(min=0)
        weights /= weights.sum() or 1
        is_reproduced = np.isclose(
            fitted.rain_mm[rows], gauges_mm @ weights, rtol=_INFERRED_MEAN_TOLERANCE, atol=_ROUNDED_MEAN_TOLERANCE_MM
        )
        weights = np.append(weights, 0)[match_gauges(self._basin.gauges, fitted.gauges)]
        if is_reproduced.mean() < 0.9 or not weights.any():
            return None
        return GaugeWeighting.from_weights(weights / weights.sum())


def compute_areal_rain(
    name: str | Message, resampled: ResampledSeries, config: BasinConfig, *, is_update: bool
) -> ArealRain:
    """Return the mean rain from the rain series of `resampled`, and append any notes to it.

    Args:
        name: of the record, for messages.
        is_update: whether this is later data of a fitted record, which may lack configured gauges and have any gaps.
    """
    rain = _combine_rain_series(name, resampled, config, is_update=is_update)
    for index, computed_mm in enumerate(rain.subbasins_mm.T):
        explicit_mm = resampled.series.get(to_subbasin_column(index))
        if explicit_mm is not None:
            np.copyto(computed_mm, explicit_mm, where=~np.isnan(explicit_mm))
    return rain


def parse_gauge_name(column: str) -> str | None:
    """Return the gauge of a column of the clean table, or None if it is not a gauge's rain."""
    match = re.fullmatch("rain_(.+)_mm", column)
    return match[1] if match else None


def build_gauge_weighting(
    area: CatchmentConfig, gauges: Sequence[str], coordinates: Mapping[str, Sequence[float]]
) -> GaugeWeighting:
    """Weight `gauges` by `area.weights`, or by Thiessen polygons within `area.outline`, or else equally.

    `coordinates` has the longitude and latitude of each gauge, in degrees.
    """
    if area.outline and not area.weights:
        points = {normalize_text(gauge): point for gauge, point in coordinates.items()}
        for gauge in gauges:
            if normalize_text(gauge) not in points:
                raise InputError(Message("records.gauge_coordinates_missing", gauge=gauge))
        gauge_points = np.array([points[normalize_text(gauge)] for gauge in gauges])
        return _compute_thiessen_weighting(np.array(area.outline), gauge_points)
    configured = {normalize_text(gauge): weight for gauge, weight in area.weights.items()}
    weights = np.array([configured.get(normalize_text(gauge), 0.0) if configured else 1.0 for gauge in gauges])
    return GaugeWeighting.from_weights(weights / (weights.sum() or 1))


def _combine_rain_series(
    name: str | Message, resampled: ResampledSeries, config: BasinConfig, *, is_update: bool
) -> ArealRain:
    """Combine the column `rain_mm` with the mean of the gauges."""
    series = resampled.series
    gauges = [gauge for column in series if (gauge := parse_gauge_name(column))]
    areas: list[CatchmentConfig] = [*config.subbasins] or [config]
    has_weights = any(area.weights or area.outline for area in areas)
    weightings = [build_gauge_weighting(area, gauges, config.places) for area in areas] if gauges else []
    can_average = any(weighting.weights.any() for weighting in weightings)

    normalized_gauges = set(map(normalize_text, gauges))
    configured_gauges = dict.fromkeys(gauge for area in areas for gauge in area.weights)
    absent_gauges = [gauge for gauge in configured_gauges if normalize_text(gauge) not in normalized_gauges]
    can_omit_gauges = is_update and ("rain_mm" in series or not gauges)
    if (absent_gauges and not is_update) or (has_weights and not can_average and not can_omit_gauges):
        available = truncate_names(gauges) or Message("records.none")
        if absent_gauges:
            raise InputError(Message("records.gauge_missing", name=name, gauge=absent_gauges[0], gauges=available))
        raise InputError(Message("records.no_weighted_gauge", name=name, gauges=available))
    if absent_gauges and gauges:
        resampled.notes.append(Message("records.weighted_gauges_absent", gauges=truncate_names(absent_gauges)))

    # Without weights, the column takes precedence over the gauges from its first value to its last.
    direct = _get_direct_rain(resampled, len(config.subbasins))
    is_valid = ~np.isnan(direct.rain_mm)
    is_covered = is_valid
    if not is_update:
        is_covered = np.maximum.accumulate(is_valid) & np.maximum.accumulate(is_valid[::-1])[::-1]
    is_direct_preferred = is_valid.any() and not has_weights
    if is_direct_preferred and not is_update:
        validate_dry_steps(name, "rain_mm", direct.rain_mm)
    if not can_average:
        return direct
    if is_direct_preferred and all(np.isnan(series[to_gauge_column(gauge)][~is_covered]).all() for gauge in gauges):
        return direct

    averaged = _average_gauges(resampled, gauges, weightings, config)
    for gauge, weight in averaged.weights.items():
        if weight and not is_update:
            validate_dry_steps(name, to_gauge_column(gauge), series[to_gauge_column(gauge)])
    if len(gauges) > 1 and not has_weights:
        resampled.notes.append(Message("records.equal_gauge_weights", count=len(gauges)))
    uses_direct = np.isnan(averaged.rain_mm) & is_valid if has_weights else is_covered
    rain_mm = np.where(uses_direct, direct.rain_mm, averaged.rain_mm)
    spread_mm = np.where(np.isnan(averaged.spread_mm), direct.spread_mm, averaged.spread_mm)
    subbasins_mm = np.where(
        uses_direct[:, None], direct.subbasins_mm, averaged.subbasins_mm[:, : len(config.subbasins)]
    )
    return ArealRain(rain_mm, np.where(np.isnan(rain_mm), spread_mm, np.nan), subbasins_mm, averaged.weights)


def _get_direct_rain(resampled: ResampledSeries, subbasin_count: int) -> ArealRain:
    """Return the areal rain that the input provides itself, in the columns `rain_mm` and `spread_rain_mm`."""
    missing = np.full(resampled.grid.step_count, np.nan)
    rain_mm = resampled.series.get("rain_mm", missing)
    spread_mm = resampled.spread_mm.get("rain_mm", missing)
    is_unknown = np.isnan(spread_mm) & np.isnan(rain_mm)
    spread_mm = np.where(is_unknown, resampled.series.get("spread_rain_mm", missing), spread_mm)
    return ArealRain(rain_mm, spread_mm, np.fmax(rain_mm, spread_mm)[:, None].repeat(subbasin_count, axis=1), {})


def _average_gauges(
    resampled: ResampledSeries, gauges: list[str], weightings: list[GaugeWeighting], config: BasinConfig
) -> ArealRain:
    """`weightings` has an element for each sub-basin, or one for a lumped basin."""
    area_fractions = _compute_area_fractions(config)
    weights = area_fractions @ [weighting.weights for weighting in weightings]
    columns = list(map(to_gauge_column, gauges))
    timed_mm = np.array([resampled.series[column] for column in columns]).T
    subbasins_mm, rain_mm = _compute_area_means(weightings, area_fractions, timed_mm)
    spread_mm = np.full(len(timed_mm), np.nan)
    if any(column in resampled.spread_mm for column in columns):
        untimed_mm = np.column_stack([resampled.spread_mm.get(column, spread_mm) for column in columns])
        spread_subbasins_mm, spread_mm = _compute_area_means(weightings, area_fractions, np.fmax(timed_mm, untimed_mm))
        # Gauges that were dry all day cannot replace those that had rain at unknown hours.
        for rows in find_runs((rain_mm == 0) & (spread_mm > 0), DAY_S // resampled.grid.step_s):
            if spread_mm[rows].sum() > _MIN_UNTIMED_RAIN_MM:
                rain_mm[rows] = np.nan
        subbasins_mm = np.where(np.isnan(rain_mm)[:, None], spread_subbasins_mm, subbasins_mm)
    incomplete_count = int((np.isnan(timed_mm)[:, weights > 0].any(axis=1) & ~np.isnan(rain_mm)).sum())
    if incomplete_count:
        resampled.notes.append(Message("records.gauges_substituted", count=incomplete_count))
    return ArealRain(rain_mm, spread_mm, subbasins_mm, dict(zip(gauges, weights.tolist(), strict=True)))


def _compute_area_fractions(config: BasinConfig) -> np.ndarray:
    areas_km2 = np.array([subbasin.area_km2 for subbasin in config.subbasins] or [1.0])
    return areas_km2 / areas_km2.sum()


def _compute_area_means(
    weightings: list[GaugeWeighting], area_fractions: np.ndarray, gauges_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rain by (step, sub-basin) and by step. A sub-basin with no valid gauge gets the mean of the others."""
    missing = np.full(len(gauges_mm), np.nan)
    subbasins_mm = np.column_stack(
        [weighting.compute_mean_mm(gauges_mm) if weighting.weights.any() else missing for weighting in weightings]
    )
    basin_mm = GaugeWeighting.from_weights(area_fractions).compute_mean_mm(subbasins_mm)
    return np.where(np.isnan(subbasins_mm), basin_mm[:, None], subbasins_mm), basin_mm


def _compute_thiessen_weighting(outline: np.ndarray, gauge_points: np.ndarray) -> GaugeWeighting:
    """Assign each point of a fine mesh to its nearest gauge, with the second nearest as the fallback.

    Both arguments have shape (point, 2): longitude and latitude in degrees.
    """
    points = _build_interior_mesh(outline)
    centre = outline.mean(axis=0)
    max_distance = _MAX_GAUGE_DISTANCE_DEGREES + np.ptp(outline, axis=0).max()
    if len(points) == 0 or abs(gauge_points - centre).max() > max_distance:
        raise InputError(Message("records.invalid_outline"))
    east_offsets = (points[:, [0]] - gauge_points[:, 0]) * np.cos(np.radians(centre[1]))
    north_offsets = points[:, [1]] - gauge_points[:, 1]
    nearest_gauges = np.argsort(east_offsets**2 + north_offsets**2, axis=1, kind="stable")[:, :2]
    areas = np.zeros((len(gauge_points), len(gauge_points)))
    np.add.at(areas, (nearest_gauges[:, 0], nearest_gauges[:, -1]), np.cos(np.radians(points[:, 1])))
    return GaugeWeighting(areas.sum(axis=1) / areas.sum(), areas / areas.sum())


def _build_interior_mesh(outline: np.ndarray) -> np.ndarray:
    """Return the points of a regular mesh that are inside `outline`, by the even-odd rule along each latitude."""
    fractions = (np.arange(_THIESSEN_MESH_SIZE) + 0.5) / _THIESSEN_MESH_SIZE
    longitudes, latitudes = (outline.min(axis=0) + fractions[:, None] * np.ptp(outline, axis=0)).T
    x, y = outline.T
    next_x, next_y = np.roll(outline, -1, axis=0).T
    points = []
    for latitude in latitudes:
        is_crossed = (y <= latitude) != (next_y <= latitude)
        edge_fractions = (latitude - y[is_crossed]) / (next_y - y)[is_crossed]
        crossings = x[is_crossed] + edge_fractions * (next_x - x)[is_crossed]
        interior = longitudes[np.sort(crossings).searchsorted(longitudes) % 2 == 1]
        points.append(np.column_stack([interior, np.full(len(interior), latitude)]))
    return np.concatenate(points)
