"""The short forms of a forecast: its warning colour, the bulletin's content, and the lines for a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.formatting import (
    STAGE_COLORS,
    describe_pool_state,
    describe_probability,
    describe_range,
    describe_short_time,
    describe_stage,
    describe_stage_color,
    format_decimal,
    join_sentences,
)
from floodfan.reports.summaries.cautions import find_cautions, find_holdout_cautions, find_interval_cautions
from floodfan.reports.summaries.critical_rainfall import describe_current_critical_rainfall
from floodfan.reports.summaries.forecast import (
    build_comparison_table,
    build_release_table,
    build_scenario_table,
    describe_headline,
    describe_issue,
    describe_missing_levels,
    describe_other_releases,
    describe_outlook,
    describe_overrides,
    describe_pool_lead,
    describe_rain_assumptions,
    describe_stage_value,
    describe_stale_forecast,
    describe_threshold_probability,
    find_highest_stage,
    get_horizon_h,
    get_outlook,
    get_peak_label,
    is_level_stage,
    is_peak_indeterminate,
    is_rise_expected,
)
from floodfan.reports.summaries.later_readings import describe_later_warning, find_later_caution
from floodfan.reports.summaries.pool import describe_limit_name, describe_policy, round_peak_time
from floodfan.reports.summaries.reservoir_forecast import (
    build_alert_stages,
    build_pool_stages,
    describe_advice,
    describe_inflow,
    describe_limit,
    describe_release_assumption,
    get_pool_outlook,
    get_stage_limits,
    is_pool_rise_expected,
    list_input_notes,
)
from floodfan.reports.summaries.suspect_values import (
    describe_doubts_and_rulings,
    describe_missed_rain,
    describe_overruling,
)
from floodfan.reports.summaries.verdict import (
    LIKELY_PROBABILITY,
    POSSIBLE_PROBABILITY,
    Caution,
    MessageTable,
    Verdict,
)
from floodfan.utils.formatting import format_flow, to_display_time
from floodfan.utils.messages import Message

_get_severity = list(STAGE_COLORS).index
_PRESENT_VALUE_CODES = "bulletin.last_observed", "bulletin.level_from_flow", "bulletin.flow_from_level"


class Alert(NamedTuple):
    color: str  # of a stage; or "plain" for an all-clear, and "doubt" where neither can be given
    statement: Message  # what determines `color`
    qualifications: tuple[Message, ...] = ()

    @property
    def message(self) -> Message:
        return join_sentences(self.statement, *self.qualifications)


class Tile(NamedTuple):
    """One of the bulletin's key figures."""

    heading: Message
    value: Message
    remarks: tuple[Message, ...]


class StageRow(NamedTuple):
    color: str
    color_name: Message | str
    name: Message
    value: Message
    outcome: Message
    bar_fraction: float


@dataclass(frozen=True)
class Bulletin:
    """All that a bulletin says, in the order of its page. None of it names an option, a setting, a column or a file."""

    stale_warning: Message | None
    lead: Message
    alert: Alert
    threshold_probabilities: tuple[Message, ...]  # only for a station with no warning stages
    tiles: tuple[Tile, ...]
    remarks: tuple[Message, ...]
    stage_rows: tuple[StageRow, ...]
    critical_rainfall: Message | None
    assumptions: tuple[Message, ...]
    overrides: tuple[Message, ...]
    scenario_table: MessageTable | None
    release_table: MessageTable | None
    cautions: tuple[Message, ...]


