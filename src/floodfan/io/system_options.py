"""The options of a river system's forecast, divided among its stations."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from floodfan.domain.river_system import Topology
from floodfan.io.tables.parsing import TableSource
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import encode_file_name, normalize_text, truncate_names

type SystemRain = TableSource | Mapping[str, TableSource]

_OTHER_STATIONS = "*"


def assign_options(
    texts: str | Sequence[str] | Mapping[str, Any], topology: Topology, candidates: Collection[str], example: str
) -> dict[str, list[Any]]:
    """Return the `texts`, each like STATION:VALUE, by station. With one of `candidates`, the station may be omitted.

    A mapping has one value, or a list of them, for each station that it names.
    """
    values: dict[str, list[Any]] = {station: [] for station in topology.stations}
    if isinstance(texts, Mapping):
        for name, listed in texts.items():
            values[topology.find_station(name)] += listed if isinstance(listed, list) else [listed]
        return values
    for text in texts if isinstance(texts, list | tuple) else [texts]:
        station, value = _split_station(str(text), topology)
        if station is None and len(candidates) != 1:
            names = truncate_names(candidates or topology.stations)
            raise InputError(Message("systems.option_without_station", option=str(text), names=names, example=example))
        values[station or next(iter(candidates))].append(value)
    return values


def assign_rain(rain: SystemRain, topology: Topology) -> dict[str, TableSource]:
    """Return each station's part of one rain scenario.

    That is one rain for all, a mapping by station, a text like `A:80mm/24h;*:none`, or a directory with a table for
    each. The key `*` stands for the stations that are not named.
    """
    if isinstance(rain, str) and _split_station(rain, topology, _OTHER_STATIONS)[0]:
        parts = [_split_station(part, topology, _OTHER_STATIONS) for part in re.split("[;；]", rain) if part.strip()]
        pairs = [(station or value, value) for station, value in parts]
    elif isinstance(rain, str | Path) and Path(rain).is_dir():
        names = {
            normalize_text(name): station
            for station in topology.stations
            for name in (station, encode_file_name(station))
        }
        paths = [path for path in sorted(Path(rain).iterdir()) if normalize_text(path.stem) in names]
        pairs = [(names[normalize_text(path.stem)], str(path)) for path in paths]
    elif isinstance(rain, Mapping):
        pairs = list(rain.items())
    else:
        return dict.fromkeys(topology.stations, rain)

    sources: dict[str, TableSource] = {}
    for name, source in pairs:
        station = name if name == _OTHER_STATIONS else topology.find_station(name)
        if station in sources:
            raise InputError(Message("systems.rain_repeated", station=station))
        sources[station] = source
    if _OTHER_STATIONS not in sources and (missing := [name for name in topology.stations if name not in sources]):
        raise InputError(Message("systems.rain_missing", names=truncate_names(missing)))
    return {station: sources[station if station in sources else _OTHER_STATIONS] for station in topology.stations}


def _split_station(text: str, topology: Topology, *other_names: str) -> tuple[str | None, str]:
    """Return the station that `text` starts with and the rest, or else None and all of it."""
    name, *rest = re.split("[:：]", text, maxsplit=1)
    names = {normalize_text(station): station for station in (*topology.stations, *other_names)}
    is_windows_path = len(name) == 1 and text.startswith(("\\", "/"), 2)
    if rest and normalize_text(name) in names and not is_windows_path:
        return names[normalize_text(name)], rest[0].strip()
    return None, text
