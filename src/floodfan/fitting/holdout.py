"""The holdout evaluation: a fit on the earlier part of a record, scored on the rest."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.forecast_options import HindcastOptions, HindcastRain, count_default_horizon_steps
from floodfan.domain.settings import Settings
from floodfan.forecasting.flood_levels import FloodLevels, find_flood_levels
from floodfan.forecasting.flood_study import study_floods
from floodfan.forecasting.forecast import MIN_RISE_RATIO
from floodfan.forecasting.forecaster import ForecastEngine, Forecaster
from floodfan.forecasting.hindcast import (
    HindcastRecorder,
    build_flood_mask,
    plan_hindcast,
    record_forecasts,
    select_scored_thresholds,
)
from floodfan.forecasting.scheme import HoldoutEvaluation
from floodfan.hydrology.snow import includes_snow
from floodfan.inference.posterior import Posterior
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.verification import scores
from floodfan.verification.grades import Tolerances, compute_flood_errors, grade_floods

_LEADS_H = 1, 3, 6, 12, 24, 48
_MIN_COARSE_STEP_H = 12
_COARSE_LEAD_STEPS = 1, 2, 3, 4, 5
_LARGEST_FLOOD_MARGIN_DAYS = 2
_MIN_LARGEST_FLOOD_MARGIN_STEPS = 12

_MAX_ISSUE_COUNT = 1000  # of each subset; adjacent issues are nearly redundant
_MIN_OBSERVED_FRACTION = 0.75  # of the median number of observations in a horizon


class PeakVolumeScores(NamedTuple):
    coverage: pd.DataFrame  # of the intervals of peak, peak time and volume: a row for each subset
    brier_scores: pd.DataFrame  # a row for each threshold
    reliability: pd.DataFrame  # a row for each threshold and probability bin


class _HydrographStatistics(NamedTuple):
    """Arrays are (issue, member), or (issue,) for observations."""

    peak: np.ndarray
    peak_time: np.ndarray  # the index of its step
    volume: np.ndarray  # the sum of the flows


class HoldoutFit(NamedTuple):
    """A fit on the rows before the holdout."""

    posterior: Posterior
    forecaster: Forecaster


def evaluate_holdout(
    fit: HoldoutFit, basin: Basin, floods: Sequence[Flood], settings: Settings, progress: Progress
) -> HoldoutEvaluation:
    """Score `fit` on the rows of `basin` after its record, which `basin` starts with."""
    engine = fit.forecaster.create_engine(basin, first_issue_row=len(fit.forecaster.record))
    scorer = HoldoutScorer(fit, basin, floods, settings)
    for rain, recorder in scorer.hindcasts.items():
        record_forecasts(engine, recorder, rain, progress)
    progress(Message("forecasting.scoring_peaks"), 0)
    for rain, peak_recorder in scorer.peaks.items():
        record_forecasts(engine, peak_recorder, rain)
    return scorer.build_evaluation(engine, progress)


class HoldoutScorer:
    """The recorders of a holdout's forecasts, by rain. Nothing is issued from the rows of `excluded_mask`."""

    def __init__(
        self,
        fit: HoldoutFit,
        basin: Basin,
        floods: Sequence[Flood],
        settings: Settings,
        excluded_mask: np.ndarray | None = None,
    ) -> None:
        self._fit = fit
        self._basin = basin
        self._floods = floods
        self._settings = settings
        self._leads = tuple(step_count * basin.step for step_count in _list_lead_steps(basin.step_h))
        self.hindcasts: dict[HindcastRain, HindcastRecorder] = {}
        self.peaks: dict[HindcastRain, PeakRecorder] = {}
        for rain in get_args(HindcastRain):
            options = HindcastOptions(leads=self._leads, rain=rain)
            self.hindcasts[rain] = HindcastRecorder(plan_hindcast(fit.forecaster, basin, options, excluded_mask))
            self.peaks[rain] = PeakRecorder(basin, fit.forecaster, rain, excluded_mask)

    def build_evaluation(self, engine: ForecastEngine, progress: Progress) -> HoldoutEvaluation:
        """Return the scores of what was recorded. `engine` issued it."""
        posterior, forecaster = self._fit
        basin = self._basin
        settings = self._settings
        first_row = len(forecaster.record)
        thresholds_m3s = select_scored_thresholds(settings.thresholds_m3s, forecaster.reference_record)
        hindcasts = {rain: recorder.build_result(thresholds_m3s) for rain, recorder in self.hindcasts.items()}
        peak_scores = {rain: recorder.compute_scores(thresholds_m3s) for rain, recorder in self.peaks.items()}

        tables = {rain: hindcast.table for rain, hindcast in hindcasts.items()}
        holdout_floods = [flood for flood in self._floods if flood.first_row >= first_row]
        levels = find_flood_levels(basin, holdout_floods)
        grades = {
            rain: _grade_hindcast(table, basin, holdout_floods, levels, settings.tolerances)
            for rain, table in tables.items()
        }
        simulated_m3s = engine.open_loop.flow_m3s[engine.spin_up_step_count :][: len(basin)]
        simulated_m3s = np.where(basin.inter_segment_mask, np.nan, simulated_m3s)
        observed_m3s = np.where(basin.gap_affected_mask, np.nan, basin.flow_m3s)
        return HoldoutEvaluation(
            first_row=first_row,
            converged=posterior.converged,
            had_snow=includes_snow(forecaster.member_parameters.xinanjiang),
            simulated_m3s=simulated_m3s[first_row:],
            simulation_nse=scores.compute_nse(simulated_m3s[first_row:], observed_m3s[first_row:]),
            scores=_concat_by_rain({rain: result.scores.reset_index() for rain, result in hindcasts.items()}),
            pit=_concat_by_rain({rain: result.pit.reset_index() for rain, result in hindcasts.items()}),
            exceedances=_concat_by_rain({rain: result.exceedances.reset_index() for rain, result in hindcasts.items()}),
            outlooks=_concat_by_rain({rain: result.coverage for rain, result in peak_scores.items()}),
            chances=_concat_by_rain({rain: result.brier_scores for rain, result in peak_scores.items()}),
            reliability=_concat_by_rain({rain: result.reliability for rain, result in peak_scores.items()}),
            floods=study_floods(posterior, forecaster, basin, self._floods, settings, progress),
            updated_grades=_concat_by_rain(grades),
            largest_flood=_select_largest_flood(_concat_by_rain(tables), basin, first_row, self._leads),
        )


