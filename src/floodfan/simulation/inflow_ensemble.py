"""Each member's upstream inflow after an issue, where no plan or scenario states it.

For each lead, two regressions are fitted to the scheme's record. The first is a linear response to the latest inflow
and to past and future rain. The second predicts √inflow from that response and from the inflow's level and trend. A
member multiplies that prediction by the relative error of one analogue: a step of the record with a similar level,
trend and recent rain. So it repeats the gate changes and tributary floods that followed there.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import count_default_horizon_steps
from floodfan.hydrology.reach import convolve_steps
from floodfan.simulation.driver import Driver
from floodfan.simulation.ensemble import Coupling, ManualOverrides
from floodfan.simulation.forcing_ensemble import FutureRain
from floodfan.simulation.members import MemberParameters

_TREND_H = 6
_PAST_RAIN_WINDOWS_H = 12, 3, 48, 240  # the first also selects the analogues
_MAX_RESPONSE_H = 128  # earlier future rain has no predictor
_MAX_CANDIDATE_COUNT = 4096
_MIN_SAMPLE_COUNT = 100  # of a regression
_NEIGHBOUR_FRACTION = 1 / 16  # of the candidates
_MIN_NEIGHBOUR_COUNT = 40
_OFFSET_FRACTION = 0.5  # of the mean √inflow; it bounds the relative error of a prediction near 0
# The columns of the issue predictors whose squares enter the response; those that select the analogues, with weights.
_RESPONSE_COLUMNS = np.r_[1, 4 : 4 + len(_PAST_RAIN_WINDOWS_H)]
_DISTANCE_COLUMNS = [1, 3, 4]
_DISTANCE_WEIGHTS = 1, 1, 0.5


class InflowEnsemble:
    """Adds the possible changes of a basin's own inflows to members that were simulated with those inflows held."""

    def __init__(self, record: Basin, parameters: MemberParameters, seed: int) -> None:
        models = {index: InflowModel(record, index, seed) for index in range(len(record.own_inflows))}
        self._models = {index: model for index, model in models.items() if model.is_fitted}
        self._driver = Driver(record)
        self._runoff_models = parameters.list_models()

    def list_unknown_inflows(self, future: FutureRain, overrides: ManualOverrides) -> list[int]:
        """Return the indices of the inflows whose future is neither stated nor observed, and can be sampled."""
        is_stated = future == "observed" if isinstance(future, str) else future.upstream_m3s is not None
        if is_stated or overrides.is_inflow_held:
            return []
        planned_m3s = overrides.inflow_m3s
        return [index for index in self._models if planned_m3s is None or np.isnan(planned_m3s[0, index])]

    def draw_changes(
        self, history: Basin, rows: np.ndarray, rain_mm: np.ndarray, indices: list[int], member_count: int
    ) -> tuple[np.ndarray, Coupling]:
        """Return the (issue, step, member) total change of the inflows at `indices`, and their flow at the outlet.

        The arguments are those of `InflowModel.draw_members`. The coupling's reference is the inflows' last total.
        """
        held_m3s = history.filled_upstream_m3s[rows].clip(0)[:, None, None]
        changes_m3s = [
            self._models[index].draw_members(history, rows, rain_mm, member_count) - held_m3s[..., index]
            for index in indices
        ]
        kernels = self._compute_kernels(rain_mm.shape[1])[indices]
        routed_m3s = np.sum(list(map(convolve_steps, kernels, changes_m3s, strict=True)), axis=0)
        reference_m3s = np.broadcast_to(held_m3s[..., indices].sum(-1), (*rain_mm.shape[:2], 1))
        coupling = Coupling(reference_m3s=reference_m3s[..., 0], inflow_m3s=np.maximum(reference_m3s + routed_m3s, 0))
        return np.sum(changes_m3s, axis=0), coupling

    def _compute_kernels(self, step_count: int) -> np.ndarray:
        """Return the (inflow, step) response at the outlet to a unit pulse. Muskingum routing is linear."""
        inflow_count = len(self._driver.basin.inflows)
        pulses_m3s = np.zeros((inflow_count, step_count, inflow_count))
        pulses_m3s[:, 0] = np.eye(inflow_count)
        return np.mean([model.route_inflow(self._driver, pulses_m3s) for model in self._runoff_models], axis=0)


class _Weights(NamedTuple):
    """Each is (predictor,) for one lead, or (lead, predictor)."""

    past: np.ndarray  # of the response: on the latest inflow, and on the past rain's windows
    future: np.ndarray  # of the response: on the future rain, by its window of lags
    issue: np.ndarray  # of √inflow: on the issue predictors
    response: np.ndarray  # of √inflow: on the roots of the whole response and of its future part


