"""A scheme, and its forecasts, hindcasts and flood simulations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from floodfan.api.arguments import parse_list, read_compatible_basin, validate_standalone
from floodfan.api.display import NotebookDisplay
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import DEFAULT_PERCENTS, ForecastOptions, HindcastRain, RainOption
from floodfan.forecasting.flood_study import FloodStudy, study_record_floods
from floodfan.forecasting.forecast import IssuedForecast, run_forecast
from floodfan.forecasting.hindcast import HindcastResult, run_hindcast
from floodfan.forecasting.scheme import FittedScheme
from floodfan.io.release_limits import build_release_reader
from floodfan.io.routing_inputs import ReleaseSource
from floodfan.io.settings import read_settings
from floodfan.io.tables.parsing import TableSource
from floodfan.io.what_if import RulingSource, parse_forecast_options, parse_hindcast_options, parse_rain_option
from floodfan.preprocessing.faults import remove_flow_spikes
from floodfan.reports.export import save_floods, save_forecast, save_scheme
from floodfan.reports.formatting import get_basin_name
from floodfan.reports.summaries.forecast import assess_forecast, summarize_forecast
from floodfan.reports.summaries.grading import summarize_floods
from floodfan.reports.summaries.provenance import find_provenance_cautions
from floodfan.reports.summaries.scheme import (
    find_convergence_cautions,
    find_scheme_weaknesses,
    summarize_scheme,
)
from floodfan.reports.summaries.verdict import Verdict
from floodfan.reports.tables import save_table
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress
from floodfan.utils.time_parsing import Duration, Time


class Forecast(IssuedForecast, NotebookDisplay):
    """An ensemble of whole hydrographs.

    Attributes:
        table: The rows of forecast.csv.
        members: The flow in m³/s, as (time, member).
        uncorrected: The same from Xin'anjiang alone, without assimilation or the error model.
        rain_mm: Each member's rain, as (time, member).
        peak_m3s, peak_time, volume_m3: A value for each member, within the horizon.
        chance_dry: The fraction of members with no flow, at each time.
        level_table, levels: With a rating, the rows of level.csv, and each member's levels in `levels.members`.
        stages: The probability of each warning stage.
        suspect_values: The rows of suspect_values.csv.
        implied_rain: The rain that the river implies, or None.
        has_unexplained_rise: Whether the river is in a rise that the recorded rain does not explain.
        critical_rainfall: The rain that would now reach each warning stage. It is computed on first use.
        pool: For a reservoir, its pool under each member, with the attributes of a `Routing`. Otherwise None.
        others: The forecasts of the further rain and inflow scenarios.
        stale_h: The age of the data in hours, if they are stale.
        own_wetness: The soil moisture without updating, as a fraction of its capacity.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_forecast(self)

    @property
    def status(self) -> str:
        """Whether it is "ok", "doubtful" or "stale". The verdict says why."""
        return assess_forecast(self).value

    def save(self, folder: str | Path) -> None:
        """Write bulletin.html, report.html, forecast.json, and the tables as CSV and in tables.xlsx."""
        save_forecast(self, Path(folder))


class Hindcast(HindcastResult, NotebookDisplay):
    """Forecasts from every step of a record, with their scores.

    Attributes:
        table: The columns of forecast.csv, for every issue time and lead.
        scores, pit, exceedances: The scores, the rank histogram, and the hits, misses and false alarms.
        notes: Notes on the input and on what was scored.
    """

    def save(self, path: str | Path) -> None:
        """Write `table` as CSV."""
        save_table(self.table, Path(path), self.step_h)


