"""The forcing of each ensemble member: observations where they exist, and analogues from the fitted record elsewhere.

An analogue is a step of the fitted record with a similar rain index, which is a regression of the coming rain on the
season and on recent rain. A member takes the rain that followed its analogue.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import SERIES_NAMES, Basin, Scenarios
from floodfan.domain.forecast_options import HindcastRain
from floodfan.domain.gap_filling import (
    compute_climatological_temp_c,
    decay_temperature_anomaly,
    estimate_temperature_anomaly_c,
    fill_temperature,
    find_last_valid_rows,
    fit_temperature_cycles,
)
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.simd import kernel
from floodfan.simulation.driver import Driver

FutureRain = HindcastRain | Scenarios

SPIN_UP_DAYS = 365

_RECENT_RAIN_TIME_CONSTANTS_H = 3, 12, 72, 300
_COMING_RAIN_TIME_CONSTANT_H = 18
_MAX_ANALOGUE_DAYS = 15  # a longer gap draws another analogue, so that it follows the seasons
# The number of steps with the nearest rain indices from which an analogue is drawn.
_MIN_NEIGHBOUR_COUNT = 80
_MAX_NEIGHBOUR_FRACTION = 0.15


class MemberRain(NamedTuple):
    """The rain of each member after some issues, as positions in one series. An array of it would be far larger."""

    series_mm: np.ndarray
    issue_positions: np.ndarray  # (issue, member); the rain at a lead is that many positions later

    @classmethod
    def from_array(cls, rain_mm: np.ndarray) -> MemberRain:
        """`rain_mm` is (issue, step, member)."""
        issue_count, step_count, member_count = rain_mm.shape
        positions = step_count * np.arange(issue_count * member_count).reshape(issue_count, member_count)
        return cls(np.r_[0.0, rain_mm.swapaxes(1, 2).ravel()], positions)

    def take_leads(self, leads: np.ndarray) -> np.ndarray:
        """Return the (issue, lead, member) rain."""
        positions, leads = (np.array(values, np.int64, order="C") for values in (self.issue_positions, leads))
        if positions.size and (
            min(positions.min(), leads.min()) < 0 or positions.max() + leads.max() >= len(self.series_mm)
        ):
            raise IndexError(f"leads={leads} extend beyond series_mm")
        rain_mm = np.empty((len(positions), len(leads), positions.shape[1]))
        _gather_leads(self.series_mm, positions, leads, rain_mm)
        return rain_mm


@kernel
def _gather_leads(series_mm: np.ndarray, positions: np.ndarray, leads: np.ndarray, rain_mm: np.ndarray) -> None:
    """`np.take` needs an array of all indices, and is several times as slow."""
    for issue in range(len(positions)):
        for index in range(len(leads)):
            later_mm = series_mm[leads[index] :]
            members_mm = rain_mm[issue, index]
            for member in range(len(members_mm)):
                members_mm[member] = later_mm[np.uint64(positions[issue, member])]


@dataclass(frozen=True, eq=False)
class Climatology:
    """The weather statistics of a fitted record."""

    rain_mm: np.ndarray  # (step,): the observed rain, which is indexed cyclically
    rain_index_weights: np.ndarray  # (predictor,)
    sorted_rain_indices: np.ndarray  # (step,), ascending
    rain_index_rows: np.ndarray  # (step,): the row of `rain_mm` that has each of `sorted_rain_indices`
    pet_mm: np.ndarray  # (month, hour of the day): the mean
    temp_cycles: np.ndarray  # all 0 if the record has too few temperatures

    @property
    def has_temperature(self) -> bool:
        return bool(self.temp_cycles.any())

    def compute_rain_index(self, basin: Basin) -> np.ndarray:
        """Return, for each step of `basin`, an index of the rain that is expected next."""
        predictors = _build_rain_predictors(basin, self.rain_mm.mean())
        terms = [weight * predictor for weight, predictor in zip(self.rain_index_weights, predictors, strict=True)]
        return np.sum(terms, axis=0)

    def select_analogue_rows(self, rain_indices: np.ndarray, uniform_variates: np.ndarray) -> np.ndarray:
        """Return a row of `rain_mm` for each (rain index, member) of `uniform_variates`, which lie in [0, 1)."""
        count = len(self.sorted_rain_indices)
        ranks = self.sorted_rain_indices.searchsorted(rain_indices)[:, None]
        # The neighbourhood shrinks in the upper tail, because few steps resemble a heavy storm.
        sizes = np.minimum(count - ranks, _MAX_NEIGHBOUR_FRACTION * count)
        sizes = np.maximum(sizes, min(_MIN_NEIGHBOUR_COUNT, count))
        first_ranks = np.clip(ranks - sizes / 2, 0, count - sizes)
        return self.rain_index_rows[(first_ranks + sizes * uniform_variates).astype(int).clip(max=count - 1)]

    def get_analogue_rain_mm(self, analogue_rows: np.ndarray, lead_steps: np.ndarray) -> np.ndarray:
        """Return the rain `lead_steps` after `analogue_rows`. The two arrays are broadcast."""
        return self.rain_mm.take(analogue_rows + lead_steps, mode="wrap")

    def get_pet_mm(self, times: pd.DatetimeIndex) -> np.ndarray:
        """Return the mean potential evaporation per step at each of `times`."""
        return self.pet_mm[times.month.to_numpy() - 1, times.hour.to_numpy()]


def fit_climatology(basin: Basin) -> Climatology:
    """Return the weather statistics of `basin`."""
    observed_mask = ~np.isnan(basin.rain_mm)
    rain_mm = basin.rain_mm[observed_mask]
    coming_mm = compute_ewma(np.roll(rain_mm, -1)[::-1], _COMING_RAIN_TIME_CONSTANT_H / basin.step_h)[::-1]
    predictors = np.column_stack(_build_rain_predictors(basin, rain_mm.mean()))[observed_mask]
    weights = np.linalg.lstsq(predictors, np.sqrt(coming_mm))[0]
    rain_indices = predictors @ weights
    order = np.argsort(rain_indices, kind="stable")

    pet_mm = pd.Series(basin.filled_pet_mm).groupby([basin.times.month, basin.times.hour]).mean().unstack()
    pet_mm = pet_mm.reindex(columns=range(24), method="nearest").reindex(range(1, 13), method="nearest")
    temp_c = basin.temp_c if basin.has_temperature else np.full(len(basin), np.nan)
    return Climatology(
        rain_mm=rain_mm,
        rain_index_weights=weights,
        sorted_rain_indices=rain_indices[order],
        rain_index_rows=order,
        pet_mm=pet_mm.fillna(basin.filled_pet_mm.mean()).to_numpy(),
        temp_cycles=fit_temperature_cycles(basin.times, temp_c),
    )


def prepend_spin_up(basin: Basin, fitted: Basin) -> Basin:
    """Return `basin` with at least `SPIN_UP_DAYS` before it, so that no forecast depends on a cold start.

    Those steps come from the `fitted` record where it covers them, and are otherwise missing.
    """
    step_count = basin.count_steps(days=SPIN_UP_DAYS)
    if fitted.times[-1] >= basin.times[0] - step_count * basin.step:
        step_count += max((basin.times[0] - fitted.times[0]) // basin.step, 0)
    times = pd.date_range(end=basin.times[-1], periods=step_count + len(basin), freq=basin.step, name="time", unit="s")
    fitted_rows = fitted.match_times(times[:step_count])
    series: dict[str, Any] = {"gauges": (), "gauge_rain_mm": np.empty((len(times), 0))}
    for name in (*SERIES_NAMES, "subbasin_rain_mm", "upstream_m3s"):
        spin_up_values = getattr(fitted, name)[fitted_rows]
        spin_up_values[fitted_rows < 0] = np.nan
        series[name] = np.concatenate([spin_up_values, getattr(basin, name)])
    if fitted.inflows and fitted_rows[0] < 0:  # or the first observed inflow would be filled backward in time
        series["upstream_m3s"][0] = np.nanmedian(fitted.upstream_m3s, axis=0)
    earlier_events = tuple(event for event in fitted.events if pd.Timestamp(event.first) < basin.times[0])
    return replace(basin, times=times, is_segmented=fitted.is_segmented, events=earlier_events + basin.events, **series)


class ForcingEnsemble:
    """The forcing of `member_count` members through the record of `driver`."""

    def __init__(self, driver: Driver, climatology: Climatology, *, seed: int, member_count: int) -> None:
        history = driver.basin
        self.driver = driver
        self.member_count = member_count
        self._history = history
        self._climatology = climatology
        self._seed = seed
        self._rain_indices = climatology.compute_rain_index(history)
        self._times_s = history.times.as_unit("s").asi8
        self._last_observed_rows = np.maximum(find_last_valid_rows(history.known_rain_mm), 0)
        pet_mm = history.pet_mm.copy()
        if (is_missing := np.isnan(pet_mm)).any():
            pet_mm[is_missing] = climatology.get_pet_mm(history.times[is_missing])
        if climatology.has_temperature:
            climatological_c = compute_climatological_temp_c(climatology.temp_cycles, history.times)
            temp_c = fill_temperature(history.temp_c, climatological_c, history.step_h)
            self._anomaly_c = estimate_temperature_anomaly_c(history.temp_c, climatological_c, history.step_h)
        else:
            temp_c = self._anomaly_c = np.zeros(len(history))
        self.observed = Forcing(history.known_rain_mm, pet_mm, temp_c, driver.subbasin_rain_ratios, driver.upstream_m3s)
        """The (step,) forcing. Only its rain has missing values, and it has no member axis."""

    def build_past(self, rows: np.ndarray) -> Forcing:
        """Return the forcing of `rows`, in which each member has its own rain where that is missing."""
        return self.observed.take(rows)._replace(rain_mm=self._fill_missing_rain(rows))

    def build_future(self, issue_rows: np.ndarray, step_count: int, future: FutureRain) -> Forcing:
        """Return the (issue, step) forcing of the `step_count` rows after each of `issue_rows`.

        If rain is unknown, each member has its own. Scenarios have a row for each issue. Unobserved rain is uniform
        over the sub-basins, unobserved weather is climatological, and an inflow without a scenario persists.
        """
        leads = np.arange(1, step_count + 1)
        if isinstance(future, str) and future == "observed":
            return self.build_past(self.find_future_rows(issue_rows, step_count))
        forcing = self._build_dry_future(issue_rows, leads)
        if isinstance(future, str):
            return forcing._replace(rain_mm=self.draw_member_rain(issue_rows, step_count).take_leads(leads))
        forcing.rain_mm[:] = future.rain_mm[:, :step_count, None]
        if future.temp_c is not None and self._climatology.has_temperature:
            forcing.temp_c[:] = future.temp_c[:, :step_count]
        if future.upstream_m3s is not None and forcing.upstream_m3s is not None:
            forcing.upstream_m3s[..., : future.upstream_m3s.shape[-1]] = future.upstream_m3s[:, :step_count]
        return forcing

    def draw_member_rain(self, issue_rows: np.ndarray, step_count: int) -> MemberRain:
        """Return each member's own rain in the `step_count` steps after each of `issue_rows`."""
        rain_mm = self._climatology.rain_mm
        cyclic_mm = np.concatenate([rain_mm, np.resize(rain_mm[:step_count], step_count)])
        return MemberRain(cyclic_mm, self._select_analogue_rows(issue_rows))

    def find_future_rows(self, issue_rows: np.ndarray, step_count: int) -> np.ndarray:
        """Return the (issue, step) rows after `issue_rows`. Beyond the history, its last row repeats."""
        return np.minimum(issue_rows[:, None] + np.arange(1, step_count + 1), len(self._history) - 1)

    def _build_dry_future(self, issue_rows: np.ndarray, leads: np.ndarray) -> Forcing:
        times_s = self._times_s[issue_rows, None] + leads * int(self._history.step.total_seconds())
        unique_times_s, inverse = np.unique(times_s, return_inverse=True)
        times = pd.DatetimeIndex(unique_times_s.astype("M8[s]"))
        temp_c = compute_climatological_temp_c(self._climatology.temp_cycles, times)[inverse]
        temp_c += decay_temperature_anomaly(self._anomaly_c[issue_rows, None], leads * self._history.step_h)
        rain_ratios = self.observed.subbasin_rain_ratios
        upstream_m3s = self.observed.upstream_m3s
        return Forcing(
            rain_mm=np.zeros((*times_s.shape, 1)),
            pet_mm=self._climatology.get_pet_mm(times)[inverse],
            temp_c=temp_c,
            subbasin_rain_ratios=None if rain_ratios is None else np.ones((*times_s.shape, rain_ratios.shape[-1])),
            upstream_m3s=None if upstream_m3s is None else upstream_m3s[issue_rows, None].repeat(len(leads), axis=1),
        )

    def _fill_missing_rain(self, rows: np.ndarray) -> np.ndarray:
        rain_mm = self._history.known_rain_mm[rows]
        missing_mask = np.isnan(rain_mm)
        if not missing_mask.any():
            return rain_mm[..., None]
        gap_rows = rows[missing_mask]
        max_lead_steps = self._history.count_steps(days=_MAX_ANALOGUE_DAYS)
        age_steps = np.maximum(gap_rows - self._last_observed_rows[gap_rows], 1)
        # In a long gap the clock sets the phase, so that it does not depend on how much of the history is kept.
        clock_steps = self._times_s[gap_rows] // int(self._history.step.total_seconds()) % max_lead_steps + 1
        lead_steps = np.where(age_steps <= max_lead_steps, age_steps, clock_steps)
        origin_rows, inverse = np.unique(np.maximum(gap_rows - lead_steps, 0), return_inverse=True)
        analogue_rows = self._select_analogue_rows(origin_rows)[inverse]
        member_rain_mm = np.repeat(rain_mm[..., None], self.member_count, axis=-1)
        member_rain_mm[missing_mask] = self._climatology.get_analogue_rain_mm(analogue_rows, lead_steps[:, None])
        return member_rain_mm

    def _select_analogue_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the (row, member) analogues."""
        variates = draw_stratified_uniform(self._seed, self._times_s[rows], self.member_count)
        return self._climatology.select_analogue_rows(self._rain_indices[rows], variates)


def compute_ewma(values: np.ndarray, time_constant_steps: float) -> np.ndarray:
    """Return the exponentially weighted moving average of the (step,) `values`."""
    return pd.Series(values).ewm(alpha=-np.expm1(-1 / time_constant_steps), adjust=False).mean().to_numpy()


def draw_stratified_uniform(seed: int, times_s: np.ndarray, member_count: int) -> np.ndarray:
    """Return (time, member) variates in [0, 1), of which member m has the mth of `member_count` equal strata."""
    members = np.arange(member_count)
    return (members + draw_keyed_uniform(seed, times_s[:, None], members)) / member_count


def draw_keyed_uniform(seed: int, *keys: np.ndarray) -> np.ndarray:
    """Return a variate in [0, 1) for each combination of the broadcast integer `keys`.

    A variate depends only on `seed` and its keys, so that a forecast is independent of earlier draws. The hash is the
    mixing function of SplitMix64 (Steele, Lea and Flood, 2014, "Fast splittable pseudorandom number generators").
    """
    state = np.array([seed], np.uint64)
    for key in (np.zeros(1, int), *keys):
        state = (state ^ key.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) / 2.0**53


def _build_rain_predictors(basin: Basin, mean_rain_mm: float) -> list[np.ndarray]:
    """Return an intercept, the square roots of recent mean rain, and two harmonics of the year."""
    rain_mm = np.nan_to_num(basin.rain_mm, nan=mean_rain_mm)
    recent_means_mm = [
        compute_ewma(rain_mm, hours / basin.step_h) for hours in _RECENT_RAIN_TIME_CONSTANTS_H if hours > basin.step_h
    ]
    year_angle = 2 * np.pi * np.arange(367) / 365.25
    harmonics = [wave(order * year_angle)[basin.days_of_year] for order in (1, 2) for wave in (np.sin, np.cos)]
    return [np.ones(len(basin)), np.sqrt(rain_mm), *map(np.sqrt, recent_means_mm), *harmonics]
