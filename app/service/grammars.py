"""The compiling of grammars: within limits on time and memory, one at a time, and only once."""

import asyncio
import os
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from weakref import WeakValueDictionary

from ..contracts import Grammar
from ..text import grammar_trial
from ..text.banned import BannedStrings, Both, Spellings
from ..text.grammar import (
    CompiledGrammar,
    GrammarCompiler,
    GrammarSource,
    refusal,
    refusing_bad_schemas,
)
from ..text.responses.grammar import response_grammar
from ..text.responses.layout import Layout
from ..text.tokenizer import Tokenizer
from .prompts import EncodedPrompt
from .resolve import Resolved
from .workers import Workers

# A grammar that passes its trial is compiled again here, so it can cost twice this time.
TRIAL_SECONDS = 1.0  # of processor time
TRIAL_BYTES = 200 << 20
CACHE_BYTES = 128 << 20
LEAST_BYTES = 1 << 19  # what a cached grammar counts for, which also bounds their number

# What a prompt decides about its grammar: the layout, and whether the first space is dropped.
_Form = tuple[Layout, bool]


@dataclass(frozen=True, slots=True)
class TextRules:
    """The rules on one call's text: its grammar, and its banned strings."""

    grammars: Mapping[_Form, CompiledGrammar | None]  # for the form of each of its prompts
    banned: BannedStrings | None
    warnings: Sequence[str]

    def start(
        self, tokenizer: Tokenizer, resolved: Resolved, prompt: EncodedPrompt
    ) -> Grammar | None:
        """The first state of one prompt's job."""
        banned = self.banned.start() if self.banned else None
        if not (compiled := self.grammars[_form(tokenizer, prompt)]):
            return banned
        exempt = int(resolved.constraints.forced_tokens.get(0) in tokenizer.special)
        grammar = compiled.start(resolved.end_tokens, exempt)
        return Both(grammar, banned) if banned else grammar


def _form(tokenizer: Tokenizer, prompt: EncodedPrompt) -> _Form:
    return prompt.layout, tokenizer.drops_first_space and not prompt.detokenizer(tokenizer).context


class Grammars:
    """The compiled grammars that were used last. Owners share neither them nor a queue."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._compiler = tokenizer, GrammarCompiler(tokenizer, vocabulary)
        self._spellings = cache(partial(Spellings, tokenizer, vocabulary))
        self._workers = Workers("grammar", share=1)
        # Each lasts only while it is in use, since it belongs to the loop that first waits on it.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._cache: OrderedDict[Hashable, tuple[CompiledGrammar, int]] = OrderedDict()

    async def rules(
        self, owner: str, resolved: Resolved, prompts: Sequence[EncodedPrompt]
    ) -> TextRules:
        def ban() -> BannedStrings:
            return BannedStrings(self._spellings(), resolved.banned_strings, resolved.end_tokens)

        grammars = await self._for_forms(owner, resolved, prompts, {})
        notes = [note for each in grammars.values() if each for note in each.unenforced]
        notes = list(dict.fromkeys(notes))
        if notes and resolved.strict:
            raise refusal(f"`strict` is true, and this cannot be enforced: {'; '.join(notes)}")
        warnings = [f"This part of the schema is not enforced: {note}." for note in notes[:10]]
        banned = await self._workers.run(owner, ban) if resolved.banned_strings else None
        return TextRules(grammars, banned, warnings)

    async def extended(
        self, rules: TextRules, owner: str, resolved: Resolved, prompt: EncodedPrompt
    ) -> TextRules:
        """The rules for one more prompt of their call."""
        grammars = await self._for_forms(owner, resolved, [prompt], rules.grammars)
        return replace(rules, grammars=grammars)

    def close(self) -> None:
        self._workers.close()

    async def _for_forms(
        self,
        owner: str,
        resolved: Resolved,
        prompts: Sequence[EncodedPrompt],
        known: Mapping[_Form, CompiledGrammar | None],
    ) -> Mapping[_Form, CompiledGrammar | None]:
        grammars = dict(known)
        for form in {_form(self._tokenizer, prompt) for prompt in prompts} - known.keys():
            needed = resolved.grammar or form[0].calls
            grammars[form] = await self._grammar(owner, resolved.grammar, *form) if needed else None
        return grammars

    async def _grammar(
        self, owner: str, answer: GrammarSource | None, layout: Layout, drops_space: bool
    ) -> CompiledGrammar:
        def whole() -> GrammarSource:
            with refusing_bad_schemas("tools"):
                return response_grammar(layout, answer, self._compiler.markers, drops_space)

        if answer and layout == Layout():
            return await self._compiled(owner, answer, drops_space)
        return await self._compiled(owner, await self._workers.run(owner, whole), drops_space=False)

    async def _compiled(
        self, owner: str, source: GrammarSource, drops_space: bool
    ) -> CompiledGrammar:
        key = owner, source, drops_space
        if key not in self._cache:
            async with self._turns.setdefault(owner, asyncio.Lock()):
                if key not in self._cache:  # the call before may have wanted the same
                    size = await self._trial(owner, source)
                    compiling = partial(self._compiler.compile, source, drops_space)
                    grammar = await self._workers.run(owner, compiling)
                    self._keep(key, grammar, size)
                    return grammar
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def _keep(self, key: Hashable, grammar: CompiledGrammar, size: int) -> None:
        self._cache[key] = grammar, max(size, LEAST_BYTES)
        while sum(size for _, size in self._cache.values()) > CACHE_BYTES:
            self._cache.popitem(last=False)

    async def _trial(self, owner: str, source: GrammarSource) -> int:
        """Compile in a process that ends with the call, and return the bytes that it took."""
        command = [sys.executable, grammar_trial.__file__, str(TRIAL_SECONDS), str(TRIAL_BYTES)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        # Detached from the terminal, so that Ctrl-C there lets it finish.
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
        ) as trial:
            try:
                talk = partial(trial.communicate, source.text.encode())
                printed, complaint = await self._workers.run(owner, talk, on_cancel=trial.kill)
            finally:
                trial.kill()  # for a call that is cancelled while it waits for the thread
        if trial.returncode == 1:  # a Python exception, and so no fault of the grammar's
            raise RuntimeError(f"the grammar's trial failed: {complaint.decode(errors='replace')}")
        if trial.returncode:
            reasons = {
                grammar_trial.TOO_SLOW: f"compiling it takes over {TRIAL_SECONDS:g} s",
                grammar_trial.TOO_LARGE: f"compiling it takes over {TRIAL_BYTES >> 20} MB",
            }
            reason = reasons.get(trial.returncode, "it is nested too deeply")
            raise refusal(f"{reason}; simplify it", source.field)
        return int(printed)
