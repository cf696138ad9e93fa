"""The features that rules can use, each known at the issue time, and the imputation of missing ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin, match_inflow_columns
from floodfan.domain.reservoir import CALENDAR_DAYS
from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.forecaster import Forecaster
from floodfan.level_rules.config import RuleConfig
from floodfan.level_rules.round_numbers import round_within
from floodfan.simulation.ensemble import ManualOverrides
from floodfan.simulation.forcing_ensemble import FutureRain
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

DATE_MONTH_FACTOR = 100  # the date feature is this times the month, plus the day
SCHEME_FEATURE_KINDS = "scheme_flow", "scheme_rise", "wetness"
MAX_VALUE_COUNT = 150_000_000  # steps times features

_FIRST_DATE = DATE_MONTH_FACTOR + 1
_CHANGE_WINDOWS_H = 1, 3, 6, 12, 24, 48, 72, 168, 360, 720
_RAIN_WINDOWS_H = *_CHANGE_WINDOWS_H, 120, 1440
_MINIMUM_WINDOWS_DAYS = 7, 30
_OTHER_SUM_WINDOWS_DAYS = 3, 15
_NET_INFLOW_WINDOWS_H = 72, 168
_MIN_NORM_YEAR_COUNT = 3  # in each month
_NORM_TOLERANCE = 0.03  # of the interquartile range, within which a norm is rounded
_MIN_KNOWN_FRACTION_OF_SUM = 0.9
_MAX_CATEGORY_COUNT = 10
_MAX_DECIMALS = 4

_MAX_DONOR_COUNT = 3000
_DONOR_QUANTILE = 0.25  # of the cases' counts of missing features, up to which a case can be a donor
_IMPUTATION_CHUNK_SIZE = 200
_IMPUTATION_RIDGE = 0.02


@dataclass(frozen=True)
class Feature:
    """One number per step, derived from a record. rules.json calls it an attribute.

    | kind | value |
    |---|---|
    | value | `column` itself |
    | rise | its change over the last `window_steps` |
    | above_low | its height above its minimum over the last `window_steps` |
    | above_base | its height above a round value near the record's lowest, which is the `reference` |
    | above_norm | its height above the month's median, which is the `reference` |
    | above_limit | its height above a reservoir's operating level for the date, which is the `reference` |
    | norm_rise | the month's median change over the next `window_steps`, which is the `reference` |
    | net_inflow | the mean of the inflow less the release, over the last `window_steps` |
    | sum, ahead | its sum over the last, or the next, `window_steps` |
    | date | 100 × month + day |
    | word | 1 if `column` holds `categories[0]`, 0 for the other `categories`, and otherwise missing |
    | scheme_flow, scheme_rise | a scheme's median flow `window_steps` ahead, and its change from now, in m³/s |
    | wetness | a scheme's relative soil moisture, in % |
    """

    kind: str
    column: str = ""
    window_steps: int = 0
    categories: tuple[str, ...] = ()
    decimals: int = 0  # of its thresholds
    reference: tuple[tuple[int, float], ...] = ()  # values, each after the date from which it holds; the first is 101

    @property
    def is_numeric(self) -> bool:
        """Whether it is a quantity, which a formula may use."""
        return self.kind not in ("date", "word")

    @property
    def has_datum(self) -> bool:
        """Whether it is a level or a storage, whose 0 may be far below all its values."""
        return self.kind == "value" and _has_datum(self.column)


def _has_datum(column: str) -> bool:
    return column.endswith(("_m", "_m3"))


def select_features(
    record: LevelRecord, config: RuleConfig, forecaster: Forecaster | None
) -> tuple[tuple[Feature, ...], np.ndarray]:
    """Return the features that vary and are mostly known in `record`, and their values (step, feature)."""
    candidates = list(_generate_candidates(record, config, has_scheme=forecaster is not None))
    table = compute_features(candidates, record, range(len(record)), config, forecaster)
    has_level = ~np.isnan(record.level)
    features_by_index = {}
    for index, values in enumerate(table[has_level].T):
        known_values = values[~np.isnan(values)]
        if len(known_values) >= has_level.sum() / 2 and np.ptp(known_values) > 0:
            spread = _measure_spread(known_values)
            decimals = int(np.clip(2 - math.floor(math.log10(spread)), 0, _MAX_DECIMALS))  # 3 digits of the spread
            features_by_index[index] = replace(candidates[index], decimals=decimals)
    return tuple(features_by_index.values()), table[:, list(features_by_index)]


def compute_features(
    features: Sequence[Feature], record: LevelRecord, rows: range, config: RuleConfig, forecaster: Forecaster | None
) -> np.ndarray:
    """Return the values (row, feature) of `features` at `rows` of `record`, with NaN for a missing value.

    `forecaster` is that of the scheme, and is required if any feature has one of `SCHEME_FEATURE_KINDS`.
    """
    if len(rows) * len(features) > MAX_VALUE_COUNT:
        raise InputError(
            Message(
                "level_rules.too_many_values", step_count=len(rows), feature_count=len(features), limit=MAX_VALUE_COUNT
            )
        )
    scheme_values = _compute_scheme_features(forecaster, record, rows, config) if forecaster else {}
    first_row = max(rows.start - max(feature.window_steps for feature in features), 0)
    excerpt = record.select_rows(slice(first_row, rows.stop + config.lead_steps))
    table = np.empty((len(rows), len(features)))
    for index, feature in enumerate(features):
        if feature.kind in scheme_values:
            values = scheme_values[feature.kind]
        else:
            values = _compute_series(feature, excerpt)[rows.start - first_row :][: len(rows)]
        table[:, index] = values.round(9).round(6)  # a rolling sum's last bits depend on where the record starts
    return table


def _generate_candidates(record: LevelRecord, config: RuleConfig, *, has_scheme: bool) -> Iterator[Feature]:
    def convert_to_steps(windows_h: Sequence[float]) -> list[int]:
        return sorted({1, *(max(round(window_h / record.step_h), 1) for window_h in windows_h)})

    day_steps = record.count_steps(days=1)
    lead_steps = config.lead_steps
    yield Feature("value", record.target)
    yield from (Feature("rise", record.target, steps) for steps in convert_to_steps(_CHANGE_WINDOWS_H))
    yield from (Feature("above_low", record.target, days * day_steps) for days in _MINIMUM_WINDOWS_DAYS)
    yield from _generate_reference_features(record, lead_steps)
    if {"inflow", "release"} <= record.pool_columns.keys():
        inflow_column = record.pool_columns["inflow"]
        yield from (Feature("net_inflow", inflow_column, steps) for steps in convert_to_steps(_NET_INFLOW_WINDOWS_H))
    yield from (Feature("sum", "rain_mm", steps) for steps in convert_to_steps(_RAIN_WINDOWS_H))
    yield Feature("date")
    if config.future_rain == "observed":
        yield from (Feature("ahead", "rain_mm", steps) for steps in sorted({math.ceil(lead_steps / 2), lead_steps}))
    if has_scheme:
        yield from (Feature(kind, window_steps=lead_steps) for kind in SCHEME_FEATURE_KINDS)
    for column, values in record.series.drop(columns=[record.target, "rain_mm"]).items():
        if not pd.api.types.is_numeric_dtype(values):
            yield from _generate_indicators(column, sorted(set(values) - {""}))
        elif column.endswith("_mm"):
            yield Feature("sum", column, min(lead_steps, day_steps))
            yield from (Feature("sum", column, days * day_steps) for days in _OTHER_SUM_WINDOWS_DAYS)
        elif not values.dropna().is_monotonic_increasing:  # a row number or a year cannot be extrapolated
            yield Feature("value", column)
            yield from (Feature("rise", column, steps) for steps in sorted({1, lead_steps}))


def _generate_reference_features(record: LevelRecord, lead_steps: int) -> Iterator[Feature]:
    """Yield the features that compare the target with a value that depends on the date at most."""
    target = record.target
    level = record.series[target]
    spread = _measure_spread(level.dropna().to_numpy())
    if _has_datum(target):
        base = round_within(level.min() - spread / 4, spread / 4)
        yield Feature("above_base", target, reference=((_FIRST_DATE, base),))
    if operating_levels := _list_operating_levels(record):
        yield Feature("above_limit", target, reference=operating_levels)
    months = record.times.month
    changes = level.shift(-lead_steps) - level
    year_counts = pd.Series(record.times.year).where(changes.notna().to_numpy()).groupby(months).nunique()
    if (year_counts >= _MIN_NORM_YEAR_COUNT).sum() == 12:
        for kind, values, steps in (("above_norm", level, 0), ("norm_rise", changes, lead_steps)):
            tolerance = _NORM_TOLERANCE * _measure_spread(values.dropna().to_numpy())
            norms = values.groupby(months).median().round(9)
            reference = [
                (DATE_MONTH_FACTOR * month + 1, round_within(norm, tolerance)) for month, norm in norms.items()
            ]
            yield Feature(kind, target, steps, reference=tuple(reference))


def _list_operating_levels(record: LevelRecord) -> tuple[tuple[int, float], ...]:
    """Return the `reference` of the reservoir's flood limit, or on other dates of its normal level, if it has them."""
    reservoir = record.config.reservoir
    if reservoir is None or record.target not in ("level_m", "storage_m3"):
        return ()
    limits = reservoir.compute_limit_m3("flood_limit", CALENDAR_DAYS)
    limits[np.isnan(limits)] = reservoir.limits_m3.get("normal", np.nanmax(limits, initial=-np.inf))
    if not np.isfinite(limits).all():
        return ()
    limits = reservoir.storage_to_level(limits).round(3) if record.target == "level_m" else limits.round(-3)
    if np.isnan(limits).any():
        return ()
    is_first = np.diff(limits, prepend=np.nan) != 0
    return tuple(
        zip(_encode_dates(CALENDAR_DAYS[is_first]).astype(int).tolist(), limits[is_first].tolist(), strict=True)
    )