class PeakRecorder:
    """Scores whole members over the default horizon: their peak, peak time, volume and threshold exceedances.

    The issues are rows of `basin` after the record of `forecaster`, which it starts with, and outside `excluded_mask`.
    Steps without observed flow are omitted.
    """

    def __init__(
        self, basin: Basin, forecaster: Forecaster, rain: HindcastRain, excluded_mask: np.ndarray | None = None
    ) -> None:
        fitted = forecaster.record
        step_count = count_default_horizon_steps(basin.step_h)
        self._basin = basin
        self._future_m3s = np.lib.stride_tricks.sliding_window_view(basin.flow_m3s[1:], step_count)
        usable_rows = _find_usable_issue_rows(basin, self._future_m3s)
        self._fitted_rows = usable_rows[usable_rows < len(fitted) - step_count]
        holdout_rows = usable_rows[usable_rows >= len(fitted) - 1]
        if excluded_mask is not None:
            holdout_rows = holdout_rows[~excluded_mask[holdout_rows]]
        if rain == "unknown":
            holdout_rows = holdout_rows[~basin.midway_mask[holdout_rows]]
        flood_mask = build_flood_mask(basin, fitted, step_count if rain == "observed" else 0)
        subset_rows = {"all": _thin_rows(holdout_rows), "floods": _thin_rows(holdout_rows[flood_mask[holdout_rows]])}
        self.rows = np.union1d(*subset_rows.values())
        self.leads = np.arange(1, step_count + 1)
        self._subset_masks = {name: np.isin(self.rows, selected) for name, selected in subset_rows.items()}
        member_count = forecaster.error_model.member_count
        self._statistics = np.empty((len(_HydrographStatistics._fields), len(self.rows), member_count))

    def add_members(self, indices: np.ndarray, flow_m3s: np.ndarray) -> None:
        missing_mask = np.isnan(self._future_m3s[self.rows[indices], :, None])
        self._statistics[:, indices] = _summarize_hydrographs(np.where(missing_mask, np.nan, flow_m3s))

    def compute_scores(self, thresholds_m3s: Sequence[float]) -> PeakVolumeScores:
        horizon_h = len(self.leads) * self._basin.step_h
        observed = _HydrographStatistics(*_summarize_hydrographs(self._future_m3s[self.rows]))
        members = _HydrographStatistics(*self._statistics)
        current_m3s = self._basin.flow_m3s[self.rows]
        fitted_m3s = self._basin.flow_m3s[self._fitted_rows]
        fitted_peaks_m3s = np.nanmax(self._future_m3s[self._fitted_rows], 1)
        brier_rows = []
        reliability_tables = []
        for threshold_m3s in thresholds_m3s:
            # Only issues below the threshold count: that a river in flood will still be high is not a warning.
            mask = self._subset_masks["all"] & (current_m3s <= threshold_m3s)
            probabilities = (members.peak[mask] > threshold_m3s).mean(1)
            outcomes = observed.peak[mask] > threshold_m3s
            base_rate = pd.Series(fitted_peaks_m3s[fitted_m3s <= threshold_m3s] > threshold_m3s).mean()
            brier_rows.append(
                {
                    "threshold_m3s": threshold_m3s,
                    "horizon_h": horizon_h,
                    "cases": len(outcomes),
                    "passed": outcomes.sum(),
                    "brier": scores.compute_brier_score(probabilities, outcomes),
                    "usual_brier": scores.compute_brier_score(np.full(len(outcomes), base_rate), outcomes),
                }
            )
            reliability = scores.compute_reliability(probabilities, outcomes)
            reliability_tables.append(pd.DataFrame({"threshold_m3s": threshold_m3s, **reliability}))
        return PeakVolumeScores(
            coverage=_compute_coverage(members, observed, current_m3s, self._subset_masks, horizon_h),
            brier_scores=pd.DataFrame(brier_rows),
            reliability=pd.concat(reliability_tables, ignore_index=True),
        )


