"""What the error model reads for each lead, and the batch of all its features.

The *dry* features describe the runs without more rain. The *wet* ones describe what a stated future rain adds to them,
and are 0 until it falls. `postprocessing.features` defines inputs and terms. Stored weights depend on these formulas.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from floodfan.postprocessing.features import (
    ASSIMILATED,
    DRIER,
    MODEL_COUNT,
    OPEN_LOOP,
    WETTER,
    IssueFeatures,
    compute_freezing_index,
    estimate_rise,
)
from floodfan.postprocessing.network import Array, NamedColumns, stack_columns
from floodfan.simulation.profile import SQRT_FLOW_OFFSET

BASIN_SPECIFIC_INPUTS = "year_sin", "year_cos", "day_sin", "day_cos"
"""Their meaning depends on the hemisphere and the clock, so only adaptation to a basin learns them."""

_THAW_RISE_PER_C = 0.01
_MAX_RANDOM_WALK_STEPS = 48
_CERTAIN_SNOW_MARGIN_C = 3
_WET_SCALE_PER_RAIN_RISE = 0.12
_MIN_WET_SCALE = 1e-4  # of `level`; it keeps ratios finite before the rain falls


class Inputs[Value](NamedTuple):
    """A value for the inputs of each of the network's three stacks."""

    issue: Value
    dry: Value
    wet: Value


class WetBatch(NamedTuple):
    """What a stated future rain adds to the `sqrt_flow`. Arrays are (issue, lead), unless noted."""

    inputs: Array  # (issue, lead, input)
    terms: Array  # (issue, lead, term): corrections to `rise`
    rise: Array  # according to the two models
    scale: Array  # the expected magnitude of its error
    trust: Array  # in the network's correction: 1 within the record, and falling toward 0 far beyond it


class FeatureBatch(NamedTuple):
    """Arrays are float32, with the leading axes (issue,) or (issue, lead)."""

    issue_inputs: Array  # (issue, input)
    issue_terms: Array  # (issue, term): corrections to `expected`
    expected: Array  # (issue,): the latest `sqrt_flow`, as the earlier observations and the models suggest it
    latest: Array  # (issue,): the latest observed `sqrt_flow`, or NaN
    level: Array  # (issue,): the scale of `sqrt_flow`
    dry_inputs: Array  # (issue, lead, input)
    dry_terms: Array  # (issue, lead, term): corrections to `base`
    base: Array  # (issue, lead): the `sqrt_flow` without more rain or inflow
    scale: Array  # (issue, lead): the expected magnitude of its error
    phase: Array  # (issue, lead): the lead time on the scale along which errors decorrelate
    inflow_response: Array  # (issue, lead), in units of the mean flow
    wet: WetBatch | None  # with known rain
    member_responses: Array  # (issue, lead, member), in units of the mean flow; None with known rain


