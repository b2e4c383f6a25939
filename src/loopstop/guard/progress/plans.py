"""What a call, or an action written as text, sets out to do."""

import re
from functools import reduce
from itertools import islice
from operator import xor
from zlib import crc32

from msgspec import Struct

from loopstop.guard.history.fingerprints import (
    arguments_of,
    circuit_of,
    command_of,
    digest,
    encoded,
    fingerprint_of,
    values_in,
)
from loopstop.guard.history.steps import Call
from loopstop.guard.progress.words import codes_and_pairs_of, without_figures, words_of

REACH = 1_500  # characters of the arguments whose words are compared
MAX_VALUES = 96
MAX_PHRASE = 300  # characters
MAX_REMARKS = 4
FEW_PAIRS = 4  # new pairs of words: changing two words of a call makes this many

# Arguments that say how or why, and not what. A call that differs only in these repeats the earlier one.
_COMMENTARY = re.compile(r"timeout\w*|yield_time_ms|explanation|justification|reasoning|thoughts?", re.IGNORECASE)
_COMMAND_COMMENTARY = re.compile(f"{_COMMENTARY.pattern}|(?-i:description)", re.IGNORECASE)
_PHRASE = re.compile(r"""[^\n/\\=<>{}|;&$*_]+""")


class Plan(Struct, frozen=True, kw_only=True):
    tool: str
    fingerprint: int
    circuit: int
    intent: int  # the fingerprint, without commentary
    shape: int  # the same for calls that differ only in figures and ids
    stems: set[int]  # digests of it, and of it without each argument that could be a remark
    is_phrase: bool
    text: str  # the start of its arguments' values
    words: list[bytes]
    codes: set[int]
    pairs: set[int]


def plan_of(call: Call) -> Plan:
    given = arguments_of(call)
    fingerprint = call.fingerprint or fingerprint_of(call.tool, given)
    command, arguments = command_of(given), given
    if commentary := {*filter((_COMMAND_COMMENTARY if command else _COMMENTARY).fullmatch, given)}:
        arguments = {name: value for name, value in given.items() if name not in commentary} or given
    intent = fingerprint if len(arguments) == len(given) else fingerprint_of(call.tool, arguments)
    values = list(islice(values_in(arguments), MAX_VALUES + 1))
    whole = " ".join(texts := list(map(str, values)))
    words = words_of(text := whole[:REACH])
    codes, pairs = codes_and_pairs_of(call.tool.encode(errors="replace"), words)
    is_partial = call.fingerprint or len(whole) > REACH or len(values) > MAX_VALUES
    if is_partial:  # what cannot be compared word by word counts as new, if it differs at all
        rest = intent if call.fingerprint or len(values) > MAX_VALUES else digest(*map(_overflow, values))
        pairs.update(digest(f"{rest} {seed}") % 2**16 for seed in range(FEW_PAIRS + 1))
    plain = [] if is_partial else without_figures(words)
    strings = [value for value in values if isinstance(value, str)]
    return Plan(
        tool=call.tool,
        fingerprint=fingerprint,
        circuit=circuit_of(call.tool, given),
        intent=intent,
        shape=intent if is_partial else digest(call.tool) ^ crc32(b" ".join(plain)),
        stems=_stems(call.tool, texts, strings),
        is_phrase=len(strings) == 1 and not command and _is_phrase(strings[0]) and len(plain) > 1,
        text=text,
        words=words,
        codes=codes,
        pairs=pairs,
    )


def _stems(tool: str, texts: list[str], strings: list[str]) -> set[int]:
    whole = reduce(xor, map(crc32, map(encoded, texts)), crc32(encoded(tool)))
    if len(strings) < 2:
        return {whole}
    return {whole, *[whole ^ crc32(encoded(text)) for text in islice(filter(_is_phrase, strings), MAX_REMARKS)]}


def _overflow(value: object) -> str:
    return value if isinstance(value, str) and len(value) > MAX_PHRASE else ""


def _is_phrase(text: str) -> bool:
    return len(text) <= MAX_PHRASE and (" " in text or not text.isascii()) and _PHRASE.fullmatch(text) is not None
