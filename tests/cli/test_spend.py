"""`loopstop spend` and its API, on what a proxy charged and on made-up days."""

import asyncio
import csv
import io
import json
import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, date, datetime

import pytest
from click.testing import CliRunner

from loopstop.analysis.reports.spend import Period, period_of
from loopstop.cli import main
from loopstop.cli.operations.spend import ROWS
from tests.admin import ask, token, visitor
from tests.past import add_spend, sha256
from tests.provider import Reply, stubborn

MARCH = ("--since", "2026-03-01", "--until", "2026-03-31")
FIGURES = ["requests", "tokens", "dollars", "notional_dollars", "estimated_dollars", "unpriced_tokens"]


@pytest.fixture
def spend(db):
    return lambda *arguments: asyncio.to_thread(CliRunner().invoke, main, ["spend", "--db", db, *map(str, arguments)])


@pytest.fixture
def sheet(spend):
    async def sheet(*arguments):
        return list(csv.reader(io.StringIO((await spend("--csv", *arguments)).stdout)))

    return sheet


async def test_what_the_proxy_charged_adds_up_by_any_names(provider, start_proxy, make_agent, db, spend, sheet):
    proxy = await start_proxy(
        db=db,
        keys={name: {"sha256": sha256(name)} for name in ("shop", "ci")},
        teams={"web": {"keys": ["shop"]}},
        prices={"small": {"input": 1, "output": 1}, "large": {"input": 10, "output": 10}},
    )
    provider.script = lambda _: Reply("Hello.", input_tokens=900, output_tokens=100)
    requests = [("shop", "ann", "large"), ("shop", "ann", "small"), ("shop", None, "small"), ("ci", "bob", "home-made")]
    for key, user, model in requests:
        await make_agent(proxy, key=key, model=model, **({"user": user} if user else {})).run()
    await proxy.recorded(len(requests))

    today = str(datetime.now(UTC).date())
    assert await sheet("--by", "team,key,user,model,day") == [
        ["team", "key", "user", "model", "day", *FIGURES],
        ["web", "shop", "ann", "large", today, "1", "1000", "0.01", "0", "0", "0"],
        ["web", "shop", "", "small", today, "1", "1000", "0.001", "0", "0", "0"],
        ["web", "shop", "ann", "small", today, "1", "1000", "0.001", "0", "0", "0"],
        ["", "ci", "bob", "home-made", today, "1", "1000", "0", "0", "0", "1000"],
    ]
    assert [row[:4] for row in (await sheet("--by", "user"))[1:]] == [
        ["ann", "2", "2000", "0.011"],
        ["", "1", "1000", "0.001"],
        ["bob", "1", "1000", "0"],
    ]
    written = json.loads((await spend("--by", "model", "--by", "team", "--json")).stdout)
    assert [(row["model"], row["team"]) for row in written["rows"]] == [
        ("large", "web"),
        ("small", "web"),
        ("home-made", ""),
    ]
    assert written["total"] == dict(zip(FIGURES, (4, 4000, 0.012, 0, 0, 1000), strict=True))
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as operator:
        assert (await operator.get("/api/spend?by=model,team")).json() == written
        limited = (await operator.get("/api/spend?by=model,team&limit=1")).json()
        by_user = [(await operator.get(f"/api/spend?by=user{limit}")).json() for limit in ("", "&limit=2")]
    assert limited == written | {"rows": written["rows"][:1]}
    assert by_user[1] == by_user[0] | {"rows": by_user[0]["rows"][:2]}


async def test_opinions_rescues_and_metered_requests_count_once_for_a_key_in_two_teams(
    provider, start_proxy, make_agent, http, db, sheet
):
    usage, prices = {"input_tokens": 900, "output_tokens": 100}, {"own": 1, "wise": 10, "strong": 100, "vectors": 1000}
    proxy = await start_proxy(
        db=db,
        keys={"ci": {"sha256": sha256("sk-test")}},
        teams={name: {"keys": ["ci"], "month": {"dollars": 100}} for name in ("all", "web")},
        prices={model: {"input": price, "output": price} for model, price in prices.items()},
        policy={"opinion": {"model": "wise"}, "rescue": {"model": "strong"}},
    )
    looping = stubborn()
    provider.script = lambda asked: replace(looping(asked), **usage)
    provider.opinion = lambda _: Reply("STUCK", **usage)
    agent = make_agent(proxy, model="own", user="ann")
    await agent.run()
    body, headers = {"model": "vectors", "input": "A word.", "user": "ann"}, {"authorization": "Bearer sk-test"}
    embedded = (await http.post(f"{proxy.url}/v1/embeddings", json=body, headers=headers)).json()["usage"]
    await proxy.recorded(len(agent.heard) + 1)

    asked = Counter(each.model for each in (*provider.asked, *provider.opinions))
    tokens = {model: 1000 * asked[model] for model in prices} | {"vectors": embedded["total_tokens"]}
    bill = {model: tokens[model] * price / 1e6 for model, price in prices.items()}
    _, *rows = await sheet("--by", "team,user,model")
    assert {tuple(row[:3]): (int(row[4]), float(row[5])) for row in rows} == {
        ("all, web", "ann", model): (tokens[model], bill[model]) for model in prices
    }
    overview = await ask(proxy, "/overview")
    totals = [overview["spend"], overview["costliest"]["total"], *(team["month"] for team in overview["teams"])]
    assert [total["dollars"] for total in totals] == [pytest.approx(sum(bill.values()))] * 4


