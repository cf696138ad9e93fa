"""The error model: a network that turns forecasts by the two runoff models into members.

It takes arrays only: it has no access to a basin, to the runoff models or to quality control.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from floodfan.postprocessing.features import IssueFeatures, RawForecast
from floodfan.postprocessing.lead_features import FeatureBatch, Inputs, LeadFeatures
from floodfan.postprocessing.members import (
    PERSISTENT_NOISE,
    MemberParts,
    Spread,
    compose_members,
    compute_scores,
    run_network,
)
from floodfan.postprocessing.network import InputLayout, Weights
from floodfan.postprocessing.water_balance import MIN_LIMITED_RAIN_MM, limit_runoff
from floodfan.simulation.profile import SQRT_FLOW_OFFSET, BasinProfile

MAX_LEAD_DAYS = 30
MAX_MEMBER_VALUE_COUNT = 600_000  # issues × leads × members in one batch; it bounds memory
SPREAD_CLASS_COUNT = 4
"""Spread factors are given for low, mean and high water, and for an issue whose latest flow is missing or rejected."""

_CHUNK_VALUE_COUNT = 120_000  # of members, so that the temporary arrays of their equations stay in the CPU cache
_SPREAD_LOG_LEVELS = np.log([0.5, 1.0, 2.2])  # of `FeatureBatch.level`
_MAX_RECORD_WIDENING = 0.7
# With no recent flow, a network that was never adapted damps floods, as the pool's noisy rain taught it to.
_UNADAPTED_TRUST = 0.5  # in its corrections
_LOW_WATER_WIDENING = 0.6  # of `scale_deviation`, in a dry river
_RECESSION_MARGIN = 1.3  # on the rate, since a flood beyond the record can fall faster


@dataclass(frozen=True, eq=False)
class ErrorNetwork:
    layouts: Inputs[InputLayout]
    weights: Weights

    def build_batch(self, features: LeadFeatures) -> FeatureBatch:
        pairs = zip(self.layouts, features.columns, strict=True)
        return features.build_batch(
            Inputs(*(layout.stack_columns(columns) if columns else np.empty(0) for layout, columns in pairs))
        )


class SpreadFactors(NamedTuple):
    """Each is (field of Spread, class)."""

    rain_known: np.ndarray
    rain_unknown: np.ndarray


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """A network that is adapted to one basin, with the spread of its out-of-fold errors."""

    network: ErrorNetwork
    spread_factors: SpreadFactors
    noise: np.ndarray  # (noise column, member): standard normal variates, which are the same at every issue
    groups: np.ndarray  # (member,): the group whose explanation of doubted values each member takes
    min_flow: float  # in units of the mean flow; no member falls below it, unless the latest flow is close to it
    dry_flow: float = 0.0  # in the same units; a member below it is a dry river
    scale_deviation: float = 0.0  # of the log of a lasting factor on each member, for models that few flows constrain

    @property
    def member_count(self) -> int:
        return len(self.groups)

    def predict_members(self, raw: RawForecast, profile: BasinProfile, step_h: float) -> np.ndarray:
        """Return the (issue, lead, member) flow in units of the mean flow. No issue or lead depends on another.

        All issues of `raw` must have the same leads.
        """
        if raw.future_rain is None:
            members = self._predict_parts(raw, profile, step_h).with_rain.astype(float)
        else:
            members = self._predict_with_stated_rain(raw, raw.future_rain, profile, step_h)
        if self.dry_flow:
            members[members < self.dry_flow] = 0
        return members

    def _predict_with_stated_rain(
        self, raw: RawForecast, future_rain: np.ndarray, profile: BasinProfile, step_h: float
    ) -> np.ndarray:
        members = np.empty((*raw.leads.shape, self.member_count))
        is_limited = future_rain.sum(1) >= MIN_LIMITED_RAIN_MM * profile.rain_per_mm
        if not is_limited.all():
            members[~is_limited] = self._predict_parts(raw.take(~is_limited), profile, step_h).with_rain
        limited_issues = np.flatnonzero(is_limited)  # the water balance needs every step of these
        chunk_size = max(MAX_MEMBER_VALUE_COUNT // (future_rain.shape[1] * self.member_count), 1)
        for start in range(0, len(limited_issues), chunk_size):
            issues = limited_issues[start : start + chunk_size]
            rain = future_rain[issues]
            every_lead = np.broadcast_to(np.arange(1, rain.shape[1] + 1), rain.shape)
            parts = self._predict_parts(raw.take(issues)._replace(leads=every_lead), profile, step_h)
            members[issues] = limit_runoff(parts, rain, self.noise[PERSISTENT_NOISE], profile)[:, raw.leads[0] - 1]
        return members

    def _predict_parts(self, raw: RawForecast, profile: BasinProfile, step_h: float) -> MemberParts:
        issue = IssueFeatures(raw, profile, step_h)
        batch = self.network.build_batch(LeadFeatures(issue))
        if self.scale_deviation:
            trust = np.interp(issue.observation_weight, (0, 1), (_UNADAPTED_TRUST, 1)).astype(np.float32)
            batch = batch._replace(dry_terms=trust[:, None, None] * batch.dry_terms)
        if batch.wet is None:
            spread = interpolate_spread(self.spread_factors.rain_unknown, batch)
            spread = spread._replace(upper=spread.upper * _compute_record_widening(issue)[..., None])
        else:
            spread = interpolate_spread(self.spread_factors.rain_known, batch)
        outputs = run_network(self.network.weights, batch)
        scores = compute_scores(batch.phase[:1], self.noise)
        recent_flow = np.square(np.where(np.isnan(batch.latest), batch.expected, batch.latest))
        min_flow = np.minimum(recent_flow / 4, self.min_flow)[:, None, None]
        min_flow = np.maximum(min_flow, _compute_fastest_recession(issue)[..., None], dtype=np.float32)
        # An inflow from upstream is measured or stated, so only the local runoff has an uncertain scale.
        inflow = raw.latest_inflow[:, None]
        known_flow = np.maximum((recent_flow * issue.observation_weight)[:, None], inflow)
        known_flow = known_flow + np.maximum(batch.inflow_response - inflow, 0)

        parts = MemberParts(*np.empty((len(MemberParts._fields), *raw.leads.shape, self.member_count), np.float32))
        chunk_size = max(_CHUNK_VALUE_COUNT // scores.size, 1)
        for start in range(0, len(raw.leads), chunk_size):
            issues = slice(start, start + chunk_size)
            chunk = _take_issues(batch, issues)
            chunk_parts = compose_members(_take_issues(outputs, issues), chunk, scores, _take_issues(spread, issues))
            if self.scale_deviation:
                chunk_parts = self._perturb_scale(chunk_parts, chunk, known_flow[issues])
            for flow, chunk_flow in zip(parts, chunk_parts, strict=True):
                np.maximum(chunk_flow, min_flow[issues], out=flow[issues])
        return parts

    def _perturb_scale(self, parts: MemberParts, batch: FeatureBatch, known_flow: np.ndarray) -> MemberParts:
        """Multiply the flow above the (issue, lead) `known_flow` by each member's lognormal factor, of mean 1."""
        deviation = self.scale_deviation * (1 + _LOW_WATER_WIDENING * np.exp(-np.square(batch.base)))[..., None]
        variates = np.roll(self.noise[PERSISTENT_NOISE], 1)  # another member's, and so independent of its own
        gains = np.expm1(deviation * variates - deviation**2 / 2)
        known_flow = known_flow.astype(np.float32)[..., None]
        return MemberParts(*(flow + gains * np.maximum(flow - known_flow, 0) for flow in parts))


