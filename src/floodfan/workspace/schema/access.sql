CREATE TABLE accounts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    name_key TEXT NOT NULL UNIQUE,  -- equal for names that differ only in case, width or punctuation
    role TEXT NOT NULL,
    password_hash TEXT NOT NULL,
    is_enabled INTEGER NOT NULL DEFAULT 1,
    created_utc TEXT NOT NULL,
    signed_in_utc TEXT
);
CREATE TRIGGER accounts_are_never_deleted BEFORE DELETE ON accounts
BEGIN SELECT RAISE(ABORT, 'the audit log refers to accounts by name'); END;

CREATE TABLE sessions (
    digest TEXT PRIMARY KEY,                 -- SHA-256 of the cookie's value
    account_id INTEGER REFERENCES accounts,  -- NULL if it was opened with the start-up token
    created_utc TEXT NOT NULL,
    used_utc TEXT NOT NULL
);

CREATE TABLE api_tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    name_key TEXT NOT NULL,
    role TEXT NOT NULL,
    digest TEXT NOT NULL UNIQUE,  -- SHA-256 of the token
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    used_utc TEXT,
    revoked_utc TEXT
);
CREATE UNIQUE INDEX active_api_tokens_by_name ON api_tokens (name_key) WHERE revoked_utc IS NULL;
