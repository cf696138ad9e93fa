"""Many basins at once. A script calls these under `if __name__ == "__main__":`, since they start processes."""

import warnings
from numbers import Integral, Real
from pathlib import Path

import pandas as pd

from floodfan.api.arguments import validate_seed
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.staleness import get_clock_time
from floodfan.io.tables.parsing import TableSource
from floodfan.io.what_if import parse_batch_rain, parse_forecast_options
from floodfan.operations.batch import fit_basins, forecast_basins
from floodfan.operations.cluster import DEFAULT_TIMEOUT_S
from floodfan.operations.manifest import read_manifest
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress
from floodfan.utils.time_parsing import Duration, Time

_MAX_TIMEOUT_S = 7 * 86_400


def batch_fit(
    manifest: TableSource,
    out: str | Path,
    *,
    seed: int = 1,
    scheduler: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    progress: TextProgress = ignore_progress,
) -> pd.DataFrame:
    """Write a scheme for each basin, and return the rows of summary.csv.

    The batch ends early if its `scheduler` is lost, or has no worker for `timeout_s`. The table's
    `attrs["cluster_error"]` then gives the cause, and the unfinished basins have the status "failed".
    """
    summary = fit_basins(
        read_manifest(manifest),
        Path(out),
        seed=validate_seed(seed),
        scheduler=scheduler,
        timeout_s=_validate_timeout(timeout_s),
        progress=render_progress(progress),
    )
    _warn_of_batch_problems(summary)
    return summary


def batch_forecast(
    manifest: TableSource,
    out: str | Path,
    *,
    schemes: str | Path | None = None,
    archives: str | Path | None = None,
    at: Time | None = None,
    horizon: Duration | None = None,
    rain: str = "unknown",
    now: Time | None = None,
    pages: int = 10,
    scheduler: str | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    progress: TextProgress = ignore_progress,
) -> pd.DataFrame:
    """Write a forecast for each basin, and return the rows of summary.csv. `schemes` is by default `out`.

    The most dangerous, up to `pages` of them, also get their bulletin, report and members. `timeout_s` is as in
    `batch_fit`. `archives` is a directory with an archive for each basin whose row names none.
    """
    if not isinstance(pages, Integral) or pages < 0:
        raise InputError(Message("api.page_count_invalid", pages=repr(pages)))
    # All basins share `now`. It is rounded down, so that an immediate rerun can reuse the finished basins.
    now = get_clock_time().floor("10min") if now is None and at is None else now
    summary = forecast_basins(
        read_manifest(manifest),
        Path(out),
        schemes_directory=Path(schemes or out),
        archives_directory=None if archives is None else Path(archives),
        rain=parse_batch_rain(rain, Path()),
        options=parse_forecast_options(BasinConfig(), at=at, horizon=horizon, now=now),
        page_count=int(pages),
        scheduler=scheduler,
        timeout_s=_validate_timeout(timeout_s),
        progress=render_progress(progress),
    )
    _warn_of_batch_problems(summary)
    return summary


def _validate_timeout(timeout_s: float) -> float:
    if not isinstance(timeout_s, Real) or not 1 <= float(timeout_s) <= _MAX_TIMEOUT_S:
        raise InputError(Message("api.timeout_invalid", timeout=repr(timeout_s), max_timeout_s=_MAX_TIMEOUT_S))
    return float(timeout_s)


def _warn_of_batch_problems(summary: pd.DataFrame) -> None:
    if unused_columns := summary.attrs["unused_columns"]:
        warnings.warn(str(Message("api.manifest_columns_unused", columns=unused_columns)), stacklevel=3)
    if cluster_error := summary.attrs["cluster_error"]:
        warnings.warn(cluster_error, stacklevel=3)
