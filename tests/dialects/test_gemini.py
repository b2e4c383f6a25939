import json

import pytest

from loopstop.dialects.base import Amendments, Choice
from loopstop.dialects.gemini import GEMINI
from loopstop.dialects.sse import SSE
from loopstop.guard.history.steps import Answer, Result, Role, Step
from loopstop.guard.progress.assess import with_results

PATH = "/v1beta/models/gemini-3-flash:streamGenerateContent"
TASK = {"role": "user", "parts": [{"text": "Read."}]}


def read(*contents, **fields):
    return GEMINI.read(PATH, json.dumps({"contents": contents, **fields}).encode(), "alt=sse")


def model(*parts):
    return {"role": "model", "parts": parts}


def streamed(*chunks):
    reader = read(TASK).reader(Amendments(), True)
    reader.feed(b"".join(b"data: %b\r\n\r\n" % json.dumps(chunk).encode() for chunk in chunks))
    return reader


def chunk(*parts, **fields):
    return {"candidates": [{"content": model(*parts), **fields}]}


def test_snake_case_and_single_objects_are_read_and_no_field_is_sent_in_both_cases():
    fields = {
        "contents": {"parts": {"text": "Read."}},
        "system_instruction": {"parts": {"text": "Be brief."}},
        "generation_config": {"max_output_tokens": 900},
        "tools": {"function_declarations": [{"name": "read"}]},
        "tool_config": {"function_calling_config": {"mode": "any", "allowed_function_names": ["read"]}},
    }
    request = GEMINI.read(PATH, json.dumps(fields).encode())
    assert (request.instructions(), request.message(0).text, request.tools()[0].name) == ("Be brief.", "Read.", "read")
    assert (request.max_output, request.choice) == (900, Choice.REQUIRED)

    amended = json.loads(request.amend(Amendments(notices=((1, "Mind."),), no_tools=True, max_output=50), ""))

    assert amended == {name: fields[name] for name in ("system_instruction", "tools")} | {
        "contents": [{"parts": [{"text": "Read."}, {"text": "Mind."}]}],
        "generationConfig": {"maxOutputTokens": 50},
        "toolConfig": {"functionCallingConfig": {"mode": "NONE"}},
    }


def test_tools_that_google_runs_are_not_the_agents():
    request = read(TASK, tools=[{"googleSearch": {}}, {"functionDeclarations": []}])
    assert not request.has_tools and request.amend(Amendments(no_tools=True), "") is request.body


@pytest.mark.parametrize(
    ("response", "text", "flagged"),
    [({"output": "A page."}, "A page.", False), ({"error": "No."}, "No.", True), ({"state": 1}, '{"state":1}', False)],
)
def test_a_result_loses_its_wrapper(response, text, flagged):
    request = read({"parts": [{"functionResponse": {"name": "read", "id": "made-up", "response": response}}]})
    assert request.message(0).results == (Result("read", text, flagged),)


def test_an_answer_is_known_again_whatever_a_client_does_to_its_ids_chunks_and_base64():
    call = {"name": "read", "args": {"page": 1}}
    sent = streamed(chunk({"text": "Now "}), chunk({"text": "on."}, {"functionCall": call, "thoughtSignature": "+/8="}))
    kept = model({"text": "on."}, {"function_call": call | {"id": "adk-1"}, "thought_signature": "-_8"})
    message, [answer] = read(TASK, model({"text": "Now "}), kept, model({"text": ""})).message(1), sent.answers()

    assert (message.text, message.calls) == (answer.text, answer.calls) and answer.calls[0].id
    assert b"functionCall" not in sent.take()


@pytest.mark.parametrize("role", ["MODEL", "assistant", None])
def test_an_answer_is_known_under_another_role(role):
    assert read(TASK, {"role": role, "parts": [{"functionCall": {"name": "read"}}]}).message(1).role is Role.ASSISTANT


@pytest.mark.parametrize("signature", ["c2lnbmVk", None])
def test_results_pair_with_calls_by_name_and_then_in_order(signature):
    calls = [{"functionCall": {"name": name}, "thoughtSignature": signature} for name in ("read", "read", "find")]
    returned = [("find", "Found."), ("read", "One."), ("read", "Two.")]
    results = [{"functionResponse": {"name": name, "response": {"output": text}}} for name, text in returned]
    request = read(TASK, model(*calls), {"parts": results})

    paired = with_results(request.message(1).calls, Step(Answer(), request.message(2).results))

    assert [result.text for _, result in paired] == ["One.", "Two.", "Found."]


def test_computer_use_is_the_agents_tool_and_takes_no_calling_mode():
    request = read(TASK, tools=[{"computer_use": {"environment": "ENVIRONMENT_BROWSER"}}])
    assert request.has_tools and request.amend(Amendments(no_tools=True), "") is request.body


def test_a_length_that_is_written_as_text_is_read_as_a_number():
    request = read(TASK, generationConfig={"responseSchema": {"type": "STRING", "maxLength": "150"}})
    assert request.response_schema() == {"type": "string", "maxLength": 150}


def test_a_saved_request_names_its_model_in_the_body():
    assert GEMINI.read("", json.dumps({"model": "gemini-3-pro", "contents": [TASK]}).encode()).model == "gemini-3-pro"


def test_text_after_an_early_finish_reason_passes_at_once():
    reader = streamed(chunk({"executableCode": {"code": "1"}}, finishReason="STOP"), chunk({"text": "It is 1."}))
    assert b"It is 1." in reader.take() and not reader.ended


def test_a_stream_has_ended_once_each_candidate_that_came_is_finished():
    reader = read(TASK, generationConfig={"candidateCount": 3}).reader(Amendments(), True)
    for index, reason, has_ended in [(0, "STOP", True), (1, None, False), (1, "STOP", True)]:
        reader.feed(SSE.frame(chunk({"text": "Yes."}, index=index, finishReason=reason)))
        assert reader.ended == has_ended


def test_streamed_arguments_are_put_together():
    fragments = [
        ("$.query", "stringValue", "the "),
        ("$.query", "stringValue", "report"),
        ("$.at[0].p", "numberValue", 2),
    ]
    calls = [{"name": "find"}, *({"partialArgs": [{"jsonPath": at, kind: value}]} for at, kind, value in fragments), {}]
    [call] = streamed(*(chunk({"functionCall": each}) for each in calls)).answers()[0].calls
    assert (call.tool, json.loads(call.arguments)) == ("find", {"query": "the report", "at": [{"p": 2}]})


def test_a_blocked_prompt_is_a_whole_answer_and_has_its_tier():
    usage = {"promptTokenCount": 9, "trafficType": "ON_DEMAND_PRIORITY"}
    reader = streamed({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": usage})
    reader.close()
    assert (reader.broken, reader.usage.input, reader.usage.service.tier) == (False, 9, "priority")
