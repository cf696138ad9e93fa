"""Schemes and level rules through the HTTP API and the browser. Jobs run in this process."""

from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from console_fixtures import RIVER, SINGLE, get_station_id, set_replay_time, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

import floodfan
from floodfan.calibration.data_requirements import resolve_settings
from floodfan.demo import RECORD
from floodfan.demo.lake import lake
from floodfan.demo.synthetic import TRUE_PARAMETERS
from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.workspace import jobs, observations, scheme_documents, scheme_fits, stations, versions
from floodfan.workspace.job_runner import HANDLERS, run_job
from floodfan.workspace.version_summaries import VersionRating, get_version_summary

LEAF_RIVER = pd.read_csv(RECORD, nrows=400)
FITTED_UNTIL = LEAF_RIVER.time[379]
PARAMETERS_TOML = "\n".join(f"{name} = {value}" for name, value in TRUE_PARAMETERS.items())


def run_queued_jobs(workspace):
    queued_jobs = wait_until(lambda: jobs.list_jobs(workspace, HANDLERS, finished_count=0))
    finished_jobs = [run_job(workspace, job.id) for job in queued_jobs]
    assert [job.error for job in finished_jobs] == [None] * len(finished_jobs)
    return finished_jobs[-1]


def upload_files(client, workspace, files, **fields):
    parts = [("files", (name, text.encode())) for name, text in files.items()]
    upload_id = client.post("/api/uploads", files=parts, data=fields).raise_for_status().json()["id"]
    run_queued_jobs(workspace)
    return upload_id


def get_basin(workspace, name):
    return next(basin for basin in stations.list_basins(workspace) if basin.name == name)


@pytest.fixture
def creek(workspace):
    return get_basin(workspace, SINGLE)


@pytest.fixture
def stub_fit(monkeypatch, system_scheme):
    """Return the calls of `fit`, which gives the scheme of Spring with the settings that it was passed."""
    calls = []

    def fit(basin, *, settings, **_):
        calls.append((basin, settings))
        spring = system_scheme.schemes["Spring"]
        return replace(spring, settings=resolve_settings(basin, settings) if settings else spring.settings)

    monkeypatch.setattr(scheme_fits, "fit", fit)
    return calls


@pytest.mark.usefixtures("stub_optimizer")
def test_upload_becomes_a_station_with_its_later_rows(client, workspace):
    set_replay_time(workspace, pd.Timestamp("1960-01-01"))
    files = {"leaf.csv": LEAF_RIVER.to_csv(index=False), "ours.toml": PARAMETERS_TOML, "notes.txt": "name,code\nA,1\n"}
    upload_id = upload_files(client, workspace, files, area_km2=1944)
    client.post(f"/api/uploads/{upload_id}/fits", json={"name": "Leaf", "until": FITTED_UNTIL}).raise_for_status()
    version_id = run_queued_jobs(workspace).result_id
    assert not get_basin(workspace, "Leaf").is_on_duty
    scheme = versions.load_version(workspace, version_id)
    assert scheme.record.times[-1] == pd.Timestamp(FITTED_UNTIL)
    assert scheme.settings.fixed == pytest.approx(TRUE_PARAMETERS)
    assert "notes.txt" in str(scheme.record.input_notes)
    assert str(workspace.directory) not in str(scheme.record.input_notes)

    client.delete(f"/api/uploads/{upload_id}").raise_for_status()
    client.post(f"/api/versions/{version_id}/publish", json={"reason": "new"}).raise_for_status()
    table = observations.list_observations(workspace, get_station_id(workspace, "Leaf"), 30)
    assert table.series["flow_m3s"] == pytest.approx(LEAF_RIVER.flow_m3s[-30:].tolist(), abs=1e-3)
    assert 'id="published-caution"' in client.get(f"/schemes/{get_basin(workspace, 'Leaf').id}").text


