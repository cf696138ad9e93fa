"""A basin's Xin'anjiang model behind the Basic Model Interface, version 2.0."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from floodfan.hydrology.snow import includes_snow
from floodfan.io.files import read_toml
from floodfan.io.parameter_tables import read_parameter_sets
from floodfan.io.records import read_basin
from floodfan.io.settings import validate_standalone_source
from floodfan.simulation.driver import Driver, run_simulation
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import StrictModel, validate_model

try:
    from bmipy import Bmi
except ImportError as error:
    raise ImportError(str(Message("utils.missing_extra", purpose="BMI", extra="bmi"))) from error

FLOW_VARIABLE = "channel_exit_water__volume_flow_rate"
_TIME_TOLERANCE_S = 1e-3  # for the rounding error in a caller's sum of time steps


class _InputVariable(NamedTuple):
    forcing_field: str
    units: str
    min_value: float


_RATE_UNITS = "mm h-1"
_INPUT_VARIABLES = {
    "atmosphere_water__precipitation_leq-volume_flux": _InputVariable("rain_mm", _RATE_UNITS, 0),
    "land_surface_water__potential_evaporation_volume_flux": _InputVariable("pet_mm", _RATE_UNITS, 0),
    "land_surface_air__temperature": _InputVariable("temp_c", "degC", -100),
    "channel_entrance_water__volume_flow_rate": _InputVariable("upstream_m3s", "m3 s-1", 0),
}


class _BmiConfig(StrictModel):
    data: str
    parameters: str
    area_km2: float | None = None


class XinanjiangBmi(Bmi):
    """Every variable is a scalar. The inputs hold the record's values for the current step, until they are set.

    The model runs a step when the current time reaches its end, on the time-weighted mean of each input.
    """

    def initialize(self, config_file: str) -> None:
        """Read the TOML file `config_file`. The paths in it are relative to its directory."""
        path = Path(config_file)
        config = validate_model(_BmiConfig, read_toml(path), str(path))
        self._basin = read_basin(path.parent / config.data, area_km2=config.area_km2)
        validate_standalone_source(path.parent / config.parameters)
        parameter_table = read_parameter_sets(path.parent / config.parameters)
        if len(parameter_table) != 1:
            raise InputError(
                Message("exchange.bmi_parameter_set_count", path=config.parameters, set_count=len(parameter_table))
            )
        # A simulation validates the parameters against the basin, and drops the unused ones.
        _, build_final_state = run_simulation(self._basin, parameter_table, None)
        state = build_final_state()
        self._driver = Driver(self._basin)
        self._model = self._driver.build_model(state.parameter_sets)
        is_used = {"temp_c": includes_snow(state.parameter_sets), "upstream_m3s": len(self._basin.inflows) == 1}
        self._inputs = {
            name: variable for name, variable in _INPUT_VARIABLES.items() if is_used.get(variable.forcing_field, True)
        }
        self._values = {name: np.full(1, np.nan) for name in (*self._inputs, FLOW_VARIABLE)}
        self._row = 0
        self._time_s = 0.0
        self._load_inputs()

    def update(self) -> None:
        """Advance by one time step, or to the end of the record if that is nearer."""
        if self._row == len(self._basin):
            end = self._basin.get_label(-1)
            raise InputError(Message("exchange.bmi_record_ended", basin=self._basin.name, end=end))
        self.update_until(min(self._time_s + self.get_time_step(), self.get_end_time()))

    def update_until(self, time: float) -> None:
        """Advance to `time`, in seconds. Between steps, the flow is that of the last complete step."""
        end_s = self.get_end_time()
        if not self._time_s - _TIME_TOLERANCE_S <= time <= end_s + _TIME_TOLERANCE_S:
            raise InputError(Message("exchange.bmi_time_out_of_range", time=time, current_s=self._time_s, end_s=end_s))
        while self._row + 1 <= (time + _TIME_TOLERANCE_S) / self.get_time_step():
            self._accumulate_inputs(1.0)
            self._run_step()
        step_fraction = time / self.get_time_step() - self._row
        if step_fraction > self._step_fraction:
            self._accumulate_inputs(step_fraction)
        self._time_s = float(time)

    def finalize(self) -> None:
        vars(self).clear()

    def _load_inputs(self) -> None:
        """Start the step at `_row` with the record's values."""
        self._step_fraction = 0.0
        self._weighted_inputs = dict.fromkeys(self._inputs, 0.0)
        for name, variable in self._inputs.items():
            series = getattr(self._driver.forcing, variable.forcing_field)
            value = series[self._row] if self._row < len(series) else np.nan
            self._values[name][:] = value / self._get_unit_factor(variable)

    def _accumulate_inputs(self, step_fraction: float) -> None:
        """Apply the current input values from `_step_fraction` to `step_fraction` of the current step."""
        if self._row == len(self._basin):
            return
        for name, (_, units, min_value) in self._inputs.items():
            value = self._values[name][0]
            if not min_value <= value < np.inf:
                raise InputError(
                    Message("exchange.bmi_input_invalid", name=name, value=value, min_value=min_value, units=units)
                )
        for name in self._inputs:
            self._weighted_inputs[name] += self._values[name][0] * (step_fraction - self._step_fraction)
        self._step_fraction = step_fraction

    def _run_step(self) -> None:
        row = self._row
        forcing = self._driver.forcing.take([row])  # a copy
        for name, variable in self._inputs.items():
            getattr(forcing, variable.forcing_field)[:] = self._weighted_inputs[name] * self._get_unit_factor(variable)
        flow_m3s = np.nan
        for _ in self._driver.iterate_chunks([self._model], row, row + 1, 1):  # there is none between two segments
            flow_m3s = self._model.run(forcing)[0, 0]
        self._values[FLOW_VARIABLE][0] = np.nan if self._basin.gap_affected_mask[row] else flow_m3s
        self._row += 1
        self._time_s = self._row * self.get_time_step()
        self._load_inputs()

    def _get_unit_factor(self, variable: _InputVariable) -> float:
        """Return the factor from the BMI units to the model's, which has a depth per step in place of a rate."""
        return self._basin.step_h if variable.units == _RATE_UNITS else 1

    def _validate_name(self, name: str) -> None:
        if name not in self._values:
            raise InputError(Message("exchange.bmi_variable_unknown", name=name, names=list(self._values)))

    def get_component_name(self) -> str:
        return "floodfan Xin'anjiang"

    def get_input_item_count(self) -> int:
        return len(self._inputs)

    def get_output_item_count(self) -> int:
        return 1

    def get_input_var_names(self) -> Any:
        return tuple(self._inputs)

    def get_output_var_names(self) -> tuple[str]:
        return (FLOW_VARIABLE,)

    def get_var_grid(self, name: str) -> int:
        self._validate_name(name)
        return 0

    def get_var_type(self, name: str) -> str:
        return str(self.get_value_ptr(name).dtype)

    def get_var_units(self, name: str) -> str:
        self._validate_name(name)
        return "m3 s-1" if name == FLOW_VARIABLE else self._inputs[name].units

    def get_var_itemsize(self, name: str) -> int:
        return self.get_value_ptr(name).itemsize

    def get_var_nbytes(self, name: str) -> int:
        return self.get_value_ptr(name).nbytes

    def get_var_location(self, name: str) -> str:
        return "node"

    def get_start_time(self) -> float:
        return 0.0

    def get_current_time(self) -> float:
        return self._time_s

    def get_end_time(self) -> float:
        return len(self._basin) * self.get_time_step()

    def get_time_step(self) -> float:
        return self._basin.step.total_seconds()

    def get_time_units(self) -> str:
        return "s"

    def get_value_ptr(self, name: str) -> np.ndarray:
        self._validate_name(name)
        return self._values[name]

    def get_value(self, name: str, dest: np.ndarray) -> np.ndarray:
        dest[:] = self.get_value_ptr(name)
        return dest

    def get_value_at_indices(self, name: str, dest: np.ndarray, inds: np.ndarray) -> np.ndarray:
        dest[:] = self.get_value_ptr(name)[inds]
        return dest

    def set_value(self, name: str, src: np.ndarray) -> None:
        self.set_value_at_indices(name, np.array([0]), src)

    def set_value_at_indices(self, name: str, inds: np.ndarray, src: np.ndarray) -> None:
        if name == FLOW_VARIABLE:
            raise InputError(Message("exchange.bmi_output_read_only", name=name))
        self.get_value_ptr(name)[inds] = src

    def get_grid_type(self, grid: int) -> str:
        return "scalar"

    def get_grid_rank(self, grid: int) -> int:
        return 0

    def get_grid_size(self, grid: int) -> int:
        return 1

    def get_grid_node_count(self, grid: int) -> int:
        return 1

    def _raise_no_geometry(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("A scalar grid has no shape, coordinates, edges or faces.")

    get_grid_shape = get_grid_spacing = get_grid_origin = _raise_no_geometry
    get_grid_x = get_grid_y = get_grid_z = _raise_no_geometry
    get_grid_edge_count = get_grid_edge_nodes = _raise_no_geometry
    get_grid_face_count = get_grid_face_edges = get_grid_face_nodes = get_grid_nodes_per_face = _raise_no_geometry
