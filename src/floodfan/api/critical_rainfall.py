"""Critical rainfall by soil wetness, for flash-flood warnings."""

from collections.abc import Sequence
from pathlib import Path

from floodfan.api.arguments import parse_list, read_compatible_basin
from floodfan.api.display import NotebookDisplay
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy, study_critical_rainfall
from floodfan.forecasting.scheme import FittedScheme
from floodfan.io.critical_rainfall import parse_critical_rainfall_options
from floodfan.io.tables.parsing import TableSource
from floodfan.reports.export import save_critical_rainfall
from floodfan.reports.summaries.critical_rainfall import summarize_critical_rainfall
from floodfan.reports.summaries.verdict import Verdict
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress
from floodfan.utils.time_parsing import Duration, Time


class CriticalRainfall(CriticalRainfallStudy, NotebookDisplay):
    """The rain that exceeds each warning threshold, by soil wetness, duration and probability.

    Attributes:
        table: The rows of critical_rainfall.csv.
        reference_time, initial_flow_m3s: The time in the scheme's record at which every storm starts, and its flow.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_critical_rainfall(self)

    def save(self, folder: str | Path) -> None:
        """Write critical_rainfall.csv, critical_rainfall.json, tables.xlsx and report.html."""
        save_critical_rainfall(self, Path(folder))


def critical_rainfall(
    scheme: FittedScheme,
    data: Basin | TableSource | BasinConfig | None = None,
    *,
    durations: Sequence[Duration] | str | None = None,
    chance_percent: Sequence[float] | float | str | None = None,
    wetness_percent: Sequence[float] | float | str | None = None,
    thresholds_m3s: Sequence[float] | None = None,
    at: Time | None = None,
    progress: TextProgress = ignore_progress,
) -> CriticalRainfall:
    """Tabulate the uniform rain that takes the river above each warning threshold with each of `chance_percent`.

    The warning levels and the rating are those of `data`, or else the scheme's. The default `durations` are those of
    1, 3, 6, 12 and 24 hours that are multiples of the scheme's step. The default chances are 20 and 50%, and the
    default wetnesses 20 to 100% of the soil's capacity. The storms start `at` a time of the scheme's record, by default
    a typical rainless one in the flood season.
    """
    if not isinstance(scheme, FittedScheme):
        raise InputError(Message("critical_rainfall.scheme_required", type_name=type(scheme).__name__))
    if scheme.record.has_system_inflow:
        raise InputError(Message("critical_rainfall.below_other_stations", name=scheme.record.name))
    options = parse_critical_rainfall_options(
        durations=None if durations is None else parse_list(durations),
        chance_percents=None if chance_percent is None else parse_list(chance_percent),
        wetness_percents=None if wetness_percent is None else parse_list(wetness_percent),
        thresholds_m3s=None if thresholds_m3s is None else parse_list(thresholds_m3s),
        at=at,
    )
    station = scheme.record if data is None else read_compatible_basin(data, scheme.record)
    return CriticalRainfall(**vars(study_critical_rainfall(scheme, station, options, render_progress(progress))))
