"""The export of a synthetic river system's forecast, and the commands that take only one basin."""

import json
import shutil
import sqlite3
from contextlib import closing

import fewsxml
import numpy as np
import pandas as pd
import pytest
import xarray
from assertions import raises_input_error
from known_basins import TRUTH

import floodfan
from floodfan import export
from floodfan.api.fews import run_for_fews
from floodfan.domain.forecast_options import ForecastOptions
from floodfan.exchange import forecast_set
from floodfan.exchange.bmi import XinanjiangBmi
from floodfan.exchange.exported_forecast import ExportedForecast
from floodfan.exchange.regulated_forecast import RegulatedForecast, read_regulated_forecast
from floodfan.io.settings import read_settings
from floodfan.operations.batch import FitJob, ForecastJob
from floodfan.operations.manifest import read_manifest
from floodfan.storage.schemes import write_scheme
from floodfan.storage.systems import write_system

CODES = {"Spring": "001", "Dam": "002", "呈村": "003", "Town": "004"}
ZONE = "+08:00"
DOUBTFUL = [{"code": "rain_missing", "message": "No rain."}]
STALE = [{"code": "stale_data", "message": "Old."}]
KEY_COLUMNS = "STCD TEXT, UNITNAME TEXT, PLCD TEXT, FYMDH DATETIME, IYMDH DATETIME"
SCHEMA = f"""
    CREATE TABLE ST_FORECAST_F ({KEY_COLUMNS}, YMDH DATETIME, Z REAL, Q REAL, CHECK (STCD <> 'refused'));
    CREATE TABLE ST_FORECASTC_F ({KEY_COLUMNS}, COMMENTS TEXT);
    CREATE TABLE ST_REGLAT_F ({KEY_COLUMNS}, YMDH DATETIME, Z REAL, W REAL, OTQ REAL);
"""
LEGACY_QUANTILE_SCHEMA = f"""
    CREATE TABLE floodfan_quantiles ({KEY_COLUMNS}, YMDH DATETIME, PCT REAL, Z REAL, Q REAL, RAIN TEXT,
        PRIMARY KEY (STCD, UNITNAME, PLCD, FYMDH, YMDH, PCT));
"""


def edit_summary(directory, station, **values):
    path = directory / "stations" / station / "forecast.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values), "utf-8")


def truncate_members(directory, station, member_count):
    path = directory / "stations" / station / "members.csv"
    pd.read_csv(path).iloc[:, : member_count + 1].to_csv(path, index=False)


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def create_database(path, schema=SCHEMA):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(schema)
    return path


def write_config(directory, codes=CODES, urls=None):
    """A station whose code is None has no database."""
    lines = ['[database]\nurl = "sl.db"\nrain = "9"']
    for name, code in codes.items():
        table, key = ("reservoirs", "reservoir") if name == "Dam" else ("stations", "river")
        url = (urls or {}).get(name, "sl.db")
        lines.append(f'[[{table}]]\nname = "{name}"')
        lines.append('data = "a.csv"' if code is None else f'database = {{ {key} = "{code}", url = "{url}" }}')
    (directory / "system.toml").write_text("\n".join(lines), "utf-8")
    return directory / "system.toml"


def read_pi_values(path):
    """Return the values by location, parameter, and qualifier or member index."""
    return {
        (header.locationId, header.parameterId, *(header.qualifierId or [header.ensembleMemberIndex])): [
            event.value for event in series.event
        ]
        for series in fewsxml.read(str(path)).series
        for header in [series.header]
    }


@pytest.fixture
def directory(saved_system_forecast, tmp_path):
    """A copy in which every station has the status ok."""
    copy = shutil.copytree(saved_system_forecast, tmp_path / "forecast")
    for station in CODES:
        edit_summary(copy, station, warnings=[], expires=None)
    return copy


@pytest.fixture
def database(tmp_path):
    return create_database(tmp_path / "sl.db")


