"""What one model rejects of a request that another accepts: a row for each difference, with its reason.

The rows rest on the providers' documentation and on their users' reports. Every row that fits is applied, in order.
No row gives up where data may be processed or how long it is kept, or the schema of the answer.
"""

from collections.abc import Iterable

from loopstop.dialects.adapting import history, settings
from loopstop.dialects.adapting.draft import Change, Draft
from loopstop.dialects.adapting.names import (
    CLAUDE,
    GPT,
    GPT_ALWAYS_REASONING,
    GPT_PRO,
    O_SERIES,
    OPENAI_REASONING,
    Models,
    is_among,
)
from loopstop.dialects.adapting.settings import adaptive_instead_of, drop, effort, effort_with_tools

CHAT, RESPONSES, MESSAGES = "chat", "responses", "messages"
_PENALTIES = ("frequency_penalty", "presence_penalty")
_LITE_HEADER, _BETA_HEADER = b"x-openai-internal-codex-responses-lite", b"anthropic-beta"


def _row(change: Change, *models: Models, on: str | None = None) -> tuple[Change, tuple[Models, ...], str | None]:
    """`on` is the one dialect for which the row holds."""
    return change, models, on


_NO_SYSTEM_MESSAGES = (Models(CLAUDE, before=4.8), Models("claude-sonnet", before=5.5))
_NO_FAST_MODE = (Models(CLAUDE, before=4.8), Models("claude-(haiku|sonnet|fable|mythos)"))
_DEEPSEEK_THINKING = r"deepseek-(reasoner|v[4-9]|flash|pro)"

_CLAUDE_ROWS = (
    # Only Sonnet can think just between its calls.
    _row(adaptive_instead_of("between_tools"), Models("claude-(?!sonnet)"), Models(CLAUDE, before=5.5), on=MESSAGES),
    # A budget for thinking is rejected.
    _row(adaptive_instead_of("enabled"), Models(CLAUDE, since=4.7), on=MESSAGES),
    # Most of these always think, and the others must do so at the highest efforts.
    _row(adaptive_instead_of("disabled"), Models(CLAUDE, since=5), on=MESSAGES),
    # They know neither adaptive thinking nor compaction.
    _row(settings.drop_adaptive_thinking, Models(CLAUDE, before=4.6), on=MESSAGES),
    _row(settings.drop_context_edits("compact"), Models(CLAUDE, before=4.6), on=MESSAGES),
    # Effort came with Opus 4.5, `max` with 4.6, and `xhigh` and task budgets with 4.7.
    _row(drop("output_config.effort"), Models(CLAUDE, before=4.5), Models("claude-(haiku|sonnet)", before=4.6)),
    _row(effort(max="high"), Models(CLAUDE, before=4.6)),
    _row(effort(xhigh="high"), Models(CLAUDE, before=4.7)),
    _row(drop("output_config.task_budget"), Models(CLAUDE, before=4.7)),
    # Newer models take no sampling settings, and those before them only one of these two.
    _row(drop("temperature", "top_p", "top_k"), Models(CLAUDE, since=4.7)),
    _row(settings.drop_top_p_beside_temperature, Models(CLAUDE, since=4.1)),
    # Only the newer Opus has a fast mode.
    _row(drop("speed"), *_NO_FAST_MODE),
    # Each model has its own permitted fallbacks, and a credit holds only for the request that earned it.
    _row(drop("fallbacks", "fallback_credit_token"), Models(CLAUDE), on=MESSAGES),
    # A forced call is always rejected.
    _row(settings.unforce_call, Models("claude-(opus|sonnet)", since=5.5), Models("claude-(fable|mythos)", since=5.1)),
    # Claude Code sends system messages among the others, and sets the effort in them.
    _row(history.system_messages_as_user, *_NO_SYSTEM_MESSAGES, on=MESSAGES),
    _row(history.drop_effort_of_messages, Models(CLAUDE, before=5.1), on=MESSAGES),
    # The later versions filter their results with code, which these models cannot.
    _row(
        history.tool_versions(web_search_20260209="web_search_20250305", web_fetch_20260209="web_fetch_20250910"),
        Models(CLAUDE, before=4.6),
        on=MESSAGES,
    ),
)

