"""Every caution that applies to a forecast, with the warning code of each that makes it doubtful."""

from collections.abc import Iterator

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import find_last_valid_rows, find_temperature_outliers
from floodfan.domain.river_system import remove_system_inflow
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.hindcast import WET_BIAS_NOTE
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_forecast import find_material_doubts
from floodfan.preprocessing.checks import SUSPECT_SHIFT_EVIDENCE, find_rain_shift
from floodfan.reports.caching import cache_per_result
from floodfan.reports.formatting import describe_stage, join_sentences
from floodfan.reports.summaries.later_readings import find_later_caution
from floodfan.reports.summaries.provenance import find_provenance_cautions, is_regional_prior_unsupported
from floodfan.reports.summaries.reservoir_forecast import find_reservoir_cautions
from floodfan.reports.summaries.scheme import (
    find_convergence_cautions,
    find_holdout_failure,
    find_narrow_intervals,
    find_scheme_weaknesses,
    is_untested_in_system,
)
from floodfan.reports.summaries.suspect_values import (
    describe_flow_source,
    find_suspect_cautions,
    list_rejected_rain_times,
)
from floodfan.reports.summaries.verdict import Caution, WarningCode
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message

GAP_WINDOW_DAYS = 90  # older gaps in rain and evaporation are not reported

_RESPONSE_DAYS = 3  # forcing within this window still drives the flow
_ANTECEDENT_DAYS = 30  # forcing within this window determines the soil moisture
_MAX_MISSING_FRACTION = 0.25  # of the antecedent window
_SNOW_MEMORY_DAYS = 180
_OUTLIER_WINDOW_DAYS = 7
_INFLOW_WINDOW_DAYS = 2
_MAX_IGNORED_RAIN_MM = 10
_MIN_MISFIT_DAYS = 7
_MISFIT_WINDOW_DAYS = 365
_MAX_MEAN_FLOW_RATIO = 4  # between observed and simulated
_MIN_MISFIT_FRACTION = 0.25  # of the record's mean flow; ratios of smaller differences are not significant
_UNOBSERVED_PEAK_RATIO = 1.5
_SIMULATED_PEAK_WINDOW_DAYS = 1
_MAX_RATING_RESIDUAL_M = 0.2
_MIN_EXTRAPOLATED_FRACTION = 0.05


@cache_per_result
def find_cautions(forecast: IssuedForecast) -> tuple[Caution, ...]:
    """Return all cautions except those of `find_holdout_cautions` and `find_interval_cautions`."""
    return tuple(_run_checks(forecast))


def _run_checks(forecast: IssuedForecast) -> Iterator[Caution]:
    if (caution := find_later_caution(forecast)) and caution.code:
        yield caution
    yield from find_reservoir_cautions(forecast)
    yield from _check_convergence(forecast)
    yield from _check_scheme(forecast)
    yield from _check_model_fit(forecast)
    yield from _check_timing(forecast)
    yield from _check_unfinished_step(forecast)
    yield from find_suspect_cautions(forecast)
    yield from _check_observations(forecast)
    yield from _check_rain(forecast)
    yield from _check_temperature(forecast)
    yield from _check_inflow(forecast)
    yield from _check_upstream_stations(forecast)
    yield from _check_segments(forecast)
    yield from _check_rating(forecast)
    yield from _check_tested_range(forecast)


@cache_per_result
def find_holdout_cautions(forecast: IssuedForecast) -> tuple[Caution, ...]:
    """Return the limits of what the scheme rests on, and the weaknesses that it showed in its holdout test."""
    scheme = forecast.scheme
    basis = _describe_short_record(scheme)
    untested = [Message("system_reports.scheme_untested")] if is_untested_in_system(scheme) else []
    return (
        *(Caution(None, message, is_standing=True) for message in untested),
        *(Caution(None, message, basis, is_standing=True) for message in find_provenance_cautions(scheme)),
        *(
            Caution(None, message, Message("bulletin.scheme_weak"), is_standing=True)
            for message in find_scheme_weaknesses(scheme)
        ),
    )


def _describe_short_record(scheme: FittedScheme) -> Message | None:
    """Return the bulletin's one line on a scheme with little or no flow, or None for any other scheme."""
    if not scheme.forecaster.is_short:
        return None
    if scheme.trial is not None:
        return Message("bulletin.short_test")
    has_flow = scheme.provenance.gauged_day_count or scheme.provenance.flood_mark_count
    return Message("bulletin.little_flow_record" if has_flow else "bulletin.no_flow_record")


