"""The variables that a record can hold, their canonical column names, and the size limits of a table."""

from typing import NamedTuple

MAX_COLUMN_COUNT = 2000
MAX_CELL_COUNT = 150_000_000

TIME_PARTS = "year", "month", "day", "hour", "minute"
INTERVAL_BOUNDS = "start", "end"
TIME_KINDS = (
    "time",
    *INTERVAL_BOUNDS,
    *TIME_PARTS,
    *(f"{bound}_{part}" for bound in INTERVAL_BOUNDS for part in TIME_PARTS),
)
# The kinds that only a reservoir's record has.
POOL_NAMES = {"pool_level": "pool_level_m", "storage": "storage_m3", "release": "release_m3s"}
POOL_STATE_KINDS = "pool_level", "storage"
GAUGED_KINDS = "rain", "flow", "level", *POOL_STATE_KINDS
# The column of the clean table for each kind of numeric series.
CANONICAL_NAMES = {
    "rain": "rain_mm",
    "spread_rain": "spread_rain_mm",
    "pet": "pet_mm",
    "flow": "flow_m3s",
    "level": "level_m",
    "temp": "temp_c",
    "tmax": "tmax_c",
    "tmin": "tmin_c",
    "upstream": "upstream_m3s",
    **POOL_NAMES,
}


class Variable(NamedTuple):
    """What a column holds, as its header, its file or `[columns]` in basin.toml states."""

    kind: str  # a key of `CANONICAL_NAMES`, one of `TIME_KINDS`, or another role such as "station" or "unused"
    station: str = ""  # the name of a rain gauge or an inflow
    unit: str | None = None
    is_explicit: bool = False  # the header is a canonical name, or is mapped under `[columns]`
    period: str = ""  # header text, such as "24h", that may give a total a duration other than the row spacing
    unknown_unit: str = ""  # header text that looks like a unit but is not a supported one

    @property
    def name(self) -> str:
        """The column name in the clean table, such as rain_A_mm."""
        name = CANONICAL_NAMES.get(self.kind, self.kind)
        return name.replace("_", f"_{self.station}_") if self.station else name
