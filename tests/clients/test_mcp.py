"""Real Claude Code and Codex call the reference server through the relay, set up as docs/tools.md says.

Only the model is scripted. The proxy and the server run in the agent's network namespace.
"""

import sys
import time
from pathlib import Path

import pytest

from loopstop.analysis.reports.tools import read_tools
from loopstop.store import opened_store
from tests.clients.frameworks import Framework
from tests.provider import Call, Reply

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


def model(asked):
    if asked.step == len(PLAN) or not asked.tools:
        return Reply(ANSWER)
    server, tool, arguments = PLAN[asked.step]
    call = Call(f"mcp__{server}__{tool}", arguments)
    if asked.dialect == "responses":  # Codex's model calls tools from JavaScript
        call = Call("exec", f"text(await tools.{call.name.replace('-', '_')}({call.written}))", custom=True)
    return Reply(calls=[call])


@pytest.mark.parametrize("agent", AGENTS)
async def test_the_model_hears_of_a_timeout_and_the_server_goes_on_working(agent, provider, tmp_path):
    script, variable = AGENTS[agent]
    (tmp_path / "loopstop.toml").write_text(SETTINGS)
    provider.script = model

    framework = Framework("coding", ("bash", "-c", START + script + END), variable=variable)
    ran = await framework.run(provider.url.removesuffix("/v1"), tmp_path)

    assert ran.status == 0 and ANSWER in ran.output, ran.output
    results = [said.text for said in max(provider.asked, key=lambda asked: asked.step).history if said.role == "tool"]
    for (server, tool, _), text in zip(PLAN, results, strict=True):
        assert ("may still have taken effect" if tool == SLOW else f"Echo: from {server}") in text
    async with opened_store(str(tmp_path / "loopstop.db")) as store:
        tools = (await read_tools(store, time.time(), 2)).tools
    timed_out = {(each.server, each.tool) for each in tools if each.timeouts}
    assert timed_out == {("mcp-servers/everything", SLOW), ("remote", SLOW)}