class LeadFeatures:
    """The features of the leads of `issue.raw`."""

    def __init__(self, issue: IssueFeatures) -> None:
        self._issue = issue
        self._raw = raw = issue.raw
        self._profile = issue.profile
        self._level = issue.level[:, None]
        self._issue_indices = np.arange(len(raw.leads))[:, None]
        self._at_leads = issue.select_leads
        self._trend_steps = np.minimum(raw.leads, issue.profile.unit_steps)
        self._central = self._at_leads(issue.central)
        self._no_future_rain = np.zeros(raw.inflow_response.shape)
        self._dry_rain_terms = self._build_rain_terms(self._no_future_rain)
        self._scale = self._compute_scale()
        self._dry_terms = self._build_dry_terms()
        wet_columns: NamedColumns = {}
        if raw.future_rain is not None:
            self._describe_stated_rain(raw.future_rain)
            wet_columns = self._build_wet_columns(raw.future_rain)
        self.columns = Inputs(issue.columns, self._build_dry_columns(), wet_columns)

    def build_batch(self, inputs: Inputs[np.ndarray]) -> FeatureBatch:
        """`inputs` has `columns` as arrays."""
        issue = self._issue
        raw = self._raw
        wet = None
        if raw.future_rain is not None:
            record_sqrt_flow = self._profile.to_sqrt_flow(np.array(self._profile.max_flow_m3s))
            trust = (1 + (self._wet_rise / record_sqrt_flow) ** 4) ** -0.25
            terms = stack_columns(self._wet_terms)
            wet = WetBatch(inputs.wet, terms, *map(_to_float32, (self._wet_rise, self._wet_scale, trust)))
        batch = FeatureBatch(
            issue_inputs=inputs.issue,
            issue_terms=stack_columns(issue.terms),
            expected=issue.expected,
            latest=raw.series.observed[:, issue.now],
            level=issue.level,
            dry_inputs=inputs.dry,
            dry_terms=stack_columns(self._dry_terms),
            base=self._central + (issue.expected - issue.central[:, issue.now])[:, None] / 2,
            scale=self._scale,
            phase=np.log(raw.leads + (self._profile.unit_steps - 1) / 2),
            inflow_response=self._at_future_leads(raw.inflow_response),
            wet=wet,
            member_responses=raw.responses if wet is None else None,
        )
        arrays = {name: values for name, values in batch._asdict().items() if isinstance(values, np.ndarray)}
        return batch._replace(**{name: _to_float32(values) for name, values in arrays.items()})

    def _compute_scale(self) -> np.ndarray:
        issue = self._issue
        simulated = self._raw.series.simulated[..., ASSIMILATED]
        rises = self._at_leads(simulated) - simulated[:, None, issue.now]
        recent_change = abs(issue.flow_changes[0]) + abs(issue.flow_changes[1])
        scale = 0.05 * self._level + 0.15 * abs(rises).sum(-1) + 0.05 * self._central
        scale += 0.15 * recent_change[:, None] * np.sqrt(np.minimum(self._raw.leads, _MAX_RANDOM_WALK_STEPS))
        return scale * np.sqrt(self._trend_steps / self._profile.unit_steps)

    def _build_dry_terms(self) -> NamedColumns:
        issue = self._issue
        now = issue.now
        simulated = self._raw.series.simulated
        at_leads = [self._at_leads(simulated, lag) for lag in range(3)]
        rises = at_leads[0] - simulated[:, None, now]
        errors = issue.expected[:, None, None] - simulated[:, None, now, :, ASSIMILATED]
        issue_central = issue.central[:, [now]]
        # An error that was observed in high flow recedes with the flow.
        recession = np.minimum((self._central + SQRT_FLOW_OFFSET) / (issue_central + SQRT_FLOW_OFFSET), 1) - 1
        thaw_c = np.maximum(issue.temp_c, 0)
        thaw_means_c = [self._at_leads(thaw_c), *self._average_before(thaw_c, [0, *self._profile.lag_steps[1::2]])]
        return {
            "scale": self._scale,
            **self._build_model_terms(rises, at_leads),
            **{f"positive_rise_{model}": np.maximum(rises[..., model, ASSIMILATED], 0) for model in range(MODEL_COUNT)},
            **{f"error_{model}": errors[..., model] for model in range(MODEL_COUNT)},
            "model_difference": at_leads[0][..., 1, ASSIMILATED] - at_leads[0][..., 0, ASSIMILATED],
            "receded_error": errors.mean(-1) * recession,
            "recession": self._level * recession / 4,
            "latest_change": (issue_central - issue.central[:, [now - 1]]) * self._trend_steps,
            "flow_change_0": issue.flow_changes[0][:, None] * self._trend_steps,
            **{f"flow_change_{index}": issue.flow_changes[index][:, None] for index in (1, 3)},
            **{f"error_change_{index}": issue.error_changes[index][:, None] for index in (0, 2, 4)},
            **{name: values[:, None] for name, values in issue.rain_rises.items()},
            **self._dry_rain_terms,
            **{
                f"thaw_{index}": _THAW_RISE_PER_C * self._level * (mean_c - thaw_c[:, [now]])
                for index, mean_c in enumerate(thaw_means_c)
            },
        }

    def _build_model_terms(self, rises: np.ndarray, at_leads: list[np.ndarray]) -> NamedColumns:
        """Arrays are (issue, lead, model, variant). `at_leads` has the valid time, and the two steps before it."""
        terms: NamedColumns = {}
        for model in range(MODEL_COUNT):
            flows = [values[..., model, ASSIMILATED] for values in at_leads]
            terms |= {
                f"rise_{model}": rises[..., model, ASSIMILATED],
                f"open_loop_rise_{model}": rises[..., model, OPEN_LOOP] - rises[..., model, ASSIMILATED],
                f"slope_{model}": (flows[0] - flows[1]) * self._trend_steps,
                f"previous_slope_{model}": (flows[1] - flows[2]) * self._trend_steps,
            }
        return terms | {
            "wetter_rise": (rises[..., WETTER] - rises[..., ASSIMILATED]).mean(-1),
            "drier_rise": (rises[..., DRIER] - rises[..., ASSIMILATED]).mean(-1),
        }

    def _build_rain_terms(self, future_rain: np.ndarray) -> NamedColumns:
        """Return the rises that the rain in each span before the valid time would give."""
        rain = np.hstack([np.nan_to_num(self._raw.series.recorded_rain), future_rain])
        liquid_rain = rain
        warm_rain = 0 * rain
        if self._profile.signatures["has_snow"]:
            temp_c = self._issue.temp_c
            liquid_rain = rain * (1 + compute_freezing_index(temp_c + _CERTAIN_SNOW_MARGIN_C)) / 2
            warm_rain = rain * (1 + compute_freezing_index(temp_c)) / 2
        lags = [0, *self._profile.lag_steps[:-1]]
        means = self._average_before(liquid_rain, lags)
        terms = {f"rain_{index}": estimate_rise(mean, self._level) for index, mean in enumerate(means)}
        terms |= {f"low_flow_rain_{index}": estimate_rise(means[index], self._level / 4) for index in range(2)}
        warm_means = self._average_before(warm_rain, lags[::2])
        return terms | {f"warm_rain_{index}": estimate_rise(mean, self._level) for index, mean in enumerate(warm_means)}

    def _build_dry_columns(self) -> NamedColumns:
        raw = self._raw
        issue = self._issue
        leads = raw.leads
        unit_steps = self._profile.unit_steps
        temp_c = self._at_leads(issue.temp_c)
        cumulative_temp_c = issue.temp_c.cumsum(1)
        mean_temp_c = (self._at_leads(cumulative_temp_c) - cumulative_temp_c[:, [issue.now]]) / leads
        day_angle = 2 * np.pi / 24 * ((raw.issue_hours[:, None] + leads * issue.step_h) % 24)
        return {
            "log_lead_steps": np.log(leads),
            "log_lead_units": np.log(leads / unit_steps),
            "inverse_lead": 1 / leads,
            "is_rain_known": np.array(raw.future_rain is not None),
            "is_weather_observed": np.array(raw.is_weather_observed),
            "missing_rain": np.sqrt(self._at_future_leads(raw.is_future_rain_missing.cumsum(1)) / leads),
            "log_simulated": np.log(self._central + SQRT_FLOW_OFFSET),
            "valid_temp_c": temp_c,
            "valid_freezing_index": compute_freezing_index(temp_c) * self._profile.signatures["has_snow"],
            "mean_warming_c": mean_temp_c - issue.temp_c[:, [issue.now]],
            "valid_warming_c": temp_c - self._at_leads(issue.temp_c, unit_steps),
            "day_sin": np.sin(day_angle) * (issue.step_h < 24),
            "day_cos": np.cos(day_angle) * (issue.step_h < 24),
            "log_scale": np.log(self._scale / self._level),
            **{name: np.arcsinh(3 * term / self._scale) for name, term in self._dry_terms.items() if name != "scale"},
        }

    def _describe_stated_rain(self, future_rain: np.ndarray) -> None:
        """Set the wet terms, and the rise and the scale, neither of which falls as `future_rain` grows."""
        raw = self._raw
        rises = []  # at the valid time and before it: (issue, lead, model, variant)
        for lag in (0, 1, 2, 2 + self._profile.unit_steps):
            responses = raw.responses[self._issue_indices, np.maximum(raw.leads - 1 - lag, 0)]
            responses = responses.reshape(*raw.leads.shape, -1, MODEL_COUNT).swapaxes(-1, -2)
            dry = self._at_leads(raw.series.simulated[..., ASSIMILATED], lag)[..., None]
            rises.append((np.sqrt(dry**2 + responses) - dry) * (raw.leads > lag)[..., None, None])
        rain_terms = self._build_rain_terms(future_rain)
        rain_terms = {name: term - self._dry_rain_terms[name] for name, term in rain_terms.items()}
        self._wet_rise = rises[0][..., ASSIMILATED].mean(-1)
        rain_rise = sum(term for name, term in rain_terms.items() if name.startswith("rain_"))
        self._wet_scale = np.maximum(rises[0].mean((-1, -2)) + _WET_SCALE_PER_RAIN_RISE * rain_rise, 0)
        self._wet_terms = {
            **self._build_model_terms(rises[0], rises[:3]),
            "earlier_rise": rises[3][..., ASSIMILATED].mean(-1) - self._wet_rise,
            **{
                f"variant_{variant}": rises[0][..., variant].mean(-1) - self._wet_rise
                for variant in range(WETTER + 1, rises[0].shape[-1])
            },
            **rain_terms,
        }

    def _build_wet_columns(self, future_rain: np.ndarray) -> NamedColumns:
        storm = self._profile.storm_mm * self._profile.rain_per_mm
        scale = self._wet_scale + _MIN_WET_SCALE * self._level
        total_storms = self._at_future_leads(future_rain.cumsum(1)) / (storm * self._profile.unit_steps)
        return {
            "wet_scale": np.arcsinh(self._wet_scale / self._level * 20),
            "wet_to_dry_scale": np.arcsinh(self._wet_scale / self._scale * 3),
            "log_wet_flow": np.log(self._central + self._wet_rise + SQRT_FLOW_OFFSET),
            "total_rain": np.arcsinh(total_storms * 8),
            "max_rain": np.arcsinh(self._at_future_leads(np.maximum.accumulate(future_rain, axis=1)) / storm * 8),
            **{name: np.arcsinh(2 * term / scale) for name, term in self._wet_terms.items()},
        }

    def _average_before(self, series: np.ndarray, lags: list[int]) -> list[np.ndarray]:
        """Return the mean of the non-negative `series` between each pair of `lags` before the valid time."""
        total = series.cumsum(1)
        totals = [(lag, self._at_leads(total, lag)) for lag in lags]
        return [np.maximum(later - earlier, 0) / (far - near) for (near, later), (far, earlier) in pairwise(totals)]

    def _at_future_leads(self, future_series: np.ndarray) -> np.ndarray:
        return future_series[self._issue_indices, self._raw.leads - 1]


def _to_float32(values: np.ndarray) -> Array:
    return np.asarray(values, np.float32)
