"""Values and phrases that summaries, figures, pages and workbooks share."""

import math
from collections.abc import Iterable, Sequence
from datetime import date
from functools import reduce
from unicodedata import east_asian_width

from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.timeline import Timeline
from floodfan.utils.formatting import MISSING_VALUE, format_flow
from floodfan.utils.messages import Message, has_translation

STAGE_COLORS = {"near_warning": "blue", "warning": "yellow", "guaranteed": "orange", "record": "red"}

_MINUS_SIGN = "−"
_MAX_DECIMAL_COUNT = 9
_DEFAULT_DECIMAL_COUNT = 4


def format_signed_percent(fraction: float) -> str:
    if math.isnan(fraction):
        return MISSING_VALUE
    text = f"{fraction:+.0%}"
    return "0%" if text[1:] == "0%" else text.replace("-", _MINUS_SIGN)


def format_decimal(value: float, decimal_count: int = 2) -> str:
    return MISSING_VALUE if math.isnan(value) else f"{value:z.{decimal_count}f}".replace("-", _MINUS_SIGN)


def format_to_resolution(value: float, spread: float) -> str:
    """Return `value` with enough decimals to resolve a tenth of `spread`."""
    if not spread > 0:
        return format_decimal(value, _DEFAULT_DECIMAL_COUNT)
    return format_decimal(value, min(max(1 - math.floor(math.log10(spread)), 0), _MAX_DECIMAL_COUNT))


def join_messages(code: str, messages: Iterable[Message]) -> Message:
    """Join `messages` from the left by the message `code`, which has the parameters `first` and `second`."""
    return reduce(lambda first, second: Message(code, first=first, second=second), messages)


def join_sentences(*sentences: Message | None) -> Message:
    """Return the `sentences` that are not None as one message. At least one is required."""
    return join_messages("reports.sentence_pair", filter(None, sentences))


def contains_code(message: Message, code: str) -> bool:
    """Return whether `message`, or one that is nested in its parameters, has `code`."""
    nested = (value for value in message.parameters.values() if isinstance(value, Message))
    return message.code == code or any(contains_code(value, code) for value in nested)


def describe_list(items: Sequence[Message | str], max_count: int, *, are_clauses: bool = False) -> Message:
    """Return the first `max_count` of `items`, and the number of the rest."""
    shown = Message("reports.clauses" if are_clauses else "reports.list", items=items[:max_count])
    if len(items) <= max_count:
        return shown
    return Message("reports.truncated_list", items=shown, omitted_count=len(items) - max_count)


def describe_range(low: Message | date | str, high: Message | date | str) -> Message:
    """Return the range from `low` to `high`, or one value if they are equal."""
    return Message("reports.value", value=low) if low == high else Message("reports.range", low=low, high=high)


def describe_flow_range(low_m3s: float, high_m3s: float) -> Message:
    return describe_range(format_flow(low_m3s), format_flow(high_m3s))


def describe_duration(hours: float) -> Message:
    return Message("reports.duration", hours=hours)


def describe_probability(probability: float) -> Message:
    return Message("reports.probability", probability=probability)


def describe_short_time(time: date) -> Message:
    return Message("reports.short_time", time=time)


def describe_future_rain(rain_kind: str) -> Message:
    """Return whether a hindcast knew the future rain."""
    return Message("reports.known") if rain_kind == "observed" else Message("reports.unknown")


def describe_grade(grade: str) -> Message:
    """Return the name of `grade`: A, B, C or none."""
    return Message(f"reports.grade_{grade.lower()}")


def describe_stage(stage: str, *, by_level: bool) -> Message:
    """Return the name of the level or the flow that defines the warning `stage`."""
    return Message(f"reports.stage_level_{stage}" if by_level else f"reports.stage_flow_{stage}")


def describe_stage_color(stage: str) -> Message:
    return Message(f"reports.color_{STAGE_COLORS[stage]}")


def translate_identifier(prefix: str, identifier: str) -> str:
    """Return the text of the code `prefix + identifier`, or `identifier` if the catalogue has no such entry."""
    return str(Message(prefix + identifier)) if has_translation(prefix + identifier) else identifier


def translate_value(value: str) -> str:
    """Return an enumerated cell value, such as `calibration`, in the caller's language. Other text is unchanged."""
    return translate_identifier("labels.value_", value)


def count_display_columns(text: str) -> int:
    """Return the width of `text` in a terminal or a sheet, where a Chinese character takes two columns."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def get_basin_name(fitted: Timeline, later: Timeline) -> str:
    """Return the name that the `later` observations state, if it is new, and else that of the `fitted` record.

    A data file's stem states no name. Later observations inherit the fitted configuration, so an equal name is not new.
    """
    stated_name = later.config.name
    return stated_name if stated_name and stated_name != fitted.config.name else fitted.name


def describe_pool_state(reservoir: ReservoirConfig, storage_m3: float) -> Message:
    """Return the level at `storage_m3`, or that storage if the reservoir has no curve."""
    if reservoir.curve:
        return Message("reports.level", level_m=reservoir.storage_to_level(storage_m3))
    return Message("reservoirs.storage", millions=format_storage(storage_m3))


def format_storage(storage_m3: float) -> str:
    """Return the storage in 10⁶ m³."""
    return f"{storage_m3 / 1e6:,.{3 if storage_m3 < 1e7 else 2}f}"