class Floods(FloodStudy, NotebookDisplay):
    """Floods simulated without updating, with two intervals each.

    Attributes:
        table, grades, hydrographs: The rows of floods.csv, grades.csv and hydrographs.csv.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_floods(self)

    def save(self, folder: str | Path) -> None:
        """Write floods.csv, grades.csv, hydrographs.csv, tables.xlsx and report.html."""
        save_floods(self, Path(folder))


class Scheme(FittedScheme, NotebookDisplay):
    """The model, its posterior and its errors for one basin, with scores on years that a first fit never saw.

    Attributes:
        posterior: The `Posterior` of the final fit.
        parameters, sensitivity: The rows of parameters.csv and sensitivity.csv.
        record: The `Basin` that it was fitted on.
        has_snow: Whether the model includes snow.
        trial: The holdout test, with `trial.scores`, `trial.outlooks`, `trial.chances`, `trial.model_version` and
            `trial.is_outdated`. It is None if the record has too little flow for a test.
        earlier_trial: After `rescore`, the test of the earlier forecast model. Otherwise None.
        provenance: What the scheme is based on: `structure`, `structure_scores`, `prior`, `donor_names`,
            `attribute_names`, `unfamiliar_attributes`, `gauged_day_count`, `flood_mark_count` and `is_short`.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_scheme(self)

    def save(self, folder: str | Path) -> None:
        """Write the scheme, with report.html, and its tables as CSV and in tables.xlsx."""
        save_scheme(self, Path(folder))

    def rescore(self, *, progress: TextProgress = ignore_progress) -> Scheme:
        """Return this scheme with the scores of the current forecast model, if `trial` has those of an earlier one.

        It repeats the holdout fit, so it takes about half as long as `fit`. The old scores become `earlier_trial`.
        """
        from floodfan.fitting.pipeline import rescore_scheme  # its samplers are slow to import

        return Scheme(**vars(rescore_scheme(self, render_progress(progress))))

    def forecast(
        self,
        data: Basin | TableSource | BasinConfig,
        *,
        at: Time | None = None,
        horizon: Duration | None = None,
        rain: TableSource | list[TableSource] = "unknown",
        quantiles: Sequence[float] | str = DEFAULT_PERCENTS,
        thresholds_m3s: Sequence[float] | None = None,
        inflow: str | float | Sequence[str | float] = (),
        release: ReleaseSource | Sequence[ReleaseSource] = (),
        wetness_percent: float | None = None,
        accept: RulingSource | Sequence[RulingSource] = (),
        reject: RulingSource | Sequence[RulingSource] = (),
        now: Time | None = None,
        until: Time | None = None,
        archive: str | Path | None = None,
    ) -> Forecast:
        """Issue a forecast `at` a row of `data`, by default the last that has an observation.

        `rain` is "unknown", "none", "observed", a total like "80mm/12h", or a table of time and rain_mm. An ensemble
        has a column for each member instead, like member_1. In a list, the first is the forecast's own, and the rest
        give `others`. `inflow` is a planned release, like "800/6h,200"; further plans for the same inflow give `others`
        too. The age of the data is measured at `now`, which without `at` defaults to the clock's time. Observations
        that end after `until` are excluded. An `archive` stores `data` with the earlier observations, and the forecast.

        For a reservoir, the members are its inflow, and `pool` routes them. `release` is then as in `floodfan.route`.
        By default the reservoir follows its rules, or without any holds its latest release.

        `accept` and `reject` overrule quality control. Each is like "flow@2020-07-01 08:00", names flow, level, rain or
        a gauge, and may have a period like "2020-07-01..2020-07-03". A tuple of the name and times also serves, as does
        a list of rulings. In an `archive` they hold for later forecasts too.
        """

        def read_rains(config: BasinConfig) -> tuple[RainOption, ...]:
            return tuple(parse_rain_option(source, config) for source in (rain if isinstance(rain, list) else [rain]))

        options = parse_forecast_options(
            self.record.config,
            at=at,
            now=now,
            until=until,
            horizon=horizon,
            inflows=[inflow] if isinstance(inflow, str | int | float) else inflow,
            wetness_percent=wetness_percent,
            quantiles=parse_list(quantiles),
            thresholds_m3s=None if thresholds_m3s is None else parse_list(thresholds_m3s),
            accept=accept,
            reject=reject,
        )
        options = replace(options, read_releases=build_release_reader(release))
        return issue_scheme_forecast(self, data, options, read_rains, None if archive is None else Path(archive))

    def hindcast(
        self,
        data: Basin | TableSource,
        *,
        leads: Sequence[Duration] | str,
        start: Time | None = None,
        rain: HindcastRain = "unknown",
        quantiles: Sequence[float] | str = DEFAULT_PERCENTS,
        progress: TextProgress = ignore_progress,
    ) -> Hindcast:
        """Issue `forecast` at every row from `start` on, by default from the end of the scheme's own record."""
        basin = read_compatible_basin(data, self.record)
        options = parse_hindcast_options(
            leads=parse_list(leads), start=start, rain=rain, quantiles=parse_list(quantiles)
        )
        return Hindcast(**vars(run_hindcast(self, basin, options, render_progress(progress))))

    def floods(
        self,
        data: Basin | TableSource | None = None,
        *,
        floods: int | TableSource | Sequence[tuple[Time, Time]] | None = None,
        band_percent: float | None = None,
        progress: TextProgress = ignore_progress,
    ) -> Floods:
        """Simulate and grade the floods of `data`, by default the scheme's record. The options are the settings'."""
        basin = self.record if data is None else remove_flow_spikes(read_compatible_basin(data, self.record))
        overrides: dict[str, object] = {}
        if floods is not None or data is not None:  # the settings' own floods are those of the scheme's record
            overrides["floods"] = floods
        if band_percent is not None:
            overrides["band_percent"] = band_percent
        settings = read_settings(dict(self.settings) | overrides, step_h=basin.step_h)
        study = study_record_floods(self.posterior, self.forecaster, basin, settings, render_progress(progress))
        warnings = (*find_convergence_cautions(self), *find_provenance_cautions(self), *find_scheme_weaknesses(self))
        return Floods(**vars(replace(study, name=get_basin_name(self.record, basin), warnings=warnings)))


def issue_scheme_forecast(
    scheme: Scheme,
    data: Basin | TableSource | BasinConfig,
    options: ForecastOptions,
    read_rains: Callable[[BasinConfig], tuple[RainOption, ...]],
    archive_path: Path | None,
) -> Forecast:
    """Issue the forecast that `options` define. `read_rains` gives `options.rains`, from the basin's configuration."""
    if archive_path is not None:
        from floodfan.operations.cycles import run_cycle  # slow to import

        validate_standalone(scheme.record)
        source = Path(data) if isinstance(data, str) else data
        return Forecast(**vars(run_cycle(scheme, source, options, read_rains, archive_path)))
    basin = read_compatible_basin(data, scheme.record)
    return Forecast(**vars(run_forecast(scheme, basin, replace(options, rains=read_rains(basin.config)))))
