"""The ASGI application: its routes, middleware and static files."""

import mimetypes

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.middleware.gzip import GZipMiddleware
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from floodfan import __version__
from floodfan.server.authentication import AuthenticationMiddleware
from floodfan.server.errors import ERROR_RESPONSES, add_error_handlers
from floodfan.server.guards import GuardMiddleware
from floodfan.server.language import LanguageMiddleware
from floodfan.server.pages import STATIC_DIRECTORY, STATIC_URL
from floodfan.server.request_limits import BodyLimitMiddleware, RateLimiter
from floodfan.server.routes import (
    access,
    bulletin_scores,
    bulletins,
    cycles,
    handovers,
    jobs,
    level_rules,
    overview,
    schemes,
    stations,
    uploads,
    what_ifs,
)
from floodfan.workspace.credentials import generate_secret
from floodfan.workspace.store import Workspace

AREAS = (
    overview,
    stations,
    what_ifs,
    bulletin_scores,
    bulletins,
    handovers,
    schemes,
    uploads,
    jobs,
    level_rules,
    cycles,
    access,
)
# The Windows registry can map these to text/plain, and browsers then refuse the files.
_STATIC_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def create_app(workspace: Workspace, host: str = "127.0.0.1") -> FastAPI:
    """Return the application of `workspace`. Its cycles and fits run between the start and the end of its lifespan.

    `host` is the address or name to which the server is bound. The start-up token is `app.state.startup_token`.
    """
    app = FastAPI(
        title="floodfan",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,  # both viewers load their scripts from the internet
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.workspace = workspace
    app.state.startup_token = generate_secret()
    app.state.rate_limiter = RateLimiter()
    for area in AREAS:
        app.include_router(area.api, prefix="/api", responses=ERROR_RESPONSES)
        app.include_router(area.pages, include_in_schema=False)
    app.mount(STATIC_URL, StaticFiles(directory=STATIC_DIRECTORY))
    for suffix, media_type in _STATIC_MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    add_error_handlers(app)
    # A request passes through these from the last to the first.
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(AuthenticationMiddleware)
    app.add_middleware(GuardMiddleware, bound_host=host, allowed_hosts=workspace.settings.allowed_hosts)
    app.add_middleware(LanguageMiddleware, default_language=workspace.settings.language)
    app.add_middleware(ProxyHeadersMiddleware, trusted_hosts=workspace.settings.trusted_proxies)
    return app
