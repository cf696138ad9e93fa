"""Candidate rules: the paths of a tree, generalised by dropping conditions."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import Confidence, estimate_errors
from floodfan.trees.c45.tree import C45Tree
from floodfan.trees.compilation import count_bits, kernel, subroutine
from floodfan.trees.dataset import Dataset
from floodfan.trees.structure import Condition, simplify_conditions
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

MAX_LEAF_ROW_PRODUCT = 10_000_000_000
MAX_CONDITION_COUNT = 500
_MAX_UNSIMPLIFIED_PATH_LENGTH = 100  # a longer path is simplified first, because generalising takes quadratic time
_WORD_BITS = 64
_CACHE_BYTES = 1 << 26


class Rule(NamedTuple):
    error_rate: float  # pessimistic, over all rows that the rule covers
    conditions: tuple[Condition, ...]
    label: int


class BitsetIndex:
    """Sets of labelled training rows as arrays of 64-bit words.

    The rows are sorted by class, and each class is padded to whole words, so that counting by class needs no masks.
    Within a class they follow the leaves of `tree`, so that the rows of a rule occupy few words.
    """

    def __init__(self, dataset: Dataset, tree: C45Tree) -> None:
        # The label -1 marks a row with no class. Such rows are not counted, and sort before all others.
        self.class_sizes = np.bincount(dataset.labels + 1, minlength=dataset.class_count + 1)[1:]
        self.row_count = int(self.class_sizes.sum())
        word_counts = -(-self.class_sizes // _WORD_BITS)
        self.class_offsets = np.append(0, word_counts.cumsum())  # in words
        self.word_labels = np.repeat(np.arange(dataset.class_count), word_counts)
        class_ends = _WORD_BITS * self.class_offsets[:-1] + self.class_sizes
        is_row = np.arange(_WORD_BITS * word_counts.sum()) < np.repeat(class_ends, _WORD_BITS * word_counts)
        self.all_rows = _pack_bits(is_row)
        # (column, bit). The padding is NaN, so it fails every condition.
        self.columns = columns = np.full((dataset.table.shape[1], len(is_row)), np.nan)
        leaf_positions = np.zeros((len(tree.column), 1))
        leaf_positions[tree.leaves, 0] = np.arange(tree.leaf_count)
        row_positions = tree.average_over_leaves(dataset.table, leaf_positions)[:, 0]
        columns[:, is_row] = dataset.table[np.lexsort((row_positions, dataset.labels))[-self.row_count :]].T

        # The closure must not refer to `self`: a reference cycle would keep the cache alive.
        @lru_cache(_CACHE_BYTES // self.all_rows.nbytes)
        def match_condition(condition: Condition) -> np.ndarray:
            return _pack_bits(condition.evaluate(columns[condition.column]))

        self.match_condition = match_condition

    def match_all(self, conditions: Iterable[Condition]) -> np.ndarray:
        """Return the bitset of the rows that satisfy all `conditions`."""
        bitset = self.all_rows.copy()
        for condition in conditions:
            bitset &= self.match_condition(condition)
        return bitset

    def count_by_class(self, bitset: np.ndarray) -> np.ndarray:
        """Return the number of rows of each class in `bitset`."""
        return np.bincount(self.word_labels, np.bitwise_count(bitset), len(self.class_sizes)).astype(np.int64)


def _pack_bits(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask).view(np.uint64)


def build_candidates(
    tree: C45Tree, bitsets: BitsetIndex, confidence: Confidence, leaf_labels: np.ndarray
) -> list[Rule]:
    """Return the distinct generalised rules of `tree` that beat the default error rate, the lowest rate first.

    `leaf_labels` has the class for each of `tree.leaves`, or -1 to skip that leaf.
    """
    row_count = bitsets.row_count
    if np.sum(leaf_labels >= 0) * row_count > MAX_LEAF_ROW_PRODUCT:
        raise InputError(
            Message(
                "trees.too_many_leaves", leaf_count=tree.leaf_count, row_count=row_count, limit=MAX_LEAF_ROW_PRODUCT
            )
        )
    labelled_paths = [
        (path if len(path) <= _MAX_UNSIMPLIFIED_PATH_LENGTH else simplify_conditions(path), label)
        for path, label in zip(tree.iter_paths(), leaf_labels.tolist(), strict=True)
        if path and label >= 0
    ]
    if any(len(path) > MAX_CONDITION_COUNT for path, _ in labelled_paths):
        raise InputError(Message("trees.path_too_long", limit=MAX_CONDITION_COUNT))

    rules = set()
    previous_path: tuple[Condition, ...] = ()
    max_path_length = max((len(path) for path, _ in labelled_paths), default=0)
    matches = np.empty((max_path_length, len(bitsets.all_rows)), np.uint64)
    scratch = np.empty((3, len(bitsets.all_rows)), np.uint64)
    added_counts = np.empty((max_path_length, 2), np.int64)
    for path, label in labelled_paths:
        for index, condition in enumerate(path):
            if index >= len(previous_path) or condition is not previous_path[index]:
                matches[index] = bitsets.match_condition(condition)
        previous_path = path
        default_rate = 1 - (bitsets.class_sizes[label] + 1) / (row_count + 2)  # Laplace estimate with no conditions
        is_retained = np.ones(len(path), bool)
        start, stop = bitsets.class_offsets[label : label + 2]
        error_rate = _generalize_rule(
            matches, is_retained, bitsets.all_rows, start, stop, default_rate, confidence, scratch, added_counts
        )
        if error_rate < default_rate and (conditions := simplify_conditions(compress(path, is_retained.tolist()))):
            rules.add(Rule(error_rate, conditions, label))
    return sorted(rules)


@kernel
def _generalize_rule(
    matches: np.ndarray,
    is_retained: np.ndarray,
    all_rows: np.ndarray,
    class_start: int,
    class_stop: int,
    default_rate: float,
    confidence: Confidence,
    scratch: np.ndarray,
    added_counts: np.ndarray,
) -> float:
    """Clear `is_retained` for the conditions that the rule can do without, and return its pessimistic error rate.

    The loop continues while some removal would not raise the observed rate, or would not raise the pessimistic one.
    It then removes the condition that leaves the lowest pessimistic rate, which may be another condition.

    `matches` (condition, word) has each condition's rows. The rule's class has the words `class_start:class_stop`.
    `scratch` (3, word) and `added_counts` (condition, 2) are overwritten.
    """
    covered = scratch[0]
    fails_once = scratch[1]
    counted = scratch[2]
    for word in range(len(all_rows)):
        counted[word] = 0
    for condition in range(len(is_retained)):
        added_counts[condition, 0] = added_counts[condition, 1] = 0
    covered_count = correct_count = 0
    while True:
        for word in range(len(all_rows)):
            covered[word] = all_rows[word]
            fails_once[word] = 0
        for condition in range(len(is_retained)):
            if is_retained[condition]:
                for word in range(len(all_rows)):
                    passes = matches[condition, word]
                    fails_once[word] = fails_once[word] & passes | covered[word] & ~passes
                    covered[word] &= passes
        # Dropping a condition adds the rows that fail it and no other. A row is counted once, when it first qualifies.
        for word in range(len(all_rows)):
            new_rows = (covered[word] | fails_once[word]) & ~counted[word]
            if new_rows:
                counted[word] |= new_rows
                is_class = class_start <= word < class_stop
                count = count_bits(new_rows & covered[word])
                covered_count += count
                correct_count += count * is_class
                for condition in range(len(is_retained)):
                    count = count_bits(new_rows & ~matches[condition, word])
                    added_counts[condition, 0] += count
                    added_counts[condition, 1] += count * is_class
        observed_rate, pessimistic_rate = _compute_error_rates(covered_count, correct_count, default_rate, confidence)

        can_drop = False
        weakest_condition = 0
        lowest_rate = np.inf
        for condition in range(len(is_retained)):
            if is_retained[condition]:
                new_observed_rate, new_pessimistic_rate = _compute_error_rates(
                    covered_count + added_counts[condition, 0],
                    correct_count + added_counts[condition, 1],
                    default_rate,
                    confidence,
                )
                can_drop |= new_pessimistic_rate <= pessimistic_rate or new_observed_rate <= observed_rate
                if new_pessimistic_rate <= lowest_rate:
                    weakest_condition = condition
                    lowest_rate = new_pessimistic_rate
        if not can_drop:
            return pessimistic_rate
        is_retained[weakest_condition] = False
        covered_count += added_counts[weakest_condition, 0]
        correct_count += added_counts[weakest_condition, 1]


@subroutine
def _compute_error_rates(
    covered_count: int, correct_count: int, default_rate: float, confidence: Confidence
) -> tuple[float, float]:
    """Return the observed and the pessimistic error rate."""
    if not covered_count:
        return 0.0, default_rate
    error_count = covered_count - correct_count
    pessimistic_errors = estimate_errors(float(covered_count), float(error_count), confidence)
    return error_count / covered_count, pessimistic_errors / covered_count