def test_name_of_another_basin_is_refused(client, workspace):
    upload_id = upload_files(client, workspace, {"leaf.csv": LEAF_RIVER.to_csv(index=False)}, area_km2=1944)
    assert client.post(f"/api/uploads/{upload_id}/fits", json={"name": SINGLE}).json()["code"] == "building.name_taken"


def test_record_that_could_not_be_published_fails_before_its_fit(client, workspace, creek, stub_fit):
    files = {"leaf.csv": LEAF_RIVER.to_csv(index=False)}
    upload_id = upload_files(client, workspace, files, area_km2=1944, basin_id=creek.id)
    job_id = client.post(f"/api/uploads/{upload_id}/fits", json={}).json()["id"]
    assert run_job(workspace, job_id).status == "failed"
    assert stub_fit == []


@pytest.mark.usefixtures("stub_fit")
def test_new_version_is_published_and_rolled_back(client, workspace, creek, river_tables, system_scheme):
    area_km2 = system_scheme.schemes["Spring"].record.area_km2
    files = {"creek.csv": river_tables["Spring"].to_csv()}
    upload_id = upload_files(client, workspace, files, area_km2=area_km2, basin_id=creek.id)
    client.post(f"/api/uploads/{upload_id}/fits", json={}).raise_for_status()
    version_id = run_queued_jobs(workspace).result_id
    for published_id, expected_states in (version_id, [True, False]), (creek.version_id, [False, True]):
        client.post(f"/api/versions/{published_id}/publish", json={"reason": "test"}).raise_for_status()
        listed = client.get(f"/api/basins/{creek.id}/versions").json()
        assert [version["is_published"] for version in listed] == expected_states


def test_tuning_agrees_with_grade(client, workspace, creek):
    scheme = versions.load_version(workspace, creek.version_id)
    changes = {"SM": 60.0, "K": 1.2}
    result = client.post(f"/api/versions/{creek.version_id}/tuning", json={"parameters": changes}).json()
    expected = floodfan.grade(scheme.record, scheme.settings.fixed | changes)
    expected_scores = expected.grades.loc["calibration"]
    assert {item: score["value"] for item, score in result["scores"].items()} == pytest.approx(
        {item: expected_scores[item] for item in ("peak", "peak_time", "depth", "nse")}
    )
    assert result["grade"] == expected_scores.grade
    peaks_m3s = [max(flood["simulated_m3s"]) for flood in result["floods"]]
    np.testing.assert_allclose(peaks_m3s, expected.table.simulated_peak_m3s, atol=1e-3)


@pytest.mark.parametrize("parameters", [{"KI": 0.7, "KG": 0.7}, {"SM": -1}, {"DDF": 3}, {"L": 1e300}])
def test_impossible_parameters_are_refused(client, creek, parameters):
    url = f"/api/versions/{creek.version_id}"
    assert client.post(f"{url}/tuning", json={"parameters": parameters}).status_code == 422
    assert client.post(f"{url}/tuned-fits", json={"parameters": parameters, "note": "test"}).status_code == 422


def test_any_parameters_within_bounds_give_a_result_or_a_refusal(client, creek):
    bounds = {name: PARAMETERS[name].bounds for name in TRUE_PARAMETERS}

    @settings(max_examples=15)
    @given(st.fixed_dictionaries({}, optional={name: st.floats(low, high) for name, (low, high, _) in bounds.items()}))
    def assert_response(parameters):
        response = client.post(f"/api/versions/{creek.version_id}/tuning", json={"parameters": parameters})
        assert response.status_code in (200, 422)

    assert_response()


def test_tuned_station_replaces_only_itself_and_counts_as_untested(client, workspace, stub_fit):
    river = get_basin(workspace, RIVER)
    body = {"station": "Spring", "parameters": {"SM": 60}, "note": "higher peaks"}
    client.post(f"/api/versions/{river.version_id}/tuned-fits", json=body).raise_for_status()
    tuned = versions.load_version(workspace, run_queued_jobs(workspace).result_id)
    original = versions.load_version(workspace, river.version_id)
    ((record, settings),) = stub_fit
    assert settings.was_tuned_on(record.times[-1])
    assert tuned.schemes["Spring"].settings.fixed == original.schemes["Spring"].settings.fixed | {"SM": 60}
    assert tuned.schemes["Town"].settings == original.schemes["Town"].settings
    assert get_basin(workspace, RIVER).version_id == river.version_id


