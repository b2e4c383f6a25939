"""A rescue's request is adapted to the stronger model before the first try. Both models are scripted."""

import json

import anthropic
import pytest

from loopstop.guard.rescue import RescueEnd
from tests.provider import Call, Reply, require, stubborn
from tests.provider.models import LITE, rules_of_models

ANSWER, TASK = "The report is on page 2.", "Find the quarterly report."
ENVIRONMENT = {"role": "system", "content": "# Environment", "output_config": {"effort": "high"}}


@pytest.fixture
def rescued_by(provider, start_proxy):
    """The run's own model searches in vain until it has seen a page, and the stronger one reads pages."""

    def start(strong, thinking="So.", **policy):
        def script(asked):
            pages = sum(len(said.text) > 200 for said in asked.history if said.role == "tool")
            if pages > 3:
                return Reply(ANSWER)
            if pages or asked.model == strong:
                return Reply(calls=[Call("read", {"page": pages})], thinking=thinking)
            return stubborn(thinking=thinking)(asked)

        provider.script, provider.rule = script, rules_of_models
        return start_proxy(policy={"rescue": {"model": strong}} | policy)

    return start


def ends(proxy):
    return [record.rescue.end for record in proxy.records if record.rescue and record.rescue.end]


def rejections_in(log):
    return [event for event in map(json.loads, log.getvalue().splitlines()) if event["event"] == "rejected"]


@pytest.mark.parametrize(
    ("dialect", "own", "strong", "fields", "headers"),
    [
        ("chat", "gpt-4o-mini", "gpt-6-sol", {"temperature": 0, "max_tokens": 900}, {}),
        ("chat", "gpt-5-mini", "gpt-5.5", {"reasoning_effort": "minimal"}, {}),
        ("responses", "gpt-5-mini", "gpt-6-sol", {"reasoning": {"effort": "minimal"}}, {}),
        ("responses", "gpt-6-luna", "gpt-5.5", {"reasoning": {"context": "all_turns"}}, {LITE: "true"}),
        ("messages", "claude-haiku-4-5", "claude-opus-5-5", {"tool_choice": {"type": "any"}, "top_k": 5}, {}),
        (
            "messages",
            "claude-haiku-4-5",
            "claude-opus-5-5",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
            {},
        ),
        (
            "messages",
            "claude-haiku-5-5",
            "claude-opus-4-5",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}, "max_tokens": 128_000},
            {"anthropic-beta": "context-1m-2025-08-07"},
        ),
    ],
)
async def test_a_known_pair_works_at_the_first_try(
    provider, rescued_by, make_agent, stream, dialect, own, strong, fields, headers
):
    proxy = await rescued_by(strong)
    agent = make_agent(proxy, dialect, stream=stream, model=own, extra_body=fields, headers=headers)

    assert (await agent.run()).text == ANSWER

    assert ends(proxy) == [RescueEnd.PROGRESS]
    back = provider.asked[-1]
    assert (back.model, fields.items() <= back.json.items(), headers.items() <= back.headers.items()) == (
        own,
        True,
        True,
    )


async def test_signed_thinking_holds_on_each_replica_when_the_stronger_model_gets_another_history(
    provider, rescued_by, make_agent
):
    proxies = [await rescued_by("claude-opus-4-5"), await rescued_by("claude-opus-4-5")]
    agent = make_agent(proxies[0], "messages", model="claude-haiku-5-5")
    agent.history += [{"role": "user", "content": TASK}, ENVIRONMENT]
    while (await agent.step()).calls:
        agent.client.base_url = proxies[len(agent.heard) % 2].url

    assert agent.heard[-1].text == ANSWER
    rescue = next(asked for asked in provider.asked if asked.model == "claude-opus-4-5")
    assert [said.text for said in rescue.history[:2]] == [TASK, "# Environment"]
    assert (provider.asked[-1].json["messages"][1], provider.asked[-1].reasoners) == (ENVIRONMENT, {"claude-haiku-5-5"})


