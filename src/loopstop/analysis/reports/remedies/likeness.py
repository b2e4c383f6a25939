"""Entries under `tools` that cover given calls, and as few others as can be. They are made of stored digests alone."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from loopstop.guard.history.fingerprints import tool_key
from loopstop.guard.progress.assessments import CallAssessment, Trace
from loopstop.guard.progress.words import codes_of, unpacked
from loopstop.guard.tool_patterns import as_fingerprints, split_pattern

MAX_NAME = 200  # characters of a tool's name that are spelled out
MIN_BATCH = 3  # different calls from which it shows what stays the same in a batch
MIN_PART = 0.25  # if this share of a batch has a word that the rest lack, it is a batch of its own

_SCHEMES = as_fingerprints(word_codes=codes_of([b"http", b"https"]))


class MadeCall(Struct, frozen=True):
    step: int
    call: CallAssessment | None  # None for an action written as text
    trace: Trace

    @property
    def circuit(self) -> frozenset[str]:
        return _circuit(self.call) if self.call else frozenset()

    @property
    def shape(self) -> frozenset[str]:
        """The fingerprints that it shares only with calls that differ in figures."""
        return self.circuit | as_fingerprints([self.trace.shape or self.trace.intent])

    @property
    def fingerprints(self) -> frozenset[str]:
        return self.shape | as_fingerprints(word_codes=unpacked(self.trace.words))


def entries_for(repeated: Sequence[MadeCall], single: Sequence[MadeCall]) -> dict[str, list[MadeCall]]:
    """Each entry with its calls. A repeated call has its own, and those made once share one if they form a batch."""
    groups = [(made.shape, [made]) for made in repeated]
    circuits = Counter(made.circuit for made in single)
    candidates = defaultdict(list)
    for made in single:
        circuit = made.circuit if circuits[made.circuit] >= MIN_BATCH else None
        candidates[_entry(made.call, frozenset()), circuit].append(made)
    for calls in candidates.values():
        batches = sorted(_batches(calls), key=lambda batch: len(batch[0]))
        # A call falls under one entry only, so a batch that a wider one covers joins that one.
        groups += [(next(wider for wider, _ in batches if wider <= own), members) for own, members in batches]
    entries: dict[str, list[MadeCall]] = defaultdict(list)
    for fingerprints, members in groups:
        entries[_entry(members[0].call, fingerprints)] += members
    return entries


def breaker_entry(call: CallAssessment) -> str:
    """The entry for the calls that share this call's breaker."""
    return _entry(call, _circuit(call))


def _batches(calls: Sequence[MadeCall]) -> Iterator[tuple[frozenset[str], list[MadeCall]]]:
    """The calls in groups, each with the fingerprints that its calls have in common."""
    pending = [[(made.fingerprints, made) for made in calls]]
    while pending:
        group = pending.pop()
        common, members = frozenset.intersection(*(own for own, _ in group)), [made for _, made in group]
        counts = Counter(each for own, _ in group for each in own - common)
        count, frequent = max(((count, each) for each, count in counts.items()), default=(0, ""))
        if members[0].shape <= common:
            yield members[0].shape, members
        elif count >= max(MIN_BATCH, MIN_PART * len(group)):
            pending += [[pair for pair in group if (frequent in pair[0]) is has] for has in (True, False)]
        elif len(group) >= MIN_BATCH and _is_batch(common, members[0]):
            yield common, members
        else:
            yield from ((made.shape, [made]) for made in members)


def _is_batch(common: frozenset[str], example: MadeCall) -> bool:
    """Commands must share their program, or all go to hosts: `cd app &&` does not make them alike."""
    if example.call is None:
        return bool(common)
    return example.circuit <= common or not _SCHEMES.isdisjoint(common)


def _circuit(call: CallAssessment) -> frozenset[str]:
    """The fingerprint of its program or host, if it has one."""
    return as_fingerprints({call.circuit} - {tool_key(call.tool)})


def _entry(call: CallAssessment | None, fingerprints: frozenset[str]) -> str:
    """It keeps the pattern for an argument that the call matched, and so inherits that entry's settings."""
    name = "*"  # the store does not have the name of an action written as text
    if call:
        rule = split_pattern(call.rule)
        if rule.fingerprints:
            return call.rule
        name = re.sub(r"[()#\s]", "?", glob.escape(call.tool[:MAX_NAME])) + "*" * (len(call.tool) > MAX_NAME)
        name += "" if rule.argument is None else f"({rule.argument})"
    return " ".join([name or "*", *sorted(fingerprints)])
