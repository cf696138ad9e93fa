"""M5 model trees (Quinlan 1992), with a sparse, robust linear model in each leaf. The table has no missing values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from floodfan.trees.structure import TreeStructure

MAX_TERM_COUNT = 4  # keeps a formula readable
_RIDGE_FRACTION = 0.03  # of each column's variance, because lagged observations are nearly collinear
_ROWS_PER_TERM = 8  # a term must remove as much squared error as this many rows contribute
_REWEIGHTING_COUNT = 3
_CHUNK_SIZE = 1000  # rows that fit in the CPU cache

_THRESHOLD_QUANTILES = np.r_[0.01, 0.02, np.arange(1, 25) / 25, 0.98, 0.99]
_CLIP_DEVIATIONS = 3  # mean absolute deviations from the median, so that one outlier cannot cause a split


def fit_linear_model(table: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coefficients (column,), at most `MAX_TERM_COUNT` of them nonzero, and the intercept.

    `table` is (row, column), and `target` (row,). Iteratively reweighted least squares gives absolute loss to the
    residuals above the median, and squared loss to the others.
    """
    augmented = np.empty((len(table), table.shape[1] + 1), order="F")
    np.subtract(table, table[0], out=augmented[:, :-1])  # makes a constant column exactly zero
    augmented[:, -1] = target - target[0]
    for values in augmented.T[:-1]:
        extreme_count = max(np.count_nonzero(values == extreme) for extreme in (values.min(), values.max()))
        if len(values) - extreme_count < _ROWS_PER_TERM * 2:  # a nearly constant column has no identifiable slope
            values[:] = 0
    weights = np.ones(len(augmented))
    for _ in range(_REWEIGHTING_COUNT + 1):
        coefficients = _fit_forward_selection(_compute_scatter_matrix(augmented, weights), len(augmented))
        residuals = target - _sum_terms(coefficients, table)
        intercept = float(np.median(residuals))
        absolute_residuals = abs(residuals - intercept)
        if not absolute_residuals.any():
            break
        weights = 1 / np.maximum(absolute_residuals, np.median(absolute_residuals) or absolute_residuals.mean())
    return coefficients, intercept


def _sum_terms(coefficients: np.ndarray, table: np.ndarray) -> np.ndarray:
    columns = np.flatnonzero(coefficients)
    return table[:, columns] @ coefficients[columns]


