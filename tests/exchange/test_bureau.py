"""On SQLite, and on any server that FLOODFAN_TEST_DATABASE names. Statements for other servers are only compiled."""

import json
import os
import traceback
from datetime import datetime

import pytest
import sqlalchemy as sql
from assertions import raises_input_error
from sqlalchemy.dialects import mssql, oracle

from floodfan import export, route
from floodfan.exchange import bureau as bureau_module
from floodfan.io.formats.database import TIME_TYPE
from floodfan.utils.messages import Message

SERVER_URL = os.environ.get("FLOODFAN_TEST_DATABASE")
PASSWORD_VARIABLE = "FLOODFAN_DB_PASSWORD"
NO_CAUTIONS = {"headline": "", "cautions": []}
ON_POSTGRESQL = pytest.mark.skipif(not (SERVER_URL or "").startswith("postgresql"), reason="no PostgreSQL server")


def build_key_columns(time_type, *, keyed_by_issue_time=True):
    return (
        *(sql.Column(name, sql.CHAR(size), primary_key=True) for name, size in (("STCD", 8), ("plcd", 20))),
        sql.Column("UNITNAME", sql.CHAR(30), primary_key=True),
        sql.Column("FYMDH", time_type, primary_key=True),
        sql.Column("IYMDH", time_type, primary_key=keyed_by_issue_time),
    )


