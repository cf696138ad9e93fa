"""Accounts, their roles and their passwords. An account is never deleted or renamed, since the audit log names it."""

import threading
import unicodedata
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, get_args

from pwdlib import PasswordHash
from pydantic import Field, SecretStr

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.audit import SYSTEM_ACTOR, record_event
from floodfan.workspace.models import ConflictError, Model, Name
from floodfan.workspace.store import Workspace, get_utc_time

Role = Literal["viewer", "forecaster", "approver", "administrator"]

ROLES: tuple[Role, ...] = get_args(Role)  # each includes those before it
OPERATOR_ACTOR = "operator"  # the holder of the start-up token, or the user of a command
MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 128
MAX_CONCURRENT_HASH_COUNT = 2  # each takes 64 MiB

Password = Annotated[SecretStr, Field(max_length=MAX_PASSWORD_LENGTH)]

_MIN_DISTINCT_CHARACTER_COUNT = 5
_NAME_PUNCTUATION = " ._-@·"
_CONFUSABLE_SCRIPTS = {"LATIN", "GREEK", "CYRILLIC"}
_PASSWORD_HASH = PasswordHash.recommended()
_HASH_SEMAPHORE = threading.BoundedSemaphore(MAX_CONCURRENT_HASH_COUNT)
_SELECT_ACCOUNTS = "SELECT id, name, role, is_enabled, created_utc, signed_in_utc FROM accounts"


