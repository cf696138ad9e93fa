"""The verdict and the status of a pool forecast: its highest level, the limits that it passes, and its plans."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.release_policies import FreeRelease, ReleasePlan, RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.pool_operation import HELD_RELEASE, OBSERVED_RELEASE
from floodfan.reports.formatting import (
    describe_pool_state,
    describe_probability,
    describe_range,
    describe_short_time,
    format_decimal,
    format_storage,
    join_sentences,
)
from floodfan.reports.summaries import release_plan
from floodfan.reports.summaries.verdict import (
    LIKELY_PROBABILITY,
    POSSIBLE_PROBABILITY,
    Caution,
    ForecastStatus,
    MessageTable,
    Verdict,
    WarningCode,
)
from floodfan.utils.formatting import format_flow, to_display_time
from floodfan.utils.messages import Message

_MIN_FILL_TIME_S = 1800  # a pool that the peak inflow fills faster probably has its storage in another unit
_MIN_HOURLY_SPAN = pd.Timedelta(hours=12)  # from which an ensemble's peak times are rounded to the hour
_MAX_SHORT_SPAN = pd.Timedelta(days=28)  # within which a day of the month is unambiguous
_STALE_CODES = WarningCode.STALE_DATA, WarningCode.EXPIRED


class InflowSource(NamedTuple):
    """What the forecast that gave the inflow states about itself."""

    details: tuple[Message, ...] = ()
    cautions: tuple[Caution, ...] = ()


_NO_SOURCE = InflowSource()


def summarize_pool(pool: PoolForecast, source: InflowSource = _NO_SOURCE) -> Verdict:
    """Return the verdict on `pool`. Its headline includes a stale inflow, and a level beyond the curve."""
    stale_messages = [caution.message for caution in source.cautions if caution.code in _STALE_CODES]
    cautions = (*find_pool_cautions(pool), *source.cautions)
    # The main plan's failure and first release are in the headline. The failure is then not repeated as a caution.
    plan_messages = []
    if pool.recommendation:
        plan_messages.append(release_plan.describe_failure(pool, pool.recommendation))
        plan_messages.append(release_plan.describe_first_release(pool, pool.recommendation))
    headline_messages = *stale_messages[:1], *plan_messages
    return Verdict(
        join_sentences(*headline_messages, describe_pool_outlook(pool)),
        (*describe_recommendation(pool), *_describe_details(pool), *source.details),
        tuple(caution.message for caution in cautions if caution.message not in headline_messages),
        tuple(_find_notes(pool)),
        build_plan_table(pool) if pool.others else None,
    )


def assess_pool(pool: PoolForecast, source: InflowSource = _NO_SOURCE) -> ForecastStatus:
    """Return the status of `pool` under its main policy, with the warnings of its inflow."""
    return ForecastStatus.from_cautions((*find_pool_cautions(pool), *source.cautions))


def describe_pool_outlook(pool: PoolForecast) -> Message:
    """Return the sentences on how high the pool will go, and on the highest limit that it may pass."""
    reservoir = pool.reservoir
    outlook = pool.outlook()
    low_m3, median_m3, high_m3 = outlook.peak_storage_m3
    initial = describe_pool_state(reservoir, pool.initial_storage_m3)
    peak = describe_pool_state(reservoir, median_m3)
    high = describe_pool_state(reservoir, high_m3)
    if str(high) == str(initial):
        sentence = Message("reservoirs.outlook_no_rise", initial=initial)
    elif str(peak) == str(initial):
        sentence = Message("reservoirs.outlook_rise_possible", initial=initial, high=high)
    else:
        if str(low := describe_pool_state(reservoir, low_m3)) != str(high):
            peak = Message("reservoirs.with_interval", median=peak, low=low, high=high)
        code = "reservoirs.outlook_rising" if pool.rising_fraction > LIKELY_PROBABILITY else "reservoirs.outlook_peak"
        sentence = Message(code, initial=initial, peak=peak, time=round_peak_time(pool, outlook.peak_time.q50))
    limits = pool.limits.drop("normal", errors="ignore").sort_values("storage_m3", kind="stable")
    is_extrapolated = pool.lanes.is_above_curve.mean() >= POSSIBLE_PROBABILITY
    return join_sentences(
        Message("reservoirs.under_plan", plan=describe_policy(pool), text=sentence),
        *(_describe_limit(pool, row) for row in limits[limits.chance >= POSSIBLE_PROBABILITY].tail(1).itertuples()),
        Message("reservoirs.outlook_extrapolated") if is_extrapolated else None,
    )


def describe_policy(pool: PoolForecast) -> Message:
    if pool.recommendation:
        return release_plan.describe_plan_name(pool.recommendation)
    match pool.policy:
        case FreeRelease():
            return Message("reservoirs.policy_free")
        case RuleRelease():
            return Message("reservoirs.policy_rules")
        case ReleasePlan(release_m3s=release_m3s) if pool.label == HELD_RELEASE and np.ptp(release_m3s) == 0:
            return Message("system_reports.policy_held", flow_m3s=release_m3s.flat[0])
        case ReleasePlan() if pool.label == OBSERVED_RELEASE:
            return Message("system_reports.policy_observed")
        case ReleasePlan(release_m3s=release_m3s) if pool.label.replace(".", "").isdigit():
            return Message("reservoirs.policy_constant", flow_m3s=release_m3s.flat[0])
    return Message("reservoirs.policy_plan", label=pool.label)


def describe_plans(pool: PoolForecast) -> list[Message]:
    """Return a numbered name for each of `pool.scenarios`."""
    return [
        Message("reports.numbered_scenario", number=number, name=describe_policy(scenario))
        for number, scenario in enumerate(pool.scenarios, start=1)
    ]


def describe_limit_name(reservoir: ReservoirConfig, limit: str) -> Message:
    return Message(f"reservoirs.limit_level_{limit}" if reservoir.curve else f"reservoirs.limit_volume_{limit}")


def find_pool_cautions(pool: PoolForecast) -> Iterator[Caution]:
    """Yield the cautions of every scenario. Those of the `others` name their plan, and have no warning code."""
    for plan, scenario in zip(describe_plans(pool), pool.scenarios, strict=True):
        if scenario.recommendation:
            for code, message, *_ in release_plan.find_plan_cautions(scenario, scenario.recommendation):
                if code and scenario is pool:
                    yield Caution(code, message)
                else:
                    yield Caution(
                        None, Message("reservoirs.for_plan", plan=plan, text=message) if pool.others else message
                    )
        for code, message, fraction in _check_scenario(scenario):
            if pool.is_ensemble:
                message = Message("reservoirs.member_fraction", probability=fraction, text=message)
            if pool.others:
                message = Message("reservoirs.for_plan", plan=plan, text=message)
            yield Caution(code if scenario is pool and fraction >= POSSIBLE_PROBABILITY else None, message)
    size_m3 = pool.reservoir.size_m3
    peak_m3s = np.median(pool.inflow.flow_m3s.max(axis=0))
    if 0 < size_m3 < _MIN_FILL_TIME_S * peak_m3s:
        message = Message("reservoirs.fills_too_fast", storage_m3=size_m3, seconds=size_m3 / peak_m3s)
        yield Caution(WarningCode.INPUT_OUT_OF_RANGE, message)
    for message in pool.inflow.cautions:
        yield Caution(WarningCode.INFLOW_MISSING, message)


def _check_scenario(pool: PoolForecast) -> Iterator[tuple[WarningCode | None, Message, float]]:
    """Yield each problem's warning code, its message, and the fraction of members that have it."""
    reservoir = pool.reservoir
    lanes = pool.lanes
    low, high = (describe_pool_state(reservoir, storage_m3) for storage_m3 in reservoir.get_tabulated_range_m3())
    if lanes.is_above_curve.any():
        yield WarningCode.BEYOND_CURVE, Message("reservoirs.above_curve", top=high), lanes.is_above_curve.mean()
    if lanes.is_below_curve.any():
        yield WarningCode.BEYOND_CURVE, Message("reservoirs.below_curve", bottom=low), lanes.is_below_curve.mean()
    if crest_fraction := pool.limits.chance.get("crest"):
        yield None, Message("reservoirs.overtopping"), crest_fraction
    if pool.rising_fraction >= POSSIBLE_PROBABILITY:
        yield None, Message("reservoirs.still_rising"), pool.rising_fraction
    codes = "reservoirs.plan_shortfall", "reservoirs.plan_excess"
    for code, mask in zip(codes, pool.find_plan_deviations(), strict=True):
        if (fraction := mask.any(axis=0).mean()) >= POSSIBLE_PROBABILITY:
            yield None, Message(code, time=pool.inflow.bounds[mask.any(axis=1).argmax()]), fraction
    if isinstance(pool.policy, ReleasePlan):
        target_m3s = pool.policy.compute_step_means(pool.inflow.times_s)
        if (is_low := target_m3s < reservoir.min_release_m3s * (1 - 1e-9)).any():
            yield (
                None,
                Message("reservoirs.plan_below_minimum", min_m3s=reservoir.min_release_m3s),
                is_low.any(0).mean(),
            )