def build_bulletin(forecast: IssuedForecast, *, include_critical_rainfall: bool = True) -> Bulletin:
    outlook = get_outlook(forecast)
    pool = forecast.pool
    has_stages = not build_alert_stages(forecast).empty
    thresholds_m3s = () if has_stages or forecast.is_later_state_higher else forecast.thresholds_m3s
    # The default thresholds of an inflow say nothing about the pool.
    has_critical_rainfall = include_critical_rainfall and not (pool and forecast.stages.empty)
    critical_rainfall = describe_current_critical_rainfall(forecast) if has_critical_rainfall else None
    tiles = _build_pool_tiles(forecast, pool, outlook) if pool else _build_tiles(forecast, outlook)
    is_too_low = forecast.is_later_state_higher if pool else is_peak_indeterminate(forecast)
    return Bulletin(
        stale_warning=describe_stale_forecast(forecast),
        lead=describe_lead(forecast),
        alert=determine_cycle_alert(forecast),
        threshold_probabilities=tuple(
            describe_threshold_probability(forecast, threshold_m3s) for threshold_m3s in thresholds_m3s
        ),
        tiles=tuple(map(_withhold_peak, tiles) if is_too_low else tiles),
        remarks=tuple(_find_remarks(forecast)),
        stage_rows=(
            *(_build_limit_rows(pool, is_too_low=forecast.is_later_state_higher) if pool else ()),
            *(_build_stage_row(forecast, row) for row in forecast.stages[::-1].itertuples()),
        ),
        critical_rainfall=critical_rainfall and describe_inflow(forecast, critical_rainfall),
        assumptions=(
            *describe_rain_assumptions(forecast, outlook),
            *([describe_release_assumption(forecast, pool), *describe_advice(pool)] if pool else []),
        ),
        overrides=tuple(describe_overrides(forecast)),
        scenario_table=build_scenario_table(forecast),
        release_table=build_release_table(forecast),
        cautions=tuple(
            dict.fromkeys(caution.bulletin_message or caution.message for caution in list_cautions(forecast))
        ),
    )


def list_cautions(forecast: IssuedForecast) -> list[Caution]:
    """Return all cautions of a bulletin, with those on doubted observations and rulings."""
    return [
        *find_cautions(forecast),
        *find_holdout_cautions(forecast),
        *(Caution(None, message) for message in describe_doubts_and_rulings(forecast)),
        *find_interval_cautions(forecast),
    ]


def summarize_cycle(forecast: IssuedForecast) -> Verdict:
    """Return the few lines of a forecast's verdict that concern this cycle, without the scheme's standing cautions."""
    outlook = get_outlook(forecast)
    has_stages = not build_alert_stages(forecast).empty
    cautions = [*find_cautions(forecast), *find_holdout_cautions(forecast)]
    alert = determine_cycle_alert(forecast).message if has_stages else None
    headline = join_sentences(describe_headline(forecast, outlook), alert)
    details = [
        describe_threshold_probability(forecast, threshold_m3s)
        for threshold_m3s, meaning in forecast.thresholds_m3s.items()
        if not forecast.is_later_state_higher
        and (not meaning or (not has_stages and forecast.chance_above(threshold_m3s) >= POSSIBLE_PROBABILITY))
    ]
    details += filter(None, [describe_overruling(forecast), describe_missing_levels(forecast)])
    details += [describe_issue(forecast), *describe_rain_assumptions(forecast, outlook)]
    if forecast.pool:
        details += [describe_release_assumption(forecast, forecast.pool), *describe_other_releases(forecast)]
        details += describe_advice(forecast.pool)
    # These withhold an all-clear, so the reader is told where they are.
    if standing_count := sum(caution.is_standing for caution in cautions):
        details.append(Message("reports.standing_cautions", count=standing_count))
    return Verdict(
        headline,
        tuple(details),
        (
            *describe_overrides(forecast),
            *(caution.message for caution in cautions if not caution.is_standing),
            *describe_doubts_and_rulings(forecast),
        ),
        list_input_notes(forecast),
        build_comparison_table(forecast),
    )


def determine_cycle_alert(forecast: IssuedForecast) -> Alert:
    cautions = find_cautions(forecast) or find_holdout_cautions(forecast)
    has_cautions = bool(cautions or forecast.stale_h or any(describe_overrides(forecast)))
    return determine_alert(forecast, has_cautions=has_cautions)


