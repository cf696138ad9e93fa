"""The inflow to a reservoir: one hydrograph, or the members of a forecast."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from floodfan.domain.timeline import to_timedelta
from floodfan.utils.messages import Message

InflowKind = Literal["instants", "means"]


@dataclass(frozen=True, eq=False)
class ReservoirInflow:
    """Instants, which are linear between the bounds of the steps, or the mean of each step. Times have no zone."""

    kind: InflowKind
    bounds: pd.DatetimeIndex  # (step + 1,), ascending
    labels: pd.DatetimeIndex  # (row,): the bounds for instants, and each step's label for means
    flow_m3s: np.ndarray  # (row, member)
    utc_offset_h: float | None = None
    cautions: tuple[Message, ...] = ()
    notes: tuple[Message, ...] = ()

    @classmethod
    def from_members(
        cls,
        members_m3s: np.ndarray,
        basis_time: pd.Timestamp,
        step_h: float,
        current_m3s: float | np.ndarray,
        utc_offset_h: float | None = None,
    ) -> Self:
        """Return a forecast's members, which are (lead, member), from `basis_time`, the end of the last observed step.

        Daily flows are means. Others are instants that start at `current_m3s`, or if it is NaN at their first lead's.
        """
        bounds = pd.date_range(basis_time, periods=len(members_m3s) + 1, freq=to_timedelta(step_h), unit="s")
        if step_h == 24:
            return cls(kind="means", bounds=bounds, labels=bounds[:-1], flow_m3s=members_m3s, utc_offset_h=utc_offset_h)
        first_m3s = np.where(np.isnan(current_m3s), members_m3s[0], current_m3s)
        flow_m3s = np.vstack([first_m3s, members_m3s])
        return cls(kind="instants", bounds=bounds, labels=bounds, flow_m3s=flow_m3s, utc_offset_h=utc_offset_h)

    @property
    def times_s(self) -> np.ndarray:
        """The bounds, in seconds from the first."""
        return np.asarray((self.bounds - self.bounds[0]).total_seconds())

    @property
    def mean_flow_m3s(self) -> np.ndarray:
        """The mean of each step, as (step, member)."""
        return self.flow_m3s if self.kind == "means" else (self.flow_m3s[:-1] + self.flow_m3s[1:]) / 2

    @property
    def member_count(self) -> int:
        return self.flow_m3s.shape[1]

    @property
    def label_step_h(self) -> float:
        """The step that determines how labels are written: 24 if all are at midnight, which gives dates."""
        return 24 if self.labels.is_normalized else 1
