"""Rules of any form, with their residual distributions.

The first rule that matches a case gives its members: current level + linear formula + scale × residuals. Rules on the
class have no current level, formula or scale in that sum, so their "residuals" are levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from floodfan.level_rules.cases import EXACT_DECIMALS, Cases
from floodfan.level_rules.spread import MEMBER_COUNT, HighWater, estimate_residuals
from floodfan.trees.structure import Condition, find_first_match, match_conditions, simplify_conditions

type RulePath = tuple[Condition, ...]

IMPUTATION_COUNT = 20  # divides MEMBER_COUNT: each imputation of missing features gives an equal part of the members
_CHANGE_FORMS = "readable", "model", "rise"
_ORDERED_FORMS = "readable", "class_rules"
_COEFFICIENT_DIGITS = 3
_SCALE_SLOPE_DIGITS = 2
_PAIRING_SEED = 0

_SCALE_FRACTIONS = np.array([0.25, 0.5, 0.7, 0.85, 0.95])  # of the mean scale, that a feature may account for
_MAX_SCALE_CASE_COUNT = 1000
_MIN_LOG_LIKELIHOOD_GAIN = 5


@dataclass(frozen=True, eq=False)
class RuleList:
    form: str  # "readable", or one of TREE_FORMS
    paths: tuple[RulePath, ...]  # each rule's conditions; for a tree, from the root down
    coefficients: np.ndarray  # (rule, feature)
    intercepts: np.ndarray  # (rule,)
    scale_slopes: np.ndarray  # (rule, feature)
    scale_intercepts: np.ndarray  # (rule,)
    residuals: np.ndarray  # (rule, member): equally likely, and sorted

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def predicts_change(self) -> bool:
        """If not, the forecast depends on the current level only through the conditions."""
        return self.form in _CHANGE_FORMS

    @property
    def is_ordered(self) -> bool:
        """If not, the rules are the leaves of a tree, and exactly one matches each case."""
        return self.form in _ORDERED_FORMS

    @property
    def condition_counts(self) -> np.ndarray:
        """(rule,): the comparisons in the printed premise. A range with two bounds counts as two."""
        return np.array([len(simplify_conditions(path)) for path in self.paths])

    @property
    def term_counts(self) -> np.ndarray:
        """(rule,): the distinct features in the outcome, those of its scale included."""
        return ((self.coefficients != 0) | (self.scale_slopes != 0)).sum(axis=1)

    @property
    def used_feature_mask(self) -> np.ndarray:
        """(feature,): whether any rule has the feature in a condition, its formula or its scale."""
        condition_columns = [condition.column for path in self.paths for condition in path]
        is_in_condition = np.isin(np.arange(self.coefficients.shape[1]), condition_columns)
        return self.coefficients.any(axis=0) | self.scale_slopes.any(axis=0) | is_in_condition

    def count_missing_features(self, feature_values: np.ndarray) -> np.ndarray:
        """Return how many of the features in use are NaN, for each case of `feature_values` (case, feature)."""
        return np.isnan(feature_values[:, self.used_feature_mask]).sum(axis=1)

    def evaluate(
        self, feature_values: np.ndarray, current_levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the index of the rule that fires, and the location and the scale of its residuals, for each case.

        `feature_values` is (case, feature), and `current_levels` (case,).
        """
        rule_indices = find_first_match(self.paths, feature_values)
        formula_terms = _sum_terms(self.coefficients, rule_indices, feature_values)
        locations = self.predicts_change * current_levels + self.intercepts[rule_indices] + formula_terms
        scales = self.scale_intercepts[rule_indices] + np.maximum(
            _sum_terms(self.scale_slopes, rule_indices, feature_values), 0
        )
        return rule_indices, locations, scales


def build_rule_list(
    form: str,
    paths: Sequence[RulePath],
    cases: Cases,
    *,
    high_water: HighWater,
    cases_per_lead: float,
    scale_feature_mask: np.ndarray,
    coefficients: np.ndarray | None = None,
) -> RuleList:
    """Round the formulas as they will be printed, and then estimate each rule's residuals from its `cases`.

    cases_per_lead: the number of cases in one lead time, which count as one independent case.
    scale_feature_mask: (feature,), the features that may scale the residuals.
    coefficients: (rule, feature); zero by default.
    """
    rule_indices = find_first_match(paths, cases.feature_values)
    if coefficients is None:
        coefficients = np.zeros((len(paths), cases.feature_values.shape[1]))
    coefficients = _round_significant(coefficients, _COEFFICIENT_DIGITS)
    if form in _CHANGE_FORMS:
        return _build_change_rules(
            form, paths, cases, rule_indices, coefficients, scale_feature_mask, high_water, cases_per_lead
        )
    pooled_changes = _select_stratified_quantiles(cases.changes, MEMBER_COUNT)
    levels = [
        _estimate_class_levels(path, cases, np.flatnonzero(rule_indices == rule), pooled_changes, cases_per_lead)
        for rule, path in enumerate(paths)
    ]
    return RuleList(
        form,
        tuple(paths),
        coefficients,
        intercepts=np.zeros(len(paths)),
        scale_slopes=np.zeros_like(coefficients),
        scale_intercepts=np.ones(len(paths)),
        residuals=np.array(levels),
    )


