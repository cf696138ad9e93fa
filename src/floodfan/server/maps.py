"""Where stations are: along their river, and on a map that needs no tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from floodfan.domain.river_system import Topology
from floodfan.reports.drawing.ticks import compute_number_ticks
from floodfan.reports.formatting import count_display_columns
from floodfan.reports.river_system.diagram import RiverDiagram, StationLabel, build_diagram
from floodfan.utils.messages import Message
from floodfan.workspace.overview import WARNING_COLORS, StationState

# In the units of the map's view box.
_WIDTH = 400
_HEIGHT = 320
_MARGIN = 40
_COLUMN_WIDTH = 6.5  # of a label's text
_LABEL_HEIGHT = 16
_MARKER_RADIUS = 10
_MAX_LABEL_COUNT = 20
_MIN_SPAN_DEG = 0.1
_MIN_LONGITUDE_SCALE = 0.05  # near a pole


class MapPoint(NamedTuple):
    state: StationState
    x: float
    y: float
    symbol: str  # says what the colour says; empty for a station with neither a warning nor a fault
    label_side: int  # 1 for the right, -1 for the left, and 0 if its name would cover another


class StationMap(NamedTuple):
    points: list[MapPoint]  # the most dangerous last, so that it is drawn on top
    reaches: list[tuple[float, float, float, float]]
    meridians: list[tuple[float, str]]
    parallels: list[tuple[float, str]]
    missing_count: int  # of stations with no coordinates


def build_river_diagram(states: Sequence[StationState]) -> RiverDiagram:
    """Return the diagram of `states`, which are all the stations of one basin."""
    states = sorted(states, key=lambda state: state.id)
    topology = Topology.from_links(states[0].basin_name, [(state.name, state.upstream) for state in states])
    return build_diagram(topology, {state.name: _build_label(state) for state in states})


def _build_label(state: StationState) -> StationLabel:
    forecast = state.forecast
    badge = Message.from_text(str(forecast.badge)) if forecast else Message("system_reports.badge_doubt")
    return StationLabel(
        is_reservoir=state.is_reservoir,
        color=state.color,
        badge=Message("system_reports.badge_doubt") if state.color == "doubt" and state.is_unreliable else badge,
        text=Message.from_text(str(forecast.peak) if forecast and not state.is_unreliable else ""),
        flags=(Message(f"console.condition_{state.condition}"),) if state.is_unreliable else (),
        is_outflow_uncertain=state.is_unreliable,
        link=f"/stations/{state.id}",
    )


def build_station_map(states: Sequence[StationState]) -> StationMap | None:
    """Return an equirectangular map of those `states` that have coordinates, which come the most dangerous first."""
    located = [state for state in states if state.longitude is not None]
    if not located:
        return None
    longitudes, latitudes = np.array([(state.longitude, state.latitude) for state in located]).T
    longitudes = (longitudes - longitudes[0] + 180) % 360 - 180 + longitudes[0]  # continuous across 180°
    center_longitude = (longitudes.min() + longitudes.max()) / 2
    center_latitude = (latitudes.min() + latitudes.max()) / 2
    longitude_ratio = max(math.cos(math.radians(center_latitude)), _MIN_LONGITUDE_SCALE)
    y_scale = min(
        (_WIDTH - 2 * _MARGIN) / max(float(np.ptp(longitudes)) * longitude_ratio, _MIN_SPAN_DEG),
        (_HEIGHT - 2 * _MARGIN) / max(float(np.ptp(latitudes)), _MIN_SPAN_DEG),
    )
    x_scale = y_scale * longitude_ratio
    xs = (_WIDTH / 2 + x_scale * (longitudes - center_longitude)).round(1).tolist()
    ys = (_HEIGHT / 2 - y_scale * (latitudes - center_latitude)).round(1).tolist()
    positions = {(state.basin_id, state.name): (x, y) for state, x, y in zip(located, xs, ys, strict=True)}
    return StationMap(
        points=_label_points(located, xs, ys)[::-1],
        reaches=[
            (*positions[state.basin_id, source], *positions[state.basin_id, state.name])
            for state in located
            for source in state.upstream
            if (state.basin_id, source) in positions
        ],
        meridians=_list_grid_lines(center_longitude, x_scale, _WIDTH, "EW"),
        parallels=_list_grid_lines(center_latitude, -y_scale, _HEIGHT, "NS"),
        missing_count=len(states) - len(located),
    )


def _label_points(states: Sequence[StationState], xs: Sequence[float], ys: Sequence[float]) -> list[MapPoint]:
    points = []
    occupied: list[tuple[float, float, float]] = []  # the left, the right and the y of each label with its marker
    for index, (state, x, y) in enumerate(zip(states, xs, ys, strict=True)):
        side = 0
        if index < _MAX_LABEL_COUNT:
            width = _MARKER_RADIUS + _COLUMN_WIDTH * count_display_columns(state.name)
            side = 1 if x + width < _WIDTH else -1
            left, right = sorted((x - side * _MARKER_RADIUS, x + side * width))
            if any(left < box[1] and box[0] < right and abs(y - box[2]) < _LABEL_HEIGHT for box in occupied):
                side = 0
            else:
                occupied.append((left, right, y))
        symbol = "!" if state.is_unreliable else "?" if state.color == "doubt" else ""
        if state.forecast and state.color in WARNING_COLORS:
            symbol = str(state.forecast.badge)[0]
        points.append(MapPoint(state, x, y, symbol, side))
    return points


def _list_grid_lines(center_deg: float, scale: float, size: float, hemispheres: str) -> list[tuple[float, str]]:
    half_span_deg = abs(size / 2 / scale)
    lines = []
    for tick_deg in compute_number_ticks(center_deg - half_span_deg, center_deg + half_span_deg, 5):
        if abs(tick_deg - center_deg) < 0.8 * half_span_deg:
            angle_deg = (tick_deg + 180) % 360 - 180
            label = f"{abs(angle_deg):.6g}°{hemispheres[int(angle_deg < 0)]}"
            lines.append((round(size / 2 + scale * (tick_deg - center_deg), 1), label))
    return lines
