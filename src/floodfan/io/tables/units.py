"""Detection of units in headers and titles, and conversion of values to mm, m³/s, m and °C."""

import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from floodfan.domain.variables import Variable
from floodfan.io.tables.table import Table
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

# The words for each kind of series in a title.
KIND_PATTERNS = {
    "rain": r"rain(?:fall)?|precipitation|降[雨水]量?|雨量",
    "pet": r"evaporation|evapotranspiration|蒸散?发量?",
    "flow": r"(?:stream|in)?flows?|discharges?|runoff|流量",
    "level": r"levels?|stages?|gau?ge height|水位",
    "temp": r"temp(?:eratures?)?|气温|温度",
}
BRACKETED_TEXT = re.compile(r"[(\[{]([^()\[\]{}]*)[)\]}]")

_FOOT_M = 0.3048
_ACRE_FT2 = 43_560
_FAHRENHEIT_AT_0_C = 32
_FAHRENHEIT_PER_KELVIN = 1.8
_KELVIN_AT_0_C = 273.15
_M3_PER_MM_KM2 = 1000
_LENGTHS_M = {"0.1mm": 1e-4, "mm": 1e-3, "cm": 0.01, "m": 1, "in": 0.0254, "ft": _FOOT_M}
_VOLUMES_M3 = {"m3": 1, "l": 1e-3, "ft3": _FOOT_M**3, "Ml": 1000, "Gl": 1e6, "acre-ft": _ACRE_FT2 * _FOOT_M**3}
_VOLUMES_M3["1e3acre-ft"] = 1000 * _VOLUMES_M3["acre-ft"]
_VOLUMES_M3 |= {f"1e{power}m3": 10.0**power for power in (3, 4, 6, 8)}
_BULK_VOLUME_UNITS = set(_VOLUMES_M3) - {"m3", "l", "ft3"}  # those three are more often a rate with its "/s" omitted
_DURATIONS_S = {"s": 1, "min": 60, "h": 3600, "d": 86_400}
_TEMPERATURE_UNITS = "c", "f", "k"
_KNOWN_UNITS = {*_LENGTHS_M, *_BULK_VOLUME_UNITS, *_TEMPERATURE_UNITS}
_KNOWN_UNITS |= {f"{amount}/{duration}" for amount in (*_LENGTHS_M, *_VOLUMES_M3) for duration in _DURATIONS_S}
# Every other kind is a temperature, in "c".
_CANONICAL_UNITS = {"rain": "mm", "spread_rain": "mm", "pet": "mm", "flow": "m3/s", "upstream": "m3/s", "level": "m"}
_CANONICAL_UNITS |= {"pool_level": "m", "storage": "m3", "release": "m3/s"}
_TITLE_KINDS = {"pool_level": "level", "release": "flow"}
# Substitutions that normalize the spelling of a unit, applied in order.
_SPELLING_RULES = {
    r"(?<=[mts])\.?\+?(a\.?[oms]\.?[dl]\.?|a?msl|ahd|n[ag]vd\d*|ü\.?nh?n)$": "",  # a vertical datum
    r"^(1/10|tenths?of(an?)?)": "0.1",
    r"^kg[./]?m-?2": "mm",
    r"^(c\.f\.s\.?|cusecs?)$": "cfs",
    r'^(in\.|")$': "in",
    r"毫米|millimet(er|re)s?": "mm",
    r"厘米": "cm",
    r"立方米?|(?<=[万亿])方|cubicmet(er|re)s?": "m3",
    r"米|met(er|re)s?|masl": "m",
    r"升|lit(er|re)s?": "l",
    r"inch(es)?": "in",
    r"cubicf(ee|oo)t|cuft": "ft3",
    r"f(ee|oo)t": "ft",
    r"秒|sec(ond)?": "s",
    r"小?时|hour|hr": "h",
    r"[天日]|day": "d",
    r"每|per|_": "/",
    r"^(cms|cumecs?|m3s)$": "m3/s",
    r"^(cfs|ft3s)$": "ft3/s",
    r"^(ls|lps)$": "l/s",
    r"^(mm(?=[hd])|ml(?=d))(.)$": r"\1/\2",
    r"^(m3|l|ft3|mm)[.·*]?([shd])-1$": r"\1/\2",
    r"^(ml|megal)(?=/|$)": "Ml",
    r"^(gl|gigal)(?=/|$)": "Gl",
    r"^(ac(re)?[-./]?ft|af)(?=/|$)": "acre-ft",
    r"^((1e3|1,?000|thousand)ac(re)?[-./]?ft|[tk]af)(?=/|$)": "1e3acre-ft",
    r"^[x×*]?(103|1,?000|thousand|千|da)m3|^tcm": "1e3m3",
    r"^[x×*]?(104|10,?000|万)m3": "1e4m3",
    r"^[x×*]?(106|million|百万|m|h)m3|^mcm": "1e6m3",
    r"^[x×*]?(108|亿)m3": "1e8m3",
    r"^(.*)/(month|月|step|时段)$": r"\1",
    r"^(°|o|deg(rees?|\.)?)?(c|celsius)$|^(摄氏)?度$": "c",
    r"^(°|o|deg(rees?|\.)?)?(f|fahrenheit)$|^华氏度?$": "f",
    r"^kelvin$": "k",
}
_UNIT_LIKE = re.compile(
    r".*/[a-z0-9]{1,6}|.*m3|[\d.]+(mm|cm|in)|%|.*cfs|mgd|gpm|m?l|.*[万亿]方?|acre.*|"
    r"(hundredth|tenth|point).*|英?[寸尺]"
)
# What a header must contain for these to be its unit: a gauge may be named C or M, and GZ_in is not in inches.
_REQUIRED_HEADER_WORDS = {
    **dict.fromkeys(_TEMPERATURE_UNITS, r"^t|temp|温"),
    "m": r"level|stage|height|^z|水位|precip|evap",
    "in": r"rain|prec|prcp|evap|^p|^e",
    **dict.fromkeys(_BULK_VOLUME_UNITS, r"flow|discharge|runoff|release|upstream|^q|流|水量"),
}
_VOLUME_HEADER = re.compile("vol|runoff|径流|水量")
_WORD_BOUNDARY = re.compile(r"[ _,/-]+|(?<=[量位温发水深])|(?<=[a-z]{2})(?=[A-Z])")
_UNIT_BOUNDARY = re.compile(r"[ _,/-]+|(?<=[量位容流])")
_DEPTH_UNIT_PATTERN = r"(0\.1mm|mm|in)(/[dh])?"
_FLOW_UNIT_PATTERN = rf"({'|'.join(_VOLUMES_M3)})/\w+|{'|'.join(_BULK_VOLUME_UNITS)}|.+cfs|mgd|gpm|gal.*"
_UNIT_PATTERNS = {
    "rain": _DEPTH_UNIT_PATTERN,
    "pet": _DEPTH_UNIT_PATTERN,
    "flow": _FLOW_UNIT_PATTERN,
    "level": "cm|m|ft",
    "temp": "c|f",
}
# With one series in the table, mm cannot be the unit of a column of rain beside it.
_SOLE_SERIES_UNIT_PATTERNS = _UNIT_PATTERNS | {"flow": f"{_FLOW_UNIT_PATTERN}|mm(/[dh])?", "level": "cm|m|ft|mm"}
_UNIT_LABEL = re.compile(r"(?:(?<![报表验理制测])单位|\bunits?(?: of measure\w*)?\b)[ :=(]*")
_UNIT_PREFIX = re.compile(r"\bin |[(\[为]|(?:einheit|unité) ?: ?")
_STATION_PROPERTY = r"altitude|elevation|datum|zero|area|snow|storage|capacity|高程|基面|库容|\bft\W+\d"
_TITLE_WORD = re.compile(r"[^\s,;。():\[\]计]+")
_MAX_UNIT_WORD_COUNT = 4  # cubic feet per second


