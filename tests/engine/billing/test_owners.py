"""End users and teams: who a request names, and that all their budgets hold at once."""

import asyncio
import calendar
import hashlib
import json
import sqlite3
import time
from collections import Counter

import pytest

from loopstop.config import ConfigError, Options, load
from loopstop.guard.policy import NO_PERIOD_LIMITS, Limits, PeriodLimits, Scope
from loopstop.store import opened_store
from loopstop.store.accounts import DAY, day_of
from loopstop.store.payers import period_of
from loopstop.store.retention import prune
from tests.processes import until
from tests.provider import Reply, stubborn

QUESTION = {"model": "gpt-4o-mini", "max_tokens": 400, "messages": [{"role": "user", "content": "Write a poem."}]}
KEYS = {name: {"sha256": hashlib.sha256(f"sk-{name}".encode()).hexdigest()} for name in ("ann", "ci-1", "ci-2", "bob")}
KEYS_TOML = "".join(f'[keys.{name}]\nsha256 = "{entry["sha256"]}"\n' for name, entry in KEYS.items())


@pytest.fixture
def ask(http, provider):
    provider.script = [Reply("A poem.", input_tokens=10, output_tokens=90)]

    async def ask(proxy, user=None, key="ann", **fields):
        body = QUESTION | fields | ({"user": user} if user else {})
        return await http.post(
            f"{proxy.url}/v1/chat/completions", json=body, headers={"authorization": f"Bearer sk-{key}"}
        )

    return ask


async def served(ask, proxy, *who, most=10, **fields):
    """How many requests pass before the first is refused."""
    for count in range(most):
        if (await ask(proxy, *who, **fields)).status_code != 200:
            return count
    return most


async def rows(db, sql):
    async with opened_store(db) as store:
        return [tuple(row) for row in await store.read(sql)]


def alerts_in(logged):
    return [line for line in map(json.loads, logged.getvalue().splitlines()) if line["event"] == "alert"]


@pytest.mark.parametrize(
    ("header", "fields", "name"),
    [
        (b"ann", {"safety_identifier": "b", "user": "c"}, "ann"),
        (None, {"safety_identifier": "b", "user": "c", "metadata": {"user_id": "d"}}, "b"),
        (b"", {"user": " c ", "metadata": {"user_id": "d"}}, "c"),
        (None, {"metadata": {"user_id": "d"}}, "d"),
        (None, {"safety_identifier": " ", "user": "c"}, "c"),
        (None, {"user": 42}, "42"),
        (None, {"user": True, "metadata": {"user_id": 0}}, "0"),
        ("Zoë".encode(), {}, "Zoë"),
        (b"Zo%C3%AB", {}, "Zoë"),
        (b"ann%40example.com", {}, "ann@example.com"),
        (None, {"metadata": {"user_id": '{"device_id":"ab","session_id":"cd"}'}}, ""),
        (None, {"metadata": {"user_id": "user_ab12_account__session_cd"}}, ""),
    ],
)
async def test_a_request_names_its_end_user(provider, proxy, http, logged, header, fields, name):
    provider.script = [Reply("Hi.")]
    headers = {} if header is None else {b"x-loopstop-user": header}
    await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION | fields, headers=headers)
    await proxy.recorded(1)
    assert await rows(proxy.db, "SELECT end_user FROM runs") == [(name,)]
    assert json.loads(logged.getvalue().splitlines()[-1]).get("user", "") == name
    assert "x-loopstop-user" not in provider.asked[0].headers


async def test_each_end_user_has_a_budget_with_exceptions(start_proxy, ask, db):
    users = {"acme-*": {"day": {"rounds": 4}}, "acme-boss": {"day": {"rounds": "none"}, "month": {"rounds": 6}}}
    proxy = await start_proxy(db=db, policy={"user": {"day": {"rounds": 2}}}, users=users)
    counts = [await served(ask, proxy, user) for user in ("ann", "bob", "acme-1", "acme-2", "acme-boss", None)]
    assert counts == [2, 2, 4, 4, 6, 10]
    assert await served(ask, proxy, "ann", "bob") == 2, "under another key, the name is somebody else"
    message = (await ask(proxy, "ann")).json()["error"]["message"]
    assert f"end user's daily budget of 2 rounds is used up. It resets on {day_of(time.time() + DAY)}" in message


