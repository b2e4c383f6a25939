"""Splits text into words, and gives each word a 16-bit code, which is stored in place of the word."""

import re
import struct
from binascii import crc_hqx
from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from functools import lru_cache
from itertools import repeat
from operator import add

from loopstop.guard.history.fingerprints import encoded

SHORT = 300  # characters; a result this short may be a mere receipt or status, and an argument a search or a remark

_SPACED = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256)).lower()
_ASCII = bytes(range(128))
_ASCII_SPACED = _SPACED[:128] + b" " * 128
_DENSE = "\u0e00-\u0e7f\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af"  # Thai, Japanese, Chinese and Korean
_MARKS = "\u0080-\u00bf\u2000-\u3040\u30fb\ufe00-\uff0f\uff1a-\uff20\U0001f000-\U0001ffff"  # punctuation and symbols
_UNSPACED = re.compile(f"[{_DENSE}{_MARKS}](?:(?<=[{_DENSE}])[{_DENSE}]+|(?<=[{_MARKS}])([{_MARKS}]*))?")
_ONLY_MARKS = re.compile(f"[{_MARKS}]+")
_SIZES = {"H": 2, "I": 4}

# A figure is a number or an id: any word with a digit, or one that could be part of a hexadecimal id.
is_figure = re.compile(rb"\D*+\d|[a-f]{4,}+\Z").match


def words_of(text: str) -> list[bytes]:
    """Lower-case words. Where a script does not set its words apart, each pair of characters counts as one."""
    data = encoded(text)
    # Much English has no more beyond ASCII than a curly quote or a dash, and the search through all of it is slow.
    if text.isascii() or _ONLY_MARKS.fullmatch(data.translate(None, _ASCII).decode(errors="replace").lower()):
        return data.translate(_ASCII_SPACED).split()
    return encoded(_UNSPACED.sub(_set_apart, text.lower())).translate(_SPACED).split()


def words_in(data: bytes) -> list[bytes]:
    """The same for text in UTF-8, which may be cut anywhere."""
    return data.translate(_SPACED).split() if data.isascii() else words_of(data.decode(errors="replace"))


def _set_apart(found: re.Match[str]) -> str:
    run, marks = found.group(0, 1)
    return " " if marks is not None else f" {' '.join(map(add, run, run[1:])) or run} "


def codes_of(words: Iterable[bytes]) -> set[int]:
    """Sixteen bits are enough to compare texts, and too few to tell which word a code came from."""
    return set(map(crc_hqx, words, repeat(0)))


def packed(codes: AbstractSet[int], form: str = "H") -> bytes:
    """Codes, or with the form "I" 32-bit digests, as they are stored. A set does not keep the order of the text."""
    return _layout(len(codes), form).pack(*codes)


def unpacked(data: bytes, form: str = "H") -> tuple[int, ...]:
    return _layout(len(data) // _SIZES[form], form).unpack(data)


@lru_cache(maxsize=2048)  # the module's own cache holds only a hundred
def _layout(count: int, form: str) -> struct.Struct:
    return struct.Struct(f"<{count}{form}")


def without_figures(words: Iterable[bytes]) -> list[bytes]:
    """The first test is only for speed: most words have a letter beyond f, so they cannot be hexadecimal."""
    return [word for word in words if (word.isalpha() and word.strip(b"abcdef")) or not is_figure(word)]
