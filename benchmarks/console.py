"""The console's response times under load, its memory over many cycles, and its first start.

python benchmarks/console.py [DIRECTORY]

A DIRECTORY keeps the synthetic workspace for later runs. The load comes from this process, on the same cores.
"""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
import psutil
from measurement import time_call
from playwright.async_api import async_playwright

import floodfan
from floodfan.demo import synthetic
from floodfan.demo.workspace import ARCHIVE_PATH, END_TIME, START_TIME, SYSTEM_NAME
from floodfan.workspace import observations, replay, station_settings, stations, tuning, versions, what_ifs
from floodfan.workspace.scenarios import Scenario

SYSTEM_COUNT = 40  # of three stations each
STATION_COUNT = 500
USER_COUNT = 20
RECORD_YEARS = 5
PHASE_S = 100
CYCLE_COUNT = 1000
MEAN_PAUSE_S = 10  # between one user's actions
POLL_INTERVAL_S = 5
ACTION_WEIGHTS = {"overview": 3, "station": 4, "what-if": 1.5, "slider": 1.5}
SLIDER_MOVE_COUNT = 5
SLIDER_PAUSE_S = 0.5
TYPING_S = 2
STORM = {"rain": [{"total_mm": 60, "duration_h": 12}]}


def generate_hourly_table():
    """Return a record that ends after the demo's replay, of which the fit sees `RECORD_YEARS`."""
    table = synthetic.generate_hourly_basin(years=RECORD_YEARS, seed=19)
    return table.set_axis(pd.date_range(end=END_TIME, periods=len(table), freq="h", name="time"))


def build_workspace(directory):
    """Create the demo's river `SYSTEM_COUNT` times, and single hourly basins up to `STATION_COUNT`."""
    table = generate_hourly_table()
    basin = floodfan.read_basin(table[:"2003-05-20"], area_km2=synthetic.AREA_KM2)
    scheme = floodfan.fit(basin, settings={"fixed": synthetic.TRUE_PARAMETERS})
    workspace = floodfan.Workspace(directory, create=True)
    replay.start_replay(workspace, START_TIME, END_TIME)
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory / "demo", filter="data")
    system = floodfan.load(directory / "demo" / "schemes" / SYSTEM_NAME)
    for index in range(STATION_COUNT - 2 * SYSTEM_COUNT):
        name, fitted = (f"River {index}", system) if index < SYSTEM_COUNT else (f"Basin {index}", scheme)
        versions.publish_version(workspace, "setup", versions.add_version(workspace, "setup", name, fitted).id)
    rng = random.Random(1)
    for station in stations.list_stations(workspace):
        source = table["2003-05-21":] if station.step_h == 1 else directory / "demo" / "sources" / f"{station.name}.csv"
        observations.deliver_observations(workspace, station.id, source)
        warning_m3s = rng.lognormvariate(4.5, 1.5)
        settings = stations.StationSettings(
            longitude=rng.uniform(115, 120), latitude=rng.uniform(28, 33), flows_m3s={"warning": warning_m3s}
        )
        station_settings.update_station_settings(workspace, "setup", station.id, settings)
    workspace.close()


