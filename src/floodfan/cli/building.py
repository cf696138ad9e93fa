"""The commands that work on a record: check, fit, rescore, rules and simulate."""

import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import floodfan
from floodfan.cli.options import Area, BasinData, Data, Language, OutputDirectory, OutputFile, refuse_system_options
from floodfan.cli.terminal import print_error, print_message, print_notes, print_written
from floodfan.utils.atomic_write import validate_output_file, write_file_atomically
from floodfan.utils.errors import InputError, MigrationWarning, UnusedInputWarning
from floodfan.utils.messages import Message, set_language
from floodfan.utils.progress import progress_bar

MAX_CSV_VALUE_COUNT = 100_000_000
_PATH_SETTINGS = "floods", "fixed_from"  # in a settings file, these are relative to its directory


def run_check(
    data: Data,
    area_km2: Area = None,
    export_path: Annotated[Path | None, Option("--export", metavar="CLEAN.csv", help="Write the clean table.")] = None,
    output_directory: Annotated[Path | None, Option("--out", metavar="DIR", help="Write a report with plots.")] = None,
    config_path: Annotated[
        Path | None, Option("--describe", metavar="basin.toml", help="Write a basin.toml to start from, and stop.")
    ] = None,
    language: Language = "en",
) -> None:
    """Check a record: report what was read, assumed and repaired, and any suspected faults."""
    if config_path and (export_path or output_directory):
        raise InputError(Message("cli.describe_with_output", option="--export" if export_path else "--out"))
    if config_path:
        _write_config_template(data, area_km2, config_path)
        return
    from floodfan.io.river_system import is_system_config

    if is_system_config(data):
        refuse_system_options({"--export": export_path})
    elif output_directory:
        from floodfan.reports.export import CHECK_DIRECTORY

        CHECK_DIRECTORY.validate_destination(output_directory, data, *filter(None, [export_path]))
    with progress_bar():
        result = floodfan.check(data, area_km2=area_km2)
        if export_path and isinstance(result, floodfan.Check):
            result.export(export_path)
        if output_directory:
            result.save(output_directory)
    print_message(result.verdict)
    if export_path:
        print_written(export_path)
    if output_directory:
        print_written(output_directory / "report.html")
    else:
        print_message(Message("cli.report_hint"))


def _write_config_template(data: Path, area_km2: float | None, config_path: Path) -> None:
    from floodfan.io.basin_config import format_config_template
    from floodfan.io.records import is_basin_config

    if is_basin_config(data) or not is_basin_config(config_path):
        raise InputError(Message("cli.describe_usage"))
    if config_path.exists():
        raise InputError(Message("cli.file_exists", path=config_path))
    text = format_config_template(data, area_km2, config_path.parent)
    with write_file_atomically(config_path) as staging_path:
        staging_path.write_text(text, encoding="utf-8")
    print_message(Message("cli.wrote_config", path=config_path))


