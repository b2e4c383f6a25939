"""The overview and the search, in Chromium."""

import time

import openai
import pytest

from loopstop.analysis.wording import count
from loopstop.proxy.routing.keys import new_key
from loopstop.store import issued_keys
from loopstop.store.issued_keys import IssuedKey
from tests.admin import ask, named
from tests.past import sha256
from tests.provider import Call, Reply, diligent, stubborn


async def first_thing(page):
    return await page.locator("#overview > *").first.inner_text()


async def search(page, text):
    """The ids of the runs that it finds."""
    await page.get_by_label("Search").fill(text)
    async with page.expect_navigation():
        await page.get_by_label("Search").press("Enter")
    return [
        int(run.removeprefix("run-")) for run in await page.locator("tbody tr").evaluate_all("r => r.map(e => e.id)")
    ]


def searching(steps):
    return lambda asked: stubborn()(asked) if asked.step < steps else Reply("Done.")


async def test_what_enforcing_would_save_is_totalled_and_leads_to_the_runs(
    provider, start_proxy, make_agent, page, visit
):
    keys = {name: {"sha256": sha256(name)} for name in ("ci", "research")}
    proxy = await start_proxy(profile="observe", keys=keys, policy={"run": {"rounds": 12}})
    for key, name, steps in (("ci", "endless", 99), ("research", "slow", 14), ("research", "brief", 6)):
        provider.script = searching(steps)
        await make_agent(proxy, key=key, **named(name)).run(limit=16)
    observed = (await ask(proxy, "/overview"))["observed"]
    least, most = (count(observed[end]["tokens"]) for end in ("sure_saving", "saving"))

    await visit(proxy)
    total, *by_key = await page.locator("#observed tbody tr").all()
    cells = await total.locator("td").all_inner_texts()
    assert [cell.split("\n")[-1] for cell in cells] == ["2 runs", "1", "1 run", "1", f"{least} to {most} tokens"]
    assert sorted([await row.locator("th").inner_text() for row in by_key]) == ["ci", "research"]

    for key, cell, names in (
        ("All keys", 0, ["slow", "endless"]),
        ("ci", 0, ["endless"]),
        ("All keys", 1, ["slow"]),
        ("research", 2, ["brief"]),
    ):
        await visit(proxy)
        row = page.locator("#observed tr", has=page.get_by_role("rowheader", name=key, exact=True))
        await row.locator("td").nth(cell).get_by_role("link").click()
        await page.wait_for_url("**/runs?*")
        assert await page.locator(".who a").all_inner_texts() == names


async def test_totals_show_the_tokens_that_their_dollars_leave_out(provider, proxy, make_agent, page, visit):
    provider.script = diligent(steps=1, input_tokens=400_000, output_tokens=1_000)
    agent = make_agent(proxy, model="gpt-4o")
    await agent.run(limit=1)
    agent.options["model"] = "home-made"
    await agent.step()

    await visit(proxy)
    for total in (page.get_by_role("link", name="Spend $"), page.locator(".key .who"), page.locator(".key .budgets")):
        text = await total.inner_text()
        assert "$1.01" in text
        assert "401k" in text
        assert "unpriced" in text
    for path in ("/runs", f"/runs/{proxy.records[0].run}"):
        assert "$1.01\n+ 401k unpriced tokens" in await visit(proxy, path)


async def test_a_provider_that_refuses_every_request_comes_first(provider, proxy, make_agent, page, visit):
    provider.script = [Reply("Incorrect API key.", status=401)]
    for _ in range(5):
        with pytest.raises(openai.AuthenticationError):
            await make_agent(proxy).run()

    await visit(proxy)
    assert "failing with HTTP 401. The last 5 requests" in await first_thing(page)
    assert "HTTP 401" in await visit(proxy, "/runs")
    assert "Healthy" not in await page.locator("#standing").inner_text()

    provider.script = [Reply("Hello.")]
    await make_agent(proxy).run()
    assert "HTTP 401" not in await visit(proxy)
    assert "Healthy" in await page.locator("#standing").inner_text()


async def test_a_spent_budget_comes_first_until_it_is_raised(provider, start_proxy, make_agent, page, visit):
    def with_budget(tokens):
        return start_proxy(keys={"ci": {"sha256": sha256("sk-test"), "policy": {"day": {"tokens": tokens}}}})

    proxy, provider.script = await with_budget(3_000), diligent(steps=30)
    assert "daily budget" in (await make_agent(proxy).run()).text

    await visit(proxy)
    assert "The daily budget of key ci had too little left for a request" in await first_thing(page)
    await visit(proxy, "/review")
    assert "Budget short" in await page.locator("#standing").inner_text()
    assert "The daily budget of key ci" not in await visit(await with_budget(6_000))


