"""The language of a request: its parameter `lang`, or else its cookie, the workspace's setting or the browser's."""

import re

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from floodfan.utils.messages import LANGUAGES, using_language

LANGUAGE_COOKIE = "floodfan_language"


class LanguageMiddleware:
    def __init__(self, app: ASGIApp, default_language: str | None) -> None:
        self._app = app
        self._default_language = default_language

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        candidates = (
            request.query_params.get("lang"),
            request.cookies.get(LANGUAGE_COOKIE),
            self._default_language,
            *re.findall(r"(?:^|,)\s*([a-z]{2})\b", request.headers.get("accept-language", "").lower()),
        )
        with using_language(next((code for code in candidates if code in LANGUAGES), LANGUAGES[0]) or LANGUAGES[0]):
            await self._app(scope, receive, send)
