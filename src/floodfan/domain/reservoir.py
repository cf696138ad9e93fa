"""The schema of reservoir.toml: a reservoir's curve, outlets, limits and operating rules.

The field names are the documented keys of that file. Every table is linear between its rows, and continues the slope of
its first and last segment beyond them.
"""

import math
import re
import unicodedata
from datetime import date
from itertools import combinations
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, field_validator, model_validator

from floodfan.domain.release_limits import PlanningSettings
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import StrictModel

MAX_POINT_COUNT = 100_000
CALENDAR_DAYS = pd.date_range("2000-01-01", "2000-12-31")  # a leap year has every month and day

PoolLimit = Literal["dead", "flood_limit", "normal", "design", "check", "crest"]
POOL_LIMITS: tuple[PoolLimit, ...] = get_args(PoolLimit)
_LIMITS_BY_PATTERN = {
    "死": "dead",
    "汛限|防洪限制|汛期限制": "flood_limit",
    "正常(蓄|高)?|兴利": "normal",
    "设计洪?": "design",
    "校核洪?": "check",
    "坝顶": "crest",
}
# Each of these must ascend. A crest may be below the check level, and the flood limit above the normal level.
_LIMIT_ORDERS = (
    ("dead", "flood_limit", "design", "check"),
    ("dead", "normal", "check"),
    ("dead", "flood_limit", "crest"),
)

# Bounds that every reservoir is within. The highest dam has 305 m, and Lake Victoria has 6.9e10 m².
_LEVEL_RANGE_M = -450, 5500
_MAX_HEIGHT_M = 350
_AREA_RANGE_M2 = 100, 1e11
_MIN_WIDTH_TO_HEIGHT_RATIO = 1.5  # the width is the square root of the mean surface area
_MIN_STORAGE_M3 = 1000
_MIN_DRAIN_TIME_S = 30
# Rounding repeats a storage over a small height, or near the bottom.
_MAX_ROUNDED_HEIGHT_M = 0.1
_MAX_ROUNDED_STORAGE_FRACTION = 0.001
_LEVEL_MARGIN_FRACTION = 0.5  # of the curve's height, by which a stated level may be beyond the curve
_CAPACITY_TOLERANCE_FRACTION = 0.05  # of the highest capacity, by which the spillway's flow may exceed the capacity
_WEIR_POINT_COUNT = 65  # spaced quadratically, so that the error of interpolation is 1/16,000 of the highest head
_MIN_WEIR_HEAD_M = 2
_MONTH_DAY = re.compile(r"(\d\d?)[-/.月] ?(\d\d?)日?|(\d\d)(\d\d)")


def _parse_month_day(text: Any) -> Any:
    match = _MONTH_DAY.fullmatch(unicodedata.normalize("NFKC", text).strip()) if isinstance(text, str) else None
    try:
        return f"{date(2000, *(int(part) for part in (match.groups() if match else (0, 0)) if part is not None)):%m-%d}"
    except ValueError:
        raise InputError(Message("reservoirs.month_day_invalid")) from None


def translate_limit(name: Any) -> Any:
    """Return the English name of the limit with the Chinese `name`, or else `name`."""
    patterns = _LIMITS_BY_PATTERN.items()
    return next((limit for stem, limit in patterns if re.fullmatch(f"({stem})(水位|高程|库容)?", str(name))), name)


MonthDay = Annotated[str, BeforeValidator(_parse_month_day)]
NonNegative = Annotated[float, Field(ge=0)]
Points = Annotated[list[float], Field(min_length=2, max_length=MAX_POINT_COUNT)]


