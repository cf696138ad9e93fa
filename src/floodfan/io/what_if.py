"""Parsing of forecast and hindcast options from the text and files that users give."""

import re
import unicodedata
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import cast, get_args

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import (
    DEFAULT_PERCENTS,
    FlowPeriod,
    ForecastOptions,
    HindcastOptions,
    HindcastRain,
    InflowPlan,
    RainKeyword,
    RainOption,
    RainPeriod,
    RainTotals,
)
from floodfan.domain.observations import ScenarioTable
from floodfan.domain.suspect_values import RulingAction, RulingOption
from floodfan.io.scenarios import read_scenario_table
from floodfan.io.tables.labels import parse_header
from floodfan.io.tables.parsing import TableSource
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.utils.time_parsing import Duration, Time, parse_duration_h, parse_optional_time, parse_time_or_date

_NUMBER_PATTERN = r"(?P<amount>\d{1,9}(?:\.\d+)?)"
_RAIN_PERIOD_PATTERN = re.compile(rf"{_NUMBER_PATTERN} ?(?:mm|毫米)(?: ?(?:/|in) ?(?P<duration>.+))?")
_FLOW_PERIOD_PATTERN = re.compile(rf"{_NUMBER_PATTERN}(?: ?/ ?(?P<duration>.+))?")
_MAX_DURATION_H = 100 * 365 * 24  # a Timedelta overflows at 292 years
_PERIOD_SEPARATOR = re.compile(r"\.\.|[~至到]| to ")

RulingSource = str | tuple[str, Time] | tuple[str, Time, Time]


def parse_forecast_options(
    config: BasinConfig,
    *,
    at: Time | None = None,
    now: Time | None = None,
    until: Time | None = None,
    horizon: Duration | None = None,
    rains: Sequence[TableSource | RainOption] = ("unknown",),
    inflows: Sequence[str | float | InflowPlan] = (),
    wetness_percent: float | None = None,
    quantiles: Sequence[float | str] = DEFAULT_PERCENTS,
    thresholds_m3s: Sequence[float] | None = None,
    accept: RulingSource | Sequence[RulingSource] = (),
    reject: RulingSource | Sequence[RulingSource] = (),
) -> ForecastOptions:
    """Parse and validate the arguments of `Scheme.forecast`, and read its scenario tables.

    `config` is the basin's configuration, which maps the columns and units of a scenario table.
    """
    return ForecastOptions(
        at=parse_optional_time(at),
        now=parse_optional_time(now),
        until=None if until is None else parse_time_or_date(until),
        horizon=None if horizon is None else _parse_duration(horizon),
        rains=tuple(parse_rain_option(rain, config) for rain in rains),
        inflow_plans=tuple(map(parse_inflow_plan, inflows)),
        relative_soil_moisture=None if wetness_percent is None else _parse_wetness(wetness_percent),
        percents=tuple(parse_percents(quantiles)),
        thresholds_m3s=None if thresholds_m3s is None else _parse_thresholds(thresholds_m3s),
        rulings=(*parse_rulings("accept", accept), *parse_rulings("reject", reject)),
    )


def parse_hindcast_options(
    *,
    leads: Sequence[Duration],
    start: Time | None = None,
    rain: HindcastRain = "unknown",
    quantiles: Sequence[float | str] = DEFAULT_PERCENTS,
) -> HindcastOptions:
    """Parse and validate the arguments of `Scheme.hindcast`."""
    return HindcastOptions(
        leads=tuple(map(_parse_duration, leads)),
        start=parse_optional_time(start),
        rain=rain,
        percents=tuple(parse_percents(quantiles)),
    )


def parse_rain_option(rain: TableSource | RainOption, config: BasinConfig) -> RainOption:
    """Parse a keyword or totals like `30mm/6h,50mm/12h`, or read a scenario table by `config`."""
    if isinstance(rain, RainTotals | ScenarioTable):
        return rain
    if isinstance(rain, str):
        if rain.lower() in get_args(RainKeyword):
            return cast(RainKeyword, rain.lower())
        if matches := _match_periods(_RAIN_PERIOD_PATTERN, normalize_text(rain)):
            return _parse_rain_totals(normalize_text(rain), matches)
        if not Path(rain).exists():
            raise InputError(Message("forecasting.rain_invalid", rain=rain))
    return read_scenario_table(rain, config)


def is_rain_table(rain: TableSource) -> bool:
    """Return whether `rain` is a table or its path, and not a keyword or totals."""
    if not isinstance(rain, str):
        return True
    return rain.lower() not in get_args(RainKeyword) and not _match_periods(_RAIN_PERIOD_PATTERN, normalize_text(rain))


