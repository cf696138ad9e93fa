"""Reservoirs, rating curves and table lookup, in synthetic SL 323 databases."""

import os
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import PurePosixPath, PureWindowsPath
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import sqlalchemy as sql
from assertions import list_codes, raises_input_error
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.dialects import mssql, oracle

import floodfan
from floodfan.domain.observations import SourceData
from floodfan.io.basin_config import read_basin_config
from floodfan.io.formats.database import DatabaseCatalog, build_query
from floodfan.io.formats.sl323 import read_database
from floodfan.io.records import read_recent_basin
from floodfan.utils.sqlite_uri import build_sqlite_uri

SERVER_URL = os.environ.get("FLOODFAN_TEST_DATABASE", "")
PASSWORD_VARIABLE = "FLOODFAN_DB_PASSWORD"
COLUMNS = {
    "ST_PPTN_R": "STCD, TM, DRP, INTV, DYP",
    "ST_RIVER_R": "STCD, TM, Z, Q",
    "ST_RSVR_R": "STCD, TM, INQ, INQDR, OTQ",
    "ST_DAYEV_R": "STCD, TM, DYE",
    "ST_ZQRL_B": "STCD, LNNM, BGTM, Z, Q",
    "ST_STBPRP_B": "STCD, STNM, DRNA",
    "POOL": "STCD, TM, RZ, W, OTQ, INQ",  # ST_RSVR_R with the pool's columns
    "ST_ZVARL_B": "STCD, MSTM, RZ, W",
    "ST_RSVRFSR_B": "STCD, BGMD, EDMD, FSLTDZ, FSLTDW",
    "ST_RSVRFCCH_B": "STCD, DAMEL, CKFLZ, DSFLZ, NORMZ, ACTZ, DDZ, TTCP, DDCP",
}
LINEAR = [(10, 0), (14, 400)]  # 100 m³/s per metre
STEEP = [(10, 0), (14, 800)]
LOOP = [(10, 0), (12, 250), (14, 400), (12.5, 200)]


def get_time(hours):
    return str(datetime(2020, 7, 1, 8) + timedelta(hours=hours))


def build_curve_rows(name, start_h, points):
    return [("100", name, get_time(start_h), *point) for point in points]


def build_river_rows(gauged_hours):
    """48 hourly levels of 11 m, with a flow of 5 m³/s in `gauged_hours`."""
    return [("100", get_time(hour), 11, 5 if hour in gauged_hours else None) for hour in range(1, 49)]


@pytest.fixture
def write_basin(tmp_path):
    """Write a SQLite database and its basin.toml. By default, gauge 001 reports 1 mm in each of 48 hours."""

    def write_files(settings, top_level_settings="", **tables):
        tables.setdefault("ST_PPTN_R", [("001", get_time(hour), 1, 1, None) for hour in range(1, 49)])
        with closing(sqlite3.connect(tmp_path / "sl.db")) as connection, connection:
            for name, rows in tables.items():
                connection.execute(f"create table {name} ({COLUMNS[name]})")
                connection.executemany(f"insert into {name} values ({', '.join('?' * len(rows[0]))})", rows)
        rain = "" if "rain" in settings else 'rain = "001"'
        top_level = f"area_km2 = 300\npet_mm_by_month = {[60] * 12}\n{top_level_settings}"
        text = f'{top_level}\n[database]\nurl = "sl.db"\n{rain}\n{settings}'
        (tmp_path / "basin.toml").write_text(text, "utf-8")
        return tmp_path / "basin.toml"

    return write_files


def read_series(path):
    """Return the series by column, before they are put on a step."""
    config = read_basin_config(path)
    source_data = SourceData()
    read_database(config.database, config, path.parent, source_data)
    return {series.column: series for series in source_data.series}


