"""What is not prose in a plain text: placeholders, addresses and code."""

from collections.abc import Iterator

import regex

from .segments import Mark, Segment, Span

# Each repeat is bounded, or can start only where a word does, so the search takes linear time.
ICU_MESSAGE = r"""(?x:
    \{ \s*+ \w{1,100}+ \s*+ , \s*+ (?:plural|select|selectordinal) \s*+ ,
    (?: [^{}]{1,300}+ | \{ (?: [^{}]{1,300}+ | \{[^{}]{0,300}+\} ){0,9}+ \} ){0,24}+ \} )"""
_TEMPLATES = r"""
    \{%.{0,300}?%\} | \{\#.{0,300}?\#\} | <%.{0,300}?%> | <\?.{0,300}?\?> | <!--.{0,300}?-->
  | [$\#%]? \{ (?: [^{}]{1,300}+ | \{ (?: [^{}]{1,300}+ | \{[^{}]{0,300}+\} ){0,9}+ \} ){0,24}+ \}
  | \[\[ [^\[\]\n]{1,100}+ \]\]
  | \$t?\( [^()\s]{1,100}+ \)
  | \\\( (?: [^()]{1,100}+ | \([^()]{0,100}+\) ){1,9}+ \)
  | (?<!\w) \$ (?: [A-Za-z_]\w*+ \$? | \d (?! [.,]?\w | \ (?:m|b|tr)illion ) )
  | (?<!\S) : [a-z] [a-z_]++ (?!:)
"""
# A percent sign before a space is prose, and so are nearly all that follow a number.
_PRINTF = r"""
    %% | %[A-Z][A-Z\d_]{2,60}+% | %\#@\w{1,60}+@
  | (?: (?<!\d) | (?<=%\d\d?) | (?= %(?:\(\w++\)[a-z]|\d*+[sd](?![a-z])) ) ) %
    (?: (?: \([^()\s]{1,100}+\) | <\w{1,100}+> | \d{1,2}\$ | \[\d{1,2}\] )?
        [-+\#0']{0,4}+ (?: \d{1,4}+ | \*(?:\d\$)? )? (?: \.(?: \d{1,4}+ | \*(?:\d\$)? ) )?
        (?: (?:hh?|ll?|[Lzjt]) [diouxXeEfFgGs] | <PRI\w{1,20}+> | [A-Za-z@] )
      | \d{1,2}+ )
"""
# An address does not end with the punctuation of its sentence, and its brackets are paired.
_REST = r"""
    (?: [.,;:!?'*_~]{0,9}+
        (?: [^\s<>"“”„«»‘’`()\[\].,;:!?'*_~\u3000-\u303f\uff00-\uffef]
          | \([^\s()]{0,200}+\) | \[[^\s\[\]]{0,200}+\] ) | _ )
"""
_START = r"(?<![A-Za-z\d_.+@/\\-])"
_W = "A-Za-z0-9_"  # names are in ASCII, and in Chinese no space ends them
_PER = r"(?:hour|day|night|week|month|year) (?![\w/-]|\.\w)"  # as in a price
_HEX = r"[\dA-Fa-f]{1,4}+"  # a group of an IPv6 address
# Long and capital suffixes are listed, since prose may lack the space after a full stop.
_SUFFIX = r"""
    (?: [a-z]{2,4} | [a-z]{1,3}\d[a-z]? | 7z | [ch]
      | ipynb | jsonl | ndjson | parquet | properties | safetensors | sqlite | xhtml
      | CSV | DOCX? | EXE | GIF | HEIC | JPE?G | MOV | MP[34] | PDF | PNG | TXT | XLSX? | ZIP )
"""
_ADDRESSES = rf"""
    {_START}
    (?: (?: [a-zA-Z][a-zA-Z\d+.-]{{1,20}}+:// | mailto: | tel: | www\. ) {_REST}++
      | [{_W}.+-]{{0,64}}+ @ [\p{{Latin}}\d_-]++ (?: [./][{_W}-]++ )*+
      | (?: ~ | \.\.? )? / (?=[A-Za-z_.]) (?!{_PER}) {_REST}++
      | (?: [A-Z]: | \\ ) \\ {_REST}++
      | \d{{1,3}} (?:\.\d{{1,3}}){{3}} (?::\d++)? (?![{_W}])
      | (?: (?:{_HEX}:){{7}} {_HEX} | (?: (?:{_HEX}:){{1,6}} | : ) (?::{_HEX}){{1,6}} ) (?![{_W}])
      | (?: [{_W}-]++ [./] ){{0,20}} (?: [{_W}-]{{2,}}+ | (?<=/)[{_W}] | [{_W}](?=\.(?:com?|org)) )
        \. {_SUFFIX} (?![{_W}]) (?: (?=/) {_REST}++ )? (?:\(\))? )
"""
_CODE = rf"""
    (?: :[\w:]{{1,30}}: )? (?<!`) (?P<ticks>`++)
    (?! [^\s`'(\[]{{1,80}}+ ' (?![\w`]) )  # a `quotation' in the old style
    [^`].{{0,1000}}? (?<!`) (?P=ticks) (?!`)
  | ` [%{{$-] [^\s`']{{0,80}}+ '
  | </? [A-Za-z|] [^<>\s]{{0,200}}+ (?: \s++ [^<>=]{{1,200}}+ = [^<>]{{0,2000}}+ | \s*+/ )? >
  | &(?: [a-zA-Z]\w{{1,30}}+ | \#\w{{1,8}}+ );
  | \\[nrt]
  | (?<!\S) :[a-z\d_+-]{{2,40}}+: (?!\w)
  | {_START}
    (?: --[a-zA-Z][{_W}-]*+ (?: =[{_W}.,/-]*[{_W}] )? | -[a-zA-Z](?![{_W}\p{{Latin}}])
      | (?: [{_W}]++ (?:\.|::) ){{0,9}}
        (?: [{_W}]++ \(\) | _*+[A-Za-z0-9]++ _++ [A-Za-z0-9][{_W}]*+ | __[a-z]++__ )
        (?:\.[{_W}]++)*+ )
"""
_KEPT = regex.compile(f"(?sx){_TEMPLATES}|{_PRINTF}|{_CODE}|{_ADDRESSES}")
# These are filled in the order in which they stand.
_UNNUMBERED = regex.compile(
    r"%(?![%(<\[]|\d++\$|[A-Z\d_]{3,}%)[^A-Za-z@]{0,20}+[A-Za-z@]|\{(?:[:!][^{}]{0,99})?\}"
)
_IN_MARKUP = regex.compile(r"%[sd@](?![\dA-Fa-f])|\{\}")  # not the escapes of a URL
_NUMBER = regex.compile(
    r"%(?:\(\w++\)|\d\$)?[-+#0'\d.]*+[hlzjt]*+[diuf]|\W++(?:\w*_)?(?i:count|num|number|n|total)\b.*"
)
_STATEMENT = regex.compile(r"\{%|\{\{\s*[#/^]|\{\{\s*else|<[%?/]|<\w")


def placeholders(text: str) -> Iterator[Span]:
    """Each run of the text that a translation must have as it is, in order."""
    return (Span(*found.span()) for found in _KEPT.finditer(text))


def unnumbered(segment: Segment) -> list[Mark | None]:
    """For each `%s` or `{}` of a segment, in order: the mark that has it, or None in its text."""
    found: list[Mark | None] = []
    for item in segment:
        if isinstance(item, str):
            found += [None for a, b in placeholders(item) if _UNNUMBERED.search(item, a, b)]
        elif _IN_MARKUP.search(str(item.source)):
            found.append(item)
    return found


def keeps_order(kept: str) -> bool:
    """Whether it must not pass others of its kind, as `%s`, `{% endif %}` and `</b>` must not."""
    return bool(_UNNUMBERED.search(kept) or _STATEMENT.match(kept))


def is_number(kept: str) -> bool:
    """Whether it will be filled with a number, as far as it says."""
    return _NUMBER.fullmatch(kept) is not None
