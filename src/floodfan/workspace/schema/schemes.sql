CREATE TABLE version_summaries (
    version_id INTEGER PRIMARY KEY REFERENCES scheme_versions,
    rating TEXT NOT NULL,  -- VersionRating, apart so that lists read no more
    content TEXT NOT NULL  -- VersionSummary
);

CREATE TABLE uploads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    purpose TEXT NOT NULL,
    basin_id INTEGER REFERENCES basins,  -- for which it is a new record
    directory TEXT NOT NULL,             -- within uploads/
    file_names TEXT NOT NULL,            -- a JSON list
    size_bytes INTEGER NOT NULL,
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    options TEXT NOT NULL,               -- ReadingOptions
    job_id INTEGER,                      -- the latest that reads it
    reading TEXT                         -- Reading; NULL until that job is done
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'queued',
    title TEXT NOT NULL,       -- LocalizedText
    parameters TEXT NOT NULL,  -- JSON, whose model depends on the kind
    token TEXT NOT NULL,       -- names its directories
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    finished_utc TEXT,
    upload_id INTEGER REFERENCES uploads ON DELETE SET NULL,
    basin_id INTEGER REFERENCES basins,
    stage TEXT,                -- LocalizedText
    fraction REAL NOT NULL DEFAULT 0,
    error TEXT,                -- LocalizedText
    result_id INTEGER          -- of its version or its level rules
);
CREATE INDEX jobs_by_status ON jobs (status);

CREATE TABLE level_rules (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    directory TEXT NOT NULL,  -- within level_rules/
    actor TEXT NOT NULL,
    created_utc TEXT NOT NULL,
    content TEXT NOT NULL     -- RulesSummary
);
