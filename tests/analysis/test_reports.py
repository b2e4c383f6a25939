import time

import openai
import pytest

from loopstop.analysis.judgments import Chance
from loopstop.analysis.reports.judgments import read_judgments
from loopstop.analysis.reports.keys import Budget
from loopstop.analysis.reports.overview import Stops, read_overview
from loopstop.analysis.reports.overview.problems import FAILURES, REMEMBERED
from loopstop.analysis.reports.review import SAMPLE, read_review
from loopstop.analysis.reports.runs import PAGE, RunFilter, Status, list_runs
from loopstop.analysis.reports.timeline import WINDOW, read_timeline
from loopstop.config import Options, load
from loopstop.guard.verdicts import Reason
from loopstop.store.controls import Mark, mark_stop
from tests.past import DAY, NOTICE, TOKENS, add_run, insert, sha256
from tests.provider import Reply


async def overview(store, days=7, **settings):
    return await read_overview(store, load(Options(overrides=settings)), time.time(), days)


async def found(store, **wanted):
    return [int(run.id) for run in (await list_runs(store, time.time(), RunFilter(**wanted), None)).runs]


async def one_of_each_status(store):
    return {
        Status.ACTIVE: await add_run(store, ago=5),
        Status.STALLED: await add_run(store, ago=60, awaited_tool="build", due_at=time.time() - 30),
        Status.IDLE: await add_run(store),
        Status.FINISHED: await add_run(store, finished=1),
        Status.STOPPED: await add_run(store, stop="loop", degraded=1),
        Status.WOULD_STOP: await add_run(store, stop="loop", enforced=0, finished=1),
    }


async def test_the_overview_counts_the_runs_of_its_period(store):
    runs = await one_of_each_status(store)
    await add_run(store, stop="tokens", ago=9 * DAY)

    week = await overview(store)

    assert (week.runs, week.by_status) == (6, dict.fromkeys(Status, 1))
    assert (week.stops, week.degraded_stops) == ([Stops(Reason.LOOP, 1, 1)], 1)
    assert [int(run.id) for run in week.stalled_runs] == [runs[Status.STALLED]]
    assert (await overview(store, 30)).stops[1] == Stops(Reason.TOKENS, 1, 0)


async def test_a_forks_inherited_spend_is_not_counted_twice(store):
    parent = await add_run(store)
    await add_run(store, forked_from=parent, tokens=6 * TOKENS)

    assert (await overview(store)).spend.tokens == 6 * TOKENS


async def test_the_key_nearest_to_a_budget_comes_first(store):
    await add_run(store, "p" * 20, key="dear", ago=0)
    await add_run(store, key="tight", ago=0)
    await add_run(store, key="tight", ago=20 * DAY)
    keys = {"tight": {"sha256": sha256("tight"), "policy": {"day": {"tokens": 4000, "dollars": 1}}}}

    tight, dear = (await overview(store, keys=keys)).keys

    assert tight.budgets == [Budget("day", "tokens", 4000, 3000), Budget("day", "dollars", 1.0, 0.03)]
    assert [day.spend.tokens for day in tight.days] == [3000, 3000]
    assert (dear.key, dear.budgets, dear.period.dollars) == ("dear", [], 0.21)


async def test_only_breakers_that_are_open_now_are_listed(store):
    await add_run(store)
    now, key = time.time(), sha256("ci")
    rows = [
        {"owner": key, "circuit": circuit, "key": key, "tool": tool, "outages": 5, "since": now, "open_until": until}
        for circuit, (tool, until) in enumerate({"open": now + 60, "closed": None, "abandoned": now - DAY}.items())
    ]
    await store.write(lambda tx: insert(tx, "breakers", *rows))

    found = await overview(store, policy={"tools": {"*": {"breaker": {"scope": "key"}}}})

    assert [(each.tool, each.key, each.session) for each in found.open_breakers] == [("open", "ci", None)]


async def test_runs_are_filtered_by_status(store):
    for status, run in (await one_of_each_status(store)).items():
        assert await found(store, status=status) == [run]


async def test_runs_are_found_by_what_an_operator_has_at_hand(store):
    run = await add_run(store, key="Research", session="abc", name="Nightly_50%", model="claude-x", stop="useless")
    await add_run(store, name="Nightly-500")

    ids = (str(run), str(run)[-6:], f"Run …{str(run)[-6:]}")
    for text in ("nightly_", "50%", "CLAUDE", "resear", "abc", *ids, sha256("Research")[:12]):
        assert await found(store, search=text) == [run], text
    assert await found(store, key="Research") == await found(store, key=sha256("Research")[:12]) == [run]
    assert await found(store, reason=Reason.USELESS) == await found(store, session="abc") == [run]
    assert await found(store, search="' OR 1=1 --") == await found(store, search="9" * 19) == []


async def test_a_run_that_starts_between_two_pages_does_not_shift_them(store):
    runs = [await add_run(store, ago=100 + number) for number in range(5)]
    first = await list_runs(store, time.time(), RunFilter(), None, limit=3)
    await add_run(store, ago=0)
    second = await list_runs(store, time.time(), RunFilter(), int(first.next_before), limit=3)

    assert [int(run.id) for run in first.runs + second.runs] == runs
    assert second.next_before is None


