"""Fixtures of a workspace and its server. Its schemes need no fit, and its cycles run only where a test runs them."""

import os
import shutil
import threading
import time
from collections import Counter

import pytest
import uvicorn
from fastapi.testclient import TestClient
from filelock import FileLock
from pwdlib import PasswordHash
from pwdlib.hashers.argon2 import Argon2Hasher

from floodfan.server.app import create_app
from floodfan.server.running import open_listener
from floodfan.workspace import accounts, forecasts, observations, station_settings, stations, versions
from floodfan.workspace.accounts import compute_name_key
from floodfan.workspace.credentials import create_session
from floodfan.workspace.store import Workspace, get_utc_time

RIVER = "Synthetic river"  # Spring, Dam, 呈村 and Town
SINGLE = "Creek <b>"  # the scheme and the observations of Spring, with a rating, under a name that must stay text
CREEK_SETTINGS = stations.StationSettings(
    longitude=118.1,
    latitude=29.7,
    levels_m={"warning": 13.0, "guaranteed": 15.5},
    rating={"level_m": [10, 11, 13, 16, 20], "flow_m3s": [0, 20, 150, 600, 1600]},
)


def wait_until(is_done, timeout_s=60):
    """Return the first true value of `is_done`."""
    deadline = time.monotonic() + timeout_s
    while not (value := is_done()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.05)
    return value


def set_replay_time(workspace, time):
    with workspace.transaction() as connection:
        connection.execute("UPDATE state SET replay_time = ?", [time.isoformat()])


def run_due_cycles(workspace):
    for basin in stations.list_basins(workspace):
        if basin.is_cycle_due:
            forecasts.run_basin_cycle(workspace, basin.id)


def get_station_id(workspace, name):
    return next(station.id for station in stations.list_stations(workspace) if station.name == name)


@pytest.fixture(scope="session")
def workspace_template(shared_directory, system_scheme, river_tables, system_flood_time):
    directory = shared_directory / "workspace"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            workspace = Workspace(directory.with_suffix(".new"), create=True)
            set_replay_time(workspace, system_flood_time)
            spring = system_scheme.schemes["Spring"]
            for name, scheme in (RIVER, system_scheme), (SINGLE, spring):
                versions.publish_version(workspace, "test", versions.add_version(workspace, "test", name, scheme).id)
            station_settings.update_station_settings(
                workspace, "test", get_station_id(workspace, SINGLE), CREEK_SETTINGS
            )
            for station in stations.list_stations(workspace):
                table = river_tables.get(station.name, river_tables["Spring"])
                observations.deliver_observations(workspace, station.id, table["2002-02-20":])
            run_due_cycles(workspace)
            workspace.close()
            workspace.directory.rename(directory)
    return directory


@pytest.fixture
def workspace(workspace_template, tmp_path):
    """Five stations with forecasts, in a replay at `system_flood_time`. Each test has its own copy."""
    shutil.copytree(workspace_template, tmp_path / "workspace")
    return Workspace(tmp_path / "workspace")


@pytest.fixture
def fast_password_hash(monkeypatch):
    """Argon2 at its lowest cost."""
    monkeypatch.setattr(accounts, "_PASSWORD_HASH", PasswordHash([Argon2Hasher(1, memory_cost=8, parallelism=1)]))


@pytest.fixture
def app(workspace):
    return create_app(workspace)


@pytest.fixture
def client(app):
    """Holds the start-up token, so it has all roles. The application's lifespan is not started, so no worker runs."""
    return TestClient(app, base_url="http://127.0.0.1", headers={"Authorization": f"Bearer {app.state.startup_token}"})


@pytest.fixture
def create_client(app, workspace):
    """Return a function that creates an account with no valid password, and returns a client with a session of it.

    The accounts of a role are named forecaster_1, forecaster_2 and so on. An administrator's account invalidates the
    start-up token, and with it the fixtures `client` and `page`; those of other roles do not.
    """
    account_counts = Counter()

    def create_account_client(role):
        account_counts[role] += 1
        name = f"{role}_{account_counts[role]}"
        (account_id,) = workspace.fetch_one(
            "INSERT INTO accounts (name, name_key, role, password_hash, created_utc) VALUES (?, ?, ?, '', ?) "
            "RETURNING id",
            *(name, compute_name_key(name), role, get_utc_time().isoformat()),
        )
        cookies = {"floodfan_session": create_session(workspace, account_id)}
        return TestClient(app, base_url="http://127.0.0.1", cookies=cookies)

    return create_account_client


@pytest.fixture
def server_url(app):
    """Serve `app` from a thread, without its lifespan."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        if os.environ.get("FLOODFAN_TEST_DATABASE"):
            pytest.fail("CI installs chromium, but it is not on PATH")
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, server_url, workspace):
    """A page of the start-up token's holder. The test fails on a script error, and on a request to any other host."""
    context = browser.new_context(base_url=server_url, locale="en-US")
    cookie_name = f"floodfan_session_{server_url.rpartition(':')[2]}"
    context.add_cookies([{"name": cookie_name, "value": create_session(workspace, None), "url": server_url}])
    page = context.new_page()
    problems = []
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda request: request.url.startswith((server_url, "data:", "blob:")) or problems.append(request.url),
    )
    yield page
    context.close()
    assert problems == []