def test_stations_below_a_tuned_one_lose_their_test(system_scheme):
    trial = object()
    tested = {name: replace(scheme, trial=trial) for name, scheme in system_scheme.schemes.items()}
    tuned = scheme_fits._replace_station(replace(system_scheme, schemes=tested), "Spring", tested["Spring"])
    assert [name for name, scheme in tuned.schemes.items() if scheme.trial is None] == ["Dam", "Town"]


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([("passed", "A"), ("passed", "C")], ("passed", "C")),
        ([("passed", "A"), ("untested", None)], ("untested", None)),
        ([("failed", "none"), ("untested", None)], ("failed", "none")),
    ],
)
def test_system_has_the_rating_of_its_worst_station(ratings, expected):
    combined = VersionRating.combine([VersionRating(outcome=o, grade=g, is_provisional=False) for o, g in ratings])
    assert (combined.outcome, combined.grade) == expected


def test_comparison_states_different_test_periods(client, workspace, stored_scheme):
    trial = stored_scheme.trial
    later_test = replace(
        stored_scheme, trial=replace(trial, first_row=trial.first_row + 1, simulated_m3s=trial.simulated_m3s[1:])
    )
    first, same, other = (
        versions.add_version(workspace, "test", "Stored", scheme)
        for scheme in (stored_scheme, stored_scheme, later_test)
    )
    url = f"/schemes/{first.basin_id}/comparison?first={first.id}&second="
    assert 'id="different-tests"' not in client.get(f"{url}{same.id}").raise_for_status().text
    assert 'id="different-tests"' in client.get(f"{url}{other.id}").text
    assert get_version_summary(workspace, first.id).stations[0].scores["nse"] == trial.simulation_nse


def test_documents_are_written_once(client, workspace, creek, monkeypatch):
    monkeypatch.setattr(scheme_documents, "write_document", lambda scheme, path, **_: path.write_bytes(b"docx"))
    monkeypatch.setattr("floodfan.reports.pages.render_scheme_page", lambda scheme: "report")
    url = f"/api/versions/{creek.version_id}/documents"
    job_id = client.post(url, json={"language": "zh"}).json()["id"]
    assert client.get(f"/api/jobs/{job_id}/documents/docx").status_code == 404
    run_queued_jobs(workspace)
    assert client.post(url, json={"language": "zh"}).json()["id"] == job_id
    response = client.get(f"/api/jobs/{job_id}/documents/docx")
    assert response.content == b"docx"
    assert response.headers["content-disposition"].startswith(f"attachment; filename*=utf-8''{quote(SINGLE)}")
    assert f"/api/jobs/{job_id}/documents/html" in client.get(f"/schemes/{creek.id}?lang=zh").text


def test_level_rules_are_built_shown_and_deleted(client, workspace):
    table = lake()[["rain_mm", "level_m"]].head(500)
    upload_id = upload_files(client, workspace, {"lake.csv": table.to_csv()}, purpose="rules")
    body = {"name": "Lake <b>", "lead_h": 24, "classes": [round(table.level_m.median(), 2)], "max_rules": 2}
    client.post(f"/api/uploads/{upload_id}/level-rules", json=body).raise_for_status()
    rule_set_id = run_queued_jobs(workspace).result_id
    (directory,) = workspace.directory.glob("level_rules/*")
    rules = client.get(f"/api/level-rules/{rule_set_id}").json()["content"]["rules"]
    with_support = [f"{number}. {rule['en']}" for number, rule in enumerate(rules, 1)]
    assert with_support == str(floodfan.load(directory)).splitlines()
    assert rules[0]["zh"].startswith(floodfan.load(directory).table.chinese[0])
    for path in "", f"/{rule_set_id}", f"/uploads/{upload_id}":
        assert "Lake &lt;b&gt;" in client.get(f"/level-rules{path}").text
    client.delete(f"/api/level-rules/{rule_set_id}").raise_for_status()
    assert not directory.exists()