class StorageCurve(StrictModel):
    """The storage at each level, and optionally the flow of all outlets when they are fully open."""

    level_m: Points
    """The pool levels."""
    storage_m3: Points
    """The storage at each level."""
    max_release_m3s: Points | None = None
    """The flow of all outlets at each level, when they are fully open."""

    @model_validator(mode="after")
    def _validate_points(self) -> Self:
        level_m = np.array(self.level_m)
        storage_m3 = np.array(self.storage_m3)
        if level_m.max() > _LEVEL_RANGE_M[1] and _find_unit_problem(storage_m3, level_m) is None:
            raise InputError(Message("reservoirs.columns_swapped"))
        _validate_table("level_m", self.level_m, "storage_m3", self.storage_m3)
        if self.max_release_m3s:
            _validate_table("level_m", self.level_m, "max_release_m3s", self.max_release_m3s)
        run_heights_m = level_m - level_m[storage_m3.searchsorted(storage_m3)]
        is_flat = (run_heights_m > _MAX_ROUNDED_HEIGHT_M) & (
            storage_m3 > _MAX_ROUNDED_STORAGE_FRACTION * storage_m3[-1]
        )
        if is_flat.any() or storage_m3[0] == storage_m3[-1]:
            raise InputError(Message("reservoirs.storage_constant", level_m=level_m[is_flat.argmax()]))
        if problem := _find_unit_problem(level_m, storage_m3):
            raise InputError(problem)
        return self

    def list_distinct_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return levels and storages that both increase strictly. A repeated storage keeps its highest level."""
        storage_m3 = np.array(self.storage_m3)
        is_last = np.append(np.diff(storage_m3) > 0, True)
        return np.array(self.level_m)[is_last], storage_m3[is_last]


class Outlet(StrictModel):
    """A flow as a function of the pool: a constant, a table by level or by storage, or a weir.

    A weir passes `coefficient` × `width_m` × (level − `crest_m`)^1.5, with the coefficient in m^0.5/s.
    """

    constant_m3s: NonNegative | None = None
    """A constant flow. A plain number in place of the table means the same."""
    level_m: Points | None = None
    """The levels of a table."""
    storage_m3: Points | None = None
    """The storages of a table, in place of `level_m`."""
    release_m3s: Points | None = None
    """The flow at each level or storage."""
    crest_m: float | None = None
    """The crest level of a weir, whose flow is `coefficient` × `width_m` × (level − `crest_m`)^1.5."""
    width_m: float | None = Field(default=None, gt=0, le=10_000)
    """The weir's width."""
    coefficient: float | None = None
    """In m^0.5/s, which is 4.43 times the m of Q = m·B·√(2g)·H^1.5."""

    @model_validator(mode="before")
    @classmethod
    def _coerce_constant(cls, value: Any) -> Any:
        return {"constant_m3s": value} if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        forms = {"constant_m3s"}, {"level_m", "release_m3s"}, {"storage_m3", "release_m3s"}
        if {name for name, value in self if value is not None} not in (*forms, {"crest_m", "width_m", "coefficient"}):
            raise InputError(Message("reservoirs.outlet_invalid"))
        if self.release_m3s:
            argument_name = "level_m" if self.level_m else "storage_m3"
            _validate_table(argument_name, getattr(self, argument_name), "release_m3s", self.release_m3s)
        # Below 1 is the dimensionless coefficient, and above 2.5 the one in feet.
        if self.coefficient is not None and not 1 <= self.coefficient <= 2.5:
            raise InputError(Message("reservoirs.weir_coefficient_invalid", coefficient=self.coefficient))
        return self

    @property
    def is_by_level(self) -> bool:
        return self.level_m is not None or self.crest_m is not None

    def list_points(self, top_m: float) -> tuple[np.ndarray, np.ndarray]:
        """Return levels, or else storages, and the flows at them. A weir is tabulated well above `top_m`."""
        if self.crest_m is not None and self.width_m and self.coefficient:
            head_m = max(2 * (top_m - self.crest_m), _MIN_WEIR_HEAD_M) * np.linspace(0, 1, _WEIR_POINT_COUNT) ** 2
            return self.crest_m + head_m, self.coefficient * self.width_m * head_m**1.5
        if not self.release_m3s:
            return np.array([0.0, 1.0]), np.full(2, self.constant_m3s)
        arguments = np.array(self.level_m or self.storage_m3)
        flow_m3s = np.array(self.release_m3s)
        if 0 < flow_m3s[0] < flow_m3s[1]:  # the point at which the extrapolated flow ends
            zero = arguments[0] - flow_m3s[0] * (arguments[1] - arguments[0]) / (flow_m3s[1] - flow_m3s[0])
            return np.append(zero, arguments), np.append(0, flow_m3s)
        return arguments, flow_m3s


