"""Verdicts on the stages of building a scheme: the check of a record, and the holdout test."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import (
    CheckedRecord,
    count_gauged_days,
    find_water_balance_faults,
    is_short_record,
    resolve_settings,
)
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Settings
from floodfan.forecasting.water_levels import select_rating
from floodfan.preprocessing.areal_rain import parse_gauge_name
from floodfan.preprocessing.drift import detect_drift
from floodfan.preprocessing.faults import find_faults
from floodfan.preprocessing.pool_records import POOL_FAULT_CODES
from floodfan.reports.caching import cache_per_result
from floodfan.reports.formatting import (
    describe_duration,
    describe_future_rain,
    describe_list,
    describe_range,
    describe_stage,
    join_sentences,
)
from floodfan.reports.summaries.drift import describe_drift, find_drift_cautions
from floodfan.reports.summaries.grading import (
    describe_flood_scores,
    describe_grades,
    find_flood_cautions,
    find_flood_notes,
)
from floodfan.reports.summaries.verdict import MIN_COVERAGE_90, Verdict
from floodfan.utils.formatting import format_percent
from floodfan.utils.lazy_table import get_columns
from floodfan.utils.messages import Message

if TYPE_CHECKING:  # a check does not load the models
    from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation

_MAX_LISTED_ITEM_COUNT = 12
_TEMPERATURE_SYMBOLS = {"c": "°C", "f": "°F", "k": "K"}

_MIN_SIMULATION_NSE = 0.5
_FAILED_COVERAGE_90 = 0.75  # below `MIN_COVERAGE_90`, since the cases of a few floods are strongly correlated
_MIN_JUDGED_CASE_COUNT = 20
_PRIOR_EDGE_Z = 1.645  # the standard normal quantile beyond which each outer 5% of a prior lies


def summarize_check(checked: CheckedRecord) -> Verdict:
    basin = checked.basin
    level_cautions, level_notes = describe_missing_rating(basin)
    drift = detect_drift(basin)
    pool_cautions = [note for note in checked.note_messages if note.code in POOL_FAULT_CODES]
    cautions = (
        *pool_cautions,
        *_find_length_cautions(checked),
        *checked.fault_messages,
        *find_drift_cautions(drift),
        *level_cautions,
    )
    if checked.refusal_message:
        headline = Message("reports.check_refused", name=basin.name)
        cautions = (checked.refusal_message, *cautions)
    elif cautions:
        headline = Message("reports.check_with_cautions", name=basin.name)
    else:
        headline = Message("reports.check_passed", name=basin.name)
    details = (
        *_describe_sources(checked),
        *describe_series(basin, checked.runoff_ratio),
        *describe_basin_config(basin),
        *(() if drift.changes else describe_drift(drift)),
    )
    notes = (note for note in checked.note_messages if note.code not in POOL_FAULT_CODES)
    return Verdict(headline, details, cautions, (*level_notes, *notes))


def _find_length_cautions(checked: CheckedRecord) -> Iterator[Message]:
    """Yield a caution if a scheme could be fitted, but would rest mainly on other basins."""
    basin = checked.basin
    if not checked.refusal_message and is_short_record(basin, resolve_settings(basin, Settings.model_validate({}))):
        day_count = count_gauged_days(basin)
        yield Message("reports.check_little_flow", count=day_count) if day_count else Message("reports.check_no_flow")


def has_levels(basin: Basin) -> bool:
    return bool(basin.config.levels_m or np.isfinite(basin.level_m).any())


def describe_missing_rating(
    basin: Basin, reference: Basin | None = None
) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """Return cautions and notes for a record whose levels cannot be forecast. With warning levels it is a caution.

    `reference` is as in `select_rating`.
    """
    if basin.config.rating or not has_levels(basin) or select_rating(basin, basin, reference):
        return (), ()
    message = join_sentences(Message("reports.no_level_forecast"), Message("reports.add_rating"))
    return ((message,), ()) if basin.config.levels_m else ((), (message,))


def describe_basin_config(basin: Basin) -> Iterator[Message]:
    """Yield what the basin has beyond one lumped area: sub-basins, inflows, ratings and warning stages."""
    config = basin.config
    if config.subbasins:
        subbasins = [
            Message("reports.subbasin", name=subbasin.name, area_km2=subbasin.area_km2, count=subbasin.reaches)
            for subbasin in config.subbasins
        ]
        yield Message(
            "reports.subbasins", count=len(subbasins), subbasins=describe_list(subbasins, _MAX_LISTED_ITEM_COUNT)
        )
    if basin.has_system_inflow:
        yield Message("system_reports.system_inflow")
    if basin.has_pool:
        yield Message("system_reports.flow_is_inflow")
    for name, reach_count in zip(basin.own_inflows, basin.inflow_reaches, strict=False):
        if name:
            yield Message("reports.named_inflow_routing", name=name, count=reach_count)
        else:
            yield Message("reports.inflow_routing", count=reach_count)
    if config.rating:
        yield Message(
            "reports.rating_curves",
            count=len(config.rating),
            low_m=min(curve.level_m[0] for curve in config.rating),
            high_m=max(curve.level_m[-1] for curve in config.rating),
        )
    stages = [
        Message("reports.named_level", stage=describe_stage(stage, by_level=True), level_m=level_m)
        for stage, level_m in config.levels_m.items()
    ]
    stages += [
        Message("reports.named_flow", stage=describe_stage(stage, by_level=False), flow_m3s=flow_m3s)
        for stage, flow_m3s in config.flows_m3s.items()
    ]
    if stages:
        yield Message("reports.warning_stages", stages=stages)


def _describe_sources(checked: CheckedRecord) -> Iterator[Message]:
    basin = checked.basin
    period = basin.period
    if basin.utc_offset_h is not None:
        period = Message("reports.period_in_zone", period=period, utc_offset_h=basin.utc_offset_h)
    yield join_sentences(
        Message("reports.record_period", period=period, step_h=basin.step_h),
        Message("reports.named_floods", count=len(basin.events)) if basin.events else None,
    )
    columns = checked.columns
    origins = [_describe_origin(row) for row in columns.drop_duplicates(["series", "column", "unit"]).itertuples()]
    yield Message(
        "reports.columns_read", count=columns.source.nunique(), columns=describe_list(origins, _MAX_LISTED_ITEM_COUNT)
    )
    if len(checked.weights) > 1:
        weights = [
            Message("reports.gauge_weight", name=name, weight=weight) for name, weight in checked.weights.items()
        ]
        yield Message("reports.gauge_weights", weights=describe_list(weights, _MAX_LISTED_ITEM_COUNT))
    elif not checked.weights and columns.series.map(parse_gauge_name).notna().any():
        yield Message("reports.gauges_unused")


def _describe_origin(origin: Any) -> Message | str:
    """Return the series of one row of `CheckedRecord.columns`, with its column and unit where those differ."""
    series = origin.series
    if origin.column.lower() != origin.series.lower():
        series = Message("reports.series_from_column", series=origin.series, column=origin.column)
    unit = _TEMPERATURE_SYMBOLS.get(origin.unit, origin.unit.replace("3", "³"))
    if origin.assumed:
        return Message("reports.series_unit_assumed", series=series, unit=unit)
    if origin.series.endswith(f"_{origin.unit.replace('/', '')}"):
        return series
    return Message("reports.series_unit_converted", series=series, unit=unit)


def describe_series(basin: Basin, runoff_ratio: float) -> Iterator[Message]:
    """Yield the completeness, the means and the highest flow of `basin`. `runoff_ratio` may be NaN."""
    segment_mask = ~basin.inter_segment_mask
    yield Message(
        "reports.completeness_in_segments" if basin.is_segmented else "reports.completeness",
        step_count=segment_mask.sum(),
        rain=_compute_completeness(basin.rain_mm[segment_mask]),
        flow=_compute_completeness(basin.flow_m3s[segment_mask]),
        evaporation=_compute_completeness(basin.pet_mm[segment_mask]),
    )
    steps_per_day = basin.count_steps(days=1)
    means = Message(
        "reports.daily_means",
        rain_mm=np.nanmean(basin.rain_mm) * steps_per_day,
        pet_mm=np.nanmean(basin.pet_mm) * steps_per_day,
    )
    ratio = Message("reports.local_runoff_ratio" if basin.inflows else "reports.runoff_ratio", ratio=runoff_ratio)
    yield join_sentences(means, None if np.isnan(runoff_ratio) else ratio)
    if np.isfinite(basin.flow_m3s).any():
        peak_row = int(np.nanargmax(basin.flow_m3s))
        yield Message("reports.max_flow", flow_m3s=basin.flow_m3s[peak_row], time=basin.get_label(peak_row))


def _compute_completeness(values: np.ndarray) -> float:
    """Return the finite fraction of `values`, rounded down to a whole percent so that 100% means none is missing."""
    return float(np.floor(round(100 * np.isfinite(values).mean(), 9)) / 100)


def summarize_scheme(scheme: FittedScheme) -> Verdict:
    from floodfan.forecasting.drift import detect_scheme_drift
    from floodfan.reports.summaries.provenance import describe_provenance, find_provenance_cautions

    record = scheme.record
    trial = scheme.trial
    level_cautions, level_notes = describe_missing_rating(record, scheme.reference_record)
    drift = detect_scheme_drift(scheme)
    cautions = (
        *([Message("reports.scores_outdated")] if scheme.has_outdated_trial else []),
        *find_convergence_cautions(scheme),
        *find_provenance_cautions(scheme),
        *find_faults(record),
        *find_water_balance_faults(record),
        *find_drift_cautions(drift),
        *level_cautions,
        *find_scheme_weaknesses(scheme),
        *find_narrow_intervals(scheme, "unknown", "observed"),
        *(find_flood_cautions(trial.floods) if trial else ()),
    )
    notes = (
        *find_posterior_notes(scheme),
        *(find_flood_notes(trial.floods) if trial else ()),
        *_find_record_notes(scheme),
        *(() if drift.changes else describe_drift(drift)),
        *level_notes,
        *record.note_messages,
    )
    if trial is None:
        details = [Message("system_reports.no_common_test" if is_untested_in_system(scheme) else "reports.how_to_test")]
    else:
        findings = [*describe_flood_scores(trial.floods, "test"), *_describe_holdout_scores(scheme, trial)]
        details = _label_findings(trial, findings)
    details.append(join_sentences(*describe_provenance(scheme)))
    return Verdict(describe_scheme_headline(scheme), tuple(details), cautions, notes)


def describe_scheme_headline(scheme: FittedScheme) -> Message:
    trial = scheme.trial
    grade = describe_grades(trial.floods, "test") if trial else Message("reports.no_grade_without_test")
    return join_sentences(assess_scheme(scheme), grade)


def is_untested_in_system(scheme: FittedScheme) -> bool:
    """Return whether `scheme` has enough flow for a test, but no test period that the stations above it did not see."""
    return scheme.trial is None and scheme.record.has_system_inflow and not scheme.forecaster.is_short


def assess_scheme(scheme: FittedScheme) -> Message:
    trial = scheme.trial
    if not scheme.posterior.converged:
        return Message("reports.scheme_not_converged")
    if is_untested_in_system(scheme):
        return Message("system_reports.scheme_untested")
    if trial is None:
        has_flow = np.isfinite(scheme.record.flow_m3s).any()
        return Message("reports.scheme_too_short_to_test" if has_flow else "reports.scheme_ungauged")
    if is_holdout_leaked(scheme, trial):
        return Message("reports.scheme_untested")
    if trial.is_outdated:
        return Message("reports.scheme_not_rescored")
    period = Message("reports.latest_part" if trial.floods.may_be_tuned else "reports.unseen_part")
    if find_scheme_weaknesses(scheme):
        return Message("reports.scheme_weak", period=period)
    if scheme.forecaster.is_short:
        return Message("reports.scheme_briefly_tested")
    if find_narrow_intervals(scheme, "unknown", "observed"):
        return Message("reports.scheme_narrow", period=period)
    return Message("reports.scheme_passed", period=period)


def _label_findings(trial: HoldoutEvaluation, findings: list[Message]) -> list[Message]:
    """Attribute the `findings` of `trial` to the earlier forecast model, if it scored that one."""
    if not trial.is_outdated:
        return findings
    return [Message("reports.earlier_model_finding", finding=finding) for finding in findings]


def _describe_holdout_scores(scheme: FittedScheme, trial: HoldoutEvaluation) -> Iterator[Message]:
    yield Message(
        "reports.holdout_period" if scheme.posterior.names else "reports.holdout_period_of_given",
        period=describe_range(scheme.record.get_label(trial.first_row), scheme.record.get_label(-1)),
    )
    for rain_kind in ("unknown", "observed"):
        scores = trial.scores[(trial.scores.cases > 0) & (trial.scores.rain == rain_kind)]
        all_scores = scores[scores.subset == "all"]
        flood_scores = scores[scores.subset == "floods"]
        if all_scores.empty:
            continue
        crps_ratios = all_scores.crps_m3s / all_scores.persistence_crps_m3s
        skill = Message(
            "reports.skill_rain_unknown" if rain_kind == "unknown" else "reports.skill_rain_known",
            lead_times=describe_range(*map(describe_duration, all_scores.lead_h.agg(["min", "max"]))),
            ratios=describe_range(*map(format_percent, crps_ratios.agg(["min", "max"]))),
        )
        coverage = Message(
            "reports.coverage" if flood_scores.empty else "reports.coverage_with_floods",
            coverage=all_scores.coverage_90.mean(),
            flood_coverage=flood_scores.coverage_90.mean(),
        )
        yield join_sentences(skill, coverage)
    outlooks = trial.outlooks
    for row in outlooks[
        (outlooks.rain == "unknown") & (outlooks.subset == "floods") & (outlooks.cases > 0)
    ].itertuples():
        yield Message(
            "reports.peak_and_volume_coverage",
            horizon_h=row.horizon_h,
            peak_coverage=row.peak_coverage_90,
            volume_coverage=row.volume_coverage_90,
        )
    yield Message(
        "reports.routed_simulation_nse" if scheme.record.inflows else "reports.simulation_nse", nse=trial.simulation_nse
    )


def find_convergence_cautions(scheme: FittedScheme) -> list[Message]:
    posterior = scheme.posterior
    if not posterior.converged:
        return [Message("reports.not_converged", diagnosis=posterior.nonconvergence_message)]
    if scheme.trial and not scheme.trial.converged:
        setting_names = ["max_model_runs"] if posterior.has_adaptive_length else ["draws", "burn_in"]
        return [Message("reports.holdout_not_converged", settings=setting_names)]
    return []


@cache_per_result
def find_scheme_weaknesses(scheme: FittedScheme) -> list[Message]:
    """Return the reasons why the holdout test does not support the use of `scheme`. Without a test, none.

    Do not modify the list.
    """
    trial = scheme.trial
    if trial is None:
        return []
    scores = _select_scores(trial, min_case_count=1)
    weaknesses = []
    if is_holdout_leaked(scheme, trial):
        tuned_until = pd.Timestamp(scheme.settings.fixed_tuned_until).date()
        weaknesses.append(Message("reports.holdout_leaked", date=tuned_until))
    if trial.had_snow and not scheme.has_snow:
        weaknesses.append(Message("reports.snow_only_in_holdout"))
    if "floods" not in scores["subset"]:
        weaknesses.append(Message("reports.holdout_without_floods"))
    unskilled_leads_h = sorted(set(scores["lead_h"][scores["crps_m3s"] >= scores["persistence_crps_m3s"]].tolist()))
    if unskilled_leads_h:
        weaknesses.append(Message("reports.no_better_than_persistence", leads_h=unskilled_leads_h))
    coverages = _average_coverages(scores)
    if coverages and (min_coverage := min(coverages.values())) < MIN_COVERAGE_90:
        rain_kind, subset = min(coverages, key=coverages.__getitem__)
        code = "reports.low_coverage_in_floods" if subset == "floods" else "reports.low_coverage"
        weaknesses.append(Message(code, coverage=min_coverage, rain=describe_future_rain(rain_kind)))
    if not trial.simulation_nse >= _MIN_SIMULATION_NSE:
        weaknesses.append(Message("reports.low_nse", nse=trial.simulation_nse))
    return _label_findings(trial, weaknesses)


def _select_scores(trial: HoldoutEvaluation, min_case_count: int) -> dict[str, np.ndarray]:
    """Return columns of `trial.scores` as arrays. Each forecast reads them, and pandas would take ten times as long."""
    names = "rain", "subset", "lead_h", "crps_m3s", "persistence_crps_m3s", "coverage_90"
    case_counts, *columns = get_columns(trial, "scores", "cases", *names)
    return {name: column[case_counts >= min_case_count] for name, column in zip(names, columns, strict=True)}


def _average_coverages(scores: dict[str, np.ndarray]) -> dict[tuple[str, str], float]:
    """Return the mean over the leads of the known values of coverage_90, by rain and subset, in sorted order."""
    is_known = ~np.isnan(scores["coverage_90"])
    rain_kinds, subsets, coverages = (scores[name][is_known] for name in ("rain", "subset", "coverage_90"))
    return {
        (rain_kind, subset): coverages[(rain_kinds == rain_kind) & (subsets == subset)].mean()
        for rain_kind, subset in sorted(set(zip(rain_kinds.tolist(), subsets.tolist(), strict=True)))
    }


def find_holdout_failure(scheme: FittedScheme, rain_kind: str) -> Message | None:
    """Return why the holdout test of the current forecast model failed, over all leads, with the rain `rain_kind`."""
    return _find_holdout_failures(scheme).get(rain_kind)


@cache_per_result
def _find_holdout_failures(scheme: FittedScheme) -> dict[str, Message]:
    """A subset with few cases is not judged."""
    trial = scheme.trial
    if trial is None or trial.is_outdated:
        return {}
    scores = _select_scores(trial, _MIN_JUDGED_CASE_COUNT)
    failures = {}
    for rain_kind, subset in product(("unknown", "observed"), ("all", "floods")):
        mask = (scores["rain"] == rain_kind) & (scores["subset"] == subset)
        if not mask.any():
            continue
        rain = describe_future_rain(rain_kind)
        if scores["crps_m3s"][mask].sum() >= scores["persistence_crps_m3s"][mask].sum():
            failures[rain_kind] = Message("reports.failed_persistence", rain=rain)
        elif (coverage := scores["coverage_90"][mask].mean()) < _FAILED_COVERAGE_90:
            failures[rain_kind] = Message("reports.failed_coverage", coverage=coverage, rain=rain)
    return failures


def find_narrow_intervals(scheme: FittedScheme, *rain_kinds: str) -> list[Message]:
    """Return a caution for each interval of peak or volume whose coverage in the holdout's floods was too low."""
    if scheme.trial is None:
        return []
    columns = get_columns(scheme.trial, "outlooks", "rain", "subset", "cases", "peak_coverage_90", "volume_coverage_90")
    rows = zip(*(column.tolist() for column in columns), strict=True)
    cautions = [
        Message(code, rain=describe_future_rain(rain_kind), coverage=coverage, count=case_count)
        for rain_kind, subset, case_count, peak_coverage, volume_coverage in rows
        if subset == "floods" and rain_kind in rain_kinds
        for code, coverage in (
            ("reports.narrow_peak_interval", peak_coverage),
            ("reports.narrow_volume_interval", volume_coverage),
        )
        if coverage < MIN_COVERAGE_90
    ]
    return _label_findings(scheme.trial, cautions)


