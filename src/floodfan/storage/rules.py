"""The codec of level rules: rules.json to be read, rules.npz for their arrays, and the scheme that they use, if any."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.scheme import FittedScheme
from floodfan.level_rules.config import RuleConfig
from floodfan.level_rules.features import SCHEME_FEATURE_KINDS, Feature, compute_features
from floodfan.level_rules.fitted_rules import FittedRules, RuleChanges, Validation
from floodfan.level_rules.predictor import RulePredictor, TrainingRanges, find_lower_bound, get_future_levels
from floodfan.level_rules.rule_list import RuleList
from floodfan.level_rules.spread import MEMBER_COUNT
from floodfan.storage import format_1, format_2, format_3
from floodfan.storage.container import Arrays, Container, Metadata, validate_agreement, validate_consistency
from floodfan.storage.migration import read_scheme
from floodfan.storage.schemes import (
    SCHEME_CONTAINER,
    decode_config,
    decode_messages,
    decode_times,
    encode_timeline,
    write_scheme,
)
from floodfan.trees.structure import Condition, match_conditions
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress

RULES_CONTAINER = Container("rules", Message("storage.rules"), format=4)
EMBEDDED_SCHEME_CONTAINER = replace(SCHEME_CONTAINER, stem="rules_scheme")
_MIN_MATCHING_FRACTION = 0.9  # of the validation's levels; the record omits their outliers
_MIN_RAIN_COVERAGE = 0.99  # above which future rain is sure to be a feature


def write_rules(rules: FittedRules, directory: Path) -> None:
    """Write the files of `rules` into the existing `directory`."""
    record = rules.record
    predictor = rules.predictor
    rule_list = predictor.rules
    metadata = {
        "floodfan": rules.version,
        "record": encode_timeline(record)
        | {"target": record.target, "columns": list(record.series), "pool_columns": record.pool_columns},
        "question": _encode_rule_config(predictor.config),
        "attributes": [_encode_feature(feature) for feature in predictor.features],
        "form": rule_list.form,
        "paths": [[_encode_condition(condition) for condition in path] for path in rule_list.paths],
        "floor": predictor.lower_bound,
        "with_scheme": rules.scheme is not None,
        "scheme_sha256": _hash_scheme(rules.scheme),
        "scheme_model_version": rules.scheme_model_version,
        "refitted": rules.validation.refitted,
        "changes": _encode_changes(rules.changes) if rules.changes else None,
    }
    arrays = {
        # Columns are named by index, since users' names may be of any length and script.
        "series": record.series.set_axis([str(index) for index in range(record.series.shape[1])], axis=1),
        "predictor.lenders": predictor.donors,
        "experience.ranges": predictor.training_ranges.feature_ranges,
        "experience.rule_ranges": predictor.training_ranges.rule_ranges,
        "experience.changes": predictor.training_ranges.change_range,
        "experience.months": predictor.training_ranges.months,
        "rules.coefficients": rule_list.coefficients,
        "rules.constants": rule_list.intercepts,
        "rules.slopes": rule_list.scale_slopes,
        "rules.bases": rule_list.scale_intercepts,
        "rules.errors": rule_list.residuals,
        "validation.hindcast": rules.validation.hindcast,
        "validation.scores": rules.validation.scores,
        "validation.confusion": rules.validation.confusion,
        "evidence": rules.rule_support,
        "candidates": rules.candidates,
    }
    RULES_CONTAINER.write_bytes(directory, RULES_CONTAINER.pack(metadata, arrays))
    if rules.scheme:
        write_scheme(rules.scheme, directory, EMBEDDED_SCHEME_CONTAINER)


def read_rules(directory: Path, progress: Progress = ignore_progress) -> FittedRules:
    """Read the rules in `directory`. Raise InputError if they are missing, corrupt or of a newer format.

    `progress` reports the migration of their scheme.
    """
    return RULES_CONTAINER.read(
        directory, lambda metadata, arrays: _decode_rules(directory, metadata, arrays, progress)
    )


def _decode_rules(directory: Path, metadata: Metadata, arrays: Arrays, progress: Progress) -> FittedRules:
    is_format_1 = metadata["format"] == 1
    if is_format_1:
        metadata = format_1.migrate_rules(metadata)
    if metadata["format"] <= 2:
        metadata = format_2.migrate_rules(metadata)
    if metadata["format"] <= 3:
        metadata = format_3.migrate_rules(metadata)
    record = _decode_level_record(metadata["record"], arrays["series"])
    features = tuple(_decode_feature(feature) for feature in metadata["attributes"])
    rule_list = _decode_rule_list(metadata, arrays)
    rule_count = len(rule_list.paths)
    validate_agreement(rule_list.residuals.shape == (rule_count, MEMBER_COUNT), "paths", "rules.errors")
    validate_agreement(rule_list.coefficients.shape == (rule_count, len(features)), "attributes", "rules.coefficients")
    rule_list.evaluate(arrays["predictor.lenders"], np.zeros(1))  # raises if a condition is invalid
    scheme = read_scheme(directory, EMBEDDED_SCHEME_CONTAINER, progress) if metadata["with_scheme"] else None
    predictor = RulePredictor(
        config=_decode_rule_config(metadata["question"]),
        features=features,
        rules=rule_list,
        donors=arrays["predictor.lenders"],
        training_ranges=TrainingRanges(
            feature_ranges=arrays["experience.ranges"],
            rule_ranges=arrays["experience.rule_ranges"],
            change_range=arrays["experience.changes"],
            months=arrays["experience.months"],
        ),
        lower_bound=metadata["floor"],
        forecaster=scheme.forecaster if scheme else None,
    )
    rules = FittedRules(
        record=record,
        predictor=predictor,
        rule_support=arrays["evidence"],
        candidates=arrays["candidates"],
        validation=Validation(
            refitted=metadata["refitted"],
            hindcast=arrays["validation.hindcast"],
            scores=arrays["validation.scores"],
            confusion=arrays["validation.confusion"],
        ),
        scheme=scheme,
        scheme_model_version=metadata["scheme_model_version"],
        changes=_decode_changes(metadata["changes"]) if metadata["changes"] else None,
        version=metadata["floodfan"],
    )
    if is_format_1:
        _validate_format_1(rules)
    else:
        validate_consistency(
            metadata["scheme_sha256"] == _hash_scheme(scheme),
            Message("storage.other_scheme", file=EMBEDDED_SCHEME_CONTAINER.file_names[0]),
        )
    return rules


def _hash_scheme(scheme: FittedScheme | None) -> str | None:
    """Return the SHA-256 of the members' parameters, which identify a fit."""
    return sha256(scheme.forecaster.member_parameters.xinanjiang.values.tobytes()).hexdigest() if scheme else None


