"""The learner of readable rules: a small tree with two-feature outcomes, as an ordered list in round numbers.

In an ordered list, the second branch of a split needs no condition. So with the smaller branch first, a tree of n
leaves has at most log2(n) conditions in a rule, whatever its depth.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from floodfan.level_rules.cases import Cases
from floodfan.level_rules.features import DATE_MONTH_FACTOR, Feature
from floodfan.level_rules.outcomes import Outcome, OutcomeFitter, compute_weights
from floodfan.level_rules.round_numbers import find_roundest, round_coefficient
from floodfan.level_rules.rule_list import RuleList, RulePath
from floodfan.level_rules.spread import MEMBER_COUNT, HighWater, estimate_residuals
from floodfan.trees.structure import Condition, find_first_match, simplify_conditions
from floodfan.verification.scores import compute_sorted_quantiles

type Splits = Mapping[RulePath, Condition]  # each internal node's ">" condition, by its path from the root

MAX_CONDITION_COUNT = 3
PRINTED_PERCENTS = 5, 95

# In independent cases.
_MIN_LEAF_SIZE = 90
_SMOOTHING_WEIGHT = 100
_HIGH_WATER_SMOOTHING_WEIGHT = 10  # the root's formula is that of low water, and its bias would grow with the level
_SPLIT_PENALTY = 6  # times their mean cost

# A threshold is the roundest number between two successive quantiles.
_QUANTILE_EDGES = np.r_[
    0.0025, 0.0075, 0.015, 0.035, 0.075, np.arange(0.15, 0.9, 0.1), 0.925, 0.965, 0.985, 0.9925, 0.9975
]
_MAX_SEARCH_CASE_COUNT = 30_000
_SCREENING_EXTRA_TERM_COUNT = 2
_SCREENING_GAIN_FACTOR = 0.7  # of the weighted squared error that is removed, to the absolute error
_SCREENING_RIDGE = 1e-3
_SHORTLIST_LENGTH = 3
_CHUNK_SIZE = 2000  # cases

# The largest change that rounding may make.
_TERM_TOLERANCE = 0.1  # to a term's typical variation, of the mean absolute error
_MAX_COEFFICIENT_TOLERANCE = 0.15  # of the coefficient
_BOUND_TOLERANCE = 0.08  # of a bound of the interval
_SCALE_TOLERANCE = 0.25  # of the value at which the scale is 2


class _Split(NamedTuple):
    condition: Condition
    children: tuple[_Node, _Node]  # where the condition holds, and where it does not
    gain: float


@dataclass(eq=False)
class _Node:
    path: RulePath
    rows: np.ndarray
    outcome: Outcome
    split: _Split | None = None

    def list_rules(self) -> list[tuple[RulePath, _Node]]:
        """Return the leaves in the order of the list, each with the conditions that it needs in that order."""
        if self.split is None:
            return [((), self)]
        branches = [(child.path[-1], child.list_rules()) for child in self.split.children]
        (condition, first_rules), (_, later_rules) = sorted(branches, key=lambda branch: len(branch[1]))
        return [*(((condition, *path), leaf) for path, leaf in first_rules), *later_rules]

    def iter_splits(self) -> Iterator[tuple[RulePath, Condition]]:
        if self.split:
            yield self.path, self.split.condition
            for child in self.split.children:
                yield from child.iter_splits()


def learn_readable_rules(
    features: tuple[Feature, ...],
    cases: Cases,
    high_water: HighWater,
    *,
    max_rules: int,
    correlated_case_count: float,
    splits: Splits | None = None,
) -> tuple[RuleList, Splits]:
    """Return at most `max_rules` rules for the change, and the splits of their tree.

    correlated_case_count: the number of cases that count as one independent case.
    splits: those of an earlier fit with the same `features`. The rules then have its conditions, and new outcomes.
    """
    stride = math.ceil(len(cases.rows) / _MAX_SEARCH_CASE_COUNT)
    search = _TreeSearch(
        features, cases.select(slice(None, None, stride)), high_water, max(correlated_case_count / stride, 1)
    )
    root = search.grow_tree(max_rules) if splits is None else search.refit_tree(splits)
    rules = root.list_rules()
    paths = tuple(simplify_conditions(path) for path, _ in rules)
    rule_list = _round_rules(paths, [leaf.outcome for _, leaf in rules], cases, high_water, correlated_case_count)
    return rule_list, dict(root.iter_splits())


class _TreeSearch:
    def __init__(
        self, features: tuple[Feature, ...], cases: Cases, high_water: HighWater, correlated_case_count: float
    ) -> None:
        self._features = features
        self._values = np.ascontiguousarray(cases.feature_values.T)
        self._changes = cases.changes
        self._high_water = high_water
        self._correlated_case_count = correlated_case_count
        self._min_leaf_size = min(_MIN_LEAF_SIZE * correlated_case_count, len(cases.rows) / 10)
        self._term_mask = np.array([feature.is_numeric and not feature.has_datum for feature in features])
        self._scale_mask = self._term_mask & (self._values.min(axis=1) >= 0)

    def grow_tree(self, max_leaves: int) -> _Node:
        """Grow best-first, while a split gains more than its penalty."""
        conditions = self._list_conditions()
        matches = np.stack([condition.evaluate(self._values[condition.column]) for condition in conditions], axis=1)
        root = self._fit_root()
        if (split_level := self._high_water.split_level) is not None:
            root.split = self._fit_split(root, Condition(0, ">", split_level))
        leaves = list(root.split.children) if root.split else [root]
        best_splits: dict[_Node, _Split] = {}
        for _ in range(max_leaves - len(leaves)):
            for leaf in leaves:
                splits = [self._fit_split(leaf, condition) for condition in self._shortlist(leaf, conditions, matches)]
                if splits:
                    best_splits[leaf] = max(splits, key=lambda split: split.gain)
            leaves = []
            leaf = max(best_splits, key=lambda leaf: best_splits[leaf].gain, default=root)
            if leaf not in best_splits or best_splits[leaf].gain <= 0:
                break
            leaf.split = best_splits.pop(leaf)
            if all(len(simplify_conditions(path)) <= MAX_CONDITION_COUNT for path, _ in root.list_rules()):
                leaves = list(leaf.split.children)
            else:
                leaf.split = None
        return root

    def refit_tree(self, splits: Splits) -> _Node:
        root = self._fit_root()
        nodes = [root]
        while nodes:
            node = nodes.pop()
            if node.path in splits:
                node.split = self._fit_split(node, splits[node.path])
                nodes += node.split.children
        return root

    def _list_conditions(self) -> list[Condition]:
        conditions = []
        for index, feature in enumerate(self._features):
            if feature.kind == "date":
                thresholds = [DATE_MONTH_FACTOR * month + 31.0 for month in range(1, 12)]
            elif feature.kind == "word":
                thresholds = [0.0]
            elif feature.kind in ("above_base", "norm_rise"):  # the target and the date say the same more directly
                thresholds = []
            else:
                edges = np.unique(np.quantile(self._values[index], _QUANTILE_EDGES, method="lower")).tolist()
                thresholds = [find_roundest(low, high) for low, high in pairwise(edges)]
            conditions += [Condition(index, ">", threshold) for threshold in thresholds]
        return conditions

    def _fit_root(self) -> _Node:
        errors = self._changes - np.median(self._changes)
        rows = np.arange(len(errors))
        return _Node((), rows, self._fit_outcome(rows, self._changes, compute_weights(errors, np.ones(len(rows)))))

    def _fit_split(self, parent: _Node, condition: Condition) -> _Split:
        is_high_water_split = not parent.path and condition.column == 0 and self._high_water.split_level is not None
        smoothing_weight = _HIGH_WATER_SMOOTHING_WEIGHT if is_high_water_split else _SMOOTHING_WEIGHT

        def fit_child(mask: np.ndarray, edge: Condition) -> _Node:
            rows = parent.rows[mask]
            errors = parent.outcome.errors[mask]
            parent_fraction = smoothing_weight / (smoothing_weight + len(rows) / self._correlated_case_count)
            targets = self._changes[rows] - parent_fraction * errors
            weights = compute_weights(errors, parent.outcome.scales[mask])
            return _Node((*parent.path, edge), rows, self._fit_outcome(rows, targets, weights))

        matches = condition.evaluate(self._values[condition.column, parent.rows])
        children = fit_child(matches, condition), fit_child(~matches, condition._replace(kind="<="))
        penalty_fraction = _SPLIT_PENALTY * self._correlated_case_count / len(parent.rows)
        gain = parent.outcome.cost * (1 - penalty_fraction) - sum(child.outcome.cost for child in children)
        return _Split(condition, children, gain)

    def _fit_outcome(self, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Outcome:
        values = self._values.take(rows, axis=1)
        fitter = OutcomeFitter(values, self._changes[rows], targets, len(rows) / self._correlated_case_count)
        required_scale_index = self._high_water.find_required_scale_index(values[0])
        return fitter.select_outcome(weights, self._term_mask, self._scale_mask, required_scale_index)

    def _shortlist(self, node: _Node, conditions: list[Condition], matches: np.ndarray) -> list[Condition]:
        """Return the most promising of `conditions`, each on another feature. `matches` is (case, condition).

        On each side of a condition, the loss is estimated after one reweighted least-squares step from the node's
        outcome. That needs only sums over the side, which one matrix product gives for all conditions.
        """
        errors = node.outcome.errors
        scales = node.outcome.scales
        mean_magnitude = abs(errors / scales).mean()
        if len(errors) < 2 * self._min_leaf_size or mean_magnitude == 0:
            return []
        errors = errors / mean_magnitude
        weights = compute_weights(errors, scales)
        design = self._build_screening_design(node, weights)
        size = len(design)
        root_scales = np.sqrt(scales)
        products = (design[:, None] * design).reshape(size * size, -1)
        summands = np.vstack(
            [products * weights, design * weights * errors, root_scales, abs(errors) / root_scales, design[0]]
        )
        matching_sums = np.zeros((len(summands), len(conditions)))
        for start in range(0, len(errors), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            matching_sums += summands[:, chunk].astype(np.float32) @ matches[node.rows[chunk]].astype(np.float32)
        sums = np.stack([matching_sums.T, summands.sum(axis=1) - matching_sums.T])  # (side, condition, summand)
        allowed_indices = np.flatnonzero(sums[..., -1].min(axis=0) >= self._min_leaf_size)
        sums = sums[:, allowed_indices]
        hessians = sums[..., : size * size].reshape(2, -1, size, size)
        hessians = hessians + _SCREENING_RIDGE * np.eye(size) * hessians[..., :1, :1]
        gradients = sums[..., size * size : -3]
        removed_errors = (np.linalg.solve(hessians, gradients[..., None])[..., 0] * gradients).sum(axis=-1)
        remaining_errors = np.maximum(sums[..., -2] - _SCREENING_GAIN_FACTOR * removed_errors, 0)
        losses = np.sqrt(sums[..., -3] * remaining_errors).sum(axis=0)
        best_by_feature: dict[int, Condition] = {}
        for index in allowed_indices[losses.argsort(kind="stable")]:
            best_by_feature.setdefault(conditions[index].column, conditions[index])
        return list(best_by_feature.values())[:_SHORTLIST_LENGTH]

    def _build_screening_design(self, node: _Node, weights: np.ndarray) -> np.ndarray:
        """Return (regressor, case): ones, the node's standardised terms, and those that best explain its errors."""
        values = self._values.take(node.rows, axis=1)
        is_usable = self._term_mask & (np.ptp(values, axis=1) > 0)
        deviations = values - (values @ weights / weights.sum())[:, None]
        norms = np.where(is_usable, np.sqrt(deviations**2 @ weights / weights.sum()), np.inf)
        scores = abs(deviations @ (weights * node.outcome.errors)) / norms
        scores[node.outcome.feature_indices] = np.inf
        indices = np.argsort(-scores, kind="stable")[: len(node.outcome.feature_indices) + _SCREENING_EXTRA_TERM_COUNT]
        return np.vstack([np.ones(len(weights)), deviations[indices] / norms[indices, None]])


