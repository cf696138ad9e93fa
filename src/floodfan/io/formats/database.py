"""Connections to a SQL database, and table lookup by standard names. No message contains the password."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd
import sqlalchemy as sql
from sqlalchemy.dialects import sqlite
from sqlalchemy.types import TypeEngine

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.sqlite_uri import build_sqlite_uri

PASSWORD_VARIABLE = "FLOODFAN_DB_PASSWORD"
MAX_ROW_COUNT = 20_000_000
BEIJING_UTC_OFFSET_H = 8
BEIJING_ZONE = timezone(timedelta(hours=BEIJING_UTC_OFFSET_H))
TIME_TYPE = sql.DateTime().with_variant(sqlite.DATETIME(truncate_microseconds=True), "sqlite")
# Oracle ignores the padding of a CHAR column only if the parameter is a CHAR too.
_TEXT_TYPE = sql.Unicode().with_variant(sql.CHAR(), "oracle")
_CONNECT_TIMEOUT_S = 15
_MAX_CAUSE_LENGTH = 300


class Relation(NamedTuple):
    """A table, view, materialized view or synonym, with the database's own spelling of each name."""

    schema: str | None
    name: str
    column_types: dict[str, TypeEngine[Any]]  # NullType where the catalog does not give one


class DatabaseCatalog:
    """The tables of a connection, by their standard names in any letter case. `names` maps those to local names.

    A failed lookup rolls the transaction back, so find every table before modifying one.
    """

    def __init__(self, connection: sql.Connection, names: Mapping[str, str]) -> None:
        self.connection = connection
        self._inspector = sql.inspect(connection)
        self._names = {standard.upper(): name for standard, name in names.items()}
        self._relations: dict[str, Relation | None] = {}

    def get_local_name(self, standard_name: str) -> str:
        """Return the name that this database has for a table or a column."""
        return self._names.get(standard_name, standard_name)

    def find_relation(self, table: str) -> Relation | None:
        """Return None if `table` is absent. If `names` omits it, the schemas in `names` are searched too."""
        if table not in self._relations:
            schema, name = self.split_name(table)
            schemas = [schema]
            if table not in self._names:
                schemas += [self.split_name(other)[0] for other in self._names]
            relations = (self._reflect(schema, name) or self._probe(schema, name) for schema in dict.fromkeys(schemas))
            self._relations[table] = next(filter(None, relations), None)
        return self._relations[table]

    def is_expected(self, table: str) -> bool:
        """Return whether an optional `table` exists or is listed in `names`, in which case it must exist."""
        return table in self._names or self.find_relation(table) is not None

    def split_name(self, table: str) -> tuple[str | None, str]:
        """Return the schema, if `names` gives one, and the local name of `table`."""
        schema, _, name = self.get_local_name(table).rpartition(".")
        if not schema:
            return None, name
        spellings = _index_by_upper_case(self._inspector.get_schema_names())
        return spellings.get(schema.upper(), schema), name

    def clear_cache(self) -> None:
        """Call this after a schema change."""
        self._inspector.clear_cache()
        self._relations.clear()

    def get_table(self, table: str, required: Sequence[str], optional: Sequence[str] = ()) -> sql.Table:
        """Return `table` with the `required` columns and the `optional` ones that it has, keyed by standard names."""
        if (relation := self.find_relation(table)) is None:
            raise InputError(Message("database.table_missing", table=self.get_local_name(table).upper()))
        spellings = _index_by_upper_case(relation.column_types)
        names = {key: spellings.get(self.get_local_name(key).upper()) for key in (*required, *optional)}
        if missing := [self.get_local_name(key) for key in required if names[key] is None]:
            raise InputError(Message("database.column_missing", table=relation.name, columns=missing))
        columns = (sql.Column(name, relation.column_types[name], key=key) for key, name in names.items() if name)
        return sql.Table(relation.name, sql.MetaData(), *columns, schema=relation.schema)

    def get_primary_key(self, table: sql.Table) -> list[str]:
        """Return the local names of the key columns. A view or a synonym has none."""
        with suppress(sql.exc.NoSuchTableError):
            return self._inspector.get_pk_constraint(table.name, table.schema)["constrained_columns"]
        return []

    def read_rows(
        self,
        table: str,
        stations: Sequence[str],
        required: Sequence[str],
        optional: Sequence[str],
        since: datetime | None = None,
    ) -> pd.DataFrame:
        """Return STCD and the other columns for `stations`, by standard names. An absent `optional` column is NaN.

        The server applies `since`, in Beijing time, only if it stores TM as a time.
        """
        source = self.get_table(table, ["STCD", *required], optional)
        query = build_query(source, stations, since, self.connection.dialect)
        rows = self.connection.execute(query.limit(MAX_ROW_COUNT + 1)).all()
        if len(rows) > MAX_ROW_COUNT:
            raise InputError(Message("database.too_many_rows", table=source.name, max_row_count=MAX_ROW_COUNT))
        # pandas converts plain tuples many times as fast as SQLAlchemy's rows.
        frame = pd.DataFrame.from_records(list(map(tuple, rows)), columns=source.c.keys(), coerce_float=True)
        return frame.assign(STCD=frame.STCD.astype(str).str.strip()).reindex(columns=["STCD", *required, *optional])

    def has_station(self, table: str, station: str) -> bool:
        """Return whether `table` has any row for `station`."""
        query = build_query(self.get_table(table, ["STCD"]), [station], None, self.connection.dialect)
        return self.connection.execute(query.limit(1)).first() is not None

    def _reflect(self, schema: str | None, name: str) -> Relation | None:
        names = self._inspector.get_table_names(schema) + self._inspector.get_view_names(schema)
        with suppress(NotImplementedError):
            names += self._inspector.get_materialized_view_names(schema)
        spelling = _index_by_upper_case(names).get(name.upper())
        if spelling is None:
            return None
        columns = self._inspector.get_columns(spelling, schema)
        return Relation(schema, spelling, {column["name"]: column["type"] for column in columns})

    def _probe(self, schema: str | None, name: str) -> Relation | None:
        """Let the server resolve a name that its catalog does not list, such as a synonym."""
        name = name.lower()  # SQLAlchemy leaves it unquoted, so the server folds its case
        query = sql.select(sql.text("*")).select_from(sql.table(name, schema=schema)).where(sql.false())
        try:
            with self.connection.execute(query) as result:
                return Relation(schema, name, dict.fromkeys(result.keys(), sql.types.NULLTYPE))
        except sql.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            self.connection.rollback()
            return None


