"""The command `serve`, and the commands that administer a workspace."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from floodfan.cli.options import Language, OutputDirectory
from floodfan.cli.terminal import print_message, print_written
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan.workspace.store import Workspace

DEFAULT_PORT = 8765

WorkspaceDirectory = Annotated[Path, Argument(metavar="WORKSPACE", help="The directory that serve created.")]

workspace_app = typer.Typer(help="Administer the workspace of a duty console.", no_args_is_help=True)


def run_serve(
    directory: Annotated[
        Path | None,
        Argument(metavar="WORKSPACE", help="The directory of the data. It is created if new. Without it, a demo."),
    ] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = DEFAULT_PORT,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 admits other machines.")] = "127.0.0.1",
    tls_certificate: Annotated[Path | None, Option(metavar="FILE.pem", help="Serve HTTPS with this chain.")] = None,
    tls_key: Annotated[
        Path | None, Option(metavar="FILE.pem", help="The private key, unless the certificate's file has it.")
    ] = None,
    allow_plain_http: Annotated[
        bool, Option("--allow-plain-http", help="Admit other machines without TLS, on a trusted network.")
    ] = False,
    language: Language = "",
) -> None:
    """Open the duty console in a browser, with its HTTP API."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it also removes a demo that is being built
    with suppress(KeyboardInterrupt):
        from floodfan.server.guards import is_loopback
        from floodfan.server.running import TlsFiles, open_listener, run_server

        if not host.strip():  # which would bind all addresses, as when a script's variable is unset
            raise InputError(Message("access.empty_host"))
        if tls_key and not tls_certificate:
            raise InputError(Message("access.key_without_certificate"))
        if tls := TlsFiles(tls_certificate, tls_key) if tls_certificate else None:
            tls.validate_contents()
        elif not (is_loopback(host) or allow_plain_http):
            raise InputError(Message("access.tls_required", host=host))

        def announce_url(url: str) -> None:
            print_message(url)
            if directory is None and sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
                _open_browser(url)

        with open_listener(host, port) as listener, _open_workspace(directory) as workspace:
            if language:
                workspace.settings = workspace.settings.model_copy(update={"language": language})
            run_server(workspace, listener, host, tls, announce_url)


def run_user(
    directory: WorkspaceDirectory,
    name: Annotated[str, Argument(metavar="NAME", help="The account's name.")],
    role: Annotated[
        Literal["viewer", "forecaster", "approver", "administrator"] | None,
        Option(help="Required for a new account. The first must be an administrator."),
    ] = None,
    language: Language = "en",
) -> None:
    """Create an account, or reset its password and enable it. The password is read from a prompt or a pipe."""
    from pydantic import SecretStr, TypeAdapter, ValidationError

    from floodfan.workspace import accounts
    from floodfan.workspace.models import Name
    from floodfan.workspace.store import Workspace

    workspace = Workspace(directory)
    try:
        name = TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise InputError(Message("access.invalid_name", name=name)) from None
    if account := accounts.find_account(workspace, name):
        password = SecretStr(_read_password(account.name, accounts.MAX_PASSWORD_LENGTH))
        update = accounts.AccountUpdate(role=role, is_enabled=True, password=password)
        account = accounts.update_account(workspace, accounts.OPERATOR_ACTOR, account.id, update)
        print_message(Message("access.account_reset", name=account.name, role=accounts.describe_role(account.role)))
        return
    if role is None:
        raise InputError(Message("access.missing_role", name=name))
    accounts.validate_new_account(workspace, name, role)
    password = SecretStr(_read_password(name, accounts.MAX_PASSWORD_LENGTH))
    new_account = accounts.NewAccount(name=name, role=role, password=password)
    accounts.create_account(workspace, accounts.OPERATOR_ACTOR, new_account)
    print_message(Message("access.account_created", name=name, role=accounts.describe_role(role)))


def run_backup(directory: WorkspaceDirectory, output_directory: OutputDirectory, language: Language = "en") -> None:
    """Copy a workspace to a new directory, also while it is served."""
    from floodfan.workspace.backup import create_backup
    from floodfan.workspace.store import Workspace

    create_backup(Workspace(directory), output_directory)
    print_written(output_directory)


def run_restore(
    directory: Annotated[Path, Argument(metavar="WORKSPACE", help="A copy of a backup, where it is to be served.")],
    last_number: Annotated[
        int,
        Option("--last-bulletin", metavar="N", min=0, max=999_999, help="The last number issued this year, or 0."),
    ],
    keep_credentials: Annotated[
        bool, Option("--keep-credentials", help="No account, password or token has been revoked since the backup.")
    ] = False,
    language: Language = "en",
) -> None:
    """Prepare a backup to be served. By default, its accounts are disabled and its API tokens are revoked."""
    from floodfan.workspace.accounts import OPERATOR_ACTOR
    from floodfan.workspace.backup import restore_backup
    from floodfan.workspace.store import Workspace

    restore_backup(Workspace(directory), OPERATOR_ACTOR, last_number, keep_credentials=keep_credentials)
    print_message(Message("access.backup_restored", number=last_number + 1))
    if not keep_credentials:
        print_message(Message("access.credentials_revoked"))


@contextmanager
def _open_workspace(directory: Path | None) -> Iterator[Workspace]:
    """Without `directory`, yield a demo, which is removed afterwards."""
    from tempfile import TemporaryDirectory

    from floodfan.demo.workspace import create_demo_workspace
    from floodfan.workspace.store import Workspace

    if directory is not None:
        with closing(Workspace(directory, create=True)) as workspace:
            yield workspace
        return
    with (
        TemporaryDirectory(prefix="floodfan-demo-", ignore_cleanup_errors=True) as demo_directory,
        closing(create_demo_workspace(Path(demo_directory))) as workspace,
    ):
        yield workspace


def _open_browser(url: str) -> None:
    """From a thread, since some browsers return only when they are closed."""
    import threading
    import webbrowser

    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


def _read_password(name: str, max_length: int) -> str:
    import getpass

    if sys.stdin.isatty():
        password = getpass.getpass(f"{Message('access.password_prompt', name=name)} ")
        if password != getpass.getpass(f"{Message('access.password_prompt_again')} "):
            raise InputError(Message("access.passwords_differ"))
    else:
        password = sys.stdin.readline().removeprefix("\N{BYTE ORDER MARK}").rstrip("\r\n")
    if len(password) > max_length or not password.isprintable():
        raise InputError(Message("access.invalid_password", max_length=max_length))
    return password