def split_unit(header: str) -> tuple[str, str | None, str]:
    """Return `header` without its unit, that unit, and any other text in the unit's brackets, such as a datum."""
    for bracket in reversed(list(BRACKETED_TEXT.finditer(header))):
        label, _, content = bracket[1].rpartition(":")
        parts = content.split(",")
        for index, unit in reversed(list(enumerate(map(_normalize_unit, parts)))):
            if _is_header_unit(unit, header) or _UNIT_LIKE.fullmatch(unit):
                other_text = " ".join([label, *parts[:index], *parts[index + 1 :]])
                return header[: bracket.start()] + header[bracket.end() :], unit, other_text
    boundaries = [*(boundary.span() for boundary in _WORD_BOUNDARY.finditer(header)), (len(header), len(header))]
    for index, (prefix_end, start) in enumerate(boundaries[:-1]):
        for end, _ in reversed(boundaries[index + 1 :]):
            unit = _normalize_unit(header[start:end])
            # In the middle of a header, a single letter or "in" is more likely a word.
            if _is_header_unit(unit, header) and (end == len(header) or "/" in unit):
                return header[:prefix_end] + header[end:], unit, ""
    return header, None, ""


def list_unit_splits(header: str) -> Iterator[tuple[str, str | None]]:
    """Yield each way to divide the normalized `header` into a name and a known unit, or None, whatever it names."""
    for bracket in BRACKETED_TEXT.finditer(header):
        for unit in filter(_is_known_unit, map(_normalize_unit, re.split("[,:]", bracket[1]))):
            yield header[: bracket.start()] + header[bracket.end() :], unit
    yield header, None
    for boundary in _UNIT_BOUNDARY.finditer(header):
        suffix = header[boundary.end() :]
        for unit in filter(_is_known_unit, map(_normalize_unit, (suffix, suffix.replace("_", "")))):
            yield header[: boundary.start()], unit


