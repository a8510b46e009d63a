"""Marked-up text: what survives its translation, how much the words change, and what it costs.

Usage: python -m benchmarks.translation [--model ID] [--to CODE] FILE ...

The files are Markdown, HTML and gettext catalogs in English. From each kind it draws segments that
have markup or placeholders. What must survive is read by parsers that the server does not use.
"""

import argparse
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lxml.html
import polib
from markdown_it import MarkdownIt
from sacrebleu.metrics.chrf import CHRF

from benchmarks.trials import interleaved
from benchmarks.workloads import SEQ2SEQ
from tokenmill import LLM

FORMATS = {".md": "markdown", ".html": "html", ".po": "text", ".pot": "text"}
LIST = 50  # texts in one call
_SLOT = re.compile(r"%(?:\(\w+\)|\d\$)?[-#0]?\d*(?:\.\d+|\.\*)?[hlz]*[sdiuxcf]|\{\w*\}")
_URL = re.compile(r"https?://[\w./-]*\w")
_MARKDOWN = MarkdownIt("commonmark")


class Segment(NamedTuple):
    """A paragraph or a message."""

    format: str
    text: str

    def tree(self) -> Any:
        page = _MARKDOWN.render(self.text) if self.format == "markdown" else self.text
        return lxml.html.fragment_fromstring(page, create_parent=True)

    def words(self) -> str:
        return " ".join(
            (self.text if self.format == "text" else self.tree().text_content()).split()
        )

    def kept(self) -> Counter[object]:
        """Each placeholder and URL, and each element with its attributes, ancestors and code."""
        slots = _SLOT.findall(self.words())
        found: list[object] = [*slots, *_URL.findall(self.words())]
        found.append(tuple(each for each in slots if not re.search(r"[($]|\{\w", each)))  # in order
        for element in () if self.format == "text" else self.tree().iter():
            code = " ".join(element.text_content().split()) if element.tag == "code" else None
            attributes = [pair for pair in element.items() if pair[0] != "alt"]
            found.append(
                (*(it.tag for it in element.iterancestors()), element.tag, *attributes, code)
            )
        return Counter(found)


def read(path: Path) -> Iterator[Segment]:
    kind, text = FORMATS[path.suffix], path.read_text(encoding="utf-8")
    if kind == "text":
        found = [entry.msgid for entry in polib.pofile(text) if _SLOT.search(entry.msgid)]
    elif kind == "html":
        found = re.findall(r"(?s)<p>.*?</p>", text)
    else:
        lines, tokens = text.splitlines(), _MARKDOWN.parse(text)
        spans = [t.map for t in tokens if t.type == "paragraph_open" and t.map and not t.level]
        found = ["\n".join(lines[start:end]) for start, end in spans]
    for segment in (Segment(kind, each) for each in found):
        is_marked = kind == "text" or len(list(segment.tree().iter())) > 2
        if is_marked and 4 <= len(re.findall(r"\b[a-z]{2,}\b", segment.words())) <= 80:
            yield segment


def translated(llm: LLM, texts: Sequence[str], **parameters: Any) -> list[Any]:
    lists = [list(texts[at : at + LIST]) for at in range(0, len(texts), LIST)]
    return [reply for each in lists for reply in llm.generate(each, **parameters)]


def as_it_stands(llm: LLM, text: str, **languages: str) -> str:
    """The model's own translation of each sentence, with nothing kept from it."""
    parts = translated(llm, [text], split="sentences", details=True, **languages)[0].details.parts
    replies = translated(llm, [part.source for part in parts or ()], split="none", **languages)
    return " ".join(reply.generated_text for reply in replies)


def seconds(work: Callable[[], object], trial: int) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(llm: LLM, kind: str, segments: Sequence[Segment], trials: int, **languages: str) -> str:
    texts, plain = [each.text for each in segments], [each.words() for each in segments]
    replies = translated(llm, texts, format=kind, **languages)
    outputs = [Segment(kind, reply.generated_text) for reply in replies]
    whole = sum(a.kept() == b.kept() for a, b in zip(segments, outputs, strict=True))
    mended = sum(any("left out" in each for each in reply.warnings or ()) for reply in replies)
    references = [
        [reply.generated_text for reply in translated(llm, plain, **languages)],
        [as_it_stands(llm, text, **languages) for text in plain],
    ]
    words = [each.words() for each in outputs]
    scores = [f"{CHRF().corpus_score(words, [each]).score:.1f}" for each in references]
    run = partial(llm.generate, split="sentences", **languages)
    prose = [_SLOT.sub("it", each) for each in plain]
    work = {
        "plain": partial(run, "\n\n".join(prose)),
        "marked": partial(run, "\n\n".join(texts), format=kind),
        "tenth": partial(run, "\n\n".join(texts[::10]), format=kind),
        "tenfold": partial(run, "\n\n".join(texts[::10] * 10), format=kind),
    }
    times = interleaved({name: partial(seconds, each) for name, each in work.items()}, trials)
    ratios = [f"{times[a] / times[b]:.2f}×" for a, b in (("marked", "plain"), ("tenfold", "tenth"))]
    figures = [len(segments), whole, mended, *scores, *ratios]
    return " | ".join(["", kind, *map(str, figures), ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=SEQ2SEQ)
    parser.add_argument("--to", default="de")
    parser.add_argument("--each", type=int, default=150, help="segments of each format")
    parser.add_argument("--trials", type=int, default=3)
    given = parser.parse_args()
    found = sorted({segment for path in given.files for segment in read(path)})
    print("| Format | Segments | Whole | Mended | chrF, plain | chrF, raw | Time | Tenfold |")
    print("|---|---|---|---|---|---|---|---|")
    with LLM(given.model) as llm:
        for kind in dict.fromkeys(each.format for each in found):
            own = [each for each in found if each.format == kind]
            drawn = random.Random(0).sample(own, min(given.each, len(own)))
            print(measure(llm, kind, drawn, given.trials, src_lang="en", tgt_lang=given.to))


if __name__ == "__main__":
    main()