def _measure_spread(values: np.ndarray) -> float:
    """Return the interquartile range of `values`, or their standard deviation if that is 0."""
    return float(np.subtract(*np.quantile(values, [0.75, 0.25])).round(9) or values.std())


def _generate_indicators(column: str, categories: list[str]) -> Iterator[Feature]:
    if len(categories) > _MAX_CATEGORY_COUNT:  # free text
        return
    for category in categories[:1] if len(categories) == 2 else categories:
        other_categories = (other for other in categories if other != category)
        yield Feature("word", column, categories=(category, *other_categories))


def _compute_series(feature: Feature, record: LevelRecord) -> np.ndarray:
    if feature.kind == "date":
        return _encode_dates(record.times)
    values = record.series[feature.column]
    steps = feature.window_steps
    min_known_count = math.ceil(_MIN_KNOWN_FRACTION_OF_SUM * steps)
    match feature.kind:
        case "word":
            values = (values == feature.categories[0]).astype(float).where(values.isin(feature.categories))
        case "rise":
            values = values.diff(steps)
        case "above_low":
            values = values - values.rolling(steps, min_periods=steps // 2).min()
        case "above_base" | "above_norm" | "above_limit":
            values = values - look_up_reference(feature, record.times)
        case "norm_rise":
            return look_up_reference(feature, record.times)
        case "net_inflow":
            net_inflow = values - record.series[record.pool_columns["release"]]
            values = net_inflow.rolling(steps, min_periods=min_known_count).mean()
        case "sum":
            values = steps * values.rolling(steps, min_periods=min_known_count).mean()
        case "ahead":
            values = values.rolling(steps).sum().shift(-steps)
    return values.to_numpy(float)


def look_up_reference(feature: Feature, times: pd.DatetimeIndex) -> np.ndarray:
    """Return the value of `feature.reference` on the date of each of `times`."""
    first_dates, values = np.array(feature.reference).T
    return values[first_dates.searchsorted(_encode_dates(times), side="right") - 1]


def _encode_dates(times: pd.DatetimeIndex) -> np.ndarray:
    return (float(DATE_MONTH_FACTOR) * times.month + times.day).to_numpy()


def _compute_scheme_features(
    forecaster: Forecaster, record: LevelRecord, rows: range, config: RuleConfig
) -> dict[str, np.ndarray]:
    """Return the values at `rows` of each of `SCHEME_FEATURE_KINDS`."""
    lead_steps = config.lead_steps
    engine = forecaster.create_engine(_build_basin(record, forecaster.record))
    leads = np.array([forecaster.validate_lead_steps(lead_steps)])
    rain: FutureRain = "observed" if config.future_rain == "observed" else "unknown"
    # Stored rules were fitted on the median with an unknown inflow held.
    batches = engine.issue_forecasts(np.asarray(rows), leads, rain, ManualOverrides(is_inflow_held=True))
    future_m3s = np.concatenate([np.median(batch.flow_m3s[:, 0], axis=1) for batch in batches])
    if (
        rain == "observed"
    ):  # with a gap in the future rain, the median is not the quantity that the rules were fitted on
        future_rain_mm = _compute_series(Feature("ahead", "rain_mm", lead_steps), record)[rows.start : rows.stop]
        future_m3s[np.isnan(future_rain_mm)] = np.nan
    steps = np.asarray(rows) + engine.spin_up_step_count
    observed_m3s = engine.history.flow_m3s
    current_m3s = np.where(np.isnan(observed_m3s), engine.open_loop.flow_m3s, observed_m3s)[steps]
    soil_moisture_percent = 100 * engine.open_loop.simulate_relative_soil_moisture()[steps]
    return dict(zip(SCHEME_FEATURE_KINDS, (future_m3s, future_m3s - current_m3s, soil_moisture_percent), strict=True))


def _build_basin(record: LevelRecord, scheme_record: Basin) -> Basin:
    """Return `record` as the input of the scheme that was fitted on `scheme_record`."""
    record.validate_same_axis(scheme_record)
    inflow_columns = match_inflow_columns(scheme_record.inflows, record.series, record.name)
    return Basin.from_table(
        record.series,
        name=record.name,
        step_h=record.step_h,
        times=record.times,
        area_km2=scheme_record.area_km2,
        config=scheme_record.config,
        inflows=scheme_record.inflows,
        upstream_m3s=record.series[inflow_columns].to_numpy(float),
        subbasin_rain_mm=np.full((len(record), len(scheme_record.config.subbasins)), np.nan),
    )


def select_donors(table: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows among the most complete of `table` (case, feature), with NaN set to the median."""
    missing_counts = np.isnan(table).sum(axis=1)
    candidates = table[missing_counts <= np.quantile(missing_counts, _DONOR_QUANTILE)]
    donors = candidates[:: math.ceil(len(candidates) / _MAX_DONOR_COUNT)]
    return np.where(np.isnan(donors), np.nanmedian(table, axis=0), donors)


def impute_missing(table: np.ndarray, donors: np.ndarray, imputation_count: int) -> np.ndarray:
    """Return (case, imputation, feature): `table` (case, feature) with its NaN filled from each of the nearest donors.

    `donors` is (donor, feature). A flood may have no near donor, so each donated value is adjusted by a ridge
    regression on the differences in the known features.
    """
    imputed = np.repeat(table[:, None], imputation_count, axis=1)
    incomplete_rows = np.flatnonzero(np.isnan(table).any(axis=1))
    means = donors.mean(axis=0)
    scales = np.where(np.ptp(donors, axis=0) > 0, donors.std(axis=0), 1)
    donor_scores = (donors - means) / scales
    correlation = donor_scores.T @ donor_scores / len(donor_scores)
    ridge = _IMPUTATION_RIDGE * np.eye(len(means))
    # Squared distances less a constant per case. They are rounded to integer millionths, because the last bits of a
    # matrix product depend on which other rows are in it.
    distance_terms = np.vstack([donor_scores.T**2, -2 * donor_scores.T]) * 1e6
    is_continuous = ((donors != 0) & (donors != 1)).any(axis=0)
    lower_bounds = np.where(donors.min(axis=0) >= 0, 0, -np.inf)
    for start in range(0, len(incomplete_rows), _IMPUTATION_CHUNK_SIZE):
        rows = incomplete_rows[start : start + _IMPUTATION_CHUNK_SIZE]
        is_known = ~np.isnan(table[rows])
        scores = np.nan_to_num((table[rows] - means) / scales)
        distances = np.hstack([is_known, scores]) @ distance_terms
        np.rint(distances, out=distances)
        if imputation_count > 1:
            nearest = np.sort(distances.argpartition(imputation_count - 1)[:, :imputation_count])
        else:
            nearest = distances.argmin(axis=1)[:, None]
        known_correlation = correlation * (is_known[:, None] & is_known[:, :, None]) + ridge
        differences = (scores[:, None] - donor_scores[nearest]) * is_known[:, None]
        adjustments = np.linalg.solve(known_correlation, differences.swapaxes(1, 2)).swapaxes(1, 2) @ correlation
        donated = np.maximum(donors[nearest] + is_continuous * scales * adjustments, lower_bounds).round(6)
        imputed[rows] = np.where(is_known[:, None], imputed[rows], donated)
    return imputed
