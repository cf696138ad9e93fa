"""C4.5 as a scikit-learn estimator: the encoding of a user's columns and classes, and trees and rules as text."""

import warnings
from copy import copy
from dataclasses import dataclass
from math import floor
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from floodfan.trees.c45.criteria import EPS, C45Options, find_majority_class
from floodfan.trees.c45.tree import C45Tree, fit_tree
from floodfan.trees.dataset import Dataset, validate_no_infinity
from floodfan.trees.rules.extraction import RuleSet, extract_rules
from floodfan.trees.structure import Condition
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

# Results of pandas' infer_dtype.
_NUMERIC_DTYPES = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_CATEGORICAL_DTYPES = {"string", "boolean"}

_TREE_THRESHOLD_DECIMALS = 6  # as J48 prints them


class C45Classifier(ClassifierMixin, BaseEstimator):
    """Quinlan's C4.5. With the defaults it grows the same tree as Weka's J48.

    criterion: "gain_ratio", "gain", "gini" or "mdl".
    min_weight: the rows, or their weight, required in each of at least two branches of a split.
    confidence: of the error estimates in pruning. A lower value prunes more.
    prune, subtree_raising: whether to prune, and whether a node may then be replaced by its largest branch.
    max_leaves: prunes the finished tree to at most this many leaves, weakest link first.
    """

    def __init__(
        self,
        *,
        criterion: str = C45Options.criterion,
        min_weight: float = C45Options.min_weight,
        confidence: float = C45Options.confidence,
        prune: bool = C45Options.prune,
        subtree_raising: bool = C45Options.subtree_raising,
        max_leaves: int | None = C45Options.max_leaves,
    ) -> None:
        self.criterion = criterion
        self.min_weight = min_weight
        self.confidence = confidence
        self.prune = prune
        self.subtree_raising = subtree_raising
        self.max_leaves = max_leaves

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a tree to `X` (row, column) and `y` (row,). A weight counts as that many rows.

        A row whose class is missing only contributes candidate thresholds.
        """
        options = self._build_options()
        X = _validate_features(X)
        encoder = ColumnEncoder.from_table(X)
        labels, classes = _encode_classes(y)
        dataset = _build_dataset(encoder, encoder.encode_table(X), labels, len(classes), sample_weight)
        if dataset.weights.sum() < 2 * options.min_weight <= len(dataset.weights):
            warnings.warn(str(Message("trees.weights_too_small")), stacklevel=2)
        tree = fit_tree(dataset, options)
        has_string_names = all(isinstance(name, str) for name in encoder.names)  # scikit-learn records no others
        validate_data(self, X if has_string_names else dataset.table, skip_check_array=True)
        self.encoder_ = encoder
        self.classes_ = classes
        self.tree_ = tree
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities (row, `classes_`). A missing value or unseen category is split among all branches."""
        table = self._encode_table(X)
        return self.tree_.predict_probabilities(table)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of `X`."""
        labels = find_majority_class(self.predict_proba(X))
        return self.classes_[labels]

    def get_n_leaves(self) -> int:
        """Return the number of leaves, including those that no training row reached."""
        check_is_fitted(self)
        return self.tree_.leaf_count

    def get_depth(self) -> int:
        """Return the number of splits on the longest path."""
        check_is_fitted(self)
        return self.tree_.depth

    def export_text(self) -> str:
        """Return the tree as J48 prints it. A leaf shows its class, training weight and misclassified weight."""
        check_is_fitted(self)
        return self._create_formatter().format_tree(self.tree_)

    def extract_rules(self, X: Any, y: Any, *, max_rules: int | None = None, seed: int = 0) -> Rules:
        """Return ordered rules, as C4.5rules does. `X` and `y` are the training data, which the tree does not store."""
        table = self._encode_table(X)
        labels, classes = _encode_classes(y)
        if not np.array_equal(classes, self.classes_):
            raise InputError(Message("trees.classes_differ", expected=str(self.classes_.tolist())))
        dataset = _build_dataset(self.encoder_, table, labels, len(classes), None)
        return Rules(extract_rules(dataset, self._build_options(), max_rules=max_rules, seed=seed), copy(self))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _build_options(self) -> C45Options:
        return C45Options(**self.get_params())

    def _create_formatter(self) -> _TextFormatter:
        return _TextFormatter(self.encoder_, self.classes_.tolist())

    def _encode_table(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = _validate_features(X)
        if not (self.encoder_.has_names and isinstance(X, pd.DataFrame)):
            validate_data(self, X, reset=False, skip_check_array=True)
        table = self.encoder_.encode_table(X)
        validate_no_infinity(table, self.encoder_.names)
        return table


class Rules:
    """Ordered rules over a classifier's columns and classes. `print` shows them."""

    def __init__(self, rule_set: RuleSet, classifier: C45Classifier) -> None:
        self.rule_set = rule_set
        self._classifier = classifier

    def fired(self, X: Any) -> np.ndarray:
        """Return the index, from 0, of the first rule that matches each row. A missing value fails a condition."""
        return self.rule_set.find_fired_rules(self._classifier._encode_table(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the class of the first rule that matches each row of `X`."""
        return self._classifier.classes_[self.rule_set.labels[self.fired(X)]]

    def __len__(self) -> int:
        """The number of rules, excluding the default."""
        return len(self.rule_set.labels) - 1

    def __repr__(self) -> str:
        return self._classifier._create_formatter().format_rules(self.rule_set)


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Converts a user's columns to the numeric table that the trees take."""

    names: list[Any]
    categories: list[list[Any]]  # by column; empty for a numeric column
    has_names: bool  # false if `names` were generated for an array

    @classmethod
    def from_table(cls, table: pd.DataFrame | np.ndarray) -> Self:
        """Infer the names and categories of the columns of the training `table`."""
        if not isinstance(table, pd.DataFrame):
            return cls([f"x{column}" for column in range(table.shape[1])], [[]] * table.shape[1], has_names=False)
        if table.columns.has_duplicates:
            name = table.columns[table.columns.duplicated()][0]
            raise InputError(Message("trees.column_duplicated", column=str(name)))
        return cls(list(table.columns), [_infer_categories(values) for _, values in table.items()], has_names=True)

    def encode_table(self, table: pd.DataFrame | np.ndarray) -> np.ndarray:
        """Return `table` as floats (row, column): categories as codes, and missing or unseen values as NaN."""
        if not isinstance(table, pd.DataFrame):
            if any(self.categories):
                raise InputError(Message("trees.dataframe_required"))
            return table
        if self.has_names and list(table.columns) != self.names:
            raise InputError(Message("trees.columns_differ", expected=str(self.names), actual=str(list(table.columns))))
        has_numeric_dtypes = all(dtype.kind in "fiu" for dtype in table.dtypes)
        if has_numeric_dtypes and not any(self.categories):
            return table.to_numpy(float, na_value=np.nan)
        encoded = np.empty(table.shape, order="F")
        for column, (name, values) in enumerate(table.items()):
            if self.categories[column]:
                encoded[:, column] = _encode_categories(values, pd.Index(self.categories[column], dtype=object))
            elif values.dtype.kind in "fiu":
                encoded[:, column] = values.to_numpy(float, na_value=np.nan)
            elif values.isna().all() or pd.api.types.infer_dtype(values) in _NUMERIC_DTYPES:
                encoded[:, column] = pd.to_numeric(values).to_numpy(float, na_value=np.nan)
            else:
                raise InputError(Message("trees.column_not_numeric", column=str(name)))
        return encoded


def _infer_categories(values: pd.Series) -> list[Any]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.categories.tolist()
    dtype = pd.api.types.infer_dtype(values)
    if dtype in _CATEGORICAL_DTYPES:
        return sorted(values.dropna().unique().tolist())
    if dtype not in _NUMERIC_DTYPES and values.notna().any():
        raise InputError(Message("trees.column_type_unsupported", column=str(values.name), dtype=dtype))
    return []


def _encode_categories(values: pd.Series | pd.Index, categories: pd.Index) -> np.ndarray:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return np.append(_encode_categories(values.cat.categories, categories), np.nan).take(values.cat.codes)
    codes = categories.get_indexer(values.astype(object))
    return np.where(codes < 0, np.nan, codes)


def _validate_features(X: Any) -> pd.DataFrame | np.ndarray:
    if isinstance(X, pd.DataFrame):
        return X
    try:
        return check_array(X, dtype=np.float64, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        if "convert string" not in str(error):
            raise
        raise InputError(Message("trees.array_not_numeric")) from error


def _encode_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's class code, or -1, and the classes: sorted even for a Categorical, as scorers assume."""
    values = column_or_1d(y, warn=True)
    is_known = ~pd.isna(y if isinstance(y, list) else values).ravel()  # conversion may turn a list's NaN into "nan"
    labels = np.full(len(values), -1)
    labels[is_known], classes = pd.factorize(values[is_known], sort=True)
    if classes.dtype == object and pd.api.types.infer_dtype(classes) in ("boolean", "integer"):
        classes = np.array(classes.tolist())  # the dtype was object only because of missing values
    if classes.dtype.kind == "f" and np.isinf(classes).any():
        raise InputError(Message("trees.class_infinite"))
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns that every value is unique
        check_classification_targets(classes)
    return labels, classes


def _build_dataset(
    encoder: ColumnEncoder, table: np.ndarray, labels: np.ndarray, class_count: int, weights: Any
) -> Dataset:
    if len(labels) != len(table):
        raise InputError(Message("trees.row_counts_differ", row_count=len(table), label_count=len(labels)))
    return Dataset.from_arrays(
        table,
        labels,
        weights=weights,
        category_counts=[len(categories) for categories in encoder.categories],
        class_count=class_count,
        column_names=encoder.names,
    )


@dataclass(frozen=True)
class _TextFormatter:
    """Prints trees in the notation of J48, and rules likewise. The notation is the same in every locale."""

    encoder: ColumnEncoder
    classes: list[Any]

    def format_tree(self, tree: C45Tree) -> str:
        """Return a line for each branch of `tree`."""
        weights = tree.class_weights.sum(axis=1)
        errors = tree.leaf_errors
        lines = []
        for node, depth in tree.iter_nodes():
            line = ""
            if node:
                line = "|   " * (depth - 1) + self._format_condition(tree.get_condition(node), _TREE_THRESHOLD_DECIMALS)
            if not tree.branch_count[node]:
                line += ": " + self._format_prediction(tree.label[node], weights[node], errors[node])
            if line:
                lines.append(line)
        return "\n".join(lines)

    def format_rules(self, rule_set: RuleSet) -> str:
        """Return a line for each rule. Thresholds are exact, so that the text predicts as the program does."""
        lines = []
        for conditions, label, counts in zip(rule_set.conditions, rule_set.labels, rule_set.class_counts, strict=True):
            premise = f"if {' and '.join(map(self._format_condition, conditions))} then" if conditions else "otherwise"
            lines.append(f"{premise} {self._format_prediction(label, counts.sum(), counts.sum() - counts[label])}")
        return "\n".join(lines)

    def _format_condition(self, condition: Condition, decimals: int | None = None) -> str:
        """Without `decimals`, a threshold has the shortest representation that round-trips."""
        column, kind, value = condition
        name = self.encoder.names[column]
        if kind == "=":
            return f"{name} = {self.encoder.categories[column][int(value)]}"
        return f"{name} {kind} {np.format_float_positional(value + 0.0, decimals, trim='-')}"

    def _format_prediction(self, label: int, weight: float, errors: float) -> str:
        error_suffix = f"/{_round_to_hundredths(errors)}" if errors > EPS else ""
        return f"{self.classes[label]} ({_round_to_hundredths(weight)}{error_suffix})"


def _round_to_hundredths(weight: float) -> float:
    """Round half up, as J48 does."""
    return floor(weight * 100 + 0.5) / 100
