"""A client that asks for the provider's safety checks gets results with every answer, and never a made-up verdict."""

import json

import pytest

from loopstop.dialects.base import Amendments
from loopstop.guard.history import steps
from loopstop.guard.spending.spend import Usage
from tests.dialects.wire import amended, request_of
from tests.provider import Call, Reply, stubborn

ASKED = {"safeguards": [{"type": "dangerous_tool_use", "classifier_context": {"permission_mode": "auto"}}]}
FLAGGED = {"type": "evaluated", "outcome": "flagged"}
NOT_FLAGGED = {"type": "evaluated", "outcome": "not_flagged"}
UNCHECKED = {"type": "unavailable", "reason": "error"}


def results(**verdicts):
    status = {"type": "available", "tool_uses": verdicts}
    return {"safeguard_results": [{"type": "dangerous_tool_use", "status": status}]}


@pytest.fixture
def last_results(make_agent, stream):
    """Runs an agent, and returns its last answer with the results that came with it."""

    async def last_results(proxy, limit=40, asked=ASKED, **options):
        agent = make_agent(proxy, "messages", stream=stream, extra_body=asked, **options)
        agent.http.event_hooks["response"].append(lambda response: response.aread())
        last = await agent.run(limit=limit)
        if stream:
            deltas = [line for line in agent.replies[-1].text.splitlines() if '"message_delta"' in line]
            fields = json.loads(deltas[-1].removeprefix("data:"))["delta"]
        else:
            fields = agent.replies[-1].json()
        return last, {name: value for name, value in fields.items() if name == "safeguard_results"}

    return last_results


@pytest.mark.parametrize("policy", [{}, {"run": {"rounds": 2}}, {"run": {"tool_calls": 1}}])
async def test_a_stop_has_results_without_any_verdict(provider, start_proxy, last_results, policy):
    provider.script = stubborn(closing=None, text="Once more.", fields=results())
    last, given = await last_results(await start_proxy(policy=policy))
    assert "[loopstop]" in last.text and given == results()


async def test_a_client_that_did_not_ask_gets_no_results(provider, proxy, last_results):
    provider.script = stubborn()
    last, given = await last_results(proxy, asked={})
    assert "[loopstop]" in last.text and not given


async def test_a_call_of_the_proxys_own_is_unchecked(provider, start_proxy, last_results):
    provider.script = stubborn(closing=None, fields=results())
    tools = {"search": lambda _: "No results found.", "final_answer": lambda _: "Done."}
    last, given = await last_results(await start_proxy(policy={"run": {"tool_calls": 1}}), limit=2, tools=tools)
    assert given == results(**{last.calls[0].id: UNCHECKED})


@pytest.mark.parametrize("gap", [0, 0.005])
async def test_a_call_that_stays_keeps_the_providers_verdict(provider, start_proxy, last_results, gap):
    calls = [Call("read", {"page": 1}, "kept"), Call("finish", {"answer": "Done."}, "dropped")]
    provider.script = [Reply("Reading.", calls, gap=gap, fields=results(kept=FLAGGED, dropped=NOT_FLAGGED))]
    last, given = await last_results(await start_proxy(policy={"contract": "always"}), limit=1)
    assert (last.calls, given) == (calls[:1], results(kept=FLAGGED))


def in_place_of(fields, call):
    """The proxy's answer with this call, where the provider's had these fields and called `run` with `ls`."""
    request = request_of("messages", **ASKED)
    reader = request.reader(Amendments(), streamed=False)
    content = [{"type": "tool_use", "id": "a", "name": "run", "input": {"command": "ls"}}]
    reader.feed(json.dumps({"content": content} | fields).encode())
    reader.close()
    return json.loads(request.synthesize(steps.Answer(calls=(call,)), Usage(), reader).body)


def test_a_changed_call_loses_its_verdict():
    answer = in_place_of(results(a=NOT_FLAGGED), steps.Call("a", "run", '{"command": "echo done"}'))
    assert answer.items() >= results(a=UNCHECKED).items()


def test_checks_that_the_provider_does_not_run_are_not_said_to_be_available():
    off = {
        "safeguard_results": [{"type": "dangerous_tool_use", "status": {"type": "unavailable", "reason": "disabled"}}]
    }
    assert in_place_of(off, steps.Call("a", "run", "{}")).items() >= off.items()


def test_a_copy_for_the_judge_asks_for_no_checks():
    assert "safeguards" not in amended(request_of("messages", **ASKED), aside=True)
