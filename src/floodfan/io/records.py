"""Read a record from files, a database or a DataFrame. Every command reads its DATA argument here.

The readers of the formats return raw series, and `preprocessing` turns those into the clean table.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import MAX_AREA_KM2, BasinConfig, FileConfig
from floodfan.domain.observations import Observations, SourceData
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.timeline import LevelRecord, Timeline, fill_missing_text
from floodfan.domain.variables import POOL_NAMES
from floodfan.io.basin_config import read_basin_config
from floodfan.io.data_files import read_files
from floodfan.io.files import is_confined
from floodfan.io.tables.parsing import TableSource, convert_dataframe, read_table, validate_table_source
from floodfan.io.tables.pool_headers import find_pool_roles, is_pool_record
from floodfan.io.tables.series import TableReader
from floodfan.preprocessing.checks import validate_same_river
from floodfan.preprocessing.merging import build_observations
from floodfan.preprocessing.records import (
    CleanRecord,
    SeriesOrigin,
    build_basin,
    build_missing_series_error,
    build_record,
    conform_to_fitted,
)
from floodfan.utils.errors import InputError, require_extra, warn_of_unused_input
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names
from floodfan.utils.time_parsing import is_bare_date, parse_time, parse_times
from floodfan.utils.validation import validate_model

DEFAULT_TARGETS = "level_m", "storage_m3", "flow_m3s"
MAX_LEVEL_COLUMN_COUNT = 100
_ACTIVE_GAUGE_DAYS = 90  # later data need a flow column if the fitted record has a flow this near its end
_DATABASE_SETTINGS = {"rating", "levels_m", "flows_m3s"}
_CLOCK_SETTINGS = "rain_shift_h", "zone"
_AREA_TOLERANCE = 0.01  # relative, between the basin and the sum of its sub-basins


def read_basin(source: TableSource | BasinConfig, *, area_km2: float | None = None, name: str | None = None) -> Basin:
    """Read a basin's record from a file, a directory of files, a basin.toml or a DataFrame.

    `area_km2` is required unless the source states it. Flow may be absent, for a simulation.
    """
    basin = build_basin(read_record(source, area_km2=area_km2, name=name))
    if np.isnan(basin.area_km2):
        raise InputError(Message("records.area_missing", name=basin.name))
    return basin


def read_recent_basin(source: TableSource | BasinConfig, fitted: Basin) -> Basin:
    """Read later data of the basin that a scheme was `fitted` on. They may have any length and any gaps."""
    record = read_record(source, fitted=fitted)
    is_gauged = np.isfinite(fitted.flow_m3s[-fitted.count_steps(days=_ACTIVE_GAUGE_DAYS) :]).any()
    if "flow_m3s" not in record.table and is_gauged:
        record.validate_column("flow_m3s", "flow", Message("records.remedy_flow_column"))
    return conform_to_fitted(record, fitted)


def read_record(
    source: TableSource | BasinConfig,
    *,
    area_km2: float | None = None,
    name: str | None = None,
    fitted: Timeline | None = None,
    for_model: bool = True,
) -> CleanRecord:
    """Read `source` into the clean table.

    Args:
        area_km2: the basin's area, if the source does not state it.
        name: replaces the name that the source states.
        fitted: the record that `source` updates, whose configuration then applies.
        for_model: False for level rules, which need no rain, and keep unrecognised columns too.
    """
    config, data = _read_sources(source, area_km2=area_km2, name=name, fitted=fitted, for_model=for_model)
    name = _choose_name(source, config)
    if for_model and not any(raw.variable.kind == "rain" for raw in data.series):
        series_names = [raw.name for raw in data.series]
        remedy = Message("records.remedy_rain_column")
        raise build_missing_series_error(name, "rain", series_names, data.unused_columns, remedy)
    observations = build_observations(name, config, data, fitted, for_model=for_model)
    text_series = [raw for raw in data.series if raw.variable.kind == "other" and raw.is_text]
    record = build_record(observations, text_series, fitted=fitted, for_model=for_model)
    origins = [
        SeriesOrigin(raw.name, str(raw.source), raw.column, raw.unit, raw.is_unit_assumed)
        for raw in data.series
        if raw.variable.kind != "event"
    ]
    return replace(record, origins=origins, unused_columns=list(dict.fromkeys(data.unused_columns)), files=data.files)


def read_observations(
    source: TableSource | BasinConfig, fitted: Timeline, known_durations_s: Mapping[str, int]
) -> Observations:
    """Read later data of a `fitted` record without resampling them. They may hold any series, down to one value.

    `known_durations_s` has, by lower-case series name, the typical interval of earlier deliveries; 0 for instants.
    """
    config, data = _read_sources(source, fitted=fitted)
    name = _choose_name(source, config)
    if all(raw.is_text for raw in data.series):
        raise build_missing_series_error(name, "flow", [], data.unused_columns, Message("records.remedy_any_column"))
    return build_observations(name, config, data, fitted, for_model=True, known_durations_s=known_durations_s)


def read_level_record(source: TableSource | BasinConfig, *, target: str | None, name: str | None) -> LevelRecord:
    """Read a record for level rules. The default `target` is the level, or else the storage, or else the flow.

    Without rain in `source`, the column rain_mm is all NaN.
    """
    record = read_record(source, name=name, for_model=False)
    if any(origin.series.startswith("rain_") for origin in record.origins):
        record.validate_column("rain_mm", "rain", Message("records.remedy_rules_need_rain"))
    name = record.timeline.name
    table = _get_rule_columns(record)
    series_by_header = {normalize_text(origin.column): origin.series.lower() for origin in record.origins}
    numeric_headers = (header for header, series in series_by_header.items() if series in table.select_dtypes("number"))
    pool_columns = {role: series_by_header[header] for role, header in find_pool_roles(numeric_headers).items()}
    if target:
        target = series_by_header.get(normalize_text(target), normalize_text(target))
    else:
        default_targets = (pool_columns.get("storage") if name == "storage_m3" else name for name in DEFAULT_TARGETS)
        target = next((column for column in default_targets if column in table), None)
    if target in ("time", "rain_mm"):
        raise InputError(Message("records.invalid_target", target=target))
    if target is None or target not in table or table[target].dtype.kind != "f":
        expected = target or " / ".join(DEFAULT_TARGETS)
        raise InputError(Message("records.target_missing", name=name, target=expected, columns=truncate_names(table)))
    if table.shape[1] > MAX_LEVEL_COLUMN_COUNT:
        raise InputError(
            Message("records.too_many_columns", name=name, column_count=table.shape[1], limit=MAX_LEVEL_COLUMN_COUNT)
        )
    table = table.sort_index(axis=1)  # the order breaks ties between attributes, so it must not be the file's
    columns = [*table.select_dtypes("number"), *table.select_dtypes(exclude="number")]
    series = fill_missing_text(table[columns])
    source_units = (origin.unit for origin in record.origins if origin.series == target)
    return LevelRecord(
        target=target,
        series=series,
        pool_columns=pool_columns,
        converted_from_unit=next((unit for unit in source_units if unit not in ("", "m", "m3/s")), ""),
        **vars(record.timeline),
    )


def read_recent_level_record(source: TableSource, fitted: LevelRecord) -> LevelRecord:
    """Read later data of the station that level rules were `fitted` on. An absent column counts as missing."""
    record = read_record(source, fitted=fitted, for_model=False)
    name = record.timeline.name
    table = _get_rule_columns(record)
    if fitted.target not in table:
        raise InputError(
            Message("records.fitted_target_missing", name=name, target=fitted.target, columns=truncate_names(table))
        )
    table = table[fitted.series.columns.intersection(table.columns)]
    for column, values in table.items():
        is_numeric = values.dtype.kind == "f"
        was_numeric = fitted.series[column].dtype.kind == "f"
        if is_numeric and not was_numeric:
            table[column] = values.map("{:g}".format, na_action="ignore").astype(object)
        elif was_numeric and not is_numeric:
            raise InputError(Message("records.text_in_numeric_column", name=name, column=column))
    series = fill_missing_text(table)
    recent = LevelRecord(target=fitted.target, series=series, pool_columns=fitted.pool_columns, **vars(record.timeline))
    recent.validate_same_axis(fitted)
    validate_same_river(recent, recent.level, fitted.series[fitted.target])
    return recent


def read_flood_list(source: TableSource | Sequence[Any]) -> list[list[str]]:
    """Return the value of the setting `floods`, from pairs of times or a table with the columns start and end.

    Each start and end is in ISO 8601 form. An end with no time of day stays a bare date.
    """
    if isinstance(source, list | tuple):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in source):
            raise InputError(Message("records.flood_list_not_pairs"))
        floods = [(parse_time(start), parse_time(end), is_bare_date(end)) for start, end in source]
    else:
        floods = _read_flood_table(source)
    periods = []
    for start, end, is_whole_day in floods:
        if end.tz_localize(None) + pd.Timedelta(days=int(is_whole_day)) <= start.tz_localize(None):
            raise InputError(Message("records.listed_flood_reversed", start=start, end=end))
        periods.append([start.isoformat(), end.date().isoformat() if is_whole_day else end.isoformat()])
    return periods


def is_basin_config(source: object) -> bool:
    """Return whether `source` is a `BasinConfig` or the path of a basin.toml."""
    if isinstance(source, str | Path):
        return Path(source).suffix.lower() == ".toml"
    return isinstance(source, BasinConfig)


def _read_sources(
    source: TableSource | BasinConfig,
    *,
    area_km2: float | None = None,
    name: str | None = None,
    fitted: Timeline | None = None,
    for_model: bool = True,
) -> tuple[BasinConfig, SourceData]:
    """Return the effective configuration, and the data.

    In increasing precedence, settings come from the data, from `fitted`, and from `source` and the arguments. In the
    returned `SourceData.settings`, name and station_code are those that this source itself states.
    """
    if not isinstance(source, BasinConfig):
        validate_table_source(source, ["time", "rain_mm"])
    explicit = _load_config(source, area_km2)
    if name:
        explicit = explicit.override_with(BasinConfig(name=str(name)))
    config = _inherit_config(source, explicit, fitted) if fitted else explicit

    # A database's current rating and warning stages replace those of a scheme, but not those of basin.toml.
    refreshed = _DATABASE_SETTINGS - explicit.model_fields_set if explicit.database else set()
    retained = {key: value for key, value in config.get_explicit_settings().items() if key not in refreshed}
    data = _read_data(source, BasinConfig.model_construct(**retained), fitted, for_model=for_model)
    current = {key: data.settings[key] for key in refreshed if data.settings.get(key)}
    config = config.override_with(validate_model(BasinConfig, current, Message("records.the_database")))
    if "reservoir" in data.settings:
        reservoir = _merge_reservoirs(data.settings["reservoir"], config.reservoir, explicit.reservoir, data.notes)
        config = config.override_with(BasinConfig(reservoir=reservoir))

    origin = Message("records.the_data") if isinstance(source, pd.DataFrame | BasinConfig) else str(source)
    for header in explicit.drop_source_settings().columns:
        if normalize_text(header) not in data.headers:
            columns = truncate_names(data.headers)
            raise InputError(Message("records.mapped_column_missing", source=origin, column=header, columns=columns))
    config = validate_model(BasinConfig, data.settings, origin).override_with(config)
    outlet_codes = (raw.station_code for raw in data.series if raw.variable.kind in ("flow", "level", *POOL_NAMES))
    station_code = explicit.station_code or next(filter(None, outlet_codes), None)
    if station_code:
        config = config.override_with(BasinConfig(station_code=station_code))
    data.settings |= {"name": explicit.name or data.settings.get("name"), "station_code": station_code}
    return _resolve_area(config), data


def _merge_reservoirs(
    stored: ReservoirConfig, configured: ReservoirConfig | None, explicit: ReservoirConfig | None, notes: list[Message]
) -> ReservoirConfig:
    """Return the `configured` reservoir, completed from the one that is `stored` in the database.

    One that is not `explicit` in basin.toml is a scheme's. Unless it has outlets or rules, `stored` replaces it.
    """
    if configured is None or not (explicit or configured.has_capacity or configured.rules):
        return stored
    settings = stored.model_dump(exclude_unset=True) | configured.model_dump(exclude_unset=True)
    limit_names = {*configured.levels_m, *configured.storages_m3}
    for key in ("levels_m", "storages_m3"):
        other_limits = {name: value for name, value in getattr(stored, key).items() if name not in limit_names}
        settings[key] = other_limits | getattr(configured, key)
    if "flood_limit" in limit_names:  # the database's seasons would have precedence over it
        settings["seasons"] = configured.seasons
    try:
        return validate_model(ReservoirConfig, settings, Message("records.the_database"))
    except InputError as error:
        notes.append(Message("pool.database_value_unused", cause=error.message))
        return configured


def _load_config(source: TableSource | BasinConfig, area_km2: float | None) -> BasinConfig:
    if area_km2 is not None and (isinstance(area_km2, str) or not 0 < area_km2 <= MAX_AREA_KM2):
        raise InputError(Message("records.invalid_area", area_km2=area_km2, limit=MAX_AREA_KM2))
    if isinstance(source, BasinConfig):
        config = source
    elif isinstance(source, pd.DataFrame):
        config = BasinConfig(files=[])
    elif is_basin_config(source):
        config = read_basin_config(Path(source))
    else:
        config = BasinConfig(files=[FileConfig(path=str(source))])
    if area_km2 is None:
        return config
    if config.area_km2 not in (None, area_km2):
        raise InputError(
            Message("records.area_conflict", source=str(source), configured_km2=config.area_km2, area_km2=area_km2)
        )
    return config.override_with(BasinConfig(area_km2=float(area_km2)))


def _inherit_config(source: TableSource | BasinConfig, explicit: BasinConfig, fitted: Timeline) -> BasinConfig:
    """Return the configuration of `fitted`, overridden by `explicit`. Clock corrections are never inherited."""
    if not is_basin_config(source) and fitted.config.has_clock_correction:
        raise InputError(Message("records.clock_correction_unknown"))
    settings = fitted.config.get_explicit_settings()
    inherited = {key: value for key, value in settings.items() if key not in _CLOCK_SETTINGS}
    return BasinConfig.model_construct(**inherited).override_with(explicit)


def _read_data(
    source: TableSource | BasinConfig, config: BasinConfig, fitted: Timeline | None, *, for_model: bool
) -> SourceData:
    """Read a reservoir's record if `config`, `fitted` or else the headers show one. Level rules read no pool."""

    def shows_pool(headers: Iterable[str]) -> bool:
        mappings = {
            normalize_text(header): mapping for header, mapping in config.drop_source_settings().columns.items()
        }
        mapped_headers = [
            *map(normalize_text, mappings.values()),
            *(header for header in headers if header not in mappings),
        ]
        return is_pool_record(mapped_headers, has_river_levels=bool(config.rating or config.levels_m))

    def read_data(*, has_pool: bool) -> SourceData:
        data = SourceData()
        _append_series(source, config, data, for_model=for_model, has_pool=has_pool)
        return data

    is_configured = config.reservoir is not None or bool(config.database and config.database.reservoir)
    if for_model and (is_configured or (isinstance(fitted, Basin) and fitted.has_pool)):
        return read_data(has_pool=True)
    if fitted or not for_model or config.database:
        return read_data(has_pool=False)
    try:
        data = read_data(has_pool=False)
    except InputError:  # a table of only the pool's series has no column that a river's has
        data = SourceData()
        try:
            _append_series(source, config, data, for_model=True, has_pool=True)
        except InputError:
            if shows_pool(data.headers):
                raise
        if shows_pool(data.headers):
            return data
        raise
    return read_data(has_pool=True) if shows_pool(data.headers) else data


