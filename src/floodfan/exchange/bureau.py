"""Writes a forecast to the bureau database: its median, pool and status to SL 323's tables, and its quantiles."""

import math
import os
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sql

from floodfan.domain.basin_config import DatabaseConfig
from floodfan.exchange.exported_forecast import ExportedForecast
from floodfan.exchange.regulated_forecast import RegulatedForecast
from floodfan.io.formats.database import (
    BEIJING_UTC_OFFSET_H,
    BEIJING_ZONE,
    TIME_TYPE,
    DatabaseCatalog,
    bind_value,
    describe_error,
    get_bind_type,
    localize_time,
    open_database,
)
from floodfan.reports.summaries.verdict import ForecastStatus
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, render_all

_MEDIAN_TABLE = "ST_FORECAST_F"
_REGULATED_TABLE = "ST_REGLAT_F"
_COMMENT_TABLE = "ST_FORECASTC_F"
_QUANTILE_TABLE = "FLOODFAN_QUANTILES"
_HISTORY_TABLE = "FLOODFAN_QUANTILES_HISTORY"  # superseded rows of a quantile table whose key lacks IYMDH
_DECIMAL_COUNT = 3  # of the standard's Z and Q
_SINGLE_PRECISION = 1e-7
_COMMENT_LENGTH = 200  # of the standard's COMMENTS
_ELLIPSIS = "..."
_CHARACTER_LENGTH_DIALECTS = "postgresql", "mysql", "mariadb", "sqlite"  # others may count a length in bytes
_COLUMN_TYPES: dict[str, Any] = {
    "STCD": sql.Unicode(32),
    "UNITNAME": sql.Unicode(64),
    "PLCD": sql.Unicode(64),
    "FYMDH": TIME_TYPE,
    "YMDH": TIME_TYPE,
    "PCT": sql.Double(),
    "IYMDH": TIME_TYPE,
    "Z": sql.Double(),
    "Q": sql.Double(),
    "RAIN": sql.Unicode(200),
    "STATUS": sql.Unicode(16),
    "WARNING_CODES": sql.Unicode(400),
    "WARNINGS": sql.Unicode(2000),
}
_SENDER_OPTIONS = {"STCD": "--station", "UNITNAME": "--office", "PLCD": "--plan"}
_ISSUE_KEY = *_SENDER_OPTIONS, "FYMDH", "IYMDH"
_QUANTILE_KEY = *_ISSUE_KEY, "YMDH", "PCT"
_STATUS_COLUMNS = "STATUS", "WARNING_CODES", "WARNINGS"

type _Row = dict[str, Any]


class Sender(NamedTuple):
    """With the basis time, these identify a forecast."""

    station: str  # STCD
    office: str  # UNITNAME
    plan: str  # PLCD


class DatabaseExport(NamedTuple):
    """What one station sends to its database: a forecast, a regulated forecast, or both as one issue."""

    name: str
    database: DatabaseConfig
    sender: Sender
    forecast: ExportedForecast | None
    regulated: RegulatedForecast | None
    reference: str = ""  # such as a bulletin's number, for the comment on a `forecast`


class _Issue(NamedTuple):
    """The dicts are by standard table name."""

    catalog: DatabaseCatalog
    key: _Row
    subject: Message
    tables: dict[str, sql.Table]
    new_rows: dict[str, list[_Row]]
    latest_rows: dict[str, list[_Row]]

    @property
    def is_repeat(self) -> bool:
        return all(
            _is_repeat(name, table, self.latest_rows[name], self.new_rows[name]) for name, table in self.tables.items()
        )

    def list_replaced_tables(self) -> list[str]:
        tables = self.tables.items()
        return [name for name, table in tables if self.latest_rows[name] and _holds_one_issue(self.catalog, table)]


