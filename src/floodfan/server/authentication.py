"""The identification of a request's user. A path that is not listed as public is refused without credentials."""

import secrets
from datetime import timedelta
from http import HTTPStatus
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.security.utils import get_authorization_scheme_param
from starlette.types import ASGIApp, Receive, Scope, Send

from floodfan.server.errors import RequestError
from floodfan.server.guards import parse_host_header
from floodfan.server.pages import render_page
from floodfan.server.request_limits import get_client_address
from floodfan.utils.messages import Message
from floodfan.workspace import credentials
from floodfan.workspace.accounts import User, has_administrator

PUBLIC_ROUTES = {("GET", "/api/health"), ("GET", "/api/openapi.json"), ("POST", "/api/session")}

_COOKIE_MAX_AGE = timedelta(days=400)  # the most that browsers allow; the server decides when a session ends
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}


class AuthenticationMiddleware:
    """Sets `request.state.user`, which is None only on a public path. It reads none of the request's body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        request.state.user = None
        response = await run_in_threadpool(_authenticate_request, request)
        await (response or self._app)(scope, receive, send)


def get_cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of a host, so the name has the port."""
    _, port = parse_host_header(request)
    return f"floodfan_session_{port}" if port else "floodfan_session"


def set_session_cookie(request: Request, response: Response, secret: str) -> None:
    """SameSite is Lax, so that a link in an alert opens its page. Origin reveals HTTPS that ends at a proxy."""
    response.set_cookie(
        get_cookie_name(request),
        secret,
        max_age=int(_COOKIE_MAX_AGE.total_seconds()),
        secure=request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",
    )


def _authenticate_request(request: Request) -> Response | None:
    """Return the response that replaces the route's, if there is one."""
    path = request.scope["path"]
    request.state.user = user = _find_user(request)
    request.app.state.rate_limiter.count_request(request)
    if path.startswith("/static/") or (request.method.replace("HEAD", "GET"), path) in PUBLIC_ROUTES:
        return None
    is_api = path.startswith("/api/")
    if user is None and is_api:
        raise RequestError(HTTPStatus.UNAUTHORIZED, Message("access.unauthenticated"), _CHALLENGE_HEADERS)
    if user is None:
        return _render_sign_in_page(request)
    return _exchange_token(request) if not is_api and "token" in request.query_params else None


def _find_user(request: Request) -> User | None:
    workspace = request.app.state.workspace
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer":
        if _is_startup_token(request, token):
            return credentials.OPERATOR
        return credentials.authenticate_api_token(workspace, token)
    if _is_startup_token(request, request.query_params.get("token")):
        return credentials.OPERATOR
    secret = request.cookies.get(get_cookie_name(request))
    return credentials.authenticate_session(workspace, secret) if secret else None


def _is_startup_token(request: Request, token: str | None) -> bool:
    state = request.app.state
    if not token or not secrets.compare_digest(token.strip().encode(errors="replace"), state.startup_token.encode()):
        return False
    return not has_administrator(state.workspace)


def _exchange_token(request: Request) -> Response:
    """Redirect to the same page without `token`. The start-up token opens a session, and an obsolete one is dropped."""
    query = urlencode([(name, value) for name, value in request.query_params.multi_items() if name != "token"])
    path = "/" + quote(request.scope["path"].lstrip("/"))  # two slashes would name another host
    response = RedirectResponse(f"{path}?{query}" if query else path, HTTPStatus.SEE_OTHER)
    if _is_startup_token(request, request.query_params["token"]):
        secret = credentials.sign_in_operator(request.app.state.workspace, get_client_address(request))
        set_session_cookie(request, response, secret)
    return response


def _render_sign_in_page(request: Request) -> Response:
    """The page takes the place of the requested one, and reloads it after the sign-in."""
    response = render_page(request, "sign_in.html", has_accounts=has_administrator(request.app.state.workspace))
    response.status_code = HTTPStatus.UNAUTHORIZED
    response.headers.update(_CHALLENGE_HEADERS)
    return response
