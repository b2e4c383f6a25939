"""A Gemini request, and the amendments to it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

from msgspec import Raw
from msgspec.json import Decoder

from loopstop.dialects.amending import AmendableRequest
from loopstop.dialects.base import Amendments, Choice, Dialect, Envelope, Tool
from loopstop.dialects.codec import ABSENT, Json, count, mapping, object_of, string, value_of, without
from loopstop.dialects.gemini.fields import camel, json_schema_of, objects_in
from loopstop.dialects.gemini.history import Content, message_of, text_of, with_notices, with_signed_calls
from loopstop.dialects.gemini.reader import GeminiReader
from loopstop.dialects.gemini.writer import GeminiWriter
from loopstop.dialects.reader import Reader, Rendered
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Service, Usage

_SSE = re.compile(r"(^|&)(\$|%24)?alt=sse")
_FUNCTIONS = re.compile(rb'"function_?[dD]eclarations"\s*:[\s\[]*\{')
_COMPUTER_USE = re.compile(rb'"computer_?[uU]se"\s*:\s*\{')  # the other tools run at Google
_RESULT = re.compile(rb'"function_?[rR]esponse"\s*:\s*\{')
_CHOICES = {"NONE": Choice.NONE, "ANY": Choice.REQUIRED}
_NOT_ASIDE = ("stopSequences", "candidateCount", "responseMimeType", "responseSchema", "responseJsonSchema")
_TUNING = ("temperature", "topP", "topK", "seed", "presencePenalty", "frequencyPenalty", "logprobs", "responseLogprobs")


class _GeminiEnvelope(Envelope):
    contents: list[Content] | Content
    systemInstruction: Raw = ABSENT
    system_instruction: Raw = ABSENT
    generationConfig: Any = None
    generation_config: Any = None
    toolConfig: Any = None
    tool_config: Any = None
    serviceTier: Any = None
    cachedContent: Any = None
    cached_content: Any = None


_ENVELOPE = Decoder(_GeminiEnvelope)


class GeminiRequest(AmendableRequest):
    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        envelope = self._open(dialect, body, _ENVELOPE)
        self.model, self.stream = dialect.model_in(path) or self.model, False  # a saved request has no path
        self._writer = GeminiWriter(self.model, in_array=":streamGenerateContent" in path)
        self._set_contents(envelope.contents if isinstance(envelope.contents, list) else [envelope.contents])
        is_camel = envelope.systemInstruction is not ABSENT
        self._preamble = envelope.systemInstruction if is_camel else envelope.system_instruction
        self._config = camel(envelope.generationConfig or envelope.generation_config)
        self._tool_config = camel(envelope.toolConfig or envelope.tool_config)
        self.max_output = count(self._config.get("maxOutputTokens")) or None
        self.choices = count(self._config.get("candidateCount")) or 1
        self._declares_functions = _FUNCTIONS.search(memoryview(envelope.tools)) is not None
        # A request that names a cache cannot declare tools. A result shows that the cache has some.
        has_cached_tools = (envelope.cachedContent or envelope.cached_content) and _RESULT.search(body)
        self.has_tools = self._declares_functions or bool(has_cached_tools or _COMPUTER_USE.search(bytes(self._tools)))
        mode = string(mapping(self._tool_config.get("functionCallingConfig")).get("mode"))
        self.choice = _CHOICES.get(mode.upper(), Choice.AUTO)
        if tier := string(envelope.serviceTier or envelope.service_tier).lower():
            self.service = Service("" if tier == "unspecified" else tier)

    def with_query(self, query: str) -> Self:
        """Without `alt=sse` a stream is a JSON array, which is read whole like a plain answer."""
        if _SSE.search(query):
            self.stream, self._writer = True, GeminiWriter(self.model, stream=True)
        return self

    def instructions(self) -> str:
        return text_of(objects_in(object_of(self._preamble).get("parts")))

    def response_schema(self) -> Mapping[str, Any] | None:
        schema = mapping(self._config.get("responseJsonSchema")) or json_schema_of(self._config.get("responseSchema"))
        return schema if schema or self._config.get("responseMimeType") == "application/json" else None

    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        # Before Gemini 3 a client may drop signatures. If the last call came back without one, so will the next.
        calls = self.message(len(self) - 2).calls if len(self) > 1 else ()
        return GeminiReader(self._writer, streamed, with_id=not calls or bool(calls[0].id))

    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        return self._writer.rest("", "", answer, usage)

    def error_event(self, status: int, code: str, message: str, sequence: int = 0) -> bytes:
        """Google sends it as bare JSON, and its JavaScript SDK sees an error in no other form."""
        return self.dialect.error_body(status, code, message) + b"\n"

    def _set_contents(self, contents: Sequence[Content]) -> None:
        """The model's unbroken contents are one message."""
        is_model = [content.is_answer for content in contents]
        starts = [index for index, is_own in enumerate(is_model) if not (is_own and index and is_model[index - 1])]
        starts.append(len(contents))
        self._contents = [contents[start:end] for start, end in pairwise(starts)]
        self._set_history(self._contents, message_of)
        self._history, self._starts = [content.parts for content in contents], starts

    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        for function in map(camel, objects_in(camel(declaration).get("functionDeclarations"))):
            schema = mapping(function.get("parametersJsonSchema")) or json_schema_of(function.get("parameters"))
            yield Tool(string(function.get("name")), string(function.get("description")), schema)

    def _declarations(self) -> Iterable[Json]:
        return objects_in(value_of(self._tools))

    def _declaration(self, tool: Tool) -> Json:
        return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}

    def _tool_changes(self, amendments: Amendments) -> Json:
        changes: Json = {}
        if not self._declares_functions:  # Google rejects a calling mode without functions, or beside a cache
            return changes
        if (added := amendments.add_tool) and all(tool.name != added.name for tool in self.tools()):
            # It joins the client's functions, since some models take only one list of them.
            changes["tools"] = tools = list(map(camel, self._declarations()))
            for tool in [tool for tool in tools if tool.get("functionDeclarations")][:1]:
                tool["functionDeclarations"] = [*objects_in(tool["functionDeclarations"]), self._declaration(added)]
        if amendments.no_tools:
            config = self._tool_config | {"functionCallingConfig": {"mode": "NONE"}}
            changes |= {"tool_config": None, "toolConfig": config}
        return changes

    def _changes(self, amendments: Amendments, provider: str) -> Json:
        return self._history_changes(amendments) | self._config_changes(amendments)

    def _history_changes(self, amendments: Amendments) -> Json:
        if not (amendments.notices or amendments.folds or amendments.foreign or amendments.model):
            return {}
        messages = [
            with_signed_calls(contents, is_foreign=index in amendments.foreign)
            if contents[0].is_answer and (amendments.model or index in amendments.foreign)
            else contents
            for index, contents in enumerate(self._contents)
        ]
        return {"contents": with_notices(*self._arranged(messages, amendments))}

    def _config_changes(self, amendments: Amendments) -> Json:
        # Each model takes its own levels or budgets of thinking, so another one thinks as it does by default.
        dropped = ("thinkingConfig",) * bool(amendments.model) + _NOT_ASIDE * amendments.aside
        dropped += _TUNING * amendments.untuned
        config = without(self._config, *dropped)
        if limit := self._lowered(amendments.max_output):
            config["maxOutputTokens"] = limit
        return {} if config == self._config else {"generation_config": None, "generationConfig": config}
