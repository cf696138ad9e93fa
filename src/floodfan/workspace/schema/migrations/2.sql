-- From format 1 to format 2. The files of the parent directory describe each item.
ALTER TABLE state ADD backup_utc TEXT;
ALTER TABLE basins DROP error;
ALTER TABLE stations ADD settings_revision INTEGER NOT NULL DEFAULT 0;
ALTER TABLE inbox_files ADD digest TEXT;

CREATE TABLE lost_bulletin_numbers (year INTEGER PRIMARY KEY, number INTEGER NOT NULL);

CREATE VIEW used_bulletin_numbers AS
    SELECT year, number FROM bulletins UNION ALL SELECT year, number FROM lost_bulletin_numbers;

DROP TRIGGER bulletin_number_is_gapless;
CREATE TRIGGER bulletin_number_is_gapless BEFORE UPDATE ON bulletins
WHEN NEW.state = 'issued' AND (OLD.state <> 'approved'
    OR NEW.number <> (SELECT coalesce(max(number), 0) + 1 FROM used_bulletin_numbers WHERE year = NEW.year))
BEGIN SELECT RAISE(ABORT, 'an issued bulletin must be approved, and have the next number of its year'); END;
