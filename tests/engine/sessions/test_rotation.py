"""A subscription's token rotates. Its conversation goes on, and nobody else's does."""

import base64
import json

import anthropic
import openai
import pytest

from tests.commands import loopstop
from tests.provider import Call, Reply, diligent, stubborn
from tests.provider.script import declaring

SESSION = "0b7c6f52-4a1e-4c1d-9a53-5f0e8e1d7c20"


def jwt(subject, serial):
    claims = base64.urlsafe_b64encode(json.dumps({"sub": subject, "jti": serial}).encode()).decode().rstrip("=")
    return f"e30.{claims}.c2ln"


@pytest.fixture(params=["claude", "chatgpt"])
def signed_in(request, make_agent):
    def signed_in(proxy, token, *, user="u1", session=SESSION, history=()):
        if request.param == "claude":
            metadata = {"user_id": json.dumps({"account_uuid": user})}
            headers = {"x-claude-code-session-id": session} if session else {}
            agent = make_agent(proxy, "messages", key=f"sk-ant-oat01-{user}{token}", headers=headers, metadata=metadata)
        else:
            headers = {"chatgpt-account-id": "team"} | ({"session-id": session} if session else {})
            agent = make_agent(proxy, "responses", key=jwt(user, token), headers=headers)
        agent.history = list(history)
        return agent

    return signed_in


@pytest.mark.parametrize("session", [SESSION, None])
async def test_the_run_and_its_notices_follow_the_token(provider, start_proxy, signed_in, session):
    provider.script, proxies = declaring(stubborn(thinking="Once more.")), [await start_proxy(), await start_proxy()]
    agent = signed_in(proxies[0], 0, session=session)
    await agent.run(limit=4)
    notices = provider.asked[-1].notices
    for token in (1, 1, 2, 3):
        agent = signed_in(proxies[token % 2], token, session=session, history=agent.history)
        await agent.step()
        assert notices and provider.asked[-1].notices[: len(notices)] == notices
    assert len({(record.run, record.session) for proxy in proxies for record in proxy.records}) == 1


async def test_a_short_last_answer_keeps_its_notice(provider, proxy, signed_in):
    looping = stubborn(thinking="Once more.")
    provider.script = lambda asked: Reply("Done.", thinking="Enough.") if asked.notices else looping(asked)
    agent = signed_in(proxy, 0)
    await agent.run()
    await signed_in(proxy, 1, history=agent.history).run("Thank you. Now the next thing.")
    assert provider.asked[-1].notices == provider.asked[-2].notices != []


async def test_a_new_conversation_joins_the_session_only_after_a_proof(provider, proxy, signed_in):
    provider.script, agent = diligent(9), signed_in(proxy, 0)
    await agent.run(limit=2)
    await signed_in(proxy, 1).run("Another task.", limit=1)
    await signed_in(proxy, 2, history=agent.history).step()
    await signed_in(proxy, 2).run("A task for a sub-agent.", limit=1)
    assert [record.session == proxy.records[0].session for record in proxy.records[2:]] == [False, True, True]


@pytest.mark.parametrize("other", [{"user": "u2"}, {"session": "another"}, {"session": None}])
async def test_a_copied_history_is_not_enough(provider, proxy, signed_in, other):
    provider.script, agent = stubborn(), signed_in(proxy, 0)
    await agent.run(limit=2)
    await signed_in(proxy, 1, history=agent.history, **other).step()
    await agent.step()
    first, _, stranger, last = proxy.records
    assert (stranger.run, stranger.session) != (first.run, first.session) == (last.run, last.session)


async def test_an_api_key_follows_nobody(provider, proxy, make_agent):
    provider.script, headers = stubborn(), {"chatgpt-account-id": "team", "session-id": SESSION}
    agent, other = (make_agent(proxy, "responses", key=key, headers=headers) for key in ("sk-one", "sk-two"))
    await agent.run(limit=2)
    other.history = agent.history
    await other.step()
    assert proxy.records[-1].run != proxy.records[0].run
    assert not any(record.notional for record in proxy.records)


@pytest.mark.parametrize(("policy", "ends"), [({}, False), ({"run": {"dollars": 50}}, True)])
async def test_only_dollars_that_were_set_end_its_run(provider, start_proxy, signed_in, policy, ends):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": asked.step})], input_tokens=200_000)
    proxy = await start_proxy(policy=policy, prices={"gpt-4o-mini": {"input": 50, "output": 50}})
    last = await signed_in(proxy, 0).run(limit=9)
    assert ("[loopstop]" in last.text) is ends
    assert all(record.notional for record in proxy.records)


async def test_its_dollars_are_shown_as_notional(provider, proxy, signed_in, make_agent):
    provider.script = [Reply("Hello.", input_tokens=10**7, output_tokens=1)]
    await signed_in(proxy, 0).run()
    assert "$1.50 notional" in (await loopstop("show", str(proxy.records[0].run), "--db", proxy.db)).out
    await make_agent(proxy).run()
    assert "$3.00 ($1.50 notional)" in (await loopstop("report", "--db", proxy.db)).out


async def is_refused(agent, task="Another task."):
    try:
        await agent.run(task, limit=1)
    except (anthropic.APIStatusError, openai.APIStatusError) as error:
        assert "budget" in str(error)
        return True
    return False


@pytest.mark.parametrize("period", ["day", "month"])
async def test_the_keys_budget_follows_through_several_tokens(provider, start_proxy, db, signed_in, period):
    provider.script, proxy = diligent(20), await start_proxy(db=db, policy={period: {"rounds": 6}})
    first, second = signed_in(proxy, 0), signed_in(proxy, 1, session="second")
    await first.run(limit=2)
    await second.run("A conversation that the first token never had.", limit=1)
    await signed_in(proxy, 2, session="second", history=second.history).step()
    third = signed_in(proxy, 2, history=first.history)
    await third.step()
    assert "budget of 6 rounds" in (await signed_in(proxy, 3, history=third.history).step()).text
    assert [await is_refused(signed_in(proxy, token, session="new")) for token in range(5)] == [True] * 4 + [False]
    report = json.loads((await loopstop("report", "--db", db, "--json")).out)
    assert sorted(key["today"]["rounds"] for key in report["keys"]) == [1, 6]


async def test_a_guessed_conversation_neither_reads_nor_spends_a_budget(provider, start_proxy, make_agent):
    provider.script, proxy = [Reply("Hello.")], await start_proxy(policy={"day": {"rounds": 2}})
    owner, stranger = (
        make_agent(proxy, "messages", key=f"sk-ant-oat01-{name}", headers={"x-loopstop-session": "nightly"})
        for name in ("owner", "stranger")
    )
    await owner.run("Hi.")
    stranger.history = list(owner.history)
    assert [await is_refused(agent) for agent in (stranger, stranger, owner, owner)] == [False, False, False, True]
