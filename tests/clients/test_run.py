"""`loopstop run -- AGENT`, where the agent's own base URL leads straight to the provider."""

import sys

import pytest

from loopstop.cli.exit_status import STOPPED
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS

NAMES = ("openai-agents", "langchain-anthropic", "mini", "llama-index", "codex", "claude-code", "opencode-anthropic")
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