@pytest.mark.parametrize(
    ("spacing_h", "durations", "expected_lengths_min"),
    [
        (24, [24, 24, 24], [1440, 1440, 1440]),
        (6, [6, None, 0, -9999, 1.3], [360, 0, 0, 0, 90]),
        (0.5, [0.3, 0.3, 0.3], [30, 30, 30]),
        (0.5, [0.5, 0.5, 0.5], [30, 30, 30]),
    ],
)
def test_inflow_is_mean_over_inqdr_that_ends_at_tm(write_basin, spacing_h, durations, expected_lengths_min):
    rows = [("200", get_time(spacing_h * index), 50, duration, None) for index, duration in enumerate(durations)]
    inflow = read_series(write_basin('reservoir = "200"', ST_RSVR_R=rows))["INQ"]
    assert inflow.convention == ("end", 8 * 3600)
    assert str(inflow.times_s[0].astype("M8[s]")) == "2020-07-01T08:00:00"
    assert list((inflow.times_s - inflow.starts_s) / 60) == expected_lengths_min


def test_unreported_rain_since_daily_report_is_marked_as_implied(write_basin):
    rain = [("001", get_time(23), 2, 1, None), ("001", get_time(24), 0, 1, 2), ("001", get_time(30), 3, 1, None)]
    totals = read_series(write_basin('river = "100"', ST_PPTN_R=rain, ST_RIVER_R=build_river_rows([1])[:33]))["DRP"]
    durations_h = (totals.times_s - totals.starts_s) / 3600
    assert list(durations_h[totals.is_implied]) == [5, 3]


def test_silence_of_gauge_that_reports_dry_hours_is_not_dry(write_basin):
    rain = [("001", get_time(hour), 0, 1, 0 if hour == 24 else None) for hour in range(1, 27)]
    totals = read_series(write_basin('river = "100"', ST_PPTN_R=rain, ST_RIVER_R=build_river_rows([1])[:33]))["DRP"]
    assert totals.times_s.max() - totals.starts_s.min() == 26 * 3600


def test_inflow_without_inqdr_is_instant(write_basin):
    rows = [("200", get_time(hour), 50, None, None) for hour in range(3)]
    inflow = read_series(write_basin('reservoir = "200"', ST_RSVR_R=rows))["INQ"]
    assert inflow.convention.stamp == "instant"
    assert inflow.starts_s is None


def test_daily_inflow_belongs_to_the_day_of_its_rain(write_basin):
    rain = [("001", get_time(24 * day), None, None, depth_mm) for day, depth_mm in enumerate([0, 80, 0, 0])]
    inflow = [("200", get_time(24 * day), flow_m3s, 24, None) for day, flow_m3s in enumerate([5, 90, 30, 10])]
    basin = floodfan.read_basin(write_basin('reservoir = "200"', ST_PPTN_R=rain, ST_RSVR_R=inflow))
    assert list(zip(basin.rain_mm, basin.flow_m3s, strict=True)) == [(0, 5), (80, 90), (0, 30), (0, 10)]


def test_six_hour_inflow_covers_its_hours_and_keeps_its_volume(write_basin):
    values_m3s = [10, 10, 300, 80, 30, -9, 20, -4]
    rows = [("200", get_time(6 * index), value, 6, None) for index, value in enumerate(values_m3s, start=1)]
    basin = floodfan.read_basin(write_basin('reservoir = "200"', ST_RSVR_R=rows))
    assert list(np.flatnonzero(np.isclose(basin.flow_m3s, 300)) + 1) == list(range(13, 19))
    assert basin.flow_m3s.sum() == pytest.approx(6 * sum(values_m3s))


def test_invalid_inqdr_raises_input_error(write_basin):
    rows = [("200", get_time(hour), 50, 0.75, None) for hour in range(3)]
    with raises_input_error("database.duration_invalid", column="INQDR", value=0.75):
        read_series(write_basin('reservoir = "200"', ST_RSVR_R=rows))


