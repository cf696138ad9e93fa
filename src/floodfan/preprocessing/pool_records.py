"""A reservoir's series on the model's step: its storage, its release, the inflow that they imply, and the pool's state.

`pool_inflow` has the algorithms. This module gives them a record's readings, and reports what they found.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import SYSTEM_INFLOW, Basin, to_inflow_column
from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.domain.observations import EMPTY_SPANS, Observations, Spans, concatenate_spans
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.timeline import DAY_S, TimeGrid
from floodfan.domain.variables import POOL_NAMES, POOL_STATE_KINDS
from floodfan.preprocessing.pool_inflow import (
    MEMORY_DAYS,
    PoolReadings,
    ReleaseMeans,
    ScreenedReadings,
    average_release,
    compute_max_rise_m3s,
    find_release_expiries_s,
    screen_readings,
    select_readings,
    smooth_inflow,
)
from floodfan.preprocessing.resampling import ResampledSeries, resample_instants
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message

# The notes that a check shows as cautions.
POOL_FAULT_CODES = (
    "pool.levels_outside_curve",
    "pool.storage_disagrees_with_curve",
    "pool.unbalanced",
    "pool.dated_readings_early",
    "pool.net_losses",
    "pool.storage_constant",
    "pool.release_missing",
    "pool.storage_unit_missing",
)

_MAX_STATE_AGE_DAYS = 30
_FLOW_HOLD_H = 24  # for which the last inflow or release carries the pool
_LEVEL_MARGIN_FRACTION = 0.5  # of the curve's height, within which it is extrapolated
_MAX_CURVE_MISMATCH_FRACTION = 0.05  # of the storage
_BALANCE_BLOCK_DAYS = 3
_MIN_BALANCE_BLOCK_COUNT = 3
_MAX_BALANCE_ERROR_FRACTION = 0.25  # of the stated inflow, as root mean squares over the blocks
_AGREEMENT_WINDOW_DAYS = 10
_MAX_AGREEMENT_RATIO = 2
_MIN_STAMP_CHECK_DAYS = 30
_MAX_STAMP_ERROR_RATIO = 0.8
_MAX_LOSS_FRACTION = 0.2  # of the inflow's volume
_MIN_UNIT_CHECK_DAYS = 90
_MIN_STORAGE_RANGE_S = 600  # times the mean release


class PoolState(NamedTuple):
    """The pool at the end of each step. The arrays have shape (step,)."""

    storage_m3: np.ndarray  # NaN before the first trusted reading, and from 30 days after the last
    age_h: np.ndarray  # since the end of the step of that reading; infinite where the storage is NaN


class _Balance(NamedTuple):
    """The water balance between consecutive readings, and the inflow of each step."""

    readings: PoolReadings
    release: ReleaseMeans
    screened: ScreenedReadings
    inflow_m3s: np.ndarray


def estimate_pool_state(basin: Basin, inflow_m3s: np.ndarray | None = None) -> PoolState:
    """Return the latest trusted storage at each row of `basin`, from that row and the earlier ones.

    After a missing or withheld reading, the water balance carries the last trusted one. A missing inflow or release
    repeats the last for a day. After that, the pool stays as it is.

    Args:
        inflow_m3s: an estimate, such as a simulation, for the rows in which `basin` has no flow.
    """
    grid = _build_basin_grid(basin)
    storage = _to_spans(basin.storage_m3, grid).known
    readings = select_readings(grid, storage.ends_s, storage.values)
    release = _average_release(_to_spans(basin.release_m3s, grid).known, grid, readings.times_s)
    # With no release, only the change of storage can be screened.
    release = ReleaseMeans(*(pd.Series(values).ffill().fillna(0).to_numpy() for values in release))
    max_rise_m3s = compute_max_rise_m3s(basin.rain_mm, basin.upstream_m3s, basin.area_km2, grid.step_s)
    is_trusted = screen_readings(readings, release, max_rise_m3s + np.nan_to_num(basin.flow_m3s)).is_trusted
    trusted_m3 = grid.scatter_values(readings.times_s[is_trusted], readings.storage_m3[is_trusted])

    flows = pd.DataFrame({"inflow": basin.flow_m3s, "release": basin.release_m3s})
    if inflow_m3s is not None:
        flows["inflow"] = np.where(flows.inflow.isna(), inflow_m3s, flows.inflow)
    flows = flows.ffill(limit=basin.count_steps(days=_FLOW_HOLD_H / 24))
    net_m3s = flows.inflow - flows.release
    if grid.step_s < DAY_S:  # the flows are instants
        net_m3s = net_m3s.rolling(2, min_periods=1).mean()
    cumulative_m3 = np.nancumsum(net_m3s) * grid.step_s
    last_rows = find_last_valid_rows(trusted_m3)
    age_h = (np.arange(len(basin)) - last_rows) * basin.step_h
    is_known = (last_rows >= 0) & (age_h <= 24 * _MAX_STATE_AGE_DAYS)
    storage_m3 = np.maximum(trusted_m3[last_rows] + (cumulative_m3 - cumulative_m3[last_rows]), 0)
    return PoolState(np.where(is_known, storage_m3, np.nan), np.where(is_known, age_h, np.inf))


def add_pool_series(
    resampled: ResampledSeries, observations: Observations, rain_mm: np.ndarray, fitted: Basin | None
) -> None:
    """Add the pool's series of `observations` to `resampled`, and back-calculate the flow where none is stated.

    The end of a `fitted` record precedes the readings, so that a short delivery gives the same inflow as a long one.
    """
    spans = {name: series.spans.known for name, series in observations.series.items() if series.kind in POOL_NAMES}
    if not spans:
        return
    grid = resampled.grid
    series = resampled.series
    notes = resampled.notes
    config = observations.config
    reservoir = config.reservoir
    if reservoir and reservoir.curve and "pool_level_m" in spans:
        notes += _check_levels(observations.name, spans, reservoir)
    # Only an archive has the inflow of a river system at this stage, and both ways of reading must agree.
    inflow_names = [name for name, observed in observations.series.items() if observed.kind == "upstream"]
    upstream_m3s = [series[name] for name in inflow_names if name != to_inflow_column(SYSTEM_INFLOW)]
    context = pd.DataFrame(
        {"rain_mm": rain_mm, "flow_m3s": series.get("flow_m3s", np.nan), "upstream_m3s": np.nansum(upstream_m3s, 0)},
        grid.times,
    )
    if fitted is not None and fitted.has_pool:
        grid, spans, context = _prepend_fitted(grid, spans, context, fitted)
    rows = slice(grid.step_count - resampled.grid.step_count, None)
    max_rise_m3s = compute_max_rise_m3s(
        context.rain_mm.to_numpy(), context[["upstream_m3s"]].to_numpy(), config.area_km2 or np.nan, grid.step_s
    )
    balance = _compute_balance(grid, spans, reservoir, max_rise_m3s)
    level = spans.get("pool_level_m", EMPTY_SPANS)
    level_readings = select_readings(grid, level.ends_s, level.values)
    pool_series = {
        "pool_level_m": grid.scatter_values(grid.edges_s[level_readings.rows + 1], level_readings.storage_m3),
        "storage_m3": _resample_storage(grid, balance),
        "release_m3s": _resample_release(grid, spans.get("release_m3s", EMPTY_SPANS)),
    }
    series |= {name: values[rows] for name, values in pool_series.items()}

    stated_m3s = context.flow_m3s.to_numpy()
    is_filled = np.isnan(stated_m3s) & _find_agreeing_rows(stated_m3s, balance.inflow_m3s, grid.step_s)
    inflow_m3s = np.where(is_filled, balance.inflow_m3s, np.nan)
    series["flow_m3s"] = np.where(is_filled, inflow_m3s, stated_m3s)[rows]
    if fitted is None and np.isnan(series["flow_m3s"]).all():
        _validate_has_storage(observations, series)
    notes += _describe_inflow(grid, rows, balance, inflow_m3s, reservoir)
    notes += _check_balance(stated_m3s[rows], balance.inflow_m3s[rows], grid.step_s)
    notes += _check_units(balance, inflow_m3s, grid.step_s)
    for note in _describe_readings(resampled, observations, stated_m3s[rows]):
        if note.code == "pool.dated_readings_early" and fitted is None:  # a scheme's convention is settled
            raise InputError(Message("pool.dated_readings_refused", name=observations.name))
        notes.append(note)


def extract_pool_series(basin: Basin) -> dict[str, np.ndarray]:
    """Return the pool's series of `basin` by column, without the storages that were derived from its levels."""
    series = {name: getattr(basin, name) for name in POOL_NAMES.values()}
    if basin.config.reservoir and basin.config.reservoir.curve:
        series["storage_m3"] = np.where(np.isnan(basin.pool_level_m), basin.storage_m3, np.nan)
    return series


