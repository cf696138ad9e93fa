"""The time of every API operation and page, on a small synthetic workspace and on one ten times larger.

python benchmarks/http_routes.py [--cpu]

Both are the demo with copies of its rows, so no scheme is fitted. One client sends the requests in turn, with no
background work. A request finds no scheme in memory, as among hundreds of stations, unless its page loads it first.
With --cpu, times are the CPU time of this process and its workers, for a machine that has other load.
"""

import gc
import io
import math
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import httpx2
import pandas as pd
import uvicorn
from threadpoolctl import threadpool_limits

from floodfan.demo import synthetic
from floodfan.demo.lake import lake
from floodfan.demo.workspace import END_TIME, START_TIME, STEP, create_demo_workspace
from floodfan.domain import staleness
from floodfan.server.app import AREAS, create_app
from floodfan.server.pages import STATIC_URL
from floodfan.server.running import open_listener
from floodfan.workspace import (
    accounts,
    alerts,
    credentials,
    forecasts,
    handovers,
    jobs,
    level_rules,
    observations,
    replay,
    scheme_documents,
    sources,
    stations,
    uploads,
    versions,
)
from floodfan.workspace.bulletins import life_cycle, scores
from floodfan.workspace.job_runner import run_job
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.reading_options import ReadingOptions
from floodfan.workspace.settings import WorkspaceSettings
from floodfan.workspace.signers import Signer
from floodfan.workspace.store import Workspace

SCALES = 1, 10
REPEAT_COUNT = 3  # of which the shortest time counts
# At scale 1
STATION_COUNT = 50
BULLETIN_COUNT = 500
EVENT_COUNT = 20_000
ALERT_COUNT = 2000  # of which one in 50 is open
LIST_LENGTH = 10  # of accounts, tokens, handovers, uploads, level rules and one basin's versions
EARLIER_FORECAST_COUNT = 12
ARCHIVED_DAYS = 60
POSTED_STEP_COUNT = 20

PEER = "GET /api/health"
PASSWORD = "several plain words"
REASON = {"reason": "benchmark"}
BUREAU_KEY = "STCD TEXT, UNITNAME TEXT, PLCD TEXT, FYMDH DATETIME, IYMDH DATETIME"


def get_cpu_time_s():
    """Include the workers that have ended, except on Windows."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def upload_table(workspace, table, purpose):
    options = ReadingOptions(area_km2=synthetic.AREA_KM2 if purpose == "scheme" else None)
    files = [("record.csv", table.to_csv().encode())]
    upload = uploads.create_upload(workspace, "setup", files, purpose=purpose, options=options)
    run_job(workspace, upload.job_id)
    return upload.id


def build_template(directory):
    """Create an operational workspace with one of each item, and return the values of the routes' parameters."""
    create_demo_workspace(directory).close()
    workspace = Workspace(directory, settings=WorkspaceSettings())
    workspace.connection.execute("UPDATE state SET replay_time = NULL")
    creek = next(station for station in stations.list_stations(workspace) if station.name == "Creek")
    with closing(sqlite3.connect(directory / "bureau.db")) as bureau:
        bureau.execute(f"CREATE TABLE ST_FORECAST_F ({BUREAU_KEY}, YMDH DATETIME, Z REAL, Q REAL)")
    (directory / "bureau.toml").write_text('[database]\nurl = "bureau.db"\nriver = "1"\nrain = "1"', "utf-8")
    sources.set_source(workspace, "setup", creek.basin_id, workspace.directory / "bureau.toml")
    for basin in stations.list_basins(workspace):
        forecasts.run_basin_cycle(workspace, basin.id)
    alerts.update_alerts(workspace)

    version_id = stations.get_basin(workspace, creek.basin_id).version_id
    other_id = versions.add_version(workspace, "setup", creek.name, versions.load_version(workspace, version_id)).id
    author = Signer(account="author")
    draft = life_cycle.create_draft(workspace, author, [creek.id])
    approved = life_cycle.approve_bulletin(workspace, Signer(account="approver"), draft.id, draft.revision)
    life_cycle.issue_bulletin(workspace, author, draft.id, approved.revision)
    for name in "chief", "colleague":
        account = accounts.NewAccount(name=name, role="administrator", password=PASSWORD)
        accounts.create_account(workspace, "setup", account)
    credentials.create_api_token(workspace, "setup", credentials.NewApiToken(name="feed", role="forecaster"))

    levels = lake(years=3)[["rain_mm", "level_m"]]
    rules_upload_id = upload_table(workspace, levels, "rules")
    rules_request = {"name": "Lake", "lead_h": 24, "classes": [round(levels.level_m.median(), 2)], "max_rules": 2}
    rules_job = level_rules.submit_rules(workspace, "setup", rules_upload_id, level_rules.RulesRequest(**rules_request))
    request = scheme_documents.DocumentRequest(language="en")
    documents_job = scheme_documents.submit_documents(workspace, "setup", version_id, request)
    output_directory = scheme_documents.DOCUMENTS_HANDLER.build_context(workspace, documents_job).output_directory
    output_directory.mkdir(parents=True)
    (output_directory / "scheme.docx").write_bytes(draft.model_dump_json().encode() * 20)  # only its size matters
    jobs.finish_job(workspace, documents_job.id, "done")
    parameters = {
        "station_id": creek.id,
        "basin_id": creek.basin_id,
        "version_id": version_id,
        "other_id": other_id,
        "bulletin_id": draft.id,
        "handover_id": handovers.create_handover(workspace, author).id,
        "upload_id": upload_table(workspace, synthetic.generate_hourly_basin(years=2), "scheme"),
        "rules_upload_id": rules_upload_id,
        "rules_request": rules_request,
        "rule_set_id": run_job(workspace, rules_job.id).result_id,
        "job_id": documents_job.id,
        "document_format": "docx",
    }
    workspace.close()
    return parameters