def bind_value(column: sql.Column[Any], value: object, dialect: sql.Dialect) -> sql.BindParameter[Any]:
    """Return `value` as a parameter of the type of `column`."""
    return sql.literal(localize_time(column, value), get_bind_type(column, type(value), dialect))


def get_bind_type(column: sql.Column[Any], value_type: type, dialect: sql.Dialect) -> TypeEngine[Any]:
    """Return the reflected type of `column`, unless it is unknown or, as on SQLite, says nothing of the storage."""
    if issubclass(value_type, datetime):
        return column.type if _stores_times(column, dialect) else TIME_TYPE
    if issubclass(value_type, str) and isinstance(column.type, sql.types.NullType):
        return _TEXT_TYPE
    return column.type


def localize_time(column: sql.Column[Any], value: object) -> object:
    """Attach Beijing's zone to a time for a `column` that has a zone. The server would assume that of the session."""
    has_zone = isinstance(column.type, sql.DateTime) and column.type.timezone
    return value.replace(tzinfo=BEIJING_ZONE) if has_zone and isinstance(value, datetime) else value


def _stores_times(column: sql.Column[Any], dialect: sql.Dialect) -> bool:
    return isinstance(column.type, sql.DateTime) and dialect.name != "sqlite"


def build_query(
    table: sql.Table, stations: Sequence[str], since: datetime | None, dialect: sql.Dialect
) -> sql.Select[*tuple[Any, ...]]:
    """Select every column of `table` for `stations`. The results are the driver's values, unconverted."""
    station_column = table.c.STCD
    codes = sql.func.trim(station_column) if dialect.name == "sqlite" else station_column  # SQLite compares padding
    query = sql.select(*(sql.type_coerce(column, sql.types.NULLTYPE) for column in table.c))
    query = query.where(codes.in_([bind_value(station_column, station, dialect) for station in stations]))
    if since and dialect.name != "sqlite" and not isinstance(table.c.TM.type, sql.String):  # text may not sort
        query = query.where(bind_value(table.c.TM, since, dialect) <= table.c.TM)
    return query


