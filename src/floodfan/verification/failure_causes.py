"""The likely cause of a flood's failure, from its data and from counterfactual simulations of it.

A cause is the simplest change that would correct the simulation. It is a hypothesis, not a proof: an error in the rain
and one in the model can look alike. docs/methods/verification.md has the rules.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from floodfan.verification.grades import TOLERANCE_ITEMS, Tolerances

CAUSES = (
    "missing_rain",
    "snow",
    "rating",
    "beyond_rating",
    "beyond_fitted",
    "timing",
    "ambiguous_peak",
    "flat_peak",
    "sharp_peak",
    "inflow",
    "wetness",
    "rain_low",
    "rain_high",
)

_MIN_MISSING_RAIN_FRACTION = 0.25  # if the simulation is too low, any missing step suffices
_MIN_SNOW_FRACTION = 0.25
_MIN_INFLOW_FRACTION = 0.7
_MIN_PEAK_OVER_FITTED = 1.1
_MIN_EXPLAINED_FRACTION = 0.5  # of an error, for a cause to count as its main one
_MAX_WETNESS_LOSS_RATIO = 0.6  # to the rain's; an error in the rain is the commoner, and often fits nearly as well
_MAX_LAG_FRACTION = 1 / 3  # of the flood's duration


class Counterfactuals(NamedTuple):
    """Simulations of one flood, each with one input changed. Each array of inputs ascends."""

    rain_factors: np.ndarray
    rain_m3s: np.ndarray  # (step, rain factor)
    wetness_changes: np.ndarray  # of the initial soil water, as a fraction of its capacity
    wetness_m3s: np.ndarray  # (step, wetness change)


class FloodContext(NamedTuple):
    """What the record says of a flood, whatever the simulation. NaN means that it does not apply."""

    missing_rain_fraction: float  # of the steps up to the observed peak
    snow_fraction: float  # of the water up to the observed peak: snowfall that was retained, and melt
    inflow_fraction: float  # of the observed volume, from upstream
    direct_runoff_ratio: float  # the observed local runoff above the initial flow, over the rain
    peak_over_fitted: float  # the observed peak over the highest flow that the fit saw
    peak_over_rating: float  # the observed peak over the highest flow of the rating curve
    rating_residual_m: float  # the rating's level for the observed peak flow, minus the observed peak level


class _VolumeMatch(NamedTuple):
    value: float  # of the changed input; at a limit of its range, the volume may not match
    flow_m3s: np.ndarray
    is_matched: bool


def diagnose_flood(
    errors: Mapping[str, Any],
    simulated_m3s: np.ndarray,
    observed_m3s: np.ndarray,
    counterfactuals: Counterfactuals,
    context: FloodContext,
    *,
    step_h: float,
    tolerances: Tolerances,
) -> dict[str, Any]:
    """Return `cause`, which is one of `CAUSES` or "" if the flood passes, and the evidence for it.

    `errors` is from `compute_flood_errors`, and optionally `compute_level_errors`. The evidence is `context`, and:

    - `rain_factor`: the multiple of the rain that gives the observed volume
    - `wetness_change`: the change in initial soil water that gives it, or NaN if none does
    - `shape_error`: the relative error of the peak that remains with `rain_factor`
    - `lag_h`: the delay of the simulated hydrograph that correlates best with the observed one
    """
    steps = np.arange(len(observed_m3s))
    observed_mask = ~np.isnan(observed_m3s)
    filled_m3s = np.interp(steps, steps[observed_mask], observed_m3s[observed_mask])
    lag_steps = estimate_lag_steps(simulated_m3s, filled_m3s)
    rain = _match_volume(counterfactuals.rain_factors, counterfactuals.rain_m3s, filled_m3s.sum())
    wetness = _match_volume(counterfactuals.wetness_changes, counterfactuals.wetness_m3s, filled_m3s.sum())
    aligned_steps = (steps + lag_steps).clip(0, steps[-1])
    rain_loss, wetness_loss = (np.sum((match.flow_m3s[aligned_steps] - filled_m3s) ** 2) for match in (rain, wetness))
    evidence = {
        "rain_factor": rain.value,
        "wetness_change": wetness.value if wetness.is_matched else np.nan,
        "shape_error": rain.flow_m3s[observed_mask].max() / filled_m3s.max() - 1,
        "lag_h": lag_steps * step_h,
    }

    failed_items = set(list_failed_items(errors))
    if not failed_items:
        cause = ""
    elif data_cause := _find_data_cause(failed_items, errors, context):
        cause = data_cause
    elif failed_items == {"peak_time"} or ("peak_time" in failed_items and simulated_m3s.argmax() == steps[-1]):
        is_nearly_peak = filled_m3s[simulated_m3s.argmax()] >= (1 - tolerances.peak_share) * filled_m3s.max()
        is_aligned = abs(lag_steps * step_h) <= _MIN_EXPLAINED_FRACTION * abs(errors["peak_time_error_h"])
        cause = "ambiguous_peak" if is_nearly_peak and is_aligned else "timing"
    elif failed_items & {"peak", "peak_level"} and rain.is_matched and _is_shape_error(errors, evidence["shape_error"]):
        cause = "flat_peak" if errors["peak_error"] < 0 else "sharp_peak"
    elif context.inflow_fraction >= _MIN_INFLOW_FRACTION:
        cause = "inflow"
    elif wetness.is_matched and wetness_loss < _MAX_WETNESS_LOSS_RATIO * rain_loss:
        cause = "wetness"
    else:
        cause = "rain_low" if errors["depth_error_mm"] < 0 else "rain_high"
    return {"cause": cause} | evidence | context._asdict()


def list_failed_items(errors: Mapping[str, Any]) -> list[str]:
    """Return those of `TOLERANCE_ITEMS` that one flood's `errors` fail."""
    return [item for item in TOLERANCE_ITEMS if errors.get(f"{item}_rating") == "fail"]


