"""The policies that set a reservoir's target release."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class FreeRelease:
    """All outlets are fully open."""


@dataclass(frozen=True)
class RuleRelease:
    """The reservoir's operating rules by level and season, and at least its minimum release."""


@dataclass(frozen=True, eq=False)
class ReleasePlan:
    """A target release that is constant within each period. The first period has no start, and the last no end."""

    starts_s: np.ndarray  # (period,), ascending, in seconds from the start of the routing
    release_m3s: np.ndarray  # (period,), or (period, lane); inf opens all outlets

    def __post_init__(self) -> None:
        if not 0 < len(self.starts_s) == len(self.release_m3s) or not (np.diff(self.starts_s) > 0).all():
            raise ValueError("starts_s must ascend, and have one value for each row of release_m3s")
        if not (self.release_m3s >= 0).all():
            raise ValueError("release_m3s must be at least 0, and not NaN")

    @classmethod
    def hold(cls, release_m3s: ArrayLike) -> Self:
        """Return the plan that keeps one release, such as the latest: one value, or (lane,)."""
        return cls(np.zeros(1), np.asarray(release_m3s, float)[None])

    def compute_step_means(self, times_s: np.ndarray) -> np.ndarray:
        """Return the mean target between `times_s`, as (step, lane or 1). It is NaN in a step with open outlets."""
        bounds_s = np.union1d(times_s, self.starts_s.clip(times_s[0], times_s[-1]))
        periods = np.maximum(self.starts_s.searchsorted(bounds_s[:-1], "right") - 1, 0)
        volumes_m3 = self.release_m3s.reshape(len(self.starts_s), -1)[periods] * np.diff(bounds_s)[:, None]
        means_m3s = np.add.reduceat(volumes_m3, bounds_s.searchsorted(times_s[:-1])) / np.diff(times_s)[:, None]
        return np.where(np.isinf(means_m3s), np.nan, means_m3s)


type ReleasePolicy = FreeRelease | RuleRelease | ReleasePlan
