"""Detects given parameters whose units are those of another Xin'anjiang program: per step, and a lag in steps."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import build_scored_mask
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Settings
from floodfan.hydrology.basin_model import PARAMETERS, validate_parameter_values
from floodfan.hydrology.parameters import ParameterSets
from floodfan.simulation.driver import Driver, list_sampleable_names
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_GROUPS = ("KI", "KG"), ("CI", "CG"), ("L",)  # each has one unit in a program
_MIN_SCORED_DAYS = 30
_MAX_ERROR_RATIO = 0.6  # of the converted set's squared error to the given set's
_MIN_CONVERTED_NSE = 0.6
_ERROR_TOLERANCE = 1.02  # within this ratio of the least error, fewer conversions are preferred
_MAX_OUTFLOW_SUM = 0.999


def convert_step_units(values: Mapping[str, float], step_h: float) -> dict[str, float]:
    """Return KI, KG, CI and CG per day and L in hours, for `values` that are per step and in steps."""
    steps_per_day = 24 / step_h
    outflow_sum = values["KI"] + values["KG"]
    daily_sum = min(1 - (1 - outflow_sum) ** steps_per_day, _MAX_OUTFLOW_SUM)
    converted = {name: values[name] * daily_sum / (outflow_sum or 1) for name in ("KI", "KG")}
    converted |= {name: values[name] ** steps_per_day for name in ("CI", "CG")}
    return converted | {"L": min(values["L"] * step_h, PARAMETERS["L"].bounds.high)}


def validate_parameter_units(basin: Basin, settings: Settings) -> None:
    """Raise InputError if `settings` fixes a whole set, which fits the flow far better with its units converted."""
    given = settings.fixed
    if not settings.check_parameter_units or not given.keys() >= set(list_sampleable_names(basin)):
        return
    scored_mask = build_scored_mask(basin, settings)
    if scored_mask.sum() < basin.count_steps(days=_MIN_SCORED_DAYS):
        return
    validate_parameter_values(given, Message("calibration.fixed_values"))
    converted = convert_step_units(given, basin.step_h)
    changes = [
        {name: converted[name] for group, is_set in zip(_GROUPS, flags, strict=True) if is_set for name in group}
        for flags in sorted(product((False, True), repeat=len(_GROUPS)), key=sum)
    ]
    table = pd.DataFrame([given | change for change in changes])
    driver = Driver(basin)
    simulated_m3s = driver.simulate_flow(driver.build_model(ParameterSets(tuple(table), table.to_numpy(float))))
    observed_m3s = basin.flow_m3s[scored_mask]
    errors = ((simulated_m3s[scored_mask] - observed_m3s[:, None]) ** 2).mean(0) / observed_m3s.var()
    best = int(np.argmax(errors <= _ERROR_TOLERANCE * errors.min()))
    if errors[best] < min(_MAX_ERROR_RATIO * errors[0], 1 - _MIN_CONVERTED_NSE):
        raise InputError(
            Message(
                "calibration.parameters_per_step",
                given_nse=1 - errors[0],
                converted_nse=1 - errors[best],
                values=", ".join(f"{name} = {value:.4g}" for name, value in changes[best].items()),
            )
        )
