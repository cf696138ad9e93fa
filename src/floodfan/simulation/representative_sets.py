"""The few parameter sets whose mean flow stands for that of a whole ensemble."""

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.simulation.driver import Driver
from floodfan.simulation.members import SET_COUNT

_MAX_DAYS = 3650  # of the record; more would not change the choice


def move_representatives_first(
    record: Basin, parameter_sets: ParameterSets, runoff_model: type[RunoffComponent] | None = None
) -> ParameterSets:
    """Return `parameter_sets`, starting with the `SET_COUNT` whose mean flow in `record` is nearest to that of all.

    Forecasts run only those. Under a wide posterior, the mean of a random few is far noisier than the ensemble's.
    """
    driver = Driver(record)
    products = np.zeros((len(parameter_sets), len(parameter_sets)))
    model = driver.build_model(parameter_sets, runoff_model=runoff_model)
    for _, flow_m3s in driver.run_chunks(model, 0, min(len(record), record.count_steps(days=_MAX_DAYS))):
        departures = flow_m3s - flow_m3s.mean(1, keepdims=True)
        products += departures.T @ departures
    selected = select_subset(products, SET_COUNT)
    return parameter_sets.select_members(np.r_[selected, np.setdiff1d(np.arange(len(products)), selected)])


def select_subset(products: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices of vectors with a short sum, given their inner `products`, by repeated exchanges."""
    subsets = (np.arange(len(products))[:, None] + np.arange(count)) % len(products)
    for position in [*range(1, count), *range(count), *range(count)]:
        others = np.delete(subsets, position, axis=1)
        costs = products.diagonal() + 2 * products[others].sum(1)
        np.put_along_axis(costs, others, np.inf, axis=1)
        subsets[:, position] = costs.argmin(1)
    return subsets[products[subsets[:, :, None], subsets[:, None]].sum((1, 2)).argmin()]
