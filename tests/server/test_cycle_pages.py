from datetime import timedelta

import pytest
from console_fixtures import SINGLE, get_station_id
from playwright.sync_api import expect

from floodfan.domain import staleness
from floodfan.utils.messages import LANGUAGES, Message
from floodfan.workspace import alerts, forecasts, replay, services, sources
from floodfan.workspace.models import LocalizedText


def raise_alerts(workspace, count):
    with workspace.transaction():
        for _ in range(count):
            alerts.raise_alert(workspace, "stale", LocalizedText(en="<i>", zh="<i>"))


@pytest.mark.parametrize("language", LANGUAGES)
def test_page_shows_errors_and_keeps_names_as_text(workspace, client, language):
    error = Message("schedule.cycle_timed_out", limit_s=7)
    basin = sources.get_basin_by_name(workspace, SINGLE)
    forecasts.store_cycle_result(workspace, basin, forecasts.CycleResult({}, error))
    alerts.update_alerts(workspace)
    text = client.get("/cycles", params={"lang": language}).text
    assert text.count(error.render(language)) == 2  # in the alert, and in the station's row
    assert "<b>" not in text
    assert client.get("/api/cycles").json()["stations"][0]["name"] == SINGLE


def test_search_filters_stations(workspace, client):
    text = client.get("/cycles", params={"search": "呈"}).text
    assert text.count('id="station-') == 1
    assert f'id="station-{get_station_id(workspace, "呈村")}"' in text


def test_viewer_can_neither_act_nor_see_workspace_path(workspace, create_client, system_flood_time):
    raise_alerts(workspace, 2)
    viewer = create_client("viewer")
    text = viewer.get("/cycles").text
    assert str(workspace.directory) not in text
    assert "/acknowledgement" not in text
    requests = {
        "/api/polls": None,
        "/api/basins/1/cycles": None,
        "/api/alerts/1/acknowledgement": None,
        "/api/alerts/acknowledgement": {"last_id": 2},
        "/api/replay/steps": {"time": system_flood_time.isoformat()},
    }
    assert {viewer.post(path, json=body).status_code for path, body in requests.items()} == {403}


def test_run_now_requests_urgent_cycle(client):
    assert client.post("/api/basins/1/cycles").status_code == 202
    status = client.get("/api/cycles").json()
    assert (status["due_cycle_count"], status["urgent_cycle_count"]) == (1, 1)
    assert client.post("/api/basins/99/cycles").status_code == 404


def test_replay_advances_once_for_each_displayed_time_until_its_end(workspace, client, system_flood_time):
    times = [system_flood_time + timedelta(hours=3 * index) for index in range(3)]
    replay.start_replay(workspace, times[0], times[2])
    replies = [client.post("/api/replay/steps", json={"time": times[i].isoformat()}).json() for i in (0, 0, 1, 2)]
    assert [reply.get("time") or reply["code"] for reply in replies] == [
        times[1].isoformat(),
        "schedule.replay_moved",
        times[2].isoformat(),
        "schedule.no_replay",
    ]


def test_stopped_scheduler_shows_on_every_page(workspace, client, monkeypatch):
    services.record_service_status(workspace, "scheduler")
    time = services.get_service_statuses(workspace)["scheduler"].updated_utc
    expected = str(Message("schedule.stopped_scheduler", time=f"{time.astimezone():%Y-%m-%d %H:%M}"))
    assert expected not in client.get("/").text
    later_time = staleness.get_clock_time() + timedelta(seconds=90)
    monkeypatch.setattr(staleness, "get_clock_time", lambda: later_time)
    assert expected in client.get("/").text


def test_many_alerts_are_acknowledged_in_browser(workspace, page):
    raise_alerts(workspace, 500)
    page.goto("/")
    assert page.locator("#alert-bar li").count() == 3
    page.locator("#alert-bar li button").first.click()
    page.locator("#alert-bar a", has_text="499").click()
    page.locator("#alerts header button").wait_for()
    page.wait_for_load_state()
    expect(page.locator("#alerts > ul li")).to_have_count(499)
    page.locator("#alerts header button").click()
    page.locator("#alerts > ul").wait_for(state="detached")
    assert alerts.list_open_alerts(workspace, 0).count == 0