@pytest.mark.parametrize(
    ("values", "missing", "expected"),
    [
        ([20, -9, 30, -2.5], [], [20, -9, 30, -2.5]),
        ([20, -99, -9999, -2.5], [], [20, np.nan, np.nan, -2.5]),
        ([200, -99, -9999, -80], [], [200, -99, np.nan, -80]),
        ([20, -9, 30, -8], [-9], [20, np.nan, 30, -8]),
    ],
)
def test_negative_inflow_is_kept_unless_it_is_a_code(write_basin, values, missing, expected):
    rows = [("200", get_time(hour), value, 1, None) for hour, value in enumerate(values)]
    path = write_basin('reservoir = "200"', f"missing = {missing}", ST_RSVR_R=rows)
    np.testing.assert_array_equal(read_series(path)["INQ"].values, expected)


@pytest.mark.parametrize(
    "unusable",
    [
        build_curve_rows("loop", -99, LOOP),
        build_curve_rows("rising", -99, LINEAR) + build_curve_rows("falling", -99, STEEP),
        build_curve_rows("point", -99, LINEAR[:1]),
        build_curve_rows("planned", 99, LOOP),
    ],
)
def test_unusable_curve_outside_record_is_ignored(write_basin, unusable):
    curves = unusable + build_curve_rows("current", -9, LINEAR)
    basin = floodfan.read_basin(write_basin('river = "100"', ST_RIVER_R=build_river_rows([]), ST_ZQRL_B=curves))
    assert [curve.flow_m3s for curve in basin.config.rating] == [[0, 400]]
    assert list(basin.flow_m3s) == [100] * 48


def test_neighbouring_curve_does_not_rate_period_of_loop(write_basin):
    curves = build_curve_rows("loop", -99, LOOP) + build_curve_rows("current", 25, LINEAR)
    path = write_basin('river = "100"', ST_RIVER_R=build_river_rows(range(2, 25)), ST_ZQRL_B=curves)
    np.testing.assert_array_equal(floodfan.read_basin(path).flow_m3s, [np.nan] + [5] * 23 + [100] * 24)


def test_retired_curve_rates_only_its_own_period_if_current_one_is_loop(write_basin):
    curves = build_curve_rows("retired", -99, LINEAR) + build_curve_rows("loop", 25, LOOP)
    path = write_basin('river = "100"', ST_RIVER_R=build_river_rows(range(25, 48)), ST_ZQRL_B=curves)
    basin = floodfan.read_basin(path)
    assert basin.config.rating == []
    np.testing.assert_array_equal(basin.flow_m3s, [100] * 24 + [5] * 23 + [np.nan])


def test_new_curve_replaces_curve_of_fitted_record(write_basin, tmp_path):
    path = write_basin('river = "100"', ST_RIVER_R=build_river_rows([]), ST_ZQRL_B=build_curve_rows("old", -9, LINEAR))
    fitted = floodfan.read_basin(path)
    with closing(sqlite3.connect(tmp_path / "sl.db")) as connection, connection:
        connection.executemany("insert into ST_ZQRL_B values (?, ?, ?, ?, ?)", build_curve_rows("new", 25, STEEP))
    assert list(read_recent_basin(path, fitted).flow_m3s) == [100] * 24 + [200] * 24


def test_loop_that_flows_depend_on_raises_input_error(write_basin):
    path = write_basin('river = "100"', ST_RIVER_R=build_river_rows([1]), ST_ZQRL_B=build_curve_rows("loop", 0, LOOP))
    with raises_input_error("database.curve_required", station="100", start=datetime(2020, 7, 1, 8)):
        floodfan.read_basin(path)


