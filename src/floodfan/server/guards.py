"""The checks of a request's origin, and the security headers of its response. See docs/reference/http.md."""

import ipaddress
import re
import socket
import sqlite3
from collections.abc import Iterable
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette import types
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from floodfan.server.errors import RequestError, handle_error
from floodfan.utils.messages import Message

_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?")
_LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1"
_MAX_HOST_LENGTH = 260
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",  # also where a route sets its own policy
}


class GuardMiddleware:
    """Refuses WebSockets, foreign hosts and cross-site requests. It also answers the errors of inner middleware."""

    def __init__(self, app: ASGIApp, bound_host: str, allowed_hosts: Iterable[str]) -> None:
        self._app = app
        hosts = [*_LOOPBACK_HOSTS, bound_host, *allowed_hosts]
        if not is_loopback(bound_host):
            hosts += socket.gethostname(), f"{socket.gethostname()}.local"
        self._allowed_hosts = {host.lower().removesuffix(".") for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})

        has_response_started = False

        async def send_with_headers(message: types.Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                headers = MutableHeaders(scope=message)
                is_static = scope["path"].startswith("/static/") and message["status"] < 400
                headers.setdefault("Cache-Control", "max-age=31536000, immutable" if is_static else "no-store")
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        try:
            self._validate_host(request)
            if _is_cross_site(request):
                raise RequestError(HTTPStatus.FORBIDDEN, Message("access.cross_site"))
            await self._app(scope, receive, send_with_headers)
        except RequestError as error:
            await handle_error(request, error)(scope, receive, send_with_headers)
        except Exception as error:  # Starlette's own handler runs outside all middleware, with no headers or language
            if not has_response_started:
                await _build_failure_response(request, error)(scope, receive, send_with_headers)
            raise

    def _validate_host(self, request: Request) -> None:
        """A page of another site can reach this server under its own name, by DNS rebinding."""
        host, _ = parse_host_header(request)
        local_address, _ = request.scope.get("server") or (None, None)
        if not (host in self._allowed_hosts or (host == local_address and _parse_address(host))):
            raise RequestError(HTTPStatus.BAD_REQUEST, Message("access.foreign_host", host=host))


def _build_failure_response(request: Request, error: Exception) -> Response:
    """The error page reads the workspace's database, which may be the cause of `error`."""
    try:
        return handle_error(request, error)
    except sqlite3.Error:
        message = Message("workspace.unexpected_error", name=type(error).__name__)
        return PlainTextResponse(str(message), HTTPStatus.INTERNAL_SERVER_ERROR)


def parse_host_header(request: Request) -> tuple[str, str | None]:
    """Return the host in lower case, which is empty if the header is malformed, and any port."""
    header = request.headers.get("host", "").lower()
    if len(header) > _MAX_HOST_LENGTH or not (match := _HOST_PATTERN.fullmatch(header)):
        return "", None
    return (match["ipv6"] or match["name"]).removesuffix("."), match["port"]


def is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_cross_site(request: Request) -> bool:
    """Another port of the same host is another site. A link to a page is allowed, since pages change nothing.

    Browsers send Sec-Fetch-Site only over HTTPS or to loopback, but Origin with every request that is not a GET.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not (is_link and not request.scope["path"].startswith("/api/"))
    origin = headers.get("origin")
    return origin is not None and origin.lower().partition("://")[2] != headers["host"].lower()
