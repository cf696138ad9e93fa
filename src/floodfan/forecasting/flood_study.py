"""The graded floods of a record, for a scheme or for one parameter set.

A scheme's floods also have a parameter interval, a prediction interval that has all errors, and an updated forecast.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import describe_unused_floods, get_warm_up_days, select_floods
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.forecasting.flood_grading import FloodGrader
from floodfan.forecasting.forecaster import Forecaster
from floodfan.hydrology.basin_model import STRUCTURES, build_parameter_sets
from floodfan.hydrology.parameters import ParameterSets, find_nearest_set
from floodfan.hydrology.xinanjiang import Xinanjiang
from floodfan.inference.posterior import Posterior
from floodfan.simulation.driver import Driver
from floodfan.simulation.forcing_ensemble import prepend_spin_up
from floodfan.utils.errors import InputError
from floodfan.utils.lazy_table import LazyTable
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.utils.quantiles import compute_interval_percents
from floodfan.utils.threads import run_in_background
from floodfan.verification import scores
from floodfan.verification.grades import (
    OVERALL_GRADE_ITEMS,
    estimate_grade_limits,
    get_lowest_grade,
    grade_floods,
    grade_timeliness,
)

_INTERVAL_NAMES = "parameter", "predictive"
_MAX_DRAW_COUNT = 3000


class SampleSize(NamedTuple):
    """The graded floods, and the calendar years in which they start. `Tolerances` has a minimum min_FIELD for each."""

    flood_count: int
    years: int
    test_flood_count: int
    test_years: int


class _ScoredInterval(NamedTuple):
    """One flood's interval, with (step,) edges."""

    lower_m3s: np.ndarray
    upper_m3s: np.ndarray
    scores: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class FloodStudy:
    """A flood's `period` is "calibration" if the fit used it, and otherwise "test". Flows are in m³/s.

    `table` has the columns of peak levels only with a rating, and those of intervals and updating only for a scheme.
    One that an earlier version stored also lacks the causes and `lead_h`.
    """

    name: str
    step_h: float
    settings: Settings
    table: LazyTable = LazyTable()  # a row for each flood
    hydrographs: LazyTable = LazyTable()  # a row for each step of each flood
    excluded_floods: tuple[Message, ...] = ()  # those that were large enough, each with the reason
    converged: bool = True
    warnings: tuple[Message, ...] = ()
    notes: tuple[Message, ...] = ()

    def __repr__(self) -> str:
        bands = f", with {self.settings.band_percent:g}% bands" if self.has_intervals else ""
        return f"<{len(self.table)} floods, simulated without updating{bands}>"

    @property
    def has_intervals(self) -> bool:
        return "predictive_coverage" in self.table

    @property
    def interval_names(self) -> tuple[str, ...]:
        """The intervals that are worth showing. Given parameters have none of their own."""
        if not self.has_intervals:
            return ()
        return ("predictive",) if self.has_given_parameters else _INTERVAL_NAMES

    @property
    def has_given_parameters(self) -> bool:
        """Whether the settings give every parameter of runoff, so that none was fitted."""
        return self.settings.fixed.keys() >= set(STRUCTURES.get(self.settings.structure, Xinanjiang).parameter_names)

    @property
    def may_be_tuned(self) -> bool:
        """Whether its parameters were given with no end of their tuning, so that no flood is known to be unseen."""
        return self.has_given_parameters and not self.settings.fixed_tuned_until

    @cached_property
    def sample_size(self) -> SampleSize:
        if self.table.empty:
            return SampleSize(0, 0, 0, 0)
        years = self.table.start.dt.year
        test_years = years[self.table.period == "test"]
        return SampleSize(len(years), years.nunique(), len(test_years), test_years.nunique())

    @property
    def has_sufficient_sample(self) -> bool:
        """Whether `sample_size` reaches every minimum of the tolerances."""
        tolerances = self.settings.tolerances
        return all(count >= getattr(tolerances, f"min_{name}") for name, count in self.sample_size._asdict().items())

    @cached_property
    def grades(self) -> pd.DataFrame:
        """A row for each period. `grade` is the lowest of those for peak, peak time, depth and NSE.

        It is `provisional` unless it is for unseen floods, a converged fit, and the standard's tolerances and sample.
        """
        rows = {str(period): self._grade_period(str(period), floods) for period, floods in self.table.groupby("period")}
        return pd.DataFrame(rows.values(), pd.Index(list(rows), name="period"))

    def _grade_period(self, period: str, floods: pd.DataFrame) -> dict[str, Any]:
        tolerances = self.settings.tolerances

        def grade_forecast(prefix: str) -> dict[str, Any]:
            grades = grade_floods(floods, tolerances, prefix=prefix)
            overall_grade = get_lowest_grade(*(grades[f"{prefix}{item}_grade"] for item in OVERALL_GRADE_ITEMS))
            return grades | {f"{prefix}grade": overall_grade}

        row = grade_forecast("")
        for interval in _INTERVAL_NAMES if self.has_intervals else ():
            row[f"{interval}_peak_coverage"] = floods[f"{interval}_holds_peak"].mean()
            for column in (f"{interval}_coverage", f"{interval}_dispersion", f"{interval}_crps_m3s"):
                row[column] = np.average(floods[column], weights=floods.steps)
        row["years"] = floods.start.dt.year.nunique()
        is_independent = period == "test" and not self.may_be_tuned
        is_standard = self.has_sufficient_sample and not tolerances.nonstandard_names
        row["provisional"] = not (is_independent and is_standard and self.converged)
        row |= estimate_grade_limits(floods, tolerances)
        if "lead_h" in floods:
            row["lead_h"] = floods.lead_h.median()
            row |= grade_timeliness(row["lead_h"], tolerances)
        if "updated_nse" in floods:
            row |= grade_forecast("updated_")
        return row


