"""The options of C4.5, and the measures that they select: impurity for splitting, error estimates for pruning.

For every criterion, impurity times weight follows from the total weight and a sum of one term per class. A row that
crosses a threshold therefore changes two terms, whatever the number of classes.
"""

from dataclasses import dataclass
from functools import cache
from math import inf, lgamma, log, sqrt
from numbers import Integral, Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from floodfan.trees.compilation import approximate_log2, inline_subroutine, kernel, subroutine
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

EPS = 1e-6  # J48's tolerance for equality, which determines how it breaks ties

CRITERIA = "gain_ratio", "gain", "gini", "mdl"
GAIN_RATIO, GAIN, GINI, MDL = range(len(CRITERIA))

_TERM_TABLE_SIZE = 1 << 14


@dataclass(frozen=True, kw_only=True)
class C45Options:
    """How a tree is grown and pruned. The defaults are those of J48."""

    criterion: str = "gain_ratio"
    min_weight: float = 2  # required in each of at least two branches of a split
    confidence: float = 0.25  # a lower value prunes more
    prune: bool = True
    subtree_raising: bool = True
    max_leaves: int | None = None

    def __post_init__(self) -> None:
        if self.criterion not in CRITERIA:
            raise InputError(Message("trees.criterion_invalid", value=repr(self.criterion), choices=list(CRITERIA)))
        if not (isinstance(self.min_weight, Real) and 0 < self.min_weight < inf):
            raise InputError(Message("trees.min_weight_invalid", value=repr(self.min_weight)))
        if not (isinstance(self.confidence, Real) and 1e-6 <= self.confidence <= 0.5):
            raise InputError(Message("trees.confidence_invalid", value=repr(self.confidence)))
        for name in ("prune", "subtree_raising"):
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_):
                raise InputError(Message("trees.boolean_required", name=name, value=repr(value)))
        if self.max_leaves is not None:
            validate_integer("max_leaves", self.max_leaves, minimum=1)