def write_to_databases(exports: Sequence[DatabaseExport], directory: Path) -> list[Message]:
    """Add each of `exports` as a new issue for its sender and basis time, unless it equals the latest one.

    Each database has one transaction, and none is committed before all rows are inserted. Return a note on each table
    that could not be written, and then the outcomes. A relative path of a SQLite file starts at `directory`.
    """
    _validate_exports(exports, directory)
    notes: list[Message] = []
    with ExitStack() as stack:
        connections: dict[str, sql.Connection] = {}
        catalogs: dict[object, DatabaseCatalog] = {}
        issues = []
        # A schema change commits, so every table is prepared before the first row is inserted.
        for export in exports:
            url = export.database.url
            names = export.database.names
            address = _normalize_address(url, directory)
            catalog_key = address, frozenset(names.items())
            with _locate_errors(export.name, len(exports)):
                if address not in connections:
                    catalogs[catalog_key] = stack.enter_context(open_database(url, names, directory, writable=True))
                    connections[address] = catalogs[catalog_key].connection
                elif catalog_key not in catalogs:
                    catalogs[catalog_key] = DatabaseCatalog(connections[address], names)
                issues.append(_prepare_issue(catalogs[catalog_key], export, notes))
        for catalog in catalogs.values():
            catalog.clear_cache()  # another catalog of the same database may have created a table
        issue_time = _choose_issue_time(issues)
        outcomes = [outcome for issue in issues for outcome in _write_issue(issue, issue_time)]
    return [*{str(note): note for note in notes}.values(), *outcomes]


def _locate_errors(station: str, station_count: int) -> AbstractContextManager[None]:
    if station_count == 1:
        return nullcontext()
    from floodfan.domain.river_system import locate_errors  # it imports the model, which is slow

    return locate_errors(station)


def _validate_exports(exports: Sequence[DatabaseExport], directory: Path) -> None:
    names_by_code: dict[tuple[str, str], str] = {}
    for export in exports:
        if export.forecast and 50 not in export.forecast.percents.values():
            raise InputError(Message("database.median_missing", table=_MEDIAN_TABLE))
        code = export.sender.station
        first = names_by_code.setdefault((_normalize_address(export.database.url, directory), code), export.name)
        if first != export.name:
            raise InputError(Message("exchange.code_repeated", first=first, second=export.name, station_code=code))


def _normalize_address(url: str, directory: Path) -> str:
    """Return one text for all paths of a SQLite file, which two connections cannot write to at once."""
    return url if "://" in url else os.path.normcase((directory / url).resolve())


def _prepare_issue(catalog: DatabaseCatalog, export: DatabaseExport, notes: list[Message]) -> _Issue:
    """Create or alter the tables that `export` needs, and append to `notes` on those that cannot be written."""
    sender = export.sender
    forecast = export.forecast and export.forecast.convert_zone(BEIJING_UTC_OFFSET_H)
    regulated = export.regulated and export.regulated.convert_zone(BEIJING_UTC_OFFSET_H)
    own_notes: list[Message] = []
    if forecast:
        key = _build_key(sender, forecast.basis_time)
        subject = Message("database.forecast", basin=export.name, station=sender.station, plan=sender.plan)
        tables, new_rows = _prepare_forecast_rows(catalog, key, forecast, regulated, own_notes)
        new_rows |= _build_comment_rows(forecast.status, tables, catalog.connection.dialect, export.reference)
    else:
        assert regulated
        key = _build_key(sender, regulated.basis_time)
        subject = Message("pool.regulated_forecast", name=export.name, station=sender.station, plan=sender.plan)
        tables, new_rows = _prepare_regulated_rows(catalog, key, regulated, own_notes)
    notes += own_notes
    latest_rows = {name: _read_latest_issue(catalog.connection, table, key) for name, table in tables.items()}
    issue = _Issue(catalog, key, subject, tables, new_rows, latest_rows)
    if not issue.is_repeat and _QUANTILE_TABLE in issue.list_replaced_tables():
        _prepare_quantile_table(catalog, _HISTORY_TABLE)
    return issue


def _prepare_forecast_rows(
    catalog: DatabaseCatalog,
    key: _Row,
    forecast: ExportedForecast,
    regulated: RegulatedForecast | None,
    notes: list[Message],
) -> tuple[dict[str, sql.Table], dict[str, list[_Row]]]:
    """Return the tables to write to, and the rows for each."""
    regulated_tables = {}
    if regulated and catalog.is_expected(_REGULATED_TABLE):
        regulated_tables[_REGULATED_TABLE] = _get_regulated_table(catalog, key)
    tables = _prepare_tables(catalog, key, notes) | regulated_tables
    can_store_status = _COMMENT_TABLE in tables or "STATUS" in tables[_QUANTILE_TABLE].c
    if forecast.status.value != "ok" and not can_store_status:
        comment_note, quantile_note = notes
        raise InputError(
            Message(
                "database.status_not_storable",
                status=forecast.status.value,
                comment_note=comment_note,
                quantile_note=quantile_note,
            )
        )
    new_rows = _build_rows(forecast, tables, catalog.connection.dialect)
    if regulated and regulated_tables:
        new_rows[_REGULATED_TABLE] = regulated.build_database_rows()
    elif regulated:
        notes.append(Message("pool.regulated_table_missing", table=_REGULATED_TABLE))
    return tables, new_rows


