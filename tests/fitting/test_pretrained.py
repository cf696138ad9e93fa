import numpy as np

from floodfan.fitting.pretrained import PRETRAINED_PATH, encode_networks, load_networks, save_networks
from floodfan.postprocessing.lead_features import BASIN_SPECIFIC_INPUTS


def test_shipped_weights_are_under_five_megabytes():
    assert PRETRAINED_PATH.stat().st_size < 5_000_000


def test_saved_networks_load_unchanged(tmp_path):
    save_networks(load_networks(), tmp_path / "networks.npz")
    np.testing.assert_equal(encode_networks(load_networks(tmp_path / "networks.npz")), encode_networks(load_networks()))


def test_shipped_weights_ignore_season_and_clock():
    network = load_networks().error_network
    weights = [
        network.weights[layer_name][:-1][np.isin(layout.names, BASIN_SPECIFIC_INPUTS)].ravel()
        for layer_name, layout in zip(("issue.input", "dry.input", "wet.input"), network.layouts, strict=True)
    ]
    assert abs(np.concatenate(weights)).max() < 1e-6
