"""The first step of quality control, which needs no model: the user's rulings, and each gauge against the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from floodfan.assimilation.gauge_screening import MEMORY_DAYS, GaugeModel, compute_fault_probabilities, fit_gauge_model
from floodfan.assimilation.quality_control import MAX_PLAUSIBLE_RAIN_RATIO
from floodfan.domain.basin import Basin, match_gauges, to_gauge_column
from floodfan.domain.rating import find_rated_flows
from floodfan.domain.suspect_values import (
    MIN_SUSPECT_PROBABILITY,
    REJECTION_PROBABILITY,
    Ruling,
    Screening,
    SuspectValue,
    get_ruled_series,
    match_rulings,
)
from floodfan.preprocessing.areal_rain import GaugeAverager

_MIN_CONFIRMING_FRACTION = 0.5  # of the areal rain

_gauge_models: WeakKeyDictionary[Basin, GaugeModel | None] = WeakKeyDictionary()


class _RulingMasks(NamedTuple):
    """The values that have one action. `gauges` is (step, gauge), and the others are (step,)."""

    flow: np.ndarray
    level: np.ndarray
    rain: np.ndarray
    gauges: np.ndarray


def screen_observations(basin: Basin, fitted: Basin, rulings: Sequence[Ruling] = ()) -> Screening:
    """Apply `rulings` to `basin`, and remove the gauge values that are more likely wrong than right.

    `fitted` is the scheme's record, which gives the statistics of the gauges. No step depends on a later one.
    """
    accepted, rejected = _build_ruling_masks(basin, rulings)
    gauge_rain_mm = np.where(rejected.gauges, np.nan, basin.gauge_rain_mm)
    model = _get_gauge_model(fitted) if basin.gauges else None
    probabilities = np.zeros(gauge_rain_mm.shape)
    if model is not None:
        extended_rain_mm = np.concatenate([_select_preceding_gauge_rain_mm(basin, fitted), gauge_rain_mm])
        probabilities = compute_fault_probabilities(model, basin.gauges, extended_rain_mm)[-len(basin) :]
    probabilities[accepted.gauges | (accepted.rain | rejected.rain)[:, None]] = 0

    is_removed = rejected.gauges | (probabilities > REJECTION_PROBABILITY)
    screened, alternative_rain_mm, alternative_probability = _remove_gauges(basin, fitted, is_removed, probabilities)
    alternative_rain_mm[rejected.rain] = np.nan

    # To accept the wettest gauge is to accept the storm, so the river must not then reject the areal rain.
    is_wettest = gauge_rain_mm == np.fmax.reduce(gauge_rain_mm, axis=1, initial=0, keepdims=True)
    is_storm_accepted = (accepted.gauges & is_wettest & (gauge_rain_mm > 0)).any(axis=1)
    screened = _remove_rejected_values(screened, rejected)
    return Screening(
        basin=screened,
        is_flow_accepted=(accepted.flow | accepted.level) & ~np.isnan(screened.flow_m3s),
        is_rain_accepted=(accepted.rain | is_storm_accepted | _find_corroborated_rain(screened, fitted))
        & ~np.isnan(screened.rain_mm),
        alternative_rain_mm=alternative_rain_mm,
        alternative_probability=alternative_probability,
        gauge_suspects=_list_gauge_suspects(basin, probabilities),
    )


def screen_latest_step(basin: Basin, fitted: Basin, rulings: Sequence[Ruling]) -> Screening:
    """Screen only as many of the last rows of `basin` as determine the result for the last one."""
    return screen_observations(
        basin.select_rows(slice(-basin.count_steps(days=MEMORY_DAYS) - 1, None)), fitted, rulings
    )


def remove_rejected_values(basin: Basin, rulings: Sequence[Ruling]) -> Basin:
    """Return `basin` without the flows, levels and areal rain that `rulings` reject."""
    return _remove_rejected_values(basin, _build_ruling_masks(basin, rulings)[1]) if rulings else basin


def _find_corroborated_rain(basin: Basin, fitted: Basin) -> np.ndarray:
    """Return the (step,) mask of plausible areal rain that most gauges confirm, so that no one fault has caused it."""
    confirming_counts = (basin.gauge_rain_mm > _MIN_CONFIRMING_FRACTION * basin.rain_mm[:, None]).sum(axis=1)
    reporting_counts = (~np.isnan(basin.gauge_rain_mm)).sum(axis=1)
    is_plausible = (basin.rain_mm > 0) & (basin.rain_mm <= MAX_PLAUSIBLE_RAIN_RATIO * np.nanmax(fitted.rain_mm))
    return is_plausible & (confirming_counts > np.maximum(reporting_counts / 2, 1))


def _get_gauge_model(fitted: Basin) -> GaugeModel | None:
    if fitted not in _gauge_models:
        _gauge_models[fitted] = fit_gauge_model(fitted.gauges, fitted.gauge_rain_mm, fitted.step_h)
    return _gauge_models[fitted]


def _select_preceding_gauge_rain_mm(basin: Basin, fitted: Basin) -> np.ndarray:
    """Return the (step, gauge) values on which the first steps of `basin` depend, or NaN where `fitted` has none."""
    step_count = basin.count_steps(days=MEMORY_DAYS)
    times = pd.date_range(end=basin.times[0] - basin.step, periods=step_count, freq=basin.step, unit="s")
    rows = fitted.times.get_indexer(times)
    indices = match_gauges(basin.gauges, fitted.gauges)
    return np.where((rows >= 0)[:, None] & (indices >= 0), fitted.gauge_rain_mm[np.ix_(rows, indices)], np.nan)


def _build_ruling_masks(basin: Basin, rulings: Sequence[Ruling]) -> tuple[_RulingMasks, _RulingMasks]:
    """Return the accepted and the rejected values."""
    indices = {series: index for index, series in enumerate(get_ruled_series(basin))}
    masks = {action: np.zeros((len(indices), len(basin)), bool) for action in ("accept", "reject")}
    for row, ruling in match_rulings(basin, rulings):
        masks[ruling.action][indices[ruling.series], row] = True
    accepted, rejected = (_RulingMasks(mask[0], mask[1], mask[2], mask[3:].T) for mask in masks.values())
    return accepted, rejected


def _remove_rejected_values(basin: Basin, rejected: _RulingMasks) -> Basin:
    """A flow that was computed from a rejected level is removed with it."""
    if not (rejected.flow | rejected.level | rejected.rain).any():
        return basin
    return replace(
        basin,
        flow_m3s=np.where(rejected.flow | (rejected.level & find_rated_flows(basin)), np.nan, basin.flow_m3s),
        level_m=np.where(rejected.level, np.nan, basin.level_m),
        rain_mm=np.where(rejected.rain, np.nan, basin.rain_mm),
        subbasin_rain_mm=np.where(rejected.rain[:, None], np.nan, basin.subbasin_rain_mm),
    )


def _remove_gauges(
    basin: Basin, fitted: Basin, is_removed: np.ndarray, probabilities: np.ndarray
) -> tuple[Basin, np.ndarray, np.ndarray]:
    """Return `basin` without the (step, gauge) values `is_removed`, then the alternative rain and its probability."""
    doubts = np.minimum(probabilities, 1 - probabilities)
    doubts[doubts <= MIN_SUSPECT_PROBABILITY] = 0
    rows = np.flatnonzero((is_removed | (doubts > 0)).any(axis=1))
    alternative_probability = np.zeros(len(basin))
    if len(rows) == 0:
        return basin, basin.rain_mm.copy(), alternative_probability

    averager = GaugeAverager(basin, fitted)
    rain_mm = basin.rain_mm.copy()
    subbasin_rain_mm = basin.subbasin_rain_mm.copy()
    rain_mm[rows], subbasin_rain_mm[rows] = averager.recompute_rain(rows, is_removed[rows])

    max_doubts = doubts[rows].max(axis=1)
    is_removed_instead = is_removed[rows]
    is_removed_instead[np.arange(len(rows)), doubts[rows].argmax(axis=1)] ^= max_doubts > 0
    alternative_rain_mm = rain_mm.copy()
    alternative_rain_mm[rows], _ = averager.recompute_rain(rows, is_removed_instead)
    alternative_probability[rows] = np.where(abs(alternative_rain_mm - rain_mm)[rows] > 0, max_doubts, 0)

    gauge_rain_mm = np.where(is_removed, np.nan, basin.gauge_rain_mm)
    screened = replace(basin, rain_mm=rain_mm, subbasin_rain_mm=subbasin_rain_mm, gauge_rain_mm=gauge_rain_mm)
    return screened, alternative_rain_mm, alternative_probability


def _list_gauge_suspects(basin: Basin, probabilities: np.ndarray) -> tuple[SuspectValue, ...]:
    cells = np.nonzero(probabilities > MIN_SUSPECT_PROBABILITY)
    rows, gauge_indices = cells
    values = zip(
        gauge_indices,
        basin.times[rows],
        basin.gauge_rain_mm[cells].tolist(),
        probabilities[cells].tolist(),
        strict=True,
    )
    return tuple(
        SuspectValue(to_gauge_column(basin.gauges[index]), time, mm, "too_high" if mm else "missed", probability)
        for index, time, mm, probability in values
    )