def _prepare_regulated_rows(
    catalog: DatabaseCatalog, key: _Row, regulated: RegulatedForecast, notes: list[Message]
) -> tuple[dict[str, sql.Table], dict[str, list[_Row]]]:
    """Like `_prepare_forecast_rows`, for a regulated forecast alone. Only the table of comments can take its status."""
    tables = {_REGULATED_TABLE: _get_regulated_table(catalog, key), **_find_comment_table(catalog, key, notes)}
    if regulated.status.value != "ok" and _COMMENT_TABLE not in tables:
        raise InputError(Message("pool.status_not_storable", status=regulated.status.value, table=_COMMENT_TABLE))
    new_rows = {_REGULATED_TABLE: regulated.build_database_rows()}
    return tables, new_rows | _build_comment_rows(regulated.status, tables, catalog.connection.dialect)


def _build_key(sender: Sender, basis_time: pd.Timestamp) -> _Row:
    return dict(zip(_SENDER_OPTIONS, sender, strict=True)) | {"FYMDH": basis_time.to_pydatetime()}


def _choose_issue_time(issues: Sequence[_Issue]) -> datetime:
    """Return the IYMDH of all `issues`: the current time, or a later one than any that they supersede."""
    now = datetime.now(BEIJING_ZONE).replace(tzinfo=None, microsecond=0)
    latest_times = (rows[0]["IYMDH"] for issue in issues for rows in issue.latest_rows.values() if rows)
    return max([now, *(time + timedelta(seconds=1) for time in latest_times)])


def _write_issue(issue: _Issue, issue_time: datetime) -> list[Message]:
    """Insert the new rows unless they repeat the latest issue, and return the outcome for each table of values."""
    catalog, key, subject, tables, new_rows, latest_rows = issue
    names = [name for name in (_MEDIAN_TABLE, _REGULATED_TABLE) if name in tables]
    if issue.is_repeat:
        return [Message("database.forecast_unchanged", forecast=subject, table=name) for name in names]
    connection = catalog.connection
    replaced_names = issue.list_replaced_tables()
    if _QUANTILE_TABLE in replaced_names:
        _insert_rows(connection, _prepare_quantile_table(catalog, _HISTORY_TABLE), latest_rows[_QUANTILE_TABLE])
    for name, table in tables.items():
        if name in replaced_names:
            connection.execute(table.delete().where(build_key_filter(table, key, connection.dialect)))
        _insert_rows(connection, table, [row | key | {"IYMDH": issue_time} for row in new_rows[name]])
    return [Message("database.forecast_written", forecast=subject, table=name) for name in names]


def _prepare_tables(catalog: DatabaseCatalog, key: _Row, notes: list[Message]) -> dict[str, sql.Table]:
    """Return the tables to write to, by their standard names. Schema changes are committed, as some servers require."""
    tables = {_MEDIAN_TABLE: catalog.get_table(_MEDIAN_TABLE, [*_ISSUE_KEY, "YMDH", "Z", "Q"])}
    _validate_lengths(tables[_MEDIAN_TABLE], key)
    tables |= _find_comment_table(catalog, key, notes)
    quantile_table = _prepare_quantile_table(catalog, _QUANTILE_TABLE)
    _validate_lengths(quantile_table, key)
    if missing_columns := [column for column in _STATUS_COLUMNS if column not in quantile_table.c]:
        _add_columns(catalog, quantile_table, missing_columns, notes)
        quantile_table = _prepare_quantile_table(catalog, _QUANTILE_TABLE)
    return tables | {_QUANTILE_TABLE: quantile_table}


def _find_comment_table(catalog: DatabaseCatalog, key: _Row, notes: list[Message]) -> dict[str, sql.Table]:
    if not catalog.is_expected(_COMMENT_TABLE):
        notes.append(Message("database.comment_table_missing", table=_COMMENT_TABLE))
        return {}
    table = catalog.get_table(_COMMENT_TABLE, [*_ISSUE_KEY, "COMMENTS"])
    _validate_lengths(table, key)
    return {_COMMENT_TABLE: table}