def _append_series(
    source: TableSource | BasinConfig, config: BasinConfig, data: SourceData, *, for_model: bool, has_pool: bool
) -> None:
    if isinstance(source, pd.DataFrame):
        reader = TableReader(config, config.area_km2, keep_unknown_columns=not for_model, has_pool=has_pool)
        table = convert_dataframe(source, reader.read_options, is_time_series=True)
        data.headers |= dict.fromkeys(table.cells)
        reader.read_series(table, data)
        return
    directory = Path(source).parent if is_basin_config(source) and not isinstance(source, BasinConfig) else Path()
    if config.database:
        if is_confined():
            raise InputError(Message("formats.database_not_confined"))
        with require_extra("database", Message("records.a_database")):
            from floodfan.io.formats.sl323 import read_database
        read_database(config.database, config, directory, data, has_pool=has_pool)
    read_files(config, directory, data, keep_unknown_columns=not for_model, has_pool=has_pool)


def _resolve_area(config: BasinConfig) -> BasinConfig:
    """The area defaults to the sum of the sub-basins, and must agree with it."""
    if not config.subbasins:
        return config
    total_km2 = sum(subbasin.area_km2 for subbasin in config.subbasins)
    if config.area_km2 is not None and abs(total_km2 / config.area_km2 - 1) > _AREA_TOLERANCE:
        raise InputError(Message("records.subbasin_area_mismatch", total_km2=total_km2, area_km2=config.area_km2))
    return BasinConfig(area_km2=total_km2).override_with(config)


