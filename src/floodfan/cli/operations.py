"""The commands for duty: archive, batch, export and fews."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import floodfan
from floodfan.cli.options import Language, OutputDirectory
from floodfan.cli.terminal import print_error, print_message, print_written
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import progress_bar

_OBSERVATIONS_HEADER = b"change,action,station,variable,"
_MAX_PRINTED_FAILURE_COUNT = 10


def run_archive(
    archive_path: Annotated[Path, Argument(metavar="ARCHIVE", help="The path given to forecast --archive.")],
    station: Annotated[str | None, Option(metavar="NAME", help="One station of a river system's archive.")] = None,
    output_path: Annotated[
        Path | None,
        Option("--out", metavar="FILE.csv|DIR", help="The table of grades or observations, or the forecast."),
    ] = None,
    reproduce: Annotated[
        int | None, Option(metavar="N", help="Issue that forecast again, or show it as it was stored.")
    ] = None,
    observations: Annotated[bool, Option("--observations", help="List every revision of the observations.")] = False,
    delete: Annotated[
        str | None,
        Option(metavar="VARIABLE", help="Delete its observations, such as flow_m3s, at --from or up to --until."),
    ] = None,
    start: Annotated[str | None, Option("--from", metavar="TIME", help="The first time to list or delete.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The last time to list or delete.")] = None,
    undo: Annotated[int | None, Option(metavar="N", help="Revert the change of that number.")] = None,
    alias: Annotated[str | None, Option(metavar="NAME", help="Accept data with this station name or code too.")] = None,
    language: Language = "en",
) -> None:
    """Grade or reproduce the archived forecasts. List, delete or restore the observations."""
    edits = {"--delete": delete, "--undo": undo, "--alias": alias}
    options = edits | {"--reproduce": reproduce, "--observations": observations or None}
    actions = [name for name, value in options.items() if value is not None]
    if len(actions) > 1:
        raise InputError(Message("cli.several_actions", options=actions))
    if (start or until) and delete is None and not observations:
        raise InputError(Message("cli.range_without_action"))
    if edits.keys() & actions and output_path:
        raise InputError(Message("cli.edit_with_output", option=actions[0]))

    archive = floodfan.Archive(archive_path)
    if station is not None:
        archive = archive.select_station(station)
    if delete is not None:
        if start is None:
            raise InputError(Message("cli.delete_without_time"))
        change = archive.delete(delete, start=start, until=until)
        print_message(Message("cli.deleted", count=change.observation_count, change=change.number))
    elif undo is not None:
        change = archive.undo(undo)
        print_message(Message("cli.restored", count=change.observation_count, change=change.number))
    elif alias is not None:
        archive.add_alias(alias)
        print_message(Message("cli.alias_added", path=archive_path, alias=alias))
    elif output_path is None:
        raise InputError(Message("cli.archive_without_output"))
    elif reproduce is not None:
        with progress_bar():
            forecast = archive.reproduce(reproduce)
            forecast.save(output_path)
        print_message(forecast.verdict)
        print_written(
            output_path / ("bulletin.html" if isinstance(forecast, floodfan.SystemForecast) else "report.html")
        )
    elif observations:
        _write_observations(archive, start, until, output_path)
    else:
        _write_grades(archive, output_path)


def _write_observations(archive: floodfan.Archive, start: str | None, until: str | None, output_path: Path) -> None:
    from floodfan.reports.tables import validate_table_path, write_csv

    validate_table_path(output_path, Path(archive.path), replaces=(_OBSERVATIONS_HEADER,))
    revisions = archive.list_observations(start=start, until=until)
    with write_file_atomically(output_path) as staging_path:
        write_csv(revisions, staging_path, step_h=1)
    print_message(Message("cli.revision_count", count=len(revisions)))
    print_written(output_path)


def _write_grades(archive: floodfan.Archive, output_path: Path) -> None:
    from floodfan.reports.tables import save_table, validate_table_path

    validate_table_path(output_path, Path(archive.path))
    grades = archive.review()
    save_table(grades, output_path, step_h=1)
    print_message(Message("cli.graded_count", count=len(grades), graded_count=(grades.status == "graded").sum()))
    if "flood" in grades:
        for rain, floods in grades[grades.flood.eq(True) & ~grades.by_hand].groupby("rain"):
            pass_rate = (floods.peak_rating != "fail").mean()
            coverage = floods.peak_in_band.mean()
            print_message(
                Message("cli.flood_grades", rain=rain, count=len(floods), pass_rate=pass_rate, coverage=coverage)
            )
    print_written(output_path)


def run_batch(
    task: Annotated[str, Argument(metavar="fit|forecast", help="What to do for each basin.")],
    manifest: Annotated[Path, Argument(metavar="MANIFEST", help="A table of name, data and area_km2.")],
    output_directory: OutputDirectory,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler; by default, run locally.")
    ] = None,
    timeout_s: Annotated[
        float | None,
        Option("--timeout", metavar="SECONDS", help="How long to wait for a Dask scheduler or worker; by default 30."),
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed of every fit; by default 1.")] = None,
    schemes: Annotated[Path | None, Option(metavar="DIR", help="What batch fit wrote; by default, --out.")] = None,
    archives: Annotated[
        Path | None, Option(metavar="DIR", help="Keep each basin's observations and forecasts there, in NAME.db.")
    ] = None,
    at: Annotated[str | None, Option(metavar="TIME", help="The issue time; by default, each basin's last row.")] = None,
    horizon: Annotated[str | None, Option(metavar="48h", help="How far ahead.")] = None,
    rain: Annotated[
        str | None,
        Option(metavar="unknown|none|80mm/24h|FILE", help="Rain for rows that give none; by default unknown."),
    ] = None,
    now: Annotated[str | None, Option(metavar="TIME", help="The current time, for the staleness check.")] = None,
    pages: Annotated[
        int | None, Option(metavar="N", help="How many of the most dangerous basins get their pages; by default 10.")
    ] = None,
    language: Language = "en",
) -> None:
    """Fit or forecast every basin of a manifest. Run it again to resume it."""
    from floodfan.reports.overview import summarize_batch

    options_by_task: dict[str, dict[str, Any]] = {
        "fit": {"seed": seed},
        "forecast": {
            "schemes": schemes,
            "archives": archives,
            "at": at,
            "horizon": horizon,
            "rain": rain,
            "now": now,
            "pages": pages,
        },
    }
    if task not in options_by_task:
        raise InputError(Message("cli.unknown_task", task=task))
    other_task = "forecast" if task == "fit" else "fit"
    for name, value in options_by_task[other_task].items():
        if value is not None:
            remedy = Message("cli.use_until_column") if name == "at" else Message("cli.remove_option")
            raise InputError(
                Message("cli.option_of_other_task", name=name, task=task, other_task=other_task, remedy=remedy)
            )
    all_options = options_by_task[task] | {"scheduler": scheduler, "timeout_s": timeout_s}
    options: dict[str, Any] = {name: value for name, value in all_options.items() if value is not None}
    run_task = floodfan.batch_fit if task == "fit" else floodfan.batch_forecast
    with progress_bar() as progress, warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below
        summary = run_task(manifest, output_directory, progress=progress, **options)
    print_message(summarize_batch(summary, fitting=task == "fit"))
    cluster_error = summary.attrs["cluster_error"]
    failures = summary[summary.status != "ok"]
    for failure in failures[failures.message != cluster_error].head(_MAX_PRINTED_FAILURE_COUNT).itertuples():
        print_error(Message("utils.error_in", origin=failure.name, problem=failure.message))
    if cluster_error:
        print_error(Message.from_text(cluster_error))
    print_written(output_directory / "overview.html")
    if len(failures) or cluster_error:
        raise Exit(2)


def run_export(
    forecast_directory: Annotated[Path, Argument(metavar="FORECAST", help="The directory that forecast wrote.")],
    destination: Annotated[
        Path,
        Option(
            "--to",
            metavar="FILE.xml|FILE.nc|FILE.toml",
            help="Delft-FEWS PI-XML, CF NetCDF, or the databases of a basin.toml or a system.toml.",
        ),
    ],
    station: Annotated[
        str | None,
        Option(
            metavar="CODE|NAME", help="The code to write a basin under, or the name of one station of a river system."
        ),
    ] = None,
    zone: Annotated[str | None, Option(metavar="+08:00", help="The record's time zone, if DATA had none.")] = None,
    office: Annotated[
        str | None, Option(metavar="TEXT", help="UNITNAME in the database; by default, floodfan.")
    ] = None,
    plan: Annotated[
        str | None, Option(metavar="CODE", help="PLCD in the database; by default, floodfan and the rain assumed.")
    ] = None,
    allow_stale: Annotated[bool, Option("--allow-stale", help="Export a stale forecast, marked as stale.")] = False,
    language: Language = "en",
) -> None:
    """Export a saved forecast to PI-XML, NetCDF or a database."""
    options: dict[str, Any] = {"station": station, "zone": zone, "office": office, "plan": plan}
    print_message(floodfan.export(forecast_directory, destination, allow_stale=allow_stale, **options))


def run_fews(
    run_file: Annotated[Path, Argument(metavar="RUN_INFO.xml", help="The run file that Delft-FEWS wrote.")],
    language: Language = "en",
) -> None:
    """Forecast as a model of the General Adapter of Delft-FEWS."""
    from floodfan.api.fews import run_for_fews

    print_message("\n".join(map(str, run_for_fews(run_file))))
