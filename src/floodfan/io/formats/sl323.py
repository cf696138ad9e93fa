"""The reader of a bureau's real-time database, whose tables follow SL 323.

Times are Beijing time, and a day starts at 08:00. In every frame, TM and start are seconds of Beijing time.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig, DatabaseConfig, RatingCurve
from floodfan.domain.observations import RawSeries, SourceData, mask_missing_codes
from floodfan.domain.rating import apply_rating, build_curve_settings, describe_rated_flows, find_implausible_levels
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeConvention
from floodfan.domain.variables import Variable
from floodfan.io.formats.database import BEIJING_UTC_OFFSET_H, BEIJING_ZONE, DatabaseCatalog, open_database
from floodfan.io.formats.sl323_rain import DAY_STARTS_H, build_rain_totals, decode_durations_s
from floodfan.io.formats.sl323_reservoir import LEVEL_COLUMNS, STORAGE_COLUMNS, STORAGE_UNIT_M3, build_reservoir
from floodfan.io.tables.table import Table
from floodfan.io.tables.units import get_canonical_unit
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_times
from floodfan.utils.validation import validate_model

_STAGE_COLUMNS = {
    "levels_m": {"warning": "WRZ", "guaranteed": "GRZ", "record": "OBHTZ"},
    "flows_m3s": {"warning": "WRQ", "guaranteed": "GRQ", "record": "OBMXQ"},
}
_POOL_KINDS = {"RZ": "pool_level", "W": "storage", "OTQ": "release"}

_MISSING_CODE_RATIO = 3  # an INQ such as -99 is a missing-value code only if it is this many times below every other
_MAX_UNGAUGED_FRACTION = 0.5  # of the hours that have a level; above it, the flows depend on the rating curve

type _Settings = dict[str, Any]  # keys and values as in basin.toml


class _SeriesKey(NamedTuple):
    table: str
    station: str
    column: str
    variable: Variable

    @property
    def source(self) -> str:
        """The provenance that an archive stores, in every language."""
        return f"{self.table}, station {self.station}"

    @property
    def label(self) -> str:
        return f"{self.station}/{self.column}"


def read_database(
    database: DatabaseConfig, config: BasinConfig, directory: Path, source_data: SourceData, *, has_pool: bool = True
) -> None:
    """Add the series of `database` to `source_data`, with the station settings that `config` does not set.

    A relative path of a SQLite file starts at `directory`. Without `has_pool`, a reservoir gives only its inflow. The
    setting `reservoir` is added even if `config` has one, which it may complete.
    """
    settings: _Settings = {"day_starts_h": DAY_STARTS_H, "zone": "+08:00"}
    since = pd.Timestamp(database.since) if database.since else None
    with open_database(database.url, database.names, directory) as catalog:
        reader = _StationReader(catalog, since, config.missing, source_data)
        if database.river:
            settings |= reader.add_river(database.river, read_rating=not config.rating)
            settings |= reader.read_stages(database.river)
        if database.reservoir:
            reader.add_reservoir(database.reservoir, has_pool=has_pool)
        for station in database.upstream_rivers:
            reader.add_upstream_flow("ST_RIVER_R", station, "Q")
        for station in database.upstream_reservoirs:
            reader.add_upstream_flow("ST_RSVR_R", station, "OTQ")
        reader.add_rain(database.rain, omits_dry_steps=config.no_rain == "no_row")
        if database.evaporation:
            reader.add_evaporation(database.evaporation)
        reader.add_empty_series()
        settings |= reader.read_station_properties(database.river or database.reservoir, database.rain)
        if database.reservoir and has_pool:
            reservoir = reader.read_reservoir(database.reservoir, settings.get("name", database.reservoir))
            source_data.settings |= {"reservoir": reservoir} if reservoir else {}
    if database.upstream_rivers or database.upstream_reservoirs:
        settings.pop("area_km2", None)  # DRNA includes the area upstream of those stations
    settings = {name: value for name, value in settings.items() if name not in config.model_fields_set}
    validate_model(BasinConfig, settings, Message("database.station_tables"))
    source_data.settings = settings | source_data.settings


class _StationReader:
    """Reads the rows from `since` on, and adds their series to `source_data`."""

    def __init__(
        self, catalog: DatabaseCatalog, since: pd.Timestamp | None, missing_codes: list[float], source_data: SourceData
    ) -> None:
        self._catalog = catalog
        self._since = since
        self._missing_codes = missing_codes
        self._source_data = source_data
        self._empty_keys: list[_SeriesKey] = []

    def add_river(self, station: str, *, read_rating: bool) -> _Settings:
        """Add the flow and the level, and return the setting `rating` if the database has curves."""
        flow_key = _SeriesKey("ST_RIVER_R", station, "Q", Variable("flow"))
        level_key = _SeriesKey("ST_RIVER_R", station, "Z", Variable("level"))
        rows = self._read_observations(flow_key, [], ["Q", "Z"])
        if not self._check_has_values(flow_key, rows[["Q", "Z"]]):
            self._empty_keys.append(flow_key)
            return {}
        rows = self._mask_codes(level_key, self._mask_codes(flow_key, rows))
        settings = {}
        if read_rating and len(points := self._read_rating_points(station)):
            settings["rating"], rows = _select_curves(station, points, rows, self._source_data.notes)
        for key in (flow_key, level_key):
            if rows[key.column].notna().any():
                self._add_series(key, rows.dropna(subset=key.column))
            elif key is flow_key and self._since is not None and not settings.get("rating"):
                self._empty_keys.append(flow_key)
        return settings

    def add_reservoir(self, station: str, *, has_pool: bool) -> None:
        """Add the inflow, and with `has_pool` the level, storage and release, from which a missing inflow follows."""
        key = _SeriesKey("ST_RSVR_R", station, "INQ", Variable("flow"))
        pool_kinds = _POOL_KINDS if has_pool else {}
        rows = self._read_observations(key, [], ["INQ", "INQDR", *pool_kinds])
        if not self._check_has_values(key, rows[["INQ", *(column for column in pool_kinds if column != "OTQ")]]):
            self._empty_keys.append(key)
            return
        for column, kind in pool_kinds.items():
            pool_key = key._replace(column=column, variable=Variable(kind))
            values = self._mask_codes(pool_key, rows)[column] * (STORAGE_UNIT_M3 if column == "W" else 1)
            is_valid = values.notna() if column == "RZ" else values >= 0
            if is_valid.any():
                self._add_series(pool_key, rows.assign(**{column: values})[is_valid])
        if rows.INQ.notna().any():
            self._add_inflow(key, rows.dropna(subset="INQ"))

    def read_reservoir(self, station: str, name: str) -> ReservoirConfig | None:
        """Return the curve, the characteristic levels and the flood seasons."""
        points = self._read_metadata("ST_ZVARL_B", [station], ["RZ", "W"], ["MSTM"])
        feature_columns = [*LEVEL_COLUMNS.values(), *STORAGE_COLUMNS.values(), "NORMZ", "ACTZ"]
        features = self._read_metadata("ST_RSVRFCCH_B", [station], feature_columns, [])[feature_columns].max()
        seasons = self._read_metadata("ST_RSVRFSR_B", [station], ["FSLTDZ", "FSLTDW", "ACTYR"], ["BGMD", "EDMD"])
        points["MSTM"] = _parse_optional_times("ST_ZVARL_B", points, "MSTM")
        return build_reservoir(name, points, features, seasons, self._source_data.notes)

    def _add_inflow(self, key: _SeriesKey, rows: pd.DataFrame) -> None:
        """INQ is back-calculated from storage, as a mean over the INQDR that ends at TM, so it can be negative."""
        inflow_m3s = rows.INQ.to_numpy(float)
        masked_m3s, _ = mask_missing_codes(inflow_m3s, "signed_flow", self._missing_codes)
        is_plausible = (inflow_m3s < 0) & (inflow_m3s >= _MISSING_CODE_RATIO * np.nanmin([0, *masked_m3s]))
        masked_m3s = np.where(is_plausible & ~np.isin(inflow_m3s, self._missing_codes), inflow_m3s, masked_m3s)
        self._source_data.missing_code_counts[key.label] += int(np.isnan(masked_m3s).sum())
        durations_s = decode_durations_s(key.source, rows, "INQDR", self._source_data.notes)
        if durations_s.notna().any():
            rows = rows.assign(start=rows.TM - durations_s.fillna(0).astype(np.int64))
        self._add_series(key, rows.assign(INQ=masked_m3s))

    def add_upstream_flow(self, table: str, station: str, column: str) -> None:
        key = _SeriesKey(table, station, column, Variable("upstream", station))
        rows = self._read_observations(key, [], [column]).dropna(subset=column)
        if self._check_has_values(key, rows[[column]]):
            self._add_series(key, self._mask_codes(key, rows))
        else:
            self._empty_keys.append(key)

    def add_rain(self, stations: list[str], *, omits_dry_steps: bool) -> None:
        keys = [_SeriesKey("ST_PPTN_R", station, "DRP", Variable("rain", station)) for station in stations]
        reports = {key: self._read_observations(key, ["DRP", "INTV"], ["DYP"]) for key in keys}
        ends_s = [series.times_s[-1] for series in self._source_data.series]
        ends_s += [rows.TM.max() for rows in reports.values() if len(rows)]
        if not ends_s:
            raise InputError(Message("database.no_rows_since", since=self._since))
        totals = {
            key: build_rain_totals(key.source, rows, max(ends_s), self._source_data.notes)
            for key, rows in reports.items()
            if self._check_has_values(key, rows[["DRP", "DYP"]])
        }
        if empty_keys := [key for key, rows in totals.items() if rows.empty]:
            raise InputError(Message("database.gauge_has_no_totals", station=empty_keys[0].station))
        # A gauge with no values takes another's intervals, so that it does not change the record's step.
        end_s = max(ends_s) // HOUR_S * HOUR_S
        intervals = next(iter(totals.values()), pd.DataFrame({"start": [end_s - HOUR_S], "TM": end_s}))
        empty_totals = intervals.assign(DRP=0 if omits_dry_steps else np.nan, is_implied=omits_dry_steps)
        for key in reports:
            self._add_series(key, self._mask_codes(key, totals.get(key, empty_totals)), omits_dry_steps=omits_dry_steps)

    def add_evaporation(self, station: str) -> None:
        key = _SeriesKey("ST_DAYEV_R", station, "DYE", Variable("pet"))
        rows = self._read_observations(key, ["DYE"], ["EPTP"]).dropna(subset="DYE")
        if not self._check_has_values(key, rows[["DYE"]]):
            return
        if rows.EPTP.nunique() > 1:
            pan_type = rows.EPTP.mode()[0]
            rows = rows[pan_type == rows.EPTP]
            self._source_data.notes.append(Message("database.pan_type_selected", station=station, pan_type=pan_type))
        self._add_series(key, self._mask_codes(key, rows.assign(start=rows.TM - DAY_S)))

    def add_empty_series(self) -> None:
        """Add NaN for each flow that has no value since `since`, so that the record has its column."""
        last_s = max(series.times_s[-1] for series in self._source_data.series if series.variable.kind != "pet")
        for key in self._empty_keys:
            self._add_series(key, pd.DataFrame({"TM": [last_s - HOUR_S, last_s], key.column: np.nan}))

    def read_station_properties(self, outlet: str | None, gauges: list[str]) -> _Settings:
        """Return the coordinates of `gauges`, the mean latitude, and the name and drainage area of `outlet`."""
        rows = self._read_metadata("ST_STBPRP_B", [*gauges, outlet or ""], ["LGTD", "LTTD", "DRNA"], ["STNM"])
        rows = rows.drop_duplicates("STCD").set_index("STCD")
        is_in_degrees = rows.LGTD.between(1, 180) & rows.LTTD.between(-90, 90)  # and neither 0 nor DDMMSS
        coordinates = rows.loc[is_in_degrees, ["LGTD", "LTTD"]]
        settings: _Settings = {
            "places": {station: point for station, *point in coordinates.itertuples() if station in gauges}
        }
        if len(coordinates):
            settings["latitude"] = float(coordinates.LTTD.mean())
        if outlet in rows.index:
            name = rows.STNM[outlet]
            if isinstance(name, str) and name.strip():
                settings["name"] = name.strip()
            if rows.DRNA[outlet] > 0:
                settings["area_km2"] = float(rows.DRNA[outlet])
        return settings

    def read_stages(self, station: str) -> _Settings:
        """Return the warning, guaranteed and record levels and flows."""
        columns = [column for stages in _STAGE_COLUMNS.values() for column in stages.values()]
        values = self._read_metadata("ST_RVFCCH_B", [station], columns, [])[columns].max()
        # An unknown value is often entered as 0, or as a negative code.
        return {
            setting: {stage: float(values[column]) for stage, column in stages.items() if values[column] > 0}
            for setting, stages in _STAGE_COLUMNS.items()
        }

    def _read_rating_points(self, station: str) -> pd.DataFrame:
        rows = self._read_metadata("ST_ZQRL_B", [station], ["Z", "Q"], ["BGTM", "LNNM"])
        start = _parse_optional_times("ST_ZQRL_B", rows, "BGTM")
        return pd.DataFrame({"start": start, "LNNM": rows.LNNM, "level": rows.Z, "flow": rows.Q})

    def _read_metadata(
        self, table_name: str, stations: list[str], numeric_columns: list[str], other_columns: list[str]
    ) -> pd.DataFrame:
        """These tables are optional: an absent one has no rows."""
        columns = [*numeric_columns, *other_columns]
        if not self._catalog.is_expected(table_name):
            return pd.DataFrame(columns=["STCD", *columns]).astype(dict.fromkeys(numeric_columns, float))
        table = Table(table_name, self._catalog.read_rows(table_name, stations, [], columns))
        return table.cells.assign(**{column: table.parse_numbers(column) for column in numeric_columns})

    def _read_observations(self, key: _SeriesKey, required: list[str], optional: list[str]) -> pd.DataFrame:
        """Return the station's rows from `since` on, in order of TM."""
        since = None if self._since is None else self._since.to_pydatetime()
        table = Table(key.source, self._catalog.read_rows(key.table, [key.station], ["TM", *required], optional, since))
        if table.cells.empty:
            if not self._catalog.has_station(key.table, key.station):
                raise InputError(Message("database.station_missing", table=key.table, station=key.station))
            return table.cells
        numeric_columns = [column for column in (*required, *optional) if column != "EPTP"]
        rows = table.cells.assign(**{column: table.parse_numbers(column) for column in numeric_columns})
        rows["TM"] = _parse_beijing_times(table, rows.TM).asi8
        for column in rows.columns.intersection(["INTV", "INQDR"]):
            rows[column], _ = mask_missing_codes(rows[column].to_numpy(float), "flow", self._missing_codes)
        if self._since is not None:
            rows = rows[self._since.timestamp() <= rows.TM]
        return rows.sort_values("TM", kind="stable")

    def _check_has_values(self, key: _SeriesKey, values: pd.DataFrame) -> bool:
        """Return whether `values` has any. Without `since` that is required; with it, a station may have stopped."""
        if values.notna().any(axis=None):
            return True
        if self._since is None:
            raise InputError(
                Message("database.station_has_no_values", table=key.table, columns=list(values), station=key.station)
            )
        note = Message("database.station_inactive", table=key.table, station=key.station, since=self._since)
        self._source_data.notes.append(note)
        return False

    def _mask_codes(self, key: _SeriesKey, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with NaN for the missing-value codes in the column of `key`."""
        values, code_count = mask_missing_codes(
            rows[key.column].to_numpy(float), key.variable.kind, self._missing_codes
        )
        self._source_data.missing_code_counts[key.label] += code_count
        return rows.assign(**{key.column: values})

    def _add_series(self, key: _SeriesKey, rows: pd.DataFrame, *, omits_dry_steps: bool = False) -> None:
        starts_s = rows.start.to_numpy(np.int64) if "start" in rows else None
        series = RawSeries(
            variable=key.variable,
            source=key.source,
            column=key.column,
            unit="1e6m3" if key.column == "W" else get_canonical_unit(key.variable.kind),
            rows=np.zeros(len(rows), int),
            times_s=rows.TM.to_numpy(np.int64),
            values=rows[key.column].to_numpy(float),
            convention=TimeConvention("instant" if starts_s is None else "end", BEIJING_UTC_OFFSET_H * HOUR_S),
            starts_s=starts_s,
            omits_dry_steps=omits_dry_steps,
            is_implied=rows.is_implied.to_numpy(bool) if "is_implied" in rows else None,
            station_code=key.station,
        )
        self._source_data.series.append(series)


def _parse_beijing_times(table: Table, cells: pd.Series) -> pd.DatetimeIndex:
    times = parse_times(table, cells)
    return times if times.tz is None else times.tz_convert(BEIJING_ZONE).tz_localize(None)


def _parse_optional_times(table_name: str, rows: pd.DataFrame, column: str) -> pd.Series:
    cells = rows[column].dropna()
    times = _parse_beijing_times(Table(table_name, rows), cells) if len(cells) else pd.DatetimeIndex([])
    return pd.Series(times, cells.index).reindex(rows.index)


def _select_curves(
    station: str, points: pd.DataFrame, observations: pd.DataFrame, notes: list[Message]
) -> tuple[list[_Settings], pd.DataFrame]:
    """Return the usable rating curves of ST_ZQRL_B, and `observations` such that no other curve is applied to them.

    `points` has the columns start, LNNM, level and flow. `observations` has TM, Z and Q, in order of TM. An unusable
    curve is an error only if the flows depend on it. If it is the current one, no curves are returned.
    """
    points = points.dropna(subset=["level", "flow"]).sort_values("start", na_position="first")
    periods = [rows for _, rows in points.groupby("start", dropna=False, sort=False)]
    times = pd.DatetimeIndex(observations.TM.to_numpy(np.int64).astype("M8[s]"))
    # The first curve also applies before its start.
    period_indices = pd.DatetimeIndex([rows.start.iloc[0] for rows in periods[1:]]).searchsorted(times, side="right")
    curves = []
    unrated_mask = np.zeros(len(observations), bool)
    for index, rows in enumerate(periods):
        start = rows.start.iloc[0]
        label = Message("database.curve_undated") if pd.isna(start) else Message("database.curve_start", start=start)
        try:
            curves.append(_build_curve(rows, Message("database.curve", station=station, label=label)))
        except InputError as error:
            if _needs_curve(observations[period_indices == index]):
                raise InputError(Message("database.curve_required", cause=error.message)) from None
            unrated_mask |= period_indices == index
            names = [name for name in rows.LNNM.dropna().astype(str).str.strip().unique() if name]
            notes.append(Message("database.curve_unusable", names=names or [label]))

    ungauged_mask = (observations.Q.isna() & observations.Z.notna()).to_numpy()
    if not unrated_mask[-1:].any():  # a neighbouring curve would rate the levels of an unusable curve's period
        return curves, observations[~(unrated_mask & ungauged_mask)]
    # A retired curve must not give forecast levels, so it is applied here, to its own period only.
    if curves:
        retired_curves = [RatingCurve.model_validate(curve) for curve in curves]
        level_m = observations.Z.to_numpy(float)
        rated_mask = ungauged_mask & ~unrated_mask & ~find_implausible_levels(retired_curves, level_m)
        rated_m3s, _ = apply_rating(retired_curves, times, level_m)
        observations = observations.assign(Q=observations.Q.mask(rated_mask, rated_m3s))
        if rated_mask.any():
            notes.append(describe_rated_flows(int(rated_mask.sum())))
    return [], observations


def _build_curve(points: pd.DataFrame, origin: Message) -> _Settings:
    if (curve_count := points.LNNM.nunique()) > 1:
        raise InputError(Message("database.curves_share_start", origin=origin, curve_count=curve_count))
    (curve,) = build_curve_settings(points[["start", "level", "flow"]])
    validate_model(RatingCurve, curve, origin)
    return curve


def _needs_curve(observations: pd.DataFrame) -> bool:
    hourly = observations[["Z", "Q"]].notna().groupby(observations.TM // HOUR_S).any()
    return bool((hourly.Z & ~hourly.Q).sum() > _MAX_UNGAUGED_FRACTION * hourly.Z.sum())
