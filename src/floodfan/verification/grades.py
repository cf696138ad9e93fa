"""The grading of flood forecasts after GB/T 22482-2008. An error is forecast minus observed."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field, model_validator

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import StrictModel
from floodfan.verification.scores import compute_nse

GRADES = "A", "B", "C", "none"
TOLERANCE_ITEMS = "peak", "peak_level", "peak_time", "depth"
"""The items on which a flood passes or fails. Each has a column ITEM_rating."""
OVERALL_GRADE_ITEMS = "peak", "peak_time", "depth", "nse"
"""The hydrograph's tolerance is meant for a fixed lead, and not every station has levels, so those are left out."""
CONFIDENCE_LEVEL = 0.9  # two-sided
_MAX_TOLERANCE_FRACTIONS = {"excellent": 0.25, "good": 0.5, "pass": 1}  # of an error, by its rating
_OVERALL_GRADE_FIELDS = (
    "peak_share",
    "peak_time_share",
    "peak_time_least_h",
    "depth_share",
    "depth_least_mm",
    "depth_most_mm",
    "pass_rates",
    "nse_limits",
)
_SAMPLE_FIELDS = "min_flood_count", "min_years", "min_test_flood_count", "min_test_years"
_MAIN_RAIN_FRACTION = 0.5
_ROUNDING_MARGIN = 1e-9  # relative, so that an error equal to its tolerance passes


def _validate_grade_limits(limits: list[float]) -> list[float]:
    if len(limits) != 3 or not 1 >= limits[0] >= limits[1] >= limits[2] > 0:
        raise InputError(Message("verification.grade_limits_invalid"))
    return limits


def _validate_delay_limits(limits_h: list[float]) -> list[float]:
    if len(limits_h) != 3 or not 0 < limits_h[0] <= limits_h[1] <= limits_h[2]:
        raise InputError(Message("verification.delay_limits_invalid"))
    return limits_h


type _Fraction = Annotated[float, Field(gt=0, le=1)]
type _GradeLimits = Annotated[list[float], AfterValidator(_validate_grade_limits)]


class Tolerances(StrictModel):
    """The permissible errors, the limits of the grades A, B and C, and the sample that a grade needs.

    docs/methods/verification.md gives the source of each default.
    """

    peak_share: _Fraction = 0.2
    peak_time_share: _Fraction = 0.3
    peak_time_least_h: float = Field(default=3.0, ge=0)
    depth_share: _Fraction = 0.2
    depth_least_mm: float = Field(default=3.0, gt=0)
    depth_most_mm: float = Field(default=20.0, gt=0)
    hydrograph_share: _Fraction = 0.2
    hydrograph_least_share: _Fraction = 0.05
    pass_rates: _GradeLimits = Field(default=[0.85, 0.7, 0.6])
    nse_limits: _GradeLimits = Field(default=[0.9, 0.7, 0.5])

    level_fraction: _Fraction = 0.2
    min_level_m: float = Field(default=0.1, gt=0)
    min_level_flow_fraction: _Fraction = 0.05

    issue_delay_h: float | None = Field(default=None, ge=0, le=240)  # from the basis time until a forecast is issued
    timeliness_limits: _GradeLimits = Field(default=[0.95, 0.85, 0.7])
    delay_limits_h: Annotated[list[float], AfterValidator(_validate_delay_limits)] = Field(default=[0.6, 0.8, 1.0])

    min_flood_count: int = Field(default=50, ge=1)
    min_years: int = Field(default=10, ge=1)
    min_test_flood_count: int = Field(default=10, ge=1)
    min_test_years: int = Field(default=2, ge=1)

    @property
    def nonstandard_names(self) -> list[str]:
        """The fields that decide an overall grade and depart from the standard. A dry region may halve its floods."""
        defaults = Tolerances()
        names = [name for name in _OVERALL_GRADE_FIELDS if getattr(self, name) != getattr(defaults, name)]
        minimums = {name: getattr(defaults, name) for name in _SAMPLE_FIELDS}
        minimums["min_flood_count"] //= 2
        return names + [name for name, minimum in minimums.items() if getattr(self, name) < minimum]

    @model_validator(mode="after")
    def _validate_depth_range(self) -> Tolerances:
        if self.depth_least_mm > self.depth_most_mm:
            raise InputError(Message("verification.depth_range_invalid"))
        return self


def compute_rain_to_peak_h(rain_mm: np.ndarray, observed_m3s: np.ndarray, step_h: float) -> float:
    """Return the hours from the end of the main rain to the observed peak. Both arrays have a value a step.

    The main rain ends at the last step, up to the peak, that has at least half of the maximum rain up to the peak.
    """
    antecedent_mm = np.nan_to_num(rain_mm[: np.nanargmax(observed_m3s) + 1])
    return step_h * int(np.argmax(antecedent_mm[::-1] >= _MAIN_RAIN_FRACTION * antecedent_mm.max()))


