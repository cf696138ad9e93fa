"""Alerts, and their delivery to a mock webhook on loopback."""

import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from assertions import raises_input_error
from console_fixtures import SINGLE, get_station_id, set_replay_time

from floodfan.utils.messages import Message
from floodfan.workspace import alerts, audit, forecasts, overview, services, sources, stations, webhook
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.store import Workspace

SECRET = "secret_key"


@pytest.fixture
def take_alerts(workspace):
    """Return a function that returns the alerts since its last call, as a restarted server finds them."""

    def take_new_alerts():
        alerts.update_alerts(Workspace(workspace.directory))
        found = alerts.list_open_alerts(workspace, 100)
        alerts.acknowledge_alerts(workspace, "test", found.last_id)
        return found.alerts

    take_new_alerts()
    return take_new_alerts


def set_summary(workspace, color, status, issued):
    workspace.connection.execute(
        "UPDATE forecasts SET summary = json_set(summary, '$.color', ?, '$.status', ?, '$.issued', ?) "
        "WHERE station_id = ?",
        [color, status, issued.isoformat(), get_station_id(workspace, SINGLE)],
    )


@pytest.mark.parametrize(
    ("summaries", "expected"),
    [
        (["blue", "blue", "red", "yellow", "plain"], ["+blue", "+red", "-yellow", "-plain"]),
        (["doubt?", "plain", "doubt", "plain"], []),
        (["yellow", "doubt?", "yellow"], ["+yellow"]),
        (["yellow", "doubt"], ["+yellow", "-doubt"]),
        (["yellow", "doubt?", "doubt?", "yellow?"], ["+yellow", "-doubt", "+yellow"]),
    ],
)
def test_color_changes(workspace, take_alerts, system_flood_time, summaries, expected):
    """Each summary is from a later issue time. A question mark makes it doubtful."""
    set_summary(workspace, "plain", "ok", system_flood_time)
    take_alerts()
    raised = []
    for index, summary in enumerate(summaries):
        status = "doubtful" if "?" in summary else "ok"
        set_summary(workspace, summary.strip("?"), status, system_flood_time + timedelta(hours=index))
        raised += take_alerts() + take_alerts()
    signs = {"color_raised": "+", "color_lowered": "-"}
    assert [signs[alert.kind] + alert.color for alert in raised] == expected


def test_passing_time_raises_stale_alerts_once(workspace, take_alerts, system_flood_time, system_path):
    creek = stations.get_station(workspace, get_station_id(workspace, SINGLE))
    sources.set_source(workspace, "test", creek.basin_id, system_path.with_name("Spring.csv"))
    workspace.connection.execute("UPDATE polls SET polled_utc = '2002-01-01T00:00:00+00:00'")
    set_replay_time(workspace, system_flood_time + timedelta(hours=5))
    assert take_alerts() == []
    set_replay_time(workspace, system_flood_time + timedelta(hours=6))
    expected = dict.fromkeys(["Spring", "Dam", "呈村", "Town"], "stale") | {SINGLE: "source_silent"}
    assert {alert.station_name: alert.kind for alert in take_alerts()} == expected
    assert take_alerts() == []


def test_alerts_of_equal_severity_are_listed_by_danger(workspace, take_alerts, system_flood_time):
    set_replay_time(workspace, system_flood_time + timedelta(days=1))
    expected = [state.id for state in overview.list_station_states(workspace)]
    assert [alert.station_id for alert in take_alerts()] == expected


def test_failure_is_raised_once_until_recovery(workspace, take_alerts):
    basin = sources.get_basin_by_name(workspace, SINGLE)
    kinds = []
    for has_failed in True, True, False, True:
        error = Message("schedule.cycle_crashed") if has_failed else None
        forecasts.store_cycle_result(workspace, basin, forecasts.CycleResult({}, error))
        kinds.append([alert.kind for alert in take_alerts()])
    assert kinds == [["failed"], [], [], ["failed"]]


