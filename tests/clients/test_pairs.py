"""Claude Code and Codex are rescued by older and newer models, under those models' rules. The models are scripted."""

import pytest

from loopstop.guard.records import Action
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS
from tests.provider import Reply
from tests.provider.models import rules_of_models

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("name", "strong"), [("claude-code", "claude-opus-4-5"), ("claude-code", "claude-fable-5-2"), ("codex", "gpt-5.5")]
)
async def test_no_request_of_a_rescued_run_is_rejected(name, strong, provider, start_proxy, tmp_path):
    agent = FRAMEWORKS[name]
    later = models.in_turn(agent.manner.read("season.txt"), agent.manner.read("winter.txt"), Reply(models.ANSWER))

    def script(asked):
        if asked.has_read("fish market"):
            return later(asked)
        return agent.manner.read("harbour.txt" if asked.model == strong else models.MISSING)

    provider.script, provider.rule = script, rules_of_models
    proxy = await start_proxy(policy={"rescue": {"model": strong}})
    ran = await agent.run(proxy.url, tmp_path)

    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    assert Action.RESCUE in [record.action for record in proxy.records]
    assert {tuple(sorted(asked.tools)) for asked in provider.asked if asked.model == strong} == {
        tuple(sorted(provider.asked[-1].tools))
    }
    assert not provider.rejections