@pytest.mark.parametrize(("no_rain", "expected_rain_mm"), [("", 1), ('no_rain = "no_row"', 0.5)])
def test_stations_with_no_rows_after_since_count_as_missing(write_basin, no_rain, expected_rain_mm):
    path = write_basin(
        'river = "100"\nrain = ["002", "001"]\nevaporation = "100"\nupstream_reservoirs = "200"\nsince = "2020-07-01"',
        no_rain,
        ST_PPTN_R=[("002", get_time(-99), 9, 1, None), *(("001", get_time(hour), 1, 1, None) for hour in range(1, 5))],
        ST_RIVER_R=[("100", get_time(-99), 11, 5)],
        ST_RSVR_R=[("200", get_time(-99), None, None, 30)],
        ST_DAYEV_R=[("100", get_time(-96), 2)],
    )
    basin = floodfan.read_basin(path)
    assert list(basin.rain_mm) == [expected_rain_mm] * 4
    assert np.isnan(basin.flow_m3s).all()


def test_missing_code_in_dyp_does_not_make_gauge_dry(write_basin):
    rain = [("001", get_time(-1), 1, -9999, None), ("001", get_time(0), None, None, -9999)]
    rain += [("001", get_time(3), 2, 1, None)]
    assert 0 not in read_series(write_basin("", ST_PPTN_R=rain))["DRP"].values


def test_blank_station_name_is_ignored(write_basin):
    path = write_basin('river = "100"', ST_RIVER_R=build_river_rows([1, 2]), ST_STBPRP_B=[("100", "  ", None)])
    assert floodfan.read_basin(path).name == "basin"


def test_optional_table_listed_in_names_must_exist(write_basin):
    path = write_basin('river = "100"\nnames = {ST_RVFCCH_B = "typo"}', ST_RIVER_R=build_river_rows([1, 2]))
    with raises_input_error("database.table_missing", table="TYPO"):
        floodfan.read_basin(path)


def test_name_that_catalog_does_not_list_is_resolved_by_server(write_basin, monkeypatch):
    monkeypatch.setattr(DatabaseCatalog, "_reflect", lambda *_: None)  # as for a synonym
    path = write_basin(
        'river = "100"\nnames = {ST_RIVER_R = "MAIN.st_river_r"}', ST_RIVER_R=build_river_rows(range(49))
    )
    assert list(floodfan.read_basin(path).flow_m3s) == [5] * 48


@pytest.mark.skipif(not SERVER_URL.startswith("postgresql"), reason="no PostgreSQL server")
@pytest.mark.parametrize("kind", ["table", "view", "materialized view"])
def test_relations_in_another_schema_are_read_in_beijing_time(tmp_path, monkeypatch, request, kind):
    monkeypatch.setenv("PGTZ", "America/New_York")
    engine = sql.create_engine(
        sql.make_url(SERVER_URL).set(password=os.environ[PASSWORD_VARIABLE]), poolclass=sql.NullPool
    )

    def execute(statement):
        with engine.begin() as connection:
            connection.exec_driver_sql(statement)

    schema = f"Rwdb_{kind[0]}"
    execute(f'create schema "{schema}"')
    request.addfinalizer(lambda: execute(f'drop schema "{schema}" cascade'))
    rows = "timestamptz '2020-07-01 08:00+08' + hour * interval '1 hour' as tm from generate_series(1, 6) as hour"
    execute(f"""create {kind} "{schema}"."River" as select '100'::char(8) as stcd, hour as q, {rows}""")
    execute(f"""create {kind} "{schema}".st_pptn_r as select '001'::char(8) as stcd, 1 as drp, 1 as intv, {rows}""")
    (tmp_path / "basin.toml").write_text(
        f'[database]\nurl = "{SERVER_URL}"\nriver = "100"\nrain = "001"\nsince = "2020-07-01 11:00"\n'
        f'names = {{ST_RIVER_R = "{schema.lower()}.river"}}',
        "utf-8",
    )
    flow = read_series(tmp_path / "basin.toml")["Q"]
    assert list(flow.values) == [3, 4, 5, 6]
    assert str(flow.times_s[0].astype("M8[s]")) == "2020-07-01T11:00:00"


