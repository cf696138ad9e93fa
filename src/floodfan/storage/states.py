"""The codec of a simulation's state, which is one NPZ file."""

from pathlib import Path

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import is_valid_step
from floodfan.domain.timeline import HOUR_S
from floodfan.hydrology.basin_model import are_within_bounds, get_runoff_model
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.xinanjiang import CAPACITY_NAMES
from floodfan.simulation.driver import SimulationState
from floodfan.storage import format_1
from floodfan.storage.container import Arrays, InconsistencyError, decode_npz, validate_consistency
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message

STATE_FORMAT = 2
_CAPACITY_TOLERANCE_MM = 0.001  # for rounding errors


def write_state(state: SimulationState, path: Path) -> None:
    """Write `state` to the file `path`, atomically."""
    arrays: Arrays = {
        "format": STATE_FORMAT,
        "time": state.time.isoformat(),
        "step_h": state.step_h,
        "parameter_names": state.parameter_sets.names,
        "sets": state.parameter_sets.values,
        "water_mm": state.water_mm,
        "spoiled_steps": state.gap_affected_step_count,
    }
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def read_state(path: Path) -> SimulationState:
    """Read the state in the file `path`. Raise InputError if it is missing, corrupt or of a newer format."""
    try:
        arrays = decode_npz(path.read_bytes())
        version = int(arrays["format"])
        if version <= STATE_FORMAT:
            state = _decode_state(format_1.migrate_state(arrays) if version == 1 else arrays)
            _validate_state(state)
            return state
    except InconsistencyError as error:
        raise InputError(Message("storage.state_inconsistent", path=path, cause=error.message)) from error
    except DESERIALIZATION_ERRORS as error:
        raise InputError(Message("storage.state_unreadable", path=path)) from error
    raise InputError(Message("storage.newer_format", path=path, version=version, max_version=STATE_FORMAT))


def _decode_state(arrays: Arrays) -> SimulationState:
    return SimulationState(
        time=pd.Timestamp(arrays["time"].item()),
        step_h=float(arrays["step_h"]),
        parameter_sets=ParameterSets(names=tuple(arrays["parameter_names"].tolist()), values=arrays["sets"]),
        water_mm=arrays["water_mm"],
        gap_affected_step_count=int(arrays["spoiled_steps"]),
    )


def _validate_state(state: SimulationState) -> None:
    is_step_valid = np.isfinite(state.step_h) and is_valid_step(round(state.step_h * HOUR_S))
    validate_consistency(is_step_valid, Message("storage.invalid_value", key="step_h"))
    validate_consistency(state.time is not pd.NaT, Message("storage.invalid_value", key="time"))
    validate_consistency(state.gap_affected_step_count >= 0, Message("storage.invalid_value", key="spoiled_steps"))
    validate_consistency(are_within_bounds(state.parameter_sets).all(), Message("storage.invalid_value", key="sets"))

    runoff_model = get_runoff_model(state.parameter_sets.names)
    cold_state = runoff_model.build_cold_state(state.parameter_sets, state.step_h)
    depths_mm = state.water_mm[: len(cold_state)]  # later rows may be temperatures
    validate_consistency(
        depths_mm.shape == cold_state.shape and np.isfinite(state.water_mm).all() and (depths_mm >= 0).all(),
        Message("storage.invalid_value", key="water_mm"),
    )
    for row, name in enumerate(CAPACITY_NAMES):
        capacity_mm = state.parameter_sets.get_column(name)
        validate_consistency(
            (depths_mm[row] <= capacity_mm + _CAPACITY_TOLERANCE_MM).all(),
            Message("storage.capacity_exceeded", row=row, name=name),
        )