def test_pi_xml_has_each_station_with_its_members_and_status(directory, system_forecast, tmp_path):
    edit_summary(directory, "Town", station_code="004", warnings=DOUBTFUL)
    truncate_members(directory, "Spring", 3)
    path = tmp_path / "out.xml"
    report = export(directory, path, zone=ZONE)
    values = read_pi_values(path)
    for name, location in (("Spring", "Spring"), ("Dam", "Dam"), ("呈村", "呈村"), ("Town", "004")):
        members = [series for key, series in values.items() if key[:2] == (location, "Q.forecast")][-3:]
        np.testing.assert_allclose(np.transpose(members), system_forecast[name].members.iloc[:, :3], rtol=1e-4)
    assert {key[2] for key in values if isinstance(key[2], int)} == {0, 1, 2}
    pool = system_forecast["Dam"].pool
    assert values["Dam", "H.pool.forecast", "q50"] == pytest.approx(pool.table.level_m[1:].tolist(), abs=1e-3)
    assert values["Dam", "Q.release.forecast", 2] == pytest.approx(pool.release_m3s.iloc[1:, 2].tolist(), rel=1e-4)
    flags = {(series.header.locationId, series.event[0].flag) for series in fewsxml.read(str(path)).series}
    assert flags == {("Spring", 0), ("Dam", 0), ("呈村", 0), ("004", 3)}
    assert "Town: No rain." in report


def test_netcdf_has_a_station_dimension_and_shared_realizations(directory, system_forecast, tmp_path):
    edit_summary(directory, "Town", warnings=DOUBTFUL, utc_offset_h=8)
    shutil.copy(directory / "stations/呈村/forecast.csv", directory / "stations/呈村/level.csv")
    export(directory, tmp_path / "out.nc")
    with xarray.open_dataset(tmp_path / "out.nc") as dataset:
        assert (dataset.station_id.values.tolist(), dataset.station_id.cf_role) == (list(CODES), "timeseries_id")
        assert dataset.forecast_reference_time == system_forecast.issued - pd.Timedelta(hours=8)
        members = [system_forecast[name].members for name in CODES]
        np.testing.assert_allclose(dataset.flow.transpose("stations", "time", "realization"), members, rtol=1e-4)
        assert dataset.level_q50.notnull().any("time").values.tolist() == [False, False, True, False]
        assert dataset.release_q50.notnull().any("time").values.tolist() == [False, True, False, False]
        pool_level_m = dataset.pool_level.isel(stations=1).T
        np.testing.assert_allclose(pool_level_m, system_forecast["Dam"].pool.level_m[1:], atol=1e-3)
        assert dataset.status.isel(time=0).values.tolist() == [0, 0, 0, 1]
        assert dataset.station_warning_codes.values.tolist() == ["", "", "", "rain_missing"]
        assert (dataset.attrs["status"], dataset.attrs["warnings"]) == ("doubtful", "Town: No rain.")


def test_daily_pool_is_an_instant_and_its_release_a_mean(write_forecast, tmp_path):
    days = "2020-07-02", "2020-07-03"
    directory = write_forecast(days, issued="2020-07-01", step_h=24, day_starts_h=8)
    rows = {"time": days, "release_m3s": [10, 20], "storage_m3": [3e6, 4e6], "level_m": np.nan}
    pd.DataFrame(rows).to_csv(directory / "routing.csv", index=False)
    export(directory, tmp_path / "out.xml")
    pool_series = {
        series.header.parameterId: (series.header.type, [event.value for event in series.event])
        for series in fewsxml.read(str(tmp_path / "out.xml")).series
        if series.header.parameterId not in ("Q.forecast", "H.forecast")
    }
    assert pool_series == {"V.pool.forecast": ("instantaneous", [3e6, 4e6]), "Q.release.forecast": ("mean", [10, 20])}


def test_pool_in_memory_equals_the_saved_one(directory, system_forecast):
    forecast = system_forecast["Dam"]
    exported = ExportedForecast.from_forecast(forecast, forecast.verdict)
    in_memory = RegulatedForecast.from_pool(forecast.pool, exported)
    saved = read_regulated_forecast(directory / "stations/Dam", exported)
    assert list(in_memory.table.index) == list(saved.table.index)
    np.testing.assert_allclose(in_memory.table, saved.table, rtol=1e-4)
    np.testing.assert_allclose(in_memory.members["storage_m3"], saved.members["storage_m3"], rtol=1e-4)


