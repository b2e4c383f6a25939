"""What holds for a request in any dialect."""

import contextlib
import json

import pytest

from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import Amendments, Choice, TooDeepError, Tool, UnreadableError
from loopstop.guard.history.steps import Role
from loopstop.guard.spending.spend import Service
from tests.dialects.wire import USER, amended, request_of

ANSWER = {"role": "assistant", "content": "Which one?"}
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}}
SEARCH = {
    "chat": {"type": "function", "function": {"name": "search", "description": "Find.", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "search", "description": "Find.", "parameters": SCHEMA},
    "messages": {"name": "search", "description": "Find.", "input_schema": SCHEMA},
}
FINISH = Tool("finish", "End.", SCHEMA)


def reread(request, **amendments):
    return request.dialect.read("", request.amend(Amendments(**amendments), "localhost"))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "chat"),
        ("/openai/deployments/mine/chat/completions", "chat"),
        ("/backend-api/codex/responses", "responses"),
        ("/messages", "messages"),
        ("/v1/messages/", "messages"),
        ("/v1/messages/count_tokens", None),
        ("/v1/threads/thread_1/messages", None),
        ("/v1/responses/compact", None),
        ("/v1/completions", None),
    ],
)
def test_the_path_tells_the_dialect(path, name):
    assert dialect_at(path) is DIALECTS.get(name)


def test_a_request_that_needs_no_change_is_the_same_bytes(dialect):
    request = request_of(dialect, max_tokens=50, max_output_tokens=50)
    for amendments in (Amendments(), Amendments(scrub=True, ask_usage=True, no_tools=True, max_output=51)):
        assert request.amend(amendments, "localhost") is request.body


@pytest.mark.parametrize("body", [b"", b"null", b"[1]", b'{"messages": 1, "input": 1}', b'{"messages": ['])
def test_what_is_no_request_is_unreadable(dialect, body):
    with pytest.raises(UnreadableError):
        DIALECTS[dialect].read("", body)


@pytest.mark.parametrize("opening", [b"", b'{"tools": ', b'{"messages": [], "input": [], "model": '])
def test_absurd_nesting_is_refused_wherever_it_is(dialect, opening):
    with pytest.raises(TooDeepError, match="limit"):
        DIALECTS[dialect].read("", opening + b"[" * 1_000_000)


def test_nesting_that_a_schema_could_need_is_read(dialect):
    assert request_of(dialect, extra=json.loads("[" * 300 + "]" * 300)).message(0).text == USER["content"]


def test_nesting_at_the_very_limit_never_loses_a_field(dialect):
    def amend_from_deeper(request, frames):
        return amend_from_deeper(request, frames - 1) if frames else request.amend(Amendments(max_output=20), "")

    body = request_of(dialect, extra="here").body.replace(b'"here"', b"[" * 850 + b"]" * 850)
    with contextlib.suppress(TooDeepError):
        assert b'"extra"' in amend_from_deeper(DIALECTS[dialect].read("", body), 200)


def test_a_message_that_makes_no_sense_is_empty(dialect):
    request = request_of(dialect, [{"role": "user"}, {"role": "assistant", "content": 7}, {"role": "user"}])
    assert [request.message(index).text for index in range(len(request))] == ["", "", ""]


def test_half_an_emoji_survives_an_amendment(dialect):
    halves = {"role": "user", "content": "\ud83d and \ude00, but \U0001f600 and \\ud83d"}
    request = request_of(dialect, [halves, ANSWER, USER])
    assert request.message(0).text.endswith("\U0001f600 and \\ud83d")
    body = amended(request, notices=((3, "Mind \ud83d."),))
    assert body.get("input", body.get("messages"))[0] == halves


def test_invalid_utf8_in_a_name_loses_no_field(dialect):
    request = DIALECTS[dialect].read(
        "", request_of(dialect, [USER | {"here": 1}], here=1).body.replace(b"here", b"h\xffre")
    )
    assert reread(request, notices=((1, "Mind."),)).message(0).text.startswith(USER["content"])


def test_an_amendment_keeps_the_bytes_of_all_else(dialect):
    untouched = b'{"big": 12345678901234567890123, "exact": 1.10, "escaped": "\\u00e9"}'
    request = DIALECTS[dialect].read("", request_of(dialect).body[:-1] + b', "unknown": %b}' % untouched)
    assert untouched in request.amend(Amendments(notices=((1, "Mind."),)), "localhost")


