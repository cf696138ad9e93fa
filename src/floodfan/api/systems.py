"""The check and the fit of a river system, and its forecasts and hindcasts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from floodfan.api.arguments import parse_list, read_compatible_basin, validate_seed
from floodfan.api.display import NotebookDisplay
from floodfan.api.schemes import Forecast, Hindcast, Scheme
from floodfan.calibration.data_requirements import check_record
from floodfan.calibration.system_check import CheckedSystem, add_unrouted_inflow, get_observed_outflow
from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import DEFAULT_PERCENTS, HindcastRain, RainOption
from floodfan.domain.river_system import RiverSystem, locate_errors, remove_system_inflow
from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.forecasting.system_hindcast import SystemHindcastResult, run_system_hindcast
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.io.records import read_record
from floodfan.io.release_limits import build_release_reader
from floodfan.io.river_system import build_system, read_system_config
from floodfan.io.routing_inputs import ReleaseSource
from floodfan.io.settings import SettingsSource, read_settings
from floodfan.io.system_options import SystemRain, assign_options, assign_rain
from floodfan.io.tables.parsing import TableSource
from floodfan.io.what_if import parse_forecast_options, parse_hindcast_options, parse_rain_option
from floodfan.operations.cluster import Cluster
from floodfan.operations.system_cycles import run_system_cycle, run_system_forecast
from floodfan.preprocessing.records import build_basin
from floodfan.reports.caching import share_cache
from floodfan.reports.river_system.bulletin import build_system_bulletin
from floodfan.reports.river_system.export import save_system_check, save_system_forecast, save_system_schemes
from floodfan.reports.river_system.summaries import summarize_system, summarize_system_check, summarize_system_forecast
from floodfan.reports.summaries.verdict import Verdict
from floodfan.reports.tables import save_table
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress
from floodfan.utils.text import encode_file_name
from floodfan.utils.time_parsing import Duration, Time

type SystemData = RiverSystem | str | Path | Mapping[str, Basin | TableSource]
"""A system.toml, what `read_system` returned, or each station's observations by its name."""


class SystemCheck(CheckedSystem, NotebookDisplay):
    """What was read for each station of a river system: see `verdict`, and the check of each in `stations`."""

    @property
    def verdict(self) -> Verdict:
        return summarize_system_check(self)

    def save(self, folder: str | Path) -> None:
        """Write report.html, and each station's check in stations/NAME."""
        save_system_check(self, Path(folder))


class SystemForecast(IssuedSystemForecast, NotebookDisplay):
    """The forecasts of a river system, indexed by station name. Member k is the same future at every station.

    Attributes:
        stations: The `Forecast` of each station, by name.
        table: Every station's quantiles.
    """

    def __getitem__(self, station: str) -> Forecast:
        return _convert_result(Forecast, self.stations[self.topology.find_station(station)])

    @classmethod
    def from_result(cls, result: IssuedSystemForecast) -> SystemForecast:
        stations = {name: share_cache(issued, Forecast(**vars(issued))) for name, issued in result.stations.items()}
        return cls(result.topology, stations)

    @property
    def verdict(self) -> Verdict:
        return summarize_system_forecast(self)

    @property
    def status(self) -> str:
        """The worst status of any station: "ok", "doubtful" or "stale". The verdict says why."""
        return build_system_bulletin(self).status.value

    def save(self, folder: str | Path) -> None:
        """Write bulletin.html and the tables of all stations, and each station's forecast in stations/NAME."""
        save_system_forecast(self, Path(folder))


class SystemHindcast(SystemHindcastResult, NotebookDisplay):
    """Forecasts of every station from every step: see `table`, `scores`, `pit`, `exceedances` and `notes`."""

    def __getitem__(self, station: str) -> Hindcast:
        return Hindcast(**vars(self.stations[station]))

    def save(self, path: str | Path) -> None:
        """Write `table` as CSV."""
        save_table(self.table, Path(path), self.step_h)


