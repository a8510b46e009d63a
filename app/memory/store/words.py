"""Cuts what a caller said into episodes, and those into the terms that they are found by.

Stores keep these terms, so a change to them needs a migration that indexes the episodes again.
"""

import textwrap
import unicodedata
from functools import lru_cache
from itertools import pairwise

import regex
import snowballstemmer

from ...text.sentences import boundaries

EPISODE_CHARACTERS = 400
TERM_CHARACTERS = 40

LEAD = "^"  # before an episode's first term, in one more term of the index

_ORDINAL = regex.compile(r"(?<=\b\d\d?\.\s+)")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
_HAN = regex.compile(r"\p{Han}")
_ACCENT = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u0640\u064b-\u065f]")
_ARABIC_ARTICLE = regex.compile(r"^(?:[وبفك]?ال|لل)(?=..)")
_COMMON = frozenset(
    regex.findall(
        r"\S+",
        """a about after again all also am an and any are as at be because been before being but by
        can could d did do does doing don for from get got had has have he hello her here hers hi
        him his how i if in into is it its just know let ll m me mine more my no not now of off ok
        okay on or our out over please re remember s she should so some such t tell than thank
        thanks that the their them then there these they this those to too up us ve very was we
        were what when where which while who whom why will with would yes you your
        de del el en es est et ich ist je la le les los mi mein meine mon que un una und une der das
        и в не на я что мои меня это как في من ما هو هي علي عن انا
        的 了 是 我 你 在 有 吗 什 么 什么 我的 です ます""",
    )
)


def split_episodes(text: str) -> list[str]:
    """Cut a text into its lines and their sentences. A long sentence comes in several pieces."""
    sentences = (each for line in text.splitlines() for each in _sentences(line))
    return [piece for each in sentences for piece in textwrap.wrap(each, EPISODE_CHARACTERS)]


def _sentences(line: str) -> list[str]:
    """The language is not known. English rules serve for most, but cut a date such as "3. Mai"."""
    starts = boundaries(line, "en")
    if ordinals := {start for start in starts if _ORDINAL.match(line, start)}:
        starts = sorted({*starts} - (ordinals - {*boundaries(line, "de")}))
    return [line[start:end].strip() for start, end in pairwise(starts)]


def _words(text: str) -> list[str]:
    plain = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold()))
    words = []
    for match in _WORD.finditer(unicodedata.normalize("NFC", plain)):
        if run := match[1]:  # scripts that do not set words apart are matched by pairs
            words += [run[i : i + 2] for i in range(len(run) - 1)] + _HAN.findall(run)
        else:
            words.append(match[0][:TERM_CHARACTERS])
    return words


@lru_cache(1 << 15)
def _stem(word: str) -> str:
    if word.isascii():
        return str(snowballstemmer.stemmer("english").stemWord(word))
    return _ARABIC_ARTICLE.sub("", word)


def terms(text: str) -> list[str]:
    return [_stem(word) for word in _words(text) if word not in _COMMON]


def indexed_terms(text: str) -> set[str]:
    found = terms(text)
    return {*found, *(LEAD + first for first in found[:1])}