def is_volume_unit(unit: str) -> bool:
    return unit in _VOLUMES_M3


def may_be_unit(word: str) -> bool:
    """Return whether `word`, from the middle of a header, looks like a unit, whether supported or not."""
    unit = _normalize_unit(word)
    if word.lower() == "in" or unit in ("m", "c"):
        return False
    return unit in _KNOWN_UNITS or bool(_UNIT_LIKE.fullmatch(unit))


def find_stated_unit(table: Table, variable: Variable) -> str | None:
    """Return the normalized unit that the header of `variable`, or else a title of `table`, states."""
    if variable.unit:
        unit = _normalize_unit(variable.unit)
        # The title may give the duration of a volume.
        is_daily_volume = unit in _BULK_VOLUME_UNITS and f"{unit}/d" in _list_units(normalize_text(table.title))
        return f"{unit}/d" if is_daily_volume else unit
    if variable.kind == "storage":
        units = set(_list_units(normalize_text(f"{table.title} {table.footnote}").replace("、", ","))) & set(
            _VOLUMES_M3
        )
        return units.pop() if len(units) == 1 else None
    kind = _TITLE_KINDS.get(variable.kind, variable.kind)
    if kind not in KIND_PATTERNS:
        return variable.unit
    title_units = (_find_title_unit(title, kind) for title in _list_titles(table, kind))
    return next(filter(None, title_units), None)


def find_sole_series_unit(table: Table, kind: str) -> str:
    """Return the unit of a table's only series, wherever its titles state it, or "". It may be an unknown unit."""
    kind = "flow" if kind == "upstream" else _TITLE_KINDS.get(kind, kind)
    if kind not in KIND_PATTERNS:
        return ""
    pattern = _SOLE_SERIES_UNIT_PATTERNS[kind]
    for title in _list_titles(table, kind):
        if unit := _find_title_unit(title, kind):
            return unit
        lines = [normalize_text(line) for line in title.splitlines()]
        labelled_texts = [line[label.end() :] for line in lines if (label := _UNIT_LABEL.search(line))]
        series_lines = [line for line in lines if re.search(KIND_PATTERNS[kind], line) or len(line.split()) <= 2]
        for texts in (labelled_texts, series_lines):
            if units := {unit for text in texts for unit in _list_units(text) if re.fullmatch(pattern, unit)}:
                return " | ".join(sorted(units))  # conflicting units match no known one, so the conversion rejects them
        for text in labelled_texts:
            if unknown_unit := _TITLE_WORD.search(text):
                return unknown_unit[0]
    return ""