def copy_row(workspace, table, condition, **changes):
    """Insert a copy of the first row that meets the SQL `condition`, and return its new id."""
    row = dict(workspace.fetch_one(f"SELECT * FROM {table} WHERE {condition} LIMIT 1"))
    row |= ({"id": None} if "id" in row else {}) | changes
    placeholders = ", ".join("?" * len(row))
    return workspace.connection.execute(f"INSERT INTO {table} VALUES ({placeholders})", [*row.values()]).lastrowid


def copy_version(workspace, version_id, **changes):
    new_id = copy_row(workspace, "scheme_versions", f"id = {version_id}", **changes)
    copy_row(workspace, "version_summaries", f"version_id = {version_id}", version_id=new_id)
    return new_id


def copy_stations(workspace, parameters, count):
    """Return the ids of the copies, which have distinct forecasts and coordinates, and no archive."""
    station_ids = []
    for index in range(count):
        name = f"Station {index}"
        basin_id = copy_row(workspace, "basins", f"id = {parameters['basin_id']}", name=name)
        version_id = copy_version(workspace, parameters["version_id"], basin_id=basin_id)
        workspace.connection.execute("UPDATE basins SET version_id = ? WHERE id = ?", [version_id, basin_id])
        settings = stations.StationSettings(longitude=115 + index * 0.618 % 5, latitude=28 + index * 0.414 % 5)
        changes = {"name": name, "basin_id": basin_id, "settings": settings.model_dump_json()}
        station_ids.append(copy_row(workspace, "stations", f"id = {parameters['station_id']}", **changes))
        copy_row(workspace, "forecasts", f"station_id = {1 + index % 5}", station_id=station_ids[-1])
    workspace.connection.execute("UPDATE forecasts SET summary = json_insert(summary, '$.risk[#]', station_id)")
    return station_ids


def copy_bulletins(workspace, parameters, station_ids, count):
    """One in ten is for the station that is measured. Each supersedes its station's last one, and has a score."""
    execute = workspace.connection.execute
    first_id = parameters["bulletin_id"]
    latest_ids = {parameters["station_id"]: first_id}
    for index in range(count):
        station_id = station_ids[index % len(station_ids)] if index % 10 else parameters["station_id"]
        new_id = copy_row(workspace, "bulletins", f"id = {first_id}", state="draft", year=None, number=None)
        copy_row(workspace, "bulletin_stations", f"bulletin_id = {first_id}", bulletin_id=new_id, station_id=station_id)
        execute("UPDATE bulletins SET state = 'approved' WHERE id = ?", [new_id])
        values = START_TIME.year, index + 2, new_id
        execute("UPDATE bulletins SET state = 'issued', year = ?, number = ? WHERE id = ?", values)
        if station_id in latest_ids:
            execute("INSERT INTO bulletin_supersessions VALUES (?, ?, ?)", [latest_ids[station_id], station_id, new_id])
        latest_ids[station_id] = new_id
        execute("INSERT INTO bulletin_score_cases VALUES (?, ?, 'scored', 0, 0)", [new_id, station_id])
        for item in scores.ITEMS[:2]:
            values = new_id, station_id, item
            execute(
                "INSERT INTO bulletin_scores VALUES (?, ?, ?, 'operational', 0, 9, 1, 0, 0, 'good', 'good')", values
            )


