"""What a recommended release plan must respect, and the point downstream that it protects."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import StrictModel

DEFAULT_RISK = 0.05
MAX_RISK = 0.5
DEFAULT_GATE_CHANGE_COUNT = 4


class PlanningSettings(StrictModel):
    """The table `planning` of reservoir.toml, and the options of the same names. A level may name a limit."""

    max_level_m: float | str | None = None
    """The level that the pool must stay below, or a limit's name. A plan requires it or `max_storage_m3`."""
    max_storage_m3: float | None = None
    """That limit as a storage."""
    risk_percent: float | None = Field(default=None, ge=0, le=100 * MAX_RISK)
    """The accepted probability of exceeding that limit at any time. By default 5."""
    end_level_m: float | str | None = None
    """The highest final level of the median member. Without it, the plan returns towards the flood limit, or else the
    normal level, with at most the median peak inflow or the current release.
    """
    end_storage_m3: float | None = None
    """That limit as a storage."""
    max_release_m3s: float | None = Field(default=None, ge=0)
    """The highest release of a plan, such as the safe flow of the channel."""
    ramp_m3s_per_h: float | None = Field(default=None, gt=0)
    """The fastest change of the release. It requires the current release."""
    max_gate_changes: int | None = Field(default=None, ge=1)
    """The most changes to a new release, by default 4. A ramp over several steps is one change."""
    min_gate_interval_h: float | None = Field(default=None, ge=0)
    """The shortest time between the starts of two gate changes."""

    @model_validator(mode="after")
    def _validate_alternatives(self) -> Self:
        for level_name, storage_name in ("max_level_m", "max_storage_m3"), ("end_level_m", "end_storage_m3"):
            if getattr(self, level_name) is not None and getattr(self, storage_name) is not None:
                raise InputError(
                    Message("planning.level_and_storage", level_name=level_name, storage_name=storage_name)
                )
        return self


@dataclass(frozen=True, kw_only=True)
class ReleaseLimits:
    """The limits of one plan. The capacity, the spillway, the minimum release and the dead storage are the reservoir's.

    A gate change is one move to a new release, which takes several steps if the ramp rate requires it.
    """

    max_storage_m3: float
    risk: float = DEFAULT_RISK  # the accepted probability of passing `max_storage_m3` at any time within the horizon
    # The highest storage of the median member at the end. Without it, the plan returns the pool to the flood limit as
    # far as that needs no release above the median member's peak inflow or the current release.
    end_storage_m3: float | None = None
    current_release_m3s: float | None = None  # if it is unknown, the first release counts as a gate change
    max_release_m3s: float = math.inf  # for the gates; the spillway may exceed it
    ramp_m3s_per_h: float = math.inf
    max_gate_change_count: int = DEFAULT_GATE_CHANGE_COUNT
    min_gate_interval_h: float = 0.0  # between the starts of two gate changes

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_storage_m3", 0, 1e15),
            ("risk", 0, MAX_RISK),
            ("end_storage_m3", 0, 1e15),
            ("current_release_m3s", 0, 1e6),
            ("max_release_m3s", 0, math.inf),
            ("ramp_m3s_per_h", 1e-6, math.inf),
            ("max_gate_change_count", 1, math.inf),
            ("min_gate_interval_h", 0, 1e6),
        ):
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(Message("planning.value_out_of_range", name=name, value=value, low=low, high=high))
        if self.current_release_m3s is None and math.isfinite(self.ramp_m3s_per_h):
            raise InputError(Message("planning.current_release_required"))


@dataclass(frozen=True, eq=False)
class DownstreamPoint:
    """A point whose flow is the reservoir's release, routed linearly, plus a flow from elsewhere.

    Both arrays are in the steps of the plan, which must be equal. The objective is the mean of the highest
    `tail_fraction` of the members' peaks at the point: 1 gives their mean, and 0.1 their CVaR at 90%.
    """

    kernel: np.ndarray  # (lag,): the fraction of a step's mean release that arrives 0, 1, ... steps later
    # (step, member): each step's mean, in the same future as that member of the inflow. It includes the water that
    # the reservoir released before the plan's start.
    other_flow_m3s: np.ndarray
    tail_fraction: float = 1.0
    name: str = ""

    def __post_init__(self) -> None:
        if self.kernel.ndim != 1 or not np.isfinite(self.kernel).all() or not self.kernel.sum() > 0:
            raise ValueError("kernel must be one-dimensional and finite, with a positive sum")
        if self.other_flow_m3s.ndim != 2 or not np.isfinite(self.other_flow_m3s).all():
            raise ValueError("other_flow_m3s must be finite, with the shape (step, member)")
        if not 0 < self.tail_fraction <= 1:
            raise ValueError(f"tail_fraction must be above 0 and at most 1, got {self.tail_fraction}")

    def compute_peaks_m3s(self, mean_release_m3s: np.ndarray) -> np.ndarray:
        """Return each member's highest flow at the point within the steps of the (step, member) release."""
        from floodfan.hydrology.reach import convolve_steps  # it imports numba, which an export must not load

        return (convolve_steps(self.kernel, mean_release_m3s) + self.other_flow_m3s).max(axis=0)

    def compute_statistic_m3s(self, peaks_m3s: np.ndarray) -> float:
        """Return the objective for the (member,) `peaks_m3s`."""
        tail_count = self.tail_fraction * len(peaks_m3s)
        weights = (tail_count - np.arange(len(peaks_m3s))).clip(0, 1)
        return float(weights @ np.sort(peaks_m3s)[::-1] / tail_count)


@dataclass(frozen=True)
class RecommendedRelease:
    """A request for the recommended plan, in place of a release policy."""

    limits: ReleaseLimits
