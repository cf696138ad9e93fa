"""The parameters of a scheme's two runoff models."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.hydrology.auxiliary_runoff import AuxiliaryRunoffModel
from floodfan.hydrology.basin_model import BasinModel, get_runoff_model
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.simulation.driver import Driver

SET_COUNT = 4  # of each model's parameter sets that are assimilated and run on future rain


class RunoffModel(NamedTuple):
    """One runoff structure, with `SET_COUNT` parameter sets."""

    name: str
    component: type[RunoffComponent]
    sets: ParameterSets

    def repeat_sets(self, member_count: int) -> ParameterSets:
        """Return `member_count` members, of which member m has the set m % `SET_COUNT`."""
        return self.sets.select_members(np.arange(member_count) % SET_COUNT)

    def build_model(self, driver: Driver, member_count: int, state: np.ndarray | None = None) -> BasinModel:
        return driver.build_model(self.repeat_sets(member_count), runoff_model=self.component, state=state)

    def route_inflow(self, driver: Driver, upstream_m3s: np.ndarray) -> np.ndarray:
        """Return the (case, step) flow at the outlet of an empty river, for the (case, step, inflow) `upstream_m3s`."""
        zeros = np.zeros(upstream_m3s.shape[:2])
        forcing = Forcing(zeros[..., None], zeros, zeros, upstream_m3s=upstream_m3s)
        no_past = forcing.take((0, slice(0)))
        model = self.build_model(driver, SET_COUNT)
        model.state = np.zeros_like(model.state)  # a cold start has soil water, which would seep
        return model.run_branches(no_past, np.zeros(len(zeros), int), [forcing])[0].mean(-1)


class MemberParameters(NamedTuple):
    xinanjiang: ParameterSets  # drawn from the posterior
    auxiliary: ParameterSets

    def simulate_mean_flow(self, record: Basin) -> np.ndarray:
        """Return the (step,) mean flow in m³/s of both models' first sets, or NaN between segments."""
        driver = Driver(record)
        flows_m3s = [driver.simulate_flow(model.build_model(driver, SET_COUNT)) for model in self.list_models()]
        return np.hstack(flows_m3s).mean(1)

    def list_models(self) -> tuple[RunoffModel, ...]:
        """Return Xin'anjiang and the auxiliary model, each with its first sets, which repeat if it has too few."""
        xinanjiang, auxiliary = (sets.select_members(np.arange(SET_COUNT) % len(sets)) for sets in self)
        return (
            RunoffModel("xinanjiang", get_runoff_model(xinanjiang.names), xinanjiang),
            RunoffModel("auxiliary", AuxiliaryRunoffModel, auxiliary),
        )


def fill_flow(record: Basin, simulated_m3s: np.ndarray) -> Basin:
    """Return `record` with `simulated_m3s` wherever no flow was observed."""
    return replace(record, flow_m3s=np.where(np.isnan(record.flow_m3s), simulated_m3s, record.flow_m3s))