def resolve_unit(table: Table, column: str, variable: Variable) -> str:
    """Return the stated unit of `column`, or else the canonical one. Raise InputError if it has an unknown unit."""
    if stated_unit := find_stated_unit(table, variable):
        return stated_unit
    if not variable.unknown_unit:
        return get_canonical_unit(variable.kind)
    header = table.get_header(column)
    unit = variable.unknown_unit
    if unit.isascii():
        problem = Message("tables.unit_unknown", source=table.name, header=header, unit=unit, kind=variable.kind)
    else:
        problem = Message("tables.unit_garbled", source=table.name, header=header, unit=unit, kind=variable.kind)
    raise InputError(problem)


def needs_duration(kind: str, unit: str) -> bool:
    """Return whether a flow in `unit` is an amount for each row, and so depends on the time between rows."""
    return kind in ("flow", "upstream", "release") and (unit == "mm" or unit in _VOLUMES_M3)


def get_rate_period_s(unit: str) -> int | None:
    """Return the denominator of a rate such as mm/d in seconds, or None if `unit` is not a rate."""
    return _DURATIONS_S.get(unit.partition("/")[2])


def convert_units(
    table: Table, column: str, variable: Variable, values: np.ndarray, area_km2: float | None, step_s: int | None
) -> np.ndarray:
    """Convert the `values` of `column` to the canonical unit of `variable`. A rate of rain or evaporation stays a rate.

    A flow that is given as a depth requires `area_km2`, and one given as an amount per row requires `step_s`.
    """
    unit = resolve_unit(table, column, variable)
    target_unit = get_canonical_unit(variable.kind)
    amount_unit = unit.partition("/")[0]
    period_s = get_rate_period_s(unit)
    header = table.get_header(column)
    if unit == target_unit:
        return values
    if target_unit == "c" and unit == "f":
        return (values - _FAHRENHEIT_AT_0_C) / _FAHRENHEIT_PER_KELVIN
    if target_unit == "c" and unit == "k":
        return values - _KELVIN_AT_0_C
    is_length = unit in _KNOWN_UNITS and amount_unit in _LENGTHS_M
    if is_length and (target_unit == "mm" or (target_unit == "m" and not period_s)):
        return values * (_LENGTHS_M[amount_unit] / _LENGTHS_M[target_unit])
    if target_unit == "m3" and unit in _VOLUMES_M3:
        return values * _VOLUMES_M3[unit]
    if target_unit == "m3/s" and amount_unit in _VOLUMES_M3 and period_s:
        return values * _VOLUMES_M3[amount_unit] / period_s
    if target_unit == "m3/s" and unit in _VOLUMES_M3:
        is_volume = unit in _BULK_VOLUME_UNITS or _VOLUME_HEADER.search(column)
        if not step_s or step_s > _DURATIONS_S["d"] or not is_volume:
            raise InputError(
                Message(
                    "tables.volume_duration_unknown", source=table.name, header=header, kind=variable.kind, unit=unit
                )
            )
        return values * _VOLUMES_M3[unit] / step_s
    duration_s = period_s or step_s
    if variable.kind == "flow" and is_length and amount_unit == "mm" and duration_s:
        if area_km2 is None:
            raise InputError(Message("tables.depth_requires_area", source=table.name, header=header))
        return values * area_km2 * _M3_PER_MM_KM2 / duration_s
    raise InputError(
        Message("tables.unit_unsupported", source=table.name, header=header, unit=unit, target_unit=target_unit)
    )


def get_canonical_unit(kind: str) -> str:
    return _CANONICAL_UNITS.get(kind, "c")


@lru_cache(maxsize=10_000)
def _normalize_unit(unit: str) -> str:
    unit = re.sub(r"^in (?=\w)|[ ^]", "", normalize_text(unit))
    for pattern, replacement in _SPELLING_RULES.items():
        unit = re.sub(pattern, replacement, unit)
    return unit


