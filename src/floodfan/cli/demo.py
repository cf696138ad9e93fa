"""The demo command: a scheme and a forecast for a real record, rules for a synthetic lake, and a synthetic river."""

from pathlib import Path
from typing import Any

import floodfan
from floodfan.cli.options import Language, OutputDirectory
from floodfan.cli.terminal import discard_native_output, print_message, print_scores, print_written
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import nest_progress, progress_bar

_ISSUE_TIME = "1961-02-21"
_LAKE_RULE_OPTIONS: dict[str, Any] = {"lead": "3d", "classes": (3.5, 3.8, 4.65), "until": "2013-12-31"}
_LAKE_ISSUE_TIME = "2017-06-20"
_RIVER_FIT_UNTIL = "2001-12-31"
_RIVER_ISSUE_TIME = "2002-02-09 18:00"


def run_demo(output_directory: OutputDirectory = Path("floodfan-demo"), language: Language = "en") -> None:
    """Forecast a real flood of the Leaf River by a pre-fitted scheme; then fit a synthetic lake and river system."""
    from floodfan.demo import CREDIT, RECORD, STUDY, synthetic
    from floodfan.demo.lake import lake
    from floodfan.demo.river import DEMO_STATIONS, generate_demo_files
    from floodfan.reports.export import FORECAST_DIRECTORY, SCHEME_DIRECTORY
    from floodfan.reports.level_rules.export import RULES_DIRECTORY
    from floodfan.reports.river_system.export import SYSTEM_FORECAST_DIRECTORY, SYSTEM_SCHEMES_DIRECTORY

    SCHEME_DIRECTORY.validate_destination(output_directory / "scheme")
    FORECAST_DIRECTORY.validate_destination(output_directory / "forecast")
    RULES_DIRECTORY.validate_destination(output_directory / "lake-rules")
    FORECAST_DIRECTORY.validate_destination(output_directory / "lake-forecast")
    river_directory = output_directory / "river"
    for kind, name in (SYSTEM_SCHEMES_DIRECTORY, "schemes"), (SYSTEM_FORECAST_DIRECTORY, "forecast"):
        stations = (station.name for station in DEMO_STATIONS)
        kind.resolve_files(river_directory / name, stations).validate_destination(river_directory / name)
    lake_record = lake()
    contents = {source.name: source.read_bytes() for source in (RECORD, CREDIT, STUDY)}
    contents["synthetic_hourly.csv"] = synthetic.generate_hourly_basin().to_csv(lineterminator="\n").encode()
    contents["synthetic_lake.csv"] = lake_record.to_csv(lineterminator="\n").encode()
    contents |= {f"river/{name}": text.encode() for name, text in generate_demo_files().items()}
    for name, content in contents.items():
        path = output_directory / name
        if path.exists() and (path.is_dir() or path.read_bytes() != content):
            raise InputError(Message("cli.demo_foreign_file", path=path))

    for name, content in contents.items():
        with write_file_atomically(output_directory / name) as staging_path:
            staging_path.write_bytes(content)

    _forecast_leaf_river(output_directory)
    _forecast_lake(lake_record, output_directory)
    _forecast_river(river_directory)
    print_message()
    print_message(Message("cli.demo_reports", path=output_directory / "forecast" / "report.html"))
    print_message(Message("cli.demo_bulletin", path=output_directory / "forecast" / "bulletin.html"))
    print_message(Message("cli.demo_river_bulletin", path=river_directory / "forecast" / "bulletin.html"))
    print_message(Message("cli.demo_table", path=output_directory / RECORD.name))


def _forecast_leaf_river(directory: Path) -> None:
    """Forecast a flood by the shipped scheme, and test that scheme on the years after its fit."""
    from floodfan.api.loading import load_scheme
    from floodfan.demo import AREA_KM2, RECORD, SCHEME
    from floodfan.reports.summaries.bulletin import summarize_cycle

    basin = floodfan.read_basin(RECORD, area_km2=AREA_KM2, name="Leaf River")
    print_message(
        Message("cli.demo_record", area_km2=AREA_KM2, first=basin.times[0].date(), last=basin.times[-1].date())
    )
    with progress_bar() as progress:
        scheme = load_scheme(SCHEME, progress)
        forecast = scheme.forecast(basin, at=_ISSUE_TIME)
        forecast.save(directory / "forecast")
        scheme.save(directory / "scheme")
    print_message(f"\n{Message('cli.demo_fit', until=scheme.record.times[-1].date())}\n{scheme.verdict}")
    print_message(f"\n{Message('cli.demo_forecast', issued=forecast.issued.date())}\n{summarize_cycle(forecast)}")
    peak = forecast.table.loc[forecast.table.observed.idxmax()]
    print_message(Message("cli.demo_observed_peak", flow_m3s=peak.observed, time=peak.valid.date()))
    print_written(directory / "forecast" / "bulletin.html")
    print_message(f"\n{Message('cli.demo_test')}")
    with progress_bar() as progress:
        hindcast = scheme.hindcast(basin, leads="1d,2d,3d", progress=progress)
    print_scores(hindcast)


def _forecast_lake(record: Any, directory: Path) -> None:
    """Fit rules on the table `record`, and forecast a flood that follows their fit."""
    with progress_bar() as progress:
        rules = floodfan.rules(
            record,
            **_LAKE_RULE_OPTIONS,
            names=str(Message("cli.demo_lake_classes")),
            name=str(Message("cli.demo_lake_name")),
            progress=nest_progress(progress, Message("cli.demo_lake_rules")),
        )
        forecast = rules.forecast(record, at=_LAKE_ISSUE_TIME)
        progress(Message("cli.writing_report"), 0)
        rules.save(directory / "lake-rules")
        forecast.save(directory / "lake-forecast")
    print_message(f"\n{Message('cli.demo_lake')}\n{rules.verdict.headline}\n{forecast.verdict}")
    print_message(Message("cli.demo_observed_level", level_m=forecast.table.observed[0]))


def _forecast_river(directory: Path) -> None:
    """Fit the system.toml in `directory`, and compare the reservoir's rules with a recommended release in a flood."""
    system = floodfan.read_system(directory / "system.toml")
    with progress_bar() as progress:
        schemes = floodfan.fit(system.until(_RIVER_FIT_UNTIL), progress=progress)
        with discard_native_output():
            forecast = schemes.forecast(system, at=_RIVER_ISSUE_TIME, release=["rules", "recommended"])
        progress(Message("cli.writing_report"), 0)
        schemes.save(directory / "schemes")
        forecast.save(directory / "forecast")
    print_message(f"\n{Message('cli.demo_river')}\n{forecast.verdict}")