def study_parameter_set(basin: Basin, parameter_set: ParameterSets, settings: Settings) -> FloodStudy:
    """Select and grade the floods of `basin`, with the one member of `parameter_set`.

    A flood is a test flood only if it starts after `settings.fixed_tuned_until`.
    """
    settings = settings.model_copy(
        update={"fixed": dict(zip(parameter_set.names, parameter_set.values[0].tolist(), strict=True))}
    )
    floods = select_floods(basin, settings)
    if not floods:
        warm_up_days = get_warm_up_days(basin, settings)
        raise InputError(Message("grading.no_floods", name=basin.name, period=basin.period, warm_up_days=warm_up_days))
    tuned_until = pd.Timestamp(settings.fixed_tuned_until or basin.times[-1])
    tuned_row_count = int(basin.times.searchsorted(tuned_until, side="right"))
    # Tuning may also have used flows before the record, so the fitted range is not known.
    grader = FloodGrader(Driver(basin), floods, parameter_set, settings.tolerances, max_fitted_m3s=np.nan)
    rows = [
        {"flood": flood.name, "period": "calibration" if flood.first_row < tuned_row_count else "test"}
        | grader.score_simulation(flood, grader.simulated_m3s[flood])
        for flood in floods
    ]
    return FloodStudy(
        name=basin.name,
        step_h=basin.step_h,
        settings=settings,
        table=pd.DataFrame(rows),
        hydrographs=_build_hydrographs(basin, floods, [{"simulated": grader.simulated_m3s[flood]} for flood in floods]),
        excluded_floods=describe_unused_floods(basin, floods, settings, 0),
        notes=basin.note_messages,
    )


def study_record_floods(
    posterior: Posterior, forecaster: Forecaster, basin: Basin, settings: Settings, progress: Progress
) -> FloodStudy:
    """Select and study the floods of any record of the basin. The fitted record is its warm-up, where it adjoins."""
    if np.isnan(basin.flow_m3s).all():
        raise InputError(Message("grading.no_flow", name=basin.name))
    fitted = forecaster.record
    history = prepend_spin_up(basin, fitted)
    history = history.select_rows(slice(int(np.argmax(~np.isnan(history.known_rain_mm))), None))
    first_row = len(history) - len(basin)
    warm_up_days = get_warm_up_days(fitted, settings)
    settings = settings.model_copy(update={"warm_up_days": warm_up_days})
    floods = select_floods(history, settings, first_row=first_row)
    if not floods:
        raise InputError(
            Message(
                "forecasting.no_floods",
                name=basin.name,
                period=basin.period,
                fitted_last=fitted.get_label(-1),
                warm_up_days=warm_up_days,
            )
        )
    notes = basin.note_messages
    if first_row < history.count_steps(days=warm_up_days):
        notes += (Message("forecasting.warm_up_floods_excluded", warm_up_days=warm_up_days),)
    study = study_floods(posterior, forecaster, history, floods, settings, progress, first_row)
    return replace(study, name=fitted.name, notes=notes)