def test_lapsed_what_if_is_raised_once(workspace, take_alerts):
    audit.record_event(workspace, audit.SYSTEM_ACTOR, Message("workspace.audit_lapsed", basin=SINGLE))
    assert [alert.kind for alert in take_alerts() + take_alerts()] == ["what_if_lapsed"]


def raise_alerts(workspace, count, kind="stale"):
    with workspace.transaction():
        for index in range(count):
            alerts.raise_alert(workspace, kind, LocalizedText(en=f"alert {index}", zh=f"第 {index} 条告警"))


def test_acknowledging_all_leaves_later_alert_open(workspace):
    raise_alerts(workspace, 3)
    displayed = alerts.list_open_alerts(workspace, 100)
    raise_alerts(workspace, 1, "failed")
    assert alerts.acknowledge_alerts(workspace, "forecaster_1", displayed.last_id) == 3
    assert [alert.kind for alert in alerts.list_open_alerts(workspace, 100).alerts] == ["failed"]
    assert alerts.acknowledge_alert(workspace, "forecaster_2", displayed.last_id).acknowledged_by == "forecaster_1"


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, reply = self.server.reply
        if status is None:
            self.rfile.read()  # until the client closes the connection
            return
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()
        self.wfile.write(reply)

    def do_GET(self):
        self.server.bodies.append(self.path)

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(workspace, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.bodies = []
        server.reply = 200, b'{"errcode": 0}'
        url = f"http://127.0.0.1:{server.server_port}/send?key={SECRET}"
        workspace.settings = workspace.settings.model_copy(update={"webhook_url": url})
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def use_robot_format(workspace):
    workspace.settings = workspace.settings.model_copy(update={"webhook_format": "wecom"})


def test_json_webhook_gets_each_alert_once_in_batches(workspace, receiver):
    raise_alerts(workspace, 150)
    assert all([webhook.send_outbox(workspace) for _ in range(3)])
    assert [len(body["alerts"]) for body in receiver.bodies] == [100, 50]
    assert [alert["id"] for body in receiver.bodies for alert in body["alerts"]] == list(range(1, 151))


def test_robot_gets_one_message_within_its_limit(workspace, receiver):
    use_robot_format(workspace)
    raise_alerts(workspace, 500)
    assert all([webhook.send_outbox(workspace) for _ in range(2)])
    (body,) = receiver.bodies
    content = body["text"]["content"]
    assert body["msgtype"] == "text"
    assert 1900 < len(content.encode()) <= 2048
    assert content.endswith(Message("schedule.webhook_more", count=500 - content.count("第")).render("zh"))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((500, b""), Message("schedule.webhook_status", status=500)),
        ((302, b""), Message("schedule.webhook_status", status=302)),
        ((200, b'{"errcode": 93000, "errmsg": "secret_key"}'), Message("schedule.webhook_refused", error_code="93000")),
        ((200, b"<html>"), Message("schedule.webhook_refused", error_code="?")),
        ((None, b""), Message("schedule.webhook_unreachable", cause="TimeoutError")),
    ],
)
def test_failed_post_is_recorded_and_repeated(workspace, receiver, reply, expected):
    use_robot_format(workspace)
    raise_alerts(workspace, 1)
    accepting_reply = receiver.reply
    receiver.reply = reply
    assert not webhook.send_outbox(workspace, timeout_s=10 if reply[0] else 0.2)
    assert services.get_service_statuses(workspace)["webhook"].error == LocalizedText.render(expected)
    assert SECRET not in "".join(workspace.connection.iterdump())
    receiver.reply = accepting_reply
    assert webhook.send_outbox(workspace)
    first_body, second_body = receiver.bodies
    assert first_body == second_body
    assert services.get_service_statuses(workspace)["webhook"].error is None


@pytest.mark.parametrize("url", [f"file:///{SECRET}", f"http://127.0.0.1/a b?key={SECRET}"])
def test_invalid_webhook_url_is_refused_without_being_quoted(workspace, url):
    (workspace.directory / "workspace.toml").write_text(f'webhook_url = "{url}"', "utf-8")
    with raises_input_error("schedule.webhook_url_invalid") as raised:
        Workspace(workspace.directory)
    assert SECRET not in str(raised.value)
