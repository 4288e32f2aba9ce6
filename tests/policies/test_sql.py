"""Exported SQL equals `predict` on columns as databases type them. PostgreSQL is tried if it is on the PATH."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile

import duckdb
import numpy as np
import pandas as pd
import pytest

import banditsim as bs

IDS = [f"0000000{digit}-aaaa-bbbb-cccc-000000000000" for digit in range(4)]
CASES = {  # a column's type, and its cells
    "enum": ("mood", ["sad", "ok", "glad", "Über", None]),
    "uuid": ("UUID", [*IDS, None]),
    "upper case uuid": ("UUID", [each.upper() for each in IDS]),
    "padded flag": ("VARCHAR", [" yes", "no", "yes ", None]),
    "boolean": ("BOOLEAN", [True, False, None]),
    "blank": ("VARCHAR", ["a", " a", "A", "b", " ", None]),
    "date": ("DATE", ["2024-01-31", "2024-02-01", None]),
    "number": ("DOUBLE PRECISION", [0.1, 0.3, 2.5, None]),
}


@pytest.fixture(scope="module")
def postgres():
    """A server of our own on loopback. It refuses to run as root."""
    if not all(map(shutil.which, ("initdb", "pg_ctl", "psql"))):
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
        free.close()
        if user:
            shutil.chown(folder, user)

        def run(*command, **more):
            return subprocess.run(command, check=True, capture_output=True, text=True, user=user, cwd=folder, **more)

        def query(script):
            login = ["-h", "127.0.0.1", "-p", port, "-U", "test", "-d", "postgres"]
            return run("psql", *login, "-XqAt", "-v", "ON_ERROR_STOP=1", input=f"BEGIN; {script}; ROLLBACK;").stdout

        run("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        yield query
        run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


@pytest.mark.parametrize("engine", ["sqlite", "duckdb", "postgres"])
@pytest.mark.parametrize("case", CASES)
def test_sql_equals_predict(engine, case, request, tmp_path):
    (kind, cells) = CASES[case]
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({" my column": cells})
    literals = ("NULL" if cell is None else f"'{cell}'" if isinstance(cell, str) else cell for cell in cells)
    script = "" if engine == "sqlite" else "CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad', 'Über');"
    script += f'CREATE TABLE t (place INTEGER, " my column" {kind});'
    script += "".join(f"INSERT INTO t VALUES ({place}, {cell});" for place, cell in enumerate(literals))
    for _ in range(4):
        bs.search_tree(frame, rng.normal(size=(len(cells), 3))).save(tmp_path / "tree.json", overwrite=True)
        tree = bs.load_policy(tmp_path / "tree.json")
        select = f"SELECT {tree.to_sql()} FROM t ORDER BY place"
        if engine == "postgres":
            found = list(map(int, request.getfixturevalue("postgres")(script + select).split()))
        else:
            database = sqlite3.connect(":memory:") if engine == "sqlite" else duckdb.connect()
            (database.executescript if engine == "sqlite" else database.execute)(script)
            found = [action for (action,) in database.execute(select).fetchall()]
            database.close()
        assert found == tree.predict(frame).tolist()


def test_sqlite_gives_no_action_for_a_column_that_it_lacks():
    tree = bs.search_tree({"last visit": [1, 2]}, np.eye(2))
    database = sqlite3.connect(":memory:")
    assert database.execute(f"SELECT {tree.to_sql()} FROM (SELECT 1 AS last_visit)").fetchall() == [(None,)]
    database.close()


def test_a_nan_in_a_database_is_a_missing_cell():
    tree = bs.search_tree({"x": [1, 2, None]}, [[1, 0], [1, 0], [0, 1]])
    assert duckdb.sql(f"SELECT {tree.to_sql()} FROM (SELECT 'nan'::DOUBLE AS x)").fetchall() == [(1,)]