def study_floods(
    posterior: Posterior,
    forecaster: Forecaster,
    basin: Basin,
    floods: Sequence[Flood],
    settings: Settings,
    progress: Progress,
    first_row: int = 0,
) -> FloodStudy:
    """Simulate and score the `floods` of `basin`, which were selected from `first_row` on."""
    if not floods:
        empty_table = pd.DataFrame({"flood": [], "period": []})
        return FloodStudy(basin.name, basin.step_h, settings, empty_table, pd.DataFrame({"flood": []}))

    driver = Driver(basin)
    max_fitted_m3s = pd.Series(forecaster.record.flow_m3s).max()
    grader = FloodGrader(driver, floods, select_central_set(posterior), settings.tolerances, max_fitted_m3s)
    basis_rows = [grader.find_basis_row(flood) for flood in floods]
    # The three ensembles are independent, and the kernels of one can run while another holds the GIL.
    with (
        run_in_background(partial(_score_draws, posterior, driver, floods, settings)) as wait_for_draws,
        run_in_background(partial(_score_members, forecaster, driver, floods, settings)) as wait_for_members,
    ):
        updated_medians_m3s = []
        for members_m3s in _forecast_floods(forecaster, basin, floods, basis_rows):
            updated_medians_m3s.append(np.median(members_m3s, axis=1))
            progress(Message("forecasting.simulating_floods"), len(updated_medians_m3s) / (len(floods) + 1))
        results = zip(floods, wait_for_draws(), wait_for_members(), updated_medians_m3s, strict=True)
    rows = []
    flows = []
    for flood, (simulated_m3s, parameter_interval), predictive_interval, updated_m3s in results:
        row = {"flood": flood.name, "period": _find_period(basin.times[flood.rows], forecaster.record, settings)}
        row |= grader.score_simulation(flood, simulated_m3s)
        flood_flows = {"simulated": simulated_m3s}
        for prefix, interval in zip(_INTERVAL_NAMES, (parameter_interval, predictive_interval), strict=True):
            flood_flows |= {f"{prefix}_low": interval.lower_m3s, f"{prefix}_high": interval.upper_m3s}
            row |= {f"{prefix}_{name}": value for name, value in interval.scores.items()}
        rows.append(row | grader.score_updated_forecast(flood, updated_m3s, simulated_m3s))
        flows.append(flood_flows)
    progress(Message("forecasting.simulating_floods"), 1)
    return FloodStudy(
        name=basin.name,
        step_h=basin.step_h,
        settings=settings,
        table=pd.DataFrame(rows),
        hydrographs=_build_hydrographs(basin, floods, flows),
        excluded_floods=describe_unused_floods(basin, floods, settings, first_row),
        converged=posterior.converged,
    )


def _find_period(times: pd.DatetimeIndex, fitted: Basin, settings: Settings) -> str:
    """Return the period of the flood at `times`. The fit used it if it had one of its flows, or its flood mark."""
    is_gauged = np.isfinite(fitted.flow_m3s[fitted.times.slice_indexer(times[0], times[-1])]).any()
    mark_days = [fitted.to_record_time(mark.time).normalize() for mark in settings.flood_marks]
    is_marked = any(times[0].normalize() <= day <= times[-1] for day in mark_days)
    return "calibration" if is_gauged or is_marked or settings.was_tuned_on(times[0]) else "test"


def _build_hydrographs(basin: Basin, floods: Sequence[Flood], flows: Sequence[dict[str, np.ndarray]]) -> pd.DataFrame:
    """Return a row for each step of `floods`. `flows` has each flood's simulated columns."""
    rows = np.concatenate([np.arange(flood.first_row, flood.end_row) for flood in floods])
    return pd.DataFrame(
        {
            "flood": np.repeat([flood.name for flood in floods], [flood.end_row - flood.first_row for flood in floods]),
            "time": basin.times[rows],
            "rain_mm": basin.rain_mm[rows],
            "observed": basin.flow_m3s[rows],
            **{column: np.concatenate([flood_flows[column] for flood_flows in flows]) for column in flows[0]},
        }
    )


def select_central_set(posterior: Posterior) -> ParameterSets:
    """Return the draw that is nearest to the medians, with the fixed values."""
    draws = posterior.pooled_draws
    central_draw = find_nearest_set(draws, np.median(draws, axis=0))
    return build_parameter_sets(posterior.names, central_draw[None], posterior.fixed)


