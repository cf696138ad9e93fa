"""A C4.5 tree: its growth on several threads, its pessimistic pruning with subtree raising, and its predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from threading import Lock
from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import (
    EPS,
    C45Options,
    Confidence,
    Criterion,
    build_confidence,
    build_criterion,
    estimate_errors,
    find_majority_class,
    sum_weight_and_errors,
)
from floodfan.trees.c45.encoding import (
    Block,
    CompactionBuffers,
    EntryTable,
    allocate_compaction_buffers,
    compact_block,
    encode_dataset,
    find_thresholds,
)
from floodfan.trees.c45.partition import (
    NodeRows,
    PartitionBuffers,
    Split,
    allocate_partition_buffers,
    assign_rows,
    count_branches,
    gather_rows,
    partition_rows,
    sum_class_weights,
)
from floodfan.trees.c45.splits import SplitSearch, allocate_split_search, find_best_split, is_splittable
from floodfan.trees.compilation import kernel, subroutine
from floodfan.trees.dataset import Dataset, validate_table
from floodfan.trees.structure import TreeStructure
from floodfan.utils.compilation import compile_subroutine
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.threads import get_thread_count, run_in_threads

MAX_NODE_COUNT = 5_000_000
MAX_CLASS_WEIGHT_COUNT = 100_000_000  # nodes times classes
_TASKS_PER_THREAD = 8
_MAX_SMALL_NODE_SIZE = 1000  # in rows: such a node is not worth dividing among threads
_COMPACTION_RATIO = 4  # a block's rows over a node's, from which the node gets its own block
_RECORD_LENGTH = 6  # a node's index, first child, column, two adjacent entries, and errors as a leaf
_CHUNK_VALUE_COUNT = 1 << 17  # in a prediction, so that a row-major copy stays in the CPU cache
_MAGNITUDE_MASK = (1 << 63) - 1  # of a float64: all bits but the sign
_INFINITY_BITS = int(np.float64(inf).view(np.int64))  # only NaN has a greater magnitude
_SPLIT_DTYPE = np.dtype(
    [(name, np.uint32) for name in ("column", "first_child", "branch_count", "is_numeric")]
    + [(name, np.int64) for name in ("sign_mask", "threshold_key")]
)

# Constants of J48.
_MIN_ERROR_REDUCTION = 1e-3  # in training errors, for a subtree not to be collapsed
_PRUNING_TOLERANCE = 0.1 + EPS  # the pessimistic errors that a smaller tree may add


@dataclass(frozen=True, eq=False)
class C45Tree(TreeStructure):
    """A classification tree, as plain data."""

    branch_fraction: np.ndarray  # (node,): the fraction that it receives of a row that lacks its parent's split value
    class_weights: np.ndarray  # (node, class): the weight of the training rows that reached it

    @cached_property
    def class_proportions(self) -> np.ndarray:
        """(node, class). A leaf that no training row reached has those of its parent."""
        class_weights = self._fill_empty_leaves()
        return class_weights / class_weights.sum(axis=1, keepdims=True)

    @cached_property
    def label(self) -> np.ndarray:
        """The class that each node predicts."""
        return find_majority_class(self._fill_empty_leaves())

    @property
    def leaf_errors(self) -> np.ndarray:
        """The training weight that each node would misclassify as a leaf."""
        return self.class_weights.sum(axis=1) - self.class_weights[np.arange(len(self.class_weights)), self.label]

    def predict_probabilities(self, table: np.ndarray) -> np.ndarray:
        """Return the class probabilities (row, class) of `table` (row, column)."""
        return self.average_over_leaves(table, self.class_proportions)

    def average_over_leaves(self, table: np.ndarray, node_values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `node_values` (node, value) over the leaves that each row of `table` reaches.

        The result has shape (row, value). An unknown category code counts as a missing value.
        """
        table = validate_table(table, min_column_count=self._min_column_count)
        node_values = np.ascontiguousarray(node_values, float)
        averages = np.zeros((len(table), node_values.shape[1]))
        stack = np.empty(len(self.column), np.uint64), np.empty(len(self.column))
        chunk_size = _CHUNK_VALUE_COUNT // max(table.shape[1], 1) + 1
        for start in range(0, len(table), chunk_size):
            chunk = slice(start, start + chunk_size)
            table_bits = np.ascontiguousarray(table[chunk]).view(np.int64)
            table_bits.flags.writeable = False  # otherwise numba would compile again for a read-only table
            _accumulate_leaf_values(
                table_bits, self._splits, self.branch_fraction, node_values, *stack, averages[chunk]
            )
        return averages

    @cached_property
    def _min_column_count(self) -> int:
        return int(self.column.max()) + 1

    @cached_property
    def _splits(self) -> np.ndarray:
        """A record of `_SPLIT_DTYPE` for each node."""
        splits = np.empty(len(self.column), _SPLIT_DTYPE)
        splits["column"] = self.column
        splits["first_child"] = self.first_child
        splits["branch_count"] = self.branch_count
        splits["is_numeric"] = ~np.isnan(self.threshold)
        splits["sign_mask"] = np.where(self.threshold < 0, _MAGNITUDE_MASK, 0)
        splits["threshold_key"] = (self.threshold + 0.0).view(np.int64) ^ splits["sign_mask"]  # -0.0 becomes 0.0
        return splits

    def _fill_empty_leaves(self) -> np.ndarray:
        is_empty = self.class_weights.sum(axis=1) < EPS
        return self.class_weights[np.where(is_empty, self.parent, np.arange(len(self.class_weights)))]


