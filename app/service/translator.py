"""The translator of one sentence that has stand-ins, terms or tags."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ..text.paragraphs import Span, trimmed
from ..text.segments import Mark
from ..translation.alignment import Alignment
from ..translation.kept import restored
from ..translation.sentence import Sentence
from .replies import Answer, Reply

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
        """The reply, with its segment. A model seldom has to be forced to copy a stand-in."""
        reply = await self.generate(sentence.text, None)
        if not sentence.is_whole_in(reply.answers[0].text) and _can_be_forced(reply):
            hidden = Sentence(sentence.items, hides_terms=True)
            forced = await self.generate(hidden.text, hidden)
            if forced.answers[0].finish_reason == "eos_token":
                sentence, reply = hidden, forced
        (answer,) = reply.answers
        if not answer.text.strip():
            warning = "The model gave nothing for a sentence, which is left as it was."
            return replace(reply, segment=restored(sentence.items), warnings=[warning])
        placed = await self._placed(sentence, answer) if sentence.tags else []
        segment, mended = sentence.translation(answer.text.strip(), placed)
        return replace(reply, segment=segment, warnings=[*reply.warnings, *mended])

    async def _placed(self, sentence: Sentence, answer: Answer) -> list[tuple[int, Mark]]:
        start, end = trimmed(answer.text, 0, len(answer.text))
        alignment = Alignment(sentence.text, sentence.tags, answer.text[start:end])
        probes = list(alignment.probes().items())[:MOST_PROBED]
        pieces = answer.pieces[: -1 if answer.finish_reason == "eos_token" else None]
        texts = [sentence.text, *(text for _, pair in probes for text in pair)]
        if probes and (scores := await self.score(texts, [piece.id for piece in pieces])):
            ends = accumulate((0 if it.special else len(it.text) for it in pieces), initial=-start)
            tokens = [Span(*span) for span in pairwise(ends)]
            for (span, _), alone, without in zip(probes, scores[1::2], scores[2::2], strict=True):
                alignment.weigh(span, tokens, scores[0], alone, without)
        return alignment.placed()


def _can_be_forced(reply: Reply) -> bool:
    """Not if a limit ended it, or if the caller's own grammar might rule a stand-in out."""
    return reply.answers[0].finish_reason == "eos_token" and not reply.resolved.grammar
