"""The verdict and the status of a forecast: its peak, the probabilities of its stages, and its assumptions."""

from collections.abc import Iterator
from datetime import date
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from floodfan.forecasting.forecast import MIN_RISE_RATIO, IssuedForecast
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.caching import cache_per_result
from floodfan.reports.formatting import (
    describe_flow_range,
    describe_probability,
    describe_range,
    describe_short_time,
    describe_stage,
    describe_stage_color,
    format_decimal,
    get_basin_name,
    join_sentences,
)
from floodfan.reports.summaries.cautions import (
    GAP_WINDOW_DAYS,
    find_cautions,
    find_holdout_cautions,
    find_interval_cautions,
)
from floodfan.reports.summaries.later_readings import describe_later_warning
from floodfan.reports.summaries.pool import (
    describe_pool_outlook,
    format_pool_state,
    round_peak_time,
)
from floodfan.reports.summaries.reservoir_forecast import (
    build_alert_stages,
    build_pool_row,
    describe_inflow,
    describe_release_assumption,
    get_pool_outlook,
    get_pool_verdict,
    list_input_notes,
)
from floodfan.reports.summaries.scheme import has_levels
from floodfan.reports.summaries.suspect_values import (
    describe_doubts_and_rulings,
    describe_flow_source,
    describe_missed_rain,
    describe_old_rulings,
    list_rejected_rain_times,
)
from floodfan.reports.summaries.verdict import (
    LIKELY_PROBABILITY,
    POSSIBLE_PROBABILITY,
    Caution,
    ForecastStatus,
    MessageTable,
    Verdict,
    WarningCode,
    describe_stale_data,
)
from floodfan.utils.formatting import MISSING_VALUE, format_flow, to_display_time
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan.level_rules.forecast import RuleForecast

# The details of a routing that a forecast states in its own terms.
_ROUTING_DETAIL_CODES = "reservoirs.period", "reservoirs.peak_flows"


def summarize_forecast(forecast: IssuedForecast) -> Verdict:
    outlook = get_outlook(forecast)
    cautions = (*find_cautions(forecast), *find_holdout_cautions(forecast), *find_interval_cautions(forecast))
    return Verdict(
        describe_headline(forecast, outlook),
        (*_describe_pool_details(forecast), *_describe_details(forecast, outlook)),
        (
            *describe_overrides(forecast),
            *(caution.message for caution in cautions),
            *describe_doubts_and_rulings(forecast),
        ),
        tuple(_find_notes(forecast)),
        build_comparison_table(forecast),
    )


@cache_per_result
def get_outlook(forecast: IssuedForecast) -> pd.DataFrame:
    """Return `forecast.outlook()`, which all summaries share. Do not modify it."""
    return forecast.outlook()


