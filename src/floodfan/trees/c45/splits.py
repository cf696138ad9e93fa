"""The search for the split that C4.5 makes at a node: sum its rows into a histogram by each column, and scan that.

Most of a fit is spent here. The loops avoid conditionals on a row's value, which would be mispredicted, and use
unsigned indices, which need no wraparound check.
"""

from math import isnan, nan
from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import (
    EPS,
    GAIN_RATIO,
    GINI,
    Criterion,
    compute_impurity,
    compute_term,
    convert_to_terms,
)
from floodfan.trees.c45.encoding import Block, EntryTable, get_group, get_label
from floodfan.trees.compilation import approximate_log2, subroutine

# Constants of J48.
_MIN_SIDE_FRACTION = 0.1  # of the mean class weight, required on each side of a threshold
_MIN_SIDE_WEIGHT_CAP = 25.0
_AVERAGE_GAIN_TOLERANCE = 1e-3  # how far the chosen split's gain may be below the average

_CHUNK_SIZE = 256  # histogram entries whose terms are computed in one vectorised loop


class Histogram(NamedTuple):
    """The entries of the known values that a node has in one column, in increasing order."""

    entries: np.ndarray
    weights: np.ndarray  # of the rows of each entry
    keys: np.ndarray  # of all the column's entries
    label_bits: int
    labels: np.ndarray  # the classes that occur at the node
    class_weights: np.ndarray  # (class,): the sums of `weights`; defined only at `labels`
    weight: float  # the sum of `weights`


class ScanBuffers(NamedTuple):
    """Scratch arrays of a threshold scan. A pair is a value for the left side followed by one for the right."""

    left_class_weights: np.ndarray
    class_terms: np.ndarray  # a pair per class
    pairs: np.ndarray  # weights, then their terms: of each entry's class, followed by those of each candidate threshold
    entry_labels: np.ndarray
    candidate_left_weights: np.ndarray
    candidate_indices: np.ndarray  # in the chunk, of the last entry left of each candidate
    best_candidate: np.ndarray  # its left weight, and the index of its last left entry


class SplitSearch(NamedTuple):
    """The options of the split search, and one thread's scratch arrays for it."""

    criterion: Criterion
    min_weight: float
    min_leaf_weight: float  # a lower bound, whatever the splits
    scan: ScanBuffers
    bin_weights: np.ndarray  # (2, bin): for two columns
    used_entries: np.ndarray
    node_labels: np.ndarray
    known_class_weights: np.ndarray
    gains: np.ndarray  # (column,): NaN for a column with no valid split
    scores: np.ndarray  # (column,): the gain ratio, or the gain under the other criteria
    adjacent_entries: np.ndarray  # (column, 2): those on either side of the threshold


def allocate_split_search(entries: EntryTable, criterion: Criterion, min_weight: float, bin_count: int) -> SplitSearch:
    """Return a search for blocks of up to `bin_count` bins in a column."""
    column_count = len(entries.category_counts)
    scan = ScanBuffers(
        left_class_weights=np.empty(criterion.class_count),
        class_terms=np.empty(2 * criterion.class_count),
        pairs=np.zeros(4 * _CHUNK_SIZE),
        entry_labels=np.empty(_CHUNK_SIZE, np.uint32),
        candidate_left_weights=np.empty(_CHUNK_SIZE),
        candidate_indices=np.empty(_CHUNK_SIZE, np.uint32),
        best_candidate=np.zeros(2),
    )
    return SplitSearch(
        criterion=criterion,
        min_weight=min_weight,
        min_leaf_weight=0.0 if entries.category_counts.any() else min(min_weight, _MIN_SIDE_WEIGHT_CAP),
        scan=scan,
        bin_weights=np.empty((2, bin_count)),
        used_entries=np.empty(bin_count, np.uint32),
        node_labels=np.empty(criterion.class_count, np.uint32),
        known_class_weights=np.empty(criterion.class_count),
        gains=np.empty(column_count),
        scores=np.empty(column_count),
        adjacent_entries=np.zeros((column_count, 2), np.int64),
    )


