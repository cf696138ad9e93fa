"""The server process: its socket, its lock on the workspace, its log and its shutdown."""

import errno
import gc
import logging
import re
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import NamedTuple

import uvicorn
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from floodfan.server.app import create_app
from floodfan.utils.errors import InputError, describe_os_error
from floodfan.utils.messages import Message
from floodfan.workspace.accounts import has_administrator
from floodfan.workspace.credentials import SECRET_PATTERN
from floodfan.workspace.store import Workspace

LOG_NAME = "server.log"

_LOCK_NAME = ".server.lock"
_MAX_LOG_BYTES = 5 * 2**20
_LOG_BACKUP_COUNT = 3
_SHUTDOWN_TIMEOUT_S = 10  # for the requests in progress
_KEEP_ALIVE_TIMEOUT_S = 75  # above the pages' polling interval, and a proxy's usual 60 s
_THREAD_SWITCH_INTERVAL_S = 0.0005  # beside a what-if, a short request waits this long after each query
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class TlsFiles(NamedTuple):
    """PEM files."""

    certificate_path: Path
    key_path: Path | None  # None if the certificate's file has the key

    def validate_contents(self) -> None:
        """Refuse an encrypted key too: a service has no terminal at which to ask for its password."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate_path, self.key_path, password="")
        except OSError as error:
            paths = [path for path in self if path]
            raise InputError(Message("access.invalid_tls_files", paths=paths, cause=describe_os_error(error))) from None


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. With `port` 0, the system selects a free one."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(Message("access.port_in_use", port=port)) from None
        raise InputError(Message("access.cannot_listen", host=host, port=port, cause=str(error))) from None
    except TypeError as error:  # `host` cannot be encoded
        raise InputError(Message("access.cannot_listen", host=host, port=port, cause=str(error))) from None
    # Connections inherit this. asyncio does not set it on such a socket, and each response would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(
    workspace: Workspace, listener: socket.socket, host: str, tls: TlsFiles | None, on_start: Callable[[str], None]
) -> None:
    """Serve `workspace` on `listener`, which is bound to `host`, until SIGINT or SIGTERM.

    `on_start` receives the URL once requests are answered. It has the start-up token, if that is valid.
    """
    workspace.validate_restored()
    with _lock_workspace(workspace), _write_log(workspace.directory / LOG_NAME):
        app = create_app(workspace, host)
        url_host = _LOOPBACK_OF_WILDCARD.get(host, host)
        url_host = f"[{url_host}]" if ":" in url_host else url_host
        url = f"{'https' if tls else 'http'}://{url_host}:{listener.getsockname()[1]}/"
        if not has_administrator(workspace):
            url += f"?token={app.state.startup_token}"
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL may have the start-up token
            server_header=False,
            proxy_headers=False,  # the application reads them, from `trusted_proxies` only
            ssl_certfile=tls.certificate_path if tls else None,
            ssl_keyfile=tls.key_path if tls else None,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        server = _NotifyingServer(config, lambda: on_start(url))
        # uvicorn raises a signal again after its shutdown, and the default handlers would then skip the cleanup.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # a full collection of the libraries' objects would stall every request for 0.2 s
        sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)
        with threadpool_limits(1, "blas"):  # requests and workers already share the cores
            server.run([listener])


class _NotifyingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_start: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_start = on_start

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_start()


class RedactingFormatter(logging.Formatter):
    """Removes tokens and session secrets. A password is a SecretStr, which no traceback shows."""

    def format(self, record: logging.LogRecord) -> str:
        return re.sub(SECRET_PATTERN, "[redacted]", super().format(record))


@contextmanager
def _lock_workspace(workspace: Workspace) -> Iterator[None]:
    """The operating system releases the lock if the process is killed."""
    lock = FileLock(workspace.directory / _LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(Message("access.already_served", directory=workspace.directory)) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _write_log(path: Path) -> Iterator[None]:
    """Write warnings and errors to standard error, and to the rotating file `path`."""
    handlers = (
        logging.StreamHandler(sys.stderr),
        RotatingFileHandler(path, maxBytes=_MAX_LOG_BYTES, backupCount=_LOG_BACKUP_COUNT, encoding="utf-8"),
    )
    for handler in handlers:
        handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logging.root.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logging.root.removeHandler(handler)
            handler.close()