class _DateRange(StrictModel):
    """The days from `start` to `end`, both included, which may wrap the year. Without them, the whole year."""

    start: MonthDay | None = None
    """The first day, such as `"06-01"`."""
    end: MonthDay | None = None
    """The last day, which is included. The period may span New Year."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if (self.start is None) != (self.end is None):
            raise InputError(Message("reservoirs.season_incomplete"))
        return self

    def build_day_mask(self) -> np.ndarray:
        """Return a mask of `CALENDAR_DAYS`."""
        if self.start is None or self.end is None:
            return np.ones(len(CALENDAR_DAYS), bool)
        first, last = find_calendar_days(np.array([f"2000-{self.start}", f"2000-{self.end}"], "M8[D]"))
        days = np.arange(len(CALENDAR_DAYS))
        return (days - first) % len(days) <= (last - first) % len(days)


class Season(_DateRange):
    """The flood limit during a part of the year, as a level or as a storage."""

    flood_limit_m: float | None = None
    """The flood-limit level in that period."""
    flood_limit_m3: NonNegative | None = None
    """The same limit as a storage, in place of `flood_limit_m`."""

    @model_validator(mode="after")
    def _validate_limit(self) -> Self:
        if self.start is None or (self.flood_limit_m is None) == (self.flood_limit_m3 is None):
            raise InputError(Message("reservoirs.season_invalid"))
        return self


class OperatingRule(_DateRange):
    """The target release from a limit, level or storage up to the next rule's. Without one, from an empty pool."""

    above: Annotated[PoolLimit, BeforeValidator(translate_limit)] | None = None
    """The limit from which the rule applies. On a day with no flood limit, `"flood_limit"` means the normal level."""
    above_m: float | None = None
    """That threshold as a level."""
    above_m3: NonNegative | None = None
    """That threshold as a storage. A rule with no threshold applies from the empty pool."""
    release_m3s: NonNegative | Literal["free"]
    """The target release, up to the next rule's threshold."""

    @field_validator("release_m3s", mode="before")
    @classmethod
    def _validate_release(cls, release: Any) -> Any:
        if isinstance(release, str) and release.lower() not in ("free", "敞泄"):
            raise InputError(Message("reservoirs.rule_release_invalid"))
        return "free" if isinstance(release, str) else release

    @model_validator(mode="after")
    def _validate_threshold(self) -> Self:
        if sum(value is not None for value in (self.above, self.above_m, self.above_m3)) > 1:
            raise InputError(Message("reservoirs.rule_threshold_invalid"))
        return self


