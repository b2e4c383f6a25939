"""A subscription's windows: the reserve that ends a run, the alert, and what the store keeps."""

import asyncio
import json
import time
from datetime import UTC, datetime

import anthropic
import pytest

from loopstop.store import opened_store
from tests.admin import ask, receiving
from tests.commands import loopstop
from tests.provider import Call, Reply

HOOK = "Stop hook feedback:\n[./check.sh]: The tests do not pass yet."
SUBAGENT = {"x-claude-code-agent-id": "a1"}


class Plan:
    """A model that reads new pages for as long as it may. Each answer reports the windows in `used`."""

    def __init__(self):
        self.used, self.resets_at, self.pages = {"5h": 50}, int(time.time()) + 7200, 0

    def __call__(self, asked):
        headers = {}
        for name, used in self.used.items():
            prefix = f"anthropic-ratelimit-unified-{name}"
            headers |= {f"{prefix}-utilization": str(used / 100), f"{prefix}-reset": str(self.resets_at)}
        if "read" not in asked.tools:
            return Reply("I read some of the pages.", headers=headers)
        self.pages += 1
        return Reply(calls=[Call("read", {"page": self.pages})], headers=headers)


@pytest.fixture
def plan(provider):
    provider.script = Plan()
    return provider.script


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy(policy={"plan_reserve": "10%"})


@pytest.fixture
def signed_in(make_agent):
    def signed_in(proxy, token=0, *, session="main", history=(), headers=None, **options):
        headers = {"x-claude-code-session-id": session} | (headers or {})
        metadata = {"user_id": json.dumps({"account_uuid": "u1"})}
        agent = make_agent(
            proxy, "messages", key=f"sk-ant-oat01-{token}", headers=headers, metadata=metadata, **options
        )
        agent.history = list(history)
        return agent

    return signed_in


async def run_into_the_reserve(agent, plan):
    """Its last answer is the first to show that the window is low."""
    await agent.run(limit=2)
    plan.used["5h"] = 93
    assert (await agent.step()).calls
    return agent


async def goes_on(agent):
    return all([(await agent.step()).calls for _ in range(3)])


async def stored(proxy):
    async with opened_store(proxy.db) as store:
        return [tuple(row) for row in await store.read("SELECT name, used, seen_at FROM plan_windows ORDER BY name")]


async def test_a_run_ends_with_a_closing_answer_and_a_new_message_goes_on(proxy, plan, signed_in, stream):
    agent = await run_into_the_reserve(signed_in(proxy, stream=stream), plan)
    last = await agent.step()
    assert (last.action, last.headers["x-loopstop-reason"]) == ("finish", "plan_reserve")
    assert f"resets on {datetime.fromtimestamp(plan.resets_at, UTC):%Y-%m-%d at %H:%M} UTC" in last.text
    assert "I read some of the pages." in last.text and "Send a new message to go on." in last.text
    agent.say("Go on.")
    assert await goes_on(agent)


async def test_chatgpt_has_a_reserve_too(provider, proxy, plan, make_agent):
    def script(asked):
        reply, values = plan(asked), {"used-percent": 70 + 8 * asked.step, "window-minutes": 10080}
        reply.headers = {f"x-codex-primary-{name}": str(value) for name, value in values.items()}
        reply.headers["x-codex-primary-reset-after-seconds"] = "9000"
        return reply

    provider.script = script
    agent = make_agent(proxy, "responses", key="e30.e30.c2ln", headers={"chatgpt-account-id": "team"})
    assert "7d window is 94% used" in (await agent.run()).text


async def test_a_message_may_use_a_window_that_only_its_answer_shows_to_be_low(proxy, plan, signed_in):
    plan.used = {"5h": 95, "7d": 80}
    agent = signed_in(proxy)
    assert (await agent.run(limit=4)).calls
    plan.used["7d"] = 91
    await agent.step()
    assert "7d window" in (await agent.step()).text


async def test_a_message_between_steps_may_use_the_reserve(proxy, plan, signed_in):
    agent = await run_into_the_reserve(signed_in(proxy), plan)
    agent.say("Read the appendix first.")
    assert await goes_on(agent)


async def test_the_permission_ends_with_the_period(proxy, plan, signed_in):
    plan.used["5h"] = 95
    agent = signed_in(proxy)
    await agent.run(limit=2)
    plan.resets_at += 5 * 3600
    await agent.step()
    assert (await agent.step()).action == "finish"


async def test_a_window_that_has_reset_ends_nothing(proxy, plan, signed_in):
    agent = signed_in(proxy)
    await agent.run(limit=2)
    plan.used["5h"], plan.resets_at = 99, time.time() + 1
    await agent.step()
    await asyncio.sleep(1)
    assert await goes_on(agent)


async def test_other_runs_end_at_once_and_another_conversations_message_frees_none(proxy, plan, signed_in):
    other = signed_in(proxy)
    await other.run("Another task.", limit=2)
    await run_into_the_reserve(signed_in(proxy), plan)
    assert (await signed_in(proxy).run("A third task.", limit=3)).calls
    assert (await other.step()).action == "finish"


async def test_a_window_of_another_model_ends_nothing(proxy, plan, signed_in):
    agent = signed_in(proxy)
    await agent.run(limit=2)
    plan.used["7d_opus"] = 99
    await signed_in(proxy, session="other").run(limit=1)
    del plan.used["7d_opus"]
    assert await goes_on(agent)