def determine_alert(forecast: IssuedForecast, *, has_cautions: bool) -> Alert:
    """Return the most severe colour that is reached or likely, or else the most severe that is possible.

    The absence of a colour is no all-clear if the forecast `has_cautions`.
    """
    stages = build_alert_stages(forecast)
    if stages.empty:
        return Alert("doubt", _explain_missing_color(forecast))
    reached = find_highest_stage(stages.passed_now)
    likely = find_highest_stage(stages.chance >= LIKELY_PROBABILITY)
    possible = find_highest_stage(stages.chance >= POSSIBLE_PROBABILITY)
    highest_in_others = _get_highest_stage(
        *(find_highest_stage(build_alert_stages(other).chance >= POSSIBLE_PROBABILITY) for other in forecast.others)
    )
    expected = _get_highest_stage(reached, likely)
    disputed = find_highest_stage(forecast.disputed_stages) if forecast.is_observation_doubted else None
    dispute = None
    if disputed and _is_more_severe(disputed, reached):
        dispute = Message("suspects.color_reached_if_right", color=describe_stage_color(disputed))
    if not (alert_stage := expected or possible):
        if dispute:
            return Alert("doubt", dispute, (Message("bulletin.see_cautions"),))
        return _describe_no_alert(forecast, has_cautions=has_cautions, has_other_alert=bool(highest_in_others))
    sentences = []
    if reached:
        sentences.append(_describe_reached_stage(forecast, reached))
    if likely:
        index = 0 if _is_more_severe(likely, reached) else 1
        sentences.insert(index, _describe_stage_probability("bulletin.color_likely", forecast, likely))
    if possible and _is_more_severe(possible, expected):
        sentences.append(_describe_stage_probability("bulletin.color_possible", forecast, possible))
    sentences += filter(None, [dispute])
    if highest_in_others and _is_more_severe(highest_in_others, _get_highest_stage(expected, possible)):
        sentences.append(Message("bulletin.other_scenario_higher", color=describe_stage_color(highest_in_others)))
    if forecast.rain != "unknown":
        sentences.append(Message("reports.conditional_on_rain"))
    if has_cautions:
        sentences.append(Message("bulletin.see_cautions"))
    return Alert(STAGE_COLORS[alert_stage], sentences[0], tuple(sentences[1:]))


def _explain_missing_color(forecast: IssuedForecast) -> Message:
    if not forecast.history.has_pool:
        return Message("bulletin.no_stages")
    return Message("system_reports.no_limits" if forecast.pool else "system_reports.no_color_without_pool")


def _get_highest_stage(*stages: str | None) -> str | None:
    return max(filter(None, stages), key=_get_severity, default=None)


def _is_more_severe(stage: str, other_stage: str | None) -> bool:
    return other_stage is None or _get_severity(stage) > _get_severity(other_stage)


def _describe_no_alert(forecast: IssuedForecast, *, has_cautions: bool, has_other_alert: bool) -> Alert:
    if build_alert_stages(forecast).chance.isna().all():
        return Alert("doubt", Message("bulletin.no_rating"))
    if has_other_alert:
        return Alert("doubt", Message("bulletin.other_scenario_alert"))
    if has_cautions:
        return Alert("doubt", Message("bulletin.no_all_clear"))
    if forecast.rain != "unknown":
        return Alert("plain", Message("bulletin.conditional_all_clear"))
    return Alert("plain", Message("bulletin.all_clear", probability=POSSIBLE_PROBABILITY))


def _describe_reached_stage(forecast: IssuedForecast, stage: str) -> Message:
    if (pool := forecast.pool) and build_pool_stages(pool).passed_now.get(stage):
        limit = describe_limit(pool, get_stage_limits(pool)[stage])
        return Message("system_reports.pool_color_reached", color=describe_stage_color(stage), limit=limit)
    if _depends_on_suspect_flow(forecast, stage):
        return Message("suspects.color_reached_if_right", color=describe_stage_color(stage))
    is_by_level = forecast.stages.by_level[stage]
    is_rated = not is_present_level_observed(forecast) if is_by_level else _is_present_flow_rated(forecast)
    code = "bulletin.color_reached_by_rating" if is_rated else "bulletin.color_reached"
    return Message(code, color=describe_stage_color(stage))


