"""The start-up token, sessions, API tokens and roles, through the HTTP API and in a browser."""

import re

import pytest
from fastapi.routing import APIRoute, iter_route_contexts
from fastapi.testclient import TestClient

from floodfan.server.app import create_app
from floodfan.server.authentication import PUBLIC_ROUTES
from floodfan.server.pages import STATIC_URL
from floodfan.workspace.accounts import ROLES
from floodfan.workspace.credentials import create_session
from floodfan.workspace.store import Workspace

PASSWORD = "synthetic pass 1"
ADMINISTRATOR = {"name": "admin_1", "role": "administrator", "password": PASSWORD}
# Besides these, a viewer may only GET.
VIEWER_CHANGES = {
    ("DELETE", "/api/session"),
    ("PUT", "/api/account/password"),
    ("DELETE", "/api/account/sessions"),
    ("POST", "/api/versions/{version_id}/documents"),
}


@pytest.fixture
def workspace(tmp_path, fast_password_hash):
    return Workspace(tmp_path / "workspace", create=True)


def create_anonymous_client(app, base_url="http://127.0.0.1", address="127.0.0.1"):
    return TestClient(app, base_url=base_url, follow_redirects=False, client=(address, 50000))


def sign_in(client, name="admin_1", password=PASSWORD, **options):
    return client.post("/api/session", json={"name": name, "password": password}, **options)


def list_required_roles(app):
    """Return the role that each method and path declares, or None."""
    contexts = [context for context in iter_route_contexts(app.routes) if isinstance(context.original_route, APIRoute)]
    roles = {}
    for context in contexts:
        scopes = [scope for child in context.dependant.dependencies for scope in child.own_oauth_scopes or ()]
        roles |= {(method, context.path): max(scopes, key=ROLES.index, default=None) for method in context.methods}
    return roles


def test_every_route_declares_a_role(app):
    roles = list_required_roles(app)
    public_routes = {("GET", "/api/health"), ("GET", "/api/openapi.json"), ("POST", "/api/session")}
    assert {route for route, role in roles.items() if role is None} == public_routes == PUBLIC_ROUTES
    assert {route for route, role in roles.items() if role == "viewer" and route[0] != "GET"} <= VIEWER_CHANGES
    assert {method for method, path in roles if not path.startswith("/api/")} == {"GET"}
    administrative_roles = {role for (_, path), role in roles.items() if re.match("(/api)?/(accounts|tokens)", path)}
    assert administrative_roles == {"administrator"}
    contexts = iter_route_contexts(app.routes)
    assert [context.path for context in contexts if not isinstance(context.original_route, APIRoute)] == [STATIC_URL]


def test_every_route_admits_exactly_its_roles(app, workspace, create_client):
    clients = {None: create_anonymous_client(app)} | {role: create_client(role) for role in ROLES}
    for (method, path), required_role in list_required_roles(app).items():
        if (method, path) in PUBLIC_ROUTES:
            continue
        for account_id, (role, client) in enumerate(clients.items()):
            status = client.request(method, re.sub(r"{\w+}", "999", path)).status_code
            if role is None:
                assert status == 401, (method, path)
            elif ROLES.index(role) < ROLES.index(required_role):
                assert status == 403, (method, path, role)
            else:
                assert status not in (401, 403, 500), (method, path, role)
            if role and (method, path) in VIEWER_CHANGES:
                client.cookies = {"floodfan_session": create_session(workspace, account_id)}


def test_anonymous_client_reads_only_public_paths(app):
    client = create_anonymous_client(app)
    assert client.get("/api/health").json() == {"status": "ok"}
    assert client.get(f"{STATIC_URL}/console.css").status_code == 200
    document = client.get("/api/openapi.json").json()
    assert set(document["components"]["securitySchemes"]) == {"bearer", "query", "session"}
    assert {"bearer": ["administrator"]} in document["paths"]["/api/accounts"]["get"]["security"]
    assert client.get("/api/unknown").json()["code"] == "access.unauthenticated"
    assert client.get(f"{STATIC_URL}/%2e%2e/app.py").status_code == 404
    assert 'name="token"' in client.get("/accounts").text


def test_startup_token_is_exchanged_for_a_cookie_on_pages_only(app):
    client = create_anonymous_client(app, "http://127.0.0.1:8001")
    token = app.state.startup_token
    response = client.get(f"/api/account?token={token}")
    assert response.json() == {"name": "operator", "role": "administrator", "has_account": False}
    assert not client.cookies
    for wrong_token in token[:-1], "", "令牌":
        assert client.get(f"/account?token={wrong_token}").status_code == 401
    response = client.get(f"/account?lang=zh&token={token}")
    assert (response.status_code, response.headers["location"]) == (303, "/account?lang=zh")
    assert re.fullmatch(r"floodfan_session_8001=\w+; HttpOnly; .*SameSite=lax", response.headers["set-cookie"])
    assert token not in response.headers["set-cookie"]
    assert client.get("/account").status_code == 200
    assert client.get("/account?token=obsolete").headers["location"] == "/account"
    assert client.get("http://127.0.0.1:8001//localhost/?token=obsolete").headers["location"] == "/localhost/"
    assert client.get("http://127.0.0.1:8002/account").status_code == 401


