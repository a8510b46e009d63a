"""Speculation: the choice of a job's drafts, between lookup and a draft model.

The draft model is a small one with the same vocabulary. It runs the job's own request, so it obeys
the same constraints and makes the same random draws.
"""

import logging
import math
from dataclasses import replace
from functools import partial
from itertools import chain

from ..contracts import Lease, Limits, Move, Request, Row, Runner, Token
from .draft import Draft, Odds
from .lookup import Lookup

logger = logging.getLogger(__name__)

GOOD_LOOKUP = 2  # tokens likely to be accepted, from which the draft model is not asked

# The least chance that a token and all before it are accepted: to run the draft model for it, and,
# once it is known, to have the model check it.
WORTH_DRAFTING, WORTH_CHECKING = 0.4, 0.2
# Reading this many prompt tokens costs the draft model about what it saves on one new token.
PROMPT_TOKENS_A_GAIN = 16
PROBE_EVERY = 16  # steps, while drafts do not pay


class Drafter:
    """One job's proposer of drafts. Lookup is nearly free, so it goes first."""

    def __init__(
        self, request: Request, limits: Limits, lookup: Lookup, model: Runner | None
    ) -> None:
        self._request, self._limits, self._lookup = request, limits, lookup
        self._model = ModelDrafts(model, request) if model and can_draft(model, request) else None
        self._broke_grammar = False  # mending that is costly, so the job then drafts no more
        self._tried: list[Draft] = []

    def propose(self, row: Row, seconds: float) -> tuple[list[int], float]:
        """A draft, and what is left of the `seconds` that its grammar's masks may take."""
        request, limits = self._request, self._limits
        room = min(limits.draft_tokens, request.max_new_tokens - row.length - 1)
        if self._broke_grammar:
            return [], seconds
        start = partial(Draft, room, limits.vocabulary, request.end_tokens, row.grammar)
        self._tried = [last := start(seconds)]
        likely = self._lookup.extend(last, row)
        if self._model and likely < GOOD_LOOKUP and not last.broke_grammar:
            self._tried.append(last := start(last.seconds))
            self._model.extend(last, row)
        self._broke_grammar = last.broke_grammar
        return [] if last.broke_grammar else last.ids or self._tried[0].ids, last.seconds

    def learn(self, row: Row, gained: int) -> None:
        """Take in a step's result. Lookup is judged on it even where its draft was not used."""
        self._lookup.learn(row.ids_since(row.length - gained))
        if self._model:
            self._model.learn(row, gained)

    def pause(self) -> None:
        """Free what the drafts and the draft model hold. A later proposal takes it up again."""
        self._tried = []
        if self._model:
            self._model.close()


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
            embeddings=None,  # they, the pictures and the slots belong to the larger model
            pictures=(),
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

    def extend(self, draft: Draft, row: Row) -> None:
        request, limits = self._request, self._model.limits
        draft.room = min(draft.room, limits.context - len(request.prompt) - row.length)
        self._highest_id = max([self._highest_id, *row.ids_since(self._seen)])
        self._draft, self._seen = [], row.length
        if self._rest or self._failed or not draft.is_open or self._highest_id >= limits.vocabulary:
            return
        try:
            self._run_ahead(draft, replace(row, stops=None))
        except Exception:
            logger.exception("The draft model failed; the request goes on without it")
            self._failed = True
            self.close()

    def _run_ahead(self, draft: Draft, row: Row) -> None:
        if not (lease := self._lease_at(row)):
            return
        chance = 1.0
        while token := self._step(lease, row):
            self._draft.append(token)
            row = row.extended(token, 0.0)
            lease.commit([Move(0, row)])
            chance *= self._odds.of(_confidence(token))
            if chance < WORTH_CHECKING or not draft.add(token.id):
                break
            if chance * self._odds.overall < WORTH_DRAFTING:
                break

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
