"""Forecasts issued from every step of a record, and their scores beside those of persistence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import HindcastOptions, HindcastRain
from floodfan.forecasting.forecaster import ForecastEngine, Forecaster, QuantileTableBuilder, Recorder
from floodfan.forecasting.rated_flows import fill_flows_from_levels
from floodfan.forecasting.scheme import FittedScheme
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, Text, render_all
from floodfan.utils.progress import Progress, ignore_progress
from floodfan.utils.threads import partition_range, run_in_threads
from floodfan.verification import scores

FLOOD_QUANTILE = 0.95
WET_BIAS_NOTE = Message("forecasting.wet_bias")

_MAX_VALUE_COUNT = 200_000_000
_VALUES_BESIDE_QUANTILES = 10  # for each issue and lead
_PIT_BIN_COUNT = 10


@dataclass(frozen=True, eq=False, repr=False)
class HindcastResult:
    """The scores cover only the times after the scheme's record."""

    rain: HindcastRain
    step_h: float
    table: pd.DataFrame  # a row for each issue and lead
    scores: pd.DataFrame  # by lead_h and subset, which is "all" or "floods"
    pit: pd.DataFrame  # the same rows: the fraction of observed flows in each tenth of the forecast distribution
    exceedances: pd.DataFrame  # by threshold_m3s and lead_h: hits, misses and false alarms
    note_messages: tuple[Message, ...] = ()

    def __repr__(self) -> str:
        return f"<Hindcast of {self.table.issued.nunique():,} issues, rain {self.rain}>"

    @property
    def notes(self) -> tuple[Text, ...]:
        return render_all(self.note_messages)


class HindcastPlan(NamedTuple):
    """`HindcastOptions`, resolved against a basin."""

    basin: Basin  # segmented if and only if the fitted record is
    fitted: Basin  # the reference record, whose flows may be simulated
    rows: np.ndarray  # of the issues, ascending
    scored_mask: np.ndarray  # (issue,): whether its valid times lie after the fitted record
    leads: np.ndarray  # in steps, ascending
    rain: HindcastRain
    percents: Sequence[float]


def run_hindcast(scheme: FittedScheme, basin: Basin, options: HindcastOptions, progress: Progress) -> HindcastResult:
    """Issue a forecast from every row of `basin` from `options.start` on, and score those after the scheme's record."""
    recorder = HindcastRecorder(plan_hindcast(scheme.forecaster, basin, options))
    rated_basin = fill_rated_flows(scheme, recorder.plan.basin)
    engine = scheme.forecaster.create_engine(rated_basin, first_issue_row=recorder.rows[0])
    record_forecasts(engine, recorder, options.rain, progress)
    return summarize_hindcast(scheme, recorder, rated_basin)


def fill_rated_flows(scheme: FittedScheme, basin: Basin) -> Basin:
    """Return `basin` with the flows that its levels give. They update the forecasts, and are not scored."""
    return fill_flows_from_levels(basin, scheme.record, reference=scheme.reference_record)


def summarize_hindcast(scheme: FittedScheme, recorder: HindcastRecorder, rated_basin: Basin) -> HindcastResult:
    result = recorder.build_result(select_scored_thresholds(scheme.settings.thresholds_m3s, scheme.reference_record))
    return replace(result, note_messages=_build_notes(scheme, recorder.plan, rated_basin))


def plan_hindcast(
    forecaster: Forecaster, basin: Basin, options: HindcastOptions, excluded_mask: np.ndarray | None = None
) -> HindcastPlan:
    """Return the issue rows and leads of `options`. Raise `InputError` if there are none, or too many.

    Nothing is issued from the rows of `excluded_mask`, which by default are those with untimed rain.
    """
    fitted = forecaster.reference_record
    leads = np.unique([forecaster.count_lead_steps(lead) for lead in options.leads])
    first_unseen_row = int(basin.times.searchsorted(fitted.times[-1], side="right"))
    rows = np.arange(first_unseen_row if options.start is None else basin.find_first_row(options.start), len(basin))
    basin = replace(basin, is_segmented=fitted.is_segmented)
    rows = rows[~(basin.untimed_rain_mask if excluded_mask is None else excluded_mask)[rows]]
    if len(rows) == 0:
        raise InputError(Message("forecasting.hindcast_empty", name=basin.name))
    if len(rows) * len(leads) * (len(options.percents) + _VALUES_BESIDE_QUANTILES) > _MAX_VALUE_COUNT:
        raise InputError(Message("forecasting.hindcast_too_large", max_count=_MAX_VALUE_COUNT))
    if options.rain == "observed" and leads[0] >= len(rows):
        raise InputError(Message("forecasting.hindcast_rain_missing", time=basin.get_label(-1)))
    return HindcastPlan(basin, fitted, rows, rows >= first_unseen_row - 1, leads, options.rain, options.percents)