def _is_known_unit(unit: str) -> bool:
    return unit in _KNOWN_UNITS or unit in _VOLUMES_M3


def _is_header_unit(unit: str, header: str) -> bool:
    return unit in _KNOWN_UNITS and bool(re.search(_REQUIRED_HEADER_WORDS.get(unit, ""), header.lower()))


def _list_titles(table: Table, kind: str) -> list[str]:
    """Return the table's title, and its footnote and earlier titles unless they name only other kinds."""
    any_kind = "|".join(KIND_PATTERNS.values())
    return [
        table.title,
        *(
            title
            for title in (table.footnote, *table.earlier_titles)
            if re.search(KIND_PATTERNS[kind], title.lower()) or not re.search(any_kind, title.lower())
        ),
    ]


def _find_title_unit(title: str, kind: str) -> str | None:
    """Return the unit after the name of `kind`, or else after a label such as "units" that no other series owns."""
    title = "; ".join(map(normalize_text, title.splitlines()))
    pattern = _UNIT_PATTERNS[kind]
    for name in re.finditer(rf"(?:{KIND_PATTERNS[kind]})[ :,(\[]*(?:单位|units?\b|in (?=\S)|以)?[ :(\[]*", title):
        unit = _parse_leading_unit(title[name.end() :])
        if re.fullmatch(pattern, unit) or (unit in _KNOWN_UNITS and (unit in _TEMPERATURE_UNITS) == (kind == "temp")):
            return unit
    has_series_units = any(re.search(rf"(?:{words})[ :(]*(单位|unit|[\dm])", title) for words in KIND_PATTERNS.values())
    label = None if has_series_units else _UNIT_LABEL.search(title)
    labelled_units = _list_units(title[label.end() :]) if label else []
    return next((unit for unit in labelled_units if re.fullmatch(pattern, unit)), None) or _find_remark_unit(
        title, kind
    )


def _find_remark_unit(title: str, kind: str) -> str | None:
    """Return the unit in a remark such as "all values in l/s", unless its clause names another kind."""
    if kind == "temp":
        return None
    other_kinds = "|".join(words for other_kind, words in KIND_PATTERNS.items() if other_kind != kind)
    units = {
        _parse_leading_unit(clause[prefix.end() :])
        for clause in title.split(";")
        if not re.search(f"{other_kinds}|{_STATION_PROPERTY}", clause)
        for prefix in _UNIT_PREFIX.finditer(clause)
    }
    if "inch" not in title:  # IN is also the code of a state and of a country
        units.discard("in")
    matching_units = {unit for unit in units & _KNOWN_UNITS if re.fullmatch(_UNIT_PATTERNS[kind], unit)}
    return matching_units.pop() if len(matching_units) == 1 else None


def _parse_leading_unit(text: str) -> str:
    """Return the longest known unit that starts `text`, or else its first word."""
    words = re.split(r"[,;。():\[\]计]", text, maxsplit=1)[0].split()[:_MAX_UNIT_WORD_COUNT]
    units = [_normalize_unit(" ".join(words[:count])) for count in range(len(words), 0, -1)]
    return next((unit for unit in units if unit in _KNOWN_UNITS), units[-1] if units else "")


def _list_units(text: str) -> list[str]:
    """Return each unit, or other word, in `text`, normalized. A quantity, such as a datum of 100 ft, is skipped."""
    units = []
    words = list(_TITLE_WORD.finditer(text))
    index = 0
    while index < len(words):
        start, end = words[index].span()
        if text[start:end] == "in" and text[end:].startswith(" "):  # the preposition
            index += 1
            continue
        unit = _parse_leading_unit(text[start:])
        is_quantity = unit in _LENGTHS_M and re.search(r"\d $", text[:start])
        if not is_quantity:
            units.append(unit)
        phrases = (text[start : word.end()] for word in words[index : index + _MAX_UNIT_WORD_COUNT])
        index += next((count for count, phrase in enumerate(phrases, 1) if _normalize_unit(phrase) == unit), 1)
    return units
