"""Forecast cycles: issue one through an archive, reproduce it, and grade it against later observations.

A cycle stores its delivery as revisions, resumes from the previous cycle's checkpoints, and is archived. `begin_cycle`
and `finish_cycle` need the archive. The forecast between them does not, so it can run on a worker.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import ForecastOptions, RainOption
from floodfan.domain.gap_filling import find_gaps
from floodfan.domain.suspect_values import Ruling
from floodfan.domain.timeline import DAY_S, to_epoch_s
from floodfan.forecasting.forecast import IssuedForecast, build_input_hasher, can_resume, issue_forecast
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.hindcast import FLOOD_QUANTILE
from floodfan.forecasting.request import find_issue_row, resolve_request
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme
from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.forecasting.water_levels import FITTED_RATING_DAYS
from floodfan.operations.archive import ArchiveTables, CycleRow, ResumeState, open_archive, report_corruption
from floodfan.operations.ingestion import DeliverySource, Snapshot, StoredObservations, store_delivery
from floodfan.operations.revisions import RevisionStore, format_current_utc_time
from floodfan.operations.stored_forecasts import read_stored_forecast
from floodfan.reports.export import build_forecast_document
from floodfan.reports.summaries.forecast import build_outlook_row
from floodfan.simulation.checkpoints import CHECKPOINT_PERIOD_DAYS, CheckpointSet, rebase_checkpoints
from floodfan.simulation.forcing_ensemble import SPIN_UP_DAYS
from floodfan.simulation.members import fill_flow
from floodfan.storage import cycles as codecs
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.verification.grades import Tolerances, compute_flood_errors

type CycleSource = DeliverySource | StoredObservations

_WINDOW_MARGIN_DAYS = 32  # the first steps of a window may lack a total that started before it
_FIRST_STEP_MARGIN_S = 2 * DAY_S  # covers a window's first step, in any time zone
_MAX_SQLITE_INTEGER = 2**63 - 1
_MAX_REPRODUCTION_ERROR = 1e-3  # of the highest quantile; single precision differs between processors by less
_MAX_GAP_FRACTION = 0.125  # of the horizon, in the observed flow of a graded forecast
_PEAK_COLUMNS = "peak_m3s_q05", "peak_m3s_q50", "peak_m3s_q95"
_GRADE_COLUMNS = "peak_error", "peak_rating", "peak_time_error_h", "peak_time_rating", "depth_error_mm", "depth_rating"


@dataclass(frozen=True, eq=False, kw_only=True)
class CycleInput:
    """What a cycle's forecast needs from the archive."""

    scheme_digest: str
    snapshot: Snapshot
    basin: Basin
    first_label_s: int | None  # of `basin`, if it is only a window of the archive
    checkpoints: CheckpointSet | None
    is_archived: bool  # whether the last cycle had the same scheme and observations
    rulings: tuple[Ruling, ...]  # of the last cycle


class CycleOutput(NamedTuple):
    """What the archive stores of a forecast."""

    issued: pd.Timestamp
    request_json: str
    summary_json: str
    quantiles_csv: str
    levels_csv: str | None
    verdict_json: str  # as text, in the language in which it was issued
    forecast_json: str  # the other keys of forecast.json
    members_npz: bytes
    checkpoints: CheckpointSet

    @classmethod
    def from_forecast(cls, forecast: IssuedForecast) -> CycleOutput:
        document = build_forecast_document(forecast)
        verdict = document.pop("verdict")
        return cls(
            issued=forecast.issued,
            request_json=codecs.encode_request(forecast.planned_request),
            summary_json=json.dumps(build_outlook_row(forecast), default=str, ensure_ascii=False),
            quantiles_csv=codecs.encode_quantiles(forecast.table),
            levels_csv=None if forecast.level_table is None else codecs.encode_quantiles(forecast.level_table),
            verdict_json=json.dumps(verdict, ensure_ascii=False),
            forecast_json=json.dumps(document, ensure_ascii=False),
            members_npz=codecs.pack_members(forecast.members.to_numpy(float)),
            checkpoints=forecast.checkpoints,
        )


def run_cycle(
    scheme: FittedScheme,
    source: CycleSource,
    options: ForecastOptions,
    read_rains: Callable[[BasinConfig], tuple[RainOption, ...]],
    path: Path,
) -> IssuedForecast:
    """Store `source` in the archive `path`, forecast from all its observations, and store that, in one transaction.

    The result of `read_rains` replaces `options.rains`. A rain table is read with the basin's configuration, which may
    be that of an earlier cycle.
    """
    with open_archive(path, writing=True, create=True) as tables:
        cycle = begin_cycle(tables, scheme, source, options)
        forecast = issue_cycle(scheme, cycle, replace(options, rains=read_rains(cycle.basin.config)))
        finish_cycle(tables, scheme, cycle, CycleOutput.from_forecast(forecast))
    return forecast