async def test_a_timeline_gives_each_step_with_its_judgment_and_the_exact_notice(store):
    timeline = await read_timeline(store, time.time(), await add_run(store, "ppssss", stop="loop", judgments="+-x"))

    assert [(step.progress, step.repeats, step.judgment) for step in timeline.steps[:4]] == [
        ("progress", None, "useful"),
        ("progress", None, "none"),
        ("stale", 2, "useless"),
        ("stale", 2, "none"),
    ]
    acted = [(each.after_step, each.action, each.notices) for each in timeline.decisions if each.action != "pass"]
    assert acted == [(5, "notice", [NOTICE]), (6, "stop", [])]


async def test_a_long_observed_run_opens_at_the_stop_and_says_what_came_after(store):
    run = await add_run(store, "p" * 700, stop="loop", enforced=0, stopped_step=300)

    timeline = await read_timeline(store, time.time(), run)
    beginning = await read_timeline(store, time.time(), run, around=1)

    assert timeline.first_step < 300 < timeline.last_step
    assert timeline.spend_after_stop.tokens == 400 * TOKENS
    assert [step.number for step in beginning.steps] == list(range(1, WINDOW + 1))


async def test_review_has_every_degraded_stop_and_a_sample_that_refills(store):
    degraded = {await add_run(store, stop="loop", degraded=1) for _ in range(SAMPLE + 2)}
    for _ in range(SAMPLE + 1):
        await add_run(store, stop="loop")
    await add_run(store, stop="operator", degraded=1)
    before = await read_review(store, time.time())

    assert await mark_stop(store, int(before.sample[0].id), Mark.WRONG, time.time())
    after = await read_review(store, time.time())

    assert {int(run.id) for run in before.degraded} == degraded
    assert [run.id for run in after.sample[:-1]] == [run.id for run in before.sample[1:]]
    assert (len(after.sample), after.right, after.wrong, after.marked[0].review) == (SAMPLE, 0, 1, Mark.WRONG)


async def test_only_a_stop_can_be_marked(store):
    assert not await mark_stop(store, await add_run(store), Mark.RIGHT, time.time())


@pytest.mark.parametrize(("enforced", "last"), [(1, Chance(2, 1, 0)), (0, Chance(3, 1, 1))])
async def test_a_finish_that_the_guard_forced_is_not_the_agents_choice(store, enforced, last):
    await add_run(store, "ppp", judgments="xxx", stop="useless", finished=1, enforced=enforced)
    assert (await read_judgments(store, time.time(), 7)).by_streak[-1] == last


async def test_every_marked_stop_can_be_reached(store):
    runs = [await add_run(store, "p", stop="loop", review="right", ago=100 + number) for number in range(PAGE + 2)]
    first = await read_review(store, time.time())
    second = await read_review(store, time.time(), before=int(first.next_before))

    assert [int(run.id) for run in first.marked + second.marked] == runs
    assert second.next_before is None
    assert (await read_review(store, time.time(), mark=Mark.WRONG)).marked == []


async def test_a_name_beyond_ascii_is_found_in_any_letter_case(start_proxy, http, db, store):
    proxy, body = await start_proxy(db=db), {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi."}]}
    names = {"Отчёт-Москва": "ЁТ-МОСК", "Straße": "STRASSE", "ΟΔΟΣ": "οδος", "Cafe\u0301 noir": "CAFÉ N"}  # noqa: RUF001
    for name in names:
        await http.post(f"{proxy.url}/s/{name}/v1/chat/completions", json=body)

    for record, text in zip(await proxy.recorded(len(names)), names.values(), strict=True):
        assert await found(store, search=text) == [record.run]


async def test_a_key_whose_name_has_gone_to_another_is_marked_and_not_held_to_its_budget(store):
    await add_run(store, key="ci", ago=0)
    keys = {"ci": {"sha256": sha256("rotated"), "policy": {"day": {"tokens": 1}}}}

    report = await overview(store, keys=keys)

    assert [(key.key, key.status, key.budgets) for key in report.keys] == [("ci", "replaced", [])]
    assert report.problems.spent == []


async def test_one_failure_among_answers_is_no_failing_provider(provider, start_proxy, make_agent, http, db, store):
    proxy = await start_proxy(db=db)
    assert (await http.post(f"{proxy.url}/api/show", json={})).status_code == 404
    assert (await overview(store)).problems.failing == []
    provider.script = [Reply("Hello."), Reply("Overloaded.", status=529)]
    await make_agent(proxy).run()
    seen = []
    for _ in range(FAILURES):
        with pytest.raises(openai.APIStatusError):
            await make_agent(proxy).run()
        seen.append([each.status for each in (await overview(store)).problems.failing])

    assert seen == [[]] * (FAILURES - 1) + [[529]]
    assert (await read_overview(store, load(Options()), time.time() + REMEMBERED)).problems.failing == []
