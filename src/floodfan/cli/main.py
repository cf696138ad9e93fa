"""The `floodfan` command. Each subcommand imports what it needs when it runs, so that --help is immediate."""

import atexit
import gc
import io
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

import floodfan
from floodfan.cli import building, demo, document, forecasting, operations, routing, serving, sources
from floodfan.cli.terminal import print_error, print_message, print_notes
from floodfan.utils.allocator import retain_freed_memory
from floodfan.utils.errors import InputError, MigrationWarning, UnusedInputWarning, describe_os_error
from floodfan.utils.messages import LANGUAGES, Message, set_language

_GC_THRESHOLD = 1_000_000  # more objects than the imports create, which a collection would scan in vain
_INPUT_ERROR_EXIT_CODE = 2
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "serve": serving.run_serve,
    "check": building.run_check,
    "fit": building.run_fit,
    "rescore": building.run_rescore,
    "document": document.run_document,
    "forecast": forecasting.run_forecast,
    "rules": building.run_rules,
    "hindcast": forecasting.run_hindcast,
    "floods": forecasting.run_floods,
    "critical-rainfall": forecasting.run_critical_rainfall,
    "route": routing.run_route,
    "simulate": building.run_simulate,
    "archive": operations.run_archive,
    "batch": operations.run_batch,
    "export": operations.run_export,
    "fews": operations.run_fews,
}


class _StrictCommand(TyperCommand):
    """Refuses an option that takes one value and is given twice, where the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                if (language := str(values.get("language")).lower()) in LANGUAGES:
                    set_language(language)
                raise InputError(Message("cli.repeated_option", option=option.opts[0], times=count))
        return super().parse_args(ctx, args)


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_name, command_function in _COMMANDS.items():
    app.command(command_name, cls=_StrictCommand)(command_function)
serving.workspace_app.command("add", cls=_StrictCommand)(sources.run_add)
serving.workspace_app.command("source", cls=_StrictCommand)(sources.run_source)
serving.workspace_app.command("user", cls=_StrictCommand)(serving.run_user)
serving.workspace_app.command("backup", cls=_StrictCommand)(serving.run_backup)
serving.workspace_app.command("restore", cls=_StrictCommand)(serving.run_restore)
app.add_typer(serving.workspace_app, name="workspace")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_message(f"floodfan {floodfan.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Probabilistic flood forecasts: how high the river will go, when, and how likely."""


def _print_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: Any = None,
    line: str | None = None,
) -> None:
    if issubclass(category, UnusedInputWarning | MigrationWarning):
        print_notes([str(message)], error=True)
    else:
        print_message(warnings.formatwarning(message, category, filename, lineno).rstrip(), error=True)


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # a collection at exit would only delay it
    retain_freed_memory()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a basin's name may lie outside the locale's encoding
    try:
        with warnings.catch_warnings(action="default", category=UnusedInputWarning):
            warnings.showwarning = _print_warning
            app(prog_name="floodfan")
    except InputError as error:
        print_error(error.message)
        sys.exit(_INPUT_ERROR_EXIT_CODE)
    except OSError as error:
        if error.filename is None:
            raise
        print_error(Message("cli.path_error", path=error.filename, cause=describe_os_error(error)))
        sys.exit(_INPUT_ERROR_EXIT_CODE)