@cache_per_result
def find_interval_cautions(forecast: IssuedForecast) -> tuple[Caution, ...]:
    """Return the scheme's narrow intervals of peak and volume, which matter only in a flood."""
    rain_kind = "unknown" if forecast.rain == "unknown" else "observed"
    return tuple(
        Caution(None, message, Message("bulletin.narrow_intervals"), is_standing=True)
        for message in find_narrow_intervals(forecast.scheme, rain_kind)
    )


def _is_gap_significant(history: Basin, missing_mask: np.ndarray) -> bool:
    """Return whether the missing forcing is recent enough, or extensive enough, to make a forecast doubtful."""
    is_recent = missing_mask[-history.count_steps(days=_RESPONSE_DAYS) :].any()
    missing_fraction = missing_mask[-history.count_steps(days=_ANTECEDENT_DAYS) :].mean()
    return bool(is_recent or missing_fraction > _MAX_MISSING_FRACTION)


def _check_convergence(forecast: IssuedForecast) -> Iterator[Caution]:
    for message in find_convergence_cautions(forecast.scheme):
        if forecast.scheme.posterior.converged:
            yield Caution(None, message, Message("bulletin.holdout_not_converged"), is_standing=True)
        else:
            yield Caution(WarningCode.NOT_CONVERGED, message, Message("bulletin.not_converged"))


def _check_scheme(forecast: IssuedForecast) -> Iterator[Caution]:
    """Report a scheme that failed its test with this kind of future rain, or that has no basis in its climate."""
    scheme = forecast.scheme
    rain_kind = "unknown" if forecast.rain == "unknown" else "observed"
    if failure := find_holdout_failure(scheme, rain_kind):
        yield Caution(WarningCode.SCHEME_UNRELIABLE, failure, Message("bulletin.scheme_weak"))
    elif is_regional_prior_unsupported(scheme):
        yield Caution(WarningCode.SCHEME_UNRELIABLE, Message("provenance.unsupported"))


def _check_model_fit(forecast: IssuedForecast) -> Iterator[Caution]:
    """Detect observations from another river or in another unit, which updating would otherwise conceal."""
    history = forecast.history
    record = forecast.scheme.reference_record
    rows = np.flatnonzero(~np.isnan(history.flow_m3s + history.rain_mm) & (history.times > record.times[-1]))
    rows = rows[-history.count_steps(days=_MISFIT_WINDOW_DAYS) :]
    if len(rows) < history.count_steps(days=_MIN_MISFIT_DAYS):
        return
    observed_m3s = history.flow_m3s[rows].mean()
    simulated_m3s = forecast.simulated_m3s[rows].mean()
    min_m3s, max_m3s = sorted((observed_m3s, simulated_m3s))
    if max_m3s > max(_MAX_MEAN_FLOW_RATIO * min_m3s, min_m3s + _MIN_MISFIT_FRACTION * np.nanmean(record.flow_m3s)):
        message = Message(
            "reports.model_misfit",
            time=history.get_label(rows[0]),
            observed_m3s=observed_m3s,
            simulated_m3s=simulated_m3s,
        )
        yield Caution(WarningCode.MODEL_MISFIT, message)


def _check_timing(forecast: IssuedForecast) -> Iterator[Caution]:
    shift = find_rain_shift(forecast.history, forecast.scheme.record)
    if shift.evidence > SUSPECT_SHIFT_EVIDENCE:
        message = Message("reports.rain_late" if shift.hours > 0 else "reports.rain_early", shift_h=abs(shift.hours))
        yield Caution(WarningCode.TIMING_SUSPECT, message)


def _check_unfinished_step(forecast: IssuedForecast) -> Iterator[Caution]:
    request = forecast.request
    if request.rain_so_far_mm is None:
        return
    message = join_sentences(
        Message("reports.step_unfinished", time=to_display_time(forecast.members.index[0], forecast.history.step_h)),
        Message("reports.rain_so_far", rain_mm=request.rain_so_far_mm) if request.rain_so_far_mm > 0 else None,
    )
    yield Caution(None, message)
    if request.flow_so_far_m3s is None:
        return
    message = Message("reports.flow_so_far_unused", flow_m3s=request.flow_so_far_m3s)
    if forecast.is_interval_exceeded:
        yield Caution(WarningCode.STEP_UNFINISHED, join_sentences(message, Message("reports.forecast_too_low")))
    else:
        yield Caution(None, message)


