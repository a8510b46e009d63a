"""The service's replies and updates, in OpenAI's shapes."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ... import __version__
from ...contracts import FinishReason
from ...service.calls import Call, Reply, Update
from ...service.replies import memory_details
from ...text.parts import fold
from ...text.tokenizer import Tokenizer
from ...text.transcript import Piece
from ..events import event
from . import schema as wire

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class CompletionWriter:
    """One call's writer of replies or chunks. It keeps count of what a stream has sent."""

    def __init__(
        self,
        body: wire.ChatBody | wire.CompletionBody,
        call: Call,
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._body, self._call, self._tokenizer = body, call, tokenizer
        self._chat, self._n = isinstance(body, wire.ChatBody), body.n or 1
        self._echo = isinstance(body, wire.CompletionBody) and bool(body.echo)
        self._silent = self._echo and body.max_tokens == 0
        chat = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"tokenmill-{__version__}",
        }
        self._characters: Counter[int] = Counter()  # by choice
        self._tokens = 0

    def whole(self, replies: Sequence[Reply]) -> wire.Completion:
        choices = []
        for prompt, reply in enumerate(replies):
            answers = reply.answers[: self._n]
            for place, answer in enumerate(answers):
                index = prompt * self._n + place
                choices.append(
                    self._choice(index, answer.pieces, answer.finish_reason, reply.prefill)
                )
        memory = memory_details(replies[0])
        return wire.Completion(**self._head, choices=choices, usage=self._usage(), memory=memory)

    def chunks(self, update: Update) -> Iterator[wire.Completion]:
        options = self._body.stream_options
        running = options and options.include_usage and options.continuous_usage_stats
        for delta in update.deltas:
            index = update.prompt * self._n + delta.index
            choice = self._choice(index, [delta.piece], delta.finish_reason)
            last = update.reply if delta is update.deltas[-1] else None
            yield wire.Completion(
                **self._head,
                choices=[choice],
                usage=self._usage() if running else None,
                memory=last and memory_details(last),
            )

    def ending(self) -> bytes:
        options, last = self._body.stream_options, b""
        if options and options.include_usage:
            last = event(wire.Completion(**self._head, choices=[], usage=self._usage()))
        return last if self._body.from_old_client else last + b"data: [DONE]\n\n"

    def _usage(self) -> wire.Usage:
        prompts = sum(job.prompt_tokens for job in self._call.exchange.jobs)
        return wire.Usage(
            prompt_tokens=prompts,
            completion_tokens=self._tokens,
            total_tokens=prompts + self._tokens,
        )

    def _choice(
        self,
        index: int,
        pieces: Sequence[Piece],
        reason: FinishReason | None,
        prefill: Sequence[Piece] = (),
    ) -> wire.Choice:
        if self._silent:
            pieces, reason = (), "length"
        first, start = index not in self._characters, self._characters[index]
        opening = self._prompt_text(index // self._n) if first and self._echo else ""
        marked = (
            len(pieces) - (reason == "eos_token") if self._body.skip_special_tokens is False else 0
        )
        texts = [
            fold(p.parts, "text", "marker") if i < marked else fold(p.parts, "text")
            for i, p in enumerate(pieces)
        ]
        text = opening + "".join(texts)
        self._characters[index] += len(text)
        self._tokens += len(pieces)
        fields: dict[str, Any] = {"index": index, "logprobs": None}
        fields["finish_reason"] = reason and ("length" if reason == "length" else "stop")
        if not self._chat:
            if self._call.parameters.details:
                before = [
                    *accumulate((0 if p.special else len(p.text) for p in prefill), initial=0)
                ]
                after = [*accumulate(map(len, texts), initial=start + len(opening))]
                fields["logprobs"] = self._text_logprobs(
                    [*prefill, *pieces], before[:-1] + after[:-1]
                )
            return wire.Choice(text=text, **fields)
        if self._call.parameters.details:
            fields["logprobs"] = wire.ChatLogprobs(content=[self._token_logprob(p) for p in pieces])
        message = wire.ChatCompletionMessage(role="assistant" if first else None, content=text)
        if self._call.stream and self._body.from_old_client:
            message = wire.TgiDelta(role="assistant", content=text, tool_calls=None)
        return wire.Choice(**{"delta" if self._call.stream else "message": message}, **fields)

    def _prompt_text(self, place: int) -> str:
        prompt = self._call.prompts[place]
        return self._tokenizer.decode(prompt) if isinstance(prompt, list) else str(prompt)

    def _token_logprob(self, piece: Piece) -> wire.TokenLogprob:
        own, *others = [self._top_logprob(each) for each in (piece, *piece.top)]
        return wire.TokenLogprob(own.token, own.logprob, own.bytes, others)

    def _top_logprob(self, piece: Piece) -> wire.TopLogprob:
        text = self._tokenizer.token_text(piece.id)  # a piece's own text may be held back or cut
        return wire.TopLogprob(
            text, _logprob(piece), None if "\ufffd" in text else tuple(text.encode())
        )

    def _text_logprobs(self, pieces: Sequence[Piece], offsets: list[int]) -> wire.TextLogprobs:
        text = self._tokenizer.token_text

        def likeliest(piece: Piece) -> dict[str, float]:
            return {text(each.id): _logprob(each) for each in (piece, *reversed(piece.top))}

        return wire.TextLogprobs.model_construct(
            tokens=[text(piece.id) for piece in pieces],
            token_logprobs=[None if p.logprob is None else _logprob(p) for p in pieces],
            top_logprobs=[None if p.logprob is None else likeliest(p) for p in pieces],
            text_offset=offsets,
        )


def _logprob(piece: Piece) -> float:
    return max(piece.logprob or 0.0, _LEAST_LOGPROB)
