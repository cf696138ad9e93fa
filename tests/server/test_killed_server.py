"""The real command, killed while it stores observations, runs their cycles and issues bulletins."""

import itertools
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx2
import psutil
from console_fixtures import SINGLE, get_station_id, wait_until

from floodfan.workspace import observations


@contextmanager
def serve_workspace(workspace):
    """Yield the process of `floodfan serve`, and a client with its token."""
    command = [sys.executable, "-m", "floodfan", "serve", workspace.directory, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url, _, token = process.stdout.readline().strip().partition("?token=")
            headers = {"Authorization": f"Bearer {token}"}
            with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def post_json(client, path, **body):
    return client.post(f"api/{path}", json=body).raise_for_status().json()


def issue_bulletin(client, station_id):
    draft = post_json(client, "bulletins", station_id=station_id, name="forecaster_1")
    path = f"bulletins/{draft['id']}"
    if draft["status"] == "draft":
        draft = post_json(client, f"{path}/approve", revision=draft["revision"], name="approver_1")
    return post_json(client, f"{path}/issue", revision=draft["revision"], name="approver_1")["id"]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_kill_loses_nothing_acknowledged_and_leaves_nothing_half_issued(workspace, system_flood_time):
    creek_id = get_station_id(workspace, SINGLE)
    town_id = get_station_id(workspace, "Town")
    initial_m3s = round(observations.list_observations(workspace, creek_id).series["flow_m3s"][-1])
    flows_m3s = []
    bulletin_ids = []

    def post_flows():
        with suppress(httpx2.TransportError):
            for count in itertools.count(1):
                row = {"time": system_flood_time.isoformat(), "values": {"flow_m3s": initial_m3s + count / 100}}
                post_json(client, f"stations/{creek_id}/observations", rows=[row])
                flows_m3s.append(row["values"]["flow_m3s"])

    def issue_bulletins():
        with suppress(httpx2.TransportError):
            while True:
                bulletin_ids.append(issue_bulletin(client, town_id))

    with serve_workspace(workspace) as (process, client):
        threads = [threading.Thread(target=function) for function in (post_flows, issue_bulletins)]
        for thread in threads:
            thread.start()
        wait_until(lambda: min(len(flows_m3s), len(bulletin_ids)) >= 5)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for thread in threads:
            thread.join()
    assert children
    wait_until(lambda: all(map(has_exited, children)))

    with serve_workspace(workspace) as (_, client):
        stored_m3s = client.get(f"api/stations/{creek_id}/observations").json()["series"]["flow_m3s"][-1]
        assert round(100 * (stored_m3s - flows_m3s[-1])) in (0, 1)  # one more may be stored without an answer
        wait_until(lambda: not client.get(f"api/stations/{creek_id}").json()["is_cycle_due"], timeout_s=180)
        fans = client.get(f"api/stations/{creek_id}/forecast").json()["forecast"]["fans"]
        assert [fan["observed"][-1] for fan in fans if fan["quantity"] == "flow_m3s"] == [stored_m3s]
        bulletin_ids.append(issue_bulletin(client, town_id))

    numbers = dict(workspace.fetch_all("SELECT id, number FROM bulletins WHERE state = 'issued' ORDER BY id"))
    (event_count,) = workspace.fetch_one("SELECT count(*) FROM audit WHERE code = 'issuing.audit_issued'")
    assert set(bulletin_ids) <= set(numbers)
    assert list(numbers.values()) == list(range(1, event_count + 1))
    assert [row["bulletin_id"] for row in workspace.fetch_all("SELECT * FROM latest_bulletins")] == bulletin_ids[-1:]