def _compute_scatter_matrix(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sums of cross products (column, column) about the weighted means."""
    means = weights @ table / weights.sum()
    sqrt_weights = np.sqrt(weights)
    scatter = np.zeros((table.shape[1], table.shape[1]))
    for start in range(0, len(table), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        deviations = table[rows] - means
        deviations *= sqrt_weights[rows, None]
        scatter += deviations.T @ deviations
    return scatter


def _fit_forward_selection(scatter: np.ndarray, row_count: int) -> np.ndarray:
    """Return ridge coefficients of greedily selected columns. `scatter` has the target last, and is modified."""
    columns = np.arange(len(scatter) - 1)
    scatter[columns, columns] *= 1 + _RIDGE_FRACTION
    partial_scatter = scatter  # with the selected columns regressed out
    is_selected = np.zeros(len(columns), bool)
    for _ in range(MAX_TERM_COUNT):
        variances = np.maximum(partial_scatter[columns, columns], 1e-300)
        gains = np.where(is_selected, 0, partial_scatter[-1, :-1] ** 2) / variances
        best_column = gains.argmax()
        if gains[best_column] <= partial_scatter[-1, -1] * _ROWS_PER_TERM / row_count:
            break
        is_selected[best_column] = True
        pivot_row = partial_scatter[best_column]
        partial_scatter = partial_scatter - np.outer(pivot_row, pivot_row) / pivot_row[best_column]
    selected = columns[is_selected]
    coefficients = np.zeros(len(columns))
    coefficients[selected] = np.linalg.solve(scatter[np.ix_(selected, selected)], scatter[selected, -1])
    return coefficients


class Split(NamedTuple):
    gain: float  # the reduction of row count × standard deviation; 0 if no split is allowed
    column: int
    threshold: float


class Splitter:
    """Finds the threshold, among quantiles of each column, that most reduces the standard deviation of a target."""

    def __init__(self, table: np.ndarray, target: np.ndarray, min_row_count: int) -> None:
        """`table` is (row, column), and `target` (row,). Each side of a split must have `min_row_count` rows."""
        self._target = target
        self._min_row_count = min_row_count
        self._thresholds = np.sort(table.T)[:, ((len(table) - 1) * _THRESHOLD_QUANTILES).astype(int)]
        self._bins = np.array([*map(np.searchsorted, self._thresholds, table.T, strict=True)], np.uint8)

    def find_best_split(self, rows: np.ndarray) -> Split:
        """Return the best split of the rows with the indices `rows`."""
        values = self._target[rows] - np.median(self._target[rows])
        clip_limit = _CLIP_DEVIATIONS * abs(values).mean()
        values = np.clip(values, -clip_limit, clip_limit)
        powers = None, values, values**2
        bin_count = len(_THRESHOLD_QUANTILES) + 1
        bins_by_column = (bins.take(rows).astype(np.intp) for bins in self._bins)
        moments = np.array([[np.bincount(bins, power, bin_count) for power in powers] for bins in bins_by_column])
        left = moments.swapaxes(0, 1).cumsum(axis=2)  # (power, column, bin)
        total = left[..., -1:]
        right = total - left
        is_allowed = np.minimum(left[0], right[0]) >= self._min_row_count
        reductions = _compute_weighted_std(total) - _compute_weighted_std(left) - _compute_weighted_std(right)
        gains = np.where(is_allowed, reductions, 0)[:, :-1]
        column, index = np.unravel_index(gains.argmax(), gains.shape)
        return Split(float(gains[column, index]), int(column), float(self._thresholds[column, index]))


def _compute_weighted_std(moments: np.ndarray) -> np.ndarray:
    """Return count × standard deviation, from the sums of the powers 0, 1 and 2."""
    count, total, sum_of_squares = moments
    return np.sqrt(np.maximum(count * sum_of_squares - total**2, 0))


@dataclass(frozen=True, eq=False)
class ModelTree(TreeStructure):
    """A regression tree with a linear model at every node."""

    coefficients: np.ndarray  # (node, column)
    intercept: np.ndarray  # (node,)
    leaf_cost: np.ndarray  # (node,): the sum of absolute residuals × (n + v) / (n − v), for n rows and v parameters


class _Node(NamedTuple):
    rows: np.ndarray
    coefficients: np.ndarray
    intercept: float
    leaf_cost: float
    split: Split


def fit_model_tree(
    table: np.ndarray,
    target: np.ndarray,
    *,
    regressor_mask: np.ndarray,
    max_leaves: int,
    min_row_count: int,
    smoothing: float,
    root_split: tuple[int, float] | None = None,
) -> ModelTree:
    """Grow a model tree best-first on `table` (row, column) and `target` (row,), and prune it.

    regressor_mask: (column,), the columns that the linear models may use.
    min_row_count: of each leaf.
    smoothing: a node of n rows is fitted to (n × target + `smoothing` × its parent's prediction) / (n + `smoothing`).
        That is M5's smoothing along the path, applied before the fit so that a leaf's model is the whole prediction.
    root_split: the column and the threshold of the first split, in place of the best.
    """
    splitter = Splitter(table, target, min_row_count)
    regressors_by_column = np.ascontiguousarray((table * regressor_mask).T)

    def fit_node(rows: np.ndarray, parent: _Node | None) -> _Node:
        regressors = regressors_by_column.take(rows, axis=1).T
        smoothed_target = target[rows]
        if parent:
            parent_prediction = _sum_terms(parent.coefficients, regressors) + parent.intercept
            smoothed_target += (parent_prediction - smoothed_target) * smoothing / (len(rows) + smoothing)
        coefficients, intercept = fit_linear_model(regressors, smoothed_target)
        absolute_error = abs(target[rows] - _sum_terms(coefficients, regressors) - intercept).sum()
        parameter_count = np.count_nonzero(coefficients) + 1
        leaf_cost = absolute_error * (len(rows) + parameter_count) / max(len(rows) - parameter_count, 1)
        return _Node(rows, coefficients, intercept, leaf_cost, splitter.find_best_split(rows))

    nodes = [fit_node(np.arange(len(table)), None)]
    if root_split:
        nodes[0] = nodes[0]._replace(split=Split(np.inf, *root_split))
    first_child = [0]  # 0 at a leaf
    for _ in range(max_leaves - 1):
        gains = [0 if child else node.split.gain for node, child in zip(nodes, first_child, strict=True)]
        if max(gains) <= 0:
            break
        parent_index = int(np.argmax(gains))
        parent = nodes[parent_index]
        is_left = table[parent.rows, parent.split.column] <= parent.split.threshold
        first_child[parent_index] = len(nodes)
        nodes += [fit_node(parent.rows[side], parent) for side in (is_left, ~is_left)]
        first_child += [0, 0]
    return _build_pruned_tree(nodes, np.array(first_child))


def _build_pruned_tree(nodes: list[_Node], first_child: np.ndarray) -> ModelTree:
    """A node becomes a leaf if it then costs no more than its best subtree."""
    leaf_cost = np.array([node.leaf_cost for node in nodes])
    min_cost = leaf_cost.copy()
    branch_count = np.zeros(len(nodes), np.int64)
    for node in np.flatnonzero(first_child)[::-1]:
        subtree_cost = min_cost[first_child[node] : first_child[node] + 2].sum()
        if subtree_cost < leaf_cost[node]:
            min_cost[node] = subtree_cost
            branch_count[node] = 2
    return ModelTree.from_links(
        first_child,
        column=np.array([node.split.column for node in nodes]),
        threshold=np.array([node.split.threshold for node in nodes]),
        branch_count=branch_count,
        coefficients=np.array([node.coefficients for node in nodes]),
        intercept=np.array([node.intercept for node in nodes]),
        leaf_cost=leaf_cost,
    )