def _get_regulated_table(catalog: DatabaseCatalog, key: _Row) -> sql.Table:
    table = catalog.get_table(_REGULATED_TABLE, [*_ISSUE_KEY, "YMDH", "Z", "W", "OTQ"])
    _validate_lengths(table, key)
    return table


def _add_columns(catalog: DatabaseCatalog, table: sql.Table, columns: list[str], notes: list[Message]) -> None:
    """If the server refuses, append a note instead."""
    connection = catalog.connection
    try:
        for column in columns:
            connection.exec_driver_sql(build_add_column(table, _build_column(catalog, column), connection.dialect))
        connection.commit()
    except sql.exc.DBAPIError as error:
        connection.rollback()
        notes.append(Message("database.alter_failed", columns=columns, table=table.name, cause=describe_error(error)))
    catalog.clear_cache()


def _prepare_quantile_table(catalog: DatabaseCatalog, name: str) -> sql.Table:
    """Create the table if it is absent, in lower case, which needs no quotes on any server."""
    if catalog.find_relation(name) is None:
        schema, local_name = catalog.split_name(name)
        columns = (_build_column(catalog, column) for column in _COLUMN_TYPES)
        try:
            sql.Table(local_name.lower(), sql.MetaData(), *columns, schema=schema).create(catalog.connection)
        except sql.exc.DBAPIError as error:
            raise InputError(Message("database.create_failed", table=local_name, cause=describe_error(error))) from None
        catalog.connection.commit()
        catalog.clear_cache()
    return catalog.get_table(name, [*_QUANTILE_KEY, "Z", "Q", "RAIN"], _STATUS_COLUMNS)


def _build_column(catalog: DatabaseCatalog, key: str) -> sql.Column[Any]:
    return sql.Column(catalog.get_local_name(key).lower(), _COLUMN_TYPES[key], primary_key=key in _QUANTILE_KEY)


def build_add_column(table: sql.Table, column: sql.Column[Any], dialect: sql.Dialect) -> str:
    """Return the statement, for which SQLAlchemy has no construct. Oracle and SQL Server take no keyword COLUMN."""
    preparer = dialect.identifier_preparer
    return (
        f"ALTER TABLE {preparer.format_table(table)} ADD {preparer.quote(column.name)} {column.type.compile(dialect)}"
    )


def _validate_lengths(table: sql.Table, key: _Row) -> None:
    """SQLite ignores a declared length, and MySQL may truncate, which would merge two senders."""
    for column, option in _SENDER_OPTIONS.items():
        max_length = getattr(table.c[column].type, "length", None)
        if max_length and len(key[column]) > max_length:
            raise InputError(
                Message(
                    "database.option_too_long",
                    option=option,
                    value=key[column],
                    length=len(key[column]),
                    column=column,
                    table=table.name,
                    max_length=max_length,
                )
            )


def _build_rows(
    forecast: ExportedForecast, tables: dict[str, sql.Table], dialect: sql.Dialect
) -> dict[str, list[_Row]]:
    """Return the rows of the quantiles and of the median, without the columns that identify the issue."""
    columns = tables[_QUANTILE_TABLE].c
    texts = {
        name: truncate_text(text, columns[name], dialect)
        for name, text in zip(_STATUS_COLUMNS, _render_status(forecast.status), strict=True)
        if name in columns
    }
    texts["RAIN"] = f"{forecast.describe_rain()}"
    level_m = forecast.level_m
    quantile_rows = [
        {
            "YMDH": time.to_pydatetime(),
            "PCT": percent,
            "Z": None if level_m is None else round(float(level_m.at[time, column]), _DECIMAL_COUNT),
            "Q": round(float(forecast.flow_m3s.at[time, column]), _DECIMAL_COUNT),
            **texts,
        }
        for time in forecast.flow_m3s.index
        for column, percent in sorted(forecast.percents.items(), key=lambda item: item[1])
    ]
    return {_QUANTILE_TABLE: quantile_rows, _MEDIAN_TABLE: [row for row in quantile_rows if row["PCT"] == 50]}


def _render_status(status: ForecastStatus) -> tuple[str, str, str]:
    """Return the texts of `_STATUS_COLUMNS`."""
    return status.value, " ".join(status.codes), " ".join(render_all(warning.message for warning in status.warnings))