def issue_cycle(scheme: FittedScheme, cycle: CycleInput, options: ForecastOptions) -> IssuedForecast:
    """Issue the forecast from `cycle`. It needs no access to the archive."""
    request = resolve_request(scheme.forecaster, cycle.basin, options, cycle.rulings)
    return issue_forecast(scheme, cycle.basin, request, cycle.checkpoints)


def begin_cycle(
    tables: ArchiveTables, scheme: FittedScheme, source: CycleSource, options: ForecastOptions
) -> CycleInput:
    """Store `source`, and load the forecast's input: a window of fixed length, unless an older value has changed."""
    digest = codecs.compute_scheme_digest(scheme)
    if isinstance(source, StoredObservations):
        snapshot = source.take_snapshot(tables, scheme.record, options.now)
        return load_cycle(tables, scheme, digest, snapshot, options, source.rulings)
    snapshot = store_delivery(tables, scheme.basis, digest, source, now=options.now, until=options.until)
    tables.add_scheme(digest, scheme)
    return load_cycle(tables, scheme, digest, snapshot, options)


def load_cycle(
    tables: ArchiveTables,
    scheme: FittedScheme,
    digest: str,
    snapshot: Snapshot,
    options: ForecastOptions,
    rulings: tuple[Ruling, ...] | None = None,
) -> CycleInput:
    """Load the input of a forecast from `snapshot` by `scheme`, whose digest is `digest`.

    By default, the `rulings` are those of the last cycle.
    """
    if rulings is None:
        with report_corruption(tables.path):
            last_cycle = tables.find_last_cycle()
            rulings = codecs.decode_rulings(last_cycle.request_json) if last_cycle else ()
    state = tables.find_resume_state()
    if state is None or state.scheme_digest != digest:
        basin = _load_all(tables, snapshot, scheme.record, options)
        return CycleInput(
            scheme_digest=digest,
            snapshot=snapshot,
            basin=basin,
            first_label_s=None,
            checkpoints=None,
            is_archived=False,
            rulings=rulings,
        )

    with report_corruption(tables.path):
        checkpoints = codecs.unpack_checkpoints(state.checkpoints_npz)
    window = _load_window(tables.revisions, snapshot, scheme, options, state, checkpoints, rulings)
    # The checkpoints count rows from the start of their window, so they do not apply to a longer record.
    is_resumable = window is not None or state.first_label_s is None
    return CycleInput(
        scheme_digest=digest,
        snapshot=snapshot,
        basin=_load_all(tables, snapshot, scheme.record, options) if window is None else window,
        first_label_s=None if window is None else state.first_label_s,
        checkpoints=checkpoints if is_resumable else None,
        is_archived=state.change == snapshot.change,
        rulings=rulings,
    )


def finish_cycle(
    tables: ArchiveTables, scheme: FittedScheme, cycle: CycleInput, output: CycleOutput, number: int | None = None
) -> None:
    """Store the `output` of the forecast from `cycle`, and the state from which the next cycle resumes.

    By default, the cycle has the next `number`.
    """
    digest = cycle.scheme_digest
    snapshot = cycle.snapshot
    tables.add_scheme(digest, scheme)
    tables.add_cycle(
        CycleRow(
            issued=output.issued.isoformat(),
            created_utc=format_current_utc_time(),
            scheme_digest=digest,
            context_json=codecs.encode_context(snapshot.context),
            change=snapshot.change,
            present_s=snapshot.present_s,
            until_s=snapshot.until_s,
            notes_json=codecs.encode_notes(snapshot.notes),
            request_json=output.request_json,
            summary_json=output.summary_json,
            quantiles_csv=output.quantiles_csv,
            levels_csv=output.levels_csv,
            verdict_json=output.verdict_json,
            model_version=FORECAST_MODEL_VERSION,
            forecast_json=output.forecast_json,
            members_npz=output.members_npz,
        ),
        number,
    )
    rulings = codecs.decode_rulings(output.request_json)
    first_label_s, checkpoints = _advance_window(
        tables.revisions, cycle, scheme.forecaster, output.checkpoints, rulings
    )
    tables.set_resume_state(
        ResumeState(
            scheme_digest=digest,
            change=snapshot.change,
            first_label_s=first_label_s,
            checkpoints_npz=codecs.pack_checkpoints(checkpoints),
        )
    )


