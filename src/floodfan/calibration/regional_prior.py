"""The prior of a basin's parameters, predicted from its attributes by a regression over hundreds of other basins.

Each parameter has a wide range, which maps to the real line by the probit of its position in that range. The prior is
multivariate normal there. docs/methods/calibration.md has the method.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from floodfan.calibration.basin_attributes import ATTRIBUTE_NAMES
from floodfan.domain.basin import Basin
from floodfan.hydrology.auxiliary_runoff import AUXILIARY_RANGES, AuxiliaryRunoffModel
from floodfan.hydrology.basin_model import PARAMETERS, STRUCTURES
from floodfan.hydrology.parameters import PriorRange, PriorScale
from floodfan.hydrology.routing import MAX_LAG_H
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.hydrology.snow import SNOW_NAMES

REGIONAL_MODEL_PATH = Path(__file__).with_name("regional_model.npz")
AUXILIARY = "auxiliary"
RUNOFF_MODELS: dict[str, type[RunoffComponent]] = {**STRUCTURES, AUXILIARY: AuxiliaryRunoffModel}

_MAX_STANDARD_SCORE = 2.5  # of an attribute: the regression is not extrapolated further
DONOR_CORRELATION = 0.5  # between the anomalies of neighbouring basins
# A basin's response time is taken as this factor times this power of its area in km².
_RESPONSE_FACTOR_H = 0.9
_RESPONSE_EXPONENT = 0.38
# A runoff ratio near zero needs a far larger upper layer, so its range grows with evaporation over rain.
_MAX_HUMID_UM_MM = 120
_ARIDITY_EXPONENT = 3
_MAX_ARIDITY = 1.7
_MIN_RAIN_MM = 1e-9
_MIN_TIME_CONSTANT_STEPS = 0.15  # a shorter one has no effect

_LOG = PriorScale.LOG_VALUE
_WIDE_RANGES = {
    "K": PriorRange(0.3, 2.5, _LOG),
    "B": PriorRange(0.02, 2, _LOG),
    "IM": PriorRange(0.0002, 0.3, _LOG),
    "LM": PriorRange(15, 800, _LOG),
    "DM": PriorRange(5, 400, _LOG),
    "C": PriorRange(0.02, 0.3),
    "SM": PriorRange(3, 400, _LOG),
    "EX": PriorRange(0.5, 2.5),
    "KI": PriorRange(0.03, 0.99, PriorScale.OUTFLOW_SUM),
    "CI": PriorRange(2, 1200, PriorScale.TIME_CONSTANT),
    "CG": PriorRange(48, 15_000, PriorScale.TIME_CONSTANT),
    "TB": PriorRange(0, 10),
    "SCF": PriorRange(0.6, 1.7, _LOG),
    "COVER": PriorRange(1, 800, _LOG),
}


class Moments(NamedTuple):
    """A multivariate normal distribution of the probits of the parameters `names`."""

    names: tuple[str, ...]
    mean: np.ndarray
    covariance: np.ndarray

    def select_names(self, names: tuple[str, ...]) -> Moments:
        """Return the marginal distribution of `names`."""
        indices = np.array([self.names.index(name) for name in names], int)
        return Moments(names, self.mean[indices], self.covariance[np.ix_(indices, indices)])

    def condition_on_donors(self, anomalies: Sequence[Mapping[str, float]]) -> Moments:
        """Return the distribution given each donor's departures from its own prior mean, by parameter.

        All pairs of basins are taken to have the same correlation. A parameter that a donor lacks has no anomaly.
        """
        if not anomalies:
            return self
        weight = DONOR_CORRELATION / (1 + (len(anomalies) - 1) * DONOR_CORRELATION)
        total = np.array([sum(anomaly.get(name, 0) for anomaly in anomalies) for name in self.names])
        explained_fraction = len(anomalies) * weight * DONOR_CORRELATION
        return Moments(self.names, self.mean + weight * total, (1 - explained_fraction) * self.covariance)


NO_MOMENTS = Moments((), np.empty(0), np.empty((0, 0)))


class Donor(NamedTuple):
    """A gauged basin that resembles this one, and how its parameters depart from their own regional prior."""

    name: str
    anomalies: dict[str, dict[str, float]]  # by runoff model, and by parameter


class Regression(NamedTuple):
    """The probits of one runoff model's parameters, and the snow's, as a linear function of the attributes."""

    names: tuple[str, ...]
    coefficients: np.ndarray  # (intercept and standardised attribute, parameter)
    covariance: np.ndarray  # of the residuals


@dataclass(frozen=True, eq=False)
class RegionalModel:
    """Attributes are in the order of `ATTRIBUTE_NAMES`."""

    attribute_mean: np.ndarray
    attribute_covariance: np.ndarray
    attribute_limits: np.ndarray  # (lowest and highest, attribute)
    regressions: dict[str, Regression]  # by the keys of `RUNOFF_MODELS`

    def standardize_attributes(self, attributes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictors, which start with 1, and the covariance that those imputed for NaN add."""
        deviations = np.sqrt(self.attribute_covariance.diagonal())
        correlation = self.attribute_covariance / np.outer(deviations, deviations)
        is_known = ~np.isnan(attributes)
        scores = ((attributes - self.attribute_mean) / deviations).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        gain = np.linalg.solve(correlation[np.ix_(is_known, is_known)], correlation[is_known]).T
        return np.r_[1, gain @ scores[is_known]], np.pad(correlation - gain @ correlation[is_known], (1, 0))

    def predict_moments(self, model_name: str, attributes: np.ndarray) -> Moments:
        """Return the prior of the runoff model `model_name` in a basin with `attributes`, which may include NaN."""
        names, coefficients, covariance = self.regressions[model_name]
        predictors, imputed_covariance = self.standardize_attributes(attributes)
        return Moments(
            names, predictors @ coefficients, covariance + coefficients.T @ imputed_covariance @ coefficients
        )

    def find_unfamiliar_attributes(self, attributes: np.ndarray) -> tuple[str, ...]:
        """Return the names of the `attributes` that lie outside the range of the basins that the model learned from."""
        low, high = self.attribute_limits
        return tuple(np.array(ATTRIBUTE_NAMES)[(attributes < low) | (attributes > high)].tolist())


