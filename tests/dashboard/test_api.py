import re
from pathlib import Path

import openai
import pytest

from tests.admin import ask
from tests.past import add_run
from tests.provider import Call, Reply, diligent, stubborn


async def timeline(proxy, agent):
    records = await proxy.recorded(len(agent.heard))
    return await ask(proxy, f"/runs/{records[-1].run}")


async def test_a_stopped_run_is_explained_with_the_notices_that_the_model_got(provider, start_proxy, make_agent, db):
    proxy = await start_proxy(db=db)
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run()

    shown, overview = await timeline(proxy, agent), await ask(proxy, "/overview")

    assert (shown["run"]["status"], shown["run"]["reason"]) == ("stopped", "loop")
    assert shown["steps"][-1]["progress"] == "stale"
    assert shown["steps"][1]["repeats"] == 1
    got = list(dict.fromkeys(notice for asked in provider.asked for notice in asked.notices))
    assert [notice for each in shown["decisions"] for notice in each["notices"]] == got
    assert sum(each["tokens"] for each in shown["decisions"]) == overview["spend"]["tokens"] > 0
    assert overview["stops"] == [{"reason": "loop", "stopped": 1, "would_stop": 0}]


async def test_the_agents_last_judgment_is_kept_apart_from_its_finishing(provider, proxy, make_agent):
    thoughts = ["Let me look.", "That is useful.", "That result is useless.", "That result is useless too."]
    provider.script = [Reply(text, [Call("read", {"page": page})][: page < 3]) for page, text in enumerate(thoughts)]
    agent = make_agent(proxy)
    await agent.run()

    shown = await timeline(proxy, agent)

    assert [step["judgment"] for step in shown["steps"]] == ["useful", "useless", "useless"]
    assert (await ask(proxy, "/judgments"))["by_streak"][-1] == {"streak": 2, "decisions": 1, "finished": 1}


async def test_a_stopped_session_reaches_no_provider_until_it_is_resumed(provider, start_proxy, make_agent, db):
    proxy, replica = await start_proxy(db=db), await start_proxy(db=db)
    provider.script = diligent()
    agent = make_agent(proxy, headers={"x-loopstop-session": "nightly"})
    await agent.run(limit=2)
    session = (await timeline(proxy, agent))["session"]["id"]

    assert (await ask(replica, f"/sessions/{session}/stop", "POST"))["held"]
    assert "operator" in (await agent.step()).text
    with pytest.raises(openai.APIStatusError):
        await make_agent(proxy, headers={"x-loopstop-session": "nightly"}).run("Something else.")
    assert len(provider.asked) == 2

    assert not (await ask(replica, f"/sessions/{session}/resume", "POST"))["held"]
    assert (await agent.run("Go on.")).text == "All pages are read."


async def test_a_mark_can_be_made_and_taken_back(proxy, past):
    run = await add_run(past, stop="loop")
    for mark in ("wrong", "right", None):
        await ask(proxy, f"/runs/{run}/review", "POST", json={"mark": mark})
        assert (await ask(proxy, f"/runs/{run}"))["run"]["review"] == mark


async def test_without_javascript_a_mark_leads_back_to_its_row(past, operator):
    run = await add_run(past, stop="loop")
    [action] = re.findall(r'action="/loopstop(/runs/[^"]+)"', (await operator.get("/review")).text)

    back = await operator.post(action, data={"mark": "right"}, follow_redirects=True)

    assert back.url.fragment == f"sample-{run}"
    assert f'id="sample-{run}"' in back.text
    assert (await operator.get("/review?since=nan")).status_code == 400


async def test_a_range_of_steps_is_bounded_by_the_run(proxy, past):
    run = await add_run(past, "p" * 1_100)

    for query, expected in (("first=5&last=7", (5, 7)), ("first=5", (5, 1_004)), ("first=5000", (1_100, 1_100))):
        shown = await ask(proxy, f"/runs/{run}?{query}")
        assert (shown["steps"][0]["number"], shown["steps"][-1]["number"]) == expected


@pytest.mark.parametrize(
    ("request_line", "status", "names"),
    [
        ("GET /runs?status=broken", 400, "status"),
        ("GET /runs?limit=100000", 400, "limit"),
        ("GET /runs?search=%00", 400, "search"),
        ("GET /runs?days=0", 400, "days"),
        (f"GET /runs/1?first={2**40}", 400, "first"),
        ("GET /review?mark=maybe", 400, "mark"),
        ("POST /sessions/nobody/stop", 404, "no such session"),
        ("GET /overview?days=0", 400, "days"),
        (f"GET /runs/{2**63}", 400, "run"),
        ("GET /runs/1", 404, "no such run"),
        ("POST /sessions/nobody/resume", 404, "no such session"),
        ("POST /runs/1/review", 400, "mark"),
    ],
)
async def test_a_bad_request_is_told_what_is_wrong(operator, request_line, status, names):
    method, path = request_line.split()
    response = await operator.request(method, f"/api{path}", json={"mark": "maybe"} if method == "POST" else None)

    assert response.status_code == status
    assert names in response.json()["error"]["message"]


async def test_the_description_matches_what_is_sent(proxy, past):
    run = await add_run(past)
    description = await ask(proxy, "/openapi.json")

    assert all(path.startswith("/loopstop/api/") for path in description["paths"])
    assert all(each["description"] for path in description["paths"].values() for each in path.values())
    schemas = description["components"]["schemas"]
    assert schemas["Overview"]["properties"].keys() == (await ask(proxy, "/overview")).keys()
    assert schemas["Run"]["properties"].keys() == (await ask(proxy, f"/runs/{run}"))["run"].keys()


async def test_a_store_that_is_gone_is_named_to_the_operator_alone(proxy, operator, stranger):
    Path(proxy.db).unlink()

    for path in ("", "/api/overview"):
        response = await operator.get(path)
        assert response.status_code == 503
        assert "the file is gone" in response.text
    assert (await ask(proxy, "/health"))["degraded"]
    assert proxy.db not in (await stranger.get("")).text
