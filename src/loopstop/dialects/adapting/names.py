"""Picks out models by their family and version, however a host spells their names."""

import re
from math import inf

from msgspec import Struct

from loopstop.dialects.quirks import MAX_NAME

_VERSION = re.compile(r"(\d)(?:[.-](\d)(?!\d))?")  # as in "5.1" or "5-1"; a date after it is no minor version

CLAUDE = r"claude"
GPT = r"gpt-\d"
O_SERIES = r"(^|/)o\d\b"


class Models(Struct, frozen=True):
    pattern: str
    since: float = 0.0
    before: float = inf

    def __contains__(self, name: str) -> bool:
        """A name without a version is in no range of versions."""
        name = name[:MAX_NAME].lower()
        if not (found := re.search(self.pattern, name)):
            return False
        if not (version := _VERSION.search(name, found.start())):
            return (self.since, self.before) == (0.0, inf)
        return self.since <= float(f"{version[1]}.{version[2] or 0}") < self.before


def is_among(name: str, *groups: Models) -> bool:
    return any(name in group for group in groups)


OPENAI_REASONING = (Models(GPT, since=5), Models(O_SERIES))
GPT_PRO = Models(rf"{GPT}.*-pro\b")
GPT_ALWAYS_REASONING = (Models(rf"{GPT}.*-astra"), Models(rf"{GPT}.*-sol", since=6.1))