def _score_members(
    forecaster: Forecaster, driver: Driver, floods: Sequence[Flood], settings: Settings
) -> list[_ScoredInterval]:
    """Return each flood's prediction interval, forecast from the step before it with the observed rain.

    The only observed flows used are the base flows at which the model restarts.
    """
    basin = driver.basin
    restart_rows = [restart.rows.stop for restart in driver.restarts]
    base_flows_m3s = np.where(np.isin(np.arange(len(basin)), restart_rows), basin.flow_m3s, np.nan)
    issue_rows = [flood.first_row - 1 for flood in floods]
    ensembles_m3s = _forecast_floods(forecaster, replace(basin, flow_m3s=base_flows_m3s), floods, issue_rows)
    return [
        _score_interval(members_m3s, basin.flow_m3s[flood.rows], settings.band_percent)
        for flood, members_m3s in zip(floods, ensembles_m3s, strict=True)
    ]


def _forecast_floods(
    forecaster: Forecaster, basin: Basin, floods: Sequence[Flood], issue_rows: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yield each flood's (step, member) flow from the step after its issue row to its end, with the observed rain."""
    engine = forecaster.create_engine(basin)
    step_counts = [flood.end_row - issue_row - 1 for flood, issue_row in zip(floods, issue_rows, strict=True)]
    for batch in engine.issue_forecasts(np.array(issue_rows), np.arange(1, max(step_counts) + 1), "observed"):
        for index, flow_m3s in zip(batch.indices, batch.flow_m3s, strict=True):
            yield flow_m3s[: step_counts[index]]


def _score_draws(
    posterior: Posterior, driver: Driver, floods: Sequence[Flood], settings: Settings
) -> list[tuple[np.ndarray, _ScoredInterval]]:
    """Return each flood's deterministic flow and parameter interval, from one continuous run of the posterior."""
    draws = posterior.pooled_draws
    thinned_draws = draws[np.linspace(0, len(draws) - 1, min(len(draws), _MAX_DRAW_COUNT)).round().astype(int)]
    unique_draws, counts = np.unique(thinned_draws, axis=0, return_counts=True)  # a rejected proposal repeats a draw
    estimator = settings.single_forecast
    point_estimate = posterior.summary()["median" if estimator == "draws" else estimator].to_numpy()
    if estimator == "mode":  # the marginal modes need not form a valid parameter set
        point_estimate = find_nearest_set(draws, point_estimate)

    sampled_values = np.vstack([unique_draws, point_estimate])
    model = driver.build_model(build_parameter_sets(posterior.names, sampled_values, posterior.fixed))
    model_row = 0
    results = []
    for flood in floods:
        for _ in driver.run_chunks(model, model_row, flood.first_row):
            pass
        flow_m3s = driver.simulate_flow(model, flood.first_row, flood.end_row)
        model_row = flood.end_row
        draws_m3s = flow_m3s[:, :-1].repeat(counts, axis=1)
        simulated_m3s = np.median(draws_m3s, axis=1) if estimator == "draws" else flow_m3s[:, -1].copy()
        interval = _score_interval(draws_m3s, driver.basin.flow_m3s[flood.rows], settings.band_percent)
        results.append((simulated_m3s, interval))
    return results


def _score_interval(ensemble_m3s: np.ndarray, observed_m3s: np.ndarray, band_percent: float) -> _ScoredInterval:
    """Return the central interval of the (step, member) `ensemble_m3s` that holds `band_percent` of the members."""
    edge_percents = compute_interval_percents(band_percent)
    sorted_m3s = np.sort(ensemble_m3s)
    lower, upper = scores.compute_sorted_quantiles(sorted_m3s, edge_percents).T
    peaks_m3s = ensemble_m3s[~np.isnan(observed_m3s)].max(0)
    peak_lower, peak_upper = scores.compute_sorted_quantiles(np.sort(peaks_m3s), edge_percents)
    peak_row = np.nanargmax(observed_m3s)
    interval_scores = {
        "peak_low_m3s": peak_lower,
        "peak_high_m3s": peak_upper,
        "holds_peak": bool(peak_lower <= observed_m3s[peak_row] <= peak_upper),
        "coverage": scores.compute_coverage(lower, upper, observed_m3s),
        "dispersion": scores.compute_dispersion(lower, upper, observed_m3s),
        "dispersion_at_peak": (upper - lower)[peak_row] / observed_m3s[peak_row],
        "mean_width_m3s": scores.average_where_observed(upper - lower, observed_m3s),
        "crps_m3s": scores.average_where_observed(scores.compute_sorted_crps(sorted_m3s, observed_m3s), observed_m3s),
    }
    return _ScoredInterval(lower, upper, interval_scores)
