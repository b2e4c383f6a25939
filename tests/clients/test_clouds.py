"""Claude Code on Bedrock and on Vertex AI. The model is scripted."""

import json
import sys
from dataclasses import replace

import pytest

from loopstop.cli.exit_status import STOPPED
from loopstop.proxy.http import response
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS
from tests.clients.installs import installed
from tests.provider import Reply
from tests.provider.clouds import require_signature
from tests.proxy.routing.test_clouds import issue

pytestmark = pytest.mark.timeout(900)

CLAUDE, DONE = FRAMEWORKS["claude-code"], Reply(models.ANSWER)
RUN = (sys.executable, "-m", "loopstop", "run", "--")
CLOUDS = {
    "bedrock": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": "ABSKtest", "AWS_REGION": "us-east-1"},
    "vertex": {
        "CLAUDE_CODE_USE_VERTEX": "1",
        "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",  # a token would have to come from Google
        "ANTHROPIC_AUTH_TOKEN": "ya29.test",
        "ANTHROPIC_VERTEX_PROJECT_ID": "team",
        "CLOUD_ML_REGION": "us-east5",
    },
}
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "METADATA_SERVER_DETECTION": "none"}
both = pytest.mark.parametrize("cloud", CLOUDS)


@pytest.fixture
def run(provider, tmp_path):
    installed("coding")

    async def run(cloud, url, script, wrapper=(), **more):
        # Claude Code first asks each of its models for one token, to see that it is there.
        provider.script = lambda asked: Reply("Hi") if asked.max_output == 1 else script(asked)
        origin = url.removesuffix("/v1")
        urls = {"ANTHROPIC_BEDROCK_BASE_URL": origin, "ANTHROPIC_VERTEX_BASE_URL": f"{origin}/v1"}
        variables = CLOUDS[cloud] | urls | NO_METADATA | {"ANTHROPIC_BASE_URL": None, "ANTHROPIC_API_KEY": None} | more
        ran = await CLAUDE.run(origin, tmp_path, wrapper=wrapper, variables=variables)
        assert {asked.dialect for asked in provider.asked} - {""} <= {cloud}
        return ran

    return run


def assert_finished(ran):
    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output


@both
async def test_a_healthy_run_passes_with_keep_alives(cloud, run, proxy, provider, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.01)
    healthy = models.healthy(CLAUDE.manner)
    assert_finished(await run(cloud, proxy.url, lambda asked: replace(healthy(asked), gap=0.02)))
    assert [asked.json["stream"] for asked in provider.asked if asked.tools] == [True] * 4
    assert all(record.action == "pass" and record.spend.money for record in proxy.records)
    assert len({record.run for record in proxy.records if not record.side}) == 1


@both
async def test_a_batch_finishes(cloud, run, proxy, provider, tmp_path):
    provider.opinion = lambda asked: Reply("WORKING")
    job = CLAUDE.manner.run("echo job >> queue.txt; echo Queued.")
    assert_finished(await run(cloud, proxy.url, models.in_turn(*[job] * 20, DONE)))
    assert len((tmp_path / "queue.txt").read_text().split()) == 20 and provider.opinions


@both
async def test_under_run_a_loop_is_ended(cloud, run, provider, tmp_path):
    (tmp_path / ".claude").mkdir()
    in_settings = {"ANTHROPIC_VERTEX_BASE_URL": provider.url}  # Bedrock's is in the environment only
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"env": in_settings}))
    ran = await run(cloud, provider.url, models.never_gives_up(CLAUDE.manner), RUN)
    assert (ran.status, "[loopstop]" in ran.output, "not guarded" in ran.output) == (STOPPED, True, False), ran.output
    assert "API Error" not in ran.output and len([asked for asked in provider.asked if asked.tools]) <= 10


async def test_a_cut_in_a_signed_stream_is_its_last_message(run, start_proxy, provider, monkeypatch):
    for name, value in (NO_METADATA | {"AWS_ACCESS_KEY_ID": "AKIATEAM", "AWS_SECRET_ACCESS_KEY": "secret"}).items():
        monkeypatch.setenv(name, value)
    own = {"url": provider.url, "aws_credentials": "environment", "aws_region": "us-east-1"}
    provider.rule = lambda asked: require_signature(asked, "AKIATEAM", "secret", "us-east-1")
    proxy = await start_proxy(upstream="own", upstreams={"own": own})
    ran = await run("bedrock", proxy.url, models.babbles(CLAUDE.manner), AWS_BEARER_TOKEN_BEDROCK=await issue(proxy))
    assert (ran.status, "[loopstop]" in ran.output) == (0, True), ran.output


async def test_its_own_signature_is_refused_with_what_to_set(run, proxy, provider):
    own = {"AWS_BEARER_TOKEN_BEDROCK": None, "AWS_ACCESS_KEY_ID": "AKIAOWN", "AWS_SECRET_ACCESS_KEY": "own"}
    ran = await run("bedrock", proxy.url, models.healthy(CLAUDE.manner), **own)
    assert "Set AWS_BEARER_TOKEN_BEDROCK" in ran.output and not provider.asked