def _check_observations(forecast: IssuedForecast) -> Iterator[Caution]:
    history = forecast.history
    if forecast.skipped_row_count:
        skipped_h = forecast.skipped_row_count * history.step_h
        yield Caution(None, Message("reports.empty_rows", duration_h=skipped_h, time=history.get_label(-1)))
    flow_row = find_last_valid_rows(history.flow_m3s)[-1]
    level_row = find_last_valid_rows(history.level_m)[-1]
    is_ungauged = forecast.is_ungauged
    if level_row > flow_row and not _is_flow_rejected(forecast, level_row):
        message = Message("reports.level_without_flow", level_m=history.level_m[level_row])
        yield Caution(None if is_ungauged else WarningCode.OBSERVATION_MISSING, message)
    if is_ungauged:  # no flow is missing, and the headline says that none was observed
        yield from _check_simulated_peak(forecast)
        return
    if flow_row < 0:
        yield Caution(WarningCode.OBSERVATION_MISSING, Message("reports.no_observed_flow"))
        return
    flow_m3s = history.flow_m3s[flow_row]
    missing_count = len(history) - 1 - flow_row
    if not missing_count or forecast.latest_flow_time == forecast.issued:  # a suspect flow has its own warning
        return
    is_superseded = not np.isnan(forecast.recorded.flow_m3s[-missing_count:]).all()  # by a flow that was rejected
    message = Message(
        "reports.observation_old",
        source=Message("suspects.last_used_flow") if is_superseded else describe_flow_source(forecast),
        flow_m3s=flow_m3s,
        time=history.get_label(flow_row),
        age_h=missing_count * history.step_h,
    )
    yield Caution(WarningCode.OBSERVATION_MISSING, message)
    window_count = min(missing_count, len(forecast.members) + history.count_steps(days=_OUTLIER_WINDOW_DAYS))
    peak_m3s = forecast.simulated_m3s[-window_count:].max()
    if peak_m3s > _UNOBSERVED_PEAK_RATIO * max(forecast.simulated_m3s[flow_row], forecast.peak_m3s.median()):
        message = Message("reports.unobserved_peak", flow_m3s=peak_m3s)
        remedy = Message("reports.move_forecast_rain")
        yield Caution(WarningCode.OBSERVATION_MISSING, join_sentences(message, remedy), message)


def _check_simulated_peak(forecast: IssuedForecast) -> Iterator[Caution]:
    """Report a flood that has just passed, since no observation shows it."""
    recent_m3s = forecast.simulated_m3s[-forecast.history.count_steps(days=_SIMULATED_PEAK_WINDOW_DAYS) :]
    flows_m3s = [threshold.flow_m3s for threshold in forecast.critical_thresholds if threshold.flow_m3s]
    if recent_m3s.max() > max(min(flows_m3s), forecast.peak_m3s.median()):
        time = forecast.history.get_label(int(recent_m3s.argmax()) - len(recent_m3s))
        yield Caution(None, Message("forecasting.simulated_peak", flow_m3s=recent_m3s.max(), time=time))


def _is_flow_rejected(forecast: IssuedForecast, row: int) -> bool:
    """Return whether a flow was recorded at `row` of the history, which lacks it."""
    recorded = forecast.recorded
    return bool(np.isfinite(recorded.flow_m3s[recorded.times == forecast.history.times[row]]).any())