def is_holdout_leaked(scheme: FittedScheme, trial: HoldoutEvaluation) -> bool:
    return scheme.settings.was_tuned_on(scheme.record.times[trial.first_row])


def _find_record_notes(scheme: FittedScheme) -> Iterator[Message]:
    record = scheme.record
    flow_years = np.isfinite(record.flow_m3s).sum() / record.count_steps(days=365)
    required_years = scheme.settings.tolerances.min_years
    if record.is_segmented:
        yield Message("reports.segmented_record")
    elif not scheme.forecaster.is_short and flow_years < required_years:
        yield Message("reports.short_record", years=flow_years, required_years=required_years)
    yield from describe_basin_config(record)
    if record.own_inflows:
        yield Message("reports.inflow_known_with_rain")
    if record.has_system_inflow and scheme.trial:
        yield Message("system_reports.scores_of_system")
    if scheme.has_snow:
        yield Message("reports.snow_modelled")
    elif record.has_temperature:
        yield _explain_missing_snow(scheme)
    elif np.isfinite(record.temp_c).any():
        yield Message("reports.temperature_sparse")
    if excluded_count := (record.gap_affected_mask & ~record.inter_segment_mask).sum():
        code = "reports.excluded_after_input_gaps" if record.inflows else "reports.excluded_after_rain_gaps"
        yield Message(code, duration_h=excluded_count * record.step_h)


