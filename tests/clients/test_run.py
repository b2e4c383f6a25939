"""`loopstop run -- AGENT`, where the agent's own base URL leads straight to the provider."""

import json
import sys
from dataclasses import replace

import pytest

from loopstop.cli.exit_status import STOPPED
from loopstop.store import opened_store
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS

NAMES = (
    "openai-agents",
    "langchain-anthropic",
    "mini",
    "llama-index",
    "codex",
    "claude-code",
    "opencode-anthropic",
    "copilot",
    "gemini-cli",
)
RUN = (sys.executable, "-m", "loopstop", "run", "--")

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("model", "status", "words"), [(models.healthy, 0, models.ANSWER), (models.never_gives_up, STOPPED, "[loopstop]")]
)
async def test_an_unchanged_agent_is_guarded(name, model, status, words, provider, tmp_path):
    framework = FRAMEWORKS[name]
    provider.script = model(framework.manner)

    ran = await framework.run(provider.url.removesuffix("/v1"), tmp_path, wrapper=RUN)

    assert ran.status == status, ran.output
    assert words in ran.output
    assert "no request came through" not in ran.output


@pytest.mark.parametrize("name", ["cline", "pi"])
async def test_the_limits_hold_once_an_agents_own_file_has_the_line_that_run_prints(name, provider, tmp_path):
    framework = FRAMEWORKS[name]
    provider.script = lambda asked: framework.manner.read(f"note-{len(provider.asked)}.txt")
    changed = replace(framework, files=lambda origin: framework.files("http://127.0.0.1:8786"))
    wrapper = (*RUN[:-1], "--port", "8786", "--upstream", provider.url, "--rounds", "3", "--")

    ran = await changed.run(provider.url.removesuffix("/v1"), tmp_path, wrapper=wrapper)

    assert (ran.status, "warning" in ran.output) == (STOPPED, False), ran.output
    assert [asked.path.partition("?")[0] for asked in provider.asked] == ["/v1/messages"] * 3
    assert "in 1 run," in ran.output


# One script, since the service and the agent must share a network namespace. "$@" starts the agent.
AFTER_SETUP = """
"$PYTHON" -m loopstop setup --yes && grep /agent- .claude/settings.json && grep /agent- .codex/config.toml || exit
unset ANTHROPIC_BASE_URL OPENAI_BASE_URL
exec "$PYTHON" -m loopstop run --rounds 3 -- "$@"
"""


@pytest.mark.parametrize(
    ("name", "through"),
    [("claude-code", ()), ("codex", ()), ("claude-code", ("env",))],
    ids=["claude-code", "codex", "claude-code in a script"],
)
async def test_after_setup_the_limits_hold_and_each_request_is_charged_once(name, through, provider, home):
    agent, origin = FRAMEWORKS[name], provider.url.removesuffix("/v1")
    home.write(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": origin}}))
    home.write(".codex/config.toml", f'openai_base_url = "{provider.url}"')
    provider.script = models.with_side_requests(lambda asked: agent.manner.run(f"echo {len(provider.asked)}"))
    variables = {"PYTHON": sys.executable, "XDG_DATA_HOME": str(home.path), "LOOPSTOP_EMBEDDER": "off"}

    ran = await agent.run(origin, home.path, wrapper=("sh", "-c", AFTER_SETUP, "sh", *through), variables=variables)

    assert (ran.status, "loopstop: warning" in ran.output) == (STOPPED, False), ran.output
    assert len([asked for asked in provider.asked if asked.dialect]) == 3
    async with opened_store(str(home.path / "loopstop/loopstop.db")) as store:
        assert [row[0] for row in await store.read("SELECT rounds FROM runs")] == [3]