def describe_recommendation(pool: PoolForecast) -> Iterator[Message]:
    for plan, scenario in zip(describe_plans(pool), pool.scenarios, strict=True):
        if scenario.recommendation:
            messages = list(release_plan.describe_plan_details(scenario, scenario.recommendation))
            if scenario is pool:
                yield from messages
            else:
                schedule = release_plan.describe_first_release(scenario, scenario.recommendation)
                yield Message("reservoirs.for_plan", plan=plan, text=join_sentences(schedule, *messages))


def _describe_details(pool: PoolForecast) -> Iterator[Message]:
    outlook = pool.outlook()
    bounds = pool.inflow.bounds
    yield Message("reservoirs.period", name=pool.reservoir.name, start=bounds[0], end=bounds[-1])
    for row in pool.limits.itertuples():
        yield _describe_limit(pool, row)
    earliest, _, latest = (round_peak_time(pool, time) for time in outlook.peak_time)
    if earliest != latest:
        yield Message("reservoirs.peak_time_interval", earliest=earliest, latest=latest)
    inflow, release = (
        _describe_interval([Message("reports.flow", flow_m3s=flow_m3s) for flow_m3s in outlook[name]])
        for name in ("peak_inflow_m3s", "peak_release_m3s")
    )
    yield Message("reservoirs.peak_flows", inflow=inflow, release=release)
    states = [describe_pool_state(pool.reservoir, storage_m3) for storage_m3 in outlook.end_storage_m3]
    yield Message("reservoirs.end_state", state=_describe_interval(states))


