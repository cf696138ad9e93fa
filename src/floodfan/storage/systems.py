"""The codec of a river system's schemes: system.json, system.npz, and a scheme in `stations/` for each station."""

from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.river_system import FittedReach, Topology
from floodfan.forecasting.scheme import SchemeBasis
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.hydrology.reach import Reach, ReachLayer
from floodfan.storage.container import Arrays, Container, Metadata
from floodfan.storage.migration import read_scheme
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress
from floodfan.utils.text import encode_file_name

SYSTEM_CONTAINER = Container("system", Message("systems.kind_schemes"), format=1)


class _StoredSystem(NamedTuple):
    topology: Topology
    digests: dict[str, str]
    reaches: dict[str, FittedReach]
    correlation: pd.DataFrame
    noise: dict[str, np.ndarray]


def get_station_path(station: str) -> str:
    """Return the directory of `station`, relative to that of a system's schemes or forecast."""
    return f"stations/{encode_file_name(station)}"


def write_system(system: FittedSystem, directory: Path) -> None:
    """Write system.json and system.npz into the existing `directory`. The caller writes the stations' schemes."""
    metadata = {
        "floodfan": next(iter(system.schemes.values())).versions["floodfan"],
        **encode_topology(system.topology),
        "digests": {station: _compute_digest(scheme.basis) for station, scheme in system.schemes.items()},
        "reaches": {station: _encode_reach(reach) for station, reach in system.fitted_reaches.items()},
    }
    arrays = {"correlation": system.error_correlation.to_numpy(), "noise": np.array(list(system.noise.values()))}
    SYSTEM_CONTAINER.write_bytes(directory, SYSTEM_CONTAINER.pack(metadata, arrays))


def read_system_schemes(directory: Path, progress: Progress = ignore_progress) -> FittedSystem:
    """Read the schemes in `directory`. Raise InputError if one is missing or corrupt, or is from another fit."""
    stored = SYSTEM_CONTAINER.read(directory, _decode_system)
    schemes = {}
    for station in stored.topology.stations:
        station_directory = directory / get_station_path(station)
        schemes[station] = read_scheme(station_directory, progress=progress)
        if _compute_digest(schemes[station].basis) != stored.digests[station]:
            raise InputError(Message("systems.scheme_replaced", path=station_directory))
    return FittedSystem(
        topology=stored.topology,
        schemes=schemes,
        fitted_reaches=stored.reaches,
        error_correlation=stored.correlation,
        noise=stored.noise,
    )


def encode_topology(topology: Topology) -> Metadata:
    """Return the keys `name` and `stations`, which every stored result of a system has."""
    stations = [{"name": station, "upstream": sources} for station, sources in topology.upstream.items()]
    return {"name": topology.name, "stations": stations}


def decode_topology(metadata: Metadata) -> Topology:
    return Topology.from_links(metadata["name"], [(entry["name"], entry["upstream"]) for entry in metadata["stations"]])


def _decode_system(metadata: Metadata, arrays: Arrays) -> _StoredSystem:
    topology = decode_topology(metadata)
    stations = list(topology.stations)
    return _StoredSystem(
        topology=topology,
        digests={station: metadata["digests"][station] for station in stations},
        reaches={station: _decode_reach(metadata["reaches"][station]) for station in topology.downstream},
        correlation=pd.DataFrame(arrays["correlation"], stations, stations),
        noise=dict(zip(stations, arrays["noise"], strict=True)) if len(stations) > 1 else {},
    )


def _encode_reach(fitted: FittedReach) -> dict[str, Any]:
    layers = [
        {"above_m3s": above_m3s, "lag_h": lag_h, "KE": KE, "XE": XE, "segments": segment_count}
        for above_m3s, lag_h, KE, XE, segment_count in fitted.reach.layers
    ]
    return {"layers": layers, "loss_fraction": fitted.reach.loss_fraction, "source": fitted.source}


def _decode_reach(values: dict[str, Any]) -> FittedReach:
    layers = tuple(
        ReachLayer(layer["above_m3s"], layer["lag_h"], layer["KE"], layer["XE"], layer["segments"])
        for layer in values["layers"]
    )
    return FittedReach(Reach(layers, values["loss_fraction"]), values["source"])


def _compute_digest(basis: SchemeBasis) -> str:
    """Identify a fit by its parameters. Unlike its name and warning levels, a user cannot edit those."""
    return sha256(basis.member_parameters.xinanjiang.values.tobytes()).hexdigest()