def enlarge_workspace(workspace, parameters, scale):
    station_id = parameters["station_id"]
    record = versions.load_version(workspace, parameters["version_id"]).record
    observations.deliver_observations(
        workspace, station_id, record.select_rows(slice(-record.count_steps(days=ARCHIVED_DAYS * scale), None))
    )
    forecasts.run_basin_cycle(workspace, parameters["basin_id"])
    with workspace.transaction():
        station_ids = copy_stations(workspace, parameters, STATION_COUNT * scale - 5)
        copy_bulletins(workspace, parameters, station_ids, BULLETIN_COUNT * scale)
        for index in range(EARLIER_FORECAST_COUNT * scale - 1):
            issued = (START_TIME - (index + 1) * STEP).isoformat()
            copy_row(workspace, "earlier_forecasts", f"station_id = {station_id}", issued=issued)
        for index in range(ALERT_COUNT * scale):
            acknowledgement = {"acknowledged_utc": "2003-05-01T00:00:00+00:00", "acknowledged_by": "setup"}
            copy_row(workspace, "alerts", "id = 1", **(acknowledgement if index % 50 else {}))
        event = workspace.fetch_one("SELECT created_utc, actor, code, text, reason FROM audit")
        workspace.connection.executemany(
            "INSERT INTO audit (created_utc, actor, code, text, reason, station_id) VALUES (?, ?, ?, ?, ?, ?)",
            ((*event, station_ids[index % len(station_ids)]) for index in range(EVENT_COUNT * scale)),
        )
        last_audit_id = workspace.fetch_one("SELECT max(id) FROM audit")[0] - 100 * scale
        for index in range(LIST_LENGTH * scale):
            name = f"user{index}"
            copy_row(workspace, "accounts", "id = 1", name=name, name_key=name, role="viewer")
            copy_row(workspace, "api_tokens", "id = 1", name=name, name_key=name, digest=name)
            copy_row(workspace, "handovers", "id = 1", last_audit_id=last_audit_id)
            copy_row(workspace, "uploads", f"id = {parameters['upload_id']}", size_bytes=0)
            copy_row(workspace, "jobs", "id = 1")
            copy_row(workspace, "level_rules", "id = 1")
            copy_version(workspace, parameters["version_id"], number=index + 3)