def find_back_calculated_rows(basin: Basin) -> np.ndarray:
    """Return a mask of the flows that the pool's series of `basin` reproduce."""
    grid = _build_basin_grid(basin)
    spans = {name: _to_spans(values, grid).known for name, values in extract_pool_series(basin).items()}
    max_rise_m3s = compute_max_rise_m3s(basin.rain_mm, basin.upstream_m3s, basin.area_km2, grid.step_s)
    inflow_m3s = _compute_balance(grid, spans, basin.config.reservoir, max_rise_m3s).inflow_m3s
    return np.isclose(basin.flow_m3s, inflow_m3s, rtol=1e-9, atol=1e-9)


# From spans to steps


def _build_basin_grid(basin: Basin) -> TimeGrid:
    axis = basin.axis
    return TimeGrid(int(basin.times.as_unit("s").asi8[0]), axis.step_s, len(basin), axis.label_to_end_s)


def _to_spans(values: np.ndarray, grid: TimeGrid) -> Spans:
    """A daily value covers its day, and any other is an instant."""
    ends_s = grid.edges_s[1:]
    return Spans(ends_s - (DAY_S if grid.step_s == DAY_S else 0), ends_s, values)


def _prepend_fitted(
    grid: TimeGrid, spans: Mapping[str, Spans], context: pd.DataFrame, fitted: Basin
) -> tuple[TimeGrid, dict[str, Spans], pd.DataFrame]:
    """Return the arguments extended by the `MEMORY_DAYS` before `grid`, with what `fitted` has of those."""
    step_count = MEMORY_DAYS * DAY_S // grid.step_s
    extended = grid._replace(
        first_label_s=grid.first_label_s - step_count * grid.step_s, step_count=grid.step_count + step_count
    )
    earlier_grid = extended._replace(step_count=step_count)
    columns = {
        "rain_mm": fitted.rain_mm,
        "flow_m3s": fitted.flow_m3s,
        "upstream_m3s": np.nansum(fitted.upstream_m3s[:, : len(fitted.own_inflows)], axis=1),
    }
    earlier = pd.DataFrame(columns | extract_pool_series(fitted), fitted.times).reindex(earlier_grid.times)
    joined_spans = {}
    for name in POOL_NAMES.values():
        later = spans.get(name, EMPTY_SPANS)
        first_end_s = later.ends_s.min(initial=grid.edges_s[-1])
        known = _to_spans(earlier[name].to_numpy(), earlier_grid).known
        joined_spans[name] = concatenate_spans([known.take(known.ends_s < first_end_s), later])
    return extended, joined_spans, pd.concat([earlier[context.columns], context])


