"""Build the clean table from `Observations`, and a `Basin` from the clean table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import (
    SERIES_NAMES,
    Basin,
    Event,
    LaterReadings,
    match_inflow_columns,
    to_gauge_column,
    to_inflow_column,
    to_inflow_name,
)
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.floods import MAX_FLOOD_DAYS
from floodfan.domain.observations import (
    SUBBASIN_RAIN,
    TOTAL_KINDS,
    Observations,
    ObservedSeries,
    RawSeries,
    Spans,
    to_subbasin_column,
)
from floodfan.domain.rating import apply_rating
from floodfan.domain.timeline import DAY_S, HOUR_S, Timeline, from_epoch_s, to_epoch_s
from floodfan.domain.variables import CANONICAL_NAMES, POOL_NAMES
from floodfan.preprocessing.areal_rain import ArealRain, compute_areal_rain, parse_gauge_name
from floodfan.preprocessing.checks import validate_evaporation_per_step
from floodfan.preprocessing.merging import find_text_step_ends_s
from floodfan.preprocessing.pool_records import (
    add_pool_series,
    extract_pool_series,
    find_back_calculated_rows,
)
from floodfan.preprocessing.resampling import (
    ResampledSeries,
    find_later_readings,
    find_midway_times,
    resample_observations,
)
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names

# Extraterrestrial radiation: Allen et al. (1998), FAO Irrigation and Drainage Paper 56, equations 21 to 25.
_SOLAR_CONSTANT_MJ_PER_M2_MIN = 0.0820
_SUN_DISTANCE_AMPLITUDE = 0.033
_MAX_DECLINATION_RAD = 0.409
_DECLINATION_PHASE_RAD = 1.39
# Potential evaporation: Oudin et al. (2005), as in `PE_Oudin` of the R package airGR.
_LATENT_HEAT_MJ_PER_KG = 2.45
_OUDIN_OFFSET_C = 5
_OUDIN_SCALE_C = 100


class SeriesOrigin(NamedTuple):
    """Where a series was read from. The fields are the columns of `Check.columns`."""

    series: str
    source: str
    column: str
    unit: str
    assumed: bool  # whether the source did not state the unit


@dataclass(frozen=True, eq=False)
class CleanRecord:
    """The clean table of docs/reference/input_files.md, from which a `Basin` or a `LevelRecord` is built."""

    timeline: Timeline
    table: pd.DataFrame  # indexed by `timeline.times`
    rain: ArealRain
    events: dict[str, tuple[pd.Timestamp, pd.Timestamp]]  # the first and last label of each
    has_event_column: bool  # otherwise any `events` are the names of separate files
    later_readings: LaterReadings | None
    midway_times: np.ndarray  # as in `Basin`
    origins: list[SeriesOrigin] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def validate_column(self, column: str, kind: str, remedy: Message) -> None:
        """Raise `InputError`, ending in `remedy`, if `column`, of the variable `kind`, is absent or empty."""
        name = self.timeline.name
        if column not in self.table:
            series_names = [origin.series for origin in self.origins]
            raise build_missing_series_error(name, kind, series_names, self.unused_columns, remedy)
        if self.table[column].isna().all():
            step_h = self.timeline.step_h
            raise InputError(Message("records.column_empty", name=name, column=column, step_h=step_h, remedy=remedy))


def build_record(
    observations: Observations,
    text_series: Sequence[RawSeries] = (),
    *,
    fitted: Timeline | None,
    for_model: bool = True,
) -> CleanRecord:
    """Resample `observations` and any columns of `text_series`, and derive areal rain, evaporation and pool inflow.

    Args:
        fitted: the record that `observations` update, if any. They may then lack gauges and have any gaps.
        for_model: False for level rules, which need no derived temperature or evaporation.
    """
    config = observations.config
    axis = observations.axis
    resampled = resample_observations(observations, for_model=for_model)
    for raw in text_series:
        values = resampled.grid.scatter_values(find_text_step_ends_s(raw, axis), raw.values)
        resampled.series[raw.name] = np.where(pd.isna(values), resampled.series.get(raw.name, values), values)
    rain = compute_areal_rain(observations.name, resampled, config, is_update=fitted is not None)
    add_pool_series(resampled, observations, rain.rain_mm, fitted if isinstance(fitted, Basin) else None)
    table = _build_clean_table(resampled, rain, config, for_model=for_model)
    timeline = Timeline(
        name=observations.name,
        step_h=resampled.grid.step_h,
        times=table.index,
        utc_offset_h=None if axis.utc_offset_s is None else axis.utc_offset_s / HOUR_S,
        input_notes=tuple(dict.fromkeys((*observations.notes, *resampled.notes))),
        config=config,
    )
    events = {
        name: (from_epoch_s(first_s), from_epoch_s(last_s)) for name, (first_s, last_s) in observations.events.items()
    }
    return CleanRecord(
        timeline,
        table,
        rain,
        events,
        observations.has_event_column,
        find_later_readings(observations),
        find_midway_times(observations, resampled.grid),
    )


def build_basin(record: CleanRecord) -> Basin:
    """Return the validated basin of a whole `record`. Its area is NaN if none is known."""
    record.validate_column("rain_mm", "rain", Message("records.remedy_whole_steps"))
    record.validate_column("pet_mm", "pet", Message("records.remedy_evaporation"))
    basin = _convert_to_basin(record, _find_inflow_columns(record))
    if isinstance(basin.config.upstream_reaches, dict):
        inflows = set(map(normalize_text, basin.inflows))
        for name in basin.config.upstream_reaches:
            if normalize_text(name) not in inflows:
                available = list(basin.inflows) or Message("records.none")
                raise InputError(Message("records.unknown_inflow", inflow=name, inflows=available))
    return _attach_events(basin.detect_segmentation(), record)


def build_recent_basin(observations: Observations, fitted: Basin) -> Basin:
    """Return later `observations` of a `fitted` record at its step. A series that they lack is all NaN."""
    record = build_record(observations, fitted=fitted)
    present = set(map(normalize_text, record.table))
    absent = [column for column in map(to_inflow_column, fitted.inflows) if normalize_text(column) not in present]
    return conform_to_fitted(replace(record, table=record.table.reindex(columns=[*record.table, *absent])), fitted)


def conform_to_fitted(record: CleanRecord, fitted: Basin) -> Basin:
    """Return the basin of a later `record`, with the order of inflows and the segmentation of `fitted`."""
    routed = match_inflow_columns(fitted.inflows, record.table, record.timeline.name)
    others = [column for column in _find_inflow_columns(record) if column not in routed]
    basin = _convert_to_basin(record, [*routed, *others])
    return _attach_events(replace(basin, is_segmented=fitted.is_segmented), record)


def extract_events(basin: Basin) -> dict[str, tuple[int, int]]:
    """Return the first and last time of each named event of `basin`, in epoch seconds."""
    return {
        event.name: (to_epoch_s(pd.Timestamp(event.first)), to_epoch_s(pd.Timestamp(event.last)))
        for event in basin.events
    }


def extract_observations(basin: Basin, *, keep_blank_series: bool = False) -> Observations:
    """Return the observations from which `build_recent_basin` rebuilds `basin`.

    Rated and back-calculated flows are omitted. A series that is all NaN is included only with `keep_blank_series`.
    """
    axis = basin.axis
    config = basin.config
    columns = {
        name: (kind, getattr(basin, name))
        for kind, name in CANONICAL_NAMES.items()
        if name in SERIES_NAMES and kind not in POOL_NAMES
    }
    if config.rating:
        rated_m3s, _ = apply_rating(config.rating, basin.times, basin.level_m)
        is_rated = np.isclose(basin.flow_m3s, rated_m3s, rtol=1e-9, atol=0)
        columns["flow_m3s"] = "flow", np.where(is_rated, np.nan, basin.flow_m3s)
    if basin.has_pool:
        pool_series = extract_pool_series(basin)
        columns |= {name: (kind, pool_series[name]) for kind, name in POOL_NAMES.items()}
        columns["flow_m3s"] = "flow", np.where(find_back_calculated_rows(basin), np.nan, columns["flow_m3s"][1])
    for inflow, values in zip(basin.inflows, basin.upstream_m3s.T, strict=True):
        columns[to_inflow_column(inflow)] = "upstream", values
    for gauge, values in zip(basin.gauges, basin.gauge_rain_mm.T, strict=True):
        columns[to_gauge_column(gauge)] = "rain", values
    for index, values in enumerate(basin.subbasin_rain_mm.T):
        columns[to_subbasin_column(index)] = SUBBASIN_RAIN, values

    ends_s = basin.times.as_unit("s").asi8 + axis.label_to_end_s
    series = {}
    for column, (kind, values) in columns.items():
        length_s = axis.step_s if kind in (*TOTAL_KINDS, SUBBASIN_RAIN) or axis.step_s == DAY_S else 0
        if keep_blank_series or not np.isnan(values).all():
            series[column] = ObservedSeries(kind, Spans(ends_s - length_s, ends_s, values), source=basin.name)
    events = extract_events(basin)
    return Observations(
        basin.name,
        config,
        axis,
        series,
        basin.input_notes,
        stated_name=config.name,
        stated_code=config.station_code,
        events=events,
        has_event_column=bool(events),
        min_end_s=int(ends_s[-1]),
    )


def build_missing_series_error(
    name: str, kind: str, series_names: list[str], unused_columns: list[str], remedy: Message
) -> InputError:
    """Return the error for a record that has `series_names`, but none of the `kind` "rain", "pet" or "flow"."""
    variables = {
        "rain": Message("records.variable_rain"),
        "pet": Message("records.variable_evaporation"),
        "flow": Message("records.variable_flow"),
    }
    if unused_columns:
        remedy = Message(
            "records.remedy_map_column", remedy=remedy, columns=truncate_names(dict.fromkeys(unused_columns))
        )
    available = truncate_names(series_name for series_name in dict.fromkeys(series_names) if series_name != "event")
    return InputError(
        Message(
            "records.series_missing",
            name=name,
            variable=variables[kind],
            available=available or Message("records.no_known_column"),
            remedy=remedy,
        )
    )


def _build_clean_table(
    resampled: ResampledSeries, rain: ArealRain, config: BasinConfig, *, for_model: bool
) -> pd.DataFrame:
    times = resampled.grid.times
    step_h = resampled.grid.step_h
    series = dict(resampled.series)
    gauge_columns = [column for column in series if parse_gauge_name(column)]
    if len(gauge_columns) == 1 and "rain_mm" not in series:
        del series[gauge_columns[0]]  # it would duplicate `rain_mm`
    series["rain_mm"] = rain.rain_mm
    if not np.isnan(rain.spread_mm).all():
        series["spread_rain_mm"] = rain.spread_mm

    if for_model and "temp_c" not in series and {"tmax_c", "tmin_c"} <= set(series):
        series["temp_c"] = (series["tmax_c"] + series["tmin_c"]) / 2
        resampled.notes.append(Message("records.temperature_from_extremes"))

    pet_mm = series.get("pet_mm", np.full(len(times), np.nan))
    if config.pet_mm_by_month and np.isnan(pet_mm).any():
        daily_mm = np.array(config.pet_mm_by_month)[times.month - 1] / times.days_in_month.to_numpy()
        series["pet_mm"] = np.where(np.isnan(pet_mm), daily_mm * step_h / 24, pet_mm)
        resampled.notes.append(Message("records.evaporation_from_months"))
    elif for_model and np.isnan(pet_mm).all() and "temp_c" in series and config.latitude is not None:
        series["pet_mm"] = _compute_oudin_pet_mm_per_day(times, series["temp_c"], config.latitude) * step_h / 24
        resampled.notes.append(Message("records.evaporation_from_temperature", latitude=config.latitude))
    return pd.DataFrame(series, times, copy=False)


def _compute_oudin_pet_mm_per_day(times: pd.DatetimeIndex, temp_c: np.ndarray, latitude: float) -> np.ndarray:
    """Return the potential evaporation by Oudin's formula, which was designed for rainfall-runoff models."""
    radiation_mm = _compute_radiation_mj_per_m2(times.day_of_year.to_numpy(), latitude) / _LATENT_HEAT_MJ_PER_KG
    return radiation_mm * np.maximum(temp_c + _OUDIN_OFFSET_C, 0) / _OUDIN_SCALE_C


