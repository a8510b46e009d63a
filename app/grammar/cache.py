"""The compiling of grammars: within limits on time and memory, one at a time, and only once.

What a caller's schema could make too costly is first done in a process that may die.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ..errors import GenerationError
from ..text.tokenizer import Tokenizer
from ..workers import Workers
from . import trial
from .banned import BannedStrings, Spellings
from .compiler import CompiledGrammar, GrammarCompiler, GrammarSource, refusal, refusing_bad_schemas
from .required import RequiredNames

# A grammar that passes its trial is compiled again here, so it can cost twice this time.
TRIAL_SECONDS = 1.0  # of processor time
TRIAL_BYTES = 200 << 20
CACHE_BYTES = 128 << 20
LEAST_BYTES = 1 << 19  # what a cached grammar counts for, which also bounds their number
VALIDATION_SECONDS = 30  # on the clock, where a program cannot limit its own processor time


class Grammars:
    """The compiled grammars that were used last. Owners share neither them nor a queue."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._compiler = GrammarCompiler(tokenizer, vocabulary)
        self._spellings = cache(partial(Spellings, tokenizer, vocabulary))
        self._workers = Workers("grammar", share=1)
        # Each lasts only while it is in use, since it belongs to the loop that first waits on it.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._cache: LRUCache[Hashable, tuple[CompiledGrammar, int]]
        self._cache = LRUCache(CACHE_BYTES, itemgetter(1))

    async def written(
        self, owner: str, field: str, write: Callable[[Mapping[str, int]], GrammarSource]
    ) -> GrammarSource:
        """What `write` makes of the schemas in `field`, given the tokens that are not text."""

        def work() -> GrammarSource:
            with refusing_bad_schemas(field):
                return write(self._compiler.markers)

        return await self._workers.run(owner, work)

    async def compiled(
        self, owner: str, source: GrammarSource, drops_space: bool
    ) -> CompiledGrammar:
        key = owner, source, drops_space
        if key not in self._cache:
            async with self._turns.setdefault(owner, asyncio.Lock()):
                if key not in self._cache:  # the call before may have wanted the same
                    size = await self._trial(owner, source)
                    compiling = partial(self._compiler.compile, source, drops_space)
                    grammar = await self._workers.run(owner, compiling)
                    with suppress(ValueError):  # it is larger than the whole cache
                        self._cache[key] = grammar, max(size, LEAST_BYTES)
                    return grammar
        return self._cache[key][0]

    async def banned(
        self, owner: str, strings: Sequence[str], ends: Collection[int]
    ) -> BannedStrings:
        return await self._workers.run(
            owner, lambda: BannedStrings(self._spellings(), strings, ends)
        )

    async def required(
        self,
        owner: str,
        names: Collection[str],
        ordered: Sequence[str],
        ends: Collection[int],
    ) -> RequiredNames:
        return await self._workers.run(
            owner, lambda: RequiredNames(self._spellings(), names, ordered, ends)
        )

    def close(self) -> None:
        self._workers.close()

    async def _trial(self, owner: str, source: GrammarSource) -> int:
        """Compile in a process that ends with the call, and return the bytes that it took."""
        command = [sys.executable, trial.__file__, str(TRIAL_SECONDS), str(TRIAL_BYTES)]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, **_detached()
        ) as process:
            try:
                talk = partial(process.communicate, source.text.encode())
                printed, complaint = await self._workers.run(owner, talk, on_cancel=process.kill)
            finally:
                process.kill()  # for a call that is cancelled while it waits for the thread
        if process.returncode == 1:  # a Python exception, and so no fault of the grammar's
            raise RuntimeError(f"the grammar's trial failed: {complaint.decode(errors='replace')}")
        if process.returncode:
            reasons = {
                trial.TOO_SLOW: f"compiling it takes over {TRIAL_SECONDS:g} s",
                trial.TOO_LARGE: f"compiling it takes over {TRIAL_BYTES >> 20} MB",
            }
            reason = reasons.get(process.returncode, "it is nested too deeply")
            raise refusal(f"{reason}; simplify it", source.field)
        return int(printed)


def first_breach(values: Sequence[tuple[Any, Any, Any]]) -> tuple[Any, str] | None:
    """Of some (name, schema, value), the first whose value breaks its schema, and how it does."""
    try:
        printed = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("breaches.py")],
            input=json.dumps(values).encode(),
            stderr=subprocess.DEVNULL,
            timeout=VALIDATION_SECONDS,
            **_detached(),
        )
    except subprocess.SubprocessError as error:
        raise GenerationError(
            "the output could not be validated, since its schema is malformed or costs too much; "
            "simplify it"
        ) from error
    return tuple(json.loads(printed)) if printed else None


def _detached() -> dict[str, Any]:
    """The options of a program that has our packages, and that Ctrl-C in a terminal lets finish."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return {"env": variables, "start_new_session": True}