def is_present_level_observed(forecast: IssuedForecast) -> bool:
    """Return whether the latest level was read, and not derived from a flow."""
    if (state := forecast.later_state) and state.level_m is not None:
        return "level_m" in state.readings.values
    return forecast.level_so_far_m is not None or bool(forecast.levels and forecast.levels.is_level_observed)


def _is_present_flow_rated(forecast: IssuedForecast) -> bool:
    if (state := forecast.later_state) and state.flow_m3s is not None:
        return "flow_m3s" not in state.readings.values
    return forecast.is_flow_rated


def _depends_on_suspect_flow(forecast: IssuedForecast, stage: str) -> bool:
    """Return whether a suspect flow is the only evidence that `stage` is reached. A rejected flow is no evidence."""
    if not forecast.is_observation_doubted or np.isnan(forecast.history.flow_m3s[-1]):
        return False
    if forecast.flow_so_far_m3s is not None or forecast.level_so_far_m is not None:
        return False
    is_by_observed_level = forecast.stages.by_level[stage] and not np.isnan(forecast.history.level_m[-1])
    return forecast.is_flow_rated or not is_by_observed_level


def _describe_stage_probability(code: str, forecast: IssuedForecast, stage: str) -> Message:
    probability = build_alert_stages(forecast).chance[stage]
    value = describe_alert_stage(forecast, stage)
    return Message(code, color=describe_stage_color(stage), value=value, probability=probability)


def describe_alert_stage(forecast: IssuedForecast, stage: str) -> Message:
    """Return the level, the flow or the pool's limit that gives `stage` its probability."""
    pool = forecast.pool
    if pool and build_pool_stages(pool).chance.get(stage) == build_alert_stages(forecast).chance[stage]:
        return describe_limit(pool, get_stage_limits(pool)[stage])
    return describe_inflow(forecast, describe_stage_value(forecast.stages.loc[stage]))


def describe_lead(forecast: IssuedForecast) -> Message:
    """Return the first sentences of a bulletin. Those of a reservoir are on its pool."""
    outlook = get_outlook(forecast)
    flow_lead = None
    if not forecast.history.has_pool:
        flow_lead = _describe_flow_lead(forecast, outlook)
    elif not forecast.pool or is_peak_indeterminate(forecast) or forecast.is_observation_doubted:
        flow_lead = describe_outlook(forecast, outlook)
    pool_lead = _describe_short_pool_lead(forecast)
    return join_sentences(describe_later_warning(forecast), pool_lead, flow_lead, describe_missed_rain(forecast))


def _describe_short_pool_lead(forecast: IssuedForecast) -> Message | None:
    """Return the median peak and its time. Where that would omit something, return the verdict's sentences."""
    pool = forecast.pool
    if not pool or pool.recommendation or pool.beyond_curve_fraction or is_peak_indeterminate(forecast):
        return describe_pool_lead(forecast)
    outlook = get_pool_outlook(pool)
    code = "system_reports.lead_peak" if is_pool_rise_expected(pool) else "system_reports.lead_no_rise"
    if is_pool_rise_expected(pool) and pool.rising_fraction > LIKELY_PROBABILITY:
        code = "system_reports.lead_rising"
    peak = describe_pool_state(pool.reservoir, outlook.peak_storage_m3.q50)
    text = Message(code, peak=peak, time=round_peak_time(pool, outlook.peak_time.q50))
    return Message("reservoirs.under_plan", plan=describe_policy(pool), text=text)


