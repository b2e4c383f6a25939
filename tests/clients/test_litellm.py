"""The manual's two recipes for LiteLLM, with the real LiteLLM proxy. Only the model is scripted."""

import re
import shutil
import subprocess
from hashlib import sha256

import anthropic
import openai
import pytest

from loopstop.guard.progress.assessments import ConfirmedBy
from loopstop.guard.records import Action
from loopstop.guard.spending.spend import DOLLAR
from tests.clients import litellm
from tests.commands import LOOPSTOP, environment
from tests.provider import Reply, diligent, stubborn
from tests.recipes import recipe

pytestmark = pytest.mark.timeout(900)  # the first test also installs it

# What the team had before Loopstop came.
MODELS = """
model_list:
  - {model_name: fast, litellm_params: {model: openai/gpt-4o-mini}}
  - {model_name: smart, litellm_params: {model: anthropic/claude-haiku-4-5}}
  - {model_name: gpt-4.1-nano, litellm_params: {model: anthropic/claude-haiku-4-5}}
  - {model_name: balanced, litellm_params: {model: openai/gpt-4o}}
  - {model_name: balanced, litellm_params: {model: openai/gpt-4.1}}
  - {model_name: careful, litellm_params: {model: openai/gpt-4o}}
router_settings:
  fallbacks: [{careful: [smart]}]
"""
STAND_IN = f"""
environment_variables:
  OPENAI_BASE_URL: http://127.0.0.1:{litellm.PORT}/v1
  ANTHROPIC_BASE_URL: http://127.0.0.1:{litellm.PORT}
  OPENAI_API_KEY: sk-provider
  ANTHROPIC_API_KEY: sk-ant-provider
"""
# Dollars for a million tokens of input, and of output. One alias has the name of a cheaper model.
PRICES = {"fast": (0.15, 0.60), "smart": (1.00, 5.00), "gpt-4.1-nano": (1.00, 5.00)}
IN_FRONT, BEHIND = "Run in front of LiteLLM", "Run behind LiteLLM"
REFUSED = (openai.APIStatusError, anthropic.APIStatusError)
DEAR = Reply("That was dear.", output_tokens=4000, input_tokens=20_000_000)
TEAM = f"""
[keys]
ann.sha256 = "{sha256(b"sk-ann").hexdigest()}"
bob.sha256 = "{sha256(b"sk-bob").hexdigest()}"

[teams.platform]
keys = ["ann", "bob", "litellm"]
month = {{ dollars = 30 }}
"""

each_alias = pytest.mark.parametrize("model", ["fast", "smart"])


@pytest.fixture(scope="module", params=[IN_FRONT, BEHIND], ids=["in-front", "behind"])
def title(request):
    return request.param


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    """A store, and the key that has been issued in it."""
    db = tmp_path_factory.mktemp("store") / "loopstop.db"
    command = [*LOOPSTOP, "keys", "create", "litellm", "--db", db]
    return db, re.search(r"lsk-\S+", subprocess.check_output(command, env=environment(), text=True))[0]


@pytest.fixture(scope="module")
def gateway(title, issued, tmp_path_factory):
    yaml = STAND_IN if title == IN_FRONT else recipe(title, "yaml").replace("lsk-…", issued[1])
    with litellm.serving(tmp_path_factory.mktemp("home"), MODELS, yaml) as gateway:
        yield gateway


@pytest.fixture
def added():
    """TOML that follows the recipe's."""
    return ""


@pytest.fixture
async def proxy(title, added, gateway, provider, start_proxy, issued, tmp_path, monkeypatch):
    config = tmp_path / "loopstop.toml"
    config.write_text(recipe(title, "toml").replace("http://127.0.0.1:4000", gateway.url) + added)
    if title == IN_FRONT:
        proxy = await start_proxy(config=config, upstream=None)
        door = await gateway.lead_to(provider)
    else:
        shutil.copy(issued[0], tmp_path)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-provider")
        stand_ins = {"openai": {"url": provider.url}, "anthropic": {"url": provider.url}}
        proxy = await start_proxy(config=config, upstream=None, upstreams=stand_ins)
        door = await gateway.lead_to(proxy)
    yield proxy
    door.close()


@pytest.fixture
def agent_of(title, gateway, proxy, make_agent):
    """`agent_of("ann", dialect, model="fast")` has Ann's virtual key."""
    first = proxy if title == IN_FRONT else gateway
    return lambda name, *arguments, **options: make_agent(first, *arguments, key=f"sk-{name}", **options)


def looping(asked):
    """LiteLLM does not pass on the header by which the stand-in knows a request for an opinion."""
    return Reply("STUCK") if asked.has_read("STUCK") else stubborn(closing=None)(asked)


def billed(provider, model):
    """In dollars, by the provider's own count."""
    usages = [asked.usage for asked in provider.asked + provider.opinions if asked.dialect]
    return sum(usage["input"] * PRICES[model][0] + usage["output"] * PRICES[model][1] for usage in usages) / 10**6


def charged(proxy):
    return sum(record.spend.money for record in proxy.records) / DOLLAR


