"""A provider's error is logged without the conversation and the key."""

import json

import pytest

from loopstop.dialects.reasons import MAX_LENGTH, reason_in

SAID = "José Miller,\nborn 12/03/85 at 10.0.0.12, PIN 4711. Do not use the key for this."
SENT = json.dumps({"model": "gpt-6-sol", "odd_field": 1, "messages": [{"role": "user", "content": SAID}]}).encode()


def reason(message, is_whole=True):
    return reason_in(
        json.dumps({"error": {"message": message}}).encode(), SENT, ["Bearer swordfish"], is_whole=is_whole
    )


@pytest.mark.parametrize(
    "message",
    [
        "Function tools with reasoning_effort are not supported for gpt-6-sol in /v1/chat/completions.",
        "messages.1: role 'system' is not supported on this model",
        '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".',
        "max_tokens: 128000 > 64000, which is the maximum",
        "Unrecognized request argument supplied: odd_field",
    ],
)
def test_a_reason_that_quotes_nothing_is_whole(message):
    assert reason(message) == message


@pytest.mark.parametrize("spelled", [str, repr, ascii, json.dumps, str.upper, lambda text: text[:9] + "..."])
def test_a_quotation_is_left_out_however_it_is_spelled(spelled):
    logged = reason(f"Invalid input: {spelled(SAID)}").lower()
    assert logged.startswith("invalid input: …")
    assert not [part for part in ("jos", "mil", "born", "85", "10.0", "4711", "use the key") if part in logged]


@pytest.mark.parametrize("key", ["swordfish", "sk-proj-abc***wxyz", "AIzaSyAbCdEf", "0a1b2c3d", "sk-gateway"])
def test_a_key_is_left_out(key):
    assert reason(f"Incorrect API key provided: {key}.") == "Incorrect API key provided: …"


def test_where_the_provider_holds_the_history_only_the_apis_words_stay():
    assert reason("Invalid input: walrus", is_whole=False) == "Invalid input: …"


@pytest.mark.parametrize(
    "error",
    [
        {"detail": "No such model"},
        {"error": "No such model"},
        [{"error": {"message": "No such model"}}],
        {"error": {"message": "Failed", "metadata": {"raw": json.dumps({"error": {"message": "No such model"}})}}},
    ],
)
def test_the_message_is_found_in_each_providers_form(error):
    assert reason_in(json.dumps(error).encode(), SENT, [], is_whole=True) == "No such model"


def test_any_body_gives_one_short_line():
    logged = reason_in(b"Bad gateway\n\xff\x1b[0m " * 10_000, SENT, [], is_whole=True)
    assert (logged[:13], len(logged), logged.isprintable()) == ("Bad gateway …", MAX_LENGTH, True)
