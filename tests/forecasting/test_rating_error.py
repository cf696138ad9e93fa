"""Synthetic levels that scatter around a known rating."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from known_basins import build_basin_with_levels, compute_true_level_m

from floodfan.domain.basin_config import RatingCurve
from floodfan.forecasting.rating_error import add_rating_error
from floodfan.forecasting.water_levels import compute_levels, select_rating

SCATTER_M = 0.1


def configure_true_rating(basin, max_flow_m3s):
    flows_m3s = np.linspace(0, max_flow_m3s**0.5, 200) ** 2
    curve = RatingCurve(level_m=compute_true_level_m(flows_m3s).tolist(), flow_m3s=flows_m3s.tolist())
    return replace(basin, config=basin.config.model_copy(update={"rating": [curve]}))


def forecast_levels(basin, flow_m3s):
    """Return the (lead, member) levels of members that all have `flow_m3s`."""
    rating = select_rating(basin, basin)
    members_m3s = pd.DataFrame(np.full((8, 256), flow_m3s))
    return add_rating_error(compute_levels(basin, rating, members_m3s), rating, basin, members_m3s).members


@pytest.mark.parametrize("is_configured", [False, True])
def test_levels_of_a_known_flood_have_the_scatter_of_the_record(table, is_configured):
    basin = build_basin_with_levels(table, SCATTER_M)
    if is_configured:
        basin = configure_true_rating(basin, 2 * table.flow_m3s.max())
    assert forecast_levels(basin, table.flow_m3s.quantile(0.99)).iloc[-1].std() == pytest.approx(SCATTER_M, rel=0.15)


def test_error_is_smaller_near_an_observed_level(table):
    basin = build_basin_with_levels(table, SCATTER_M).until(table.flow_m3s["2004":].idxmax())
    deviations_m = forecast_levels(basin, basin.flow_m3s[-1]).std(axis=1)
    assert deviations_m.iloc[0] < 0.7 * deviations_m.iloc[-1]


def test_rating_without_pairs_has_an_error_only_beyond_its_end(basin):
    basin = configure_true_rating(basin, 400)
    assert np.ptp(forecast_levels(basin, 390)) == 0
    members_m = forecast_levels(basin, 800).iloc[-1]
    assert members_m.std() == pytest.approx(0.2 * (members_m.median() - compute_true_level_m(400)), rel=0.01)


def test_forecast_levels_include_the_error(scheme, table, rising_time):
    forecast = scheme.forecast(build_basin_with_levels(table, SCATTER_M), at=rising_time)
    errors_m = forecast.levels.members - forecast.levels.convert_to_level(forecast.members.to_numpy())
    assert 0.5 * SCATTER_M < errors_m.std(axis=1).max() < 1.2 * SCATTER_M
