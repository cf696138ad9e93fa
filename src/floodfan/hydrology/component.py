"""The protocol of a model component, its inputs, and the graph that connects components.

A reservoir or a routing method is a subclass of `ModelComponent`, which `BasinModel` connects. Branching, saved states
and restarts then include it. docs/methods/model.md lists the steps.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

OUTLET = "outlet"
SOIL_MEMORY_DAYS = 20

type BranchStates = dict[str, np.ndarray]
"""The (branch, row, member) state of each node of a `ModelGraph`. A node without state has no rows."""


class Forcing(NamedTuple):
    """The inputs of a model. The leading axes of each series are (step,), or (branch, step) in a branch."""

    rain_mm: np.ndarray  # (..., member), or (..., 1) if all members share it
    pet_mm: np.ndarray
    temp_c: np.ndarray  # read only by snow
    subbasin_rain_ratios: np.ndarray | None = None  # (..., sub-basin): its rain over the basin mean; None if uniform
    upstream_m3s: np.ndarray | None = None  # (..., inflow)

    def take(self, index: Any) -> Forcing:
        """Return every series indexed by `index` on its first axis."""
        selected: list[Any] = [None if series is None else series[index] for series in self]
        return Forcing(*selected)


class InitialFlows(NamedTuple):
    """The water in transit at the start of a segment of the record."""

    slow_mm: float  # groundwater outflow per step; NaN if the observed flow does not determine it
    quick_mm: float
    reaches_m3s: np.ndarray  # (reach, inflow and outflow, 1)


class Restart(NamedTuple):
    """What is known of an inter-segment gap, from which a model is initialised for the next segment."""

    rows: slice  # of the gap
    unknown_days: float  # at the start of the gap, with no rain data
    daily_forcing: Forcing | None  # for the rest of the gap
    daily_step_h: float
    initial_flows: InitialFlows

    @property
    def retained_fraction(self) -> float:
        """The fraction of a store's departure from its cold-start value that remains after `unknown_days`."""
        return math.exp(-self.unknown_days / SOIL_MEMORY_DAYS)