async def test_invented_names_do_not_get_past_the_keys_budget(start_proxy, ask):
    proxy = await start_proxy(policy={"user": {"day": {"rounds": 2}}, "day": {"rounds": 3}})
    assert [(await ask(proxy, f"user-{n}")).status_code for n in range(5)] == [200, 200, 200, 402, 402]


@pytest.mark.parametrize("name", ["x" * 5000, "a\0b", "\ud800", "50% _off_ '"], ids=["long", "nul", "half", "signs"])
async def test_odd_names_are_bound_and_kept_apart(start_proxy, http, provider, db, name):
    provider.script = [Reply("Hi.")]
    proxy = await start_proxy(db=db, policy={"user": {"day": {"rounds": 1}}})
    bodies = [json.dumps(QUESTION | {"user": name + end}) for end in "aab"]
    replies = [await http.post(f"{proxy.url}/v1/chat/completions", content=body) for body in bodies]
    assert [reply.status_code for reply in replies] == [200, 402, 200]


async def test_embeddings_count_against_their_end_user(start_proxy, http):
    proxy = await start_proxy(policy={"user": {"day": {"rounds": 1}}})
    bodies = [{"model": "text-embedding-3-small", "input": "A word.", "user": user} for user in ("ann", "ann", "bob")]
    assert [(await http.post(f"{proxy.url}/v1/embeddings", json=body)).status_code for body in bodies] == [
        200,
        402,
        200,
    ]


@pytest.mark.parametrize(("written", "statuses"), [({}, [400, 200, 400]), ({"needs_price": False}, [200] * 3)])
async def test_a_model_needs_a_price_where_dollars_bind_the_request(start_proxy, ask, written, statuses):
    teams = {"ci": {"keys": ["ci-*"], "month": {"dollars": 5}}}
    proxy = await start_proxy(keys=KEYS, teams=teams, policy={"user": {"day": {"dollars": 1}}} | written)
    asked = [("customer", "ann"), (None, "ann"), (None, "ci-1")]
    assert [(await ask(proxy, *who, model="home-made")).status_code for who in asked] == statuses


async def test_a_team_caps_its_keys_together_and_a_key_obeys_each_of_its_teams(start_proxy, ask, db):
    teams = {"platform": {"keys": ["ann", "ci-*"], "day": {"rounds": 3}}, "all": {"keys": "*", "month": {"rounds": 5}}}
    proxy = await start_proxy(db=db, keys=KEYS, teams=teams)
    assert [(await ask(proxy, key=key)).status_code for key in ("ann", "ci-1", "ci-2", "ann")] == [200, 200, 200, 402]
    assert "Team platform's daily budget of 3 rounds" in (await ask(proxy, key="ci-1")).text
    assert [await served(ask, proxy, None, key) for key in ("bob", "unlisted")] == [2, 0]
    assert "Team all's monthly budget" in (await ask(proxy, key="bob")).text


async def test_a_refusal_names_the_cap_that_resets_last(start_proxy, ask):
    proxy = await start_proxy(policy={"user": {"day": {"rounds": 1}}, "month": {"rounds": 1}})
    await ask(proxy, "ann")
    is_last_day = day_of(time.time() + DAY).endswith("-01")
    assert ("end user's daily" if is_last_day else "key's monthly") in (await ask(proxy, "ann")).text


async def test_a_key_brings_its_months_spend_into_a_team_and_takes_none_out(start_proxy, ask, db):
    assert await served(ask, await start_proxy(db=db, keys=KEYS), None, "ann", most=3) == 3
    joined = await start_proxy(db=db, keys=KEYS, teams={"t": {"keys": ["ann", "bob"], "month": {"rounds": 5}}})
    assert await served(ask, joined, None, "bob") == 2
    left = await start_proxy(db=db, keys=KEYS, teams={"t": {"keys": ["bob"], "month": {"rounds": 6}}})
    assert await served(ask, left, None, "bob") == 1


