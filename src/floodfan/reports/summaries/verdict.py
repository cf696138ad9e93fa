"""The verdict on a result, for readers, and the status of a forecast, for programs."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta, timezone
from enum import StrEnum, auto
from html import escape
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from floodfan.reports.formatting import count_display_columns
from floodfan.utils.messages import Message, Text, render_all

MIN_COVERAGE_90 = 0.8  # the lowest acceptable coverage of a 90% interval
LIKELY_PROBABILITY = 0.5
POSSIBLE_PROBABILITY = 0.05

# One hour more than the threshold for stale data, so that a forecast made just within it can still be exported.
_EXPIRY_MARGIN_H = 3
_MAX_AGE_IN_HOURS = 240  # above this, an age is rounded to days
_CAUTION_STYLE = "border-left: 4px solid #c96a00; padding-left: .6em"


class MessageTable(NamedTuple):
    """A table whose first column names its rows."""

    headers: tuple[Message | str, ...]
    rows: tuple[tuple[Message | str, ...], ...]

    def render_rows(self) -> list[list[str]]:
        """Return the text of every cell, the headers first."""
        return [[str(cell) for cell in row] for row in (self.headers, *self.rows)]

    def format_lines(self) -> list[str]:
        """Return the rows, aligned for a terminal."""
        rows = self.render_rows()
        widths = [max(map(count_display_columns, column)) for column in zip(*rows, strict=True)]
        return [
            "  ".join(
                cell + " " * (width - count_display_columns(cell)) for cell, width in zip(row, widths, strict=True)
            ).rstrip()
            for row in rows
        ]

    def format_html(self) -> str:
        headers, *rows = self.render_rows()
        lines = ["".join(f"<th>{escape(header)}</th>" for header in headers)]
        lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
        return f'<table class="summary-table"><tr>{"</tr><tr>".join(lines)}</tr></table>'


@dataclass(frozen=True, repr=False)
class Verdict:
    """The summary of a result. `headline`, `details`, `cautions` and `notes` give text in the caller's language."""

    headline_message: Message
    detail_messages: tuple[Message, ...] = ()
    caution_messages: tuple[Message, ...] = ()
    note_messages: tuple[Message, ...] = ()
    scenario_table: MessageTable | None = None

    @property
    def headline(self) -> Text:
        return render_all([self.headline_message])[0]

    @property
    def details(self) -> tuple[Text, ...]:
        return render_all(self.detail_messages)

    @property
    def cautions(self) -> tuple[Text, ...]:
        return render_all(self.caution_messages)

    @property
    def notes(self) -> tuple[Text, ...]:
        return render_all(self.note_messages)

    def to_dict(self) -> dict[str, Any]:
        """Return the text, as the key `verdict` of a JSON file holds it."""
        parts: dict[str, Any] = {
            "headline": self.headline,
            "details": self.details,
            "cautions": self.cautions,
            "notes": self.notes,
        }
        if self.scenario_table:
            parts["scenario_table"] = self.scenario_table.render_rows()
        return parts

    def __repr__(self) -> str:
        table_lines = self.scenario_table.format_lines() if self.scenario_table else []
        return "\n".join([self.headline, *self._render_cautions(), *table_lines, *self._render_details_and_notes()])

    def _repr_html_(self) -> str:
        cautions = "".join(f'<p style="{_CAUTION_STYLE}">{escape(line)}</p>' for line in self._render_cautions())
        table = self.scenario_table.format_html() if self.scenario_table else ""
        items = "".join(f"<li>{escape(line)}</li>" for line in self._render_details_and_notes())
        return f"<div><p><b>{escape(self.headline)}</b></p>{cautions}{table}<ul>{items}</ul></div>"

    def _render_cautions(self) -> tuple[str, ...]:
        return render_all(Message("reports.caution_line", text=caution) for caution in self.caution_messages)

    def _render_details_and_notes(self) -> tuple[str, ...]:
        notes = (Message("reports.note_line", text=note) for note in self.note_messages)
        return render_all((*self.detail_messages, *notes))


