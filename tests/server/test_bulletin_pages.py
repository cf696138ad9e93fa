import io
from concurrent.futures import ThreadPoolExecutor

import docx
import pytest
from bulletin_fixtures import correct_observation, create_draft, issue_bulletin
from console_fixtures import SINGLE, get_station_id
from playwright.sync_api import expect

from floodfan.server import pages
from floodfan.utils import messages
from floodfan.utils.messages import Message
from floodfan.workspace import alerts
from floodfan.workspace.bulletins import life_cycle, records
from floodfan.workspace.signers import Signer


def get_error(response):
    return response.status_code, response.json()["code"]


def test_team_issues_a_bulletin_once(workspace, create_client):
    viewer, forecaster, approver = map(create_client, ["viewer", "forecaster", "approver"])
    station_id = get_station_id(workspace, SINGLE)
    assert viewer.post("/api/bulletins", json={"station_id": station_id}).status_code == 403
    draft = forecaster.post("/api/bulletins", json={"station_id": station_id, "name": "ignored"}).json()
    url = f"/api/bulletins/{draft['id']}"
    adjustment = {"station_id": station_id, "peak": 13.4}
    response = forecaster.put(url, json={"revision": 1, "adjustments": [adjustment]})
    assert get_error(response) == (422, "issuing.reason_required")
    forecaster.put(url, json={"revision": 1, "adjustments": [adjustment | {"reason": "radar"}]}).raise_for_status()
    assert get_error(approver.post(f"{url}/approve", json={"revision": 1})) == (409, "issuing.revision_conflict")
    assert get_error(forecaster.post(f"{url}/approve", json={"revision": 2})) == (403, "access.forbidden")
    assert get_error(forecaster.post(f"{url}/issue", json={"revision": 2})) == (409, "issuing.not_approved")
    approver.post(f"{url}/approve", json={"revision": 2}).raise_for_status()
    with ThreadPoolExecutor(3) as executor:
        responses = executor.map(lambda _: forecaster.post(f"{url}/issue", json={"revision": 3}), range(3))
    assert [response.json()["number"] for response in responses] == [1, 1, 1]
    events = viewer.get(f"{url}/history").json()
    assert [(event["actor"], event["code"].removeprefix("issuing.audit_")) for event in events] == [
        ("forecaster_1", "issued"),
        ("approver_1", "approved"),
        ("forecaster_1", "adjusted"),
        ("forecaster_1", "drafted"),
    ]
    assert get_error(forecaster.put(url, json={"revision": 4, "remark": "late"})) == (409, "issuing.closed")


@pytest.mark.parametrize("language", ["en", "zh"])
def test_pages_render_and_keep_names_as_text(workspace, client, language):
    issue_bulletin(workspace, SINGLE, peak=13.4)
    create_draft(workspace, SINGLE, color="red")
    create_draft(workspace, "Dam", "Town", "Spring", peak=123)
    client.post("/api/handovers", json={"name": "forecaster_1", "note": "<b>"}).raise_for_status()
    paths = "bulletins/1", "bulletins/2", "bulletins/3", "bulletins", "bulletins/scores", "stations/2/bulletins"
    for path in (*paths, "stations/5", "stations/5/bulletins", "handover", "handover/1", "audit"):
        text = client.get(f"/{path}", params={"lang": language}).raise_for_status().text
        assert SINGLE not in text
        assert "issuing." not in text


def test_issued_text_outlasts_the_catalogues_and_the_office(workspace, client, monkeypatch):
    workspace.settings = workspace.settings.model_copy(update={"office": "First office"})
    issue_bulletin(workspace, SINGLE, peak=13.4)

    def read_document():
        return client.get("/bulletins/1").text.partition("<tbody><tr><td>")[2].partition("</article>")[0]

    expected_text = read_document()
    workspace.settings = workspace.settings.model_copy(update={"office": "Second office"})
    load_catalogue = messages._load_catalogue
    changed_domains = "issuing", "bulletin", "system_reports"
    monkeypatch.setattr(
        messages,
        "_load_catalogue",
        lambda domain, language: load_catalogue(domain, "zh" if domain in changed_domains else language),
    )
    pages._render_cached.cache_clear()
    text = read_document()
    pages._render_cached.cache_clear()
    assert text == expected_text
    assert "First office" in text


