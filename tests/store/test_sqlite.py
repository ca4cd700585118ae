import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from crewwatch.store import sqlite

FIRST = "CREATE TABLE counts (n);\nINSERT INTO counts VALUES (1);"
SECOND = "UPDATE counts SET n = n + 1"


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        return sqlite.version_of(db), db.execute("SELECT n FROM counts").fetchall()


def test_a_migration_runs_once_however_many_open_the_database_together(tmp_path):
    path = tmp_path / "a.db"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: sqlite.connect_writing(path, [FIRST, SECOND], timeout=60).close(), range(8)))
    assert contents(path) == (2, [(2,)])


def test_a_failed_migration_leaves_the_old_format_whole(tmp_path):
    path = tmp_path / "a.db"
    sqlite.connect_writing(path, [FIRST]).close()
    with pytest.raises(sqlite3.OperationalError):
        sqlite.connect_writing(path, [FIRST, SECOND, "DROP TABLE missing;"])
    assert contents(path) == (1, [(1,)])