def _explain_missing_snow(scheme: FittedScheme) -> Message:
    if scheme.settings.snow is not None:
        return Message("reports.snow_disabled")
    if not scheme.posterior.names:
        return Message("reports.snow_not_given")
    return Message("reports.snow_unexpected" if scheme.forecaster.is_short else "reports.snow_rejected")


def find_posterior_notes(scheme: FittedScheme) -> Iterator[Message]:
    from floodfan.calibration.pipeline import build_free_prior
    from floodfan.inference.protocols import describe_nan_runs

    posterior = scheme.posterior
    if not posterior.names:
        return
    if scheme.settings.is_per_flood:
        yield Message("reports.independent_errors")
    if posterior.nan_count:
        yield describe_nan_runs(posterior.nan_count, posterior.nan_examples)
    if scheme.provenance.prior != "ranges":
        return
    # The free prior also covers the optimised parameters, which are often nearest to its edge.
    prior = build_free_prior(scheme.record, scheme.settings)
    z_scores = prior.to_normal(scheme.parameters.value[list(prior.names)].to_numpy())
    edge_names = [
        name
        for name, z_score in zip(prior.names, z_scores, strict=True)
        if not abs(z_score) <= _PRIOR_EDGE_Z and name != "L"
    ]
    if edge_names:
        yield Message("reports.parameters_at_prior_edge", names=edge_names)