def _describe_flow_lead(forecast: IssuedForecast, outlook: pd.DataFrame) -> Message:
    """Return the level, or else the flow, and its time: of the peak, or of the present if no rise is expected.

    Where a single figure would mislead, return the verdict's headline.
    """
    is_dry = format_flow(outlook.peak_m3s.q95) == "0"
    is_indeterminate = is_peak_indeterminate(forecast)
    if is_dry or is_indeterminate or forecast.is_observation_doubted or forecast.is_current_flow_rejected:
        return describe_outlook(forecast, outlook)
    history = forecast.history
    levels = forecast.levels
    is_current = forecast.flow_so_far_m3s is None and not np.isnan(history.flow_m3s[-1])
    if is_current and not is_rise_expected(forecast):
        if levels:
            present = Message("bulletin.present_level", level_m=levels.current_level_m, time=history.get_label(-1))
        else:
            present = Message("bulletin.present_flow", flow_m3s=history.flow_m3s[-1], time=history.get_label(-1))
        return Message("bulletin.lead_no_rise", present=present, horizon_h=get_horizon_h(forecast))
    time = get_peak_label(forecast, outlook)
    if levels:
        return Message("bulletin.lead_level", level_m=outlook.peak_level_m.q50, time=time)
    return Message("bulletin.lead_flow", flow_m3s=outlook.peak_m3s.q50, time=time)


def _withhold_peak(tile: Tile) -> Tile:
    """Return `tile` with only its present value."""
    remarks = tuple(remark for remark in tile.remarks if remark.code in _PRESENT_VALUE_CODES)
    return Tile(tile.heading, Message("system_reports.peak_indeterminate"), remarks)


def _build_tiles(forecast: IssuedForecast, outlook: pd.DataFrame) -> Iterator[Tile]:
    levels = forecast.levels
    if levels:
        low_m, median_m, high_m = outlook.peak_level_m
        current_m = forecast.level_so_far_m or levels.current_level_m
        code = "bulletin.last_observed" if is_present_level_observed(forecast) else "bulletin.level_from_flow"
        remarks = []
        if format_decimal(low_m) != format_decimal(high_m):
            remarks.append(Message("bulletin.level_interval", low_m=low_m, high_m=high_m))
        if not np.isnan(current_m):
            remarks.append(Message(code, value=Message("reports.level", level_m=current_m)))
        yield Tile(Message("bulletin.highest_level"), Message("reports.level", level_m=median_m), tuple(remarks))

    yield _build_flow_tile(forecast, outlook)
    yield _build_time_tile(*(to_display_time(time, forecast.history.step_h) for time in outlook.peak_time))


def _build_flow_tile(forecast: IssuedForecast, outlook: pd.DataFrame) -> Tile:
    low_m3s, median_m3s, high_m3s = outlook.peak_m3s
    current_m3s = forecast.flow_so_far_m3s or forecast.history.flow_m3s[-1]
    code = "bulletin.flow_from_level" if _is_present_flow_rated(forecast) else "bulletin.last_observed"
    remarks = []
    if format_flow(low_m3s) != format_flow(high_m3s):
        remarks.append(Message("bulletin.flow_interval", low_m3s=low_m3s, high_m3s=high_m3s))
    if not np.isnan(current_m3s):
        value = Message("reports.flow", flow_m3s=current_m3s)
        if forecast.is_observation_doubted and not forecast.flow_so_far_m3s:
            value = Message("suspects.value_in_doubt", value=value)
        remarks.append(Message(code, value=value))
    heading = Message("system_reports.highest_inflow" if forecast.history.has_pool else "bulletin.highest_flow")
    return Tile(heading, Message("reports.flow", flow_m3s=median_m3s), tuple(remarks))


def _build_time_tile(earliest: date, median_time: date, latest: date) -> Tile:
    code = "bulletin.time_single" if earliest == latest else "bulletin.time_interval"
    remark = Message(code, earliest=earliest, latest=latest)
    return Tile(Message("bulletin.peak_time"), describe_short_time(median_time), (remark,))