def _describe_interval(quantiles: list[Message]) -> Message:
    low, median, high = quantiles
    return median if str(low) == str(high) else Message("reservoirs.with_interval", median=median, low=low, high=high)


def _describe_limit(pool: PoolForecast, row: Any) -> Message:
    """Return whether the pool passes the limit of a row of `pool.limits`."""
    name = describe_limit_name(pool.reservoir, row.Index)
    limit = Message("reservoirs.limit", name=name, value=describe_pool_state(pool.reservoir, row.storage_m3))
    if row.above_at_start:
        return Message("reservoirs.limit_passed_at_start", limit=limit)
    if pool.is_ensemble:
        return Message("reservoirs.limit_probability", limit=limit, probability=row.chance)
    return Message("reservoirs.limit_passed" if row.chance else "reservoirs.limit_not_passed", limit=limit)


def round_peak_time(pool: PoolForecast, time: pd.Timestamp) -> pd.Timestamp:
    bounds = pool.inflow.bounds
    if not pool.is_ensemble or bounds[-1] - bounds[0] < _MIN_HOURLY_SPAN:
        return time
    return min(max(time.round("h"), bounds[0]), bounds[-1])


def _find_notes(pool: PoolForecast) -> Iterator[Message]:
    if (recommended := pool.recommended) and recommended.recommendation:
        yield from release_plan.find_plan_notes(recommended, recommended.recommendation)
    if not pool.reservoir.has_capacity:
        yield Message("reservoirs.capacity_unknown")
    if pool.inflow.kind == "means":
        yield Message("reservoirs.daily_means")
    if pool.is_ensemble:
        yield Message("reservoirs.only_inflow_uncertain")
    yield from pool.inflow.notes


def find_unnamed_plan_limit_m3(pool: PoolForecast) -> float | None:
    """Return the storage that the recommended plan must stay below, unless it is one of `pool.limits`."""
    if not (recommended := pool.recommended) or not recommended.recommendation:
        return None
    max_storage_m3 = recommended.recommendation.limits.max_storage_m3
    named_m3 = pool.limits.storage_m3.drop("normal", errors="ignore")
    return None if np.isclose(named_m3, max_storage_m3, 1e-9).any() else max_storage_m3


