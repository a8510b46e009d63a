"""The plain data and the interfaces that the service, the engine and the backends share.

A *job* is one request in the engine. It has one or more *rows*, each a history of tokens.
"""

from __future__ import annotations

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Mask = NDArray[np.bool_]  # [vocabulary]: whether each token is allowed
FinishReason = Literal["length", "eos_token", "stop_sequence"]
# "final" comes after penalties, temperature and filters; "raw" before them.
LogprobKind = Literal["none", "final", "raw"]
Task = Literal["generate", "embed", "rerank"]  # what a model is for
_BLOCK = 32  # tokens of a row


class Stops(Protocol):
    """A row's progress towards its stop strings. Immutable, so that forks can share it."""

    @property
    def matched(self) -> bool: ...

    def after(self, token: int) -> Stops: ...


class Grammar(Protocol):
    """A row's place in a grammar. Immutable, so that forks can share it."""

    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next: [vocabulary]. Asking again must be cheap.

        A `TimeoutError` means that the answer is not ready, and is to be asked for later.
        """

    def after(self, token: int) -> Grammar:
        """The state after an allowed token. While that is held, asking again reuses its mask."""


@dataclass(frozen=True, slots=True)
class Constraints:
    """Edits to the scores that apply in greedy, sampled and beam search alike."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    mask_tokens: Sequence[int] = ()
    mask_first_tokens: Sequence[int] = ()
    banned_phrases: Sequence[Sequence[int]] = ()
    forced_tokens: Mapping[int, int] = field(default_factory=dict)  # by output position


@dataclass(frozen=True, slots=True)
class Sampling:
    """The settings of sampled search. Each default changes nothing."""

    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


@dataclass(frozen=True, slots=True)
class Beams:
    """The settings of beam search."""

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True, eq=False)
class Slots:
    """An associative memory, ready to be read: hidden states as keys, each with its next token."""

    keys: NDArray[np.int8]  # [slots, hidden], in the order of their tokens
    tokens: NDArray[np.int64]  # each of them once
    ends: NDArray[np.int64]  # the last slot of each
    mean: Floats  # [hidden]: with `deviation`, what standardizes a hidden state
    deviation: Floats
    threshold: float  # the affinity at which the slots get half of their share


@dataclass(frozen=True, slots=True, eq=False)
class PictureSpan:
    """Consecutive tokens of a prompt, in whose place the model reads vectors of a picture."""

    start: int  # in `Request.prompt`, whose last token is in no span
    vectors: Floats  # [tokens, hidden], and beside them any that later layers add
    digest: bytes  # of all that the vectors were made from
    columns: int = 0  # of the grid that they lie in, if its rows and columns are their positions
    both_ways: bool = False  # they attend to each other, so no step may end among them


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """One prompt with every default resolved and every value checked."""

    prompt: Sequence[int]
    max_new_tokens: int
    embeddings: Floats | None = None  # [positions, hidden], in front of `prompt`
    source: Sequence[int] = ()  # the encoder's input; `prompt` then starts the decoder
    search: Sampling | Beams | None = None  # None is greedy
    sequences: int = 1
    constraints: Constraints = Constraints()
    end_tokens: frozenset[int] = frozenset()
    stops: Stops | None = None
    grammar: Grammar | None = None
    logprobs: LogprobKind = "none"
    top_n_tokens: int = 0
    prompt_logprobs: bool = False
    keep_hidden: bool = False
    owner: str = ""  # cached prefixes are never shared between owners
    variant: Hashable = None  # the form of the model that runs it: the name of a LoRA adapter
    slots: Slots | None = None  # mixed into the logits at every position
    prompt_hidden: bool = False  # report the prompt's hidden states, in place of its scores
    keep_output: bool = False  # for later requests with the same `cache_key` to draft from
    message_ends: Sequence[int] = ()  # positions, at which a later prompt may well part from this
    pictures: Sequence[PictureSpan] = ()  # in order
    arrived: float = field(default_factory=time.monotonic)  # an erasure since then covers its KV
    # A text to embed or to rerank has no output, and so no use for most of the fields above.
    model: str = ""  # the name of the encoder that reads it; "" is the model that generates
    token_types: Sequence[int] = ()  # for each token, which text of a pair it is in
    instruction: int = 0  # how many first tokens are the checkpoint's prompt

    @property
    def reports_prompt(self) -> bool:
        """Whether every position of the prompt must be computed, and none taken from a cache."""
        return self.prompt_logprobs or self.prompt_hidden

    @property
    def cache_key(self) -> Hashable:
        """All that two requests must have in common, besides their tokens, to share cached KV."""
        vectors = self.embeddings
        digest = None if vectors is None else hashlib.sha256(vectors.tobytes()).digest()
        return self.owner, self.variant, digest

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) + (0 if self.embeddings is None else len(self.embeddings))

    @property
    def width(self) -> int:
        """The most rows that the job has at once."""
        return self.search.width if isinstance(self.search, Beams) else self.sequences

    @property
    def candidates(self) -> int:
        """How many next tokens the search weighs in a step."""
        if isinstance(self.search, Beams):
            return max(2, 1 + len(self.end_tokens)) * self.search.width
        return 1


