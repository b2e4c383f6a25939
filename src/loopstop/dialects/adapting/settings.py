"""Changes to a request's settings. One that gives up a demand on the answer notes it, so that the proxy checks it."""

from loopstop.dialects.adapting.draft import Change, Draft
from loopstop.dialects.base import Choice, choice_of
from loopstop.dialects.codec import mapping, mappings, string


def drop(*paths: str) -> Change:
    def change(draft: Draft) -> None:
        for path in paths:
            draft.set(path, None)

    return change


def effort(**instead: str) -> Change:
    """`effort(max="high")` asks for a high effort where the client asked for the most."""

    def change(draft: Draft) -> None:
        for path in ("reasoning_effort", "reasoning.effort", "output_config.effort"):
            if level := instead.get(string(draft.get(path))):
                draft.set(path, level)

    return change


def effort_with_tools(level: str | None) -> Change:
    def change(draft: Draft) -> None:
        if draft.get("tools") or draft.get("functions"):
            draft.set("reasoning_effort", level)

    return change


def adaptive_instead_of(kind: str) -> Change:
    def change(draft: Draft) -> None:
        if draft.get("thinking.type") == kind:
            draft.set("thinking.type", "adaptive")
            draft.set("thinking.budget_tokens", None)

    return change


def drop_adaptive_thinking(draft: Draft) -> None:
    """A budget would not help, since thinking cannot be turned on between a call and its answer."""
    if draft.get("thinking.type") == "adaptive":
        draft.set("thinking", None)
        drop_context_edits("clear_thinking")(draft)  # they are rejected without thinking


def drop_context_edits(prefix: str) -> Change:
    def change(draft: Draft) -> None:
        edits = list(mappings(draft.get("context_management.edits")))
        if (kept := [edit for edit in edits if not string(edit.get("type")).startswith(prefix)]) != edits:
            draft.set("context_management.edits", kept or None)

    return change


def drop_included(name: str) -> Change:
    def change(draft: Draft) -> None:
        if type(included := draft.get("include")) is list:
            draft.set("include", [each for each in included if each != name])

    return change


def drop_top_p_beside_temperature(draft: Draft) -> None:
    if draft.get("temperature") is not None:
        draft.set("top_p", None)


def rename_max_tokens(draft: Draft) -> None:
    draft.set("max_completion_tokens", draft.get("max_completion_tokens") or draft.get("max_tokens"))
    draft.set("max_tokens", None)


def keep_reasoning_context(draft: Draft) -> None:
    draft.set("reasoning.context", draft.as_written("reasoning.context"))


def unforce_call(draft: Draft) -> None:
    choice = draft.get("tool_choice")
    if choice_of(choice) is not Choice.REQUIRED:
        return
    fields = mapping(choice)
    # A choice names one tool or lists those that are allowed. Chat nests both one level deeper.
    named = mappings(mapping(fields.get("allowed_tools") or fields).get("tools")) or [fields]
    names = {string(mapping(tool.get("function") or tool.get("custom") or tool).get("name")) for tool in named} - {""}
    if fields.get("type") in ("any", "tool"):  # Messages, whose choice can also forbid parallel calls
        draft.set("tool_choice.type", "auto")
        draft.set("tool_choice.name", None)
    else:
        draft.set("tool_choice", "auto")
    draft.demands.append(lambda answer: bool(answer.calls))
    if names:
        draft.demands.append(lambda answer: all(call.tool in names for call in answer.calls))


def drop_stop(draft: Draft) -> None:
    stop = draft.get("stop")
    draft.stop += filter(string, stop if type(stop) is list else [stop])
    draft.set("stop", None)


def drop_parallel_calls(draft: Draft) -> None:
    if draft.get("parallel_tool_calls") is False:
        draft.demands.append(lambda answer: len(answer.calls) <= 1)
    draft.set("parallel_tool_calls", None)