def _build_pool_tiles(forecast: IssuedForecast, pool: PoolForecast, outlook: pd.DataFrame) -> Iterator[Tile]:
    reservoir = pool.reservoir
    pool_outlook = get_pool_outlook(pool)
    low, median, high = (describe_pool_state(reservoir, storage_m3) for storage_m3 in pool_outlook.peak_storage_m3)
    remarks = [] if str(low) == str(high) else [Message("system_reports.interval", range=describe_range(low, high))]
    is_estimated = forecast.pool_age_h and pool.later_storage_m3 is None
    code = "system_reports.estimated_now" if is_estimated else "bulletin.last_observed"
    remarks.append(Message(code, value=describe_pool_state(reservoir, pool.present_storage_m3)))
    heading = Message("system_reports.highest_pool_level" if reservoir.curve else "system_reports.highest_storage")
    yield Tile(heading, median, tuple(remarks))
    yield _build_time_tile(*(round_peak_time(pool, time) for time in pool_outlook.peak_time))
    inflow_tile = _build_flow_tile(forecast, outlook)
    release = Message("system_reports.highest_release", flow_m3s=pool_outlook.peak_release_m3s.q50)
    yield inflow_tile._replace(remarks=(*inflow_tile.remarks, release))


def _build_limit_rows(pool: PoolForecast, *, is_too_low: bool) -> Iterator[StageRow]:
    """Yield a row for each limit, the highest first. Only the crest and those that define a stage have a colour."""
    stages = {limit: stage for stage, limit in get_stage_limits(pool).items()} | {"crest": "record"}
    for row in pool.limits.sort_values("storage_m3", kind="stable")[::-1].itertuples():
        stage = stages.get(row.Index)
        outcome = _describe_stage_chance(row.chance, is_too_low=is_too_low)
        yield StageRow(
            color=STAGE_COLORS[stage] if stage else "neutral",
            color_name=describe_stage_color(stage) if stage else "",
            name=describe_limit_name(pool.reservoir, row.Index),
            value=describe_pool_state(pool.reservoir, row.storage_m3),
            outcome=Message("bulletin.exceeded") if row.above_at_start else outcome,
            bar_fraction=1.0 if row.above_at_start else row.chance,
        )


def _find_remarks(forecast: IssuedForecast) -> Iterator[Message]:
    if (caution := find_later_caution(forecast)) and not caution.code:
        yield caution.message
    if forecast.history.step_h == 24:
        yield Message("reports.daily_mean_flows")
    if forecast.levels and not np.isnan(forecast.levels.scatter_m):
        yield Message("bulletin.fitted_rating")
    yield from filter(None, [describe_missing_levels(forecast)])


def _describe_stage_chance(probability: float, *, is_too_low: bool) -> Message:
    """A forecast that `is_too_low` cannot make a stage unlikely."""
    if is_too_low and probability < LIKELY_PROBABILITY:
        return Message("system_reports.peak_indeterminate")
    return describe_probability(probability)


def _build_stage_row(forecast: IssuedForecast, row: Any) -> StageRow:
    probability = row.chance
    if np.isnan(probability):
        outcome = Message("bulletin.exceeded") if row.passed_now else Message("reports.unknown")
    elif not row.passed_now:
        outcome = _describe_stage_chance(probability, is_too_low=forecast.is_later_state_higher)
    elif probability < POSSIBLE_PROBABILITY:
        outcome = (
            Message("bulletin.exceeded") if is_peak_indeterminate(forecast) else Message("bulletin.exceeded_receding")
        )
    else:
        outcome = Message("bulletin.exceeded_continuing", probability=probability)
    return StageRow(
        color=STAGE_COLORS[row.Index],
        color_name=describe_stage_color(row.Index),
        name=describe_inflow(forecast, describe_stage(row.Index, by_level=is_level_stage(row))),
        value=describe_stage_value(row),
        outcome=outcome,
        bar_fraction=1.0 if row.passed_now else float(np.nan_to_num(probability)),
    )