class ReservoirConfig(StrictModel):
    """The whole of reservoir.toml. docs/reference/configuration.md lists its keys."""

    name: Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, int) else name)]
    """The reservoir's name in reports."""
    curve: StorageCurve | None = None
    """The level-storage curve, or the path of a table with those columns. Without it, results have no levels."""
    levels_m: dict[PoolLimit, float] = Field(default={})
    """The limits of the pool. In quotes, the keys may also be
    死水位, 汛限水位, 正常蓄水位, 设计洪水位, 校核洪水位 and 坝顶高程.
    """
    storages_m3: dict[PoolLimit, NonNegative] = Field(default={})
    """The same limits, as storages."""
    seasons: list[Season] = Field(default=[], max_length=366)
    """Seasonal flood limits. Other days have the `flood_limit` of `levels_m`, if any."""
    capacity: Outlet | None = None
    """The flow of all outlets, the spillway included, if the curve has no `max_release_m3s`."""
    gated_capacity: Outlet | None = None
    """In place of `capacity`, the flow of the outlets that can be closed. The spillway's flow is added to it."""
    spillway: Outlet | None = None
    """The ungated flow, which no plan can hold back. If no capacity is given, it is the only outlet."""
    min_release_m3s: NonNegative = 0
    """The lowest release of the rules. A plan below it is routed as given, with a caution."""
    rules: list[OperatingRule] = Field(default=[], max_length=500)
    """The operating rules. One with dates overrides a rule for the whole year at the same threshold."""
    planning: PlanningSettings | None = Field(default=None, exclude_if=lambda planning: planning is None)
    """The limits of a recommended release plan. Each option of `route` overrides its key."""

    @field_validator("levels_m", "storages_m3", mode="before")
    @classmethod
    def _translate_limit_names(cls, limits: Any) -> Any:
        if not isinstance(limits, dict):
            return limits
        translated = {translate_limit(name): value for name, value in limits.items()}
        if len(translated) < len(limits) or not set(translated) <= set(POOL_LIMITS):
            raise InputError(Message("reservoirs.limit_names_invalid", names=POOL_LIMITS))
        return translated

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        self._validate_levels()
        self._validate_limits()
        self._validate_outlets()
        self._validate_rules()
        return self

    # Level and storage

    def level_to_storage(self, level_m: ArrayLike) -> np.ndarray:
        """Return the storage in m³, which is at least 0, for `level_m` of any shape. It requires a curve."""
        if self.curve is None:
            raise InputError(Message("reservoirs.curve_required", name=self.name))
        return np.maximum(_extrapolate(level_m, *self.curve.list_distinct_points()), 0)

    def storage_to_level(self, storage_m3: ArrayLike) -> np.ndarray:
        """Return the level in m for `storage_m3` of any shape. Without a curve, every level is NaN."""
        if self.curve is None:
            return np.full(np.shape(storage_m3), np.nan)
        return _extrapolate(storage_m3, *reversed(self.curve.list_distinct_points()))

    @property
    def size_m3(self) -> float:
        """The top of the curve, or else the highest storage of any limit or table; 0 if there is none."""
        if self.curve:
            return self.curve.storage_m3[-1]
        limits_m3 = (storage_m3 for name, storage_m3 in self.storages_m3.items() if name != "dead")
        seasons_m3 = (season.flood_limit_m3 or 0 for season in self.seasons)
        return float(max([self.list_breakpoints_m3()[-1], *limits_m3, *seasons_m3]))

    def get_tabulated_range_m3(self) -> tuple[float, float]:
        """Return the storages between which neither the curve nor an outlet's table is extrapolated."""
        low_m3, high_m3 = (self.curve.storage_m3[0], self.curve.storage_m3[-1]) if self.curve else (0, math.inf)
        for outlet in self._list_outlets():
            if outlet.release_m3s:
                storage_m3 = self.level_to_storage(outlet.level_m) if outlet.level_m else np.array(outlet.storage_m3)
                low_m3 = max(low_m3, storage_m3[0] if outlet.release_m3s[0] else 0)
                high_m3 = min(high_m3, storage_m3[-1])
        return float(low_m3), float(high_m3)

    def validate_level(self, level_m: float, setting: Message | str) -> None:
        """Raise InputError if `level_m`, the value of `setting`, is so far from the curve that it has another datum."""
        if self.curve is None:
            raise InputError(Message("reservoirs.level_without_curve", setting=setting))
        low_m, high_m = self.curve.level_m[0], self.curve.level_m[-1]
        margin_m = _LEVEL_MARGIN_FRACTION * (high_m - low_m)
        # A curve that starts above an empty pool may lack the whole range of the dead storage.
        empty_m = low_m if self.curve.storage_m3[0] == 0 else float(self.storage_to_level(0))
        if not 2 * empty_m - low_m - margin_m <= level_m <= high_m + margin_m:
            raise InputError(
                Message("reservoirs.level_off_curve", setting=setting, level_m=level_m, low_m=low_m, high_m=high_m)
            )

    # Limits

    @property
    def limits_m3(self) -> dict[PoolLimit, float]:
        """The storage at each limit of `levels_m` and `storages_m3`, without the seasons."""
        limits = self.storages_m3 | {name: float(self.level_to_storage(level)) for name, level in self.levels_m.items()}
        return {name: limits[name] for name in POOL_LIMITS if name in limits}

    def compute_limit_m3(self, limit: PoolLimit, times: ArrayLike) -> np.ndarray:
        """Return the storage at `limit` at each of `times`, of any shape, with NaN where the reservoir has none."""
        storage_m3 = np.full(len(CALENDAR_DAYS), self.limits_m3.get(limit, np.nan))
        for season in self.seasons if limit == "flood_limit" else ():
            storage_m3[season.build_day_mask()] = self._resolve_storage(season.flood_limit_m, season.flood_limit_m3)
        return storage_m3[find_calendar_days(times)]

    def compute_rule_thresholds_m3(self) -> np.ndarray:
        """Return the storage from which each rule applies, as (day of `CALENDAR_DAYS`, rule); inf if it does not.

        On a day with no flood limit, the normal level replaces it.
        """
        thresholds_m3 = np.full((len(CALENDAR_DAYS), len(self.rules)), np.inf)
        for index, rule in enumerate(self.rules):
            storage_m3: np.ndarray | float = self._resolve_storage(rule.above_m, rule.above_m3)
            if rule.above:
                storage_m3 = self.compute_limit_m3(rule.above, CALENDAR_DAYS)
            if rule.above == "flood_limit":
                storage_m3 = np.where(np.isnan(storage_m3), self.limits_m3.get("normal", np.nan), storage_m3)
            thresholds_m3[:, index] = np.where(rule.build_day_mask(), storage_m3, np.inf)
        return thresholds_m3

    # Outlets

    @property
    def has_capacity(self) -> bool:
        """Whether the flow of the fully open outlets is known. With only a spillway, it is the spillway's."""
        return bool(self._list_outlets())

    def compute_spill_m3s(self, storage_m3: ArrayLike) -> np.ndarray:
        """Return the flow of the ungated spillway, which is the least possible release, for any shape of storages."""
        return self._compute_flow_m3s(self.spillway, storage_m3)

    def compute_capacity_m3s(self, storage_m3: ArrayLike) -> np.ndarray:
        """Return the flow of all outlets when fully open, for any shape of storages. It is inf if it is unknown."""
        if not self.has_capacity:
            return np.full(np.shape(storage_m3), np.inf)
        spill_m3s = self.compute_spill_m3s(storage_m3)
        if total := self._get_total_capacity():
            return np.maximum(self._compute_flow_m3s(total, storage_m3), spill_m3s)
        return self._compute_flow_m3s(self.gated_capacity, storage_m3) + spill_m3s

    def list_breakpoints_m3(self) -> np.ndarray:
        """Return ascending storages from 0, between and above which the spill and the capacity are linear."""
        breakpoints = [np.zeros(1)]
        for outlet in self._list_outlets():
            arguments, _ = self._list_points(outlet)
            if outlet.is_by_level and self.curve:
                breakpoints += [self.level_to_storage(arguments), np.array(self.curve.storage_m3)]
            elif outlet.storage_m3:
                breakpoints.append(np.maximum(arguments, 0))
        return np.unique(np.concatenate(breakpoints))

    def _get_total_capacity(self) -> Outlet | None:
        if self.curve and self.curve.max_release_m3s:
            return Outlet.model_construct(level_m=self.curve.level_m, release_m3s=self.curve.max_release_m3s)
        return self.capacity

    def _list_outlets(self) -> list[Outlet]:
        return [outlet for outlet in (self._get_total_capacity(), self.gated_capacity, self.spillway) if outlet]

    def _list_points(self, outlet: Outlet) -> tuple[np.ndarray, np.ndarray]:
        return outlet.list_points(self.curve.level_m[-1] if self.curve else math.nan)

    def _compute_flow_m3s(self, outlet: Outlet | None, storage_m3: ArrayLike) -> np.ndarray:
        if outlet is None:
            return np.zeros(np.shape(storage_m3))
        arguments = self.storage_to_level(storage_m3) if outlet.is_by_level else storage_m3
        return np.maximum(_extrapolate(arguments, *self._list_points(outlet)), 0)

    def _resolve_storage(self, level_m: float | None, storage_m3: float | None) -> float:
        return (storage_m3 or 0.0) if level_m is None else float(self.level_to_storage(level_m))

    # Validation

    def _validate_levels(self) -> None:
        levels_m: list[tuple[str, float | None]] = [
            *((f"levels_m.{name}", level_m) for name, level_m in self.levels_m.items()),
            *(("seasons.flood_limit_m", season.flood_limit_m) for season in self.seasons),
            *(("rules.above_m", rule.above_m) for rule in self.rules),
        ]
        for name in ("capacity", "gated_capacity", "spillway"):
            if outlet := getattr(self, name):
                levels_m.append((f"{name}.crest_m", outlet.crest_m))
                levels_m.append((f"{name}.level_m", outlet.level_m and float(np.median(outlet.level_m))))
        for setting, level_m in levels_m:
            if level_m is not None:
                self.validate_level(level_m, setting)

    def _validate_limits(self) -> None:
        if names := [name for name in self.levels_m if name in self.storages_m3]:
            raise InputError(Message("reservoirs.limit_repeated", name=names[0]))
        storages_m3 = [value for name, value in self.storages_m3.items() if name != "dead"]
        storages_m3 += [season.flood_limit_m3 for season in self.seasons if season.flood_limit_m3 is not None]
        # A limit far below the top of the curve is in 10⁴ m³ or in acre-feet.
        top_m3 = self.curve.storage_m3[-1] if self.curve else math.nan
        for storage_m3 in storages_m3:
            if storage_m3 < _MIN_STORAGE_M3 or storage_m3 < top_m3 / 1000 or storage_m3 > 3 * top_m3:
                raise InputError(Message("reservoirs.limit_storage_implausible", storage_m3=storage_m3))
        if np.sum([season.build_day_mask() for season in self.seasons], axis=0).max() > 1:
            raise InputError(Message("reservoirs.seasons_overlap"))
        limits_m3: dict[str, np.ndarray] = {name: self.compute_limit_m3(name, CALENDAR_DAYS) for name in POOL_LIMITS}
        for lower, upper in (pair for order in _LIMIT_ORDERS for pair in combinations(order, 2)):
            if (limits_m3[lower] > limits_m3[upper]).any():
                raise InputError(Message("reservoirs.limits_out_of_order", lower=lower, upper=upper))

    def _validate_outlets(self) -> None:
        if sum(map(bool, (self.curve and self.curve.max_release_m3s, self.capacity, self.gated_capacity))) > 1:
            raise InputError(Message("reservoirs.capacity_repeated"))
        breakpoints_m3 = self.list_breakpoints_m3()
        top_m3 = self.size_m3
        if not self.has_capacity or not top_m3:
            return
        top_m3s = float(self.compute_capacity_m3s(top_m3))
        if top_m3 < _MIN_DRAIN_TIME_S * top_m3s:
            raise InputError(
                Message("reservoirs.drain_too_fast", storage_m3=top_m3, flow_m3s=top_m3s, seconds=top_m3 / top_m3s)
            )
        if total := self._get_total_capacity():
            storage_m3 = np.append(breakpoints_m3[breakpoints_m3 < top_m3], top_m3)
            excess_m3s = self.compute_spill_m3s(storage_m3) - self._compute_flow_m3s(total, storage_m3)
            if excess_m3s.max() > _CAPACITY_TOLERANCE_FRACTION * top_m3s:
                raise InputError(Message("reservoirs.spill_above_capacity", excess_m3s=excess_m3s.max()))

    def _validate_rules(self) -> None:
        for rule, thresholds_m3 in zip(self.rules, self.compute_rule_thresholds_m3().T, strict=True):
            if np.isnan(thresholds_m3).any():
                raise InputError(Message("reservoirs.rule_limit_missing", name=rule.above))
            if rule.release_m3s == "free" and not self.has_capacity:
                raise InputError(Message("reservoirs.capacity_required", name=self.name))