def _compute_balance(
    grid: TimeGrid, spans: Mapping[str, Spans], reservoir: ReservoirConfig | None, max_rise_m3s: np.ndarray
) -> _Balance:
    storage_m3 = _combine_storages(spans, reservoir)
    readings = select_readings(grid, storage_m3.index.to_numpy(np.int64), storage_m3.to_numpy())
    release = _average_release(spans.get("release_m3s", EMPTY_SPANS), grid, readings.times_s)
    screened = screen_readings(readings, release, max_rise_m3s)
    return _Balance(readings, release, screened, smooth_inflow(grid, readings, screened))


def _index_by_end(spans: Spans) -> pd.Series:
    """A level or a storage for a day is the reading at its end."""
    values = pd.Series(spans.values, spans.ends_s).sort_index(kind="stable")
    return values[~values.index.duplicated(keep="last")]


def _find_implausible_levels(reservoir: ReservoirConfig, level_m: np.ndarray) -> np.ndarray:
    """Return a mask of the levels that are so far from the curve that they are mistyped, or have another datum."""
    assert reservoir.curve is not None
    bottom_m = min(reservoir.curve.level_m[0], float(reservoir.storage_to_level(0)))
    top_m = reservoir.curve.level_m[-1]
    margin_m = _LEVEL_MARGIN_FRACTION * (top_m - bottom_m)
    return (level_m < bottom_m - margin_m) | (level_m > top_m + margin_m)


