"""The fitted schemes of a river system, as plain data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from floodfan.domain.river_system import FittedReach, SystemConfig, Topology
from floodfan.forecasting.coupling import RiverModel
from floodfan.forecasting.scheme import FittedScheme
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_REACH_COLUMNS = "from", "to", "above_m3s", "travel_time_h", "lag_h", "KE", "XE", "segments", "loss_percent", "source"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedSystem:
    """Everything that `fit` produces for a system. Each scheme's `trial` scores the forecasts of the whole system."""

    topology: Topology
    schemes: Mapping[str, FittedScheme]  # in the order of `topology.stations`
    fitted_reaches: Mapping[str, FittedReach]  # by the station above each
    error_correlation: pd.DataFrame  # (station, station): of the errors of their local areas, in high water
    noise: Mapping[str, np.ndarray]  # as in `RiverModel`

    def __repr__(self) -> str:
        return f"<Schemes for {self.topology.name}: {', '.join(self.schemes)}>"

    @cached_property
    def model(self) -> RiverModel:
        forecasters = {station: scheme.forecaster for station, scheme in self.schemes.items()}
        return RiverModel(
            topology=self.topology, forecasters=forecasters, reaches=self.fitted_reaches, noise=self.noise
        )

    def select_stations(self, names: Collection[str]) -> FittedSystem:
        """Return the system of the stations `names`, which must include every station above any of them."""
        stations = [station for station in self.topology.stations if station in names]
        topology = Topology(self.topology.name, {station: self.topology.upstream[station] for station in stations})
        return FittedSystem(
            topology=topology,
            schemes={station: self.schemes[station] for station in stations},
            fitted_reaches={station: self.fitted_reaches[station] for station in topology.downstream},
            error_correlation=self.error_correlation.loc[stations, stations],
            noise={station: noise for station, noise in self.noise.items() if station in names},
        )

    def validate_config(self, config: SystemConfig) -> None:
        """Raise `InputError` if `config` has other stations, links or stated reaches than those that were fitted."""
        config.topology.validate_same_river(self.topology)
        for station, (layer, loss_fraction) in config.reaches.items():
            reach = self.fitted_reaches[station].reach
            if (layer and (layer,) != reach.layers) or loss_fraction not in (None, reach.loss_fraction):
                raise InputError(Message("systems.reach_changed", source=station))

    @property
    def step_h(self) -> float:
        return next(iter(self.schemes.values())).record.step_h

    @property
    def reaches(self) -> pd.DataFrame:
        """A row for each layer of each reach."""
        rows = [
            (
                *(station, self.topology.downstream[station], layer.above_m3s, layer.travel_time_h),
                *(layer.lag_h, layer.KE, layer.XE, layer.segment_count, 100 * reach.loss_fraction, source),
            )
            for station, (reach, source) in self.fitted_reaches.items()
            for layer in reach.layers
        ]
        return pd.DataFrame(rows, columns=_REACH_COLUMNS)
