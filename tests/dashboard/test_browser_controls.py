"""Stopping, resuming and enforcing, as the pages tell them in Chromium."""

from tests.admin import ask, latest_run, named
from tests.past import sha256
from tests.provider import diligent, stubborn

OBSERVED = {"keys": {"ci": {"sha256": sha256("sk-test"), "policy": {"enforce": False}}}}
ENFORCED = {"keys": {"ci": {"sha256": sha256("sk-test")}}}


async def press(page, button, then):
    await page.get_by_role("button", name=button).click()
    await page.get_by_text(then).first.wait_for()


async def test_a_session_that_is_stopped_and_sends_nothing_is_listed_as_stopped(
    provider, proxy, make_agent, page, visit
):
    provider.script = diligent()
    await make_agent(proxy).run(limit=2)

    await visit(proxy, f"/runs/{proxy.records[0].run}")
    await press(page, "Stop session", "Stopped by an operator after step 1")

    await visit(proxy, "/runs")
    assert "Stopped\tBy an operator" in (await page.locator("tbody tr").inner_text()).replace("\n", "")
    assert "No run matches" in await visit(proxy, "/runs?status=active")
    assert "0 running" in await visit(proxy)


async def test_a_resumed_run_leads_to_the_run_that_followed(provider, proxy, make_agent, page, visit):
    provider.script = diligent(steps=9)
    agent = make_agent(proxy, **named("nightly"))
    await agent.run(limit=2)

    for asks_while_stopped in (False, True):
        old = proxy.records[-1].run
        await visit(proxy, f"/runs/{old}")
        await press(page, "Stop session", "do not reach the provider")
        if asks_while_stopped:
            await agent.step()
            agent.say("Go on.")
        await press(page, "Resume session", "it starts afresh")
        await agent.step()
        await agent.step()
        new = proxy.records[-1].run

        text = await visit(proxy, f"/runs/{old}")
        assert "was resumed" in text
        assert "starts afresh" not in text
        assert await page.get_by_role("link", name=str(new)).is_visible()
        for path, row in (("/runs", f"#run-{old}"), ("", f"#stop-{old}")):
            await visit(proxy, path)
            assert "resumed" in (await page.locator(row).inner_text()).lower()
            await page.locator(row).get_by_role("link", name="The run that followed").click()
            await page.wait_for_url(f"**/runs/{new}")


async def test_resuming_an_old_run_leaves_the_live_one_untouched(provider, proxy, make_agent, page, visit):
    provider.script = stubborn()
    agent = make_agent(proxy, **named("nightly"))
    await agent.run()
    old, provider.script = proxy.records[-1].run, diligent(steps=20)
    await agent.run("Read the pages instead.", limit=3)
    live = proxy.records[-1]

    await visit(proxy, f"/runs/{old}")
    await press(page, "Resume session", "This session was resumed")
    await agent.step()

    assert (proxy.records[-1].run, proxy.records[-1].run_spend.rounds) == (live.run, live.run_spend.rounds + 1)
    await visit(proxy, "/runs")
    assert await page.locator("tbody .status").all_inner_texts() == ["Active", "Stopped"]


async def test_a_run_that_is_ended_once_its_key_is_enforced_reads_as_stopped(
    provider, start_proxy, make_agent, page, visit
):
    budget = {"policy": {"run": {"rounds": 3}}}
    observing, enforcing = await start_proxy(**OBSERVED, **budget), await start_proxy(**ENFORCED, **budget)
    provider.script = diligent(steps=20)
    agent = make_agent(observing)
    await agent.run(limit=5)
    path = f"/runs/{observing.records[0].run}"

    assert "Would have been stopped" in await visit(observing, path)
    assert "balanced profile, not enforced" in await page.locator("#standing").inner_text()
    await visit(observing)
    assert "not enforced for key ci" in await page.locator("#standing").inner_text()
    assert "This key is enforced now" in await visit(enforcing, path)

    agent.client.base_url = f"{enforcing.url}/v1"
    assert "[loopstop]" in (await agent.step()).text
    text = await visit(enforcing, path)
    assert "Stopped after step 5: round budget" in text
    assert await page.locator(".timeline .event b").all_inner_texts() == [
        "Would have asked for a closing answer",
        "From here on, the key was enforced",
        "Stopped",
    ]
    assert (await ask(enforcing, "/overview"))["stops"] == [{"reason": "rounds", "stopped": 1, "would_stop": 0}]
    await press(page, "Stop session", "Its requests do not reach the provider")


async def test_a_run_whose_key_is_no_longer_enforced_is_not_said_to_be_stopped(
    provider, start_proxy, make_agent, page, visit
):
    budget = {"policy": {"run": {"rounds": 4}}}
    enforcing, observing = await start_proxy(**ENFORCED, **budget), await start_proxy(**OBSERVED, **budget)
    provider.script = diligent(steps=20)
    agent = make_agent(enforcing)
    await agent.run(limit=2)

    assert "This key is only observed now" in await visit(observing, f"/runs/{enforcing.records[0].run}")
    await press(page, "Stop session", "its requests still reach the provider")
    assert (await latest_run(observing))["status"] == "active"
    await press(page, "Resume session", "This session was resumed")

    agent.client.base_url = f"{observing.url}/v1"
    for _ in range(4):
        assert (await agent.step()).calls
    assert "Would have been stopped after step 3" in await visit(observing, f"/runs/{enforcing.records[0].run}")
    assert await page.locator("h1 .pill").inner_text() == "Would stop"


async def test_a_run_that_was_ended_stays_so_when_it_goes_on_observed(provider, start_proxy, make_agent, visit):
    budget = {"policy": {"run": {"rounds": 3}}}
    enforcing, observing = await start_proxy(**ENFORCED, **budget), await start_proxy(**OBSERVED, **budget)
    provider.script = diligent(steps=20)
    agent = make_agent(enforcing)
    await agent.run()

    agent.client.base_url = f"{observing.url}/v1"
    await agent.run("No tool calls found.", limit=3)

    text = await visit(observing, f"/runs/{enforcing.records[0].run}")
    assert "Stopped after step 2: round budget" in text
    assert "It went on for 2 more steps" in text
    assert "This key is only observed now" in text


async def test_the_answer_that_ended_a_run_is_no_further_step(provider, proxy, make_agent, page, visit):
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run()
    steps = proxy.records[-1].step
    for _ in range(2):
        assert "[loopstop]" in (await agent.run("No tool calls found.", limit=1)).text

    await visit(proxy, f"/runs/{proxy.records[0].run}")

    assert await page.locator(".step").count() == steps == (await latest_run(proxy))["steps"]
    assert await page.locator(".timeline .stop").count() == 1
    assert "2 times" in await page.locator(".timeline .again").inner_text()


async def test_signing_out_closes_the_dashboard_to_that_browser(proxy, page, visit):
    await visit(proxy, "/runs")

    await page.get_by_role("button", name="Sign out").click()

    await page.get_by_label("Admin token").wait_for()
    assert await page.context.cookies() == []
    assert (await page.request.get(f"{proxy.url}/loopstop/api/runs")).status == 401