def _build_comment_rows(
    status: ForecastStatus, tables: dict[str, sql.Table], dialect: sql.Dialect, reference: str = ""
) -> dict[str, list[_Row]]:
    if _COMMENT_TABLE not in tables:
        return {}
    value, codes, warnings = _render_status(status)
    comment = " ".join(filter(None, [value, codes and f"[{codes}]", reference, warnings]))
    return {_COMMENT_TABLE: [{"COMMENTS": truncate_text(comment, tables[_COMMENT_TABLE].c.COMMENTS, dialect)}]}


def truncate_text(text: str, column: sql.Column[Any], dialect: sql.Dialect) -> str | None:
    """Truncate `text` to the length of `column`. Empty text is NULL, as Oracle stores it."""
    is_unreflected = isinstance(column.type, sql.types.NullType)
    max_length = _COMMENT_LENGTH if is_unreflected else getattr(column.type, "length", None)
    # UTF-32 makes the byte count proportional to the character count.
    encoding, unit_size = ("utf-32-le", 4) if dialect.name in _CHARACTER_LENGTH_DIALECTS else ("utf-8", 1)
    encoded = text.encode(encoding)
    if max_length and len(encoded) > max_length * unit_size:
        return encoded[: (max_length - len(_ELLIPSIS)) * unit_size].decode(encoding, "ignore") + _ELLIPSIS
    return text or None


def build_key_filter(table: sql.Table, key: _Row, dialect: sql.Dialect) -> sql.ColumnElement[bool]:
    """Return the condition that each column named in `key` has its value."""
    return sql.and_(*(table.c[name] == bind_value(table.c[name], value, dialect) for name, value in key.items()))


def _read_latest_issue(connection: sql.Connection, table: sql.Table, key: _Row) -> list[_Row]:
    """Return the rows for `key` that have the latest IYMDH, in order of valid time and percent."""
    matches_key = build_key_filter(table, key, connection.dialect)
    latest_time = sql.select(sql.func.max(table.c.IYMDH)).where(matches_key).correlate(None).scalar_subquery()
    columns = (
        sql.type_coerce(column, TIME_TYPE if name.endswith("YMDH") else sql.types.NULLTYPE)
        for name, column in table.c.items()
    )
    query = sql.select(*columns).where(matches_key, latest_time == table.c.IYMDH)
    query = query.order_by(*(table.c[name] for name in ("YMDH", "PCT") if name in table.c))
    return [dict(zip(table.c.keys(), map(_normalize_value, row), strict=True)) for row in connection.execute(query)]


def _normalize_value(value: object) -> object:
    match value:
        case Decimal():
            return float(value)
        case str():
            return value.rstrip(" ")
        case datetime() if value.tzinfo:
            return value.astimezone(BEIJING_ZONE).replace(tzinfo=None)
    return value


def _is_repeat(name: str, table: sql.Table, stored_rows: Collection[_Row], new_rows: Collection[_Row]) -> bool:
    """The bureau's own columns may round, so the medians are compared in the quantile table."""
    if len(stored_rows) != len(new_rows):
        return False
    return name == _MEDIAN_TABLE or all(
        _is_same_value(stored[key], value, table.c[key])
        for stored, new in zip(stored_rows, new_rows, strict=True)
        for key, value in new.items()
    )


def _is_same_value(stored: object, new: object, column: sql.Column[Any]) -> bool:
    """Allow for a `column` that has fewer decimals, or single precision."""
    if isinstance(stored, int | float) and isinstance(new, float):
        scale = getattr(column.type, "scale", None)
        tolerance = 0 if scale is None or scale < 0 else 0.501 * 10**-scale
        return math.isclose(stored, new, rel_tol=_SINGLE_PRECISION, abs_tol=tolerance)
    return stored == new


def _holds_one_issue(catalog: DatabaseCatalog, table: sql.Table) -> bool:
    """Return whether the primary key lacks IYMDH, so that a new issue must replace the earlier one."""
    primary_key = catalog.get_primary_key(table)
    return bool(primary_key) and table.c.IYMDH.name not in primary_key


def _insert_rows(connection: sql.Connection, table: sql.Table, rows: list[_Row]) -> None:
    names = [name for name in table.c.keys() if name in rows[0]]  # noqa: SIM118
    types = {name: get_bind_type(table.c[name], type(rows[0][name]), connection.dialect) for name in names}
    statement = table.insert().values({name: sql.bindparam(name, type_=types[name]) for name in names})
    connection.execute(statement, [{name: localize_time(table.c[name], row[name]) for name in names} for row in rows])
