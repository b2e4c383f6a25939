import html
import re

from tests.provider import Reply, diligent, stubborn


async def events(operator, proxy, requests):
    run = (await proxy.recorded(requests))[-1].run
    page = (await operator.get(f"/runs/{run}")).text
    return re.findall(r'class="event (\w+)">', page), html.unescape(page)


async def test_the_way_up_the_ladder_is_told_one_event_at_a_time(provider, proxy, make_agent, operator):
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run()

    kinds, _ = await events(operator, proxy, len(agent.heard))

    assert (kinds[0], kinds[-1]) == ("notice", "stop")
    assert kinds.index("opinion") == kinds.index("refusal") - 1
    assert kinds.count("refusal") == sum(record.refusals for record in proxy.records) > 0


async def test_an_observed_run_shows_what_would_have_happened_and_what_came_after(
    provider, start_proxy, make_agent, operator
):
    proxy = await start_proxy(profile="observe")
    provider.script = stubborn()
    await make_agent(proxy).run(limit=65)

    kinds, page = await events(operator, proxy, 65)

    assert kinds.count("stop") == 1
    assert "Would have been stopped" in page
    assert "Would have sought a second opinion" in page
    assert re.search(r"It went on for \d+ more steps", page)


async def test_a_providers_errors_are_one_line_however_often_they_are_retried(
    provider, proxy, make_agent, operator, http
):
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run(limit=1)
    provider.script = [Reply("Overloaded.", status=529)]
    for _ in range(3):
        await http.post(f"{proxy.url}/v1/chat/completions", json={"model": "gpt-4o-mini", "messages": agent.history})

    kinds, page = await events(operator, proxy, 4)

    assert kinds == ["failure"]
    assert "HTTP 529" in page
    assert "3 times" in page


async def test_a_fork_points_to_the_run_that_holds_its_first_steps(provider, proxy, make_agent, operator):
    provider.script = diligent()
    parent, fork = make_agent(proxy), make_agent(proxy)
    await parent.run(limit=3)
    fork.history = [*parent.history[:4], parent.history[4] | {"content": "Another page altogether."}]
    await fork.step()

    _, page = await events(operator, proxy, 4)

    assert f'branched off <a href="/loopstop/runs/{proxy.records[0].run}">' in page
    assert re.findall(r'id="step-(\d+)"', page) == ["2"]


async def test_a_history_first_met_half_way_shows_every_step(provider, proxy, make_agent, operator):
    provider.script = diligent(steps=5)
    elsewhere, agent = make_agent(provider), make_agent(proxy)
    await elsewhere.run(limit=3)
    agent.history = elsewhere.history
    await agent.step()

    _, page = await events(operator, proxy, 1)

    assert re.findall(r'id="step-(\d+)"', page) == ["1", "2", "3"]


async def test_a_rescue_stands_before_the_refusals_of_its_own_answers(provider, start_proxy, make_agent, operator):
    proxy = await start_proxy(policy={"rescue": {"model": "gpt-4o"}})
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run()

    kinds, page = await events(operator, proxy, len(agent.heard))

    assert kinds[-7:] == ["refusal", "notice", "rescue", "refusal", "refusal", "failure", "stop"]
    assert "Rescue ended: gpt-4o made no progress" in page


async def test_the_overview_leads_to_the_runs_that_were_rescued(provider, start_proxy, make_agent, operator):
    proxy = await start_proxy(policy={"rescue": {"model": "gpt-4o"}})
    provider.script = lambda asked: Reply("Found.") if asked.model == "gpt-4o" else stubborn()(asked)
    await make_agent(proxy).run()
    rescued = proxy.records[-1].run
    provider.script = diligent()
    await make_agent(proxy).run()

    link = re.search(r'href="/loopstop([^"]+)">Their runs', (await operator.get("")).text)[1]
    page = (await operator.get(html.unescape(link))).text

    assert re.findall(r'<tr id="run-(\d+)"', page) == [str(rescued)]
    assert "<span>Finished by the stronger model</span>" in page
