"""The subset of one class's rules with the minimum description length (Quinlan 1995).

The description length is the bits that encode the rules (the theory) plus those that encode the misclassified rows
(the exceptions).
"""

from collections.abc import Sequence
from math import lgamma, log, log2
from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import EPS
from floodfan.trees.compilation import approximate_log2, count_bits, inline_subroutine, kernel, subroutine
from floodfan.trees.rules.candidates import BitsetIndex, Rule
from floodfan.trees.structure import Condition

# Constants of C4.5rules.
_THEORY_WEIGHT = 0.5  # allows for redundant columns
_UNENCODABLE_BITS = 1e6
_MAX_EXHAUSTIVE_RULE_COUNT = 10
_RESTART_COUNT = 11


def compute_condition_bits(columns: np.ndarray, category_counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return the bits that identify each of `columns` (column, row) and one of its branches."""
    branch_bits = np.zeros(len(columns))
    for column, values in enumerate(columns):
        value_counts = np.unique_counts(values[~np.isnan(values)]).counts
        if category_counts[column]:
            branch_bits[column] = _compute_entropy(value_counts / row_count)
        elif len(value_counts) > 1:
            branch_bits[column] = 1 + log2(len(value_counts)) / 2
    return branch_bits + _compute_entropy(branch_bits[branch_bits > 0] / branch_bits.sum())


def _compute_entropy(probabilities: np.ndarray) -> float:
    return -np.sum(probabilities * np.log2(probabilities))


def _compute_rule_bits(conditions: Sequence[Condition], condition_bits: np.ndarray) -> float:
    count = len(conditions)
    return sum(condition_bits[condition.column] for condition in conditions) + log2(count) - _compute_order_bits(count)


@subroutine
def _compute_order_bits(count: int) -> float:
    """Return log2(`count`!): the bits that are saved because the order of `count` items is irrelevant."""
    return lgamma(count + 1.0) / log(2.0)


@inline_subroutine
def _compute_total_bits(
    theory_bits: float, true_positives: float, false_positives: float, class_size: float, row_count: float
) -> float:
    """Return the description length, without the bits that encode `row_count`, which are equal for all subsets."""
    covered_count = true_positives + false_positives
    false_negatives = class_size - true_positives
    half_errors = (false_positives + false_negatives) / 2
    covers_majority = covered_count > row_count / 2
    expected_false_positives = half_errors if covers_majority else false_positives
    expected_false_negatives = false_negatives if covers_majority else half_errors
    covered_bits = _compute_exception_bits(covered_count, false_positives, expected_false_positives)
    uncovered_bits = _compute_exception_bits(row_count - covered_count, false_negatives, expected_false_negatives)
    return _THEORY_WEIGHT * theory_bits + (covered_bits + uncovered_bits)


@inline_subroutine
def _compute_exception_bits(row_count: float, error_count: float, expected_count: float) -> float:
    """Return the bits that identify `error_count` of `row_count` rows, in a code optimal for `expected_count`."""
    if expected_count < EPS:
        return _UNENCODABLE_BITS if error_count else 0.0
    if expected_count > row_count - EPS:
        return _UNENCODABLE_BITS if error_count < row_count else 0.0
    probability = expected_count / row_count
    return -error_count * approximate_log2(probability) - (row_count - error_count) * approximate_log2(1 - probability)


class _SubsetState(NamedTuple):
    """A subset of the rules, and the effect of toggling each. Group 0 is the rules' class, and 1 all other classes."""

    coverage_by_rule: np.ndarray  # (rule, word): the rows that each rule covers
    coverage_by_word: np.ndarray  # its transpose
    word_groups: np.ndarray  # (word,)
    is_selected: np.ndarray  # (rule,)
    cover_counts: np.ndarray  # (word, binary digit): bit-sliced counts of the selected rules that cover each row
    uncovered: np.ndarray  # (word,)
    covered_once: np.ndarray  # (word,)
    marginal_counts: np.ndarray  # (group, rule): the rows that the rule would add or, if selected, covers alone
    covered_counts: np.ndarray  # (group,)
    bits_if_toggled: np.ndarray  # (rule,)


def select_rules(
    rules: list[Rule], bitsets: BitsetIndex, condition_bits: np.ndarray, rng: np.random.Generator
) -> list[Rule]:
    """Return the subset of `rules`, which share one class, with the shortest description.

    `condition_bits` (column,) comes from `compute_condition_bits`. Few rules are searched exhaustively, and more by
    greedy descent from random subsets that `rng` draws.
    """
    label = rules[0].label
    rule_count = len(rules)
    word_count = len(bitsets.all_rows)
    coverage = np.array([bitsets.match_all(rule.conditions) for rule in rules])
    is_other_class = bitsets.word_labels != label
    bit_counts = np.bitwise_count(coverage)
    marginal_counts = [bit_counts[:, group].sum(axis=1) for group in (~is_other_class, is_other_class)]
    state = _SubsetState(
        coverage_by_rule=coverage,
        coverage_by_word=coverage.T.copy(),
        word_groups=is_other_class.astype(np.int64),
        is_selected=np.zeros(rule_count, bool),
        cover_counts=np.zeros((word_count, rule_count.bit_length()), np.uint64),
        uncovered=~np.zeros(word_count, np.uint64),
        covered_once=np.zeros(word_count, np.uint64),
        marginal_counts=np.array(marginal_counts, np.int32),
        covered_counts=np.zeros(2),
        bits_if_toggled=np.empty(rule_count),
    )
    use_descent = rule_count > _MAX_EXHAUSTIVE_RULE_COUNT
    if use_descent:
        subsets = rng.random((_RESTART_COUNT, rule_count)) < np.linspace(0, 1, _RESTART_COUNT)[:, None]
    else:
        gray_code = np.arange(2**rule_count) ^ np.arange(2**rule_count) >> 1  # consecutive subsets differ by one rule
        subsets = (gray_code[:, None] >> np.arange(rule_count) & 1).astype(bool)
    rule_bits = np.array([_compute_rule_bits(rule.conditions, condition_bits) for rule in rules])

    class_size = float(bitsets.class_sizes[label])
    best_bits = np.inf
    best_subset = subsets[0]
    for subset in subsets:
        bits = _search_from_subset(state, subset, rule_bits, class_size, float(bitsets.row_count), use_descent)
        if bits < best_bits - EPS:
            best_bits = bits
            best_subset = state.is_selected.copy()
    return [rules[index] for index in np.flatnonzero(best_subset)]


@kernel
def _search_from_subset(
    state: _SubsetState,
    subset: np.ndarray,
    rule_bits: np.ndarray,
    class_size: float,
    row_count: float,
    use_descent: bool,
) -> float:
    """Set `state` to `subset` and, with `use_descent`, toggle the best rule until none helps. Return the final bits."""
    selected_bits = 0.0
    selected_count = 0
    for rule in range(len(rule_bits)):
        if state.is_selected[rule] != subset[rule]:
            _toggle_rule(state, rule)
        selected_bits += rule_bits[rule] * subset[rule]
        selected_count += subset[rule]
    theory_bits = selected_bits - _compute_order_bits(selected_count)
    bits = _compute_total_bits(theory_bits, state.covered_counts[0], state.covered_counts[1], class_size, row_count)
    while use_descent:
        _evaluate_toggles(state, rule_bits, selected_bits, selected_count, class_size, row_count)
        best_rule = -1
        for rule in range(len(rule_bits)):
            if state.bits_if_toggled[rule] < bits - EPS:
                best_rule = rule
                bits = state.bits_if_toggled[rule]
        if best_rule < 0:
            break
        sign = _toggle_rule(state, best_rule)
        selected_bits += sign * rule_bits[best_rule]
        selected_count += sign
    return bits


@subroutine
def _evaluate_toggles(
    state: _SubsetState,
    rule_bits: np.ndarray,
    selected_bits: float,
    selected_count: int,
    class_size: float,
    row_count: float,
) -> None:
    """Fill `state.bits_if_toggled`. `selected_bits` is the sum of `rule_bits` over the selected rules."""
    bits_with_one_fewer = selected_bits - _compute_order_bits(max(selected_count - 1, 0))
    bits_with_one_more = selected_bits - _compute_order_bits(selected_count + 1)
    true_positives = state.covered_counts[0]
    false_positives = state.covered_counts[1]
    for rule in range(len(rule_bits)):
        is_selected = state.is_selected[rule]
        sign = -1.0 if is_selected else 1.0
        theory_bits = (bits_with_one_fewer if is_selected else bits_with_one_more) + sign * rule_bits[rule]
        state.bits_if_toggled[rule] = _compute_total_bits(
            theory_bits,
            true_positives + sign * state.marginal_counts[0, rule],
            false_positives + sign * state.marginal_counts[1, rule],
            class_size,
            row_count,
        )


@subroutine
def _toggle_rule(state: _SubsetState, rule: int) -> int:
    """Add or remove `rule`, and return 1 or -1. Other rules are recounted only in the words that this changes."""
    coverage = state.coverage_by_word
    is_selected = state.is_selected
    cover_counts = state.cover_counts
    marginal_counts = state.marginal_counts
    sign = -1 if is_selected[rule] else 1
    true_positives = marginal_counts[0, rule]
    false_positives = marginal_counts[1, rule]
    for word in range(len(coverage)):
        carry = state.coverage_by_rule[rule, word]
        if not carry:
            continue
        covered_repeatedly = np.uint64(0)
        for digit in range(cover_counts.shape[1]):
            cover_counts[word, digit] ^= carry
            carry &= ~cover_counts[word, digit] if sign > 0 else cover_counts[word, digit]
            covered_repeatedly |= cover_counts[word, digit] if digit else covered_repeatedly
        uncovered = ~(cover_counts[word, 0] | covered_repeatedly)
        covered_once = cover_counts[word, 0] & ~covered_repeatedly
        # The rows whose count changes between 0 and 1 matter to unselected rules, and between 1 and 2 to selected ones.
        zero_one_rows = uncovered ^ state.uncovered[word]
        one_two_rows = covered_once ^ state.covered_once[word] ^ zero_one_rows
        if zero_one_rows | one_two_rows:
            state.uncovered[word] = uncovered
            state.covered_once[word] = covered_once
            group_counts = marginal_counts[state.word_groups[word]]
            word_coverage = coverage[word]
            for other_rule in range(len(is_selected)):
                changed_rows = one_two_rows if is_selected[other_rule] else zero_one_rows
                count = count_bits(word_coverage[other_rule] & changed_rows)
                group_counts[other_rule] -= count if sign > 0 else -count
    is_selected[rule] = sign > 0
    marginal_counts[0, rule] = true_positives
    marginal_counts[1, rule] = false_positives
    state.covered_counts[0] += sign * true_positives
    state.covered_counts[1] += sign * false_positives
    return sign
