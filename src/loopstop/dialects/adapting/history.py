"""Changes to a request's history and tools. Applied to a longer history, each must give the same messages before."""

from typing import Any

from loopstop.dialects.adapting.draft import Change, Draft
from loopstop.dialects.codec import Json, mapping, mappings, string, without
from loopstop.dialects.content import NO_REASONING, text_part

_DEFAULT_NAMESPACE = "functions"  # Codex's name for the tools that have none
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def system_messages_as_user(draft: Draft) -> None:
    """Their text joins the user's turn before them, and the tools that they add or remove change the list of tools."""
    messages: list[Json] = []
    for index, message in enumerate(mappings(draft.get("messages"))):
        if message.get("role") != "system":
            messages.append(message)
            continue
        draft.mark_changed(index)
        blocks = _blocks(message.get("content"))
        for block in blocks:
            if block.get("type") in ("tool_addition", "tool_removal"):
                _change_tools(draft, block)
        if texts := [block for block in blocks if block.get("type") == "text"]:
            before = messages.pop() if messages and messages[-1].get("role") == "user" else {"role": "user"}
            messages.append(before | {"content": [*_blocks(before.get("content")), *texts]})
    if messages:
        draft.set("messages", messages)


def _blocks(content: Any) -> list[Json]:
    return [text_part(content)] if string(content) else list(mappings(content))


def _change_tools(draft: Draft, block: Json) -> None:
    reference, tools = mapping(block.get("tool")), list(mappings(draft.get("tools")))
    definition = mapping(reference.get("definition"))
    if not (name := (definition or reference).get("name")) or "mcp" in string(reference.get("type")):
        return
    declared = [*mappings(draft.as_written("tools")), *tools]
    definition = definition or next((tool for tool in declared if tool.get("name") == name), {})
    added = [without(definition, "defer_loading")] if definition and block["type"] == "tool_addition" else []
    draft.set("tools", [*(tool for tool in tools if tool.get("name") != name), *added] or None)
    draft.mark_changed(0)


def drop_effort_of_messages(draft: Draft) -> None:
    def edited(message: Json) -> list[Json]:
        if "output_config" not in message:
            return [message]
        return [without(message, "output_config")] if message.get("content") else []

    draft.mark_changed(draft.edit("messages", edited))


def tool_versions(**instead: str) -> Change:
    """For tools that the provider runs, so the client does not notice which version it was."""

    def edited(tool: Json) -> list[Json]:
        older = instead.get(string(tool.get("type")))
        return [tool | {"type": older} if older else tool]

    def change(draft: Draft) -> None:
        if draft.edit("tools", edited) is not None:
            draft.mark_changed(0)

    return change


def declare_tools_at_top(draft: Draft) -> None:
    """Not in a stored response, whose successor expects the provider to hold the tools."""
    declared = list(mappings(draft.get("tools")))

    def edited(item: Json) -> list[Json]:
        if item.get("type") == "additional_tools":
            declared.extend(mappings(item.get("tools")))
            return []
        return [without(item, "namespace") if item.get("namespace") == _DEFAULT_NAMESPACE else item]

    if draft.get("store") is False and draft.edit("input", edited) is not None:
        tools: list[Json] = []
        for tool in _latest(declared):
            is_default = (tool.get("type"), tool.get("name")) == ("namespace", _DEFAULT_NAMESPACE)
            tools += mappings(tool.get("tools")) if is_default else [tool]
        draft.set("tools", _latest(tools))


def _latest(tools: list[Json]) -> list[Json]:
    """Each tool once, as it was last declared. A namespace has the members of all its declarations."""
    by_name: dict[str, Json] = {}
    for tool in tools:
        name = string(tool.get("name") or tool.get("server_label") or tool.get("type"))
        members = [*mappings(by_name.get(name, {}).get("tools")), *mappings(tool.get("tools"))]
        by_name[name] = tool | {"tools": _latest(members)} if tool.get("type") == "namespace" else tool
    return list(by_name.values())


def drop_effort_updates(draft: Draft) -> None:
    """An update of the tools or of the answer's format stays, since the client relies on it."""

    def edited(item: Json) -> list[Json]:
        is_needed = item.get("type") != "configuration_update" or item.get("tools") or item.get("text")
        return [item] if is_needed else []

    draft.edit("input", edited)


def drop_cache_breakpoints(draft: Draft) -> None:
    def edited(entry: Json) -> list[Json]:
        parts = {
            name: [without(part, "prompt_cache_breakpoint") for part in mappings(entry[name])]
            for name in ("content", "output")
            if any("prompt_cache_breakpoint" in part for part in mappings(entry.get(name)))
        }
        return [entry | parts]

    draft.edit("messages", edited)
    draft.edit("input", edited)


def add_reasoning_content(draft: Draft) -> None:
    def edited(message: Json) -> list[Json]:
        is_missing = message.get("tool_calls") and message.get("reasoning_content") is None
        return [message | {"reasoning_content": NO_REASONING} if is_missing else message]

    draft.edit("messages", edited)


def mark_unsigned_calls(draft: Draft) -> None:
    def edited(message: Json) -> list[Json]:
        calls = list(mappings(message.get("tool_calls")))
        if not calls or calls[0].get("extra_content"):
            return [message]
        return [message | {"tool_calls": [calls[0] | {"extra_content": _UNSIGNED}, *calls[1:]]}]

    draft.edit("messages", edited)
