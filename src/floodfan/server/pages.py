"""The rendering of the console's templates. All values are escaped, and no page has a script of its own inline."""

from collections.abc import Callable
from datetime import date, datetime
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, PrefixLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from floodfan.utils.formatting import MISSING_VALUE, format_flow, format_percent, to_display_time
from floodfan.utils.messages import Message, get_language

STATIC_DIRECTORY = Path(__file__).with_name("static")
# It changes with any of the files, so browsers may keep them.
STATIC_URL = f"/static/{sha256(b''.join(map(Path.read_bytes, sorted(STATIC_DIRECTORY.iterdir())))).hexdigest()[:12]}"

_MAX_SHORT_TIME_DAYS = 14  # in Chinese, a short time has no month
_MAX_SHORT_DATE_DAYS = 180

_ENVIRONMENT = Environment(
    loader=ChoiceLoader(
        [PackageLoader("floodfan.server"), PrefixLoader({"reports": PackageLoader("floodfan.reports")})]
    ),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_page(request: Request, template_name: str, /, **values: Any) -> HTMLResponse:
    """Besides `values`, a template has `request`, `workspace`, `clock`, `today`, `language`, and `user` or None."""
    workspace = request.app.state.workspace
    clock = workspace.get_clock()
    shared = {
        "request": request,
        "workspace": workspace,
        "clock": clock,
        "today": clock.get_station_time().date(),
        "language": get_language(),
        "user": getattr(request.state, "user", None),
    }
    return HTMLResponse(_ENVIRONMENT.get_template(template_name).render(shared | values))


def render_fragment(template_name: str, /, **values: Any) -> Markup:
    """Render a template that needs nothing but `values`, so that the result can be cached."""
    return Markup(_ENVIRONMENT.get_template(template_name).render(values))


def add_template_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` available to all templates under its own name."""
    _ENVIRONMENT.globals[function.__name__] = function
    return function


def render_message(code: str, /, **parameters: Any) -> str:
    """Return the text of a message. An overview repeats a few for hundreds of stations, so they are cached."""
    return _render_cached(Message(code, **parameters), get_language())


@lru_cache(4096)
def _render_cached(message: Message, language: str) -> str:
    return message.render(language)


def format_time(time: date | None, step_h: float = 0) -> str:
    """Return a station's time without its year. With `step_h`, a daily step's label is only its date."""
    if time is None:
        return MISSING_VALUE
    return render_message(
        "reports.short_time", time=to_display_time(time, step_h) if isinstance(time, datetime) else time
    )


@pass_context
def _format_page_time(context: Context, time: date | None, step_h: float = 0) -> str:
    """As `format_time`, but in full if `time` is so far from the present that its short form would be ambiguous."""
    if time is None:
        return MISSING_VALUE
    label = to_display_time(time, step_h) if isinstance(time, datetime) else time
    max_day_count = _MAX_SHORT_TIME_DAYS if isinstance(label, datetime) else _MAX_SHORT_DATE_DAYS
    is_near = abs(label.toordinal() - context["today"].toordinal()) <= max_day_count
    return format_time(label) if is_near else render_message("reports.value", value=label)


@pass_context
def _format_utc_time(context: Context, time_utc: datetime | None) -> str:
    return MISSING_VALUE if time_utc is None else f"{context['clock'].to_local_time(time_utc):%Y-%m-%d %H:%M}"


def format_value(value: float | None, quantity: str) -> str:
    """Return a value of `quantity`, whose name ends in its unit, at the usual resolution of that unit."""
    if value is None:
        return MISSING_VALUE
    if quantity.endswith("_m3s"):
        return format_flow(value)
    return f"{value:,.{1 if quantity.endswith('_mm') else 0 if quantity == 'storage_m3' else 2}f}"


_ENVIRONMENT.globals |= {"message": render_message, "static_url": STATIC_URL}
_ENVIRONMENT.filters |= {
    "time": _format_page_time,
    "utc_time": _format_utc_time,
    "value": format_value,
    "percent": format_percent,
}
