"""The dashboard in Chromium, as an operator uses it."""

import time

from tests.admin import token
from tests.past import add_run, insert
from tests.provider import diligent, stubborn

MARKUP = '<img src=x onerror="document.title=1">' * 5


async def test_an_operator_finds_a_stop_reads_why_resumes_and_reviews_it(provider, proxy, make_agent, page):
    provider.script = diligent()
    await make_agent(proxy, headers={"x-loopstop-session": "healthy"}).run()
    provider.script = stubborn()
    agent = make_agent(proxy, headers={"x-loopstop-session": "stuck"})
    await agent.run()
    notices = [*dict.fromkeys(notice for asked in provider.asked for notice in asked.notices)]  # folded ones too
    for _ in range(2):  # three stops in a row lock the session
        await agent.run("Try again.")

    await page.goto(f"{proxy.url}/loopstop/sign-in?token={token()}")
    assert token() not in page.url
    await page.get_by_role("link", name="Runs", exact=True).click()
    await page.get_by_role("link", name="Stopped").click()
    await page.wait_for_url("**/runs?status=stopped")
    assert await page.get_by_role("link", name="healthy", exact=True).count() == 0
    await page.get_by_role("link", name="stuck").last.click()

    assert "loop" in await page.get_by_role("region", name="Why").inner_text()
    assert await page.locator("blockquote").all_inner_texts() == notices
    await page.get_by_role("link", name="repeats step 1").first.click()
    assert await page.locator(":target").get_attribute("id") == "step-1"

    await page.get_by_role("button", name="Resume session").click()
    await page.get_by_text("This session was resumed").wait_for()
    provider.script = diligent()
    assert (await agent.run("Go on.")).text == "All pages are read."

    await page.get_by_role("link", name="Review").click()
    await page.get_by_role("button", name="Wrong").first.click()
    await page.get_by_role("region", name="Marked").get_by_role("button", name="Wrong", pressed=True).wait_for()
    assert await page.get_by_text("1 wrong").is_visible()


async def test_a_folders_name_stays_text_on_every_page(provider, start_proxy, make_agent, visit):
    provider.script, proxy, folder = stubborn(), await start_proxy(folders=True), "<img src=x onerror=alert(1)>"
    agent = make_agent(proxy, headers={"originator": "codex"})
    await agent.run(f"<environment_context><cwd>/src/{folder}</cwd></environment_context> Find the report.")
    for path in ("", "/runs", "/review", f"/runs/{proxy.records[0].run}"):
        assert f"Codex in {folder}" in await visit(proxy, path)


async def test_a_deep_link_asks_for_the_token_and_the_list_then_keeps_itself_current(proxy, past, page):
    await page.goto(f"{proxy.url}/loopstop/runs")
    await page.get_by_label("Admin token").fill(token())
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_text("No runs yet").wait_for()
    await page.get_by_label("Search").fill("half-typed")

    await add_run(past, ago=0, name="newcomer")
    await page.get_by_role("link", name="newcomer").wait_for()
    assert await page.get_by_label("Search").input_value() == "half-typed"

    await page.get_by_label("Reason").select_option("loop")
    await page.get_by_text("No run matches").wait_for()
    await proxy.stop()
    await page.get_by_text("stopped updating").wait_for()


async def test_untrusted_text_stays_text_and_fits_a_phone(proxy, past, page):
    untrusted = dict.fromkeys(("name", "key", "tool", "excerpt", "model", "finding", "awaited_tool"), MARKUP)
    stopped = await add_run(past, "ppsss", stop="loop", **untrusted)
    stalled = await add_run(past, due_at=time.time() - 5, **untrusted)
    breaker = {"owner": "k", "circuit": 1, "key": "k", "tool": MARKUP, "outages": 5, "since": 0.0}
    await past.write(lambda tx: insert(tx, "breakers", breaker | {"open_until": time.time() + 60}))
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{proxy.url}/loopstop/sign-in?token={token()}")

    for path in ("", "/runs", f"/runs?key={MARKUP}&search={MARKUP}", f"/runs/{stopped}", f"/runs/{stalled}", "/review"):
        await page.goto(f"{proxy.url}/loopstop{path}")
        assert "<img src=x" in await page.locator("main").inner_text()
        assert await page.locator("main img").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360, path
