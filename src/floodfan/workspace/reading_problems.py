"""A reader's messages in the words of a page, and the field of the page that resolves each."""

from collections.abc import Iterator
from typing import Any

from floodfan.utils.messages import Message, has_translation

# By the name of a message's code, without its domain. "columns" and "header" are fields of one file.
_NAMES_BY_FIELD = {
    "area_km2": "area_missing depth_requires_area flow_too_large runoff_ratio_invalid local_runoff_ratio_invalid",
    "columns": "unit_unknown volume_duration_unknown unit_unsupported time_columns_conflict date_column_missing "
    "mapping_invalid columns_conflict rain_periods_differ parameters_unknown variable_unnamed variable_ambiguous "
    "remedy_map_column remedy_rain_column flow_may_be_unread mapped_column_missing",
    "daily_stamp": "ambiguous_daily_stamp",
    "dates": "date_order_ambiguous",
    "decimal": "decimal_mark_ambiguous",
    "encoding": "unit_garbled header_garbled not_text",
    "header": "header_setting_unmatched",
    "latitude": "remedy_evaporation",
    "missing": "negative_value total_too_large",
    "no_rain": "dry_steps_omitted",
    "omitted_metres": "first_level_abbreviated omitted_metres_ambiguous",
    "sheet": "sheet_missing",
    "stamps": "stamp_ambiguous dated_readings_ambiguous dated_readings_refused",
    "station": "station_required",
    "two_values": "conflicting_values",
    "year": "grid_spans_years grid_year_unknown date_without_year year_unknown",
    "zone": "time_zone_missing",
}
_FIELDS = {name: field for field, names in _NAMES_BY_FIELD.items() for name in names.split()}


def reword_for_page(value: Any, *, has_fields: bool) -> Any:
    """Return a message whose remedies refer to the page's fields, if it `has_fields`, in place of basin.toml."""
    if isinstance(value, tuple):
        return tuple(reword_for_page(item, has_fields=has_fields) for item in value)
    if not isinstance(value, Message):
        return value
    if value.code == "formats.file_unreadable" and "utils.os_enoent" in _list_codes(value):
        return Message("building.file_missing", path=value.parameters["path"])
    code = f"building.cause_{_get_name(value)}"
    parameters = {name: reword_for_page(item, has_fields=has_fields) for name, item in value.parameters.items()}
    return Message(code if has_fields and has_translation(code) else value.code, **parameters)


def find_field(message: Message) -> str | None:
    """Return the field that resolves `message`. Of nested causes, the innermost is the most specific."""
    fields = [_FIELDS[name] for part in _walk_messages(message) if (name := _get_name(part)) in _FIELDS]
    return fields[-1] if fields else None


def list_parameter_values(message: Message, *names: str) -> list[Any]:
    """Return the values of the parameters `names` in `message` and its nested messages, with sequences flattened."""
    values = [part.parameters[name] for part in _walk_messages(message) for name in names if name in part.parameters]
    return [item for value in values for item in (value if isinstance(value, tuple) else [value])]


def _get_name(message: Message) -> str:
    return message.code.partition(".")[2]


def _list_codes(message: Message) -> list[str]:
    return [part.code for part in _walk_messages(message)]


def _walk_messages(value: Any) -> Iterator[Message]:
    if isinstance(value, Message):
        yield value
        value = tuple(value.parameters.values())
    if isinstance(value, tuple):
        for item in value:
            yield from _walk_messages(item)