class BureauDatabase:
    def __init__(self, engine, config_path):
        self.engine = engine
        self.config_path = config_path
        self.metadata = sql.MetaData()

    def create_tables(self, time_type=TIME_TYPE, **key_options):
        self.metadata.drop_all(self.engine)
        self.metadata = sql.MetaData()
        self.medians = sql.Table(
            "Forecasts",
            self.metadata,
            *build_key_columns(time_type, **key_options),
            sql.Column("YMDH", time_type, primary_key=True),
            sql.Column("Z", sql.Numeric(7, 2, asdecimal=False)),
            sql.Column("Q", sql.Numeric(9, 3, asdecimal=False)),
            sql.CheckConstraint(sql.column("Q") < 1000),
        )
        self.comments = sql.Table(
            "ST_FORECASTC_F",
            self.metadata,
            *build_key_columns(time_type, **key_options),
            sql.Column("WNSTATUS", sql.CHAR(1)),
            sql.Column("COMMENTS", sql.String(200)),
        )
        self.regulated = sql.Table(
            "ST_REGLAT_F",
            self.metadata,
            *build_key_columns(time_type, **key_options),
            sql.Column("YMDH", time_type, primary_key=True),
            *(sql.Column(name, sql.Numeric(9, 3, asdecimal=False)) for name in ("Z", "W", "OTQ")),
            sql.CheckConstraint(sql.column("OTQ") < 1000),
        )
        self.metadata.create_all(self.engine)

    def create_version_0_1_quantiles(self):
        """With no status columns and no IYMDH in its key, and one row for the basis time of `write_forecast`."""
        table = sql.Table(
            "floodfan_quantiles",
            sql.MetaData(),
            *(sql.Column(name, sql.Unicode(64), primary_key=True) for name in ("stcd", "unitname", "plcd")),
            *(sql.Column(name, TIME_TYPE, primary_key=True) for name in ("fymdh", "ymdh")),
            sql.Column("pct", sql.Double, primary_key=True),
            sql.Column("iymdh", TIME_TYPE),
            *(sql.Column(name, sql.Double) for name in ("z", "q")),
            sql.Column("rain", sql.Unicode(200)),
        )
        table.create(self.engine)
        times = datetime(2020, 7, 1, 8), datetime(2020, 7, 1, 11)
        row = "007", "floodfan", "floodfan-none", *times, 50, datetime(2020, 7, 1, 9), None, 7.5, "none"
        self.execute(table.insert().values(row))

    def execute(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(sql.text(statement) if isinstance(statement, str) else statement)
            return result.all() if result.returns_rows else None

    def read_rows(self, table):
        if isinstance(table, str):
            return self.execute(f"select * from {table} order by stcd, plcd, iymdh, ymdh, pct")
        return self.execute(table.select().order_by(*table.primary_key))

    def read_all(self):
        return [self.read_rows(table) for table in (self.medians, self.comments, "floodfan_quantiles")]


@pytest.fixture(params=["sqlite", pytest.param("server", marks=pytest.mark.skipif(not SERVER_URL, reason="no server"))])
def bureau(request, tmp_path):
    on_server = request.param == "server"
    address = f"sqlite:///{tmp_path}/sl.db"
    if on_server:
        address = sql.make_url(SERVER_URL).set(password=os.environ[PASSWORD_VARIABLE])
    bureau = BureauDatabase(sql.create_engine(address, poolclass=sql.NullPool), tmp_path / "basin.toml")
    stations = 'river = "007"\nrain = "1"\nnames = {ST_FORECAST_F = "forecasts"}'
    bureau.config_path.write_text(f'[database]\nurl = "{SERVER_URL if on_server else "sl.db"}"\n{stations}', "utf-8")
    bureau.create_tables()
    yield bureau
    bureau.metadata.drop_all(bureau.engine)
    bureau.execute("drop table if exists floodfan_quantiles")
    bureau.execute("drop table if exists floodfan_quantiles_history")


@pytest.fixture
def failing_alter(monkeypatch):
    """The server refuses ALTER TABLE, as it does for an account that may only read, insert and delete."""
    monkeypatch.setattr(bureau_module, "build_add_column", lambda *_: "ALTER TABLE absent ADD status INTEGER")


def edit_forecast_csv(directory, old, new):
    path = directory / "forecast.csv"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    return directory


def test_median_and_quantiles_are_written_in_beijing_time(write_forecast, bureau):
    export(write_forecast(utc_offset_h=0), bureau.config_path)
    medians, _, quantiles = bureau.read_all()
    assert [(row.FYMDH, row.YMDH, row.Z, row.Q) for row in medians] == [
        (datetime(2020, 7, 1, 16), datetime(2020, 7, 1, 19), 2, 20),
        (datetime(2020, 7, 1, 16), datetime(2020, 7, 1, 22), 5, 50.123),
    ]
    assert (medians[0].STCD.strip(), medians[0].plcd.strip()) == ("007", "floodfan-none")
    assert [(row.pct, row.z, row.q) for row in quantiles[:3]] == [(2.5, 1, 10), (50, 2, 20), (95, 3, 33)]
    assert len(quantiles) == 6
    assert quantiles[0].rain == str(
        Message("exchange.future_rain", kind=Message("exchange.rain_kind_none"), total_mm=0)
    )


@pytest.mark.parametrize(
    ("changes", "expected_status", "expected_comment"),
    [
        ({"verdict": NO_CAUTIONS}, ("ok", None, None), "ok"),
        ({}, ("doubtful", "unclassified", "Caution."), "doubtful [unclassified] Caution."),
    ],
)
def test_status_is_written_with_the_issue_key(write_forecast, bureau, changes, expected_status, expected_comment):
    export(write_forecast(**changes), bureau.config_path)
    medians, (comment,), quantiles = bureau.read_all()
    assert tuple(comment) == (*medians[0][:5], None, expected_comment)
    assert {(row.status, row.warning_codes, row.warnings) for row in quantiles} == {expected_status}


def test_stale_forecast_is_written_only_if_allowed(write_forecast, bureau):
    with raises_input_error("exchange.forecast_stale"):
        export(write_forecast(stale_h=81), bureau.config_path)
    assert bureau.read_rows(bureau.medians) == []
    export(write_forecast(stale_h=81), bureau.config_path, allow_stale=True)
    _, (comment,), quantiles = bureau.read_all()
    assert comment.COMMENTS.startswith("stale [stale_data unclassified]")
    assert {row.status for row in quantiles} == {"stale"}


def test_long_warning_is_truncated_in_comments_only(write_forecast, bureau):
    directory = write_forecast(verdict={"headline": "", "cautions": ["请核查" * 100]})
    export(directory, bureau.config_path)
    export(directory, bureau.config_path)
    _, (comment,), quantiles = bureau.read_all()
    assert len(comment.COMMENTS) == 200
    assert quantiles[0].warnings == "请核查" * 100


def test_repeat_changes_nothing(write_forecast, bureau):
    export(write_forecast(), bureau.config_path)
    before = bureau.read_all()
    export(write_forecast(), bureau.config_path)
    assert bureau.read_all() == before


def test_reissue_keeps_earlier_issues(write_forecast, bureau):
    export(write_forecast(), bureau.config_path)
    export(edit_forecast_csv(write_forecast(), "50.1234", "55"), bureau.config_path)
    export(write_forecast(), bureau.config_path)
    export(write_forecast(verdict=NO_CAUTIONS), bureau.config_path)  # only the status differs
    medians, comments, quantiles = bureau.read_all()
    assert [row.Q for row in medians] == [20, 50.123, 20, 55, 20, 50.123, 20, 50.123]
    assert [row.IYMDH for row in comments] == sorted({row.IYMDH for row in medians})
    assert len(quantiles) == 24


def test_what_ifs_and_replays_supersede_no_other_forecast(write_forecast, bureau):
    variants = [
        {},
        {"what_if": {"wetness": 0.9}},
        {"what_if": {"wetness": 0.5}},
        {"rain": "scenario", "what_if": {"rain": "80mm/24h"}},
        {"rain": "scenario", "what_if": {"rain": "20mm/24h"}},
        {"rain": "scenario", "what_if": {"rain": "rain_0800.csv"}},
        {"status": "ok", "warnings": [], "expires": None},
    ]
    for variant in variants:
        export(write_forecast(**variant), bureau.config_path)
    plans = sorted({row.plcd.strip() for row in bureau.read_rows(bureau.comments)})
    assert [plan.split("-")[1] for plan in plans] == ["none", "replay", "scenario", *4 * ["whatif"]]


def test_later_rain_table_is_a_reissue(write_forecast, bureau):
    for name, total_mm in ("rain_0800.csv", 10), ("rain_0900.csv", 30):
        export(write_forecast(rain="scenario", rain_mm={"q50": total_mm}, what_if={"rain": name}), bureau.config_path)
    assert [row.plcd.strip() for row in bureau.read_rows(bureau.comments)] == 2 * ["floodfan-scenario"]


def test_reissue_replaces_rows_where_key_lacks_issue_time(write_forecast, bureau):
    bureau.create_tables(keyed_by_issue_time=False)
    export(write_forecast(), bureau.config_path, plan="other")
    export(write_forecast(), bureau.config_path)
    export(edit_forecast_csv(write_forecast(), "50.1234", "55"), bureau.config_path)
    medians, comments, quantiles = bureau.read_all()
    assert [row.Q for row in medians] == [20, 55, 20, 50.123]
    assert len(comments) == 2
    assert len(quantiles) == 18


def test_version_0_1_quantile_table_gains_status_and_loses_no_row(write_forecast, bureau):
    bureau.create_version_0_1_quantiles()
    (old_row,) = bureau.read_rows("floodfan_quantiles")
    export(write_forecast(), bureau.config_path, plan="other")
    assert tuple(bureau.read_rows("floodfan_quantiles")[0]) == (*old_row, None, None, None)
    export(write_forecast(), bureau.config_path)
    export(write_forecast(), bureau.config_path)
    assert [row.status for row in bureau.read_rows("floodfan_quantiles")] == ["doubtful"] * 12
    assert [tuple(row) for row in bureau.read_rows("floodfan_quantiles_history")] == [(*old_row, None, None, None)]


@pytest.mark.usefixtures("failing_alter")
def test_export_works_if_quantile_table_cannot_be_altered(write_forecast, bureau):
    bureau.create_version_0_1_quantiles()
    assert "STATUS, WARNING_CODES, WARNINGS" in export(write_forecast(), bureau.config_path, plan="other")
    _, (comment,), quantiles = bureau.read_all()
    assert comment.COMMENTS.startswith("doubtful")
    assert len(quantiles) == 7


def test_export_works_without_comments_table(write_forecast, bureau):
    bureau.comments.drop(bureau.engine)
    assert "ST_FORECASTC_F" in export(write_forecast(), bureau.config_path)
    assert {row.status for row in bureau.read_rows("floodfan_quantiles")} == {"doubtful"}


@pytest.mark.usefixtures("failing_alter")
def test_doubtful_forecast_is_rejected_if_no_table_stores_status(write_forecast, bureau):
    bureau.comments.drop(bureau.engine)
    bureau.create_version_0_1_quantiles()
    with raises_input_error("database.status_not_storable", status="doubtful"):
        export(write_forecast(), bureau.config_path)
    assert bureau.read_rows(bureau.medians) == []


def test_constraint_violation_rolls_back_all_tables(write_forecast, bureau):
    export(write_forecast(), bureau.config_path)
    before = bureau.read_all()
    with raises_input_error("database.write_failed") as error:
        export(edit_forecast_csv(write_forecast(), "50.1234", "5000"), bureau.config_path)
    assert PASSWORD_VARIABLE not in str(error.value)
    assert bureau.read_all() == before


@pytest.mark.parametrize(("option", "max_length"), [("station", 8), ("office", 30), ("plan", 20)])
def test_option_longer_than_its_column_raises_input_error(write_forecast, bureau, option, max_length):
    with raises_input_error("database.option_too_long", option=f"--{option}", max_length=max_length):
        export(write_forecast(), bureau.config_path, **{option: "x" * (max_length + 1)})
    export(write_forecast(), bureau.config_path, **{option: "水" * max_length})
    assert len(bureau.read_rows(bureau.medians)) == 2


def test_special_characters_are_stored_verbatim(write_forecast, bureau, special_text):
    export(write_forecast(), bureau.config_path, station=special_text, office=special_text, plan=special_text)
    medians, _, quantiles = bureau.read_all()
    assert {text.strip() for row in medians for text in (row.STCD, row.UNITNAME, row.plcd)} == {special_text}
    assert {row.stcd for row in quantiles} == {special_text}


def test_missing_median_or_table_raises_input_error(write_forecast, bureau):
    with raises_input_error("database.median_missing"):
        export(edit_forecast_csv(write_forecast(), "q50", "q60"), bureau.config_path)
    bureau.config_path.write_text(bureau.config_path.read_text("utf-8").replace('"forecasts"', '"typo"'), "utf-8")
    with raises_input_error("database.table_missing", table="TYPO"):
        export(write_forecast(), bureau.config_path)
    assert not sql.inspect(bureau.engine).has_table("floodfan_quantiles")


@ON_POSTGRESQL
@pytest.mark.parametrize("bureau", ["server"], indirect=True)
def test_columns_with_zone_get_beijing_time_in_any_session(write_forecast, bureau, monkeypatch):
    monkeypatch.setenv("PGTZ", "America/New_York")
    bureau.create_tables(sql.DateTime(timezone=True))
    export(write_forecast(), bureau.config_path)
    export(write_forecast(), bureau.config_path)
    (comment,) = bureau.read_rows(bureau.comments)
    assert datetime.fromisoformat("2020-07-01T08:00+08:00") == comment.FYMDH


@pytest.mark.skipif(not SERVER_URL, reason="no server")
@pytest.mark.parametrize("bureau", ["server"], indirect=True)
def test_wrong_password_is_reported_but_not_shown(write_forecast, bureau, monkeypatch):
    secret = "".join(["s3", "cret"])  # so that no source line of a traceback has it
    with monkeypatch.context() as patch, raises_input_error("database.check_url_and_password") as error:
        patch.setenv(PASSWORD_VARIABLE, secret)
        export(write_forecast(), bureau.config_path)
    assert secret not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("column_type", [oracle.CHAR(20), sql.types.NULLTYPE], ids=["table", "synonym"])
def test_oracle_key_is_bound_as_char(column_type):
    dialect = oracle.dialect()
    table = sql.Table("st_forecast_f", sql.MetaData(), sql.Column("plcd", column_type, key="PLCD"))
    compiled = (
        table.delete().where(bureau_module.build_key_filter(table, {"PLCD": "a"}, dialect)).compile(None, dialect)
    )
    assert {isinstance(bind.type.dialect_impl(dialect), sql.CHAR) for bind in compiled.binds.values()} == {True}


@pytest.mark.parametrize(
    ("dialect", "expected_type"), [(oracle.dialect(), "VARCHAR2(16 CHAR)"), (mssql.dialect(), "NVARCHAR(16)")]
)
def test_add_column_compiles_for_oracle_and_sql_server(dialect, expected_type):
    table = sql.Table("floodfan_quantiles", sql.MetaData(), schema="rwdb")
    statement = bureau_module.build_add_column(table, sql.Column("status", sql.Unicode(16)), dialect)
    assert statement == f"ALTER TABLE rwdb.floodfan_quantiles ADD status {expected_type}"


@pytest.mark.parametrize("dialect", [oracle.dialect(), mssql.dialect()])
def test_text_is_truncated_by_bytes_where_lengths_count_bytes(dialect):
    assert (
        bureau_module.truncate_text("水" * 100, sql.Column("comments", sql.String(200)), dialect) == "水" * 65 + "..."
    )


ROUTING_TIMES = "2020-07-01 08:00:00", "2020-07-01 11:00:00", "2020-07-01 14:00:00"


def write_routing_table(directory, times=ROUTING_TIMES, last_release_m3s=30):
    rows = "5,10,36000000,110", "20,20,36123456,110.0343", f"50,{last_release_m3s},36500000,"
    lines = ["time,inflow_m3s,release_m3s,storage_m3,level_m", *map(",".join, zip(times, rows, strict=True))]
    (directory / "routing.csv").write_text("\n".join(lines), "utf-8")
    return directory


@pytest.fixture
def write_routing(tmp_path):
    def write_directory(times=ROUTING_TIMES, last_release_m3s=30, **overrides):
        directory = tmp_path / "routing"
        directory.mkdir(exist_ok=True)
        summary = {"reservoir": "Dam", "start": times[0], "end": times[-1], "inflow_kind": "instants"}
        summary |= {"utc_offset_h": 8, "warnings": []}
        (directory / "routing.json").write_text(json.dumps(summary | overrides), "utf-8")
        return write_routing_table(directory, times, last_release_m3s)

    return write_directory


def test_routing_is_written_in_beijing_time_and_millions_of_cubic_metres(write_routing, bureau):
    export(write_routing(), bureau.config_path, station="200", zone="+08:00")
    export(write_routing(utc_offset_h=0), bureau.config_path, station="200")
    rows = bureau.read_rows(bureau.regulated)
    assert [(row.FYMDH.hour, row.YMDH.hour, row.Z, row.W, row.OTQ) for row in rows] == [
        (8, 11, 110.034, 36.123, 20),
        (8, 14, None, 36.5, 30),
        (16, 19, 110.034, 36.123, 20),
        (16, 22, None, 36.5, 30),
    ]
    assert [(row.plcd.strip(), row.COMMENTS) for row in bureau.read_rows(bureau.comments)] == 2 * [
        ("floodfan-routing", "ok")
    ]


def test_daily_routing_stands_at_the_end_of_each_day(write_routing, bureau):
    period = {"start": "2020-07-01T08:00:00", "end": "2020-07-04T08:00:00", "inflow_kind": "means"}
    export(write_routing(("2020-07-01", "2020-07-02", "2020-07-03"), **period), bureau.config_path, station="200")
    assert [row.YMDH for row in bureau.read_rows(bureau.regulated)] == [datetime(2020, 7, day, 8) for day in (2, 3, 4)]


def test_repeated_routing_changes_nothing_and_a_changed_one_is_a_later_issue(write_routing, bureau):
    for release_m3s in (30, 30, 31):
        export(write_routing(last_release_m3s=release_m3s), bureau.config_path, station="200")
    assert [row.OTQ for row in bureau.read_rows(bureau.regulated)] == [20, 30, 20, 31]


def test_routing_reissue_replaces_the_rows_of_a_table_that_holds_one_issue(write_routing, bureau):
    bureau.create_tables(keyed_by_issue_time=False)
    for release_m3s in (30, 31):
        export(write_routing(last_release_m3s=release_m3s), bureau.config_path, station="200")
    assert [row.OTQ for row in bureau.read_rows(bureau.regulated)] == [20, 31]


def test_stale_routing_needs_allow_stale_and_a_table_for_its_status(write_routing, bureau):
    directory = write_routing(warnings=[{"code": "stale_data", "message": "Old."}])
    with raises_input_error("exchange.forecast_stale"):
        export(directory, bureau.config_path, station="200")
    export(directory, bureau.config_path, station="200", allow_stale=True)
    assert bureau.read_rows(bureau.comments)[0].COMMENTS == "stale [stale_data] Old."
    bureau.comments.drop(bureau.engine)
    with raises_input_error("pool.status_not_storable"):
        export(directory, bureau.config_path, station="200", allow_stale=True)


def test_routing_is_not_written_under_a_river_station_or_to_a_file(write_routing, bureau, tmp_path):
    with raises_input_error("pool.reservoir_code_missing"):
        export(write_routing(), bureau.config_path)
    with raises_input_error("pool.routing_needs_database"):
        export(write_routing(), tmp_path / "pool.xml")


def test_forecast_and_its_routing_are_one_issue(write_forecast, bureau):
    export(write_routing_table(write_forecast()), bureau.config_path)
    keys = [
        [(row.plcd, row.FYMDH, row.IYMDH, row.YMDH) for row in bureau.read_rows(table)]
        for table in (bureau.medians, bureau.regulated)
    ]
    assert len(keys[0]) == 2
    assert keys[0] == keys[1]


def test_refused_routing_row_rolls_the_forecast_back(write_forecast, bureau):
    with raises_input_error("database.write_failed"):
        export(write_routing_table(write_forecast(), last_release_m3s=5000), bureau.config_path)
    assert bureau.read_all() == [[], [], []]


def test_routing_left_from_an_earlier_forecast_is_refused(write_forecast, bureau):
    directory = write_routing_table(write_forecast(), ("2020-07-01 05:00:00", *ROUTING_TIMES[:2]))
    with raises_input_error("pool.routing_of_other_period"):
        export(directory, bureau.config_path)


def test_forecast_is_written_without_its_routing_if_the_table_is_absent(write_forecast, bureau):
    bureau.regulated.drop(bureau.engine)
    report = export(write_routing_table(write_forecast()), bureau.config_path)
    assert len(bureau.read_rows(bureau.medians)) == 2
    assert str(Message("pool.regulated_table_missing", table="ST_REGLAT_F")) in report


def test_saved_routing_of_a_saved_forecast_is_exported(write_forecast, bureau, tmp_path):
    reservoir = {"name": "Dam", "curve": {"level_m": [100, 130], "storage_m3": [0, 108e6]}}
    routing = route(reservoir, write_forecast(), level_m=110, release=5)
    routing.save(tmp_path / "routed")
    export(tmp_path / "routed", bureau.config_path, station="200")
    rows = bureau.read_rows(bureau.regulated)
    assert [row.YMDH for row in rows] == routing.table.time[1:].tolist()
    assert [row.Z for row in rows] == pytest.approx(routing.table.level_m[1:].tolist(), abs=1e-3)