def test_only_an_approver_publishes_or_retires(create_client, creek):
    requests = [
        ("POST", f"/api/versions/{creek.version_id}/publish", {"reason": "test"}),
        ("PUT", f"/api/basins/{creek.id}/retirement", {"is_retired": True}),
    ]
    for role, expected_status in ("forecaster", 403), ("approver", 200):
        client = create_client(role)
        assert [client.request(method, url, json=body).status_code for method, url, body in requests] == [
            expected_status
        ] * 2


@pytest.mark.parametrize("language", ["en", "zh"])
def test_names_stay_text_on_every_page(client, creek, language):
    for path in "/schemes", f"/schemes/{creek.id}", f"/schemes/versions/{creek.version_id}/tuning":
        text = client.get(path, params={"lang": language}).raise_for_status().text
        assert "Creek &lt;b&gt;" in text
        assert SINGLE not in text


def test_ambiguity_is_resolved_in_the_browser(page, workspace):
    content = (
        LEAF_RIVER.rename(columns={"flow_m3s": "GZ_in"}).assign(GZ_in=1000 * LEAF_RIVER.flow_m3s).to_csv(index=False)
    )
    page.goto("/schemes")
    page.set_input_files("input[multiple]", {"name": "leaf.csv", "mimeType": "text/csv", "buffer": content.encode()})
    page.click("#upload button")
    page.wait_for_url("**/uploads/*")
    run_queued_jobs(workspace)
    page.wait_for_selector("#problem")
    expect(page.locator("[aria-invalid]")).to_have_id("field-files.0.columns")

    page.select_option("[name='files.0.columns.3.meaning']", "flow")
    page.fill("[name='files.0.columns.3.unit']", "l/s")
    page.fill("#field-area_km2", "1944")
    page.fill("#field-missing", "-7, 7777")
    with page.expect_navigation():
        page.click("#read-again")
    run_queued_jobs(workspace)
    page.click("#fit button")
    page.wait_for_selector(".job[data-status=queued]")
    (job,) = jobs.list_jobs(workspace, ["fit"])
    options = scheme_fits._FitParameters.model_validate_json(job.parameters).options
    assert (options.area_km2, options.missing) == (1944, [-7, 7777])
    assert options.files[0].build_columns() == {"GZ_in": "flow (l/s)"}

    page.click(".job button")
    page.wait_for_selector(".job[data-status=cancelled]")


def test_sliders_drop_superseded_requests_and_reset(page, creek):
    page.goto(f"/schemes/versions/{creek.version_id}/tuning")
    start_path = page.locator(".floods .earlier").first.get_attribute("d")
    tuned_line = page.locator(".floods .adjusted").first
    tuned_score = page.locator("#scores-tuned [data-item=nse]")
    start_score = page.locator("#scores-start [data-item=nse]").text_content()
    sent_values = []
    page.on(
        "request", lambda request: request.post_data and sent_values.append(request.post_data_json["parameters"]["SM"])
    )
    page.locator("#slider-SM").evaluate(
        """slider => {
            for (let position = 181; position <= 200; position++) {
                slider.value = position;
                slider.dispatchEvent(new Event("input", { bubbles: true }));
            }
        }"""
    )
    page.wait_for_selector("#tuning:not(.is-loading)")
    assert sent_values[1:] == [float(page.input_value("#value-SM"))]
    expect(tuned_line).not_to_have_attribute("d", start_path)
    expect(tuned_score).not_to_have_text(start_score)

    page.fill("#value-KI", "0.99")
    page.wait_for_selector("#tuning.is-invalid")
    page.click("#reset")
    expect(tuned_line).to_have_attribute("d", start_path)
    expect(tuned_score).to_have_text(start_score)