@contextmanager
def open_database(
    address: str, names: Mapping[str, str], directory: Path, *, writable: bool = False
) -> Iterator[DatabaseCatalog]:
    """Connect to `address`, which is a SQLAlchemy URL or the path of a SQLite file relative to `directory`.

    The last transaction is committed only if `writable` is set and the block raises no exception.
    """
    remedy = Message("database.check_url")
    try:
        engine = _create_engine(address, directory, writable)
        is_sqlite = engine.dialect.name == "sqlite"
        if not is_sqlite:
            remedy = Message("database.check_url_and_password", variable=PASSWORD_VARIABLE)
        with engine.connect() as connection:
            remedy = Message("database.check_file") if is_sqlite else Message("database.check_privileges")
            yield DatabaseCatalog(connection, names)
            if writable:
                connection.commit()
    except ImportError as error:
        raise InputError(Message("database.driver_missing", driver=error.name)) from None
    except sql.exc.SQLAlchemyError as error:
        # From None, because the driver's exception may contain the password.
        if writable:
            raise InputError(Message("database.write_failed", cause=describe_error(error), remedy=remedy)) from None
        raise InputError(Message("database.read_failed", cause=describe_error(error), remedy=remedy)) from None


def describe_error(error: sql.exc.SQLAlchemyError) -> Message:
    """Return the first line of the driver's message, with the password masked."""
    cause = str(getattr(error, "orig", None) or error)
    if password := os.environ.get(PASSWORD_VARIABLE):
        cause = cause.replace(password, "***").replace(quote(password, safe=""), "***")
    return Message.from_text(cause.strip().partition("\n")[0][:_MAX_CAUSE_LENGTH])


def _create_engine(address: str, directory: Path, writable: bool) -> sql.Engine:
    # An address with @ or = may contain a password, so it must not be quoted in a message as a missing file.
    may_have_password = "@" in address or "=" in address
    if "://" not in address and (not may_have_password or (directory / address).is_file()):
        return _create_sqlite_engine(directory / address, writable)
    try:
        url = sql.make_url(address)
    except sql.exc.ArgumentError, ValueError:
        raise InputError(Message("database.url_invalid")) from None
    if url.password or any(word in str(url.query).lower() for word in ("passw", "pwd")):
        raise InputError(Message("database.password_in_url", variable=PASSWORD_VARIABLE))
    if url.get_backend_name() == "sqlite":
        return _create_sqlite_engine(directory / (url.database or ""), writable)
    needs_timeout = url.get_backend_name() in ("mysql", "mariadb", "postgresql") and "connect_timeout" not in url.query
    options: dict[str, Any] = {"connect_timeout": _CONNECT_TIMEOUT_S} if needs_timeout else {}
    url = url.set(password=os.environ.get(PASSWORD_VARIABLE))
    return sql.create_engine(url, poolclass=sql.NullPool, connect_args=options)


def _create_sqlite_engine(path: Path, writable: bool) -> sql.Engine:
    if not path.is_file():
        raise InputError(Message("database.sqlite_file_missing", path=path))
    uri = build_sqlite_uri(path.resolve(), "rw" if writable else "ro")
    return sql.create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True), poolclass=sql.NullPool)


def _index_by_upper_case(names: Iterable[str]) -> dict[str, str]:
    return {name.upper(): name for name in names}
