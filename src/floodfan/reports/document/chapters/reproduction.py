"""The appendix that identifies a scheme: its software versions, its seed, and its settings."""

import json
from collections.abc import Iterator

from floodfan import __version__
from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.document.blocks import Block, Heading, Text
from floodfan.reports.document.cells import build_fact_table
from floodfan.reports.formatting import describe_list
from floodfan.utils.messages import Message


def build_reproduction_appendix(scheme: FittedScheme) -> Iterator[Block]:
    yield Heading(Message("document.reproduction"), "AppendixHeading")
    # The given parameters, listed floods and flood marks have their own tables.
    settings = scheme.settings.model_dump(
        mode="json", exclude_defaults=True, exclude={"fixed", "fixed_from", "floods", "flood_marks"}
    )
    facts: list[tuple[Text, Text]] = [
        (
            Message("document.fitted_with"),
            describe_list([f"{name} {version}" for name, version in scheme.versions.items()], len(scheme.versions)),
        ),
        (Message("document.written_with"), f"floodfan {__version__}"),
        (Message("document.seed"), str(scheme.forecaster.seed)),
    ]
    facts += [
        (Message("document.setting", name=name), json.dumps(value, ensure_ascii=False))
        for name, value in settings.items()
    ]
    yield build_fact_table(Message("document.reproduction"), facts, Message("document.settings_note"))