class ModelComponent(Protocol):
    """A process that turns inflow into outflow, for all members of an ensemble at once.

    Inflow and outflow have the shape (step, member), or (step, 1) if all members share them. Their unit is mm per step
    above runoff generation, and m³/s below it. A component must not modify its inflow.
    """

    @property
    def state_names(self) -> tuple[str, ...]:
        """The name of each row of the state."""
        return ()

    def get_state(self) -> np.ndarray:
        """Return a copy of all that is needed to resume a run, as (row, member). Override it with `state_names`."""
        return np.empty((0, 1))

    def set_state(self, state: np.ndarray) -> None:
        """Resume from a copy of `state`, as `get_state` returned it. Override it with `state_names`."""
        if len(state):
            raise NotImplementedError(f"{type(self).__name__} has state rows, but does not define set_state")

    @abstractmethod
    def run(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        """Advance the state through the steps of `forcing`, of which there may be none, and return the outflow."""

    def record_states(self, inflow: np.ndarray, forcing: Forcing, forks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `run`, but also return the (fork, row, member) state after each of `forks` steps.

        `forks` ascends to the length of `forcing`. An override only adds speed.
        """
        if not self.state_names:
            return self.run(inflow, forcing), np.empty((len(forks), 0, 1))
        outflows = []
        states = []
        for start, fork in pairwise([0, *forks]):
            outflows.append(self.run(inflow[start:fork], forcing.take(slice(start, fork))))
            states.append(self.get_state())
        return np.concatenate(outflows), np.stack(states)

    def run_from_states(
        self, inflow: np.ndarray, forcing: Forcing, states: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run each branch from its (branch, row, member) `states`, and return the outflow and the final states.

        The component's own state is unchanged. One without state receives the branches whole, so its `run` must accept
        the leading branch axis. An override only adds speed.
        """
        if not self.state_names:
            return self.run(inflow, forcing), states
        own_state = self.get_state()
        outflows = []
        final_states = []
        for branch, state in enumerate(states):
            self.set_state(state)
            outflows.append(self.run(inflow[branch], forcing.take(branch)))
            final_states.append(self.get_state())
        self.set_state(own_state)
        return np.stack(outflows), np.stack(final_states)

    def apply_restart(self, restart: Restart, daily_inflow: np.ndarray | None) -> np.ndarray | None:
        """Initialise the state after an inter-segment gap. By default, the state is unchanged.

        `daily_inflow` is the inflow in the steps of `restart.daily_forcing`, or None if it is unknown. Return the
        outflow in those steps, or None.
        """
        return daily_inflow


class Junction(ModelComponent):
    """A confluence, whose outflow is its inflow."""

    def run(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        return inflow


class Node(NamedTuple):
    """A component, whose inflow is the sum of the outflows of the nodes `upstream`, in that order, or else zero."""

    component: ModelComponent
    upstream: tuple[str, ...] = ()


class ModelGraph:
    """Named nodes that form a tree, and drain to the node `OUTLET`. The order of `nodes` is that of the state rows."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = dict(nodes)
        # If each node is listed once, a traversal from the outlet can meet no cycle, and runs no component twice.
        listed_names = [OUTLET, *(name for node in nodes.values() for name in node.upstream)]
        if sorted(listed_names) != sorted(nodes):
            raise ValueError(f"each node but {OUTLET!r} must be upstream of exactly one node, got {listed_names}")

    def insert_component(self, name: str, component: ModelComponent, *, below: str) -> None:
        """Route the outflow of the node `below` through `component`, whose state rows come after all others.

        With `below=OUTLET`, all flow passes through `component`.
        """
        if name in self.nodes or below not in self.nodes:
            raise ValueError(f"name={name!r} must be new, and below={below!r} one of {list(self.nodes)}")
        if below == OUTLET:
            self.nodes[name] = Node(component, self.nodes[OUTLET].upstream)
            self.nodes[OUTLET] = self.nodes[OUTLET]._replace(upstream=(name,))
            return
        for node_name, node in self.nodes.items():
            upstream = tuple(name if upstream_name == below else upstream_name for upstream_name in node.upstream)
            self.nodes[node_name] = node._replace(upstream=upstream)
        self.nodes[name] = Node(component, (below,))

    @property
    def state_names(self) -> tuple[str, ...]:
        """The name of each row of `state`, as NODE.ROW, such as runoff_0.WU."""
        return tuple(f"{name}.{row}" for name, node in self.nodes.items() for row in node.component.state_names)

    @property
    def state(self) -> np.ndarray:
        """A copy of all that is needed to resume a run, as (row, member). Assign to it to change the state."""
        return np.vstack([component.get_state() for component in self._list_stateful_components()])

    @state.setter
    def state(self, state: np.ndarray) -> None:
        if state.shape != (expected_shape := self.state.shape):
            raise ValueError(f"expected a state of shape {expected_shape}, got {state.shape}")
        components = self._list_stateful_components()
        end_rows = np.cumsum([len(component.state_names) for component in components])
        for component, rows in zip(components, np.split(state, end_rows[:-1]), strict=True):
            component.set_state(rows)

    def run(self, forcing: Forcing) -> np.ndarray:
        """Advance through the steps of `forcing`, and return the flow at the outlet in m³/s, as (step, member)."""
        return self.nodes[OUTLET].component.run(self.simulate_inflow(OUTLET, forcing), forcing)

    def simulate_inflow(self, name: str, forcing: Forcing) -> np.ndarray:
        """Advance only the nodes upstream of the node `name`, and return its inflow."""
        total = None
        for upstream_name in self.nodes[name].upstream:
            outflow = self.nodes[upstream_name].component.run(self.simulate_inflow(upstream_name, forcing), forcing)
            total = outflow if total is None else total + outflow
        return _build_zero_inflow(forcing) if total is None else total

    def run_branches(self, past: Forcing, forks: np.ndarray, futures: Sequence[Forcing]) -> list[np.ndarray]:
        """Advance through `past`. After each of `forks` steps, run each future from a copy of the state.

        `forks` ascends to the length of `past`. The `futures` are (branch, step), with a branch for each fork, and
        differ only in rain. Return the flow at the outlet for each future, in m³/s, as (branch, step, member).
        """
        states = self.record_states(past, forks)
        return [self.run_from_states(future, states)[0] for future in futures]

    def record_states(self, past: Forcing, forks: np.ndarray) -> BranchStates:
        """Advance through `past`, and return the state after each of `forks` steps. They ascend to its length."""
        if forks[-1] != len(past.pet_mm) or (np.diff(forks, prepend=0) < 0).any():
            raise ValueError(f"forks must ascend to the length of past, which is {len(past.pet_mm)}")
        states: BranchStates = {}

        def run_node(name: str, inflow: np.ndarray) -> np.ndarray:
            outflow, states[name] = self.nodes[name].component.record_states(inflow, past, forks)
            return outflow

        self._traverse(OUTLET, past, run_node)
        return states

    def run_from_states(self, forcing: Forcing, states: BranchStates) -> tuple[np.ndarray, BranchStates]:
        """Run each branch of the (branch, step) `forcing` from its `states`. The model's own state is unchanged.

        Return the flow at the outlet in m³/s, as (branch, step, member), and the final states.
        """
        if len(states[OUTLET]) != len(forcing.pet_mm):
            raise ValueError(f"forcing has {len(forcing.pet_mm)} branches, but there are {len(states[OUTLET])} forks")
        final_states: BranchStates = {}

        def run_node(name: str, inflow: np.ndarray) -> np.ndarray:
            outflow, final_states[name] = self.nodes[name].component.run_from_states(inflow, forcing, states[name])
            return outflow

        return self._traverse(OUTLET, forcing, run_node), final_states

    def apply_restart(self, restart: Restart) -> None:
        """Initialise every component after an inter-segment gap."""
        self._restart_node(OUTLET, restart)

    def _traverse(self, name: str, forcing: Forcing, run_node: Callable[[str, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the outflow of the node `name`. `run_node` maps a node's name and inflow to its outflow."""
        outflows = [self._traverse(upstream_name, forcing, run_node) for upstream_name in self.nodes[name].upstream]
        return run_node(name, reduce(np.add, outflows) if outflows else _build_zero_inflow(forcing))

    def _restart_node(self, name: str, restart: Restart) -> np.ndarray | None:
        component, upstream = self.nodes[name]
        outflows = [self._restart_node(upstream_name, restart) for upstream_name in upstream]
        known_outflows = [outflow for outflow in outflows if outflow is not None]
        is_inflow_known = 0 < len(known_outflows) == len(outflows)
        return component.apply_restart(restart, reduce(np.add, known_outflows) if is_inflow_known else None)

    def _list_stateful_components(self) -> list[ModelComponent]:
        return [node.component for node in self.nodes.values() if node.component.state_names]


def _build_zero_inflow(forcing: Forcing) -> np.ndarray:
    return np.zeros((*forcing.pet_mm.shape, 1))