def test_stale_station_refuses_the_export_unless_allowed_or_unselected(directory, tmp_path):
    edit_summary(directory, "呈村", warnings=STALE)
    path = tmp_path / "out.nc"
    with raises_input_error("exchange.forecast_stale", basin="呈村"):
        export(directory, path, zone=ZONE)
    assert not path.exists()
    export(directory, path, zone=ZONE, allow_stale=True)
    assert xarray.load_dataset(path).status.isel(time=0).values.tolist() == [0, 0, 2, 0]
    export(directory, path, zone=ZONE, station="town")
    assert xarray.load_dataset(path).station_id.values.tolist() == ["Town"]


def test_station_is_a_name_for_a_system_and_a_code_for_its_station_directory(directory, tmp_path):
    with raises_input_error("systems.station_unknown", name="004"):
        export(directory, tmp_path / "out.nc", zone=ZONE, station="004")
    export(directory / "stations/Town", tmp_path / "out.nc", zone=ZONE, station="004")
    assert xarray.load_dataset(tmp_path / "out.nc").station_id.values.tolist() == ["004"]


@pytest.mark.parametrize(
    ("values", "expected_code"),
    [
        ({"issued": "2002-01-01T00:00:00"}, "exchange.difference_issue_time"),
        ({"utc_offset_h": 0}, "exchange.difference_zone"),
        ({"station_code": "Spring"}, "exchange.code_repeated"),
    ],
)
def test_inconsistent_stations_are_refused(directory, tmp_path, values, expected_code):
    edit_summary(directory, "Spring", utc_offset_h=8)
    edit_summary(directory, "Town", **values)
    with raises_input_error(expected_code, first="Spring", second="Town"):
        export(directory, tmp_path / "out.nc")


def test_interrupted_commit_is_completed_before_the_export(directory, tmp_path):
    pending = directory / ".floodfan-ready"
    (pending / "stations/Town").mkdir(parents=True)
    names = "stations/Town/forecast.json", "system_forecast.json"
    shutil.copy(directory / names[0], pending / names[0])
    edit_summary(pending, "Town", warnings=STALE)
    (directory / names[1]).rename(pending / names[1])
    (pending / ".order").write_text("".join(f"+{name}\n" for name in names), "utf-8")
    with raises_input_error("exchange.forecast_stale", basin="Town"):
        export(directory / "stations/Town", tmp_path / "out.nc", zone=ZONE)


def test_commit_during_the_read_restarts_it(directory, tmp_path, monkeypatch):
    read_saved_forecast = forecast_set.read_saved_forecast

    def commit_and_read(station_directory):
        if station_directory.name == "Town":
            monkeypatch.undo()
            edit_summary(directory, "Spring", warnings=STALE)
            shutil.copy(directory / "system_forecast.json", tmp_path / "new.json")
            (tmp_path / "new.json").replace(directory / "system_forecast.json")
        return read_saved_forecast(station_directory)

    monkeypatch.setattr(forecast_set, "read_saved_forecast", commit_and_read)
    with raises_input_error("exchange.forecast_stale", basin="Spring"):
        export(directory, tmp_path / "out.nc", zone=ZONE)


def test_each_station_goes_to_its_own_database_under_its_code(directory, database, system_forecast, tmp_path):
    other_database = create_database(tmp_path / "other.db")
    edit_summary(directory, "Town", warnings=DOUBTFUL)
    config_path = write_config(tmp_path, urls={"呈村": "other.db", "Town": "forecast/../sl.db"})
    export(directory, config_path)
    export(directory, config_path)  # a repeat changes nothing
    for name, code in CODES.items():
        statement = f"select Q from ST_FORECAST_F where STCD = '{code}' order by YMDH"
        rows = query(other_database if name == "呈村" else database, statement)
        assert np.ravel(rows) == pytest.approx(system_forecast[name].table.q50.tolist(), rel=1e-4, abs=1e-3)
    assert query(database, "select distinct STCD from ST_REGLAT_F") == [("002",)]
    assert query(database, "select count(distinct IYMDH) from ST_FORECAST_F") == [(1,)]
    comments = dict(query(database, "select STCD, COMMENTS from ST_FORECASTC_F"))
    assert comments == {"001": "ok", "002": "ok", "004": "doubtful [rain_missing] No rain."}


