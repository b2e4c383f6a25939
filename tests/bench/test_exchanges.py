"""The usage and cost in providers' answers arrive in the overview, to the cent.

These exchanges are made up, in the shapes that providers use. `bench/exchanges.py` does the same with recorded ones.
"""

import json
import random
from decimal import Decimal

from bench.exchanges import own_usage, spend_in_overview

CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
CHUNK = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}]}
TEXT = {"type": "text", "text": "Hello."}
OUTPUT = [{"type": "message", "id": "msg_1", "role": "assistant", "content": [TEXT | {"type": "output_text"}]}]


def plain(protocol, body, status=200):
    return {
        "protocol": protocol,
        "request": None,
        "status": status,
        "content_type": "application/json",
        "body": json.dumps(body),
    }


def streamed(protocol, *events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * (protocol == "chat")
    return plain(protocol, {}) | {"content_type": "text/event-stream", "body": body}


def counts(prompt, completion, **others):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion} | others


def chat(usage):
    return plain("chat", {"choices": [CHOICE], "usage": usage})


def response(usage):
    return {"id": "resp_1", "object": "response", "status": "completed", "output": OUTPUT, "usage": usage}


def message(usage):
    return {"type": "message", "role": "assistant", "content": [TEXT], "stop_reason": "end_turn", "usage": usage}


# Each with its tokens and its dollars. Where it reports no cost, 10,000 tokens cost a dollar.
EXCHANGES = [
    (chat(counts(9_000, 1_000, prompt_tokens_details={"cached_tokens": 4_000})), 10_000, "1"),
    (chat(counts(500, 20, cost=0.0349)), 520, "0.0349"),
    (chat(counts(500, 20, cost=0)), 520, "0"),
    (chat(counts(500, 20, cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.2})), 520, "0.21"),
    (chat(counts(70, 7, total_tokens=600, cost_in_usd_ticks=4_449_000_000)), 600, "0.4449"),
    (
        streamed(
            "chat",
            CHUNK | {"usage": counts(40, 1)},
            {"choices": [], "usage": counts(40, 9, cost={"total_cost": 0.0649})},
        ),
        49,
        "0.0649",
    ),
    (streamed("chat", CHUNK | {"x_groq": {"usage": counts(2_000, 49)}}), 2_049, "0.2049"),
    (plain("responses", response({"input_tokens": 3_000, "output_tokens": 149})), 3_149, "0.3149"),
    (
        streamed(
            "responses",
            {"type": "response.completed", "response": response({"input_tokens": 800, "output_tokens": 49})},
        ),
        849,
        "0.0849",
    ),
    (
        plain(
            "messages",
            message(
                {
                    "input_tokens": 9,
                    "output_tokens": 40,
                    "iterations": [
                        {"input_tokens": 50_000, "output_tokens": 100},
                        {"input_tokens": 9, "output_tokens": 40},
                    ],
                }
            ),
        ),
        50_149,
        "5.0149",
    ),
    (
        streamed(
            "messages",
            {
                "type": "message_start",
                "message": message({"input_tokens": 9, "cache_read_input_tokens": 7_000, "output_tokens": 1}),
            },
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 40}},
            {"type": "message_stop"},
        ),
        7_049,
        "0.7049",
    ),
]


async def test_the_exchanges_own_usage_and_cost_arrive_in_the_overview():
    exchanges = [exchange for exchange, _, _ in EXCHANGES]
    expected = [(tokens, Decimal(dollars)) for _, tokens, dollars in EXCHANGES]

    spend = await spend_in_overview(
        [*exchanges, plain("chat", {"error": {"message": "Slow down."}}, 429)], random.Random(0)
    )

    assert list(map(own_usage, exchanges)) == expected
    assert (spend["tokens"], spend["unpriced_tokens"]) == (sum(tokens for tokens, _ in expected), 0)
    assert f"{spend['dollars']:.4f}" == str(sum(dollars for _, dollars in expected))
