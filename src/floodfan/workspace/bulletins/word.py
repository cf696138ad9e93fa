"""A bulletin as a Word file. Import it only when one is needed, since python-docx is slow to import."""

import threading
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from floodfan.reports.document.blocks import (
    Block,
    BulletList,
    Column,
    Document,
    Heading,
    Paragraph,
    Picture,
    Section,
    Table,
)
from floodfan.reports.document.word import render_docx
from floodfan.reports.drawing.chart import Chart
from floodfan.reports.drawing.style import (
    BLUE,
    RAIN_COLOR,
    TEXT_COLOR,
)
from floodfan.reports.figures.forecast import Limit, draw_limits
from floodfan.reports.figures.hydrographs import (
    build_hydrograph_chart,
    create_hydrograph_panels,
    draw_median,
    draw_rain_bars,
    hang_rain,
)
from floodfan.utils.messages import Message
from floodfan.workspace.bulletins.documents import DocumentSection, TextList
from floodfan.workspace.bulletins.records import Bulletin
from floodfan.workspace.station_forecasts import StationForecast, TextTable

_ISSUED_COLOR = "#a0268e"  # as on the page
_RENDER_LOCK = threading.Lock()  # matplotlib's caches of fonts and text are not thread-safe


def render_bulletin_docx(bulletin: Bulletin) -> bytes:
    """Return the .docx file of `bulletin` in the caller's language. The header of every page has its marks."""
    document = bulletin.document
    marks = bulletin.list_marks()
    title = " ".join([*map(str, marks), f"{document.title} · {bulletin.describe()}"])
    blocks: list[Block] = [Heading(str(document.title), "FrontHeading")]
    if document.subtitle.en:
        blocks.append(Paragraph(str(document.subtitle), style="Formula"))  # the centred style
    blocks += [Paragraph(str(text), style="Placeholder") for text in (*marks, *document.warnings)]
    if document.remark:
        blocks.append(Paragraph(str(document.remark.heading), style="Conclusion"))
        blocks += [Paragraph(line) for item in document.remark.items for line in str(item).splitlines() if line]
    for section in document.sections:
        if len(document.sections) > 1:
            blocks.append(Heading(section.name))
        blocks += _build_blocks(section, bulletin.content.get_section(section.station_id).forecast)
    blocks.append(Paragraph(" · ".join(map(str, document.signatures))))
    with _RENDER_LOCK:
        return render_docx(Document(title, [Section(blocks)]))


def _build_blocks(section: DocumentSection, forecast: StationForecast) -> Iterator[Block]:
    yield from (Paragraph(str(warning), style="Placeholder") for warning in section.warnings)
    yield Paragraph(f"[{section.badge}] {section.lead}", style="Conclusion")
    yield Paragraph(str(section.alert))
    yield Paragraph(str(section.period), style="Note")
    yield _convert_table(section.peaks)
    if section.adjustment_note:
        yield Paragraph(str(section.adjustment_note))
    yield Picture("", str(section.lead), partial(_plot_section, section, forecast))
    if section.stages:
        yield _convert_table(section.stages)
    for text_list in section.lists:
        yield from _convert_list(text_list)


def _convert_table(table: TextTable) -> Table:
    columns = [Column(str(header), is_left_aligned=index == 0) for index, header in enumerate(table.headers)]
    return Table("", columns, [list(map(str, row)) for row in table.rows])


def _convert_list(text_list: TextList) -> Iterator[Block]:
    yield Paragraph(str(text_list.heading), style="Conclusion")
    yield BulletList(list(map(str, text_list.items)))


def _plot_section(section: DocumentSection, forecast: StationForecast) -> Chart:
    fan = forecast.fans[0]
    step_h = forecast.summary.step_h
    labels = {key: str(text) for key, text in section.legend.items()}
    past_times = pd.DatetimeIndex(forecast.past_times)
    times = pd.DatetimeIndex(forecast.times)
    rain_panel, panel = create_hydrograph_panels(step_h)
    draw_rain_bars(rain_panel, past_times, np.array(forecast.past_rain_mm, float), step_h, color=RAIN_COLOR)
    draw_rain_bars(rain_panel, times[1:], np.array(forecast.rain_mm[0], float), step_h, color=RAIN_COLOR, opacity=0.5)
    hang_rain(rain_panel)
    rain_panel.y_axis.label = "mm"

    q05, q25, median, q75, q95 = np.array(fan.quantiles, float)
    panel.add_line(
        past_times, np.array(section.observed, float), color=TEXT_COLOR, marker=".", label=labels["observed"]
    )
    draw_median(panel, times, median, color=BLUE, label=labels["median"])
    if section.hydrograph:
        issued = np.array(section.hydrograph, float)
        draw_median(panel, times, issued, color=_ISSUED_COLOR, width=2.5, dash="--", label=labels["issued"])
    panel.add_interval(times, q05, q95, color=BLUE, opacity=0.18, label=labels["outer"])
    panel.add_interval(times, q25, q75, color=BLUE, opacity=0.33, label=labels["inner"])
    panel.y_axis.label = str(fan.label)
    draw_limits(panel, [Limit(line.value, Message.from_text(str(line.label)), line.color, True) for line in fan.limits])
    return build_hydrograph_chart(rain_panel, panel, 3.1)
