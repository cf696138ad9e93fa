-- The file that the operator named for a basin. Its content, which may name a database, is read at each poll.
CREATE TABLE sources (
    basin_id INTEGER PRIMARY KEY REFERENCES basins,
    path TEXT NOT NULL
);

-- A row for each station of a basin that has a source.
CREATE TABLE polls (
    station_id INTEGER PRIMARY KEY REFERENCES stations,
    origin TEXT NOT NULL,                    -- a digest of its database's address, or of its files' directory
    request_count INTEGER NOT NULL DEFAULT 1,  -- of the requests that no poll has served
    is_reading INTEGER NOT NULL DEFAULT 0,   -- identifies the source that crashed the polling process
    polled_utc TEXT,
    fingerprint TEXT,                        -- of the configuration and the files that were last read
    read_time TEXT,                          -- of the last successful read of its database, in Beijing time
    failure_count INTEGER NOT NULL DEFAULT 0,  -- of consecutive polls
    error TEXT                               -- LocalizedText
);

CREATE TABLE inbox_files (
    station_id INTEGER NOT NULL REFERENCES stations,
    name TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    found_utc TEXT NOT NULL,  -- with this fingerprint
    read_utc TEXT NOT NULL,
    is_reading INTEGER NOT NULL,
    error TEXT,               -- LocalizedText
    digest TEXT,              -- of the content that was last delivered
    PRIMARY KEY (station_id, name)
);

-- When each station last received a new value, by any route.
CREATE TABLE deliveries (
    station_id INTEGER PRIMARY KEY REFERENCES stations,
    delivered_utc TEXT NOT NULL
);

-- What a basin's operational forecast depends on, other than its inputs.
CREATE TABLE cycle_conditions (
    basin_id INTEGER PRIMARY KEY REFERENCES basins,
    configuration TEXT NOT NULL,  -- floodfan's version and the workspace's settings
    step_end TEXT,                -- of a step that was unfinished
    utc_offset_h REAL
);

-- The last time of a replay that has an end.
CREATE TABLE replay_end (end_time TEXT NOT NULL);

-- The earlier forecasts that a replay has yet to compute.
CREATE TABLE backfill_requests (
    basin_id INTEGER NOT NULL REFERENCES basins,
    issued TEXT NOT NULL,
    PRIMARY KEY (basin_id, issued)
);

CREATE TABLE services (
    name TEXT PRIMARY KEY,
    updated_utc TEXT NOT NULL,
    error TEXT  -- LocalizedText
);

CREATE TABLE alert_states (
    station_id INTEGER PRIMARY KEY REFERENCES stations,
    state TEXT NOT NULL  -- as of the last comparison
);

CREATE TABLE alert_cursor (last_event_id INTEGER NOT NULL);  -- in the audit log
INSERT INTO alert_cursor VALUES (0);

CREATE TABLE alerts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created_utc TEXT NOT NULL,
    kind TEXT NOT NULL,
    severity INTEGER NOT NULL,
    station_id INTEGER REFERENCES stations,
    station_name TEXT,
    color TEXT,
    text TEXT NOT NULL,  -- LocalizedText
    acknowledged_utc TEXT,
    acknowledged_by TEXT
);
CREATE INDEX open_alerts ON alerts (severity, id) WHERE acknowledged_utc IS NULL;

-- The alerts that the webhook has yet to accept.
CREATE TABLE outbox (alert_id INTEGER PRIMARY KEY REFERENCES alerts);
