"""Double clicks, presses that fail and long pastes, in Chromium."""

import sqlite3
from contextlib import closing

import pytest

from tests.admin import ask
from tests.past import add_run
from tests.provider import diligent, stubborn


async def refresh(page):
    """Has the page update itself now, and waits until it has."""
    await page.evaluate("refresh()")


async def press_twice(page, button, how):
    """The second press comes when the page has already changed. It is one gesture, though only one says so."""
    await button.hover()
    await button.focus()
    async with page.expect_response(lambda response: response.request.method == "POST"):
        await (page.keyboard.down("Enter") if how == "held key" else page.mouse.down())
        if how != "held key":
            await page.mouse.up()
    await page.evaluate("latest")
    if how == "held key":
        await page.wait_for_function("() => !document.querySelector('[aria-disabled]')")
        await page.keyboard.down("Enter")
        await page.keyboard.up("Enter")
    else:
        count = 2 if how == "double click" else 1
        await page.mouse.down(click_count=count)
        await page.mouse.up(click_count=count)
    await page.evaluate("latest")


@pytest.mark.parametrize("how", ["double click", "two taps", "held key"])
async def test_two_presses_in_one_gesture_count_once(provider, proxy, make_agent, past, page, visit, how):
    provider.script = diligent()
    await make_agent(proxy).run(limit=2)
    session, stopped = f"/sessions/{proxy.records[0].session}", await add_run(past, stop="loop")
    if how == "two taps":  # the time between them must not depend on the machine
        await page.clock.install(time=0)
        await page.clock.pause_at(1_000)

    for button, is_held in (("Stop session", True), ("Resume session", False)):
        await visit(proxy, f"/runs/{proxy.records[0].run}")
        await press_twice(page, page.get_by_role("button", name=button), how)
        assert (await ask(proxy, session))["held"] is is_held

    for path, mark in ((f"/runs/{stopped}", "wrong"), ("/review", None)):
        await visit(proxy, path)
        form = page.locator(f"form[action*='/{stopped}/']").first
        await press_twice(page, form.get_by_role("button", name="Wrong"), how)
        assert (await ask(proxy, f"/runs/{stopped}"))["run"]["review"] == mark


async def test_the_warning_of_a_failed_stop_stays_until_a_stop_goes_through(proxy, past, page, visit):
    await visit(proxy, f"/runs/{await add_run(past, ago=0)}")
    stop, warning = page.get_by_role("button", name="Stop session"), page.get_by_role("alert")
    await page.route("**/stop?*", lambda route: route.abort(), times=1)

    await stop.click()
    await warning.wait_for()
    await refresh(page)

    assert "“Stop session” did not go through" in await warning.inner_text()
    await stop.click()
    await page.get_by_text("An operator stopped this session").wait_for()
    await warning.wait_for(state="hidden")


async def test_a_failed_press_gives_the_cause_and_can_be_dismissed(proxy, past, page, visit):
    await visit(proxy, f"/runs/{await add_run(past, ago=0)}")
    with closing(sqlite3.connect(proxy.db)) as store, store:
        store.execute("DELETE FROM sessions")

    await page.get_by_role("button", name="Stop session").dispatch_event("click")

    await page.get_by_role("alert").get_by_text("There is no such session").wait_for()
    await page.get_by_role("button", name="Dismiss").click()
    assert await page.get_by_role("alert").count() == 0


async def test_a_press_after_signing_out_elsewhere_is_not_lost_in_silence(proxy, past, page, visit):
    await visit(proxy, f"/runs/{await add_run(past, ago=0, finished=1)}")
    await page.context.clear_cookies()

    await page.get_by_role("button", name="Stop session").click()
    await refresh(page)

    assert "did not go through. You are signed out" in await page.get_by_role("alert").inner_text()


@pytest.mark.parametrize(("before", "after"), [(1_500, 0), (100_000, 0), (100_000, 100_000)])
async def test_a_pasted_answer_finds_its_run(provider, proxy, make_agent, page, visit, before, after):
    provider.script = stubborn()
    answer = (await make_agent(proxy).run()).text
    await make_agent(proxy).run("Another task.")
    await visit(proxy, "/runs")

    for text, rows in ((answer, [f"run-{proxy.records[0].run}"]), ("Nothing of ours.", [])):
        await page.get_by_label("Search").fill(f"{'é' * before}\n{text}\n{'x' * after}")
        async with page.expect_navigation():
            await page.get_by_label("Search").press("Enter")
        assert await page.get_by_role("heading", name="Runs", exact=True).is_visible()
        assert await page.locator("tbody tr").evaluate_all("rows => rows.map(row => row.id)") == rows
