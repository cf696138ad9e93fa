"""The floods of a version's record under parameters that are set by hand, fast enough to follow a slider."""

import math
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, StringConstraints

from floodfan.calibration.data_requirements import select_floods
from floodfan.domain.floods import Flood
from floodfan.forecasting.flood_grading import FloodGrader
from floodfan.forecasting.flood_study import select_central_set
from floodfan.forecasting.scheme import FittedScheme
from floodfan.hydrology.basin_model import PARAMETERS, validate_parameter_sets
from floodfan.hydrology.parameters import ParameterSets, PriorScale
from floodfan.simulation.driver import Driver
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.verification.failure_causes import list_failed_items
from floodfan.verification.grades import OVERALL_GRADE_ITEMS, Tolerances, get_lowest_grade, grade_floods
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.station_forecasts import Values, to_values
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import get_station_scheme

_MAX_CACHED_COUNT = 8
_MAX_POINT_COUNT = 96  # of one hydrograph
_SIGNIFICANT_DIGIT_COUNT = 4
# For the parameters whose priors are on another quantity than their value.
_SLIDER_RANGES = {"KI": (0, 0.95), "KG": (0, 0.95), "CI": (0, 0.99), "CG": (0.8, 0.999)}


class TuningRequest(Model):
    station: str | None = Field(default=None, max_length=200)  # required for a river system
    parameters: dict[Annotated[str, StringConstraints(max_length=10)], float] = Field(default={}, max_length=50)
    """Those that are omitted keep their starting values."""


class Slider(Model):
    name: str
    meaning: LocalizedText
    unit: LocalizedText
    start: float
    low: float
    high: float
    scale: Literal["linear", "log"]


class ObservedFlood(Model):
    name: str
    start: datetime
    observed_m3s: Values  # the highest of each run of steps, for a long flood


class TunedFlood(Model):
    simulated_m3s: Values  # at the points of `observed_m3s`
    peak_error: float | None  # as a fraction of the observed peak
    failed_items: list[str]


class ItemScore(Model):
    value: float | None  # a pass rate, or for nse the mean
    grade: str


class TuningResult(Model):
    """It is of all floods of the record, which whoever tunes has seen. So it is no test."""

    grade: str
    scores: dict[str, ItemScore]
    floods: list[TunedFlood]


class TuningStart(Model):
    station: str
    sliders: list[Slider]
    floods: list[ObservedFlood]  # in order of time
    result: TuningResult


class _TuningBasis(NamedTuple):
    """All that does not depend on the parameters."""

    station: str
    driver: Driver
    floods: list[Flood]
    tolerances: Tolerances
    start: dict[str, float]

    def resolve_parameters(self, values: dict[str, float]) -> ParameterSets:
        if unknown_names := values.keys() - self.start.keys():
            raise InputError(Message("building.parameter_unknown", name=ascii(min(unknown_names)), names=[*self.start]))
        parameter_set = ParameterSets.from_mapping(self.start | values)
        validate_parameter_sets(parameter_set)
        return parameter_set


def get_tuning_start(workspace: Workspace, version_id: int, station: str | None = None) -> TuningStart:
    """Return the sliders, the observed floods, and the result of the draw that is nearest to the medians."""
    basis = _get_basis(workspace, version_id, station)
    basin = basis.driver.basin
    floods = [
        ObservedFlood(
            name=flood.name,
            start=basin.times[flood.first_row].to_pydatetime(),
            observed_m3s=_decimate(basin.flow_m3s[flood.rows]),
        )
        for flood in basis.floods
    ]
    return TuningStart(
        station=basis.station,
        sliders=[_build_slider(name, value, basin.step_h) for name, value in basis.start.items()],
        floods=floods,
        result=grade_parameters(workspace, version_id, TuningRequest(station=station)),
    )


def grade_parameters(workspace: Workspace, version_id: int, request: TuningRequest) -> TuningResult:
    """Simulate and grade the floods as `floodfan.grade` does, without the causes of failures. It stores nothing."""
    basis = _get_basis(workspace, version_id, request.station)
    parameter_set = basis.resolve_parameters(request.parameters)
    grader = FloodGrader(basis.driver, basis.floods, parameter_set, basis.tolerances, max_fitted_m3s=np.nan)
    rows = [grader.compute_simulation_errors(flood, flow_m3s) for flood, flow_m3s in grader.simulated_m3s.items()]
    grades = grade_floods(pd.DataFrame(rows), basis.tolerances)
    return TuningResult(
        grade=get_lowest_grade(*(grades[f"{item}_grade"] for item in OVERALL_GRADE_ITEMS)),
        scores={
            item: ItemScore(value=_to_finite(grades[item]), grade=grades[f"{item}_grade"])
            for item in (*OVERALL_GRADE_ITEMS, "peak_level")
            if item in grades
        },
        floods=[
            TunedFlood(
                simulated_m3s=_decimate(flow_m3s),
                peak_error=_to_finite(row["peak_error"]),
                failed_items=list(list_failed_items(row)),
            )
            for row, flow_m3s in zip(rows, grader.simulated_m3s.values(), strict=True)
        ],
    )


def complete_request(workspace: Workspace, version_id: int, request: TuningRequest) -> TuningRequest:
    """Return `request` with its station and every parameter. Raise InputError if the model cannot run them."""
    basis = _get_basis(workspace, version_id, request.station)
    basis.resolve_parameters(request.parameters)
    return TuningRequest(station=basis.station, parameters=basis.start | request.parameters)


def _get_basis(workspace: Workspace, version_id: int, station: str | None) -> _TuningBasis:
    return _build_basis(*get_station_scheme(workspace, version_id, station))


@lru_cache(_MAX_CACHED_COUNT)
def _build_basis(station: str, scheme: FittedScheme) -> _TuningBasis:
    if not (floods := select_floods(scheme.record, scheme.settings)):
        raise InputError(Message("building.no_floods_to_tune", station=station))
    central_set = select_central_set(scheme.posterior)
    start = dict(zip(central_set.names, central_set.values[0].tolist(), strict=True))
    # Sampled values are rounded, so that the number fields show exactly what is simulated.
    rounded = start | {name: float(f"{start[name]:.{_SIGNIFICANT_DIGIT_COUNT}g}") for name in scheme.posterior.names}
    with suppress(InputError):  # rounding can cross a bound
        validate_parameter_sets(ParameterSets.from_mapping(rounded))
        start = rounded
    return _TuningBasis(station, Driver(scheme.record), floods, scheme.settings.tolerances, start)


def _build_slider(name: str, start: float, step_h: float) -> Slider:
    """The range is that of the textbook's prior, widened to leave room on both sides of `start`."""
    parameter = PARAMETERS[name]
    low, high = _SLIDER_RANGES.get(name, parameter.prior[:2])
    if name in ("L", "KE"):
        high = max(high, 3 * step_h)
    if name not in (*_SLIDER_RANGES, "CS"):
        low = max(min(low, start - abs(start) / 2), parameter.bounds.low)
        high = min(max(high, start + abs(start) / 2), parameter.bounds.high)
    return Slider(
        name=name,
        meaning=LocalizedText.render(parameter.meaning),
        unit=LocalizedText.render(parameter.unit_label),
        start=start,
        low=min(low, start),
        high=max(high, start),
        scale="log" if parameter.prior.scale is PriorScale.LOG_VALUE else "linear",
    )


def _decimate(flow_m3s: np.ndarray) -> Values:
    step_count = math.ceil(len(flow_m3s) / _MAX_POINT_COUNT)
    return to_values(np.fmax.reduceat(flow_m3s, np.arange(0, len(flow_m3s), step_count)))


def _to_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
