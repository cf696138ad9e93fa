"""The guards of hosts and origins, the security headers, and the limits of size and rate."""

import asyncio
import mimetypes
import socket

import pytest
from assertions import raises_input_error
from fastapi import Response, UploadFile
from fastapi.testclient import TestClient
from limits import RateLimitItemPerMinute
from starlette.websockets import WebSocketDisconnect

from floodfan.server import request_limits
from floodfan.server.app import create_app
from floodfan.server.dependencies import Forecaster
from floodfan.server.pages import STATIC_URL
from floodfan.server.request_limits import MAX_BODY_BYTES, MAX_UPLOAD_BYTES
from floodfan.utils.messages import Message
from floodfan.workspace.credentials import NewApiToken, create_api_token
from floodfan.workspace.store import Workspace

JSON = "application/json"
MULTIPART = "multipart/form-data; boundary=b"
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
CHUNK = b" " * 2**19


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guards")
    (directory / "workspace.toml").write_text('allowed_hosts = ["Flood.Example"]', "utf-8")
    app = create_app(Workspace(directory, create=True))

    @app.post("/api/test-upload")
    def measure_upload(user: Forecaster, file: UploadFile) -> int:
        return file.size

    @app.get("/api/test-failure")
    def raise_error() -> None:
        raise KeyError("/private/path")

    @app.get("/test-policy")
    def set_own_policy() -> Response:
        return Response(headers={"Content-Security-Policy": "sandbox"})

    return app


def post_chunks(app, path, headers, chunks):
    """Call `app` directly, since TestClient joins the chunks. Return the status, and the count of chunks it read."""
    read_count = 0
    statuses = []

    async def receive_chunk():
        nonlocal read_count
        if read_count == len(chunks):
            await asyncio.Event().wait()
        read_count += 1
        return {"type": "http.request", "body": chunks[read_count - 1], "more_body": True}

    async def record_status(message):
        statuses.append(message.get("status"))

    raw_headers = [(name.encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()]
    scope = {"type": "http", "scheme": "http", "method": "POST", "path": path, "query_string": b""}
    asyncio.run(app(scope | {"headers": raw_headers}, receive_chunk, record_status))
    return statuses[0], read_count


@pytest.mark.parametrize("host", ["localhost:8765", "LOCALHOST.", "127.0.0.1", "[::1]:8765", "flood.example:443"])
def test_own_host_is_accepted(client, host):
    assert client.get("/api/account", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "localhost:80@other.example", "localhost/x", "", "127.0.0.9"]
)
def test_foreign_host_is_refused(client, host):
    assert client.get("/api/health", headers={"Host": host}).json()["code"] == "access.foreign_host"
    assert client.get("/account", headers={"Host": host}).status_code == 400


def test_server_bound_to_all_addresses_accepts_the_machines_name_and_address(app, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Duty-PC")
    client = TestClient(create_app(app.state.workspace, "0.0.0.0"), base_url="http://127.0.0.9")
    hosts = "duty-pc:8765", "127.0.0.9", "127.0.0.10", "other.example"
    assert [client.get("/api/health", headers={"Host": host}).status_code for host in hosts] == [200, 200, 400, 400]


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ('allowed_hosts = ["flood.example:8765"]', "access.invalid_allowed_host"),
        ('allowed_hosts = ["*"]', "access.invalid_allowed_host"),
        ('trusted_proxies = ["*"]', "access.invalid_trusted_proxy"),
    ],
)
def test_invalid_setting_is_refused(tmp_path, setting, code):
    (tmp_path / "workspace.toml").write_text(setting, "utf-8")
    with raises_input_error(code):
        Workspace(tmp_path, create=True)