async def test_open_breakers_name_their_tool_and_lead_to_their_sessions(provider, start_proxy, make_agent, page, visit):
    proxy = await start_proxy(policy={"tools": {"fetch": {"backoff": "0s", "breaker": {"outages": 2}}}})
    hosts = {"alpha": "one.example", "beta": "one.example", "gamma": "two.example"}
    for session, host in hosts.items():
        provider.script = lambda asked, host=host: Reply(calls=[Call("fetch", {"url": f"https://{host}/{asked.step}"})])
        await make_agent(proxy, tools={"fetch": lambda _: "Error: 503 Service Unavailable"}, **named(session)).run(
            limit=3
        )

    targets = []
    for session in hosts:
        await visit(proxy)
        row = page.get_by_role("link", name=f"fetch in session {session}")
        targets.append((await row.locator("small").first.inner_text()).split(" · ")[0])
        await row.click()
        await page.wait_for_url("**/runs?session=*")
        assert await page.locator(".who a").all_inner_texts() == [session]
    assert targets[0] == targets[1] != targets[2]


async def test_an_issued_key_has_one_row_that_says_if_it_is_revoked(
    provider, start_proxy, make_agent, past, page, visit, tmp_path
):
    (tmp_path / "key").write_text("sk-held")
    proxy = await start_proxy(upstream="main", upstreams={"main": {"url": provider.url, "key_file": f"{tmp_path}/key"}})
    provider.script = [Reply("Hello.", input_tokens=90, output_tokens=10)]

    async def issue_and_use():
        key = new_key()
        await issued_keys.add(past, IssuedKey(sha256(key), "ci", None, time.time()))
        await make_agent(proxy, key=key).run()

    async def rows():
        await visit(proxy)
        return [" ".join(text.split()[:3]) for text in await page.locator(".key .who").all_inner_texts()]

    await issue_and_use()
    await issued_keys.revoke(past, "ci", time.time())
    assert await rows() == ["ci Revoked 100"]
    await issue_and_use()
    assert await rows() == ["ci 200 tokens,"]
    await page.locator(".key").get_by_role("link", name="ci").click()
    await page.wait_for_url("**/runs?key=ci")
    assert await page.locator("tbody tr").count() == 2


async def test_a_renamed_key_has_one_row_and_keeps_its_runs(start_proxy, make_agent, page, visit):
    before, after = [await start_proxy(keys={name: {"sha256": sha256("sk-test")}}) for name in ("zulu", "alpha")]
    await make_agent(before).run()
    await visit(after)
    assert await page.locator(".key .who b").all_inner_texts() == ["alpha"]
    await make_agent(after).run()

    await visit(after, "/runs?key=alpha")
    assert await page.locator(".who small").all_inner_texts() == ["gpt-4o-mini · alpha"] * 2
    await visit(after, "/runs")
    assert await search(page, "Alpha") == await search(page, "zulu") == [after.records[0].run, before.records[0].run]


async def test_a_run_is_found_by_what_its_stop_says_or_by_its_link(provider, proxy, make_agent, page, visit):
    for _ in range(3):
        await make_agent(proxy).run()
    run = proxy.records[1].run
    await visit(proxy, "/runs")

    for text in (f" {run} ", f"`loopstop show {run}`.", f"{proxy.url}/loopstop/runs/{run}#step-1"):
        assert await search(page, text) == [run]


async def test_a_name_in_utf_8_is_one_session_shown_and_found_as_sent(start_proxy, http, db, page, visit):
    proxy, body = await start_proxy(db=db), {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi."}]}
    await http.post(f"{proxy.url}/v1/chat/completions", json=body, headers={"x-loopstop-session": "café".encode()})
    for name in ("café", "CAFÉ", "cafe"):
        await http.post(f"{proxy.url}/s/{name}/v1/chat/completions", json=body)
    runs = [record.run for record in await proxy.recorded(4)]

    await visit(proxy, "/runs")
    for text in ("café", "CAFÉ", "fÉ"):
        assert await search(page, text) == runs[2::-1]
    assert await page.locator(".who a").all_inner_texts() == ["CAFÉ", "café", "café"]
    assert "2 runs in this session" in await visit(proxy, f"/runs/{runs[0]}")
