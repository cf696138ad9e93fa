"""The settings of basin.toml that a page may give for an upload. None of them can name a path or a database."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from floodfan.domain.basin_config import MAX_AREA_KM2, BasinConfig, DuplicatePolicy, SeriesKind
from floodfan.domain.variables import CANONICAL_NAMES
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import validate_model
from floodfan.workspace.models import Model

MAX_FILE_COUNT = 200

type Meaning = Literal[
    "unused",
    "time",
    "start",
    "end",
    "year",
    "month",
    "day",
    "hour",
    "minute",
    "station",
    "event",
    "rain",
    "pet",
    "flow",
    "level",
    "temp",
    "upstream",
    "pool_level",
    "storage",
    "release",
]
type Encoding = Literal["utf-8", "gbk", "big5", "utf-16", "cp1252", "cp1250", "cp1251", "shift_jis", "euc-kr"]

Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=r"^\P{Cc}+$")]
ShortText = Annotated[Label, StringConstraints(max_length=40)]


class ColumnMapping(Model):
    header: str = Field(min_length=1, max_length=200)  # or a parameter of a long table
    meaning: Meaning
    unit: ShortText | None = None
    gauge: ShortText | None = None  # names one of several rain gauges or inflows

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        """A mapping replaces the whole header, so without this its own unit would give way to an assumed one."""
        if self.meaning in CANONICAL_NAMES and not self.unit:
            raise InputError(Message("building.unit_required", header=self.header))
        return self

    def format_header(self) -> str:
        """Return the header that `[columns]` would map it to."""
        name = f"{self.meaning}_{self.gauge}" if self.gauge and self.meaning in ("rain", "upstream") else self.meaning
        return f"{name} ({self.unit})" if self.meaning in CANONICAL_NAMES else name


class LayoutOptions(Model):
    """The keys of basin.toml. None leaves it to the files."""

    sheet: Label | None = None
    station: Label | None = None
    year: int | None = Field(default=None, ge=1700, le=2200)
    dates: Literal["day_first", "month_first"] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Encoding | None = None
    zone: ShortText | None = None
    missing: list[float] | None = Field(default=None, max_length=20)
    no_rain: Literal["zero", "blank", "no_row"] | None = None
    omitted_metres: bool | None = None

    def _get_given_values(self, *excluded_names: str) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude=set(excluded_names))


class FileOptions(LayoutOptions):
    name: str = Field(max_length=200)  # one of the upload's `file_names`
    is_skipped: bool = False
    header: list[Label] | None = Field(default=None, min_length=2, max_length=200)  # for a file that has none
    columns: list[ColumnMapping] = Field(default=[], max_length=200)
    shares_columns: bool = False  # whether `columns` apply to every file

    def build_columns(self) -> dict[str, str]:
        return {column.header: column.format_header() for column in self.columns}

    def build_settings(self) -> dict[str, Any]:
        """Return the settings of this file's entry in `files`, other than `columns`."""
        return self._get_given_values("name", "is_skipped", "columns", "shares_columns")


class ReadingOptions(LayoutOptions):
    """They apply to all files, and replace those of an uploaded basin.toml."""

    area_km2: float | None = Field(default=None, gt=0, le=MAX_AREA_KM2)
    step: ShortText | None = None
    day_starts_h: float | None = Field(default=None, ge=0, lt=24)
    daily_stamp: Literal["start", "end"] | None = None
    stamps: dict[SeriesKind, Literal["instant", "start", "end"]] | None = None
    two_values: DuplicatePolicy | None = None
    rain_shift_h: float | None = Field(default=None, ge=-72, le=72)
    latitude: float | None = Field(default=None, ge=-90, le=90)
    pet_mm_by_month: list[Annotated[float, Field(ge=0, le=600)]] | None = Field(
        default=None, min_length=12, max_length=12
    )
    files: list[FileOptions] = Field(default=[], max_length=MAX_FILE_COUNT)

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        self.build_config()
        for file in self.files:
            validate_model(BasinConfig, file.build_settings(), file.name)
        return self

    def build_config(self) -> BasinConfig:
        """Return the top-level settings that were given."""
        return validate_model(BasinConfig, self._get_given_values("files"), Message("building.reading_options"))

    def get_file_options(self, name: str) -> FileOptions:
        return next((file for file in self.files if file.name == name), None) or FileOptions(name=name)
