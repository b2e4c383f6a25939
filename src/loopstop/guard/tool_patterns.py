"""The names of the entries under `tools`, such as "bash", "bash(kubectl wait *)" or "bash #3f2a9c1e #77b0".

Each # is a fingerprint that a call must have. The store keeps no text, so that is how the setting for a wrong stop
names its calls.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from loopstop.guard.history.steps import Call
from loopstop.guard.progress.plans import plan_of

_FINGERPRINTS = re.compile(r"(?: #[0-9a-f]{4,8})+\Z")


class ToolPattern(Struct, frozen=True):
    name: str
    argument: str | None
    fingerprints: frozenset[str]

    @property
    def is_whole_tool(self) -> bool:
        return self.argument is None and not self.fingerprints


@lru_cache(maxsize=1024)
def split_pattern(pattern: str) -> ToolPattern:
    start = _FINGERPRINTS.sub("", pattern)
    fingerprints = frozenset(pattern[len(start) :].split())
    name, opened, rest = start.partition("(")
    if opened and rest.endswith(")"):
        return ToolPattern(name.strip(), rest[:-1], fingerprints)
    return ToolPattern(start, None, fingerprints)


def as_fingerprints(digests: Iterable[int] = (), word_codes: Iterable[int] = ()) -> frozenset[str]:
    return frozenset([*(f"#{each % 2**32:08x}" for each in digests), *(f"#{each:04x}" for each in word_codes)])


def fingerprints_of(call: Call) -> frozenset[str]:
    """One for its program or host, a few for all of it, and one for each word."""
    plan = plan_of(call)
    return as_fingerprints((plan.circuit, plan.fingerprint, plan.intent, plan.shape), plan.codes)