def _find_usable_issue_rows(basin: Basin, future_m3s: np.ndarray) -> np.ndarray:
    """Return the rows with an observed flow, and with enough observations in their (row, step) `future_m3s`."""
    rows = np.flatnonzero((~np.isnan(basin.flow_m3s) & ~basin.inter_segment_mask)[: len(future_m3s)])
    observation_counts = np.isfinite(future_m3s).sum(1)[rows]
    return rows[observation_counts >= max(_MIN_OBSERVED_FRACTION * np.median(observation_counts), 1)]


def _thin_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // _MAX_ISSUE_COUNT + 1]


def _summarize_hydrographs(flow_m3s: np.ndarray) -> np.ndarray:
    """Return the `_HydrographStatistics` of the (issue, step, ...) `flow_m3s` as one array, ignoring NaN."""
    filled_m3s = np.nan_to_num(flow_m3s, nan=-1)
    return np.stack([filled_m3s.max(1), filled_m3s.argmax(1), np.maximum(filled_m3s, 0).sum(1)])


def _compute_coverage(
    members: _HydrographStatistics,
    observed: _HydrographStatistics,
    current_m3s: np.ndarray,
    subset_masks: Mapping[str, np.ndarray],
    horizon_h: float,
) -> pd.DataFrame:
    quantiles = np.moveaxis(scores.compute_sorted_quantiles(np.sort(members), (5, 50, 95)), -1, 0)
    lower, median, upper = (_HydrographStatistics(*values) for values in quantiles)
    lower = lower._replace(peak_time=np.floor(lower.peak_time))
    upper = upper._replace(peak_time=np.ceil(upper.peak_time))
    # A falling river trivially peaks at the first step, so the peak time is scored only in a rise.
    rising_mask = median.peak > MIN_RISE_RATIO * current_m3s
    observed = observed._replace(peak_time=np.where(rising_mask, observed.peak_time, np.nan))

    rows = []
    for subset, mask in subset_masks.items():
        row = {"subset": subset, "horizon_h": horizon_h, "cases": mask.sum(), "rises": (mask & rising_mask).sum()}
        for name, low, high, values in zip(_HydrographStatistics._fields, lower, upper, observed, strict=True):
            row[f"{name}_coverage_90"] = scores.compute_coverage(low[mask], high[mask], values[mask])
        rows.append(row)
    return pd.DataFrame(rows)


