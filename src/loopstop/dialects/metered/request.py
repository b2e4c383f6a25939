"""What a request that is not guarded says of its cost."""

import re
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from loopstop.dialects.base import Envelope
from loopstop.dialects.codec import count, mapping, read, string
from loopstop.dialects.content import PAGE, inline_excess
from loopstop.dialects.metered.paths import PathKind, model_in
from loopstop.dialects.usage import service_in
from loopstop.guard.spending.spend import Service, tokens_in

# What OpenAI publishes for an image of 1024 by 1536 pixels. Any other quality is taken as high.
IMAGE_TOKENS = {"low": 408, "medium": 1584, "high": 6240}
# At gpt-4o-transcribe's price for text input, this comes to the $0.006 a minute that OpenAI estimates for it.
AUDIO_TOKENS_PER_SECOND = 40
AUDIO_BYTES_PER_SECOND = 16_000  # 128 kbit/s

_FORM_FIELD = re.compile(rb'; ?name="?(model|n|quality|user)"?\r\n(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]{1,200})\r\n')


class _Fields(Envelope):
    prompt: Any = None
    n: Any = None
    best_of: Any = None
    quality: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    generation_config: Any = None
    inferenceConfig: Any = None


_FIELDS = Decoder(_Fields)


class MeteredRequest(Struct, frozen=True):
    model: str
    service: Service
    prompt: int  # tokens, estimated
    answers: int  # choices or images, over all its prompts
    output: int | None  # the most tokens of each, if that is known
    user: str


def read_request(path_kind: PathKind, path: str, body: bytes) -> MeteredRequest:
    """`body` is JSON or a multipart form. What cannot be read counts as not stated."""
    is_form = body.startswith(b"--")
    fields = _form_fields(body) if is_form else read(_FIELDS, body) or _Fields()
    if path_kind is PathKind.TRANSCRIPTION:
        prompt = len(body) * AUDIO_TOKENS_PER_SECOND // AUDIO_BYTES_PER_SECOND + 1
    elif is_form:
        prompt = tokens_in(min(len(body), PAGE))
    else:
        prompt = tokens_in(len(body) - inline_excess(body))
    config = mapping(fields.generation_config)
    choices = _largest(fields.n, fields.best_of) or 1
    # A list of numbers is one prompt, in tokens.
    prompts = sum(type(each) in (str, list) for each in fields.prompt) if type(fields.prompt) is list else 1
    answers = choices * max(prompts, 1)
    model = model_in(path) or string(fields.model)
    service, output = service_in(partial(getattr, fields)), _output(path_kind, fields, config)
    return MeteredRequest(model, service, prompt, answers, output, fields.end_user())


def _output(path_kind: PathKind, fields: _Fields, config: dict[str, Any]) -> int | None:
    if path_kind in (PathKind.EMBEDDING, PathKind.WARM_UP):
        return 0
    if path_kind is PathKind.IMAGE:
        return IMAGE_TOKENS.get(string(fields.quality), IMAGE_TOKENS["high"])
    of_converse = mapping(fields.inferenceConfig).get("maxTokens")
    limits = (fields.max_tokens, fields.max_completion_tokens, fields.max_output_tokens, of_converse)
    return _largest(*limits, config.get("max_output_tokens")) or None


def _form_fields(body: bytes) -> _Fields:
    return _Fields(**{name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(body)})


def _largest(*values: Any) -> int:
    """Of those that are counts. A form has its numbers as text, and some servers take them so in JSON too."""
    numbers = (int(value[:20]) if type(value) is str and value.isdecimal() else value for value in values)
    return max(count(number) or 0 for number in numbers)