@pytest.mark.parametrize(("dialect", "time_type"), [(oracle.dialect(), oracle.DATE), (mssql.dialect(), mssql.DATETIME)])
def test_query_binds_reflected_types_on_oracle_and_sql_server(dialect, time_type):
    columns = sql.Column("stcd", sql.CHAR(8), key="STCD"), sql.Column("tm", time_type, key="TM")
    table = sql.Table("st_river_r", sql.MetaData(), *columns, schema="rwdb")
    compiled = build_query(table, ["007"], datetime(2020, 7, 1), dialect).compile(None, dialect)
    assert "FROM rwdb.st_river_r" in str(compiled)
    assert {type(bind.type) for bind in compiled.binds.values()} == {sql.CHAR, time_type}


@pytest.mark.parametrize(
    ("path", "expected_uri"),
    [
        (PureWindowsPath(r"\\server\share\rw db.sqlite"), "file:////server/share/rw%20db.sqlite?mode=ro"),
        (PureWindowsPath(r"D:\data\水.db"), "file:///D:/data/%E6%B0%B4.db?mode=ro"),
        (PurePosixPath("/data/a?b#c%.db"), "file:///data/a%3Fb%23c%25.db?mode=ro"),
    ],
)
def test_sqlite_uri_has_empty_authority(path, expected_uri):
    assert build_sqlite_uri(path, "ro") == expected_uri


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1))
def test_sqlite_uri_round_trips_any_path_on_a_share(name):
    path = PureWindowsPath(f"//server/share/x{name}")
    parts = urlsplit(build_sqlite_uri(path, "rw"))
    assert (parts.netloc, parts.query) == ("", "mode=rw")
    assert PureWindowsPath(unquote(parts.path)) == path


def test_sqlite_opens_path_with_two_leading_slashes(tmp_path):
    """SQLite parses this URI as it parses that of a UNC path."""
    uri = build_sqlite_uri(tmp_path / "a#b.db", "rwc")
    with closing(
        sqlite3.connect(uri if os.name == "nt" else uri.replace("file://", "file:///"), uri=True)
    ) as connection:
        connection.execute("create table t (x)")
    assert (tmp_path / "a#b.db").is_file()


POOL_SETTINGS = 'reservoir = "200"\nnames = { ST_RSVR_R = "POOL" }'
SURVEY = [("200", "2015-01-01 00:00:00", level_m, 3.6 * (level_m - 100)) for level_m in (100, 110, 130)]
FEATURES = ("200", 128, 126, 124, 122, 118, 105, 93.6, 18)


def build_pool_rows(*, has_storage=False):
    """The pool of `SURVEY` rises by 5 cm an hour, which is 50 m³/s, with 30 m³/s released."""
    levels_m = {hour: 110 + 0.05 * hour for hour in range(1, 49)}
    return [
        ("200", get_time(hour), level_m, 3.6 * (level_m - 100) if has_storage else None, 30, None)
        for hour, level_m in levels_m.items()
    ]


@pytest.fixture
def read_pool(write_basin):
    def read_basin(top_level_settings="", **tables):
        tables = {"POOL": build_pool_rows(), "ST_ZVARL_B": SURVEY} | tables
        tables = {name: rows for name, rows in tables.items() if rows}
        return floodfan.read_basin(write_basin(POOL_SETTINGS, top_level_settings, **tables))

    return read_basin


@pytest.mark.parametrize("tables", [{}, {"POOL": build_pool_rows(has_storage=True), "ST_ZVARL_B": None}])
def test_inflow_is_back_calculated_from_rz_or_w(read_pool, tables):
    basin = read_pool(**tables)
    np.testing.assert_allclose(basin.flow_m3s[1:], 80, rtol=1e-6)
    assert basin.storage_m3[-1] == pytest.approx(44.64e6)
    assert np.isnan(basin.level_m).all()


def test_inq_wins_over_the_pool(read_pool):
    rows = build_pool_rows()
    rows[9] = (*rows[9][:-1], 85)
    np.testing.assert_allclose(read_pool(POOL=rows).flow_m3s[8:11], [80, 85, 80], rtol=1e-6)


