"""Reading long runs and long lists in Chromium, while they change."""

import json

from tests.admin import ask
from tests.past import add_run
from tests.provider import diligent, stubborn

SUITE = (
    "\x1b[1m=== test session starts ===\x1b[0m\n"
    + "".join(f"tests/test_{number}.py \x1b[32m....\x1b[0m\n" for number in range(300))
    + "\x1b[31mE   AssertionError: <img src=x> is not a picture\x1b[0m\n"
)


async def top_of(locator):
    return round((await locator.bounding_box())["y"])


async def is_in_view(locator):
    box = await locator.bounding_box()
    middle = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    return await locator.evaluate("(own, [x, y]) => own.contains(document.elementFromPoint(x, y))", middle)


async def test_a_live_run_grows_under_a_reader_who_keeps_place_and_focus(provider, proxy, make_agent, page, visit):
    provider.script = diligent(steps=400)
    agent = make_agent(proxy, "responses", state="chain")
    await agent.run(limit=206)
    await visit(proxy, f"/runs/{proxy.records[0].run}")
    await page.keyboard.press("Tab")
    step = page.locator("#step-8")
    await step.evaluate("step => { step.scrollIntoView(); getSelection().selectAllChildren(step) }")
    place, selected = await top_of(step), await page.evaluate("getSelection().toString()")
    await page.get_by_role("button", name="Stop session").evaluate("button => button.focus({preventScroll: true})")

    for _ in range(10):
        await agent.step()
    await page.locator("#step-215").wait_for()

    assert await top_of(step) == place
    assert await page.evaluate("[document.activeElement.innerText, getSelection().toString()]") == [
        "Stop session",
        selected,
    ]
    assert await page.locator(".facts dd").first.inner_text() == "215"


async def test_a_list_keeps_the_readers_place_as_runs_arrive(proxy, past, page, visit):
    runs = [await add_run(past, ago=100 - number) for number in range(40)]
    await visit(proxy, "/runs")
    row = page.locator(f"#run-{runs[15]}")
    await row.get_by_role("link").focus()
    place = await top_of(row)

    newcomer = await add_run(past, ago=0)
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await page.locator(f"#run-{newcomer}").wait_for()

    assert await top_of(row) == place
    assert await row.locator(":focus").count() == 1


async def test_a_long_run_opens_with_its_stop_in_view(proxy, past, page, visit):
    stopped = await add_run(past, "p" * 257 + "sss", stop="loop")
    observed = await add_run(past, "p" * 600, stop="loop", enforced=0, stopped_step=260)

    for run in (stopped, observed):
        await visit(proxy, f"/runs/{run}")
        await page.wait_for_function("() => scrollY > 0")
        assert await is_in_view(page.locator(".timeline .stop"))
        assert await is_in_view(page.get_by_role("heading", name="after step 260"))


async def test_twelve_stops_are_marked_found_and_changed_in_place(proxy, past, page, visit):
    for _ in range(14):
        await add_run(past, "ppsss", stop="loop")
    await visit(proxy, "/review")

    async def mark(row, button):
        await row.scroll_into_view_if_needed()
        row = page.locator(f"#{await row.get_attribute('id')}")
        await row.get_by_role("button", name=button).hover()
        place = await top_of(row)
        await row.get_by_role("button", name=button).click()
        await row.get_by_role("button", name=button, pressed=True).wait_for()
        assert await top_of(row) == place

    for number in range(12):
        await mark(page.locator("#sample article").nth(number), "Right")
    await page.reload()
    marked = page.get_by_role("region", name="Marked").locator("article")
    assert await marked.count() == 12
    await mark(marked.last, "Wrong")

    assert "polling = true" in await marked.last.inner_text()
    assert [(await ask(proxy, "/review"))[count] for count in ("right", "wrong", "others_total")] == [11, 1, 2]
    await page.get_by_role("link", name="1 wrong").click()
    await page.wait_for_url("**/review?mark=wrong*")
    assert await marked.count() == 1


async def test_a_stop_that_is_marked_wrong_shows_its_setting(provider, proxy, make_agent, page, visit):
    provider.script = stubborn("<b>poll</b>")
    await make_agent(proxy, tools={"<b>poll</b>": lambda _: "Nothing."}).run()
    assert "let it pass" not in await visit(proxy, f"/runs/{proxy.records[0].run}")

    await page.get_by_role("button", name="Wrong").click()

    assert (await page.locator(".remedy pre").inner_text()).startswith('[policy.tools."<b>poll</b> #')


async def test_a_mark_that_does_not_reach_the_proxy_says_so(proxy, past, page, visit):
    await add_run(past, stop="loop")
    await visit(proxy, "/review")
    await proxy.stop()

    await page.get_by_role("button", name="Right").click()

    await page.get_by_text("did not go through").wait_for()
    assert await page.get_by_role("button", pressed=True).count() == 0


async def test_a_coloured_test_suite_reads_as_text_from_its_start_to_its_end(
    provider, start_proxy, make_agent, page, visit
):
    proxy = await start_proxy(excerpts=True)
    provider.script = stubborn("bash", {"command": 'cd app\npytest -k "not slow"'})
    await make_agent(proxy, tools={"bash": lambda _: json.dumps({"output": SUITE, "exit_code": 1})}).run(limit=2)

    await visit(proxy, f"/runs/{proxy.records[0].run}")

    result = page.locator("pre.result")
    lines = (await result.inner_text()).splitlines()
    assert lines[:3] == ["output:", "=== test session starts ===", "tests/test_0.py ...."]
    assert lines[-2:] == ["E   AssertionError: <img src=x> is not a picture", "exit_code: 1"]
    assert await result.evaluate("box => box.scrollHeight <= box.clientHeight && !box.children.length")
    assert await page.locator("pre.call").inner_text() == 'bash command:\ncd app\npytest -k "not slow"'
