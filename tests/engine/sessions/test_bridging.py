"""A loop does not escape by starting a new run, and work that only looks like one is left alone."""

import asyncio
import json

import openai
import pytest

from tests.provider import Call, Reply, stubborn
from tests.provider.agent import read

NAMED = {"x-loopstop-session": "night-job"}
SUMMARY = "The user wants the report. I have begun to read the pages, and must look at them again."


async def until_ended(attempt, limit):
    """How many attempts it took until one was ended, or None."""
    for count in range(1, limit + 1):
        try:
            if (await attempt()).action in ("finish", "stop"):
                return count
        except openai.APIStatusError:
            return count
    return None


async def test_a_hook_that_sends_the_agent_back_for_ever_is_one_run(provider, proxy, make_agent):
    provider.script = [Reply("All is done.")]
    agent = make_agent(proxy)
    await agent.run()
    assert await until_ended(lambda: agent.run(f"Hook {len(agent.heard)}: the task is not finished."), 15)
    assert len({record.run for record in proxy.records}) <= 3


async def test_a_person_with_new_requests_starts_a_new_run_each_time(provider, start_proxy, make_agent):
    provider.script = [Reply("Done.")]
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 3}}))
    assert await until_ended(lambda: agent.run(read(len(agent.heard))[:30]), 30) is None
    assert provider.opinions == []


async def test_go_on_is_no_loop_while_each_run_gets_somewhere(provider, start_proxy, make_agent):
    provider.script = lambda asked: (
        Reply("Done.") if asked.step % 2 else Reply(calls=[Call("read", {"page": asked.step})])
    )
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 4}}))
    assert await until_ended(lambda: agent.run("Go on."), 30) is None


@pytest.mark.parametrize("same_pages", [True, False])
@pytest.mark.parametrize("headers", [NAMED, None])
async def test_evidence_follows_a_summary(provider, proxy, make_agent, dialect, headers, same_pages):
    def script(asked):
        page = asked.step if same_pages else len(provider.asked)
        # Without a session's name, only a long summary in new words shows where a request belongs.
        summary = SUMMARY if headers else f"{read(len(provider.asked))}. {read(-len(provider.asked))}."
        return Reply(calls=[Call("read", {"page": page})]) if "read" in asked.tools else Reply(summary)

    provider.script, agent = script, make_agent(proxy, dialect, headers=headers)
    tools, ended = agent.tools, False
    agent.say("Find the report.")
    for _ in range(6):
        agent.tools = tools
        if ended := await until_ended(agent.step, 3):
            break
        agent.tools = {}
        if dialect == "messages":
            agent.history[-1]["content"].append({"type": "text", "text": "Summarize the conversation."})
        else:
            agent.say("Summarize the conversation.")
        summary = (await agent.step()).text
        agent.history = [{"role": "user", "content": f"This continues earlier work. Summary: {summary}"}]
    assert bool(ended) is same_pages
    assert len({record.run for record in proxy.records}) == 1


async def test_evidence_follows_a_compaction_item(provider, proxy, make_agent):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": len(agent.heard) % 2})])
    agent = make_agent(proxy, "responses")
    agent.say("Find the report.")
    for _ in range(6):
        if ended := await until_ended(agent.step, 3):
            break
        compacted = await agent.client.responses.compact(model="gpt-4o-mini", input=agent.history)
        agent.history = [
            agent.history[0],
            {"type": "compaction", "encrypted_content": compacted.output[-1].encrypted_content},
        ]
    assert ended
    assert len({record.run for record in proxy.records if record.run}) == 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("headers", [NAMED, None])
async def test_a_history_that_is_rebuilt_in_one_message_is_one_run(
    provider, start_proxy, make_agent, headers, replicas
):
    def script(_):
        return Reply(json.dumps({"goal": f"Open the details of the company, try {len(steps)}", "click": 12}))

    provider.script, steps = script, []
    agents = [make_agent(await start_proxy(), tools={}, headers=headers) for _ in range(replicas)]

    async def attempt():
        agent = agents[len(steps) % replicas]
        agent.history = []
        heard = await agent.run(f"Find the filing date.\nHistory:\n{''.join(steps)}\nPage: one button.")
        steps.append(f"{heard.text}\nClicked it.\n")
        return heard

    assert await until_ended(attempt, 40)


