"""Lasting changes in a record: a rating shift, new regulation, or a changed network of rain gauges.

Each indicator is a monthly series with covariates that explain its natural variation, such as the rain of wet and dry
years. `estimate_step` tests them all. docs/methods/data_preparation.md has the indicators.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.rating import flow_to_level, select_curve
from floodfan.verification.change_points import PERIODS_PER_YEAR, Step, estimate_step

type DriftKind = Literal["rating", "regulation", "rain_gauges", "water_balance"]
type IndicatorName = Literal["gauge_count", "gauge_catch", "wet_days", "level", "flashiness", "volume"]

_DAYS_PER_PERIOD = 365.25 / PERIODS_PER_YEAR
_MIN_DAY_COUNT = 20  # with a value, in a period
_RAIN_TIME_CONSTANTS_DAYS = 3, 20, 90, 365
_SPIN_UP_PERIOD_COUNT = 6
_OFFSET_FRACTION = 0.1  # of a series' mean, added before its logarithm is taken
_WET_DAY_MM = 1
_MIN_GAUGE_COUNT = 2
_MIN_ATTRIBUTION_LOG_ODDS = 2
_RAIN_ELASTICITY_RANGE = 1.7, 3.5  # the relative change in runoff over that in rain

# Smaller steps are not reported, however significant: natural ones of that size are common. The level's is in m, and
# the others are logarithms of ratios.
_MIN_SIZES: dict[IndicatorName, float] = {
    "gauge_count": 0.2,
    "gauge_catch": 0.15,
    "wet_days": 0.15,
    "level": 0.1,
    "flashiness": 0.25,
    "volume": 0.15,
}


class Finding(NamedTuple):
    """A step in one indicator."""

    indicator: IndicatorName
    size: float  # in m for the level, and otherwise relative: -0.2 is a fall of 20%
    z_score: float
    gauge: str = ""


class Drift(NamedTuple):
    """A change that began at about `time`, and most likely between `earliest` and `latest`."""

    kind: DriftKind
    time: pd.Timestamp
    earliest: pd.Timestamp
    latest: pd.Timestamp
    findings: tuple[Finding, ...]


class DriftTest(NamedTuple):
    changes: tuple[Drift, ...]  # in order of time
    tested_indicators: frozenset[IndicatorName]  # the record has too few values for the others


class _Indicator(NamedTuple):
    name: IndicatorName
    values: np.ndarray  # (period,)
    covariates: Sequence[np.ndarray]
    gauge: str = ""


def detect_drift(basin: Basin, simulated_m3s: np.ndarray | None = None) -> DriftTest:
    """Test `basin` for the largest lasting change in each indicator.

    `simulated_m3s` is a model's flow at each step, without updating. It explains more of the natural variation than
    the rain alone, so that smaller changes show.
    """
    series = _MonthlySeries(basin, simulated_m3s)
    tested_indicators = set()
    steps: dict[IndicatorName, tuple[Step, str]] = {}
    for indicator in series.iterate_indicators():
        name = indicator.name
        step = estimate_step(indicator.values, series.stack_covariates(indicator.covariates))
        if step is None:
            continue
        tested_indicators.add(name)
        # One faulty gauge also moves the others against their mean, by less.
        is_largest = name not in steps or abs(step.size) > abs(steps[name][0].size)
        if step.is_significant and abs(step.size) >= _MIN_SIZES[name] and is_largest:
            steps[name] = step, indicator.gauge

    changes = []
    while steps:
        main_step, _ = max(steps.values(), key=lambda item: item[0].z_score)
        concurrent = {name: item for name, item in steps.items() if _are_concurrent(item[0], main_step)}
        steps = {name: item for name, item in steps.items() if name not in concurrent}
        findings = tuple(
            Finding(name, step.size if name == "level" else float(np.expm1(step.size)), step.z_score, gauge)
            for name, (step, gauge) in concurrent.items()
        )
        # The step may lie anywhere within the period before or after an edge.
        periods = main_step.period, main_step.earliest_period - 1, main_step.latest_period + 1
        time, earliest, latest = map(series.get_start_time, periods)
        changes.append(Drift(_infer_kind(findings, main_step, series), time, earliest, latest, findings))
    return DriftTest(tuple(sorted(changes, key=lambda change: change.time)), frozenset(tested_indicators))


def _are_concurrent(step: Step, other: Step) -> bool:
    gap = max(step.earliest_period - other.latest_period, other.earliest_period - step.latest_period)
    return gap <= PERIODS_PER_YEAR // 2


def _infer_kind(findings: Sequence[Finding], step: Step, series: _MonthlySeries) -> DriftKind:
    """Prefer the indicators that observe a cause directly to those that observe its effect."""
    z_scores = {finding.indicator: finding.z_score for finding in findings}
    if "level" in z_scores:
        return "rating"
    if z_scores.keys() & {"gauge_count", "gauge_catch", "wet_days"}:
        return "rain_gauges"
    if z_scores.get("flashiness", 0) > z_scores.get("volume", 0):
        return "regulation"
    return _attribute_volume_change(step, series)


def _attribute_volume_change(step: Step, series: _MonthlySeries) -> DriftKind:
    """Decide whether the flow or the recorded rain has changed, from the step in the rain alone at that time.

    If the rain is at fault, it has the opposite step, divided by the elasticity of runoff. Otherwise it has none.
    """
    rain_step = estimate_step(series.relative_rain, series.stack_covariates([]), period=step.period)
    if rain_step is None:
        return "water_balance"
    expected_size = -step.size / series.estimate_rain_elasticity()
    log_odds = (rain_step.size**2 - (rain_step.size - expected_size) ** 2) / (2 * rain_step.standard_error**2)
    if abs(log_odds) < _MIN_ATTRIBUTION_LOG_ODDS:
        return "water_balance"
    return "rain_gauges" if log_odds > 0 else "rating"


class _MonthlySeries:
    """The indicators of `basin`, in periods of a twelfth of a year from its first row."""

    def __init__(self, basin: Basin, simulated_m3s: np.ndarray | None) -> None:
        self._basin = basin
        self._simulated_m3s = simulated_m3s
        self._steps_per_day = basin.count_steps(days=1)
        self._day_starts = np.arange(0, len(basin), self._steps_per_day)
        self._days_per_row = self._steps_per_day * basin.step_h / 24  # not 1 if the step does not divide a day
        periods = (np.arange(len(self._day_starts)) * self._days_per_row / _DAYS_PER_PERIOD).astype(int)
        self._period_starts = np.flatnonzero(np.diff(periods, prepend=-1))
        self._daily_rain_mm = self._average_days(basin.known_rain_mm) * self._steps_per_day
        self._is_flow_usable = ~np.isnan(basin.flow_m3s) & ~basin.gap_affected_mask

    def get_start_time(self, period: int) -> pd.Timestamp:
        return self._basin.times[self._day_starts[self._period_starts[min(period, len(self._period_starts) - 1)]]]

    def stack_covariates(self, covariates: Sequence[np.ndarray]) -> np.ndarray:
        return np.column_stack([np.empty((len(self._period_starts), 0)), *covariates])

    def iterate_indicators(self) -> Iterator[_Indicator]:
        yield from self._iterate_gauge_indicators()
        if not np.nansum(self._daily_rain_mm) > 0:
            return
        wet_fraction = self._average_periods(self._daily_rain_mm >= _WET_DAY_MM, like=self._daily_rain_mm)
        yield _Indicator("wet_days", _take_log(wet_fraction), [self._log_rain, self._log_rain**2])
        if np.isfinite(self._basin.level_m + self._basin.flow_m3s).any():
            yield self._build_level_indicator()
        if np.nansum(self._basin.flow_m3s[self._is_flow_usable]) > 0:
            yield from self._iterate_flow_indicators()

    @property
    def relative_rain(self) -> np.ndarray:
        rain_mm = self._average_periods(self._daily_rain_mm)
        return rain_mm / np.nanmean(rain_mm)

    def estimate_rain_elasticity(self) -> float:
        """Return the relative change in runoff for one in rain, if evaporation took none of the change."""
        basin = self._basin
        runoff_m3s = np.nanmean(basin.flow_m3s) - basin.filled_upstream_m3s.sum(axis=1).mean()
        ratio = runoff_m3s / basin.m3s_per_mm / np.nanmean(basin.known_rain_mm)
        elasticity = 1 / ratio if ratio > 0 else np.mean(_RAIN_ELASTICITY_RANGE)  # the area may be unknown
        return float(np.clip(elasticity, *_RAIN_ELASTICITY_RANGE))

    @cached_property
    def _log_rain(self) -> np.ndarray:
        return _take_log(self._average_periods(self._daily_rain_mm))

    def _iterate_gauge_indicators(self) -> Iterator[_Indicator]:
        basin = self._basin
        if len(basin.gauges) < _MIN_GAUGE_COUNT:
            return
        daily_mm = np.column_stack([self._average_days(rain_mm) for rain_mm in basin.gauge_rain_mm.T])
        counts = np.isfinite(daily_mm).sum(axis=1)
        yield _Indicator("gauge_count", np.log(self._average_periods(np.where(counts > 0, counts, np.nan))), [])
        # Each gauge is scaled by its ratio to the others, so that their mean does not move when one of them closes.
        mean_mm = np.nansum(daily_mm, axis=1, keepdims=True) / np.maximum(counts, 1)[:, None]
        ratios = np.nansum(daily_mm, axis=0) / np.maximum((mean_mm * np.isfinite(daily_mm)).sum(axis=0), 1e-9)
        scaled_mm = daily_mm / np.where(ratios > 0, ratios, 1)
        sums_mm = np.nansum(scaled_mm, axis=1)
        for gauge, own_mm in zip(basin.gauges, scaled_mm.T, strict=True):
            others_mm = (sums_mm - own_mm) / np.where(counts > 1, counts - 1, np.nan)
            own, others = (self._average_periods(rain_mm, like=others_mm) for rain_mm in (own_mm, others_mm))
            yield _Indicator("gauge_catch", _take_log(own, scale=others) - _take_log(others), [], gauge)

    def _build_level_indicator(self) -> _Indicator:
        """The level as a smooth function of flow. With a configured rating, only its departure from that is tested."""
        basin = self._basin
        flow_m3s = np.where(np.isnan(basin.level_m), np.nan, basin.flow_m3s)
        level_m = np.where(np.isnan(flow_m3s), np.nan, basin.level_m)
        if curves := basin.config.rating:
            edges = basin.times.searchsorted(sorted(pd.Timestamp(curve.start) for curve in curves if curve.start))
            for rows in np.split(np.arange(len(basin)), edges):
                if len(rows):
                    level_m[rows] -= flow_to_level(select_curve(curves, basin.times[rows[0]]), flow_m3s[rows])
        covariates = [self._average_steps(flow_m3s**exponent) for exponent in (0.25, 0.5, 1)]
        return _Indicator("level", self._average_steps(level_m), covariates)

    def _iterate_flow_indicators(self) -> Iterator[_Indicator]:
        basin = self._basin
        volume, flashiness = self._summarize_flow(basin.flow_m3s)
        volume[:_SPIN_UP_PERIOD_COUNT] = flashiness[:_SPIN_UP_PERIOD_COUNT] = np.nan
        covariates = [self._log_rain, *self._compute_antecedent_rain()]
        weather = [basin.filled_pet_mm] if np.isfinite(basin.pet_mm).any() else []
        if basin.has_temperature:
            weather += [basin.filled_temp_c]
        covariates += map(self._average_steps, weather)
        if basin.inflows:
            covariates += self._summarize_flow(basin.filled_upstream_m3s.sum(axis=1))
        if self._simulated_m3s is not None:
            covariates += self._summarize_flow(self._simulated_m3s)
        yield _Indicator("volume", volume, covariates)
        yield _Indicator("flashiness", flashiness, covariates)

    def _summarize_flow(self, flow_m3s: np.ndarray) -> list[np.ndarray]:
        """Return the logarithms of each period's mean flow, and of its Richards-Baker index of daily flashiness."""
        daily_m3s = self._average_days(np.where(self._is_flow_usable, flow_m3s, np.nan))
        mean_m3s = self._average_periods(daily_m3s)
        change_m3s = self._average_periods(abs(np.diff(daily_m3s, prepend=np.nan)))
        return [_take_log(mean_m3s), _take_log(change_m3s) - _take_log(mean_m3s)]

    def _compute_antecedent_rain(self) -> list[np.ndarray]:
        mean_mm = np.nanmean(self._daily_rain_mm)
        rain_mm = pd.Series(np.r_[mean_mm, np.nan_to_num(self._daily_rain_mm, nan=mean_mm)])
        return [
            _take_log(self._average_periods(rain_mm.ewm(alpha=1 / days, adjust=False).mean().to_numpy()[1:]))
            for days in _RAIN_TIME_CONSTANTS_DAYS
        ]

    def _average_steps(self, values: np.ndarray) -> np.ndarray:
        return self._average_periods(self._average_days(values))

    def _average_days(self, values: np.ndarray) -> np.ndarray:
        return _average_blocks(values, self._day_starts, min_count=1)

    def _average_periods(self, daily_values: np.ndarray, *, like: np.ndarray | None = None) -> np.ndarray:
        """Return each period's mean, over the days on which `like` has a value."""
        if like is not None:
            daily_values = np.where(np.isnan(like), np.nan, daily_values)
        return _average_blocks(daily_values, self._period_starts, _MIN_DAY_COUNT)


def _average_blocks(values: np.ndarray, starts: np.ndarray, min_count: int) -> np.ndarray:
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=int)
    return np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts >= min_count, counts, np.nan)


def _take_log(values: np.ndarray, *, scale: np.ndarray | None = None) -> np.ndarray:
    """Return the logarithm of `values` plus a fraction of the mean of `scale`, by default of `values` themselves."""
    mean = pd.Series(values if scale is None else scale).mean()
    return np.log(values + _OFFSET_FRACTION * mean + 1e-12)