@subroutine
def is_splittable(search: SplitSearch, class_weights: np.ndarray, weight: float, errors: float) -> bool:
    """Return whether a node with `class_weights` (class,), their sum `weight` and `errors` as a leaf may be split.

    A leaf below it has at least `min_leaf_weight - errors` of the majority class. If no other class weighs more than
    that, no subtree can reduce the errors, and any that was grown would be collapsed.
    """
    largest_weight = second_weight = 0.0
    for class_weight in class_weights:
        second_weight = max(second_weight, min(largest_weight, class_weight))
        largest_weight = max(largest_weight, class_weight)
    can_reduce_errors = errors >= EPS and second_weight > search.min_leaf_weight - errors
    return can_reduce_errors and 2 * search.min_weight - weight <= EPS


@subroutine
def find_best_split(
    entries: EntryTable,
    block: Block,
    search: SplitSearch,
    rows: np.ndarray,
    weights: np.ndarray,
    class_weights: np.ndarray,
    total_weight: float,
) -> tuple[int, int, int]:
    """Return the column to split `rows` of `block` on, or -1 for a leaf, and the entries on either side of a threshold.

    `class_weights` (class,) are the sums of `weights` by class, and `total_weight` is their sum.
    """
    criterion = search.criterion
    gains = search.gains
    scores = search.scores
    label_count = 0
    for label in range(len(class_weights)):
        search.node_labels[label_count] = label
        label_count += class_weights[label] > 0
    labels = search.node_labels[:label_count]
    known_class_weights = search.known_class_weights
    gain_sum = 0.0
    averaged_count = 0

    for column in range(len(gains)):
        gains[column] = nan
        if column % 2 == 0:
            _sum_weights_by_bin(search.bin_weights, block, column, min(column + 1, len(gains) - 1), rows, weights)
        entry_weights = search.bin_weights[column % 2]
        used_entries = search.used_entries
        bin_entries = block.bin_entries[block.bin_offsets[column] :]
        entry_count = _drop_empty_bins(entry_weights, used_entries, bin_entries, block.bin_counts[column])

        keys = entries.keys[entries.key_offsets[column] :]
        missing_start = entries.missing_starts[column]
        for label in labels:
            known_class_weights[label] = class_weights[label]
        while entry_count and used_entries[entry_count - 1] >= missing_start:
            entry_count -= 1
            key = keys[used_entries[entry_count]]
            known_class_weights[get_label(key, entries.label_bits)] -= entry_weights[entry_count]
        if entry_count < 2:
            continue
        known_weight = 0.0
        for label in labels:
            known_weight += known_class_weights[label]
        histogram = Histogram(
            used_entries[:entry_count],
            entry_weights,
            keys,
            entries.label_bits,
            labels,
            known_class_weights,
            known_weight,
        )

        if entries.category_counts[column]:
            reduction, branch_term_sum = _score_categorical_split(
                criterion, search.min_weight, histogram, search.scan.left_class_weights
            )
            if abs(reduction * known_weight / total_weight) < EPS:
                reduction = 0.0
        else:
            min_side_weight = _MIN_SIDE_FRACTION * known_weight / criterion.class_count
            if min_side_weight - search.min_weight < EPS:
                min_side_weight = search.min_weight
            elif min_side_weight - _MIN_SIDE_WEIGHT_CAP > EPS:
                min_side_weight = _MIN_SIDE_WEIGHT_CAP
            reduction, left_weight, index = _find_best_threshold(
                criterion, search.scan, histogram, min_side_weight, EPS * total_weight
            )
            if isnan(reduction):
                continue
            min_known_count = 2 * min_side_weight - EPS  # J48 also requires a number of rows, whatever they weigh
            if entry_count < min_known_count:
                known_count = 0
                for row in rows:
                    known_count += bin_entries[block.bins[column, row]] < missing_start
                    if known_count >= min_known_count:
                        break
                else:
                    continue
            search.adjacent_entries[column, 0] = used_entries[index]
            search.adjacent_entries[column, 1] = used_entries[index + 1]
            branch_term_sum = compute_term(criterion, left_weight) + compute_term(criterion, known_weight - left_weight)

        gains[column] = scores[column] = reduction / total_weight
        if criterion.kind == GAIN_RATIO:
            # The rows with a missing value count as one more branch.
            missing_term = compute_term(criterion, total_weight - known_weight)
            split_information = compute_term(criterion, total_weight) - branch_term_sum - missing_term
            scores[column] = reduction / split_information if abs(split_information) >= EPS else 0.0
        if entries.is_averaged[column] and not isnan(reduction):
            gain_sum += gains[column]
            averaged_count += 1

    # An invalid split has a gain of NaN, and an average over no columns is NaN. Both fail the comparison.
    min_gain = gain_sum / averaged_count - _AVERAGE_GAIN_TOLERANCE if criterion.kind == GAIN_RATIO else 0.0
    best_column = -1
    best_score = 0.0
    for column in range(len(gains)):
        if gains[column] >= min_gain and scores[column] - best_score > EPS:
            best_column = column
            best_score = scores[column]
    return best_column, search.adjacent_entries[best_column, 0], search.adjacent_entries[best_column, 1]


