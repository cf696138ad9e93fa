"""The delivery of the outbox's alerts to the webhook. Its URL holds a key, so no message or log repeats any of it."""

import json
import logging
import threading
import urllib.request
from collections.abc import Sequence
from datetime import timedelta
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from floodfan import __version__
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, using_language
from floodfan.workspace.alerts import Alert
from floodfan.workspace.services import record_service_status
from floodfan.workspace.store import Workspace, get_utc_time

TIMEOUT_S = 10.0
MAX_BATCH_SIZE = 100
MAX_TEXT_BYTES = 2048  # WeCom's limit

_SEND_INTERVAL_S = 4  # both robots accept 20 messages a minute
_MAX_RETRY_DELAY_S = 300
_MAX_AGE = timedelta(days=3)
_MAX_LINE_LENGTH = 300
_MAX_REPLY_BYTES = 10_000
_FORMATS_BY_HOST = {"qyapi.weixin.qq.com": "wecom", "oapi.dingtalk.com": "dingtalk"}

_logger = logging.getLogger(__name__)


class _RedirectRefuser(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def run_webhook_sender(workspace: Workspace, stop_event: threading.Event) -> None:
    """Send the outbox until `stop_event` is set. The delay doubles after each failure."""
    delay_s = _SEND_INTERVAL_S
    while not stop_event.wait(delay_s):
        try:
            is_accepted = send_outbox(workspace)
        except Exception:  # of the workspace's database; `_post_json` raises only InputError
            _logger.exception("the webhook's outbox cannot be read or updated")
            is_accepted = False
        delay_s = _SEND_INTERVAL_S if is_accepted else min(2 * delay_s, _MAX_RETRY_DELAY_S)


def send_outbox(workspace: Workspace, timeout_s: float = TIMEOUT_S) -> bool:
    """Post one batch, the most urgent alerts first. Return false if it failed, in which case it stays in the outbox."""
    settings = workspace.settings
    rows = workspace.fetch_all("SELECT alerts.* FROM outbox JOIN alerts ON id = alert_id ORDER BY severity DESC, id")
    if not rows or not settings.webhook_url:
        return True
    alerts = list(map(Alert.from_row, rows))
    current_alerts = [alert for alert in alerts if get_utc_time() - alert.created_utc <= _MAX_AGE]
    finished_ids = {alert.id for alert in alerts} - {alert.id for alert in current_alerts}
    error = None
    is_robot = get_webhook_format(workspace) != "json"
    if batch := current_alerts if is_robot else current_alerts[:MAX_BATCH_SIZE]:
        try:
            with using_language(settings.language or ("zh" if is_robot else "en")):
                body = _build_robot_body(workspace, batch) if is_robot else _build_json_body(workspace, batch)
            reply = _post_json(settings.webhook_url, body, timeout_s)
            if is_robot:
                _validate_robot_reply(reply)
            finished_ids |= {alert.id for alert in batch}
        except InputError as failure:
            error = failure.message
        record_service_status(workspace, "webhook", error)
    with workspace.transaction(is_visible=False) as connection:
        connection.executemany("DELETE FROM outbox WHERE alert_id = ?", [[alert_id] for alert_id in finished_ids])
    return error is None


def get_webhook_format(workspace: Workspace) -> str:
    settings = workspace.settings
    return settings.webhook_format or _FORMATS_BY_HOST.get(urlsplit(settings.webhook_url or "").hostname or "", "json")


def _build_json_body(workspace: Workspace, alerts: Sequence[Alert]) -> dict[str, Any]:
    excluded_fields = {"acknowledged_utc", "acknowledged_by"}
    return {
        "office": workspace.settings.office,
        "is_replay": workspace.get_clock().replay_time is not None,
        "alerts": [alert.model_dump(mode="json", exclude=excluded_fields) for alert in alerts],
    }


def _build_robot_body(workspace: Workspace, alerts: Sequence[Alert]) -> dict[str, Any]:
    """Return one message for all `alerts`, which counts those that do not fit, so that a chat is not flooded."""
    clock = workspace.get_clock()
    lines = [f"floodfan {workspace.settings.office}".strip()]
    if clock.replay_time:
        lines.append(str(Message("schedule.webhook_replay")))
    for index, alert in enumerate(alerts):
        text = " ".join(str(alert.text).split())[:_MAX_LINE_LENGTH]
        line = f"{clock.to_local_time(alert.created_utc):%m-%d %H:%M} {text}"
        remainder = str(Message("schedule.webhook_more", count=len(alerts) - index))
        if len("\n".join([*lines, line, remainder]).encode()) > MAX_TEXT_BYTES:
            lines.append(remainder)
            break
        lines.append(line)
    return {"msgtype": "text", "text": {"content": "\n".join(lines)}}


def _post_json(url: str, body: dict[str, Any], timeout_s: float) -> bytes:
    headers = {"Content-Type": "application/json; charset=utf-8", "User-Agent": f"floodfan/{__version__}"}
    try:
        request = urllib.request.Request(url, json.dumps(body, ensure_ascii=False).encode(), headers)
        with urllib.request.build_opener(_RedirectRefuser).open(request, timeout=timeout_s) as response:
            return bytes(response.read(_MAX_REPLY_BYTES))
    except HTTPError as error:
        error.close()
        raise InputError(Message("schedule.webhook_status", status=error.code)) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) and isinstance(error.reason, OSError) else error
        raise InputError(Message("schedule.webhook_unreachable", cause=type(cause).__name__)) from None


def _validate_robot_reply(reply: bytes) -> None:
    """A robot refuses a message with the status 200 and an `errcode`. Its `errmsg` may repeat the key."""
    try:
        error_code = str(int(json.loads(reply)["errcode"]))
    except ValueError, LookupError, TypeError:
        error_code = "?"
    if error_code != "0":
        raise InputError(Message("schedule.webhook_refused", error_code=error_code))
