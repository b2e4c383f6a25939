import asyncio
import json

import openai
import pytest

from loopstop.config import ConfigSource, Options
from loopstop.guard.records import Alert, AlertKind
from loopstop.proxy.server import housekeeping
from loopstop.telemetry import webhook
from loopstop.telemetry.alerts import message_of
from tests.admin import SECRET_PATH, receiving
from tests.provider import Call, Reply, diligent, stubborn


def alert(finding="It looped."):
    return Alert(kind=AlertKind.STOP, finding=finding, key="ab" * 32, key_name="ci", session="s", run=7)


def kinds(messages):
    return [message["loopstop"]["kind"] for message in messages]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(webhook, "ATTEMPTS", 3)
    monkeypatch.setattr(webhook, "FIRST_PAUSE", 0.005)
    monkeypatch.setattr(housekeeping, "WATCH_EVERY", 0.05)


async def deliver(url, alerts=1):
    outcomes = []
    hook = webhook.Webhook(ConfigSource(Options(overrides={"webhook": url})), outcomes.append)
    for _ in range(alerts):
        hook.send(alert())
    await hook.close()
    return outcomes


@pytest.mark.parametrize(
    ("statuses", "attempts", "outcome"),
    [((), 1, "delivered"), ((500, 429), 3, "delivered"), ((503,) * 3, 3, "failed"), ((404,), 1, "failed")],
)
async def test_only_what_may_pass_is_retried(statuses, attempts, outcome, logged):
    async with receiving(*statuses) as receiver:
        assert await deliver(receiver.url) == [outcome]
    assert len(receiver.messages) == attempts
    assert SECRET_PATH not in logged.getvalue()


async def test_an_unreachable_webhook_is_logged_without_its_url(logged):
    async with receiving() as receiver:
        pass

    assert await deliver(receiver.url) == ["failed"]
    assert "ConnectError" in logged.getvalue()
    assert SECRET_PATH not in logged.getvalue()


async def test_a_silent_webhook_holds_up_neither_memory_nor_the_shutdown(monkeypatch):
    monkeypatch.setattr(webhook, "MAX_WAITING", 2)
    monkeypatch.setattr(webhook, "DRAIN", 0.3)
    async with receiving() as receiver:
        receiver.answering.clear()
        assert await deliver(receiver.url, alerts=5) == ["dropped"] * 5


def test_a_tools_name_stays_text_in_slack():
    message = message_of(alert("<!channel> <https://example.com|*here*>\n" + "&" * 5000), "https://loopstop.example")

    section, link = message["blocks"]
    assert section["text"] == {"type": "plain_text", "text": message["text"], "emoji": False}
    assert "&lt;!channel&gt;" in message["text"]
    assert len(message["text"]) <= 3000
    assert json.dumps(message).count("<") == 1
    assert link["elements"][0]["text"] == "<https://loopstop.example/loopstop/runs/7|See the run>"


@pytest.mark.parametrize(("profile", "headline"), [("balanced", "stopped a run"), ("observe", "would have stopped")])
async def test_a_stop_is_sent_once_and_no_request_waits_for_it(provider, start_proxy, make_agent, profile, headline):
    provider.script = stubborn()
    async with receiving() as receiver:
        receiver.answering.clear()
        proxy = await start_proxy(webhook=receiver.url, profile=profile, dashboard={"url": "https://loopstop.example/"})
        await make_agent(proxy).run(limit=65)
        provider.script = diligent()
        assert (await make_agent(proxy).run("Read the pages.")).action == "pass"
        receiver.answering.set()
        await proxy.stop()

    [message] = receiver.messages
    assert headline in message["text"]
    assert message["loopstop"]["link"] == f"https://loopstop.example/loopstop/runs/{proxy.records[0].run}"


async def test_two_replicas_report_a_stalled_run_once(provider, start_proxy, make_agent):
    provider.script = diligent()
    async with receiving() as receiver:
        settings = {"webhook": receiver.url, "policy": {"tools": {"read": {"timeout": "0.1s"}}}}
        first, _ = await start_proxy(**settings), await start_proxy(**settings)
        await make_agent(first).run(limit=1)
        await receiver.received(1)
        await asyncio.sleep(0.3)

    assert kinds(receiver.messages) == ["stalled"]


async def test_an_exhausted_key_is_reported_once_by_two_replicas(provider, start_proxy, make_agent):
    provider.script = [Reply("Done.")]
    async with receiving() as receiver:
        settings = {"webhook": receiver.url, "policy": {"day": {"rounds": 1}}}
        proxies = [await start_proxy(**settings), await start_proxy(**settings)]
        await make_agent(proxies[0]).run()
        for proxy in proxies:
            with pytest.raises(openai.APIStatusError):
                await make_agent(proxy).run("Another task.")
            await proxy.stop()

    assert kinds(receiver.messages).count("key_budget") == 1


async def test_an_opened_breaker_is_reported(provider, start_proxy, make_agent):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": asked.step})])
    async with receiving() as receiver:
        policy = {"tools": {"read": {"backoff": "0s", "breaker": {"outages": 2}}}}
        proxy = await start_proxy(webhook=receiver.url, policy=policy)
        await make_agent(proxy, tools={"read": lambda arguments: "Error: 503 Service Unavailable"}).run(limit=4)
        await proxy.stop()

    assert kinds(receiver.messages).count("breaker") == 1
    assert "read" in receiver.messages[0]["text"]


async def test_the_webhook_goes_through_a_forward_proxy_in_the_environment(monkeypatch):
    async with receiving() as receiver:
        monkeypatch.setenv("http_proxy", receiver.url.removesuffix(SECRET_PATH))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert await deliver(f"http://hooks.invalid{SECRET_PATH}") == ["delivered"]
