"""The values of a forecast that other systems receive, from a forecast in memory or from a saved one."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from floodfan import __version__
from floodfan.domain import staleness
from floodfan.domain.timeline import compute_label_to_end, to_timedelta
from floodfan.reports.formatting import get_basin_name
from floodfan.reports.summaries.verdict import (
    Caution,
    ForecastStatus,
    Verdict,
    WarningCode,
    compute_expiry,
    count_overrides,
    describe_stale_data,
)
from floodfan.utils.atomic_write import recover_pending_commit
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message, has_translation

if TYPE_CHECKING:  # the export of a saved forecast does not import the model
    from floodfan.forecasting.forecast import IssuedForecast

PRODUCT_NAME = "floodfan"
SUMMARY_NAME = "forecast.json"
SYSTEM_SUMMARY_NAME = "system_forecast.json"
_STATIONS_DIRECTORY_NAME = "stations"
_VALUE_COLUMN_PATTERN = r"^(mean|q[\d.]+|member_\d+)$"


@dataclass(frozen=True, eq=False)
class ExportedForecast:
    """The frames are indexed by the end of each step. All times are naive, at `utc_offset_h`."""

    basin_name: str
    version: str  # of the floodfan that issued it
    basis_time: pd.Timestamp  # the end of the last observed step
    step_h: float
    utc_offset_h: float | None
    future_rain: str  # unknown, none, observed, scenario or ensemble
    median_rain_mm: float  # the total over the horizon
    verdict_messages: tuple[Message, ...]  # the headline and the cautions
    flow_m3s: pd.DataFrame  # with the columns mean, q05, …
    level_m: pd.DataFrame | None  # with the same columns
    members_m3s: pd.DataFrame | None  # with a column for each member
    status: ForecastStatus
    current_flow_m3s: float = math.nan  # as observed at the issue time

    @classmethod
    def from_forecast(cls, forecast: IssuedForecast, verdict: Verdict) -> Self:
        """Return the values of `forecast`, with the status that it had when it was issued."""
        from floodfan.reports.summaries.forecast import assess_forecast

        history = forecast.history
        basis_time = history.get_step_end(forecast.issued)
        step_ends = forecast.members.index + (basis_time - forecast.issued)

        def select_statistics(table: pd.DataFrame) -> pd.DataFrame:
            return _select_values(table).set_axis(step_ends)

        return cls(
            basin_name=get_basin_name(forecast.scheme.record, history),
            version=__version__,
            basis_time=basis_time,
            step_h=history.step_h,
            utc_offset_h=history.utc_offset_h,
            future_rain=forecast.rain,
            median_rain_mm=float(forecast.outlook().rain_mm.q50),
            verdict_messages=(verdict.headline_message, *verdict.caution_messages),
            flow_m3s=select_statistics(forecast.table),
            level_m=None if forecast.level_table is None else select_statistics(forecast.level_table),
            members_m3s=forecast.members.astype(float).set_axis(step_ends),
            status=assess_forecast(forecast),
            current_flow_m3s=float(history.flow_m3s[-1]),
        )

    @property
    def warning_messages(self) -> list[Message]:
        """The reasons for `status`, the most serious first."""
        return [warning.message for warning in self.status.warnings]

    @property
    def has_daily_means(self) -> bool:
        return self.step_h == 24

    @property
    def percents(self) -> dict[str, float]:
        """The percent of each quantile column of `flow_m3s`."""
        return {column: float(column.removeprefix("q")) for column in self.flow_m3s if column != "mean"}

    def describe_rain(self) -> Message:
        code = f"exchange.rain_kind_{self.future_rain}"
        kind = Message(code) if has_translation(code) else self.future_rain
        return Message("exchange.future_rain", kind=kind, total_mm=self.median_rain_mm)

    def describe_status(self) -> Message:
        return Message("exchange.status", status=self.status.value)

    def convert_zone(self, utc_offset_h: float) -> Self:
        """Return a copy whose times are at `utc_offset_h`. Times without a zone are assumed to be at it already."""
        shift = pd.Timedelta(hours=0 if self.utc_offset_h is None else utc_offset_h - self.utc_offset_h)
        frames: dict[str, Any] = {
            name: frame.set_axis(frame.index + shift)
            for name, frame in vars(self).items()
            if isinstance(frame, pd.DataFrame)
        }
        return replace(self, basis_time=self.basis_time + shift, utc_offset_h=utc_offset_h, **frames)

    def assign_zone(self, zone: tzinfo) -> Self:
        """Return a copy whose times are declared to be in `zone`, which must be fixed and agree with any it has."""
        return replace(self, utc_offset_h=resolve_utc_offset_h(zone, self.utc_offset_h))


def resolve_utc_offset_h(zone: tzinfo, known_offset_h: float | None) -> float:
    """Return the offset of `zone`, which must be fixed and agree with any `known_offset_h`."""
    offset = zone.utcoffset(None)
    if offset is None:
        raise InputError(Message("exchange.zone_not_fixed", zone=str(zone)))
    utc_offset_h = offset / timedelta(hours=1)
    if known_offset_h not in (None, utc_offset_h):
        raise InputError(Message("exchange.zone_conflict", utc_offset_h=known_offset_h))
    return utc_offset_h


def read_saved_forecast(directory: Path) -> ExportedForecast:
    """Read the forecast that was saved in `directory`. Its status is stale if it has expired since."""
    recover_pending_commit(find_system_directory(directory) or directory)
    summary_path = directory / SUMMARY_NAME
    if (directory / SYSTEM_SUMMARY_NAME).is_file():
        pattern = directory / _STATIONS_DIRECTORY_NAME / "NAME"
        raise InputError(Message("exchange.station_forecast_required", directory=directory, pattern=pattern))
    if not summary_path.is_file():
        raise InputError(Message("exchange.summary_missing", directory=directory))
    with report_corruption(directory):
        return _parse_saved_forecast(summary_path)


def find_system_directory(directory: Path) -> Path | None:
    """Return the directory of the river system's forecast in which `directory` is that of a station, if it is one."""
    parent = directory.resolve().parent
    if parent.name != _STATIONS_DIRECTORY_NAME:
        return None
    recover_pending_commit(parent.parent)
    return parent.parent if (parent.parent / SYSTEM_SUMMARY_NAME).is_file() else None