def _round_rules(
    paths: tuple[RulePath, ...],
    outcomes: list[Outcome],
    cases: Cases,
    high_water: HighWater,
    correlated_case_count: float,
) -> RuleList:
    """Round the coefficients, and estimate the residuals of the rounded formulas from all `cases`."""
    rule_indices = find_first_match(paths, cases.feature_values)
    coefficients = np.zeros((len(paths), cases.feature_values.shape[1]))
    scale_slopes = np.zeros_like(coefficients)
    intercepts = np.zeros(len(paths))
    standardized_errors = np.zeros(len(rule_indices))
    for rule, outcome in enumerate(outcomes):
        mask = rule_indices == rule
        values = cases.feature_values[mask]
        tolerance = _TERM_TOLERANCE * np.median(abs(outcome.errors))
        for index, coefficient in zip(outcome.feature_indices, outcome.coefficients, strict=True):
            variation = abs(values[:, index] - np.median(values[:, index])).mean()
            if abs(coefficient) * variation > tolerance:  # a smaller term is not worth reading
                max_change = min(tolerance / variation, _MAX_COEFFICIENT_TOLERANCE * abs(coefficient))
                coefficients[rule, index] = round_coefficient(coefficient, max_change)
        if slope := outcome.scale.slope:
            scale_slopes[rule, outcome.scale.feature_index] = 1 / round_coefficient(1 / slope, _SCALE_TOLERANCE / slope)
        errors = cases.changes[mask] - values @ coefficients[rule]
        intercepts[rule] = round_coefficient(float(np.median(errors).round(9)), tolerance)
        standardized_errors[mask] = (errors - intercepts[rule]) / (1 + np.maximum(values @ scale_slopes[rule], 0))
    residuals = estimate_residuals(standardized_errors, rule_indices, cases, high_water, correlated_case_count)
    rounded_residuals = np.array([*map(_round_residuals, residuals)])
    return RuleList("readable", paths, coefficients, intercepts, scale_slopes, np.ones(len(paths)), rounded_residuals)


def _round_residuals(residuals: np.ndarray) -> np.ndarray:
    """Return the sorted `residuals` with a median of 0, and each half scaled so that its printed bound is round."""
    middle = MEMBER_COUNT // 2
    residuals = residuals - np.median(residuals)
    residuals[middle - 1 : middle + 1] = 0
    bounds = compute_sorted_quantiles(residuals, PRINTED_PERCENTS).tolist()
    for half, bound in zip((residuals[:middle], residuals[middle:]), bounds, strict=True):
        if bound:
            half *= round_coefficient(bound, _BOUND_TOLERANCE * abs(bound)) / bound
    # A bound lies between two members. If they are equal, it stays exact when members are clipped at 0.
    for percent, bound in zip(PRINTED_PERCENTS, compute_sorted_quantiles(residuals, PRINTED_PERCENTS), strict=True):
        index = MEMBER_COUNT * percent // 100
        residuals[index - 1 : index + 1] = bound
    return residuals