def _compute_radiation_mj_per_m2(day_of_year: np.ndarray, latitude: float) -> np.ndarray:
    """Return the daily extraterrestrial radiation at `latitude`, in degrees north."""
    year_angle = 2 * np.pi * day_of_year / 365
    latitude_rad = np.radians(latitude)
    inverse_distance = 1 + _SUN_DISTANCE_AMPLITUDE * np.cos(year_angle)
    declination = _MAX_DECLINATION_RAD * np.sin(year_angle - _DECLINATION_PHASE_RAD)
    sunset_angle = np.arccos(np.clip(-np.tan(latitude_rad) * np.tan(declination), -1, 1))
    sine_term = sunset_angle * np.sin(latitude_rad) * np.sin(declination)
    cosine_term = np.cos(latitude_rad) * np.cos(declination) * np.sin(sunset_angle)
    return 24 * 60 / np.pi * _SOLAR_CONSTANT_MJ_PER_M2_MIN * inverse_distance * (sine_term + cosine_term)


def _find_inflow_columns(record: CleanRecord) -> list[str]:
    """A column that is always empty or 0 is not an inflow, unless `upstream_reaches` is set."""
    has_reaches = "upstream_reaches" in record.timeline.config.model_fields_set
    return [
        column
        for column, values in record.table.items()
        if column.startswith("upstream_") and (has_reaches or values.any())
    ]


