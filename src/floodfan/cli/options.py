"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from floodfan.api.display import use_language
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, get_language


def _apply_language(language: str) -> str:
    """Return the normalized `language`. An empty default lets the command choose, as rules do."""
    use_language(language or "en")
    return language and get_language()


def refuse_system_options(options: dict[str, object]) -> None:
    """Raise InputError if any of `options`, which describe one basin, was given with a river system."""
    for name, value in options.items():
        if value is not None:
            raise InputError(Message("systems.option_not_for_system", option=name))


DEFAULT_QUANTILES = "5,25,50,75,95"

Data = Annotated[
    Path,
    Argument(metavar="DATA", help="A table (CSV, TXT or Excel), a directory of them, a basin.toml or a system.toml."),
]
BasinData = Annotated[
    Path, Argument(metavar="DATA", help="A table (CSV, TXT or Excel), a directory of them, or a basin.toml.")
]
SchemeDirectory = Annotated[Path, Argument(metavar="SCHEME", help="The directory that fit wrote.")]
Area = Annotated[
    float | None, Option("--area", metavar="KM2", help="The basin's area in square kilometres, unless DATA gives it.")
]
Quantiles = Annotated[str, Option(metavar="PERCENTS", help="The quantiles to write.")]
OutputFile = Annotated[Path, Option("--out", metavar="FILE.csv", help="The table to write.")]
OutputDirectory = Annotated[Path, Option("--out", metavar="DIR", help="The directory to write.")]
Language = Annotated[
    str,
    Option(
        metavar="en|zh",
        envvar="FLOODFAN_LANGUAGE",
        callback=_apply_language,
        is_eager=True,
        help="The language of reports and messages.",
    ),
]
