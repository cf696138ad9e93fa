"""What the error model reads of the history at an issue time, and of the models' runs without more rain.

*Inputs* are ratios and logarithms, so that a flood beyond the training range looks like the largest in it. *Terms* are
in units of `sqrt_flow`, so they grow with the flood. The network maps the inputs to the weights of the terms. Nothing
here depends on the future rain, the future inflow or the latest flow: see `postprocessing.members`. Stored weights
depend on these formulas.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.hydrology.component import Forcing
from floodfan.postprocessing.network import NamedColumns
from floodfan.simulation.checkpoints import MEMORY_DAYS
from floodfan.simulation.profile import SQRT_FLOW_OFFSET, BasinProfile

MODEL_COUNT = 2
STATE_VARIANT_NAMES = "open_loop", "assimilated", "drier", "wetter"
OPEN_LOOP, ASSIMILATED, DRIER, WETTER = range(len(STATE_VARIANT_NAMES))

_LINEAR_CHANGE = 0.01  # of `sqrt_flow`, as a fraction; an input is logarithmic in a larger change
_COMMITTED_SPANS_DAYS = 12, 45, MEMORY_DAYS
_OBSERVATION_HALF_WEIGHT_DAYS = 10
_MAX_OBSERVATION_AGE_DAYS = 90
_RUNOFF_COEFFICIENT = 0.3
_FREEZING_MIDPOINT_C = 1
_FREEZING_HALF_WIDTH_C = 3


class CommittedSeries(NamedTuple):
    """Series whose leading axes are (step,), or (issue, step). Flows are `sqrt_flow`, and rain is normalised."""

    observed: np.ndarray  # NaN where it is missing or rejected
    recorded_rain: np.ndarray  # likewise
    analyzed_rain: np.ndarray
    simulated: np.ndarray  # (..., model, state variant)


class LastError(NamedTuple):
    """The (issue,) error of the assimilated runs at the last accepted flow before some rows."""

    error: np.ndarray
    age_steps: np.ndarray


class RawForecast(NamedTuple):
    """Forecasts by the two runoff models. The first axis of each array is the issue."""

    leads: np.ndarray  # (issue, lead), in steps
    series: CommittedSeries  # two windows up to the issue; `simulated` goes on, with no more rain or inflow
    temp_c: np.ndarray  # on the steps of `series.simulated`
    context: NamedColumns  # inputs that describe the longer past and the models' states
    last_error: LastError  # before `series`
    issue_hours: np.ndarray  # of the day
    is_weather_observed: bool  # whether future temperature is given, and not climatological
    future_rain: np.ndarray | None  # (issue, step), normalised; None if it is unknown
    is_future_rain_missing: np.ndarray  # (issue, step)
    # With known rain (issue, step, variant and model), and else (issue, lead, member), whose models alternate.
    responses: np.ndarray
    inflow_response: np.ndarray  # (issue, step)
    latest_inflow: np.ndarray  # (issue,): the sum of the upstream inflows, in units of the mean flow

    def take(self, issues: np.ndarray) -> RawForecast:
        return RawForecast(
            leads=self.leads[issues],
            series=CommittedSeries(*(values[issues] for values in self.series)),
            temp_c=self.temp_c[issues],
            context={name: values[issues] for name, values in self.context.items()},
            last_error=LastError(*(values[issues] for values in self.last_error)),
            issue_hours=self.issue_hours[issues],
            is_weather_observed=self.is_weather_observed,
            future_rain=None if self.future_rain is None else self.future_rain[issues],
            is_future_rain_missing=self.is_future_rain_missing[issues],
            responses=self.responses[issues],
            inflow_response=self.inflow_response[issues],
            latest_inflow=self.latest_inflow[issues],
        )


class CommittedFeatures:
    """Inputs from the committed series of `history`, which cover at most `MEMORY_DAYS` before an issue's window."""

    def __init__(self, series: CommittedSeries, weather: Forcing, history: Basin, profile: BasinProfile) -> None:
        self._profile = profile
        self._span_steps = [history.count_steps(days=days) for days in _COMMITTED_SPANS_DAYS]
        self._day_steps = history.count_steps(days=1)
        self._max_age_steps = history.count_steps(days=_MAX_OBSERVATION_AGE_DAYS)
        self._days_of_year = history.days_of_year
        self._last_observed_rows = find_last_valid_rows(series.observed)
        self._errors = series.observed - average_models(series.simulated)

        def compute_change(values: np.ndarray) -> np.ndarray:
            return values - np.roll(values, profile.unit_steps, axis=0)

        observed_change = compute_change(series.observed)
        summands = {
            "count": ~np.isnan(series.observed),
            "flow": series.observed,
            "change": abs(observed_change),
            "recorded_rain": series.recorded_rain,
            "analyzed_rain": np.where(np.isnan(series.recorded_rain), 0, series.analyzed_rain),
        }
        for model in range(MODEL_COUNT):
            open_loop = series.simulated[:, model, OPEN_LOOP]
            simulated_change = np.where(np.isnan(observed_change), np.nan, compute_change(open_loop))
            summands |= {
                f"error_{model}": series.observed - open_loop,
                f"change_error_{model}": abs(observed_change - simulated_change),
                f"rise_{model}": np.maximum(simulated_change, 0),
                f"observed_rise_{model}": np.where(simulated_change > 0, observed_change, 0),
            }
        summands |= {"pet": weather.pet_mm / profile.mean_pet_mm, "temp_c": weather.temp_c}
        self._names = tuple(summands)
        self._totals = np.array(list(summands.values()))
        self._totals[np.isnan(self._totals)] = 0
        self._totals.cumsum(1, out=self._totals)

    def build_context(self, issue_rows: np.ndarray) -> NamedColumns:
        end_rows = issue_rows - self._profile.window_steps
        year_angle = 2 * np.pi * self._days_of_year[issue_rows] / 365.25
        columns = {"year_sin": np.sin(year_angle), "year_cos": np.cos(year_angle)}
        columns["log_pet"] = np.log(self._sum_span(issue_rows, self._day_steps)["pet"] / self._day_steps + 0.05)
        for days, step_count in zip(_COMMITTED_SPANS_DAYS, self._span_steps, strict=True):
            sums = self._sum_span(end_rows, step_count)
            flow = sums["flow"] + SQRT_FLOW_OFFSET * (sums["count"] + 1)
            change = sums["change"] + _LINEAR_CHANGE * flow
            rain = sums["recorded_rain"] + 0.1 * step_count
            span_columns = {
                "observed_fraction": sums["count"] / step_count,
                "log_flow": np.log(flow / (sums["count"] + 1)),
                "log_change": np.log(change / flow),
                "log_rain": np.log(rain / step_count),
                "rain_correction": np.arcsinh((sums["analyzed_rain"] - sums["recorded_rain"]) / rain * 10),
                "log_pet": np.log(sums["pet"] / step_count + 0.05),
                "temp_c": sums["temp_c"] / step_count * self._profile.signatures["has_snow"],
            }
            for model in range(MODEL_COUNT):
                rise = sums[f"rise_{model}"]
                span_columns |= {
                    f"bias_{model}": np.arcsinh(sums[f"error_{model}"] / flow * 5),
                    f"change_error_{model}": np.log(sums[f"change_error_{model}"] / change + 0.1),
                    f"rise_bias_{model}": (sums[f"observed_rise_{model}"] - rise) / (rise + change / 2),
                }
            columns |= {f"{name}_{days}d": values for name, values in span_columns.items()}
        return columns

    def find_last_error(self, rows: np.ndarray) -> LastError:
        last_rows = self._last_observed_rows[rows]
        is_known = (last_rows >= 0) & (rows - last_rows < self._max_age_steps)
        return LastError(
            np.where(is_known, self._errors[last_rows], 0), np.where(is_known, rows - last_rows, self._max_age_steps)
        )

    def _sum_span(self, end_rows: np.ndarray, step_count: int) -> NamedColumns:
        sums = self._totals[:, end_rows] - self._totals[:, np.maximum(end_rows - step_count, 0)]
        return dict(zip(self._names, sums, strict=True))


