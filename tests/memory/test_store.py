"""The store and its recall, on SQLite and on PostgreSQL."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sqlalchemy import event

from tests.serving import together, wait_until
from tokenmill import errors
from tokenmill.memory.recall.search import EpisodeSearch
from tokenmill.memory.store import (
    Address,
    Change,
    Store,
    bulk,
    corrections,
    database,
    episodes,
    migrations,
    postings,
    schema,
)
from tokenmill.memory.store.archive import (
    OTHER_MODELS_BYTES,
    Archive,
    dump_archive,
    largest_archive,
    load_archive,
)
from tokenmill.memory.store.corrections import Correction
from tokenmill.memory.store.database import Database
from tokenmill.memory.store.episodes import Episode, digest
from tokenmill.memory.store.keeping import NewEpisode
from tokenmill.memory.store.learned import Learned, Learner, SlotGroup
from tokenmill.memory.store.vectors import Encoded
from tokenmill.memory.store.words import EPISODE_CHARACTERS, split_episodes
from tokenmill.models.memory import State

ADA, STATE = Address("", "ada"), State(torch.ones(2, 3), torch.zeros(2, 3))
LEARNER = Learner("print", 2, 3)

# An import into "copy" that says when its episodes are in the store, and then waits.
STALLED_IMPORT = """
import sys
from tests.memory.test_store import ADA, Address, opened, rows
store = opened(sys.argv[1])
def wait():
    if rows(store)["tokenmill_episodes"] > 1:
        print(flush=True)
        sys.stdin.read()