def compute_flood_errors(
    forecast_m3s: np.ndarray,
    observed_m3s: np.ndarray,
    *,
    basis_m3s: np.ndarray | float,
    lead_h: float,
    step_h: float,
    m3s_per_mm: float,
    tolerances: Tolerances,
) -> dict[str, Any]:
    """Return one flood's errors and their ratings, over the steps at which `observed_m3s` is not NaN.

    `basis_m3s` is the observed flow from which each step was forecast, and `lead_h` is the lead time of the peak.
    `m3s_per_mm` is the flow that 1 mm of runoff in one step makes. With the default `tolerances`, these errors pass:

    - peak flow: 20% of the observed peak
    - peak time: 30% of `lead_h`, and at least 3 h or one step
    - runoff depth: 20% of the observed depth, within 3 to 20 mm
    - each step's flow: 20% of the observed change from `basis_m3s`, and at least 5% of the observed flow
    """
    steps = np.flatnonzero(~np.isnan(observed_m3s))
    forecast = forecast_m3s[steps]
    observed = observed_m3s[steps]

    peak_error_m3s = forecast.max() - observed.max()
    time_error_h = (steps[forecast.argmax()] - steps[observed.argmax()]) * step_h
    time_error_h = float(time_error_h) if np.isfinite(peak_error_m3s) else np.nan
    time_tolerance_h = compute_time_tolerance_h(lead_h, step_h, tolerances)
    # A forecast whose maximum is at either end has no peak within the flood, however short that is.
    lacks_peak = time_error_h != 0 and forecast.argmax() in (0, len(steps) - 1)

    depth_weights = np.gradient(steps) / m3s_per_mm  # an observation represents half of each adjacent gap
    depth_mm = depth_weights @ observed
    depth_error_mm = depth_weights @ (forecast - observed)
    depth_tolerance_mm = max(
        min(tolerances.depth_share * depth_mm, tolerances.depth_most_mm), tolerances.depth_least_mm
    )

    change_m3s = abs(observed_m3s - basis_m3s)[steps]
    tolerance_m3s = np.maximum(tolerances.hydrograph_share * change_m3s, tolerances.hydrograph_least_share * observed)
    return {
        "peak_error": peak_error_m3s / observed.max(),
        "peak_rating": rate_error(peak_error_m3s, tolerances.peak_share * observed.max()),
        "peak_time_error_h": time_error_h,
        "peak_time_tolerance_h": time_tolerance_h,
        "peak_time_rating": "fail" if lacks_peak else rate_error(time_error_h, time_tolerance_h),
        "observed_depth_mm": depth_mm,
        "depth_error_mm": depth_error_mm,
        "volume_error": depth_error_mm / depth_mm,
        "depth_rating": rate_error(depth_error_mm, depth_tolerance_mm),
        "steps": len(steps),
        "steps_passed": int((abs(forecast - observed) <= tolerance_m3s * (1 + _ROUNDING_MARGIN)).sum()),
        "nse": compute_nse(forecast, observed),
    }


def compute_time_tolerance_h(lead_h: float, step_h: float, tolerances: Tolerances) -> float:
    """Return the permissible error in the time of a peak that came `lead_h` after the forecast's basis."""
    return max(tolerances.peak_time_share * lead_h, tolerances.peak_time_least_h, step_h)


def compute_level_errors(
    forecast_peak_m: float, observed_peak_m: float, *, basis_m: float, flow_margin_m: float, tolerances: Tolerances
) -> dict[str, Any]:
    """Return the error of one flood's peak level, and its rating.

    With the default `tolerances`, it passes within 20% of the observed change from `basis_m`, and at least 0.1 m and
    `flow_margin_m`, which is the change in level that matches 5% of the observed peak flow.
    """
    error_m = forecast_peak_m - observed_peak_m
    tolerance_m = max(tolerances.level_fraction * abs(observed_peak_m - basis_m), tolerances.min_level_m, flow_margin_m)
    return {
        "peak_level_error_m": error_m,
        "peak_level_tolerance_m": tolerance_m,
        "peak_level_rating": rate_error(error_m, tolerance_m),
    }


