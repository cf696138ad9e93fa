import sqlite3

import pytest
from assertions import raises_input_error
from console_fixtures import CREEK_SETTINGS, SINGLE, get_station_id
from pydantic import ValidationError

import floodfan
from floodfan.domain.basin_config import BasinConfig
from floodfan.workspace import audit, station_settings, stations, versions
from floodfan.workspace.stations import RatingTable, StationSettings


@pytest.mark.parametrize(
    "text",
    [
        "10 0\n11.5 20",
        "水位\t流量\r\n10\t0\r\n\r\n11.5\t20\r\n",
        "level_m,flow_m3s\n10,0\n11.5，20",
        "10; 0\n11.5; 20",
    ],
)
def test_pasted_rating_is_read(text):
    assert StationSettings(rating=text).rating == RatingTable(level_m=[10, 11.5], flow_m3s=[0, 20])


@pytest.mark.parametrize("text", ["10,5 20\n11 30\n12 40", "10 0\n11 1,200", "10 0\n11\n12 40"])
def test_ambiguous_rating_is_refused(text):
    with pytest.raises(ValidationError) as error:
        StationSettings(rating=text)
    assert error.value.errors()[0]["ctx"]["error"].code == "workspace.rating_line_invalid"


def test_setting_one_stage_keeps_the_others():
    config = StationSettings(flows_m3s={"warning": 250}).apply(BasinConfig(flows_m3s={"warning": 300, "record": 900}))
    assert config.flows_m3s == {"warning": 250, "record": 900}


def test_stage_above_an_inherited_higher_one_is_refused(workspace):
    settings = StationSettings(flows_m3s={"warning": 700})
    with pytest.raises(floodfan.InputError):
        station_settings.update_station_settings(workspace, "test", get_station_id(workspace, "Town"), settings)


def test_station_archive_is_an_ordinary_one(workspace):
    station = stations.get_station(workspace, get_station_id(workspace, SINGLE))
    assert floodfan.Archive(stations.get_station_archive(workspace, station)).review().number.tolist() == [1]


@pytest.mark.parametrize("statement", ["DELETE FROM audit", "UPDATE audit SET actor = 'other'"])
def test_audit_log_cannot_be_changed(workspace, statement):
    with pytest.raises(sqlite3.IntegrityError), workspace.transaction() as connection:
        connection.execute(statement)


def test_directory_with_other_files_does_not_become_a_workspace(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(floodfan.InputError) as error:
        floodfan.Workspace(tmp_path, create=True)
    assert error.value.code == "workspace.directory_in_use"


def test_newer_format_is_refused(workspace):
    workspace.connection.execute("PRAGMA user_version = 99")
    with pytest.raises(floodfan.InputError) as error:
        floodfan.Workspace(workspace.directory)
    assert error.value.code == "storage.newer_format"


def test_audit_event_states_each_setting(workspace):
    station_settings.update_station_settings(workspace, "test", get_station_id(workspace, SINGLE), CREEK_SETTINGS)
    for text in dict(audit.list_events(workspace)[0].text).values():
        assert "{" not in text
        assert all(value in text for value in ("13.00 m", "15.50 m", "1,600 m³/s", "118.1°", "29.7°"))


def test_settings_that_changed_meanwhile_are_not_overwritten(workspace, client):
    path = f"/api/stations/{get_station_id(workspace, SINGLE)}/settings"
    settings = client.get(path).json()
    assert client.put(path, json=settings | {"levels_m": {"warning": 13.5}}).status_code == 200
    assert client.put(path, json=settings | {"latitude": 30}).json()["code"] == "workspace.settings_conflict"
    assert client.get(path).json()["levels_m"] == {"warning": 13.5}


def test_implausible_warning_level_is_not_saved(workspace):
    station_id = get_station_id(workspace, SINGLE)
    settings = CREEK_SETTINGS.model_copy(update={"levels_m": {"warning": 130}})
    with raises_input_error("records.implausible_warning_level"):
        station_settings.update_station_settings(workspace, "test", station_id, settings)
    assert stations.get_station(workspace, station_id).settings == CREEK_SETTINGS


def test_unconverged_scheme_is_published_only_on_request(workspace, client, system_scheme, monkeypatch):
    scheme = system_scheme.schemes["Spring"]
    monkeypatch.setattr(type(scheme.posterior), "converged", False)
    path = f"/api/versions/{versions.add_version(workspace, 'test', SINGLE, scheme).id}/publish"
    assert client.post(path, json={"reason": "test"}).json()["code"] == "workspace.not_converged"
    assert client.post(path, json={"reason": "test", "allow_unconverged": True}).status_code == 200
