"""Critical rainfall by soil wetness, from a reference state: a rainless time in a scheme's flood season."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import WarningStage
from floodfan.domain.forecast_options import CriticalRainfallOptions, ForecastOptions
from floodfan.domain.rating import level_to_flow
from floodfan.domain.timeline import count_steps
from floodfan.forecasting.critical_rainfall import Threshold, add_flow_thresholds
from floodfan.forecasting.forecast import IssuedForecast, run_forecast
from floodfan.forecasting.rating_error import RatingError
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.water_levels import Rating, compute_levels, list_stage_thresholds, select_rating
from floodfan.simulation.forcing_ensemble import SPIN_UP_DAYS
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress

_SEASON_MONTH_COUNT = 3
_FLOOD_QUANTILE = 0.99
_RAINLESS_DAYS = 2
_MAX_RAINLESS_MM = 1
_ANTECEDENT_DAYS = 30
_MIN_SNOWLESS_TEMP_C = 5  # the mean over `_ANTECEDENT_DAYS`


@dataclass(frozen=True, eq=False, repr=False)
class CriticalRainfallStudy:
    """`table` has a row for each of `thresholds`, wetness, duration and probability, in that order."""

    scheme: FittedScheme
    station: Basin  # the source of the warning stages and of the rating
    reference: IssuedForecast  # from the reference state, with no rain
    rating: Rating | None  # the latest
    thresholds: tuple[Threshold, ...]
    table: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Critical rainfall for {self.scheme.record.name}: see table and verdict>"

    @property
    def reference_time(self) -> pd.Timestamp:
        """The time in the scheme's record at which every storm starts."""
        return self.reference.issued

    @property
    def initial_flow_m3s(self) -> float:
        """The flow at `reference_time`; if none was observed, the median forecast of the next step."""
        flow_m3s = self.reference.history.flow_m3s[-1]
        return float(self.reference.members.iloc[0].median() if np.isnan(flow_m3s) else flow_m3s)


def study_critical_rainfall(
    scheme: FittedScheme, station: Basin, options: CriticalRainfallOptions, progress: Progress
) -> CriticalRainfallStudy:
    """Tabulate the critical rainfall of the stages of `station`, which is the scheme's record or a later one."""
    record = scheme.record
    step_counts = None
    if options.durations is not None:
        step_counts = tuple(sorted({count_steps(duration, record.step_h) for duration in options.durations}))
    stage = Message("critical_rainfall.progress")
    progress(stage, 0)
    time = record.times[select_reference_row(scheme)] if options.at is None else options.at
    reference = run_forecast(
        scheme, record, ForecastOptions(at=time, rains=("none",), thresholds_m3s=options.thresholds_m3s)
    )
    # The reference time may have had an earlier rating, which must not determine today's thresholds.
    rating = select_rating(record, station, scheme.reference_record)
    initial_m3s = reference.history.flow_m3s[-1]
    stage_thresholds = _list_station_thresholds(station, rating, initial_m3s)
    thresholds = add_flow_thresholds(stage_thresholds, reference.thresholds_m3s, [initial_m3s])
    history = replace(reference.history, level_m=np.full(len(reference.history), np.nan))  # so that nothing shifts it
    rating_error = rating and RatingError(compute_levels(history, rating, reference.members), rating, history)
    tables = []
    for soil_moisture in options.relative_soil_moistures:
        solver = reference.critical_rainfall_solver.with_conditions(soil_moisture, rating_error)
        table = solver.compute_table(thresholds, step_counts, options.probabilities)
        table.insert(3, "wetness_percent", round(100 * soil_moisture, 6))
        tables.append(table.set_axis(np.arange(len(thresholds)).repeat(len(table) // len(thresholds))))
        progress(stage, len(tables) / len(options.relative_soil_moistures))
    table = pd.concat(tables).sort_index(kind="stable", ignore_index=True)
    return CriticalRainfallStudy(scheme, station, reference, rating, thresholds, table)


def select_reference_row(scheme: FittedScheme) -> int:
    """Return a row of the scheme's record that is typical of dry weather in the season of floods from rain.

    Each condition applies unless it would leave no row. Of the remaining rows, the result is the nearest to their
    medians of flow and of antecedent rain.
    """
    record = scheme.record
    flow_m3s = pd.Series(scheme.reference_record.flow_m3s)
    rain_mm = pd.Series(record.known_rain_mm)
    antecedent_steps = record.count_steps(days=_ANTECEDENT_DAYS)
    rainless_steps = max(record.count_steps(days=_RAINLESS_DAYS), 1)
    is_snowless = np.ones(len(record), bool)
    if scheme.has_snow:
        is_snowless = pd.Series(record.filled_temp_c).rolling(antecedent_steps).mean() > _MIN_SNOWLESS_TEMP_C
    conditions = (
        rain_mm.notna() & ~record.inter_segment_mask,
        ~record.gap_affected_mask,
        rain_mm.rolling(rainless_steps).sum() < _MAX_RAINLESS_MM,
        is_snowless,
        record.times.month.isin(_find_flood_months(flow_m3s.where(is_snowless), record.times)),
        np.arange(len(record)) >= record.count_steps(days=SPIN_UP_DAYS),
        ~np.isnan(record.flow_m3s),
    )
    candidate_mask = np.ones(len(record), bool)
    for condition in conditions:
        if (narrowed_mask := candidate_mask & np.asarray(condition)).any():
            candidate_mask = narrowed_mask
    states = pd.DataFrame({"flow": flow_m3s, "rain": rain_mm.rolling(antecedent_steps, min_periods=1).mean()})
    return int((states[candidate_mask].rank(pct=True) - 0.5).abs().sum(axis=1).idxmin())


def _find_flood_months(flow_m3s: pd.Series, times: pd.DatetimeIndex) -> np.ndarray:
    """Return the consecutive months, from 1 to 12, that have the most steps in flood."""
    flood_months = times.month[flow_m3s >= flow_m3s.quantile(_FLOOD_QUANTILE)]
    seasons = (np.arange(12)[:, None] + np.arange(_SEASON_MONTH_COUNT)) % 12 + 1
    return seasons[np.bincount(flood_months, minlength=13)[seasons].sum(axis=1).argmax()]


def _list_station_thresholds(station: Basin, rating: Rating | None, initial_m3s: float) -> list[Threshold]:
    levels_m, flows_m3s = list_stage_thresholds(station.config)
    thresholds = []
    for stage in get_args(WarningStage):
        level_m = levels_m.get(stage)
        flow_m3s = flows_m3s.get(stage)
        if rating is not None and level_m is not None:
            flow_m3s = float(level_to_flow(rating.curve, np.array(level_m)))
        elif flow_m3s is not None:
            level_m = None
        elif level_m is None:
            continue
        thresholds.append(Threshold(stage, level_m, flow_m3s, flow_m3s is not None and bool(initial_m3s > flow_m3s)))
    return thresholds