def _take_issues(arrays: Any, issues: slice) -> Any:
    """Return the `issues` of each array in the nested named tuple `arrays`."""
    if isinstance(arrays, tuple):
        return type(arrays)(*(_take_issues(values, issues) for values in arrays))
    return None if arrays is None else arrays[issues]


def _compute_record_widening(issue: IssueFeatures) -> np.ndarray:
    """Return the (issue, lead) factor on the upper noise, which grows as the models pass the record's highest flow.

    Adaptation never sees such a flood, so with unknown rain too many outcomes would exceed the interval.
    """
    profile = issue.profile
    highest = np.maximum.accumulate(issue.central[:, issue.now :], axis=1)
    flow_ratio = (
        np.take_along_axis(highest, issue.raw.leads, axis=1) ** 2 * profile.mean_flow_m3s / profile.max_flow_m3s
    )
    return (1 + _MAX_RECORD_WIDENING * flow_ratio**4 / (1 + flow_ratio**4)).astype(np.float32)


def _compute_fastest_recession(issue: IssueFeatures) -> np.ndarray:
    """Return the (issue, lead) flow to which an accepted latest flow can fall, or 0 if there is none.

    A river falls no faster than it did in its record, unless the models do so without more rain or inflow.
    """
    leads = issue.raw.leads
    simulated = issue.central + SQRT_FLOW_OFFSET
    simulated_ratio = issue.select_leads(simulated) / simulated[:, [issue.now]]
    max_fall, _ = issue.profile.extreme_jumps
    ratio = np.minimum(np.exp(-max_fall * leads), simulated_ratio) ** _RECESSION_MARGIN
    latest = np.nan_to_num(issue.raw.series.observed[:, [issue.now]])
    return np.maximum((latest + SQRT_FLOW_OFFSET) * ratio - SQRT_FLOW_OFFSET, 0) ** 2


def weigh_spread_classes(batch: FeatureBatch) -> np.ndarray:
    """Return the (class, issue) weights of the `SPREAD_CLASS_COUNT` classes, which sum to 1 for each issue."""
    is_missing = np.isnan(batch.latest)
    indicators = np.eye(len(_SPREAD_LOG_LEVELS))
    level_weights = [np.interp(np.log(batch.level), _SPREAD_LOG_LEVELS, row) for row in indicators]
    return np.vstack([np.array(level_weights) * ~is_missing, is_missing])


def interpolate_spread(factors: np.ndarray, batch: FeatureBatch) -> Spread:
    """Return the (issue, 1, 1) spread of `batch`, from one field of `SpreadFactors`."""
    spreads = (factors[..., None] * weigh_spread_classes(batch)).sum(1)
    return Spread(*spreads.astype(np.float32)[..., None, None])