def run_fit(
    data: Data,
    output_directory: Annotated[Path, Option("--out", metavar="SCHEME", help="The directory to write.")],
    area_km2: Area = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The last row to use.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same scheme.")] = 1,
    settings: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings other than the defaults.")] = None,
    donors: Annotated[
        list[Path] | None, Option("--donor", metavar="SCHEME", help="A scheme of a similar, gauged basin. Repeatable.")
    ] = None,
    structure: Annotated[
        str | None, Option(metavar="auto|textbook|extended", help="The model. By default, cross-validation chooses.")
    ] = None,
    parameters_path: Annotated[
        Path | None,
        Option("--parameters", metavar="FILE", help="Values to use instead of fitting them, as CSV or TOML."),
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="The basin's name in reports; by default, DATA's.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="The Dask scheduler that fits a system's stations.")
    ] = None,
    language: Language = "en",
) -> None:
    """Build a forecast scheme from a basin's record, or a river system's, and test it. Run it again to resume it."""
    from floodfan.calibration.evaluation_cache import is_evaluation_cache
    from floodfan.io.river_system import is_system_config, read_system_config
    from floodfan.reports.export import SCHEME_DIRECTORY
    from floodfan.reports.river_system.export import SYSTEM_SCHEMES_DIRECTORY

    checkpoint = Path(f"{output_directory.resolve()}.unfinished")
    directory_kind = SCHEME_DIRECTORY
    if is_system := is_system_config(data):
        refuse_system_options({"--area": area_km2, "--name": name, "--donor": donors, "--parameters": parameters_path})
        directory_kind = SYSTEM_SCHEMES_DIRECTORY.resolve_files(output_directory, read_system_config(data).stations)
    directory_kind.validate_destination(output_directory, data, *filter(None, [parameters_path, *(donors or ())]))

    def list_caches() -> list[Path]:
        return list(filter(is_evaluation_cache, checkpoint.glob("*") if is_system else [checkpoint]))

    if list_caches():
        print_message(Message("cli.resuming", checkpoint=checkpoint.name), error=True)
    try:
        with progress_bar() as progress:
            record = (
                floodfan.read_system(data) if is_system else floodfan.read_basin(data, area_km2=area_km2, name=name)
            )
            options: dict[str, Any] = {
                "seed": seed,
                "settings": _merge_settings(settings, structure=structure, fixed_from=parameters_path),
                "donors": donors or (),
                "checkpoint": checkpoint,
                "scheduler": scheduler,
            }
            scheme = floodfan.fit(record if until is None else record.until(until), progress=progress, **options)
            progress(Message("cli.writing_report"), 0)
            scheme.save(output_directory)
    except KeyboardInterrupt:
        print_message(Message("cli.interrupted"), error=True)
        raise
    with suppress(OSError):
        for path in list_caches():
            path.unlink()
        checkpoint.rmdir()
    print_message(scheme.verdict)
    print_written(output_directory / "report.html")


def _merge_settings(path: Path | None, **options: Any) -> Path | dict[str, Any] | None:
    """Return the settings of the file at `path`, with those of `options` that are not None taking precedence."""
    from floodfan.io.files import read_toml

    overrides = {name: value for name, value in options.items() if value is not None}
    if path is None or not overrides:
        return overrides or path
    values = read_toml(path)
    paths = {name: path.parent / values[name] for name in _PATH_SETTINGS if isinstance(values.get(name), str)}
    return values | paths | overrides


def run_rescore(
    scheme_directories: Annotated[list[Path], Argument(metavar="SCHEME...", help="Directories that fit wrote.")],
    language: Language = "en",
) -> None:
    """Test the schemes of an earlier floodfan with the current forecast model. Their originals are kept."""
    failure_count = 0
    for directory in scheme_directories:
        try:
            _rescore_directory(directory)
        except InputError as error:
            print_error(Message("utils.error_in", origin=directory, problem=error.message))
            failure_count += 1
    if failure_count:
        raise Exit(2)


def _rescore_directory(directory: Path) -> None:
    from floodfan.api.loading import load_scheme

    with progress_bar() as progress, warnings.catch_warnings(action="ignore", category=MigrationWarning):
        scheme = load_scheme(directory, progress)
        if is_outdated := scheme.has_outdated_trial:
            scheme = scheme.rescore(progress=progress)
            progress(Message("cli.writing_report"), 0)
            scheme.save(directory)
    if is_outdated:
        print_message(scheme.verdict)
        print_written(directory / "report.html")
    else:
        print_message(Message("cli.scores_current", directory=directory))


