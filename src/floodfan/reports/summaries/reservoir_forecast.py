"""The pool in the forecast of a reservoir: its warning stages, its cautions, and the release that is assumed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.domain.release_policies import RuleRelease
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.pool_operation import HELD_RELEASE
from floodfan.preprocessing.pool_records import POOL_FAULT_CODES
from floodfan.reports.caching import cache_per_result
from floodfan.reports.formatting import STAGE_COLORS, contains_code, describe_pool_state, join_sentences
from floodfan.reports.summaries.pool import (
    describe_limit_name,
    describe_policy,
    describe_recommendation,
    find_pool_cautions,
    summarize_pool,
)
from floodfan.reports.summaries.release_plan import describe_first_release
from floodfan.reports.summaries.verdict import LIKELY_PROBABILITY, Caution, WarningCode
from floodfan.utils.messages import Message

# The limits that can define each warning stage. A reservoir uses the first that it has.
_LIMITS_BY_STAGE = {"warning": ("flood_limit", "normal"), "guaranteed": ("design",), "record": ("check", "crest")}
_MIN_STUCK_REPEAT_COUNT = 2
_MIN_STUCK_FLOW_RATIO = 1.5  # between the simulated inflow and the release
_MIN_STUCK_STORAGE_FRACTION = 0.005  # that their difference would have added or removed
_MAX_CAPACITY_RATIO = 1.25  # of a reported release, since a capacity table is approximate
_MAX_RULE_DEVIATION_FRACTION = 0.25  # of the larger of the reported release and that of the rules

get_pool_outlook = cache_per_result(PoolForecast.outlook)
get_pool_verdict = cache_per_result(summarize_pool)


def get_stage_limits(pool: PoolForecast) -> dict[str, str]:
    """Return the limit of `pool` that defines each warning stage, in ascending severity."""
    names = {stage: [name for name in names if name in pool.limits.index] for stage, names in _LIMITS_BY_STAGE.items()}
    return {stage: candidates[0] for stage, candidates in names.items() if candidates}


@cache_per_result
def build_pool_stages(pool: PoolForecast) -> pd.DataFrame:
    """Return the rows of `pool.limits` that define a warning stage, by stage, with `chance` and `passed_now`."""
    limits = get_stage_limits(pool)
    rows = pool.limits.loc[list(limits.values())].reset_index()
    return rows.set_axis(list(limits)).rename(columns={"above_at_start": "passed_now"})


@cache_per_result
def build_alert_stages(forecast: IssuedForecast) -> pd.DataFrame:
    """Return `chance` and `passed_now` by warning stage. A reservoir has the higher of its pool's and its inflow's."""
    if not forecast.pool:
        return forecast.stages
    columns = {"chance": float, "passed_now": bool}
    rows = pd.concat(
        stages[list(columns)].astype(columns) for stages in (build_pool_stages(forecast.pool), forecast.stages)
    )
    return rows.groupby(level=0).max().reindex([stage for stage in STAGE_COLORS if stage in rows.index])


def describe_limit(pool: PoolForecast, limit: str) -> Message:
    """Return the name and the value of one of `pool.limits`."""
    value = describe_pool_state(pool.reservoir, pool.limits.storage_m3[limit])
    return Message("reservoirs.limit_label", name=describe_limit_name(pool.reservoir, limit), value=value)


def is_pool_rise_expected(pool: PoolForecast) -> bool:
    """Return whether the median peak is above the initial state, at the resolution of a report."""
    states_m3 = pool.initial_storage_m3, float(np.median(pool.lanes.peak_storage_m3))
    initial, peak = (str(describe_pool_state(pool.reservoir, storage_m3)) for storage_m3 in states_m3)
    return peak != initial


def describe_release_assumption(forecast: IssuedForecast, pool: PoolForecast) -> Message:
    code = "system_reports.release_stated" if forecast.request.releases else "system_reports.release_default"
    return Message(code, plan=describe_policy(pool))


def describe_advice(pool: PoolForecast) -> list[Message]:
    """Return the releases of a recommended plan and its verified risk as one message, or nothing without one."""
    if not pool.recommended:
        return []
    first_release = describe_first_release(pool, pool.recommendation) if pool.recommendation else None
    return [join_sentences(first_release, *describe_recommendation(pool), Message("system_reports.advice_only"))]


def describe_inflow(forecast: IssuedForecast, sentence: Message) -> Message:
    """Return a `sentence` on the flow of `forecast`. For a reservoir, it is labelled as one on the inflow."""
    return Message("system_reports.of_inflow", text=sentence) if forecast.history.has_pool else sentence


def list_input_notes(forecast: IssuedForecast) -> tuple[Message, ...]:
    """Return the notes on the observations, without those that are cautions."""
    return tuple(note for note in forecast.history.input_notes if note.code not in POOL_FAULT_CODES)


def find_reservoir_cautions(forecast: IssuedForecast) -> Iterator[Caution]:
    history = forecast.history
    if not history.has_pool:
        return
    for note in history.input_notes:
        if note.code in POOL_FAULT_CODES:
            yield Caution(WarningCode.POOL_DATA_SUSPECT, note, Message("system_reports.pool_data_suspect"))
    yield from _check_stuck_gauge(forecast)
    pool = forecast.pool
    if pool is None:
        yield _explain_missing_pool(forecast)
        return
    yield from _check_release_capacity(forecast, pool)
    yield from _check_unverified_release(forecast, pool)
    if forecast.pool_age_h:
        message = Message("system_reports.pool_reading_old", age_h=forecast.pool_age_h)
        yield Caution(WarningCode.POOL_READING_OLD, message)
    if not forecast.request.releases:
        yield from _check_reported_release(forecast)
        yield from _check_held_release(pool)
        yield from _check_rule_release(forecast, pool)
    # The alternative that floodfan adds by default is in a table, but has no cautions of its own.
    for caution in find_pool_cautions(pool if forecast.request.releases else replace(pool, others=())):
        if not contains_code(caution.message, "reservoirs.still_rising"):  # its remedy is that of a routing
            yield caution
    if pool.rising_fraction >= LIKELY_PROBABILITY:
        yield Caution(None, Message("system_reports.pool_still_rising", probability=pool.rising_fraction))


def _explain_missing_pool(forecast: IssuedForecast) -> Caution:
    history = forecast.history
    reservoir = history.config.reservoir
    if np.isfinite(forecast.pool_age_h):
        cause = Message("system_reports.release_unknown")
        remedy = Message("system_reports.supply_release")
    elif np.isfinite(history.pool_level_m).any() and not (reservoir and reservoir.curve):
        cause = Message("system_reports.curve_unknown")
        remedy = Message("system_reports.supply_curve")
    else:
        cause = Message("system_reports.storage_unknown")
        remedy = Message("system_reports.supply_pool_reading")
    return Caution(WarningCode.POOL_UNKNOWN, join_sentences(cause, remedy), cause)


def _get_mean_inflow_m3s(forecast: IssuedForecast) -> float:
    """Return the mean inflow of the fitted record. A smaller discrepancy in a flow does not matter in a flood."""
    return forecast.scheme.forecaster.profile.mean_flow_m3s


def _check_stuck_gauge(forecast: IssuedForecast) -> Iterator[Caution]:
    """The inflow computed from a constant level equals the release, so only the simulation can contradict it."""
    history = forecast.history
    rows = np.flatnonzero(np.isfinite(history.storage_m3))
    is_repeated = np.diff(history.storage_m3[rows], prepend=np.nan) == 0
    repeat_count = int(is_repeated[::-1].argmin()) if len(rows) else 0
    if repeat_count < _MIN_STUCK_REPEAT_COUNT:
        return
    steps = slice(rows[-repeat_count - 1] + 1, rows[-1] + 1)
    flows = pd.DataFrame({"inflow": forecast.simulated_m3s[steps], "release": history.release_m3s[steps]})
    # The pool may have been steady before the flood, so each period that ends at the last reading is tested.
    means_m3s = flows.dropna()[::-1].expanding(_MIN_STUCK_REPEAT_COUNT).mean().dropna()
    net_m3s = abs(means_m3s.inflow - means_m3s.release)
    net_m3 = net_m3s * (len(flows) - means_m3s.index) * history.step.total_seconds()
    is_contradicted = (
        (means_m3s.max(axis=1) > _MIN_STUCK_FLOW_RATIO * means_m3s.min(axis=1))
        & (net_m3s > _get_mean_inflow_m3s(forecast))
        & (net_m3 > _MIN_STUCK_STORAGE_FRACTION * history.storage_m3[rows[-1]])
    )
    if is_contradicted.any():
        index = net_m3[is_contradicted].idxmax()
        message = Message(
            "system_reports.pool_gauge_stuck",
            duration_h=(len(flows) - index) * history.step_h,
            inflow_m3s=means_m3s.inflow[index],
            release_m3s=means_m3s.release[index],
        )
        yield Caution(WarningCode.POOL_DATA_SUSPECT, message)


def _check_release_capacity(forecast: IssuedForecast, pool: PoolForecast) -> Iterator[Caution]:
    """Compare the last day's releases, which may still be in the reach, with the capacity at its highest pool."""
    history = forecast.history
    step_count = history.count_steps(days=1)
    storage_m3 = np.nanmax([pool.initial_storage_m3, *history.storage_m3[-step_count - 1 :]])
    capacity_m3s = float(pool.reservoir.compute_capacity_m3s(storage_m3))
    release_m3s = float(np.nan_to_num(history.release_m3s[-step_count:]).max())
    if release_m3s > max(_MAX_CAPACITY_RATIO * capacity_m3s, capacity_m3s + _get_mean_inflow_m3s(forecast)):
        message = Message("system_reports.release_above_capacity", release_m3s=release_m3s, capacity_m3s=capacity_m3s)
        yield Caution(WarningCode.POOL_DATA_SUSPECT, message)


