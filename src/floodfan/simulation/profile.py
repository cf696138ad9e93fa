"""The scales of a basin: its time unit, its typical flow and storm, and the signatures of its record.

The pre-trained networks see a basin only through these scales, which is how one network serves every size and step.
Flow is a `sqrt_flow`: the square root of flow divided by its mean. Normalised rain is rain, as a discharge, divided by
the mean flow. Durations are multiples of the time unit.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.timeline import HOUR_S
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.snow import includes_snow
from floodfan.simulation.driver import Driver
from floodfan.simulation.members import SET_COUNT, MemberParameters, fill_flow

WINDOW_BLOCK_COUNT = 6  # time units in the assimilation window
SQRT_FLOW_OFFSET = 0.1  # keeps ratios and logarithms finite in a dry river
_JUMP_UNIT = 0.02  # a `jump_*` signature is the arcsinh of a step's change in log `sqrt_flow`, in this unit

MAX_UNIT_STEPS = 16  # bounds the cost of an issue
_MAX_UNIT_H = 72
_UNITS_TO_HALF_PEAK = 4.5
_PULSE_MM_PER_DAY = 40
_PULSE_DURATION_EXPONENT = 0.3  # of the depth-duration curve that converts it to a step
_PULSE_SOIL_MOISTURE = 0.9
_PULSE_TEMP_C = 20
_DAILY_STORM_FREQUENCY = 0.01
_MIN_OBSERVED_DAYS = 240
_FLOW_QUANTILES = 0.05, 0.5, 0.95, 0.995
_JUMP_QUANTILES = 0.001, 0.02, 0.25, 0.98, 0.999


@dataclass(frozen=True, eq=False)
class BasinProfile:
    """Statistics of a fitted record and its models."""

    unit_steps: int  # the time unit, which is also the length of a block
    mean_flow_m3s: float
    max_flow_m3s: float
    rain_per_mm: float  # the normalised rain of 1 mm in a step
    storm_mm: float  # per step: the mean intensity over one time unit of a storm that comes a few times a year
    max_rain_mm: float  # in one step
    mean_pet_mm: float
    monthly_rain_mm: np.ndarray  # (month,): the mean per step, which stands in for missing rain
    signatures: dict[str, float]  # dimensionless inputs of the networks

    @property
    def window_steps(self) -> int:
        """The length of the assimilation window, whose last step is the issue time."""
        return WINDOW_BLOCK_COUNT * self.unit_steps

    @property
    def lag_steps(self) -> list[int]:
        """The ages at which the networks sample the past: three single steps, then multiples of the time unit."""
        return [1, 2, 3, *(3 + factor * self.unit_steps for factor in (1, 2, 4, 8))]

    @property
    def extreme_jumps(self) -> tuple[float, float]:
        """The fall and the rise of log(`sqrt_flow` + `SQRT_FLOW_OFFSET`) that one step in 1,000 exceeds."""
        fall, rise = (max(abs(math.sinh(self.signatures[name])), 1) for name in ("jump_0.001", "jump_0.999"))
        return _JUMP_UNIT * fall, _JUMP_UNIT * rise

    def to_sqrt_flow(self, flow_m3s: np.ndarray) -> np.ndarray:
        return np.sqrt(flow_m3s / self.mean_flow_m3s)

    def find_block_starts(self, history: Basin, rows: np.ndarray) -> np.ndarray:
        """Return the first row of the block of each of `rows`. Blocks count from 1970, so no record can shift them."""
        first_step = history.times.values[0].astype("M8[s]").astype(np.int64) // round(history.step_h * HOUR_S)
        return rows - (rows + first_step) % self.unit_steps


def fit_profile(record: Basin, parameters: MemberParameters, *, is_short: bool = False) -> BasinProfile:
    """Return the profile of `record`, whose models have `parameters`.

    If it `is_short`, the simulated flow completes it. How the river moves still comes from the observed flow alone, if
    there is enough, because a simulation is smoother.
    """
    unit_steps = _measure_unit_steps(record, parameters)
    observed_m3s = np.where(record.inter_segment_mask, np.nan, record.flow_m3s)
    flow_m3s = observed_m3s
    if is_short:
        flow_m3s = np.where(
            record.inter_segment_mask, np.nan, fill_flow(record, parameters.simulate_mean_flow(record)).flow_m3s
        )
        if np.isfinite(np.diff(observed_m3s)).sum() < record.count_steps(days=_MIN_OBSERVED_DAYS):
            observed_m3s = flow_m3s
    mean_flow_m3s = float(np.nanmean(flow_m3s))
    rain_mm = pd.Series(record.rain_mm)
    unit_rain_mm = rain_mm.rolling(unit_steps).mean()
    storm_frequency = _DAILY_STORM_FREQUENCY * np.sqrt(unit_steps * record.step_h / 24)
    storm_mm = float(max(unit_rain_mm.quantile(1 - storm_frequency), unit_rain_mm.max() / 20))
    monthly_rain_mm = rain_mm.groupby(record.times.month).mean().reindex(range(1, 13)).fillna(rain_mm.mean())
    rain_per_mm = record.m3s_per_mm / mean_flow_m3s
    mean_pet_mm = max(float(record.filled_pet_mm.mean()), 1e-6)
    signatures = {
        "log_step_h": np.log(record.step_h),
        "log_unit_steps": np.log(unit_steps),
        "log_area": np.log(record.area_km2),
        "has_snow": includes_snow(parameters.xinanjiang),
        "log_rain_to_flow": np.log(rain_mm.mean() * rain_per_mm),
        "log_aridity": np.log(0.1 + mean_pet_mm / rain_mm.mean()),
        "log_storm": np.log(storm_mm * rain_per_mm),
        **_compute_flow_signatures(pd.Series(np.sqrt(observed_m3s / mean_flow_m3s)), unit_rain_mm, unit_steps),
    }
    return BasinProfile(
        unit_steps=unit_steps,
        mean_flow_m3s=mean_flow_m3s,
        max_flow_m3s=float(np.nanmax(flow_m3s)),
        rain_per_mm=rain_per_mm,
        storm_mm=storm_mm,
        max_rain_mm=float(rain_mm.max()),
        mean_pet_mm=mean_pet_mm,
        monthly_rain_mm=monthly_rain_mm.to_numpy(float, copy=True),
        signatures={name: float(np.nan_to_num(value)) for name, value in signatures.items()},
    )


def _measure_unit_steps(record: Basin, parameters: MemberParameters) -> int:
    """Derive the time unit from the time that the models' flood takes to fall to half its peak, on a wet soil."""
    max_unit_steps = int(min(MAX_UNIT_STEPS, _MAX_UNIT_H / record.step_h))
    zeros = np.zeros(round(_UNITS_TO_HALF_PEAK * MAX_UNIT_STEPS) + 1)
    rain_mm = zeros[:, None].copy()
    rain_mm[0] = _PULSE_MM_PER_DAY * (record.step_h / 24) ** _PULSE_DURATION_EXPONENT
    pulse = Forcing(rain_mm, zeros, zeros + _PULSE_TEMP_C, upstream_m3s=np.zeros((len(zeros), len(record.inflows))))
    flow_m3s = zeros.copy()
    for runoff_model in parameters.list_models():
        model = runoff_model.build_model(Driver(record), SET_COUNT)
        model.rescale_soil_moisture(model.relative_soil_moisture, _PULSE_SOIL_MOISTURE)
        flow_m3s += model.run(pulse).mean(1)
    step_count = 1 + np.flatnonzero(flow_m3s >= flow_m3s.max() / 2)[-1]
    return int(np.clip(round(step_count / _UNITS_TO_HALF_PEAK), 1, max_unit_steps))