class HindcastRecorder:
    """Accumulates the table and the scores of the forecasts of `plan`."""

    def __init__(self, plan: HindcastPlan) -> None:
        self.plan = plan
        self.rows = plan.rows
        self.leads = plan.leads
        self._table = QuantileTableBuilder(plan.basin, plan.basin.flow_m3s, plan.rows, plan.leads, plan.percents)
        self._scorer = _Scorer(plan, self._table.observed)

    def add_members(self, indices: np.ndarray, flow_m3s: np.ndarray) -> None:
        sorted_members = np.sort(np.ascontiguousarray(flow_m3s))  # the last bit of a sum depends on layout
        self._table.add_members(indices, sorted_members)
        self._scorer.add_members(indices, sorted_members)

    def build_result(self, thresholds_m3s: Sequence[float]) -> HindcastResult:
        return HindcastResult(
            rain=self.plan.rain,
            step_h=self.plan.basin.step_h,
            table=self._table.build_table(within_record=self.plan.rain == "observed"),
            scores=self._scorer.compute_scores(self._table.mean),
            pit=self._scorer.compute_pit(),
            exceedances=self._scorer.count_exceedances(thresholds_m3s),
        )


def record_forecasts(
    engine: ForecastEngine, recorder: Recorder, rain: HindcastRain, progress: Progress = ignore_progress
) -> None:
    """Issue the forecasts of `recorder` with `engine`, which has simulated the rows of its basin."""

    def issue_partition(partition: range) -> None:
        for batch in engine.issue_forecasts(recorder.rows[partition.start : partition.stop], recorder.leads, rain):
            recorder.add_members(batch.indices + partition.start, batch.flow_m3s)
            if partition.start == 0:  # the caller's thread
                progress(describe_hindcast_stage(rain), (batch.indices[-1] + 1) / len(partition))

    run_in_threads(issue_partition, partition_range(len(recorder.rows)))


def describe_hindcast_stage(rain: HindcastRain) -> Message:
    if rain == "observed":
        return Message("forecasting.hindcasting_observed_rain")
    return Message("forecasting.hindcasting_unknown_rain")


def select_scored_thresholds(thresholds_m3s: Sequence[float], fitted: Basin) -> list[float]:
    """Return the distinct `thresholds_m3s`, ascending. The defaults are a high flow and the median annual peak."""
    if not thresholds_m3s:
        thresholds_m3s = [float(np.nanquantile(fitted.flow_m3s, FLOOD_QUANTILE)), fitted.median_annual_peak_m3s]
    return sorted(set(thresholds_m3s))


def build_flood_mask(basin: Basin, fitted: Basin, known_rain_steps: int) -> np.ndarray:
    """Return the rows of `basin` with high flow, or with heavy rain from a day before to `known_rain_steps` after.

    The mask uses only what a forecast knew. Selecting by the outcome would reward one that always predicts a flood.
    """

    def compute_rain_totals(record: Basin) -> pd.Series:
        window_steps = record.count_steps(days=1) + known_rain_steps
        return pd.Series(record.rain_mm).rolling(window_steps, min_periods=1).sum().shift(-known_rain_steps)

    heavy_rain_mask = compute_rain_totals(basin).to_numpy() > compute_rain_totals(fitted).quantile(FLOOD_QUANTILE)
    return heavy_rain_mask | (basin.flow_m3s > np.nanquantile(fitted.flow_m3s, FLOOD_QUANTILE))


def _build_notes(scheme: FittedScheme, plan: HindcastPlan, rated_basin: Basin) -> tuple[Message, ...]:
    fitted = scheme.record
    notes = list(plan.basin.note_messages)
    if scheme.forecaster.is_short:
        notes.append(Message("forecasting.short_record_hindcast"))
    if rated_count := int((np.isnan(plan.basin.flow_m3s) & ~np.isnan(rated_basin.flow_m3s)).sum()):
        notes.append(Message("forecasting.rated_flows_unscored", count=rated_count))
    if plan.basin.has_rated_flows:
        notes.append(Message("forecasting.rated_flows_scored"))
    if plan.rain == "unknown" and plan.basin.is_segmented:
        notes.append(WET_BIAS_NOTE)
    if not plan.scored_mask.all():
        notes.append(Message("forecasting.in_sample_issues", time=fitted.get_label(-1)))
    if scheme.settings.was_tuned_on(fitted.times[-1] + fitted.step):
        tuned_until = pd.Timestamp(scheme.settings.fixed_tuned_until).date()
        notes.append(Message("forecasting.tuned_in_sample", time=tuned_until))
    return tuple(notes)


