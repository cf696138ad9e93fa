"""The basin: its area, river network, rain gauges, rating and warning stages."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import CatchmentConfig, WarningStage
from floodfan.domain.rating import flow_to_level, level_to_flow
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.water_levels import Rating, list_stage_thresholds, select_rating
from floodfan.preprocessing.areal_rain import build_gauge_weighting
from floodfan.reports.document.blocks import Block, Column, Heading, Paragraph, Picture, Table
from floodfan.reports.document.cells import format_completeness
from floodfan.reports.document.figures import plot_rating
from floodfan.reports.formatting import describe_stage, describe_stage_color, format_decimal, join_sentences
from floodfan.utils.formatting import MISSING_VALUE, format_flow
from floodfan.utils.messages import Message

_AREAL_RAIN_TOLERANCE_MM = 0.01


def build_basin_chapter(scheme: FittedScheme) -> Iterator[Block]:
    record = scheme.record
    yield Heading(Message("document.basin"))
    yield Heading(Message("document.basin_and_stations"), "Heading2")
    area_code = "document.local_area" if record.inflows else "document.basin_area"
    station_code = record.config.station_code
    yield Paragraph(
        join_sentences(
            Message(area_code, name=record.name, area_km2=record.area_km2),
            Message("document.station_code_is", code=station_code) if station_code else None,
        )
    )
    yield Paragraph(Message("document.basin_placeholder"), style="Placeholder")
    yield from _describe_network(record)
    yield from _describe_gauges(record)
    yield Heading(Message("document.rating_and_stages"), "Heading2")
    rating = select_rating(record, record, scheme.reference_record)
    yield from _describe_rating(record, rating)
    yield from _describe_stages(record, rating)


def _describe_network(record: Basin) -> Iterator[Block]:
    subbasins = record.config.subbasins
    rows = [
        (subbasin.name, Message("document.subbasin"), f"{subbasin.area_km2:,g}", str(subbasin.reaches))
        for subbasin in subbasins
    ]
    for name, reach_count in zip(record.own_inflows, record.inflow_reaches, strict=False):
        rows.append((name or MISSING_VALUE, Message("document.inflow"), MISSING_VALUE, str(reach_count)))
    if record.has_system_inflow:
        yield Paragraph(Message("system_reports.system_inflow"))
    units = Message("document.subbasin_count", count=len(subbasins)) if subbasins else Message("document.lumped")
    if not rows:
        yield Paragraph(units)
        return
    columns = (
        Column(Message("document.name"), is_left_aligned=True),
        Column(Message("document.kind")),
        Column(Message("document.area"), "km²"),
        Column(Message("document.reach_count")),
    )
    table = Table(Message("document.network_table"), columns, rows)
    inflows = Message("document.inflow_count", count=len(record.own_inflows)) if record.own_inflows else None
    yield Paragraph(join_sentences(units, inflows), [table])
    yield table


def compute_gauge_weights(record: Basin) -> np.ndarray:
    """Return the configured weight of each of `record.gauges`, or NaN if those do not reproduce the areal rain."""
    config = record.config
    areas: list[CatchmentConfig] = [*config.subbasins] or [config]
    weights = np.average(
        [build_gauge_weighting(area, record.gauges, config.places).weights for area in areas],
        axis=0,
        weights=[subbasin.area_km2 for subbasin in config.subbasins] or None,
    )
    used_mask = weights > 0
    errors_mm = abs(record.gauge_rain_mm[:, used_mask] @ weights[used_mask] - record.rain_mm)
    errors_mm = errors_mm[~np.isnan(errors_mm)]
    is_reproduced = len(errors_mm) and errors_mm.max() <= _AREAL_RAIN_TOLERANCE_MM
    return weights if is_reproduced else np.full_like(weights, np.nan)


def _describe_gauges(record: Basin) -> Iterator[Block]:
    if not record.gauges:
        yield Paragraph(Message("document.areal_rain_given"))
        return
    weights = compute_gauge_weights(record)
    gauges_mm = pd.DataFrame(record.gauge_rain_mm[~record.inter_segment_mask])
    columns = (
        Column(Message("document.gauge"), is_left_aligned=True),
        Column(Message("document.weight")),
        Column(Message("document.completeness"), "%"),
        Column(Message("document.mean_daily_rain"), "mm"),
    )
    rows = [
        (
            name,
            format_decimal(weights[index], 3),
            format_completeness(gauges_mm[index].notna().mean()),
            format_decimal(gauges_mm[index].mean() * record.count_steps(days=1)),
        )
        for index, name in enumerate(record.gauges)
    ]
    table = Table(Message("document.gauge_table"), columns, rows)
    code = "document.gauges_unweighted" if np.isnan(weights).any() else "document.gauges_weighted"
    yield Paragraph(Message(code, count=len(record.gauges)), [table])
    yield table


def _describe_rating(record: Basin, rating: Rating | None) -> Iterator[Block]:
    if rating is None:
        yield Paragraph(Message("reports.no_level_forecast"))
        return
    curve = rating.curve
    if record.config.rating:
        curve_count = len(record.config.rating)
        dated = Message("document.rating_dated", count=curve_count) if curve_count > 1 else None
        source = join_sentences(Message("document.rating_given"), dated)
    else:
        source = Message("document.rating_fitted", scatter_m=rating.scatter_m)
    extent = Message(
        "document.rating_range",
        low_m=curve.level_m[0],
        high_m=curve.level_m[-1],
        low_m3s=curve.flow_m3s[0],
        high_m3s=curve.flow_m3s[-1],
    )
    picture = Picture(Message("document.rating_figure"), extent, partial(plot_rating, curve, record.config))
    yield Paragraph(join_sentences(source, extent), [picture])
    yield picture


def _describe_stages(record: Basin, rating: Rating | None) -> Iterator[Block]:
    config = record.config
    levels_m, flows_m3s = list_stage_thresholds(config)
    rows = []
    for stage in get_args(WarningStage):
        if stage not in levels_m | flows_m3s:
            continue
        level_m = levels_m.get(stage, np.nan)
        flow_m3s = flows_m3s.get(stage, np.nan)
        is_given = stage in config.levels_m | config.flows_m3s
        source = Message("document.stage_given" if is_given else "document.stage_default")
        if rating and stage not in flows_m3s:
            flow_m3s = float(level_to_flow(rating.curve, np.array(level_m)))
            source = Message("document.stage_flow_rated", source=source)
        elif rating and stage not in levels_m:
            level_m = float(flow_to_level(rating.curve, np.array(flow_m3s)))
            source = Message("document.stage_level_rated", source=source)
        if rating and not rating.curve.level_m[0] <= level_m <= rating.curve.level_m[-1]:
            source = Message("document.stage_beyond_rating", source=source)
        flow = f"{flow_m3s:,g}" if stage in flows_m3s else format_flow(flow_m3s)
        rows.append(
            (
                describe_stage(stage, by_level=stage in levels_m),
                describe_stage_color(stage),
                format_decimal(level_m),
                flow,
                source,
            )
        )
    if not rows:
        yield Paragraph(Message("document.no_stages"))
        return
    columns = (
        Column(Message("document.stage"), is_left_aligned=True),
        Column(Message("document.color")),
        Column(Message("document.level"), "m"),
        Column(Message("document.flow"), "m³/s"),
        Column(Message("document.source"), is_left_aligned=True),
    )
    table = Table(Message("document.stage_table"), columns, rows)
    yield Paragraph(Message("document.stages"), [table])
    yield table
