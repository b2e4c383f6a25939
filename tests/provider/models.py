"""What single models reject, as their makers document it. `provider.rule = rules_of_models` enforces that."""

from tests.provider.script import require

LITE = "x-openai-internal-codex-responses-lite"


def _opus_4_5(asked):
    body = asked.json
    require(all(each["role"] != "system" for each in body["messages"]), "role 'system' is not supported on this model")
    thinking = body.get("thinking", {}).get("type")
    require(thinking != "adaptive", "adaptive thinking is not supported on this model")
    edits = [edit["type"] for edit in body.get("context_management", {}).get("edits", [])]
    require(thinking or "clear_thinking_20251015" not in edits, "clear_thinking requires thinking to be enabled")
    require(body.get("output_config", {}).get("effort") not in ("xhigh", "max"), "this effort is not supported")
    require(body["max_tokens"] <= 64_000, f"max_tokens: {body['max_tokens']} > 64000")
    require("context-1m" not in asked.headers.get("anthropic-beta", ""), "the long context beta is not available")
    require("speed" not in body, "this model does not support the speed parameter")


def _latest_claude(asked):
    body = asked.json
    require(body.get("tool_choice", {}).get("type") not in ("any", "tool"), "tool_choice is not supported")
    require(body.get("thinking", {"type": "adaptive"})["type"] == "adaptive", "this thinking type is not supported")
    require(not body.keys() & {"temperature", "top_p", "top_k"}, "sampling is not supported")


def _reasoning_gpt(asked):
    body = asked.json
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    require(not body.keys() & {"max_tokens", "stop", "temperature", "top_p"}, "unsupported parameter")
    require(effort != "minimal", "unsupported effort")


def _gpt_5_5(asked):
    _reasoning_gpt(asked)
    body = asked.json
    require(LITE not in asked.headers, "This model is not supported when using the Lite header.")
    require(not (body.get("tools") and body.get("reasoning_effort")), "tools with reasoning_effort are not supported")
    kinds = {item.get("type") for item in body.get("input", [])}
    require(not kinds & {"configuration_update", "additional_tools"}, "this item type is not supported")


def _gpt_6_sol(asked):
    _reasoning_gpt(asked)
    body = asked.json
    if asked.dialect == "chat" and body.get("tools"):
        require(body.get("reasoning_effort") == "none", "tools with reasoning_effort are not supported")
    if LITE in asked.headers:
        require(body.get("reasoning", {}).get("context") == "all_turns", "Lite requires reasoning.context")


_RULES = {
    "claude-opus-4-5": _opus_4_5,
    "claude-opus-5-5": _latest_claude,
    "claude-fable-5-2": _latest_claude,
    "gpt-5.5": _gpt_5_5,
    "gpt-6-sol": _gpt_6_sol,
}


def rules_of_models(asked):
    if rule := _RULES.get(asked.model):
        rule(asked)