@pytest.mark.parametrize(
    ("method", "path", "headers", "expected_status"),
    [
        ("DELETE", "/api/session", {"Sec-Fetch-Site": "same-origin"}, 204),
        ("DELETE", "/api/session", {"Origin": "http://127.0.0.1"}, 204),
        ("DELETE", "/api/session", {"Sec-Fetch-Site": "same-site"}, 403),
        ("DELETE", "/api/session", {"Origin": "http://127.0.0.1:8001"}, 403),
        ("DELETE", "/api/session", {"Origin": "null"}, 403),
        ("POST", "/api/session", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", "/api/account", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", "/account", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("GET", "/account", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_only_a_link_to_a_page_may_come_from_another_site(client, method, path, headers, expected_status):
    assert client.request(method, path, headers=headers).status_code == expected_status


def test_websocket_is_refused(client):
    with pytest.raises(WebSocketDisconnect) as raised, client.websocket_connect("ws://127.0.0.1/api/account"):
        pass
    assert raised.value.code == 1008


def test_responses_have_security_headers(client):
    for response in client.get("/account"), client.get("/api/unknown"), client.get("/", headers={"Host": "other"}):
        directives = response.headers["content-security-policy"].split("; ")
        assert {"script-src 'self'", "frame-ancestors 'none'"} <= set(directives)
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["referrer-policy"] == "no-referrer"
        assert response.headers["cache-control"] == "no-store"
    assert "immutable" in client.get(f"{STATIC_URL}/console.js").headers["cache-control"]
    assert client.get("/test-policy").headers["content-security-policy"] == "sandbox"


def test_unexpected_error_has_security_headers_and_the_requests_language(app, client):
    lenient_client = TestClient(app, "http://127.0.0.1", raise_server_exceptions=False, headers=client.headers)
    response = lenient_client.get("/api/test-failure?lang=zh")
    assert response.status_code == 500
    assert response.json()["message"] == Message("workspace.unexpected_error", name="KeyError").render("zh")
    assert (response.headers["x-content-type-options"], response.headers["cache-control"]) == ("nosniff", "no-store")
    with pytest.raises(KeyError):  # which the server logs
        client.get("/api/test-failure")


def test_static_files_have_their_media_types_despite_the_windows_registry(app, client, monkeypatch):
    mimetypes.init()
    for suffix in ".js", ".css", ".svg":
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    create_app(app.state.workspace)
    for name, expected in ("console.js", "text/javascript"), ("console.css", "text/css"), ("icon.svg", "image/svg+xml"):
        assert client.get(f"{STATIC_URL}/{name}").headers["content-type"].partition(";")[0] == expected


@pytest.mark.parametrize(
    "body",
    [b'{"name": NaN}', b'{"name": "\\ud800"}', b'{"\\udc00": 1}', b"[" * 5000 + b"]" * 5000, b"\xff", b"9" * 5000],
    ids=["nan", "surrogate", "surrogate_key", "nesting", "encoding", "long_integer"],
)
def test_unusable_json_is_refused(client, body):
    response = client.post("/api/tokens", content=body, headers={"Content-Type": JSON})
    assert (response.status_code, response.json()["code"]) == (400, "access.invalid_json")


def test_json_with_a_byte_order_mark_is_accepted_up_to_the_limit(client):
    body = '{"name": "报汛", "role": "viewer"}'.encode("utf-8-sig").ljust(MAX_BODY_BYTES)
    assert client.post("/api/tokens", content=body, headers={"Content-Type": JSON}).json()["name"] == "报汛"


def test_upload_may_exceed_the_limit_of_other_bodies(client):
    assert client.post("/api/test-upload", files={"file": CHUNK * 4}).json() == 2**21


@pytest.mark.parametrize(
    ("role", "path", "content_type", "max_bytes"),
    [
        ("forecaster", "/api/tokens", JSON, MAX_BODY_BYTES),
        ("forecaster", "/api/test-upload", MULTIPART, MAX_UPLOAD_BYTES),
        ("viewer", "/api/test-upload", MULTIPART, MAX_BODY_BYTES),
        (None, "/api/session", MULTIPART, MAX_BODY_BYTES),
    ],
)
def test_large_body_is_refused_before_more_than_its_limit_is_read(app, role, path, content_type, max_bytes):
    headers = {"content-type": content_type}
    if role:
        token = create_api_token(app.state.workspace, "test", NewApiToken(name=f"{role} {max_bytes}", role=role))
        headers["authorization"] = f"Bearer {token.token}"
    chunks = [PART_HEADER, *[CHUNK] * 200]
    assert post_chunks(app, path, headers, chunks) == (413, 1 + max_bytes // len(CHUNK))
    assert post_chunks(app, path, headers | {"content-length": str(max_bytes + 1)}, chunks) == (413, 0)


def test_anonymous_upload_is_not_read(app):
    assert post_chunks(app, "/api/test-upload", {"content-type": MULTIPART}, [PART_HEADER, CHUNK]) == (401, 0)


def test_stalled_body_times_out(app, monkeypatch):
    monkeypatch.setattr(request_limits, "_BODY_TIMEOUT_S", 0.01)
    assert post_chunks(app, "/api/session", {"content-type": JSON}, [b"{"])[0] == 408


def test_anonymous_requests_do_not_use_a_users_quota(app, client, monkeypatch):
    monkeypatch.setattr(request_limits, "ANONYMOUS_RATE", RateLimitItemPerMinute(2))
    monkeypatch.setattr(request_limits, "USER_RATE", RateLimitItemPerMinute(3))
    anonymous = TestClient(app, base_url="http://127.0.0.1")
    assert [anonymous.get("/api/account").status_code for _ in range(3)] == [401, 401, 429]
    assert [client.get("/api/account").status_code for _ in range(4)] == [200, 200, 200, 429]
