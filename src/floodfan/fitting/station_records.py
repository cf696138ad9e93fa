"""The record on which one station of a river system is fitted: its own, with the routed flow of those above it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import prepare_for_fit, resolve_settings, select_floods
from floodfan.calibration.holdout_split import can_hold_out, find_first_holdout_row
from floodfan.calibration.reach_calibration import calibrate_reaches, fill_flow_gaps
from floodfan.calibration.system_check import add_unrouted_inflow
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.river_system import FittedReach, RiverSystem, remove_system_inflow, set_system_inflow
from floodfan.domain.settings import Settings


class StationRecord(NamedTuple):
    basin: Basin
    settings: Settings  # resolved
    floods: list[Flood]
    first_holdout_row: int | None  # None if the record has too little flow to hold any back
    reaches: dict[str, FittedReach]  # into it, by the station above each


def prepare_station(
    system: RiverSystem, station: str, outflows: Mapping[str, pd.Series], settings: Settings
) -> StationRecord:
    """Return the record of `station`. Raise `InputError` if it cannot be fitted.

    Its reaches are calibrated before the holdout, so that both fits have the same inflow, and the test is unseen.
    """
    basin = add_unrouted_inflow(system, station, outflows)
    settings = resolve_settings(basin, settings)
    basin = prepare_for_fit(basin, settings)
    floods = select_floods(basin, settings)
    first_holdout_row = (
        find_first_holdout_row(basin, floods, settings) if can_hold_out(basin, floods, settings) else None
    )
    sources = system.config.topology.upstream[station]
    if not sources:
        return StationRecord(basin, settings, floods, first_holdout_row, {})

    training_record = remove_system_inflow(basin).head(first_holdout_row or len(basin))
    flows_m3s = {name: outflows[name].reindex(training_record.times).to_numpy() for name in sources}
    reaches = calibrate_reaches(training_record, flows_m3s, system.config.reaches)
    inflow_m3s = np.zeros(len(basin))
    for name, (reach, _) in reaches.items():
        outflow_m3s = outflows[name]
        routed_m3s = pd.Series(
            reach.route_series(fill_flow_gaps(outflow_m3s.to_numpy()), basin.step_h), outflow_m3s.index
        )
        inflow_m3s += routed_m3s.mask(outflow_m3s.isna()).reindex(basin.times).to_numpy()
    return StationRecord(set_system_inflow(basin, inflow_m3s), settings, floods, first_holdout_row, reaches)
