"""The probability that each flow and rain value is wrong, given the river, the rain and the open-loop simulation.

A classifier was pre-trained on real records with faults injected (`fitting.fault_injection`), so its outputs are
posterior probabilities under those kinds of fault and their prior rates. A value is judged when it arrives. If there is
any doubt, it is judged again as later observations arrive, until it leaves the assimilation window.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.postprocessing.features import compress_change, compute_freezing_index
from floodfan.postprocessing.network import (
    Array,
    InputLayout,
    NamedColumns,
    Weights,
    apply_layer,
    compute_sigmoid,
    run_stack,
)
from floodfan.simulation.profile import SQRT_FLOW_OFFSET, BasinProfile
from floodfan.utils.threads import run_in_threads

MAX_PLAUSIBLE_RAIN_RATIO = 2  # to the highest rain of one step in the fitted record

# Of a plausible rain, until the river has had a time unit to respond. To reject a true cloudburst calls off a flood.
_MAX_EARLY_RAIN_PROBABILITY = 0.3
_MIN_REVIEWED_PROBABILITY = 0.002
_MAX_RUN_WINDOWS = 8  # a longer run of equal values, or a longer gap, counts as this many windows
_CHUNK_SIZE = 4096


class Faults[Value](NamedTuple):
    """A value for each output of the classifier."""

    flow_wrong: Value  # a spike, a typo, a zero or a flat line
    rain_too_high: Value  # a spike or a typo
    rain_missed: Value  # the gauge reads 0, and has missed a substantial rain within the window


class ObservedSeries(NamedTuple):
    """The (step,) series from which values are judged."""

    sqrt_flow: np.ndarray  # NaN where it is missing
    rain_mm: np.ndarray  # likewise
    simulated_sqrt_flow: np.ndarray  # without updating
    temp_c: np.ndarray


@dataclass(frozen=True, eq=False)
class FaultClassifier:
    layout: InputLayout
    weights: Weights

    def predict_probabilities(self, columns: NamedColumns) -> np.ndarray:
        """Return the (..., field of Faults) probabilities for the result of `FaultFeatures.build_columns`."""
        return compute_sigmoid(compute_fault_logits(self.weights, self.layout.stack_columns(columns)))


def compute_fault_logits(weights: Weights, inputs: Array) -> Array:
    return apply_layer(weights["output"], run_stack(weights, "classifier", inputs))


class FaultProbabilities:
    """The probabilities of the values from `first_row` on. Earlier values have the probability 0.

    Values that `accepted` marks are never doubted. A step at which only `rain_missed` is possible is judged on demand,
    since no analysis reads it within a long gap in the flow.
    """

    def __init__(
        self, classifier: FaultClassifier, features: FaultFeatures, accepted: Faults[np.ndarray], first_row: int
    ) -> None:
        is_possible = np.column_stack(features.possible_faults) & ~np.column_stack(accepted)
        self._classifier = classifier
        self._features = features
        self._is_possible = is_possible

        possible = Faults(*is_possible.T)
        is_judged_now = possible.flow_wrong | possible.rain_too_high
        self._is_pending = possible.rain_missed & ~is_judged_now
        self._is_pending[:first_row] = False
        rows = first_row + np.flatnonzero(is_judged_now[first_row:])
        at_arrival = np.zeros(is_possible.shape, np.float32)
        at_arrival[rows] = self._predict(rows, np.zeros_like(rows))
        self.flow_wrong_at_arrival, rain_too_high, self._rain_missed = at_arrival.T

        self._review_steps = features.review_steps
        max_probabilities = np.maximum(self.flow_wrong_at_arrival, rain_too_high)
        reviewed_rows = np.flatnonzero(max_probabilities > _MIN_REVIEWED_PROBABILITY)
        self._table_rows = np.zeros(len(at_arrival), int)  # row 0 of the table serves all values without doubt
        self._table_rows[reviewed_rows] = 1 + np.arange(len(reviewed_rows))
        rows, hindsight_steps = np.meshgrid(reviewed_rows, self._review_steps, indexing="ij")
        reviews = self._predict(rows.ravel(), hindsight_steps.ravel()).reshape(*rows.shape, len(Faults._fields))
        self._table = np.pad(reviews, ((1, 0), (0, 0), (0, 0)))

    def _predict(self, rows: np.ndarray, hindsight_steps: np.ndarray) -> np.ndarray:
        probabilities = np.zeros((len(rows), len(Faults._fields)), np.float32)

        def predict_chunk(start: int) -> None:
            chunk = slice(start, start + _CHUNK_SIZE)
            columns = self._features.build_columns(rows[chunk], hindsight_steps[chunk])
            probabilities[chunk] = self._classifier.predict_probabilities(columns)

        run_in_threads(predict_chunk, range(0, len(rows), _CHUNK_SIZE))
        faults = Faults(*probabilities.T)
        is_early = self._features.is_rain_plausible[rows] & (hindsight_steps < self._features.unit_steps)
        np.minimum(faults.rain_too_high, _MAX_EARLY_RAIN_PROBABILITY, out=faults.rain_too_high, where=is_early)
        return probabilities * self._is_possible[rows]

    def compute_rain_missed(self, rows: np.ndarray) -> np.ndarray:
        """Return the probability of `rain_missed` at each of `rows`, as judged on arrival. Threads may call it."""
        pending_rows = np.unique(rows[self._is_pending[rows]])
        if len(pending_rows):
            faults = Faults(*self._predict(pending_rows, np.zeros_like(pending_rows)).T)
            self._rain_missed[pending_rows] = faults.rain_missed
            self._is_pending[pending_rows] = False
        return self._rain_missed[rows]

    def get_probabilities(self, rows: np.ndarray, present_rows: np.ndarray) -> Faults[np.ndarray]:
        """Return the probabilities of the values at `rows`, from the observations up to `present_rows`."""
        review_indices = self._review_steps.searchsorted(present_rows - rows, side="right") - 1
        return Faults(*np.moveaxis(self._table[self._table_rows[rows], review_indices], -1, 0))


class FaultFeatures:
    """The classifier's inputs. All are ratios to the basin's own scales, or logarithms of them."""

    def __init__(self, series: ObservedSeries, profile: BasinProfile) -> None:
        self._profile = profile
        self._rain_mm = series.rain_mm
        self._max_run_steps = _MAX_RUN_WINDOWS * profile.window_steps
        self.is_rain_plausible = series.rain_mm <= MAX_PLAUSIBLE_RAIN_RATIO * profile.max_rain_mm
        self.unit_steps = unit_steps = profile.unit_steps
        review_steps = np.unique([0, 1, 2, 3, 2 * unit_steps, 3 * unit_steps, 4 * unit_steps, 5 * unit_steps])
        self.review_steps = np.union1d(review_steps, [unit_steps])
        """The ages at which a doubted value is judged."""
        has_flow = ~np.isnan(series.sqrt_flow)
        self.possible_faults = Faults(has_flow, series.rain_mm > 0, series.rain_mm == 0)

        steps = np.arange(len(has_flow))
        last_rows = find_last_valid_rows(series.sqrt_flow)
        self._flow_age = np.where(last_rows < 0, self._max_run_steps, steps - last_rows).clip(max=self._max_run_steps)
        is_recent = self._flow_age < self._max_run_steps
        self._sqrt_flow = np.where(is_recent, series.sqrt_flow[last_rows], series.simulated_sqrt_flow)
        self._log_flow = np.log(self._sqrt_flow + SQRT_FLOW_OFFSET)
        self._log_simulated = np.log(series.simulated_sqrt_flow + SQRT_FLOW_OFFSET)
        self._log_ratio = self._log_flow - self._log_simulated
        self._temp_c = series.temp_c * profile.signatures["has_snow"]
        is_new_value = np.diff(self._sqrt_flow, prepend=np.nan) != 0
        self._flow_run_steps = self._count_run_steps(is_new_value)
        self._dry_run_steps = self._count_run_steps(series.rain_mm != 0)
        summands = {
            "rain": np.nan_to_num(series.rain_mm) / profile.storm_mm,
            "missing_rain": np.isnan(series.rain_mm),
            "movement": abs(np.diff(self._log_flow, prepend=self._log_flow[0])),
            "repeats": has_flow & ~is_new_value,
            "bias": self._log_ratio,
            "misfit": abs(np.diff(self._log_ratio, prepend=self._log_ratio[0])),
            "temp_c": self._temp_c,
        }
        self._totals = {name: np.cumsum(values) for name, values in summands.items()}

    def build_columns(self, rows: np.ndarray, hindsight_steps: np.ndarray) -> NamedColumns:
        """Return the inputs for the values at `rows`, from no observation over `hindsight_steps` after them."""
        profile = self._profile
        log_rain = np.log(np.nan_to_num(self._rain_mm[rows]) / profile.storm_mm + 0.02)
        return {
            **{name: np.array(value) for name, value in profile.signatures.items()},
            "log_flow": self._log_flow[rows],
            "log_flow_to_record": self._log_flow[rows] - np.log(profile.max_flow_m3s / profile.mean_flow_m3s) / 2,
            "log_simulated": self._log_simulated[rows],
            "is_dry": self._sqrt_flow[rows] == 0,
            "log_rain": log_rain,
            "log_rain_to_record": log_rain - np.log(profile.max_rain_mm / profile.storm_mm),
            "rain": np.sqrt(np.nan_to_num(self._rain_mm[rows]) / profile.storm_mm),
            "log_flow_age": np.log1p(self._flow_age[rows]),
            "log_previous_flow_age": np.log1p(self._flow_age[rows - 1] / profile.unit_steps),
            "freezing_index": compute_freezing_index(self._temp_c[rows]),
            **self._build_jump_columns(rows),
            **self._build_run_columns(rows),
            **self._build_past_columns(rows),
            **self._build_hindsight_columns(rows, hindsight_steps),
        }

    def _build_jump_columns(self, rows: np.ndarray) -> NamedColumns:
        """Compare the latest jumps with the record's extreme ones. After a wrong value, a jump may be its end."""
        max_fall, max_rise = self._profile.extreme_jumps
        columns: NamedColumns = {}
        for lag in range(4):
            later_rows = np.maximum(rows - lag, 0)
            earlier_rows = np.maximum(later_rows - 1, 0)
            jump = self._log_flow[later_rows] - self._log_flow[earlier_rows]
            columns |= {
                f"jump_{lag}_to_record": np.arcsinh(2 * jump / np.where(jump < 0, max_fall, max_rise)),
                f"jump_{lag}_unexplained": np.arcsinh(
                    (self._log_ratio[later_rows] - self._log_ratio[earlier_rows]) * 3
                ),
                f"jump_{lag}_ratio": np.arcsinh(self._log_ratio[later_rows] * 3),
            }
        return columns

    def _build_run_columns(self, rows: np.ndarray) -> NamedColumns:
        """Describe the run of equal flows, and the run of dry steps, that end at `rows`."""
        columns: NamedColumns = {}
        for name, run_steps in (("flow_run", self._flow_run_steps[rows]), ("dry_run", self._dry_run_steps[rows])):
            start_rows = rows - run_steps
            earlier_rows = np.maximum(start_rows - 1, 0)
            columns |= {
                f"{name}_log_steps": np.log1p(run_steps),
                f"{name}_log_units": np.log1p(run_steps / self._profile.unit_steps),
                f"{name}_flow_change": compress_change(self._log_flow[rows] - self._log_flow[earlier_rows]),
                f"{name}_simulated_change": compress_change(
                    self._log_simulated[rows] - self._log_simulated[start_rows]
                ),
                f"{name}_rain": np.log1p(self._sum_between("rain", start_rows, rows) / self._profile.unit_steps),
            }
        return columns

    def _build_past_columns(self, rows: np.ndarray) -> NamedColumns:
        columns: NamedColumns = {}
        edges = [0, *self._profile.lag_steps, self._max_run_steps]
        for index, (near, far) in enumerate(pairwise(edges)):
            near_rows = np.maximum(rows - near, 0)
            far_rows = np.maximum(rows - far, 0)
            columns |= self._compare_rows(f"past_{index}", far_rows, rows)
            columns[f"past_{index}_rain"] = np.sqrt(self._sum_between("rain", far_rows, near_rows) / (far - near))
            columns[f"past_{index}_missing_rain"] = self._sum_between("missing_rain", far_rows, near_rows) / (
                far - near
            )
        for name, step_count in (("window", self._profile.window_steps), ("season", self._max_run_steps)):
            span = np.maximum(rows - 1 - step_count, 0), np.maximum(rows - 1, 0)
            means = {key: self._sum_between(key, *span, is_signed=True) / step_count for key in self._totals}
            columns |= {
                f"{name}_movement": np.log(abs(means["movement"]) + 1e-3),
                f"{name}_misfit": np.log(abs(means["misfit"]) + 1e-3),
                f"{name}_repeats": means["repeats"],
                f"{name}_bias": means["bias"],
                f"{name}_temp_c": means["temp_c"],
            }
        return columns

    def _build_hindsight_columns(self, rows: np.ndarray, hindsight_steps: np.ndarray) -> NamedColumns:
        unit_steps = self._profile.unit_steps
        columns = {"log_hindsight_steps": np.log1p(hindsight_steps), "hindsight_units": hindsight_steps / unit_steps}
        for index, step_count in enumerate((1, 2, 1 + 2 * unit_steps, 5 * unit_steps)):
            later_rows = np.minimum(rows + np.minimum(step_count, hindsight_steps), len(self._log_flow) - 1)
            columns |= self._compare_rows(f"later_{index}", rows, later_rows)
            columns[f"later_{index}_rain"] = np.sqrt(self._sum_between("rain", rows, later_rows) / step_count)
            columns[f"later_{index}_flow_age"] = np.log1p(self._flow_age[later_rows])
        return columns

    def _compare_rows(self, name: str, earlier_rows: np.ndarray, later_rows: np.ndarray) -> NamedColumns:
        flow_change = self._log_flow[later_rows] - self._log_flow[earlier_rows]
        simulated_change = self._log_simulated[later_rows] - self._log_simulated[earlier_rows]
        return {
            f"{name}_flow_ratio": flow_change,
            f"{name}_flow_change": compress_change(flow_change),
            f"{name}_simulated_change": compress_change(simulated_change),
        }

    def _sum_between(
        self, name: str, earlier_rows: np.ndarray, later_rows: np.ndarray, *, is_signed: bool = False
    ) -> np.ndarray:
        """Return the sum of the series `name` after `earlier_rows`, up to and including `later_rows`."""
        total = self._totals[name][later_rows] - self._totals[name][earlier_rows]
        return total if is_signed else np.maximum(total, 0)

    def _count_run_steps(self, is_run_start: np.ndarray) -> np.ndarray:
        steps = np.arange(len(is_run_start))
        return (steps - np.maximum.accumulate(steps * is_run_start)).clip(max=self._max_run_steps)
