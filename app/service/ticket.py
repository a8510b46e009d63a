"""One prompt's way back: engine events in, text and timings out."""

from collections.abc import Sequence

from ..contracts import Completion, Event, Finished, Progress, Request, Sampling, Started, Token
from ..telemetry.latency import JobRecord, LatencyStreamer
from ..text.arabic import ArabicFilter
from ..text.cursor import Cursor
from ..text.stops import StopFilter
from ..text.transcript import Piece, TextFilter, Transcript, piece_of, text_of
from .calls import Answer, Call, Delta, MemoryReport, Reply
from .model import Model
from .parameters import Parameters
from .prompts import Encoded
from .requests import start_cursor


class Ticket:
    def __init__(
        self,
        model: Model,
        call: Call,
        merged: Parameters,
        prompt: Encoded,
        request: Request,
        latency: LatencyStreamer,
        memory: MemoryReport | None,
    ) -> None:
        self._model, self._call, self._merged, self._prompt = model, call, merged, prompt
        self.request, self._memory = request, memory
        # A memory's vector takes a position, but is no token of the prompt.
        self.record = JobRecord(latency, len(prompt) - bool(memory), request.max_new_tokens)
        self._streams: dict[int, Transcript] = {}

    def stamp(self, event: Event) -> bool:
        """Runs on the engine's thread. Returns whether the event loop needs to see the event."""
        latency = self.record.latency
        if isinstance(event, Started):
            if latency.started is None:  # not a return from the queue
                self.record.cached_tokens = event.cached_tokens
            latency.start()
            return False
        if isinstance(event, Progress):
            latency.put(event.index, len(event.tokens))
            return self._call.stream
        return True

    def deltas(self, progress: Progress) -> list[Delta]:
        index, reason = progress.index, progress.finish_reason
        if index not in self._streams:
            self._streams[index] = self._transcript()
        stream, gaps = self._streams[index], self.record.latency.gaps_ms[index]
        for token in progress.tokens:
            stream.add(token, gaps[len(stream.pieces)])
        pieces = stream.release(final=reason is not None)
        return [Delta(index, piece, reason if piece is pieces[-1] else None) for piece in pieces]

    def reply(self, finished: Finished) -> Reply:
        search = self.request.search
        return Reply(
            [self._answer(completion) for completion in finished.completions],
            self._prefill(finished) if self.request.prompt_logprobs else [],
            self._merged,
            search.seed if isinstance(search, Sampling) else None,
            self.record,
            self._memory,
        )

    def _transcript(self) -> Transcript:
        filters: list[TextFilter] = []
        if self._merged.stop:
            filters.append(StopFilter(self._merged.stop, self._call.dialect.keeps_stop_string))
        if self._model.settings.postprocess == "arabic":
            filters.append(ArabicFilter())
        return Transcript(start_cursor(self._model, self._prompt), filters)

    def _answer(self, completion: Completion) -> Answer:
        transcript = self._transcript()
        for token in completion.tokens:
            transcript.add(token)
        pieces = transcript.release(final=True)
        return Answer(
            completion.index, text_of(pieces), pieces, completion.score, completion.finish_reason
        )

    def _prefill(self, finished: Finished) -> Sequence[Piece]:
        codec = self._model.codec
        cursor, pieces = Cursor(codec), []
        for index, token_id in enumerate(self.request.prompt):
            cursor, text = cursor.after(token_id)
            pieces.append(
                piece_of(codec, finished.prompt_tokens.get(index) or Token(token_id), text)
            )
        return pieces