def estimate_response_h(area_km2: float) -> float:
    """Return a rough time from rain to its peak at the outlet."""
    return _RESPONSE_FACTOR_H * area_km2**_RESPONSE_EXPONENT


def compute_regional_ranges(basin: Basin, model_name: str) -> dict[str, PriorRange]:
    """Return the range of each parameter of the runoff model `model_name`, and of the snow.

    The ranges of the routing scale with the area and the step. That carries a prior from large daily basins over to
    small hourly ones, which no regression within the pool could do.
    """
    response_h = estimate_response_h(basin.area_km2)
    step_h = basin.step_h
    rain_mm = max(np.nanmean(basin.known_rain_mm), _MIN_RAIN_MM)
    aridity = float(np.clip(basin.filled_pet_mm.mean() / rain_mm, 1, _MAX_ARIDITY))
    fast_h = PriorRange(_MIN_TIME_CONSTANT_STEPS * step_h, min(12 * response_h + 2 * step_h, MAX_LAG_H), _LOG)
    ranges = {name: parameter.prior for name, parameter in PARAMETERS.items()} | _WIDE_RANGES
    ranges |= {
        "CS": PriorRange(fast_h.low / step_h, fast_h.high / step_h, PriorScale.STEP_TIME_CONSTANT),
        "L": PriorRange(0, min(2 * step_h + 4 * response_h, MAX_LAG_H)),
        "TS": fast_h,
        "UM": PriorRange(3, _MAX_HUMID_UM_MM * aridity**_ARIDITY_EXPONENT, _LOG),
        "SN": PriorRange(response_h / 50, 12 * response_h, _LOG),
    }
    if model_name == AUXILIARY:
        ranges = {
            name: PriorRange(low, high, _LOG if is_log_scale else PriorScale.VALUE)
            for name, (low, high, is_log_scale) in AUXILIARY_RANGES.items()
        } | {name: ranges[name] for name in ("L", *SNOW_NAMES)}
        ranges |= {"hillslope_h": fast_h._replace(high=fast_h.high / 3), "direct_h": fast_h}
    return {name: ranges[name] for name in (*RUNOFF_MODELS[model_name].parameter_names, *SNOW_NAMES)}


@cache
def load_regional_model(path: Path = REGIONAL_MODEL_PATH) -> RegionalModel:
    with np.load(path) as arrays:
        regressions = {
            name: Regression(
                tuple(arrays[f"{name}.names"].tolist()), arrays[f"{name}.coefficients"], arrays[f"{name}.covariance"]
            )
            for name in RUNOFF_MODELS
        }
        return RegionalModel(
            arrays["attributes.mean"], arrays["attributes.covariance"], arrays["attributes.limits"], regressions
        )


def save_regional_model(model: RegionalModel, path: Path) -> None:
    arrays = {
        "attributes.names": np.array(ATTRIBUTE_NAMES),
        "attributes.mean": model.attribute_mean,
        "attributes.covariance": model.attribute_covariance,
        "attributes.limits": model.attribute_limits,
    }
    for name, regression in model.regressions.items():
        arrays |= {f"{name}.{field}": np.asarray(values) for field, values in regression._asdict().items()}
    np.savez_compressed(path, allow_pickle=False, **arrays)