async def test_a_rebuilt_history_with_long_answers_is_followed_from_page_to_page(provider, proxy, make_agent):
    fields = {"evaluation": read(1)[:120], "memory": read(2)[:150], "goal": read(3)[:120]}
    provider.script = [Reply(json.dumps({"thinking": read(4), **fields}))]
    agent = make_agent(proxy, tools={}, response_format={"type": "json_object"})
    for step in range(4):
        agent.history, steps = [], "\n".join([*fields.values()] * step)
        await agent.run(f"Find the date.\nHistory:\n{steps}\nPage:\n{read(step + 10)}")
    assert len({record.run for record in proxy.records}) == 1


async def test_a_rebuilt_history_is_followed_once_it_has_steps_whatever_comes_after_them(provider, proxy, make_agent):
    provider.script = [Reply(json.dumps({"goal": "Look again"}))]
    agent = make_agent(proxy, tools={}, response_format={"type": "json_object"})
    for step, name in enumerate(["Ann"] * 4 + ["Bob"]):
        agent.history, steps, page = [], "Look again\nClicked it.\n" * step, read(max(step, 1))
        await agent.run(f"Use the browser. Be brief. Find {name}.\nHistory:\n{steps}Page:\n{page}")
    assert [record.run == proxy.records[0].run for record in proxy.records] == [True] * 4 + [False]


async def test_a_batch_under_one_template_is_no_history(provider, proxy, make_agent):
    provider.script = [Reply("This review is clearly a positive one.")]
    agent = make_agent(proxy, tools={}, headers=NAMED)

    async def attempt():
        agent.history = []
        return await agent.run(f"Classify the review. Be brief. Use one sentence.\n{read(len(agent.heard))[:40]}.")

    assert await until_ended(attempt, 60) is None
    assert len({record.run for record in proxy.records}) == 60


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(("headers", "ends"), [(NAMED, True), (None, False)])
async def test_one_request_for_ever_ends_in_a_named_session(provider, proxy, make_agent, headers, ends, steps_before):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": asked.step})])
    agent = make_agent(proxy, headers=headers)
    agent.say("Find it.")
    await until_ended(agent.step, steps_before)
    history = agent.history

    async def attempt():
        agent.history = history.copy()
        return await agent.step()

    assert bool(await until_ended(attempt, 40)) is ends


@pytest.mark.parametrize(("reply", "workers"), [(Reply("Seven."), 1), (Reply(calls=[Call("read")], delay=0.01), 3)])
async def test_sampling_is_no_loop(provider, proxy, make_agent, reply, workers):
    provider.script = [reply]

    async def sample(agent):
        for _ in range(45):
            agent.history = [{"role": "user", "content": "Pick a number."}]
            assert (await agent.step()).action == "pass"

    await asyncio.gather(*(sample(make_agent(proxy, headers=NAMED)) for _ in range(workers)))


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("text", ["I will open it.", "I will open it, try {}.", ""])
@pytest.mark.parametrize("keeps_all", [False, True])
async def test_a_client_that_sends_each_answer_back_without_its_call_is_ended(
    provider, proxy, make_agent, steps_before, text, keeps_all
):
    provider.script = lambda _: Reply(text.format(len(provider.asked)), [Call("read", {"page": len(provider.asked)})])
    agent = make_agent(proxy)
    agent.say("Open the calculator.")
    await until_ended(agent.step, steps_before)
    history = agent.history.copy()

    async def attempt():
        heard = await agent.step()
        texts = [each.text for each in agent.heard[steps_before if keeps_all else -1 :]]
        agent.history = [*history, *({"role": "assistant", "content": each} for each in texts)]
        return heard

    assert await until_ended(attempt, 20)
    assert len({record.run for record in proxy.records}) == 1


