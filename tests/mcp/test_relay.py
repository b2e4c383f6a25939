"""The relay's decisions, with no transport and on a clock that the test moves."""

import asyncio
import json
import random
import time
from collections import Counter

import pytest

from loopstop.config.policies import layered
from loopstop.mcp.breakers import Breakers
from loopstop.mcp.calls import Channel
from loopstop.mcp.messages import cancellation, joined, parse
from loopstop.mcp.relay import ToolRelay
from loopstop.mcp.server import Server
from loopstop.mcp.tool_list import ToolList
from tests.mcp.wire import (
    OUTAGE,
    STATELESS,
    call,
    error_text,
    line,
    listing,
    notification,
    outage,
    request,
    response,
    result,
)


class Ends(Channel):
    """Both ends of a relay, and its recorder."""

    def __init__(self, policy):
        super().__init__(policy)
        self.relay = ToolRelay(Server("library", self, Breakers(), "client"), ToolList())
        self.to_client, self.to_server, self.events = [], [], Counter()

    def client(self, message):
        self._pass(message, self.relay.from_client, self.to_server)

    def server(self, message):
        self._pass(message, self.relay.from_server, self.to_client)

    def _pass(self, message, through, received):
        parsed = parse(data := line(message))
        if passed := joined(data, parsed, through(parsed, self)):
            received.append(json.loads(passed))

    @property
    def last_id(self):
        return self.to_server[-1]["id"]

    def answer(self, response):
        self.to_client.append(json.loads(response.data))

    def send(self, request):
        self.to_server.append(json.loads(request.data))

    def cancel(self, request, reason):
        self.send(cancellation(request.id, reason))

    def drop(self, id):
        pass

    def call_ended(self):
        pass

    def add(self, server, tool, event, enforced):
        self.events[event.value] += 1


def ends(profile="balanced", tools=None, **settings):
    return Ends(layered({"profile": profile, "tools": {"*": settings} | (tools or {})}))


