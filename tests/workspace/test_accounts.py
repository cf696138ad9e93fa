"""Accounts, sessions and API tokens, without a server."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from assertions import raises_input_error
from hypothesis import given, settings
from hypothesis import strategies as st

from floodfan.workspace import accounts, credentials
from floodfan.workspace.accounts import AccountUpdate, NewAccount
from floodfan.workspace.audit import list_events
from floodfan.workspace.credentials import NewApiToken, PasswordChange, SignIn
from floodfan.workspace.store import Workspace, get_utc_time

PASSWORD = "synthetic pass 1"
NEW_PASSWORD = "synthetic pass 2"


@pytest.fixture
def workspace(tmp_path, fast_password_hash):
    workspace = Workspace(tmp_path / "workspace", create=True)
    create_account(workspace, "admin_1", "administrator")
    return workspace


@pytest.fixture
def advance_clock(monkeypatch):
    def advance_by(**duration):
        now = credentials.get_utc_time() + timedelta(**duration)
        monkeypatch.setattr(credentials, "get_utc_time", lambda: now)

    return advance_by


def create_account(workspace, name, role="forecaster", password=PASSWORD):
    return accounts.create_account(workspace, "test", NewAccount(name=name, role=role, password=password))


def sign_in(workspace, name, password=PASSWORD):
    return credentials.sign_in(workspace, SignIn(name=name, password=password), "127.0.0.1")


def test_first_account_must_be_an_administrator(tmp_path):
    with raises_input_error("access.first_account_role"):
        create_account(Workspace(tmp_path, create=True), "approver_1", "approver")


def test_password_is_stored_as_argon2id_of_64_mib(tmp_path):
    workspace = Workspace(tmp_path, create=True)
    create_account(workspace, "admin_1", "administrator")
    assert workspace.fetch_one("SELECT password_hash FROM accounts")[0].startswith("$argon2id$v=19$m=65536,")


@pytest.mark.parametrize("update", [AccountUpdate(role="approver"), AccountUpdate(is_enabled=False)])
def test_last_administrator_is_kept(workspace, update):
    with raises_input_error("access.last_administrator"):
        accounts.update_account(workspace, "test", 1, update)
    assert accounts.has_administrator(workspace)
    second = create_account(workspace, "admin_2", "administrator")
    accounts.update_account(workspace, "test", 1, update)
    with raises_input_error("access.last_administrator"):
        accounts.update_account(workspace, "test", second.id, update)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("ADMIN_1", "access.duplicate_name"),
        ("\N{FULLWIDTH LATIN SMALL LETTER A}dmin 1", "access.duplicate_name"),
        ("admin_1\N{VARIATION SELECTOR-1}", "access.duplicate_name"),
        ("Flood.Fan", "access.reserved_name"),
        ("\N{FULLWIDTH LATIN CAPITAL LETTER O}perator", "access.reserved_name"),
        ("\N{CYRILLIC SMALL LETTER O}perator", "access.invalid_name"),
        ("operator\N{HANGUL FILLER}", "access.invalid_name"),
        ("token:feed", "access.invalid_name"),
        ("<b>", "access.invalid_name"),
        ("._", "access.invalid_name"),
    ],
)
def test_misleading_name_is_refused(workspace, name, code):
    with raises_input_error(code):
        create_account(workspace, name)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("abcXYZ019", min_size=1))
def test_name_key_ignores_case_and_width(name):
    full_width_name = "".join(chr(ord(character) + 0xFEE0) for character in name.swapcase())
    assert accounts.compute_name_key(full_width_name) == name.lower()


def test_disabled_account_keeps_its_name_and_cannot_be_deleted(workspace):
    account = create_account(workspace, "值班员·甲")
    accounts.update_account(workspace, "test", account.id, AccountUpdate(is_enabled=False))
    with raises_input_error("access.duplicate_name"):
        create_account(workspace, "值班员甲")
    with pytest.raises(sqlite3.IntegrityError):
        workspace.connection.execute("DELETE FROM accounts")


@pytest.mark.parametrize(
    ("password", "code"),
    [
        ("abcdefghijk", "access.password_too_short"),
        ("121212121212", "access.password_too_simple"),
        ("Forecaster_1", "access.password_too_simple"),
    ],
)
def test_weak_password_is_refused(workspace, password, code):
    with raises_input_error(code):
        create_account(workspace, "forecaster_1", password=password)


def test_sign_in_accepts_full_width_characters(workspace):
    secret = sign_in(workspace, "Admin_\N{FULLWIDTH DIGIT ONE}", "synthetic pass \N{FULLWIDTH DIGIT ONE}")
    assert credentials.authenticate_session(Workspace(workspace.directory), secret).name == "admin_1"


@pytest.mark.parametrize(
    ("name", "password"), [("admin_1", "wrong"), ("typed secret", PASSWORD), ("viewer_1", PASSWORD)]
)
def test_failed_sign_ins_have_one_error_and_one_hash(workspace, monkeypatch, name, password):
    viewer = create_account(workspace, "viewer_1", "viewer")
    accounts.update_account(workspace, "test", viewer.id, AccountUpdate(is_enabled=False))
    calls = []
    monkeypatch.setattr(accounts._PASSWORD_HASH, "hash", lambda *_: calls.append("hash"))
    monkeypatch.setattr(accounts._PASSWORD_HASH, "verify", lambda *_: calls.append("verify"))
    with raises_input_error("access.wrong_credentials"):
        sign_in(workspace, name, password)
    assert len(calls) == 1
    event = list_events(workspace)[0]
    assert event.code == "access.audit_sign_in_failed"
    assert "typed secret" not in event.text.en


def test_sign_in_fails_if_the_password_is_reset_during_its_hash(workspace, monkeypatch):
    def reset_and_verify(password, password_hash):
        accounts.update_account(workspace, "test", 1, AccountUpdate(password=NEW_PASSWORD))
        return accounts.verify_password(password, password_hash)

    monkeypatch.setattr(credentials, "verify_password", reset_and_verify)
    with raises_input_error("access.wrong_credentials"):
        sign_in(workspace, "admin_1")


def test_concurrent_hashes_are_bounded(workspace, monkeypatch):
    barrier = threading.Barrier(accounts.MAX_CONCURRENT_HASH_COUNT + 1, timeout=0.2)
    monkeypatch.setattr(accounts._PASSWORD_HASH, "hash", lambda _: barrier.wait())
    password = SignIn(name="unknown", password=PASSWORD).password
    with ThreadPoolExecutor(barrier.parties) as executor:
        futures = [executor.submit(accounts.verify_password, password, None) for _ in range(barrier.parties)]
    assert {type(future.exception()) for future in futures} == {threading.BrokenBarrierError}


def test_role_change_and_disabling_apply_to_open_sessions(workspace):
    account = create_account(workspace, "forecaster_1")
    secret = sign_in(workspace, "forecaster_1")
    accounts.update_account(workspace, "test", account.id, AccountUpdate(role="viewer"))
    assert credentials.authenticate_session(workspace, secret).role == "viewer"
    for is_enabled in False, True:
        accounts.update_account(workspace, "test", account.id, AccountUpdate(is_enabled=is_enabled))
        assert credentials.authenticate_session(workspace, secret) is None
    assert [event.code for event in list_events(workspace, limit=5)] == [
        "access.audit_account_enabled",
        "access.audit_account_disabled",
        "access.audit_role_changed",
        "access.audit_signed_in",
        "access.audit_account_created",
    ]


def test_session_outlasts_a_shift_but_not_its_idle_timeout(workspace, advance_clock):
    secret = sign_in(workspace, "admin_1")
    advance_clock(hours=24)
    assert credentials.authenticate_session(workspace, secret)
    advance_clock(hours=26)
    assert credentials.authenticate_session(workspace, secret) is None


def test_only_a_viewers_session_is_extended_without_limit(workspace, advance_clock):
    create_account(workspace, "wall", "viewer")
    secrets = [sign_in(workspace, name) for name in ("wall", "admin_1")]
    valid_day_counts = [0, 0]
    for _ in range(40):
        advance_clock(hours=23)
        for index, secret in enumerate(secrets):
            valid_day_counts[index] += credentials.authenticate_session(workspace, secret) is not None
    assert valid_day_counts == [40, 7]
    advance_clock(days=31)
    assert credentials.authenticate_session(workspace, secrets[0]) is None


def test_session_is_valid_when_its_use_cannot_be_written(workspace, advance_clock):
    secret = sign_in(workspace, "admin_1")
    advance_clock(hours=1)
    workspace.connection.execute("PRAGMA query_only = ON")
    assert credentials.authenticate_session(workspace, secret).name == "admin_1"


def test_password_change_needs_the_current_password_and_ends_other_sessions(workspace):
    secret = sign_in(workspace, "admin_1")
    user = credentials.authenticate_session(workspace, secret)
    with raises_input_error("access.wrong_current_password"):
        credentials.change_password(workspace, user, PasswordChange(current_password="wrong", password=NEW_PASSWORD))
    change = PasswordChange(current_password=PASSWORD, password=NEW_PASSWORD)
    assert credentials.authenticate_session(workspace, credentials.change_password(workspace, user, change)) == user
    assert credentials.authenticate_session(workspace, secret) is None
    with raises_input_error("access.wrong_credentials"):
        sign_in(workspace, "admin_1")


def test_api_token_is_valid_until_revoked_and_its_name_is_then_free(workspace):
    request = NewApiToken(name="feed", role="forecaster")
    token = credentials.create_api_token(workspace, "test", request)
    assert credentials.authenticate_api_token(workspace, token.token) == ("token:feed", "forecaster", True, None)
    assert token.created_utc <= credentials.list_api_tokens(workspace)[0].used_utc <= get_utc_time()
    with raises_input_error("access.duplicate_token_name"):
        credentials.create_api_token(workspace, "test", request)
    credentials.revoke_api_token(workspace, "test", token.id)
    credentials.create_api_token(workspace, "test", request)
    assert credentials.authenticate_api_token(workspace, token.token) is None


def test_database_has_no_secret(workspace):
    token = credentials.create_api_token(workspace, "test", NewApiToken(name="feed", role="viewer"))
    secrets = PASSWORD, token.token, sign_in(workspace, "admin_1")
    dump = "".join(workspace.connection.iterdump())
    assert "admin_1" in dump
    assert [secret for secret in secrets if secret in dump] == []
