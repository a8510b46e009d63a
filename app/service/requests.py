"""Builds the engine's `Request` from an encoded prompt and merged parameters."""

import secrets
from collections.abc import Sequence

from ..contracts import Beams, Constraints, LogprobKind, Request, Sampling
from ..errors import ContextLengthError, InvalidRequestError
from ..text.cursor import Cursor
from ..text.stops import StopStrings
from .calls import Call
from .checks import check_ids, sequence_count
from .model import Model, token_list
from .parameters import Parameters
from .prompts import Encoded

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty", "no_repeat_ngram_size")
MOST_CANDIDATES = 1 << 18  # beams times the candidates of each, read back at every step


def wants_details(parameters: Parameters) -> bool:
    several = (parameters.num_return_sequences or 1) > 1
    return bool(parameters.details or parameters.decoder_input_details or several)


def start_cursor(model: Model, prompt: Encoded) -> Cursor:
    return Cursor.after_prompt(model.codec, prompt.ids if prompt.continues_text else ())


class RequestBuilder:
    """Does once what all of a call's prompts have in common."""

    def __init__(self, model: Model, call: Call, merged: Parameters) -> None:
        self._model, self._call, self._merged = model, call, merged
        self._given = merged.given()
        generation = model.checkpoint.generation
        ends = frozenset() if merged.ignore_eos else model.end_tokens
        if merged.eos_tokens is not None:
            ends = frozenset(self._ids("eos_tokens", merged.eos_tokens))
        self._ends = ends.union(self._ids("stop_token_ids", call.dialect.extra_end_tokens))
        masks = self._ids("mask_tokens", merged.mask_tokens or ())
        self._masks = sorted({*masks, *token_list(generation.get("suppress_tokens"))})
        if len(self._masks) >= model.backend.limits.vocabulary:
            raise InvalidRequestError("`mask_tokens` masks every token")
        bias = merged.logit_bias or {}
        self._bias = {int(token): value for token, value in bias.items()}
        self._ids("logit_bias", list(self._bias))
        first = merged.forced_bos_token
        self._first = self._ids("forced_bos_token", [] if first is None else [first])
        spec = merged.grammar
        self._grammar = model.grammars.compile(spec.type, spec.value, self._ends) if spec else None

    def build(self, prompt: Encoded, keep_hidden: bool = False) -> Request:
        model, merged = self._model, self._merged
        start = model.decoder_start
        ids, source = (prompt.ids, []) if start is None else ([start], prompt.ids)
        length = len(prompt) if start is None else 1
        max_new_tokens = self._max_new_tokens(length, len(source))
        request = Request(
            ids,
            max_new_tokens,
            prompt.embeddings,
            source,
            search=self._search(),
            sequences=sequence_count(merged),
            constraints=self._constraints(length, max_new_tokens),
            end_tokens=self._ends,
            stops=StopStrings(merged.stop, start_cursor(model, prompt)) if merged.stop else None,
            grammar=self._grammar and self._grammar.for_another_job(),
            logprobs=self._logprobs(),
            top_n_tokens=merged.top_n_tokens or 0,
            prompt_logprobs=bool(merged.decoder_input_details),
            keep_hidden=keep_hidden,
            owner=self._call.exchange.owner,
        )
        if request.most_cells > (cells := model.backend.limits.cells):
            raise ContextLengthError(
                f"the prompt and {request.width} x {max_new_tokens} new tokens need "
                f"{request.most_cells} KV cells, and there are {cells} (MAX_BATCH_TOTAL_TOKENS); "
                "shorten `inputs`, or lower `max_new_tokens` or `num_beams`"
            )
        if request.width * request.candidates > MOST_CANDIDATES:
            raise InvalidRequestError(
                f"`num_beams` squared times one more than the `eos_tokens` must be at most "
                f"{MOST_CANDIDATES}, got {request.width * request.candidates}"
            )
        return request

    def _ids(self, field: str, names: Sequence[int | str]) -> list[int]:
        codec = self._model.codec
        ids = [name if isinstance(name, int) else codec.single_token(field, name) for name in names]
        check_ids(field, ids, self._model.backend.limits.vocabulary)
        return ids

    def _max_new_tokens(self, length: int, source: int) -> int:
        limits, merged = self._model.backend.limits, self._merged
        if (room := limits.context - length) < 1:
            raise ContextLengthError(
                f"`inputs` takes {length} of the {limits.context} positions (MAX_TOTAL_TOKENS), "
                "which leaves no room for output"
            )
        own = self._call.parameters
        if own.max_new_tokens is not None:
            if (own.min_new_tokens or 0) > own.max_new_tokens:
                raise InvalidRequestError(
                    f"`min_new_tokens` must be at most `max_new_tokens` ({own.max_new_tokens}), "
                    f"got {own.min_new_tokens}"
                )
            return min(own.max_new_tokens, room)
        # A limit that the caller did not choose yields to the caller's minimum, and to the pool.
        width = max(merged.num_beams or 1, sequence_count(merged))
        wanted = max(merged.max_new_tokens or room, own.min_new_tokens or 0)
        return min(wanted, room, max(1, (limits.cells - length - source) // width))

    def _search(self) -> Sampling | Beams | None:
        merged, given = self._merged, self._given
        if merged.do_sample:
            # A seed that the server picks must survive clients that read numbers as doubles.
            seed = secrets.randbits(53) if merged.seed is None else merged.seed
            return Sampling(seed, **{name: given[name] for name in _SAMPLING if name in given})
        if merged.num_beams and merged.num_beams > 1:
            names = ("length_penalty", "early_stopping")
            return Beams(merged.num_beams, **{name: given[name] for name in names if name in given})
        return None

    def _constraints(self, length: int, max_new_tokens: int) -> Constraints:
        generation, given = self._model.checkpoint.generation, self._given
        forced = dict(enumerate(self._first))
        for last in token_list(generation.get("forced_eos_token_id"))[:1]:
            if last in self._ends and last not in self._masks and not self._grammar:
                forced[max_new_tokens - 1] = last
        phrases = generation.get("bad_words_ids") or []
        return Constraints(
            self._bias,
            min_new_tokens=given.get(
                "min_new_tokens", (generation.get("min_length") or 0) - length
            ),
            mask_tokens=self._masks,
            mask_first_tokens=token_list(generation.get("begin_suppress_tokens")),
            banned_phrases=[p for p in phrases if len(p) > 1 or p[0] not in self._ends],
            forced_tokens=forced,
            **{name: given[name] for name in _PENALTIES if name in given},
        )

    def _logprobs(self) -> LogprobKind:
        call, merged = self._call, self._merged
        if call.dialect.logprobs == "raw":
            return "raw" if merged.details or (merged.best_of or 1) > 1 else "none"
        scored = call.stream or wants_details(merged) or sequence_count(merged) > 1
        return "final" if scored else "none"