@kernel
def _accumulate_leaf_values(
    table_bits: np.ndarray,
    splits: np.ndarray,
    branch_fraction: np.ndarray,
    node_values: np.ndarray,
    pending_nodes: np.ndarray,
    pending_weights: np.ndarray,
    averages: np.ndarray,
) -> None:
    """Traverse the tree depth-first with each row of `table_bits`, the bit patterns of a float64 table.

    Each step waits for the previous comparison, which is a third faster on integers. Non-negative floats have the order
    of their bit patterns. Negative ones have the reverse order, which the `sign_mask` of a negative threshold undoes.
    """
    one = np.uint64(1)
    for row in range(len(table_bits)):
        row_bits = table_bits[row]
        node = pending_count = np.uint64(0)
        weight = 1.0
        while True:
            split = splits[node]
            while split.is_numeric:
                bits = row_bits[split.column]
                node = np.uint64(split.first_child)
                if bits & _MAGNITUDE_MASK <= _INFINITY_BITS:
                    node += np.uint64(bits ^ split.sign_mask > split.threshold_key)
                else:
                    pending_nodes[pending_count] = node + one
                    pending_weights[pending_count] = weight * branch_fraction[node + one]
                    pending_count += one
                    weight *= branch_fraction[node]
                split = splits[node]
            if split.branch_count:
                code = np.int64(row_bits[split.column]).view(np.float64)
                if 0 <= code < split.branch_count and code == int(code):
                    node = split.first_child + np.uint64(code)
                    continue
                for branch in range(split.branch_count):
                    child = pending_nodes[pending_count] = split.first_child + np.uint64(branch)
                    pending_weights[pending_count] = weight * branch_fraction[child]
                    pending_count += np.uint64(branch_fraction[child] > 0)
            else:
                for index in range(node_values.shape[1]):
                    averages[row, index] += weight * node_values[node, index]
            if not pending_count:
                break
            pending_count -= one
            node = pending_nodes[pending_count]
            weight = pending_weights[pending_count]


class _MutableTree(NamedTuple):
    """A tree under construction, with an element per node. Siblings are adjacent, and follow their parent."""

    column: np.ndarray  # -1 at a leaf
    threshold: np.ndarray
    cut_entry: np.ndarray  # the first entry above the threshold
    first_child: np.ndarray
    leaf_errors: np.ndarray  # the training errors that the node would make as a leaf