@dataclass(slots=True)
class Token:
    """One generated or scored token."""

    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens at this position, best first
    hidden: Floats | None = None  # the final hidden state that predicted it


class _Block(NamedTuple):
    """Some of a row's older tokens, which all the rows that continue it share."""

    earlier: _Block | None
    tokens: tuple[Token, ...]


@dataclass(slots=True, eq=False)
class Row:
    """One history of generated tokens. Never changed once made: `extended` gives a new row.

    That copies at most one block of tokens, however long the history is. `tokens` and `ids` read
    all of it, so work that is done at every step uses `length`, `last` and `since`.
    """

    index: int = 0  # which of the request's sequences; part of the random stream's key
    _: KW_ONLY
    score: float = 0.0
    stops: Stops | None = None
    grammar: Grammar | None = None
    length: int = 0
    _recent: tuple[Token, ...] = field(default=(), repr=False)
    _earlier: _Block | None = field(default=None, repr=False)

    @property
    def last(self) -> Token:
        return self._recent[-1]

    @property
    def tokens(self) -> tuple[Token, ...]:
        return self.since(0)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(self.ids_since(0))

    def since(self, start: int) -> tuple[Token, ...]:
        """The tokens from that place on."""
        first = self.length - len(self._recent)
        if start >= first:
            return self._recent[start - first :]
        blocks, block = [self._recent], self._earlier
        while block and first > start:
            blocks.append(block.tokens)
            first, block = first - _BLOCK, block.earlier
        return tuple(chain.from_iterable(reversed(blocks)))[start - first :]

    def ids_since(self, start: int) -> list[int]:
        return [token.id for token in self.since(start)]

    def extended(self, token: Token, score: float) -> Row:
        recent, earlier = self._recent, self._earlier
        if len(recent) == _BLOCK:
            recent, earlier = (), _Block(earlier, recent)
        return Row(
            self.index,
            score=score,
            stops=self.stops and self.stops.after(token.id),
            grammar=self.grammar and self.grammar.after(token.id),
            length=self.length + 1,
            _recent=(*recent, token),
            _earlier=earlier,
        )


@dataclass(slots=True)
class Move:
    """A row of the next step, and the place in this step of the row that it continues."""

    parent: int
    row: Row


@dataclass(slots=True)
class Candidates:
    """The tokens that could fill one position, best first. Empty if all are ruled out."""

    ids: list[int]
    scores: list[float]  # for beams: log-probabilities after the constraints
    logprobs: list[float] | None = None  # of the kind that the request wants reported
    top: Sequence[tuple[int, float]] = ()
    hidden: Floats | None = None

    def token(self, rank: int) -> Token:
        logprob = None if self.logprobs is None else self.logprobs[rank]
        return Token(self.ids[rank], logprob, self.top, self.hidden)


@dataclass(slots=True)
class Outcome:
    """What one step did for one job."""

    # [row][position]: the next token, then one more for each draft token.
    # Empty while the job is still catching up with its prompt.
    candidates: list[list[Candidates]] = field(default_factory=list)
    prompt_tokens: dict[int, Token] = field(default_factory=dict)  # by index in the prompt
    error: Exception | None = None
    vector: Floats | None = None  # an encoder's result, which ends the job