async def test_both_dates_are_included(store, sheet):
    for dollars, day in enumerate(("2026-02-28", "2026-03-01", "2026-03-31", "2026-04-01"), 1):
        await add_spend(store, day, dollars)

    assert [row[0] for row in await sheet("--by", "day", *MARCH)] == ["day", "2026-03-31", "2026-03-01"]


def test_the_usual_period_is_the_month_of_its_last_day():
    today = date(2026, 3, 9)
    assert period_of("", "", today) == Period(date(2026, 3, 1), today)
    assert period_of("", "2026-01-20", today) == Period(date(2026, 1, 1), date(2026, 1, 20))


async def test_the_table_tells_notional_estimated_and_unpriced_apart(store, spend):
    await add_spend(store, "2026-03-02", 5, key="plan", notional=5)
    await add_spend(store, "2026-03-02", 2, key="cut", estimated=0.5, unpriced=400)

    assert [" ".join(line.split()) for line in (await spend(*MARCH)).stdout.splitlines()[2:]] == [
        "plan 1 1,000 $5.00 $5.00 notional",
        "cut 1 1,000 $2.00 $0.50 estimated, 400 tokens unpriced",
        "Total 2 2,000 $7.00 $5.00 notional, $0.50 estimated, 400 tokens unpriced",
    ]
    assert "Nothing was spent" in (await spend()).stdout


async def test_a_long_table_is_cut_but_its_total_and_the_csv_are_not(store, spend, sheet):
    for user in range(ROWS + 5):
        await add_spend(store, "2026-03-02", 1, user=f"user-{user}")

    *_, total, last = (await spend("--by", "user", *MARCH)).stdout.splitlines()
    assert (total.split()[-1], f"{ROWS} of {ROWS + 5}" in last) == (f"${ROWS + 5}.00", True)
    assert len(await sheet("--by", "user", *MARCH)) == 1 + ROWS + 5


async def test_spend_from_before_a_key_had_a_team_goes_to_its_present_one(store, sheet, tmp_path):
    await add_spend(store, "2026-03-02", 3, team="old", user="ann")
    await add_spend(store, "2026-03-03", 1, user="ann")
    await add_spend(store, "2026-03-04", 1, team="new", user="ann")
    file = tmp_path / "teams.toml"
    file.write_text(f'keys.ci.sha256 = "{sha256("ci")}"\nteams.new.keys = ["ci"]')

    rows = await sheet("--by", "team,user", "--config", file, *MARCH)
    assert [row[:3] for row in rows[1:]] == [["old", "ann", "1"], ["new", "ann", "2"]]


async def test_a_name_stays_text(store, spend, sheet):
    names = {
        "=1+1": "'=1+1",
        "+44 20": "'+44 20",
        "-2": "'-2",
        " @SUM(A1)": "' @SUM(A1)",
        "a;=1+1": "a;'=1+1",
        "\t=1\r\n": r"\t=1\r\n",
        'Ann, "A" <ann@example.com>': 'Ann, "A" <ann@example.com>',
        "\x1b[2J\x9b2J": r"\x1b[2J\x9b2J",
    }
    for rank, name in enumerate(names):
        await add_spend(store, "2026-03-02", 100 - rank, user=name, model=name)

    assert [row[:2] for row in (await sheet("--by", "user,model", *MARCH))[1:]] == [[n, n] for n in names.values()]
    shown, written = [(await spend("--by", "user", *MARCH, *form)).stdout for form in ((), ("--json",))]
    assert (shown + written).replace("\n", "").isprintable()
    assert [row["user"] for row in json.loads(written)["rows"]] == list(names)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_mistake_is_named(start_proxy, db, spend):
    mistakes = {
        ("since", "yesterday"): "since: 'yesterday' is not a date; write one as YYYY-MM-DD",
        ("until", "2026-02-30"): "until: '2026-02-30' is not a date",
        ("since", "9999-01-01"): f"since: 9999-01-01 is after today, {time.strftime('%F', time.gmtime())}",
        ("by", "key,modle"): "by: cannot group by 'modle'; choose from team, key, user, model, day",
    }
    async with visitor(await start_proxy(db=db), headers={"authorization": f"Bearer {token()}"}) as operator:
        for (name, value), message in mistakes.items():
            ran = await spend(f"--{name}", value)
            answer = await operator.get("/api/spend", params={name: value})
            assert (ran.exit_code, answer.status_code) == (2, 400)
            assert f"--{message}" in ran.stderr
            assert message in answer.json()["error"]["message"]
    assert "either --csv or --json" in (await spend("--csv", "--json")).stderr
