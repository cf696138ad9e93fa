from dataclasses import replace

import numpy as np
import pytest

import floodfan
from floodfan.calibration.reach_calibration import calibrate_reaches
from floodfan.demo.river import SyntheticStation, generate_river
from floodfan.domain.river_system import ReachConfig
from floodfan.hydrology.reach import Reach, ReachLayer

AREAS_KM2 = {"A": 1500, "B": 900, "local": 200}
TRUE_REACHES = {"A": Reach((ReachLayer(0, 20, 2, 0, 2),)), "B": Reach((ReachLayer(0, 2, 4, 0, 2),))}


@pytest.fixture(scope="module")
def tables():
    """Three unconnected synthetic areas under the same storms."""
    return generate_river([SyntheticStation(*item) for item in AREAS_KM2.items()], days=300, step_h=2)


def build_junction(tables, reaches):
    flows_m3s = {name: tables[name].flow_m3s.to_numpy() for name in reaches}
    basin = floodfan.read_basin(tables["local"], area_km2=AREAS_KM2["local"])
    arriving_m3s = sum(reach.route_series(flows_m3s[name], basin.step_h) for name, reach in reaches.items())
    return replace(basin, flow_m3s=basin.flow_m3s + arriving_m3s), flows_m3s


def test_each_tributary_gets_its_own_lag_and_travel_time(tables):
    fitted = calibrate_reaches(*build_junction(tables, TRUE_REACHES), {})
    for name, (reach, source) in fitted.items():
        [true_layer] = TRUE_REACHES[name].layers
        assert source == "calibrated"
        assert reach.loss_fraction == 0
        assert reach.layers[0].travel_time_h == pytest.approx(true_layer.travel_time_h, abs=1.5)
        assert reach.layers[0].lag_h == pytest.approx(true_layer.lag_h, abs=1.5)


def test_flood_plain_gets_a_slower_upper_layer(tables):
    bankfull_m3s = tables["A"].flow_m3s.quantile(0.95)
    layers = ReachLayer(0, 4, 1, 0, 2), ReachLayer(bankfull_m3s, 8, 6, 0, 2)
    reach, _ = calibrate_reaches(*build_junction(tables, {"A": Reach(layers)}), {})["A"]
    assert [layer.travel_time_h for layer in reach.layers] == pytest.approx([6, 20], abs=1.5)


def test_loss_is_found_if_the_lower_gauge_has_too_little_water(tables):
    junction = build_junction(tables, {"A": TRUE_REACHES["A"]._replace(loss_fraction=0.2)})
    assert calibrate_reaches(*junction, {})["A"].reach.loss_fraction == pytest.approx(0.2, abs=0.03)
    assert calibrate_reaches(*junction, {"A": ReachConfig(loss_fraction=0)})["A"].reach.loss_fraction == 0


def test_given_reach_is_kept_while_the_other_is_calibrated(tables):
    [layer] = TRUE_REACHES["A"].layers
    fitted = calibrate_reaches(*build_junction(tables, TRUE_REACHES), {"A": ReachConfig(layer)})
    assert fitted["A"] == (TRUE_REACHES["A"], "given")
    assert fitted["B"].reach.layers[0].travel_time_h == pytest.approx(10, abs=1.5)


def test_gaps_upstream_do_not_bias_the_travel_time(tables):
    basin, flows_m3s = build_junction(tables, {"A": TRUE_REACHES["A"]})
    is_missing = np.arange(len(basin)) % 400 < 60
    reach, _ = calibrate_reaches(basin, {"A": np.where(is_missing, np.nan, flows_m3s["A"])}, {})["A"]
    assert reach.layers[0].travel_time_h == pytest.approx(24, abs=1.5)


def test_reach_above_an_ungauged_station_is_estimated(tables):
    basin, flows_m3s = build_junction(tables, {"A": TRUE_REACHES["A"]})
    reach, source = calibrate_reaches(replace(basin, flow_m3s=basin.flow_m3s * np.nan), flows_m3s, {})["A"]
    assert source == "estimated"
    assert 0 < reach.layers[0].travel_time_h < 24
