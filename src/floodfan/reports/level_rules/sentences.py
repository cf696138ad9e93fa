"""Rules as sentences and as a tree. Thresholds and coefficients are exact, so that a rule can be applied by hand."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress, groupby
from typing import Literal

import numpy as np
import pandas as pd

from floodfan.level_rules.features import DATE_MONTH_FACTOR, Feature
from floodfan.level_rules.fitted_rules import FittedRules, compute_hit_rates
from floodfan.level_rules.readable_rules import PRINTED_PERCENTS
from floodfan.preprocessing.areal_rain import parse_gauge_name
from floodfan.reports.formatting import describe_range, join_messages
from floodfan.trees.structure import Condition, simplify_conditions
from floodfan.utils.formatting import MISSING_VALUE, format_flow
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles

_UNITS_BY_SUFFIX = {"_m": "m", "_mm": "mm", "_m3s": "m³/s", "_m3": "m³", "_c": "°C"}
_UNITS_BY_FEATURE_KIND = {"scheme_flow": "m³/s", "scheme_rise": "m³/s", "wetness": "%"}
_TRANSLATED_COLUMNS = "level_m", "flow_m3s", "rain_mm", "pet_mm", "temp_c"
_RESOLVED_PROBABILITY = 0.01  # the members resolve nothing closer to 0 or 1
_MAX_DURATION_IN_HOURS = 240
_LARGE_VOLUME_M3 = 1e8  # from which Chinese counts in 亿
_VOLUME_DIGITS = 5  # of a storage that is not exact
_EXACT_DIGITS = 12  # removes floating-point noise
_OPERATOR_SYMBOLS = {">": ">", "<=": "≤"}
_REFERENCE_KINDS = "above_norm", "above_limit", "norm_rise"


class RuleFormatter:
    """Builds the messages that describe `fitted` rules. A rule, feature or class is given by its index, from 0."""

    def __init__(self, fitted: FittedRules) -> None:
        self._fitted = fitted
        self._rules = fitted.predictor.rules
        self._features = fitted.predictor.features
        self._roles_by_column = {column: role for role, column in fitted.record.pool_columns.items()}
        self._is_readable = self._rules.form == "readable"
        self.target_name = self._describe_column(fitted.record.target)
        self.has_standard_target = fitted.record.target in _TRANSLATED_COLUMNS or (
            fitted.record.target in self._roles_by_column and fitted.record.target.isascii()
        )
        self.target_unit = _get_column_unit(fitted.record.target)

    def format_sentences(self) -> list[str]:
        """Return the text of every rule, in the language that `apply_rule_language` selects."""
        return [str(self.apply_rule_language(self.describe_rule(rule))) for rule in range(len(self._rules))]

    def apply_rule_language(self, message: Message | str) -> Message | str:
        """Return `message` rendered in Chinese if that is the rules' language, and otherwise unchanged."""
        is_chinese = self._fitted.config.language == "zh"
        return message.render("zh") if is_chinese and isinstance(message, Message) else message

    def describe_rule(self, rule: int, *, with_support: bool = True) -> Message:
        return Message(
            "level_rules.rule",
            premise=self.describe_premise(rule),
            conclusion=self.describe_conclusion(rule),
            support=self.describe_support(rule) if with_support else "",
        )

    def describe_premise(self, rule: int) -> Message:
        path = self._rules.paths[rule]
        is_alternative = rule > 0 and self._rules.is_ordered
        if not path:
            return Message("level_rules.premise_else" if is_alternative else "level_rules.premise_always")
        if self._is_readable:
            code = "level_rules.short_premise_else_if" if is_alternative else "level_rules.short_premise_if"
            return Message(code, conditions=self.describe_conditions(path))
        conditions = Message("level_rules.with_article", phrase=self.describe_conditions(path))
        code = "level_rules.premise_else_if" if is_alternative else "level_rules.premise_if"
        return Message(code, conditions=conditions)

    def describe_conclusion(self, rule: int) -> Message:
        rules = self._rules
        if not rules.predicts_change:
            return Message(
                "level_rules.conclusion_class",
                target=self.target_name,
                lead_time=_describe_duration(self._fitted.lead_h),
                probabilities=self._describe_class_probabilities(rule),
            )
        if self._is_readable:
            return self._describe_readable_conclusion(rule)
        low, high = compute_sorted_quantiles(rules.residuals[rule], (10, 90))
        formula = self._describe_formula(rules.intercepts[rule], rules.coefficients[rule])
        is_scaled = rules.scale_slopes[rule].any()
        return Message(
            "level_rules.conclusion_scaled_change" if is_scaled else "level_rules.conclusion_change",
            target=self.target_name,
            window=_describe_duration(self._fitted.lead_h, "window"),
            formula=self.append_unit(formula),
            low=self.format_change(low),
            high=self.append_unit(self.format_change(high)),
            scale=self._describe_formula(rules.scale_intercepts[rule], rules.scale_slopes[rule]),
        )

    def describe_support(self, rule: int) -> Message:
        support = self._fitted.rule_support.iloc[rule]
        if not self._is_readable:
            return Message("level_rules.support", case_count=support.cases, flood_count=support.floods)
        hits = self.hit_rates.iloc[rule]
        return Message(
            "level_rules.support_with_hit_rate" if hits.validation_cases else "level_rules.support_untested",
            case_count=support.cases,
            flood_count=support.floods,
            hit_rate=hits.hit_rate,
            validation_count=int(hits.validation_cases),
        )

    @cached_property
    def hit_rates(self) -> pd.DataFrame:
        return compute_hit_rates(self._fitted)

    def describe_conditions(self, path: Iterable[Condition]) -> Message:
        """Return the conjunction of the conditions in `path`, without a leading article."""
        bounds_by_feature = groupby(simplify_conditions(path), key=lambda condition: condition.column)
        clauses = [self._describe_bounds(index, list(bounds)) for index, bounds in bounds_by_feature]
        code = "level_rules.short_conjunction" if self._is_readable else "level_rules.conjunction"
        return join_messages(code, clauses) if clauses else Message("level_rules.otherwise")

    def describe_feature(self, feature: Feature | int) -> Message:
        if not isinstance(feature, Feature):
            feature = self._features[feature]
        duration_h = feature.window_steps * self._fitted.record.step_h
        has_short_name = self._is_readable and feature.window_steps > 0
        if has_short_name:
            duration = _describe_duration(duration_h, "span")
        else:
            duration = _describe_duration(duration_h, "duration" if feature.kind == "scheme_flow" else "window")
        base = feature.reference[0][1] if feature.kind == "above_base" else 0
        if feature.kind == "above_base" and base == 0:
            return self.target_name
        return Message(
            f"level_rules.short_feature_{feature.kind}" if has_short_name else f"level_rules.feature_{feature.kind}",
            column=self._describe_column(feature.column),
            duration=duration,
            sign="+" if base < 0 else "−",
            base=_describe_quantity(abs(base), _get_feature_unit(feature)),
        )

    def list_references(self) -> list[tuple[Message, list[tuple[Message | str, Message | str]]]]:
        """Return the name of each table that a rule reads, with its values, each after the date from which it holds."""
        date_index = [feature.kind for feature in self._features].index("date")
        return [
            (
                Message(
                    f"level_rules.reference_{feature.kind}",
                    target=self.target_name,
                    duration=_describe_duration(self._fitted.lead_h, "span"),
                ),
                [
                    (self.describe_feature_value(date_index, first_date), self.describe_exact_level(value))
                    for first_date, value in feature.reference
                ],
            )
            for feature in compress(self._features, self._rules.used_feature_mask)
            if feature.kind in _REFERENCE_KINDS
        ]

    def describe_feature_value(self, index: int, value: float) -> Message | str:
        """Return `value` of the feature `index`, with its unit."""
        feature = self._features[index]
        if np.isnan(value):
            return MISSING_VALUE
        if feature.kind == "date":
            month, day = divmod(int(value), DATE_MONTH_FACTOR)
            return Message("level_rules.day_of_year", day=day, month=Message(f"level_rules.month_{month}"))
        if feature.kind == "word":
            return f"{'=' if value else '≠'} {feature.categories[0]}"
        return _describe_quantity(round(value, feature.decimals + 2), _get_feature_unit(feature))

    def describe_class(self, index: int) -> Message:
        """Return the range of a class, with its name if it has one."""
        config = self._fitted.config
        limits = [self.describe_exact_level(limit) for limit in config.class_limits]
        if index == 0:
            class_range = Message("level_rules.class_below", high=limits[0])
        elif index == len(limits):
            class_range = Message("level_rules.class_at_or_above", low=limits[-1])
        else:
            class_range = Message("level_rules.class_between", low=limits[index - 1], high=limits[index])
        if not config.class_names:
            return class_range
        return Message("level_rules.class_named", range=class_range, name=config.class_names[index])

    def describe_exceedance(self, index: int) -> Message:
        """Return the range from the lower limit of a class upward, with the class's name if it has one."""
        config = self._fitted.config
        level_range = Message(
            "level_rules.class_at_or_above", low=self.describe_exact_level(config.class_limits[index - 1])
        )
        if not config.class_names:
            return level_range
        return Message("level_rules.class_named", range=level_range, name=config.class_names[index])

    def describe_observation(self, column: str, value: float) -> tuple[Message, Message | str]:
        """Return the name of `column`, and its `value` with its unit."""
        if column == self._fitted.record.target:
            return self.target_name, self.describe_level(value)
        return self._describe_column(column), _describe_quantity(value, _get_column_unit(column))

    def describe_exact_level(self, value: float) -> Message | str:
        """Return a `value` of the target with all its digits, and its unit."""
        return _describe_quantity(value, self.target_unit)

    def describe_level(self, value: float) -> Message | str:
        """Return a `value` of the target, rounded to the resolution of the record, with its unit."""
        if self.target_unit == "m³":
            return self.describe_exact_level(float(f"{value:.{_VOLUME_DIGITS}g}"))
        return self.append_unit(self.format_level(value))

    def describe_error(self, value: float) -> Message | str:
        """Return a mean error of the target, to three significant digits, with its unit."""
        return self.describe_exact_level(float(f"{value:.3g}"))

    def describe_level_range(self, low: float, high: float) -> Message:
        """Return a range of the target that follows a value with its unit, so only a storage repeats the unit."""
        describe_bound = self.describe_level if self.target_unit == "m³" else self.format_level
        return describe_range(describe_bound(low), describe_bound(high))

    def append_unit(self, value: Message | str) -> Message | str:
        """Return a formatted `value` of the target, followed by its unit if it has one."""
        return _append_unit(value, self.target_unit)

    def format_level(self, value: float) -> str:
        """Return a `value` of the target, rounded to the resolution of the record, without its unit."""
        if self.target_unit == "m³/s":
            return format_flow(value)
        return MISSING_VALUE if np.isnan(value) else f"{value:.{max(self._features[0].decimals - 1, 2)}f}"

    def format_change(self, value: float) -> str:
        """Return a change of the target, signed and without its unit. A level has at least millimetre resolution."""
        decimals = max(self._features[0].decimals, 3 if self.target_unit == "m" else 0)
        return f"{round(value, decimals):+z.{decimals}f}"

    def _describe_bounds(self, index: int, bounds: list[Condition]) -> Message:
        feature = self._features[index]
        name = self.describe_feature(index)
        if self._is_readable and feature.kind == "date":
            months = {bound.kind: int(bound.value) // DATE_MONTH_FACTOR for bound in bounds}
            first, last = (
                Message(f"level_rules.month_{month}") for month in (months.get(">", 0) + 1, months.get("<=", 12))
            )
            return Message(
                "level_rules.month_is" if first == last else "level_rules.month_between", first=first, last=last
            )
        if self._is_readable and feature.is_numeric:
            unit = _get_feature_unit(feature)
            comparisons = (
                Message(
                    "level_rules.comparison",
                    feature=name,
                    operator=_OPERATOR_SYMBOLS[bound.kind],
                    value=_describe_quantity(bound.value, unit, is_signed=bound.value < 0),
                )
                for bound in bounds
            )
            return join_messages("level_rules.short_conjunction", comparisons)
        values = {bound.kind: self.describe_feature_value(index, bound.value) for bound in bounds}
        if feature.kind == "word":
            if ">" in values:
                return Message("level_rules.category_is", feature=name, category=feature.categories[0])
            if len(feature.categories) == 2:
                return Message("level_rules.category_is", feature=name, category=feature.categories[1])
            return Message("level_rules.category_is_not", feature=name, category=feature.categories[0])
        prefix = "level_rules.date_" if feature.kind == "date" else "level_rules.number_"
        relation = "between" if len(values) > 1 else "above" if ">" in values else "at_most"
        return Message(prefix + relation, feature=name, low=values.get(">"), high=values.get("<="))

    def _describe_column(self, column: str) -> Message:
        role = self._roles_by_column.get(column)
        if role and _get_column_unit(column):  # otherwise only the header states the unit
            return Message(f"level_rules.variable_{role}")
        if column in _TRANSLATED_COLUMNS:
            return Message(f"level_rules.variable_{column}")
        if self._is_readable and (gauge := parse_gauge_name(column)):
            return Message("level_rules.variable_gauge_rain", gauge=gauge)
        return Message("level_rules.quoted_column", column=column)

    def _describe_readable_conclusion(self, rule: int) -> Message:
        rules = self._rules
        low, high = compute_sorted_quantiles(rules.residuals[rule], PRINTED_PERCENTS)
        errors: Message = Message(
            "level_rules.error_range",
            low=_describe_quantity(low, "" if self.target_unit != "m³" else "m³", is_signed=True),
            high=_describe_quantity(high, self.target_unit, is_signed=True),
        )
        for index in np.flatnonzero(rules.scale_slopes[rule]).tolist():
            amount = _describe_quantity(1 / rules.scale_slopes[rule, index], _get_feature_unit(self._features[index]))
            errors = Message(
                "level_rules.scaled_error_range", errors=errors, feature=self.describe_feature(index), amount=amount
            )
        return Message(
            "level_rules.short_conclusion",
            target=self.target_name,
            lead_time=_describe_duration(self._fitted.lead_h),
            formula=self._describe_readable_formula(rules.intercepts[rule], rules.coefficients[rule]),
            errors=errors,
        )

    def _describe_readable_formula(self, intercept: float, coefficients: np.ndarray) -> Message | str:
        """Return the terms, the positive ones first, and then the constant unless it is 0."""
        terms = [
            (coefficients[index] < 0, self._describe_term(index, abs(coefficients[index])))
            for index in np.flatnonzero(coefficients).tolist()
        ]
        if not terms:
            return _describe_quantity(intercept, self.target_unit, is_signed=True)
        if intercept:
            terms.append((intercept < 0, self.describe_exact_level(abs(intercept))))
        (is_negative, formula), *other_terms = sorted(terms, key=lambda term: term[0])
        if is_negative:
            formula = Message("level_rules.negated_term", term=formula)
        for is_negative, term in other_terms:
            formula = Message("level_rules.term_sum", previous=formula, sign="−" if is_negative else "+", term=term)
        return formula

    def _describe_term(self, index: int, coefficient: float) -> Message | str:
        """A feature in another unit than the target's is counted in a power of ten that suits its range."""
        unit = _get_feature_unit(self._features[index])
        feature = self.describe_feature(index)
        if unit == self.target_unit:
            factor = _format_readable(coefficient)
            return feature if coefficient == 1 else Message("level_rules.term_multiple", factor=factor, feature=feature)
        value_range = np.ptp(self._fitted.predictor.training_ranges.feature_ranges[:, index])
        amount = 10.0 ** math.floor(math.log10(value_range / 4))
        return Message(
            "level_rules.term_rate",
            change=self.describe_exact_level(coefficient * amount),
            amount=_describe_quantity(amount, unit),
            feature=feature,
        )

    def _describe_formula(self, intercept: float, coefficients: np.ndarray) -> Message | str:
        if not coefficients.any():
            return f"+{_format_exact(intercept)}" if intercept > 0 else _format_exact(intercept)
        formula: Message | str = _format_exact(intercept)
        for index in np.flatnonzero(coefficients).tolist():
            variable = self.describe_feature(index)
            if unit := _get_feature_unit(self._features[index]):
                variable = Message("level_rules.formula_variable", feature=variable, unit=unit)
            formula = Message(
                "level_rules.formula_sum",
                previous=formula,
                sign="-" if coefficients[index] < 0 else "+",
                coefficient=_format_exact(abs(coefficients[index])),
                variable=variable,
            )
        return Message("level_rules.formula_group", formula=formula)

    def _describe_class_probabilities(self, rule: int) -> Message:
        probabilities = self._fitted.config.compute_class_probabilities(self._rules.residuals[[rule]])[0]
        alternatives = []
        for index in np.argsort(-probabilities, kind="stable").tolist():
            probability = probabilities[index]
            if probability > 1 - _RESOLVED_PROBABILITY:
                alternatives.append(Message("level_rules.class_almost_certain", range=self.describe_class(index)))
            elif probability >= _RESOLVED_PROBABILITY:
                alternatives.append(
                    Message("level_rules.class_probability", range=self.describe_class(index), probability=probability)
                )
        return join_messages("level_rules.disjunction", alternatives)


@dataclass
class OutlineNode:
    """A node of the tree that a page draws."""

    label: Message | None = None  # its conditions; the root has none
    rule_number: int = 0  # from 1 at a leaf, and 0 elsewhere
    children: dict[tuple[Condition, ...], OutlineNode] = field(default_factory=dict)


def build_outline(fitted: FittedRules) -> OutlineNode:
    """Return the root of the rules' tree. A rule set is not a tree, so each of its rules is a child of the root."""
    rules = fitted.predictor.rules
    formatter = RuleFormatter(fitted)
    root = OutlineNode()
    for rule_number, path in enumerate(rules.paths, 1):
        edges = [path] if rules.is_ordered or not path else [(condition,) for condition in path]
        node = root
        for conditions in edges:
            node = node.children.setdefault(conditions, OutlineNode(formatter.describe_conditions(conditions)))
        node.rule_number = rule_number
    return root


def describe_form(form: str) -> Message:
    """Return the name of a `RuleList.form`."""
    return Message(f"level_rules.form_{form}")


def _describe_duration(hours: float, style: Literal["duration", "window", "span"] = "duration") -> Message:
    """A window follows "last" or "next", where English omits a count of 1. A span precedes a noun, as in "3-day rain".

    The catalogue format `duration` is not used, because the text of rules.csv counts whole days in Chinese too.
    """
    prefix = f"level_rules.{style}_"
    if hours > _MAX_DURATION_IN_HOURS or (hours >= 24 and hours % 24 == 0):
        return Message(prefix + "days", count=round(hours / 24, 1))
    if hours >= 1:
        return Message(prefix + "hours", count=round(hours, 1))
    return Message(prefix + "minutes", count=round(hours * 60, 1))


def _describe_quantity(value: float, unit: str, *, is_signed: bool = False) -> Message | str:
    """Return the exact `value` with its unit. A volume is in millions of m³, or in Chinese in 万 or 亿."""
    format_number = partial(_format_readable, is_signed=is_signed)
    if unit != "m³":
        return _append_unit(format_number(value), unit)
    is_large = abs(value) >= _LARGE_VOLUME_M3
    return Message(
        "level_rules.large_volume" if is_large else "level_rules.volume",
        millions=format_number(value / 1e6),
        myriads=format_number(value / (1e8 if is_large else 1e4)),
    )


def _format_readable(number: float, *, is_signed: bool = False) -> str:
    text = _format_exact(float(f"{number:.{_EXACT_DIGITS}g}"))
    return ("+" + text if number > 0 else text.replace("-", "−")) if is_signed else text


def _append_unit(value: Message | str, unit: str) -> Message | str:
    return Message("level_rules.quantity", value=value, unit=unit) if unit else value


def _get_feature_unit(feature: Feature) -> str:
    return _UNITS_BY_FEATURE_KIND.get(feature.kind) or _get_column_unit(feature.column)


def _get_column_unit(column: str) -> str:
    return next((unit for suffix, unit in _UNITS_BY_SUFFIX.items() if column.endswith(suffix)), "")


def _format_exact(number: float) -> str:
    return np.format_float_positional(number + 0.0, trim="-")
