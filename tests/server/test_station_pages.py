import re
from datetime import timedelta

import pytest
from console_fixtures import SINGLE, get_station_id, run_due_cycles, set_replay_time
from playwright.sync_api import expect

from floodfan.server.maps import build_station_map
from floodfan.workspace import alerts, forecasts, overview, station_settings, stations

STATION_PATHS = "", "/what-ifs", "/settings"


@pytest.fixture
def station_id(workspace):
    return get_station_id(workspace, SINGLE)


def poll_now(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@pytest.mark.parametrize("language", ["en", "zh"])
def test_pages_have_all_their_texts_and_escape_names(workspace, client, language):
    paths = [f"/stations/{station.id}{path}" for station in stations.list_stations(workspace) for path in STATION_PATHS]
    for path in "/", *paths:
        response = client.get(path, params={"lang": language})
        assert response.status_code == 200
        assert not re.search(r">\s*(console|workspace)\.\w+|Creek <b>", response.text)


def test_pages_show_a_station_whose_archive_is_unreadable(workspace, client, station_id):
    station = stations.get_station(workspace, station_id)
    stations.get_station_archive(workspace, station).write_bytes(b"not a database")
    forecasts.run_basin_cycle(workspace, station.basin_id)
    for path in "/", f"/stations/{station_id}", f"/stations/{station_id}/what-ifs":
        text = client.get(path).text
        assert 'class="flag"' in text
        assert str(workspace.directory) not in text


def test_pages_show_a_station_with_no_forecast(workspace, client, station_id):
    with workspace.transaction() as connection:
        connection.execute("DELETE FROM forecasts")
    assert {client.get(f"/stations/{station_id}{path}").status_code for path in STATION_PATHS} == {200}
    assert {state["condition"] for state in client.get("/api/stations").json()} == {"waiting"}
    assert "data-pending" in client.get("/").text


def test_error_names_its_field_in_the_language_of_the_request(client, station_id):
    body = {"rain": [{"total_mm": -1, "duration_h": 3}]}
    errors = [
        client.post(f"/api/stations/{station_id}/what-ifs", json=body, headers={"Accept-Language": language}).json()
        for language in ("en-GB,en;q=0.9", "zh-CN,zh;q=0.9")
    ]
    assert {(error["code"], error["field"]) for error in errors} == {
        ("console.invalid_greater_than_equal", "rain.0.total_mm")
    }
    assert [error["message"].isascii() for error in errors] == [True, False]


def test_map_keeps_stations_across_180_degrees_together(workspace, station_id):
    state = overview.get_station_state(workspace, station_id)
    states = [state.model_copy(update={"longitude": longitude}) for longitude in (179.9, -179.9, 179.95)]
    xs = [point.x for point in reversed(build_station_map(states).points)]
    assert (xs[2] - xs[0]) / (xs[1] - xs[0]) == pytest.approx(0.25, abs=0.01)


def test_forecaster_corrects_by_keyboard_and_adopts_a_what_if(workspace, page, station_id):
    page.goto("/")
    page.get_by_role("rowheader", name=SINGLE).get_by_role("link").click()
    page.wait_for_url(f"**/stations/{station_id}")
    page.locator(".observed-values").focus()
    for key in "ArrowDown", "ArrowRight", "Enter":
        page.keyboard.press(key)
    page.locator("#edit [name=value]").fill("77.7")
    page.locator("#edit [name=reason]").fill("<i>by telephone</i>")
    page.keyboard.press("Enter")
    expect(page.locator(".findings")).to_contain_text("<i>by telephone</i>")
    run_due_cycles(workspace)
    expect(page.locator("#forecast .figures")).to_contain_text("77.7")

    page.goto(f"/stations/{station_id}/what-ifs")
    page.locator("[name='rain.0.total_mm']").fill("90")
    page.keyboard.press("Enter")
    expect(page.locator("[name='rain.0.duration_h']")).to_have_attribute("aria-invalid", "true")
    page.keyboard.type("12")
    page.keyboard.press("Enter")
    page.locator("[data-dialog=adopt]").click()
    page.keyboard.type("radar")
    page.keyboard.press("Enter")
    expect(page.locator("[data-dialog=withdraw]")).to_be_visible()
    run_due_cycles(workspace)
    assert sum(forecasts.find_forecast(workspace, station_id).rain_mm[0]) == 90


def test_overview_updates_itself_and_says_when_it_cannot(workspace, page, system_flood_time):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    expect(page.locator("tr.unreliable")).to_have_count(0)
    set_replay_time(workspace, system_flood_time + timedelta(days=1))
    expect(page.locator("tr.unreliable")).to_have_count(5, timeout=15_000)
    page.context.set_offline(True)
    poll_now(page)
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    poll_now(page)
    expect(page.locator("#offline")).to_be_hidden()


@pytest.mark.parametrize(("age_days", "has_year"), [(1, False), (40, True)])
def test_distant_times_are_stated_in_full(workspace, client, station_id, system_flood_time, age_days, has_year):
    station_settings.update_station_settings(
        workspace, "test", station_id, stations.StationSettings(flows_m3s={"record": 1})
    )
    run_due_cycles(workspace)
    set_replay_time(workspace, system_flood_time + timedelta(days=age_days))
    year = f"{system_flood_time.year}年"
    overview_text, station_text = (
        client.get(path, params={"lang": "zh"}).text for path in ("/", f"/stations/{station_id}")
    )
    assert (f'class="nowrap">{year}' in overview_text) == has_year
    assert (f'data-time="{system_flood_time.isoformat()}">{year}' in station_text) == has_year


@pytest.mark.parametrize(("zone", "is_named"), [("+08:00", True), ("+00:00", False)])
def test_zone_is_named_if_it_is_not_the_workspaces(workspace, client, station_id, zone, is_named):
    workspace.settings = workspace.settings.model_copy(update={"zone": zone})
    workspace.connection.executescript(
        "UPDATE state SET replay_time = NULL; "
        "UPDATE forecasts SET summary = json_set(summary, '$.utc_offset_h', 0, '$.color', 'red')"
    )
    bulletin = client.post("/api/bulletins", json={"station_id": station_id}).json()
    texts = [client.get(path).text for path in ("/", f"/stations/{station_id}", f"/bulletins/{bulletin['id']}")]
    alerts.update_alerts(workspace)
    texts.append(alerts.list_open_alerts(workspace, 1).alerts[0].text.zh)
    assert ["UTC+0" in text for text in texts] == [is_named] * 4
