"""Sessions and API tokens. Each is a random secret, of which the workspace stores only the digest."""

import secrets
import sqlite3
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import sha256

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.accounts import (
    OPERATOR_ACTOR,
    AccountUpdate,
    Password,
    Role,
    User,
    compute_name_key,
    describe_role,
    get_account,
    has_administrator,
    update_account,
    validate_name,
    verify_password,
)
from floodfan.workspace.audit import SYSTEM_ACTOR, record_event
from floodfan.workspace.models import ConflictError, Model, Name
from floodfan.workspace.store import Workspace, get_utc_time

OPERATOR = User(OPERATOR_ACTOR, "administrator", has_account=False)
SECRET_PATTERN = r"ff_[0-9a-f]{48}"
SESSION_IDLE_TIMEOUT = timedelta(hours=25)
MAX_SESSION_AGE = timedelta(days=7)
VIEWER_IDLE_TIMEOUT = timedelta(days=30)  # a viewer's session has no maximum age, since it may be a wall screen's

_USE_RESOLUTION = timedelta(minutes=10)  # of used_utc, so that a request seldom writes
_MAX_SESSION_COUNT = 100  # of one account
_SELECT_TOKENS = "SELECT id, name, role, actor, created_utc, used_utc, revoked_utc FROM api_tokens"


class AuthenticationError(InputError):
    """The credentials are missing or invalid."""


class SignIn(Model):
    name: Name
    password: Password


class PasswordChange(Model):
    current_password: Password
    password: Password


class NewApiToken(Model):
    name: Name
    role: Role


class ApiToken(Model):
    id: int
    name: str
    role: Role
    actor: str  # who created it
    created_utc: datetime
    used_utc: datetime | None
    revoked_utc: datetime | None


class CreatedApiToken(ApiToken):
    token: str  # cannot be read again


def generate_secret() -> str:
    """Return 192 random bits as text that matches `SECRET_PATTERN`, by which the log redacts it."""
    return f"ff_{secrets.token_hex(24)}"


def sign_in(workspace: Workspace, credentials: SignIn, address: str) -> str:
    """Return the secret of a new session. `address` is the client's, for the audit log.

    An unknown name, a disabled account and a wrong password take equal work and raise the same AuthenticationError.
    """
    query = "SELECT id, name, password_hash FROM accounts WHERE name_key = ? AND is_enabled"
    name_key = compute_name_key(credentials.name)
    row = workspace.fetch_optional(query, name_key)
    is_valid = verify_password(credentials.password, row["password_hash"] if row else None)
    with workspace.transaction(is_visible=False):
        if row and is_valid and workspace.fetch_optional(query, name_key) == row:  # unchanged during the hash
            record_event(workspace, row["name"], Message("access.audit_signed_in", address=address))
            return create_session(workspace, row["id"])
        # An unknown name is not recorded: it may be a password that was typed in the wrong field.
        name = row["name"] if row else Message("access.unknown_account")
        record_event(workspace, SYSTEM_ACTOR, Message("access.audit_sign_in_failed", name=name, address=address))
    raise AuthenticationError(Message("access.wrong_credentials"))


def sign_in_operator(workspace: Workspace, address: str) -> str:
    """Return the secret of a new session for a client that has presented the start-up token."""
    with workspace.transaction(is_visible=False):
        record_event(workspace, OPERATOR_ACTOR, Message("access.audit_signed_in", address=address))
        return create_session(workspace, None)


def create_session(workspace: Workspace, account_id: int | None) -> str:
    """Return the secret of a new session. Beyond a maximum count, the account's least recently used ones end."""
    secret = generate_secret()
    now = get_utc_time().isoformat()
    with workspace.transaction(is_visible=False) as connection:
        connection.execute(
            "DELETE FROM sessions WHERE digest IN "
            "(SELECT digest FROM sessions WHERE account_id IS ? ORDER BY used_utc DESC LIMIT -1 OFFSET ?)",
            [account_id, _MAX_SESSION_COUNT - 1],
        )
        connection.execute("INSERT INTO sessions VALUES (?1, ?2, ?3, ?3)", [_compute_digest(secret), account_id, now])
        connection.execute("UPDATE accounts SET signed_in_utc = ? WHERE id = ?", [now, account_id])
    return secret


