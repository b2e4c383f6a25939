"""What in a request is tied to one model, and has to go if another model rejects it."""

import re

from loopstop.dialects.codec import ABSENT, Json, mapping, value_of

MIN_LIMIT = 1024  # tokens; no model has a lower limit on its output

_TUNING = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias logprobs
    top_logprobs seed prediction verbosity reasoning reasoning_effort thinking enable_thinking thinking_budget
    context_management prompt_cache_retention"""
_NESTED_TUNING = {"text": "verbosity", "output_config": "effort"}
_NUMBER = re.compile(rb"(?<![\w.-])\d{4,7}(?![\w-])")


def untuned(fields: Json) -> Json:
    """The changes that take the tuning out of a request with these fields."""
    changes: Json = {name: None for name in _TUNING.split() if name in fields}
    for name, inner in _NESTED_TUNING.items():
        if inner in (settings := mapping(value_of(fields.get(name, ABSENT)))):
            changes[name] = {key: value for key, value in settings.items() if key != inner} or None
    return changes


def output_limit_in(error: bytes, asked: int | None) -> int | None:
    """The model's own limit, if this error is about ours. Providers name it, as in "128000 > 64000"."""
    if asked is None or not re.search(rb"max_\w*tokens", error):
        return None
    return max((number for number in map(int, _NUMBER.findall(error)) if MIN_LIMIT <= number < asked), default=None)
