CREATE TABLE bulletins (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    basin_id INTEGER NOT NULL REFERENCES basins,
    state TEXT NOT NULL CHECK (state IN ('draft', 'returned', 'approved', 'issued', 'discarded')),
    revision INTEGER NOT NULL,
    changed_utc TEXT NOT NULL,
    year INTEGER,
    number INTEGER,          -- within its year
    mode TEXT NOT NULL,      -- that of `content`
    content TEXT NOT NULL,   -- BulletinContent
    document TEXT NOT NULL,  -- BulletinDocument
    UNIQUE (year, number),
    CHECK ((state = 'issued') = (number IS NOT NULL) AND (state = 'issued') = (year IS NOT NULL))
);
CREATE INDEX bulletins_by_state ON bulletins (state, year, number, mode);

-- The last number of a year that was issued after the backup from which this workspace was restored.
CREATE TABLE lost_bulletin_numbers (year INTEGER PRIMARY KEY, number INTEGER NOT NULL);

CREATE VIEW used_bulletin_numbers AS
    SELECT year, number FROM bulletins UNION ALL SELECT year, number FROM lost_bulletin_numbers;

CREATE TABLE bulletin_stations (
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    station_id INTEGER NOT NULL REFERENCES stations,
    valid_until TEXT NOT NULL,
    summary TEXT NOT NULL,  -- SectionSummary, apart so that a list reads no more
    PRIMARY KEY (bulletin_id, station_id)
);
CREATE INDEX bulletin_stations_by_station ON bulletin_stations (station_id, bulletin_id);

CREATE TABLE bulletin_supersessions (
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    station_id INTEGER NOT NULL REFERENCES stations,
    successor_id INTEGER NOT NULL REFERENCES bulletins,
    PRIMARY KEY (bulletin_id, station_id)
);

CREATE VIEW latest_bulletins AS  -- the last that was issued for each station
    SELECT bulletin_stations.* FROM bulletin_stations LEFT JOIN bulletin_supersessions USING (bulletin_id, station_id)
    WHERE iif(successor_id IS NULL, (SELECT state FROM bulletins WHERE id = bulletin_id), '') = 'issued';

CREATE TABLE bulletin_events (
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    audit_id INTEGER NOT NULL REFERENCES audit,
    PRIMARY KEY (bulletin_id, audit_id)
);

CREATE INDEX bulletin_events_by_event ON bulletin_events (audit_id);

CREATE TABLE bulletin_exports (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    outcome TEXT NOT NULL,  -- started, succeeded or failed
    text TEXT NOT NULL      -- LocalizedText
);
CREATE INDEX bulletin_exports_by_bulletin ON bulletin_exports (bulletin_id);

-- The two tables of scores are derived from the bulletins and the observations.
CREATE TABLE bulletin_score_cases (
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    station_id INTEGER NOT NULL REFERENCES stations,
    status TEXT NOT NULL,
    input_count INTEGER NOT NULL,  -- of the basin, when it was scored
    edit_count INTEGER NOT NULL,   -- of edits and restorations of the station's observations, at that time
    PRIMARY KEY (bulletin_id, station_id)
);

CREATE TABLE bulletin_scores (
    bulletin_id INTEGER NOT NULL REFERENCES bulletins,
    station_id INTEGER NOT NULL REFERENCES stations,
    item TEXT NOT NULL,
    mode TEXT NOT NULL,
    is_adjusted INTEGER NOT NULL,
    observed REAL NOT NULL,
    tolerance REAL NOT NULL,
    issued_error REAL NOT NULL,
    model_error REAL NOT NULL,
    issued_rating TEXT NOT NULL,
    model_rating TEXT NOT NULL,
    PRIMARY KEY (bulletin_id, station_id, item)
);

CREATE TABLE handovers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created_utc TEXT NOT NULL,
    last_audit_id INTEGER NOT NULL,  -- the next shift starts after this event
    author TEXT NOT NULL,            -- Signer
    note TEXT NOT NULL,
    recipient TEXT,                  -- Signer
    acknowledged_utc TEXT,
    snapshot TEXT NOT NULL           -- ShiftSnapshot
);

-- REPLACE fires no DELETE trigger, so each table also restricts INSERT.
CREATE TRIGGER bulletin_starts_as_draft BEFORE INSERT ON bulletins
WHEN NEW.state <> 'draft' OR NEW.id IN (SELECT id FROM bulletins)
BEGIN SELECT RAISE(ABORT, 'a new bulletin must be a draft with a new id'); END;

CREATE TRIGGER closed_bulletin_is_never_updated BEFORE UPDATE ON bulletins
WHEN OLD.state IN ('issued', 'discarded') OR NEW.id <> OLD.id
BEGIN SELECT RAISE(ABORT, 'an issued or discarded bulletin is immutable'); END;

CREATE TRIGGER bulletin_is_never_deleted BEFORE DELETE ON bulletins
BEGIN SELECT RAISE(ABORT, 'a bulletin cannot be deleted'); END;

CREATE TRIGGER bulletin_number_is_gapless BEFORE UPDATE ON bulletins
WHEN NEW.state = 'issued' AND (OLD.state <> 'approved'
    OR NEW.number <> (SELECT coalesce(max(number), 0) + 1 FROM used_bulletin_numbers WHERE year = NEW.year))
BEGIN SELECT RAISE(ABORT, 'an issued bulletin must be approved, and have the next number of its year'); END;

CREATE TRIGGER issued_station_is_never_inserted BEFORE INSERT ON bulletin_stations
WHEN (SELECT state FROM bulletins WHERE id = NEW.bulletin_id) = 'issued'
BEGIN SELECT RAISE(ABORT, 'an issued bulletin is immutable'); END;

CREATE TRIGGER bulletin_station_is_never_updated BEFORE UPDATE ON bulletin_stations
BEGIN SELECT RAISE(ABORT, 'a row of bulletin_stations can only be replaced, before the issue'); END;

CREATE TRIGGER bulletin_station_is_never_deleted BEFORE DELETE ON bulletin_stations
BEGIN SELECT RAISE(ABORT, 'a row of bulletin_stations can only be replaced, before the issue'); END;

CREATE TRIGGER supersession_is_never_replaced BEFORE INSERT ON bulletin_supersessions
WHEN EXISTS (SELECT 1 FROM bulletin_supersessions WHERE bulletin_id = NEW.bulletin_id AND station_id = NEW.station_id)
BEGIN SELECT RAISE(ABORT, 'bulletin_supersessions is append-only'); END;

CREATE TRIGGER supersession_is_never_updated BEFORE UPDATE ON bulletin_supersessions
BEGIN SELECT RAISE(ABORT, 'bulletin_supersessions is append-only'); END;

CREATE TRIGGER supersession_is_never_deleted BEFORE DELETE ON bulletin_supersessions
BEGIN SELECT RAISE(ABORT, 'bulletin_supersessions is append-only'); END;