def _check_rain(forecast: IssuedForecast) -> Iterator[Caution]:
    history = forecast.history
    missing_mask = np.isnan(history.known_rain_mm) & ~history.inter_segment_mask
    missing_rows = np.flatnonzero(missing_mask)
    missing_rows = missing_rows[missing_rows >= len(history) - history.count_steps(days=GAP_WINDOW_DAYS)]
    if len(missing_rows):
        message = Message(
            "reports.rain_missing",
            duration_h=len(missing_rows) * history.step_h,
            window_days=GAP_WINDOW_DAYS,
            time=history.get_label(missing_rows[-1]),
        )
        code = WarningCode.RAIN_MISSING if _is_gap_significant(history, missing_mask) else None
        yield Caution(code, join_sentences(message, Message("reports.supply_rain")), message)
    ignored_mm = max(assumption.ignored_rain_mm for assumption in forecast.request.rain_assumptions)
    if ignored_mm > _MAX_IGNORED_RAIN_MM:
        is_own = forecast.rain_assumption.ignored_rain_mm > _MAX_IGNORED_RAIN_MM
        message = Message("reports.scenario_misaligned", rain_mm=ignored_mm)
        yield Caution(WarningCode.SCENARIO_MISALIGNED if is_own else None, message)
    is_rejected = history.times.isin(list_rejected_rain_times(forecast))  # these have their own warning
    recent_mm = np.where(is_rejected, np.nan, history.rain_mm)[-history.count_steps(days=_OUTLIER_WINDOW_DAYS) :]
    max_mm = np.nan_to_num([*recent_mm, *forecast.rain_mm.min(axis=1)]).max()
    record_mm = np.nanmax(forecast.scheme.record.rain_mm)
    if max_mm > record_mm:
        message = Message("reports.rain_out_of_range", rain_mm=max_mm, record_mm=record_mm)
        yield Caution(WarningCode.INPUT_OUT_OF_RANGE, message)


def _check_temperature(forecast: IssuedForecast) -> Iterator[Caution]:
    if not forecast.scheme.has_snow:
        return
    history = forecast.history
    missing_mask = np.isnan(history.temp_c[-history.count_steps(days=_SNOW_MEMORY_DAYS) :])
    if missing_mask.any():
        missing_h = missing_mask.sum() * history.step_h
        message = Message("reports.temperature_missing", duration_h=missing_h, window_days=_SNOW_MEMORY_DAYS)
        yield Caution(WarningCode.TEMPERATURE_MISSING if _is_gap_significant(history, missing_mask) else None, message)
    outlier_rows = np.flatnonzero(find_temperature_outliers(history.temp_c, history.step_h))
    if len(outlier_rows) and outlier_rows[-1] >= len(history) - history.count_steps(days=_OUTLIER_WINDOW_DAYS):
        row = outlier_rows[-1]
        message = Message("reports.temperature_suspect", temp_c=history.temp_c[row], time=history.get_label(row))
        yield Caution(WarningCode.TEMPERATURE_SUSPECT, message)
    if forecast.rain != "unknown" and not forecast.has_future_temperature:
        yield Caution(None, Message("reports.scenario_without_temperature"))


def _check_inflow(forecast: IssuedForecast) -> Iterator[Caution]:
    history = remove_system_inflow(forecast.history)
    if not history.inflows:
        return
    inflow_m3s = history.filled_upstream_m3s[-1].sum()
    if age_h := history.upstream_age_h[-1]:
        if np.isinf(age_h):
            message = Message("reports.inflow_never_observed", inflow_m3s=inflow_m3s)
        else:
            message = Message("reports.inflow_missing", age_h=age_h, inflow_m3s=inflow_m3s)
        yield Caution(WarningCode.INFLOW_MISSING, message)
    future_m3s = forecast.future_inflow_m3s
    if future_m3s is None or forecast.sampled_inflow_m3s is not None:
        message = Message("reports.inflow_constant", inflow_m3s=inflow_m3s)
        if forecast.sampled_inflow_m3s is not None:
            low_m3s, high_m3s = np.quantile(forecast.sampled_inflow_m3s.max(0), [0.05, 0.95])
            message = Message("reports.inflow_sampled", inflow_m3s=inflow_m3s, low_m3s=low_m3s, high_m3s=high_m3s)
        yield Caution(None, join_sentences(message, Message("reports.supply_inflow_plan")), message)
    max_m3s = history.filled_upstream_m3s[-history.count_steps(days=_INFLOW_WINDOW_DAYS) :].sum(axis=1).max()
    if future_m3s is not None:
        max_m3s = max(max_m3s, *future_m3s)
    record_m3s = remove_system_inflow(forecast.scheme.record).filled_upstream_m3s.sum(axis=1).max()
    if max_m3s > record_m3s:
        message = Message("reports.inflow_out_of_range", inflow_m3s=max_m3s, record_m3s=record_m3s)
        yield Caution(WarningCode.INPUT_OUT_OF_RANGE, message)


