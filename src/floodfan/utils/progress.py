"""Progress reports of long work. Library code never prints."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from floodfan.utils.messages import Message

type Progress = Callable[[Message, float], None]
"""Called with a stage and the fraction of it that is complete, from 0 to 1."""

type TextProgress = Callable[[str, float], None]
"""The same as users write it, with the stage as text."""

_MAX_DISPLAYED_FRACTION = 0.999  # at 1, rich would stop the clock after the first stage


def ignore_progress(stage: object, fraction: float) -> None:
    """Do nothing."""


def nest_progress(progress: Progress, job: Message) -> Callable[[Message | str, float], None]:
    """Report stages, rendered or not, as parts of the larger `job`."""
    return lambda stage, fraction: progress(Message("utils.nested_stage", job=job, stage=stage), fraction)


def render_progress(progress: TextProgress) -> Progress:
    """Pass each stage to a user's callback as text."""
    return lambda stage, fraction: progress(str(stage), fraction)


@contextmanager
def progress_bar() -> Iterator[Callable[[object, float], None]]:
    """Yield a `progress` that draws a bar on a terminal. In a log or a notebook, it writes a line for each stage."""
    if not (sys.stderr and sys.stderr.isatty()):  # pythonw has no stream
        yield _create_stage_logger()
        return
    from rich import progress as rich_progress  # slow to import
    from rich.console import Console

    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True, force_jupyter=False)
    with rich_progress.Progress(*columns, console=console, transient=True) as display:
        task = display.add_task(str(Message("utils.preparing")), total=None)
        yield lambda stage, fraction: display.update(
            task, description=str(stage), total=1, completed=min(fraction, _MAX_DISPLAYED_FRACTION)
        )


def _create_stage_logger() -> Callable[[object, float], None]:
    previous_description = ""

    def log_stage(stage: object, fraction: float) -> None:
        nonlocal previous_description
        description = str(stage)
        if description != previous_description and sys.stderr:
            sys.stderr.write(f"{description}\n")
        previous_description = description

    return log_stage
