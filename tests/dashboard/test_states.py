"""Sequences through a real proxy, and what the pages, the API and the commands then say."""

import html
import re
import time
from urllib.parse import urlsplit

import openai
import pytest

from loopstop.analysis.reports.units import first_day, midnight
from loopstop.store import open_store
from loopstop.telemetry.stalls import claim_stalls
from tests.admin import ask, named, token, visitor
from tests.commands import in_process
from tests.past import DAY, add_run
from tests.provider import Call, Reply, diligent, stubborn

QUICK_READS = {"tools": {"read": {"timeout": "1ms"}}}


async def page_text(proxy, path=""):
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as client:
        markup = (await client.get(path)).raise_for_status().text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


async def command(proxy, *arguments):
    return await in_process(*arguments, "--db", proxy.db)


async def status(proxy, folder):
    config = folder / "status.toml"
    config.write_text(f"port = {urlsplit(proxy.url).port}")
    return await command(proxy, "status", "--config", config)


async def all_that_is_said(proxy, run):
    pages = [await page_text(proxy, path) for path in ("", "/runs", "/review", f"/runs/{run}")]
    return pages + [await command(proxy, *words) for words in (["runs"], ["show", run], ["report"])]


async def run_of(proxy, run):
    return (await ask(proxy, f"/runs/{run}"))["run"]


async def control(proxy, *actions):
    for action in actions:
        await ask(proxy, f"/sessions/{proxy.records[0].session}/{action}", "POST")


async def assert_not_followed(proxy, run):
    assert (await run_of(proxy, run))["followed_by"] is None
    for text in await all_that_is_said(proxy, run):
        assert "went on in" not in text
        assert "The run that followed" not in text


async def wait(proxy, seconds):
    store = await open_store(proxy.db)
    sql = "UPDATE runs SET last_at = last_at - ?, due_at = due_at - ?"
    await store.write(lambda tx: tx.fetch(sql, seconds, seconds))
    await store.close()


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_an_agent_has_gone_on_only_once_it_is_answered(provider, start_proxy, make_agent, db, is_resumed):
    proxy, provider.script = await start_proxy(db=db), stubborn()
    agent = make_agent(proxy, **named("nightly"))
    await agent.run()
    stopped = proxy.records[-1].run
    await control(proxy, *["resume"] * is_resumed)

    provider.script = [Reply("No credit.", status=402)]
    with pytest.raises(openai.APIStatusError):
        await agent.run("Read the pages instead.")
    await assert_not_followed(proxy, stopped)

    provider.script = diligent(steps=20)
    await agent.step()
    assert (await run_of(proxy, stopped))["followed_by"] == str(proxy.records[-1].run)


async def test_an_agent_that_a_budget_turns_away_has_not_gone_on(provider, start_proxy, make_agent):
    proxy, provider.script = await start_proxy(policy={"session": {"rounds": 3}}), diligent(steps=20)
    agent = make_agent(proxy, **named("nightly"))
    await agent.run()
    stopped = proxy.records[-1].run
    await control(proxy, "resume")

    with pytest.raises(openai.APIStatusError, match="402"):
        await agent.run("Go on.")

    await assert_not_followed(proxy, stopped)
    assert "The budget that stopped it still applies" in await page_text(proxy, f"/runs/{stopped}")


@pytest.mark.parametrize("other", ["conversation", "sub-agent", "summary"])
async def test_anothers_run_is_not_the_agent_going_on(provider, proxy, make_agent, other):
    provider.script = stubborn()
    agent = make_agent(proxy, **named("nightly"))
    await agent.run()
    stopped, provider.script = proxy.records[-1].run, [Reply("Here it is.")]
    await control(proxy, "resume")

    second = make_agent(proxy, **named("nightly"))
    if other != "conversation":
        second.history = agent.history.copy()
        helper = {"extra_headers": {"x-claude-code-agent-id": "helper"}}
        second.options |= helper if other == "sub-agent" else {"tool_choice": "none"}
    await second.run("Sum up the notes.")

    await assert_not_followed(proxy, stopped)


async def test_an_agent_that_goes_on_follows_each_of_its_stops(provider, proxy, make_agent):
    provider.script = stubborn()
    agent = make_agent(proxy, **named("nightly"))
    await agent.run()
    first = proxy.records[-1].run
    await control(proxy, "stop")
    with pytest.raises(openai.APIStatusError, match="402"):
        await agent.run("Try again.")
    await control(proxy, "resume")

    provider.script = diligent(steps=20)
    await agent.step()

    runs = (await ask(proxy, "/runs?status=stopped"))["runs"]
    assert str(first) in {run["id"] for run in runs}
    assert {run["followed_by"] for run in runs} == {str(proxy.records[-1].run)}


