"""The translator of one sentence, which sees to its stand-ins, terms and tags."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ...errors import NoTokenLeftError
from ...text.placeholders import unnumbered
from ...text.segments import Mark, Span, trimmed
from ...translation.alignment import Alignment
from ...translation.kept import restored
from ...translation.sentence import Sentence
from ..replies import Answer, Reply

MOST_PROBED = 24  # spans of a sentence; any more are placed by their position alone

# Each takes the text of a part. The first may hold the output to a sentence's stand-ins.
Generate = Callable[[str, Sentence | None], Awaitable[Reply]]
# The log-probability of each of an output's tokens after each text, or None if there is no telling.
Score = Callable[[Sequence[str], Sequence[int]], Awaitable[list[list[float]] | None]]


@dataclass(frozen=True, slots=True)
class Translator:
    """The way to the model for one prompt's sentences."""

    generate: Generate
    score: Score

    async def translate(self, sentence: Sentence) -> Reply:
        """The reply, with its segment."""
        reply = await self._translate(sentence)
        # A link may have moved, and taken the `%s` of its address past another.
        placeholders = unnumbered(restored(sentence.items))
        if any(placeholders) and unnumbered(reply.segment or []) != placeholders:
            return await self._translate(replace(sentence, pinned=True))
        return reply

    async def _translate(self, sentence: Sentence) -> Reply:
        """A model seldom has to be forced to copy a stand-in, so it first runs freely."""
        reply = await self.generate(sentence.text, None)
        if not sentence.is_whole_in(reply.answers[0].text) and _has_ended(reply):
            hidden = replace(sentence, forced=True)
            with suppress(NoTokenLeftError):  # the caller's own rules may leave no way
                forced = await self.generate(hidden.text, hidden)
                if _has_ended(forced):
                    sentence, reply = hidden, forced
        (answer,) = reply.answers
        if not answer.text.strip():
            warning = "The model gave nothing for a sentence, which is left as it was."
            return replace(reply, segment=restored(sentence.items), warnings=[warning])
        placed = await self._placed(sentence, answer) if sentence.tags else []
        segment, mended = sentence.translation(answer.text.strip(), placed)
        if sentence.is_echoed_in(answer.text):
            mended.append("The model gave a sentence back as it was.")
        return replace(reply, segment=segment, warnings=[*reply.warnings, *mended])

    async def _placed(self, sentence: Sentence, answer: Answer) -> list[tuple[int, Mark]]:
        start, end = trimmed(answer.text, 0, len(answer.text))
        alignment = Alignment(
            sentence.text, sentence.tags, sentence.stand_ins, answer.text[start:end]
        )
        probes = list(alignment.probes().items())[:MOST_PROBED]
        pieces = answer.pieces[: -1 if answer.finish_reason == "eos_token" else None]
        texts = [sentence.text, *(text for _, pair in probes for text in pair)]
        if probes and (scores := await self.score(texts, [piece.id for piece in pieces])):
            ends = accumulate((0 if it.special else len(it.text) for it in pieces), initial=-start)
            tokens = [Span(*span) for span in pairwise(ends)]
            for (span, _), alone, without in zip(probes, scores[1::2], scores[2::2], strict=True):
                alignment.weigh(span, tokens, scores[0], alone, without)
        return alignment.placed()


def _has_ended(reply: Reply) -> bool:
    """By itself. A limit or a stop string would end a forced output too."""
    return reply.answers[0].finish_reason == "eos_token"
