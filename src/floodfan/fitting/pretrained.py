"""The pre-trained networks that ship with the package, and their form as named arrays."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from floodfan.assimilation.quality_control import FaultClassifier
from floodfan.postprocessing.error_model import ErrorNetwork
from floodfan.postprocessing.lead_features import Inputs
from floodfan.postprocessing.network import InputLayout, Weights

PRETRAINED_PATH = Path(__file__).with_name("pretrained.npz")

_ERROR_LAYOUT_KEYS = Inputs(issue="errors.issue_inputs", dry="errors.dry_inputs", wet="errors.wet_inputs")


class Networks(NamedTuple):
    fault_classifier: FaultClassifier
    error_network: ErrorNetwork


@cache
def load_networks(path: Path = PRETRAINED_PATH) -> Networks:
    with np.load(path) as arrays:
        return decode_networks(arrays)


def save_networks(networks: Networks, path: Path) -> None:
    np.savez_compressed(path, allow_pickle=False, **encode_networks(networks))


def encode_networks(networks: Networks) -> dict[str, np.ndarray]:
    """Schemes store their networks under these keys too."""
    classifier, network = networks
    arrays = {}
    for key, layout in (("faults.inputs", classifier.layout), *zip(_ERROR_LAYOUT_KEYS, network.layouts, strict=True)):
        arrays[f"{key}.names"] = np.array(layout.names)
        arrays[f"{key}.mean"] = layout.mean
        arrays[f"{key}.deviation"] = layout.deviation
    for key, weights in (("faults.layers", classifier.weights), ("errors.layers", network.weights)):
        arrays |= {f"{key}.{name}": weights[name] for name in sorted(weights)}
    return arrays


def decode_networks(arrays: Mapping[str, np.ndarray]) -> Networks:
    def decode_layout(key: str) -> InputLayout:
        return InputLayout(tuple(arrays[f"{key}.names"].tolist()), arrays[f"{key}.mean"], arrays[f"{key}.deviation"])

    def decode_weights(prefix: str) -> Weights:
        keys = [key for key in arrays if key.startswith(prefix)]
        return {key.removeprefix(prefix): np.array(arrays[key], np.float32, order="C") for key in keys}

    return Networks(
        FaultClassifier(decode_layout("faults.inputs"), decode_weights("faults.layers.")),
        ErrorNetwork(Inputs(*map(decode_layout, _ERROR_LAYOUT_KEYS)), decode_weights("errors.layers.")),
    )
