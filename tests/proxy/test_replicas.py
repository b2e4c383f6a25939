"""Replicas that share a store, with no sticky routing, act as one proxy."""

import asyncio
import itertools
import json
import os
import shutil
import socket
from pathlib import Path

import openai
import pytest

from tests.admin import ask, latest_run, named
from tests.commands import loopstop
from tests.guard.healthy import HEALTHY
from tests.guard.loops import LOOPS
from tests.processes import Served, until
from tests.provider import Call, Reply, diligent, stubborn


async def take_turns(agent, proxies, limit=80):
    path = agent.client.base_url.path
    agent.say("Find the quarterly report.")
    for proxy in itertools.islice(itertools.cycle(proxies), limit):
        agent.client.base_url = proxy.url + path
        if not (await agent.step()).calls:
            break
    return [heard.action for heard in agent.heard]


@pytest.mark.parametrize(("dialect", "state"), [("chat", "echo"), ("messages", "echo"), ("responses", "chain")])
async def test_replicas_put_back_each_others_notices(provider, start_proxy, make_agent, db, dialect, state):
    provider.script = stubborn(thinking="Once more.")  # the stand-in rejects thinking whose prefix has changed
    # Only a process that has relayed a chain's latest steps can ask for an opinion on it, or fold it.
    policy = {"opinion": {"enabled": False}, "fold": False} if state == "chain" else {}
    replicas = [await start_proxy(db=db, policy=policy) for _ in range(2)]
    alone = await take_turns(make_agent(replicas[0], dialect, state=state), replicas[:1])
    notices = [asked.notices for asked in provider.asked]
    provider.asked.clear()
    assert await take_turns(make_agent(replicas[0], dialect, state=state), replicas) == alone
    assert [asked.notices for asked in provider.asked] == notices
    assert alone[-1] == "finish"


async def test_replicas_share_a_runs_budget(provider, start_proxy, make_agent, db):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": asked.step})])
    replicas = [await start_proxy(db=db, policy={"run": {"rounds": 7}}) for _ in range(3)]
    assert await take_turns(make_agent(replicas[0]), replicas) == ["pass"] * 6 + ["stop"]


async def test_stop_and_resume_hold_across_two_replicas(provider, serve, make_agent, postgres_db):
    one, other = await asyncio.gather(*(serve("", "--db", postgres_db) for _ in range(2)))
    provider.script = diligent(steps=6)
    agent, bystander = make_agent(one, **named("nightly")), make_agent(one, **named("bystander"))
    await agent.run(limit=2)
    first = await latest_run(other)

    await ask(other, f"/sessions/{first['session']}/stop", "POST")
    assert (await latest_run(one))["status"] == "stopped"
    assert "An operator stopped" in (await agent.step()).text
    for replica in (one, other):
        with pytest.raises(openai.APIStatusError, match="An operator stopped"):
            await make_agent(replica, **named("nightly")).run("Something else.")
    assert len(provider.asked) == 2
    assert (await bystander.run(limit=1)).calls

    await ask(one, f"/sessions/{first['session']}/resume", "POST")
    agent.client.base_url = f"{other.url}/v1"
    assert (await agent.run("Go on.", limit=1)).calls
    second, old = await latest_run(one), (await ask(one, f"/runs/{first['id']}"))["run"]
    assert (old["reason"], bool(old["resumed_at"]), old["followed_by"]) == ("operator", True, second["id"])

    assert (await loopstop("stop", second["id"], "--db", postgres_db)).status == 0
    assert "An operator stopped" in (await agent.step()).text
    assert (await loopstop("resume", "nightly", "--db", postgres_db)).status == 0
    agent.client.base_url = f"{one.url}/v1"
    assert (await agent.run("Go on.")).text == "All pages are read."


async def play(script, provider, http, proxies):
    """The action on each request of a scripted run, up to the first that touches an answer."""
    history, actions, turns = [], [], itertools.cycle(proxies)
    names = sorted({call.tool for message in script.messages for call in message.calls})
    tools = {"tools": [{"type": "function", "function": {"name": name}} for name in names]} if names else {}
    for message in script.messages:
        if message.role != "assistant":
            results = [{"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in message.results]
            history += results or [{"role": message.role, "content": message.text}]
            continue
        provider.script = [Reply(message.text, [Call(call.tool, call.arguments, call.id) for call in message.calls])]
        body = json.dumps({"model": "gpt-4o-mini", "messages": history} | tools)
        reply = await http.post(f"{next(turns).url}/v1/chat/completions", content=body)
        actions.append(reply.headers["x-loopstop-action"])
        if actions[-1] not in ("pass", "notice") or len(actions) == 12:
            return actions
        history.append(reply.json()["choices"][0]["message"])
    return actions


async def test_replicas_judge_scripted_runs_as_one_does(provider, start_proxy, http, postgres_db):
    replicas = [await start_proxy(db=postgres_db, policy={"tools": {"*": {"backoff": "0s"}}}) for _ in range(2)]
    for name, script in [*LOOPS.items(), *itertools.islice(HEALTHY.items(), 8)]:
        assert await play(script, provider, http, replicas) == await play(script, provider, http, replicas[:1]), name


async def test_behind_a_round_robin_nginx(provider, serve, make_agent, postgres_db, tmp_path):
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("nginx is not installed")
    provider.script = stubborn(thinking="Once more.")
    replicas = await asyncio.gather(*(serve("", "--db", postgres_db) for _ in range(2)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = " ".join(f"{use}_temp_path {tmp_path};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    shipped = (Path(__file__).parents[2] / "config/nginx.conf").read_text()
    shipped = shipped.replace("listen 8787;", f"listen 127.0.0.1:{port};")
    for number, replica in enumerate(replicas, 1):
        shipped = shipped.replace(f"replica-{number}:8787", replica.url.removeprefix("http://"))
    shipped = shipped.replace("access_log off;", f"access_log off; {folders}")
    (tmp_path / "nginx.conf").write_text(f"daemon off; master_process off; pid {tmp_path}/nginx.pid;\n{shipped}")
    balancer = await asyncio.create_subprocess_exec(nginx, "-e", "stderr", "-c", tmp_path / "nginx.conf")
    try:
        await until((tmp_path / "nginx.pid").exists)
        alone = make_agent(replicas[0], "messages", stream=True)
        balanced = make_agent(Served(f"http://127.0.0.1:{port}", balancer), "messages", stream=True)
        await alone.run()
        assert "[loopstop]" in (await balanced.run()).text
        assert [heard.action for heard in balanced.heard] == [heard.action for heard in alone.heard]
        assert all('"decision"' in log.read_text() for log in tmp_path.glob("serve-*.log"))
        client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sk-test")
        async with client, client.responses.connect(max_retries=0) as connection:
            await connection.response.create(model="gpt-4o-mini", input="Hello.")
            assert (await connection.recv()).type == "response.created"
    finally:
        balancer.terminate()
        await balancer.wait()
