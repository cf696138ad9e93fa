"""The headers of a reservoir's record: pool level, storage and release.

Their meaning depends on the record. Beside a river's flow, "release" is an inflow from upstream and "outflow" is
unused. So these rules replace those of `labels` only in a record that is known to be a reservoir's.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from floodfan.domain.variables import POOL_NAMES, Variable
from floodfan.io.tables.labels import get_header_kind, parse_header
from floodfan.io.tables.units import BRACKETED_TEXT, is_volume_unit, list_unit_splits
from floodfan.utils.text import normalize_text, remove_letter_spacing

_MAX_HEADER_LENGTH = 200
# These must match the whole header, after its unit, spaces, punctuation and `_STOP_WORDS` are removed.
_HEADER_PATTERNS = {
    "pool_level": r"rz|(?:pool|reservoir|lake|forebay|headwater)+(?:water|surface)*(?:level|elev(?:ation)?|stage)|"
    r"(?:水?库[上内]?|坝[上前])水位",
    "storage": r"w|(?:pool|reservoir|lake|gross)*(?:storage(?:volume)?|contents?)|(?:pool|reservoir|lake)volume|"
    r"(?:水?库内?|相应)?(?:蓄水量?|蓄量|库容)",
    "release": r"otq|qout|(?:reservoir|dam)?(?:outflows?|releases?)|"
    r"(?:水库)?(?:出库|下泄|出|泄)(?:流量|水量|流)|出库|泄量",
}
_KEYWORD = re.compile(r"^(?:rz|w|otq)\b|pool|reservoir|lake|forebay|headwater|stor|content|out|release|[库坝蓄出泄]")
_STOP_WORDS = re.compile(
    r"total|daily|hourly|mean|average|avg|observed|obs|总|合计|平均|日均|逐?日|时段|实测|当前|\d+时"
)
_DATUM = re.compile(r"n[ag]vd ?\d*|a?msl|aod|ahd|.*(?:基面|高程|吴淞|黄海)|")
_INFLOW_HEADER = re.compile(r"inq|inflow|入库|来水", re.IGNORECASE)
_SL323_STORAGE_UNIT = "1e6m3"


@lru_cache(maxsize=10_000)
def parse_pool_header(header: str) -> Variable | None:
    """Return the variable that `header` names in a reservoir's record. Any water level there is the pool's."""
    variable = parse_header(header)
    if pool_variable := _match_pool_header(header):
        return pool_variable
    if variable and variable.kind == "level":
        return variable._replace(kind="pool_level", is_explicit=False)
    return variable


def is_pool_record(headers: Iterable[str], *, has_river_levels: bool) -> bool:
    """Return whether normalized `headers` name a release beside a storage or a pool level, and no river's flow.

    With `has_river_levels`, basin.toml has a rating or warning levels, so that a level alone does not show a pool.
    """
    headers = set(headers)
    kinds = {variable.kind for header in headers - {"w"} if (variable := _match_pool_header(header))}
    if {"w", "otq"} <= headers:  # elsewhere W is soil water
        kinds.add("storage")
    if "release" not in kinds or not ("storage" in kinds or ("pool_level" in kinds and not has_river_levels)):
        return False
    if "release_m3s" in headers and not headers.isdisjoint(("storage_m3", "pool_level_m")):  # a clean table
        return True
    flow_headers = (
        header for header in headers if get_header_kind(header) == "flow" and not _match_pool_header(header)
    )
    return all(map(_INFLOW_HEADER.search, flow_headers))


def find_pool_roles(headers: Iterable[str]) -> dict[str, str]:
    """Return the first of `headers` that names each of a reservoir's "inflow", "release" and "storage".

    This is for a record that was not read as a reservoir's, so the values keep the units that their headers state.
    """
    headers = list(headers)
    is_pool = is_pool_record(map(normalize_text, headers), has_river_levels=False)
    roles: dict[str, str] = {}
    for header in headers:
        variable = _match_pool_header(header)
        if variable is None:
            if get_header_kind(header) == "flow" and (is_pool or _INFLOW_HEADER.search(header)):
                roles.setdefault("inflow", header)
        elif variable.kind == "release" and variable.unit in (None, "m3/s") and not variable.unknown_unit:
            roles.setdefault("release", header)
        elif variable.kind == "storage" and (is_pool or normalize_text(header) != "w"):
            roles.setdefault("storage", header)
    if not roles.keys() & {"inflow", "storage"}:  # beside a river's flow, a release is from upstream
        return {}
    return roles


def _match_pool_header(header: str) -> Variable | None:
    """The result is explicit, so that it has precedence over a level whose header does not name the pool."""
    text = remove_letter_spacing(normalize_text(header[:_MAX_HEADER_LENGTH]).lstrip("# "))
    for name, unit in list_unit_splits(text) if _KEYWORD.search(text) else ():
        remarks = BRACKETED_TEXT.findall(name)
        letters = _STOP_WORDS.sub("", re.sub(r"[\W_]", "", BRACKETED_TEXT.sub("", name)))
        for kind in POOL_NAMES:
            if re.fullmatch(_HEADER_PATTERNS[kind], letters):
                unknown_unit = next((remark for remark in remarks if not _DATUM.fullmatch(remark)), "")
                if kind == "storage" and not (is_volume_unit(unit) if unit else "%" not in name):
                    return None  # a model's store, or a fraction of the capacity
                unit = unit or (_SL323_STORAGE_UNIT if letters == "w" and not unknown_unit else None)
                return Variable(kind, unit=unit, is_explicit=True, unknown_unit=unknown_unit)
    return None