def _convert_to_basin(record: CleanRecord, inflow_columns: list[str]) -> Basin:
    table = record.table
    gauges_by_column = {column: gauge for column in table if (gauge := parse_gauge_name(column))}
    basin = Basin.from_table(
        table,
        area_km2=record.timeline.config.area_km2 or np.nan,
        gauges=tuple(gauges_by_column.values()),
        gauge_rain_mm=_stack_columns(table, gauges_by_column),
        subbasin_rain_mm=record.rain.subbasins_mm,
        inflows=tuple(map(to_inflow_name, inflow_columns)),
        upstream_m3s=_stack_columns(table, inflow_columns),
        later_readings=record.later_readings,
        midway_times=record.midway_times,
        **vars(record.timeline),
    )
    validate_evaporation_per_step(basin)
    return basin


def _stack_columns(table: pd.DataFrame, columns: Collection[str]) -> np.ndarray:
    """Return a copy of `columns` with shape (step, column)."""
    return np.array([table[column].to_numpy() for column in columns], float).reshape(len(columns), len(table)).T


def _attach_events(basin: Basin, record: CleanRecord) -> Basin:
    """File names are events only in a segmented record whose files are all short: a file per year is not a flood."""
    floods = [
        (first, last, name) for name, (first, last) in record.events.items() if (last - first).days < MAX_FLOOD_DAYS
    ]
    long_count = len(record.events) - len(floods)
    if not record.has_event_column and (long_count or not basin.is_segmented):
        return basin
    if long_count:
        basin = basin.with_note(Message("records.long_events_ignored", count=long_count, max_days=MAX_FLOOD_DAYS))
    events = tuple(Event(name, first.isoformat(), last.isoformat()) for first, last, name in sorted(floods))
    return replace(basin, events=events)
