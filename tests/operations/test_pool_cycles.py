"""Forecasts from a synthetic pool's levels. The stored sample scheme stands in for one that was fitted on them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import floodfan
from floodfan.storage.cycles import compute_basis_digest
from floodfan.storage.schemes import write_scheme

SAMPLES = Path(__file__).parents[1] / "stored" / "format_5"
FITTED_DAYS = 800
SURFACE_M2 = 2e7
RESERVOIR = "[reservoir]\ncurve = { level_m = [100, 300], storage_m3 = [0, 4e9] }\nspillway = 0"


@pytest.fixture(scope="module")
def table():
    """The river's flow fills a pool whose level is read to 1 cm, with the mean of the last month released."""
    river = pd.read_csv(SAMPLES / "river.csv")
    inflow_m3s = river.pop("flow_m3s").interpolate()
    release_m3s = inflow_m3s.rolling(30, min_periods=1).mean().round(1)
    level_m = 150 + 86_400 * (inflow_m3s - release_m3s).cumsum() / SURFACE_M2
    return river.assign(库水位=level_m.round(2), 出库流量=release_m3s)


@pytest.fixture(scope="module")
def pool_scheme(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pool")
    scheme = floodfan.load(SAMPLES / "scheme")
    table[:FITTED_DAYS].to_csv(directory / "data.csv", index=False)
    toml = f'area_km2 = {scheme.record.area_km2}\nfiles = "data.csv"\nstamps = {{ rain = "start" }}\n{RESERVOIR}'
    (directory / "basin.toml").write_text(toml, "utf-8")
    forecaster = replace(scheme.forecaster, record=floodfan.read_basin(directory / "basin.toml"), checkpoints=None)
    return replace(scheme, forecaster=forecaster, trial=None)


def test_reservoir_and_its_series_are_stored_with_the_scheme(pool_scheme, tmp_path):
    write_scheme(pool_scheme, tmp_path)
    loaded = floodfan.load(tmp_path)
    assert loaded.record.config.reservoir == pool_scheme.record.config.reservoir
    assert compute_basis_digest(loaded.basis) == compute_basis_digest(pool_scheme.basis)
    pd.testing.assert_frame_equal(loaded.record.table(), pool_scheme.record.table())


def test_latest_level_updates_the_forecast(pool_scheme, table):
    raised = table.copy()
    raised.loc[len(table) - 1, "库水位"] += 0.02
    first_m3s = [pool_scheme.forecast(data[FITTED_DAYS:]).table.q50.iloc[0] for data in (table, raised)]
    assert first_m3s[1] > 1.05 * first_m3s[0]


def test_hindcast_equals_forecast_from_the_rows_so_far(pool_scheme, table):
    row = len(table) - 12
    forecast = pool_scheme.forecast(table[FITTED_DAYS : row + 1])
    hindcast = pool_scheme.hindcast(table[FITTED_DAYS:], start=table.iloc[row, 0], leads=["1d"], rain="unknown").table
    np.testing.assert_allclose(hindcast.q50[hindcast.issued == forecast.issued], forecast.table.q50[:1], rtol=1e-4)


def test_archive_stores_readings_and_a_corrected_level_revises_the_inflow(pool_scheme, table, tmp_path):
    path = tmp_path / "archive.db"
    mistyped = table.copy()
    mistyped.loc[len(table) - 2, "库水位"] += 10
    pool_scheme.forecast(mistyped[:-2], archive=path)
    assert np.isnan(pool_scheme.forecast(mistyped[-2:-1], archive=path).history.flow_m3s[-1])
    pool_scheme.forecast(table[-1:], archive=path)
    corrected = pool_scheme.forecast(table[-2:-1][[table.columns[0], "库水位"]], archive=path)
    np.testing.assert_allclose(corrected.members, pool_scheme.forecast(table).members, rtol=1e-4)
    variables = set(floodfan.Archive(path).list_observations().variable)
    assert variables == {"rain_mm", "pet_mm", "temp_c", "pool_level_m", "release_m3s"}