def _load_all(tables: ArchiveTables, snapshot: Snapshot, record: Basin, options: ForecastOptions) -> Basin:
    basin = snapshot.load_basin(tables.revisions, record)
    if not any(variable.kind in ("rain", "spread_rain") for variable in tables.revisions.get_variables().values()):
        raise InputError(Message("operations.no_rain", name=basin.name, path=tables.path))
    find_issue_row(basin, at=options.at, now=options.now)  # rejects times in the future before they are committed
    return basin


def _load_window(
    revisions: RevisionStore,
    snapshot: Snapshot,
    scheme: FittedScheme,
    options: ForecastOptions,
    state: ResumeState,
    checkpoints: CheckpointSet,
    rulings: tuple[Ruling, ...],
) -> Basin | None:
    """Return the observations in the window of `state`. Return None if it has none, or the forecast needs more."""
    if state.first_label_s is None:
        return None
    required_times_s = [revisions.find_first_end_s(state.change)]
    if snapshot.until_s is not None:
        required_times_s.append(snapshot.until_s)
    if options.at is not None:
        required_times_s.append(to_epoch_s(options.at.tz_localize(None)))
    required_times_s += (to_epoch_s(pd.Timestamp(ruling.first).tz_localize(None)) for ruling in options.rulings)
    if min(required_times_s) <= state.first_label_s + _FIRST_STEP_MARGIN_S:
        return None
    window = snapshot.load_basin(revisions, scheme.record, state.first_label_s)
    issue_row = find_issue_row(window, at=options.at, now=options.now).row
    return window if can_resume(scheme, window, issue_row, checkpoints, rulings) else None


def _advance_window(
    revisions: RevisionStore,
    cycle: CycleInput,
    forecaster: Forecaster,
    checkpoints: CheckpointSet,
    rulings: tuple[Ruling, ...],
) -> tuple[int | None, CheckpointSet]:
    """Return the first label of the next cycle's window, and `checkpoints` with their rows counted from it.

    The window moves by whole checkpoint periods, so that the checkpoints stay at the same times.
    """
    hasher = build_input_hasher(forecaster, cycle.basin, rulings)
    history = hasher.history
    max_first_row = checkpoints.first_row
    rating_rows = np.flatnonzero(~np.isnan(history.level_m + history.flow_m3s))
    if not cycle.basin.config.rating and len(rating_rows):  # the rating is fitted to the latest of these
        max_first_row = min(max_first_row, int(rating_rows[-1]) - history.count_steps(days=FITTED_RATING_DAYS))
    max_first_row -= history.count_steps(days=_WINDOW_MARGIN_DAYS)
    spin_up_steps = history.count_steps(days=SPIN_UP_DAYS)
    first_row = max_first_row - (max_first_row - spin_up_steps) % history.count_steps(days=CHECKPOINT_PERIOD_DAYS)
    if first_row > len(history) - len(cycle.basin):
        first_label_s = to_epoch_s(history.times[first_row])
        window = cycle.snapshot.load_basin(revisions, forecaster.record, first_label_s)
        rebased_checkpoints = rebase_checkpoints(checkpoints, hasher, build_input_hasher(forecaster, window, rulings))
        if rebased_checkpoints is not None:
            return first_label_s, rebased_checkpoints
    return cycle.first_label_s, checkpoints


def reproduce_cycle(path: Path, number: int) -> IssuedForecast | StoredForecast:
    """Issue the forecast `number` of the archive `path` again, from its scheme and the revisions that it used.

    The result has a note if it differs from the stored quantiles. A forecast of an earlier forecast model cannot be
    issued again, so it is returned as it was stored.
    """
    with open_archive(path, writing=False) as tables, report_corruption(path):
        cycle = tables.find_cycle(number) if 0 < number <= _MAX_SQLITE_INTEGER else None
        if cycle is None:
            raise InputError(Message("operations.unknown_cycle", path=path, number=number))
        if cycle.model_version != FORECAST_MODEL_VERSION:
            return read_stored_forecast(tables, number, cycle)
        scheme = tables.get_scheme(cycle.scheme_digest)
        request = codecs.decode_request(cycle.request_json)
        axis = tables.get_station().axis
        snapshot = Snapshot(
            axis=axis,
            context=codecs.decode_context(cycle.context_json),
            change=cycle.change,
            present_s=cycle.present_s,
            until_s=cycle.until_s,
            notes=codecs.decode_notes(cycle.notes_json),
            min_end_s=to_epoch_s(request.issued) + axis.label_to_end_s,
        )
        basin = snapshot.load_basin(tables.revisions, scheme.record)
        stored_quantiles = codecs.decode_quantiles(cycle.quantiles_csv).filter(regex=r"^q[\d.]+$")
    forecast = issue_forecast(scheme, basin, request)
    stored_m3s = stored_quantiles.to_numpy()
    error_m3s = float(np.abs(forecast.table[stored_quantiles.columns].to_numpy() - stored_m3s).max(initial=0))
    if error_m3s > _MAX_REPRODUCTION_ERROR * stored_m3s.max(initial=0):
        note = Message("operations.reproduction_differs", error_m3s=error_m3s)
        return replace(forecast, history=forecast.history.with_note(note))
    return forecast


