"""The error model's training data: forecasts by the runoff models, despite injected faults, and their outcomes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.assimilation.analysis import Thresholds
from floodfan.assimilation.assimilator import Assimilator
from floodfan.assimilation.branches import Future
from floodfan.assimilation.quality_control import FaultClassifier
from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.forecast_options import count_default_horizon_steps
from floodfan.fitting.fault_injection import inject_faults
from floodfan.postprocessing.error_model import MAX_LEAD_DAYS
from floodfan.postprocessing.features import IssueFeatures
from floodfan.postprocessing.lead_features import FeatureBatch, Inputs, LeadFeatures
from floodfan.postprocessing.network import stack_columns
from floodfan.postprocessing.training import ForecastSamples, Samples, concatenate_samples
from floodfan.simulation.forcing_ensemble import fit_climatology
from floodfan.simulation.members import MemberParameters
from floodfan.simulation.profile import SQRT_FLOW_OFFSET, fit_profile
from floodfan.utils.threads import run_in_threads

_MEMBER_COUNT = 32
_LEADS_PER_ISSUE = 4
_MIN_LEAD_STEPS = 0.6  # rounds to 1
_SHORT_LEAD_RATIO = 1.1  # to the default horizon
_SAMPLING_EXPONENT = 0.5
_UNEXPLAINED_RISE_FACTOR = 12
_MAX_ACTIVITY = 60  # in units of the mean flow
# A sample's weight is its expected error to this power, so floods count most, but low flow is still learned.
_WEIGHT_EXPONENT = -0.6


class FaultMix(NamedTuple):
    """Faults are injected more often than they occur, so that there are enough to learn from.

    A forecast with one in its window then weighs less, or the network would doubt every dry hour of a storm.
    """

    rate_factor: float  # on the rates of `fitting.fault_injection`
    wrong_value_weight: float = 1
    gap_weight: float = 1


class _Stratum(NamedTuple):
    fraction: float  # of the issues with the same assumption on the rain
    is_rain_known: bool
    is_long: bool = False  # whether leads go beyond the default horizon
    is_weather_observed: bool = False


class _Selection(NamedTuple):
    """The issues of one stratum."""

    stratum: _Stratum
    rows: np.ndarray  # (issue,), ascending
    leads: np.ndarray  # (issue, lead)
    max_lead: int
    sampling_weights: np.ndarray  # (issue,)


_KNOWN_RAIN_STRATA = (
    _Stratum(0.8, is_rain_known=True, is_weather_observed=True),
    _Stratum(0.14, is_rain_known=True),
    _Stratum(0.06, is_rain_known=True, is_long=True, is_weather_observed=True),
)
_UNKNOWN_RAIN_STRATA = _Stratum(0.95, is_rain_known=False), _Stratum(0.05, is_rain_known=False, is_long=True)


def build_training_assimilator(
    record: Basin, parameters: MemberParameters, seed: int, *, is_short: bool = False
) -> Assimilator:
    """Return the assimilator of `record`, with only as many members as a training sample has."""
    xinanjiang_sets = parameters.xinanjiang.select_members(np.arange(_MEMBER_COUNT) % len(parameters.xinanjiang))
    return Assimilator(
        record=record,
        seed=seed,
        member_parameters=parameters._replace(xinanjiang=xinanjiang_sets),
        climatology=fit_climatology(record),
        profile=fit_profile(record, parameters, is_short=is_short),
        is_short=is_short,
    )


class SampleBuilder:
    """Draws forecasts from `record`, which starts with the record of `assimilator`, after injecting faults into it.

    `scored_mask` marks the steps of `record` whose flow may be an outcome. The inputs are not standardised.
    """

    def __init__(
        self,
        assimilator: Assimilator,
        classifier: FaultClassifier,
        record: Basin,
        scored_mask: np.ndarray,
        *,
        fault_mix: FaultMix,
        rng: np.random.Generator,
    ) -> None:
        self._profile = assimilator.profile
        self._record = record
        self._rng = rng
        faulty = inject_faults(record, self._profile, fault_mix.rate_factor, rng)
        self._history = assimilator.assimilate(assimilator.prepare_history(faulty), classifier)
        self._prior_weights = _weigh_faults(faulty, record, fault_mix, self._profile.window_steps)
        self._max_lead_steps = record.count_steps(days=MAX_LEAD_DAYS)
        self._horizon_steps = count_default_horizon_steps(record.step_h)
        outcomes = np.where(scored_mask, record.flow_m3s, np.nan) / self._profile.mean_flow_m3s
        self._outcomes = np.pad(outcomes, (0, self._max_lead_steps), constant_values=np.nan)
        self._rain_mm = np.pad(np.nan_to_num(record.known_rain_mm), (0, self._max_lead_steps))
        self._candidate_rows = np.flatnonzero(scored_mask)[:-1]
        self.input_names = Inputs[tuple[str, ...]]((), (), ())
        """They are set once samples with known rain have been drawn."""

    def draw_samples(self, known_count: int, unknown_count: int) -> ForecastSamples:
        """Return that many issues with known and with unknown rain. The weights of each kind give a loss near 1."""
        selections = []
        for count, strata in ((known_count, _KNOWN_RAIN_STRATA), (unknown_count, _UNKNOWN_RAIN_STRATA)):
            sampling_weights = self._compute_sampling_weights(is_rain_known=strata[0].is_rain_known)
            selections += [self._select_issues(stratum, count, sampling_weights) for stratum in strata]
        batches: dict[_Stratum, list[Samples]] = {selection.stratum: [] for selection in selections}
        run_in_threads(lambda selection: batches[selection.stratum].extend(self._build_samples(selection)), selections)
        parts = (
            concatenate_samples([samples for stratum in strata for samples in batches[stratum]])
            for strata in (_KNOWN_RAIN_STRATA, _UNKNOWN_RAIN_STRATA)
        )
        return ForecastSamples(*map(_weigh_samples, parts))

    def _compute_sampling_weights(self, *, is_rain_known: bool) -> np.ndarray:
        """Favour high water, recent rain, and a river that rises while no rain is recorded.

        Only with known rain may the choice depend on the rain to come.
        """
        profile = self._profile
        span_steps = self._horizon_steps // 2 + profile.unit_steps
        observed = self._history.runs.analysis.observed
        rain = pd.Series(observed.rain_mm * profile.rain_per_mm).fillna(0)
        flow = pd.Series(observed.sqrt_flow).fillna(pd.Series(observed.simulated_sqrt_flow)) ** 2
        activity = flow + 0.2 * rain.rolling(span_steps, min_periods=1).mean()
        is_unexplained = (flow > 1.1 * flow.shift(profile.unit_steps)) & (
            rain.rolling(2 * profile.unit_steps).max() == 0
        )
        activity *= np.where(is_unexplained, _UNEXPLAINED_RISE_FACTOR, 1)
        if is_rain_known:
            coming = observed.simulated_sqrt_flow**2 + 0.2 * rain
            activity = np.maximum(activity, coming[::-1].rolling(span_steps, min_periods=1).max()[::-1])
        rows = self._history.spin_up_step_count + self._candidate_rows
        return (0.3 + np.minimum(activity.to_numpy()[rows], _MAX_ACTIVITY)) ** _SAMPLING_EXPONENT

    def _select_issues(self, stratum: _Stratum, total_count: int, sampling_weights: np.ndarray) -> _Selection:
        rng = self._rng
        issue_count = round(stratum.fraction * total_count)
        # Systematic sampling, so that no issue is drawn much more often than its weight implies.
        positions = (np.arange(issue_count) + rng.random()) / max(issue_count, 1) * sampling_weights.sum()
        selected = np.searchsorted(sampling_weights.cumsum(), positions).clip(max=len(sampling_weights) - 1)
        max_lead = self._max_lead_steps if stratum.is_long else _SHORT_LEAD_RATIO * self._horizon_steps
        min_lead = self._horizon_steps / 2 if stratum.is_long else _MIN_LEAD_STEPS
        levels = (np.arange(_LEADS_PER_ISSUE) + rng.random((issue_count, _LEADS_PER_ISSUE))) / _LEADS_PER_ISSUE
        leads = (min_lead * (max_lead / min_lead) ** levels).round().astype(int)
        return _Selection(stratum, self._candidate_rows[selected], leads, round(max_lead), sampling_weights[selected])

    def _build_samples(self, selection: _Selection) -> Iterator[Samples]:
        stratum, rows, leads, max_lead, sampling_weights = selection
        history_rows = rows + self._history.spin_up_step_count
        for indices, brancher in self._history.runs.iterate_batches(history_rows, max_lead):
            future = self._build_future(rows[indices], int(leads[indices].max()), stratum)
            raw = brancher.run(
                history_rows[indices], Thresholds.build_most_probable(len(indices)), future, leads[indices]
            )
            features = LeadFeatures(IssueFeatures(raw, self._profile, self._record.step_h))
            if stratum.is_rain_known:
                self.input_names = Inputs(*map(tuple, features.columns))
            batch = features.build_batch(Inputs(*map(stack_columns, features.columns)))
            outcomes = self._outcomes[rows[indices, None] + leads[indices]].astype(np.float32)
            prior_weights = self._prior_weights[rows[indices]]
            frequencies = prior_weights / sampling_weights[indices].astype(np.float32)
            weights = ~np.isnan(outcomes) * prior_weights[:, None]
            yield Samples(batch, np.nan_to_num(outcomes), weights, frequencies, rows[indices])

    def _build_future(self, rows: np.ndarray, step_count: int, stratum: _Stratum) -> Future:
        """The inflow is always the observed one, so that the error model learns to follow a stated release."""
        runs = self._history.runs
        history_rows = rows + self._history.spin_up_step_count
        observed = runs.build_future(history_rows, step_count, "observed")
        true_mm = self._rain_mm[rows[:, None] + np.arange(1, step_count + 1)]
        if stratum.is_weather_observed:  # with the injected gaps, but with no wrong value
            rain_mm = np.where(observed.is_rain_missing[..., None], observed.forcing.rain_mm, true_mm[..., None])
            return observed._replace(forcing=observed.forcing._replace(rain_mm=rain_mm))
        future = runs.build_future(history_rows, step_count, Scenarios(true_mm) if stratum.is_rain_known else "unknown")
        return future._replace(forcing=future.forcing._replace(upstream_m3s=observed.forcing.upstream_m3s))


def _weigh_faults(faulty: Basin, record: Basin, fault_mix: FaultMix, window_steps: int) -> np.ndarray:
    """Return the (step,) weight of a forecast from each row of `faulty`."""
    values, true_values = (np.array([basin.rain_mm, basin.flow_m3s]) for basin in (faulty, record))
    weights = np.where(np.isnan(values) & ~np.isnan(true_values), fault_mix.gap_weight, 1)
    weights = np.where(abs(values - true_values) > 0, fault_mix.wrong_value_weight, weights).min(0)
    return pd.Series(weights).rolling(window_steps, min_periods=1).min().to_numpy(np.float32)


def _weigh_samples(samples: Samples) -> Samples:
    expected_errors = _estimate_errors(samples.batch)
    weights = samples.weights * expected_errors**_WEIGHT_EXPONENT
    return samples._replace(weights=(weights / (weights * expected_errors).mean()).astype(np.float32))


def _estimate_errors(batch: FeatureBatch) -> np.ndarray:
    """Return the (issue, lead) magnitude of the error in units of the mean flow, from what the forecast is given."""
    level = SQRT_FLOW_OFFSET + abs(batch.base)
    if batch.wet is None:
        added_flow = batch.member_responses.mean(-1)
    else:
        added_flow = batch.wet.scale * (2 * level + batch.wet.scale) / 2
    return level * batch.scale / 2 + (added_flow + batch.inflow_response / 4) / 6