@pytest.fixture
def wait(monkeypatch):
    """`await wait(seconds)` moves the clock, in steps, and takes no time."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "time", lambda: now[0])

    async def wait(seconds):
        for step in (0, *[seconds / 20] * 20):
            now[0] += step
            for _ in range(4):
                await asyncio.sleep(0)

    return wait


def progress(token, value):
    return notification("progress", progressToken=token, progress=value)


def cancelled(messages):
    return [each["params"]["requestId"] for each in messages if each.get("method") == "notifications/cancelled"]


async def test_a_call_that_hangs_is_answered_and_cancelled_and_what_comes_late_is_dropped(wait):
    relay = ends(timeout=2, idempotent=True)
    relay.client(call(1, meta={"progressToken": "p"}))
    await wait(1.9)
    assert not relay.to_client
    await wait(60)
    relay.server(progress("p", 1))
    relay.server(result(1))

    [answer] = relay.to_client
    assert "timed out after 2 seconds" in error_text(answer) and "may still have taken effect" in error_text(answer)
    assert len(relay.to_server) == 2 and cancelled(relay.to_server) == [1]  # and no retry
    assert relay.events == {"call": 1, "timeout": 1}


async def test_by_default_a_call_has_five_minutes_from_its_own_last_progress(wait):
    relay = ends()
    relay.client(call(1, meta={"progressToken": 5}))
    relay.client(call(2, meta={"progressToken": "5"}))
    for step in range(3):
        await wait(290)
        relay.server(progress(5, step))
    assert cancelled(relay.to_server) == [2]
    await wait(301)
    assert "300 seconds without an answer or progress" in error_text(relay.to_client[-1])


@pytest.mark.parametrize(("settings", "limit"), [({"timeout": 600}, 600), ({}, 4 * 3600)])
async def test_progress_extends_neither_a_timeout_that_is_set_nor_a_runs_time_budget(wait, settings, limit):
    relay = ends(**settings)
    relay.client(call(1, meta={"progressToken": 5}))
    for step in range(limit // 190):
        await wait(190)
        relay.server(progress(5, step))
    assert not cancelled(relay.to_server)
    await wait(190)
    assert cancelled(relay.to_server) == [1]


async def test_settings_go_by_the_tools_name_and_its_arguments(wait):
    relay = ends(timeout=100, tools={"*_search": {"timeout": 1}, "bash(make *)": {"timeout": 2}})
    for message in (call(1, "web_search"), call(2, "bash", command="make all"), call(3, "bash", command="ls")):
        relay.client(message)
    await wait(3)
    assert cancelled(relay.to_server) == [1, 2]


@pytest.mark.parametrize("method", ["elicitation/create", "sampling/createMessage"])
@pytest.mark.parametrize("is_answered", [True, False])
async def test_the_clock_stops_while_the_server_waits_for_the_user(wait, method, is_answered):
    relay = ends(timeout=10)
    relay.client(call(1))
    await wait(6)
    relay.server(request(1, method))  # the same id, in the other direction
    relay.client(call(2))  # too late to be the cause
    await wait(3600)
    if is_answered:
        relay.client(response(1, action="accept"))
    else:
        relay.server(notification("cancelled", requestId=1))
    await wait(3.9)
    assert cancelled(relay.to_server) == [2]
    await wait(0.2)
    assert cancelled(relay.to_server) == [2, 1]


async def test_the_clock_stays_stopped_while_the_user_is_at_the_servers_page(wait):
    relay = ends(timeout=10)
    relay.client(call(1))
    relay.server(request(9, "elicitation/create", mode="url", elicitationId="e"))
    relay.client(response(9, action="accept"))
    await wait(600)
    assert not cancelled(relay.to_server)
    relay.server(notification("elicitation/complete", elicitationId="e"))
    await wait(11)
    assert cancelled(relay.to_server) == [1]


async def test_a_ping_neither_stops_the_clock_nor_answers_a_call_with_its_id(wait):
    relay = ends(timeout=10)
    relay.client(call(1))
    relay.server(request(1, "ping"))
    relay.client(request("1", "ping"))
    relay.server(result("1"))
    await wait(11)
    assert cancelled(relay.to_server) == [1]


async def test_an_id_that_is_used_again_does_not_get_the_late_answer(wait):
    relay = ends(timeout=1)
    relay.client(call(1))
    await wait(2)
    relay.client(call(1))
    relay.server(result(1, "late"))
    relay.server(result(relay.last_id, "fresh"))
    assert relay.to_client[1:] == [result(1, "fresh")]


async def test_an_outage_is_retried_after_a_growing_wait_under_fresh_ids(wait):
    relay = ends(attempts=3, backoff=10, idempotent=True)
    relay.client(call(1, query="x"))
    for tries, backoff in ((1, 10), (2, 20)):
        relay.server(outage(relay.last_id))
        await wait(backoff * 0.99)
        assert len(relay.to_server) == tries and not relay.to_client
        await wait(backoff * 0.52)
    relay.server(outage(relay.last_id))

    assert len({message["id"] for message in relay.to_server}) == 3
    assert [message | {"id": 1} for message in relay.to_server] == [call(1, query="x")] * 3
    assert relay.to_client == [outage(1)]
    assert relay.events == {"call": 1, "retry": 2, "outage": 1}


async def test_calls_that_fail_together_are_not_retried_together(wait):
    relay = ends(backoff=10, idempotent=True)
    for id in range(50):
        relay.client(call(id))
        relay.server(outage(id))
    await wait(12.5)
    assert 50 < len(relay.to_server) < 100


@pytest.mark.parametrize(("hint", "tries"), [("readOnlyHint", 2), ("idempotentHint", 2), ("openWorldHint", 1)])
async def test_only_a_tool_that_declares_itself_safe_is_retried(wait, hint, tries):
    relay = ends()
    relay.client(request(1, "tools/list"))
    relay.server(listing(1, search=hint))
    relay.client(call(2))
    relay.server(outage(2))
    await wait(2)
    assert [message["method"] for message in relay.to_server] == ["tools/list", *["tools/call"] * tries]


async def test_a_list_that_nobody_asked_for_is_read_once_page_by_page_and_not_shown(wait):
    relay = ends()
    for id in (1, 2):
        relay.client(call(id, meta=STATELESS | {"progressToken": id}))
    for id in (1, 2):
        relay.server(outage(id))
    await wait(0)
    relay.server(listing(relay.last_id, "next", other=None))
    await wait(0)
    assert relay.to_server[-1]["params"] == {"_meta": STATELESS, "cursor": "next"}
    relay.server(listing(relay.last_id, search="readOnlyHint"))
    await wait(2)
    assert [message["method"] for message in relay.to_server[2:]] == ["tools/list"] * 2 + ["tools/call"] * 2
    assert not relay.to_client


async def test_a_tool_whose_declaration_has_changed_is_not_retried(wait):
    relay = ends()
    relay.client(request(1, "tools/list"))
    relay.server(listing(1, search="readOnlyHint"))
    relay.server(notification("tools/list_changed"))
    relay.client(call(2))
    relay.server(outage(2))
    await wait(0)
    relay.server(listing(relay.last_id, search=None))
    await wait(0)
    assert relay.to_client[-1] == outage(2)


async def test_a_server_that_sends_no_list_holds_up_a_failure_only_briefly(wait):
    relay = ends()
    relay.client(call(1))
    relay.server(outage(1))
    await wait(2.5)
    relay.server(listing(relay.last_id, search="readOnlyHint"))
    assert relay.to_client == [outage(1)]


async def test_progress_only_rises_over_a_calls_tries(wait):
    relay = ends(idempotent=True)
    relay.client(call(1, meta={"progressToken": "p"}))
    relay.server(progress("p", 2))
    relay.server(outage(1))
    await wait(2)
    for value in (1, 2, 3):
        relay.server(progress("p", value))
    assert relay.to_client == [progress("p", 2), progress("p", 3)]


@pytest.mark.parametrize("after", [0.5, 2])
async def test_a_client_can_cancel_before_a_retry_and_during_it(wait, after):
    relay = ends(idempotent=True)
    relay.client(call(1))
    relay.server(outage(1))
    await wait(after)
    last_try = relay.last_id
    relay.client(notification("cancelled", requestId=1))
    await wait(600)
    assert cancelled(relay.to_server[-1:]) == [last_try]
    assert not relay.to_client


def fail(relay, times, tool="search", **arguments):
    for id in range(100, 100 + times):
        relay.client(call(id, tool, **arguments))
        relay.server(outage(id))


async def test_an_open_breaker_answers_at_once_and_lets_one_probe_through(wait):
    relay = ends(attempts=1)
    fail(relay, 5)
    await wait(20.5)
    relay.client(call(1))
    assert "Try again in 40 seconds" in error_text(relay.to_client[-1])
    relay.client(call(2, "other"))
    await wait(40)
    relay.client(call(3))
    relay.client(call(4))
    relay.server(result(3))
    relay.client(call(5))
    assert [message["id"] for message in relay.to_server[5:]] == [2, 3, 5]
    assert relay.events == {"call": 10, "outage": 5, "breaker_opened": 1, "refusal": 2}


async def test_a_probe_is_not_retried_and_its_outage_opens_the_breaker_again(wait):
    relay = ends(idempotent=True, timeout=1, breaker={"outages": 1})
    relay.client(call(1))
    await wait(70)  # a timeout is an outage
    relay.client(call(2))
    relay.server(outage(2))
    relay.client(call(3))
    assert error_text(relay.to_client[1]) == OUTAGE
    assert "Try again in 60 seconds" in error_text(relay.to_client[2])


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_probe_that_ends_without_an_outcome_makes_way_for_another(wait, is_cancelled):
    relay = ends(attempts=1)
    fail(relay, 5)
    await wait(61)
    relay.client(call(1))
    if is_cancelled:
        relay.client(notification("cancelled", requestId=1))
    else:
        relay.server(response(1, resultType="input_required"))
    relay.client(call(2))
    relay.client(call(3))
    assert relay.last_id == 2


async def test_one_dead_host_does_not_cut_off_a_fetch_and_an_exempt_tool_is_never_refused():
    relay = ends(attempts=1, tools={"notify": {"exempt": True}})
    fail(relay, 5, "fetch", url="https://down.example/a")
    fail(relay, 5, "notify")
    for message in (call(1, "fetch", url="https://down.example/b"), call(2, "fetch", url="https://up.example/")):
        relay.client(message)
    relay.client(call(3, "notify"))
    assert [message["id"] for message in relay.to_server[10:]] == [2, 3]


async def test_under_observe_everything_passes_and_is_only_recorded(wait):
    relay = ends("observe", timeout=1, idempotent=True, breaker={"outages": 2})
    relay.client(call(1))
    relay.server(outage(1))
    relay.client(call(2))
    await wait(5)
    relay.server(result(2))
    relay.client(call(3))
    relay.server(result(3))
    assert relay.to_server == [call(1), call(2), call(3)]
    assert relay.to_client == [outage(1), result(2), result(3)]
    assert relay.events == {"call": 3, "retry": 1, "outage": 1, "timeout": 1, "breaker_opened": 1, "refusal": 1}


async def test_each_call_of_a_batch_is_followed_by_itself(wait):
    relay = ends(timeout=1)
    batch = [call(1), request(2, "ping"), call(3)]
    relay.client(batch)
    relay.server([result(3)])
    await wait(2)
    relay.server([result(1), response(2)])
    assert relay.to_server[0] == batch
    assert "timed out" in error_text(relay.to_client[1])
    assert relay.to_client[::2] == [[result(3)], [response(2)]]


@pytest.mark.parametrize("seed", range(12))
async def test_whatever_happens_a_call_gets_one_answer_and_an_unsafe_one_is_sent_once(wait, seed):
    chance = random.Random(seed)
    relay = ends(timeout=5, attempts=3, breaker={"outages": 3, "cooldown": 4})
    made, given_up, served = [], set(), set()
    for step in range(150):
        open_requests = [each for each in relay.to_server if "method" in each and each.get("id", 0) not in {0, *served}]
        move = chance.randrange(8)
        if move < 2:
            made.append(id := chance.choice([step + 1, str(step)]))
            relay.client(call(id, chance.choice(["search", "order"]), {"progressToken": id}, step=step))
        elif move < 5 and open_requests:
            served.add(id := (asked := chance.choice(open_requests))["id"])
            tools = listing(id, search="readOnlyHint", order=None)
            relay.server(tools if asked["method"] == "tools/list" else chance.choice([result, outage, outage])(id))
        elif move == 5 and made:
            given_up.add(id := chance.choice(made))
            relay.client(notification("cancelled", requestId=id))
        elif move == 6:
            relay.server(chance.choice([notification("tools/list_changed"), request(1, "elicitation/create")]))
        else:
            relay.client(response(1))
            await wait(chance.uniform(0, 3))
    relay.client(response(1))
    await wait(100)

    answers = Counter(each["id"] for each in relay.to_client if "method" not in each)
    assert set(made) - given_up <= answers.keys() <= set(made) and set(answers.values()) == {1}
    sent = [each["params"] for each in relay.to_server if each.get("method") == "tools/call"]
    tries = Counter((params["name"], params["arguments"]["step"]) for params in sent)
    assert all(times <= (3 if tool == "search" else 1) for (tool, _), times in tries.items())
    assert not relay.calls


@pytest.mark.parametrize(("asked", "answered"), [(1, "1"), ("1", 1), (1, 1.0)])
async def test_an_id_that_comes_back_in_another_type_still_answers_its_call(wait, asked, answered):
    relay = ends()
    relay.client(call(asked, meta={"progressToken": asked}))
    for done in range(3):
        await wait(200)
        relay.server(progress(answered, done))
    relay.server(result(answered))
    await wait(1000)
    assert (relay.to_client[3:], relay.events) == ([result(answered)], {"call": 1})


async def test_a_late_answer_is_dropped_whatever_the_type_of_its_id(wait):
    relay = ends(timeout=1)
    relay.client(call(1))
    await wait(2)
    relay.server(result("1"))
    assert len(relay.to_client) == 1


def opens_breaker(error, targets):
    relay = ends(attempts=1)
    for id, target in enumerate(targets):
        relay.client(call(id, "click", target=target))
        relay.server(result(id, error.format(target), is_error=True))
    return "breaker_opened" in relay.events


SELECTORS = ["#buy", "#connect", "text=Request a quote", ".server", "a", "#next", "#last"]


@pytest.mark.parametrize(
    "error",
    [
        "TimeoutError: locator.click: Timeout 5000ms exceeded.\nCall log:\n  - waiting for locator('{}')",
        "Error: Timeout 5000ms exceeded.",
        "Timed out waiting for {}",
    ],
)
async def test_a_tool_that_gives_up_waiting_is_down_only_for_the_same_call(error):
    assert not opens_breaker(error, SELECTORS)
    assert opens_breaker(error, ["#buy"] * 5)


@pytest.mark.parametrize(
    "error",
    [
        "Request timed out after 30s",
        "HTTPSConnectionPool(host='search.example'): Read timed out. (read timeout=10)",
        "Could not look up {}: connection refused",
        "Timeout 5000ms exceeded.\n503 Service Unavailable",
        "TimeoutError",
    ],
)
async def test_a_dead_service_behind_a_tool_opens_its_breaker_whatever_the_arguments(error):
    assert opens_breaker(error, SELECTORS[:5])
