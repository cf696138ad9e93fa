import json

import pytest

import floodfan
from floodfan.reports.export import save_forecast
from floodfan.reports.pool_export import build_member_tables
from floodfan.reports.tables import write_csv
from floodfan.storage.container import write_json
from floodfan.storage.systems import encode_topology, get_station_path


@pytest.fixture(scope="module")
def stored_scheme(stored_scheme_directory):
    """The stored scheme has not converged. That is patched here, so that its warning does not mask others."""
    scheme = floodfan.load(stored_scheme_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(scheme.posterior), "converged", True)
        yield scheme


@pytest.fixture
def write_forecast(tmp_path):
    """Write the directory of a forecast with two steps and three members. Keywords override keys of forecast.json."""

    def write_directory(valid_times=("2020-07-01 11:00:00", "2020-07-01 14:00:00"), **overrides):
        directory = tmp_path / "forecast"
        directory.mkdir(exist_ok=True)
        summary = {
            "floodfan": "1",
            "basin": "呈村",
            "issued": "2020-07-01T08:00:00",
            "step_h": 3,
            "utc_offset_h": 8,
            "day_starts_h": None,
            "rain": "none",
            "rain_mm": {"q50": 0},
            "peak_m3s": {},
            "verdict": {"headline": "Headline.", "cautions": ["Caution."]},
            "what_if": {"wetness": None, "inflow_m3s": None},
        }
        (directory / "forecast.json").write_text(json.dumps(summary | overrides), "utf-8")
        quantile_header = "valid,observed,mean,q02.5,q50,q95"
        for name, header, rows in (
            ("forecast", quantile_header, (",21,10,20,33", ",51,40,50.1234,63")),
            ("level", quantile_header, (",2.1,1,2,3", ",5.1,4,5,6")),
            ("members", "valid,member_0,member_1,member_2", ("10,20,33", "40,50.1234,63")),
        ):
            lines = [header, *map(",".join, zip(valid_times, rows, strict=True))]
            (directory / f"{name}.csv").write_text("\n".join(lines), "utf-8")
        return directory

    return write_directory


@pytest.fixture(scope="session")
def saved_system_forecast(system_forecast, tmp_path_factory):
    """The stations' directories, with the reservoir's routing, and the topology. It has no pages, which are slow."""
    directory = tmp_path_factory.mktemp("system_forecast")
    write_json(encode_topology(system_forecast.topology), directory / "system_forecast.json")
    for name, forecast in system_forecast.stations.items():
        station_directory = directory / get_station_path(name)
        save_forecast(forecast, station_directory, include_pages=False)
        if forecast.pool:
            for table_name, table in ({"routing": forecast.pool.table} | build_member_tables(forecast.pool)).items():
                write_csv(table, station_directory / f"{table_name}.csv", system_forecast.step_h)
    return directory


@pytest.fixture(params=["<script>", "=1+1", "'; --", "../x"])
def special_text(request):
    """Text with characters that are special in XML, a spreadsheet, SQL or a path."""
    return request.param