class InflowModel:
    """The future of column `index` of the upstream inflows, as learned from `record`."""

    def __init__(self, record: Basin, index: int, seed: int) -> None:
        self._index = index
        self._seed = seed
        self._step_h = record.step_h
        self._rain_mm = np.nan_to_num(record.known_rain_mm)
        is_valid = _build_valid_mask(record) & ~np.isnan(record.known_rain_mm)
        self._sqrt_inflow = np.where(is_valid, np.sqrt(record.filled_upstream_m3s[:, index].clip(0)), np.nan)
        self._rows = _select_candidates(self._sqrt_inflow, count_default_horizon_steps(record.step_h))
        self._predictors = self._build_issue_predictors(record, self._rows)
        self._offset = _OFFSET_FRACTION * np.nansum(self._sqrt_inflow) / max(is_valid.sum(), 1)
        self._window_ends = 2 ** np.arange(max(int(np.log2(_MAX_RESPONSE_H / record.step_h)), 2) + 1)  # in lags
        self._fits_by_step_count: dict[int, tuple[_Weights, np.ndarray]] = {}

    @property
    def is_fitted(self) -> bool:
        """Whether the record has enough inflow to learn from."""
        return len(self._rows) >= _MIN_SAMPLE_COUNT and self._offset > 0

    def draw_members(self, history: Basin, rows: np.ndarray, rain_mm: np.ndarray, member_count: int) -> np.ndarray:
        """Return the (issue, step, member) inflow in m³/s after `rows` of `history`. More rain never lowers it.

        `rain_mm` is (issue, step, member or 1). A step's value depends on no later step, and on no other issue.
        """
        if (step_count := rain_mm.shape[1]) not in self._fits_by_step_count:
            self._fits_by_step_count[step_count] = self._fit_horizon(step_count)
        weights, error_ratios = self._fits_by_step_count[step_count]
        predictors = self._build_issue_predictors(history, rows)
        # A false rain or a sudden gate change is not extrapolated beyond the record.
        predictors[:, 2:] = predictors[:, 2:].clip(self._predictors[:, 2:].min(0), self._predictors[:, 2:].max(0))
        predicted = self._predict_sqrt_inflow(weights, predictors, rain_mm)
        member_ratios = error_ratios[self._select_analogues(predictors, member_count)].swapaxes(1, 2)
        return np.maximum((predicted + self._offset) * member_ratios - self._offset, 0) ** 2

    def _build_issue_predictors(self, basin: Basin, rows: np.ndarray) -> np.ndarray:
        """Return the (row, predictor) intercept, √inflow, its change over two lags, and √rain of the past windows."""
        inflow_m3s = basin.filled_upstream_m3s[:, self._index]
        is_valid = _build_valid_mask(basin)
        latest = np.sqrt(inflow_m3s[rows].clip(0))
        columns = [np.ones(len(rows)), latest]
        for lag_steps in (1, max(round(_TREND_H / self._step_h), 2)):
            earlier_rows = np.maximum(rows - lag_steps, 0)
            columns.append((latest - np.sqrt(inflow_m3s[earlier_rows].clip(0))) * is_valid[earlier_rows])
        window_steps = [max(round(hours / self._step_h), 1) for hours in _PAST_RAIN_WINDOWS_H]
        past_mm = np.nan_to_num(basin.known_rain_mm.take(rows[:, None] - np.arange(max(window_steps)), mode="clip"))
        columns += [np.sqrt(past_mm[:, :step_count].sum(1)) for step_count in window_steps]
        return np.column_stack(columns)

    def _predict_sqrt_inflow(self, weights: _Weights, predictors: np.ndarray, rain_mm: np.ndarray) -> np.ndarray:
        """Return the (issue, step, member or 1) regression."""
        steps = np.arange(rain_mm.shape[1])
        lags = steps[:, None] - steps
        windows = np.where(lags < 0, -1, self._window_ends.searchsorted(lags, side="right"))
        future_m3s = np.pad(weights.future, ((0, 0), (0, 1)))[steps[:, None], windows] @ rain_mm
        past_m3s = (predictors[:, None, _RESPONSE_COLUMNS] ** 2 * weights.past).sum(-1, keepdims=True)
        predicted = weights.response[:, :1] * np.sqrt(past_m3s + future_m3s)
        predicted += weights.response[:, 1:] * np.sqrt(future_m3s)
        return np.maximum(predicted + (predictors[:, None] * weights.issue).sum(-1, keepdims=True), 0)

    def _get_future_rain_mm(self, step_count: int) -> np.ndarray:
        """Return the (candidate, step, 1) rain."""
        return self._rain_mm.take(self._rows[:, None, None] + np.arange(1, step_count + 1)[:, None], mode="clip")

    def _get_outcomes(self, leads: np.ndarray) -> np.ndarray:
        """Return the (candidate, lead) √inflow, or NaN where it is unknown."""
        return np.r_[self._sqrt_inflow, np.nan].take(self._rows[:, None] + leads, mode="clip")

    def _fit_lead(self, lead: int) -> _Weights | None:
        """Return None if the record has too few outcomes at `lead`."""
        outcomes = self._get_outcomes(np.array([lead]))[:, 0]
        is_known = ~np.isnan(outcomes)
        if is_known.sum() < _MIN_SAMPLE_COUNT:
            return None
        outcomes = outcomes[is_known]
        predictors = self._predictors[is_known]
        totals_mm = self._get_future_rain_mm(lead)[is_known, ::-1, 0].cumsum(1)  # by lag
        windows_mm = np.diff(totals_mm[:, self._window_ends.clip(max=lead) - 1], prepend=0)
        inputs = np.hstack([predictors[:, _RESPONSE_COLUMNS] ** 2, windows_mm])
        linear = _solve_least_squares(inputs, outcomes**2, signed_count=0)
        past, future = np.split(linear, [len(_RESPONSE_COLUMNS)])
        design = np.column_stack([predictors, np.sqrt(inputs @ linear), np.sqrt(windows_mm @ future)])
        weights = _solve_least_squares(design, outcomes, signed_count=predictors.shape[1])
        return _Weights(past, future, *np.split(weights, [predictors.shape[1]]))

    def _fit_horizon(self, step_count: int) -> tuple[_Weights, np.ndarray]:
        """Return the weights, and the (candidate, step) ratios of the outcomes to their predictions.

        The weights are interpolated between leads of 1, 2, 3, 4, 6, 8, 12, ... steps. A ratio persists through a gap.
        """
        powers = 2 ** np.arange((step_count - 1).bit_length() + 1)
        persistence = _Weights(
            past=np.zeros(len(_RESPONSE_COLUMNS)),
            future=np.zeros(len(self._window_ends)),
            issue=np.eye(self._predictors.shape[1])[1],
            response=np.zeros(2),
        )
        knots = np.union1d(powers, 3 * powers[:-2]).tolist()
        fitted = {0: persistence} | {knot: weights for knot in knots if (weights := self._fit_lead(knot))}
        leads = np.arange(1, step_count + 1)
        interpolation = np.column_stack([np.interp(leads, list(fitted), row) for row in np.eye(len(fitted))])
        weights = _Weights(*(interpolation @ np.array(rows) for rows in zip(*fitted.values(), strict=True)))
        predicted = self._predict_sqrt_inflow(weights, self._predictors, self._get_future_rain_mm(step_count))
        ratios = (self._get_outcomes(leads) + self._offset) / (predicted[..., 0] + self._offset)
        return weights, pd.DataFrame(ratios.T).ffill().fillna(1).to_numpy().T.copy()

    def _select_analogues(self, predictors: np.ndarray, member_count: int) -> np.ndarray:
        """Return the (issue, member) candidates, evenly spaced among the nearest to each row of `predictors`."""
        rng = np.random.default_rng(self._seed)
        distances = np.tile(1e-9 * rng.random(len(self._rows)), (len(predictors), 1))  # breaks ties
        for column, weight in zip(_DISTANCE_COLUMNS, _DISTANCE_WEIGHTS, strict=True):
            values = self._predictors[:, column]
            distances += (weight * (predictors[:, [column]] - values) / (values.std() or 1)) ** 2
        count = max(round(_NEIGHBOUR_FRACTION * len(self._rows)), _MIN_NEIGHBOUR_COUNT)
        neighbours = np.sort(np.argpartition(distances, count, axis=1)[:, :count])
        return neighbours[:, rng.permutation(member_count) * count // member_count]


def _solve_least_squares(design: np.ndarray, outcomes: np.ndarray, *, signed_count: int) -> np.ndarray:
    """Return the weights of the columns of `design`. After the first `signed_count`, a negative one is dropped."""
    is_used = np.ones(design.shape[1], bool)
    while True:
        weights = np.zeros(design.shape[1])
        weights[is_used] = np.linalg.lstsq(design[:, is_used], outcomes)[0]
        if (weights[signed_count:] >= 0).all():
            return weights
        is_used[signed_count + weights[signed_count:].argmin()] = False


def _build_valid_mask(basin: Basin) -> np.ndarray:
    return ~basin.stale_upstream_mask & ~basin.inter_segment_mask


def _select_candidates(sqrt_inflow: np.ndarray, horizon_steps: int) -> np.ndarray:
    """Return the rows that are known with the `horizon_steps` after them. A long record keeps more in high water."""
    is_known = ~np.isnan(sqrt_inflow)
    rows = np.flatnonzero(is_known[:-horizon_steps] & is_known[horizon_steps:])
    if len(rows) <= _MAX_CANDIDATE_COUNT:
        return rows
    cumulative_weights = ((sqrt_inflow[rows] + sqrt_inflow[rows].mean() + 1e-9) ** 2).cumsum()
    positions = np.linspace(0, cumulative_weights[-1], _MAX_CANDIDATE_COUNT, endpoint=False)
    return rows[np.unique(cumulative_weights.searchsorted(positions))]