store.replace(Address("", "copy"), store.export(ADA), wait)
"""


def opened(url):
    limits = {"max_memories": 3, "max_episodes": 100, "max_slots": 10}
    return Store(Database(url, None), "model", LEARNER, **limits)


@pytest.fixture
def store(database_url):
    with closing((store := opened(database_url)).database):
        yield store


def new(*texts):
    return [NewEpisode(text, opens=not place) for place, text in enumerate(texts)]


def tell(store, *texts, address=ADA):
    for text in texts:
        store.write(address, store.read(address), Change(new(*split_episodes(text)), state=STATE))


def recalled(store, text):
    search, key = EpisodeSearch(store.database, None), store.read(ADA).row.key
    chosen = search.chosen(search.find(search.scan(key), text, None), 0, ())
    return [each.text for topic in search.recollect(key, chosen[:10], ()).topics for each in topic]


def kept(store, address=ADA):
    return [episode.text for episode in store.export(address).episodes]


def group(text, *tokens):
    return SlotGroup(np.ones((len(tokens), 3), np.int8), np.array(tokens, np.int32), digest(text))


def taught(store):
    return [each.tokens.tolist() for each in store.read(ADA).learned.slot_groups]


def rows(store):
    with store.database.transaction() as connection:
        tables = set(schema.metadata.sorted_tables) - {schema.versions, schema.spent}
        return {table.name: len(connection.execute(table.select()).all()) for table in tables}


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


def test_only_facts_are_recalled_and_not_by_common_words(store):
    kinds = ("question", "request", "remark", "wish")
    store.write(ADA, None, Change([NewEpisode(f"The dog's {kind}.", kind) for kind in kinds]))
    tell(store, "It is on the table.")
    assert recalled(store, "What is the name of my dog? Is it the one?") == []
    tell(store, *(f"Note {number} filed." for number in range(30)))
    assert recalled(store, "Note 7?") == ["Note 7 filed."]


def test_a_sentence_is_the_same_only_in_the_same_context(store):
    def say(fact):
        said = [NewEpisode("Hello!", "remark"), NewEpisode(fact, opens=False)]
        said.append(NewEpisode("She is seven.", opens=False, leans=True))
        store.write(ADA, store.read(ADA), Change(said))

    for fact in ("Ines swims.", "Mara skates.", "Ines swims."):
        say(fact)
    assert kept(store)[1::3] == ["Mara skates.", "Ines swims."]
    assert len(kept(store)) == 6
    tell(store, "Mara skates.")  # its follower goes with it to its new id
    for _ in range(2):
        assert sorted({*recalled(store, "Mara?")}) == ["Mara skates.", "She is seven."]
        store.replace(ADA, load_archive(dump_archive(store.export(ADA))))


def test_a_fact_brings_its_corrections_for_as_long_as_they_exist(store):
    tell(store, "Home is Leeds.", "Figs are sweet.", "Moved to Bristol.", "Off to York.")
    with store.database.transaction(write=True) as connection:
        links = [Correction(1, 3, True), Correction(3, 4, False)]
        corrections.add(connection, store.read(ADA).row.key, links)
    chain = ["Off to York.", "Moved to Bristol.", "Home is Leeds."]
    assert (recalled(store, "Leeds?"), store.replacements(ADA, [1, 2, 3])) == (chain, {1: 3})
    (erased,) = store.newest(ADA, 1, 4)
    store.erase_episode(ADA, 3)
    assert (recalled(store, "Leeds?"), store.replacements(ADA, [1])) == (chain[2:], {})
    store.put_back(ADA, erased, Change())
    tell(store, "Off to York.")  # a correction that is said again is still one
    assert recalled(store, "Leeds?") == chain
    store.amend(ADA, 5, None, True, False)
    store.replace(ADA, load_archive(dump_archive(store.export(ADA))))
    assert (recalled(store, "Leeds?"), store.replacements(ADA, [6, 8])) == (chain[1:], {6: 8})
    store.delete(ADA)
    assert not any(rows(store).values())


def test_rare_terms_rank_first_and_what_is_said_again_is_the_newest(store):
    rex, cat, max_ = "My dog's name is Rex.", "My cat's name is Tom.", "My dog's name is Sir Max."
    tell(store, rex, "Bread needs flour.", "Rivers run downhill.", max_, cat)
    assert set(recalled(store, "What is my dog's name?")[:2]) == {max_, rex}
    tell(store, rex.upper())
    assert [(each.id, each.text) for each in store.newest(ADA, 2)] == [(6, rex.upper()), (5, cat)]
    assert store.read(ADA).row.episodes == 5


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
    stale = store.read(ADA)
    tell(store, "Second.")
    for snapshot in (stale, None):
        with pytest.raises(errors.ConflictError):
            store.write(ADA, snapshot, Change(new("Lost.")))
    assert kept(store) == ["First.", "Second."]
    store.delete(ADA)
    tell(store, "Anew.")
    with pytest.raises(errors.ConflictError):
        store.write(ADA, stale, Change(new("Lost.")))


def test_limits_change_nothing(store):
    for name in "abc":
        tell(store, "Kept.", address=Address("", name))
    first = Address("", "a")
    with pytest.raises(errors.InvalidRequestError, match="MAX_MEMORIES"):
        tell(store, "One more.")
    with pytest.raises(errors.InvalidRequestError, match="MAX_EPISODES"):
        tell(replace(store, max_episodes=1), "One more.", address=first)
    assert (kept(store, first), store.export(first).turns) == (["Kept."], 1)


def test_processes_that_start_together_migrate_once(database_url, monkeypatch):
    tell(together(*[lambda: opened(database_url)] * 4)[0], "Kept.")
    runs = []
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, runs.append])
    stores = together(*[lambda: opened(database_url)] * 4)
    assert (len(runs), kept(stores[0])) == (1, ["Kept."])
    monkeypatch.undo()
    with pytest.raises(errors.StartupError, match="format 5"):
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


@pytest.mark.parametrize("erase", [Store.delete, partial(Store.erase_episode, number=1)])
def test_what_is_deleted_is_gone_from_the_disk(on_file, tmp_path, erase):
    def traces():
        return [path for path in tmp_path.iterdir() if b"xylophon" in path.read_bytes()]

    assert traces()
    erase(on_file, ADA)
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
    assert kept(on_file) == ["The password is xylophone.", "Small."]


def test_an_import_in_many_pieces_recalls_as_the_original_does(store, monkeypatch):
    monkeypatch.setattr(bulk, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(postings, "MOST_TERMS", 9)
    tell(store, *(f"Note {n} is on {('tea', 'rain', 'cats')[n % 3]} {n % 7}." for n in range(40)))
    stale, archive = store.read(ADA), store.export(ADA)
    before = [recalled(store, question) for question in ("tea 3?", "cats?", "12 or rain?")]

    def stop():
        raise errors.UnavailableError

    with pytest.raises(errors.UnavailableError):
        store.replace(ADA, replace(archive, episodes=[Episode(1, "Lost.", 0)]), stop)
    assert store.read(ADA).row.key == stale.row.key
    store.replace(ADA, archive)
    assert [recalled(store, question) for question in ("tea 3?", "cats?", "12 or rain?")] == before
    with pytest.raises(errors.ConflictError):
        store.write(ADA, stale, Change(new("Lost.")))
    store.delete(ADA)
    assert not any(rows(store).values())


def test_any_export_is_within_the_limit_on_imports():
    texts = ["\x01" * EPISODE_CHARACTERS, '"\\' * 200] * 5
    episodes = [Episode(number, text, 1.5, message=number) for number, text in enumerate(texts, 1)]
    data = dump_archive(Archive(episodes, {LEARNER: Learned(STATE)}, "m" * 4096, 1))
    assert len(data) <= largest_archive(LEARNER, 10, 0) - OTHER_MODELS_BYTES
    assert load_archive(data, 10).episodes == episodes
    with pytest.raises(errors.InvalidRequestError, match="MAX_EPISODES"):
        load_archive(data, 9)


def test_lessons_are_bounded_and_not_doubled(store):
    for tokens in ([1, 2, 3], [4, 5, 6], [1, 2, 3], [7] * 4, [8] * 4):
        store.write(ADA, store.read(ADA), Change(slot_groups=[group("a", *tokens)]))
    assert taught(store) == [[1, 2, 3], [7] * 4, [8] * 4]


def test_erasing_reaches_every_model_and_encoder_and_frees_no_id(store):
    other, codes = replace(store, learner=Learner("other", 4, 3)), np.ones((1, 5), np.int8)
    store.write(ADA, None, Change(new("Kept."), slot_groups=[group("kept.", 1)]))
    for each, encoder in ((store, "one"), (other, "two")):
        change = Change(new("Secret."), Encoded(encoder, codes), slot_groups=[group("secret.", 2)])
        each.write(ADA, each.read(ADA), change)
    assert (taught(store), taught(other)) == ([[1], [2]], [[2]])
    store.erase_episode(ADA, 3)
    assert (taught(store), taught(other), rows(store)["tokenmill_vectors"]) == ([[1]], [], 0)
    tell(store, "New.")
    with pytest.raises(errors.NotFoundError, match="no episode"):
        store.erase_episode(ADA, 3)
    row = store.read(ADA).row
    assert (kept(store), row.episodes) == (["Kept.", "New."], 2)


def test_a_turn_writes_only_what_has_changed(store):
    tell(store, "First.")
    written = []
    event.listen(
        store.database._engine,
        "before_cursor_execute",
        lambda _, __, statement, *rest: written.append(statement.split(" SET ")[0]),
    )
    read = store.read(ADA)
    store.write(ADA, read, Change(state=replace(read.learned.state, matrix=torch.zeros(2, 3))))
    store.write(ADA, store.read(ADA), Change(new("Second."), slot_groups=[group("a", 1)]))
    assert written.count("UPDATE tokenmill_matrices") == 1


def ids(store, address=ADA):
    return {each.id: each.text for each in store.newest(address, 100)}


@pytest.mark.parametrize("buckets", [1, episodes.BUCKETS])
def test_an_id_never_comes_to_name_another_fact(store, monkeypatch, buckets):
    monkeypatch.setattr(episodes, "BUCKETS", buckets)
    bob, named = Address("", "bob"), {}
    tell(store, "One.", "Two.", "Three.")
    tell(store, "Bob's.", address=bob)
    older = store.export(ADA)
    for step in (
        lambda: store.erase_episode(ADA, 1),
        lambda: store.replace(ADA, store.export(ADA)),
        lambda: tell(store, "Four."),
        lambda: store.replace(ADA, older),
        lambda: store.replace(ADA, store.export(bob)),
        lambda: (store.delete(ADA), store.delete(bob), tell(store, "Five.")),
        lambda: store.replace(ADA, replace(older, episodes=[])),
        lambda: (store.delete(ADA), store.replace(ADA, older)),
    ):
        named |= ids(store)
        step()
        assert all(named.get(number, text) == text for number, text in ids(store).items())
    with pytest.raises(errors.NotFoundError):
        store.erase_episode(ADA, 2)
    tell(store, "Another owner's.", address=Address("other", "ada"))
    assert [*ids(store, Address("other", "ada"))] == [1]


def test_nor_after_a_move_to_another_store(store, tmp_path):
    tell(store, "One.", "Two.", "Three.")
    store.erase_episode(ADA, 1)
    with closing((other := opened(f"sqlite:///{tmp_path}/other.db")).database):
        other.replace(ADA, load_archive(dump_archive(store.export(ADA))))
        assert (ids(other), recalled(other, "two")) == ({4: "Two.", 5: "Three."}, ["Two."])


def test_ids_may_be_large(store):
    tell(store, "One.")
    store.replace(ADA, replace(store.export(ADA), last_episode=2**51))
    tell(store, "Two.")
    assert (max(ids(store)), recalled(store, "one")) == (2**51 + 2, ["One."])


def test_an_import_gives_way_to_a_turn_that_takes_its_ids(store):
    tell(store, "One.")
    with pytest.raises(errors.ConflictError):
        store.replace(ADA, store.export(ADA), lambda: tell(store, "Meanwhile."))
    assert (kept(store), rows(store)["tokenmill_memories"]) == (["One.", "Meanwhile."], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "left"),
    [
        (lambda store: bulk.clean_up(store.database), 1),
        (lambda store: store.replace(ADA, store.export(ADA)), 1),
        (lambda store: store.erase_episode(ADA, 1), 0),
        (lambda store: store.delete(ADA), 0),
    ],
    ids=["start", "import", "erase", "delete"],
)
def test_an_import_is_swept_as_soon_as_its_process_is_dead(store, database_url, sweep, left):
    tell(store, "Secret.")
    command, pipe = [sys.executable, "-c", STALLED_IMPORT, database_url], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as importer:
        assert importer.stdout.readline()
        bulk.clean_up(store.database)
        assert rows(store)["tokenmill_episodes"] == 2
        importer.kill()
    with store.database.transaction() as connection:
        dead = connection.execute(schema.memories.select().filter_by(owner=bulk.IMPORTING)).one()

    def unclaimed():  # PostgreSQL takes a moment to see that the connection is closed
        with store.database.claim(dead.name) as free:
            return free

    wait_until(unclaimed)
    sweep(store)
    assert rows(store)["tokenmill_episodes"] == left


def test_an_import_that_stalls_is_swept_in_spite_of_its_claim(on_file, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "ABANDONED_SECONDS", -1)
    with pytest.raises(errors.ConflictError, match="stalled"):
        on_file.replace(ADA, on_file.export(ADA), partial(bulk.clean_up, on_file.database))
    assert rows(on_file)["tokenmill_episodes"] == 1
    assert {path.name[4:] for path in tmp_path.iterdir()} == {"", "-wal", "-shm", "-reserve"}
