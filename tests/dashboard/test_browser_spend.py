"""What cost most, and the budgets of keys and teams: on the overview in Chromium, and in `keys list`."""

import asyncio
import json
import time
from contextlib import suppress

import openai
import pytest
from click.testing import CliRunner

from loopstop.analysis.reports.overview import KEYS
from loopstop.cli import main
from loopstop.guard.policy import Scope
from loopstop.store.accounts import day_of
from loopstop.store.payers import period_of
from tests.admin import ask
from tests.past import add_spend, sha256
from tests.provider import Reply

MARKUP = '"><img src=x onerror=alert(1)>'
TOMORROW, NEXT_MONTH = (str(period_of(scope, time.time())[1]) for scope in (Scope.DAY, Scope.MONTH))


async def names(page, dimension):
    return await page.locator(f"#by-{dimension} bdi").all_inner_texts()


async def test_the_overview_says_what_cost_most_on_any_dates(proxy, past, page, visit):
    await add_spend(past, "2026-03-01", 1, key="ci", user="ann", model="small", estimated=0.5)
    await add_spend(past, "2026-03-02", 9, key="shop", user=MARKUP, model="large", team="web", notional=9)
    await add_spend(past, "2026-03-03", 50, key="later")
    assert "Nothing was spent on these days" in await visit(proxy)

    await page.locator("[name=since]").fill("2026-03-01")
    await page.locator("[name=until]").fill("2026-03-02")
    async with page.expect_navigation():
        await page.get_by_role("button", name="Show").click()

    assert [await names(page, each) for each in ("team", "key", "user", "model", "day")] == [
        ["web"],
        ["shop", "ci"],
        [MARKUP, "ann"],
        ["large", "small"],
        ["2026-03-02", "2026-03-01"],
    ]
    assert "$10.00 for 2 requests and 2,000 tokens ($9.00 notional, $0.50 estimated)" in await page.inner_text("#spend")
    assert "2026-03-02 is after the last day" in await visit(proxy, "?since=2026-03-02&until=2026-03-01")


async def test_the_top_spender_is_shown_though_others_are_nearer_to_a_budget(start_proxy, past):
    keys = {f"k{n}": {"sha256": sha256(f"k{n}"), "policy": {"day": {"dollars": 2}}} for n in range(KEYS + 1)}
    proxy = await start_proxy(keys=keys)
    for key, dollars in (dict.fromkeys(keys, 1) | {"whale": 500}).items():
        await add_spend(past, day_of(time.time()), dollars, key=key)

    overview = await ask(proxy, "/overview")

    assert (len(overview["keys"]), overview["keys"][-1]["key"]) == (KEYS, "whale")
    assert overview["costliest"]["by"]["key"][0]["key"] == "whale"


@pytest.mark.parametrize(
    ("own", "of_team", "whose", "until"),
    [
        ("day.rounds = 2, month.rounds = 50", "month.rounds = 50", "Its day", TOMORROW),
        ("day.rounds = 2, month.rounds = 2", "", "Its month", NEXT_MONTH),
        ("day.tokens = 2000, month.tokens = 2001", "", "Its month", NEXT_MONTH),
        ("month.rounds = 50", "day.rounds = 2", "Team web's day", TOMORROW),
        ("day.rounds = 2", "month.rounds = 2", "Team web's month", NEXT_MONTH),
    ],
)
async def test_a_key_is_turned_away_until_the_day_that_its_refusal_names(
    provider, start_proxy, make_agent, page, visit, tmp_path, own, of_team, whose, until
):
    file = tmp_path / "teams.toml"
    file.write_text(f"""
        keys.ci = {{ sha256 = "{sha256("sk-test")}", policy = {{ {own} }} }}
        keys.idle.sha256 = "{sha256("idle")}"
        teams.web = {{ {", ".join(filter(None, ("keys = ['ci', 'idle']", of_team)))} }}""")
    proxy = await start_proxy(config=file)
    provider.script = lambda _: Reply("Hello.", input_tokens=990, output_tokens=10)
    for _ in range(2):
        await make_agent(proxy).run()
    with pytest.raises(openai.APIStatusError, match=f"resets on {until}"):
        await make_agent(proxy).run()
    await proxy.recorded(3)

    def keys_list(*options):
        return CliRunner().invoke(main, ["keys", "list", "--config", str(file), "--db", proxy.db, *options]).stdout

    effect = f"turned away until {until} at 00:00 UTC"
    await visit(proxy)
    assert [effect in text for text in await page.locator(".banner.bad").all_inner_texts()] == [True]
    _, ci, _, _, _, team = (await asyncio.to_thread(keys_list)).splitlines()
    for text in (await page.inner_text("#keys"), ci):
        assert effect in text
        assert f"{whose} is spent" in text or TOMORROW == NEXT_MONTH
    for text in (await page.inner_text("#teams"), team):
        assert "ci, idle" in text
        assert "2,000" in text
        assert (effect in text) == ("Team" in whose)
    _, idle = json.loads(await asyncio.to_thread(keys_list, "--json"))
    assert (idle["teams"], idle["resets"]) == (["web"], until if "Team" in whose else None)


async def test_a_month_that_is_nearly_spent_has_not_run_out_with_the_day(provider, start_proxy, make_agent):
    proxy = await start_proxy(policy={"day": {"tokens": 99_000}, "month": {"tokens": 100_000}})
    provider.script = lambda _: Reply("Hello.", input_tokens=98_990, output_tokens=10)
    for _ in range(2):
        with suppress(openai.APIStatusError):
            await make_agent(proxy).run()

    [spent] = (await ask(proxy, "/overview"))["problems"]["spent"]
    assert (spent["budget"]["scope"], spent["resets"]) == ("day", TOMORROW)