@pytest.mark.parametrize("model", PRICES)
async def test_a_healthy_run_is_untouched_and_priced(provider, proxy, agent_of, model, dialect, stream):
    provider.script = diligent(3)
    last = await agent_of("ann", dialect, model=model, stream=stream).run()
    await proxy.stop()

    assert last.text == "All pages are read."
    assert [(record.step, record.action) for record in proxy.records] == [(n, Action.PASS) for n in range(4)]
    assert len({record.run for record in proxy.records}) == 1
    assert charged(proxy) == pytest.approx(billed(provider, model), rel=1e-4)


@each_alias
async def test_a_loop_is_ended_after_an_opinion(provider, proxy, agent_of, model, dialect, stream):
    provider.script = looping
    last = await agent_of("ann", dialect, model=model, stream=stream).run()
    await proxy.stop()

    assert last.text.startswith("[loopstop]")
    assert [record.action for record in proxy.records] == [*[Action.PASS] * 3, Action.STOP]
    assert proxy.records[-1].confirmed_by is ConfirmedBy.OPINION
    assert charged(proxy) == pytest.approx(billed(provider, model), rel=1e-4)


@pytest.mark.parametrize("model", ["balanced", "careful"])
async def test_a_spent_budget_holds_and_hurts_nobody_else(provider, agent_of, model, dialect, stream):
    provider.script = [DEAR, Reply("Hello.")]
    await agent_of("ann", dialect, model=model, stream=stream).run()
    for _ in range(3):
        with pytest.raises(REFUSED, match="daily budget"):
            await agent_of("ann", dialect, model=model, stream=stream).run("Try again.")
    bobs = await agent_of("bob", dialect, model=model, stream=stream).run()

    assert (bobs.text, bobs.headers["x-litellm-model-group"]) == ("Hello.", model)
    assert sum(bool(asked.dialect) for asked in provider.asked) == 2


@pytest.mark.parametrize("added", ['[users."cy@*"]\nday = { dollars = 1 }'], ids=["user"])
async def test_so_does_that_of_one_end_user_of_a_key(provider, agent_of, stream):
    provider.script = [Reply("That was dear.", input_tokens=1_000_000), Reply("Hello.")]
    await agent_of("ann", model="careful", stream=stream, user="cy@example.com").run()
    with pytest.raises(REFUSED, match="end user's daily budget"):
        await agent_of("ann", model="careful", stream=stream, user="cy@example.com").run("Try again.")
    assert (await agent_of("ann", model="careful", stream=stream, user="di@example.com").run()).text == "Hello."


@pytest.mark.parametrize("added", [TEAM], ids=["team"])
async def test_a_teams_cap_holds_for_all_its_keys(provider, agent_of, stream):
    provider.script = [DEAR]
    await agent_of("ann", model="careful", stream=stream).run()
    with pytest.raises(REFUSED, match="Team platform's monthly budget"):
        await agent_of("bob", model="careful", stream=stream).run()
    assert sum(bool(asked.dialect) for asked in provider.asked) == 1


async def test_a_fallback_does_not_get_past_a_stop(provider, proxy, agent_of):
    provider.script = looping
    with pytest.raises(openai.APIStatusError, match="This run was stopped"):
        await agent_of("ann", model="careful", tool_choice="required").run()

    assert {asked.model for asked in provider.asked if asked.dialect} == {"gpt-4o"}


@each_alias
async def test_end_users_are_told_apart(provider, proxy, agent_of, model, dialect):
    for name in ("cy@example.com", "di@example.com"):
        naming = {"metadata": {"user_id": name}} if dialect == "messages" else {"user": name}
        await agent_of("ann", dialect, model=model, **naming).run()
    await agent_of("ann", dialect, model=model, headers={"x-loopstop-user": "ed"}).run()
    await proxy.stop()

    assert [record.user for record in proxy.records] == ["cy@example.com", "di@example.com", "ed"]


@each_alias
async def test_claude_codes_device_does_not_hide_whose_key_it_is(title, proxy, agent_of, model):
    device = {"user_id": f'{{"device_id":"{"5e" * 32}","account_uuid":"","session_id":"7f3a"}}'}
    for name in ("ann", "bob"):
        await agent_of(name, "messages", model=model, metadata=device).run()
    await proxy.stop()

    assert [record.user for record in proxy.records] == (
        ["", ""] if title == IN_FRONT else ["key of ann", "key of bob"]
    )
    assert len({record.key for record in proxy.records}) == (2 if title == IN_FRONT else 1)


async def test_a_session_and_its_run_are_named_both_ways(title, provider, proxy, agent_of):
    headers = (await agent_of("ann", model="fast", headers={"x-loopstop-session": "night"}).run()).headers
    [record] = await proxy.recorded(1)

    prefix = "" if title == IN_FRONT else "llm_provider-"
    assert (headers[f"{prefix}x-loopstop-session"], headers[f"{prefix}x-loopstop-run"]) == ("night", str(record.run))
    assert not [name for name in provider.asked[-1].headers if name.startswith(("x-litellm", "x-loopstop"))]
