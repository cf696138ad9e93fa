"""The search for the depth of a uniform storm whose forecast exceeds a flow with a given probability.

A storm starts at the issue time and is followed by no rain, like the rain option `80mm/12h`. Every storm is forecast by
the engine that issued the forecast, so the two are consistent.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin import Scenarios
from floodfan.forecasting.forecaster import ForecastEngine
from floodfan.preprocessing.merging import compute_rain_envelope_mm
from floodfan.simulation.ensemble import ManualOverrides

RAIN_RESOLUTION_MM = 0.1

_INITIAL_FRACTIONS = 0, 1 / 16, 1 / 4  # of the rain envelope
# A bracket is bisected until its exceedance probabilities, and its rain totals, are this close.
_MAX_PROBABILITY_SPAN = 0.2
_MAX_RAIN_RATIO = 1.4
_MIN_BRACKET_MM = 3 * RAIN_RESOLUTION_MM
_PROBE_FRACTION = 1 / 8  # of the rain envelope: the storm whose peak determines the horizon
_MAX_HORIZON_FACTOR = 4  # precipitation that is stored as snow may have no peak for months
_MAX_PEAK_LEAD_FRACTION = 0.8  # of the horizon; the members' peaks scatter around that of their median


class Storm(NamedTuple):
    total_mm: float
    step_count: int


class StormSimulator(NamedTuple):
    """Forecasts storms from `row` of `engine`. Future inflow and temperature persist after their last step."""

    engine: ForecastEngine
    row: int
    overrides: ManualOverrides
    scenarios: Scenarios | None = None  # the temperature and inflow of its first scenario apply to every storm
    rain_so_far_mm: float = 0.0  # in an unfinished first step; it is added to every storm

    def simulate_storms(self, storms: Sequence[Storm], horizon_steps: int) -> np.ndarray:
        """Return the (storm, lead, member) flow in m³/s."""
        totals_mm, step_counts = np.transpose(storms)[..., None]
        rain_mm = np.where(np.arange(horizon_steps) < step_counts, totals_mm / step_counts, 0)
        rain_mm[:, 0] += self.rain_so_far_mm

        def repeat_first_scenario(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else _resize_steps(values[0], horizon_steps)[None].repeat(len(storms), axis=0)

        future = Scenarios(rain_mm)
        if self.scenarios is not None:
            future = Scenarios(rain_mm, *map(repeat_first_scenario, self.scenarios[1:]))
        overrides = self.overrides
        if overrides.inflow_m3s is not None:
            overrides = overrides._replace(inflow_m3s=_resize_steps(overrides.inflow_m3s, horizon_steps))
        rows = np.full(len(storms), self.row)
        batches = self.engine.issue_forecasts(rows, np.arange(1, horizon_steps + 1), future, overrides)
        return np.concatenate([batch.flow_m3s for batch in batches])

    def extend_horizon(self, storm_step_count: int, horizon_steps: int, max_steps: int) -> int:
        """Return `horizon_steps`, doubled at most twice until it contains a storm's peak, and at most `max_steps`."""
        envelope_mm = compute_max_rain_mm(storm_step_count, self.engine.history.step_h)
        storms = [Storm(0, storm_step_count), Storm(_PROBE_FRACTION * envelope_mm, storm_step_count)]
        max_steps = min(max_steps, _MAX_HORIZON_FACTOR * horizon_steps)
        while horizon_steps < max_steps:
            dry_m3s, wet_m3s = np.median(self.simulate_storms(storms, horizon_steps), axis=-1)
            if (wet_m3s - dry_m3s).argmax() < _MAX_PEAK_LEAD_FRACTION * horizon_steps:
                break
            horizon_steps *= 2
        return min(horizon_steps, max_steps)


def compute_max_rain_mm(step_count: int, step_h: float) -> float:
    """Return the greatest whole number of mm in `step_count` steps that a forecast accepts."""
    return float(np.floor(compute_rain_envelope_mm(np.array(step_count * step_h))))