def test_refused_row_rolls_back_every_station_despite_a_schema_change(directory, tmp_path):
    """The reissue for Dam creates the history table, which must not commit the rows for Spring."""
    database = create_database(tmp_path / "sl.db", SCHEMA + LEGACY_QUANTILE_SCHEMA)
    other_database = create_database(tmp_path / "other.db")
    config_path = write_config(tmp_path, CODES | {"Town": "refused"}, {"呈村": "other.db"})
    export(directory, config_path, station="Dam")
    edit_summary(directory, "Dam", warnings=DOUBTFUL)
    with raises_input_error("database.write_failed"):
        export(directory, config_path)
    assert query(database, "select STCD, COMMENTS from ST_FORECASTC_F") == [("002", "ok")]
    assert query(other_database, "select * from ST_FORECAST_F") == []


@pytest.mark.parametrize(
    ("codes", "expected_code", "expected_parameters"),
    [
        (CODES | {"Dam": None, "Town": None}, "exchange.stations_without_code", {"names": ["Dam", "Town"]}),
        (CODES | {"Town": "001"}, "exchange.code_repeated", {"first": "Spring", "second": "Town"}),
        ({"Spring": "001"}, "systems.station_unknown", {"name": "Dam"}),
    ],
)
def test_station_without_its_own_code_is_refused_by_name(
    directory, database, tmp_path, codes, expected_code, expected_parameters
):
    with raises_input_error(expected_code, **expected_parameters):
        export(directory, write_config(tmp_path, codes))
    assert query(database, "select * from ST_FORECAST_F") == []


@pytest.mark.parametrize(
    ("values", "expected_plan"),
    [
        ({"what_if": {"rain": "none", "release": "800"}}, "whatif"),
        ({"rain": "scenario", "what_if": {"rain": "rain.csv"}}, "mixed"),
    ],
)
def test_upstream_scenario_changes_the_plan_code_downstream(directory, database, tmp_path, values, expected_plan):
    for station_directory in (directory / "stations").iterdir():
        edit_summary(directory, station_directory.name, expires="2200-01-01T00:00Z")
    edit_summary(directory, "Spring", **values)
    export(directory / "stations/Town", write_config(tmp_path))
    ((station_code, plan),) = query(database, "select distinct STCD, PLCD from ST_FORECAST_F")
    assert (station_code, plan.split("-")[1]) == ("004", expected_plan)


def test_basin_config_takes_only_one_selected_station(directory, database, tmp_path):
    config_path = tmp_path / "basin.toml"
    config_path.write_text('[database]\nurl = "sl.db"\nrain = "9"\nriver = "007"', "utf-8")
    with raises_input_error("exchange.system_config_required"):
        export(directory, config_path)
    export(directory, config_path, station="Town")
    assert query(database, "select distinct STCD from ST_FORECAST_F") == [("007",)]


def test_station_is_not_written_under_the_code_of_another(directory, tmp_path):
    with raises_input_error("exchange.station_conflict", name="Town", station="Dam"):
        export(directory / "stations/Town", write_config(tmp_path), station="Dam")


# The commands that take one basin


def test_route_takes_the_directory_of_a_station_and_not_of_the_system(directory, system_forecast):
    reservoir = {"name": "Dam", "curve": {"level_m": [100, 130], "storage_m3": [0, 9e8]}}
    with raises_input_error("exchange.station_forecast_required"):
        floodfan.route(reservoir, directory, level_m=110, release=5)
    routing = floodfan.route(reservoir, directory / "stations/Dam", level_m=110, release=5)
    expected_m3s = system_forecast["Dam"].members.median(axis=1).tolist()
    assert routing.table.inflow_m3s[1:].tolist() == pytest.approx(expected_m3s, rel=1e-4)