def _check_upstream_stations(forecast: IssuedForecast) -> Iterator[Caution]:
    """A doubt about a small part of the water is mentioned if that station is silent, and does not set the status."""
    material_doubts = find_material_doubts(forecast)
    for doubt in forecast.request.upstream_doubts:
        if doubt.silence_h:
            code = "systems.release_silent" if doubt.is_reservoir else "systems.upstream_silent"
            message = Message(code, station=doubt.station, age_h=doubt.silence_h)
            yield Caution(WarningCode.UPSTREAM_SILENT if doubt in material_doubts else None, message)
        elif doubt in material_doubts:
            yield Caution(WarningCode.UPSTREAM_DOUBTFUL, Message("systems.upstream_doubtful", station=doubt.station))


def _check_segments(forecast: IssuedForecast) -> Iterator[Caution]:
    history = forecast.history
    start_row = history.inter_segment_gaps[-1].stop if history.inter_segment_gaps else 0
    is_recent = start_row and len(history) - start_row < history.count_steps(days=_ANTECEDENT_DAYS)
    if is_recent and np.isnan(history.spread_rain_mm[start_row - 1]):
        message = Message("reports.antecedent_rain_missing", time=history.get_label(start_row))
        remedy = Message("reports.supply_antecedent_rain")
        yield Caution(WarningCode.RAIN_MISSING, join_sentences(message, remedy), message)
    if forecast.rain == "unknown" and forecast.scheme.record.is_segmented:
        yield Caution(None, WET_BIAS_NOTE, is_standing=True)


def _check_rating(forecast: IssuedForecast) -> Iterator[Caution]:
    stages = forecast.stages
    if unrated_stages := [describe_stage(stage, by_level=True) for stage in stages.index[stages.chance.isna()]]:
        yield Caution(None, Message("reports.stages_unrated", stages=unrated_stages), is_standing=True)
    levels = forecast.levels
    if not levels:
        return
    extrapolated_fraction = (levels.members.max() > levels.max_rated_level_m).mean()
    if extrapolated_fraction >= _MIN_EXTRAPOLATED_FRACTION:
        message = Message(
            "reports.rating_extrapolated", probability=extrapolated_fraction, level_m=levels.max_rated_level_m
        )
        yield Caution(WarningCode.FORECAST_OUT_OF_RANGE if extrapolated_fraction >= 0.5 else None, message)
    residual_m = levels.rating_residual_m
    if abs(residual_m) > _MAX_RATING_RESIDUAL_M:
        code = "reports.level_above_rating" if residual_m > 0 else "reports.level_below_rating"
        shift = Message(
            "reports.levels_shifted" if round(levels.shift_m, 2) else "reports.levels_unshifted", shift_m=levels.shift_m
        )
        yield Caution(WarningCode.RATING_MISFIT, join_sentences(Message(code, residual_m=abs(residual_m)), shift))


def _check_tested_range(forecast: IssuedForecast) -> Iterator[Caution]:
    record = forecast.scheme.record
    flows_m3s = np.vstack([np.full(len(forecast.peak_m3s), forecast.history.flow_m3s[-1]), forecast.members])
    rising_mask = (forecast.peak_time == forecast.members.index[-1]) & ~(flows_m3s[-1] <= flows_m3s[-2])
    if rising_mask.mean() >= 0.5:
        yield Caution(None, Message("reports.peak_beyond_horizon", probability=rising_mask.mean()))
    record_m3s = np.nanmax(forecast.scheme.reference_record.flow_m3s)
    if forecast.peak_m3s.median() > record_m3s:
        code = (
            "forecasting.above_estimated_peak" if forecast.scheme.forecaster.is_short else "reports.flow_out_of_range"
        )
        yield Caution(WarningCode.FORECAST_OUT_OF_RANGE, Message(code, record_m3s=record_m3s))
    trial = forecast.scheme.trial
    if trial and len(forecast.members) * record.step_h > (tested_h := trial.max_lead_h) + 1e-6:
        yield Caution(None, Message("reports.horizon_untested", tested_h=tested_h))
    if forecast.issued < record.times[-1] and not np.isnan(record.flow_m3s).all():
        yield Caution(None, Message("reports.forecast_in_sample", time=record.get_label(-1)))