class Lease(ABC):
    """All that a job holds inside a backend."""

    cached_tokens = 0

    @property
    def preemptible(self) -> bool:
        """Whether it may be closed to make room for another owner, and admitted again later."""
        return False

    @property
    @abstractmethod
    def backlog(self) -> int:
        """Tokens to compute before the job can choose another; 1 when it is decoding."""

    @abstractmethod
    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        """Choose the next step's work and return its cost in tokens. A later plan replaces it.

        0 sits the step out, and None means that the KV pool is full. A decode step always goes
        ahead, and indivisible work may overdraw any budget above 0.
        """

    @abstractmethod
    def commit(self, moves: Sequence[Move]) -> None:
        """Keep the planned positions that the moves accept, and continue with their rows."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. Safe to repeat."""

    # Only the leases of an `OverlappingRunner` need these two, and only for a job of one row.

    def commit_ahead(self) -> bool:
        """Keep the planned positions while they still run. Returns whether they choose a token.

        The next plan then starts from that token, which is on the device.
        """
        raise NotImplementedError

    def settle(self, moves: Sequence[Move]) -> None:
        """What takes the place of `commit` after `commit_ahead`: learn which token it was."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class CacheCosts:
    """The kinds of cache that a network has, in bytes over all the layers of each kind."""

    cell: int = 1  # a token, in the layers that attend to everything
    window_cell: int = 0  # a token, in those that see only the last `window`
    window: int = 0
    state: int = 0  # of the recurrent layers, whatever the length

    def of_job(self, prompt: int, rows: int, output: int) -> int:
        """About what a job holds when each of its rows has so many tokens of output."""
        seen = min(prompt, max(0, self.window - output)) + rows * min(output, self.window)
        return (
            (prompt + rows * output) * self.cell + seen * self.window_cell + 2 * rows * self.state
        )


@dataclass(frozen=True, slots=True)
class Limits:
    """What a backend can do. The service refuses by name whatever lies beyond."""

    context: int  # positions in one row: prompt plus output
    input_tokens: int
    vocabulary: int
    cells: int  # positions over all jobs
    rows: int  # in one step
    step_tokens: int = 512  # prompt tokens in one step
    beams: int = 1
    draft_tokens: int = 0
    embedding_width: int = 0  # 0 if the backend takes no embeddings
    prompt_logprobs: bool = False
    encoder: bool = False  # of a seq2seq model: the input goes to `Request.source`
    shared_prompt: bool = True  # the rows of a job read one copy of its prompt's keys
    prefix_cache: bool = False
    costs: CacheCosts = CacheCosts()
    window_cells: int = 0  # that one job's windows can have; 0 if they never run out first
    states: int = 0  # a row takes two
    longest_span: int = 0  # of the pictures' spans that attend both ways


class Runner(Protocol):
    """The side of a backend that the engine drives, always from one thread."""

    limits: Limits

    def admit(self, request: Request, rows: Sequence[Row]) -> Lease | None:
        """Reserve cache space for a request. Returns None when the cache is full.

        A preempted request passes the rows that it had generated.
        """

    def run(self, leases: Sequence[Lease]) -> list[Outcome]:
        """Do each lease's planned work. If this raises, each half is run again by itself."""


class Launch(Protocol):
    """A forward pass that the device has been given. It needs no `collect` if nobody waits."""

    def sample(self, leases: Sequence[Lease]) -> None:
        """Have the device choose the tokens of some of the pass's leases, and send them back."""

    def collect(self) -> list[Outcome]:
        """Wait for the outcomes of those leases."""


class OverlappingRunner(Runner, Protocol):
    """A runner whose device works by itself, so that the engine can plan a step during the last."""

    overlaps: bool  # if it is false, or a runner has no such attribute, only `run` is called

    def launch(self, leases: Sequence[Lease], after: Launch | None) -> Launch:
        """Start the pass of `run`. Leases that are ahead get their tokens from `after`."""

    def distrust(self, owners: Collection[str]) -> None:
        """Stop sharing these owners' prefixes in RAM, since a pass that wrote some has failed.

        Nothing of that pass is on disk, since reading it from the device would have failed too.
        """


@dataclass(slots=True)
class StepReport:
    """What one step of the engine did, for metrics."""

    jobs: int = 0
    tokens: int = 0
    prefill: bool = False  # some job was still catching up with its prompt
    drafted: int = 0
    accepted: int = 0
    run_seconds: float = 0.0
    advance_seconds: float = 0.0
    drop_seconds: float = 0.0
    failed_batches: int = 0  # calls of `run` that raised, retries included
    all_failed: bool = False  # the backend failed on a job, and served none


@dataclass(frozen=True, slots=True)
class Completion:
    """One finished sequence."""

    index: int
    tokens: Sequence[Token]
    score: float
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True)
class Started:
    """The event of a job's admission."""

    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Reused:
    """The event of a started job's finding more of its prompt in the prefix cache."""

    cached_tokens: int  # in all


@dataclass(slots=True)  # one is made for each token, and a frozen one takes four times as long
class Progress:
    """The event of one sequence's next tokens, which can no longer change."""

    index: int
    tokens: Sequence[Token]
    finish_reason: FinishReason | None = None
    prompt_tokens: Mapping[int, Token] = field(default_factory=dict)  # scored, if that was asked


@dataclass(frozen=True, slots=True)
class Finished:
    """The event of a job's end, with its results."""

    completions: Sequence[Completion]  # best first
    prompt_tokens: Mapping[int, Token]
    vector: Floats | None = None  # of an encoder's job, which has no completions


@dataclass(frozen=True, slots=True)
class Failed:
    """The event of a job's failure."""

    error: Exception


Event = Started | Reused | Progress | Finished | Failed