def find_calendar_days(times: ArrayLike) -> np.ndarray:
    """Return the index in `CALENDAR_DAYS` of the month and day of each of `times`, which have no zone."""
    days = np.asarray(times, "M8[D]")
    months = days.astype("M8[M]")
    first_days = (np.datetime64("2000-01") + months.astype(int) % 12).astype("M8[D]")
    return (first_days - np.datetime64("2000-01-01") + (days - months)).astype(int)


def _extrapolate(arguments: ArrayLike, point_arguments: np.ndarray, point_values: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the points, and continue the first and the last segment beyond them."""
    arguments = np.asarray(arguments, float)
    values = np.interp(arguments, point_arguments, point_values)
    is_beyond = (arguments < point_arguments[0]) | (arguments > point_arguments[-1])
    if not is_beyond.any():
        return np.asarray(values)
    slopes = np.diff(point_values) / np.diff(point_arguments)
    excess = arguments - arguments.clip(point_arguments[0], point_arguments[-1])
    return np.asarray(values + excess * np.where(excess > 0, slopes[-1], slopes[0]))


def _validate_table(argument_name: str, arguments: list[float], name: str, values: list[float]) -> None:
    """Raise InputError unless `arguments` increase, and `values` are not negative and never decrease."""
    if len(arguments) != len(values):
        raise InputError(Message("reservoirs.lengths_differ", first=argument_name, second=name))
    if (is_invalid := np.diff(arguments) <= 0).any():
        value = arguments[is_invalid.argmax() + 1]
        raise InputError(Message("reservoirs.argument_not_increasing", name=argument_name, value=value))
    if (is_invalid := np.diff(values) < 0).any():
        index = is_invalid.argmax()
        raise InputError(
            Message(
                "reservoirs.not_monotone",
                name=name,
                argument_name=argument_name,
                argument=arguments[index + 1],
                previous=values[index],
                value=values[index + 1],
            )
        )
    if values[0] < 0:
        raise InputError(Message("reservoirs.negative_value", name=name, value=values[0]))


def _find_unit_problem(level_m: np.ndarray, storage_m3: np.ndarray) -> Message | None:
    """Return why no reservoir has this curve, by its height and the mean surface area that it implies."""
    height_m = np.ptp(level_m)
    if not 0 < height_m <= _MAX_HEIGHT_M or level_m.min() < _LEVEL_RANGE_M[0] or level_m.max() > _LEVEL_RANGE_M[1]:
        return Message("reservoirs.level_unit_implausible", low_m=level_m.min(), high_m=level_m.max())
    area_m2 = np.ptp(storage_m3) / height_m
    if not max(_AREA_RANGE_M2[0], (_MIN_WIDTH_TO_HEIGHT_RATIO * height_m) ** 2) <= area_m2 <= _AREA_RANGE_M2[1]:
        return Message("reservoirs.storage_unit_implausible", area_m2=area_m2, height_m=height_m)
    return None
