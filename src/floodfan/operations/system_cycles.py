"""The forecast cycles of a river system, with or without an archive.

Its archive is a directory: archive.json lists the stations, and each has an ordinary archive, NAME.db. That also stores
the routed inflow and the members that came from upstream, so each station's forecasts can be reproduced from it alone.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd

from floodfan import __version__
from floodfan.domain.basin import SYSTEM_INFLOW, Basin, to_inflow_column
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import ForecastOptions, RainOption
from floodfan.domain.river_system import Topology, extend_rows, get_system_inflow, locate_errors, set_system_inflow
from floodfan.domain.timeline import to_epoch_s
from floodfan.forecasting.coupling import RiverCoupler
from floodfan.forecasting.forecast import IssuedForecast, can_resume
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_forecast import IssuedSystemForecast, StationInput, issue_system_forecast
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.io.files import read_bytes
from floodfan.operations.archive import ArchiveTables, open_archive, report_corruption
from floodfan.operations.cycles import (
    CycleInput,
    CycleOutput,
    CycleSource,
    begin_cycle,
    finish_cycle,
    load_cycle,
    reproduce_cycle,
    review_cycles,
)
from floodfan.preprocessing.records import extract_observations
from floodfan.reports.summaries.forecast import has_own_warnings
from floodfan.storage.container import write_json
from floodfan.storage.systems import decode_topology, encode_topology
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import encode_file_name

type RainReader = Callable[[str, BasinConfig], tuple[RainOption, ...]]
"""Returns the rain options of a station, whose tables are read with its configuration."""

_INDEX_NAME = "archive.json"
_INDEX_FORMAT = 1


def run_system_forecast(
    system: FittedSystem, basins: Mapping[str, Basin], options: Mapping[str, ForecastOptions], read_rains: RainReader
) -> IssuedSystemForecast:
    """Issue the forecast from the observations in `basins` alone."""
    inputs = {}
    for station, basin in basins.items():
        with locate_errors(station):
            until = options[station].until
            inputs[station] = StationInput(basin if until is None else basin.select_completed_steps(until))
    return issue_system_forecast(system, inputs, _add_rains(options, inputs, read_rains), has_own_warnings)


def run_system_cycle(
    system: FittedSystem,
    sources: Mapping[str, CycleSource],
    options: Mapping[str, ForecastOptions],
    read_rains: RainReader,
    directory: Path,
    *,
    commit: bool = True,
) -> IssuedSystemForecast:
    """Store `sources` in the archive `directory`, forecast from all its observations, and store that if `commit`.

    Any error leaves every station's archive as it was. The stations are committed from downstream to upstream: if the
    process is killed between two, the next cycle routes again all that a station below has missed.
    """
    if directory.is_file():
        raise InputError(Message("systems.archive_not_directory", path=directory))
    with ExitStack() as transactions:
        archives: dict[str, ArchiveTables] = {}
        cycles: dict[str, CycleInput] = {}
        for station, scheme in system.schemes.items():
            path = get_archive_path(directory, station)
            with locate_errors(station):
                archives[station] = transactions.enter_context(
                    open_archive(path, writing=True, create=True, commit=commit)
                )
                cycles[station] = begin_cycle(archives[station], scheme, sources[station], options[station])

        def store_inflow(station: str, coupler: RiverCoupler, issued: pd.Timestamp) -> StationInput:
            cycle = cycles[station]
            scheme = system.schemes[station]
            if system.topology.upstream[station]:
                cycle = _store_inflow(archives[station], cycle, scheme.record, coupler.route_history(station)[:issued])
            is_late = issued > cycle.basin.times[-1]
            if is_late or not _is_window_sufficient(scheme, cycle, issued):
                min_end_s = max(to_epoch_s(issued) + cycle.snapshot.axis.label_to_end_s, cycle.snapshot.min_end_s or 0)
                snapshot = replace(cycle.snapshot, min_end_s=min_end_s)
                cycle = load_cycle(
                    archives[station], scheme, cycle.scheme_digest, snapshot, options[station], cycle.rulings
                )
            cycles[station] = cycle
            return StationInput(extend_rows(cycle.basin, issued, issued), cycle.checkpoints)

        inputs = {
            station: StationInput(cycle.basin, cycle.checkpoints, cycle.rulings) for station, cycle in cycles.items()
        }
        options = _add_rains(options, inputs, read_rains)
        forecast = issue_system_forecast(system, inputs, options, has_own_warnings, store_inflow)
        if not commit:
            return forecast
        number = 1 + max(tables.get_last_cycle_number() for tables in archives.values())
        for station, scheme in system.schemes.items():
            output = CycleOutput.from_forecast(forecast.stations[station])
            finish_cycle(archives[station], scheme, cycles[station], output, number)
        _write_index(system.topology, directory)
    return forecast


def is_system_archive(path: Path) -> bool:
    return (path / _INDEX_NAME).is_file()


def get_archive_path(directory: Path, station: str) -> Path:
    return directory / f"{encode_file_name(station)}.db"


def read_archive_topology(directory: Path) -> Topology:
    """Return the stations of the latest cycle."""
    path = directory / _INDEX_NAME
    with report_corruption(path):
        metadata = json.loads(read_bytes(path))
        if (version := metadata["format"]) > _INDEX_FORMAT:
            raise InputError(Message("storage.newer_format", path=path, version=version, max_version=_INDEX_FORMAT))
        return decode_topology(metadata)


def review_system_cycles(directory: Path) -> pd.DataFrame:
    """Return `review_cycles` of every station, after the column `station`."""
    stations = read_archive_topology(directory).stations
    tables = {station: review_cycles(get_archive_path(directory, station)) for station in stations}
    return pd.concat(tables, names=["station"]).reset_index("station").reset_index(drop=True)


def reproduce_system_cycle(directory: Path, number: int) -> IssuedSystemForecast:
    """Issue the forecast `number` of every station again."""
    topology = read_archive_topology(directory)
    forecasts = {}
    for station in topology.stations:
        path = get_archive_path(directory, station)
        forecast = reproduce_cycle(path, number)
        if not isinstance(forecast, IssuedForecast):
            raise InputError(Message("systems.cycle_of_earlier_model", number=number, path=path))
        forecasts[station] = forecast
    return IssuedSystemForecast(topology, forecasts)


def _add_rains(
    options: Mapping[str, ForecastOptions], inputs: Mapping[str, StationInput], read_rains: RainReader
) -> dict[str, ForecastOptions]:
    completed = {}
    for station, station_options in options.items():
        with locate_errors(station):
            completed[station] = replace(station_options, rains=read_rains(station, inputs[station].basin.config))
    return completed


def _store_inflow(tables: ArchiveTables, cycle: CycleInput, fitted: Basin, routed_m3s: pd.Series) -> CycleInput:
    """Store the system inflow `routed_m3s` from the archive's first rain on, and return `cycle` with it.

    Delivered rows that the scheme was `fitted` on precede all that is routed again, and get the inflow of its record.
    """
    stored_m3s = get_system_inflow(cycle.basin)
    inflow_m3s = routed_m3s.combine_first(
        get_system_inflow(fitted).reindex(stored_m3s.index[stored_m3s.isna()]).dropna()
    )
    ends_s = inflow_m3s.index.as_unit("s").asi8 + cycle.snapshot.axis.label_to_end_s
    inflow_m3s = inflow_m3s[ends_s >= (tables.revisions.find_first_rain_s() or ends_s.min(initial=0))]
    if inflow_m3s.empty:
        return cycle
    first_time, last_time = inflow_m3s.index[[0, -1]]
    basin = extend_rows(cycle.basin, first_time, last_time)
    basin = basin.select_rows(basin.times.slice_indexer(first_time, last_time))
    column = to_inflow_column(SYSTEM_INFLOW)
    observations = extract_observations(set_system_inflow(basin, inflow_m3s.reindex(basin.times).to_numpy()))
    series = observations.shift_to_axis(cycle.snapshot.axis).series[column]._replace(source="the river system")
    change = tables.revisions.add({column: series}, tables.get_station().name).change
    return replace(
        cycle,
        snapshot=replace(cycle.snapshot, change=change),
        basin=set_system_inflow(cycle.basin, inflow_m3s.reindex(stored_m3s.index).fillna(stored_m3s).to_numpy()),
    )


def _is_window_sufficient(scheme: FittedScheme, cycle: CycleInput, issued: pd.Timestamp) -> bool:
    """Return whether `cycle` can still resume, if it has only a window of the archive and its inflow has changed."""
    if cycle.first_label_s is None or cycle.checkpoints is None or not cycle.basin.has_system_inflow:
        return True
    return can_resume(scheme, cycle.basin, cycle.basin.times.get_loc(issued), cycle.checkpoints, cycle.rulings)


def _write_index(topology: Topology, directory: Path) -> None:
    if is_system_archive(directory) and read_archive_topology(directory) == topology:
        return
    with write_file_atomically(directory / _INDEX_NAME) as staging_path:
        write_json({"format": _INDEX_FORMAT, "floodfan": __version__, **encode_topology(topology)}, staging_path)
