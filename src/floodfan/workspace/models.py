"""The base class, the field types and the errors that all of a workspace's data share."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StringConstraints

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, get_language, using_language

MAX_REASON_LENGTH = 500

_STATION_TIME_PATTERN = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?$"

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=60, pattern=r"^\P{C}+$")]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_REASON_LENGTH)]


def _describe_station_times(schema: dict[str, Any]) -> None:
    """A time is on a station's clock unless its name ends in _utc. It has no offset, which date-time would require."""
    pending = [value for name, value in schema.get("properties", {}).items() if not name.endswith("_utc")]
    while pending:
        node = pending.pop()
        if node.get("format") == "date-time":
            del node["format"]
            node["pattern"] = _STATION_TIME_PATTERN
        pending += [*node.get("anyOf", ()), *filter(None, [node.get("items")])]


class Model(BaseModel):
    """Field names are keys of the HTTP API and, where a model is stored, of the workspace's format."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=_describe_station_times
    )


class Justification(Model):
    reason: Reason


class LocalizedText(Model):
    """A message in each language. It is stored as text, so that it reads the same after the catalogues change."""

    en: str
    zh: str

    @classmethod
    def render(cls, message: Message | str) -> Self:
        with using_language("en"):
            en = str(message)
        with using_language("zh"):
            zh = str(message)
        return cls(en=en, zh=zh)

    def __str__(self) -> str:
        return str(getattr(self, get_language()))


class NotFoundError(InputError):
    """An identifier names nothing in the workspace."""


class ConflictError(InputError):
    """The request was made for a state that has changed since, or that does not allow it."""


class PermissionDeniedError(InputError):
    """The person who makes the request may not do so."""