def authenticate_session(workspace: Workspace, secret: str) -> User | None:
    """Return the user of a session, with the account's current role, or None if it has ended."""
    row = workspace.fetch_optional(
        "SELECT sessions.*, name, role FROM sessions LEFT JOIN accounts ON id = account_id "
        "WHERE digest = ? AND coalesce(is_enabled, 1)",
        _compute_digest(secret),
    )
    if row is None or (row["account_id"] is None and has_administrator(workspace)):
        return None
    user = User(row["name"], row["role"], True, row["account_id"]) if row["account_id"] else OPERATOR
    idle_time = _compute_age(row["used_utc"])
    if user.role == "viewer":
        is_expired = idle_time > VIEWER_IDLE_TIMEOUT
    else:
        is_expired = idle_time > SESSION_IDLE_TIMEOUT or _compute_age(row["created_utc"]) > MAX_SESSION_AGE
    if is_expired:
        with workspace.transaction(is_visible=False) as connection:
            connection.execute("DELETE FROM sessions WHERE digest = ?", [row["digest"]])
        return None
    _record_use(workspace, "sessions", row)
    return user


def end_session(workspace: Workspace, actor: str, secret: str) -> None:
    with workspace.transaction(is_visible=False) as connection:
        if connection.execute("DELETE FROM sessions WHERE digest = ?", [_compute_digest(secret)]).rowcount:
            record_event(workspace, actor, Message("access.audit_signed_out"))


def end_all_sessions(workspace: Workspace, actor: str, account_id: int | None) -> None:
    """End the sessions of an account, or with None those of the start-up token."""
    name = OPERATOR_ACTOR if account_id is None else get_account(workspace, account_id).name
    with workspace.transaction() as connection:
        connection.execute("DELETE FROM sessions WHERE account_id IS ?", [account_id])
        record_event(workspace, actor, Message("access.audit_sessions_ended", name=name))


def change_password(workspace: Workspace, user: User, change: PasswordChange) -> str:
    """Change the password of `user`, which ends all of their sessions. Return the secret of a new one."""
    if user.account_id is None:
        raise ConflictError(Message("access.no_password"))
    (password_hash,) = workspace.fetch_one("SELECT password_hash FROM accounts WHERE id = ?", user.account_id)
    if not verify_password(change.current_password, password_hash):
        raise InputError(Message("access.wrong_current_password"))
    update_account(workspace, user.name, user.account_id, AccountUpdate(password=change.password))
    return create_session(workspace, user.account_id)


def list_api_tokens(workspace: Workspace) -> list[ApiToken]:
    """Return the tokens that are not revoked."""
    rows = workspace.fetch_all(f"{_SELECT_TOKENS} WHERE revoked_utc IS NULL ORDER BY name_key")
    return [ApiToken(**row) for row in rows]


def create_api_token(workspace: Workspace, actor: str, token: NewApiToken) -> CreatedApiToken:
    """Create a token whose actor is `token:NAME`. No account can have that name, since it has a colon."""
    validate_name(token.name)
    name_key = compute_name_key(token.name)
    secret = generate_secret()
    with workspace.transaction() as connection:
        if workspace.fetch_optional(f"{_SELECT_TOKENS} WHERE name_key = ? AND revoked_utc IS NULL", name_key):
            raise ConflictError(Message("access.duplicate_token_name", name=token.name))
        (token_id,) = connection.execute(
            "INSERT INTO api_tokens VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL, NULL) RETURNING id",
            [token.name, name_key, token.role, _compute_digest(secret), actor, get_utc_time().isoformat()],
        ).fetchone()
        message = Message("access.audit_token_created", name=token.name, role=describe_role(token.role))
        record_event(workspace, actor, message)
    return CreatedApiToken(**workspace.fetch_one(f"{_SELECT_TOKENS} WHERE id = ?", token_id), token=secret)


def revoke_api_token(workspace: Workspace, actor: str, token_id: int) -> None:
    with workspace.transaction() as connection:
        (name,) = workspace.fetch_one("SELECT name FROM api_tokens WHERE id = ? AND revoked_utc IS NULL", token_id)
        connection.execute("UPDATE api_tokens SET revoked_utc = ? WHERE id = ?", [get_utc_time().isoformat(), token_id])
        record_event(workspace, actor, Message("access.audit_token_revoked", name=name))


def authenticate_api_token(workspace: Workspace, secret: str) -> User | None:
    query = "SELECT * FROM api_tokens WHERE digest = ? AND revoked_utc IS NULL"
    if (row := workspace.fetch_optional(query, _compute_digest(secret))) is None:
        return None
    _record_use(workspace, "api_tokens", row)
    return User(f"token:{row['name']}", row["role"], has_account=True)


def _compute_digest(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def _compute_age(time_utc: str) -> timedelta:
    return get_utc_time() - datetime.fromisoformat(time_utc)


def _record_use(workspace: Workspace, table: str, row: sqlite3.Row) -> None:
    """A failure is ignored, so that forecasts can be read on a full disk."""
    if row["used_utc"] is None or _compute_age(row["used_utc"]) >= _USE_RESOLUTION:
        with suppress(sqlite3.OperationalError), workspace.transaction(is_visible=False) as connection:
            values = get_utc_time().isoformat(), row["digest"]
            connection.execute(f"UPDATE {table} SET used_utc = ? WHERE digest = ?", values)
