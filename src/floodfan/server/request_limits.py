"""The limits on the rate of requests and on the size of their bodies. docs/reference/http.md states them."""

import asyncio
import codecs
import math
import threading
import time
from http import HTTPStatus

import pydantic_core
from fastapi import Request
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from starlette import types
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from floodfan.server.errors import RequestError
from floodfan.utils.messages import Message
from floodfan.workspace.accounts import compute_name_key

MAX_BODY_BYTES = 2**20
MAX_UPLOAD_BYTES = 50 * 2**20
USER_RATE = RateLimitItemPerMinute(12_000)  # 20 screens on one account, at 4 requests a second, make 4,800
ANONYMOUS_RATE = RateLimitItemPerMinute(3_000)  # of one address
ADDRESS_PASSWORD_RATE = RateLimitItemPerMinute(60, 5)
NAME_PASSWORD_RATE = RateLimitItemPerMinute(5)  # of one name from one address

_BODY_TIMEOUT_S = 60  # of a body that is not an upload


class RateLimiter:
    """Its methods raise a RequestError with status 429."""

    def __init__(self) -> None:
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._lock = threading.Lock()  # without it, two threads can start the same expiry timer of MemoryStorage

    def count_request(self, request: Request) -> None:
        """A user has a quota apart from that of their address, so an anonymous client there cannot exhaust it."""
        if user := request.state.user:
            self._consume_quota(USER_RATE, "user", user.name)
        else:
            self._consume_quota(ANONYMOUS_RATE, "anonymous", get_client_address(request))

    def count_password_attempt(self, request: Request, name: str) -> None:
        """Both quotas are those of the client's address, so failures elsewhere never lock an account."""
        address = get_client_address(request)
        self._consume_quota(NAME_PASSWORD_RATE, "password", address, compute_name_key(name))
        self._consume_quota(ADDRESS_PASSWORD_RATE, "password", address)

    def reset_password_attempts(self, request: Request, name: str) -> None:
        self._limiter.clear(NAME_PASSWORD_RATE, "password", get_client_address(request), compute_name_key(name))

    def _consume_quota(self, rate: RateLimitItem, *keys: str) -> None:
        with self._lock:
            is_allowed = self._limiter.hit(rate, *keys)
        if not is_allowed:
            delay_s = max(math.ceil(self._limiter.get_window_stats(rate, *keys).reset_time - time.time()), 1)
            message = Message("access.too_many_requests", delay_s=delay_s)
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, message, {"Retry-After": str(delay_s)})


class BodyLimitMiddleware:
    """Runs after authentication. An upload is streamed, and any other body is read and checked before its route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        user = request.state.user
        if media_type == "multipart/form-data" and user and user.has_role("forecaster"):
            return await self._app(scope, _limit_body(request, receive, MAX_UPLOAD_BYTES), send)
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                body = await Request(scope, _limit_body(request, receive, MAX_BODY_BYTES)).body()
        except ClientDisconnect:
            return
        except TimeoutError:
            message = Message("access.body_timeout", timeout_s=_BODY_TIMEOUT_S)
            raise RequestError(HTTPStatus.REQUEST_TIMEOUT, message) from None
        if body and media_type.endswith("json"):
            _validate_json(body)
        pending_messages: list[types.Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> types.Message:
            return pending_messages.pop() if pending_messages else await receive()

        await self._app(scope, receive_again, send)


def get_client_address(request: Request) -> str:
    """Return the peer's address, or the one that a proxy of `trusted_proxies` has forwarded."""
    return request.client.host if request.client else ""


def _limit_body(request: Request, receive: Receive, max_bytes: int) -> Receive:
    """Refuse a Content-Length above `max_bytes` at once, and a chunked body when it exceeds that."""

    def validate_size(byte_count: float) -> None:
        if byte_count > max_bytes:
            message = Message("access.body_too_large", max_mb=max_bytes // 2**20)
            raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)

    if (length := request.headers.get("content-length", "")).isdecimal():
        validate_size(float(length))
    received_bytes = 0

    async def receive_with_limit() -> types.Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        validate_size(received_bytes)
        return message

    return receive_with_limit


def _validate_json(body: bytes) -> None:
    """Refuse what FastAPI's parser accepts but later code cannot handle: NaN, lone surrogates and deep nesting."""
    try:
        pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(HTTPStatus.BAD_REQUEST, Message("access.invalid_json", cause=str(error))) from None