def test_a_prefix_is_that_of_the_earlier_request(dialect):
    earlier, later = request_of(dialect), request_of(dialect, [USER, ANSWER, USER], temperature=1)
    assert earlier.prefix(1) == later.prefix(1) != later.prefix(3)
    assert request_of(dialect, [USER | {"content": "Another."}]).prefix(1) != earlier.prefix(1)
    assert -(2**63) <= later.prefix(3) < 2**63


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_moving_cache_mark_does_not_change_the_prefix(dialect):
    marked = USER | {"content": [{"type": "text", "text": USER["content"], "cache_control": {"type": "ephemeral"}}]}
    unmarked = USER | {"content": [{"type": "text", "text": USER["content"]}]}
    for opening in (USER, unmarked):
        assert request_of(dialect, [opening, ANSWER, marked]).prefix(1) == request_of(dialect, [marked]).prefix(1)


@pytest.mark.parametrize(("dialect", "field"), [("responses", "instructions"), ("messages", "system")])
def test_the_system_prompt_is_part_of_the_prefix(dialect, field):
    brief = request_of(dialect, **{field: "Be brief."})
    assert brief.instructions() == "Be brief."
    assert brief.prefix(1) != request_of(dialect, **{field: "Be kind."}).prefix(1)


def test_a_notice_is_put_back_in_the_same_place(dialect):
    first = reread(request_of(dialect), notices=((1, "Mind."),))
    later = reread(request_of(dialect, [USER, ANSWER, USER]), notices=((1, "Mind."), (3, "Mind more.")))
    assert later.prefix(len(first)) == first.prefix(len(first))
    assert later.message(len(later) - 1).text.endswith("Mind more.")


def test_a_notice_leaves_a_prefill_last(dialect):
    request = reread(request_of(dialect, [USER, ANSWER]), notices=((2, "Mind."),))
    assert request.message(len(request) - 1).role is Role.ASSISTANT
    assert request.message(len(request) - 2).text.endswith("Mind.")


def test_tools_are_added_trimmed_and_switched_off(dialect):
    request = request_of(dialect, tools=[SEARCH[dialect]])
    search = Tool("search", "Find.", SCHEMA)
    assert request.has_tools and not request_of(dialect, tools=[]).has_tools
    assert reread(request, add_tool=FINISH).tools() == [search, FINISH]
    assert reread(request, add_tool=Tool("search")).body is request.body
    assert reread(request, only_tool=FINISH).tools() == [FINISH]
    assert reread(request, only_tool=Tool("search")).tools() == [search]
    off = reread(request, no_tools=True)
    assert (request.choice, off.choice, off.tools()) == (Choice.AUTO, Choice.NONE, [search])


def test_a_named_choice_does_not_outlive_its_tool(dialect):
    named = {
        "chat": {"type": "function", "function": {"name": "search"}},
        "responses": {"type": "function", "name": "search"},
        "messages": {"type": "tool", "name": "search"},
    }
    trimmed = reread(request_of(dialect, tools=[SEARCH[dialect]], tool_choice=named[dialect]), only_tool=FINISH)
    assert trimmed.choice is Choice.REQUIRED and b"search" not in trimmed.body


def test_the_fields_that_set_the_price_are_read(dialect):
    fields = {"service_tier": "flex", "speed": "fast", "inference_geo": "us", "prompt_cache_options": {"ttl": "12h"}}
    assert request_of(dialect, **fields).service == Service("flex", "fast", "us", caches_12h=True)
    assert request_of(dialect).service == request_of(dialect, **dict.fromkeys(fields, 1)).service == Service()


def test_an_aside_is_plain_and_has_no_schema(dialect):
    fields = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        "responses": {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }
    request = request_of(dialect, stream=True, **fields[dialect])
    aside = reread(request, aside=True, model="small")
    assert request.response_schema() == SCHEMA
    assert (aside.stream, aside.response_schema(), aside.model) == (False, None, "small")


def test_an_inline_image_counts_as_a_page_and_reads_as_a_digest(dialect):
    def shown(data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        image = {"source": source} if dialect == "messages" else {"image_url": f"data:image/png;base64,{data}"}
        return request_of(dialect, [{"role": "user", "content": [{"type": "image"} | image]}])

    one, other = shown("A" * 1_000_000), shown("B" * 1_000_000)
    assert 4000 < one.text_size() < 5000
    assert one.message(0).text != other.message(0).text and len(one.message(0).text) < 40
