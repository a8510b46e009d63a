"""Speculation: cheap guesses at a job's next tokens, which one step of the model checks at once.

They come from prompt lookup, which guesses that the text goes on as it did the last time, or from a
small model with the same vocabulary. That runs the job's own request, so it obeys the same
constraints and makes the same random draws.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ..contracts import Lease, Move, Request, Row, Runner, Token

logger = logging.getLogger(__name__)

MATCH = 3  # tokens that must agree before anything is guessed
LONGEST_REST = 32  # steps
FIRST_LENGTH = 2

# The least chance that a token and all before it are accepted: to run the draft model for it, and,
# once it is known, to have the model check it.
WORTH_DRAFTING, WORTH_CHECKING = 0.4, 0.2
# Reading this many prompt tokens costs the draft model about what it saves on one new token.
PROMPT_TOKENS_A_GAIN = 16
PROBE_EVERY = 16  # steps, while drafts do not pay

BANDS = 5  # of the draft model's own confidence, which at first is taken at its word
LEARNING_RATE = 0.1


class Drafter:
    """One job's proposer of drafts. Lookup is free, so it goes first while the reply copies."""

    def __init__(self, request: Request, longest: int, model: Runner | None) -> None:
        self._request, self._longest = request, longest
        self._lookup = Lookup(request.source or request.prompt, longest)
        self._model = ModelDrafts(model, request) if model and can_draft(model, request) else None
        self._looked_up: Sequence[int] = ()

    def propose(self, row: Row) -> Sequence[int]:
        room = min(self._longest, self._request.max_new_tokens - row.length - 1)
        self._looked_up = self._lookup.propose(row, room)
        if not self._model or (self._looked_up and self._lookup.is_copying):
            return self._looked_up
        return self._model.propose(row, room) or self._looked_up

    def learn(self, row: Row, gained: int) -> None:
        """Take in a step's result. Lookup is judged on it even where its draft was not used."""
        new = row.ids_since(row.length - gained)
        right = [guess == token for guess, token in zip(self._looked_up, new, strict=False)]
        self._lookup.learn(len(right), [*right, False].index(False))
        self._looked_up = ()
        if self._model:
            self._model.learn(row, gained)

    def pause(self) -> None:
        """Free what the draft model holds. A later proposal takes it up again."""
        if self._model:
            self._model.close()