class IssueFeatures:
    """The (issue,) inputs and terms of `raw`, for a basin with `profile` and steps of `step_h` hours."""

    def __init__(self, raw: RawForecast, profile: BasinProfile, step_h: float) -> None:
        self.raw = raw
        self.profile = profile
        self.step_h = step_h
        self.temp_c = raw.temp_c * profile.signatures["has_snow"]
        self.now = now = raw.series.observed.shape[1] - 1
        """The index of the issue time on the step axis."""
        self._simulated = raw.series.simulated
        self.central = average_models(self._simulated)
        self._flow, self._age_steps = self._fill_flow()
        self.expected = np.maximum(self._flow[:, -1] + self.central[:, now] - self.central[:, now - 1], 0)
        self.level = SQRT_FLOW_OFFSET + (self._flow[:, -1] + self.expected) / 2
        spans = [(now - near, now - far) for near, far in pairwise(profile.lag_steps)]
        self.flow_changes = [self._flow[:, near] - self._flow[:, far] for near, far in spans]
        self.error_changes = [
            change - self.central[:, near] + self.central[:, far]
            for change, (near, far) in zip(self.flow_changes, spans, strict=True)
        ]
        rain = raw.series.analyzed_rain
        self.rain_rises = {
            "rain_rise_0": estimate_rise(rain[:, now], self.level),
            "rain_rise_1": estimate_rise(rain[:, now - profile.unit_steps : now].mean(1), self.level),
        }
        self.terms = self._build_terms()
        self.columns = self._build_columns()

    @property
    def observation_weight(self) -> np.ndarray:
        """(issue,): 1 with a latest flow, and otherwise falling toward 0 with the age of the last one."""
        return np.where(np.isnan(self.raw.series.observed[:, self.now]), self._weigh_age(self._age_steps), 1)

    def select_leads(self, series: np.ndarray, lag: int = 0) -> np.ndarray:
        """Return the (issue, lead, ...) values of the (issue, step, ...) `series`, `lag` steps before each lead."""
        return series[np.arange(len(series))[:, None], self.now + self.raw.leads - lag]

    def _fill_flow(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flow before the latest step, and the age of its last observation. A gap keeps a fading error."""
        observed = self.raw.series.observed[:, :-1]
        central = self.central[:, : self.now]
        steps = np.arange(self.now)
        last_steps = np.maximum.accumulate(np.where(np.isnan(observed), -1, steps), axis=1)
        earlier = self.raw.last_error
        error = np.where(last_steps < 0, earlier.error[:, None], np.take_along_axis(observed - central, last_steps, 1))
        age_steps = steps - last_steps + (last_steps < 0) * earlier.age_steps[:, None]
        return np.maximum(central + self._weigh_age(age_steps) * error, 0), age_steps[:, -1]

    def _weigh_age(self, age_steps: np.ndarray) -> np.ndarray:
        return 1 / (1 + (age_steps * (self.step_h / 24 / _OBSERVATION_HALF_WEIGHT_DAYS)) ** 3)

    def _build_terms(self) -> NamedColumns:
        change = self._simulated[:, self.now] - self._simulated[:, self.now - 1]
        return {
            "level": self.level / 20,
            **{f"change_{model}": change[:, model, ASSIMILATED] for model in range(MODEL_COUNT)},
            "wet_change": (change[..., WETTER] - change[..., ASSIMILATED]).mean(1),
            "error": self._flow[:, -1] - self.central[:, self.now - 1],
            "flow_change_0": self.flow_changes[0],
            "flow_change_1": self.flow_changes[1],
            **self.rain_rises,
        }

    def _build_columns(self) -> NamedColumns:
        series = self.raw.series
        now = self.now
        temp_c = self.temp_c
        columns = {
            **{name: np.array(value) for name, value in self.profile.signatures.items()},
            **self.raw.context,
            "has_latest": ~np.isnan(series.observed[:, now]),
            "log_level": np.log(self.level),
            "is_dry": self._flow[:, -1] == 0,
            "log_age_steps": np.log1p(self._age_steps),
            "log_age_days": np.log1p(self._age_steps * self.step_h / 24),
            "temp_c": temp_c[:, now],
            "freezing_index": compute_freezing_index(temp_c[:, now]) * self.profile.signatures["has_snow"],
            "warming_c": temp_c[:, now] - temp_c[:, now - self.profile.unit_steps],
            "window_temp_c": temp_c[:, now - self.profile.window_steps : now].mean(1),
        }
        changes = {f"flow_change_{index}": change for index, change in enumerate(self.flow_changes)}
        changes |= {f"error_change_{index}": change for index, change in enumerate(self.error_changes)}
        for model in range(MODEL_COUNT):
            for variant, name in enumerate(STATE_VARIANT_NAMES):
                changes[f"error_{model}_{name}"] = self._flow[:, -1] - self._simulated[:, now - 1, model, variant]
        for index, (near, far) in enumerate(pairwise([0, *self.profile.lag_steps])):
            change = self._simulated[:, now - near] - self._simulated[:, now - far]
            changes |= {f"change_{index}_{model}": change[:, model, ASSIMILATED] for model in range(MODEL_COUNT)}
            changes[f"change_{index}_open_loop"] = change[..., OPEN_LOOP].mean(1)
            steps = slice(now - far + 1, now - near + 1)
            recorded_rain = np.sqrt(np.nan_to_num(series.recorded_rain[:, steps]).mean(1))
            storm = np.sqrt(self.profile.storm_mm * self.profile.rain_per_mm)
            columns |= {
                f"rain_{index}": np.arcsinh(recorded_rain / storm * 4),
                f"rain_to_flow_{index}": np.log1p(recorded_rain / self.level),
                f"implied_rain_{index}": (np.sqrt(series.analyzed_rain[:, steps].mean(1)) - recorded_rain) / storm,
                f"missing_rain_{index}": np.isnan(series.recorded_rain[:, steps]).mean(1),
                f"missing_flow_{index}": np.isnan(series.observed[:, steps]).mean(1),
            }
        return columns | {name: compress_change(values / self.level) for name, values in changes.items()}


def average_models(simulated: np.ndarray) -> np.ndarray:
    """Return the mean of the assimilated runs in the (..., model, state variant) `simulated`."""
    return (simulated[..., 0, ASSIMILATED] + simulated[..., 1, ASSIMILATED]) / 2


def compress_change(relative_change: np.ndarray) -> np.ndarray:
    return np.arcsinh(relative_change / _LINEAR_CHANGE)


def compute_freezing_index(temp_c: np.ndarray) -> np.ndarray:
    """Return a smooth step from -1 in frost to 1 in a thaw."""
    return np.tanh((temp_c - _FREEZING_MIDPOINT_C) / _FREEZING_HALF_WIDTH_C)


def estimate_rise(rain: np.ndarray, sqrt_flow: np.ndarray) -> np.ndarray:
    """Return a third of the rise of `sqrt_flow` if a typical fraction of the normalised `rain` ran off at once."""
    return (np.sqrt(_RUNOFF_COEFFICIENT * rain + sqrt_flow**2) - sqrt_flow) / 3
