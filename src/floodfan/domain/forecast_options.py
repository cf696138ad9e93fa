"""The options of a forecast, a hindcast and critical rainfall, as picklable values that do not depend on a record.

`io.what_if` parses them from text and files, and `forecasting.request` resolves them against a basin.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

import pandas as pd

from floodfan.domain.observations import ScenarioTable
from floodfan.domain.release_limits import RecommendedRelease
from floodfan.domain.release_policies import ReleasePolicy
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.domain.suspect_values import RulingOption
from floodfan.domain.timeline import count_steps
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

DEFAULT_PERCENTS = (5, 25, 50, 75, 95)
DEFAULT_CRITICAL_PROBABILITIES = 0.2, 0.5  # a cautious one, and the one at which a bulletin calls a stage likely
MAX_SCENARIO_COUNT = 12  # of rain options, and of plans for one inflow

_DEFAULT_HORIZON_H = 48
_MIN_DEFAULT_HORIZON_STEPS = 5

HindcastRain = Literal["observed", "unknown"]
RainKeyword = Literal["observed", "unknown", "none"]


class RainPeriod(NamedTuple):
    """Rain that falls at a constant rate."""

    total_mm: float
    duration: pd.Timedelta


@dataclass(frozen=True)
class RainTotals:
    """Consecutive periods of rain from the issue time, with no rain after the last."""

    label: str
    periods: tuple[RainPeriod, ...]

    def count_steps(self, step_h: float) -> list[int]:
        """Return the length of each period in steps of `step_h` hours."""
        return [count_steps(period.duration, step_h) for period in self.periods]


type RainOption = RainKeyword | RainTotals | ScenarioTable


class FlowPeriod(NamedTuple):
    """A constant discharge."""

    flow_m3s: float
    duration: pd.Timedelta


@dataclass(frozen=True)
class InflowPlan:
    """A planned upstream release: consecutive periods from the issue time, then `final_flow_m3s` up to the horizon."""

    label: str
    inflow_name: str  # normalised; may be empty if the basin has one inflow
    periods: tuple[FlowPeriod, ...]
    final_flow_m3s: float


type Releases = Mapping[str, ReleasePolicy | RecommendedRelease]
"""What a reservoir may release, by label. The first is the forecast's own, and the others are compared with it."""

type ReleaseReader = Callable[[ReservoirConfig, ReservoirInflow, float | None], Releases]
"""Returns the releases that a user stated, for a reservoir, the steps of a forecast, and the latest release in m³/s."""


@dataclass(frozen=True, kw_only=True)
class ForecastOptions:
    """What a user requests of one forecast. A time without a zone is on the record's clock."""

    at: pd.Timestamp | None = None  # the issue time; by default, the last row with an observation
    now: pd.Timestamp | None = None  # the present; by default, the system clock's time
    until: pd.Timestamp | date | None = None  # later observations are dropped; a date includes the whole day
    horizon: pd.Timedelta | None = None
    rains: tuple[RainOption, ...] = ("unknown",)  # the primary scenario, then the alternatives
    inflow_plans: tuple[InflowPlan, ...] = ()  # a second plan for the same inflow is an alternative
    relative_soil_moisture: float | None = None  # overrides the simulated tension water, from 0 to 1
    percents: tuple[float, ...] = DEFAULT_PERCENTS  # of the quantiles, ascending
    thresholds_m3s: tuple[float, ...] | None = None  # by default, the scheme's
    rulings: tuple[RulingOption, ...] = ()
    read_releases: ReleaseReader | None = None  # by default, a reservoir follows its rules or holds its release

    def __post_init__(self) -> None:
        if not 1 <= len(self.rains) <= MAX_SCENARIO_COUNT:
            raise InputError(
                Message("forecasting.rain_count_invalid", rain_count=len(self.rains), max_count=MAX_SCENARIO_COUNT)
            )


@dataclass(frozen=True, kw_only=True)
class HindcastOptions:
    """What a user requests of a hindcast."""

    leads: tuple[pd.Timedelta, ...]
    start: pd.Timestamp | None = None  # the first issue time; by default, the first row after the scheme's record
    rain: HindcastRain = "unknown"
    percents: tuple[float, ...] = DEFAULT_PERCENTS  # of the quantiles, ascending

    def __post_init__(self) -> None:
        if not isinstance(self.rain, str) or self.rain not in ("observed", "unknown"):
            raise InputError(Message("forecasting.hindcast_rain_invalid", rain=str(self.rain)))
        if not self.leads:
            raise InputError(Message("forecasting.leads_missing"))


@dataclass(frozen=True, kw_only=True)
class CriticalRainfallOptions:
    """What a user requests of a table of critical rainfall."""

    relative_soil_moistures: tuple[float, ...] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # ascending
    durations: tuple[pd.Timedelta, ...] | None = None  # by default, the usual ones that the step resolves
    probabilities: tuple[float, ...] = DEFAULT_CRITICAL_PROBABILITIES  # ascending
    thresholds_m3s: tuple[float, ...] | None = None  # by default, the scheme's
    at: pd.Timestamp | None = None  # the reference time; by default, a typical rainless one in the flood season


def count_default_horizon_steps(step_h: float) -> int:
    """Return the default horizon in steps of `step_h` hours: 2 days, or 5 steps if that is longer."""
    return max(round(_DEFAULT_HORIZON_H / step_h), _MIN_DEFAULT_HORIZON_STEPS)


def count_storm_horizon_steps(storm_step_count: int, step_h: float) -> int:
    """Return the default horizon, extended until the runoff of a storm of `storm_step_count` steps has passed."""
    default_steps = count_default_horizon_steps(step_h)
    return max(default_steps, storm_step_count + default_steps // 2)