@contextmanager
def start_server(*arguments, env=None):
    """Yield the process, and a client of it."""
    command = [sys.executable, "-m", "floodfan", "serve", *map(str, arguments), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", env=env) as process:
        url, _, token = process.stdout.readline().strip().partition("?token=")
        try:
            with httpx2.Client(base_url=url, params={"token": token}, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.terminate()


def measure_memory_mb(process):
    """Return the memory of `process` and its children. On Linux, libraries that they share count once."""
    total_bytes = 0
    for member in process, *process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total_bytes += member.memory_full_info().pss if psutil.LINUX else member.memory_info().rss
    return total_bytes / 1e6


def measure_first_start():
    with tempfile.TemporaryDirectory() as cache_directory:
        start_s = time.perf_counter()
        with start_server(env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}) as (_, client):
            client.get("/api/stations").raise_for_status()
            open_s = time.perf_counter() - start_s
            while any(state["forecast"] is None for state in client.get("/api/stations").json()):
                time.sleep(0.5)
            print(f"The demo, with no compiled kernel: answers in {open_s:.1f} s, and has all forecasts in", end=" ")
            print(f"{time.perf_counter() - start_s:.1f} s.\n", flush=True)


class Load:
    """Users who pause, act, and meanwhile poll as an open page does. One more user has a real browser."""

    def __init__(self, client, process, workspace):
        self.durations_s = defaultdict(list)
        self.max_memory_mb = 0
        self._client = client
        self._process = process
        self._stations = stations.list_stations(workspace)
        self._version_ids = [basin.version_id for basin in list_published_basins(workspace) if not basin.is_system]

    async def run(self):
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page(base_url=str(self._client.base_url))
            self._end_s = time.perf_counter() + PHASE_S
            users = (self._simulate_user(random.Random()) for _ in range(USER_COUNT))
            await asyncio.gather(*users, self._browse(page), self._sample_memory())

    async def _request(self, client, name, method, path, **options):
        start_s = time.perf_counter()
        response = await client.request(method, path, **options)
        self.durations_s[name].append(time.perf_counter() - start_s)
        return response.raise_for_status()

    async def _simulate_user(self, rng):
        headers = {"Authorization": f"Bearer {self._client.params['token']}"}
        async with httpx2.AsyncClient(
            base_url=self._client.base_url, headers=headers, timeout=120, trust_env=False
        ) as client:
            page = "/", "/api/revision"
            revision = None
            action_s = time.perf_counter() + rng.expovariate(1 / MEAN_PAUSE_S)
            await asyncio.sleep(rng.uniform(0, POLL_INTERVAL_S))
            while (now_s := time.perf_counter()) < self._end_s:
                if now_s >= action_s:
                    page = await self._act(client, rng) or page
                    action_s = time.perf_counter() + rng.expovariate(1 / MEAN_PAUSE_S)
                elif revision != (revision := (await self._request(client, "poll", "GET", page[1])).text):
                    await self._request(client, "overview" if page[0] == "/" else "other", "GET", page[0])
                await asyncio.sleep(min(POLL_INTERVAL_S, max(action_s - time.perf_counter(), 0)))

    async def _act(self, client, rng):
        """Return the path of the page that is then open, and of its revision."""
        (action,) = rng.choices(list(ACTION_WEIGHTS), ACTION_WEIGHTS.values())
        station = rng.choice(self._stations)
        path = f"/stations/{station.id}"
        if action == "overview":
            await self._request(client, action, "GET", "/")
            return "/", "/api/revision"
        if action == "station":
            await self._request(client, action, "GET", path)
        elif action == "what-if":
            path += "/what-ifs"
            await self._request(client, "other", "GET", path)
            await asyncio.sleep(TYPING_S)
            start_s = time.perf_counter()
            (await client.post(f"/api{path}", json=STORM)).raise_for_status()
            (await client.get(path)).raise_for_status()
            self.durations_s[action].append(time.perf_counter() - start_s)
        else:
            path = f"/api/versions/{rng.choice(self._version_ids)}/tuning"
            await self._request(client, "other", "GET", path)
            for _ in range(SLIDER_MOVE_COUNT):
                await asyncio.sleep(SLIDER_PAUSE_S)
                await self._request(client, action, "POST", path, json={"parameters": {"SM": rng.uniform(10, 50)}})
            return None
        return path, f"/api/basins/{station.basin_id}/revision"

    async def _browse(self, page):
        await page.goto(f"/?token={self._client.params['token']}")
        while time.perf_counter() < self._end_s:
            for name, path in ("overview", "/"), ("station", f"/stations/{random.choice(self._stations).id}"):
                await asyncio.sleep(POLL_INTERVAL_S / 2)
                await page.goto(path)
                elapsed_ms = await page.evaluate(
                    "new Promise(resolve => requestAnimationFrame(() => setTimeout(() => resolve(Math.max("
                    "performance.getEntriesByType('navigation')[0].domContentLoadedEventEnd, "
                    "performance.getEntriesByType('paint').at(-1)?.startTime ?? performance.now())))))"
                )
                self.durations_s[f"{name} in Chromium"].append(elapsed_ms / 1000)

    async def _sample_memory(self):
        while time.perf_counter() < self._end_s:
            self.max_memory_mb = max(self.max_memory_mb, await asyncio.to_thread(measure_memory_mb, self._process))
            await asyncio.sleep(5)


def run_phase(title, client, process, workspace, python_durations_s):
    load = Load(client, process, workspace)
    asyncio.run(load.run())
    print(f"{title}; at most {load.max_memory_mb:,.0f} MB.\n")
    print("| Request | Count | Median, s | 95%, s | Median over the Python call alone |\n|---|--:|--:|--:|--:|")
    for name, durations_s in sorted(load.durations_s.items()):
        median_s, high_s = np.quantile(durations_s, [0.5, 0.95])
        ratio = f"{median_s / python_durations_s[name]:.1f}" if name in python_durations_s else ""
        print(f"| {name} | {len(durations_s)} | {median_s:.2f} | {high_s:.2f} | {ratio} |")
    print(flush=True)


def time_python_calls(workspace):
    """Return the median time of the same work in this process, on a single basin and with no load."""
    station = stations.list_stations(workspace)[-1]
    version_id = stations.get_basin(workspace, station.basin_id).version_id
    calls = {
        "what-if": (what_ifs.run_what_if, workspace, "setup", station.id, Scenario(**STORM)),
        "slider": (tuning.grade_parameters, workspace, version_id, tuning.TuningRequest()),
    }
    return {name: np.median([time_call(*call)[1] for _ in range(5)]) for name, call in calls.items()}


def list_published_basins(workspace):
    """A finished fit adds a basin with no published scheme, which has no cycles."""
    return [basin for basin in stations.list_basins(workspace) if basin.version_id]


def request_all_cycles(workspace):
    with workspace.transaction():
        for basin in list_published_basins(workspace):
            stations.request_cycle(workspace, basin.id, has_new_input=True)


def wait_for_cycles(workspace, process):
    """Return the highest memory in MB until no cycle is due."""
    max_memory_mb = measure_memory_mb(process)
    while workspace.fetch_optional("SELECT 1 FROM basins WHERE version_id AND requested_count > completed_count"):
        time.sleep(1)
        max_memory_mb = max(max_memory_mb, measure_memory_mb(process))
    return max_memory_mb


def start_fit(client):
    """Upload the hourly record, and return the id of its fit once that runs."""
    content = generate_hourly_table().to_csv().encode()
    upload = client.post(
        "/api/uploads", files={"files": ("record.csv", content)}, data={"area_km2": synthetic.AREA_KM2}
    )
    path = f"/api/uploads/{upload.raise_for_status().json()['id']}"
    while not client.get(path).json()["reading"]:
        time.sleep(0.5)
    job_id = client.post(f"{path}/fits", json={"name": f"Fit {time.time():.0f}"}).raise_for_status().json()["id"]
    while not client.get(f"/api/jobs/{job_id}").json()["stage"]:
        time.sleep(0.5)
    return job_id


def measure_workspace(directory):
    if not directory.exists():
        build_workspace(directory)
    workspace = floodfan.Workspace(directory)
    python_durations_s = time_python_calls(workspace)
    with start_server(directory) as (process, client):
        request_all_cycles(workspace)
        memory_mb, sweep_s = time_call(wait_for_cycles, workspace, process)
        print(f"A cycle of all {STATION_COUNT} stations takes {sweep_s:.0f} s, and at most {memory_mb:,.0f} MB.\n")
        for title, has_cycles in ("While a fit runs", False), ("While a fit and all stations' cycles run", True):
            job_id = start_fit(client)
            if has_cycles:
                request_all_cycles(workspace)
            run_phase(title, client, process, workspace, python_durations_s)
            print(f"The fit is {client.get(f'/api/jobs/{job_id}').json()['status']}.\n")
            client.post(f"/api/jobs/{job_id}/cancel")
            time.sleep(POLL_INTERVAL_S)  # for its process to end
        basin_count = len(list_published_basins(workspace))
        for cycle_count in range(2 * basin_count, CYCLE_COUNT + basin_count, basin_count):
            if cycle_count > 2 * basin_count:
                request_all_cycles(workspace)
            print(f"Up to {cycle_count:,} cycles: at most {wait_for_cycles(workspace, process):,.0f} MB", flush=True)
        print(
            "Conditions:",
            json.dumps(pd.DataFrame(client.get("/api/stations").json()).condition.value_counts().to_dict()),
        )


if __name__ == "__main__":
    measure_first_start()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_workspace(Path(sys.argv[1]) if sys.argv[1:] else Path(temporary_directory, "workspace"))
