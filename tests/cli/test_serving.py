"""The commands `serve`, `workspace user` and `workspace backup`."""

import io
import logging
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial

import httpx2
import pytest

from floodfan.server.running import RedactingFormatter
from floodfan.workspace import accounts, credentials
from floodfan.workspace.store import Workspace

PASSWORD = "synthetic pass 1"


@pytest.fixture(autouse=True)
def restore_signal_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def run_user(run_command, monkeypatch, fast_password_hash):
    def run_with_password(*arguments, password=PASSWORD):
        monkeypatch.setattr(sys, "stdin", io.StringIO(f"{password}\r\n"))
        run_command("workspace", "user", *arguments)
        return run_command.error_codes

    return run_with_password


@contextmanager
def start_server(*arguments):
    """Yield the process and the line that it prints."""
    command = [sys.executable, "-m", "floodfan", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("openssl"), reason="needs SIGTERM and openssl")
def test_server_is_killed_then_restarted_with_an_account_and_tls(tmp_path, run_command, run_user):
    directory = tmp_path / "值班"
    with start_server(directory) as (_, url):
        origin, token = re.fullmatch(r"(http://127\.0\.0\.1:\d+)/\?token=(\w+)", url).groups()
        assert httpx2.get(f"{origin}/api/account?token={token}", trust_env=False).json()["name"] == "operator"
        run_command("serve", directory, "--port", 0)
        assert run_command.error_codes == ["access.already_served"]
        assert run_user(directory, "admin_1", "--role", "administrator") == []
        assert httpx2.get(f"{origin}/api/account?token={token}", trust_env=False).status_code == 401
        assert run_command("workspace", "backup", directory, "--out", tmp_path / "backup")[0] == 0
    assert accounts.has_administrator(Workspace(tmp_path / "backup"))

    certificate_path = tmp_path / "certificate.pem"
    key_path = tmp_path / "key.pem"
    options = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-out", certificate_path, "-keyout", key_path], check=True)
    arguments = directory, "--tls-certificate", certificate_path, "--tls-key", key_path, "--language", "zh"
    with start_server(*arguments) as (process, url):
        assert re.fullmatch(r"https://127\.0\.0\.1:\d+/", url)
        with httpx2.Client(verify=ssl.create_default_context(cafile=certificate_path), trust_env=False) as client:
            assert '<html lang="zh-CN">' in client.get(url).text
            assert client.post(f"{url}api/session", json={"name": "admin_1", "password": PASSWORD}).status_code == 204
        process.terminate()
        assert process.wait(60) == 0
        assert process.stdout.read() == ""
    assert (directory / "server.log").read_text("utf-8") == ""


def test_demo_opens_no_browser_without_a_terminal_and_is_removed(tmp_path, run_command, monkeypatch):
    def start_and_interrupt(workspace, listener, host, tls, on_start):
        assert workspace.directory.parent == tmp_path.resolve()
        on_start("URL")
        raise KeyboardInterrupt

    monkeypatch.setattr("floodfan.demo.workspace.create_demo_workspace", partial(Workspace, create=True))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("floodfan.server.running.run_server", start_and_interrupt)
    monkeypatch.setattr("floodfan.cli.serving._open_browser", pytest.fail)
    assert run_command("serve", "--port", 0) == (0, "URL\n", "")
    assert list(tmp_path.iterdir()) == []


def test_busy_port_is_one_error_and_creates_no_workspace(tmp_path, run_command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run_command("serve", tmp_path / "new", "--port", listener.getsockname()[1])[0] == 2
    assert run_command.error_codes == ["access.port_in_use"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--host", ""], "access.empty_host"),
        (["--host", "0.0.0.0"], "access.tls_required"),
        (["--tls-key", __file__], "access.key_without_certificate"),
        (["--tls-certificate", __file__], "access.invalid_tls_files"),
        ([], "workspace.directory_in_use"),
    ],
)
def test_invalid_serve_argument_is_refused(tmp_path, run_command, options, code):
    (tmp_path / "notes.txt").touch()
    run_command("serve", tmp_path, "--port", 0, *options)
    assert run_command.error_codes[0] == code


def test_user_command_creates_an_account_and_resets_a_disabled_one(tmp_path, run_user):
    workspace = Workspace(tmp_path, create=True)
    assert run_user(tmp_path, "admin_1") == ["access.missing_role"]
    assert run_user(tmp_path, "", "--role", "administrator") == ["access.invalid_name"]
    assert run_user(tmp_path, "admin_1", "--role", "administrator", password="x" * 129) == ["access.invalid_password"]
    assert run_user(tmp_path, "admin_1", "--role", "administrator") == []
    assert run_user(tmp_path, "approver_1", "--role", "approver") == []
    accounts.update_account(workspace, "test", 2, accounts.AccountUpdate(is_enabled=False))
    assert run_user(tmp_path, "Approver_1", password="合成的口令 synthetic") == []
    secret = credentials.sign_in(workspace, credentials.SignIn(name="approver_1", password="合成的口令 synthetic"), "")
    assert credentials.authenticate_session(workspace, secret).role == "approver"


def test_log_redacts_secrets_in_tracebacks():
    error = ValueError(f"/?token={credentials.generate_secret()}")
    record = logging.makeLogRecord({"exc_info": (ValueError, error, None)})
    assert RedactingFormatter().format(record).endswith("ValueError: /?token=[redacted]")
