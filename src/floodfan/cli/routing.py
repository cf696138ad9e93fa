"""The command that routes an inflow through a reservoir."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import floodfan
from floodfan.cli.options import Language, OutputDirectory
from floodfan.cli.terminal import discard_native_output, print_message, print_written


def run_route(
    reservoir_path: Annotated[
        Path, Argument(metavar="RESERVOIR.toml", help="The reservoir's curve, outlets, limits and rules.")
    ],
    inflow_path: Annotated[
        Path, Argument(metavar="INFLOW", help="A table of time and inflow_m3s, or the directory that forecast wrote.")
    ],
    output_directory: OutputDirectory,
    releases: Annotated[
        list[str] | None,
        Option(
            "--release",
            metavar="free|rules|recommended|800/6h,200|FILE",
            help="Required. All outlets open, the reservoir's rules, the recommended plan, a plan in m³/s, or a "
            "table of time and release_m3s. Repeat it to compare other releases with the first.",
        ),
    ] = None,
    level_m: Annotated[
        float | None, Option("--level", metavar="M", help="The pool level at the first row, or at the issue time.")
    ] = None,
    storage_m3: Annotated[
        float | None, Option("--storage", metavar="M3", help="The storage then, in m³, in place of --level.")
    ] = None,
    max_level: Annotated[
        str | None,
        Option(
            metavar="M|LIMIT",
            help="For the recommended plan, like the options below: the level that the pool must stay below, or the "
            "name of one, such as design. Defaults come from [planning] in RESERVOIR.toml.",
        ),
    ] = None,
    max_storage_m3: Annotated[
        float | None, Option("--max-storage", metavar="M3", help="That limit in m³, in place of --max-level.")
    ] = None,
    risk: Annotated[
        str | None, Option(metavar="PERCENT", help="The accepted probability of passing that limit. By default 5.")
    ] = None,
    end_level: Annotated[
        str | None,
        Option(
            metavar="M|LIMIT",
            help="The highest median level at the end. By default the plan returns toward the flood limit.",
        ),
    ] = None,
    end_storage_m3: Annotated[
        float | None, Option("--end-storage", metavar="M3", help="That limit in m³, in place of --end-level.")
    ] = None,
    current_release_m3s: Annotated[
        float | None, Option("--current-release", metavar="M3S", help="The release at the start. --ramp requires it.")
    ] = None,
    max_release_m3s: Annotated[
        float | None, Option("--max-release", metavar="M3S", help="The highest release that the plan may ask for.")
    ] = None,
    ramp_m3s_per_h: Annotated[
        float | None, Option("--ramp", metavar="M3S_PER_H", help="The fastest change of the release.")
    ] = None,
    max_gate_changes: Annotated[
        int | None, Option("--gate-changes", metavar="N", help="The most moves to a new release. By default 4.")
    ] = None,
    gate_interval: Annotated[
        str | None, Option(metavar="6h", help="The shortest time between the starts of two gate changes.")
    ] = None,
    language: Language = "en",
) -> None:
    """Route an inflow through a reservoir, giving its pool level and release."""
    from floodfan.io.release_limits import parse_risk_percent
    from floodfan.reports.pool_export import ROUTING_DIRECTORY
    from floodfan.utils.time_parsing import parse_duration_h

    releases = releases or []
    ROUTING_DIRECTORY.validate_destination(output_directory, inflow_path, *map(Path, releases))
    with discard_native_output():
        routing = floodfan.route(
            reservoir_path,
            inflow_path,
            release=releases,
            level_m=level_m,
            storage_m3=storage_m3,
            max_level_m=max_level,
            max_storage_m3=max_storage_m3,
            risk_percent=None if risk is None else parse_risk_percent(risk),
            end_level_m=end_level,
            end_storage_m3=end_storage_m3,
            current_release_m3s=current_release_m3s,
            max_release_m3s=max_release_m3s,
            ramp_m3s_per_h=ramp_m3s_per_h,
            max_gate_changes=max_gate_changes,
            min_gate_interval_h=None if gate_interval is None else parse_duration_h(gate_interval),
        )
    routing.save(output_directory)
    print_message(routing.verdict)
    print_written(output_directory / "report.html")
