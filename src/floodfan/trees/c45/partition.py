"""The partition of the training rows among the nodes of a tree.

Siblings are slices of their parent's arrays. Rows that lack the split value go down every branch, but are copied only
when that branch is processed, so memory does not grow with the number of branches.
"""

from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import EPS
from floodfan.trees.c45.encoding import Block, EntryTable, get_group
from floodfan.trees.compilation import reduction, subroutine
from floodfan.utils.compilation import compile_subroutine

_PARTIAL_SUM_COUNT = 4  # per class, so that a row need not wait for the addition of the previous one; a power of 2


class NodeRows(NamedTuple):
    """The rows of a node: `rows[start:stop]` at full weight, and `rows[tail_start:]` at `tail_fraction` of theirs."""

    node: int
    rows: np.ndarray
    weights: np.ndarray
    start: int
    stop: int
    tail_start: int
    tail_fraction: float

    @property
    def row_count(self) -> int:
        tail_count = len(self.rows) - self.tail_start if self.tail_fraction > EPS else 0
        return self.stop - self.start + tail_count

    @property
    def total_weight(self) -> float:
        return self.weights[self.start : self.stop].sum() + self.tail_fraction * self.weights[self.tail_start :].sum()


class Split(NamedTuple):
    column: int
    cut_entry: int  # the first entry of a numeric column's second branch
    first_child: int


class PartitionBuffers(NamedTuple):
    """One thread's scratch arrays for `partition_rows` and `sum_class_weights`."""

    row_groups: np.ndarray  # each row's branch, or the branch count for a missing value
    rows: np.ndarray
    weights: np.ndarray
    group_ends: np.ndarray  # of each branch's rows, and then of the rows with a missing value
    group_weights: np.ndarray
    partial_class_weights: np.ndarray  # 0 between calls of `sum_class_weights`


def allocate_partition_buffers(row_count: int, category_counts: np.ndarray, class_count: int) -> PartitionBuffers:
    """Return buffers for nodes of up to `row_count` rows."""
    group_count = max(category_counts.max(), 2) + 1
    return PartitionBuffers(
        row_groups=np.empty(row_count, np.uint32),
        rows=np.empty(row_count, np.uint32),
        weights=np.empty(row_count),
        group_ends=np.empty(group_count, np.int64),
        group_weights=np.empty(group_count),
        partial_class_weights=np.zeros((class_count, _PARTIAL_SUM_COUNT)),
    )


@compile_subroutine
def assign_rows(node: int, rows: np.ndarray, weights: np.ndarray) -> NodeRows:
    """Return all `rows`, at their full `weights`, as the rows of `node`."""
    return NodeRows(node, rows, weights, 0, len(rows), len(rows), 0.0)


