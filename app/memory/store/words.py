"""Cuts what a caller said into episodes, and those into the terms that they are found by.

Stores keep these terms, so a change to them needs a migration that indexes the episodes again.
"""

import textwrap
import unicodedata
from functools import lru_cache

import regex
import snowballstemmer

EPISODE_CHARACTERS = 400
TERM_CHARACTERS = 40

_SENTENCE_END = regex.compile(r"(?<=[.!?؟।])\s+|(?<=[。！？])|\n+")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
_HAN = regex.compile(r"\p{Han}")
_ACCENT = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u0640\u064b-\u065f]")
_ARABIC_ARTICLE = regex.compile(r"^(?:[وبفك]?ال|لل)(?=..)")
_QUESTION_WORD = regex.compile(r"(?i)(?:what|who|whose|where|when|why|how|which)\b")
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


def _sentences(text: str) -> list[str]:
    return [stripped for part in _SENTENCE_END.split(text) if (stripped := part.strip())]


def split_episodes(text: str) -> list[str]:
    """Cut a text into episodes: whole sentences where they fit, one line each, and none twice."""
    found: list[str] = []
    for sentence in _sentences(text):
        for part in textwrap.wrap(sentence, EPISODE_CHARACTERS):
            if found and len(found[-1]) + len(part) < EPISODE_CHARACTERS:
                found[-1] += ("" if found[-1][-1] in "。！？" else " ") + part
            else:
                found.append(part)
    return list(dict.fromkeys(found))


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


def looks_like_questions(episode: str) -> bool:
    """Whether each sentence ends with a question mark, or breaks off like "My name is"."""
    return all(_has_question_mark(each) or _breaks_off(each) for each in _sentences(episode))


def is_open_question(episode: str) -> bool:
    """A guess, for want of an encoder, whether such an episode tells nothing."""
    return all(_QUESTION_WORD.match(each) or _breaks_off(each) for each in _sentences(episode))


def _has_question_mark(sentence: str) -> bool:
    return sentence.rstrip("\"'”»)!").endswith(("?", "？", "؟"))


def _breaks_off(sentence: str) -> bool:
    return sentence.split()[-1].lower() in ("is", "are", "was", "were", "the", "called")