def validate_integer(name: str, value: object, minimum: int) -> None:
    """Raise `InputError` unless `value`, the argument called `name`, is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(Message("trees.integer_required", name=name, value=repr(value), minimum=minimum))


class Criterion(NamedTuple):
    """A split criterion, in the form that kernels take."""

    kind: int  # an index into CRITERIA
    class_count: int
    term_table: np.ndarray  # the terms of the integer weights 0, 1, 2, ...; empty for entropy
    padding: float  # added to a total weight before its term is computed
    padding_term: float


def build_criterion(name: str, class_count: int) -> Criterion:
    """Return the criterion called `name`, one of `CRITERIA`, for `class_count` classes."""
    kind = CRITERIA.index(name)
    # Kononenko (1995): the multinomial code of the labels, plus the code of the class counts.
    padding = class_count - 1.0 if kind == MDL else 0.0
    return Criterion(kind, class_count, _build_term_table(kind), padding, _evaluate_term(kind, padding))


@subroutine
def compute_term(criterion: Criterion, weight: float) -> float:
    """Return the term of `weight` w: w log2(w) for entropy, w² for Gini, and log2(w!) for MDL."""
    if criterion.kind == GAIN_RATIO or criterion.kind == GAIN:
        return _compute_entropy_term(weight)
    index = np.uint32(min(abs(weight), _TERM_TABLE_SIZE - 1.0))
    return criterion.term_table[index] if index == weight else _evaluate_term(criterion.kind, weight)


@inline_subroutine
def _compute_entropy_term(weight: float) -> float:
    term = weight * approximate_log2(weight)
    return term if weight >= EPS else 0.0


@subroutine
def convert_to_terms(criterion: Criterion, weights: np.ndarray, count: int) -> None:
    """Replace the first `count` elements of `weights` by their terms."""
    if criterion.kind == GAIN_RATIO or criterion.kind == GAIN:
        for index in range(count):
            weights[index] = _compute_entropy_term(weights[index])
    else:
        for index in range(count):
            weights[index] = compute_term(criterion, weights[index])


@subroutine
def compute_impurity(criterion: Criterion, weight: float, total_term: float, class_term_sum: float) -> float:
    """Return impurity times `weight`, in bits except for Gini. `total_term` is the term of `weight` plus padding."""
    if criterion.kind == GINI:
        return weight - class_term_sum / weight if weight > 0 else 0.0
    return total_term - criterion.padding_term - class_term_sum


@subroutine
def _evaluate_term(kind: int, weight: float) -> float:
    """Return the term of `weight` for MDL if that is the `kind`, and otherwise for Gini."""
    if weight < EPS:
        return 0.0
    return lgamma(weight + 1) / log(2.0) if kind == MDL else weight * weight


@cache
def _build_term_table(kind: int) -> np.ndarray:
    size = _TERM_TABLE_SIZE if kind in (GINI, MDL) else 0
    return np.array([_evaluate_term(kind, float(weight)) for weight in range(size)])


class Confidence(NamedTuple):
    """The confidence level of the pessimistic error estimate."""

    level: float
    z: float  # the standard normal quantile at 1 - level


def build_confidence(level: float) -> Confidence:
    """Return `level`, rounded to float32 as in J48, with its normal quantile."""
    level = float(np.float32(level))
    return Confidence(level, NormalDist().inv_cdf(1 - level))


def find_majority_class(class_weights: np.ndarray) -> np.ndarray:
    """Return the class with the greatest weight in each row of `class_weights` (row, class). The first wins a tie."""
    labels = np.empty(len(class_weights), np.int64)
    _fill_majority_labels(np.require(class_weights, float, ["C_CONTIGUOUS", "WRITEABLE"]), labels)
    return labels


@kernel
def _fill_majority_labels(class_weights: np.ndarray, labels: np.ndarray) -> None:
    for row in range(len(labels)):
        labels[row] = _find_majority_label(class_weights[row])


@subroutine
def _find_majority_label(class_weights: np.ndarray) -> int:
    majority_label = 0
    majority_weight = 0.0
    for label in range(len(class_weights)):
        is_greater = class_weights[label] - majority_weight > EPS
        majority_label = label if is_greater else majority_label
        majority_weight = class_weights[label] if is_greater else majority_weight
    return majority_label


@subroutine
def sum_weight_and_errors(class_weights: np.ndarray) -> tuple[float, float]:
    """Return the sum of `class_weights` (class,), and the weight outside the majority class."""
    total_weight = 0.0
    for weight in class_weights:
        total_weight += weight
    return total_weight, total_weight - class_weights[_find_majority_label(class_weights)]


@subroutine
def estimate_errors(weight: float, errors: float, confidence: Confidence) -> float:
    """Return the pessimistic errors of a leaf: the upper confidence limit of `errors` among rows of total `weight`.

    As in J48, it is n (q + z²/2n + z √(q (1 − q)/n + z²/4n²)) / (1 + z²/n), with n = `weight` and the
    continuity-corrected rate q = (`errors` + 0.5) / n.
    """
    if weight < EPS:
        return 0.0
    upper_limit = weight
    corrected_errors = max(errors, 1.0) + 0.5
    if corrected_errors < weight:
        rate = corrected_errors / weight
        shrinkage = confidence.z * confidence.z / weight
        margin = confidence.z * sqrt((rate * (1 - rate) + shrinkage / 4) / weight)
        upper_limit = weight * (rate + shrinkage / 2 + margin) / (1 + shrinkage)
    if errors >= 1:
        return upper_limit
    # The normal approximation fails below one error: interpolate linearly from the exact binomial limit for none.
    limit_without_errors = weight * (1 - confidence.level ** (1 / weight))
    return limit_without_errors + errors * (max(upper_limit, 1.0) - limit_without_errors)
