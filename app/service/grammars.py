"""The compiling of grammars: within limits on time and memory, one at a time, and only once."""

import asyncio
import os
import subprocess
import sys
from collections import OrderedDict, defaultdict
from functools import partial

from ..text import grammar_trial
from ..text.grammar import CompiledGrammar, GrammarCompiler, refusal
from .workers import Workers

# A grammar that passes its trial is compiled again here, so it can cost twice this time.
TRIAL_SECONDS = 1.0  # of processor time
TRIAL_BYTES = 200 << 20
CACHE_BYTES = 128 << 20
LEAST_BYTES = 1 << 19  # what a cached grammar counts for, which also bounds their number


class Grammars:
    """The compiled grammars that were used last. Owners share neither them nor a queue."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler, self._workers = compiler, Workers("grammar", share=1)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._cache: OrderedDict[tuple[str, str], tuple[CompiledGrammar, int]] = OrderedDict()

    async def get(self, owner: str, source: str) -> CompiledGrammar:
        key = owner, source
        if key not in self._cache:
            async with self._turns[owner]:
                if key not in self._cache:  # the call before may have wanted the same
                    size = await self._trial(owner, source)
                    grammar = await self._workers.run(
                        owner, partial(self._compiler.compile, source)
                    )
                    self._keep(key, grammar, size)
                    return grammar
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def close(self) -> None:
        self._workers.close()

    def _keep(self, key: tuple[str, str], grammar: CompiledGrammar, size: int) -> None:
        self._cache[key] = grammar, max(size, LEAST_BYTES)
        while sum(size for _, size in self._cache.values()) > CACHE_BYTES:
            self._cache.popitem(last=False)

    async def _trial(self, owner: str, source: str) -> int:
        """Compile in a process that ends with the call, and return the bytes that it took."""
        command = [sys.executable, grammar_trial.__file__, str(TRIAL_SECONDS), str(TRIAL_BYTES)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C at the server's terminal lets it finish.
        trial = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
        )
        talk = partial(trial.communicate, source.encode())
        printed, complaint = await self._workers.run(owner, talk, on_cancel=trial.kill)
        if trial.returncode == 1:  # a Python exception, and so no fault of the grammar's
            raise RuntimeError(f"the grammar's trial failed: {complaint.decode(errors='replace')}")
        if trial.returncode:
            reasons = {
                grammar_trial.TOO_SLOW: f"compiling it takes over {TRIAL_SECONDS:g} s",
                grammar_trial.TOO_LARGE: f"compiling it takes over {TRIAL_BYTES >> 20} MB",
            }
            raise refusal(
                f"{reasons.get(trial.returncode, 'it is nested too deeply')}; simplify it"
            )
        return int(printed)
