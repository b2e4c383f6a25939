"""Each token is charged once, at its own price, whatever numbers come and however the store behaves."""

import asyncio
import sqlite3
from contextlib import closing

import httpx
import pytest
from structlog.testing import capture_logs

from loopstop.dialects.metered.reader import reader_for
from loopstop.engine.bill import Bill
from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.billing.prices import published_rate
from loopstop.guard.spending.spend import DOLLAR, MAX_MONEY
from loopstop.store import accounts
from loopstop.store.base import StatementError
from tests.provider import Reply, stubborn

BUDGET = {"day": {"dollars": 100}}
HELLO = {"model": "gpt-4o", "max_tokens": 10, "messages": [{"role": "user", "content": "Hello."}]}
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("kind", ["advisor_message", "fallback_message"])
async def test_another_models_tokens_are_charged_at_its_price(provider, start_proxy, http, stream, kind):
    own = {"type": "message", "input_tokens": 1000, "output_tokens": 100}
    other = {"type": kind, "model": "dear", "input_tokens": 50_000, "output_tokens": 2000}
    provider.script = [Reply("Hi.", input_tokens=1000, output_tokens=100, usage={"iterations": [own, other]})]
    proxy = await start_proxy(prices={"cheap": {"input": 1, "output": 2}, "dear": {"input": 10, "output": 20}})
    await http.post(f"{proxy.url}/v1/messages", json=HELLO | {"model": "cheap", "stream": stream})
    [record] = await proxy.recorded(1)
    assert (record.spend.money, record.estimated) == ((1200 + 540_000) * DOLLAR // 10**6, False)


@pytest.mark.parametrize(
    ("model", "usage", "microdollars"),
    [
        (
            "gpt-audio",
            '{"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"audio_tokens": 90},'
            '"completion_tokens_details": {"audio_tokens": 15}}',
            10 * 2.5 + 90 * 32 + 5 * 10 + 15 * 64,
        ),
        (
            "gpt-image-1",
            '{"input_tokens": 100, "input_tokens_details": {"image_tokens": 90, "cached_tokens": 30}}',
            10 * 1.25 + 20 * 2.5 + 70 * 10,
        ),
        (
            "gemini-embedding-2",
            '{"promptTokenCount": 100, "promptTokensDetails": [{"modality": "VIDEO", "tokenCount": 90}]}',
            10 * 0.2 + 90 * 12,
        ),
    ],
)
def test_audio_images_and_video_have_their_own_prices(model, usage, microdollars):
    reader = reader_for("/v1/embeddings", False)
    reader.feed(f'{{"usage": {usage}}}'.encode())
    reader.close()
    assert published_rate(model).cost(reader.usage) == pytest.approx(microdollars * DOLLAR / 10**6)


async def test_an_opinion_on_a_held_key_is_real_money_for_a_subscription(
    provider, start_proxy, make_agent, monkeypatch
):
    monkeypatch.setenv("PAID", "sk-held")
    provider.script = stubborn()
    proxy = await start_proxy(
        unknown_keys="forward",
        upstreams={"paid": {"url": provider.url.replace("127.0.0.1", "localhost"), "key_env": "PAID"}},
        policy={"opinion": {"upstream": "paid", "model": "dear"}},
        prices={"dear": {"input": 1, "output": 1}, "*": {"input": 0, "output": 0}},
    )
    await make_agent(proxy, "messages", key="sk-ant-oat01-token").run()
    assert all(record.notional for record in proxy.records)
    with closing(sqlite3.connect(proxy.db)) as store:
        for table in ("runs", "key_days"):
            assert store.execute(f"SELECT SUM(money) > 0, SUM(notional) FROM {table}").fetchall() == [(1, 0)]


async def test_absurd_numbers_overflow_nothing(provider, start_proxy, http, db):
    provider.script = [Reply("Hi.", input_tokens=10**12 - 1, output_tokens=1)]
    proxy = await start_proxy(db=db, policy=BUDGET, prices={"*": {"input": 1000, "output": 1000}})
    huge = HELLO | {"n": 100, "max_tokens": 10**12 - 1}
    assert [(await http.post(proxy.url + CHAT, json=huge)).status_code for _ in range(2)] == [200, 402]
    assert proxy.records[0].spend.money == MAX_MONEY


async def test_a_refused_transaction_is_logged_and_is_no_outage(store):
    with capture_logs() as logs, pytest.raises(StatementError):
        await store.write(lambda tx: tx.fetch("INSERT INTO charges (turn) VALUES (?)", 2**70))
    assert ([line["event"] for line in logs], store.problem) == (["the store refused a transaction"], "")


async def test_a_client_is_not_told_of_an_outage_that_is_none(start_proxy, http, monkeypatch):
    monkeypatch.setattr(accounts, "reserve", lambda tx, *_: tx.fetch("SELECT nonsense"))
    proxy = await start_proxy(policy=BUDGET)
    assert (await http.post(proxy.url + CHAT, json=HELLO)).json()["error"]["code"] == "store_error"


async def test_a_charge_that_is_written_again_counts_once(start_proxy, http, db, store, monkeypatch):
    post = Ledger.post

    async def twice(ledger, posting):
        await post(ledger, posting)
        await post(ledger, posting)

    monkeypatch.setattr(Ledger, "post", twice)
    proxy = await start_proxy(db=db)
    await http.post(f"{proxy.url}/v1/embeddings", json={"model": "text-embedding-3-small", "input": "x"})
    [record] = await proxy.recorded(1)
    assert record.spend.tokens
    assert [tuple(row) for row in await store.read("SELECT tokens FROM key_days")] == [(record.spend.tokens,)]


async def test_a_client_that_leaves_while_the_store_is_locked_leaves_nothing(start_proxy, http, monkeypatch):
    closed, close = asyncio.Queue(), Bill.close
    monkeypatch.setattr(Bill, "close", lambda bill: (close(bill), closed.put_nowait(bill)))
    proxy = await start_proxy(policy=BUDGET)
    with closing(sqlite3.connect(proxy.db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(httpx.ReadTimeout):
            await http.post(f"{proxy.url}/v1/embeddings", json={"model": "gpt-4o", "input": "x"}, timeout=0.3)
        bill = await closed.get()
    await proxy.recorded(1)
    assert not bill._engine.ledger.in_flight