def run_rules(
    data: Annotated[Path, Argument(metavar="DATA", help="A table of time, level and any others, or a basin.toml.")],
    lead: Annotated[str, Option(metavar="3d", help="How far ahead to forecast.")],
    classes: Annotated[str, Option(metavar="3.5,3.8,4.65", help="The limits between the classes.")],
    output_directory: OutputDirectory,
    until: Annotated[str | None, Option(metavar="TIME", help="The last row to train on; later ones validate.")] = None,
    names: Annotated[str | None, Option(metavar="TEXT,TEXT", help="The classes' names, the lowest first.")] = None,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="By default the level, or else the storage, or else the flow.")
    ] = None,
    tree: Annotated[
        str | None,
        Option(
            metavar="readable|model|rise|class|class_rules|best",
            help="The kind of rules. By default readable: at most 3 conditions and 2 terms each, in round numbers.",
        ),
    ] = None,
    criterion: Annotated[str, Option(metavar="gain_ratio|gain|gini|mdl", help="How C4.5 splits.")] = "gain_ratio",
    max_rules: Annotated[
        int | None, Option(metavar="N", help="By default 12 readable rules, or 20 of another kind.")
    ] = None,
    rain: Annotated[str, Option(metavar="unknown|observed", help="Whether rules use the future rain.")] = "unknown",
    scheme: Annotated[Path | None, Option(metavar="DIR", help="A scheme whose forecast the rules may use.")] = None,
    language: Language = "",
    name: Annotated[str | None, Option(metavar="TEXT", help="The site's name in reports; by default, DATA's.")] = None,
) -> None:
    """Mine a record of a level, a storage or a flow into a few readable rules, and validate them."""
    from floodfan.reports.level_rules.export import RULES_DIRECTORY
    from floodfan.storage.rules import read_rules

    RULES_DIRECTORY.validate_destination(output_directory, data)
    with progress_bar() as progress:
        earlier_rules = None
        with suppress(InputError):  # the directory holds no rules, or damaged ones
            earlier_rules = read_rules(output_directory, progress)
        rules = floodfan.rules(
            data,
            lead=lead,
            classes=classes,
            names=names,
            until=until,
            target=target,
            tree=tree,
            criterion=criterion,
            max_rules=max_rules,
            rain=rain,
            scheme=scheme,
            earlier=earlier_rules,
            language=language or None,
            name=name,
            progress=progress,
        )
        set_language(rules.config.language)
        progress(Message("cli.writing_report"), 0)
        rules.save(output_directory)
    print_message(f"{rules}\n\n{rules.verdict}")
    print_written(output_directory / "report.html")


def run_simulate(
    data: BasinData,
    parameters: Annotated[
        Path, Option(metavar="FILE", help="A CSV table with a row for each set, or one set in TOML.")
    ],
    output_path: OutputFile,
    area_km2: Area = None,
    initial_state_path: Annotated[
        Path | None, Option("--state", metavar="FILE.npz", help="A saved state to resume from.")
    ] = None,
    final_state_path: Annotated[
        Path | None, Option("--save-state", metavar="FILE.npz", help="Where to save the final state.")
    ] = None,
    language: Language = "en",
) -> None:
    """Run the Xin'anjiang model with given parameters."""
    from floodfan.io.parameter_tables import read_parameter_sets
    from floodfan.io.settings import validate_standalone_source
    from floodfan.reports.tables import save_table, validate_table_path

    validate_table_path(output_path, data, parameters, initial_state_path)
    if final_state_path:
        validate_output_file(final_state_path, data, parameters, output_path)
    with progress_bar(), warnings.catch_warnings(action="ignore", category=UserWarning):  # printed as notes below
        warnings.simplefilter("default", UnusedInputWarning)
        basin = floodfan.read_basin(data, area_km2=area_km2)
        validate_standalone_source(parameters)
        parameter_sets = read_parameter_sets(parameters)
        set_count = len(parameter_sets)
        if len(basin) * set_count > MAX_CSV_VALUE_COUNT:
            raise InputError(
                Message("cli.too_many_values", set_count=set_count, step_count=len(basin), limit=MAX_CSV_VALUE_COUNT)
            )
        initial_state = floodfan.State.load(initial_state_path) if initial_state_path else None
        flow, final_state = floodfan.simulate(basin, parameter_sets, start=initial_state, return_state=True)
        flow.columns = ["flow_m3s"] if set_count == 1 else [f"flow_{index + 1}_m3s" for index in range(set_count)]
        # Both are written before either is replaced, so that a state never runs ahead of its flows.
        with ExitStack() as pending_writes:
            if final_state_path:
                final_state.save(pending_writes.enter_context(write_file_atomically(final_state_path)))
            save_table(flow.reset_index(), output_path, basin.step_h)
    print_notes(basin.notes)
    if flow.iloc[:, 0].isna().any():
        print_notes([Message("cli.flow_left_empty")])
    print_written(output_path)