class _Scorer:
    """Accumulates the scores of a hindcast. Arrays are (issue, lead)."""

    def __init__(self, plan: HindcastPlan, observed_m3s: np.ndarray) -> None:
        basin = plan.basin
        is_rain_observed = plan.rain == "observed"
        self._lead_h = plan.leads * basin.step_h
        self._persistence_m3s = basin.flow_m3s[plan.rows]

        scored_mask = (plan.scored_mask & ~np.isnan(self._persistence_m3s))[:, None]
        if is_rain_observed:  # it was not observed in an inter-segment gap
            gap_step_counts = basin.inter_segment_mask.cumsum()
            at_valid_time = gap_step_counts.take(plan.rows[:, None] + plan.leads, mode="clip")
            scored_mask = scored_mask & (at_valid_time == gap_step_counts[plan.rows, None])
        else:
            scored_mask &= ~basin.midway_mask[plan.rows, None]
        self._observed_m3s = np.where(scored_mask, observed_m3s, np.nan)
        if is_rain_observed:
            flood_mask = np.column_stack([build_flood_mask(basin, plan.fitted, lead) for lead in plan.leads])
        else:
            flood_mask = build_flood_mask(basin, plan.fitted, 0)[:, None]
        self._flood_mask = flood_mask[plan.rows]

        self._crps_m3s = np.empty(observed_m3s.shape)
        self._quantiles_m3s = np.empty((*observed_m3s.shape, 3))
        self._pit_ranges = np.empty((*observed_m3s.shape, 2))

    def add_members(self, indices: np.ndarray, sorted_members: np.ndarray) -> None:
        self._crps_m3s[indices] = scores.compute_sorted_crps(sorted_members, self._observed_m3s[indices])
        self._pit_ranges[indices] = scores.compute_pit_range(sorted_members, self._observed_m3s[indices])
        self._quantiles_m3s[indices] = scores.compute_sorted_quantiles(sorted_members, (5, 50, 95))

    def compute_scores(self, mean_m3s: np.ndarray) -> pd.DataFrame:
        index, subsets = self._list_subsets()
        rows = []
        for lead_index, observed in subsets:
            lower, _, upper = self._quantiles_m3s[:, lead_index].T
            persistence_errors = abs(self._persistence_m3s - observed)
            rows.append(
                {
                    "cases": int(np.isfinite(observed).sum()),
                    "crps_m3s": scores.average_where_observed(self._crps_m3s[:, lead_index], observed),
                    "persistence_crps_m3s": scores.average_where_observed(persistence_errors, observed),
                    "coverage_90": scores.compute_coverage(lower, upper, observed),
                    "dispersion_90": scores.compute_dispersion(lower, upper, observed),
                    "nse": scores.compute_nse(mean_m3s[:, lead_index], observed),
                    "persistence_nse": scores.compute_nse(self._persistence_m3s, observed),
                }
            )
        return pd.DataFrame(rows, index)

    def compute_pit(self) -> pd.DataFrame:
        index, subsets = self._list_subsets()
        histograms = [
            scores.compute_pit_histogram(self._pit_ranges[:, lead_index], observed, _PIT_BIN_COUNT)
            for lead_index, observed in subsets
        ]
        columns = [f"up_to_{(bin_index + 1) / _PIT_BIN_COUNT:g}" for bin_index in range(_PIT_BIN_COUNT)]
        return pd.DataFrame(histograms, index, columns)

    def count_exceedances(self, thresholds_m3s: Sequence[float]) -> pd.DataFrame:
        """A warning is a median above the threshold, which is an exceedance probability above one half."""
        medians_m3s = self._quantiles_m3s[..., 1]
        rows: list[dict[str, float]] = []
        for threshold_m3s in thresholds_m3s:
            for lead_h, median, observed in zip(self._lead_h, medians_m3s.T, self._observed_m3s.T, strict=True):
                persistence_counts = scores.count_contingencies(self._persistence_m3s, observed, threshold_m3s)
                rows.append(
                    {
                        "threshold_m3s": threshold_m3s,
                        "lead_h": lead_h,
                        **scores.count_contingencies(median, observed, threshold_m3s),
                        **{f"persistence_{name}": count for name, count in persistence_counts.items()},
                    }
                )
        return pd.DataFrame(rows).set_index(["threshold_m3s", "lead_h"])

    def _list_subsets(self) -> tuple[pd.MultiIndex, list[tuple[int, np.ndarray]]]:
        """Return the score tables' index, and each row's lead index and observed flows, NaN outside its subset."""
        subsets = {"all": self._observed_m3s, "floods": np.where(self._flood_mask, self._observed_m3s, np.nan)}
        index = pd.MultiIndex.from_product([self._lead_h, list(subsets)], names=["lead_h", "subset"])
        lead_indices = range(len(self._lead_h))
        return index, [(lead, observed[:, lead]) for lead in lead_indices for observed in subsets.values()]
