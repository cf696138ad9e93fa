"""The steps and floods of a record that a fit may use, and the checks of its length and water balance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.procedure import resolve_procedure
from floodfan.domain.basin import Basin
from floodfan.domain.floods import (
    Flood,
    describe_skipped_floods,
    find_floods,
    resolve_listed_floods,
    resolve_named_floods,
)
from floodfan.domain.rating import select_curve, validate_warning_levels
from floodfan.domain.settings import Settings
from floodfan.hydrology.routing import REACH_NAMES
from floodfan.preprocessing.faults import find_faults, remove_flow_spikes
from floodfan.preprocessing.records import CleanRecord, build_basin
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, render_all

MIN_RECORD_DAYS = 730
MIN_SCORED_DAYS = 180
MIN_WEATHER_DAYS = 330  # with rain data: a year, less a few gaps
MIN_LONG_RECORD_DAYS = 700  # with flow: two years, less a few gaps
MIN_SEGMENT_COUNT = 5
MIN_SEGMENT_STEP_COUNT = 300  # over all segments
_YEAR_DAYS = 365
_WARM_UP_FRACTION = 0.25  # of the record, up to a year
_FOLD_BLOCK_DAYS = 45  # longer than errors persist, and short enough that every fold has every season

_FLOODS_PER_YEAR = 5
_DEFAULT_FLOOD_COUNT_RANGE = 20, 60
_MIN_PEAK_QUANTILE = 0.9  # of the flow; otherwise minor rises would fill the count in a short record

_RUNOFF_RATIO_BOUNDS = 0.002, 2
_MAX_TYPICAL_RUNOFF_RATIO = 0.95
_INFLOW_RELATIVE_ERROR = 0.05
_MAX_INFLOW_TO_OUTFLOW_RATIO = 1.5
_MAX_LOSS_TO_EVAPORATION_RATIO = 2  # beyond the prior of K
_MIN_STEPWISE_COVERAGE = 0.9  # of the steps with rain data; with fewer flows, the balance is taken by days
_MAX_STORAGE_DAYS = 180  # of earlier rain, which may feed a short flow record
_MIN_BALANCE_DAYS = 100
_MIN_COMPARED_DAYS = 10
_MIN_DEPTH_MM = 1e-9  # as a divisor


def get_warm_up_days(basin: Basin, settings: Settings) -> float:
    """Return the setting `warm_up_days`, or else its default for `basin`."""
    if settings.warm_up_days is not None:
        return settings.warm_up_days
    return 0 if basin.is_segmented else min(_YEAR_DAYS, basin.duration_days * _WARM_UP_FRACTION)


def build_scored_mask(basin: Basin, settings: Settings, *, max_warm_up_days: float = np.inf) -> np.ndarray:
    """Return a mask of the steps that have a flow, follow the warm-up, and are not affected by missing rain."""
    scored_mask = ~np.isnan(basin.flow_m3s) & ~basin.gap_affected_mask
    scored_mask[: basin.count_steps(days=min(get_warm_up_days(basin, settings), max_warm_up_days))] = False
    return scored_mask


def assign_folds(basin: Basin, scored_mask: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each step's fold index. Blocks are counted in scored steps, so that gaps leave no fold empty."""
    block_size = min(basin.count_steps(days=_FOLD_BLOCK_DAYS), scored_mask.sum() // (2 * fold_count))
    return scored_mask.cumsum() // block_size % fold_count


def select_floods(basin: Basin, settings: Settings, *, first_row: int = 0) -> list[Flood]:
    """Return the floods from `first_row` on that `settings` lists, or else the record names, or else the largest."""
    warm_up_end_row = basin.count_steps(days=get_warm_up_days(basin, settings))
    if isinstance(settings.floods, list):
        return resolve_listed_floods(basin, settings.floods, warm_up_end_row=warm_up_end_row, first_row=first_row)
    start_row = max(warm_up_end_row, first_row)
    if np.isnan(basin.flow_m3s[start_row:]).all():
        return []
    if settings.floods is not None:
        return find_floods(basin, settings.floods, first_row=start_row, min_peak_m3s=0)
    if basin.events:
        return resolve_named_floods(basin, first_row=start_row)[0]
    scored_years = build_scored_mask(basin, settings)[first_row:].sum() / basin.count_steps(days=_YEAR_DAYS)
    flood_count = int(np.clip(round(_FLOODS_PER_YEAR * scored_years), *_DEFAULT_FLOOD_COUNT_RANGE))
    min_peak_m3s = pd.Series(basin.flow_m3s).quantile(_MIN_PEAK_QUANTILE)
    return find_floods(basin, flood_count, first_row=start_row, min_peak_m3s=min_peak_m3s)


def describe_unused_floods(
    basin: Basin, floods: Sequence[Flood], settings: Settings, first_row: int
) -> tuple[Message, ...]:
    """Return the reason for each flood from `first_row` on that `select_floods` left out of `floods`."""
    if isinstance(settings.floods, list):
        return ()
    start_row = max(basin.count_steps(days=get_warm_up_days(basin, settings)), first_row)
    if basin.events and settings.floods is None:
        return resolve_named_floods(basin, first_row=start_row)[1]
    return describe_skipped_floods(basin, floods, first_row=start_row)


def count_days(basin: Basin, mask: np.ndarray) -> int:
    """Return the number of days that have a step in `mask`."""
    return int(np.logical_or.reduceat(mask, np.arange(0, len(mask), basin.count_steps(days=1))).sum())


def count_gauged_days(basin: Basin) -> int:
    return count_days(basin, ~np.isnan(basin.flow_m3s))


def count_segments(basin: Basin, mask: np.ndarray) -> int:
    """Return the number of segments that have a step in `mask`."""
    return int(np.count_nonzero(np.diff(basin.inter_segment_mask.cumsum()[mask], prepend=-1)))


def is_short_record(basin: Basin, settings: Settings) -> bool:
    """Return whether a fit with the resolved `settings` rests mainly on what was learned from other basins."""
    has_few_days = not basin.is_segmented and count_gauged_days(basin) < MIN_LONG_RECORD_DAYS
    return settings.likelihood == "flood_weighted" and (has_few_days or not _is_long_enough(basin, settings))


def _is_long_enough(basin: Basin, settings: Settings) -> bool:
    """Return whether the record can do without a regional prior, even when its holdout is set aside."""
    scored_mask = build_scored_mask(basin, settings)
    training_mask = scored_mask & (scored_mask.cumsum() <= (1 - settings.held_back_share) * scored_mask.sum())
    has_enough_days = basin.is_segmented or basin.duration_days >= MIN_RECORD_DAYS
    return has_enough_days and _has_enough_flow(basin, training_mask)


def _has_enough_flow(basin: Basin, scored_mask: np.ndarray) -> bool:
    has_enough_floods = (
        count_segments(basin, scored_mask) >= MIN_SEGMENT_COUNT and scored_mask.sum() >= MIN_SEGMENT_STEP_COUNT
    )
    return count_days(basin, scored_mask) >= MIN_SCORED_DAYS or (basin.is_segmented and bool(has_enough_floods))


def resolve_settings(basin: Basin, settings: Settings, *, for_fit: bool = True, has_donors: bool = False) -> Settings:
    """Return `settings` with the likelihood and the structure that `basin` gets. Resolving again changes nothing."""
    is_long_enough = _is_long_enough(basin, settings)
    return resolve_procedure(basin, settings, for_fit=for_fit, is_long_enough=is_long_enough, has_donors=has_donors)


def prepare_for_fit(basin: Basin, settings: Settings, *, for_fit: bool = True) -> Basin:
    """Return `basin` without its flow spikes. Raise InputError if it cannot be fitted with `settings`."""
    basin = remove_flow_spikes(basin)
    _validate_fittable(basin, resolve_settings(basin, settings, for_fit=for_fit))
    return basin


def _validate_fittable(basin: Basin, settings: Settings) -> None:
    is_short = is_short_record(basin, settings)
    if np.isnan(basin.flow_m3s).all():
        _validate_ungauged(basin, settings)
    reach_names = settings.named_parameters & set(REACH_NAMES)
    if reach_names and not basin.is_routed:
        raise InputError(Message("calibration.no_reaches", name=min(reach_names), basin=basin.name))
    if settings.fixed_tuned_until and not settings.fixed:
        raise InputError(Message("calibration.tuned_until_without_fixed"))
    _validate_water_balance(basin)
    if is_short:
        _validate_short_record(basin, settings)
        return
    validate_warning_levels_against(basin)
    if basin.duration_days < MIN_RECORD_DAYS and not basin.is_segmented:
        raise InputError(
            Message(
                "calibration.record_too_short", days=basin.duration_days, period=basin.period, min_days=MIN_RECORD_DAYS
            )
        )
    validate_scored_length(basin, settings, Message("calibration.the_record"))


def validate_warning_levels_against(record: Basin) -> None:
    """Raise InputError if a warning level of `record` is implausible for its flows, which must be representative."""
    if rating := record.config.rating:
        validate_warning_levels(record.config.levels_m, select_curve(rating, record.times[-1]), record.flow_m3s)


def _validate_ungauged(basin: Basin, settings: Settings) -> None:
    """Observations that could not be read must not pass for a basin that has none."""
    if np.isfinite(basin.level_m).any():
        raise InputError(Message("calibration.levels_without_rating", basin=basin.name))
    for note in basin.input_notes:
        if note.code == "records.unused_columns":
            raise InputError(Message("calibration.flow_may_be_unread", basin=basin.name, note=note))
    if settings.likelihood != "flood_weighted":
        raise InputError(Message("calibration.no_flow", basin=basin.name))


def _validate_short_record(basin: Basin, settings: Settings) -> None:
    weather_day_count = count_days(basin, ~np.isnan(basin.known_rain_mm))
    gauged_rows = np.flatnonzero(~np.isnan(basin.flow_m3s))
    if weather_day_count < MIN_WEATHER_DAYS and not (basin.is_segmented and len(gauged_rows)):
        raise InputError(Message("calibration.weather_too_short", days=weather_day_count, period=basin.period))
    if not np.nansum(basin.rain_mm) > 0:
        raise InputError(Message("calibration.no_rain", basin=basin.name))
    if len(gauged_rows) == 0:
        return
    if not build_scored_mask(basin, settings).any():
        raise InputError(Message("calibration.flow_unusable", warm_up_days=get_warm_up_days(basin, settings)))
    flow_m3s = basin.flow_m3s[gauged_rows]
    if flow_m3s.min() == flow_m3s.max() > 0 and count_gauged_days(basin) >= _MIN_COMPARED_DAYS:
        raise InputError(_describe_constant_flow(basin, Message("calibration.the_record"), flow_m3s))
    rows = slice(max(gauged_rows[0] - basin.count_steps(days=_MAX_STORAGE_DAYS), 0), gauged_rows[-1] + 1)
    supply_mm = basin.filled_rain_mm[rows].sum() + basin.filled_upstream_m3s[rows].sum() / basin.m3s_per_mm
    ratio = flow_m3s.sum() / basin.m3s_per_mm / max(supply_mm, _MIN_DEPTH_MM)
    if ratio > _RUNOFF_RATIO_BOUNDS[1]:
        raise InputError(Message("calibration.runoff_ratio_invalid", area_km2=basin.area_km2, ratio=float(ratio)))


def validate_scored_length(basin: Basin, settings: Settings, subject: Message) -> None:
    """Raise InputError if `basin` has too few scored steps, or a constant flow. `subject` names it in the message."""
    scored_mask = build_scored_mask(basin, settings)
    flow_m3s = basin.flow_m3s[scored_mask]
    has_enough_flow = _has_enough_flow(basin, scored_mask)
    if not has_enough_flow and not basin.is_segmented:
        raise InputError(
            Message(
                "calibration.too_few_days",
                subject=subject,
                period=basin.period,
                days=count_days(basin, scored_mask),
                min_days=MIN_SCORED_DAYS,
            )
        )
    if not has_enough_flow:
        raise InputError(
            Message(
                "calibration.too_few_floods",
                subject=subject,
                period=basin.period,
                flood_count=count_segments(basin, scored_mask),
                flow_count=len(flow_m3s),
                min_flood_count=MIN_SEGMENT_COUNT,
                min_flow_count=MIN_SEGMENT_STEP_COUNT,
            )
        )
    if np.ptp(flow_m3s) == 0:
        raise InputError(_describe_constant_flow(basin, subject, flow_m3s))


def _describe_constant_flow(basin: Basin, subject: Message, flow_m3s: np.ndarray) -> Message:
    return Message("calibration.constant_flow", subject=subject, period=basin.period, flow_m3s=float(flow_m3s[0]))


class WaterBalance(NamedTuple):
    """Totals as depths over the basin's area, on the steps that have all three."""

    rain_mm: float
    outflow_mm: float
    inflow_mm: float  # from upstream


def compute_water_balance(basin: Basin) -> WaterBalance:
    inflow_m3s = np.where(basin.stale_upstream_mask, np.nan, basin.filled_upstream_m3s.sum(1))
    complete_mask = ~np.isnan(basin.flow_m3s + basin.rain_mm + inflow_m3s)
    if basin.step_h < 24 and complete_mask.sum() < _MIN_STEPWISE_COVERAGE * np.isfinite(basin.rain_mm).sum():
        return _compute_balance_by_days(basin, inflow_m3s)
    return WaterBalance(
        float(basin.rain_mm[complete_mask].sum()),
        float(basin.flow_m3s[complete_mask].sum() / basin.m3s_per_mm),
        float(inflow_m3s[complete_mask].sum() / basin.m3s_per_mm),
    )


def _compute_balance_by_days(basin: Basin, inflow_m3s: np.ndarray) -> WaterBalance:
    """Flow is observed more often in floods, so each day with an observation has the same weight."""
    depths_mm = np.column_stack([basin.rain_mm, basin.flow_m3s / basin.m3s_per_mm, inflow_m3s / basin.m3s_per_mm])
    steps_per_day = basin.count_steps(days=1)
    daily_means_mm = pd.DataFrame(depths_mm).groupby(np.arange(len(basin)) // steps_per_day).mean().dropna()
    return WaterBalance(*(daily_means_mm.sum() * steps_per_day))


def compute_runoff_ratio(basin: Basin) -> float:
    """Return the outflow, less any inflow from upstream, over the rain."""
    rain_mm, outflow_mm, inflow_mm = compute_water_balance(basin)
    return (outflow_mm - inflow_mm) / max(rain_mm, _MIN_DEPTH_MM)


def _validate_water_balance(basin: Basin) -> None:
    """Raise InputError for a balance that indicates a wrong area, unit or column."""
    rain_mm, outflow_mm, inflow_mm = compute_water_balance(basin)
    # In a few gaugings, the inflow may be a flood that has not arrived yet.
    if inflow_mm > _MAX_INFLOW_TO_OUTFLOW_RATIO * outflow_mm and count_gauged_days(basin) >= _MIN_COMPARED_DAYS:
        ratio = inflow_mm / max(outflow_mm, _MIN_DEPTH_MM)
        raise InputError(Message("calibration.inflow_exceeds_outflow", ratio=ratio))
    if not _is_balance_representative(basin) or outflow_mm + rain_mm == 0:
        return
    min_runoff_mm, max_runoff_mm = (bound * rain_mm for bound in _RUNOFF_RATIO_BOUNDS)
    # Two gauges on one river differ by several percent, which may far exceed the runoff of a small area between them.
    max_runoff_mm = max(max_runoff_mm, _INFLOW_RELATIVE_ERROR * inflow_mm)
    if min_runoff_mm - inflow_mm <= outflow_mm - inflow_mm <= max_runoff_mm:
        return
    ratio = compute_runoff_ratio(basin)
    if inflow_mm:
        raise InputError(Message("calibration.local_runoff_ratio_invalid", area_km2=basin.area_km2, ratio=ratio))
    raise InputError(Message("calibration.runoff_ratio_invalid", area_km2=basin.area_km2, ratio=ratio))


def _is_balance_representative(basin: Basin) -> bool:
    """Flows from less than a year may be all recession or drought, unless they are those of floods."""
    gauged_rows = np.flatnonzero(~np.isnan(basin.flow_m3s))
    spans_year = len(gauged_rows) > 0 and np.ptp(gauged_rows) + 1 >= basin.count_steps(days=_YEAR_DAYS)
    return basin.is_segmented or bool(spans_year and count_gauged_days(basin) >= _MIN_BALANCE_DAYS)


def find_water_balance_faults(basin: Basin) -> Iterator[Message]:
    """Yield a warning if the rain that does not run off cannot have evaporated.

    The test needs a continuous record of a year or more, without inflow from upstream.
    """
    if (
        basin.is_segmented
        or basin.inflows
        or not _is_balance_representative(basin)
        or not compute_water_balance(basin).rain_mm > 0
    ):
        return
    ratio = compute_runoff_ratio(basin)
    steps_per_year = basin.count_steps(days=_YEAR_DAYS)
    loss_mm = float((1 - ratio) * np.nanmean(basin.rain_mm) * steps_per_year)
    pet_mm = float(basin.filled_pet_mm.mean() * steps_per_year)
    if ratio > _MAX_TYPICAL_RUNOFF_RATIO:
        yield Message("calibration.runoff_ratio_high", ratio=ratio)
    elif loss_mm > _MAX_LOSS_TO_EVAPORATION_RATIO * pet_mm:
        yield Message("calibration.loss_exceeds_evaporation", loss_mm=loss_mm, pet_mm=pet_mm)


@dataclass(frozen=True, eq=False, repr=False)
class CheckedRecord:
    """A record as it was read, and whether a scheme can be fitted on it."""

    basin: Basin  # its area is NaN if none was specified
    files: list[Path]
    columns: pd.DataFrame  # a row for each series that was read: series, source, column, unit, assumed
    weights: dict[str, float]  # of the gauges, if the basin's rain was computed from them
    runoff_ratio: float
    refusal_message: Message | None  # the error that a fit would raise
    fault_messages: tuple[Message, ...]
    note_messages: tuple[Message, ...]  # what was assumed or repaired, and the gaps

    def __repr__(self) -> str:
        if self.refusal_message:
            return str(Message("calibration.check_failed_repr", basin=self.basin.name, count=len(self.fault_messages)))
        return str(Message("calibration.check_passed_repr", basin=self.basin.name, count=len(self.fault_messages)))

    @property
    def refusal(self) -> str | None:
        return str(self.refusal_message) if self.refusal_message else None

    @property
    def faults(self) -> tuple[str, ...]:
        return render_all(self.fault_messages)

    @property
    def notes(self) -> tuple[str, ...]:
        return render_all(self.note_messages)


def check_record(record: CleanRecord, basin: Basin | None = None) -> CheckedRecord:
    """Run the checks of a fit with the default settings, and return their result in place of raising it.

    `basin` is that of `record`, if the caller has added to it.
    """
    if record.unused_columns and "level_m" not in record.table:  # the flow may be in an unrecognised column
        record.validate_column("flow_m3s", "flow", Message("calibration.flow_required"))
    basin = build_basin(record) if basin is None else basin
    despiked = remove_flow_spikes(basin)
    has_area = despiked.area_km2 > 0
    refusal = _find_fit_error(despiked) if has_area else Message("calibration.area_missing")
    has_balance = has_area and np.isfinite(despiked.flow_m3s).any() and np.nansum(despiked.rain_mm)
    return CheckedRecord(
        basin=basin,
        files=record.files,
        columns=pd.DataFrame(record.origins),
        weights=record.rain.weights,
        runoff_ratio=compute_runoff_ratio(despiked) if has_balance else np.nan,
        refusal_message=refusal,
        fault_messages=(*find_faults(despiked), *(() if refusal else find_water_balance_faults(despiked))),
        note_messages=despiked.note_messages,
    )


def _find_fit_error(basin: Basin) -> Message | None:
    try:
        _validate_fittable(basin, resolve_settings(basin, Settings.model_validate({})))
    except InputError as error:
        return error.message
    return None
