"""Each command's Python call. `prepare_JOB` reads what the call needs, and returns the call."""

import shutil
from functools import partial

import floodfan

AREA_KM2 = 800


def _read_scheme_and_basin():
    return floodfan.load("../scheme"), floodfan.read_basin("hourly.csv", area_km2=AREA_KM2)


def prepare_check():
    return partial(floodfan.check, "gauges.csv", area_km2=AREA_KM2)


def prepare_simulate():
    return partial(floodfan.simulate, floodfan.read_basin("hourly.csv", area_km2=AREA_KM2), "sets.csv")


def prepare_fit():
    return partial(floodfan.fit, floodfan.read_basin("six_hourly.csv", area_km2=AREA_KM2))


def prepare_forecast():
    scheme, basin = _read_scheme_and_basin()
    return partial(scheme.forecast, basin)


def prepare_hindcast():
    scheme, basin = _read_scheme_and_basin()
    return partial(scheme.hindcast, basin, leads="3h,12h,24h")


def prepare_floods():
    scheme, basin = _read_scheme_and_basin()
    return partial(scheme.floods, basin)


def prepare_rules():
    return partial(floodfan.rules, "lake.csv", lead="3d", classes=[3.2, 3.5])


def prepare_export():
    return partial(floodfan.export, "issued", "issued.xml", zone="+08:00")


def prepare_archive():
    return floodfan.Archive("cycles.db").review


def prepare_route():
    return partial(floodfan.route, "reservoir.toml", "inflow.csv", level_m=118, release="free")


def prepare_critical_rainfall():
    return partial(floodfan.critical_rainfall, floodfan.load("../scheme"))


def prepare_document():
    return partial(floodfan.write_document, floodfan.load("../scheme"), "scheme.docx", overwrite=True)


def prepare_system_forecast():
    return partial(floodfan.load("../river_schemes").forecast, floodfan.read_system("river/system.toml"))


prepare_check_equivalent = prepare_check
prepare_archive_equivalent = prepare_archive


def prepare_batch_fit():
    def run_batch():
        floodfan.batch_fit("fits.csv", "fitted")
        shutil.rmtree("fitted")

    return run_batch


def prepare_batch_forecast():
    def run_batch():
        floodfan.batch_forecast("forecasts.csv", "batch", pages=2)
        shutil.rmtree("batch")

    return run_batch
