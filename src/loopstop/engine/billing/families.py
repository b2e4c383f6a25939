"""Finds the listed model that is most like one which the price list does not know yet."""

import re
from collections.abc import Iterable

_WORD = re.compile(r"[a-z]+")
_VERSION = re.compile(r"(?<!\d)(\d\d?)(?:[.-](\d\d?))?(?![\dbkmx])")  # as in "5.1" or "5-1"; not a date or a size
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A name such as "gpt-oss:20b" gives the size of open weights, which may be running at no cost.
_SIZE = re.compile(r"\d[bm]\b")


def brand_of(name: str) -> str:
    """The first word, such as "claude"."""
    return found[0] if (found := _WORD.search(name)) else ""


def newest_of_family(name: str, listed: Iterable[str]) -> str | None:
    """A family has the same words in its names, and other numbers. Without one, the most words in common decide."""
    words, version = _parts(name)

    def likeness(other: str) -> tuple[bool, int, float, int]:
        its_words, its_version = _parts(other)
        return its_words == words, len(its_words & words), its_version, -len(its_words)

    newest = max((other for other in listed if brand_of(other) in words), key=likeness, default=None)
    if newest is None or _SIZE.search(name):
        return None
    # A brand alone, as in "gpt-for-support", is somebody's alias.
    return newest if version or len(_parts(newest)[0] & words) > 1 else None


def _parts(name: str) -> tuple[set[str], float]:
    version = _VERSION.search(_DATE.sub("", name))
    return set(_WORD.findall(name)) - {"latest"}, float(f"{version[1]}.{version[2] or 0}") if version else 0.0
