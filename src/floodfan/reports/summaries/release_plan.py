"""What a report says about a recommended plan: its gate changes, its risk, and the limits that it does not meet."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.release_plan import Recommendation, RiskEstimate
from floodfan.forecasting.release_problem import SIGNIFICANT_DIGIT_COUNT
from floodfan.reports.formatting import describe_pool_state, join_sentences
from floodfan.reports.summaries.verdict import POSSIBLE_PROBABILITY, Caution, WarningCode
from floodfan.utils.messages import Message

# A smaller difference from the end target is not reported, as a fraction of the storage between it and the highest.
_END_TOLERANCE_FRACTION = 0.05
_FLOW_TOLERANCE_FRACTION = 0.01
_RAMP_VOLUME_FRACTION = 0.02  # of the storage that is still free; a smaller effect of the step is not reported


def describe_plan_name(recommendation: Recommendation) -> Message:
    """Only a plan that meets the limits is called recommended."""
    return Message(f"planning.name_{recommendation.status}")


def describe_first_release(pool: PoolForecast, recommendation: Recommendation) -> Message:
    """Return the sentence on what to release now."""
    code = "planning.first_release" if recommendation.meets_limits else "planning.first_release_unmet"
    sentence = Message(code, change=_describe_releases(pool, recommendation)[0])
    capacity_m3s = float(pool.reservoir.compute_capacity_m3s(pool.initial_storage_m3))
    if recommendation.release_m3s[0] > capacity_m3s * (1 + _FLOW_TOLERANCE_FRACTION):
        return join_sentences(sentence, Message("planning.fully_open", flow_m3s=capacity_m3s))
    return sentence


def _describe_releases(pool: PoolForecast, recommendation: Recommendation) -> list[Message]:
    bounds = pool.inflow.bounds
    clauses = []
    if not recommendation.gate_changes or recommendation.gate_changes[0].first_step:
        clauses.append(Message("planning.hold", flow_m3s=_format_release(recommendation.release_m3s[0])))
    for first_step, last_step, release_m3s in recommendation.gate_changes:
        flow_m3s = _format_release(release_m3s)
        if first_step == last_step:
            clauses.append(Message("planning.change", flow_m3s=flow_m3s, start=bounds[first_step]))
        else:
            first_m3s = _format_release(recommendation.release_m3s[first_step])
            times = {"start": bounds[first_step], "end": bounds[last_step]}
            clauses.append(Message("planning.ramp", first_m3s=first_m3s, flow_m3s=flow_m3s, **times))
    return clauses


def describe_failure(pool: PoolForecast, recommendation: Recommendation) -> Message | None:
    """Return why the plan does not meet the limits, or None if it does."""
    if recommendation.meets_limits:
        return None
    limits = recommendation.limits
    limit = describe_pool_state(pool.reservoir, limits.max_storage_m3)
    if recommendation.status == "not_confirmed":
        return Message("planning.not_confirmed", limit=limit, risk=100 * limits.risk)
    is_above = recommendation.status == "already_above"
    sentences = [Message("planning.already_above", limit=limit) if is_above else Message("planning.infeasible")]
    if "max_storage" in recommendation.unmet_requirements:
        if is_above:
            sentences.append(Message("planning.rise_unavoidable"))
        elif pool.is_ensemble:
            lowest = 100 * recommendation.lowest_risk.probability
            sentences.append(Message("planning.lowest_risk", limit=limit, lowest=lowest, risk=100 * limits.risk))
        else:
            sentences.append(Message("planning.level_unavoidable", limit=limit))
    if "end_storage" in recommendation.unmet_requirements:
        end_m3 = min(limits.max_storage_m3, np.inf if limits.end_storage_m3 is None else limits.end_storage_m3)
        sentences.append(Message("planning.end_unreachable", state=describe_pool_state(pool.reservoir, end_m3)))
    if recommendation.binding_restrictions:
        restrictions = {
            "capacity": Message("planning.restriction_capacity"),
            "max_release": Message("planning.restriction_max_release", flow_m3s=limits.max_release_m3s),
            "ramp": Message("planning.restriction_ramp", rate=limits.ramp_m3s_per_h),
        }
        names = [restrictions[name] for name in recommendation.binding_restrictions]
        sentences.append(Message("planning.binding", restrictions=names))
    return join_sentences(*sentences)


def find_plan_cautions(pool: PoolForecast, recommendation: Recommendation) -> Iterator[Caution]:
    """Yield the cautions on the plan. The first is that of `describe_failure`, if there is one."""
    limits = recommendation.limits
    if failure := describe_failure(pool, recommendation):
        yield Caution(WarningCode.LIMITS_NOT_MET, failure)
    if pool.is_ensemble and not recommendation.unmet_requirements and not recommendation.is_risk_resolved:
        code = "planning.risk_unresolved" if recommendation.verified_risk else "planning.risk_unverified"
        yield Caution(None, Message(code, risk=100 * limits.risk, member_count=pool.inflow.member_count))

    if (target_m3 := recommendation.end_target_m3) is not None:
        end_m3 = float(np.median(pool.lanes.storage_m3[-1]))
        tolerance_m3 = _END_TOLERANCE_FRACTION * max(limits.max_storage_m3 - target_m3, 0.1 * target_m3)
        states = {
            "state": describe_pool_state(pool.reservoir, end_m3),
            "target": describe_pool_state(pool.reservoir, target_m3),
        }
        if end_m3 < min(target_m3, pool.initial_storage_m3) - tolerance_m3:
            yield Caution(
                None, Message("planning.ends_low_members" if pool.is_ensemble else "planning.ends_low", **states)
            )
        elif end_m3 > target_m3 + tolerance_m3 and not recommendation.unmet_requirements:
            yield Caution(None, Message("planning.ends_high", **states))

    natural_m3s = pool.inflow.flow_m3s.max(axis=0).clip(limits.current_release_m3s or pool.reservoir.min_release_m3s)
    fraction = np.mean(pool.lanes.peak_release_m3s > natural_m3s * (1 + _FLOW_TOLERANCE_FRACTION))
    if fraction >= POSSIBLE_PROBABILITY:
        message = Message("planning.above_natural_peak")
        if pool.is_ensemble:
            message = Message("reservoirs.member_fraction", probability=fraction, text=message)
        yield Caution(None, message)


def describe_plan_details(pool: PoolForecast, recommendation: Recommendation) -> Iterator[Message]:
    """Yield the plan's later gate changes, what sets its peak, its verified risk, and the limits of its gates."""
    if later_changes := _describe_releases(pool, recommendation)[1:]:
        yield Message("planning.later_changes", changes=later_changes)
    limits = recommendation.limits
    limit = describe_pool_state(pool.reservoir, limits.max_storage_m3)
    if recommendation.status in ("met", "not_confirmed"):
        if pool.downstream:
            yield Message(
                "system_reports.goal_downstream", name=pool.downstream.name, limit=limit, risk=100 * limits.risk
            )
        elif pool.is_ensemble:
            yield Message("planning.goal_members", limit=limit, risk=100 * limits.risk)
        else:
            yield Message("planning.goal", limit=limit)
        if verified := recommendation.verified_risk:
            low, high = verified.interval
            yield Message(
                "planning.verified",
                limit=limit,
                exceedance_count=verified.exceedance_count,
                member_count=verified.member_count,
                percent=100 * verified.probability,
                low=100 * low,
                high=100 * high,
            )
        requirement = recommendation.governing_requirement
        if requirement == "end_storage" and recommendation.end_target_m3 is not None:
            target = describe_pool_state(pool.reservoir, recommendation.end_target_m3)
            yield Message("planning.set_by_end_storage", target=target)
        elif requirement in ("spillway", "min_release"):
            yield Message(f"planning.set_by_{requirement}")
    clauses = [Message("planning.max_gate_changes", count=limits.max_gate_change_count)]
    if limits.min_gate_interval_h:
        clauses.append(Message("planning.gate_interval", interval_h=limits.min_gate_interval_h))
    if np.isfinite(limits.ramp_m3s_per_h):
        clauses.append(Message("planning.restriction_ramp", rate=limits.ramp_m3s_per_h))
    if np.isfinite(limits.max_release_m3s):
        clauses.append(Message("planning.restriction_max_release", flow_m3s=limits.max_release_m3s))
    yield Message("planning.gate_limits", limits=clauses)