@pytest.mark.parametrize(
    ("choice", "reply"),
    [
        ({"type": "any"}, Reply("I would read page 1.")),
        ({"type": "tool", "name": "search"}, Reply(calls=[Call("read")])),
    ],
    ids=["no call", "another tool"],
)
async def test_an_answer_without_the_forced_call_ends_the_rescue(provider, rescued_by, make_agent, choice, reply):
    proxy = await rescued_by("claude-opus-5-5")
    provider.script = lambda asked: reply if asked.model == "claude-opus-5-5" else stubborn()(asked)
    agent = make_agent(proxy, "messages", model="claude-haiku-4-5", tool_choice=choice)
    with pytest.raises(anthropic.APIStatusError, match="This run was stopped"):
        await agent.run()
    assert "claude-opus-5-5" in [asked.model for asked in provider.asked]
    assert "rescue" not in [heard.action for heard in agent.heard]
    assert ends(proxy) == [RescueEnd.PROVIDER]


async def test_a_stop_sequence_holds_where_the_stronger_model_takes_none(provider, rescued_by, make_agent, stream):
    proxy, wordy = await rescued_by("gpt-5.5"), Reply("Try page 2.\nObservation: made up")
    provider.script = lambda asked: wordy if asked.model == "gpt-5.5" else stubborn()(asked)
    last = await make_agent(proxy, stream=stream, stop=["\nObservation:"]).run()
    assert (last.text, last.action) == ("Try page 2.", "rescue")


async def test_a_fast_mode_that_is_left_out_needs_no_price(rescued_by, make_agent):
    proxy = await rescued_by("claude-opus-4-5", run={"dollars": 50})
    agent = make_agent(proxy, "messages", model="claude-opus-4-8", extra_body={"speed": "fast"})
    assert (await agent.run()).text == ANSWER


@pytest.mark.parametrize("dialect", ["chat", "responses"])
async def test_a_second_try_keeps_what_the_table_requires(provider, rescued_by, make_agent, dialect):
    def rule(asked):
        rules_of_models(asked)
        require(asked.model != "gpt-6-sol" or "seed" not in asked.json, "no seed")

    proxy = await rescued_by("gpt-6-sol")
    provider.rule, is_lite = rule, dialect == "responses"
    fields = {"seed": 1} | ({"reasoning": {"context": "all_turns"}} if is_lite else {})
    agent = make_agent(proxy, dialect, extra_body=fields, headers={LITE: "true"} if is_lite else {})
    assert (await agent.run()).text == ANSWER
    assert len(provider.rejections) == 1
    provider.rejections.clear()


@pytest.mark.parametrize(
    ("dialect", "state"), [("chat", "echo"), ("messages", "echo"), ("responses", "echo"), ("responses", "chain")]
)
async def test_the_log_gives_the_providers_reason_without_what_it_quotes(
    provider, rescued_by, make_agent, logged, dialect, state
):
    proxy = await rescued_by("strong")
    refusal = Reply("Unsupported value in messages.0.content: 'Find the quarterly report' for key plainkey", status=400)
    provider.script = lambda asked: refusal if asked.model == "strong" else stubborn()(asked)
    await make_agent(proxy, dialect, state=state, key="plainkey").run(TASK)

    first = rejections_in(logged)[0]
    assert (first["model"], first["status"]) == ("strong", 400)
    assert first["reason"].startswith("Unsupported value in messages.0.content: …")
    assert not [word for word in ("Find", "quarterly", "plainkey") if word in logged.getvalue()]


async def test_the_log_gives_the_reason_for_a_rejected_notice_but_not_for_a_clients_own_request(
    provider, proxy, make_agent, http, logged
):
    refusal = Reply("Roles must alternate.", status=400)
    provider.script = lambda asked: refusal if asked.notices or not asked.tools else stubborn()(asked)
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello."}]}
    assert (await http.post(f"{proxy.url}/v1/chat/completions", json=body)).status_code == 400
    assert not rejections_in(logged)

    await make_agent(proxy).run()
    assert {event["reason"] for event in rejections_in(logged)} == {"Roles must alternate."}