def describe_headline(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    """Return how high the river will go, or a reservoir's pool and then its inflow, after any stale data."""
    return join_sentences(
        describe_stale_forecast(forecast),
        describe_later_warning(forecast),
        describe_pool_lead(forecast),
        describe_outlook(forecast, outlook),
        describe_missed_rain(forecast),
    )


def describe_pool_lead(forecast: IssuedForecast) -> Message | None:
    """Return how high the pool will go under the assumed release, or None for a river station."""
    if forecast.pool and forecast.is_later_state_higher:
        return None
    if forecast.pool:
        lead = get_pool_verdict(forecast.pool).headline_message
        return join_sentences(lead, Message("system_reports.pool_too_low") if is_peak_indeterminate(forecast) else None)
    return Message("system_reports.no_pool_forecast") if forecast.history.has_pool else None


def _describe_pool_details(forecast: IssuedForecast) -> Iterator[Message]:
    if not (pool := forecast.pool):
        return
    yield describe_release_assumption(forecast, pool)
    yield from (detail for detail in get_pool_verdict(pool).detail_messages if detail.code not in _ROUTING_DETAIL_CODES)
    yield Message("system_reports.peak_release", flow_m3s=np.median(pool.lanes.peak_release_m3s))
    yield from describe_other_releases(forecast)


def describe_other_releases(forecast: IssuedForecast) -> list[Message]:
    """Return a sentence on each alternative release, unless `build_comparison_table` has those."""
    return list(map(describe_pool_outlook, forecast.pool.others)) if forecast.pool and forecast.others else []


@cache_per_result
def assess_forecast(forecast: IssuedForecast) -> ForecastStatus:
    """Return the status of `forecast` under its own rain assumption, at the time when it was made."""
    cautions = list(find_cautions(forecast))
    if message := describe_stale_forecast(forecast):
        cautions.append(Caution(WarningCode.STALE_DATA, message))
    if forecast.is_interval_exceeded or forecast.is_later_state_higher:
        cautions.append(Caution(WarningCode.PEAK_INDETERMINATE, describe_outlook(forecast, get_outlook(forecast))))
    elif message := describe_indeterminate_peak(forecast):
        cautions.append(Caution(WarningCode.PEAK_INDETERMINATE, message))
    return ForecastStatus.from_cautions(cautions)


def has_own_warnings(forecast: IssuedForecast) -> bool:
    """Return whether `forecast` is doubtful for a reason that is neither upstream nor common to a whole system."""
    shared_codes = WarningCode.UPSTREAM_SILENT, WarningCode.UPSTREAM_DOUBTFUL, WarningCode.STALE_DATA
    return any(code not in shared_codes for code in assess_forecast(forecast).codes)


def describe_stale_forecast(forecast: IssuedForecast | RuleForecast) -> Message | None:
    return describe_stale_data(forecast.history.get_label(-1), forecast.stale_h) if forecast.stale_h else None


def get_horizon_h(forecast: IssuedForecast) -> float:
    return len(forecast.members) * forecast.history.step_h


def get_peak_label(forecast: IssuedForecast, outlook: pd.DataFrame) -> date:
    return to_display_time(outlook.peak_time.q50, forecast.history.step_h)


def is_rise_expected(forecast: IssuedForecast) -> bool:
    """Return whether the median peak is notably above the observed flow at the issue time."""
    current_m3s = forecast.history.flow_m3s[-1]
    peak_m3s = forecast.peak_m3s.median()
    return bool(peak_m3s > current_m3s * MIN_RISE_RATIO and format_flow(peak_m3s) != format_flow(current_m3s))


def describe_indeterminate_peak(forecast: IssuedForecast) -> Message | None:
    """Return a warning if the river is in an unexplained rise that the ensemble does not continue."""
    current_m3s = forecast.history.flow_m3s[-1]
    is_observed = not forecast.is_observation_doubted and not np.isnan(current_m3s)
    if forecast.has_unexplained_rise and is_observed and not is_rise_expected(forecast):
        return Message("reports.peak_indeterminate", flow_m3s=current_m3s)
    return None


def is_peak_indeterminate(forecast: IssuedForecast) -> bool:
    """Return whether the ensemble underestimates the current rise, so that it gives neither peak nor recession."""
    is_exceeded = forecast.is_interval_exceeded or forecast.is_later_state_higher
    return is_exceeded or describe_indeterminate_peak(forecast) is not None


def describe_outlook(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    """Return the sentence on how high the river, or a reservoir's inflow, will go. `outlook` is that of `forecast`."""
    if forecast.is_later_state_higher:
        return Message("reports.outlook_later_higher")
    return describe_inflow(forecast, _describe_flow_outlook(forecast, outlook))


def _describe_flow_outlook(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    horizon_h = get_horizon_h(forecast)
    current_m3s = forecast.history.flow_m3s[-1]
    so_far_m3s = forecast.flow_so_far_m3s
    high_m3s = outlook.peak_m3s.q95
    peak = _describe_peak(forecast, outlook)
    if forecast.is_interval_exceeded:
        return Message("reports.outlook_exceeded", flow_m3s=so_far_m3s)
    if forecast.is_observation_doubted:
        rejection_mask = forecast.assessment.flow_rejection_mask
        return Message(
            "reports.outlook_suspect",
            horizon_h=horizon_h,
            accepted_m3s=forecast.peak_m3s[~rejection_mask].median(),
            rejected_m3s=forecast.peak_m3s[rejection_mask].median(),
        )
    if so_far_m3s is not None:
        return Message("reports.outlook_so_far", flow_m3s=so_far_m3s, horizon_h=horizon_h, peak=peak)
    if forecast.is_current_flow_rejected:
        return Message("suspects.outlook_rejected", horizon_h=horizon_h, peak=peak)
    if format_flow(high_m3s) == "0":
        return Message("reports.outlook_dry", horizon_h=horizon_h)
    if np.isnan(current_m3s):
        code = "forecasting.outlook_ungauged" if forecast.is_ungauged else "reports.outlook_unobserved"
        return Message(code, horizon_h=horizon_h, peak=peak)
    if is_rise_expected(forecast):
        return Message("reports.outlook_rise", flow_m3s=current_m3s, peak=peak)
    if message := describe_indeterminate_peak(forecast):
        return message
    trend = Message(
        "reports.stays_dry" if format_flow(current_m3s) == "0" else "reports.stays_low", flow_m3s=current_m3s
    )
    if high_m3s > current_m3s * MIN_RISE_RATIO:
        return Message("reports.outlook_rise_possible", trend=trend, horizon_h=horizon_h, high_m3s=high_m3s)
    return Message("reports.outlook_no_rise", trend=trend, horizon_h=horizon_h)


def _describe_peak(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    low_m3s, median_m3s, high_m3s = outlook.peak_m3s
    code = "reports.flow" if format_flow(low_m3s) == format_flow(high_m3s) else "reports.flow_with_interval"
    flow = Message(code, flow_m3s=median_m3s, low_m3s=low_m3s, high_m3s=high_m3s)
    time = get_peak_label(forecast, outlook)
    if forecast.levels:
        return Message("reports.peak_with_level", flow=flow, level_m=outlook.peak_level_m.q50, time=time)
    return Message("reports.peak", flow=flow, time=time)


def _describe_details(forecast: IssuedForecast, outlook: pd.DataFrame) -> Iterator[Message]:
    horizon_h = get_horizon_h(forecast)
    yield describe_issue(forecast)
    yield from describe_rain_assumptions(forecast, outlook)
    if format_flow(outlook.peak_m3s.q50) != "0":
        low_m3s, _, high_m3s = outlook.peak_m3s
        earliest, _, latest = (to_display_time(time, forecast.history.step_h) for time in outlook.peak_time)
        is_single_flow = format_flow(low_m3s) == format_flow(high_m3s)
        flow_code = "reports.peak_flow_single" if is_single_flow else "reports.peak_flow_interval"
        time_code = "reports.peak_time_single" if earliest == latest else "reports.peak_time_interval"
        flow = Message(flow_code, horizon_h=horizon_h, low_m3s=low_m3s, high_m3s=high_m3s)
        yield describe_inflow(forecast, join_sentences(flow, Message(time_code, earliest=earliest, latest=latest)))
    yield from _describe_levels(forecast, outlook)
    yield from (describe_inflow(forecast, sentence) for sentence in _describe_stage_probabilities(forecast))
    for threshold_m3s in forecast.thresholds_m3s:
        yield describe_threshold_probability(forecast, threshold_m3s)
    if forecast.chance_dry.any():
        first_probability, last_probability = forecast.chance_dry.iloc[[0, -1]]
        yield describe_inflow(
            forecast, Message("reports.dry_probability", first=first_probability, last=last_probability)
        )
    low_m3, median_m3, high_m3 = outlook.volume_m3
    if format_flow(high_m3 / 1e6) != "0":
        volume = Message("reports.volume", horizon_h=horizon_h, volume_m3=median_m3, low_m3=low_m3, high_m3=high_m3)
        yield describe_inflow(forecast, volume)


def describe_issue(forecast: IssuedForecast) -> Message:
    """State the rain of the last day, unless some of it is missing or rejected."""
    history = forecast.history
    rows = slice(-history.count_steps(days=1), None)
    rain_mm = history.rain_mm[rows].sum()
    is_rejected = history.times[rows].isin(list_rejected_rain_times(forecast)).any()
    return Message(
        "reports.issued" if np.isnan(rain_mm) or is_rejected else "reports.issued_with_rain",
        name=get_basin_name(forecast.scheme.record, history),
        time=history.get_label(-1),
        rain_mm=rain_mm,
    )


def _describe_levels(forecast: IssuedForecast, outlook: pd.DataFrame) -> Iterator[Message]:
    levels = forecast.levels
    if not levels:
        yield from filter(None, [describe_missing_levels(forecast)])
        return
    low_m, median_m, high_m = outlook.peak_level_m
    code = "reports.level" if format_decimal(low_m) == format_decimal(high_m) else "reports.level_with_interval"
    level = Message(code, level_m=median_m, low_m=low_m, high_m=high_m)
    current_code = "reports.current_level" if levels.is_level_observed else "reports.current_rated_level"
    is_current = not np.isnan(levels.current_level_m) and forecast.request.rain_so_far_mm is None
    is_current &= forecast.level_so_far_m is None
    yield join_sentences(
        Message("reports.peak_level", horizon_h=get_horizon_h(forecast), level=level),
        Message(current_code, level_m=levels.current_level_m) if is_current else None,
    )
    if not np.isnan(levels.scatter_m):
        yield Message("reports.fitted_rating", scatter_m=levels.scatter_m)


def describe_missing_levels(forecast: IssuedForecast) -> Message | None:
    """Return why a station that has levels or warning levels gets no forecast of its level."""
    if forecast.levels or not has_levels(forecast.history):
        return None
    level_m = forecast.history.level_m[-1]
    return join_sentences(
        Message("reports.no_level_forecast"),
        None if np.isnan(level_m) else Message("reports.last_level", level_m=level_m),
    )


def describe_stage_value(stage_row: Any) -> Message:
    """Return the level or flow that defines a row of `forecast.stages`."""
    if is_level_stage(stage_row):
        return Message("reports.level", level_m=stage_row.level_m)
    return Message("reports.exact_flow", flow_m3s=stage_row.flow_m3s)


def is_level_stage(stage_row: Any) -> bool:
    """Return whether a row of `forecast.stages` is defined by its level. One with no probability has no flow."""
    return bool(stage_row.by_level or np.isnan(stage_row.chance))


def _describe_stage_probabilities(forecast: IssuedForecast) -> Iterator[Message]:
    stages = forecast.stages
    if stages.empty:
        return
    for row in stages[stages.passed_now & stages.chance.isna()].tail(1).itertuples():
        yield Message("reports.level_above_stage", stage=describe_stage(row.Index, by_level=True), level_m=row.level_m)
    for row in stages.dropna(subset="chance").itertuples():
        stage = describe_stage(row.Index, by_level=row.by_level)
        limit = Message("reports.stage_limit", stage=stage, value=describe_stage_value(row))
        current = Message("reports.river_above_limit", limit=limit) if row.passed_now else None
        yield _describe_exceedance(forecast, limit, row.chance, current)


def describe_threshold_probability(forecast: IssuedForecast, threshold_m3s: float) -> Message:
    if meaning := forecast.thresholds_m3s[threshold_m3s]:
        limit = Message("reports.default_threshold", flow_m3s=threshold_m3s, meaning=meaning)
    else:
        limit = Message("reports.exact_flow", flow_m3s=threshold_m3s)
    is_exceeded = np.fmax(forecast.history.flow_m3s[-1], forecast.flow_so_far_m3s or 0) > threshold_m3s
    current = Message("reports.flow_above_limit", source=describe_flow_source(forecast), limit=limit)
    probability = forecast.chance_above(threshold_m3s)
    return describe_inflow(
        forecast, _describe_exceedance(forecast, limit, probability, current if is_exceeded else None)
    )


def _describe_exceedance(
    forecast: IssuedForecast, limit: Message, probability: float, current_exceedance: Message | None
) -> Message:
    """Return the `probability` of exceeding `limit`. A low one after a current exceedance is worded as a recession."""
    horizon_h = get_horizon_h(forecast)
    if current_exceedance is None:
        return Message("reports.exceedance_probability", limit=limit, horizon_h=horizon_h, probability=probability)
    if probability < POSSIBLE_PROBABILITY:
        if is_peak_indeterminate(forecast):
            return join_sentences(current_exceedance, Message("reports.recession_indeterminate"))
        time = to_display_time(forecast.members.index[0], forecast.history.step_h)
        return join_sentences(current_exceedance, Message("reports.recedes_below", time=time))
    return join_sentences(
        current_exceedance, Message("reports.remains_above", horizon_h=horizon_h, probability=probability)
    )


def describe_rain_assumptions(forecast: IssuedForecast, outlook: pd.DataFrame) -> Iterator[Message]:
    """Yield the forecast's own rain assumption, and then what follows each other scenario's table if it is short."""
    yield join_sentences(_describe_rain(forecast, outlook), describe_rain_padding(forecast))
    for number, scenario in enumerate(forecast.others, start=2):
        if padding := describe_rain_padding(scenario):
            yield Message("reports.scenario_note", number=number, text=padding)


def _describe_rain(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    _, median_mm, high_mm = outlook.rain_mm
    if forecast.rain_assumption.table_member_count:
        median_mm, high_mm = get_stated_rain_mm(forecast).sum().quantile([0.5, 0.95])
    match forecast.rain:
        case "unknown":
            return Message("reports.rain_unknown", median_mm=median_mm, high_mm=high_mm)
        case "none":
            return Message("reports.rain_none")
        case "scenario":
            return Message("reports.rain_scenario", rain_mm=median_mm, duration_h=_compute_rain_duration_h(forecast))
        case "ensemble":
            return Message("reports.rain_ensemble", count=forecast.scenario_count, median_mm=median_mm, high_mm=high_mm)
    if missing_count := forecast.missing_future_rain_step_count:
        return Message("reports.rain_partly_observed", duration_h=missing_count * forecast.history.step_h)
    code = "reports.rain_observed" if forecast.future_inflow_m3s is None else "reports.rain_and_inflow_observed"
    return Message(code, rain_mm=median_mm)


def _compute_rain_duration_h(forecast: IssuedForecast) -> float:
    """Return the time from the issue to the end of the last step with rain, or the horizon if all are dry."""
    is_wet = get_stated_rain_mm(forecast).to_numpy().any(axis=1)
    return (np.flatnonzero(is_wet)[-1] + 1 if is_wet.any() else len(is_wet)) * forecast.history.step_h


def get_stated_rain_mm(forecast: IssuedForecast) -> pd.DataFrame:
    """Return the members' rain, without the unknown rain that follows a short table."""
    rain = forecast.rain_assumption
    return forecast.rain_mm.iloc[: -rain.padded_step_count] if rain.table_member_count else forecast.rain_mm


def describe_rain_padding(forecast: IssuedForecast) -> Message | None:
    if not (padded_count := forecast.rain_assumption.padded_step_count):
        return None
    time = to_display_time(forecast.members.index[-padded_count - 1], forecast.history.step_h)
    if not forecast.rain_assumption.table_member_count:
        return Message("reports.rain_padded", time=time)
    return Message(
        "reports.rain_continued", time=time, high_mm=forecast.rain_mm.iloc[-padded_count:].sum().quantile(0.95)
    )


def describe_overrides(forecast: IssuedForecast) -> Iterator[Message]:
    """Yield the manual changes to soil moisture and inflow."""
    soil_moisture = forecast.request.relative_soil_moisture
    if soil_moisture is not None:
        yield Message("reports.soil_overridden", value=soil_moisture, model_value=forecast.own_wetness)
    if plan := _describe_inflow_plan(forecast):
        yield Message("reports.inflow_planned", plan=plan)


def get_planned_inflow_m3s(forecast: IssuedForecast) -> np.ndarray | None:
    """Return the total inflow at each future step, if it follows a plan."""
    return None if forecast.request.inflow_m3s is None else forecast.future_inflow_m3s


def _describe_inflow_plan(forecast: IssuedForecast) -> Message | None:
    inflow_m3s = get_planned_inflow_m3s(forecast)
    if inflow_m3s is None:
        return None
    rates_m3s = [rate_m3s for rate_m3s, _ in groupby(inflow_m3s)]
    if len(rates_m3s) == 2:
        return Message("reports.two_flows", first_m3s=rates_m3s[0], second_m3s=rates_m3s[1])
    return Message("reports.flow_range", range=describe_flow_range(min(rates_m3s), max(rates_m3s)))


def _find_notes(forecast: IssuedForecast) -> Iterator[Message]:
    history = forecast.history
    if history.step_h == 24:
        yield Message("reports.daily_mean_flows")
    missing_mask = np.isnan(history.pet_mm) & ~history.inter_segment_mask
    if missing_count := missing_mask[-history.count_steps(days=GAP_WINDOW_DAYS) :].sum():
        missing_h = missing_count * history.step_h
        yield Message("reports.evaporation_missing", duration_h=missing_h, window_days=GAP_WINDOW_DAYS)
    yield from filter(None, [describe_old_rulings(forecast)])
    if forecast.pool:
        yield from get_pool_verdict(forecast.pool).note_messages
    if history.has_system_inflow:
        yield Message("system_reports.upstream_members")
    yield from list_input_notes(forecast)


def describe_scenario_rain(forecast: IssuedForecast) -> Message:
    median_mm = get_stated_rain_mm(forecast).sum().median()
    duration_h = _compute_rain_duration_h(forecast)
    return Message(f"reports.scenario_rain_{forecast.rain}", rain_mm=median_mm, duration_h=duration_h)


def describe_scenarios(forecast: IssuedForecast) -> list[Message]:
    """Return a numbered name for `forecast` and for each of its other scenarios, from their rain and inflow."""
    names = []
    for number, scenario in enumerate((forecast, *forecast.others), start=1):
        name = describe_scenario_rain(scenario)
        if forecast.request.other_inflows and (plan := _describe_inflow_plan(scenario)):
            name = Message("reports.scenario_with_inflow", rain=name, plan=plan)
        names.append(Message("reports.numbered_scenario", number=number, name=name))
    return names


def build_comparison_table(forecast: IssuedForecast) -> MessageTable | None:
    """Return the table of the scenarios of `forecast`, or else that of a reservoir's alternative releases."""
    return build_scenario_table(forecast) or build_release_table(forecast)


def build_release_table(forecast: IssuedForecast) -> MessageTable | None:
    return get_pool_verdict(forecast.pool).scenario_table if forecast.pool else None


def build_scenario_table(forecast: IssuedForecast) -> MessageTable | None:
    """Return a row for `forecast` and for each of its other scenarios, or None if it has no others."""
    if not forecast.others:
        return None
    scenarios = (forecast, *forecast.others)
    outlooks = [get_outlook(scenario) for scenario in scenarios]
    columns: dict[Message, list[Any]] = {Message("reports.heading_scenario"): describe_scenarios(forecast)}
    if pools := [scenario.pool for scenario in scenarios if scenario.pool]:
        columns |= _build_pool_columns(pools)
        columns[Message("system_reports.heading_peak_inflow")] = [format_flow(o.peak_m3s.q50) for o in outlooks]
        if not build_alert_stages(forecast).empty:
            columns[Message("reports.heading_alert")] = list(map(describe_stage_in_reach, scenarios))
        return MessageTable(tuple(columns), tuple(zip(*columns.values(), strict=True)))
    if forecast.levels:
        levels_m = [format_decimal(outlook.peak_level_m.q50) for outlook in outlooks]
        columns[Message("reports.heading_peak_level")] = levels_m
    columns[Message("reports.heading_peak_m3s")] = [format_flow(outlook.peak_m3s.q50) for outlook in outlooks]
    columns[Message("reports.interval_90")] = [
        describe_flow_range(outlook.peak_m3s.q05, outlook.peak_m3s.q95) for outlook in outlooks
    ]
    columns[Message("reports.heading_peak_time")] = [
        describe_short_time(get_peak_label(forecast, outlook)) for outlook in outlooks
    ]
    if forecast.stages.chance.notna().any():
        columns[Message("reports.heading_alert")] = list(map(describe_stage_in_reach, scenarios))
    else:
        threshold_m3s = min(forecast.thresholds_m3s)
        columns[Message("reports.heading_above_flow", flow_m3s=threshold_m3s)] = [
            describe_probability(scenario.chance_above(threshold_m3s)) for scenario in scenarios
        ]
    return MessageTable(tuple(columns), tuple(zip(*columns.values(), strict=True)))


def _build_pool_columns(pools: list[PoolForecast]) -> dict[Message, list[Any]]:
    reservoir = pools[0].reservoir
    outlooks = [get_pool_outlook(pool) for pool in pools]
    peaks = [[format_pool_state(reservoir, value) for value in outlook.peak_storage_m3] for outlook in outlooks]
    heading = Message("reservoirs.heading_peak_level" if reservoir.curve else "reservoirs.heading_peak_storage")
    return {
        heading: [median for _, median, _ in peaks],
        Message("reports.interval_90"): [describe_range(low, high) for low, _, high in peaks],
        Message("reservoirs.heading_peak_time"): [
            describe_short_time(round_peak_time(pools[0], outlook.peak_time.q50)) for outlook in outlooks
        ],
    }


def describe_stage_in_reach(forecast: IssuedForecast) -> Message | str:
    """Return the colour and probability of the most severe stage that is likely, or else that is possible."""
    probabilities = build_alert_stages(forecast).chance
    stage = find_highest_stage(probabilities >= LIKELY_PROBABILITY) or find_highest_stage(
        probabilities >= POSSIBLE_PROBABILITY
    )
    if stage is None:
        return MISSING_VALUE
    return Message("reports.color_probability", color=describe_stage_color(stage), probability=probabilities[stage])


def find_highest_stage(stage_mask: pd.Series) -> str | None:
    """Return the most severe stage that is set in `stage_mask`, which is indexed like `forecast.stages`."""
    return next((stage for stage, is_set in reversed(list(stage_mask.items())) if is_set), None)


def build_outlook_row(forecast: IssuedForecast, *, include_thresholds: bool = True) -> dict[str, Any]:
    """Return one scenario's row of scenarios.csv, which is also an archive's summary of a cycle."""
    outlook = get_outlook(forecast)
    row = {"rain": forecast.rain_assumption.label, "rain_mm": outlook.rain_mm.q50}
    if forecast.pool:
        row |= build_pool_row(forecast.pool)
    for name in outlook.columns.intersection(["peak_m3s", "peak_level_m"]):
        row |= {f"{name}_{quantile}": value for quantile, value in outlook[name].items()}
    row["peak_time"] = outlook.peak_time.q50
    row |= {f"chance_{stage}": probability for stage, probability in forecast.stages.chance.dropna().items()}
    for flow_m3s in forecast.thresholds_m3s if include_thresholds else ():
        row[f"chance_above_{flow_m3s:.6g}_m3s"] = forecast.chance_above(flow_m3s)
    status = assess_forecast(forecast)
    return row | {"status": status.value, "warning_codes": " ".join(status.codes)}