def estimate_lag_steps(simulated_m3s: np.ndarray, observed_m3s: np.ndarray) -> int:
    """Return the delay of `simulated_m3s` that maximises its cross-correlation with `observed_m3s`. Neither has NaN."""
    max_lag = max(int(_MAX_LAG_FRACTION * len(observed_m3s)), 1)
    padded_m3s = np.pad(simulated_m3s, max_lag, mode="edge")
    covariances = np.correlate(padded_m3s, observed_m3s - observed_m3s.mean())
    window = np.ones(len(observed_m3s))
    variances = np.correlate(padded_m3s**2, window) - np.correlate(padded_m3s, window) ** 2 / len(window)
    if not variances.max() > 0:
        return 0
    return int(np.argmax(covariances / np.sqrt(np.maximum(variances, 1e-9 * variances.max())))) - max_lag


def _match_volume(values: np.ndarray, flows_m3s: np.ndarray, observed_sum_m3s: float) -> _VolumeMatch:
    """Interpolate between the columns of the (step, value) `flows_m3s`, to the one whose sum is `observed_sum_m3s`."""
    sums_m3s = np.maximum.accumulate(flows_m3s.sum(axis=0))
    indices = np.arange(len(values))
    position = np.interp(observed_sum_m3s, sums_m3s, indices)
    weights = np.maximum(1 - abs(indices - position), 0)
    return _VolumeMatch(float(weights @ values), flows_m3s @ weights, sums_m3s[0] <= observed_sum_m3s <= sums_m3s[-1])


def _find_data_cause(failed_items: set[str], errors: Mapping[str, Any], context: FloodContext) -> str | None:
    """Return the cause that the record itself shows, if any. It takes precedence over those that a model infers."""
    is_size_wrong = bool(failed_items - {"peak_time"})
    is_too_low = is_size_wrong and errors["depth_error_mm"] < 0
    if context.missing_rain_fraction >= _MIN_MISSING_RAIN_FRACTION or (context.missing_rain_fraction and is_too_low):
        return "missing_rain"
    is_level_only = failed_items - {"peak_time"} == {"peak_level"}
    if is_level_only and context.rating_residual_m / errors["peak_level_error_m"] > _MIN_EXPLAINED_FRACTION:
        return "rating"
    if context.snow_fraction >= _MIN_SNOW_FRACTION:
        return "snow"
    if is_size_wrong and context.peak_over_rating > 1:
        return "beyond_rating"
    if is_too_low and context.direct_runoff_ratio > 1:
        return "rain_low"
    if is_size_wrong and context.peak_over_fitted > _MIN_PEAK_OVER_FITTED:
        return "beyond_fitted"
    return None


def _is_shape_error(errors: Mapping[str, Any], shape_error: float) -> bool:
    """Return whether most of the peak's error remains when the volume is right."""
    return bool(shape_error * errors["peak_error"] > _MIN_EXPLAINED_FRACTION * errors["peak_error"] ** 2)