@pytest.fixture(scope="module")
def schemes_directory(system_scheme, tmp_path_factory):
    """It has no pages, which are slow."""
    directory = tmp_path_factory.mktemp("schemes")
    write_system(system_scheme, directory)
    for name, scheme in system_scheme.schemes.items():
        station_directory = directory / "stations" / name
        station_directory.mkdir(parents=True)
        write_scheme(scheme, station_directory)
        pd.DataFrame([TRUTH]).to_csv(station_directory / "parameters.csv", index=False)
    return directory


def run_adapter(scheme_directory, data_path, directory):
    (directory / "run.xml").write_text(
        f"""<Run xmlns="http://www.wldelft.nl/fews/PI"><timeZone>0</timeZone>
        <endDateTime date="2002-03-10" time="00:00:00"/><time0 date="2002-03-09" time="00:00:00"/>
        <inputTimeSeriesFile>in.xml</inputTimeSeriesFile>
        <outputTimeSeriesFile>out.xml</outputTimeSeriesFile><outputDiagnosticFile>diag.xml</outputDiagnosticFile>
        <properties><string key="scheme" value="{scheme_directory}"/></properties></Run>""",
        "utf-8",
    )
    run_for_fews(directory / "run.xml")


def initialize_bmi(scheme_directory, data_path, directory):
    table_path = scheme_directory / "parameters.csv"
    parameters = table_path if table_path.exists() else scheme_directory
    (directory / "bmi.toml").write_text(f"data = '{data_path}'\nparameters = '{parameters}'\narea_km2 = 200", "utf-8")
    XinanjiangBmi().initialize(str(directory / "bmi.toml"))


def fit_rules(scheme_directory, data_path, directory):
    floodfan.rules(data_path, lead="6h", classes=[100], scheme=scheme_directory)


def build_batch_job(scheme_directory, data_path, directory):
    (entry,) = read_manifest(pd.DataFrame({"name": ["Town"], "data": [data_path]})).entries
    return ForecastJob.from_entry(entry, scheme_directory, "unknown", ForecastOptions(), include_pages=False)


@pytest.mark.parametrize("run_basin", [run_adapter, initialize_bmi, fit_rules, build_batch_job])
@pytest.mark.parametrize(
    ("subdirectory", "expected_code"),
    [("", "systems.station_scheme_required"), ("stations/Town", "systems.scheme_needs_system")],
)
def test_scheme_does_not_run_without_its_system(
    schemes_directory, system_path, tmp_path, run_basin, subdirectory, expected_code
):
    with raises_input_error(expected_code):
        run_basin(schemes_directory / subdirectory, system_path.with_name("Town.csv"), tmp_path)


def test_batch_takes_the_scheme_of_a_headwater_station(schemes_directory, system_path, tmp_path):
    job = build_batch_job(schemes_directory / "stations/Spring", system_path.with_name("Spring.csv"), tmp_path)
    assert job.scheme_bytes[0] == (schemes_directory / "stations/Spring/scheme.json").read_bytes()


def test_rules_refuse_the_schemes_of_a_system_in_memory(system_scheme, system_path, tmp_path):
    with raises_input_error("exchange.basin_scheme_required"):
        fit_rules(system_scheme, system_path.with_name("Town.csv"), tmp_path)


def test_batch_refuses_a_system_in_its_manifest(schemes_directory, system_path, tmp_path):
    (entry,) = read_manifest(pd.DataFrame({"name": ["River"], "data": [system_path]})).entries
    with raises_input_error("exchange.system_in_manifest"):
        FitJob.from_entry(entry, seed=1)
    with raises_input_error("exchange.system_in_manifest"):
        build_batch_job(schemes_directory, system_path, tmp_path)


def test_fixed_from_refuses_the_directory_of_a_system(schemes_directory):
    with raises_input_error("systems.station_scheme_required"):
        read_settings({"fixed_from": schemes_directory}, step_h=3)
