"""The verdicts on fitted rules and on a forecast by them, and the status of that forecast."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby

import numpy as np
import pandas as pd

from floodfan.domain.suspect_values import MIN_NAMED_PROBABILITY, REJECTION_PROBABILITY, Ruling, SuspectValue
from floodfan.level_rules.fitted_rules import (
    FLOOD_SEPARATION_DAYS,
    ExceedanceScores,
    FittedRules,
    RuleChanges,
    find_flood_threshold,
    score_exceedances,
)
from floodfan.level_rules.forecast import RuleForecast
from floodfan.reports.formatting import describe_future_rain, join_sentences
from floodfan.reports.level_rules.colors import find_class_stages
from floodfan.reports.level_rules.sentences import RuleFormatter, describe_form
from floodfan.reports.summaries.forecast import describe_stale_forecast
from floodfan.reports.summaries.verdict import (
    MIN_COVERAGE_90,
    Caution,
    ForecastStatus,
    Verdict,
    WarningCode,
)
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles

_MIN_VALIDATION_DAYS = 365
_LEAKAGE_CRPS_RATIO = 0.1  # to persistence; a lower ratio suggests that a column holds future values
_MIN_FLOOD_COUNT_WITHOUT_NOTE = 5  # of any rule
_MIN_FLOOD_COUNT_WITHOUT_WARNING = 3  # of the rule that fires in a flood
_HIGH_MEMBER_INDEX = -10  # about the 95% quantile of the sorted members
_MAX_LISTED_RULE_COUNT = 3
_SUSPECT_WARNING_WINDOW = pd.Timedelta(days=5)
_FLATLINE_RATIO = 1.5  # to the longest run of equal values in the record
_MAX_UNSUSPICIOUS_RUN_LENGTH = 3


def summarize_rules(fitted: FittedRules) -> Verdict:
    """Return the verdict on the skill of `fitted` in its validation period."""
    formatter = RuleFormatter(fitted)
    weaknesses = list(_find_weaknesses(fitted, formatter))
    exceedances = score_exceedances(fitted)
    details = list(_describe_validation(fitted))
    if exceedances:
        details.append(_describe_brier_score(exceedances[-1], formatter))
        # The highest class may have few cases, so any lower warning stage is scored too.
        stages = find_class_stages(fitted)
        details += (
            _describe_exceedance(scores, formatter) for scores in exceedances[:-1] if stages[scores.class_index]
        )
    details += _describe_readability_cost(fitted)
    if fitted.changes:
        details += _describe_changes(fitted, fitted.changes, formatter)
    cautions = *_find_changed_inputs(fitted), *weaknesses, *_find_untested_conditions(fitted, formatter)
    headline = _describe_skill(fitted, exceedances[-1] if exceedances else None, bool(weaknesses), formatter)
    return Verdict(headline, tuple(details), cautions, tuple(_generate_notes(fitted, formatter)))


def _describe_skill(
    fitted: FittedRules, highest: ExceedanceScores | None, has_weakness: bool, formatter: RuleFormatter
) -> Message:
    """Judge by the `highest` class that occurred. Most cases are in low water, so overall scores would hide a miss."""
    if highest and not highest.beats_persistence:
        code = "level_rules.headline_no_gain"
    else:
        code = "level_rules.headline_weak" if has_weakness or not highest else "level_rules.headline_skilful"
    return Message(
        code,
        count=len(fitted.predictor.rules),
        target=formatter.target_name,
        lead_h=fitted.lead_h,
        exceedance=_describe_exceedance(highest, formatter) if highest else Message("level_rules.no_exceedance"),
    )


def _describe_exceedance(scores: ExceedanceScores, formatter: RuleFormatter) -> Message:
    return Message(
        "level_rules.exceedance",
        count=scores.case_count,
        range=formatter.describe_exceedance(scores.class_index),
        hit_count=scores.hit_count,
        false_alarm_count=scores.false_alarm_count,
        persistence_hit_count=scores.persistence_hit_count,
        persistence_false_alarm_count=scores.persistence_false_alarm_count,
    )


def _describe_brier_score(scores: ExceedanceScores, formatter: RuleFormatter) -> Message:
    code = "level_rules.relative_brier" if np.isfinite(scores.brier_ratio) else "level_rules.exceedance_constant"
    return Message(code, range=formatter.describe_exceedance(scores.class_index), ratio=scores.brier_ratio)


def _describe_readability_cost(fitted: FittedRules) -> Iterator[Message]:
    scores = fitted.validation.scores.iloc[-1]
    if scores.get("model_tree_rps", 0) > 0:
        yield Message(
            "level_rules.readability_cost",
            rps_ratio=scores.rps / scores.model_tree_rps,
            crps_ratio=scores.crps / scores.model_tree_crps,
        )


def _describe_validation(fitted: FittedRules) -> Iterator[Message]:
    scores = fitted.validation.scores.iloc[-1]
    yield Message("level_rules.fitted_on", form=describe_form(fitted.predictor.rules.form), period=fitted.record.period)
    validation = Message(
        "level_rules.holdout_validated_on" if fitted.validation.refitted else "level_rules.validated_on",
        period=_describe_period(scores.first_issued, scores.last_issued, fitted.record.step_h),
        rain=describe_future_rain(fitted.config.future_rain),
    )
    accuracy = Message(
        "level_rules.class_accuracy", accuracy=scores.accuracy, persistence_accuracy=scores.persistence_accuracy
    )
    yield join_sentences(validation, accuracy)
    if scores.persistence_rps > 0 and scores.past_changes_rps > 0:
        yield Message(
            "level_rules.relative_rps",
            persistence_ratio=scores.rps / scores.persistence_rps,
            past_changes_ratio=scores.rps / scores.past_changes_rps,
        )
    yield from _describe_rise_detection(fitted)
    yield Message("level_rules.coverage", coverage=scores.coverage_90, high_water_coverage=scores.high_coverage_90)


def _describe_period(first: pd.Timestamp, last: pd.Timestamp, step_h: float) -> Message:
    return Message("records.period", first=to_display_time(first, step_h), last=to_display_time(last, step_h))


def _describe_rise_detection(fitted: FittedRules) -> Iterator[Message]:
    scores = fitted.validation.scores.iloc[-1]
    if scores.rises or scores.false_rises:
        yield Message(
            "level_rules.rise_detection",
            count=scores.rises,
            hit_count=scores.rises_foreseen,
            false_alarm_count=scores.false_rises,
        )


def _find_changed_inputs(fitted: FittedRules) -> Iterator[Message]:
    if fitted.has_changed_inputs:
        yield Message("level_rules.scheme_model_changed")


def _find_weaknesses(fitted: FittedRules, formatter: RuleFormatter) -> Iterator[Message]:
    scores = fitted.validation.scores.iloc[-1]
    if scores.persistence_rps == 0:
        yield Message("level_rules.weakness_class_constant")
    elif scores.rps > scores.persistence_rps:
        yield Message("level_rules.weakness_rps_persistence")
    elif scores.rps > scores.past_changes_rps > 0:
        yield Message("level_rules.weakness_rps_past_changes")
    for highest in score_exceedances(fitted)[-1:]:
        if highest.hit_count < highest.persistence_hit_count:
            yield Message(
                "level_rules.weakness_highest_class", range=formatter.describe_exceedance(highest.class_index)
            )
    if scores.crps >= scores.persistence_crps:
        yield Message("level_rules.weakness_crps_persistence", target=formatter.target_name)
    elif scores.crps < _LEAKAGE_CRPS_RATIO * scores.persistence_crps:
        yield Message("level_rules.weakness_leakage")
    if scores.coverage_90 < MIN_COVERAGE_90:
        yield Message("level_rules.weakness_coverage", coverage=scores.coverage_90)
    elif scores.high_coverage_90 < MIN_COVERAGE_90:
        yield Message("level_rules.weakness_high_water_coverage", coverage=scores.high_coverage_90)
    if scores.days < _MIN_VALIDATION_DAYS:
        yield Message("level_rules.weakness_short_validation", count=scores.days)


def _find_untested_conditions(fitted: FittedRules, formatter: RuleFormatter) -> Iterator[Message]:
    confusion = fitted.validation.confusion.query("period == 'validation' and forecaster == 'rules'")
    for class_index, observed_count in enumerate(confusion.hits + confusion.misses):
        class_range = formatter.describe_class(class_index)
        if not _occurs_in_training(fitted, class_index):
            yield Message("level_rules.class_absent_from_training", target=formatter.target_name, range=class_range)
        elif not observed_count:
            yield Message("level_rules.class_absent_from_validation", target=formatter.target_name, range=class_range)
    if fitted.config.future_rain == "observed":
        yield Message("level_rules.scores_assume_known_rain")


def _occurs_in_training(fitted: FittedRules, class_index: int) -> bool:
    return fitted.rule_support[f"ended_in_{class_index}"].any()


def _describe_changes(fitted: FittedRules, changes: RuleChanges, formatter: RuleFormatter) -> Iterator[Message]:
    earlier_rules = Message(
        "level_rules.earlier_rules",
        count=changes.earlier_rule_count,
        form=describe_form(changes.earlier_form),
        period=_describe_period(*changes.earlier_period, fitted.record.step_h),
    )
    pairs = [
        Message("level_rules.matched_rule", rule=rule, earlier_rule=earlier_rule)
        for rule, earlier_rule in changes.matched_rules
    ]
    matches = Message(
        "level_rules.matched_rules",
        pairs=pairs or Message("level_rules.no_matched_rule"),
        added_count=len(fitted.predictor.rules) - len(pairs),
        removed_count=changes.earlier_rule_count - len(pairs),
        fraction=changes.class_change_fraction,
    )
    yield join_sentences(earlier_rules, matches)
    if changes.added_features:
        yield Message("level_rules.features_added", features=map(formatter.describe_feature, changes.added_features))
    if changes.removed_features:
        yield Message(
            "level_rules.features_removed", features=map(formatter.describe_feature, changes.removed_features)
        )
    if changes.new_case_crps is not None and changes.new_case_persistence_crps:
        ratio = changes.new_case_crps / changes.new_case_persistence_crps
        yield Message("level_rules.earlier_rules_on_new_cases", count=changes.new_case_count, ratio=ratio)


def _generate_notes(fitted: FittedRules, formatter: RuleFormatter) -> Iterator[Message]:
    threshold = formatter.describe_exact_level(find_flood_threshold(fitted.record, fitted.config))
    yield Message("level_rules.flood_definition", threshold=threshold, separation_days=FLOOD_SEPARATION_DAYS)
    support = fitted.rule_support
    rule_numbers = support.rule[support.floods.between(1, _MIN_FLOOD_COUNT_WITHOUT_NOTE - 1)].tolist()
    if rule_numbers:
        yield Message("level_rules.rules_with_few_floods", minimum=_MIN_FLOOD_COUNT_WITHOUT_NOTE, rules=rule_numbers)

    yield from _describe_references(formatter)

    hindcast = fitted.validation.hindcast
    if case_count := np.count_nonzero(hindcast.inputs_missing):
        yield Message("level_rules.validation_inputs_missing", case_count=case_count, total_count=len(hindcast))
    if case_count := np.count_nonzero(hindcast.inputs_beyond_range):
        yield Message("level_rules.validation_inputs_beyond_range", case_count=case_count, total_count=len(hindcast))
    suspect_times = hindcast.valid[hindcast.suspect > 0]
    if len(suspect_times):
        first_time = to_display_time(suspect_times.iloc[0], fitted.record.step_h)
        yield Message("level_rules.spikes_not_scored", time=first_time, case_count=len(suspect_times))
    yield from fitted.record.input_notes


def _describe_references(formatter: RuleFormatter) -> Iterator[Message]:
    for name, values in formatter.list_references():
        entries = [Message("level_rules.reference_entry", date=first_date, value=value) for first_date, value in values]
        yield Message("level_rules.reference_values", name=name, entries=entries)


def summarize_rule_forecast(forecast: RuleForecast) -> Verdict:
    """Return the verdict on `forecast`. Stale data and conditions outside the training ranges lead its headline."""
    fitted = forecast.rules
    formatter = RuleFormatter(fitted)
    range_warnings = list(_find_range_warnings(forecast, formatter))
    headline = join_sentences(
        describe_stale_forecast(forecast),
        _describe_latest_suspect(forecast, formatter),
        Message("level_rules.headline_out_of_range") if range_warnings else None,
        _describe_expected_level(forecast, formatter),
    )
    details = (
        *_describe_probabilities(forecast, formatter),
        *_describe_fired_rules(forecast, formatter),
        Message(f"level_rules.assumption_{forecast.rain_assumption}"),
    )
    warnings = *_find_suspect_cautions(forecast, formatter), *range_warnings, *_find_input_cautions(forecast, formatter)
    cautions = [caution.message for caution in warnings]
    notes = (
        *_describe_overruling(forecast),
        Message("level_rules.end_of_lead_time", lead_h=fitted.lead_h, target=formatter.target_name),
        *_describe_rise_detection(fitted),
        *forecast.history.input_notes,
    )
    return Verdict(
        headline, details, (*cautions, *_find_changed_inputs(fitted), *_find_weaknesses(fitted, formatter)), notes
    )


def assess_rule_forecast(forecast: RuleForecast) -> ForecastStatus:
    """Return the status of `forecast` at the time when it was made."""
    formatter = RuleFormatter(forecast.rules)
    cautions = [
        *_find_suspect_cautions(forecast, formatter),
        *_find_range_warnings(forecast, formatter),
        *_find_input_cautions(forecast, formatter),
    ]
    if staleness := describe_stale_forecast(forecast):
        cautions.append(Caution(WarningCode.STALE_DATA, staleness))
    return ForecastStatus.from_cautions(cautions)


def _describe_expected_level(forecast: RuleForecast, formatter: RuleFormatter) -> Message:
    row = forecast.table.iloc[0]
    low, median, high = compute_sorted_quantiles(forecast.members, (5, 50, 95))
    return Message(
        "level_rules.forecast_headline",
        target=formatter.target_name,
        issued=forecast.history.get_label(-1),
        current=formatter.describe_level(row.now),
        valid=to_display_time(row.valid, forecast.history.step_h),
        median=formatter.describe_level(median),
        interval=formatter.describe_level_range(low, high),
    )


def _describe_probabilities(forecast: RuleForecast, formatter: RuleFormatter) -> Iterator[Message]:
    fitted = forecast.rules

    def describe_outcome(level_range: Message, probability: float, occurs_in_training: bool) -> Message:
        if occurs_in_training:
            return Message("level_rules.outcome_probability", range=level_range, probability=probability)
        if fitted.predictor.rules.predicts_change:
            return Message("level_rules.outcome_probability_extrapolated", range=level_range, probability=probability)
        return Message("level_rules.outcome_probability_unknown", range=level_range)

    for index, probability in enumerate(forecast.probabilities):
        yield describe_outcome(formatter.describe_class(index), probability, _occurs_in_training(fitted, index))
    max_level = fitted.predictor.training_ranges.feature_ranges[1, 0]
    for threshold in forecast.thresholds:
        level_range = Message("level_rules.class_at_or_above", low=formatter.describe_exact_level(threshold))
        yield describe_outcome(level_range, forecast.chance_of_reaching(threshold), threshold <= max_level)


def _describe_fired_rules(forecast: RuleForecast, formatter: RuleFormatter) -> Iterator[Message]:
    for rule_number, weight in forecast.rule_shares.head(_MAX_LISTED_RULE_COUNT).items():
        sentence = formatter.apply_rule_language(formatter.describe_rule(rule_number - 1))
        code = "level_rules.rule_fired_with_weight" if weight < 1 else "level_rules.rule_fired"
        yield Message(code, rule=rule_number, weight=weight, sentence=sentence)


def _list_named_suspects(forecast: RuleForecast) -> list[SuspectValue]:
    return [suspect for suspect in forecast.suspects if suspect.probability >= MIN_NAMED_PROBABILITY]


def _describe_latest_suspect(forecast: RuleForecast, formatter: RuleFormatter) -> Message | None:
    """Return the sentence that leads the headline if the last observation is rejected or in doubt."""
    suspect = forecast.latest_suspect
    if suspect is None:
        return None
    is_rejected = suspect.probability > REJECTION_PROBABILITY
    return Message(
        "level_rules.headline_rejected" if is_rejected else "level_rules.headline_doubted",
        target=formatter.target_name,
        value=formatter.describe_level(suspect.value),
    )


def _describe_alternative(forecast: RuleForecast, formatter: RuleFormatter) -> Message | None:
    """Return the forecast if the decision on the last observation is wrong."""
    alternative = forecast.alternative
    if alternative is None or forecast.latest_suspect is None:
        return None
    low, median, high = compute_sorted_quantiles(alternative.members, (5, 50, 95))
    is_rejected = forecast.latest_suspect.probability > REJECTION_PROBABILITY
    return Message(
        "level_rules.alternative_if_accepted" if is_rejected else "level_rules.alternative_if_rejected",
        value=formatter.describe_level(forecast.latest_suspect.value),
        valid=to_display_time(alternative.table.valid.iloc[0], forecast.history.step_h),
        median=formatter.describe_level(median),
        interval=formatter.describe_level_range(low, high),
    )


def _find_suspect_cautions(forecast: RuleForecast, formatter: RuleFormatter) -> Iterator[Caution]:
    """Yield a line each for the rejected values, the doubted ones, and the rulings. Recent values set the status."""
    suspects = _list_named_suspects(forecast)
    rejected = [suspect for suspect in suspects if suspect.probability > REJECTION_PROBABILITY]
    doubted = [suspect for suspect in suspects if suspect.probability <= REJECTION_PROBABILITY]
    for code, group in (("suspects.rejected", rejected), ("suspects.doubted", doubted)):
        if group:
            reason = Message("level_rules.suspect_reason", probability=group[-1].probability)
            message = Message(code, values=_describe_values(forecast, group, formatter), reason=reason)
            is_recent = group[-1].time >= forecast.issued - _SUSPECT_WARNING_WINDOW
            yield Caution(WarningCode.OBSERVATION_SUSPECT if is_recent else None, message)
    if alternative := _describe_alternative(forecast, formatter):
        yield Caution(None, alternative)
    for (action, _), rulings in groupby(forecast.rulings, key=lambda ruling: (ruling.action, ruling.series)):
        code = "suspects.accepted_by_user" if action == "accept" else "suspects.rejected_by_user"
        yield Caution(None, Message(code, values=_describe_values(forecast, list(rulings), formatter)))


def _describe_values(
    forecast: RuleForecast, observations: Sequence[SuspectValue | Ruling], formatter: RuleFormatter
) -> Message:
    """Return the last of `observations` of one series, with the number of the others and the time of the first."""
    first, last = observations[0], observations[-1]
    name, value = formatter.describe_observation(last.series, last.value)
    return Message(
        "level_rules.suspect_values" if len(observations) > 1 else "level_rules.suspect_value",
        series=name,
        value=value,
        time=to_display_time(last.time, forecast.history.step_h),
        first_time=to_display_time(first.time, forecast.history.step_h),
        earlier_count=len(observations) - 1,
    )


def _describe_overruling(forecast: RuleForecast) -> Iterator[Message]:
    for suspect in _list_named_suspects(forecast)[-1:]:
        label = to_display_time(suspect.time, forecast.history.step_h)
        time = f"{label:%Y-%m-%d %H:%M}" if isinstance(label, datetime) else label.isoformat()
        yield Message("suspects.how_to_overrule", argument=f"{suspect.series}@{time}")


def _find_range_warnings(forecast: RuleForecast, formatter: RuleFormatter) -> Iterator[Caution]:
    """Yield the ways in which the conditions differ from all training cases."""
    predictor = forecast.rules.predictor
    table = forecast.feature_values[None]
    valid_ranges = predictor.training_ranges.compute_valid_ranges(predictor.rules, table)[:, 0]
    for index in np.flatnonzero(predictor.build_out_of_range_mask(table)).tolist():
        feature = formatter.describe_feature(index)
        value = formatter.describe_feature_value(index, table[0, index])
        if predictor.features[index].is_numeric:
            low, high = (formatter.describe_feature_value(index, bound) for bound in valid_ranges[:, index])
            message = Message("level_rules.input_out_of_range", feature=feature, value=value, low=low, high=high)
        else:
            message = Message("level_rules.input_out_of_season", feature=feature, value=value)
        yield Caution(WarningCode.INPUT_OUT_OF_RANGE, message)

    levels = forecast.history.level
    change = np.median(forecast.members) - levels[-1]
    min_change, max_change = predictor.training_ranges.change_range
    if not min_change <= change <= max_change:
        message = Message(
            "level_rules.change_out_of_range", change=formatter.append_unit(formatter.format_change(change))
        )
        yield Caution(WarningCode.FORECAST_OUT_OF_RANGE, message)

    run_length = _compute_run_lengths(levels)[-1]
    max_training_run_length = _compute_run_lengths(forecast.rules.record.level).max()
    if run_length > max(_FLATLINE_RATIO * max_training_run_length, _MAX_UNSUSPICIOUS_RUN_LENGTH):
        message = Message("level_rules.gauge_flatline", observation_count=run_length)
        yield Caution(WarningCode.OBSERVATION_SUSPECT, message)


def _compute_run_lengths(levels: np.ndarray) -> np.ndarray:
    """Return the lengths of the runs of equal values in `levels`, ignoring NaN."""
    return np.diff(np.flatnonzero(np.diff(levels[~np.isnan(levels)], prepend=np.nan, append=np.nan)))


def _find_input_cautions(forecast: RuleForecast, formatter: RuleFormatter) -> Iterator[Caution]:
    fitted = forecast.rules
    is_missing = np.isnan(forecast.feature_values) & fitted.predictor.rules.used_feature_mask
    if is_missing.any():
        features = map(formatter.describe_feature, np.flatnonzero(is_missing).tolist())
        yield Caution(WarningCode.INPUT_MISSING, Message("level_rules.inputs_imputed", features=features))
    if len(forecast.later_observations):
        yield Caution(WarningCode.OBSERVATION_MISSING, _describe_missing_levels(forecast, formatter))

    flood_count = fitted.rule_support.floods[forecast.rule_shares.index[0] - 1]
    high_level = max(forecast.members[_HIGH_MEMBER_INDEX], forecast.history.level[-1])
    is_flood = high_level >= find_flood_threshold(fitted.record, fitted.config)
    if is_flood and flood_count < _MIN_FLOOD_COUNT_WITHOUT_WARNING:
        yield Caution(
            WarningCode.FORECAST_OUT_OF_RANGE, Message("level_rules.fired_rule_few_floods", count=flood_count)
        )
    if forecast.issued < fitted.record.times[-1]:
        yield Caution(None, Message("level_rules.issued_within_training"))


def _describe_missing_levels(forecast: RuleForecast, formatter: RuleFormatter) -> Message:
    later_observations = forecast.later_observations
    start = Message(
        "level_rules.starts_from_last_level",
        target=formatter.target_name,
        time=forecast.history.get_label(-1),
        age_h=len(later_observations) * later_observations.step_h,
    )
    rain_mm = later_observations.series.rain_mm.sum()
    may_be_ignored = forecast.rain_assumption == "unknown" or len(later_observations) > forecast.rules.config.lead_steps
    if rain_mm and may_be_ignored:
        return join_sentences(start, Message("level_rules.rain_since_last_level", rain_mm=rain_mm))
    return start