def grade_floods(errors: pd.DataFrame, tolerances: Tolerances, *, prefix: str = "") -> dict[str, Any]:
    """Return the number of floods, and each item's pass rate (or the mean NSE) with its grade.

    `errors` has a row from `compute_flood_errors` for each flood, and optionally from `compute_level_errors`. Its
    columns start with `prefix`, as the items of the result then do.
    """
    scores = {
        item: (errors[column] != "fail").mean()
        for item in TOLERANCE_ITEMS
        if (column := f"{prefix}{item}_rating") in errors
    }
    scores["hydrograph"] = errors[f"{prefix}steps_passed"].sum() / errors[f"{prefix}steps"].sum()
    scores["nse"] = errors[f"{prefix}nse"].mean(skipna=False)
    grades: dict[str, Any] = {"floods": len(errors)}
    for item, score in scores.items():
        grades[f"{prefix}{item}"] = score
        grades[f"{prefix}{item}_grade"] = _grade_score(item, score, tolerances)
    return grades


def estimate_grade_limits(errors: pd.DataFrame, tolerances: Tolerances) -> dict[str, Any]:
    """Return ITEM_lower and ITEM_upper for `OVERALL_GRADE_ITEMS`, and the overall grade at either limit.

    These are confidence limits at `CONFIDENCE_LEVEL`, for independent floods: Clopper and Pearson's for a pass rate,
    and Student's for the mean NSE. `errors` is as in `grade_floods`.
    """
    limits = {
        item: _estimate_nse_limits(errors.nse.to_numpy())
        if item == "nse"
        else estimate_pass_rate_limits(int((errors[f"{item}_rating"] != "fail").sum()), len(errors))
        for item in OVERALL_GRADE_ITEMS
    }
    result: dict[str, Any] = {}
    for item, (lower, upper) in limits.items():
        result |= {f"{item}_lower": lower, f"{item}_upper": upper}
    for name, side in (("lowest_grade", 0), ("highest_grade", 1)):
        result[name] = get_lowest_grade(*(_grade_score(item, limits[item][side], tolerances) for item in limits))
    return result


def estimate_pass_rate_limits(pass_count: int, flood_count: int) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) confidence limits of a pass rate, at `CONFIDENCE_LEVEL`."""
    from scipy.special import betaincinv  # slow to import

    tail = (1 - CONFIDENCE_LEVEL) / 2
    fail_count = flood_count - pass_count
    lower = betaincinv(pass_count, fail_count + 1, tail) if pass_count else 0
    upper = betaincinv(pass_count + 1, fail_count, 1 - tail) if fail_count else 1
    return float(lower), float(upper)


def compute_max_delays_h(lead_h: float, tolerances: Tolerances) -> list[float]:
    """Return the longest issue delay that earns timeliness grade A, B and C, for `lead_h` from the basis to the peak.

    The timeliness coefficient is (peak - issue) / (peak - basis). A grade limits both it and the delay itself.
    """
    limits = zip(tolerances.timeliness_limits, tolerances.delay_limits_h, strict=True)
    return [min((1 - coefficient) * lead_h, delay_h) for coefficient, delay_h in limits]


def grade_timeliness(lead_h: float, tolerances: Tolerances) -> dict[str, Any]:
    """Return the timeliness coefficient and its grade, or nothing if `tolerances.issue_delay_h` is not set."""
    delay_h = tolerances.issue_delay_h
    if delay_h is None:
        return {}
    if lead_h <= 0:  # the river peaks in the step of the rain, so no forecast from observed rain precedes it
        return {"timeliness": 0.0, "timeliness_grade": GRADES[-1]}
    is_timely = [delay_h <= limit_h * (1 + _ROUNDING_MARGIN) for limit_h in compute_max_delays_h(lead_h, tolerances)]
    return {"timeliness": max(1 - delay_h / lead_h, 0.0), "timeliness_grade": GRADES[[*is_timely, True].index(True)]}


def get_lowest_grade(*grades: str) -> str:
    """Return the worst of `grades`, which are among GRADES."""
    return max(grades, key=GRADES.index)


def _grade_score(item: str, score: float, tolerances: Tolerances) -> str:
    limit_a, limit_b, limit_c = tolerances.nse_limits if item == "nse" else tolerances.pass_rates
    reaches_a = score > limit_a if item == "nse" else score >= limit_a  # only this limit is exclusive
    return GRADES[[reaches_a, score >= limit_b, score >= limit_c, True].index(True)]


def _estimate_nse_limits(nse: np.ndarray) -> tuple[float, float]:
    from scipy.special import stdtrit  # slow to import

    if len(nse) < 2:
        return np.nan, 1.0
    margin = stdtrit(len(nse) - 1, (1 + CONFIDENCE_LEVEL) / 2) * nse.std(ddof=1) / np.sqrt(len(nse))
    return float(nse.mean() - margin), float(np.minimum(nse.mean() + margin, 1))


def rate_error(error: float, tolerance: float) -> str:
    """Return excellent, good, pass or fail."""
    for rating, fraction in _MAX_TOLERANCE_FRACTIONS.items():
        if abs(error) <= fraction * tolerance * (1 + _ROUNDING_MARGIN):
            return rating
    return "fail"