@compile_subroutine
def gather_rows(node_rows: NodeRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and weights of `node_rows` as contiguous arrays: views, unless it has a tail."""
    _, all_rows, all_weights, start, stop, tail_start, tail_fraction = node_rows
    if tail_start == len(all_rows) or tail_fraction <= EPS:
        return all_rows[start:stop], all_weights[start:stop]
    head_count = stop - start
    tail_count = len(all_rows) - tail_start
    rows = np.empty(head_count + tail_count, np.uint32)
    weights = np.empty(head_count + tail_count)
    _copy_rows(all_rows[start:], all_weights[start:], rows, weights, head_count, 1.0)
    _copy_rows(
        all_rows[tail_start:],
        all_weights[tail_start:],
        rows[head_count:],
        weights[head_count:],
        tail_count,
        tail_fraction,
    )
    return rows, weights


@subroutine
def _copy_rows(
    source_rows: np.ndarray,
    source_weights: np.ndarray,
    target_rows: np.ndarray,
    target_weights: np.ndarray,
    count: int,
    fraction: float,
) -> None:
    for index in range(count):
        row = source_rows[index]
        weight = source_weights[index] * fraction
        target_rows[index] = row
        target_weights[index] = weight


@subroutine
def sum_class_weights(
    class_weights: np.ndarray, buffers: PartitionBuffers, labels: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> None:
    """Fill `class_weights` (class,) with the sum of the `weights` of `rows` in each class."""
    partial_sums = buffers.partial_class_weights
    for index in range(len(rows)):
        partial_sums[labels[rows[index]], index & _PARTIAL_SUM_COUNT - 1] += weights[index]
    for label in range(len(class_weights)):
        class_weights[label] = 0.0
        for index in range(_PARTIAL_SUM_COUNT):
            class_weights[label] += partial_sums[label, index]
            partial_sums[label, index] = 0.0


@subroutine
def count_branches(category_count: int) -> int:
    """Return the number of branches of a split on a column. `category_count` is 0 for a numeric column."""
    return category_count if category_count else 2


@compile_subroutine
def partition_rows(
    stack: list[NodeRows],
    buffers: PartitionBuffers,
    entries: EntryTable,
    block: Block,
    split: Split,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Group `rows` of `block` and `weights` by branch in place, missing values last, and push each child on `stack`."""
    column, cut_entry, first_child = split
    category_count = entries.category_counts[column]
    branch_count = count_branches(category_count)
    row_groups, sorted_rows, sorted_weights, group_ends, group_weights, _ = buffers
    bins = block.bins[column]
    bin_entries = block.bin_entries[block.bin_offsets[column] :]
    for index in range(len(rows)):
        row_groups[index] = bin_entries[bins[rows[index]]]
    if category_count:
        _group_by_category(
            buffers, entries.keys[entries.key_offsets[column] :], entries.label_bits, category_count, weights
        )
    else:
        _group_by_threshold(buffers, np.uint32(cut_entry), np.uint32(entries.missing_starts[column]), weights)

    start = 0
    for group in range(branch_count + 1):  # a counting sort: `group_ends` holds the sizes, then the starts
        group_size = group_ends[group]
        group_ends[group] = start
        start += group_size
    for index in range(len(rows)):
        row_group = row_groups[index]
        target = np.uint64(group_ends[row_group])
        group_ends[row_group] += 1
        sorted_rows[target] = rows[index]
        sorted_weights[target] = weights[index]
    _copy_rows(sorted_rows, sorted_weights, rows, weights, len(rows), 1.0)

    missing_start = group_ends[branch_count - 1]
    known_weight = 0.0
    for branch in range(branch_count):
        known_weight += group_weights[branch]
    start = 0
    for branch in range(branch_count):
        fraction = group_weights[branch] / known_weight if known_weight >= EPS else 1 / branch_count
        stop = group_ends[branch]
        stack.append(NodeRows(first_child + branch, rows, weights, start, stop, missing_start, fraction))
        start = stop


@reduction
def _group_by_threshold(
    buffers: PartitionBuffers, cut_entry: np.uint32, missing_start: np.uint32, weights: np.ndarray
) -> None:
    """Convert `buffers.row_groups` from entries to groups, and store each group's size and each branch's weight."""
    row_groups = buffers.row_groups
    left_count = known_count = 0
    left_weight = right_weight = 0.0
    for index in range(len(weights)):
        is_left = row_groups[index] < cut_entry
        is_known = row_groups[index] < missing_start
        weight = weights[index]
        row_groups[index] = 2 - is_left - is_known
        left_count += is_left
        known_count += is_known
        left_weight += weight if is_left else 0.0
        right_weight += weight if is_left != is_known else 0.0
    buffers.group_ends[0] = left_count
    buffers.group_ends[1] = known_count - left_count
    buffers.group_ends[2] = len(weights) - known_count
    buffers.group_weights[0] = left_weight
    buffers.group_weights[1] = right_weight


@subroutine
def _group_by_category(
    buffers: PartitionBuffers, keys: np.ndarray, label_bits: int, category_count: int, weights: np.ndarray
) -> None:
    """As `_group_by_threshold`, for a categorical column whose entries have `keys`."""
    for group in range(category_count + 1):
        buffers.group_ends[group] = 0
        buffers.group_weights[group] = 0.0
    for index in range(len(weights)):
        code = buffers.row_groups[index] = get_group(keys[buffers.row_groups[index]], label_bits)
        buffers.group_ends[code] += 1
        buffers.group_weights[code] += weights[index]