@subroutine
def _sum_weights_by_bin(
    bin_weights: np.ndarray, block: Block, first_column: int, second_column: int, rows: np.ndarray, weights: np.ndarray
) -> None:
    """Fill `bin_weights` (2, bin). Two columns share a loop, so that one proceeds while the other waits for a sum."""
    first_weights = bin_weights[0]
    second_weights = bin_weights[1]
    for index in range(block.bin_counts[first_column]):
        first_weights[index] = 0.0
    for index in range(block.bin_counts[second_column]):
        second_weights[index] = 0.0
    first_bins = block.bins[first_column]
    second_bins = block.bins[second_column]
    for index in range(len(rows)):
        row = rows[index]
        weight = weights[index]
        first_weights[first_bins[row]] += weight
        second_weights[second_bins[row]] += weight


@subroutine
def _drop_empty_bins(weights: np.ndarray, used_entries: np.ndarray, bin_entries: np.ndarray, bin_count: int) -> int:
    """Move the positive `weights` to the start, list their entries in `used_entries`, and return their count."""
    used_count = np.uint64(0)
    for index in range(bin_count):
        weight = weights[used_count] = weights[index]
        used_entries[used_count] = bin_entries[index]
        used_count += np.uint64(weight > 0)
    return int(np.int64(used_count))


@subroutine
def _score_categorical_split(
    criterion: Criterion, min_weight: float, histogram: Histogram, class_weights: np.ndarray
) -> tuple[float, float]:
    """Return the impurity reduction, and the sum of the terms of the branch weights. `class_weights` is scratch.

    The reduction is NaN if fewer than two branches reach `min_weight`.
    """
    entries, entry_weights, keys, label_bits, labels, known_class_weights, known_weight = histogram
    class_term_sum = 0.0
    for label in labels:
        class_weights[label] = 0.0
        class_term_sum += compute_term(criterion, known_class_weights[label])
    total_term = compute_term(criterion, known_weight + criterion.padding)
    reduction = compute_impurity(criterion, known_weight, total_term, class_term_sum)
    branch_term_sum = branch_weight = class_term_sum = 0.0
    valid_branch_count = branch_start = 0
    for index in range(len(entries)):
        key = keys[entries[index]]
        class_weights[get_label(key, label_bits)] += entry_weights[index]
        branch_weight += entry_weights[index]
        if index + 1 == len(entries) or get_group(keys[entries[index + 1]], label_bits) != get_group(key, label_bits):
            for entry in entries[branch_start : index + 1]:
                label = get_label(keys[entry], label_bits)
                class_term_sum += compute_term(criterion, class_weights[label])
                class_weights[label] = 0.0
            total_term = compute_term(criterion, branch_weight + criterion.padding)
            reduction -= compute_impurity(criterion, branch_weight, total_term, class_term_sum)
            branch_term_sum += compute_term(criterion, branch_weight)
            valid_branch_count += min_weight - branch_weight < EPS
            branch_start = index + 1
            branch_weight = class_term_sum = 0.0
    return reduction if valid_branch_count >= 2 else nan, branch_term_sum


