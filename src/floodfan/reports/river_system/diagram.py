"""The layout of a river diagram: a row for each station, from upstream to downstream, and a lane for each branch.

The largest branch above a station shares its lane, so n stations need at most log₂(n) + 1 lanes in any topology.
"""

from collections.abc import Mapping
from typing import NamedTuple

from floodfan.domain.river_system import Topology
from floodfan.utils.messages import Message


class StationLabel(NamedTuple):
    """What a diagram shows of one station, besides its name."""

    is_reservoir: bool
    color: str  # as in `Alert`
    badge: Message | None  # says in a word what `color` means
    text: Message
    flags: tuple[Message, ...] = ()
    is_outflow_uncertain: bool = False  # its reach is dashed
    link: str = ""


class ReachSegment(NamedTuple):
    """The outflow of the station `source`, where it crosses one row."""

    source: str
    lane: int
    end_lane: int  # at the bottom of the row


class DiagramRow(NamedTuple):
    station: str
    lane: int
    downstream: str | None
    arriving: str | None  # the station whose reach enters from the top of this row
    leaving: ReachSegment | None
    passing: tuple[ReachSegment, ...]  # the reaches in the lanes to the left


def lay_out_river(topology: Topology) -> list[DiagramRow]:
    """Return the rows. A tributary joins the lane on its left at the bottom of its last row."""
    sizes: dict[str, int] = {}
    for station in topology.stations:
        sizes[station] = 1 + sum(sizes[source] for source in topology.upstream[station])
    # In reverse row order. Each entry has its lane, and the stations whose reaches pass it.
    outlets = [station for station in topology.stations if station not in topology.downstream]
    pending: list[tuple[str, tuple[str, ...], bool]] = [(station, (), False) for station in outlets]
    rows = []
    while pending:
        station, passing, is_tributary = pending.pop()
        lane = len(passing)
        sources = sorted(topology.upstream[station], key=lambda source: -sizes[source])
        pending += [(main, passing, False) for main in sources[:1]]
        pending += [(tributary, (*passing, sources[0]), True) for tributary in sources[1:]]
        downstream = topology.downstream.get(station)
        rows.append(
            DiagramRow(
                station=station,
                lane=lane,
                downstream=downstream,
                arriving=sources[0] if sources else None,
                leaving=None if downstream is None else ReachSegment(station, lane, lane - is_tributary),
                passing=tuple(ReachSegment(source, index, index) for index, source in enumerate(passing)),
            )
        )
    return rows[::-1]


class RiverDiagram(NamedTuple):
    name: str
    rows: list[DiagramRow]
    labels: Mapping[str, StationLabel]

    @property
    def lane_count(self) -> int:
        return max(row.lane for row in self.rows) + 1


def build_diagram(topology: Topology, labels: Mapping[str, StationLabel]) -> RiverDiagram:
    return RiverDiagram(topology.name, lay_out_river(topology), labels)
