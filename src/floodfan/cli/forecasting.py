"""The commands that use a scheme: forecast, hindcast, floods and critical-rainfall."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import floodfan
from floodfan.cli.options import (
    DEFAULT_QUANTILES,
    BasinData,
    Data,
    Language,
    OutputDirectory,
    OutputFile,
    Quantiles,
    SchemeDirectory,
    refuse_system_options,
)
from floodfan.cli.terminal import discard_native_output, print_message, print_notes, print_scores, print_written
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, set_language
from floodfan.utils.progress import progress_bar


def run_forecast(
    scheme_directory: Annotated[Path, Argument(metavar="SCHEME", help="The directory that fit or rules wrote.")],
    data: Data,
    output_directory: OutputDirectory,
    at: Annotated[
        str | None, Option(metavar="TIME", help="The issue time; by default, the last row with an observation.")
    ] = None,
    horizon: Annotated[
        str | None, Option(metavar="48h", help="How far ahead; by default 48h, or 5 steps if longer.")
    ] = None,
    rain: Annotated[
        list[str] | None,
        Option(
            metavar="unknown|none|observed|80mm/24h|FILE",
            help="The future rain; by default unknown. Totals may follow each other, as in 30mm/24h,80mm/24h. "
            "Repeat it to compare other scenarios with the first.",
        ),
    ] = None,
    quantiles: Quantiles = DEFAULT_QUANTILES,
    thresholds: Annotated[
        list[float] | None,
        Option(
            "--threshold",
            metavar="VALUE",
            help="A flow in m³/s, or for rules a level, to give the probability of. May be repeated. "
            "Warning levels go in a basin.toml: see check --describe.",
        ),
    ] = None,
    inflow: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]800/6h,200",
            help="A planned release from upstream, in m³/s. Repeat it to compare other plans with the first.",
        ),
    ] = None,
    release: Annotated[
        list[str] | None,
        Option(
            metavar="free|rules|recommended|800/6h,200|FILE",
            help="What a reservoir releases, as in route; by default its rules, or else its latest release. Repeat it "
            "to compare others with the first. In a river system, this and --inflow, --accept and --reject start "
            "with STATION and a colon.",
        ),
    ] = None,
    wetness_percent: Annotated[
        float | None, Option("--wetness", metavar="PERCENT", help="Set the soil to this percent of its capacity.")
    ] = None,
    accept: Annotated[
        list[str] | None,
        Option(
            metavar="SERIES@TIME[..TIME]",
            help='Use observations although they are in doubt, as in "flow@2020-07-01 08:00". '
            "SERIES is flow, level, rain or a rain gauge. May be repeated.",
        ),
    ] = None,
    reject: Annotated[
        list[str] | None,
        Option(
            metavar="SERIES@TIME[..TIME]",
            help="Treat observations as missing. May be repeated. In an archive, both rulings hold for later cycles.",
        ),
    ] = None,
    archive: Annotated[
        Path | None, Option(metavar="FILE", help="Store DATA there, resume from the last cycle, and keep this one.")
    ] = None,
    now: Annotated[
        str | None, Option(metavar="TIME", help="The current time, for the staleness check; by default, the clock.")
    ] = None,
    language: Language = "",
) -> None:
    """Forecast flow and level, with intervals and the probability of each warning stage."""
    from floodfan.io.river_system import is_system_config, read_system_config
    from floodfan.reports.export import FORECAST_DIRECTORY
    from floodfan.reports.summaries.bulletin import summarize_cycle

    rains = rain or ["unknown"]
    directory_kind = FORECAST_DIRECTORY
    if is_system_config(data):
        from floodfan.reports.river_system.export import SYSTEM_FORECAST_DIRECTORY

        directory_kind = SYSTEM_FORECAST_DIRECTORY.resolve_files(output_directory, read_system_config(data).stations)
    input_paths = data, *map(Path, (*rains, *(release or ()))), *filter(None, [archive])
    directory_kind.validate_destination(output_directory, *input_paths)
    with progress_bar() as progress, discard_native_output() if release else nullcontext():
        model = floodfan.load(scheme_directory, progress=progress)
        common_options: dict[str, Any] = {
            "at": at,
            "horizon": horizon,
            "quantiles": quantiles,
            "accept": accept or (),
            "reject": reject or (),
            "now": now,
        }
        scheme_options: dict[str, Any] = common_options | {
            "rain": rains,
            "inflow": inflow or (),
            "release": release or (),
            "wetness_percent": wetness_percent,
            "archive": archive,
        }
        forecast: floodfan.Forecast | floodfan.SystemForecast | floodfan.LevelForecast
        if isinstance(model, floodfan.Scheme):
            forecast = model.forecast(data, thresholds_m3s=thresholds or None, **scheme_options)
        elif isinstance(model, floodfan.SystemScheme):
            refuse_system_options({"--threshold": thresholds or None})
            forecast = model.forecast(data, **scheme_options)
        elif len(rains) > 1 or inflow or release or archive or wetness_percent is not None:
            raise InputError(Message("cli.option_not_for_rules"))
        else:
            set_language(language or model.config.language)
            forecast = model.forecast(data, rain=rains[0], thresholds=thresholds or None, **common_options)
        forecast.save(output_directory)
    print_message(summarize_cycle(forecast) if isinstance(forecast, floodfan.Forecast) else forecast.verdict)
    pages = (output_directory / name for name in ("bulletin.html", "report.html"))
    print_written(*filter(Path.exists, pages))


def run_hindcast(
    scheme_directory: SchemeDirectory,
    data: Data,
    leads: Annotated[str, Option(metavar="3h,12h", help="The lead times.")],
    output_path: OutputFile,
    start: Annotated[
        str | None, Option("--from", metavar="TIME", help="The first issue; by default, after the scheme's record.")
    ] = None,
    rain: Annotated[
        str, Option(metavar="unknown|observed", help="Whether forecasts know the future rain.")
    ] = "unknown",
    quantiles: Quantiles = DEFAULT_QUANTILES,
    language: Language = "en",
) -> None:
    """Replay the forecast from every step, and score it."""
    from floodfan.api.loading import holds_system, load_scheme
    from floodfan.reports.export import SCHEME_DIRECTORY
    from floodfan.reports.tables import validate_table_path

    validate_table_path(output_path, data, *(scheme_directory / name for name in SCHEME_DIRECTORY.files))
    future_rain: Any = rain.lower()
    with progress_bar() as progress:
        load_model = floodfan.load if holds_system(scheme_directory) else load_scheme
        scheme: Any = load_model(scheme_directory, progress=progress)
        hindcast = scheme.hindcast(
            data, start=start, leads=leads, rain=future_rain, quantiles=quantiles, progress=progress
        )
        hindcast.save(output_path)
    if isinstance(hindcast, floodfan.Hindcast):
        print_scores(hindcast)
    else:
        for station in hindcast.stations:
            print_message(f"\n{station}")
            print_scores(hindcast[station])
    print_notes(hindcast.notes)
    print_written(output_path)


def run_floods(
    scheme_directory: SchemeDirectory,
    data: BasinData,
    output_directory: OutputDirectory,
    floods: Annotated[
        str | None, Option(metavar="N|FILE", help="How many floods to find, or a table of their start and end.")
    ] = None,
    band_percent: Annotated[
        float | None, Option("--band", metavar="PERCENT", help="Interval probability; by default, the scheme's.")
    ] = None,
    language: Language = "en",
) -> None:
    """Simulate each flood without updating, and grade the results."""
    from floodfan.api.loading import load_scheme
    from floodfan.reports.export import FLOODS_DIRECTORY

    FLOODS_DIRECTORY.validate_destination(output_directory, data, *([Path(floods)] if floods else []))
    with progress_bar() as progress:
        count_or_path = int(floods) if floods and floods.isdecimal() else floods
        scheme = load_scheme(scheme_directory, progress)
        study = scheme.floods(data, floods=count_or_path, band_percent=band_percent, progress=progress)
        study.save(output_directory)
    print_message(study.verdict)
    print_written(output_directory / "report.html")


def run_critical_rainfall(
    scheme_directory: SchemeDirectory,
    output_directory: OutputDirectory,
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="A basin.toml whose warning levels and rating replace the scheme's."),
    ] = None,
    durations: Annotated[
        str | None, Option(metavar="1h,3h", help="By default, those of 1, 3, 6, 12 and 24h that the step resolves.")
    ] = None,
    chance_percent: Annotated[
        str | None, Option("--chance", metavar="PERCENTS", help="The probabilities of exceedance; by default 20,50.")
    ] = None,
    wetness_percent: Annotated[
        str | None,
        Option("--wetness", metavar="PERCENTS", help="Percent of soil capacity; by default 20 to 100, in steps of 10."),
    ] = None,
    thresholds: Annotated[
        list[float] | None,
        Option("--threshold", metavar="M3S", help="A flow to tabulate, beside the warning levels. May be repeated."),
    ] = None,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="The initial state, in the scheme's record; by default, a rainless time in the flood season.",
        ),
    ] = None,
    language: Language = "en",
) -> None:
    """Tabulate the rain that reaches each warning level, by soil wetness."""
    from floodfan.api.critical_rainfall import critical_rainfall
    from floodfan.api.loading import load_scheme
    from floodfan.reports.export import CRITICAL_RAINFALL_DIRECTORY

    CRITICAL_RAINFALL_DIRECTORY.validate_destination(output_directory, *filter(None, [data]))
    with progress_bar() as progress:
        study = critical_rainfall(
            load_scheme(scheme_directory, progress),
            data,
            durations=durations,
            chance_percent=chance_percent,
            wetness_percent=wetness_percent,
            thresholds_m3s=thresholds or None,
            at=at,
            progress=progress,
        )
        study.save(output_directory)
    print_message(study.verdict)
    print_written(output_directory / "report.html")
