"""What quality control and assimilation conclude about one issue's window, for its bulletin."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from floodfan.assimilation.analysis import GROUP_THRESHOLDS, AnalyzedHistory, Thresholds, WindowData
from floodfan.domain.suspect_values import (
    MIN_NAMED_PROBABILITY,
    MIN_SUSPECT_PROBABILITY,
    Assessment,
    ImpliedRain,
    SuspectValue,
)

_MIN_IMPLIED_STORMS = 0.3  # as a depth over one time unit; less is within the error of any gauge
_MIN_LISTED_STEP_FRACTION = 0.1  # of the largest implied rain in one step
_MIN_UNEXPLAINED_RISE = 1.0  # of `sqrt_flow`, beyond the simulated rise; as from a dry river to its mean flow
_MIN_UNEXPLAINED_FLOW_RATIO = 2  # to the simulation; below this, the model has caught up with an early rise


def assess_window(
    analysis: AnalyzedHistory, row: int, groups: np.ndarray, gauge_suspects: Sequence[SuspectValue]
) -> Assessment:
    """Return the assessment at `row` of the history. `groups` has the group of each member."""
    history = analysis.log.history
    data = analysis.select_window_data(np.array([row]), Thresholds.build_most_probable(1))
    rows = data.rows[0]
    times = history.times[rows]
    faults = analysis.probabilities.get_probabilities(rows, np.array(row))
    missed_probabilities = analysis.compute_missed_probabilities(data, uses_latest_flow=True)[0]
    implied_mm = _estimate_unrecorded_mm(analysis, data, missed_probabilities)
    is_implied = implied_mm > _MIN_LISTED_STEP_FRACTION * implied_mm.max()
    is_outage = find_outage_steps(data.recorded_mm[0], is_implied)

    suspects = [suspect for suspect in gauge_suspects if times[0] <= suspect.time <= times[-1]]
    kinds: tuple[tuple[str, np.ndarray, Literal["wrong", "too_high", "missed"], np.ndarray], ...] = (
        ("flow_m3s", history.flow_m3s[rows], "wrong", faults.flow_wrong),
        ("rain_mm", history.known_rain_mm[rows], "too_high", faults.rain_too_high),
        ("rain_mm", history.known_rain_mm[rows], "missed", missed_probabilities * is_outage),
    )
    for series, values, kind, probabilities in kinds:
        for step in np.flatnonzero(probabilities > MIN_SUSPECT_PROBABILITY):
            suspects.append(SuspectValue(series, times[step], float(values[step]), kind, float(probabilities[step])))

    observed_steps = np.flatnonzero(~np.isnan(analysis.observed.sqrt_flow[rows]))
    latest_probability = faults.flow_wrong[observed_steps[-1]] if len(observed_steps) else 0
    implied_rain = None
    if is_implied.any():
        first_step, last_step = np.flatnonzero(is_implied)[[0, -1]]
        steps = slice(first_step, last_step + 1)
        step_rain_mm = data.recorded_mm[0, steps]
        recorded_mm = None if np.isnan(step_rain_mm).any() else float(step_rain_mm.sum())
        estimated_mm = float(np.nansum(step_rain_mm) + implied_mm[steps].sum())
        implied_rain = ImpliedRain(times[first_step], times[last_step], recorded_mm, estimated_mm)
    return Assessment(
        suspect_values=tuple(sorted(suspects, key=lambda suspect: suspect.time)),
        flow_rejection_mask=latest_probability > GROUP_THRESHOLDS.flow[groups],
        implied_rain=implied_rain,
        has_unexplained_rise=detect_unexplained_rise(data.sqrt_flow[0], analysis.observed.simulated_sqrt_flow[rows]),
    )


def find_outage_steps(recorded_mm: np.ndarray, is_implied: np.ndarray) -> np.ndarray:
    """Return the (step,) mask that spans the `is_implied` steps of each run of zeros in the (step,) `recorded_mm`.

    An outage continues through steps for which the flow implies little rain, and ends at any value other than 0.
    """
    is_outage = np.zeros(len(recorded_mm), bool)
    is_zero = recorded_mm == 0
    run_indices = np.cumsum(~is_zero)
    implied_steps = np.flatnonzero(is_implied & is_zero)
    for run_index in np.unique(run_indices[implied_steps]):
        steps = implied_steps[run_indices[implied_steps] == run_index]
        is_outage[steps[0] : steps[-1] + 1] = True
    return is_outage


def detect_unexplained_rise(sqrt_flow: np.ndarray, simulated_sqrt_flow: np.ndarray) -> bool:
    """Return whether the (step,) `sqrt_flow` ends in a rise far beyond that of the simulation without updating.

    `sqrt_flow` is NaN where it is missing or rejected. The result sets a warning, and changes no member.
    """
    is_observed = ~np.isnan(sqrt_flow)
    if not is_observed.any():
        return False
    observed = sqrt_flow[is_observed]
    simulated = simulated_sqrt_flow[is_observed]
    start_index = np.flatnonzero(np.diff(observed, prepend=np.inf) <= 0)[-1]
    excess_rise = observed[-1] - observed[start_index] - max(simulated[-1] - simulated[start_index], 0)
    is_far_above = observed[-1] ** 2 > _MIN_UNEXPLAINED_FLOW_RATIO * simulated[-1] ** 2
    return bool(excess_rise > _MIN_UNEXPLAINED_RISE and is_far_above)


def _estimate_unrecorded_mm(
    analysis: AnalyzedHistory, data: WindowData, missed_probabilities: np.ndarray
) -> np.ndarray:
    """Return the (step,) rain that the river implies where none is recorded, or zeros if it is negligible."""
    analyzed_mm = np.mean(analysis.analyze_windows(data, uses_latest_flow=True), axis=0)[0]
    is_unrecorded = np.isnan(data.recorded_mm[0]) | (missed_probabilities >= MIN_NAMED_PROBABILITY)
    excess_mm = (analyzed_mm - data.expected_mm[0])[is_unrecorded].sum()
    profile = analysis.profile
    return analyzed_mm * is_unrecorded * (excess_mm > _MIN_IMPLIED_STORMS * profile.storm_mm * profile.unit_steps)
