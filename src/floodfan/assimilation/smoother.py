"""The rain that best explains a window of observed flow: one analysis of a fixed-lag variational smoother.

The window has `WINDOW_BLOCK_COUNT` blocks, and each has one control x with a standard normal prior. The rain of a step
is its prior plus x times its standard deviation. With e the mean error of the `sqrt_flow` in a block, the cost is

    Σ x² + Σ ((e - correlation × e_previous) / deviation)²

The errors are autoregressive, so that a persistent bias of the model implies no rain. A Gauss-Newton step takes its
Jacobian from secants of one standard deviation, which cross the threshold of a dry soil. Its length is the
likelihood-weighted mean of several. Each hypothesis runs in its own lanes of the vectorised kernel.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.compiled_component import KernelPointer, call_kernel, to_kernel_array
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import MAX_LAG_H, RiverNetwork
from floodfan.hydrology.simd import LANE_COUNT, kernel
from floodfan.simulation.members import SET_COUNT, RunoffModel
from floodfan.simulation.profile import WINDOW_BLOCK_COUNT, BasinProfile
from floodfan.utils.compilation import compile_inline, compile_subroutine

_HYPOTHESIS_COUNT = LANE_COUNT // SET_COUNT
_STEP_LENGTHS = 0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.4, 2.0  # one for each hypothesis
_ERROR_CORRELATION = 0.85  # between consecutive blocks
_ERROR_PER_SQRT_FLOW = 0.07
_MIN_ERROR = 0.015
_SWEEP_COUNT = 24  # of the coordinate descent that solves the bounded least-squares problem


class Windows(NamedTuple):
    """The problems to solve. Arrays are (analysis, step), unless noted."""

    first_rows: np.ndarray  # (analysis,)
    rain_mm: np.ndarray  # the prior mean
    deviation_mm: np.ndarray  # the prior standard deviation
    sqrt_flow: np.ndarray  # NaN where it is missing or rejected
    iteration_counts: np.ndarray  # (analysis,)


class _KernelModel(NamedTuple):
    """The lumped model. The state rows of its runoff are followed by those of its snow, if it has any."""

    runoff_kernel: KernelPointer
    parameters: np.ndarray  # (row, lane)
    runoff_row_count: int
    snow_kernel: KernelPointer  # not called if `snow_parameters` is empty
    snow_parameters: np.ndarray
    weather: np.ndarray
    inflow: np.ndarray
    flow_per_mm: float  # in units of the mean flow


class RainSmoother:
    """Analyses with a lumped copy of `runoff_model`, whose states it keeps at the start of each block.

    `weather` is the (step, evaporation and temperature) of `history`. `inflow` is its (step,) routed upstream inflow,
    in units of the mean flow.
    """

    def __init__(
        self,
        runoff_model: RunoffModel,
        history: Basin,
        network: RiverNetwork,
        profile: BasinProfile,
        weather: np.ndarray,
        inflow: np.ndarray,
    ) -> None:
        self.model = BasinModel(
            _add_reach_delay(runoff_model.repeat_sets(LANE_COUNT), network),
            step_h=history.step_h,
            area_km2=history.area_km2,
            runoff_model=runoff_model.component,
        )
        self._history = history
        self._profile = profile
        self._runoff: Any = self.model.nodes["runoff_0"].component
        self._snow: Any = self.model.nodes["snow_0"].component if "snow_0" in self.model.nodes else None
        self._runoff_row_count = len(self._runoff.state_names)
        self._weather = to_kernel_array(weather)
        self._inflow = to_kernel_array(inflow)
        self._block_states = np.zeros((len(history) // profile.unit_steps + 2, len(self.model.state), SET_COUNT))

    def commit_blocks(self, windows: Windows, committed_mm: np.ndarray) -> None:
        """Analyse consecutive windows, advance `model` through the first block of each, and record that block's rain.

        The first window starts at the present state of `model`. `committed_mm` has a value for each row.
        """
        if len(windows.first_rows):
            self.record_state(windows.first_rows[0])
            model = self._build_kernel_model()
            _run_analyses(model, windows, windows.first_rows, committed_mm, self._block_states, True)
            last_state = self._block_states[windows.first_rows[-1] // self._profile.unit_steps + 1]
            self.model.state = np.tile(last_state, _HYPOTHESIS_COUNT)

    def record_state(self, row: int) -> None:
        """Keep the present state of `model` as that of the block which starts at `row`."""
        self._block_states[row // self._profile.unit_steps] = self.model.state[:, :SET_COUNT]

    def analyze(self, windows: Windows, committed_mm: np.ndarray) -> np.ndarray:
        """Return the (analysis, step) rain of independent `windows`, each of which follows the committed rain."""
        block_rows = self._profile.find_block_starts(self._history, windows.first_rows)
        return _run_analyses(self._build_kernel_model(), windows, block_rows, committed_mm, self._block_states, False)

    def describe_states(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the soil water and the snow at the start of the block of each of `rows`."""
        states = self._block_states[self._profile.find_block_starts(self._history, rows) // self._profile.unit_steps]
        capacity = self._runoff.get_soil_capacity()[:, :SET_COUNT].sum(0)
        snow_mm = states[:, self._runoff_row_count : -1].reshape(len(rows), -1)
        band_count = max(snow_mm.shape[1], 1)
        return {
            "soil_moisture": (states[:, : len(self._runoff.stores.soil)].sum(1) / capacity).mean(1),
            "log_snow": np.log1p(snow_mm.sum(1) / band_count),
            "snow_cover": np.tanh(snow_mm / 10).sum(1) / band_count,
        }

    def _build_kernel_model(self) -> _KernelModel:
        runoff = self._runoff
        snow = self._snow
        return _KernelModel(
            runoff_kernel=runoff.kernel_pointer,
            parameters=runoff.parameters,
            runoff_row_count=self._runoff_row_count,
            snow_kernel=snow.kernel_pointer if snow else KernelPointer(0, runoff.step_h),
            snow_parameters=snow.parameters if snow else np.empty((0, LANE_COUNT)),
            weather=self._weather,
            inflow=self._inflow,
            flow_per_mm=self._profile.rain_per_mm,
        )


def _add_reach_delay(parameter_sets: ParameterSets, network: RiverNetwork) -> ParameterSets:
    """Return `parameter_sets` with the sub-basins' mean travel time through the reaches added to the lag L."""
    mean_reach_count = np.dot(network.area_fractions, network.subbasin_reaches)
    if mean_reach_count == 0:
        return parameter_sets
    delayed_sets = replace(parameter_sets, values=parameter_sets.values.copy())
    lag_h = delayed_sets.get_column("L")
    lag_h[:] = np.minimum(lag_h + mean_reach_count * parameter_sets.get_column("KE"), MAX_LAG_H)
    return delayed_sets


@kernel
def _run_analyses(
    model: _KernelModel,
    windows: Windows,
    block_rows: np.ndarray,
    committed_mm: np.ndarray,
    block_states: np.ndarray,
    commits: bool,
) -> np.ndarray:
    """Return the (analysis, step) rain. If `commits`, each first block extends `committed_mm` and `block_states`."""
    unit_steps = windows.rain_mm.shape[1] // WINDOW_BLOCK_COUNT
    analyses_mm = np.empty(windows.rain_mm.shape)
    state = np.empty((block_states.shape[1], LANE_COUNT))
    for index, row in enumerate(windows.first_rows):
        block_row = block_rows[index]
        for state_row in range(len(state)):
            for lane in range(LANE_COUNT):
                state[state_row, lane] = block_states[block_row // unit_steps, state_row, lane % SET_COUNT]
        if row > block_row and windows.iteration_counts[index]:
            _advance(model, state, committed_mm[block_row:row].reshape(-1, 1), block_row)
        _analyze_window(model, state, windows, index, analyses_mm[index])
        if commits:
            for step in range(unit_steps):
                committed_mm[row + step] = analyses_mm[index, step]
            _advance(model, state, committed_mm[row : row + unit_steps].reshape(-1, 1), row)
            for state_row in range(len(state)):
                for lane in range(SET_COUNT):
                    block_states[row // unit_steps + 1, state_row, lane] = state[state_row, lane]
    return analyses_mm


@compile_inline  # as a subroutine, it and its callees would be optimised once more
def _analyze_window(model: _KernelModel, state: np.ndarray, windows: Windows, index: int, rain_mm: np.ndarray) -> None:
    """Fill the (step,) `rain_mm` of the window `index`, which starts at `state`."""
    prior_mm = windows.rain_mm[index]
    deviation_mm = windows.deviation_mm[index]
    unit_steps = len(prior_mm) // WINDOW_BLOCK_COUNT
    lower_bounds = np.zeros(WINDOW_BLOCK_COUNT)  # at which no rain is left in a block
    for step in range(len(prior_mm)):
        if deviation_mm[step] > 0:
            block = step // unit_steps
            lower_bounds[block] = min(lower_bounds[block], -prior_mm[step] / deviation_mm[step])

    controls = np.zeros(WINDOW_BLOCK_COUNT)
    hypotheses = np.empty((_HYPOTHESIS_COUNT, WINDOW_BLOCK_COUNT))
    change = np.zeros(WINDOW_BLOCK_COUNT)
    row = windows.first_rows[index]
    for run_index in range(2 * windows.iteration_counts[index]):
        is_line_search = run_index % 2 == 1
        for hypothesis in range(_HYPOTHESIS_COUNT):
            for block in range(WINDOW_BLOCK_COUNT):
                offset = (
                    _STEP_LENGTHS[hypothesis] * change[block] if is_line_search else 1.0 * (hypothesis == block + 1)
                )
                hypotheses[hypothesis, block] = max(controls[block] + offset, lower_bounds[block])
        runoff_mm = _advance(model, state.copy(), _build_lane_rain(prior_mm, deviation_mm, hypotheses), row)
        residuals = _compute_residuals(runoff_mm, model.flow_per_mm, model.inflow[row:], windows.sqrt_flow[index])
        if is_line_search:
            controls = _average_by_likelihood(hypotheses, residuals)
        else:
            change = _solve_linearized(residuals, controls, lower_bounds)

    for step in range(len(prior_mm)):
        rain_mm[step] = max(prior_mm[step] + controls[step // unit_steps] * deviation_mm[step], 0.0)


@compile_subroutine
def _build_lane_rain(prior_mm: np.ndarray, deviation_mm: np.ndarray, hypotheses: np.ndarray) -> np.ndarray:
    """Return the (step, lane) rain of the (hypothesis, block) controls `hypotheses`."""
    unit_steps = len(prior_mm) // WINDOW_BLOCK_COUNT
    rain_mm = np.empty((len(prior_mm), LANE_COUNT))
    for step in range(len(prior_mm)):
        block = step // unit_steps
        for hypothesis in range(_HYPOTHESIS_COUNT):
            step_mm = max(prior_mm[step] + hypotheses[hypothesis, block] * deviation_mm[step], 0.0)
            for lane in range(hypothesis * SET_COUNT, (hypothesis + 1) * SET_COUNT):
                rain_mm[step, lane] = step_mm
    return rain_mm


@compile_subroutine
def _compute_residuals(
    runoff_mm: np.ndarray, flow_per_mm: float, inflow: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Return the (hypothesis, block) whitened errors of the (step, lane) `runoff_mm`."""
    unit_steps = len(observed) // WINDOW_BLOCK_COUNT
    residuals = np.zeros((_HYPOTHESIS_COUNT, WINDOW_BLOCK_COUNT))
    for hypothesis in range(_HYPOTHESIS_COUNT):
        previous_error = 0.0
        correlation = 0.0  # with the last block that had an observation
        for block in range(WINDOW_BLOCK_COUNT):
            error = 0.0
            level = 0.0
            count = 0
            for step in range(block * unit_steps, (block + 1) * unit_steps):
                if not np.isnan(observed[step]):
                    total_mm = 0.0
                    for lane in range(hypothesis * SET_COUNT, (hypothesis + 1) * SET_COUNT):
                        total_mm += runoff_mm[step, lane]
                    error += observed[step] - np.sqrt(total_mm / SET_COUNT * flow_per_mm + inflow[step])
                    level += observed[step]
                    count += 1
            correlation *= _ERROR_CORRELATION
            if count:
                innovation_deviation = _MIN_ERROR + _ERROR_PER_SQRT_FLOW * level / count
                deviation = innovation_deviation * np.sqrt((1 - correlation**2) / (1 - _ERROR_CORRELATION**2))
                residuals[hypothesis, block] = (error / count - correlation * previous_error) / deviation
                previous_error = error / count
                correlation = 1.0
    return residuals


@compile_subroutine
def _solve_linearized(residuals: np.ndarray, controls: np.ndarray, lower_bounds: np.ndarray) -> np.ndarray:
    """Return the change of `controls` that minimises the cost. Row 1 + i of `residuals` has control i 1 higher."""
    hessian = np.empty((WINDOW_BLOCK_COUNT, WINDOW_BLOCK_COUNT))  # each row is divided by its diagonal element
    steps = np.empty(WINDOW_BLOCK_COUNT)  # to the minimum along each control
    for control in range(WINDOW_BLOCK_COUNT):
        gradient = controls[control]
        for other in range(WINDOW_BLOCK_COUNT):
            gradient += (residuals[1 + control, other] - residuals[0, other]) * residuals[0, other]
            product = 1.0 * (other == control)
            for block in range(WINDOW_BLOCK_COUNT):
                slope = residuals[1 + control, block] - residuals[0, block]
                product += slope * (residuals[1 + other, block] - residuals[0, block])
            hessian[control, other] = product
        inverse_curvature = 1 / hessian[control, control]
        steps[control] = -gradient * inverse_curvature
        for other in range(WINDOW_BLOCK_COUNT):
            hessian[control, other] *= inverse_curvature

    change = np.zeros(WINDOW_BLOCK_COUNT)
    for _ in range(_SWEEP_COUNT):
        for control in range(WINDOW_BLOCK_COUNT):
            step = max(steps[control], lower_bounds[control] - controls[control] - change[control])
            change[control] += step
            for other in range(WINDOW_BLOCK_COUNT):
                steps[other] -= step * hessian[other, control]
    return change


@compile_subroutine
def _average_by_likelihood(hypotheses: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    costs = np.zeros(_HYPOTHESIS_COUNT)
    min_cost = np.inf
    for hypothesis in range(_HYPOTHESIS_COUNT):
        for block in range(WINDOW_BLOCK_COUNT):
            costs[hypothesis] += hypotheses[hypothesis, block] ** 2 + residuals[hypothesis, block] ** 2
        min_cost = min(min_cost, costs[hypothesis])
    controls = np.zeros(WINDOW_BLOCK_COUNT)
    total_weight = 0.0
    for hypothesis in range(_HYPOTHESIS_COUNT):
        weight = np.exp((min_cost - costs[hypothesis]) / 2)
        total_weight += weight
        for block in range(WINDOW_BLOCK_COUNT):
            controls[block] += weight * hypotheses[hypothesis, block]
    for block in range(WINDOW_BLOCK_COUNT):
        controls[block] /= total_weight
    return controls


@compile_subroutine
def _advance(model: _KernelModel, state: np.ndarray, rain_mm: np.ndarray, row: int) -> np.ndarray:
    """Advance `state` from `row` through the (step, lane or 1) `rain_mm`, and return the (step, lane) runoff in mm."""
    weather = model.weather[row : row + len(rain_mm)]
    water_mm = rain_mm
    if len(model.snow_parameters):
        water_mm = np.empty((len(rain_mm), LANE_COUNT))
        snow_state = state[model.runoff_row_count :]
        call_kernel(model.snow_kernel, model.snow_parameters, snow_state, rain_mm, weather, water_mm, 1.0)
    runoff_mm = np.empty((len(rain_mm), LANE_COUNT))
    runoff_state = state[: model.runoff_row_count]
    call_kernel(model.runoff_kernel, model.parameters, runoff_state, water_mm, weather, runoff_mm, 1.0)
    return runoff_mm