class WarningCode(StrEnum):
    """Why one forecast is unreliable, the most serious reason first. The values are stored in outputs."""

    STALE_DATA = auto()
    EXPIRED = auto()
    LATER_READINGS = auto()
    PEAK_INDETERMINATE = auto()
    OBSERVATION_SUSPECT = auto()
    UNEXPLAINED_RISE = auto()
    LIMITS_NOT_MET = auto()
    POOL_UNKNOWN = auto()
    RELEASE_ASSUMED = auto()
    BEYOND_CURVE = auto()
    POOL_DATA_SUSPECT = auto()
    NOT_CONVERGED = auto()
    SCHEME_UNRELIABLE = auto()
    MODEL_MISFIT = auto()
    TIMING_SUSPECT = auto()
    STEP_UNFINISHED = auto()
    OBSERVATION_MISSING = auto()
    POOL_READING_OLD = auto()
    RELEASE_MISSING = auto()
    RAIN_MISSING = auto()
    INFLOW_MISSING = auto()
    UPSTREAM_SILENT = auto()
    UPSTREAM_DOUBTFUL = auto()
    TEMPERATURE_MISSING = auto()
    INPUT_MISSING = auto()
    TEMPERATURE_SUSPECT = auto()
    SCENARIO_MISALIGNED = auto()
    RATING_MISFIT = auto()
    INPUT_OUT_OF_RANGE = auto()
    FORECAST_OUT_OF_RANGE = auto()
    UNCLASSIFIED = auto()  # a caution saved by a version that had no codes


class Caution(NamedTuple):
    """A caution that has a `code` is a warning, and determines the status. One without is only informative."""

    code: WarningCode | None
    message: Message
    bulletin_message: Message | None = None  # replaces a `message` that is meant only for the program's operator
    is_standing: bool = False  # it describes the scheme, so it recurs in every cycle


@dataclass(frozen=True)
class ForecastStatus:
    warnings: tuple[Caution, ...]

    @classmethod
    def from_cautions(cls, cautions: Iterable[Caution]) -> Self:
        """Keep the `cautions` that have a code, the most serious first."""
        cautions = tuple(cautions)
        return cls(tuple(caution for code in WarningCode for caution in cautions if caution.code == code))

    @property
    def value(self) -> Literal["ok", "doubtful", "stale"]:
        if {WarningCode.STALE_DATA, WarningCode.EXPIRED}.intersection(self.codes):
            return "stale"
        return "doubtful" if self.warnings else "ok"

    @property
    def codes(self) -> tuple[str, ...]:
        """The distinct codes of the warnings."""
        return tuple(dict.fromkeys(str(warning.code) for warning in self.warnings))

    def to_dict(self) -> dict[str, Any]:
        """Return the keys `status` and `warnings` of forecast.json, with text in the caller's language."""
        warnings = [{"code": warning.code, "message": str(warning.message)} for warning in self.warnings]
        return {"status": self.value, "warnings": warnings}


def count_overrides(summary: dict[str, Any]) -> int:
    """Return the number of manual overrides that the forecast.json `summary` states: all under what_if but rain."""
    return sum(value is not None for key, value in dict(summary["what_if"]).items() if key != "rain")


def describe_stale_data(last_label: date, stale_h: float) -> Message:
    """Return the warning for observations that end at `last_label`, `stale_h` hours before the forecast was made."""
    age_h = round(stale_h) if stale_h < _MAX_AGE_IN_HOURS else 24 * round(stale_h / 24)
    return Message("reports.stale_data", time=last_label, age_h=age_h)


def compute_expiry(
    basis: pd.Timestamp, step_h: float, utc_offset_h: float | None, saved_at: pd.Timestamp
) -> pd.Timestamp | None:
    """Return the time after which a saved forecast is stale, or None if that time precedes `saved_at`.

    Such a forecast is either stale already or a replay of a past time, which never expires. `basis` is the end of the
    last observed step, at `utc_offset_h`; if that is None, it is in the zone of `saved_at`.
    """
    zone = saved_at.tzinfo if utc_offset_h is None else timezone(timedelta(hours=utc_offset_h))
    expiry = basis.tz_localize(zone) + pd.Timedelta(hours=step_h + _EXPIRY_MARGIN_H)
    return expiry if saved_at <= expiry else None
