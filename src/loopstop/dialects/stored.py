"""Reads references to what the provider stores: the ids in a request, and detours."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.base import UnreadableError
from loopstop.dialects.codec import ABSENT, elements_of, mapping, mappings, read, string, value_of
from loopstop.dialects.ids import is_made_up
from loopstop.guard.history.fingerprints import digest


class Reference(Struct, frozen=True):
    """The id of something that the provider stores."""

    id: str
    # A conversation, a container or an item can be made outside the proxy, so the first key to name it owns it.
    claimable: bool = False


class Route(Struct, frozen=True):
    """One form of a `Detour`, decoded."""

    previous: str = ""  # the last answer that the provider holds
    missed: list[Raw] = []  # what it lacks of the history since then


class _Body(Struct):
    previous_response_id: Any = None
    conversation: Any = None
    thread: Any = None
    container: Any = None
    input: Raw = ABSENT
    tools: Raw = ABSENT


class _InputItem(Struct):
    id: Any = None
    type: Any = None
    container_id: Any = None
    # An item with one of these brings its own content. Without any, the provider fills it in.
    role: Any = None
    call_id: Any = None
    encrypted_content: Raw = ABSENT


_BODY, _ITEM, _ROUTE = Decoder(_Body), Decoder(_InputItem), Decoder(Route)


def references_in(body: bytes) -> list[Reference]:
    """Raises `UnreadableError` unless the body is a JSON object."""
    fields = read(_BODY, body)
    if fields is None:
        raise UnreadableError("the body is not a JSON object")
    answers = (fields.previous_response_id, mapping(fields.thread).get("previous_message_id"))
    found = [Reference(string(id_)) for id_ in answers] + [Reference(id_of(each), True) for each in _claimable(fields)]
    return [reference for reference in found if reference.id and not is_made_up(reference.id)]


def summary_handle(summary: str) -> str:
    """What a provider's own summary of a history is known by. Clients drop its id."""
    return f"compaction {digest(summary)}"


def route_of(detour: bytes) -> Route | None:
    return read(_ROUTE, detour) if detour else None


def id_of(value: Any) -> str:
    """The id of something that is given as its id or as an object."""
    return string(mapping(value).get("id") or value)


def _claimable(fields: _Body) -> Iterator[Any]:
    yield from (fields.conversation, fields.container)
    if b"container" in bytes(fields.tools):
        for tool in mappings(value_of(fields.tools)):
            yield from (tool.get("container"), mapping(tool.get("environment")).get("container_id"))
    for item in filter(None, (read(_ITEM, raw) for raw in elements_of(fields.input))):
        yield item.container_id
        has_content = item.role or item.call_id or len(item.encrypted_content) > len(ABSENT)
        if item.type == "item_reference" or not has_content:
            yield item.id