@contextmanager
def serve_workspace(workspace):
    """Yield the address of a server in a thread of this process."""
    server = uvicorn.Server(uvicorn.Config(create_app(workspace), lifespan="off", log_level="warning"))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Session:
    """Calls every route, in an order in which each succeeds. `durations_s` and `byte_counts` are by route."""

    def __init__(self, workspace, client, parameters, scale):
        self.durations_s = defaultdict(lambda: math.inf)
        self.byte_counts = {}
        self._workspace = workspace
        self._client = client
        self._parameters = parameters
        self._scale = scale
        self._get_time_s = get_cpu_time_s if "--cpu" in sys.argv else time.perf_counter
        self._colleague = Signer(account="colleague")
        self._round = 0

    def run_round(self):
        self._round += 1
        self._call("POST /api/session", {"name": "chief", "password": PASSWORD})
        self._change_bulletins()
        for route in list_routes():
            if route.startswith("GET") and not route.endswith("/drift"):
                is_comparison = route.endswith("/comparison")
                query = {"first": self._parameters["version_id"], "second": self._parameters["other_id"]}
                self._call(route, params=query if is_comparison else None)
        self._change_observations()
        self._change_what_ifs()
        self._change_schemes()
        self._change_cycles()
        forecasts.run_basin_cycle(self._workspace, self._parameters["basin_id"])
        self._change_access()

    def _call(self, route, body=None, *, has_scheme=False, params=None, files=None, data=None, **parameters):
        method, path, *_ = route.format_map(self._parameters | parameters).split()
        if not has_scheme:
            versions.load_directory.cache_clear()
        start_s = self._get_time_s()
        response = self._client.request(method, path, json=body, params=params, files=files, data=data)
        self.durations_s[route] = min(self.durations_s[route], self._get_time_s() - start_s)
        if not response.is_success:
            raise RuntimeError(f"{route} gave status {response.status_code}: {response.text[:500]}")
        self.byte_counts[route] = len(response.content) + int(response.request.headers.get("content-length", 0))
        return response.json() if response.content and "json" in response.headers.get("content-type", "") else None

    def _change_bulletins(self):
        def change_bulletin(action, bulletin, **body):
            route = f"POST /api/bulletins/{{bulletin_id}}/{action}" if action else "PUT /api/bulletins/{bulletin_id}"
            return self._call(route, {"revision": bulletin["revision"], **body}, bulletin_id=bulletin["id"])

        draft = self._call("POST /api/bulletins", {"station_id": self._parameters["station_id"]})
        self._call("GET /api/bulletins/{bulletin_id}/drift", bulletin_id=draft["id"])
        draft = change_bulletin("update", change_bulletin("", draft, remark="Synthetic"))
        change_bulletin("discard", change_bulletin("return", draft, **REASON), **REASON)
        draft = life_cycle.create_draft(self._workspace, self._colleague, [self._parameters["station_id"]])
        issued = change_bulletin("issue", change_bulletin("approve", draft.model_dump(include={"id", "revision"})))
        self._call("POST /api/bulletins/{bulletin_id}/exports", bulletin_id=issued["id"])

    def _change_observations(self):
        """Each round revises every value."""
        route = "POST /api/stations/{station_id}"
        step_count = POSTED_STEP_COUNT * self._scale
        latest = observations.list_observations(self._workspace, self._parameters["station_id"], step_count)
        rain_mm = pd.Series(latest.series["rain_mm"], pd.Index(latest.times, name="time"), name="rain_mm").dropna()
        rows = [{"time": label.isoformat(), "values": {"rain_mm": mm + 0.01}} for label, mm in rain_mm.items()]
        self._call(f"{route}/observations", {"rows": rows})
        self._call(f"{route}/observation-files", files={"file": ("rain.csv", rain_mm.to_csv())})
        workbook = io.BytesIO()
        (rain_mm + 0.02).to_excel(workbook)
        self._call(f"{route}/observation-files (xlsx)", files={"file": ("rain.xlsx", workbook)})
        correction = {"action": "correct", "series": "rain_mm", "time": rows[-1]["time"], "value": 1.23}
        edit = self._call(f"{route}/edits", correction | REASON)
        self._call("POST /api/edits/{edit_id}/restore", REASON, edit_id=edit["id"])
        settings = self._call("GET /api/stations/{station_id}/settings")
        config = stations.get_delivered_context(self._workspace, self._parameters["station_id"]).config
        levels_m = {"warning": config.levels_m["warning"] + self._round / 100}
        self._call("PUT /api/stations/{station_id}/settings", settings | {"levels_m": levels_m})

    def _change_what_ifs(self):
        storm = {"rain": [{"total_mm": 60, "duration_h": 12}]}
        self._call("GET /stations/{station_id}/what-ifs")
        what_if_id = self._call("POST /api/stations/{station_id}/what-ifs", storm, has_scheme=True)["id"]
        self._call("POST /api/what-ifs/{what_if_id}/adopt", REASON, what_if_id=what_if_id)
        self._call("POST /api/basins/{basin_id}/withdraw-adoption", REASON)
        self._call("DELETE /api/what-ifs/{what_if_id}", what_if_id=what_if_id)

    def _change_schemes(self):
        """Jobs are only queued, and then cancelled."""
        version_route = "POST /api/versions/{version_id}"
        self._call("GET /api/versions/{version_id}/tuning")
        self._call(f"{version_route}/tuning", {"parameters": {"SM": 20 + self._round}}, has_scheme=True)
        rules_parameters = {"upload_id": self._parameters["rules_upload_id"]}
        queued_jobs = [
            self._call(f"{version_route}/tuned-fits", {"note": "Synthetic"}, has_scheme=True),
            self._call(f"{version_route}/documents", {"language": "zh"}),
            self._call("POST /api/uploads/{upload_id}/fits", {"name": "New basin"}),
            self._call(
                "POST /api/uploads/{upload_id}/level-rules", self._parameters["rules_request"], **rules_parameters
            ),
        ]
        for job in queued_jobs:
            self._call("POST /api/jobs/{job_id}/cancel", job_id=job["id"])
        self._call(f"{version_route}/publish", REASON)
        self._call("PUT /api/basins/{basin_id}/retirement", {"is_retired": False})
        content = synthetic.generate_hourly_basin(years=self._scale).to_csv()
        upload_id = self._call("POST /api/uploads", files={"files": ("record.csv", content)})["id"]
        self._call("PUT /api/uploads/{upload_id}/options", {"area_km2": 100}, upload_id=upload_id)
        self._call("DELETE /api/uploads/{upload_id}", upload_id=upload_id)
        rule_set_id = copy_row(self._workspace, "level_rules", "id = 1", directory="absent")
        self._call("DELETE /api/level-rules/{rule_set_id}", rule_set_id=rule_set_id)

    def _change_cycles(self):
        workspace = self._workspace
        self._call("POST /api/basins/{basin_id}/cycles")
        self._call("POST /api/polls")
        alerts.raise_alert(workspace, "cluster_lost", LocalizedText.render("Synthetic"))
        last_id = alerts.list_open_alerts(workspace, 0).last_id
        self._call("POST /api/alerts/{alert_id}/acknowledgement", alert_id=last_id)
        self._call("POST /api/alerts/acknowledgement", {"last_id": last_id})
        statement = "UPDATE alerts SET acknowledged_utc = NULL, acknowledged_by = NULL WHERE acknowledged_by = 'chief'"
        workspace.connection.execute(statement)
        self._call("POST /api/handovers", {"note": "Synthetic"})
        handover_id = handovers.create_handover(workspace, self._colleague).id
        self._call("POST /api/handovers/{handover_id}/acknowledge", {}, handover_id=handover_id)
        replay.start_replay(workspace, START_TIME, END_TIME)
        self._call("POST /api/replay/steps", {"time": START_TIME.isoformat()})
        workspace.connection.execute("UPDATE state SET replay_time = NULL")

    def _change_access(self):
        new_user = {"name": f"New {self._round}", "role": "viewer"}
        account_id = self._call("POST /api/accounts", new_user | {"password": PASSWORD})["id"]
        self._call("PATCH /api/accounts/{account_id}", {"role": "forecaster"}, account_id=account_id)
        self._call("DELETE /api/accounts/{account_id}/sessions", account_id=account_id)
        self._call("DELETE /api/tokens/{token_id}", token_id=self._call("POST /api/tokens", new_user)["id"])
        self._call("PUT /api/account/password", {"current_password": PASSWORD, "password": PASSWORD})
        self._call("DELETE /api/account/sessions")
        self._call("POST /api/session", {"name": "chief", "password": PASSWORD})
        self._call("DELETE /api/session")