@pytest.mark.parametrize("script", [diligent(steps=40), stubborn()], ids=["by an operator", "by the guard"])
async def test_a_session_that_is_stopped_again_is_not_resumed(provider, start_proxy, make_agent, db, script):
    proxy, provider.script = await start_proxy(db=db), script
    agent = make_agent(proxy)
    await agent.run(limit=12)
    run = proxy.records[0].run

    await control(proxy, "stop", "resume", "stop")

    assert (await run_of(proxy, run))["resumed_at"] is None
    for text in await all_that_is_said(proxy, run):
        assert "resumed" not in text.lower().replace("until it is resumed", "")

    assert "Resumed the session" in await command(proxy, "resume", run)
    assert ", resumed" in await page_text(proxy, "/runs")
    provider.script = diligent(steps=40)
    assert (await agent.run("Go on.", limit=1)).calls
    assert (await run_of(proxy, run))["followed_by"] == str(proxy.records[-1].run)


async def test_resume_says_whether_it_changed_anything(provider, proxy, make_agent):
    provider.script = stubborn()
    await make_agent(proxy, **named("nightly")).run()
    provider.script = diligent()
    await make_agent(proxy, **named("nightly")).run("Read the pages.")  # which ends the stops in a row

    assert "Resumed the session" in await command(proxy, "resume", "nightly")
    assert "Nothing to resume" in await command(proxy, "resume", "nightly")


@pytest.mark.parametrize("seconds", [60, 3600, DAY - 60])
async def test_a_run_is_stalled_for_as_long_as_it_hangs(provider, start_proxy, make_agent, db, tmp_path, seconds):
    proxy, provider.script = await start_proxy(db=db, policy=QUICK_READS), diligent()
    await make_agent(proxy).run(limit=1)
    run = proxy.records[0].run

    await wait(proxy, seconds)

    assert (await run_of(proxy, run))["status"] == "stalled"
    assert "Waiting for read" in await page_text(proxy, "?days=1")
    assert "The result of read was due" in await command(proxy, "show", run)
    assert "Stalled" in await status(proxy, tmp_path)
    await control(proxy, "stop")
    assert (await ask(proxy, "/overview"))["stalled_runs"] == []


async def test_a_result_is_not_overdue_while_the_model_thinks_about_it(provider, start_proxy, make_agent, past):
    proxy, provider.script = await start_proxy(policy={"tools": {"read": {"timeout": "1h"}}}), diligent()
    agent, seen = make_agent(proxy), []
    await agent.run(limit=2)

    async def think(_):
        await wait(proxy, 3700)
        seen.extend([(await ask(proxy, "/overview"))["stalled_runs"], await claim_stalls(past, time.time())])
        return Reply("Done.")

    provider.script = think
    await agent.step()

    assert seen == [[], []]


async def test_a_run_that_hangs_after_an_observed_stop_is_overdue(provider, start_proxy, make_agent):
    proxy = await start_proxy(profile="observe", policy=QUICK_READS | {"run": {"rounds": 2}})
    provider.script = diligent(steps=20)
    await make_agent(proxy).run(limit=4)

    await wait(proxy, 60)

    assert [run["status"] for run in (await ask(proxy, "/overview"))["stalled_runs"]] == ["would_stop"]
    assert "The result of read was due" in await page_text(proxy, f"/runs/{proxy.records[0].run}")


async def test_today_has_the_runs_that_began_before_midnight(proxy, past):
    now = time.time()
    began = now - midnight(first_day(now, 1)) + 600
    await add_run(past, ago=began, stop="loop")
    working = await add_run(past, ago=began, last_at=now)
    stopped = await add_run(past, ago=began, stop="operator", stopped_at=now)
    rescue = "INSERT INTO rescues VALUES (1, ?, 'gpt-4o', 1, 1, 'progress', 1, 100, 0)"
    await past.write(lambda tx: tx.fetch(rescue, working))

    today = await ask(proxy, "/overview?days=1")

    assert (today["runs"], today["by_status"]["active"], today["rescues"]["runs"]) == (2, 1, 1)
    assert today["stops"] == [{"reason": "operator", "stopped": 1, "would_stop": 0}]
    assert {int(run["id"]) for run in (await ask(proxy, "/runs?days=1"))["runs"]} == {working, stopped}
    assert "2 runs since" in await command(proxy, "report", "--days", 1)


@pytest.mark.parametrize("scope", ["session", "key"])
@pytest.mark.parametrize("profile", ["balanced", "observe"])
async def test_an_observed_breaker_says_that_it_refuses_nothing(provider, start_proxy, make_agent, profile, scope):
    settings = {"backoff": "0s", "breaker": {"outages": 2, "scope": scope}}
    proxy = await start_proxy(profile=profile, policy={"tools": {"fetch": settings}})
    provider.script = lambda asked: Reply(calls=[Call("fetch", {"url": f"https://one.example/{asked.step}"})])
    await make_agent(proxy, tools={"fetch": lambda _: "Error: 503 Service Unavailable"}).run(limit=3)

    is_observed = profile == "observe"
    assert [each["enforced"] for each in (await ask(proxy, "/overview"))["open_breakers"]] == [not is_observed]
    for text in (await page_text(proxy), await command(proxy, "report")):
        assert ("Would be open" in text) is is_observed


