"""The store of responses keeps its promises under any order of events, and counts its bytes."""

import gc
import tracemalloc
import uuid

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tokenmill.service.stored import ResponseStore, StoredResponse

OWNERS = ("ada", "bob", "cy")
LIMIT, SECONDS = 15_000, 10
owners, memories = st.sampled_from(OWNERS), st.sampled_from(["diary", "notes"])


def response(size, previous=None, memories=(), items=1):
    inputs = tuple(bytes(size) for _ in range(items))
    return StoredResponse(uuid.uuid4().hex, previous, bytes(300), inputs, (bytes(99),), memories)


class Store(RuleBasedStateMachine):
    """`kept` is what the store should hold: by owner and id, a response and when it expires."""

    def __init__(self):
        super().__init__()
        self.now, self.evictions, self.pending, self.gone = 0, [], [], []
        self.store = ResponseStore(
            LIMIT, SECONDS, lambda: self.evictions.append(1), lambda: self.now
        )
        self.kept = {owner: {} for owner in OWNERS}

    def held(self, owner):
        return sum(each.size for each, _ in self.kept[owner].values())

    def drop(self, owner, doomed):
        keys = [key for key, entry in self.kept[owner].items() if doomed(*entry)]
        self.gone += [(owner, key) for key in keys]
        return [self.kept[owner].pop(key)[0] for key in keys]

    @rule(owner=owners, data=st.data())
    def begin(self, owner, data):
        key = previous = data.draw(st.sampled_from([*reversed(self.kept[owner]), None]))
        chain, pending = [], self.store.begin(owner)
        while key in self.kept[owner]:
            chain.append(self.kept[owner][key][0])
            key = chain[-1].previous
        pending.sources = {each.id: each for each in reversed(chain)}
        self.pending.append((pending, previous, set()))

    @precondition(lambda self: self.pending)
    @rule(size=st.sampled_from([2, 1500, 3500, 9000]), used=st.lists(memories, max_size=1))
    def finish(self, size, used):
        pending, previous, erased = self.pending.pop(0)
        new, own = response(size, previous, tuple(used)), self.kept[pending.owner]
        chain = [new, *(own[key][0] for key in pending.sources if key in own)]
        self.evictions.clear()
        if self.store.add(pending, new):
            assert erased & {*used} or sum(each.size for each in chain) > LIMIT / len(OWNERS)
            return
        assert not erased & {*used}
        own |= {each.id: (each, self.now + SECONDS) for each in chain}
        total, evicted = sum(map(self.held, OWNERS)), []
        for owner in OWNERS:
            lost = self.drop(owner, lambda x, _, owner=owner: not self.store.get(owner, x.id))
            if lost:  # up to its last loss, it was over its share
                assert self.held(owner) + max(each.size for each in lost) > LIMIT / len(OWNERS)
            assert not {x.id for x in lost} & {x.previous for x, _ in self.kept[owner].values()}
            evicted += lost
        assert (bool(evicted), len(self.evictions)) == (total > LIMIT, len(evicted))
        assert all(each.id in own for each in chain)

    @rule(owner=owners, size=st.sampled_from([2, 3500]), data=st.data())
    def answer_at_once(self, owner, size, data):
        self.begin(owner, data)
        self.pending.insert(0, self.pending.pop())
        self.finish(size, [])

    @rule(owner=owners, other=owners, data=st.data())
    def delete(self, owner, other, data):
        key = data.draw(st.sampled_from([*self.kept[other], "unknown"]))
        assert self.store.delete(owner, key) == bool(self.drop(owner, lambda x, _: x.id == key))

    @rule(owner=owners, name=memories)
    def erase_memory(self, owner, name):
        self.store.erase_memory(owner, name)
        self.drop(owner, lambda each, _: name in each.memories)
        for pending, _, erased in self.pending:
            erased.update([name] * (pending.owner == owner))

    @rule(seconds=st.sampled_from([1, 4]))
    def wait(self, seconds):
        self.now += seconds
        for owner in OWNERS:
            self.drop(owner, lambda _, expiry: expiry <= self.now)

    @invariant()
    def holds_just_what_it_should(self):
        assert not any(self.store.get(*each) for each in self.gone)
        for owner, own in self.kept.items():
            for key, (each, _) in own.items():
                found = [self.store.get(asker, key) for asker in OWNERS]
                assert found == [each if asker == owner else None for asker in OWNERS]
        count, size = sum(map(len, self.kept.values())), sum(map(self.held, OWNERS))
        assert (self.store.usage(), size <= LIMIT) == ((count, size), True)


TestStore = Store.TestCase
TestStore.settings = settings(max_examples=40, stateful_step_count=40)


@pytest.mark.parametrize(("size", "items"), [(2, 1), (20, 100), (50_000, 1)])
def test_the_limit_is_the_memory_that_it_takes(size, items):
    store = ResponseStore(limit := 1_000_000, 1000)
    tracemalloc.start()
    try:
        for _ in range(3 * limit // response(size, items=items).size):
            store.add(store.begin("ada"), response(size, items=items))
        gc.collect()  # which also empties Python's free lists
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.7 * limit < taken < 1.01 * limit
