"""Real Claude Code and Codex call the reference server through the relay, set up as docs/tools.md says.

Only the model is scripted. The proxy and the server run in the agent's network namespace.
"""

import json
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web

from loopstop.analysis.reports.tools import read_tools
from loopstop.store import opened_store
from tests.clients.frameworks import Framework
from tests.provider import Asked, Call, Reply
from tests.provider.messages import Messages
from tests.provider.script import event, fresh_id

pytestmark = pytest.mark.timeout(900)  # the first test of a group also installs it

SLOW = "trigger-long-running-operation"
PLAN = [
    (server, tool, arguments)
    for server in ("local", "remote")
    for tool, arguments in ((SLOW, {"duration": 60, "steps": 300}), ("echo", {"message": f"from {server}"}))
]
ANSWER = "All are tried."
SETTINGS = f"""
db = "loopstop.db"
[embedder]
backend = "off"
[mcp.remote]
url = "http://127.0.0.1:3001/mcp"
[policy.tools.{SLOW}]
timeout = "500ms"
"""
START = f"""
set -e
export PATH="$PATH:{Path(sys.executable).parent}"
mcp-server-everything streamableHttp >server.log 2>&1 &
loopstop serve --config loopstop.toml >proxy.log 2>&1 &
until grep -qs "MCP server" proxy.log && grep -qs listening server.log; do sleep 0.05; done
"""
WRAPPED = 'loopstop mcp --config "$PWD/loopstop.toml" -- mcp-server-everything'
CLAUDE = f"""
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
claude mcp add local -- {WRAPPED}
claude mcp add --transport http remote http://127.0.0.1:8787/mcp/remote
claude -p "Try the tools." --allowedTools mcp__local mcp__remote
"""
CODEX = f"""
mkdir -p .codex
codex mcp add local -- {WRAPPED}
codex mcp add remote --url http://127.0.0.1:8787/mcp/remote
codex exec --skip-git-repo-check -c analytics.enabled=false -c openai_base_url="$OPENAI_BASE_URL" "Try the tools."
"""
END = "kill %1 %2; wait"
AGENTS = {"claude": (CLAUDE, "ANTHROPIC_BASE_URL"), "codex": (CODEX, "OPENAI_BASE_URL")}


class Model:
    """Makes the calls of `PLAN`, as each agent's default model would, and keeps the results that it is shown."""

    def __init__(self):
        self.origin, self.results = "", []

    async def handle(self, request):
        if request.method != "POST":
            return web.Response(status=426)  # Codex tries a WebSocket first
        body = await request.json()
        events = self._claude(body) if "messages" in body else self._codex(body)
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    def _next(self, results):
        self.results = [*map(json.dumps, results)] or self.results
        if len(results) == len(PLAN):
            return None
        server, tool, arguments = PLAN[len(results)]
        return Call(f"mcp__{server}__{tool}", arguments, fresh_id("call"))

    def _claude(self, body):
        blocks = [block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"]]
        call = self._next([block for block in blocks if block["type"] == "tool_result"]) if body.get("tools") else None
        reply = Reply("" if call else ANSWER, [call] if call else [], input_tokens=9, output_tokens=9)
        asked = Asked("POST", "", {}, b"", body)
        return Messages().events(asked, Messages().answer(asked, reply))

    def _codex(self, body):
        """Its model calls tools from JavaScript."""
        if call := self._next([item for item in body["input"] if item.get("type") == "custom_tool_call_output"]):
            code = f"text(await tools.{call.name.replace('-', '_')}({call.written}))"
            item = {"type": "custom_tool_call", "call_id": call.id, "name": "exec", "input": code}
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
        yield event({"type": "response.output_item.done", "output_index": 0, "item": item})
        yield event({"type": "response.completed", "response": {"id": fresh_id("resp")}})


@pytest.fixture
async def model():
    model, app = Model(), web.Application()
    app.router.add_route("*", "/{path:.*}", model.handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    model.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield model
    await runner.cleanup()


@pytest.mark.parametrize("agent", AGENTS)
async def test_the_model_hears_of_a_timeout_and_the_server_goes_on_working(agent, model, tmp_path):
    script, variable = AGENTS[agent]
    (tmp_path / "loopstop.toml").write_text(SETTINGS)

    ran = await Framework("coding", ("bash", "-c", START + script + END), variable=variable).run(model.origin, tmp_path)

    assert ran.status == 0 and ANSWER in ran.output, ran.output
    for (server, tool, _), text in zip(PLAN, model.results, strict=True):
        assert ("may still have taken effect" if tool == SLOW else f"Echo: from {server}") in text
    async with opened_store(str(tmp_path / "loopstop.db")) as store:
        tools = (await read_tools(store, time.time(), 2)).tools
    timed_out = {(each.server, each.tool) for each in tools if each.timeouts}
    assert timed_out == {("mcp-servers/everything", SLOW), ("remote", SLOW)}