def _compute_flow_signatures(sqrt_flow: pd.Series, unit_rain_mm: pd.Series, unit_steps: int) -> dict[str, float]:
    """Return how the flow is distributed, how abruptly it moves, and how soon it follows the rain."""
    log_flow = np.log(sqrt_flow + SQRT_FLOW_OFFSET)
    jumps = log_flow.dropna().diff()
    is_repeated = (jumps == 0).reindex(sqrt_flow.index, fill_value=False)
    rises = sqrt_flow.interpolate(limit=unit_steps).diff(unit_steps).clip(lower=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant series has no correlation
        return {
            **{f"log_flow_{level:g}": log_flow.quantile(level) for level in _FLOW_QUANTILES},
            **{f"jump_{level:g}": np.arcsinh(jumps.quantile(level) / _JUMP_UNIT) for level in _JUMP_QUANTILES},
            "jump_autocorrelation": jumps.autocorr(),
            "dry_fraction": (sqrt_flow.dropna() == 0).mean(),
            "repeat_fraction": (jumps == 0).mean(),
            "high_repeat_fraction": is_repeated[sqrt_flow > 1].mean(),
            **{f"rain_correlation_{lag}": rises.corr(unit_rain_mm.shift(lag * unit_steps)) for lag in (-1, 0, 1, 2)},
        }