def _decode_level_record(metadata: Metadata, series: pd.DataFrame) -> LevelRecord:
    times = decode_times(metadata)
    return LevelRecord(
        name=metadata["name"],
        step_h=metadata["step_h"],
        times=times,
        utc_offset_h=metadata["utc_offset_h"],
        input_notes=decode_messages(metadata["reading_notes"]),
        config=decode_config(metadata["description"]),
        target=metadata["target"],
        series=series.set_axis(times).set_axis(metadata["columns"], axis=1),
        pool_columns=metadata["pool_columns"],
    )


def _encode_rule_config(config: RuleConfig) -> Metadata:
    return {
        "lead_steps": config.lead_steps,
        "limits": config.class_limits,
        "names": config.class_names,
        "rain": config.future_rain,
        "tree": config.tree,
        "max_rules": config.max_rules,
        "criterion": config.criterion,
        "language": config.language,
    }


def _decode_rule_config(metadata: Metadata) -> RuleConfig:
    return RuleConfig(
        lead_steps=metadata["lead_steps"],
        class_limits=tuple(metadata["limits"]),
        class_names=tuple(metadata["names"]),
        future_rain=metadata["rain"],
        tree=metadata["tree"],
        max_rules=metadata["max_rules"],
        criterion=metadata["criterion"],
        language=metadata["language"],
    )