def _build_change_rules(
    form: str,
    paths: Sequence[RulePath],
    cases: Cases,
    rule_indices: np.ndarray,
    coefficients: np.ndarray,
    scale_feature_mask: np.ndarray,
    high_water: HighWater,
    cases_per_lead: float,
) -> RuleList:
    """Fit each rule's intercept and scale to the errors of its formula. Its residuals are the standardised errors."""
    rows_by_rule = [np.flatnonzero(rule_indices == rule) for rule in range(len(paths))]
    changes = cases.changes
    errors = changes - _sum_terms(coefficients, rule_indices, cases.feature_values)
    intercept_decimals = _COEFFICIENT_DIGITS - 1 - int(np.floor(np.log10(abs(changes).mean() or 1)))
    intercepts = np.zeros(len(paths))
    scale_intercepts = np.ones(len(paths))
    scale_slopes = np.zeros_like(coefficients)
    for rule, rows in enumerate(rows_by_rule):
        intercepts[rule] = np.median(errors[rows]).round(intercept_decimals)
        required_index = high_water.find_required_scale_index(cases.current_levels[rows])
        scale_intercepts[rule], scale_slopes[rule] = _fit_residual_scale(
            cases.feature_values[rows], errors[rows] - intercepts[rule], scale_feature_mask, required_index
        )
    scale_slopes = _round_significant(scale_slopes, _SCALE_SLOPE_DIGITS)
    scales = scale_intercepts[rule_indices] + _sum_terms(scale_slopes, rule_indices, cases.feature_values)
    standardized_errors = (errors - intercepts[rule_indices]) / scales
    residuals = estimate_residuals(standardized_errors, rule_indices, cases, high_water, cases_per_lead)
    return RuleList(form, tuple(paths), coefficients, intercepts, scale_slopes, scale_intercepts, residuals)


def _estimate_class_levels(
    path: RulePath, cases: Cases, rows: np.ndarray, pooled_changes: np.ndarray, cases_per_lead: float
) -> np.ndarray:
    """Return the future levels (member,) of a rule on the class, which fires for `rows` of `cases`.

    Its prior is its own current levels, each plus an independent one of `pooled_changes`, those of all cases.
    """
    prior_changes = _select_prior_members(pooled_changes, len(rows) / cases_per_lead)
    current_levels = cases.current_levels[rows if len(rows) else match_conditions(path, cases.feature_values)]
    prior_levels = _select_stratified_quantiles(current_levels, len(prior_changes))
    prior_members = prior_changes + np.random.default_rng(_PAIRING_SEED).permutation(prior_levels)
    return _mix_members(cases.future_levels[rows], prior_members)


def _select_prior_members(pooled_members: np.ndarray, independent_case_count: float) -> np.ndarray:
    """Shrink a rule with few cases: the prior has the weight of one independent case, so 1 / (n + 1) of the members."""
    return _select_stratified_quantiles(pooled_members, round(MEMBER_COUNT / (independent_case_count + 1)))


def _mix_members(case_values: np.ndarray, prior_members: np.ndarray) -> np.ndarray:
    """Return `MEMBER_COUNT` sorted members: `prior_members`, and quantiles of `case_values` for the rest."""
    case_members = _select_stratified_quantiles(case_values, MEMBER_COUNT - len(prior_members))
    return np.sort(np.r_[case_members, prior_members]).round(EXACT_DECIMALS)


def _fit_residual_scale(
    feature_values: np.ndarray, residuals: np.ndarray, feature_mask: np.ndarray, required_index: int | None
) -> tuple[float, np.ndarray]:
    """Return the intercept and the slopes (feature,) of a scale with mean 1. At most one slope is nonzero.

    It maximises the Laplace likelihood of `residuals`, over the non-negative features in `feature_mask`. With a
    constant scale, a rule's interval would be far too narrow in its largest floods. The feature at `required_index` is
    used whatever it gains.
    """
    slopes = np.zeros(feature_values.shape[1])
    stride = len(feature_values) // _MAX_SCALE_CASE_COUNT + 1
    feature_values = feature_values[::stride]
    magnitudes = abs(residuals[::stride])
    if required_index is not None:
        feature_mask = np.arange(len(slopes)) == required_index
    columns = np.flatnonzero(feature_mask & feature_values.any(axis=0))
    if not (len(columns) and magnitudes.any()):
        return 1.0, slopes
    means = feature_values[:, columns].mean(axis=0)
    scales = 1 + _SCALE_FRACTIONS[:, None, None] * (feature_values[:, columns] / means - 1)  # (fraction, case, column)
    gains = -np.log(scales).sum(axis=1) - len(magnitudes) * np.log(magnitudes @ (1 / scales) / magnitudes.sum())
    fraction_index, column_index = np.unravel_index(gains.argmax(), gains.shape)
    if required_index is None and gains[fraction_index, column_index] < _MIN_LOG_LIKELIHOOD_GAIN:
        return 1.0, slopes
    slopes[columns[column_index]] = _SCALE_FRACTIONS[fraction_index] / means[column_index]
    return round(1 - float(_SCALE_FRACTIONS[fraction_index]), 2), slopes


def _sum_terms(weights: np.ndarray, rule_indices: np.ndarray, feature_values: np.ndarray) -> np.ndarray:
    """Return each case's features, weighted by its row of `weights`. A feature with no weight may be NaN."""
    columns = np.flatnonzero(weights.any(axis=0))
    return sum(
        (weights[rule_indices, column] * feature_values[:, column] for column in columns), np.zeros(len(feature_values))
    )


def _select_stratified_quantiles(values: np.ndarray, count: int) -> np.ndarray:
    """Return the order statistics of `values` at the midpoints of `count` equal strata."""
    return np.sort(values)[((np.arange(count) + 0.5) * len(values) / max(count, 1)).astype(int)]


def _round_significant(values: np.ndarray, digits: int) -> np.ndarray:
    rounded = np.zeros_like(values)
    rounded[values != 0] = [float(f"{value:.{digits}g}") for value in values[values != 0]]
    return rounded