def _check_unverified_release(forecast: IssuedForecast, pool: PoolForecast) -> Iterator[Caution]:
    """With no outlet described, only the reported releases show what the dam can pass."""
    if pool.reservoir.has_capacity:
        return
    reported_m3s = np.nan_to_num(np.r_[forecast.scheme.record.release_m3s, forecast.history.release_m3s]).max()
    release_m3s = float(np.median(pool.lanes.peak_release_m3s))
    if release_m3s > _MAX_CAPACITY_RATIO * reported_m3s:
        message = Message("system_reports.release_unverified", release_m3s=release_m3s, reported_m3s=reported_m3s)
        yield Caution(WarningCode.RELEASE_ASSUMED, message)


def _check_rule_release(forecast: IssuedForecast, pool: PoolForecast) -> Iterator[Caution]:
    """An operator who departs from the rules now may not return to them."""
    reported_m3s = forecast.history.release_m3s[-1]
    if not isinstance(pool.policy, RuleRelease) or np.isnan(reported_m3s):
        return
    rule_m3s = float(np.median(pool.lanes.release_m3s[0]))
    tolerance_m3s = max(_MAX_RULE_DEVIATION_FRACTION * max(reported_m3s, rule_m3s), _get_mean_inflow_m3s(forecast))
    if abs(reported_m3s - rule_m3s) > tolerance_m3s:
        message = Message("system_reports.rules_not_followed", reported_m3s=reported_m3s, rule_m3s=rule_m3s)
        yield Caution(WarningCode.RELEASE_ASSUMED, message)