def _encode_feature(feature: Feature) -> Metadata:
    return {
        "kind": feature.kind,
        "column": feature.column,
        "steps": feature.window_steps,
        "words": feature.categories,
        "decimals": feature.decimals,
        "reference": feature.reference,
    }


def _decode_feature(metadata: Metadata) -> Feature:
    return Feature(
        kind=metadata["kind"],
        column=metadata["column"],
        window_steps=metadata["steps"],
        categories=tuple(metadata["words"]),
        decimals=metadata["decimals"],
        reference=tuple((first_date, value) for first_date, value in metadata["reference"]),
    )


def _encode_condition(condition: Condition) -> list[Any]:
    return [condition.column, condition.kind, condition.value]


def _decode_rule_list(metadata: Metadata, arrays: Arrays) -> RuleList:
    return RuleList(
        form=metadata["form"],
        paths=tuple(
            tuple(Condition(column=column, kind=kind, value=value) for column, kind, value in path)
            for path in metadata["paths"]
        ),
        coefficients=arrays["rules.coefficients"],
        intercepts=arrays["rules.constants"],
        scale_slopes=arrays["rules.slopes"],
        scale_intercepts=arrays["rules.bases"],
        residuals=arrays["rules.errors"],
    )


def _encode_changes(changes: RuleChanges) -> Metadata:
    return {
        "earlier_span": [time.isoformat() for time in changes.earlier_period],
        "earlier_form": changes.earlier_form,
        "earlier_count": changes.earlier_rule_count,
        "alike": changes.matched_rules,
        "inputs_gained": [_encode_feature(feature) for feature in changes.added_features],
        "inputs_lost": [_encode_feature(feature) for feature in changes.removed_features],
        "class_changed": changes.class_change_fraction,
        "unseen_cases": changes.new_case_count,
        "unseen_crps": changes.new_case_crps,
        "unseen_persistence_crps": changes.new_case_persistence_crps,
    }


def _decode_changes(metadata: Metadata) -> RuleChanges:
    first_time, last_time = metadata["earlier_span"]
    return RuleChanges(
        earlier_period=(pd.Timestamp(first_time), pd.Timestamp(last_time)),
        earlier_form=metadata["earlier_form"],
        earlier_rule_count=metadata["earlier_count"],
        matched_rules=metadata["alike"],
        added_features=[_decode_feature(feature) for feature in metadata["inputs_gained"]],
        removed_features=[_decode_feature(feature) for feature in metadata["inputs_lost"]],
        class_change_fraction=metadata["class_changed"],
        new_case_count=metadata["unseen_cases"],
        new_case_crps=metadata["unseen_crps"],
        new_case_persistence_crps=metadata["unseen_persistence_crps"],
    )


def _validate_format_1(rules: FittedRules) -> None:
    """Test the metadata against what the arrays imply, since a format 1 rules.npz has no copy of rules.json."""
    _validate_times(rules)
    _validate_target(rules)
    _validate_model_choice(rules)
    _validate_features(rules)
    _validate_conditions(rules)


