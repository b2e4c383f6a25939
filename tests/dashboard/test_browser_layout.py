"""What is in view, and in which colour, in Chromium."""

from loopstop.analysis.reports.timeline import WINDOW
from loopstop.guard.spending.spend import DOLLAR
from tests.dashboard.test_browser_reading import is_in_view, top_of
from tests.past import add_run
from tests.provider import Reply, diligent, stubborn


async def test_a_reader_at_the_end_of_a_live_run_follows_it(provider, proxy, make_agent, page, visit):
    provider.script = diligent(steps=400)
    agent = make_agent(proxy, "responses", state="chain")
    await agent.run(limit=2)
    await visit(proxy, f"/runs/{proxy.records[0].run}")

    async def go_on(steps):
        for _ in range(steps):
            await agent.step()
        await page.evaluate("refresh()")
        return page.locator(f"#step-{proxy.records[-1].step}")

    for steps in (20, 200):
        assert await is_in_view(await go_on(steps))
        assert await is_in_view(page.get_by_role("button", name="Stop session"))
    assert await page.locator(".step").count() == WINDOW

    read = page.locator("#step-100")
    await read.evaluate("step => step.scrollIntoView()")
    place = await top_of(read)
    await go_on(5)
    assert await top_of(read) == place

    await page.get_by_role("link", name="Follow").click()
    assert await is_in_view(await go_on(30))


async def test_a_long_run_can_be_paged_from_its_foot(proxy, past, page, visit):
    await visit(proxy, f"/runs/{await add_run(past, 'p' * 700)}?step=1")
    foot = page.get_by_role("navigation", name="More steps").last

    for link, shown in (
        ("Later", "201 to 400"),
        ("Last", "501 to 700"),
        ("Earlier", "301 to 500"),
        ("First", "1 to 200"),
    ):
        assert await top_of(foot) > await top_of(page.locator(".step").last)
        await foot.get_by_role("link", name=link).click()
        await foot.get_by_text(f"Steps {shown} of 700").wait_for()


async def test_no_figure_in_the_list_is_cut_off(proxy, past, page, visit):
    dear = 12_345 * DOLLAR
    for spend in ({"notional": 0}, {"notional": dear}, {"notional": dear // 2, "unpriced": 123_456}):
        await add_run(past, money=dear, tokens=123_456_789, ago=20 * 86_400, **spend)

    for width in (1280, 920, 360):
        await page.set_viewport_size({"width": width, "height": 700})
        assert (await visit(proxy, "/runs")).count("notional") == 2
        cut = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).map(cell => cell.innerText)"
        assert await page.locator("td.number, td.number small").evaluate_all(cut) == []


async def test_only_a_rescue_that_brought_progress_is_green(provider, start_proxy, make_agent, page, visit):
    proxy = await start_proxy(policy={"rescue": {"model": "gpt-4o"}})
    colours = "headings => headings.map(each => [each.innerText, getComputedStyle(each).color])"

    for rescuer, green in (
        (stubborn(), []),
        (lambda _: Reply("No such model.", status=404), []),
        (diligent(steps=9), ["Progress, so back to the run's own model"]),
    ):
        provider.script = lambda asked, rescuer=rescuer: (rescuer if asked.model == "gpt-4o" else stubborn())(asked)
        await make_agent(proxy).run(limit=6)
        await visit(proxy, f"/runs/{proxy.records[-1].run}")
        progress = (await page.locator("b.progress").evaluate_all(colours))[0][1]
        events = await page.locator(".event b").evaluate_all(colours)
        assert any("gpt-4o" in heading for heading, _ in events)
        assert [heading for heading, colour in events if colour == progress] == green
