"""Reading of parameter sets from tables, mappings and TOML files."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from floodfan.domain.settings import (
    ALIASES,
    KNOWN_NAMES,
    describe_unknown_name,
    find_duplicate_name,
    normalize_name,
    resolve_total_capacity,
)
from floodfan.hydrology.basin_model import PARAMETER_NAMES, PARAMETERS, list_required_names, validate_parameter_sets
from floodfan.hydrology.parameters import ParameterSets, find_nearest_set
from floodfan.hydrology.xinanjiang import XINANJIANG_NAMES
from floodfan.io.files import read_toml
from floodfan.io.tables.parsing import TableSource, read_table
from floodfan.io.tables.table import Table
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

_LABEL_COLUMNS = "chain", "draw", "set", "name"
_LONG_FORM_COLUMNS = "parameter", "value"
_SUMMARY_COLUMN_PATTERN = re.compile(r"source|mean|mode|median|sd|q[\d._]+|rhat|ess")  # of a scheme's parameters.csv

type ParameterSource = TableSource | Mapping[str, float] | pd.Series


def read_parameter_sets(source: ParameterSource) -> pd.DataFrame:
    """Return a row for each set and a column for each parameter, from a table, a mapping or a TOML file."""
    is_frame = isinstance(source, pd.DataFrame) and len(source) > 0
    frame: pd.DataFrame = source
    # Parsing a table that is already in this form would take longer than a short simulation.
    if is_frame and tuple(frame.columns.tolist()) == XINANJIANG_NAMES and (rows := frame.to_numpy()).dtype == float:
        validate_parameter_sets(ParameterSets(XINANJIANG_NAMES, rows))
        return frame
    origin, table = _read_parameter_table(source)
    names = list_required_names(set(table))
    if missing_names := [name for name in names if name not in table]:
        raise InputError(Message("settings.columns_missing", origin=origin, missing=missing_names, names=list(names)))
    if is_frame and len(frame) == len(table):
        table.index = frame.index
    validate_parameter_sets(ParameterSets(names, table.to_numpy()))
    return table


def read_central_set(path: Path) -> dict[str, float]:
    """Return the set in `path` that is nearest to the median of its sets. It may lack some parameters.

    The median itself is not used: it ignores the correlations between parameters, and so may fit badly.
    """
    origin, table = _read_parameter_table(path)
    empty_names = table.columns[table.isna().any()]
    if len(empty_names):
        raise InputError(Message("settings.value_empty", origin=origin, name=empty_names[0]))
    rows = table.to_numpy()
    return dict(zip(table.columns, find_nearest_set(rows, np.median(rows, axis=0)).tolist(), strict=True))


def _read_parameter_table(source: ParameterSource) -> tuple[Message | str, pd.DataFrame]:
    """Return the name of `source` for messages, and its parameters in the order of `PARAMETER_NAMES`."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".toml":
        source = read_toml(Path(source))
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame([dict(source)])
    table = read_table(source, [], optional=[*KNOWN_NAMES, *ALIASES, *_LONG_FORM_COLUMNS])
    is_long_form = all(column in table.cells for column in _LONG_FORM_COLUMNS)
    values = resolve_total_capacity(_parse_long_form(table) if is_long_form else _parse_wide_form(table), table.name)
    return table.name, pd.DataFrame({name: values[name] for name in PARAMETER_NAMES if name in values})


def _parse_wide_form(table: Table) -> dict[str, np.ndarray]:
    """Return each parameter's values from a table with a column for each parameter."""
    columns = [column for column in table.cells if column not in _LABEL_COLUMNS]
    if set(map(normalize_name, columns)).isdisjoint(KNOWN_NAMES):
        raise InputError(Message("settings.no_parameter_columns", origin=table.name, names=list(XINANJIANG_NAMES)))
    _validate_names([column.upper() for column in columns], table.name)
    return {normalize_name(column): table.parse_numbers(column).to_numpy() for column in columns}


def _parse_long_form(table: Table) -> dict[str, np.ndarray]:
    """Return each parameter's value, as an array of one element, from a table with a row for each parameter."""
    names = table.cells["parameter"].fillna("").map(normalize_text).str.upper()
    if (names == "").any():
        table.raise_input_error((names == "").idxmax(), Message("settings.parameter_name_empty"))
    _validate_names(names.tolist(), table.name)
    symbols = names.map(normalize_name)
    has_standard_units = "unit" in table.cells and all(
        unit == normalize_text(PARAMETERS[symbol].unit if symbol in PARAMETERS else "mm")
        for symbol, unit in zip(symbols, table.normalize_column("unit"), strict=True)
    )
    used_columns = {*_LONG_FORM_COLUMNS, "unit"} if has_standard_units else set(_LONG_FORM_COLUMNS)
    unused_columns = [
        column for column in table.cells if column not in used_columns and not _SUMMARY_COLUMN_PATTERN.fullmatch(column)
    ]
    if unused_columns:
        warn_of_unused_input(Message("settings.columns_unused", origin=table.name, columns=unused_columns))
    return dict(zip(symbols, table.parse_numbers("value").to_numpy()[:, None], strict=True))


def _validate_names(names: list[str], origin: Message | str) -> None:
    for name in names:
        if normalize_name(name) not in KNOWN_NAMES:
            remedy = describe_unknown_name(name)
            raise InputError(Message("settings.unknown_parameter", origin=origin, name=name, remedy=remedy))
    if problem := find_duplicate_name(names):
        raise InputError(Message("settings.invalid_table", origin=origin, problem=problem))