class SystemScheme(FittedSystem, NotebookDisplay):
    """The schemes of a river system. Indexing it by a station's name gives that station's `Scheme`.

    Attributes:
        reaches: The rows of reaches.csv.
        error_correlation: The correlation of the stations' local errors.
    """

    @classmethod
    def from_result(cls, result: FittedSystem) -> SystemScheme:
        return _convert_result(cls, result)

    def __getitem__(self, station: str) -> Scheme:
        return _convert_result(Scheme, self.schemes[self.topology.find_station(station)])

    @property
    def verdict(self) -> Verdict:
        return summarize_system(self)

    def save(self, folder: str | Path) -> None:
        """Write the system with report.html, and each station's scheme and report in stations/NAME."""
        save_system_schemes(self, Path(folder))

    def forecast(
        self,
        data: SystemData,
        *,
        at: Time | None = None,
        horizon: Duration | None = None,
        rain: SystemRain | list[SystemRain] = "unknown",
        quantiles: Sequence[float] | str = DEFAULT_PERCENTS,
        inflow: str | Sequence[str] = (),
        release: str | Sequence[str] | Mapping[str, ReleaseSource | Sequence[ReleaseSource]] = (),
        wetness_percent: float | None = None,
        accept: str | Sequence[str] = (),
        reject: str | Sequence[str] = (),
        now: Time | None = None,
        until: Time | None = None,
        archive: str | Path | None = None,
    ) -> SystemForecast:
        """Issue every station's forecast `at` one time, by default the last at which any has an observation.

        The options are those of `Scheme.forecast`. One rain falls on every local area alike; a mapping by station, a
        text like "A:80mm/24h;*:none", or a directory with a table for each gives each its own. `inflow`, `release`,
        `accept` and `reject` start with the station, as in "A:flow@2020-07-01 08:00". A reservoir's first `release`
        flows on to the stations below it. `archive` is a directory.
        """
        topology = self.topology
        stations = topology.stations
        rains = [assign_rain(scenario, topology) for scenario in (rain if isinstance(rain, list) else [rain])]
        with_inflows = [station for station, scheme in self.schemes.items() if scheme.record.own_inflows]
        inflows = assign_options(inflow, topology, with_inflows, "800/6h,200")
        accepted, rejected = (
            assign_options(texts, topology, stations, "flow@2020-07-01") for texts in (accept, reject)
        )
        reservoirs = [station for station, scheme in self.schemes.items() if scheme.record.has_pool]
        releases = assign_options(release, topology, reservoirs, "800/6h,200")
        options = {
            station: parse_forecast_options(
                scheme.record.config,
                at=at,
                now=now,
                until=until,
                horizon=horizon,
                inflows=inflows[station],
                wetness_percent=wetness_percent,
                quantiles=parse_list(quantiles),
                accept=accepted[station],
                reject=rejected[station],
            )
            for station, scheme in self.schemes.items()
        }
        for station, sources in releases.items():
            options[station] = replace(options[station], read_releases=build_release_reader(sources))

        def read_rains(station: str, config: BasinConfig) -> tuple[RainOption, ...]:
            return tuple(parse_rain_option(scenario[station], config) for scenario in rains)

        if archive is None:
            return SystemForecast.from_result(run_system_forecast(self, self._read_basins(data), options, read_rains))
        deliveries = {
            name: Path(source) if isinstance(source, str) else source
            for name, source in self._list_sources(data).items()
        }
        return SystemForecast.from_result(run_system_cycle(self, deliveries, options, read_rains, Path(archive)))

    def hindcast(
        self,
        data: SystemData,
        *,
        leads: Sequence[Duration] | str,
        start: Time | None = None,
        rain: HindcastRain = "unknown",
        quantiles: Sequence[float] | str = DEFAULT_PERCENTS,
        progress: TextProgress = ignore_progress,
    ) -> SystemHindcast:
        """Issue `forecast` at every row from `start` on, by default from the end of each station's own record."""
        options = parse_hindcast_options(
            leads=parse_list(leads), start=start, rain=rain, quantiles=parse_list(quantiles)
        )
        result = run_system_hindcast(self, self._read_basins(data), options, render_progress(progress))
        return SystemHindcast(result.stations)

    def _list_sources(self, data: SystemData) -> dict[str, Any]:
        """Return the source of each station's observations. Raise InputError if `data` is of another river."""
        if isinstance(data, Mapping):
            sources = {self.topology.find_station(name): source for name, source in data.items()}
            if missing := [station for station in self.schemes if station not in sources]:
                raise InputError(Message("systems.observations_missing", names=missing))
            return sources
        if not isinstance(data, RiverSystem | str | Path):
            raise InputError(Message("systems.system_required", path=type(data).__name__))
        config = data.config if isinstance(data, RiverSystem) else read_system_config(Path(data))
        self.validate_config(config)
        return dict(data.basins if isinstance(data, RiverSystem) else config.stations)

    def _read_basins(self, data: SystemData) -> dict[str, Basin]:
        sources = self._list_sources(data)
        basins = {}
        for station, scheme in self.schemes.items():
            with locate_errors(station):
                basins[station] = read_compatible_basin(sources[station], remove_system_inflow(scheme.record))
        return basins


def _convert_result[Result](public_type: type[Result], result: Any) -> Result:
    """Return the dataclass `result` as its public subclass. `vars` would include its cached properties."""
    return public_type(**{field.name: getattr(result, field.name) for field in fields(result)})


def check_system(path: Path) -> SystemCheck:
    """Read the system.toml at `path`, and run a fit's checks on each station."""
    config = read_system_config(path)
    records = {}
    basins = {}
    for station, station_config in config.stations.items():
        with locate_errors(station):
            records[station] = read_record(station_config)
            basins[station] = build_basin(records[station])
    system = build_system(config, basins)
    outflows = {station: get_observed_outflow(basin) for station, basin in basins.items()}
    checks = {}
    for station, record in records.items():
        with locate_errors(station):
            checks[station] = check_record(record, add_unrouted_inflow(system, station, outflows))
    return SystemCheck(config.topology, checks)


def fit_river_system(
    system: RiverSystem,
    *,
    seed: int,
    settings: SettingsSource,
    checkpoint: Path | None,
    scheduler: str | None,
    progress: TextProgress,
) -> SystemScheme:
    """`settings` apply to each station for which system.toml names none. `checkpoint` is a directory."""
    from floodfan.fitting.river_system import JobRunner, fit_system  # its samplers are slow to import
    from floodfan.operations.system_jobs import run_jobs_in_threads, run_jobs_on_cluster

    station_settings = {}
    for station, basin in system.basins.items():
        with locate_errors(station):
            source = system.config.settings_paths.get(station, settings)
            station_settings[station] = read_settings(source, step_h=basin.step_h)
    checkpoints = {station: checkpoint / encode_file_name(station) for station in system.basins} if checkpoint else {}
    report_progress = render_progress(progress)
    with ExitStack() as stack:
        run_jobs: JobRunner = partial(run_jobs_in_threads, progress=report_progress)
        if scheduler:
            cluster = stack.enter_context(Cluster(scheduler))
            run_jobs = partial(run_jobs_on_cluster, cluster, progress=report_progress)
        fitted = fit_system(system, station_settings, validate_seed(seed), checkpoints, run_jobs, report_progress)
    return SystemScheme.from_result(fitted)