async def test_a_key_brings_its_spend_once_whoever_has_left_and_whatever_its_name_was(start_proxy, ask, db, http):
    async def spent_with(*members, keys=KEYS):
        teams = {"t": {"keys": list(members), "month": {"rounds": 100}}, "T": {"keys": "*"}}
        proxy = await start_proxy(db=db, keys=keys, teams=teams)
        await ask(proxy, key=members[0])
        reply = await http.get(f"{proxy.url}/loopstop/budget", headers={"authorization": f"Bearer sk-{members[0]}"})
        return 100 - reply.json()["budgets"][0]["left"]

    before = await start_proxy(db=db, keys=KEYS)
    for key in ["ann"] * 2 + ["bob"] * 3 + ["cy"] * 4:
        await ask(before, key=key)
    assert await spent_with("ann") == 2 + 1
    assert await spent_with("bob") == 3 + 3 + 1
    assert await spent_with("bob", "ann") == 7 + 1
    named = KEYS | {"cy": {"sha256": hashlib.sha256(b"sk-cy").hexdigest()}}
    assert await spent_with("bob", "cy", keys=named) == 8 + 4 + 1


@pytest.mark.parametrize(
    ("settings", "neighbour"),
    [
        ({"policy": {"user": {"day": {"tokens": 600}}, "day": {"tokens": 2000}}}, ("dee", "ann")),
        ({"policy": {"day": {"tokens": 600}}, "teams": {"t": {"keys": "*", "day": {"tokens": 2000}}}}, (None, "bob")),
    ],
    ids=["end user", "key"],
)
async def test_requests_that_wait_for_their_own_budget_do_not_hold_up_a_neighbour(
    provider, start_proxy, ask, db, settings, neighbour
):
    released = asyncio.Event()

    async def script(asked):
        if asked is provider.asked[0]:
            await released.wait()
        return Reply("A poem.", input_tokens=10, output_tokens=10)

    provider.script = script
    proxy = await start_proxy(db=db, keys=KEYS, **settings)
    burst = asyncio.gather(*(ask(proxy, "cy") for _ in range(6)))
    async with asyncio.timeout(15):
        while await rows(db, "SELECT COUNT(*) FROM reservations") != [(6,)]:
            await asyncio.sleep(0.01)
        assert (await ask(proxy, *neighbour)).status_code == 200
    assert len(provider.asked) == 2
    released.set()
    assert [reply.status_code for reply in await burst] == [200] * 6


