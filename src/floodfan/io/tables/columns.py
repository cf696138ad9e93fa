"""Identification of the variable in each column: from its header, `[columns]`, other columns or the title."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import TableLayout
from floodfan.domain.timeline import Stamp
from floodfan.domain.variables import CANONICAL_NAMES, TIME_KINDS, Variable
from floodfan.io.tables.blocks import SUMMARY_LABEL
from floodfan.io.tables.header_detection import DATE_PATTERN, ColumnRole, TableReadOptions
from floodfan.io.tables.labels import (
    OTHER_KIND,
    OTHER_QUANTITY,
    PARAMETER_HEADER,
    VALUE_HEADER,
    find_kinds,
    list_kinds,
    parse_header,
)
from floodfan.io.tables.pool_headers import parse_pool_header
from floodfan.io.tables.table import ColumnAttributes, Table
from floodfan.io.tables.units import find_sole_series_unit, may_be_unit, split_unit
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import format_cell, normalize_text, truncate_names

# The HEC-DSS data types that can be read, and where each is stamped.
STAMPS_BY_STATISTIC: dict[str, Stamp] = {"inst-val": "instant", "per-aver": "end", "per-cum": "end"}

_GARBLED_LEVEL = "水位".encode("gbk").decode()  # the only series whose name in GBK is also valid UTF-8
_UNIT_HEADER = re.compile(r"(?:(.+?)[ _])?(?:units?|单位)(?:[ _]?(?:name|of[ _]measure\w*))?")
_TIME_WORD = re.compile(r"date|time|datum|fecha|zeit|^(?:dat[ao]|d[ií]a|jour|tag)\b|日[期付]|时间")
_OTHER_TIME = re.compile(
    r"max|min|peak|modif|updat|prod|issue|creat|start|end|begin|d[eé]but|fin|[最峰发起止]|更新|入库"
)
_TYPE_HEADER = re.compile(r"type|kind|series|quantity|measure|sensor|item|column \d|类[型别]|指标")
_PACKED_DATE = re.compile(r"(?:18|19|20)\d\d[01]\d[0-3]\d(?:\d\d){0,3}")
_GAUGE_NAME = re.compile(r"[\u3400-\u9fff][\w()]*|\d{5,}|[A-Z][a-z]{2,}(?:[ _-]\w+)*")
_NOT_A_GAUGE_NAME = re.compile(rf"{SUMMARY_LABEL}|序号|.*(?:{OTHER_QUANTITY.pattern}|flag|quality|code)")
_MIN_DRY_FRACTION = 0.1
_LEGEND_CODE = re.compile(r"(?<![\w/.^-])\d\d?(?![\w/]|\.\d)")
_CLAUSE_SEPARATOR = re.compile(r"(?:[;,、\n]| and )(?![^()]*\))")
_CLOCK_RANGE = r"^(\d\d?:\d\d|\d\d?时) ?[-~–—至] ?(\d\d?:\d\d|\d\d?时)$"
_RANGE_HEADER = re.compile("起[止讫]|时段|时间|time|period|interval")
# Hub'Eau's files state no units. They are in l/s and mm.
_HUBEAU_LEGEND = "Q flow (l/s); QmJ flow (l/s); QmnJ flow (l/s); H level (mm)"
_SAMPLE_CELL_COUNT = 50


@dataclass(frozen=True)
class ColumnResolver:
    """Maps headers to variables under the settings of one file."""

    layout: TableLayout
    keep_unknown_columns: bool = field(kw_only=True)  # whether columns of no known kind are read too
    has_pool: bool = field(default=False, kw_only=True)  # whether the record is a reservoir's

    @property
    def read_options(self) -> TableReadOptions:
        """The options with which to parse a file of time series."""
        return TableReadOptions(
            self._is_known,
            self._is_number,
            header=self.layout.header,
            decimal=self.layout.decimal,
            encoding=self.layout.encoding,
            sheet=self.layout.sheet,
            get_role=self._get_role,
        )

    def is_mapped(self, header: str) -> bool:
        """Return whether `header` has an entry under `[columns]`."""
        return self.get_mapping(header) is not None

    def resolve_header(self, header: str) -> Variable | None:
        """Return the variable that the entry for `header` under `[columns]`, or else `header` itself, names."""
        mapping = self.get_mapping(header)
        parse = parse_pool_header if self.has_pool else parse_header
        if mapping is None:
            return parse(header)
        variable = parse(mapping)
        if variable is None:
            raise InputError(Message("tables.mapping_invalid", header=header, mapping=mapping))
        return variable._replace(is_explicit=True)

    def resolve_column(self, table: Table, column: str) -> Variable | None:
        """Combine the header of `column`, its entry under `[columns]`, and its attributes in `table`."""
        header = table.get_header(column)
        attributes = table.get_attributes(column)
        mapping = self.get_mapping(header)
        if attributes.kind and not mapping:
            kind = "pool_level" if self.has_pool and attributes.kind == "level" else attributes.kind
            variable: Variable | None = Variable(kind, attributes.gauge)
        else:
            variable = self.resolve_header(header)
        if variable is None or (mapping is None and attributes.statistic not in ("", *STAMPS_BY_STATISTIC)):
            return None
        # Under [columns], a canonical name identifies the series, and leaves its unit to the file.
        is_canonical_name = mapping is not None and normalize_text(mapping) == normalize_text(variable.name)
        if attributes.unit and variable.kind in CANONICAL_NAMES and (is_canonical_name or not variable.unit):
            return variable._replace(unit=attributes.unit)
        return variable

    def get_kind(self, table: Table, column: str) -> str:
        """Return the kind of variable in `column`, or ""."""
        variable = self.resolve_column(table, column)
        return variable.kind if variable else ""

    def is_time_series(self, table: Table) -> bool:
        """Return whether `table` has a time column, a series and rows, and is not a rating table."""
        kinds = {self.get_kind(table, column) for column in table.cells} - {""}
        if kinds == {"start", "level", "flow"} or not len(table.cells):
            return False
        return not kinds.isdisjoint(TIME_KINDS) and not kinds.isdisjoint(CANONICAL_NAMES)

    def resolve_table(self, table: Table) -> dict[str, Variable]:
        """Return the variable of each column to be read, with at most one column for each series."""
        variables = {column: variable for column in table.cells if (variable := self.resolve_column(table, column))}
        candidates_by_name: dict[str, dict[str, Variable]] = defaultdict(dict)
        for column, variable in variables.items():
            if variable.kind in (*CANONICAL_NAMES, "event"):
                candidates_by_name[variable.name.lower()][column] = variable
        for name, candidates in candidates_by_name.items():
            preferred_columns = _list_preferred_columns(name, candidates)
            if len(preferred_columns) > 1 and not self.keep_unknown_columns:
                first, second = map(table.get_header, preferred_columns[:2])
                raise InputError(
                    Message("tables.columns_conflict", source=table.name, first=first, second=second, name=name)
                )
            for column in candidates:
                if [column] != preferred_columns:
                    del variables[column]
        _validate_rain_periods(table, variables)
        unknown_columns = [column for column in table.cells if column not in variables]
        if garbled_column := next((column for column in unknown_columns if _GARBLED_LEVEL in column), None):
            header = table.get_header(garbled_column)
            raise InputError(Message("tables.header_garbled", source=table.name, header=header))
        if self.keep_unknown_columns:
            variables |= {column: Variable(OTHER_KIND, column) for column in unknown_columns}
        return variables

    def get_mapping(self, header: str) -> str | None:
        """Return the entry of `header` under `[columns]`, or None."""
        mappings = self.layout.columns.items()
        return next((mapping for name, mapping in mappings if normalize_text(name) == normalize_text(header)), None)

    def _is_known(self, header: str) -> bool:
        return bool(self.resolve_header(header) or VALUE_HEADER.fullmatch(header) or PARAMETER_HEADER.fullmatch(header))

    def _is_number(self, header: str) -> bool:
        if variable := self.resolve_header(header):
            return variable.kind in CANONICAL_NAMES
        return self.keep_unknown_columns or bool(VALUE_HEADER.fullmatch(header))

    def _get_role(self, header: str) -> ColumnRole:
        variable = self.resolve_header(header)
        if variable and variable.kind in TIME_KINDS:
            return "time"
        return "level" if variable and variable.kind in ("level", "pool_level") else ""


def _list_preferred_columns(name: str, candidates: dict[str, Variable]) -> list[str]:
    """Among `candidates` for the series `name`, prefer explicit names, and a flow rate to a depth derived from it."""
    columns = [column for column, variable in candidates.items() if variable.is_explicit] or list(candidates)
    rate_columns = [column for column in columns if not (candidates[column].unit or "").startswith("mm")]
    if name == "flow_m3s" and len(rate_columns) == 1 and candidates[rate_columns[0]].unit:
        return rate_columns
    return columns


def _validate_rain_periods(table: Table, variables: dict[str, Variable]) -> None:
    columns_by_period = {
        variable.period: column
        for column, variable in variables.items()
        if variable.kind == "rain" and not variable.is_explicit
    }
    if len(columns_by_period) > 1:
        first, second, *_ = map(table.get_header, columns_by_period.values())
        raise InputError(Message("tables.rain_periods_differ", source=table.name, first=first, second=second))


def identify_columns(table: Table, resolver: ColumnResolver) -> list[Table]:
    """Set the attributes of columns whose headers name no variable or unit.

    A long table, which has a parameter column or a unit column, is split into one table for each parameter and unit.
    """
    table = _identify_time(_split_clock_range(table), resolver)
    if table.cells.empty or not any(resolver.get_kind(table, column) in TIME_KINDS for column in table.cells):
        return [table]
    value_columns = [column for column in table.cells if VALUE_HEADER.fullmatch(column) and not parse_header(column)]
    series_columns = [column for column in table.cells if resolver.get_kind(table, column) in CANONICAL_NAMES]
    if len(value_columns) > 1:  # such as Value and Mean
        value_columns = [column for column in value_columns if column in series_columns] or value_columns[:1]
    if not value_columns and not series_columns:
        return [_identify_gauges(table, resolver)]
    if not value_columns or set(series_columns) - set(value_columns):
        return list(_split_by_unit(table, series_columns))
    parts = [
        (part, column)
        for parameter_part, column in _split_by_parameter(table, value_columns[0], resolver)
        for part in _split_by_unit(parameter_part, [column])
    ]
    _, first_column = parts[0]
    if first_column == value_columns[0]:  # no parameter column renamed it
        return [_identify_from_captions(part, column, resolver) for part, column in parts]
    if not any(resolver.get_kind(part, column) in CANONICAL_NAMES for part, column in parts):
        names = [part.headers[column] for part, column in parts]
        raise InputError(
            Message("tables.parameters_unknown", source=table.name, parameters=truncate_names(names), first=names[0])
        )
    return [part for part, _ in parts]


def _sample_cells(table: Table, column: str) -> list[str]:
    return list(filter(None, map(format_cell, table.cells[column].iloc[:_SAMPLE_CELL_COUNT])))


def _split_clock_range(table: Table) -> Table:
    """Replace a column of ranges such as 8:00-9:00 with the columns `start` and `end`."""
    for column in filter(_RANGE_HEADER.search, table.cells):
        sample = _sample_cells(table, column)
        if 2 * sum(bool(re.match(_CLOCK_RANGE, normalize_text(cell))) for cell in sample) > len(sample):
            texts = table.normalize_column(column)
            bounds = texts.str.extract(_CLOCK_RANGE).to_numpy(object)
            starts, ends = np.where(pd.isna(bounds), texts.replace("", None).to_numpy()[:, None], bounds).T
            return replace(table, cells=table.cells.drop(columns=column).assign(start=starts, end=ends))
    return table


def _identify_time(table: Table, resolver: ColumnResolver) -> Table:
    """Identify MM as the month or the minute, or else the one column of dates whose header has a word for time."""
    kinds = [resolver.get_kind(table, column) for column in table.cells]
    if "mm" in table.cells and not resolver.is_mapped("mm"):
        if "month" not in kinds and {"year", "day"} <= set(kinds):
            return table.with_attributes("mm", kind="month")
        if "minute" not in kinds and ("hh", "mm") in pairwise(table.cells):
            return table.with_attributes("mm", kind="minute")
    if set(kinds).intersection(TIME_KINDS) - {"day"}:
        return table
    candidates = [
        column
        for column, kind in zip(table.cells, kinds, strict=True)
        if kind == "day" or (not kind and _TIME_WORD.search(column) and not _OTHER_TIME.search(column))
        if _is_date_column(table, column)
    ]
    return table.with_attributes(candidates[0], kind="time") if len(candidates) == 1 else table


def _is_date_column(table: Table, column: str) -> bool:
    sample = _sample_cells(table, column)
    return 2 * sum(bool(DATE_PATTERN.match(cell) or _PACKED_DATE.fullmatch(cell)) for cell in sample) > len(sample)


def _identify_gauges(table: Table, resolver: ColumnResolver) -> Table:
    """Identify columns headed by a bare name as gauges, if the captions name only rain and all have dry rows."""
    if resolver.keep_unknown_columns or find_kinds(table) != ["rain"]:
        return table
    columns = [
        column
        for column in table.cells
        if resolver.resolve_header(column) is None and not _NOT_A_GAUGE_NAME.match(column)
        if table.cells[column].notna().any() and table.is_numeric_column(column)
    ]
    for column in columns:
        dry_fraction = table.normalize_column(column).str.fullmatch(r"[0.,]*").mean()
        if not _GAUGE_NAME.fullmatch(table.get_header(column)) or dry_fraction < _MIN_DRY_FRACTION:
            return table
    if len(columns) < 2:  # a single such header more likely names a quantity
        return table
    title_unit = find_sole_series_unit(table, "rain")
    for column in columns:
        name, header_unit, _ = split_unit(table.get_header(column))
        table = table.with_attributes(column, kind="rain", unit=header_unit or title_unit, gauge=name.strip())
    return table


def _find_parameter_column(table: Table, value_column: str, resolver: ColumnResolver) -> str | None:
    """Return the column whose header says that it lists parameters, or else the one whose cells name series."""
    if parameter_column := next(filter(PARAMETER_HEADER.fullmatch, table.cells), None):
        return parameter_column
    if resolver.is_mapped(value_column):
        return None

    def has_series_names(column: str) -> bool:
        variables = map(resolver.resolve_header, table.normalize_column(column).unique())
        return any(variable and variable.kind in CANONICAL_NAMES for variable in variables)

    candidates = [
        column
        for column in table.cells
        if _TYPE_HEADER.search(column) and resolver.resolve_header(column) is None and has_series_names(column)
    ]
    return candidates[0] if len(candidates) == 1 else None


def _split_by_parameter(table: Table, value_column: str, resolver: ColumnResolver) -> Iterator[tuple[Table, str]]:
    """Yield a table for each value of the parameter column, and the name that `value_column` has in it."""
    parameter_column = _find_parameter_column(table, value_column, resolver)
    has_id_column = "id" in table.cells and resolver.resolve_header("id") is None
    if has_id_column and 2 * table.cells["id"].nunique() <= len(table.cells):  # a row id would not repeat
        table = table.with_attributes("id", kind="station")
    if parameter_column is None:
        yield table, value_column
        return
    groups = _group_rows(table, parameter_column)
    if len(groups) == 1 and (resolver.is_mapped(value_column) or not next(iter(groups))):
        yield table, value_column
        return
    header_unit = _get_value_header_unit(value_column)
    mapped_variable = resolver.resolve_header(value_column)
    for parameter, part in groups.items():
        header = f"{table.headers[parameter_column]} {parameter}" if parameter.isdigit() else parameter
        column = normalize_text(header)
        cells = part.cells.drop(columns=parameter_column).rename(columns={value_column: column})
        part = replace(part, cells=cells, headers={**table.headers, column: header})
        if parameter_column.startswith("grandeur_hydro"):
            legend = _find_legend(_HUBEAU_LEGEND, parameter)
        else:
            legend = _find_legend(table.title, parameter) if parse_header(header) is None else ""
        kinds = ["level"] if parameter == "H" and "Q" in groups and not legend else list_kinds(legend)
        if len(kinds) == 1 and kinds[0] != OTHER_KIND:
            unit = find_sole_series_unit(replace(table, title=legend), kinds[0])
            part = part.with_attributes(column, kind=kinds[0], unit=unit)
        elif header_unit:
            part = part.with_attributes(column, unit=header_unit)
        if mapped_variable and mapped_variable.unit and mapped_variable.kind == resolver.get_kind(part, column):
            part = part.with_attributes(column, unit=mapped_variable.unit)
        yield part, column


def _get_value_header_unit(value_column: str) -> str:
    match = VALUE_HEADER.fullmatch(value_column)
    return (match["unit"] or "") if match else ""


def _find_legend(title: str, code: str) -> str:
    """Return the one clause of `title` that names both `code` and a kind, as in "Water level (m) is PARAM 2"."""
    pattern = re.compile(rf"(?<![\w/.^-]){re.escape(normalize_text(code))}(?![\w/]|\.\d)")
    clauses = [clause for line in title.splitlines() for clause in _CLAUSE_SEPARATOR.split(normalize_text(line))]
    clauses = [part for clause in clauses for part in _split_at_codes(clause)]
    legends = [pattern.sub(" ", clause) for clause in clauses if pattern.search(clause) and list_kinds(clause)]
    return legends[0] if len(legends) == 1 else ""


def _split_at_codes(clause: str) -> list[str]:
    """Split a clause that names several kinds, since the commas between them were parsed as cell separators."""
    codes = list(_LEGEND_CODE.finditer(clause))
    if len(codes) < 2 or len(list_kinds(clause)) < 2:
        return [clause]
    is_code_last = bool(list_kinds(clause[: codes[0].start()]))
    boundaries = [0, *(code.end() if is_code_last else code.start() for code in codes), len(clause)]
    return [clause[start:stop] for start, stop in pairwise(boundaries)]


def _group_rows(table: Table, column: str) -> dict[str, Table]:
    """Split `table` by the text in `column`. A blank cell repeats the text above it."""
    texts = table.normalize_column(column, lower=False)
    texts = texts.mask(texts == "").ffill().bfill().fillna("")
    keys = texts.replace({text: text.removesuffix(".0") for text in texts.unique()}).to_numpy()
    indices_by_key = pd.Series(keys).groupby(keys, sort=False).indices
    return {key: replace(table, cells=table.cells.iloc[indices]) for key, indices in indices_by_key.items()}


def _split_by_unit(table: Table, series_columns: list[str]) -> Iterator[Table]:
    """Give each of `series_columns` the unit in its unit column, and split `table` where that unit changes."""
    columns = list(table.cells)
    for index, unit_column in enumerate(columns):
        match = _UNIT_HEADER.fullmatch(unit_column)
        if not match or not series_columns:
            continue
        named_columns = [column for column in series_columns if match[1] and column.startswith(match[1])]
        left_columns = [column for column in columns[:index] if column in series_columns]
        candidates = named_columns or (series_columns if len(series_columns) == 1 else left_columns)
        groups = _group_rows(table, unit_column)
        # 单位 also means the reporting office.
        if not candidates or (unit_column == "单位" and not any(may_be_unit(unit) or unit == "m" for unit in groups)):
            continue
        for unit, part in groups.items():
            part = replace(part, cells=part.cells.drop(columns=unit_column))
            yield from _split_by_unit(part.with_attributes(candidates[-1], unit=unit), series_columns)
        return
    yield table


def _identify_from_captions(table: Table, column: str, resolver: ColumnResolver) -> Table:
    """Take the kind and the unit of a column such as Value from the captions of `table`."""
    kinds = [resolver.get_kind(table, column)] if resolver.is_mapped(column) else find_kinds(table)
    if kinds in ([OTHER_KIND], ["unused"]) or (len(kinds) != 1 and resolver.keep_unknown_columns):
        return table
    header = table.get_header(column)
    if not kinds:
        raise InputError(Message("tables.variable_unnamed", source=table.name, header=header))
    if len(kinds) > 1:
        raise InputError(Message("tables.variable_ambiguous", source=table.name, header=header, kinds=kinds))
    unit = table.get_attributes(column).unit or _get_value_header_unit(column) or find_sole_series_unit(table, kinds[0])
    return replace(table, attributes={**table.attributes, column: ColumnAttributes(kinds[0], unit)})