def parse_batch_rain(text: str, base_directory: Path) -> RainOption | Path:
    """Return the keyword or totals in `text`, or the path of its table, which each basin reads by its own config."""
    return base_directory / text if is_rain_table(text) else parse_rain_option(text, BasinConfig())


def parse_inflow_plan(plan: str | float | InflowPlan) -> InflowPlan:
    """Parse a release in m³/s like `800`, `800/6h,1200` or `dam=800`."""
    if isinstance(plan, InflowPlan):
        return plan
    label = normalize_text(plan)
    inflow_name, _, schedule = label.rpartition("=")
    matches = _match_periods(_FLOW_PERIOD_PATTERN, schedule)
    if not matches or matches[-1]["duration"] or not all(match["duration"] for match in matches[:-1]):
        raise InputError(Message("forecasting.inflow_plan_invalid", plan=label))
    periods = tuple(FlowPeriod(float(match["amount"]), _parse_duration(match["duration"])) for match in matches[:-1])
    return InflowPlan(label, inflow_name.strip(), periods, float(matches[-1]["amount"]))


def parse_rulings(action: RulingAction, sources: RulingSource | Sequence[RulingSource]) -> list[RulingOption]:
    """Parse one ruling or several. Each is like `flow@TIME` or `rain@FIRST..LAST`, or is a tuple of those parts."""
    is_single = not isinstance(sources, list | tuple) or (
        isinstance(sources, tuple) and len(sources) > 1 and isinstance(sources[0], str) and "@" not in sources[0]
    )
    return [_parse_ruling(action, source) for source in ([sources] if is_single else sources)]


def parse_percents(quantiles: Sequence[float | str]) -> list[float]:
    """Return the distinct `quantiles`, which are percents, in ascending order."""
    percents = np.unique(pd.to_numeric(list(quantiles), errors="coerce")).astype(float).tolist()
    if not percents:
        raise InputError(Message("forecasting.quantiles_missing"))
    # The minimum is 1, so that 0.05, 0.5, 0.95 is never interpreted as three points of the extreme lower tail.
    if not all(1 <= percent <= 99 for percent in percents):
        raise InputError(Message("forecasting.quantiles_invalid", quantiles=",".join(map(str, quantiles))))
    return percents


def _parse_ruling(action: RulingAction, source: object) -> RulingOption:
    parts = source
    if isinstance(source, str):
        name, _, period = unicodedata.normalize("NFKC", source).rpartition("@")
        parts = name, *(time.strip() for time in _PERIOD_SEPARATOR.split(period))
    if not isinstance(parts, list | tuple) or len(parts) not in (2, 3) or not all(str(part).strip() for part in parts):
        raise InputError(Message("suspects.ruling_invalid", ruling=str(source)))
    name = str(parts[0]).strip()
    variable = parse_header(name)
    series = variable.name if variable else name
    return RulingOption(action, name, series, parse_time_or_date(parts[1]), parse_time_or_date(parts[-1]))


def _match_periods(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the match of each comma-separated item of `text`, or no matches unless all items match."""
    matches = [pattern.fullmatch(item.strip()) for item in text.split(",")]
    return [match for match in matches if match] if all(matches) else []


def _parse_rain_totals(label: str, matches: list[re.Match[str]]) -> RainTotals:
    periods = []
    for match in matches:
        total_mm = float(match["amount"])
        if not match["duration"]:
            raise InputError(Message("forecasting.rain_duration_missing", total_mm=total_mm))
        periods.append(RainPeriod(total_mm, _parse_duration(match["duration"])))
    return RainTotals(label, tuple(periods))


def _parse_duration(duration: Duration) -> pd.Timedelta:
    hours = parse_duration_h(duration)
    if not abs(hours) <= _MAX_DURATION_H:
        raise InputError(Message("forecasting.duration_too_long", duration=str(duration)))
    return pd.Timedelta(hours=hours)


def _parse_wetness(wetness_percent: float) -> float:
    # A value in (0, 1] is probably a fraction, not a percent.
    if not isinstance(wetness_percent, Real) or not (wetness_percent == 0 or 1 < float(wetness_percent) <= 100):
        raise InputError(Message("forecasting.wetness_invalid", wetness=wetness_percent))
    return wetness_percent / 100


def _parse_thresholds(thresholds_m3s: Sequence[float]) -> tuple[float, ...]:
    for threshold_m3s in thresholds_m3s:
        if not isinstance(threshold_m3s, Real) or not 0 < float(threshold_m3s) < np.inf:
            raise InputError(Message("forecasting.threshold_invalid", threshold=threshold_m3s))
    return tuple(map(float, thresholds_m3s))