class Lookup:
    """One job's prompt lookup. Its drafts grow while right, and pause ever longer while wrong."""

    def __init__(self, prompt: Sequence[int], longest: int) -> None:
        self._history = list(prompt)
        self._prompt_length = len(prompt)
        self._longest = longest
        self._follows: dict[tuple[int, ...], int] = {}  # where each n-gram last continued
        self._indexed = MATCH
        self._length, self._rest, self._next_rest = min(FIRST_LENGTH, longest), 0, 0

    @property
    def is_copying(self) -> bool:
        """Whether its last guesses held so far that the reply seems to copy a passage."""
        return self._length > 2 * FIRST_LENGTH

    def propose(self, row: Row, room: int) -> list[int]:
        if self._rest:
            return []
        history = self._history
        history += row.ids_since(len(history) - self._prompt_length)
        for end in range(self._indexed, len(history)):
            self._follows[tuple(history[end - MATCH : end])] = end
        self._indexed = max(self._indexed, len(history))
        start = self._follows.get(tuple(history[-MATCH:]))
        return [] if start is None else history[start : start + min(self._length, room)]

    def learn(self, drafted: int, accepted: int) -> None:
        if not drafted:
            self._rest = max(0, self._rest - 1)
        elif accepted:
            grown = 2 * self._length if accepted == drafted else accepted + 1
            self._length, self._next_rest = min(grown, self._longest), 0
        else:
            self._length, self._rest = max(1, self._length // 2), self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, LONGEST_REST)


def can_draft(model: Runner, request: Request) -> bool:
    """Whether the request is within the draft model's limits, which may be the narrower."""
    limits, constraints = model.limits, request.constraints
    named = chain(
        request.prompt,
        request.source,
        request.end_tokens,
        constraints.logit_bias,
        constraints.mask_tokens,
        constraints.mask_first_tokens,
        constraints.forced_tokens.values(),
        *constraints.banned_phrases,
    )
    return (
        bool(request.prompt)
        and len(request.source) <= limits.input_tokens
        and max(named) < limits.vocabulary
    )


class ModelDrafts:
    """One job's lease on the draft model. A draft goes on while it is likely to be accepted."""

    def __init__(self, model: Runner, request: Request) -> None:
        self._model = model
        self._request = replace(
            request,
            embeddings=None,  # they and the slots belong to the larger model
            slots=None,
            stops=None,
            logprobs="final",
            top_n_tokens=0,
            prompt_logprobs=False,
            keep_hidden=False,
        )
        self._lease: Lease | None = None
        self._draft: list[Token] = []  # with a last one that was too unlikely to propose
        self._odds, self._rest, self._failed = Odds(), 0, False
        self._seen = self._highest_id = 0  # of the row's tokens so far

    def propose(self, row: Row, room: int) -> list[int]:
        request, limits = self._request, self._model.limits
        room = min(room, limits.context - len(request.prompt) - row.length)
        self._highest_id = max([self._highest_id, *row.ids_since(self._seen)])
        self._draft, self._seen = [], row.length
        if self._rest or self._failed or room <= 0 or self._highest_id >= limits.vocabulary:
            return []
        try:
            return self._run_ahead(replace(row, stops=None), room)
        except Exception:
            logger.exception("The draft model failed; the request goes on without it")
            self._failed = True
            self.close()
            return []

    def _run_ahead(self, row: Row, room: int) -> list[int]:
        if not (lease := self._lease_at(row)):
            return []
        ids: list[int] = []
        chance = 1.0
        while token := self._step(lease, row):
            self._draft.append(token)
            row = row.extended(token, 0.0)
            lease.commit([Move(0, row)])
            chance *= self._odds.of(_confidence(token))
            if chance < WORTH_CHECKING or token.id in self._request.end_tokens:
                break
            ids.append(token.id)
            if len(ids) == room or chance * self._odds.overall < WORTH_DRAFTING:
                break
        return ids

    def _lease_at(self, row: Row) -> Lease | None:
        """The lease, moved to the job's row. None if there is no room, or too little to gain."""
        self._lease = lease = self._lease or self._model.admit(self._request, [row])
        if lease:
            lease.commit([Move(0, row)])
            if lease.backlog > PROMPT_TOKENS_A_GAIN * (self._request.max_new_tokens - row.length):
                return None
        return lease

    def _step(self, lease: Lease, row: Row) -> Token | None:
        """The next token. A long backlog gives None, and is caught up with a chunk at a time."""
        if not lease.plan(self._model.limits.step_tokens, ()):
            return None
        (outcome,) = self._model.run([lease])
        if outcome.error:
            raise outcome.error
        if outcome.candidates and (choice := outcome.candidates[0][0]).ids:
            return choice.token(0)
        lease.commit([Move(0, row)])
        return None

    def learn(self, row: Row, gained: int) -> None:
        """Judge the draft by the row's newest tokens, and forget what followed a wrong one."""
        for guess, token in zip(self._draft, row.ids_since(row.length - gained), strict=False):
            self._odds.learn(_confidence(guess), guess.id == token)
        if self._draft and self._lease:
            self._lease.commit([Move(0, row)])
        unpaid = self._draft and self._odds.overall < WORTH_CHECKING
        self._rest, self._draft = PROBE_EVERY if unpaid else max(0, self._rest - 1), []

    def close(self) -> None:
        if self._lease:
            self._lease.close()
        self._lease = None


def _confidence(token: Token) -> float:
    return math.exp(token.logprob or 0.0)


class Odds:
    """Moving averages of acceptance: over all draft tokens, and for each band of confidence."""

    def __init__(self) -> None:
        self.overall = 0.7
        self._by_band = [(band + 1) / (BANDS + 0.3) for band in range(BANDS)]

    def of(self, confidence: float) -> float:
        return self._by_band[_band(confidence)]

    def learn(self, confidence: float, accepted: bool) -> None:
        self.overall += LEARNING_RATE * (accepted - self.overall)
        self._by_band[_band(confidence)] += LEARNING_RATE * (accepted - self.of(confidence))


def _band(confidence: float) -> int:
    return min(int(confidence * BANDS), BANDS - 1)
