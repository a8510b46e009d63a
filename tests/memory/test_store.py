"""The store and its recall, on SQLite and on PostgreSQL."""

import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from sqlalchemy import event

from tests.serving import together
from tokenmill import errors
from tokenmill.memory import bulk, database, schema
from tokenmill.memory.archive import Archive, dump_archive, largest_archive, load_archive
from tokenmill.memory.database import Database
from tokenmill.memory.rules import State
from tokenmill.memory.store import Address, Store
from tokenmill.memory.words import EPISODE_CHARACTERS, split_episodes

ADA, STATE = Address("", "ada"), State(torch.ones(2, 3), torch.zeros(2, 3))


def opened(url):
    return Store(Database(url, None), "model", "print", (2, 3), max_memories=3, max_episodes=100)


@pytest.fixture
def store(database_url):
    with closing((store := opened(database_url)).database):
        yield store


def tell(store, *texts, address=ADA):
    for text in texts:
        store.write(address, store.read(address, ""), STATE, split_episodes(text))


def recalled(store, text):
    return store.read(ADA, text).recalled


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("I keep two parrots.", "Which parrot is mine?"),
        ("Mon café préféré est Lumière.", "Quel cafe?"),
        ("Мой кот Барсик.", "Где КОТ?"),
        ("我的狗叫小白。", "狗在哪里？"),
        ("私の好きな食べ物はラーメンです。", "食べ物は何？"),
        ("اسم الكَلب ريكس.", "أين كلب؟"),
        ("मेरी बिल्ली काली है।", "बिल्ली कहाँ है?"),
        ("Robert'); DROP TABLE\x00 x; --", '"robert" NEAR(* OR % -'),
    ],
)
def test_recall_in_any_script_and_with_any_syntax(store, fact, question):
    tell(store, "Bread needs flour.", fact, "Rivers run downhill.")
    assert recalled(store, question) == [fact]


def test_questions_and_common_words_recall_nothing(store):
    tell(store, "What is the name of my dog?", "The name of my dog is", "It is on the table.")
    assert recalled(store, "What is the name of my dog? Is it the one?") == []
    tell(store, *(f"Note {number} filed." for number in range(30)))
    assert (recalled(store, "Any note?"), recalled(store, "Note 7?")) == ([], ["Note 7 filed."])


def test_rare_terms_rank_first_and_of_two_alike_the_newer(store):
    rex, cat, max_ = "My dog's name is Rex.", "My cat's name is Tom.", "My dog's name is Sir Max."
    tell(store, rex, "Bread needs flour.", "Rivers run downhill.", max_, cat)
    assert recalled(store, "What is my dog's name?")[:2] == [max_, rex]
    tell(store, rex.upper())
    assert recalled(store, "What is my dog's name?")[:2] == [rex.upper(), max_]
    assert store.inspect(ADA, 0)[0].episodes == 5


def test_statistics_come_from_one_memory_alone(store):
    tell(store, "Apples are sweet.", "Pears are soft.", "Pears are green.")
    before = recalled(store, "apples or pears?")
    tell(store, *(f"Apples {number}." for number in range(20)), address=Address("other", "ada"))
    assert recalled(store, "apples or pears?") == before
    assert before[0] == "Apples are sweet."


def test_long_texts_are_kept_whole_in_pieces():
    text = " ".join(f"Sentence {number} ends here." for number in range(99)) + " " + "x" * 500
    assert max(map(len, split_episodes(text))) <= EPISODE_CHARACTERS
    assert "".join(split_episodes(text)).replace(" ", "") == text.replace(" ", "")


def test_a_stale_write_is_a_conflict(store):
    tell(store, "First.")
    stale = store.read(ADA, "")
    tell(store, "Second.")
    for snapshot in (stale, None):
        with pytest.raises(errors.ConflictError):
            store.write(ADA, snapshot, STATE, ["Lost."])
    assert store.export(ADA).episodes == ["First.", "Second."]
    store.delete(ADA)
    tell(store, "Anew.")
    with pytest.raises(errors.ConflictError):
        store.write(ADA, stale, STATE, ["Lost."])


def test_limits_and_other_models_change_nothing(store):
    for name in "abc":
        tell(store, "Kept.", address=Address("", name))
    first = Address("", "a")
    with pytest.raises(errors.InvalidRequestError, match="MAX_MEMORIES"):
        tell(store, "One more.")
    with pytest.raises(errors.InvalidRequestError, match="MAX_EPISODES"):
        tell(replace(store, max_episodes=1), "One more.", address=first)
    with pytest.raises(errors.InvalidRequestError, match="another model"):
        replace(store, fingerprint="other").read(first, "")
    assert (store.export(first).episodes, store.export(first).turns) == (["Kept."], 1)


