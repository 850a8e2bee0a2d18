"""Finding the places where a source names a file: #include, #include_next and __has_include.

Lines, comments and literals are told apart as the preprocessor does it. Conditionals and macros are left to NVRTC.
In skipped groups NVRTC has lexical rules of its own, so what looks like an include in a comment or a raw string is
reported too, with a way to disarm it. Then nothing slips through where the two disagree.
"""

import bisect
import functools
import itertools
import re
from typing import NamedTuple


def _pattern(text: bytes) -> re.Pattern[bytes]:
    gap = rb"(?:[ \t\f\v]|/\*.*?(?:\*/|\Z))*+"
    return re.compile(text.replace(b"GAP", gap).replace(b"HASH", rb"(?:\#|%:)"), re.VERBOSE | re.DOTALL)


_TOKEN = _pattern(
    rb"""
      (?P<comment> //[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?<![\w$\x80-\xff]) (?:u8|[uUL])? R" (?P<fence> [^\s()\\]{0,16} ) \(
    | "(?:\\[^\n]|[^"\n])*+"? | '(?:\\[^\n]|[^'\n])*+'?                # left open, these end with the line
    | (?<![\w$.\x80-\xff]) \.?\d (?:[eEpP][+-]|[\w.]|'\w)*+              # 1'000 opens no character
    | HASH GAP (?: (?P<include> include(?:_next)? ) \b GAP | (?P<other> define | error | warning | pragma ) \b )
    | (?: HASH GAP (?:el)?ifn?def | \bdefined ) \b GAP \(? GAP __has_include \b
    | (?<![\w$]) (?P<probe> __has_include ) (?![\w$]) (?: GAP \( GAP )?
    """
)
_LOOKALIKE = re.compile(rb"(?:[#:/]\s*+|__has_)(i)nclude")
_NAME = _pattern(rb""" "[^"\n]{0,4096}+" | <[^>\n]{0,4096}+> """)
_REST_OF_LINE = _pattern(rb"""(?: "(?:\\[^\n]|[^"\n])*+" | /\*.*?(?:\*/|\Z) | /(?!/) | [^/\n] )*+""")


class Include(NamedTuple):
    kind: str
    """"include", "include_next" or "__has_include"; or "disarm", where `name` is an equivalent of the span."""
    name: bytes
    """With its quotes or angle brackets. Empty where macros give the name: a *computed* include."""
    start: int
    end: int
    """The span of the name, or of the macros that give it. For a computed __has_include, that of the word itself."""


@functools.lru_cache(256)  # each variant of a kernel reads the same headers
def find_includes(source: bytes) -> tuple[Include, ...]:
    # A backslash joins two lines before anything else is read. The search runs on the joined text.
    pieces = source.split(b"\\\n")
    text, joins = b"".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
    joins_in_source = [join + 2 * index for index, join in enumerate(joins)]

    def include(kind: str, name: bytes, start: int, end: int) -> Include:
        start, end = start + 2 * bisect.bisect_right(joins, start), end + 2 * bisect.bisect_left(joins, end)
        return Include(kind, name, start, end)

    found = []
    position, in_other_directive = 0, False
    while token := _TOKEN.search(text, position):
        in_other_directive &= text.find(b"\n", position, token.start()) < 0
        position = token.end()
        if token["other"]:
            in_other_directive = True
        elif token["comment"]:
            found += [include("disarm", b"I", *word.span(1)) for word in _LOOKALIKE.finditer(text, *token.span())]
        elif token["fence"] is not None:  # a raw string, in which lines aren't joined
            closing = b')%s"' % token["fence"]
            start = position + 2 * bisect.bisect_left(joins, position)
            end = source.find(closing, start)
            end = len(source) if end < 0 else end + len(closing)
            in_two = b'i%s R"%s(' % (closing, token["fence"])
            found += [Include("disarm", in_two, *word.span(1)) for word in _LOOKALIKE.finditer(source, start, end)]
            position = end - 2 * bisect.bisect_left(joins_in_source, end)
        elif token["probe"] or (token["include"] and not in_other_directive):
            kind = (token["probe"] or token["include"]).decode()
            if token[0] != b"__has_include" and (name := _NAME.match(text, position)):
                found.append(include(kind, name[0], *name.span()))
                position = name.end()
            elif token["probe"]:
                found.append(include(kind, b"", *token.span("probe")))
            elif (macros := _REST_OF_LINE.match(text, position)) and macros[0]:
                found.append(include(kind, b"", *macros.span()))
                position = macros.end()
    return tuple(found)
