-- A column whose name ends in _utc is ISO 8601 text. Other times are on a station's own clock.

CREATE TABLE state (
    only INTEGER PRIMARY KEY CHECK (only = 1),
    revision INTEGER NOT NULL,  -- counts the transactions that changed what a page shows
    replay_time TEXT,           -- the present, if the workspace replays a past period
    backup_utc TEXT             -- when it was copied, if it is a backup that has not been restored
);
INSERT INTO state VALUES (1, 0, NULL, NULL);

-- What one cycle forecasts: a station, or a river system.
CREATE TABLE basins (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    is_system INTEGER NOT NULL,
    version_id INTEGER REFERENCES scheme_versions,  -- the published one
    is_retired INTEGER NOT NULL DEFAULT 0,
    input_count INTEGER NOT NULL DEFAULT 0,         -- counts changes of its observations, settings or scheme
    requested_count INTEGER NOT NULL DEFAULT 0,     -- a cycle is due while this exceeds completed_count
    completed_count INTEGER NOT NULL DEFAULT 0,
    is_urgent INTEGER NOT NULL DEFAULT 0,           -- a person waits for that cycle
    cycled_utc TEXT,
    adopted_id INTEGER REFERENCES what_ifs
);

CREATE TABLE scheme_versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    basin_id INTEGER NOT NULL REFERENCES basins,
    number INTEGER NOT NULL,
    directory TEXT NOT NULL,  -- within schemes/
    created_utc TEXT NOT NULL,
    actor TEXT NOT NULL,
    note TEXT NOT NULL,
    UNIQUE (basin_id, number)
);

CREATE TABLE stations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    basin_id INTEGER NOT NULL REFERENCES basins,
    name TEXT NOT NULL,
    upstream TEXT NOT NULL,  -- a JSON list of names
    is_reservoir INTEGER NOT NULL,
    step_h REAL NOT NULL,
    settings TEXT NOT NULL,  -- StationSettings
    context TEXT NOT NULL,   -- the BasinContext of its latest delivery
    notes TEXT NOT NULL,     -- on that delivery
    settings_revision INTEGER NOT NULL DEFAULT 0,
    UNIQUE (basin_id, name)
);

CREATE TABLE station_errors (  -- of the stations that their basin's last cycle could not forecast
    station_id INTEGER PRIMARY KEY REFERENCES stations,
    error TEXT NOT NULL  -- LocalizedText
);

CREATE TABLE forecasts (
    station_id INTEGER PRIMARY KEY REFERENCES stations,
    summary TEXT NOT NULL,  -- ForecastSummary, apart so that the overview reads no more
    content TEXT NOT NULL   -- StationForecast
);

CREATE TABLE earlier_forecasts (
    station_id INTEGER NOT NULL REFERENCES stations,
    issued TEXT NOT NULL,
    content TEXT NOT NULL,  -- EarlierForecast
    PRIMARY KEY (station_id, issued)
);

CREATE TABLE observation_edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    station_id INTEGER NOT NULL REFERENCES stations,
    action TEXT NOT NULL,
    series TEXT NOT NULL,
    time TEXT NOT NULL,
    recorded_value REAL,
    corrected_value REAL,
    change INTEGER,  -- in the archive; NULL for a ruling, which changes no observation
    reason TEXT NOT NULL,
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    restored_utc TEXT
);
CREATE INDEX observation_edits_by_station ON observation_edits (station_id, time);

CREATE TABLE what_ifs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    basin_id INTEGER NOT NULL REFERENCES basins,
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    issued TEXT NOT NULL,
    input_count INTEGER NOT NULL,  -- the basin's input_count when it was run
    scenario TEXT NOT NULL
);
CREATE INDEX what_ifs_by_basin ON what_ifs (basin_id);

CREATE TABLE what_if_forecasts (
    what_if_id INTEGER NOT NULL REFERENCES what_ifs ON DELETE CASCADE,
    station_id INTEGER NOT NULL REFERENCES stations,
    content TEXT NOT NULL,  -- StationForecast
    PRIMARY KEY (what_if_id, station_id)
);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created_utc TEXT NOT NULL,
    actor TEXT NOT NULL,
    code TEXT NOT NULL,
    station_id INTEGER REFERENCES stations,
    text TEXT NOT NULL,  -- LocalizedText
    reason TEXT NOT NULL
);
CREATE INDEX audit_by_station ON audit (station_id);
CREATE TRIGGER audit_is_never_updated BEFORE UPDATE ON audit BEGIN SELECT RAISE(ABORT, 'audit is append-only'); END;
CREATE TRIGGER audit_is_never_deleted BEFORE DELETE ON audit BEGIN SELECT RAISE(ABORT, 'audit is append-only'); END;
