import json

import pytest

from loopstop.dialects.metered.paths import PathKind, fetched_response
from loopstop.dialects.metered.reader import reader_for
from loopstop.dialects.metered.request import read_request
from loopstop.dialects.usage import anthropic_usage, openai_usage
from loopstop.guard.spending.spend import DOLLAR, Usage

PLAIN = {"prompt_tokens": 100, "completion_tokens": 10}


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        ({"total_tokens": 160, "reasoning_tokens": 50}, Usage(100, 60, reasoning=50)),
        ({"prompt_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}}, Usage(100, 10, 70, 20)),
        ({"prompt_cache_hit_tokens": 700}, Usage(100, 10, 100)),
        ({"cost": 9e-06}, Usage(100, 10, money=90_000)),
        ({"cost": {"total_cost": 0.25}}, Usage(100, 10, money=DOLLAR // 4)),
        ({"cost_in_usd_ticks": 123}, Usage(100, 10, money=123)),
        (
            {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            Usage(100, 10, money=3 * DOLLAR),
        ),
        ({"cost": -1, "total_tokens": 10**30, "prompt_tokens_details": "none"}, Usage(100, 10)),
        ({"prompt_tokens": 0, "completion_tokens": None}, None),
    ],
)
def test_openai_style_usage(reported, usage):
    assert openai_usage(PLAIN | reported) == usage


def test_anthropics_cached_tokens_and_iterations_are_added():
    message = {"input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 5}
    hour = {"cache_creation_input_tokens": 4000, "cache_creation": {"ephemeral_1h_input_tokens": 4000}}
    assert anthropic_usage(message) == Usage(320, 5, 300)
    compacted = message | {"iterations": [{"input_tokens": 1, "output_tokens": 60} | hour, message]}
    assert anthropic_usage(compacted) == Usage(4321, 65, 300, 4000, 4000)


def test_which_requests_fetch_a_response():
    assert fetched_response("GET", "/v1/responses/r") == fetched_response("POST", "/v1/responses/r/cancel") == "r"
    assert not fetched_response("DELETE", "/v1/responses/r")
    assert not fetched_response("GET", "/v1/responses/r/input_items")


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/responses/compact", "/v1/responses/resp_1"])
def test_usage_is_read_on_other_paths(path):
    body = json.dumps({"data": [[0.5] * 100], "output": [], "model": "m", "usage": {"total_tokens": 8}}).encode()
    reader = reader_for(path, streamed=False)
    reader.feed(body)
    reader.close()
    assert (reader.model, reader.usage, reader.release()) == ("m", Usage(8), body)


def test_the_model_is_found_in_json_and_in_a_form():
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper-1\r\n--x--\r\n'
    bodies = (b'{"model": "m"}', form, b"\xff", b"[" * 5000)
    assert [read_request(PathKind.TEXT, "/", body).model for body in bodies] == ["m", "whisper-1", "", ""]