async def test_all_levels_hold_for_a_hundred_requests_on_two_processes(provider, serve, ask, db):
    provider.script = [Reply("A poem.", output_tokens=400, delay=0.05)]
    settings = f"""[policy]\nuser.day.tokens = 2000\nday.tokens = 5000\n{KEYS_TOML}
        [teams.platform]\nkeys = ["ann", "ci-*"]\nmonth.tokens = 12_000"""
    proxies = await asyncio.gather(*(serve(settings, "--db", db) for _ in range(2)))
    names = list(KEYS)
    replies = await asyncio.gather(*(ask(proxies[n % 2], f"u{n % 3}", names[n // 2 % 4]) for n in range(120)))
    assert Counter(reply.status_code for reply in replies) == {200: len(provider.asked), 402: 120 - len(provider.asked)}
    spent = await rows(db, "SELECT key, tokens FROM spend_days WHERE end_user <> ''")
    by_key = {name: sum(tokens for key, tokens in spent if key == KEYS[name]["sha256"]) for name in names}
    assert max(tokens for _, tokens in spent) <= 2040
    assert max(by_key.values()) <= 5100
    assert by_key["bob"] >= 4500
    [(of_team,)] = await rows(db, "SELECT tokens FROM team_days")
    assert 11_000 <= of_team == sum(by_key.values()) - by_key["bob"] <= 12_240


async def test_a_killed_process_leaves_its_reservation_for_the_team_and_the_user(provider, serve, ask, db):
    provider.script = [Reply("A poem.", delay=30)]
    settings = f'[policy]\nuser.day.tokens = 1000\n{KEYS_TOML}[teams.t]\nkeys = ["ann", "bob"]\nday.tokens = 1000'
    doomed = await serve(settings, "--db", db)
    asking = asyncio.create_task(ask(doomed, "cy"))
    await until(lambda: provider.asked)
    doomed.process.kill()
    await asyncio.gather(asking, return_exceptions=True)
    [(user, tokens, teams)] = await rows(db, "SELECT end_user, tokens, teams FROM reservations")
    assert (user, tokens > 400, bool(teams)) == ("cy", True, True)
    provider.script = [Reply("A poem.")]
    waiting = asyncio.create_task(ask(await serve(settings, "--db", db), None, "bob", max_tokens=800))
    assert not (await asyncio.wait([waiting], timeout=0.5))[0]
    async with opened_store(db) as store:
        await store.write(lambda tx: tx.fetch("UPDATE reservations SET expires_at = 0 WHERE end_user = 'cy'"))
    assert (await waiting).status_code == 200


@pytest.mark.parametrize(
    ("settings", "kind", "subject"),
    [
        ({"policy": {"day": {"rounds": 10}}}, "key_budget", "The key's daily budget"),
        ({"policy": {"user": {"month": {"rounds": 10}}}}, "user_budget", "The end user's monthly budget"),
        ({"teams": {"t": {"keys": ["ann"], "day": {"rounds": 10}}}}, "team_budget", "Team t's daily budget"),
    ],
)
async def test_a_budget_alerts_once_at_four_fifths_and_once_at_its_end(
    start_proxy, ask, db, logged, settings, kind, subject
):
    proxies = [await start_proxy(db=db, keys=KEYS, **settings) for _ in range(2)]
    for count in range(1, 13):
        await ask(proxies[count % 2], "cy")
        told = [alert for alert in alerts_in(logged) if alert["kind"] != "stop"]
        assert [alert["kind"] for alert in told] == ["budget_warning"] * (count >= 8) + [kind] * (count > 10)
    assert told[0]["finding"].startswith(f"{subject} of 10 rounds has 2 rounds left. It resets on")
    assert {(alert["key"], alert["user"]) for alert in told} == {("ann", "cy")}


async def test_a_keys_holder_sees_what_is_left_of_their_own(start_proxy, ask, http):
    policy = {"day": {"tokens": 5000}, "user": {"month": {"dollars": 1}}}
    teams = {"t": {"keys": ["ann", "bob"], "month": {"rounds": 9}}, "other": {"keys": "ci-*", "day": {"rounds": 1}}}
    proxy = await start_proxy(keys=KEYS, teams=teams, policy=policy, unknown_keys="refuse")
    await ask(proxy, "cy")
    await ask(proxy, "cy", "bob")

    async def left(**headers):
        reply = await http.get(f"{proxy.url}/loopstop/budget", headers={"authorization": "Bearer sk-ann"} | headers)
        return reply.json()["budgets"] if reply.is_success else reply.status_code

    key, team = await left()
    tomorrow = f"{day_of(time.time() + DAY)}T00:00:00Z"
    assert key == {
        "owner": "key",
        "period": "day",
        "measure": "tokens",
        "limit": 5000,
        "left": 4900,
        "resets": tomorrow,
    }
    assert (team["owner"], team["name"], team["left"]) == ("team", "t", 7)
    user, *_ = await left(**{"x-loopstop-user": "cy"})
    assert (user["name"], user["measure"], user["left"]) == ("cy", "dollars", pytest.approx(1 - 55.5e-6))
    under_base_url = f"{proxy.url}/s/night/v1/loopstop/budget"
    assert (await http.get(under_base_url, headers={"authorization": "Bearer sk-ann"})).json()["budgets"] == [key, team]
    assert [await left(authorization=value) for value in ("Bearer sk-stranger", "")] == [401, 401]


async def test_a_turn_is_split_by_model_and_adds_up_to_the_keys_total(provider, start_proxy, make_agent):
    provider.script = stubborn()
    proxy = await start_proxy(policy={"opinion": {"model": "gpt-4o"}})
    await make_agent(proxy, user="cy").run()
    by_model = await rows(proxy.db, "SELECT model, requests FROM spend_days WHERE end_user = 'cy' ORDER BY model")
    assert by_model == [("gpt-4o", 1), ("gpt-4o-mini", len(provider.asked))]
    sums = "SELECT SUM(rounds), SUM(tool_calls), SUM(tokens), SUM(money) FROM"
    assert await rows(proxy.db, f"{sums} spend_days WHERE end_user = ''") == await rows(proxy.db, f"{sums} key_days")


@pytest.mark.parametrize(
    ("retention", "days_later", "is_kept"),
    [("1s", 0.001, True), ("90d", 40, True), ("none", 400, True), ("1d", 40, False)],
)
async def test_totals_lose_their_names_after_retention_and_their_month(
    start_proxy, ask, db, retention, days_later, is_kept
):
    proxy = await start_proxy(db=db)
    for user in ("ann@example.com", "bob@example.com", None):
        await ask(proxy, user)
    config = load(Options(db=db, overrides={"retention": retention}))
    async with opened_store(db) as store:
        await prune(store, config, time.time() + days_later * DAY)
    found = await rows(db, "SELECT end_user, tokens FROM spend_days ORDER BY end_user")
    assert found == ([("", 300), ("ann@example.com", 100), ("bob@example.com", 100)] if is_kept else [("", 300)])


async def test_a_background_response_that_nobody_fetched_loses_its_name_too(proxy, http):
    body = {"model": "gpt-4o-mini", "input": "Take your time.", "background": True, "user": "ann"}
    await http.post(f"{proxy.url}/v1/responses", json=body)
    config, next_month = load(Options(overrides={"retention": "1s"})), period_of(Scope.MONTH, time.time())[1]
    for now, name in [(time.time() + 2, "ann"), (calendar.timegm(next_month.timetuple()) + 2, "")]:
        async with opened_store(proxy.db) as store:
            await prune(store, config, now)
        assert await rows(proxy.db, "SELECT end_user FROM reservations") == [(name,)]


async def test_a_forgotten_name_is_gone_from_the_file_and_its_log(start_proxy, ask, http, tmp_path, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA secure_delete = OFF")  # as in most builds but Debian's
        return connection

    def copies():
        return sum(file.read_bytes().lower().count(b"@example.com") for file in tmp_path.glob("names.db*"))

    monkeypatch.setattr(sqlite3, "connect", connect)
    db, policy = str(tmp_path / "names.db"), {"user": {"day": {"rounds": 2}}, "session": {"rounds": 100}}
    proxy = await start_proxy(db=db, policy=policy)
    assert await served(ask, proxy, "Zoë@example.com") == 2
    await ask(proxy, metadata={"user_id": "ann@example.com"})
    await http.post(f"{proxy.url}/v1/embeddings", json={"model": "gpt-4o", "input": "A", "user": "bob@example.com"})
    headers = {"x-loopstop-user": "cy@example.com", "x-loopstop-session": "held"}
    await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION, headers=headers)
    await proxy.recorded(6)
    async with opened_store(db) as store:
        await store.write(lambda tx: tx.fetch("UPDATE sessions SET held = 1 WHERE name = 'held'"))
        assert copies()
        await prune(store, load(Options(overrides={"policy": policy})), time.time() + 70 * DAY)
        await until(lambda: not copies())
    assert await rows(db, "SELECT COUNT(*) FROM runs UNION ALL SELECT SUM(requests) FROM spend_days") == [(1,), (5,)]


@pytest.mark.parametrize(
    ("lifted", "left"), [({"day": "none"}, PeriodLimits(month=Limits(rounds=9))), ("none", NO_PERIOD_LIMITS)]
)
def test_none_lifts_a_whole_budget(lifted, left):
    policy = {"user": {"day": {"dollars": 1, "rounds": 5}, "month": {"rounds": 9}}}
    settings = {"policy": policy, "users": {"boss": lifted}, "keys": {"ci": {"policy": {"user": lifted}}}}
    config = load(Options(overrides=settings))
    assert config.owners.limits_of("boss", config.policy.user) == config.keys["ci"].policy.user == left


def test_users_in_a_policy_is_taken_for_a_misspelling():
    with pytest.raises(ConfigError, match='did you mean "user"'):
        load(Options(overrides={"policy": {"users": {"day": {"dollars": 5}}}}))


def test_a_team_without_keys_is_a_mistake():
    with pytest.raises(ConfigError, match=r"teams\.platform: needs the names of its keys"):
        load(Options(overrides={"teams": {"platform": {"day": {"dollars": 5}}}}))