@contextmanager
def report_corruption(directory: Path) -> Iterator[None]:
    """Convert a failure to parse the saved forecast in `directory` to an InputError."""
    try:
        yield
    except InputError:
        raise
    except DESERIALIZATION_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(Message("exchange.forecast_corrupt", directory=directory, cause=cause)) from error


def _parse_saved_forecast(summary_path: Path) -> ExportedForecast:
    directory = summary_path.parent
    summary = json.loads(summary_path.read_bytes())
    if "peak_m3s" not in summary:
        raise InputError(Message("exchange.not_scheme_forecast", directory=directory))
    issued = pd.Timestamp(summary["issued"])
    step_h = float(summary["step_h"])
    label_to_end = compute_label_to_end(issued, step_h, summary["day_starts_h"])
    tables = {
        name: _read_table(directory / name)
        for name in ("forecast.csv", "level.csv", "members.csv")
        if name == "forecast.csv" or (directory / name).exists()
    }
    labels = pd.date_range(issued, periods=len(tables["forecast.csv"]) + 1, freq=to_timedelta(step_h))[1:]
    for name, table in tables.items():
        if table.empty or list(table.index) != list(labels):
            cause = Message("exchange.steps_differ", name=name)
            raise InputError(Message("exchange.forecast_corrupt", directory=directory, cause=cause))
        table.index = labels + label_to_end
    basis_time = issued + label_to_end
    verdict = summary["verdict"]
    return ExportedForecast(
        basin_name=summary["basin"],
        version=summary[PRODUCT_NAME],
        basis_time=basis_time,
        step_h=step_h,
        utc_offset_h=summary["utc_offset_h"],
        future_rain=summary["rain"],
        median_rain_mm=float(summary["rain_mm"]["q50"]),
        verdict_messages=tuple(map(Message.from_text, (verdict["headline"], *verdict["cautions"]))),
        flow_m3s=tables["forecast.csv"],
        level_m=tables.get("level.csv"),
        members_m3s=tables.get("members.csv"),
        status=_read_status(summary, basis_time, summary_path),
        current_flow_m3s=math.nan if summary.get("current_flow_m3s") is None else float(summary["current_flow_m3s"]),
    )


def _read_table(path: Path) -> pd.DataFrame:
    values = _select_values(pd.read_csv(path, index_col="valid", encoding="utf-8-sig"))
    if values.isna().any(axis=None):
        cause = Message("exchange.cells_empty", name=path.name)
        raise InputError(Message("exchange.forecast_corrupt", directory=path.parent, cause=cause))
    return values.set_axis(pd.to_datetime(values.index, format="ISO8601"))


def _select_values(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter(regex=_VALUE_COLUMN_PATTERN).astype(float)


def _read_status(summary: dict[str, Any], basis_time: pd.Timestamp, summary_path: Path) -> ForecastStatus:
    if "status" in summary:
        cautions = parse_warnings(summary)
        expiry = None if summary["expires"] is None else pd.Timestamp(summary["expires"])
    else:
        cautions = _derive_cautions(summary, basis_time)
        expiry = compute_expiry(basis_time, summary["step_h"], summary["utc_offset_h"], get_save_time(summary_path))
    return ForecastStatus.from_cautions([*cautions, *describe_expiry(expiry, basis_time)])


def parse_warnings(summary: dict[str, Any]) -> list[Caution]:
    """Return the warnings that `ForecastStatus.to_dict` put in `summary`."""
    return [Caution(WarningCode(item["code"]), Message.from_text(item["message"])) for item in summary["warnings"]]


def get_save_time(path: Path) -> pd.Timestamp:
    """Return the time at which `path` was written, in the zone of the clock."""
    return pd.Timestamp(path.stat().st_mtime, unit="s", tz=UTC).tz_convert(staleness.get_clock_time().tzinfo)


def describe_expiry(expiry: pd.Timestamp | None, basis_time: pd.Timestamp) -> list[Caution]:
    """Return a warning if the clock is past `expiry`."""
    if expiry is None or staleness.get_clock_time() <= expiry:
        return []
    return [Caution(WarningCode.EXPIRED, Message("exchange.forecast_expired", time=basis_time))]


def _derive_cautions(summary: dict[str, Any], basis_time: pd.Timestamp) -> list[Caution]:
    """Return the warnings of a summary that has no status. Its cautions have no codes, so each counts as a warning."""
    texts = summary["verdict"]["cautions"][count_overrides(summary) :]  # each manual override is stated first
    cautions = [Caution(WarningCode.UNCLASSIFIED, Message.from_text(text)) for text in texts]
    if stale_h := summary.get("stale_h"):
        cautions.append(Caution(WarningCode.STALE_DATA, describe_stale_data(basis_time, stale_h)))
    return cautions
