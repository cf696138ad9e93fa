"""workspace.toml: the settings that only the operator of the machine may change, since some name other hosts."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from floodfan.io.files import read_toml
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_time_zone
from floodfan.utils.validation import StrictModel, validate_model

SETTINGS_NAME = "workspace.toml"


def _validate_zone(zone: str) -> str:
    parse_time_zone(zone)
    return zone


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", host, re.ASCII):
        raise InputError(Message("access.invalid_allowed_host", host=host))
    return host


def _validate_network(network: str) -> str:
    try:
        return str(ipaddress.ip_network(network))
    except ValueError:
        raise InputError(Message("access.invalid_trusted_proxy", network=network)) from None


def _validate_webhook_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/?#@]+([/?].*)?", url) or not re.fullmatch(r"[!-~]+", url):
        raise InputError(Message("schedule.webhook_url_invalid"))
    return url


class WorkspaceSettings(StrictModel):
    """The whole of workspace.toml. docs/reference/configuration.md lists its keys."""

    office: str = Field(default="", max_length=100)
    """The bureau's name on pages and bulletins."""
    language: Literal["en", "zh"] | None = None
    """The language of pages until a user selects another. By default, each browser's."""
    zone: Annotated[str, AfterValidator(_validate_zone)] | None = None
    """The zone of pages, and of stations whose data state none, such as `"+08:00"`. By default, the machine's."""
    horizon_h: float | None = Field(default=None, gt=0, le=720)
    """The horizon of every forecast. By default 48, or 5 steps if that is longer."""
    is_demo: bool = False
    """Labels every page and bulletin as synthetic."""

    # Cycles and alerts
    poll_minutes: float = Field(default=5, ge=0.1, le=1440)
    """The interval between polls, and between retries."""
    poll_timeout_s: float = Field(default=120, gt=0, le=3600)
    """The timeout for reading one station's source."""
    cycle_timeout_s: float = Field(default=600, gt=0, le=86_400)
    """The timeout of a cycle, plus 5 s for each further station of a system. On a cluster, of up to 100 basins."""
    worker_count: int | None = Field(default=None, ge=1, le=32)
    """The number of processes that run cycles. By default one less than the cores, from 1 to 8."""
    scheduler: str | None = Field(default=None, min_length=1)
    """The address of a Dask scheduler on which cycles run, such as `"tcp://HOST:8786"`."""
    webhook_url: Annotated[str, AfterValidator(_validate_webhook_url)] | None = Field(default=None, repr=False)
    """The URL to which alerts are posted."""
    webhook_format: Literal["json", "wecom", "dingtalk"] | None = None
    """The format of those posts. By default it follows from the URL's host."""

    # Access
    allowed_hosts: list[Annotated[str, AfterValidator(_validate_host)]] = Field(default_factory=list)
    """Further host names under which the server answers."""
    trusted_proxies: list[Annotated[str, AfterValidator(_validate_network)]] = Field(default_factory=list)
    """The addresses or networks whose `X-Forwarded-*` headers are trusted."""


def read_workspace_settings(directory: Path) -> WorkspaceSettings:
    path = directory / SETTINGS_NAME
    return validate_model(WorkspaceSettings, read_toml(path) if path.is_file() else {}, str(path), secret="webhook_url")