def _grade_hindcast(
    table: pd.DataFrame,
    basin: Basin,
    floods: Sequence[Flood],
    levels: Mapping[Flood, FloodLevels],
    tolerances: Tolerances,
) -> pd.DataFrame:
    """Grade the medians of `table` at each lead as one hydrograph, and persistence beside them."""
    flow_m3s = pd.Series(basin.flow_m3s, basin.times)
    rows = []
    for lead_time, forecasts in table.groupby(table.valid - table.issued):
        lead_h = lead_time / pd.Timedelta(hours=1)
        by_valid_time = forecasts.set_index("valid").reindex(basin.times)
        persistence_m3s = flow_m3s.reindex(by_valid_time.issued).to_numpy()
        observed_m3s = np.where(np.isnan(persistence_m3s), np.nan, basin.flow_m3s)
        # A flood without a forecast of its peak would be graded on a lower one.
        gradable_floods = [
            flood
            for flood in floods
            if np.isfinite(observed_m3s[flood.rows]).sum() > 1
            and np.nanmax(observed_m3s[flood.rows]) == np.nanmax(basin.flow_m3s[flood.rows])
        ]
        if not gradable_floods:
            continue
        for method, forecast_m3s in (("scheme", by_valid_time.q50.to_numpy()), ("persistence", persistence_m3s)):
            flood_errors = []
            for flood in gradable_floods:
                flood_m3s = observed_m3s[flood.rows]
                errors = compute_flood_errors(
                    forecast_m3s[flood.rows],
                    flood_m3s,
                    basis_m3s=persistence_m3s[flood.rows],
                    lead_h=lead_h,
                    step_h=basin.step_h,
                    m3s_per_mm=basin.m3s_per_mm,
                    tolerances=tolerances,
                )
                if flood in levels:
                    peak_m3s = forecast_m3s[flood.rows][~np.isnan(flood_m3s)].max()
                    basis_m3s = persistence_m3s[flood.rows][np.nanargmax(flood_m3s)]
                    errors |= levels[flood].score_peak(peak_m3s, basis_m3s, tolerances)
                flood_errors.append(errors)
            rows.append({"lead_h": lead_h, "forecaster": method} | grade_floods(pd.DataFrame(flood_errors), tolerances))
    return pd.DataFrame(rows)


def _list_lead_steps(step_h: float) -> list[int]:
    if step_h >= _MIN_COARSE_STEP_H:
        return list(_COARSE_LEAD_STEPS)
    return sorted({math.ceil(round(lead_h / step_h, 6)) for lead_h in _LEADS_H})


def _select_largest_flood(
    table: pd.DataFrame, basin: Basin, first_row: int, leads: Sequence[pd.Timedelta]
) -> pd.DataFrame:
    """Return the rows of `table` around the highest flow from `first_row` on, at one of `leads`."""
    flow_m3s = np.where(basin.inter_segment_mask, np.nan, basin.flow_m3s)
    peak_time = basin.times[first_row + np.nanargmax(flow_m3s[first_row:])]
    lead_time = leads[0] if basin.step_h >= _MIN_COARSE_STEP_H else leads[(len(leads) - 1) // 2]
    margin = max(basin.count_steps(days=_LARGEST_FLOOD_MARGIN_DAYS), _MIN_LARGEST_FLOOD_MARGIN_STEPS) * basin.step
    mask = (table.valid - table.issued == lead_time) & (abs(table.valid - peak_time) <= margin)
    return table[mask].reset_index(drop=True)


def _concat_by_rain(tables: Mapping[HindcastRain, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["rain"]).reset_index("rain").reset_index(drop=True)