class User(NamedTuple):
    """An authenticated client. `name` is its actor in the audit log."""

    name: str
    role: Role
    has_account: bool  # false only for the holder of the start-up token
    account_id: int | None = None  # None for that holder and for an API token

    def has_role(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class Account(Model):
    id: int
    name: str
    role: Role
    is_enabled: bool
    created_utc: datetime
    signed_in_utc: datetime | None


class NewAccount(Model):
    name: Name
    role: Role
    password: Password


class AccountUpdate(Model):
    """A field that is omitted keeps its value."""

    role: Role | None = None
    is_enabled: bool | None = None
    password: Password | None = None


def list_accounts(workspace: Workspace) -> list[Account]:
    return [Account(**row) for row in workspace.fetch_all(f"{_SELECT_ACCOUNTS} ORDER BY is_enabled DESC, name_key")]


def get_account(workspace: Workspace, account_id: int) -> Account:
    return Account(**workspace.fetch_one(f"{_SELECT_ACCOUNTS} WHERE id = ?", account_id))


def find_account(workspace: Workspace, name: str) -> Account | None:
    row = workspace.fetch_optional(f"{_SELECT_ACCOUNTS} WHERE name_key = ?", compute_name_key(name))
    return Account(**row) if row else None


def has_administrator(workspace: Workspace) -> bool:
    """Return whether an enabled administrator account exists. The start-up token is valid only until one does."""
    return bool(workspace.fetch_optional("SELECT 1 FROM accounts WHERE role = 'administrator' AND is_enabled LIMIT 1"))


def create_account(workspace: Workspace, actor: str, account: NewAccount) -> Account:
    """Create an account. The first must be an administrator, and it ends the sessions of the start-up token."""
    validate_new_account(workspace, account.name, account.role)
    password_hash = _hash_password(account.password, account.name)
    with workspace.transaction() as connection:
        validate_new_account(workspace, account.name, account.role)  # again, under the write lock
        (account_id,) = connection.execute(
            "INSERT INTO accounts (name, name_key, role, password_hash, created_utc) VALUES (?, ?, ?, ?, ?) "
            "RETURNING id",
            [account.name, compute_name_key(account.name), account.role, password_hash, get_utc_time().isoformat()],
        ).fetchone()
        connection.execute("DELETE FROM sessions WHERE account_id IS NULL")
        message = Message("access.audit_account_created", name=account.name, role=describe_role(account.role))
        record_event(workspace, actor, message)
    return get_account(workspace, account_id)


def update_account(workspace: Workspace, actor: str, account_id: int, update: AccountUpdate) -> Account:
    """Apply `update`, unless it leaves no enabled administrator. A new password or disabling ends the sessions."""
    name = get_account(workspace, account_id).name
    password_hash = None if update.password is None else _hash_password(update.password, name)
    with workspace.transaction() as connection:
        previous = get_account(workspace, account_id)
        connection.execute(
            "UPDATE accounts SET role = coalesce(?, role), is_enabled = coalesce(?, is_enabled), "
            "password_hash = coalesce(?, password_hash) WHERE id = ?",
            [update.role, update.is_enabled, password_hash, account_id],
        )
        account = get_account(workspace, account_id)
        if previous.role == "administrator" and not has_administrator(workspace):
            raise ConflictError(Message("access.last_administrator", name=name))
        if password_hash or not account.is_enabled:
            connection.execute("DELETE FROM sessions WHERE account_id = ?", [account_id])
        if account.role != previous.role:
            message = Message("access.audit_role_changed", name=name, role=describe_role(account.role))
            record_event(workspace, actor, message)
        if account.is_enabled != previous.is_enabled:
            code = "access.audit_account_enabled" if account.is_enabled else "access.audit_account_disabled"
            record_event(workspace, actor, Message(code, name=name))
        if password_hash:
            record_event(workspace, actor, Message("access.audit_password_changed", name=name))
    return account


def verify_password(password: SecretStr, password_hash: str | None) -> bool:
    """Return whether `password` matches. With no `password_hash`, do equal work and return False."""
    with _HASH_SEMAPHORE:
        if password_hash is None:
            _PASSWORD_HASH.hash(_normalize_password(password))
            return False
        return _PASSWORD_HASH.verify(_normalize_password(password), password_hash)


def describe_role(role: Role) -> Message:
    return Message(f"access.role_{role}")


def compute_name_key(name: str) -> str:
    """Return the letters and digits of `name`, without their case and width."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())))


def validate_name(name: str) -> None:
    """Refuse a `name` that could be mistaken for another: by invisible letters, symbols or mixed scripts."""
    characters = [character for character in unicodedata.normalize("NFKC", name) if character not in _NAME_PUNCTUATION]
    name_words = {word for character in characters for word in unicodedata.name(character, "").split()}
    has_symbol = any(unicodedata.category(character)[0] not in "LMN" for character in characters)
    key = compute_name_key(name)
    if not key or has_symbol or "FILLER" in name_words or len(name_words & _CONFUSABLE_SCRIPTS) > 1:
        raise InputError(Message("access.invalid_name", name=name))
    if key in (SYSTEM_ACTOR, OPERATOR_ACTOR):
        raise InputError(Message("access.reserved_name", name=name))


def validate_new_account(workspace: Workspace, name: str, role: Role) -> None:
    validate_name(name)
    if existing := find_account(workspace, name):
        raise ConflictError(Message("access.duplicate_name", name=existing.name))
    if role != "administrator" and not has_administrator(workspace):
        raise ConflictError(Message("access.first_account_role"))


def _normalize_password(password: SecretStr) -> str:
    """An input method may type the same password in full-width characters."""
    return unicodedata.normalize("NFKC", password.get_secret_value())


def _hash_password(password: SecretStr, name: str) -> str:
    text = _normalize_password(password)
    if len(text) < MIN_PASSWORD_LENGTH:
        raise InputError(Message("access.password_too_short", min_length=MIN_PASSWORD_LENGTH))
    if len(set(text)) < _MIN_DISTINCT_CHARACTER_COUNT or compute_name_key(text) == compute_name_key(name):
        raise InputError(Message("access.password_too_simple", min_count=_MIN_DISTINCT_CHARACTER_COUNT))
    with _HASH_SEMAPHORE:
        return _PASSWORD_HASH.hash(text)