def test_processes_that_start_together_migrate_once(database_url, monkeypatch):
    tell(together(*[lambda: opened(database_url)] * 4)[0], "Kept.")
    runs = []
    monkeypatch.setattr(schema, "MIGRATIONS", [runs.append])
    stores = together(*[lambda: opened(database_url)] * 4)
    assert (len(runs), stores[0].export(ADA).episodes) == (1, ["Kept."])
    monkeypatch.undo()
    with pytest.raises(errors.StartupError, match="format 2"):
        opened(database_url)


def test_a_new_store_waits_for_a_writer_that_comes_just_after_its_tables(tmp_path, monkeypatch):
    start_log, path = database.Database._start_log, tmp_path / "m.db"
    with closing(sqlite3.connect(path, check_same_thread=False)) as other:

        def contended(store):
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(0.2, other.rollback).start()
            start_log(store)

        monkeypatch.setattr(database.Database, "_start_log", contended)
        opened(f"sqlite:///{path}").database.close()
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


@pytest.fixture
def on_file(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.1)
    with closing((store := opened(f"sqlite:///{tmp_path}/m.db")).database):
        tell(store, "The password is xylophone.")
        yield store


def test_a_newer_store_is_left_untouched(on_file, tmp_path):
    on_file.database.close()
    with closing(sqlite3.connect(path := tmp_path / "m.db")) as connection, connection:
        connection.execute("UPDATE tokenmill_schema SET version = 99")
    before = path.read_bytes()
    with pytest.raises(errors.StartupError, match="format 99"):
        opened(f"sqlite:///{path}")
    assert path.read_bytes() == before


def test_what_is_deleted_is_gone_from_the_disk(on_file, tmp_path):
    def traces():
        return [path for path in tmp_path.iterdir() if b"xylophon" in path.read_bytes()]

    assert traces()
    on_file.delete(ADA)
    assert traces() == []


def test_a_locked_or_full_database_fails_clearly_and_recovers(on_file, tmp_path):
    with closing(sqlite3.connect(tmp_path / "m.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(errors.UnavailableError, match="locked"):
            tell(on_file, "Lost.")
    engine = on_file.database._engine
    event.listen(engine, "checkout", lambda raw, *_: raw.execute("PRAGMA max_page_count = 1"))
    with pytest.raises(errors.UnavailableError, match="full"):
        tell(on_file, " ".join(f"word{number}" for number in range(3000)))
    engine.dispose()
    tell(on_file, "Small.")
    assert on_file.export(ADA).episodes == ["The password is xylophone.", "Small."]


def test_an_import_in_many_pieces_recalls_as_the_original_does(store, monkeypatch):
    monkeypatch.setattr(bulk, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(bulk, "MOST_TERMS", 9)
    tell(store, *(f"Note {n} is on {('tea', 'rain', 'cats')[n % 3]} {n % 7}." for n in range(40)))
    stale, archive = store.read(ADA, ""), store.export(ADA)
    before = [recalled(store, question) for question in ("tea 3?", "cats?", "12 or rain?")]

    def stop():
        raise errors.UnavailableError

    with pytest.raises(errors.UnavailableError):
        store.replace(ADA, replace(archive, episodes=["Lost."]), stop)
    assert store.read(ADA, "").key == stale.key
    store.replace(ADA, archive)
    assert [recalled(store, question) for question in ("tea 3?", "cats?", "12 or rain?")] == before
    with pytest.raises(errors.ConflictError):
        store.write(ADA, stale, STATE, ["Lost."])
    store.delete(ADA)
    with store.database.transaction() as connection:
        tables = (schema.memories, schema.episodes, schema.postings)
        assert [connection.execute(table.select()).all() for table in tables] == [[]] * 3


def test_any_export_is_within_the_limit_on_imports():
    archive = Archive(STATE, ["\x01" * EPISODE_CHARACTERS, '"\\' * 200] * 5, "m" * 4096, "print", 1)
    data = dump_archive(archive)
    assert len(data) <= largest_archive((2, 3), 10)
    assert load_archive(data, (2, 3), 10).episodes == archive.episodes
    with pytest.raises(errors.InvalidRequestError, match="MAX_EPISODES"):
        load_archive(data, (2, 3), 9)