async def test_sub_agents_end_with_their_run_and_share_its_permission(proxy, plan, signed_in):
    main, early = signed_in(proxy), signed_in(proxy, headers=SUBAGENT)
    await early.run("Look at the tests.", limit=2)
    await run_into_the_reserve(main, plan)
    await signed_in(proxy, tools={}).run("Write a title for this conversation.")
    assert (await early.step()).action == "finish"
    with pytest.raises(anthropic.APIStatusError, match="5h window"):
        await signed_in(proxy, headers=SUBAGENT).run("Look at the docs.")
    await main.step()
    await main.run("Go on.", limit=1)
    assert (await signed_in(proxy, headers=SUBAGENT).run("Look at the code.", limit=3)).calls


async def test_a_summary_passes_and_frees_nothing(proxy, plan, signed_in):
    agent = await run_into_the_reserve(signed_in(proxy), plan)
    side = signed_in(proxy, history=agent.history)
    assert (await side.run("CRITICAL: Respond with TEXT ONLY. Sum up.", limit=1)).action == "pass"
    assert (await agent.step()).action == "finish"


@pytest.mark.parametrize("message", [HOOK, "<task-notification>The build is done.</task-notification>"])
async def test_a_message_that_the_client_wrote_does_not_open_the_reserve(provider, proxy, plan, signed_in, message):
    agent = await run_into_the_reserve(signed_in(proxy), plan)
    await agent.step()
    asked = len(provider.asked)
    with pytest.raises(anthropic.APIStatusError, match="resets on"):
        await agent.run(message)
    assert len(provider.asked) == asked
    agent.history[-1] = {"role": "user", "content": [{"type": "text", "text": message}]}
    agent.say("Go on.")
    assert await goes_on(agent)


async def test_a_stop_hook_keeps_the_permission_of_its_run(provider, proxy, plan, signed_in):
    plan.used["5h"] = 95
    agent = signed_in(proxy)
    await agent.run(limit=2)
    provider.script = [Reply("Done.")]
    await agent.step()
    provider.script = plan
    agent.say(HOOK)
    assert await goes_on(agent)


async def test_it_holds_across_replicas_and_tokens_and_alerts_once(start_proxy, db, plan, signed_in):
    async with receiving() as receiver:
        one, two = [await start_proxy(db=db, policy={"plan_reserve": "10%"}, webhook=receiver.url) for _ in range(2)]
        agent = await run_into_the_reserve(signed_in(one), plan)
        agent = signed_in(two, 1, history=agent.history)
        assert (await agent.step()).action == "finish"
        await agent.run("Go on.", limit=1)
        plan.used["5h"] = 97
        assert await goes_on(signed_in(one, 2, history=agent.history))
        assert (await signed_in(two, 2, headers=SUBAGENT).run("Look at the code.", limit=2)).calls
        await signed_in(two, 3, session="other").run(limit=1)
        plan.resets_at += 5 * 3600
        await signed_in(two, 3, session="other").run(limit=2)
        await one.stop()
        await two.stop()
    alerts = [each["text"] for each in receiver.messages if each["loopstop"]["kind"] == "plan_window"]
    assert sorted("93% used" in text for text in alerts) == [False, True]


async def test_a_stranger_who_names_the_account_ends_no_run(proxy, plan, signed_in):
    agent = signed_in(proxy)
    await agent.run(limit=2)
    plan.used["5h"] = 99
    await signed_in(proxy, "stranger").run(limit=1)
    plan.used["5h"] = 50
    assert await goes_on(agent)


async def test_observe_only_records(provider, start_proxy, plan, signed_in):
    proxy = await start_proxy(profile="observe", policy={"plan_reserve": "10%"})
    assert await goes_on(await run_into_the_reserve(signed_in(proxy), plan))
    assert [(each.reason, each.enforced) for each in proxy.records if each.action != "pass"] == [
        ("plan_reserve", False)
    ]
    assert not provider.asked[-1].notices


async def test_without_a_reserve_it_only_alerts_and_stores_what_has_changed(start_proxy, plan, signed_in, http):
    proxy = await start_proxy()
    agent = await run_into_the_reserve(signed_in(proxy), plan)
    [first] = await stored(proxy)
    plan.used["5h"] = 92.6
    assert await goes_on(agent)
    assert await stored(proxy) == [first] and first[:2] == ("5h", 93)
    plan.used["5h"] = 95
    await agent.step()
    assert (await stored(proxy))[0][1] == 95
    assert 'loopstop_alerts_total{kind="plan_window"} 1.0' in (await http.get(f"{proxy.url}/metrics")).text


async def test_an_api_key_has_no_windows(proxy, plan, make_agent):
    assert await goes_on(await run_into_the_reserve(make_agent(proxy, "messages"), plan))
    assert await stored(proxy) == []


async def test_the_stop_is_shown_with_the_setting_that_lifts_it(proxy, plan, signed_in):
    await (await run_into_the_reserve(signed_in(proxy), plan)).step()
    shown = await loopstop("show", str(proxy.records[0].run), "--db", proxy.db, "--mark", "wrong")
    text = " ".join(shown.out.split())
    assert "Stopped after step 3: plan reserve" in text and "5h window is 93% used" in text
    assert '[policy] plan_reserve = "none"' in text
    run = await ask(proxy, f"/runs/{proxy.records[0].run}")
    assert (run["run"]["reason"], run["remedy"]["setting"]) == ("plan_reserve", '[policy]\nplan_reserve = "none"')