def _validate_times(rules: FittedRules) -> None:
    record = rules.record
    lead_steps = rules.config.lead_steps
    hindcast = rules.validation.hindcast
    has_same_lead = (hindcast.valid - hindcast.issued == lead_steps * record.step).all()
    validate_agreement(has_same_lead, "question.lead_steps", "validation.hindcast")
    if rules.validation.refitted:  # the record includes the validation period
        levels = record.series[record.target].reindex(hindcast.issued).to_numpy()
        times_match = (levels == hindcast.now.to_numpy()).mean() > _MIN_MATCHING_FRACTION
        validate_agreement(times_match, "record.times", "validation.hindcast")
    else:
        case_times = record.times[~np.isnan(record.level + get_future_levels(record, lead_steps))]
        calibration = rules.validation.scores.set_index("period").loc["calibration"]
        times_match = (case_times[0], case_times[-1]) == (calibration.first_issued, calibration.last_issued)
        validate_agreement(times_match, "record.times", "validation.scores")


def _validate_target(rules: FittedRules) -> None:
    record = rules.record
    config = rules.config
    validate_agreement(record.target == rules.predictor.features[0].column, "record.target", "attributes")
    lower_bound = find_lower_bound(record)
    validate_agreement(rules.predictor.lower_bound == lower_bound, "floor", "series")

    future_levels = get_future_levels(record, config.lead_steps)
    classes = config.classify(future_levels[~np.isnan(record.level + future_levels)])
    class_counts = np.bincount(classes, minlength=config.class_count)
    stored_counts = rules.rule_support.filter(like="ended_in_").sum()
    validate_agreement(np.array_equal(class_counts, stored_counts), "question.limits", "evidence")


def _validate_model_choice(rules: FittedRules) -> None:
    record = rules.record
    config = rules.config
    form = rules.predictor.rules.form
    validate_agreement(list(rules.candidates.tree[rules.candidates.chosen]) == [form], "form", "candidates")
    validate_agreement(config.tree in ("best", form), "question.tree", "form")

    kinds = {feature.kind for feature in rules.predictor.features}
    validate_agreement(rules.scheme or kinds.isdisjoint(SCHEME_FEATURE_KINDS), "with_scheme", "attributes")
    if rules.scheme:
        record.validate_same_axis(rules.scheme.record)

    # Observed future rain is a feature unless the rain is constant or has many gaps.
    rain_mm = record.series.rain_mm
    has_usable_rain = rain_mm.notna().mean() > _MIN_RAIN_COVERAGE and "sum" in kinds and rain_mm.nunique() > 1
    if "ahead" in kinds:
        validate_agreement(config.future_rain == "observed", "question.rain", "attributes")
    elif has_usable_rain:
        validate_agreement(config.future_rain == "unknown", "question.rain", "attributes")


def _validate_features(rules: FittedRules) -> None:
    """Each feature has its stored range over the record. Those of a scheme are skipped: they need a hindcast."""
    record = rules.record
    predictor = rules.predictor
    indices = [index for index, feature in enumerate(predictor.features) if feature.kind not in SCHEME_FEATURE_KINDS]
    features = [predictor.features[index] for index in indices]
    values = compute_features(features, record, range(len(record)), rules.config, None)[~np.isnan(record.level)]
    ranges = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    matches = np.isclose(ranges, predictor.training_ranges.feature_ranges[:, indices], rtol=1e-6, atol=1e-5).all(axis=0)
    validate_agreement(matches.all(), f"attributes[{indices[matches.argmin()]}]", "experience.ranges")


def _validate_conditions(rules: FittedRules) -> None:
    """The minimum and maximum values of a rule's training cases satisfy its conditions."""
    rule_ranges = rules.predictor.training_ranges.rule_ranges
    overall_ranges = np.array([rule_ranges[0].min(axis=0), rule_ranges[1].max(axis=0)])
    case_fractions = rules.rule_support.cases / rules.rule_support.cases.sum()
    for index, path in enumerate(rules.predictor.rules.paths):
        ranges = rule_ranges[:, index]
        # A rule without training cases has the range of all cases.
        has_no_cases = np.array_equal(ranges, overall_ranges) and case_fractions[index] < 0.5
        is_consistent = has_no_cases or match_conditions(path, ranges).all()
        validate_agreement(is_consistent, f"paths[{index}]", "experience.rule_ranges")