def test_restart_keeps_sessions_and_replaces_the_startup_token(app, workspace):
    client = create_anonymous_client(app)
    client.get(f"/?token={app.state.startup_token}")
    restarted = create_anonymous_client(create_app(Workspace(workspace.directory)))
    assert restarted.get(f"/api/account?token={app.state.startup_token}").status_code == 401
    restarted.cookies = client.cookies
    assert restarted.get("/api/account").status_code == 200


def test_first_administrator_invalidates_the_startup_token_and_its_sessions(app, client):
    browser_client = create_anonymous_client(app)
    browser_client.get(f"/?token={app.state.startup_token}")
    assert client.post("/api/accounts", json=ADMINISTRATOR).status_code == 201
    assert client.get("/api/account").status_code == 401
    assert browser_client.get("/api/account").status_code == 401
    assert browser_client.get(f"/?token={app.state.startup_token}").status_code == 401
    assert sign_in(browser_client).status_code == 204
    assert browser_client.get("/api/account").json() == {
        "name": "admin_1",
        "role": "administrator",
        "has_account": True,
    }
    cookies = dict(browser_client.cookies)
    browser_client.delete("/api/session")
    browser_client.cookies = cookies
    assert browser_client.get("/api/account").status_code == 401


def test_cookie_is_secure_over_https(app, client):
    client.post("/api/accounts", json=ADMINISTRATOR)
    assert "Secure" in sign_in(create_anonymous_client(app, "https://localhost")).headers["set-cookie"]
    behind_proxy = sign_in(create_anonymous_client(app), headers={"Origin": "https://127.0.0.1"})
    assert "Secure" in behind_proxy.headers["set-cookie"]


def test_api_token_has_its_role_and_is_shown_once(app, client):
    token = client.post("/api/tokens", json={"name": "feed", "role": "forecaster"}).json()
    feed = create_anonymous_client(app)
    assert feed.get(f"/api/account?token={token['token']}").status_code == 401
    feed.headers["Authorization"] = f"Bearer {token['token']}"
    assert feed.get("/api/account").json()["name"] == "token:feed"
    assert feed.get("/api/tokens").json()["code"] == "access.forbidden"
    assert token["token"] not in client.get("/api/tokens").text + client.get("/accounts").text
    assert client.delete(f"/api/tokens/{token['id']}").status_code == 204
    assert feed.get("/api/account").status_code == 401


@pytest.mark.parametrize("is_proxy_trusted", [False, True])
def test_failed_sign_ins_throttle_only_their_address(workspace, is_proxy_trusted):
    if is_proxy_trusted:
        (workspace.directory / "workspace.toml").write_text('trusted_proxies = ["127.0.0.0/24"]', "utf-8")
    app = create_app(Workspace(workspace.directory))
    client = create_anonymous_client(app)
    client.post(f"/api/accounts?token={app.state.startup_token}", json=ADMINISTRATOR)
    headers = {"X-Forwarded-For": "127.1.0.1"}
    assert [sign_in(client, password="wrong", headers=headers).status_code for _ in range(6)] == [401] * 5 + [429]
    assert 0 < int(sign_in(client, "ADMIN_1", headers=headers).headers["retry-after"]) <= 60
    assert sign_in(client, headers={"X-Forwarded-For": "127.1.0.2"}).status_code == (204 if is_proxy_trusted else 429)
    assert sign_in(create_anonymous_client(app, address="127.2.0.1")).status_code == 204


def test_attempts_with_many_names_are_throttled(app):
    client = create_anonymous_client(app)
    assert [sign_in(client, f"name_{index}").status_code for index in range(61)] == [401] * 60 + [429]


def test_team_is_set_up_and_signs_in_with_a_browser(app, page):
    from playwright.sync_api import expect

    def submit_form(selector, name=None):
        form = page.locator(selector)
        if name:
            form.locator("[name=name]").fill(name)
        for field in form.locator("[type=password]").all():
            field.fill(PASSWORD)
        page.keyboard.press("Enter")

    page.context.clear_cookies()
    page.goto("/accounts")
    page.locator("[name=token]").fill(app.state.startup_token)
    page.keyboard.press("Enter")
    page.locator("[data-dialog=create-account]").click()
    assert page.url.endswith("/accounts")
    submit_form("#create-account", "admin_1")

    page.locator("#sign-in").wait_for()
    submit_form("#sign-in", "unknown")
    expect(page.locator(".form-error")).not_to_be_empty()
    submit_form("#sign-in", "admin_1")
    page.locator("[data-dialog=create-account]").click()
    submit_form("#create-account", "值班员甲")
    page.locator("tr", has_text="值班员甲").locator("[data-dialog=disable-account]").click()
    page.keyboard.press("Enter")
    expect(page.locator("[data-dialog=enable-account]")).to_have_count(1)
    page.locator("[data-dialog=create-token]").click()
    submit_form("#create-token", "feed")
    expect(page.locator("#new-token input")).to_have_value(re.compile("^ff_"))

    app.state.workspace.connection.execute("DELETE FROM sessions")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # polls at once
    expect(page.locator("#sign-in")).to_be_visible()
