"""The cases that rules are fitted to."""

from typing import NamedTuple

import numpy as np

EXACT_DECIMALS = 9  # removes floating-point noise, so that equal changes compare equal


class Cases(NamedTuple):
    """The steps that have a level both at the issue time and one lead time later, in time order."""

    rows: np.ndarray  # (case,): indices into the record
    feature_values: np.ndarray  # (case, feature), with no missing values
    current_levels: np.ndarray
    future_levels: np.ndarray

    @property
    def changes(self) -> np.ndarray:
        return (self.future_levels - self.current_levels).round(EXACT_DECIMALS)

    def select(self, index: slice | np.ndarray) -> Cases:
        return Cases(*(values[index] for values in self))