def search_rain_totals(
    simulator: StormSimulator,
    flows_m3s: np.ndarray,
    storm_step_counts: Sequence[int],
    probabilities: np.ndarray,
    horizon_steps: int,
    compute_peaks: Callable[[np.ndarray], np.ndarray] = lambda flow_m3s: flow_m3s.max(axis=1, keepdims=True),
) -> np.ndarray:
    """Return the least (flow, duration, probability) rain in mm whose peak exceeds that flow with that probability.

    It is 0 if no rain is needed, and NaN if `compute_max_rain_mm` is too little. Each iteration forecasts the storms
    of all durations in one batch, and all flows and probabilities share them. `compute_peaks` maps their (storm, lead,
    member) flow to the (storm, flow or 1, member) peaks that are compared with `flows_m3s`.
    """
    step_h = simulator.engine.history.step_h
    curves = {
        step_count: _PeakCurve(flows_m3s, probabilities, compute_max_rain_mm(step_count, step_h))
        for step_count in storm_step_counts
    }
    while storms := [Storm(total, count) for count, curve in curves.items() for total in curve.propose_totals_mm()]:
        peaks_m3s = compute_peaks(simulator.simulate_storms(storms, horizon_steps))
        for storm, member_peaks_m3s in zip(storms, peaks_m3s, strict=True):
            curves[storm.step_count].add_storm(storm.total_mm, member_peaks_m3s)
    return np.stack([curve.interpolate_totals_mm() for curve in curves.values()], axis=1)


class _PeakCurve:
    """The members' peaks as a function of the rain total, for one duration."""

    def __init__(self, flows_m3s: np.ndarray, probabilities: np.ndarray, max_rain_mm: float) -> None:
        self._flows_m3s = flows_m3s
        self._probabilities = probabilities
        self._max_rain_mm = max_rain_mm
        self._totals_mm: list[float] = []  # ascending; the two lists below are in its order
        self._quantiles_m3s: list[np.ndarray] = []  # the (flow, probability) peak that is exceeded so often
        self._exceedances: list[np.ndarray] = []  # the probability of exceeding each flow

    def add_storm(self, total_mm: float, member_peaks_m3s: np.ndarray) -> None:
        index = int(np.searchsorted(self._totals_mm, total_mm))
        quantiles_m3s = np.quantile(member_peaks_m3s, 1 - self._probabilities, axis=1).T
        self._totals_mm.insert(index, total_mm)
        self._quantiles_m3s.insert(
            index, np.broadcast_to(quantiles_m3s, (len(self._flows_m3s), quantiles_m3s.shape[1]))
        )
        self._exceedances.insert(index, (member_peaks_m3s > self._flows_m3s[:, None]).mean(axis=1))

    def propose_totals_mm(self) -> list[float]:
        """Return the rain totals to forecast next, or none once every bracket is narrow."""
        if not self._totals_mm:
            return [fraction * self._max_rain_mm for fraction in _INITIAL_FRACTIONS]
        proposals_mm = set()
        for (flow_index, _), upper in np.ndenumerate(self._find_upper_indices()):
            if upper == len(self._totals_mm):
                proposals_mm.add(self._max_rain_mm)
            elif upper > 0:
                low_mm, high_mm = self._totals_mm[upper - 1 : upper + 1]
                span = self._exceedances[upper][flow_index] - self._exceedances[upper - 1][flow_index]
                is_wide = span > _MAX_PROBABILITY_SPAN or high_mm > _MAX_RAIN_RATIO * low_mm
                if is_wide and high_mm - low_mm > _MIN_BRACKET_MM:
                    proposals_mm.add(float(np.mean(np.sqrt([low_mm, high_mm])) ** 2))
        return sorted(proposals_mm.difference(self._totals_mm))

    def interpolate_totals_mm(self) -> np.ndarray:
        """Return the (flow, probability) rain. The square root of the peak is close to linear in the rain."""
        totals_mm = np.zeros((len(self._flows_m3s), len(self._probabilities)))
        sqrt_quantiles = np.sqrt(self._quantiles_m3s)
        for (flow_index, probability_index), upper in np.ndenumerate(self._find_upper_indices()):
            if upper == len(self._totals_mm):
                totals_mm[flow_index, probability_index] = np.nan
            elif upper > 0:
                bracket = slice(upper - 1, upper + 1)
                sqrt_flow = np.sqrt(self._flows_m3s[flow_index])
                sqrt_peaks = sqrt_quantiles[bracket, flow_index, probability_index]
                total_mm = np.interp(sqrt_flow, sqrt_peaks, self._totals_mm[bracket])
                totals_mm[flow_index, probability_index] = max(round(total_mm, 1), RAIN_RESOLUTION_MM)
        return totals_mm

    def _find_upper_indices(self) -> np.ndarray:
        """Return the (flow, probability) index of the least total that suffices, or else the count of totals."""
        is_sufficient = np.array(self._quantiles_m3s) > self._flows_m3s[:, None]
        return np.where(is_sufficient.any(axis=0), is_sufficient.argmax(axis=0), len(self._totals_mm))


def _resize_steps(values: np.ndarray, step_count: int) -> np.ndarray:
    """Return the first `step_count` rows of `values`, whose last row repeats."""
    return values.take(np.arange(step_count), axis=0, mode="clip")
