"""The declaration of a model parameter, and parameter sets with named columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from floodfan.utils.messages import Message

_MIN_STANDARD_DEVIATION = 1e-12
_UNIT_LABELS = {
    "per day": Message("model.unit_per_day"),
    "per step": Message("model.unit_per_step"),
    "hours": Message("model.unit_hours"),
}


class PriorScale(Enum):
    """The quantity over which a prior is uniform."""

    VALUE = "the value"
    LOG_VALUE = "the log of the value"
    TIME_CONSTANT = "the log of the time constant in hours"  # of a recession per day
    STEP_TIME_CONSTANT = "the log of the time constant in steps"  # of a recession per step
    OUTFLOW_SUM = "KI + KG"
    OUTFLOW_SHARE = "KG / (KI + KG)"


class PriorRange(NamedTuple):
    """The support of a uniform prior. `low` and `high` are values of the quantity that `scale` names."""

    low: float
    high: float
    scale: PriorScale = PriorScale.VALUE


class Bounds(NamedTuple):
    """The values that have a physical meaning. The upper bounds of depths and exponents only catch entry errors."""

    low: float
    high: float
    high_included: bool = True

    def __str__(self) -> str:
        return str(self.describe())

    def describe(self) -> Message:
        if self.high_included:
            return Message("model.closed_interval", low=self.low, high=self.high)
        return Message("model.half_open_interval", low=self.low, high=self.high)


@dataclass(frozen=True)
class Parameter:
    """The annotation of one field in a component's NamedTuple of parameters."""

    meaning: Message
    unit: str  # as written in parameters.csv
    bounds: Bounds
    prior: PriorRange

    @property
    def unit_label(self) -> Message | str:
        """The unit for display. A symbol such as mm needs no translation."""
        return _UNIT_LABELS.get(self.unit, self.unit)


@dataclass(frozen=True, eq=False)
class ParameterSets:
    """Parameter values of the shape (member, parameter), with a name for each column."""

    names: tuple[str, ...]
    values: np.ndarray

    def __post_init__(self) -> None:
        if self.values.shape[1:] != (len(self.names),):
            raise ValueError(f"expected values of shape (member, {len(self.names)}), got {self.values.shape}")

    @classmethod
    def from_mapping(cls, values: Mapping[str, float]) -> ParameterSets:
        """Return the single parameter set `values`, with its columns in the order of the keys."""
        return cls(tuple(values), np.array([list(values.values())], float))

    def __len__(self) -> int:
        return len(self.values)

    def includes_any(self, names: Iterable[str]) -> bool:
        return not set(self.names).isdisjoint(names)

    def get_column(self, name: str) -> np.ndarray:
        """Return a view of the parameter `name`, of the shape (member,)."""
        return self.values[:, _find_columns(self.names, (name,))[0]]

    def select_columns(self, names: tuple[str, ...]) -> np.ndarray:
        """Return the parameters `names` in that order, as (member, parameter). Raise ValueError if one is missing."""
        return self.values if names == self.names else self.values[:, _find_columns(self.names, names)]

    def select_members(self, index: slice | np.ndarray) -> ParameterSets:
        """Return the rows that `index` selects: a slice, a boolean mask or an array of indices."""
        return ParameterSets(self.names, self.values[index])


@cache
def _find_columns(names: tuple[str, ...], required_names: tuple[str, ...]) -> np.ndarray:
    if missing_names := [name for name in required_names if name not in names]:
        raise ValueError(f"the parameter sets have no column {', '.join(missing_names)}")
    return np.array([names.index(name) for name in required_names], int)


def get_declarations(parameter_tuple: type) -> dict[str, Any]:
    """Return the `Annotated` metadata of each field of the NamedTuple `parameter_tuple`, in field order."""
    hints = get_type_hints(parameter_tuple, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def find_nearest_set(rows: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the row of the (set, parameter) array `rows` that is closest to `target`, in standard deviations."""
    standardized_offsets = (rows - target) / np.maximum(rows.std(0), _MIN_STANDARD_DEVIATION)
    return rows[(standardized_offsets**2).sum(1).argmin()]
