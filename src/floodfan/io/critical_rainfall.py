"""Parsing of the options of a table of critical rainfall."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import CriticalRainfallOptions
from floodfan.io.what_if import parse_forecast_options
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import Duration, Time, parse_duration_h

_CHANCE_PERCENT_RANGE = 5, 95  # the members do not resolve the tails beyond
_WETNESS_PERCENT_RANGE = 5, 100  # so that a fraction is never interpreted as a percent
_MAX_DURATION_H = 7 * 24
_MAX_DURATION_COUNT = 8
_MAX_CHANCE_COUNT = 3
_MAX_WETNESS_COUNT = 20
_MAX_THRESHOLD_COUNT = 8


def parse_critical_rainfall_options(
    *,
    durations: Sequence[Duration] | None,
    chance_percents: Sequence[float | str] | None,
    wetness_percents: Sequence[float | str] | None,
    thresholds_m3s: Sequence[float] | None,
    at: Time | None,
) -> CriticalRainfallOptions:
    """Parse and validate the arguments of `floodfan.critical_rainfall`. None selects an argument's default."""
    if thresholds_m3s:
        _validate_count("threshold", thresholds_m3s, _MAX_THRESHOLD_COUNT)
    forecast_options = parse_forecast_options(BasinConfig(), at=at, thresholds_m3s=thresholds_m3s)
    options = CriticalRainfallOptions(thresholds_m3s=forecast_options.thresholds_m3s, at=forecast_options.at)
    if durations is not None:
        options = replace(options, durations=_parse_durations(durations))
    if chance_percents is not None:
        probabilities = _parse_fractions("chance", chance_percents, _CHANCE_PERCENT_RANGE, _MAX_CHANCE_COUNT)
        options = replace(options, probabilities=probabilities)
    if wetness_percents is not None:
        moistures = _parse_fractions("wetness", wetness_percents, _WETNESS_PERCENT_RANGE, _MAX_WETNESS_COUNT)
        options = replace(options, relative_soil_moistures=moistures)
    return options


def _parse_fractions(
    name: str, percents: Sequence[float | str], limits: tuple[float, float], max_count: int
) -> tuple[float, ...]:
    """Return the distinct `percents` as ascending fractions."""
    _validate_count(name, percents, max_count)
    texts = [str(percent).strip() for percent in percents]
    values = np.unique(pd.to_numeric([text.removesuffix("%") for text in texts], errors="coerce"))
    low, high = limits
    if not ((values >= low) & (values <= high)).all():
        raise InputError(
            Message("critical_rainfall.percents_invalid", name=name, values=",".join(texts), low=low, high=high)
        )
    return tuple((values / 100).tolist())


def _parse_durations(durations: Sequence[Duration]) -> tuple[pd.Timedelta, ...]:
    _validate_count("durations", durations, _MAX_DURATION_COUNT)
    durations_h = list(map(parse_duration_h, durations))
    for duration, duration_h in zip(durations, durations_h, strict=True):
        if not 0 < duration_h <= _MAX_DURATION_H:
            raise InputError(
                Message("critical_rainfall.duration_invalid", duration=str(duration), max_h=_MAX_DURATION_H)
            )
    return tuple(pd.Timedelta(hours=duration_h) for duration_h in durations_h)


def _validate_count(name: str, values: Sequence[object], max_count: int) -> None:
    if not 1 <= len(values) <= max_count:
        raise InputError(
            Message("critical_rainfall.count_invalid", name=name, value_count=len(values), max_count=max_count)
        )