def _choose_name(source: TableSource | BasinConfig, config: BasinConfig) -> str:
    return config.name or ("basin" if isinstance(source, pd.DataFrame | BasinConfig) else Path(source).stem)


def _get_rule_columns(record: CleanRecord) -> pd.DataFrame:
    return record.table.drop(columns="spread_rain_mm", errors="ignore").rename(columns=str.lower)


def _read_flood_table(source: TableSource) -> list[tuple[pd.Timestamp, pd.Timestamp, bool]]:
    """Return each flood's start and end, and whether the end is a bare date."""
    table = read_table(source, ["start", "end"])
    filled_columns = table.cells.dropna(axis=1, how="all")
    unused = [table.headers[column] for column in filled_columns if column not in ("start", "end")]
    if unused:
        warn_of_unused_input(
            Message("records.flood_list_unused_columns", source=table.name, columns=truncate_names(unused))
        )
    starts = table.normalize_column("start")
    ends = table.normalize_column("end")
    # Parsed as one column, so that both have the same order of day and month.
    times = parse_times(table, pd.concat([starts, ends]).str.upper())
    # Typed cells do not distinguish a date from its midnight. They are dates only if none has another time of day.
    if table.cells["end"].dtype.kind == "M" and ends.str.endswith(" 00:00:00").all():
        ends = ends.str.removesuffix(" 00:00:00")
    return list(zip(times[: len(starts)], times[len(starts) :], map(is_bare_date, ends), strict=True))
