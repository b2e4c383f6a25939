"""Reads a call, or an action written as text, into the digests by which it is compared with other calls."""

import re
from binascii import crc_hqx
from functools import reduce
from itertools import islice, repeat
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
from loopstop.guard.progress.words import SHORT, without_figures, words_of

MAX_TEXT = 1_500  # characters of the arguments whose words are compared; it bounds what is stored of a call
MAX_VALUES = 96  # values of the arguments that are read; it bounds the time that a call takes
# A call with no more new pairs of words than this is a variant; changing two words makes four.
# At 2, fewer of the recorded runaways were caught.
FEW_PAIRS = 4

# Arguments that say how or why a call is made. A call that differs from an earlier one only in these repeats it.
_COMMENTARY = re.compile(r"timeout\w*|yield_time_ms|explanation|justification|reasoning|thoughts?", re.IGNORECASE)
_COMMAND_COMMENTARY = re.compile(f"{_COMMENTARY.pattern}|(?-i:description)", re.IGNORECASE)
_PHRASE = re.compile(r"""[^\n/\\=<>{}|;&$*_]+""")


class Plan(Struct, frozen=True, kw_only=True):
    tool: str
    fingerprint: int  # the same for identical calls
    circuit: int  # see `fingerprints.circuit`
    intent: int  # the same for calls that differ only in commentary
    shape: int  # the same for calls that differ only in figures
    stems: set[int]  # two calls share one of these if they differ only in one phrase, such as a remark
    is_phrase: bool  # its only text is a few plain words, as in a search
    text: str  # the start of its arguments' values
    words: list[bytes]  # those of `text`
    codes: set[int]  # one for each word
    pairs: set[int]  # a code for each pair of adjacent words


def plan_of(call: Call) -> Plan:
    given = arguments_of(call)
    fingerprint = call.fingerprint or fingerprint_of(call.tool, given)
    command, arguments = command_of(given), given
    if commentary := {*filter((_COMMAND_COMMENTARY if command else _COMMENTARY).fullmatch, given)}:
        arguments = {name: value for name, value in given.items() if name not in commentary} or given
    intent = fingerprint if len(arguments) == len(given) else fingerprint_of(call.tool, arguments)
    values = list(islice(values_in(arguments), MAX_VALUES + 1))
    whole = " ".join(texts := list(map(str, values)))
    words = words_of(text := whole[:MAX_TEXT])
    tool = encoded(call.tool)
    start, codes = crc_hqx(tool, 0), list(map(crc_hqx, words, repeat(0)))
    pairs = {start, *map(crc_hqx, words, [start, *codes])}
    is_partial = call.fingerprint or len(whole) > MAX_TEXT or len(values) > MAX_VALUES
    if is_partial:
        # A change in the part that was not read must not pass for a variant, so that part adds pairs of its own.
        long = [each for each in texts if len(each) > SHORT]
        unread = intent if call.fingerprint or len(values) > MAX_VALUES else digest(*long)
        pairs.update(digest(f"{unread} {seed}") % 2**16 for seed in range(FEW_PAIRS + 1))
    plain = [] if is_partial else without_figures(words)
    strings = [value for value in values if isinstance(value, str)]
    # A stem is the XOR of the values' digests, so a second XOR takes one value out of it.
    stem = reduce(xor, map(crc32, map(encoded, texts)), crc32(tool))
    without_phrase = [stem ^ crc32(encoded(each)) for each in strings if _is_phrase(each)] if len(strings) > 1 else []
    return Plan(
        tool=call.tool,
        fingerprint=fingerprint,
        circuit=circuit_of(call.tool, given),
        intent=intent,
        shape=intent if is_partial else digest(tool) ^ crc32(b" ".join(plain)),
        stems={stem, *without_phrase},
        is_phrase=len(strings) == 1 and not command and len(plain) > 1 and _is_phrase(strings[0]),
        text=text,
        words=words,
        codes=set(codes),
        pairs=pairs,
    )


def _is_phrase(text: str) -> bool:
    return len(text) <= SHORT and (" " in text or not text.isascii()) and _PHRASE.fullmatch(text) is not None
