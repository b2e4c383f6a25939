"""Where a model cannot be had at all: at another maker's upstream, or on an API that it does not support."""

from loopstop.dialects.adapting.names import CLAUDE, GPT_ALWAYS_REASONING, Models, is_among

# The providers that serve only their own models, as genai-prices names them.
_MAKERS = {
    "openai": Models(r"^(gpt-(?!oss)|o\d)"),
    "anthropic": Models(f"^{CLAUDE}"),
    "google": Models(rf"^(gemini|{CLAUDE})"),
    "deepseek": Models("^deepseek"),
    "x-ai": Models("^grok"),
}
_RESPONSES_ONLY = Models(r"^(gpt-|o\d).*(pro|codex|deep-research|cyber|daybreak|rosalind)\b|^(computer-use|codex)-")


def may_serve(provider: str, model: str) -> bool:
    """False only where that is certain. `model` may be a pattern such as "claude-*"."""
    return provider not in _MAKERS or model in _MAKERS[provider] or not is_among(model, *_MAKERS.values())


def needs_responses(model: str) -> bool:
    """Whether OpenAI refuses an agent's request for this model on Chat Completions, where tools exclude reasoning."""
    return model in _RESPONSES_ONLY or (model in _MAKERS["openai"] and is_among(model, *GPT_ALWAYS_REASONING))