async def test_an_observed_run_is_not_said_to_be_advised(provider, start_proxy, make_agent):
    proxy, provider.script = await start_proxy(profile="observe"), stubborn()
    agent = make_agent(proxy)
    await agent.run(limit=1)
    while not proxy.records[-1].state:
        await agent.step()
    store = await open_store(proxy.db)
    await store.write(lambda tx: tx.fetch("UPDATE runs SET asked_step = NULL"))
    await store.close()

    assert "Loop, would be " in await page_text(proxy, "/runs")


async def test_a_budgets_stop_is_never_put_down_to_missing_embeddings(provider, start_proxy, make_agent, db):
    proxy, provider.script = await start_proxy(db=db, policy={"user": {"day": {"rounds": 3}}}), diligent(steps=20)
    await make_agent(proxy, user="ann").run()
    run = proxy.records[0].run

    review = await ask(proxy, "/review")

    assert (review["degraded"], [each["id"] for each in review["sample"]]) == ([], [str(run)])
    assert (await ask(proxy, "/overview"))["degraded_stops"] == 0
    assert "Stopped after step 2: user's daily round budget" in await page_text(proxy, f"/runs/{run}")


@pytest.mark.parametrize(("scope", "ago", "applies"), [("user.day", 0, True), ("team.month", 32 * DAY, False)])
async def test_a_budget_still_applies_after_a_resume_only_until_it_resets(proxy, past, scope, ago, applies):
    run = await add_run(past, stop="rounds", stop_scope=scope, ago=ago)
    assert ("A resume resets no budget" in await page_text(proxy, f"/runs/{run}")) is applies

    await command(proxy, "resume", run)

    assert ("The budget that stopped it still applies" in await page_text(proxy, f"/runs/{run}")) is applies


@pytest.mark.parametrize(("ago", "is_live"), [(0, True), (3600, False)])
async def test_an_observed_run_can_be_followed_only_while_it_goes_on(proxy, past, ago, is_live):
    run = await add_run(past, "ppp", stop="loop", enforced=0, stopped_step=1, ago=ago)

    assert ("Follow" in await page_text(proxy, f"/runs/{run}")) is is_live


async def test_a_rescue_is_told_by_how_it_ends(provider, start_proxy, make_agent):
    proxy = await start_proxy(policy={"rescue": {"model": "gpt-4o"}})
    provider.script = lambda asked: (diligent(steps=20) if asked.model == "gpt-4o" else stubborn())(asked)
    agent = make_agent(proxy)
    await agent.run(limit=1)
    while not proxy.records[-1].rescue:
        await agent.step()
    assert "Rescue begun" in await page_text(proxy, "/runs")

    provider.script = lambda asked: Reply("No.", status=404) if asked.model == "gpt-4o" else diligent(steps=20)(asked)
    await agent.step()

    for text in (await page_text(proxy, "/runs"), await command(proxy, "runs")):
        assert "Rescue failed" in text


async def test_an_unnamed_session_has_one_id_which_works_only_with_its_key(provider, proxy, make_agent):
    provider.script = [Reply("Hello.")]
    session = (await make_agent(proxy).run()).headers["x-loopstop-session"]
    run = proxy.records[0].run

    assert session == proxy.records[0].session == (await run_of(proxy, run))["session"]
    for text in (await page_text(proxy, f"/runs/{run}"), await command(proxy, "show", run)):
        assert set(re.findall(r"\b[0-9a-f]{16,}\b", text)) == {session, str(run)}

    await make_agent(proxy, **named(session)).run("Another task.")
    await make_agent(proxy, key="sk-other", **named(session)).run("Another task.")
    assert [record.session == session for record in proxy.records] == [True, True, False]


async def test_a_run_is_found_by_its_whole_answer_however_long(provider, start_proxy, make_agent, db):
    proxy, provider.script = await start_proxy(db=db), stubborn()
    answer = "The agent said: " * 3_500 + (await make_agent(proxy).run()).text
    run = str(proxy.records[0].run)

    assert [each["id"] for each in (await ask(proxy, "/runs", params={"search": answer[-9_000:]}))["runs"]] == [run]
    assert run in await command(proxy, "runs", answer)
    assert run in await command(proxy, "show", answer)
    assert "No run matches" in await command(proxy, "runs", answer[:55_000])


