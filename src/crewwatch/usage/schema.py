"""The formats of the usage store. A run's `data` is a `RunUsage`, which may gain fields with no migration."""

MIGRATIONS = (
    """
    -- A guest was only read for `usage --root`, and is no part of this host's totals.
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY, identity TEXT NOT NULL UNIQUE,
        last_at REAL NOT NULL DEFAULT 0, guest INTEGER NOT NULL DEFAULT 1, data BLOB
    );
    CREATE INDEX runs_by_time ON runs (last_at);
    -- How a run's files looked when they were last read, for each place that has a copy.
    CREATE TABLE stamps (
        identity TEXT NOT NULL, root BLOB NOT NULL, stamp TEXT NOT NULL, PRIMARY KEY (identity, root)
    ) WITHOUT ROWID;
    -- Which run each reply is counted in, by a hash of its id.
    CREATE TABLE replies (id INTEGER PRIMARY KEY, run INTEGER NOT NULL, copied INTEGER NOT NULL);
    CREATE TRIGGER reply_taken_back AFTER UPDATE ON replies WHEN old.run != new.run BEGIN
        DELETE FROM stamps WHERE identity = (SELECT identity FROM runs WHERE id = old.run);
    END;
    CREATE TABLE pages (alert TEXT PRIMARY KEY, identity TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;
    CREATE TABLE notes (name TEXT PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
    """,
    """
    -- One row for each reply. `reply` is a hash of its id, and `pricing` says where `cost` is from.
    CREATE TABLE charges (
        run INTEGER NOT NULL, reply INTEGER NOT NULL, at REAL NOT NULL, model TEXT NOT NULL,
        input INTEGER NOT NULL, output INTEGER NOT NULL, cache_read INTEGER NOT NULL, cache_write INTEGER NOT NULL,
        cost REAL NOT NULL, fees REAL NOT NULL, pricing INTEGER NOT NULL, is_copy INTEGER NOT NULL,
        PRIMARY KEY (run, reply)
    ) WITHOUT ROWID;
    CREATE UNIQUE INDEX charges_by_time ON charges (at, reply);
    -- `replies` is no longer written. It says which run's older sums hold a reply.
    DROP TRIGGER reply_taken_back;
    DROP TABLE stamps;
    CREATE TABLE stamps (
        place BLOB PRIMARY KEY, identity TEXT NOT NULL, stamp TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX stamps_by_run ON stamps (identity);
    CREATE INDEX pages_by_run ON pages (identity);
    DELETE FROM notes;
    """,
)