def _check_reported_release(forecast: IssuedForecast) -> Iterator[Caution]:
    history = forecast.history
    row = find_last_valid_rows(history.release_m3s)[-1]
    if row < 0:
        yield Caution(WarningCode.RELEASE_MISSING, Message("system_reports.release_never_reported"))
    elif age_h := (len(history) - 1 - row) * history.step_h:
        message = Message("system_reports.release_old", flow_m3s=history.release_m3s[row], age_h=age_h)
        yield Caution(WarningCode.RELEASE_MISSING, message)


def _check_held_release(pool: PoolForecast) -> Iterator[Caution]:
    """An operator would not hold the release while the pool rises above a limit."""
    passed_m3 = pool.limits.storage_m3[pool.limits.chance >= LIKELY_PROBABILITY]
    if pool.label == HELD_RELEASE and len(passed_m3) and is_pool_rise_expected(pool):
        message = Message("system_reports.held_release_unlikely", limit=describe_limit(pool, passed_m3.idxmax()))
        remedy = Message("system_reports.supply_release_plan")
        yield Caution(WarningCode.RELEASE_ASSUMED, join_sentences(message, remedy), message)


def build_pool_row(pool: PoolForecast) -> dict[str, Any]:
    """Return the columns on `pool` in a table of forecasts. Without a curve, it has no levels."""
    outlook = get_pool_outlook(pool)
    row: dict[str, Any] = {"release": pool.label}
    if pool.reservoir.curve:
        row["pool_level_m"] = pool.initial_level_m
        row |= {f"peak_pool_level_m_{quantile}": value for quantile, value in outlook.peak_level_m.items()}
    row |= {f"peak_storage_m3_{quantile}": value for quantile, value in outlook.peak_storage_m3.items()}
    row |= {"pool_peak_time": outlook.peak_time.q50, "peak_release_m3s": outlook.peak_release_m3s.q50}
    return row | {f"chance_{limit}": probability for limit, probability in pool.limits.chance.items()}