def review_cycles(path: Path) -> pd.DataFrame:
    """Return a row for each cycle. Once its horizon has passed, it is graded against the latest observations."""
    with open_archive(path, writing=False) as tables, report_corruption(path):
        last_cycle = tables.find_last_cycle()
        if last_cycle is None:  # a batch stored its observations, and then failed
            raise InputError(Message("operations.no_cycles", path=path))
        record, settings, is_short = tables.get_scheme_inputs(last_cycle.scheme_digest)
        reference = record
        if is_short:
            members = tables.get_scheme_basis(last_cycle.scheme_digest).member_parameters
            reference = fill_flow(record, members.simulate_mean_flow(record))
        snapshot = Snapshot(
            axis=tables.get_station().axis,
            context=codecs.decode_context(last_cycle.context_json),
            change=tables.revisions.get_last_change(),
        )
        grader = _CycleGrader(snapshot.load_basin(tables.revisions, record), reference, settings.tolerances)
        return pd.DataFrame({"number": number} | grader.build_row(cycle) for number, cycle in tables.iterate_cycles())


class _CycleGrader:
    """Grades archived forecasts against the flow of `basin`. The flows of `reference` define a flood."""

    def __init__(self, basin: Basin, reference: Basin, tolerances: Tolerances) -> None:
        self._basin = basin
        self._last_label_s = to_epoch_s(basin.times[-1])
        self._tolerances = tolerances
        self._flood_threshold_m3s = np.nanquantile(reference.flow_m3s, FLOOD_QUANTILE)

    def build_row(self, cycle: CycleRow) -> dict[str, Any]:
        summary = json.loads(cycle.summary_json)
        request = codecs.decode_request(cycle.request_json)
        return {
            "issued": request.issued,
            "made_utc": datetime.fromisoformat(cycle.created_utc).replace(tzinfo=None),
            "rain": summary["rain"],
            "by_hand": request.has_overrides,
            **{column: summary[column] for column in _PEAK_COLUMNS},
            "forecast_status": summary.get("status"),  # absent in format 1
            "model_version": cycle.model_version,
            **self._grade_forecast(request.issued, cycle.quantiles_csv, summary),
        }

    def _grade_forecast(self, issued: pd.Timestamp, quantiles_csv: str, summary: dict[str, Any]) -> dict[str, Any]:
        valid_times_s, forecast_m3s = codecs.decode_central_forecast(quantiles_csv)
        if valid_times_s[-1] > self._last_label_s:
            return {"status": "open"}
        rows = self._basin.match_times(pd.DatetimeIndex(np.r_[to_epoch_s(issued), valid_times_s].view("M8[s]")))
        flow_m3s = np.where(rows < 0, np.nan, self._basin.flow_m3s[rows])
        observed_m3s = flow_m3s[1:]
        if may_miss_peak(observed_m3s):
            return {"status": "too few readings"}
        peak_index = int(np.nanargmax(observed_m3s))
        peak_m3s = observed_m3s[peak_index]
        errors = compute_flood_errors(
            forecast_m3s,
            observed_m3s,
            basis_m3s=flow_m3s[0],
            lead_h=(peak_index + 1) * self._basin.step_h,
            step_h=self._basin.step_h,
            m3s_per_mm=self._basin.m3s_per_mm,
            tolerances=self._tolerances,
        )
        return {
            "status": "graded",
            "flood": bool(max(peak_m3s, summary["peak_m3s_q50"]) > self._flood_threshold_m3s),
            "observed_peak_m3s": peak_m3s,
            "peak_in_band": bool(summary["peak_m3s_q05"] <= peak_m3s <= summary["peak_m3s_q95"]),
            **{column: errors[column] for column in _GRADE_COLUMNS},
        }


def may_miss_peak(observed_m3s: np.ndarray) -> bool:
    """Gauges fail at high flows, and a forecast must not be graded on the remaining observations."""
    max_gap_steps = max((gap.step_count for gap in find_gaps(observed_m3s)), default=0)
    return max_gap_steps > _MAX_GAP_FRACTION * len(observed_m3s) or np.isfinite(observed_m3s).sum() < 2
