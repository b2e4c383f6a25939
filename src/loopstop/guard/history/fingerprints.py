"""Digests that identify a call, and what it is aimed at, without keeping its text."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from xxhash import xxh3_64_intdigest

from loopstop.guard.history.steps import Call

COMMAND_KEYS = ("command", "cmd")
ADDRESS_KEYS = ("url", "uri", "endpoint")
COMMAND_HEAD = 400  # characters of a command in which its program and host are sought

_HOST = re.compile(r"https?://(?:[^\s/@]{1,200}@)?([^\s/?#'\"]{1,255})")
# What may stand before the program: a change of folder, variables, and wrappers.
_PROGRAM = re.compile(
    r"\s*+(?:(?:cd|source|export) [^;&\n]*+[;&\s]++|\w++=\S*+\s++|(?:sudo|env|time|nohup)\s++"
    r"|(?:timeout|sleep) \S++[;&\s]++|\S*sh -l?c ['\"]?)*+([^\s;&|]*)"
)
_SURROGATES = "surrogatepass"  # a text may be cut inside an emoji
_NESTED = frozenset((dict, list))
_canonical = msgspec.json.Encoder(order="sorted").encode


def encoded(text: str) -> bytes:
    return text.encode("utf-8", _SURROGATES)


def digest(*parts: str | bytes) -> int:
    """A signed 64-bit hash that is the same in every process."""
    value = 0
    for part in parts:
        value = xxh3_64_intdigest(part.encode("utf-8", _SURROGATES) if isinstance(part, str) else part, value + 1)
    return value - (1 << 63)


def arguments_of(call: Call) -> dict[str, object]:
    """The call's arguments by name. Free text and broken JSON stand whole under the name ""."""
    text = call.arguments.strip()
    try:
        parsed = msgspec.json.decode(text or "{}")
    except (ValueError, RecursionError):
        return {"": text}
    return parsed if isinstance(parsed, dict) else {"": text}


def values_in(arguments: dict[str, object]) -> Iterable[object]:
    """Each single value, however deep it lies."""
    return arguments.values() if _NESTED.isdisjoint(map(type, arguments.values())) else _nested_values(arguments)


def _nested_values(arguments: dict[str, object]) -> Iterator[object]:
    pending: list[object] = [arguments]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += reversed(value.values() if isinstance(value, dict) else value)
        else:
            yield value


def strings_in(arguments: dict[str, object]) -> list[str]:
    return [value for value in values_in(arguments) if isinstance(value, str)]


def fingerprint_of(tool: str, arguments: dict[str, object]) -> int:
    try:
        return digest("call", tool, _canonical(arguments))
    except (ValueError, RecursionError):  # a lone surrogate in free text, or nesting at the very limit
        return digest("call", tool, str(arguments.get("")))


def fingerprint(call: Call) -> int:
    """The same for two calls that differ only in id, spacing or the order of their arguments."""
    return call.fingerprint or fingerprint_of(call.tool, arguments_of(call))


def without_text(calls: Iterable[Call]) -> tuple[Call, ...]:
    """The calls as the store may keep them."""
    return tuple(Call(call.id, call.tool, "", fingerprint(call)) for call in calls)


def tool_key(tool: str) -> int:
    return digest("tool", tool)


def command_of(arguments: dict[str, object]) -> str:
    """The start of the command line that a shell-like tool was given, or ""."""
    for key in filter(arguments.__contains__, COMMAND_KEYS):
        command = arguments[key]
        if isinstance(command, list):
            command = " ".join(word for word in command[:16] if isinstance(word, str))
        if isinstance(command, str):
            return command[:COMMAND_HEAD]
    return ""


def program_of(command: str) -> str:
    found = _PROGRAM.match(command)
    return found[1].rpartition("/")[2] if found else ""


def circuit_of(tool: str, arguments: dict[str, object]) -> int:
    command = command_of(arguments)
    for address in filter(None, (*map(arguments.get, ADDRESS_KEYS), command)):
        if isinstance(address, str) and "://" in address and (host := _HOST.search(address, 0, COMMAND_HEAD)):
            return digest("host", tool, host[1].lower())
    return digest("program", tool, program_of(command)) if command else tool_key(tool)


def circuit(call: Call) -> int:
    """What a breaker guards: the tool, or for a general one (shell, fetch) the host or program."""
    return circuit_of(call.tool, arguments_of(call))


def call_keys(call: Call) -> frozenset[int]:
    """A call is futile if a verdict holds any of these: the call itself, its circuit or its whole tool."""
    return frozenset((fingerprint(call), circuit(call), tool_key(call.tool)))