async def test_an_end_user_is_shown_and_found_by_name(provider, start_proxy, make_agent, db, tmp_path):
    proxy, provider.script = await start_proxy(db=db), stubborn()
    runs = {}
    for user in ("Ann_1@example.com", "Bob <b>Ölçer</b>"):
        await make_agent(proxy, user=user).run()
        runs[user] = str(proxy.records[-1].run)

    for user, run in runs.items():
        assert (await run_of(proxy, run))["user"] == user
        assert all(user in text for text in await all_that_is_said(proxy, run))
    assert "Ann_1@example.com" in await status(proxy, tmp_path)
    ann, bob = ([run] for run in runs.values())
    for wanted, expected in (
        ({"search": "ANN_1@"}, ann),
        ({"search": "öLÇ"}, bob),
        ({"search": "nn%"}, []),
        ({"user": "Ann_1@example.com"}, ann),
        ({"user": "Ann"}, []),
    ):
        assert [run["id"] for run in (await ask(proxy, "/runs", params=wanted))["runs"]] == expected


async def test_an_observed_loop_is_running_until_a_person_breaks_in(provider, start_proxy, make_agent, db, tmp_path):
    proxy, provider.script = await start_proxy(db=db, profile="observe"), stubborn()
    agent = make_agent(proxy)
    await agent.run(limit=70)
    loop = proxy.records[0].run
    assert (await run_of(proxy, loop))["status"] == "would_stop"
    assert "Running: 1" in await status(proxy, tmp_path)
    assert "1 running" in await page_text(proxy)

    provider.script = [Reply("Very well.")]
    await agent.run("Leave that. Please tell me about our employee handbook instead.")

    assert (await run_of(proxy, loop))["followed_by"] == str(proxy.records[-1].run)
    assert "Running: nothing" in await status(proxy, tmp_path)
    assert "0 running" in await page_text(proxy)


async def test_an_interrupted_run_is_not_active(provider, start_proxy, make_agent):
    proxy, provider.script = await start_proxy(profile="observe"), stubborn()
    agent = make_agent(proxy)
    await agent.run(limit=6)

    provider.script = [Reply("Very well.")]
    await agent.run("Leave that. Please tell me about our employee handbook instead.")

    assert [run["status"] for run in (await ask(proxy, "/runs"))["runs"]] == ["finished", "idle"]


@pytest.mark.parametrize("scope", ["session", "key"])
@pytest.mark.parametrize(
    ("profile", "changes", "shown"),
    [("observe", {}, [False]), ("balanced", {"outages": 0}, []), ("balanced", {}, [True])],
    ids=["observed now", "turned off", "unchanged"],
)
async def test_a_breaker_follows_the_present_policy(provider, start_proxy, make_agent, scope, profile, changes, shown):
    def policy(**changes):
        return {"tools": {"fetch": {"backoff": "0s", "breaker": {"outages": 2, "scope": scope} | changes}}}

    proxy = await start_proxy(policy=policy())
    provider.script = lambda asked: Reply(calls=[Call("fetch", {"url": f"https://one.example/{asked.step}"})])
    await make_agent(proxy, tools={"fetch": lambda _: "Error: 503 Service Unavailable"}).run(limit=3)

    later = await start_proxy(db=proxy.db, profile=profile, policy=policy(**changes))

    assert [each["enforced"] for each in (await ask(later, "/overview"))["open_breakers"]] == shown


@pytest.mark.parametrize(("tokens", "said"), [(1_000, None), (12_000, "had too little left for a request")])
async def test_one_large_request_does_not_spend_a_budget(provider, start_proxy, make_agent, tokens, said):
    proxy = await start_proxy(policy={"day": {"tokens": 50_000, "rounds": 3}})
    provider.script = lambda _: Reply("Hello.", input_tokens=tokens)
    await make_agent(proxy).run()
    with pytest.raises(openai.APIStatusError, match="tokens"):
        await make_agent(proxy).run("word " * 60_000)

    spent, text = (await ask(proxy, "/overview"))["problems"]["spent"], await page_text(proxy)

    assert [each["budget"]["measure"] for each in spent] == (["tokens"] if said else [])
    assert "has run out" not in text and "is spent" not in text
    assert not said or said in text


async def test_a_budget_with_nothing_left_has_run_out(provider, start_proxy, make_agent):
    proxy, provider.script = await start_proxy(policy={"day": {"rounds": 1}}), [Reply("Hello.")]
    await make_agent(proxy).run()

    text = await page_text(proxy)

    assert "Budget spent" in text and "has run out" in text and "Its day is spent" in text


@pytest.mark.parametrize(("reason", "counted"), [("loop", 1), ("operator", 0), ("plan_reserve", 0), ("subagents", 0)])
async def test_only_a_detected_stop_is_put_down_to_missing_embeddings(proxy, past, reason, counted):
    await add_run(past, stop=reason, degraded=1)

    assert (await ask(proxy, "/overview"))["degraded_stops"] == counted