_OPENAI_ROWS = (
    # Reasoning models reject what steers or shows the sampling, and the older name of the output limit.
    _row(drop("temperature", "top_p", *_PENALTIES, "logit_bias", "logprobs", "top_logprobs"), *OPENAI_REASONING),
    _row(settings.drop_included("message.output_text.logprobs"), *OPENAI_REASONING, on=RESPONSES),
    _row(drop("prediction"), *OPENAI_REASONING, on=CHAT),
    _row(settings.drop_stop, *OPENAI_REASONING, on=CHAT),
    _row(settings.rename_max_tokens, *OPENAI_REASONING, on=CHAT),
    _row(settings.drop_parallel_calls, Models(O_SERIES), on=CHAT),
    # The others reject all that is about reasoning.
    _row(drop("reasoning", "reasoning_effort"), Models(GPT, before=5)),
    _row(settings.drop_included("reasoning.encrypted_content"), Models(GPT, before=5), on=RESPONSES),
    # These have one verbosity.
    _row(
        drop("verbosity", "text.verbosity"),
        Models(GPT, before=5),
        Models(O_SERIES),
        Models(rf"{GPT}.*-codex", before=5.3),
        Models(rf"{GPT}.*-chat"),
    ),
    # Each generation has its own levels of effort. The `pro` and `chat` variants take few, so they get their default.
    _row(drop("reasoning_effort", "reasoning.effort"), GPT_PRO, Models(rf"{GPT}.*-chat")),
    _row(effort(minimal="low"), Models(GPT, since=5.1), Models(O_SERIES), Models(rf"{GPT}.*-codex")),
    _row(
        effort(none="low"), Models(GPT, before=5.1), Models(O_SERIES), Models(rf"{GPT}.*-codex"), *GPT_ALWAYS_REASONING
    ),
    _row(effort(max="xhigh"), Models(GPT, before=5.6), Models(O_SERIES)),
    _row(effort(max="xhigh"), Models(GPT), on=CHAT),
    _row(effort(xhigh="high"), Models(GPT, before=5.2), Models(O_SERIES)),
    # Chat takes no effort beside tools, and from 5.6 not even the default one. Gateways that put a maker before the
    # name use Responses themselves.
    _row(effort_with_tools(None), Models(rf"^{GPT}", since=5.4, before=5.6), on=CHAT),
    _row(effort_with_tools("none"), Models(rf"^{GPT}", since=5.6), on=CHAT),
    _row(effort(none="low"), *GPT_ALWAYS_REASONING, on=CHAT),  # that leaves them only a gateway
    # Reasoning across turns came with 5.4, and modes of reasoning and explicit caching with 5.6.
    _row(drop("reasoning.context"), Models(GPT, before=5.4), Models(O_SERIES)),
    _row(drop("reasoning.mode", "prompt_cache_options"), Models(GPT, before=5.6), Models(O_SERIES)),
    _row(history.drop_cache_breakpoints, Models(GPT, before=5.6), Models(O_SERIES)),
    # Codex writes for newer models in a form that it calls Lite, with the tools and changes of effort in the input.
    _row(history.declare_tools_at_top, Models(GPT, before=5.6), Models(O_SERIES), on=RESPONSES),
    _row(history.drop_effort_updates, Models(GPT, before=6), Models(O_SERIES), GPT_PRO, on=RESPONSES),
    # Its Lite header is rejected without this setting, so a second try must keep it.
    _row(settings.keep_reasoning_context, Models(GPT, since=5.6), on=RESPONSES),
)

_OTHER_ROWS = (
    # These think by default, and reject a forced call while they do.
    _row(settings.unforce_call, Models(_DEEPSEEK_THINKING), Models(r"^qwen\d\.\d-(plus|max|flash)")),
    # DeepSeek then wants the reasoning behind every earlier call.
    _row(history.add_reasoning_content, Models(f"^{_DEEPSEEK_THINKING}"), on=CHAT),
    # Gemini wants a signature on the first call of each step, and its Pro models cannot stop thinking.
    _row(history.mark_unsigned_calls, Models(r"^(models/)?gemini", since=3), on=CHAT),
    _row(effort(none="low"), Models("gemini.*-pro"), Models("gemini", since=3)),
    # Grok's reasoning models reject these.
    _row(drop(*_PENALTIES), Models("grok", since=4)),
    _row(settings.drop_stop, Models("grok(?!.*non-reasoning)", since=4), on=CHAT),
)

# The most output that a model can be asked for, in tokens. The first row that fits decides.
_OUTPUT_LIMITS = (
    (Models("claude-opus", since=4, before=4.5), 32_000),
    (Models(CLAUDE, since=3.7, before=4.6), 64_000),
    (Models(CLAUDE, since=4.6, before=6), 128_000),
    (Models("gpt-4o"), 16_384),
    (Models(r"gpt-4\.1"), 32_768),
    (Models(O_SERIES), 100_000),
)

# The beginnings of the names of Anthropic's betas that these models lack.
_BETAS = (
    ((Models("claude-(opus|haiku)", before=4.6),), (b"context-1m-",)),
    (_NO_SYSTEM_MESSAGES, (b"mid-conversation-", b"inline-tools-")),
    ((Models(CLAUDE, before=5.1),), (b"per-turn-control-", b"mid-conversation-output-config-")),
    (_NO_FAST_MODE, (b"fast-mode-",)),
)
# Any other model is rejected with Codex's Lite header.
_TAKE_LITE_HEADER = (Models(rf"{GPT}(?!.*-pro\b)", since=5.6), Models("gpt-daybreak|codex-auto-review"))


def adapt(draft: Draft, dialect: str, model: str) -> Draft:
    for change, models, on in (*_CLAUDE_ROWS, *_OPENAI_ROWS, *_OTHER_ROWS):
        if on in (None, dialect) and is_among(model, *models):
            change(draft)
    if type(betas := draft.get("anthropic_beta")) is list:  # the clouds take them in the body
        lacking = tuple(name.decode() for name in _lacking_betas(model))
        draft.set("anthropic_beta", [beta for beta in betas if not str(beta).startswith(lacking)] or None)
    return draft


def _lacking_betas(model: str) -> tuple[bytes, ...]:
    return tuple(name for models, names in _BETAS if is_among(model, *models) for name in names)


def output_limit_of(model: str) -> int | None:
    return next((limit for models, limit in _OUTPUT_LIMITS if model in models), None)


def adapted_headers(headers: Iterable[tuple[bytes, bytes]], model: str) -> list[tuple[bytes, bytes]]:
    """Their names are in lower case."""
    lacking, adapted = _lacking_betas(model), []
    for name, value in headers:
        if name == _BETA_HEADER:
            if betas := [beta for beta in value.split(b",") if not beta.strip().startswith(lacking)]:
                adapted.append((name, b",".join(betas).strip()))
        elif name != _LITE_HEADER or is_among(model, *_TAKE_LITE_HEADER):
            adapted.append((name, value))
    return adapted
