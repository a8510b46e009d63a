"""The service's replies and updates, with their log-probabilities, in OpenAI's shapes."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ... import __version__
from ...chat import new_call_id
from ...contracts import FinishReason
from ...service.calls import Call
from ...service.replies import Reply, Update
from ...text.tokenizer import Tokenizer
from ...text.transcript import Part, Piece, fold, parts_of
from ..base import event, json_line
from . import schema as wire

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity


def finish_reason(reason: FinishReason, has_calls: bool) -> wire.FinishReason:
    """OpenAI's reason. Only an end token shows that calls are whole; a stop string may cut one."""
    if has_calls:
        return "tool_calls" if reason == "eos_token" else "length"
    return "length" if reason == "length" else "stop"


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
        self._calls: Counter[int] = Counter()  # by choice
        self._prefills: dict[int, Sequence[Piece]] = {}  # by prompt
        self._tokens, options = 0, body.stream_options
        self._running_usage = options and options.include_usage and options.continuous_usage_stats
        self._plain = not (self._running_usage or self._silent or call.parameters.details)
        self._envelopes: dict[int, tuple[bytes, bytes]] = {}  # by choice

    def whole(self, replies: Sequence[Reply]) -> wire.CompletionReply:
        choices = []
        for prompt, reply in enumerate(replies):
            answers = reply.answers[: self._n]
            if (reply.resolved.merged.best_of or 1) == 1:  # samples stand as a stream numbers them
                answers = sorted(answers, key=lambda answer: answer.index)
            for place, answer in enumerate(answers):
                index = prompt * self._n + place
                choices.append(
                    self._choice(index, answer.pieces, answer.finish_reason, reply.prefill)
                )
        return wire.CompletionReply(
            **self._head,
            choices=choices,
            usage=self._usage(),
            memory=replies[0].memory,
            warnings=[warning for reply in replies for warning in reply.warnings] or None,
        )

    def chunks(self, update: Update) -> Iterator[bytes]:
        if update.prefill:
            self._prefills[update.prompt] = update.prefill
        for piece in update.pieces:
            index = update.prompt * self._n + piece.sequence
            last = update.reply if piece is update.pieces[-1] else None
            plain = self._plain and index in self._characters and not (piece.finish_reason or last)
            if not (plain and piece.text and piece.parts == [("text", piece.text)]):
                yield self._chunk(update.prompt, index, piece, last)
            elif index in self._envelopes:
                self._tokens += 1
                self._characters[index] += len(piece.text)
                yield json_line(piece.text).join(self._envelopes[index])
            else:
                yield (chunk := self._chunk(update.prompt, index, piece, last))
                self._keep_envelope(index, chunk, piece.text)

    def _chunk(self, prompt: int, index: int, piece: Piece, last: Reply | None) -> bytes:
        prefill = () if index in self._characters else self._prefills.get(prompt, ())
        choice = self._choice(index, [piece], piece.finish_reason, prefill)
        return event(
            wire.CompletionReply(
                **self._head,
                choices=[choice],
                usage=self._usage() if self._running_usage else None,
                memory=last and last.memory,
                warnings=list(last.warnings) if last and last.warnings else None,
            )
        )

    def _keep_envelope(self, index: int, chunk: bytes, text: str) -> None:
        """Chunks of plain text differ in that alone, and each is dear to build."""
        key = b'"content":' if self._chat else b'"text":'
        before, after = chunk.split(key + json_line(text))
        self._envelopes[index] = before + key, after

    def ending(self) -> bytes:
        options, last = self._body.stream_options, b""
        if options and options.include_usage:
            last = event(wire.CompletionReply(**self._head, choices=[], usage=self._usage()))
        return last if self._body.from_old_client else last + b"data: [DONE]\n\n"

    def _usage(self) -> wire.Usage:
        jobs = self._call.record.jobs
        prompts = sum(job.prompt_tokens for job in jobs)
        cached = sum(job.cached_tokens for job in jobs)
        return wire.Usage(
            prompt_tokens=prompts,
            completion_tokens=self._tokens,
            total_tokens=prompts + self._tokens,
            prompt_tokens_details=wire.PromptTokensDetails(cached_tokens=cached),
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
        echo = self._prompt_text(index // self._n) if first and self._echo else ""
        self._tokens += len(pieces)
        # A marker shows only where that was asked for, and the one that ends a reply never does.
        shown = (
            len(pieces) - (reason == "eos_token") if self._body.skip_special_tokens is False else 0
        )
        texts = [
            fold(piece.parts, "text", "marker") if place < shown else fold(piece.parts, "text")
            for place, piece in enumerate(pieces)
        ]
        text = echo + "".join(texts)
        self._characters[index] += len(text)
        fields: dict[str, Any] = {"index": index, "logprobs": None}
        parts = parts_of(pieces)
        calls = self._tool_calls(index, parts)
        fields["finish_reason"] = reason and finish_reason(reason, self._calls[index] > 0)
        if self._call.parameters.details:
            starts = [*accumulate(map(len, texts), initial=start + len(echo))]
            # Clients that score a prompt drop the last `max_tokens` entries, whatever those are.
            listed = [i for i, p in enumerate(pieces) if self._echo or i < shown or not p.special]
            scored = [*prefill, *(pieces[i] for i in listed)]
            offsets = prompt_offsets(echo, prefill) + [starts[i] for i in listed]
            fields["logprobs"] = (
                chat_logprobs(self._tokenizer, scored)
                if self._chat
                else text_logprobs(self._tokenizer, scored, offsets)
            )
        if not self._chat:
            return wire.Choice(text=text, **fields)
        reasoning = fold(parts, "reasoning") or None
        message = wire.ChatCompletionMessage(
            role="assistant" if first else None,
            content=text or (None if reasoning or self._calls[index] else ""),
            reasoning=reasoning,
            reasoning_content=reasoning,
            tool_calls=calls or None,
            refusal=None,
        )
        if self._call.stream and self._body.from_old_client and not calls:
            message = wire.TgiDelta(role="assistant", content=text, refusal=None, tool_calls=None)
        return wire.Choice(**{"delta" if self._call.stream else "message": message}, **fields)

    def _tool_calls(self, index: int, parts: Sequence[Part]) -> list[wire.ToolCallDelta]:
        calls: list[wire.ToolCallDelta] = []
        for kind, text in parts:
            if kind == "call" or (kind == "arguments" and not calls):
                self._calls[index] += kind == "call"
                head = {"id": new_call_id(), "type": "function"} if kind == "call" else {}
                calls.append(
                    wire.ToolCallDelta(
                        index=self._calls[index] - 1 if self._call.stream else None,
                        function=wire.FunctionDelta(name=text if head else None, arguments=""),
                        **head,
                    )
                )
            if kind == "arguments":
                calls[-1].function.arguments += text
        return calls

    def _prompt_text(self, place: int) -> str:
        prompt = self._call.prompts[place]
        return self._tokenizer.decode(prompt) if isinstance(prompt, list) else str(prompt)


def chat_logprobs(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> wire.ChatLogprobs:
    def entry(piece: Piece) -> tuple[str, float, tuple[int, ...]]:
        name = _name(tokenizer, piece)
        return name, _logprob(piece), tuple(tokenizer.token_bytes(piece.id) or name.encode())

    content = [
        wire.TokenLogprob(*entry(piece), [wire.TopLogprob(*entry(other)) for other in piece.top])
        for piece in pieces
    ]
    return wire.ChatLogprobs(content=content, refusal=None)


def text_logprobs(
    tokenizer: Tokenizer, pieces: Sequence[Piece], offsets: list[int]
) -> wire.TextLogprobs:
    names = [_name(tokenizer, piece) for piece in pieces]

    def likeliest(piece: Piece, name: str) -> dict[str, float]:
        """Best first, then the token itself. Of two that read alike, the likelier stays."""
        found: dict[str, float] = {}
        for each in (*piece.top, piece):
            found.setdefault(
                name if each.id == piece.id else _name(tokenizer, each), _logprob(each)
            )
        return found

    return wire.TextLogprobs.model_construct(
        tokens=names,
        token_logprobs=[None if p.logprob is None else _logprob(p) for p in pieces],
        top_logprobs=[
            None if piece.logprob is None else likeliest(piece, name)
            for piece, name in zip(pieces, names, strict=True)
        ],
        text_offset=offsets,
    )


def prompt_offsets(text: str, prefill: Sequence[Piece]) -> list[int]:
    """Where each token starts in the prompt. They are matched from the end, which is never cut."""
    offsets, end = [], len(text)
    for piece in reversed(prefill):
        # A marker that the tokenizer added is not in the text, nor is SentencePiece's first space.
        forms = [
            form
            for form in (piece.text, piece.text.removeprefix(" "))
            if text.endswith(form, 0, end)
        ]
        end = max(0, end - len(forms[0] if forms else "" if piece.special else piece.text))
        offsets.append(end)
    return offsets[::-1]


def _name(tokenizer: Tokenizer, piece: Piece) -> str:
    """A token's text, less a first space that the reply drops; or its bytes, if it is no text."""
    text = tokenizer.token_text(piece.id)
    if "\ufffd" in text:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.token_bytes(piece.id))
    return piece.text if piece.text and text == f" {piece.text}" else text


def _logprob(piece: Piece) -> float:
    return max(piece.logprob or 0.0, _LEAST)
