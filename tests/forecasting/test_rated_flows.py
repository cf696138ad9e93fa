from dataclasses import replace

import numpy as np
import pytest
from assertions import list_codes
from forecast_helpers import STEP, find_steepest_rise
from hypothesis import given, settings
from hypothesis import strategies as st
from known_basins import build_basin_with_levels

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.suspect_values import Ruling
from floodfan.forecasting.rated_flows import fill_flows_from_levels


@pytest.fixture(scope="module")
def complete(table):
    return build_basin_with_levels(table, 0.01)


@pytest.fixture(scope="module")
def sparse(complete):
    """Levels in every step, and flows in half of them."""
    is_missing = np.random.default_rng(1).random(len(complete)) < 0.5
    return replace(complete, flow_m3s=np.where(is_missing, np.nan, complete.flow_m3s))


def remove_flows(basin, first_time):
    return replace(basin, flow_m3s=np.where(basin.times >= first_time, np.nan, basin.flow_m3s))


def test_every_level_gives_a_flow_near_the_true_one(scheme, complete, sparse):
    is_late = complete.times >= "2004"
    filled_m3s = fill_flows_from_levels(sparse, scheme.record).flow_m3s
    np.testing.assert_allclose(filled_m3s[is_late], complete.flow_m3s[is_late], rtol=0.1, atol=0.5)


def test_recorded_flows_are_kept(scheme, sparse):
    is_recorded = ~np.isnan(sparse.flow_m3s)
    filled_m3s = fill_flows_from_levels(sparse, scheme.record).flow_m3s
    np.testing.assert_equal(filled_m3s[is_recorded], sparse.flow_m3s[is_recorded])


@settings(max_examples=5)
@given(st.integers(1, 7000))
def test_later_rows_change_no_flow(scheme, sparse, row_count):
    expected_m3s = fill_flows_from_levels(sparse, scheme.record).flow_m3s[:row_count]
    np.testing.assert_equal(fill_flows_from_levels(sparse.head(row_count), scheme.record).flow_m3s, expected_m3s)


def test_each_level_uses_configured_curve_of_its_time(scheme, complete):
    curves = [
        {"level_m": [20.0, 30.0], "flow_m3s": [0, 100]},
        {"start": "2004-01-01", "level_m": [20.0, 30.0], "flow_m3s": [0, 200]},
    ]
    basin = replace(remove_flows(complete, "2001"), config=BasinConfig.model_validate({"rating": curves}))
    expected_m3s = (basin.level_m - 20).clip(min=0) * np.where(basin.times < "2004", 10, 20)
    np.testing.assert_allclose(fill_flows_from_levels(basin, scheme.record).flow_m3s, expected_m3s)


def test_levels_on_new_datum_give_no_flow(scheme, complete):
    basin = replace(complete, level_m=complete.level_m + (complete.times >= "2004-06-01"))
    filled = fill_flows_from_levels(remove_flows(basin, "2004-07-01"), scheme.record)
    assert np.isnan(filled.flow_m3s[basin.times >= "2004-07-01"]).all()


def test_rejected_level_gives_no_flow(scheme, complete):
    basin = remove_flows(complete, complete.times[-2])
    ruling = Ruling("reject", "level_m", basin.times[-1], basin.level_m[-1])
    assert np.isnan(fill_flows_from_levels(basin, scheme.record, [ruling]).flow_m3s[-2:]).tolist() == [False, True]


def test_hindcast_uses_levels_as_forecast_does_and_does_not_score_them(scheme, table, complete):
    issue_time = find_steepest_rise(table)
    is_missing = (complete.times > issue_time - 4 * STEP) & (complete.times <= issue_time + STEP)
    basin = replace(complete, flow_m3s=np.where(is_missing, np.nan, complete.flow_m3s)).until(issue_time + 9 * STEP)
    hindcast = scheme.hindcast(basin, leads="6h", start=issue_time)
    forecast = scheme.forecast(basin.until(issue_time))
    columns = ["q05", "q50", "q95"]
    np.testing.assert_allclose(hindcast.table[columns][:1], forecast.table[columns][:1], rtol=1e-4)
    assert forecast.is_flow_rated
    assert np.isnan(hindcast.table.observed[0])
    assert hindcast.scores.cases.iloc[0] == 7
    assert "forecasting.rated_flows_unscored" in list_codes(hindcast.notes)
