"""Parsing and validation of the arguments that several public functions share."""

from numbers import Integral
from typing import Any

import numpy as np

from floodfan.calibration.data_requirements import prepare_for_fit, resolve_settings
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.settings import Settings
from floodfan.io.records import read_recent_basin
from floodfan.io.settings import SettingsSource, read_settings
from floodfan.io.tables.parsing import TableSource
from floodfan.preprocessing.checks import validate_compatible
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message


def parse_list(values: Any) -> list[Any]:
    """Return a list from one value, an iterable, or a text with commas between its items."""
    if isinstance(values, str):
        return values.replace("，", ",").replace("、", ",").split(",")
    return list(values) if np.iterable(values) else [values]


def validate_seed(seed: int) -> int:
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise InputError(Message("api.seed_invalid", seed=str(seed)))
    return int(seed)


def validate_basin(basin: Basin) -> Basin:
    if not isinstance(basin, Basin):
        raise InputError(Message("api.basin_required", type_name=type(basin).__name__))
    return basin


def validate_standalone(record: Basin) -> None:
    """Raise InputError if the scheme that was fitted on `record` needs the stations above it in a river system."""
    if record.has_system_inflow:
        raise InputError(Message("systems.scheme_needs_system", name=record.name))


def read_compatible_basin(data: Basin | TableSource | BasinConfig, record: Basin) -> Basin:
    """Return `data` as a basin that a scheme fitted on `record` can run."""
    validate_standalone(record)
    basin = data if isinstance(data, Basin) else read_recent_basin(data, record)
    validate_compatible(basin, record)
    return basin


def prepare_calibration(
    basin: Basin, settings_source: SettingsSource, *, for_fit: bool = False, has_donors: bool = False
) -> tuple[Basin, Settings]:
    """Read the settings, and return `basin` and them as a calibration, or else a fit, uses them."""
    settings = read_settings(settings_source, step_h=validate_basin(basin).step_h)
    settings = resolve_settings(basin, settings, for_fit=for_fit, has_donors=has_donors)
    basin = prepare_for_fit(basin, settings, for_fit=for_fit)
    if settings.fixed:
        from floodfan.calibration.parameter_units import validate_parameter_units  # it loads the models

        validate_parameter_units(basin, settings)
    return basin, settings
