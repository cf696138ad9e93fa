"""The schema of basin.toml: where the data is, how to read it, and the properties of the basin.

The field names are the documented keys of that file.
"""

import codecs
import math
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from floodfan.domain.reservoir import ReservoirConfig
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_duration_h, parse_time, parse_time_zone
from floodfan.utils.validation import StrictModel

MAX_AREA_KM2 = 7_000_000
MAX_SUBBASIN_COUNT = 200
MAX_REACH_COUNT = 100
DEFAULT_UPSTREAM_REACHES = 3
_MIN_STEP_S = 600
_SOURCE_SETTINGS = "files", "database", "sheet", "year", "header", "encoding", "decimal"

SeriesKind = Literal["rain", "pet", "flow", "level", "temp", "upstream", "pool_level", "storage", "release"]
WarningStage = Literal["near_warning", "warning", "guaranteed", "record"]
DuplicatePolicy = Literal["refuse", "first", "last"]
_STAGES_BY_CHINESE_NAME = {
    "近警戒": "near_warning",
    "警戒": "warning",
    "保证": "guaranteed",
    "历史最高": "record",
    "历史最大": "record",
}


def _coerce_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _coerce_code(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


def _coerce_iso_time(value: Any) -> Any:
    return parse_time(str(value)).tz_localize(None).isoformat() if isinstance(value, str | int | date) else value


def _validate_time_zone(zone: str) -> str:
    parse_time_zone(zone)
    return zone


def _validate_weights(weights: dict[str, float]) -> dict[str, float]:
    if weights and not sum(weights.values()):
        raise InputError(Message("records.weights_all_zero"))
    return weights


Code = Annotated[str, BeforeValidator(_coerce_code)]
CodeList = Annotated[list[Code], BeforeValidator(_coerce_list)]
IsoTime = Annotated[str, BeforeValidator(_coerce_iso_time)]
Longitude = Annotated[float, Field(ge=-180, le=360)]
Latitude = Annotated[float, Field(ge=-90, le=90)]
Coordinates = Annotated[tuple[Longitude, Latitude], Field(strict=False)]
ReachCount = Annotated[int, Field(ge=0, le=MAX_REACH_COUNT)]


class TableLayout(StrictModel):
    """How tables are read. A setting in a file's own entry overrides the top-level one."""

    columns: dict[str, str] = Field(default={})
    """Maps a header, or a parameter of a long table, to a recognised header or to `"unused"`."""
    header: list[str] | None = Field(default=None, min_length=2)
    """The headers of a file that has none."""
    sheet: Code | None = None
    """The only sheet to read."""
    station: Code | None = None
    """The only station, or Caravan basin, to read."""
    year: int | None = Field(default=None, ge=1700, le=2200)
    """The year of a table that shows none. If the table spans New Year, the year of its first month."""
    dates: Literal["day_first", "month_first"] | None = None
    """The order of day and month, where the dates are ambiguous."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers are ambiguous."""
    encoding: str | None = None
    """A text encoding that is not detected, such as `"big5"`."""
    zone: Annotated[str, AfterValidator(_validate_time_zone)] | None = None
    """The zone of times with no offset: `"+08:00"`, or `"Europe/Berlin"` for daylight saving time. At the top level,
    its standard time is also the record's clock. Write Beijing time as `"+08:00"`, because `Asia/Shanghai` had daylight
    saving time from 1986 to 1991.
    """
    stamps: dict[SeriesKind, Literal["instant", "start", "end"]] = Field(default={})
    """What each series' timestamps mean, such as `{ rain = "start", flow = "end" }`."""
    missing: Annotated[list[float], BeforeValidator(_coerce_list)] = Field(default=[])
    """Further codes for a missing value, such as `[9999]`."""
    no_rain: Literal["zero", "blank", "no_row"] = "zero"
    """How a dry step is written. `"no_row"` also covers blanks. Blanks after a table's last flow stay missing, and so
    do periods of over 60 days with no row.
    """
    omitted_metres: bool | None = None
    """Whether a level such as 68 below 87.60 means 87.68. By default the values decide."""

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise InputError(Message("records.unknown_encoding")) from None


class FileConfig(TableLayout):
    """One entry of `files`. A plain string is its path."""

    path: str
    """A file, a directory, or a pattern with `*`."""

    @model_validator(mode="before")
    @classmethod
    def _coerce_path(cls, entry: Any) -> Any:
        return {"path": entry} if isinstance(entry, str) else entry


class DirectoryMember(FileConfig):
    """A file with its own settings that is read as one of a directory: it may be a note, or a separate flood."""


class DatabaseConfig(StrictModel):
    """A bureau database, and the codes of the stations to read from it."""

    url: str
    """A SQLAlchemy URL without a password, or the path of a SQLite file."""
    river: Code | None = None
    """The outlet's code in ST_RIVER_R, from which Q and Z are read."""
    reservoir: Code | None = None
    """In place of `river`, the code in ST_RSVR_R, from which INQ, INQDR, RZ, W and OTQ are read."""
    rain: CodeList = Field(min_length=1, max_length=500)
    """The gauges' codes in ST_PPTN_R, from which DRP, INTV and DYP are read."""
    evaporation: Code | None = None
    """A code in ST_DAYEV_R. DYE is the total of the 24 hours to TM, from the commonest pan type."""
    upstream_rivers: CodeList = Field(default=[])
    """Codes in ST_RIVER_R whose Q is an upstream inflow."""
    upstream_reservoirs: CodeList = Field(default=[])
    """Codes in ST_RSVR_R whose OTQ is an upstream inflow."""
    since: IsoTime | None = None
    """Rows before this time are not read."""
    names: dict[str, str] = Field(default={})
    """Maps the standard name of a table or column to its name in this database."""

    @model_validator(mode="after")
    def _validate_single_outlet(self) -> Self:
        if self.river and self.reservoir:
            raise InputError(Message("records.two_outlets"))
        return self


class CatchmentConfig(StrictModel):
    """How an area's mean rain is computed from the gauges."""

    weights: Annotated[dict[str, Annotated[float, Field(ge=0)]], AfterValidator(_validate_weights)] = Field(default={})
    """Each rain gauge's weight, scaled to a sum of 1. Without `weights` or `outline`, gauges weigh equally."""
    outline: Annotated[list[Coordinates], Field(min_length=3, max_length=200_000)] | None = None
    """The boundary for Thiessen weights: `[longitude, latitude]` pairs, or a GeoJSON file with one polygon."""


class SubbasinConfig(CatchmentConfig):
    """A part of the basin with its own rain, which is `reaches` river reaches above the outlet."""

    name: Code
    """The sub-basin's name."""
    area_km2: float = Field(gt=0, le=MAX_AREA_KM2)
    """The sub-basin's area."""
    reaches: ReachCount = 0
    """The number of Muskingum reaches between it and the outlet."""

    @model_validator(mode="after")
    def _validate_rain_source(self) -> Self:
        if not self.weights and not self.outline:
            raise InputError(Message("records.subbasin_without_rain"))
        return self


class RatingCurve(StrictModel):
    """The points of a level-flow relation that applies from `start`."""

    start: IsoTime | None = None
    """The curve applies from this time until the next curve's. The first curve also applies earlier."""
    level_m: list[float] = Field(min_length=2, max_length=100_000)
    """The levels, in increasing order."""
    flow_m3s: list[Annotated[float, Field(ge=0)]]
    """The flow at each level, also increasing."""

    @model_validator(mode="after")
    def _validate_increasing(self) -> Self:
        if len(self.level_m) != len(self.flow_m3s):
            raise InputError(Message("records.rating_length_mismatch"))
        for (lower_m, lower_m3s), (level_m, flow_m3s) in pairwise(zip(self.level_m, self.flow_m3s, strict=True)):
            if level_m <= lower_m or flow_m3s <= lower_m3s:
                raise InputError(Message("records.rating_not_increasing", level_m=level_m))
        return self


class BasinConfig(TableLayout, CatchmentConfig):
    """The whole of basin.toml. docs/reference/configuration.md lists its keys."""

    name: Code | None = None
    """The basin's name in reports."""
    station_code: Code | None = None
    """The outlet's code, where the data give none or another. Later data with another code are refused."""
    area_km2: float | None = Field(default=None, gt=0, le=MAX_AREA_KM2)
    """The area, excluding what lies above any upstream inflow."""
    files: Annotated[list[FileConfig], BeforeValidator(_coerce_list)] = Field(default=[])
    """Files, directories or patterns with `*`. An entry may be a table with a `path` and its own reading keys."""
    database: DatabaseConfig | None = None
    """An SL 323 database. It may be combined with `files`."""

    step: str | None = None
    """The model's step, such as `"3h"`: from 10 minutes to a day, and a divisor of a day."""
    day_starts_h: float | None = Field(default=None, ge=0, lt=24)
    """The hour at which a day starts. By default, the hour of the daily totals' timestamps."""
    daily_stamp: Literal["start", "end"] | None = None
    """Whether the timestamp of a daily total is the start or the end of its day."""
    two_values: DuplicatePolicy = "refuse"
    """What to do with two different values for one time."""
    rain_shift_h: float = Field(default=0, ge=-72, le=72)
    """Hours to add to the rain's times, if its clock differs from the flow's."""
    latitude: float | None = Field(default=None, ge=-90, le=90)
    """Degrees north, to derive evaporation from temperature."""
    pet_mm_by_month: list[Annotated[float, Field(ge=0, le=600)]] | None = Field(
        default=None, min_length=12, max_length=12
    )
    """Twelve monthly totals of evaporation, used where none is measured."""

    places: dict[str, Coordinates] = Field(default={})
    """The `[longitude, latitude]` of each rain gauge, for `outline`."""
    subbasins: list[SubbasinConfig] = Field(default=[], max_length=MAX_SUBBASIN_COUNT)
    """Parts of the basin with their own rain, soil and snow. All share one set of parameters."""
    upstream_reaches: ReachCount | dict[str, ReachCount] = DEFAULT_UPSTREAM_REACHES
    """The number of Muskingum reaches below an upstream inflow, or that number for each inflow by name."""

    rating: list[RatingCurve] = Field(default=[])
    """Rating curves, or the path of a table of `level_m` and `flow_m3s`, with `start` if it has several curves."""
    levels_m: dict[WarningStage, float] = Field(default={})
    """The warning levels. The keys may also be 近警戒, 警戒, 保证 and 历史最高, in quotes.
    By default `near_warning` is 0.5 m below `warning`.
    """
    flows_m3s: dict[WarningStage, Annotated[float, Field(gt=0)]] = Field(default={})
    """The warning flows, used where a stage has no level or no rating. By default `near_warning` is 80% of `warning`.
    """
    reservoir: ReservoirConfig | None = None
    """The path of a reservoir's file, or a table of its keys. The outlet's flow is then the reservoir's inflow."""

    @field_validator("levels_m", "flows_m3s", mode="before")
    @classmethod
    def _translate_stage_names(cls, thresholds: Any) -> Any:
        if not isinstance(thresholds, dict):
            return thresholds
        return {
            _STAGES_BY_CHINESE_NAME.get(str(name).removesuffix("水位").removesuffix("流量"), name): value
            for name, value in thresholds.items()
        }

    @property
    def step_s(self) -> int | None:
        return None if self.step is None else round(parse_duration_h(self.step) * 3600)

    @property
    def has_clock_correction(self) -> bool:
        """Whether times are shifted in a way that later observations do not inherit."""
        return bool(self.rain_shift_h or (self.zone and parse_time_zone(self.zone).utcoffset(None) is None))

    @field_validator("step")
    @classmethod
    def _validate_step(cls, step: str | None) -> str | None:
        if step is not None and not is_valid_step(round(parse_duration_h(step) * 3600)):
            raise InputError(Message("records.invalid_step"))
        return step

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.subbasins and (self.weights or self.outline):
            raise InputError(Message("records.weights_with_subbasins"))
        if len({curve.start for curve in self.rating}) < len(self.rating):
            raise InputError(Message("records.duplicate_rating_start"))
        stage_pairs: list[tuple[WarningStage, WarningStage]] = [("warning", "guaranteed"), ("near_warning", "warning")]
        for thresholds in (self.levels_m, self.flows_m3s):
            for lower, upper in stage_pairs:
                if thresholds.get(lower, -math.inf) > thresholds.get(upper, math.inf):
                    raise InputError(Message("records.stages_out_of_order", lower=lower, upper=upper))
        return self

    def resolve_layout(self, file: FileConfig) -> TableLayout:
        """Return the top-level layout, overridden by the settings of `file`. `columns` and `stamps` are merged."""
        settings = {name: getattr(self, name) for name in TableLayout.model_fields}
        settings |= {name: getattr(file, name) for name in file.model_fields_set - {"path"}}
        settings |= {"columns": self.columns | file.columns, "stamps": self.stamps | file.stamps}
        return TableLayout.model_construct(None, **settings)

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the settings that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def override_with(self, other: BasinConfig) -> BasinConfig:
        """Return a copy in which the explicit settings of `other` replace these."""
        return BasinConfig.model_construct(**self.get_explicit_settings() | other.get_explicit_settings())

    def drop_source_settings(self) -> BasinConfig:
        """Return the configuration that a scheme stores, to read later observations in the same way.

        It names no file or database. The `columns` and `stamps` of all files are merged into the top-level ones.
        """
        settings = {name: value for name, value in self.get_explicit_settings().items() if name not in _SOURCE_SETTINGS}
        columns = dict(self.columns)
        stamps = dict(self.stamps)
        for file in self.files:
            columns |= file.columns
            stamps |= file.stamps
        if stamps:
            settings["stamps"] = stamps
        settings["columns"] = columns
        return BasinConfig.model_construct(None, **settings)


def is_valid_step(step_s: int) -> bool:
    """Return whether the model can run at `step_s`: at least 10 minutes, and a divisor of a day."""
    return step_s >= _MIN_STEP_S and 86_400 % step_s == 0