def build_plan_table(pool: PoolForecast) -> MessageTable:
    """Return a row for each of `pool.scenarios`, with the limits that any of them passes."""
    reservoir = pool.reservoir
    outlooks = [scenario.outlook() for scenario in pool.scenarios]
    quantity = "level" if reservoir.curve else "storage"
    columns: dict[Message, list[Any]] = {Message("reservoirs.heading_plan"): describe_plans(pool)}
    columns[Message(f"reservoirs.heading_peak_{quantity}")] = [
        format_pool_state(reservoir, outlook.peak_storage_m3.q50) for outlook in outlooks
    ]
    if pool.is_ensemble:
        columns[Message("reports.interval_90")] = [
            describe_range(*(format_pool_state(reservoir, value) for value in outlook.peak_storage_m3[["q05", "q95"]]))
            for outlook in outlooks
        ]
    is_short = pool.inflow.bounds[-1] - pool.inflow.bounds[0] < _MAX_SHORT_SPAN
    peak_times = (round_peak_time(pool, outlook.peak_time.q50) for outlook in outlooks)
    columns[Message("reservoirs.heading_peak_time")] = [
        describe_short_time(time) if is_short else Message("reports.value", value=time) for time in peak_times
    ]
    columns[Message("reservoirs.heading_peak_release")] = [
        format_flow(outlook.peak_release_m3s.q50) for outlook in outlooks
    ]
    if pool.downstream:
        columns[Message("system_reports.heading_peak_downstream", name=pool.downstream.name)] = [
            format_flow(outlook.peak_downstream_m3s.q50) for outlook in outlooks
        ]
    columns[Message(f"reservoirs.heading_end_{quantity}")] = [
        format_pool_state(reservoir, outlook.end_storage_m3.q50) for outlook in outlooks
    ]
    comparison = pool.comparison
    fractions_by_name = {}
    if (max_storage_m3 := find_unnamed_plan_limit_m3(pool)) is not None:
        fractions_by_name[describe_pool_state(reservoir, max_storage_m3)] = comparison.chance_plan_limit
    fractions_by_name |= {
        describe_limit_name(reservoir, limit): comparison[f"chance_{limit}"]
        for limit in pool.limits.index.drop("normal", errors="ignore")
        if comparison[f"chance_{limit}"].any()
    }
    for name, fractions in fractions_by_name.items():
        columns[Message("reservoirs.heading_above", name=name)] = [
            describe_probability(fraction)
            if pool.is_ensemble
            else Message("reservoirs.yes" if fraction else "reservoirs.no")
            for fraction in fractions
        ]
    return MessageTable(tuple(columns), tuple(zip(*columns.values(), strict=True)))


def build_step_table(pool: PoolForecast) -> MessageTable:
    """Return the rows of `pool.table`, with the pool's 90% interval for an ensemble."""
    reservoir = pool.reservoir
    table = pool.table
    step_h = pool.inflow.label_step_h
    columns: dict[Message, list[Any]] = {
        Message("pages.time"): [Message("reports.value", value=to_display_time(time, step_h)) for time in table.time],
        Message("reservoirs.heading_inflow"): list(map(format_flow, table.inflow_m3s)),
        Message("reservoirs.heading_release"): list(map(format_flow, table.release_m3s)),
        Message("reservoirs.heading_storage"): list(map(format_storage, table.storage_m3)),
    }
    if reservoir.curve:
        columns[Message("reservoirs.heading_level")] = list(map(format_decimal, table.level_m))
    if pool.is_ensemble:
        intervals_m3 = pool.quantile_table[["storage_m3_q05", "storage_m3_q95"]].to_numpy()
        columns[Message("reports.interval_90")] = [
            describe_range(*(format_pool_state(reservoir, value) for value in interval_m3))
            for interval_m3 in intervals_m3
        ]
    return MessageTable(tuple(columns), tuple(zip(*columns.values(), strict=True)))


def format_pool_state(reservoir: ReservoirConfig, storage_m3: float) -> str:
    if reservoir.curve:
        return format_decimal(float(reservoir.storage_to_level(storage_m3)))
    return format_storage(storage_m3)
