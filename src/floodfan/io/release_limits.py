"""Parsing of the limits of a recommended plan: the options, over the table `planning` of reservoir.toml."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from floodfan.domain.forecast_options import ReleaseReader, Releases
from floodfan.domain.release_limits import PlanningSettings, RecommendedRelease, ReleaseLimits
from floodfan.domain.reservoir import POOL_LIMITS, ReservoirConfig, translate_limit
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.io.routing_inputs import ReleaseSource, is_storage_plausible, parse_releases
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.utils.validation import validate_model


class _PlanningOptions(PlanningSettings):
    current_release_m3s: float | None = Field(default=None, ge=0)


def parse_risk_percent(text: str) -> float:
    """Return the percentage in `text`, like "5" or "0.5%". Below 1 it needs the sign, since 0.05 may mean 5%."""
    number = normalize_text(text).removesuffix("%")
    try:
        percent = float(number)
    except ValueError:
        raise InputError(Message("planning.risk_invalid", text=text)) from None
    if 0 < percent < 1 and number == normalize_text(text):
        raise InputError(Message("planning.risk_invalid", text=text))
    return percent


def build_release_reader(sources: ReleaseSource | Sequence[ReleaseSource]) -> ReleaseReader | None:
    """Return the reader of the option `release` of a forecast, or None if it is empty."""
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    return partial(_read_releases, listed) if listed else None


def _read_releases(
    sources: Sequence[ReleaseSource], reservoir: ReservoirConfig, steps: ReservoirInflow, release_m3s: float | None
) -> Releases:
    def request_recommendation() -> RecommendedRelease:
        planning = reservoir.planning
        if planning is None or (planning.max_level_m is None and planning.max_storage_m3 is None):
            raise InputError(Message("systems.planning_required", name=reservoir.name))
        return RecommendedRelease(parse_release_limits(reservoir, steps.bounds, {"current_release_m3s": release_m3s}))

    return parse_releases(sources, steps, request_recommendation)


def parse_release_limits(
    reservoir: ReservoirConfig,
    times: pd.DatetimeIndex,
    options: Mapping[str, Any],
) -> ReleaseLimits:
    """Return the limits of a plan over `times`.

    `options` has keys of `PlanningSettings`, and current_release_m3s. Each that is not None replaces the reservoir's
    own setting, whether that is a level or a storage.
    """
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    given = {name: value for name, value in given.items() if value is not None}
    stored = reservoir.planning.model_dump(exclude_none=True) if reservoir.planning else {}
    for names in {"max_level_m", "max_storage_m3"}, {"end_level_m", "end_storage_m3"}:
        if names & set(given):
            stored = {name: value for name, value in stored.items() if name not in names}
    settings = validate_model(_PlanningOptions, stored | given, Message("planning.limits_origin"))

    max_storage_m3 = _resolve_storage(reservoir, times, "max", settings.max_level_m, settings.max_storage_m3)
    if max_storage_m3 is None:
        raise InputError(Message("planning.max_level_required"))
    values = {
        "risk": None if settings.risk_percent is None else settings.risk_percent / 100,
        "end_storage_m3": _resolve_storage(reservoir, times[-1:], "end", settings.end_level_m, settings.end_storage_m3),
        "current_release_m3s": settings.current_release_m3s,
        "max_release_m3s": settings.max_release_m3s,
        "ramp_m3s_per_h": settings.ramp_m3s_per_h,
        "max_gate_change_count": settings.max_gate_changes,
        "min_gate_interval_h": settings.min_gate_interval_h,
    }
    stated: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return ReleaseLimits(max_storage_m3=max_storage_m3, **stated)


def _resolve_storage(
    reservoir: ReservoirConfig,
    times: pd.DatetimeIndex,
    prefix: str,
    level: float | str | None,
    storage_m3: float | None,
) -> float | None:
    """Return the storage at `level`, which may name a limit: a seasonal one has its lowest value at `times`."""
    if level is None:
        if storage_m3 is not None and not is_storage_plausible(reservoir, storage_m3):
            raise InputError(
                Message("planning.storage_implausible", name=f"{prefix}_storage_m3", storage_m3=storage_m3)
            )
        return storage_m3
    try:
        level_m = float(level)
    except ValueError:
        limits_m3 = {name: reservoir.compute_limit_m3(name, times) for name in POOL_LIMITS}
        limits_m3 = {name: values for name, values in limits_m3.items() if not np.isnan(values).all()}
        name = translate_limit(normalize_text(level).replace("-", "_").replace(" ", "_"))
        if name not in limits_m3:
            names = list(limits_m3) or "–"
            raise InputError(Message("planning.limit_unknown", name=level, names=names)) from None
        return float(np.nanmin(limits_m3[name]))
    reservoir.validate_level(level_m, f"{prefix}_level_m")
    return float(reservoir.level_to_storage(level_m))