def _pair_storages(spans: Mapping[str, Spans], reservoir: ReservoirConfig) -> pd.DataFrame:
    """Return the columns `curve`, of the levels, and `stated`, in m³, by time."""
    level_m = _index_by_end(spans.get("pool_level_m", EMPTY_SPANS))
    level_m = level_m[~_find_implausible_levels(reservoir, level_m.to_numpy())]
    curve_m3 = pd.Series(reservoir.level_to_storage(level_m), level_m.index)
    return pd.DataFrame({"curve": curve_m3, "stated": _index_by_end(spans.get("storage_m3", EMPTY_SPANS))}).sort_index()


def _combine_storages(spans: Mapping[str, Spans], reservoir: ReservoirConfig | None) -> pd.Series:
    """Return the storage by time. The curve has precedence, since forecasts convert the storage back by it."""
    if reservoir is None or reservoir.curve is None:
        return _index_by_end(spans.get("storage_m3", EMPTY_SPANS))
    pairs = _pair_storages(spans, reservoir)
    # A stated storage may be from another survey, and changing between the two must not look like a flow.
    offsets_m3 = (pairs.curve - pairs.stated).ffill().fillna(0)
    is_compatible = offsets_m3.abs() <= _MAX_CURVE_MISMATCH_FRACTION * pairs.stated
    return pairs.curve.fillna((pairs.stated + offsets_m3)[is_compatible]).dropna()


def _split_release(release: Spans, grid: TimeGrid) -> tuple[Spans, np.ndarray]:
    """Return the instantaneous reports, and the mean of each step that means cover. A daily mean serves only a day."""
    is_instant = release.lengths_s == 0
    means_m3s = resample_instants(grid, release.take(~is_instant), keep_peaks=False, hold_daily_means=False)
    return release.take(is_instant), means_m3s


def _average_release(release: Spans, grid: TimeGrid, times_s: np.ndarray) -> ReleaseMeans:
    reports, means_m3s = _split_release(release, grid)
    return average_release(reports, Spans(grid.edges_s[:-1], grid.edges_s[1:], means_m3s).known, times_s)


def _resample_release(grid: TimeGrid, release: Spans) -> np.ndarray:
    """Return each day's mean, or at a shorter step the report that holds at its end."""
    if grid.step_s == DAY_S:
        return _average_release(release, grid, grid.edges_s).late_m3s[1:]
    reports, means_m3s = _split_release(release, grid)
    indices = reports.ends_s.searchsorted(grid.labels_s, side="right") - 1
    holds = grid.labels_s <= np.r_[find_release_expiries_s(reports), -np.inf][indices]
    return np.where(holds & np.isnan(means_m3s), np.r_[reports.values, np.nan][indices], means_m3s)


