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

# As the two releases made them on PostgreSQL.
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
SECOND_TABLES = TABLES | {
    "memories": TABLES["memories"]
    .replace("fingerprint VARCHAR NOT NULL,", "")
    .replace("state BYTEA", "last_episode BIGINT"),
    "episodes": "created DOUBLE PRECISION NOT NULL, " + TABLES["episodes"],
    "vectors": """memory BIGINT, encoder VARCHAR, block BIGINT, data BYTEA NOT NULL,
        PRIMARY KEY (memory, encoder, block)""",
    "matrices": """memory BIGINT, learner VARCHAR, part VARCHAR, data BYTEA NOT NULL,
        PRIMARY KEY (memory, learner, part)""",
    "lessons": """memory BIGINT, learner VARCHAR, number BIGINT, digests BYTEA NOT NULL,
        tokens BYTEA NOT NULL, keys BYTEA NOT NULL, PRIMARY KEY (memory, learner, number)""",
}
KILLED_MIDWAY = """
import os, signal, sys
from tokenmill.memory.store import database, migrations
migrations._index_again = lambda _, key: key == 2 and os.kill(os.getpid(), signal.SIGKILL)
database.Database(sys.argv[1], None)
"""


def copy_to_postgresql(path, url, tables):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with closing(sqlite3.connect(path)) as old, engine.begin() as new:
        for name, columns in tables.items():
            new.execute(text(f"CREATE TABLE tokenmill_{name} ({columns})"))
            for row in (rows := old.execute(f"SELECT * FROM tokenmill_{name}")):
                names = ", ".join(f'"{each[0]}"' for each in rows.description)
                marks = ", ".join(["%s"] * len(row))
                new.exec_driver_sql(f"INSERT INTO tokenmill_{name} ({names}) VALUES ({marks})", row)
    engine.dispose()


@pytest.mark.slow
def test_a_kill_midway_loses_nothing(database_url, tmp_path):  # noqa: F811
    path = shutil.copy(STORED / "memories-v1.db", tmp_path / "memories.db")
    if database_url.startswith("postgresql"):
        copy_to_postgresql(path, database_url, TABLES)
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
    copy_to_postgresql(path, url, SECOND_TABLES)
    with serve(STORED / "model", database_url=url, api_key=KEYS, quantize="none") as client:
        for secret, memory in EXPECTED[2].items():
            client.headers["authorization"] = f"Bearer {secret}"
            assert_listed(client, memory, "id", "text", "created")
            assert_whole(client, memory)
            assert client.delete(f"/memories/{memory['id']}").status_code == 204


def test_an_old_stores_questions_and_wishes_are_judged_and_nothing_is_lost(database_url, tmp_path):  # noqa: F811
    path = shutil.copy(STORED / "memories-v2.db", tmp_path / "memories.db")
    texts = [
        "My locker code is 4821.",
        "Where do I live? I live in Leeds.",
        "Tell me where I live.",
    ]
    texts.append("Please forget my locker code.")
    with closing(sqlite3.connect(path)) as old, old:
        counts = "episodes = episodes + 4, last_episode = 6"
        key = old.execute("SELECT key FROM tokenmill_memories WHERE name = 'notes'").fetchone()[0]
        old.execute(f"UPDATE tokenmill_memories SET {counts} WHERE key = {key}")
        rows = [(key, n, bytes([n]), each.encode(), 0) for n, each in enumerate(texts, 3)]
        old.executemany("INSERT INTO tokenmill_episodes VALUES (?, ?, ?, ?, ?)", rows)
    if database_url.startswith("postgresql"):
        copy_to_postgresql(path, database_url, SECOND_TABLES)
    with serve(STORED / "model", database_url=database_url, api_key=KEYS) as client:
        client.headers["authorization"] = "Bearer bare"
        options = {"memory_id": "notes", "update_rule": "none"}
        questions = ("What is my locker code?", "Where do I live?")
        recalled = [client.details(each, **options)["memory"]["episodes"] for each in questions]
        assert recalled == [[], [texts[1]]]
        listed = client.get("/memories/notes/episodes").json()["episodes"][3::-1]
        assert [(each["text"], each["hidden"]) for each in listed] == [
            (each, each == texts[0]) for each in texts
        ]