def fit_tree(dataset: Dataset, options: C45Options) -> C45Tree:
    """Encode `dataset`, then grow, collapse and prune a tree on it."""
    entries, block = encode_dataset(dataset)
    criterion = build_criterion(options.criterion, dataset.class_count)
    records = _grow_tree(entries, block, criterion, float(options.min_weight), _select_root_rows(dataset))
    mutable_tree = _build_mutable_tree(records, dataset, block)
    _collapse_tree(mutable_tree, dataset.category_counts)

    class_weights = np.zeros((len(mutable_tree.column), dataset.class_count))
    split_columns = mutable_tree.column[mutable_tree.column >= 0]
    has_missing_values = bool(np.any((entries.missing_starts < block.bin_counts)[split_columns]))
    _weigh_and_prune_tree(
        mutable_tree,
        entries,
        block,
        allocate_partition_buffers(len(dataset.table), dataset.category_counts, dataset.class_count),
        _select_root_rows(dataset),
        class_weights,
        build_confidence(options.confidence),
        bool(options.prune),
        bool(options.subtree_raising),
        has_missing_values,
    )

    tree = _freeze_tree(mutable_tree, dataset.category_counts, class_weights)
    return tree if options.max_leaves is None else tree.prune_weakest_links(tree.leaf_errors, options.max_leaves)


def _select_root_rows(dataset: Dataset) -> NodeRows:
    rows = np.flatnonzero(dataset.labels >= 0)
    return NodeRows(0, rows.astype(np.uint32), dataset.weights[rows], 0, len(rows), len(rows), 0.0)


def _build_mutable_tree(records: np.ndarray, dataset: Dataset, block: Block) -> _MutableTree:
    """Convert the `records` of `_grow_tree`, and find the thresholds. `block` has all the rows of `dataset`."""
    first_child, column = np.ascontiguousarray(records[:, 1:3].T, np.int64)
    threshold = np.full(len(records), np.nan)
    cut_entry = np.zeros(len(records), np.int64)
    for index in np.intersect1d(column, np.flatnonzero(dataset.category_counts == 0)):
        nodes = np.flatnonzero(column == index)
        adjacent_entries = records[nodes, 3:5].astype(np.int64)
        threshold[nodes], cut_entry[nodes] = find_thresholds(
            dataset.table[:, index], block.bins[index], adjacent_entries
        )
    return _MutableTree(column, threshold, cut_entry, first_child, records[:, 5].copy())


def _freeze_tree(mutable_tree: _MutableTree, category_counts: np.ndarray, class_weights: np.ndarray) -> C45Tree:
    """Drop the pruned nodes."""
    column = mutable_tree.column
    branch_count = np.where(column < 0, 0, np.where(category_counts, category_counts, 2)[column])
    tree = C45Tree.from_links(
        mutable_tree.first_child,
        column=column,
        threshold=mutable_tree.threshold,
        branch_count=branch_count,
        branch_fraction=class_weights.sum(axis=1),
        class_weights=class_weights,
    )
    # `branch_fraction` still holds the node weights: normalise them among siblings.
    tree.branch_fraction[1:] /= np.bincount(tree.parent[1:], tree.branch_fraction[1:])[tree.parent[1:]]
    tree.branch_fraction[0] = 1
    return tree


