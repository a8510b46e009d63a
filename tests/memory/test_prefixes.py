"""What erasing from a memory does to its owner's cached prefixes, in RAM and on disk."""

import pytest

from tests.serving import user

FACT = "my cat is green."
CHAT = user("what is my cat? " * 9)
ALICE, BOB = ({"Authorization": f"Bearer {secret}"} for secret in "ab")
ERASURES = {
    "memory": lambda client: client.delete("/memories/m"),
    "episode": lambda client: client.delete("/memories/m/episodes/1"),
    "import": lambda client: client.put(
        "/memories/m/state", content=client.get("/memories/other/state").content
    ),
}


def cached(client, key, **parameters):
    client.headers.update(key)
    return client.details(CHAT, max_new_tokens=2, **parameters)["timings"]["cached_tokens"]


def files(tmp_path):
    return {*tmp_path.glob("kv/*/*.kv")}


@pytest.mark.parametrize("erasure", ERASURES)
def test_an_erasure_takes_its_owners_prefixes_and_no_others(start, tmp_path, erasure):
    settings = {"prefix_cache_dir": tmp_path / "kv", "api_key": "alice:a,bob:b"}
    with start(**settings) as client:
        assert cached(client, BOB) == 0
    bobs, reading = files(tmp_path), {"memory_id": "m", "update_rule": "none"}
    with start(**settings) as client:
        client.headers.update(ALICE)
        client.ok("/memories/m/episodes", {"texts": [FACT]})
        client.ok("/memories/other/episodes", {"texts": ["rain."]})
        assert cached(client, ALICE, **reading) == 0
    with start(**settings) as client:
        restored = cached(client, ALICE, **reading)
        assert client.metric("tokenmill_prefix_hit_tokens_total") == restored > 32
        assert ERASURES[erasure](client).is_success
        assert cached(client, BOB) > 32
    assert {path.name[:16] for path in files(tmp_path)} == {path.name[:16] for path in bobs}


def test_without_a_disk_an_erasure_still_empties_the_cache_in_ram(start):
    with start() as client:
        client.ok("/memories/m/episodes", {"texts": [FACT]})
        assert [cached(client, {}) > 32 for _ in range(2)] == [False, True]
        assert client.delete("/memories/m").is_success
        assert [cached(client, {}) > 32 for _ in range(2)] == [False, True]


def test_a_vector_that_changes_with_each_turn_saves_nothing(start, tmp_path):
    with start(prefix_cache_dir=tmp_path / "kv") as client:
        client.generate("a", memory_id="m", update_rule="ema")
        for _ in range(2):
            cached(client, {}, memory_id="m", update_rule="ema")
    assert not files(tmp_path)
