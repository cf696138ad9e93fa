"""The regional prior, learned from synthetic basins whose routing depends on their slope."""

import numpy as np
import pandas as pd
import pytest
import synthetic
from known_basins import TRUTH

import floodfan
from floodfan.calibration.basin_attributes import compute_attributes
from floodfan.calibration.priors import build_prior
from floodfan.calibration.regional_prior import compute_regional_ranges, load_regional_model, save_regional_model
from floodfan.domain.settings import Attributes
from floodfan.pretraining import regional_model
from floodfan.pretraining.pool import PoolBasin


def build_pool_basin(seed):
    rng = np.random.default_rng(seed)
    slope_percent = 30 if seed % 2 else 2
    table = synthetic.generate_weather(days=730, step_h=24, seed=seed) * rng.uniform(0.8, 1.2, 2)
    table["temp_c"] = np.where(rng.random(len(table)) < rng.uniform(0, 0.01), -1.0, 15.0)
    area_km2 = rng.uniform(200, 400)
    values = TRUTH | {"CS": 0.2 if slope_percent > 10 else 0.75}
    flow_m3s = floodfan.simulate(floodfan.read_basin(table, area_km2=area_km2), values)[0].to_numpy()
    table["flow_m3s"] = flow_m3s * np.exp(0.05 * rng.standard_normal(len(table)))
    others = dict(zip(("elevation_m", "clay_percent", "sand_percent"), rng.uniform(10, 40, 3).tolist(), strict=True))
    return PoolBasin(
        floodfan.read_basin(table, area_km2=area_km2), "01", Attributes(slope_percent=slope_percent, **others)
    )


def test_prior_learns_that_steep_basins_drain_faster(monkeypatch, tmp_path):
    monkeypatch.setattr(
        regional_model, "map_basins", lambda function, basins: map(function, basins, range(len(basins)), strict=True)
    )
    monkeypatch.setattr(regional_model, "_RIDGE_PENALTY", 2)
    save_regional_model(
        regional_model.learn_regional_model([*map(build_pool_basin, range(16))]), tmp_path / "model.npz"
    )
    model = load_regional_model(tmp_path / "model.npz")

    def predict_recession(basin):
        moments = model.predict_moments("textbook", compute_attributes(basin.record, basin.attributes))
        prior = build_prior(moments.names, compute_regional_ranges(basin.record, "textbook"), {}, moments)
        return pd.Series(prior.from_normal(np.zeros(len(prior.names))), prior.names).CS

    flat, steep = np.reshape([predict_recession(build_pool_basin(seed)) for seed in range(100, 108)], (-1, 2)).mean(0)
    assert flat > steep + 0.2
    assert (flat + steep) / 2 == pytest.approx(0.5, abs=0.15)