async def test_jobs_with_one_prompt_that_each_drop_a_call_once_are_no_loop(provider, proxy, make_agent):
    provider.script = [Reply("I will open it.", [Call("read")])]
    agent = make_agent(proxy)
    for _ in range(20):
        agent.history = []
        await agent.run("Open the calculator.", limit=1)
        agent.history[1:] = [{"role": "assistant", "content": "I will open it."}]
        assert (await agent.run("Try again.", limit=1)).action == "pass"
    assert len({record.session for record in proxy.records}) == 20


async def test_samples_that_differ_are_neither_a_loop_nor_one_long_run(provider, start_proxy, make_agent):
    provider.script = lambda _: Reply(calls=[Call("read", {"page": len(provider.asked)})])
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 10}}), headers=NAMED)
    for _ in range(70):
        agent.history = []
        assert (await agent.run("Invent a page number.", limit=1)).action == "pass"


@pytest.mark.parametrize(("result", "ends"), [("Error: the token is revoked", True), ("4 jobs are waiting", False)])
async def test_a_task_that_is_started_again_after_each_failure_ends(provider, proxy, make_agent, result, ends):
    provider.script = lambda asked: (
        Reply("That is all.") if asked.step or "push" not in asked.tools else Reply(calls=[Call("push")])
    )
    agent = make_agent(proxy, tools={"push": lambda _: result}, headers=NAMED)

    async def attempt():
        agent.history = []
        return await agent.run("Deploy the site.")

    assert bool(await until_ended(attempt, 25)) is ends


async def test_the_lock_binds_a_lineage_and_a_healthy_attempt_lifts_it(provider, proxy, make_agent, monkeypatch):
    provider.script = stubborn()
    looping, sibling = make_agent(proxy, headers=NAMED), make_agent(proxy, headers=NAMED)
    for _ in range(3):
        await looping.run("Go on.")
    with pytest.raises(openai.APIStatusError, match="3 times in a row"):
        await looping.run("Go on.")
    assert (await sibling.run("Another task.", limit=1)).action == "pass"

    with monkeypatch.context() as patch:
        patch.setattr("loopstop.guard.lineage.position.LOCK_SECONDS", 0)
        provider.script = lambda asked: (
            Reply("Found.") if asked.history[-1].role == "tool" else Reply(calls=[Call("read")])
        )
        assert (await looping.run("Go on.")).text == "Found."
    provider.script = stubborn()
    for _ in range(2):
        assert (await looping.run("Go on.")).action == "finish"


async def test_a_clock_in_the_system_prompt_does_not_make_a_retry_a_fork(provider, start_proxy, make_agent):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": asked.step})])
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 6}}))
    agent.history = [{"role": "system", "content": "It is 0."}]
    await agent.run(limit=1)
    history = agent.history[1:]

    async def attempt():
        agent.history = [{"role": "system", "content": f"It is {len(agent.heard)}."}, *history]
        return await agent.step()

    assert await until_ended(attempt, 6)


async def test_tasks_that_share_their_first_message_share_no_lock(provider, proxy, make_agent):
    provider.script = stubborn()
    for number in range(5):
        agent = make_agent(proxy, headers=NAMED)
        agent.say("These are the rules of the repository.")
        assert (await agent.run(f"Find report {number}.")).action == "finish"
        assert len(agent.heard) == 4


async def test_a_request_that_resembles_anothers_never_gets_its_text(provider, start_proxy, make_agent):
    provider.script = lambda asked: Reply(
        calls=[Call("read", {"page": "zebrafinch" if len(provider.asked) == 1 else asked.step})]
    )
    proxy = await start_proxy(policy={"run": {"rounds": 4}})
    await make_agent(proxy, "responses", headers=NAMED).run("Help with account 1111.", limit=1)
    other = make_agent(proxy, "responses", headers=NAMED, state="chain")
    last = await other.run("Help with account 2222. They are in a hurry today.")
    assert last.action == "stop"
    assert "zebrafinch" not in last.text
