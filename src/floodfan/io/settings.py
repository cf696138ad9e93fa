"""Reading of the settings of a fit from a TOML file or a mapping, with the files that they name."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan.domain.basin import SYSTEM_INFLOW
from floodfan.domain.settings import (
    TOTAL_CAPACITY,
    Distribution,
    Settings,
    resolve_total_capacity,
)
from floodfan.hydrology.snow import SNOW_NAMES
from floodfan.hydrology.xinanjiang import CAPACITY_NAMES
from floodfan.io.files import read_text, read_toml, resolve_path
from floodfan.io.parameter_tables import read_central_set
from floodfan.io.records import read_flood_list
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import validate_model

_POSTERIOR_FILE_NAME = "posterior.csv"
_SCHEME_TABLE_NAMES = _POSTERIOR_FILE_NAME, "parameters.csv"

SettingsSource = Settings | Mapping[str, Any] | str | Path | None
type _Origin = Message | str


def read_settings(source: SettingsSource, *, step_h: float) -> Settings:
    """Return the settings for a record at `step_h`, with the files that they name read in, and WM converted.

    A relative path in a settings file is resolved against that file's directory.
    """
    origin: _Origin
    if isinstance(source, str | PathLike):
        values = read_toml(Path(source))
        origin = str(source)
        directory = Path(source).parent
    elif isinstance(source, Mapping | Settings | None):
        values = dict(source or {})
        origin = Message("settings.settings")
        directory = Path()
    else:
        raise InputError(Message("settings.source_type_invalid", type_name=type(source).__name__))
    floods = values.get("floods")
    if isinstance(floods, str | PathLike):
        values["floods"] = read_flood_list(resolve_path(directory, floods))
    elif isinstance(floods, pd.DataFrame | list | tuple):
        values["floods"] = read_flood_list(floods)
    if isinstance(values.get("fixed_from"), PathLike):
        values["fixed_from"] = str(values["fixed_from"])

    settings = validate_model(Settings, values, origin)
    overrides: dict[str, Any] = {"fixed": settings.fixed}
    if settings.fixed_from is not None:
        overrides = _import_fixed_values(settings, resolve_path(directory, settings.fixed_from), step_h, origin)
    fixed = {name: float(value) for name, value in resolve_total_capacity(overrides["fixed"], origin).items()}
    overrides |= {"fixed": fixed} | _convert_sampled_capacity(settings, fixed, origin)
    return validate_model(Settings, values | overrides, origin)


def _import_fixed_values(settings: Settings, source: Path, step_h: float, origin: _Origin) -> dict[str, Any]:
    """Return the settings that replace `fixed_from`. `fixed` and `vary` take precedence over its values."""
    validate_not_system_directory(source)
    table_path = source / _POSTERIOR_FILE_NAME if source.is_dir() else source
    scheme_end = _read_scheme_end(table_path, step_h)
    tuned_until = settings.fixed_tuned_until or scheme_end
    if scheme_end and pd.Timestamp(tuned_until).date() < pd.Timestamp(scheme_end).date():
        raise InputError(
            Message(
                "settings.tuned_until_too_early",
                origin=origin,
                tuned_until=pd.Timestamp(tuned_until),
                directory=table_path.parent,
                scheme_end=pd.Timestamp(scheme_end),
            )
        )
    excluded_names = {*(settings.vary or ()), *(SNOW_NAMES if settings.snow is False else ())}
    if TOTAL_CAPACITY in {*settings.fixed, *excluded_names, *settings.priors}:
        excluded_names.add(next((name for name in reversed(CAPACITY_NAMES) if name not in settings.fixed), "DM"))
    imported = {name: value for name, value in read_central_set(table_path).items() if name not in excluded_names}
    for name in settings.priors:
        if name in imported:
            raise InputError(Message("settings.prior_for_imported_value", origin=origin, name=name))
    return {
        "fixed": imported | settings.fixed,
        "fixed_from": None,
        "check_parameter_units": settings.check_parameter_units and not scheme_end,  # a scheme has floodfan's units
        "fixed_tuned_until": max(filter(None, [tuned_until, scheme_end]), default=None),
    }


def _convert_sampled_capacity(settings: Settings, fixed: Mapping[str, float], origin: _Origin) -> dict[str, Any]:
    """Return the settings in which WM is sampled, with WM replaced by DM = WM - UM - LM."""

    def validate_capacities(setting: str, names: Collection[str]) -> None:
        if "DM" in names or "DM" in fixed or "UM" not in fixed or "LM" not in fixed:
            raise InputError(Message("settings.capacity_not_sampleable", origin=origin, setting=setting))

    def convert_setting(setting: str, mapping: Any) -> Any:
        if not isinstance(mapping, dict) or TOTAL_CAPACITY not in mapping:
            return mapping
        converted = dict(mapping)
        value = converted.pop(TOTAL_CAPACITY)
        validate_capacities(setting, converted)
        offset_mm = -fixed["UM"] - fixed["LM"]
        if isinstance(value, Distribution):
            return converted | {"DM": value.shift(offset_mm)}
        return converted | {"DM": value + offset_mm if setting == "start" else value}  # the others are scales

    overrides = {
        "priors": convert_setting("priors", settings.priors),
        "sampler": {name: convert_setting(name, value) for name, value in settings.sampler},
    }
    if settings.vary and TOTAL_CAPACITY in settings.vary:
        validate_capacities("vary", settings.vary)
        overrides["vary"] = ["DM" if name == TOTAL_CAPACITY else name for name in settings.vary]
    return overrides


def validate_not_system_directory(path: Path) -> None:
    """Raise InputError if `path` is the directory of a river system's schemes."""
    if (path / "system.json").is_file():
        example = min((path / "stations").glob("*"), default=path / "stations" / "NAME")
        raise InputError(Message("systems.station_scheme_required", directory=path, example=example))


def validate_standalone_source(path: Path) -> None:
    """Raise InputError if the scheme at `path` cannot run without a river system, without loading that scheme.

    `path` is a scheme's directory or one of its tables of parameters. Anything else is left to its own reader.
    """
    validate_not_system_directory(path)
    directory = path.parent if path.name in _SCHEME_TABLE_NAMES else path
    dependent_name = None
    with suppress(*DESERIALIZATION_ERRORS):
        record = json.loads((directory / "scheme.json").read_bytes())["record"]
        dependent_name = record["name"] if SYSTEM_INFLOW in record["inflows"] else None
    if dependent_name is not None:
        raise InputError(Message("systems.scheme_needs_system", name=dependent_name))


def _read_scheme_end(table_path: Path, step_h: float) -> str | None:
    """Return the last time of a scheme's record in ISO form, or None if `table_path` is not part of a scheme.

    It reads two documented keys of scheme.json, which are the same in every format, since io cannot import storage.
    """
    description_path = table_path.with_name("scheme.json") if table_path.name in _SCHEME_TABLE_NAMES else None
    if description_path is None or not description_path.is_file():
        return None
    directory = table_path.parent
    try:
        record = json.loads(read_text(description_path))["record"]
        scheme_step_h = float(record["step_h"])
        end_time = record["times"][1]
    except DESERIALIZATION_ERRORS as error:
        raise InputError(Message("settings.scheme_damaged", directory=directory)) from error
    if scheme_step_h != step_h:
        raise InputError(
            Message("settings.scheme_step_differs", directory=directory, scheme_step_h=scheme_step_h, step_h=step_h)
        )
    return end_time
