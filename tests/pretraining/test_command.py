"""The pre-training command, on a pool of two synthetic basins and with a small recipe."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import typer
from known_basins import AREA_KM2, generate_known_table
from pretrained_forecasters import build_case, issue_members
from typer.testing import CliRunner

from floodfan.fitting.pretrained import load_networks
from floodfan.postprocessing.members import NetworkShape
from floodfan.postprocessing.training import Schedule
from floodfan.pretraining.__main__ import run_pretraining
from floodfan.pretraining.pipeline import Recipe
from floodfan.verification.scores import compute_sorted_crps

BASIN_NAMES = "us_01000001", "us_02000001"
SMALL_RECIPE = partial(
    Recipe,
    synthetic_basin_count=0,
    fault_sample_count=1000,
    classifier_schedule=Schedule(60, batch_size=64, learning_rate=5e-3, weight_decay=0.1, uses_muon=True),
    known_rain_issue_count=300,
    unknown_rain_issue_count=300,
    shape=NetworkShape(issue_width=8, issue_depth=0, lead_width=8, lead_depth=0),
    error_schedule=Schedule(150, batch_size=32, learning_rate=1e-2, weight_decay=0.1),
)


def invoke_command(directory, held_out_region):
    app = typer.Typer()
    app.command()(run_pretraining)
    options = ["--cache", directory / "cache", "--out", directory / "networks.npz", "--without-region", held_out_region]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("floodfan.pretraining.__main__.Recipe", SMALL_RECIPE)
        return CliRunner().invoke(app, list(map(str, [directory, *options])), catch_exceptions=False)


@pytest.fixture(scope="module")
def pool_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pool")
    tables = [
        generate_known_table(days=1100, step_h=24, seed=seed).assign(basin=name, temp_c=15.0).reset_index()
        for seed, name in enumerate(BASIN_NAMES)
    ]
    pd.concat(tables).to_parquet(directory / "series.parquet")
    pd.DataFrame({"basin": BASIN_NAMES, "area_km2": AREA_KM2}).to_csv(directory / "basins.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def networks(pool_directory):
    invoke_command(pool_directory, "02")
    return load_networks(pool_directory / "networks.npz")


def test_trained_networks_beat_persistence_on_another_basin(networks):
    basin, forecaster = build_case("daily")
    error_model = replace(forecaster.error_model, network=networks.error_network)
    forecaster = replace(forecaster, fault_classifier=networks.fault_classifier, error_model=error_model)
    rows = np.arange(len(forecaster.record), len(basin) - 1)
    members = np.sort(issue_members(forecaster.create_engine(basin), rows, [1], "observed")[:, 0])
    observed_m3s = basin.flow_m3s[rows + 1]
    assert compute_sorted_crps(members, observed_m3s).mean() < 0.4 * abs(basin.flow_m3s[rows] - observed_m3s).mean()


@pytest.mark.usefixtures("networks")
def test_held_out_region_is_not_calibrated(pool_directory):
    assert [path.stem for path in (pool_directory / "cache").rglob("*.npz")] == [BASIN_NAMES[0]]


def test_unknown_region_is_usage_error(pool_directory):
    assert invoke_command(pool_directory, "2").exit_code == 2