def list_routes():
    """Return the method and path of every route that the application declares."""
    routers = [(prefix, router) for area in AREAS for prefix, router in (("/api", area.api), ("", area.pages))]
    declared = [
        f"{method} {prefix}{route.path}"
        for prefix, router in routers
        for route in router.routes
        for method in route.methods
    ]
    return [*declared, "GET /api/openapi.json", f"GET {STATIC_URL}/console.js"]


def measure_scale(template_directory, parameters, scale):
    directory = shutil.copytree(template_directory, template_directory.with_name(f"scale_{scale}"))
    with closing(Workspace(directory, settings=WorkspaceSettings())) as workspace:
        enlarge_workspace(workspace, parameters, scale)
        with serve_workspace(workspace) as url, httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
            gc.freeze()  # as the server does
            session = Session(workspace, client, parameters, scale)
            for _ in range(REPEAT_COUNT):
                session.run_round()
    if missing_routes := set(list_routes()) - session.durations_s.keys():
        raise RuntimeError(f"no request for the routes {sorted(missing_routes)}")
    return session


def print_table(small, large):
    print(f"{STATION_COUNT} and {STATION_COUNT * SCALES[1]} stations; the slowest route first.\n")
    print("| Route | Small, ms | Large, ms | Growth of time | Growth of bytes | Large over health |")
    print("|---|--:|--:|--:|--:|--:|")
    for route, large_s in sorted(large.durations_s.items(), key=lambda item: -item[1]):
        small_s = small.durations_s[route]
        byte_growth = max(large.byte_counts[route], 1) / max(small.byte_counts[route], 1)
        cells = f"{1e3 * small_s:.1f} | {1e3 * large_s:.1f} | {large_s / small_s:.1f} | {byte_growth:.1f}"
        print(f"| `{route}` | {cells} | {large_s / large.durations_s[PEER]:.1f} |")


def main():
    clock_time = pd.Timestamp((START_TIME + timedelta(minutes=30)).astimezone())
    staleness.get_clock_time = lambda: clock_time  # so that the demo's forecasts are current, and can be exported
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, threadpool_limits(1, "blas"):
        template_directory = Path(directory, "template")
        parameters = build_template(template_directory)
        print_table(*(measure_scale(template_directory, parameters, scale) for scale in SCALES))


if __name__ == "__main__":
    main()
