"""An ordered rule set from a dataset: grow a tree, generalise its paths, select rules by class, and order them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import C45Options, build_confidence, validate_integer
from floodfan.trees.c45.tree import C45Tree, fit_tree
from floodfan.trees.compilation import count_bits, kernel
from floodfan.trees.dataset import Dataset, validate_table
from floodfan.trees.rules.candidates import BitsetIndex, Rule, build_candidates
from floodfan.trees.rules.selection import compute_condition_bits, select_rules
from floodfan.trees.structure import Condition, find_first_match
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_MAX_ERROR_RATE = 0.7  # pessimistic, for a rule to be selected; from C4.5rules


@dataclass(frozen=True, eq=False)
class RuleSet:
    """A decision list: the first matching rule classifies a row. The last is the default, with no conditions."""

    labels: np.ndarray  # (rule,)
    class_counts: np.ndarray  # (rule, class): the training rows on which the rule is the first to match
    conditions: list[tuple[Condition, ...]]  # by rule

    def find_fired_rules(self, table: np.ndarray) -> np.ndarray:
        """Return the index of the rule that classifies each row of `table`. A missing value fails a condition."""
        last_column = max((condition.column for rule in self.conditions for condition in rule), default=-1)
        table = validate_table(table, min_column_count=last_column + 1)
        return find_first_match(self.conditions, np.asfortranarray(table))


def extract_rules(dataset: Dataset, options: C45Options, *, max_rules: int | None = None, seed: int = 0) -> RuleSet:
    """Return a rule set for `dataset`, in which every row counts once whatever its weight.

    options: for the trees that the rules are taken from, which are never pruned.
    max_rules: does not count the default rule.
    seed: of the random restarts of the subset search.
    """
    _validate_arguments(max_rules, seed, class_count=len(np.unique(dataset.labels[dataset.labels >= 0])))
    confidence = build_confidence(options.confidence)
    unpruned_options = replace(options, prune=False, max_leaves=None)
    tree = fit_tree(replace(dataset, weights=np.ones(len(dataset.labels))), unpruned_options)
    bitsets = BitsetIndex(dataset, tree)

    def list_candidates(source_tree: C45Tree, original_labels: np.ndarray) -> list[Rule]:
        node_labels = np.where(source_tree.class_weights.sum(axis=1) >= 1, original_labels[source_tree.label], -1)
        return build_candidates(source_tree, bitsets, confidence, node_labels[source_tree.leaves])

    def find_best_rule(label: int) -> Rule | None:
        class_rules = [rule for rule in candidates if rule.label == label]
        if not class_rules:  # too rare to win a leaf: grow a one-against-all tree with balanced weights
            is_member = dataset.labels == label
            weights = np.where(is_member, bitsets.row_count / bitsets.class_sizes[label] - 1, 1.0)
            binary_labels = np.where(dataset.labels < 0, dataset.labels, is_member)
            binary_tree = fit_tree(
                replace(dataset, labels=binary_labels, weights=weights, class_count=2), unpruned_options
            )
            class_rules = list_candidates(binary_tree, np.array([-1, label]))
        return min(class_rules, default=None)

    candidates = list_candidates(tree, np.arange(dataset.class_count))
    condition_bits = compute_condition_bits(bitsets.columns, dataset.category_counts, bitsets.row_count)
    rng = np.random.default_rng(seed)
    rules_by_class = []
    for label in range(dataset.class_count):
        eligible_rules = [rule for rule in candidates if rule.label == label and rule.error_rate <= _MAX_ERROR_RATE]
        selected_rules = select_rules(eligible_rules, bitsets, condition_bits, rng) if eligible_rules else []
        if selected_rules:
            rules_by_class.append(selected_rules)

    builder = _RuleSetBuilder(rules_by_class, bitsets)
    builder.drop_harmful_rules()
    if max_rules is not None and len(builder.rules) - 1 > max_rules:
        builder.set_default_to_majority()  # the default was chosen for a few uncovered rows, and will now get many
    builder.add_rules_for_missed_classes(find_best_rule)
    builder.trim_rules(max_rules)
    return builder.build_rule_set()


def _validate_arguments(max_rules: int | None, seed: int, class_count: int) -> None:
    validate_integer("seed", seed, minimum=0)
    if max_rules is not None:
        validate_integer("max_rules", max_rules, minimum=1)
        if max_rules < class_count - 1:
            raise InputError(Message("trees.max_rules_too_small", value=int(max_rules), minimum=class_count - 1))


class _RuleStatistics(NamedTuple):
    """Counts of training rows, by rule."""

    fired_counts: np.ndarray
    correct_counts: np.ndarray
    net_benefits: np.ndarray  # how many fewer rows would be classified correctly without the rule


class _RuleSetBuilder:
    """A decision list under construction. Its last rule is the default, which has no conditions."""

    def __init__(self, rules_by_class: list[list[Rule]], bitsets: BitsetIndex) -> None:
        """Order the classes greedily, by the fewest false positives among the rows that are still uncovered."""
        self._bitsets = bitsets
        self.rules: list[Rule] = []
        uncovered = bitsets.all_rows.copy()
        remaining = [
            (rules, np.bitwise_or.reduce([bitsets.match_all(rule.conditions) for rule in rules]))
            for rules in rules_by_class
        ]
        while remaining:
            false_positives = [
                np.delete(bitsets.count_by_class(covered & uncovered), rules[0].label).sum()
                for rules, covered in remaining
            ]
            rules, covered = remaining.pop(int(np.argmin(false_positives)))
            self.rules += rules
            uncovered &= ~covered
        default_label = int(np.lexsort((-bitsets.class_sizes, -bitsets.count_by_class(uncovered)))[0])
        self.rules.append(Rule(1.0, (), default_label))
        self._coverage = np.array([bitsets.match_all(rule.conditions) for rule in self.rules])
        # Each rule's row in `_coverage`, which is too large to copy whenever a rule is dropped.
        self._coverage_indices = list(range(len(self.rules)))

    @property
    def labels(self) -> np.ndarray:
        return np.array([rule.label for rule in self.rules])

    def drop_harmful_rules(self) -> None:
        """Drop the rules whose rows the following rules would classify correctly more often."""
        while (harmful_indices := np.flatnonzero(self._compute_statistics().net_benefits < 0)).size:
            self._drop_rule(harmful_indices[0])

    def set_default_to_majority(self) -> None:
        self.rules[-1] = self.rules[-1]._replace(label=int(self._bitsets.class_sizes.argmax()))

    def add_rules_for_missed_classes(self, find_best_rule: Callable[[int], Rule | None]) -> None:
        """Prepend the best rule of each class that has no correctly classified row. The rarest class ends up first."""
        class_sizes = self._bitsets.class_sizes
        is_untried = class_sizes > 0
        is_untried[self.rules[-1].label] = False
        while True:
            is_missed = is_untried & (self._sum_by_class(self._compute_statistics().correct_counts) == 0)
            if not is_missed.any():
                return
            label = int(np.argmax(class_sizes * is_missed))
            is_untried[label] = False
            if rule := find_best_rule(label):
                self.rules.insert(0, rule)
                self._coverage_indices.insert(0, len(self._coverage))
                self._coverage = np.vstack([self._coverage, self._bitsets.match_all(rule.conditions)])

    def trim_rules(self, max_rules: int | None) -> None:
        """Drop the rules that never fire, then the least beneficial beyond `max_rules`, but never a class's last."""
        for index in np.flatnonzero(self._compute_statistics().fired_counts[:-1] == 0)[::-1]:
            self._drop_rule(index)
        while max_rules is not None and len(self.rules) - 1 > max_rules:
            _, correct_counts, net_benefits = self._compute_statistics()
            labels = self.labels
            is_last_of_class = (correct_counts > 0) & (correct_counts == self._sum_by_class(correct_counts)[labels])
            is_protected = is_last_of_class & (labels != labels[-1])
            self._drop_rule(np.argmin(np.where(is_protected, np.inf, net_benefits)[:-1]))

    def build_rule_set(self) -> RuleSet:
        class_counts = []
        uncovered = self._bitsets.all_rows.copy()
        for index in self._coverage_indices:
            class_counts.append(self._bitsets.count_by_class(self._coverage[index] & uncovered))
            uncovered &= ~self._coverage[index]
        return RuleSet(self.labels, np.array(class_counts), [rule.conditions for rule in self.rules])

    def _drop_rule(self, index: int | np.integer) -> None:
        del self.rules[index]
        del self._coverage_indices[index]

    def _sum_by_class(self, rule_counts: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels, rule_counts, len(self._bitsets.class_sizes))

    def _compute_statistics(self) -> _RuleStatistics:
        statistics = _RuleStatistics(*np.zeros((len(_RuleStatistics._fields), len(self.rules)), np.int64))
        indices = np.array(self._coverage_indices)
        _fill_statistics(self._coverage, indices, self.labels, self._bitsets.word_labels, statistics)
        return statistics


