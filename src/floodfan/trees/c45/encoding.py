"""The training table as small integers, so that the growth of a tree never sorts.

An *entry* is a distinct pair of a column's value and a class. A column's entries are numbered by increasing value, with
those of missing values last. Summing a node's weights by entry therefore sorts its rows. A node with few rows would
visit mostly empty entries, so it first copies its rows to a `Block`, which keeps only the entries that they use.
"""

from typing import NamedTuple

import numpy as np

from floodfan.trees.c45.criteria import EPS
from floodfan.trees.compilation import kernel, subroutine
from floodfan.trees.dataset import Dataset
from floodfan.utils.compilation import compile_subroutine
from floodfan.utils.threads import partition_range, run_in_threads

# Constants of J48.
_MIN_VALUE_GAP = 1e-5  # between two values that a threshold may separate
_HIGH_CARDINALITY_RATIO = 0.3  # categories per row, from which a column is left out of the average gain

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplicative hash: 2 ** 64 over the golden ratio
_RUN_LENGTH = 64  # `compact_block` skips unused bins in runs of this length


class Block(NamedTuple):
    """Rows of the training table. A column has a histogram bin for each entry that these rows use."""

    bins: np.ndarray  # (column, row)
    labels: np.ndarray  # (row,)
    bin_counts: np.ndarray  # (column,)
    bin_entries: np.ndarray  # the entry of each bin, increasing within a column
    bin_offsets: np.ndarray  # (column,): where each column starts in `bin_entries`


class EntryTable(NamedTuple):
    """The entries of all columns. An entry's key is `group << label_bits | class`.

    In a numeric column, `group` is the first entry that a threshold can separate from this one. In a categorical
    column, it is the category's code, or the category count for a missing value.
    """

    keys: np.ndarray
    key_offsets: np.ndarray  # (column,): where each column starts in `keys`
    label_bits: int
    missing_starts: np.ndarray  # (column,): the first entry of a missing value
    category_counts: np.ndarray  # (column,)
    is_averaged: np.ndarray  # (column,): whether its gain counts in the average that a split must reach


@subroutine
def get_group(key: int, label_bits: int) -> np.uint32:
    return np.uint32(key >> label_bits)


@subroutine
def get_label(key: int, label_bits: int) -> np.uint32:
    return np.uint32(np.uint32(key) & (1 << label_bits) - 1)


def encode_dataset(dataset: Dataset) -> tuple[EntryTable, Block]:
    """Return the entries of `dataset`, and the block of all its rows, in which each bin is the entry of that number."""
    row_count, column_count = dataset.table.shape
    category_counts = dataset.category_counts
    labels = np.maximum(dataset.labels, 0).astype(np.uint32)  # an unlabelled row's entry never gets any weight
    label_bits = (dataset.class_count - 1).bit_length()
    key_bits = max(row_count, int(category_counts.max())).bit_length() + label_bits
    key_type = np.uint32 if key_bits <= 32 else np.uint64
    column_keys = [np.empty(0)] * column_count
    column_bins = [np.empty(0)] * column_count
    missing_starts = np.empty(column_count, np.int64)

    def encode_columns(columns: range) -> None:
        for column in columns:
            row_entries, values, entry_labels = _encode_column(dataset.table[:, column], labels)
            if category_counts[column]:
                groups = np.minimum(values, category_counts[column])
            else:
                groups = values.searchsorted(values + _MIN_VALUE_GAP, side="right")
            column_keys[column] = groups.astype(key_type) << label_bits | entry_labels
            column_bins[column] = row_entries
            missing_starts[column] = values.searchsorted(np.inf)

    run_in_threads(encode_columns, partition_range(column_count))
    entry_counts = np.array([len(keys) for keys in column_keys])
    keys = np.concatenate(column_keys)
    column_keys.clear()
    bins = np.stack(column_bins, dtype=_select_index_type(max(entry_counts.max(), dataset.class_count)))

    has_high_cardinality = (category_counts > 0) & (_HIGH_CARDINALITY_RATIO * row_count - category_counts <= EPS)
    is_averaged = ~has_high_cardinality | has_high_cardinality.all()
    key_offsets = entry_counts.cumsum() - entry_counts
    entries = EntryTable(keys, key_offsets, label_bits, missing_starts, category_counts, is_averaged)
    identity = np.arange(entry_counts.max(), dtype=np.uint32)
    return entries, Block(bins, labels.astype(bins.dtype), entry_counts, identity, np.zeros(column_count, np.int64))


def _select_index_type(count: int) -> type[np.unsignedinteger]:
    """Return the type of an index below `count`. 16 bits halve the memory and cache misses of a large fit."""
    return np.uint16 if count <= 1 << 16 else np.uint32