def find_plan_notes(pool: PoolForecast, recommendation: Recommendation) -> Iterator[Message]:
    yield Message("planning.advice")
    if not pool.is_ensemble:
        yield Message("planning.inflow_certain")
    limits = recommendation.limits
    increases_m3s = np.diff(recommendation.release_m3s, prepend=limits.current_release_m3s or 0).clip(0)
    delayed_m3 = np.sum(increases_m3s**2) * 3600 / (2 * limits.ramp_m3s_per_h)
    if delayed_m3 > _RAMP_VOLUME_FRACTION * abs(limits.max_storage_m3 - pool.initial_storage_m3):
        yield Message("planning.ramp_within_step", volume_m3=delayed_m3)
    if not recommendation.is_refined:
        yield Message("planning.not_refined")


def build_plan_document(pool: PoolForecast, recommendation: Recommendation) -> dict[str, Any]:
    """Return the key `recommendation` of routing.json. A limit that does not apply is None."""
    bounds = pool.inflow.bounds
    limits = recommendation.limits

    def encode_risk(risk: RiskEstimate) -> dict[str, Any]:
        return {
            "chance": risk.probability,
            "exceedance_count": risk.exceedance_count,
            "member_count": risk.member_count,
        }

    def encode_level(storage_m3: float | None) -> float | None:
        return float(pool.reservoir.storage_to_level(storage_m3)) if pool.reservoir.curve and storage_m3 else None

    verified = recommendation.verified_risk
    return {
        "advice_only": True,
        "status": recommendation.status,
        "meets_limits": recommendation.meets_limits,
        "max_level_m": encode_level(limits.max_storage_m3),
        "max_storage_m3": limits.max_storage_m3,
        "end_level_m": encode_level(recommendation.end_target_m3),
        "end_storage_m3": recommendation.end_target_m3,
        "stated_risk": limits.risk,
        "current_release_m3s": limits.current_release_m3s,
        "max_release_m3s": limits.max_release_m3s if np.isfinite(limits.max_release_m3s) else None,
        "ramp_m3s_per_h": limits.ramp_m3s_per_h if np.isfinite(limits.ramp_m3s_per_h) else None,
        "max_gate_changes": limits.max_gate_change_count,
        "min_gate_interval_h": limits.min_gate_interval_h,
        "gate_changes": [
            {"start": bounds[first].isoformat(), "end": bounds[last].isoformat(), "release_m3s": release_m3s}
            for first, last, release_m3s in recommendation.gate_changes
        ],
        "risk": encode_risk(recommendation.risk),
        "verified_risk": verified and encode_risk(verified) | {"interval_90": verified.interval},
        "risk_resolved": recommendation.is_risk_resolved,
        "lowest_risk": encode_risk(recommendation.lowest_risk),
        "peak_set_by": recommendation.governing_requirement,
        "unmet": recommendation.unmet_requirements,
        "binding": recommendation.binding_restrictions,
    }


def _format_release(release_m3s: float) -> str:
    """Keep every digit of the planner's grid, since a release that is rounded down passes the level."""
    return f"{float(f'{release_m3s:.{SIGNIFICANT_DIGIT_COUNT}g}'):,g}"