@kernel
def _fill_statistics(
    coverage: np.ndarray,
    coverage_indices: np.ndarray,
    labels: np.ndarray,
    word_labels: np.ndarray,
    statistics: _RuleStatistics,
) -> None:
    word_count = len(word_labels)
    matched = np.zeros(word_count, np.uint64)
    matched_twice = np.zeros(word_count, np.uint64)
    second_is_correct = np.zeros(word_count, np.uint64)
    for rule in range(len(coverage_indices)):
        covered = coverage[coverage_indices[rule]]
        label = labels[rule]
        for word in range(word_count):
            second_matches = covered[word] & matched[word] & ~matched_twice[word]
            second_is_correct[word] |= second_matches if word_labels[word] == label else np.uint64(0)
            matched_twice[word] |= second_matches
            matched[word] |= covered[word]
    unassigned = matched
    for rule in range(len(coverage_indices)):
        covered = coverage[coverage_indices[rule]]
        label = labels[rule]
        fired_count = correct_count = correct_count_without_rule = 0
        for word in range(word_count):
            first_matches = covered[word] & unassigned[word]
            unassigned[word] &= ~first_matches
            fired_count += count_bits(first_matches)
            correct_count += count_bits(first_matches) * (word_labels[word] == label)
            correct_count_without_rule += count_bits(first_matches & second_is_correct[word])
        statistics.fired_counts[rule] = fired_count
        statistics.correct_counts[rule] = correct_count
        statistics.net_benefits[rule] = correct_count - correct_count_without_rule