def _grow_tree(
    entries: EntryTable, block: Block, criterion: Criterion, min_weight: float, root: NodeRows
) -> np.ndarray:
    """Grow an unpruned tree on the rows of `root`, which are reordered in place, and return a record for each node.

    The thread count affects only the numbering of the nodes, because a node's split depends only on its rows.
    """
    max_node_count = min(MAX_NODE_COUNT, MAX_CLASS_WEIGHT_COUNT // criterion.class_count)
    thread_count = get_thread_count()
    max_task_weight = root.total_weight / (_TASKS_PER_THREAD * thread_count) if thread_count > 1 else inf
    bin_count = int(block.bin_counts.max())
    task_records = []
    pending = [root]
    node_count = 1
    node_count_lock = Lock()

    def grow_subtrees(tasks: Iterator[NodeRows]) -> None:
        nonlocal node_count
        search = allocate_split_search(entries, criterion, min_weight, bin_count)
        compaction_buffers = allocate_compaction_buffers(bin_count)
        buffers = allocate_partition_buffers(root.row_count, entries.category_counts, criterion.class_count)
        for task in tasks:
            split_once = bool(task.row_count > _MAX_SMALL_NODE_SIZE and task.total_weight > max_task_weight)
            records, added_count, children = _grow_subtree(
                entries, block, search, compaction_buffers, buffers, task._replace(node=0), split_once, max_node_count
            )
            with node_count_lock:
                offset = node_count - 1
                node_count += added_count
            if node_count > max_node_count:
                raise InputError(Message("trees.too_many_nodes", limit=max_node_count))
            # Convert the node and its first child from the subtree's numbering to the whole tree's.
            records = records.reshape(-1, _RECORD_LENGTH)
            records[:, :2] += offset
            records[0, 0] = task.node
            task_records.append(records)
            pending.extend([child._replace(node=child.node + offset) for child in children])

    while pending:
        largest_first = sorted(pending, key=lambda task: task.start - task.stop)
        pending.clear()
        run_in_threads(grow_subtrees, [iter(largest_first)] * min(thread_count, len(largest_first)))
    all_records = np.concatenate(task_records)
    return all_records[all_records[:, 0].argsort()]


@kernel
def _grow_subtree(
    entries: EntryTable,
    root_block: Block,
    search: SplitSearch,
    compaction_buffers: CompactionBuffers,
    buffers: PartitionBuffers,
    root: NodeRows,
    split_once: bool,
    max_node_count: int,
) -> tuple[np.ndarray, int, list[NodeRows]]:
    """Grow the subtree of `root`, or with `split_once` only its first split.

    Return the concatenated node records, the number of nodes added, and the nodes that remain to be grown. The rows of
    those nodes, like those of `root`, index `root_block`.
    """
    class_weights = np.empty(search.criterion.class_count)
    stack = [root]
    blocks = [root_block]  # the block that each element of `stack` indexes
    records = np.empty(_RECORD_LENGTH)
    used_length = 0
    node_count = len(stack)  # not the literal 1, for which numba would compile the callees a second time
    while len(stack) and node_count <= max_node_count:
        node_rows = stack.pop()
        block = blocks.pop()
        rows, weights = gather_rows(node_rows)
        sum_class_weights(class_weights, buffers, block.labels, rows, weights)
        weight, errors = sum_weight_and_errors(class_weights)
        column = low_entry = high_entry = -1
        if is_splittable(search, class_weights, weight, errors):
            block_rows = rows
            if _COMPACTION_RATIO * len(rows) <= len(block.labels):
                block = compact_block(block, rows, compaction_buffers)
                block_rows = np.empty(len(rows), np.uint32)
                for index in range(len(rows)):
                    block_rows[index] = index
            column, low_entry, high_entry = find_best_split(
                entries, block, search, block_rows, weights, class_weights, weight
            )
            if column >= 0:
                if split_once:
                    block = root_block
                    block_rows = rows
                split = Split(column, high_entry, node_count)
                partition_rows(stack, buffers, entries, block, split, block_rows, weights)
        if used_length == len(records):
            old_records = records
            records = np.empty(2 * used_length)
            for index in range(used_length):
                records[index] = old_records[index]
        for field in (node_rows.node, node_count, column, low_entry, high_entry):
            records[used_length] = field
            used_length += 1
        records[used_length] = errors
        used_length += 1
        while len(blocks) < len(stack):
            blocks.append(block)
            node_count += 1
        if split_once:
            break
    return records[:used_length], node_count - 1, stack


@kernel
def _collapse_tree(tree: _MutableTree, category_counts: np.ndarray) -> None:
    """Turn into a leaf each node of `tree` whose subtree does not reduce the training errors."""
    subtree_errors = np.empty(len(tree.leaf_errors))
    for node in range(len(subtree_errors) - 1, -1, -1):
        subtree_errors[node] = tree.leaf_errors[node]
        if tree.column[node] >= 0:
            subtree_errors[node] = 0.0
            for branch in range(count_branches(category_counts[tree.column[node]])):
                subtree_errors[node] += subtree_errors[tree.first_child[node] + branch]
            if subtree_errors[node] >= tree.leaf_errors[node] - _MIN_ERROR_REDUCTION:
                tree.column[node] = -1


@kernel
def _weigh_and_prune_tree(
    tree: _MutableTree,
    entries: EntryTable,
    block: Block,
    buffers: PartitionBuffers,
    root: NodeRows,
    class_weights: np.ndarray,
    confidence: Confidence,
    prune: bool,
    subtree_raising: bool,
    has_missing_values: bool,
) -> None:
    """Fill `class_weights` (node, class) from the rows of `root` and, with `prune`, prune `tree` in place.

    `has_missing_values` must be true if any column that the tree splits on has a missing value.
    """
    subtree_errors = np.empty(len(class_weights))  # pessimistic
    row_counts = np.empty(len(class_weights), np.int64)
    stack = [root]
    while len(stack):
        node_rows = stack.pop()
        rows, weights = gather_rows(node_rows)
        if node_rows.node >= 0:
            node = node_rows.node
            sum_class_weights(class_weights[node], buffers, block.labels, rows, weights)
            subtree_errors[node] = _estimate_leaf_errors(class_weights[node], confidence)
            row_counts[node] = len(rows)
            if tree.column[node] >= 0:
                if prune:  # the complement marks the post-order visit, after the children have been pruned
                    stack.append(assign_rows(~node, rows, weights))
                partition_rows(stack, buffers, entries, block, _get_split(tree, node), rows, weights)
            continue

        node = ~node_rows.node
        errors_as_leaf = subtree_errors[node]
        errors_as_tree = largest_weight = 0.0
        largest_child = largest_start = start = 0
        for branch in range(count_branches(entries.category_counts[tree.column[node]])):
            child = tree.first_child[node] + branch
            weight = sum_weight_and_errors(class_weights[child])[0]
            if largest_weight - weight < EPS:
                largest_child = child
                largest_weight = weight
                largest_start = start
            errors_as_tree += subtree_errors[child]
            start += row_counts[child]

        errors_if_raised = inf
        if subtree_raising and tree.column[largest_child] >= 0:
            if has_missing_values:
                rerouted_rows = assign_rows(largest_child, rows, weights)
                base_errors = 0.0
            else:
                largest_stop = largest_start + row_counts[largest_child]
                rerouted_rows = NodeRows(largest_child, rows, weights, 0, largest_start, largest_stop, 1.0)
                base_errors = subtree_errors[largest_child]
            errors_if_raised = base_errors + _estimate_rerouted_errors(
                tree,
                entries,
                block,
                buffers,
                rerouted_rows,
                class_weights,
                confidence,
                has_missing_values,
                errors_as_tree + _PRUNING_TOLERANCE - base_errors,
            )

        if errors_as_leaf - min(errors_as_tree, errors_if_raised) < _PRUNING_TOLERANCE:
            tree.column[node] = -1
        elif errors_if_raised - errors_as_tree < _PRUNING_TOLERANCE:
            tree.column[node] = tree.column[largest_child]
            tree.threshold[node] = tree.threshold[largest_child]
            tree.cut_entry[node] = tree.cut_entry[largest_child]
            tree.first_child[node] = tree.first_child[largest_child]
            stack.append(assign_rows(node, rows, weights))
        else:
            subtree_errors[node] = errors_as_tree


@compile_subroutine
def _estimate_rerouted_errors(
    tree: _MutableTree,
    entries: EntryTable,
    block: Block,
    buffers: PartitionBuffers,
    root: NodeRows,
    class_weights: np.ndarray,
    confidence: Confidence,
    has_missing_values: bool,
    max_errors: float,
) -> float:
    """With `has_missing_values`, return the pessimistic errors of a subtree that gets these rows instead of its own.

    Otherwise its own rows would reach the same leaves as before. `root` then holds only the other rows, and the result
    is the increase that they cause. The sum stops early once it exceeds `max_errors`.
    """
    errors = 0.0
    leaf_class_weights = np.empty(class_weights.shape[1])
    stack = [root]
    while len(stack) and errors <= max_errors:
        node_rows = stack.pop()
        rows, weights = gather_rows(node_rows)
        node = node_rows.node
        if not len(rows):
            continue
        if tree.column[node] >= 0:
            partition_rows(stack, buffers, entries, block, _get_split(tree, node), rows, weights)
            continue
        sum_class_weights(leaf_class_weights, buffers, block.labels, rows, weights)
        if not has_missing_values:
            errors -= _estimate_leaf_errors(class_weights[node], confidence)
            for label in range(len(leaf_class_weights)):
                leaf_class_weights[label] += class_weights[node, label]
        errors += _estimate_leaf_errors(leaf_class_weights, confidence)
    return errors


@subroutine
def _get_split(tree: _MutableTree, node: int) -> Split:
    return Split(tree.column[node], tree.cut_entry[node], tree.first_child[node])


@subroutine
def _estimate_leaf_errors(class_weights: np.ndarray, confidence: Confidence) -> float:
    weight, errors = sum_weight_and_errors(class_weights)
    return estimate_errors(weight, errors, confidence)
