"""The check of a river system: each station's record, with the flow of the stations above it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import CheckedRecord
from floodfan.calibration.reach_calibration import fill_flow_gaps
from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import build_mask, find_runs
from floodfan.domain.river_system import RiverSystem, Topology, set_system_inflow
from floodfan.preprocessing.faults import remove_flow_spikes


@dataclass(frozen=True, eq=False, repr=False)
class CheckedSystem:
    topology: Topology
    stations: Mapping[str, CheckedRecord]  # each basin has the unrouted sum of the flows directly above it

    def __repr__(self) -> str:
        refused = [station for station, checked in self.stations.items() if checked.refusal_message]
        return f"<Check of {self.topology.name}: {len(self.stations)} stations, {len(refused)} refused>"


def get_observed_outflow(basin: Basin) -> pd.Series:
    """Return what left `basin`, by time. Gaps of up to a day are interpolated, and longer ones are NaN."""
    flow_m3s = basin.release_m3s if basin.has_pool else remove_flow_spikes(basin).flow_m3s
    long_gaps = find_runs(np.isnan(flow_m3s), basin.count_steps(days=1) + 1)
    return pd.Series(fill_flow_gaps(flow_m3s), basin.times).mask(build_mask(long_gaps, len(basin)))


def add_unrouted_inflow(system: RiverSystem, station: str, outflows: Mapping[str, pd.Series]) -> Basin:
    """Return the basin of `station` with the sum of the `outflows` directly above it, which serves to check it."""
    basin = system.basins[station]
    flows_m3s = [outflows[name].reindex(basin.times) for name in system.config.topology.upstream[station]]
    return set_system_inflow(basin, np.sum(flows_m3s, axis=0)) if flows_m3s else basin
