"""A regulated forecast, which is a reservoir's pool and release, from a saved routing or a saved forecast."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from floodfan.exchange.exported_forecast import (
    ExportedForecast,
    describe_expiry,
    get_save_time,
    parse_warnings,
    resolve_utc_offset_h,
)
from floodfan.io.formats.sl323_reservoir import STORAGE_UNIT_M3
from floodfan.reports.summaries.verdict import ForecastStatus, compute_expiry
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan.forecasting.pool import PoolForecast

ROUTING_SUMMARY_NAME = "routing.json"
TABLE_NAME = "routing.csv"
_VALUE_COLUMNS = ["level_m", "storage_m3", "release_m3s"]
_MEMBER_TABLE_NAMES = {column: f"{column.partition('_')[0]}_members.csv" for column in _VALUE_COLUMNS}


@dataclass(frozen=True, eq=False, kw_only=True)
class RegulatedForecast:
    """All times are naive, at `utc_offset_h`."""

    name: str  # of the reservoir
    basis_time: pd.Timestamp  # at which the routing starts
    utc_offset_h: float | None
    table: pd.DataFrame  # `_VALUE_COLUMNS` by the end of each step; the level is NaN without a curve
    status: ForecastStatus
    members: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # (time, member), by the column of `table`

    @classmethod
    def from_pool(cls, pool: PoolForecast, forecast: ExportedForecast) -> RegulatedForecast:
        """Return the values of `pool`, which is the routing of the members of `forecast`."""
        times = forecast.flow_m3s.index

        def select_steps(table: pd.DataFrame) -> pd.DataFrame:
            return table.tail(len(times)).astype(float).set_axis(times)

        columns = [column for column in _VALUE_COLUMNS if pool.reservoir.curve or column != "level_m"]
        return cls(
            name=forecast.basin_name,
            basis_time=forecast.basis_time,
            utc_offset_h=forecast.utc_offset_h,
            table=select_steps(pool.table[_VALUE_COLUMNS]),
            status=forecast.status,
            members={column: select_steps(getattr(pool, column)) for column in columns},
        )

    def convert_zone(self, utc_offset_h: float) -> RegulatedForecast:
        """Return a copy whose times are at `utc_offset_h`. Times without a zone are assumed to be at it already."""
        shift = pd.Timedelta(hours=0 if self.utc_offset_h is None else utc_offset_h - self.utc_offset_h)
        table = self.table.set_axis(self.table.index + shift)
        members = {column: values.set_axis(table.index) for column, values in self.members.items()}
        basis_time = self.basis_time + shift
        return replace(self, basis_time=basis_time, utc_offset_h=utc_offset_h, table=table, members=members)

    def assign_zone(self, zone: tzinfo) -> RegulatedForecast:
        """Return a copy whose times are declared to be in `zone`, which must be fixed and agree with any it has."""
        return replace(self, utc_offset_h=resolve_utc_offset_h(zone, self.utc_offset_h))

    def build_database_rows(self) -> list[dict[str, Any]]:
        """Return YMDH, Z, W and OTQ of ST_REGLAT_F, in its units and to its three decimals."""
        values = self.table.assign(storage_m3=self.table.storage_m3 / STORAGE_UNIT_M3).round(3)
        return [
            {"YMDH": time.to_pydatetime(), "Z": None if pd.isna(level_m) else level_m, "W": storage, "OTQ": release_m3s}
            for time, level_m, storage, release_m3s in values.itertuples()
        ]


def read_regulated_forecast(directory: Path, forecast: ExportedForecast | None) -> RegulatedForecast:
    """Read routing.csv in `directory`, as the routing of the `forecast` that is saved there, if there is one.

    The status has the warnings of both that forecast and routing.json.
    """
    try:
        return _parse_routing(directory, forecast)
    except InputError:
        raise
    except (*DESERIALIZATION_ERRORS, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(Message("pool.routing_corrupt", directory=directory, cause=cause)) from error


def _parse_routing(directory: Path, forecast: ExportedForecast | None) -> RegulatedForecast:
    summary_path = directory / ROUTING_SUMMARY_NAME
    summary: dict[str, Any] = {"warnings": []}
    if forecast is None or summary_path.is_file():
        summary = json.loads(summary_path.read_bytes())
    rows = pd.read_csv(directory / TABLE_NAME, encoding="utf-8-sig")
    labels = pd.DatetimeIndex(pd.to_datetime(rows["time"], format="ISO8601"))
    values = rows[_VALUE_COLUMNS].astype(float)
    if len(values) == 0 or values[["storage_m3", "release_m3s"]].isna().any(axis=None):
        cause = Message("exchange.cells_empty", name=TABLE_NAME)
        raise InputError(Message("pool.routing_corrupt", directory=directory, cause=cause))
    cautions = parse_warnings(summary)

    if forecast is None:
        basis_time = pd.Timestamp(summary["start"])
        end = pd.Timestamp(summary["end"])
        has_means = summary["inflow_kind"] == "means"
    else:
        basis_time = forecast.basis_time
        end = forecast.flow_m3s.index[-1]
        has_means = forecast.has_daily_means
    if has_means:  # a row is labelled at its start or by its date, and has the pool at its end
        starts = labels + (basis_time - labels[0]) % pd.Timedelta(days=1)
        table = values.set_axis(starts[1:].append(pd.DatetimeIndex([end])))
    else:
        starts = labels
        table = values.set_axis(labels)[1:]
    is_same_period = starts[0] == basis_time and len(table) > 0 and table.index[-1] == end
    if not is_same_period or (forecast and list(table.index) != list(forecast.flow_m3s.index)):
        raise InputError(Message("pool.routing_of_other_period", directory=directory))

    if forecast:
        known_codes = forecast.status.codes
        cautions = [*forecast.status.warnings, *(caution for caution in cautions if caution.code not in known_codes)]
    else:
        saved_at = get_save_time(summary_path)
        step_h = (table.index[0] - basis_time) / pd.Timedelta(hours=1)
        cautions += describe_expiry(compute_expiry(basis_time, step_h, summary["utc_offset_h"], saved_at), basis_time)
    return RegulatedForecast(
        name=forecast.basin_name if forecast else summary["reservoir"],
        basis_time=basis_time,
        utc_offset_h=forecast.utc_offset_h if forecast else summary["utc_offset_h"],
        table=table,
        status=ForecastStatus.from_cautions(cautions),
        members=_read_members(directory, rows["time"], table.index, forecast) if forecast else {},
    )


def _read_members(
    directory: Path, labels: pd.Series, times: pd.Index, forecast: ExportedForecast
) -> dict[str, pd.DataFrame]:
    """Read the member tables that exist. They have the `labels` of routing.csv, whose last rows are at `times`."""
    members = {}
    for column, name in _MEMBER_TABLE_NAMES.items():
        if forecast.members_m3s is None or not (directory / name).is_file():
            continue
        rows = pd.read_csv(directory / name, index_col="time", encoding="utf-8-sig")
        if list(rows.index) != list(labels) or rows.shape[1] != forecast.members_m3s.shape[1]:
            cause = Message("exchange.steps_differ", name=name)
            raise InputError(Message("pool.routing_corrupt", directory=directory, cause=cause))
        members[column] = rows.tail(len(times)).astype(float).set_axis(times)
    return members
