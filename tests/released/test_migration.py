"""Older stores on each database, also when the migration is killed."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import create_engine, text

from tests.memory.conftest import database_url, postgres  # noqa: F401
from tests.released.test_stored import EXPECTED, KEYS, STORED, assert_listed, assert_whole
from tests.serving import serve
from tokenmill.memory.store import schema

# As that release made them on PostgreSQL.
TABLES = {
    "schema": "version INTEGER NOT NULL",
    "memories": """key BIGSERIAL PRIMARY KEY, owner VARCHAR NOT NULL,
        name VARCHAR COLLATE "C" NOT NULL, model VARCHAR NOT NULL, fingerprint VARCHAR NOT NULL,
        memory_size INTEGER NOT NULL, hidden_size INTEGER NOT NULL, revision BIGINT NOT NULL,
        episodes INTEGER NOT NULL, terms BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL,
        state BYTEA NOT NULL, UNIQUE (owner, name)""",
    "episodes": """memory BIGINT, number BIGINT, digest BYTEA NOT NULL, text BYTEA NOT NULL,
        PRIMARY KEY (memory, number), UNIQUE (memory, digest)""",
    "postings": """memory BIGINT, term VARCHAR, episode BIGINT, uses INTEGER NOT NULL,
        length INTEGER NOT NULL, PRIMARY KEY (memory, term, episode)""",
}
KILLED_MIDWAY = """
import os, signal, sys
from tokenmill.memory.store import database, migrations
migrations._index_again = lambda _, key: key == 2 and os.kill(os.getpid(), signal.SIGKILL)
database.Database(sys.argv[1], None)
"""


def copy_to_postgresql(path, url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with closing(sqlite3.connect(path)) as old, engine.begin() as new:
        for name, columns in TABLES.items():
            new.execute(text(f"CREATE TABLE tokenmill_{name} ({columns})"))
            for row in old.execute(f"SELECT * FROM tokenmill_{name}"):
                marks = ", ".join(["%s"] * len(row))
                new.exec_driver_sql(f"INSERT INTO tokenmill_{name} VALUES ({marks})", row)
    engine.dispose()


@pytest.mark.slow
def test_a_kill_midway_loses_nothing(database_url, tmp_path):  # noqa: F811
    path = shutil.copy(STORED / "memories-v1.db", tmp_path / "memories.db")
    if database_url.startswith("postgresql"):
        copy_to_postgresql(path, database_url)
    killed = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, database_url], check=False)
    assert killed.returncode == -9
    options = {"database_url": database_url, "api_key": KEYS, "quantize": "none"}
    with serve(STORED / "model", **options) as client:
        for secret, memory in EXPECTED[1].items():
            client.headers["authorization"] = f"Bearer {secret}"
            assert_whole(client, memory)


@pytest.mark.slow
def test_a_version_2_store_on_postgresql(postgres, tmp_path):  # noqa: F811
    url, path = postgres.new_database(), shutil.copy(STORED / "memories-v2.db", tmp_path)
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with closing(sqlite3.connect(path)) as old, engine.begin() as new:
        old.row_factory = sqlite3.Row
        for (name,) in old.execute("SELECT name FROM sqlite_master WHERE name LIKE 'tokenmill_%'"):
            (table := schema.metadata.tables[name]).create(new)  # none has changed since
            if rows := [*map(dict, old.execute(f"SELECT * FROM {name}"))]:
                new.execute(table.insert(), rows)
    engine.dispose()
    with serve(STORED / "model", database_url=url, api_key=KEYS, quantize="none") as client:
        for secret, memory in EXPECTED[2].items():
            client.headers["authorization"] = f"Bearer {secret}"
            assert_listed(client, memory, "id", "text", "created")
            assert_whole(client, memory)
            assert client.delete(f"/memories/{memory['id']}").status_code == 204