def test_word_file_has_both_values_and_its_marks_on_every_page(workspace, client):
    bulletin = issue_bulletin(workspace, SINGLE, peak=13.4)
    issue_bulletin(workspace, SINGLE)
    word = docx.Document(io.BytesIO(client.get("/api/bulletins/1/word?lang=zh").content))
    model_level_m = bulletin.content.sections[0].model_peaks["level_m"]
    assert [cell.text for cell in word.tables[0].rows[1].cells[1:3]] == ["13.40 m", f"{model_level_m:.2f} m"]
    marks = records.get_bulletin(workspace, 1).list_marks()
    assert [mark.code for mark in marks] == ["issuing.mark_superseded", "issuing.mark_replay"]
    assert all(mark.render("zh") in word.sections[0].header.paragraphs[0].text for mark in marks)


def test_audit_log_is_paged_and_filtered(workspace, client):
    issue_bulletin(workspace, "Town")
    issue_bulletin(workspace, SINGLE)
    query = {"station_id": get_station_id(workspace, "Town"), "limit": 2}
    first_page = client.get("/api/audit", params=query).json()
    second_page = client.get("/api/audit", params=query | {"before_id": first_page[-1]["id"]}).json()
    assert [event["code"] for event in first_page + second_page] == [
        f"issuing.audit_{name}" for name in ("issued", "approved", "drafted")
    ]


def test_handover_covers_one_shift_and_is_acknowledged_by_another_person(workspace, create_client, system_flood_time):
    outgoing, incoming = create_client("forecaster"), create_client("forecaster")
    issue_bulletin(workspace, SINGLE)
    create_draft(workspace, "Town")
    correct_observation(workspace, SINGLE, system_flood_time, 80)
    alerts.update_alerts(workspace)
    first = outgoing.post("/api/handovers", json={"note": "Watch the dam."}).json()["snapshot"]
    assert {alert["station_name"] for alert in first["open_alerts"]["alerts"]} == {"Dam", "Town"}
    assert {station["name"] for station in first["stations"]} == {"Dam", "Town"}
    assert (first["issued_count"], first["open_count"], first["change_count"]) == (1, 1, 1)
    url = "/api/handovers/1/acknowledge"
    assert get_error(outgoing.post(url, json={})) == (403, "issuing.recipient_is_author")
    assert incoming.post(url, json={}).json()["recipient"]["account"] == "forecaster_2"
    assert get_error(incoming.post(url, json={})) == (409, "issuing.already_acknowledged")
    second = incoming.post("/api/handovers", json={}).json()["snapshot"]
    assert (second["issued_count"], second["open_count"], second["change_count"]) == (0, 1, 0)
    assert incoming.get("/api/handovers/1").json()["snapshot"] == first


def test_browser_goes_from_draft_to_issue_through_two_conflicts(workspace, page):
    def save_other_remark(remark):
        bulletin = records.get_bulletin(workspace, 1)
        adjustments = {section.station_id: section.adjustment for section in bulletin.content.sections}
        other = Signer(account="forecaster_2")
        life_cycle.edit_draft(workspace, other, 1, bulletin.revision, adjustments=adjustments, remark=remark)

    def submit_dialog(action, name):
        page.click(f"[data-dialog={action}]")
        page.fill(f"#{action} [name=name]", name)
        page.press(f"#{action} [name=name]", "Enter")

    page.goto(f"/stations/{get_station_id(workspace, SINGLE)}/bulletins")
    page.click("form.inline button")
    for name, value in {"peak": "13.4", "reason": "radar", "remark": "My <b>text", "name": "forecaster_1"}.items():
        page.fill(f"#edit [name$={name}]", value)
    save_other_remark("The other text")
    page.click("#save")
    expect(page.locator("#conflict")).to_be_visible()
    expect(page.locator("#history")).to_contain_text("The other text")
    expect(page.locator("[name=remark]")).to_have_value("My <b>text")
    page.click("#overwrite")
    expect(page.locator("#document")).to_contain_text("My <b>text")

    save_other_remark("Not displayed")
    submit_dialog("approve", "approver_1")
    expect(page.locator("#approve .form-error")).to_contain_text("forecaster_2")
    page.press("#approve", "Escape")
    page.click("#outdated a")
    expect(page.locator("#document")).to_contain_text("Not displayed")
    submit_dialog("approve", "approver_1")
    submit_dialog("issue", "forecaster_1")
    expect(page.locator("h1")).to_contain_text(Message("issuing.number", year=2002, number=1).render("en"))
    expect(page.locator("#document .badge.yellow")).to_be_visible()


def test_printed_bulletin_has_its_mark_and_no_replay_bar(workspace, page):
    workspace.settings = workspace.settings.model_copy(update={"is_demo": True})
    page.goto(f"/bulletins/{create_draft(workspace, SINGLE).id}")
    expect(page.locator("#replay-bar")).to_be_visible()
    page.emulate_media(media="print")
    expect(page.locator("#replay-bar")).to_be_hidden()
    expect(page.locator(".mark:visible")).to_have_count(2)
