"""The summary that a notebook displays for a result."""

from base64 import b64encode
from typing import Any

import pandas as pd

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.hindcast import HindcastResult
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.system_hindcast import SystemHindcastResult
from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.reports import formatting
from floodfan.reports.drawing.svg import render_svg
from floodfan.reports.figures.registry import build_chart
from floodfan.reports.level_rules.sentences import RuleFormatter
from floodfan.reports.pages import render_template
from floodfan.reports.summaries.pool import build_step_table
from floodfan.reports.summaries.verdict import MessageTable, Verdict
from floodfan.reports.tables import translate_table
from floodfan.utils.formatting import format_flow, to_display_time
from floodfan.utils.messages import Message

_MAX_NOTEBOOK_ROW_COUNT = 16


def render_notebook_summary(result: Any) -> str:
    """Return the HTML of a result's verdict, its default figure and its main table."""
    # An image, since an untrusted notebook has its inline SVG removed.
    image = b64encode(render_svg(build_chart(result)).encode()).decode()
    sentences = RuleFormatter(result).format_sentences() if isinstance(result, FittedRules) else ()
    table = None
    if isinstance(result, HindcastResult | SystemHindcastResult):
        headline = Message("pages.hindcast_scores", rain=formatting.describe_future_rain(result.rain))
        verdict = Verdict(headline, result.note_messages)
        table = result.scores.reset_index()
    else:
        verdict = result.verdict
    if isinstance(result, IssuedForecast):
        labels = [to_display_time(time, result.history.step_h) for time in result.table.valid]
        table = result.table.drop(columns=["issued", "valid"]).dropna(axis=1, how="all")
        table.insert(0, "valid", labels)
    html = render_template("card.html", 1, verdict=verdict, sentences=sentences, image=image)
    if isinstance(result, PoolForecast):
        return html + _abridge_table(build_step_table(result)).format_html()
    return html if table is None else html + _render_table(table)


def _render_table(table: pd.DataFrame) -> str:
    """Return the first and last rows of `table`. `DataFrame.to_html` changes options that all threads share."""
    table = translate_table(table)
    rows = tuple(tuple(map(_format_cell, row)) for row in table.itertuples(index=False))
    return _abridge_table(MessageTable(tuple(table.columns), rows)).format_html()


def _abridge_table(table: MessageTable) -> MessageTable:
    if len(table.rows) <= _MAX_NOTEBOOK_ROW_COUNT:
        return table
    half_count = _MAX_NOTEBOOK_ROW_COUNT // 2
    return table._replace(rows=(*table.rows[:half_count], ("…",) * len(table.headers), *table.rows[-half_count:]))


def _format_cell(value: Any) -> Message | str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else format_flow(value)
    return value if isinstance(value, str) else Message("reports.value", value=value)