@subroutine
def _find_best_threshold(
    criterion: Criterion, scan: ScanBuffers, histogram: Histogram, min_side_weight: float, tolerance: float
) -> tuple[float, float, int]:
    """Return the best threshold's impurity reduction (NaN if there is none), left weight and last left entry's index.

    Each side must reach `min_side_weight`. A later threshold must exceed an earlier one by `tolerance` to replace it.
    """
    left_class_weights, class_terms, pairs, entry_labels, left_weights, candidate_indices, best = scan
    all_entries, all_weights, keys, label_bits, labels, known_class_weights, known_weight = histogram
    right_term_sum = 0.0
    for label in labels:
        left_class_weights[label] = 0.0
        class_terms[2 * label] = 0.0
        class_terms[2 * label + 1] = compute_term(criterion, known_class_weights[label])
        right_term_sum += class_terms[2 * label + 1]
    total_term = compute_term(criterion, known_weight + criterion.padding)
    node_impurity = compute_impurity(criterion, known_weight, total_term, right_term_sum)
    left_weight = left_term_sum = best_reduction = penalty = 0.0
    total_candidate_count = 0

    for chunk_start in range(0, len(all_entries) - 1, _CHUNK_SIZE):
        entries = all_entries[chunk_start:]
        entry_weights = all_weights[chunk_start:]
        chunk_size = min(_CHUNK_SIZE, len(entries) - 1)
        candidate_count = np.uint32(0)
        for index in range(chunk_size):
            key = keys[entries[index]]
            label = entry_labels[index] = get_label(key, label_bits)
            left_class_weight = left_class_weights[label] + entry_weights[index]
            left_class_weights[label] = left_class_weight
            pairs[2 * index] = left_class_weight
            pairs[2 * index + 1] = known_class_weights[label] - left_class_weight
            left_weight += entry_weights[index]
            # Every entry is written, and overwritten unless it is a candidate: a conditional would be mispredicted.
            left_weights[candidate_count] = left_weight
            candidate_indices[candidate_count] = index
            has_min_weight = min_side_weight - min(left_weight, known_weight - left_weight) < EPS
            is_separable = get_group(key, label_bits) <= entries[index + 1]
            candidate_count = np.uint32(candidate_count + (has_min_weight & is_separable))
        total_candidate_count += int(candidate_count)
        if total_candidate_count and criterion.kind != GINI:
            penalty = approximate_log2(float(total_candidate_count))  # the bits of the threshold (Quinlan 1996)
        if node_impurity < penalty:  # even pure branches would not outweigh the penalty
            return nan, 0.0, 0

        candidate_pairs = pairs[2 * chunk_size :]
        for candidate in range(int(candidate_count)):
            candidate_pairs[2 * candidate] = left_weights[candidate] + criterion.padding
            candidate_pairs[2 * candidate + 1] = known_weight - left_weights[candidate] + criterion.padding
        convert_to_terms(criterion, pairs, 2 * (chunk_size + int(candidate_count)))
        for index in range(chunk_size):
            pair = 2 * entry_labels[index]
            left_term = pairs[2 * index]
            right_term = pairs[2 * index + 1]
            left_term_sum += left_term - class_terms[pair]
            right_term_sum += right_term - class_terms[pair + 1]
            class_terms[pair] = left_term
            class_terms[pair + 1] = right_term
            pairs[2 * index] = left_term_sum
            pairs[2 * index + 1] = right_term_sum
        for candidate in range(int(candidate_count)):
            pair = 2 * candidate_indices[candidate]
            weight = left_weights[candidate]
            left_impurity = compute_impurity(criterion, weight, candidate_pairs[2 * candidate], pairs[pair])
            right_impurity = compute_impurity(
                criterion, known_weight - weight, candidate_pairs[2 * candidate + 1], pairs[pair + 1]
            )
            reduction = node_impurity - left_impurity - right_impurity
            if reduction - best_reduction > tolerance:
                # The stores keep this a jump, not a conditional move. It is rarely taken, so iterations can overlap.
                best_reduction = reduction
                best[0] = weight
                best[1] = chunk_start + candidate_indices[candidate]
    net_reduction = best_reduction - penalty
    return net_reduction if net_reduction >= tolerance else nan, best[0], int(best[1])