def test_latest_survey_is_the_curve_without_its_empty_storages(read_pool):
    earlier = [("200", "1980-01-01 00:00:00", level_m, 5 * (level_m - 100)) for level_m in (100, 130)]
    curve = read_pool(ST_ZVARL_B=[*SURVEY, *earlier, (*SURVEY[0][:2], 120, None)]).config.reservoir.curve
    assert (curve.level_m, curve.storage_m3) == ([100, 110, 130], [0, 36e6, 108e6])


def test_survey_without_storages_is_replaced_by_the_one_before_with_a_note(read_pool):
    basin = read_pool(ST_ZVARL_B=[*SURVEY, *(("200", "2019-01-01 00:00:00", level_m, None) for level_m in (100, 130))])
    assert basin.config.reservoir.curve.level_m == [100, 110, 130]
    assert "pool.earlier_survey_used" in list_codes(basin.input_notes)


@pytest.mark.parametrize(("actz", "expected_normal_m"), [(118, 118), (0, 122), (None, 122)])
def test_normal_level_is_actz_or_else_normz(read_pool, actz, expected_normal_m):
    basin = read_pool(ST_RSVRFCCH_B=[(*FEATURES[:5], actz, *FEATURES[6:])])
    expected = {"crest": 128, "check": 126, "design": 124, "normal": expected_normal_m, "dead": 105}
    assert basin.config.reservoir.levels_m == expected
    assert ("pool.normal_level_assumed" in list_codes(basin.input_notes)) == (not actz)


def test_mistyped_characteristic_level_is_left_out_with_a_note(read_pool):
    basin = read_pool(ST_RSVRFCCH_B=[(*FEATURES[:3], 1240, *FEATURES[4:])])
    assert set(basin.config.reservoir.levels_m) == {"crest", "check", "normal", "dead"}
    assert "pool.database_value_unused" in list_codes(basin.input_notes)


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        ([("0601", "0820"), ("0821", "0931")], [("06-01", "08-20"), ("08-21", "09-30")]),
        ([(821, None), (601, "")], [("06-01", "08-20"), ("08-21", "12-31")]),
        ([("0601", "0821"), ("0821", "0601")], [("06-01", "08-20"), ("08-21", "05-31")]),
        ([("0601", "0930"), ("June", None)], [("06-01", "09-30")]),
    ],
)
def test_seasons_do_not_overlap_and_need_no_end(read_pool, dates, expected):
    seasons = read_pool(ST_RSVRFSR_B=[("200", *pair, 115, None) for pair in dates]).config.reservoir.seasons
    assert [(season.start, season.end) for season in seasons] == expected


def test_without_a_curve_the_limits_are_storages(read_pool):
    tables = {"ST_RSVRFCCH_B": [FEATURES], "ST_RSVRFSR_B": [("200", "0601", "0930", 115, 54)], "ST_ZVARL_B": None}
    reservoir = read_pool(POOL=build_pool_rows(has_storage=True), **tables).config.reservoir
    assert reservoir.storages_m3 == {"dead": 18e6, "check": 93.6e6}
    assert reservoir.seasons[0].flood_limit_m3 == 54e6


def test_basin_toml_wins_and_the_database_completes_it(read_pool):
    toml = "reservoir = { capacity = 400, storages_m3 = { normal = 60e6 } }"
    reservoir = read_pool(toml, ST_RSVRFCCH_B=[FEATURES]).config.reservoir
    assert reservoir.limits_m3["normal"] == 60e6
    assert reservoir.levels_m["design"] == 124
    assert reservoir.capacity.constant_m3s == 400


def test_curve_of_basin_toml_converts_the_levels(read_pool):
    basin = read_pool("reservoir = { curve = { level_m = [100, 130], storage_m3 = [0, 216e6] } }")
    np.testing.assert_allclose(basin.flow_m3s[1:], 130, rtol=1e-6)