def _encode_column(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's entry, and each entry's value and class. A missing value becomes infinite."""
    values = np.fmin(values, np.inf)
    first_rows, codes = np.empty((2, len(values)), np.uint32)
    entry_count = _factorize_pairs(values, labels, np.full(2 * len(values), -1, np.int32), first_rows, codes)
    order = values.take(first_rows[:entry_count]).argsort()
    entries_by_code = np.empty(entry_count, _select_index_type(entry_count))
    entries_by_code[order] = np.arange(entry_count, dtype=entries_by_code.dtype)
    first_rows = first_rows.take(order)
    return entries_by_code.take(codes), values.take(first_rows), labels.take(first_rows)


@kernel
def _factorize_pairs(
    values: np.ndarray, labels: np.ndarray, hash_table: np.ndarray, first_rows: np.ndarray, codes: np.ndarray
) -> int:
    """Number the distinct pairs of `values` and `labels` by first occurrence in `codes`, and return their count.

    `hash_table` starts filled with -1, and uses linear probing. `first_rows` receives the first row of each pair.
    """
    capacity = np.uint64(len(hash_table))
    half_width = np.uint64(32)
    pair_count = 0
    for row in range(len(values)):
        bits = np.float64(values[row]).view(np.uint64) + labels[row] * _HASH_MULTIPLIER
        slot = ((bits ^ bits >> half_width) * _HASH_MULTIPLIER >> half_width) * capacity >> half_width
        while hash_table[slot] >= 0:
            first_row = first_rows[np.uint32(hash_table[slot])]
            if values[first_row] == values[row] and labels[first_row] == labels[row]:
                break
            slot = (slot + np.uint64(1)) % capacity
        else:
            hash_table[slot] = pair_count
            first_rows[pair_count] = row
            pair_count += 1
        codes[row] = hash_table[slot]
    return pair_count


def find_thresholds(
    values: np.ndarray, row_entries: np.ndarray, adjacent_entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds of splits on one column, and the first entry above each.

    `values` and `row_entries` (row,) are the whole column. `adjacent_entries` (split, 2) are those on either side of
    each split. As in J48, a threshold is the greatest of `values` that does not exceed their midpoint.
    """
    entry_values = np.empty(int(row_entries.max()) + 1)
    entry_values[row_entries] = values
    low, high = entry_values[adjacent_entries.T]
    cut_entries = entry_values.searchsorted(np.minimum(low / 2 + high / 2, np.nextafter(high, low)), side="right")
    return entry_values[cut_entries - 1] + 0.0, cut_entries  # the sum turns -0.0 into 0.0


class CompactionBuffers(NamedTuple):
    """One thread's scratch arrays for `compact_block`. The flags are 0 between calls."""

    is_bin_used: np.ndarray  # of bytes
    flag_words: np.ndarray  # (run, 8): a view of `is_bin_used` as 64-bit words
    new_bins: np.ndarray


def allocate_compaction_buffers(bin_count: int) -> CompactionBuffers:
    """Return buffers for blocks of up to `bin_count` bins in a column."""
    flag_words = np.zeros((bin_count // _RUN_LENGTH + 1, _RUN_LENGTH // 8), np.uint64)
    return CompactionBuffers(flag_words.view(np.uint8).ravel(), flag_words, np.empty(bin_count, np.uint32))


@compile_subroutine
def compact_block(block: Block, rows: np.ndarray, buffers: CompactionBuffers) -> Block:
    """Return a block of the `rows` of `block`, in that order."""
    column_count = len(block.bins)
    capacity = 1
    for column in range(column_count):
        capacity += min(block.bin_counts[column], len(rows))
    compacted = Block(
        np.empty((column_count, len(rows)), block.bins.dtype),
        np.empty(len(rows), block.bins.dtype),
        np.empty(column_count, np.int64),
        np.empty(capacity, np.uint32),
        np.empty(column_count, np.int64),
    )
    _copy_block(block, rows, buffers, compacted)
    return compacted


@subroutine
def _copy_block(source: Block, rows: np.ndarray, buffers: CompactionBuffers, target: Block) -> None:
    is_bin_used, flag_words, new_bins = buffers
    for index in range(len(rows)):
        target.labels[index] = source.labels[rows[index]]
    offset = 0
    for column in range(len(source.bins)):
        source_bins = source.bins[column]
        target_bins = target.bins[column]
        for index in range(len(rows)):
            source_bin = target_bins[index] = source_bins[rows[index]]
            is_bin_used[source_bin] = 1
        source_entries = source.bin_entries[source.bin_offsets[column] :]
        target_entries = target.bin_entries[offset:]
        source_count = source.bin_counts[column]
        target_count = np.uint64(0)
        for run in range(source_count // _RUN_LENGTH + 1):
            flags = np.uint64(0)
            for word in range(_RUN_LENGTH // 8):
                flags |= flag_words[run, word]
            if flags:
                for signed_bin in range(run * _RUN_LENGTH, min((run + 1) * _RUN_LENGTH, source_count)):
                    source_bin = np.uint32(signed_bin)
                    new_bins[source_bin] = target_count
                    target_entries[target_count] = source_entries[source_bin]
                    target_count += is_bin_used[source_bin]
                for word in range(_RUN_LENGTH // 8):
                    flag_words[run, word] = 0
        for index in range(len(rows)):
            target_bins[index] = new_bins[target_bins[index]]
        target.bin_offsets[column] = offset
        target.bin_counts[column] = target_count
        offset += target.bin_counts[column]