def _resample_storage(grid: TimeGrid, balance: _Balance) -> np.ndarray:
    """A reading within a step is advanced to its end, at the rate since the previous reading."""
    readings = balance.readings
    ends_s = grid.edges_s[readings.rows + 1]
    net_m3s = np.nan_to_num(balance.screened.inflow_m3s - balance.release.late_m3s)
    return grid.scatter_values(ends_s, np.maximum(readings.storage_m3 + net_m3s * (ends_s - readings.times_s), 0))


def _find_agreeing_rows(stated_m3s: np.ndarray, computed_m3s: np.ndarray, step_s: int) -> np.ndarray:
    """Return a mask that is False where the two inflows have lately been so different that they must not be mixed."""
    pairs = pd.DataFrame({"stated": stated_m3s, "computed": computed_m3s}).mask(
        pd.Series(np.isnan(stated_m3s + computed_m3s)), axis=0
    )
    sums = pairs.rolling(_AGREEMENT_WINDOW_DAYS * DAY_S // step_s, min_periods=3).sum()
    return ~(sums.max(axis=1) > _MAX_AGREEMENT_RATIO * sums.min(axis=1)).to_numpy()


# Errors and notes


def _validate_has_storage(observations: Observations, series: Mapping[str, np.ndarray]) -> None:
    """Reject a record with no inflow if a curve or a unit would give it one."""
    if np.isnan(series["release_m3s"]).all() or np.isfinite(series["storage_m3"]).any():
        return
    if note := next((note for note in observations.notes if note.code == "pool.storage_unit_missing"), None):
        raise InputError(note)
    if np.isfinite(series["pool_level_m"]).any():
        raise InputError(Message("pool.curve_required", name=observations.name))


def _check_levels(name: str, spans: Mapping[str, Spans], reservoir: ReservoirConfig) -> Iterator[Message]:
    """Report the levels outside the curve, and stated storages that contradict it."""
    assert reservoir.curve is not None
    level_m = spans["pool_level_m"].values
    low_m = reservoir.curve.level_m[0]
    high_m = reservoir.curve.level_m[-1]
    implausible_m = level_m[_find_implausible_levels(reservoir, level_m)]
    if len(implausible_m) > max(len(level_m) / 2, 2):
        level = float(np.median(implausible_m))
        raise InputError(Message("pool.datum_mismatch", name=name, level_m=level, low_m=low_m, high_m=high_m))
    outside_m = level_m[(level_m < low_m) | (level_m > high_m)]
    if len(outside_m):
        yield Message(
            "pool.levels_outside_curve",
            count=len(outside_m),
            min_m=float(outside_m.min()),
            max_m=float(outside_m.max()),
            low_m=low_m,
            high_m=high_m,
        )
    pairs = _pair_storages(spans, reservoir).query("curve > 0").dropna()
    if abs((ratio := float((pairs.stated / pairs.curve).median())) - 1) > _MAX_CURVE_MISMATCH_FRACTION:
        yield Message("pool.storage_disagrees_with_curve", ratio=ratio)


def _describe_inflow(
    grid: TimeGrid, rows: slice, balance: _Balance, inflow_m3s: np.ndarray, reservoir: ReservoirConfig | None
) -> Iterator[Message]:
    readings = balance.readings
    is_delivered = readings.rows >= rows.start
    if step_count := int(np.isfinite(inflow_m3s[rows]).sum()):
        noise_m3 = float(np.median(balance.screened.noise_m3[is_delivered]))
        noise_m3s = float(np.sqrt(2) * noise_m3 / grid.step_s)
        if reservoir and reservoir.curve:
            levels_m = reservoir.storage_to_level(np.median(readings.storage_m3) + np.array([0, noise_m3]))
            noise_cm = float(100 * (levels_m[1] - levels_m[0]))
            yield Message("pool.inflow_from_level", count=step_count, noise_cm=noise_cm, noise_m3s=noise_m3s)
        else:
            yield Message("pool.inflow_from_storage", count=step_count, noise_m3=noise_m3, noise_m3s=noise_m3s)
    withheld_rows = readings.rows[is_delivered & ~balance.screened.is_trusted]
    if len(withheld_rows):
        time = to_display_time(grid.times[withheld_rows[-1]], grid.step_h)
        yield Message("pool.readings_withheld", count=len(withheld_rows), time=time)


def _describe_readings(
    resampled: ResampledSeries, observations: Observations, stated_m3s: np.ndarray
) -> Iterator[Message]:
    series = resampled.series
    is_needed = np.isfinite(series["storage_m3"]) & np.isnan(stated_m3s)
    if step_count := int((is_needed & np.isnan(series["release_m3s"])).sum()):
        is_severe = 2 * step_count > is_needed.sum() and np.isnan(stated_m3s).all()
        yield Message("pool.release_missing" if is_severe else "pool.release_gaps", count=step_count)
    pool_series = (series for series in observations.series.values() if series.kind in POOL_STATE_KINDS)
    is_dated = any((series.spans.lengths_s == DAY_S).any() for series in pool_series)
    if is_dated and {"level", *POOL_STATE_KINDS}.isdisjoint(observations.config.stamps):
        is_early = _fits_day_start(series["storage_m3"], series["release_m3s"], stated_m3s)
        yield Message("pool.dated_readings_early" if is_early else "pool.dated_readings")


def _fits_day_start(storage_m3: np.ndarray, release_m3s: np.ndarray, stated_m3s: np.ndarray) -> bool:
    """Return whether daily storages balance clearly better as readings at the start of their day than at its end.

    The better one is nearer to the stated inflow or, if there is none, changes less from day to day.
    """
    net_m3s = pd.Series(storage_m3).diff() / DAY_S
    inflows = pd.DataFrame({"end": net_m3s + release_m3s, "start": net_m3s.shift(-1) + release_m3s})
    errors = (inflows.sub(stated_m3s, axis=0) if np.isfinite(stated_m3s).any() else inflows.diff()).dropna().abs()
    return len(errors) >= _MIN_STAMP_CHECK_DAYS and errors.start.mean() < _MAX_STAMP_ERROR_RATIO * errors.end.mean()


def _check_balance(stated_m3s: np.ndarray, computed_m3s: np.ndarray, step_s: int) -> Iterator[Message]:
    """Compare the stated inflow with the water balance, over blocks that are long enough to average out the noise."""
    pairs = pd.DataFrame({"stated": stated_m3s, "computed": computed_m3s}).dropna()
    blocks = pairs.groupby(pairs.index // (_BALANCE_BLOCK_DAYS * DAY_S // step_s)).mean()
    if len(blocks) < _MIN_BALANCE_BLOCK_COUNT:
        return
    error_m3s = float(np.sqrt(((blocks.computed - blocks.stated) ** 2).mean()))
    if error_m3s > _MAX_BALANCE_ERROR_FRACTION * np.sqrt((blocks.stated**2).mean()):
        stated, computed = map(float, blocks.mean())
        yield Message("pool.unbalanced", stated_m3s=stated, computed_m3s=computed, error_m3s=error_m3s)


def _check_units(balance: _Balance, inflow_m3s: np.ndarray, step_s: int) -> Iterator[Message]:
    """Report the signs of a wrong unit that need no stated inflow."""
    is_used = np.isfinite(inflow_m3s[balance.readings.rows])
    if is_used.sum() < 2 or np.ptp(balance.readings.times_s[is_used]) < _MIN_UNIT_CHECK_DAYS * DAY_S:
        return
    used_m3s = float(np.nanmean(inflow_m3s))
    loss_m3s = used_m3s - float(balance.screened.inflow_m3s[is_used].mean())
    if loss_m3s > _MAX_LOSS_FRACTION * used_m3s:
        yield Message("pool.net_losses", loss_m3s=loss_m3s, inflow_m3s=used_m3s)
    range_m3 = float(np.ptp(balance.readings.storage_m3[is_used]))
    if range_m3 < _MIN_STORAGE_RANGE_S * (release_m3s := float(balance.release.late_m3s[is_used].mean())):
        yield Message("pool.storage_constant", range_m3=range_m3, release_m3s=release_m3s)
