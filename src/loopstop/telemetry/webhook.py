"""Delivers alerts in the background, in order. The URL is a secret, so no error that may quote it is logged."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum

import aiohttp
import structlog
from yarl import URL

from loopstop.config import ConfigSource
from loopstop.config.network import is_transient, proxy_for, retry_after, ssl_context
from loopstop.config.urls import public_origin
from loopstop.guard.records import Alert
from loopstop.telemetry.alerts import message_of

log = structlog.get_logger()

ATTEMPTS = 6
FIRST_PAUSE, GROWTH = 1.0, 3  # seconds before the second attempt, and the factor for each further one
MAX_PAUSE = 120.0  # seconds, whatever Retry-After asks for
TIMEOUT = 10.0  # seconds for one attempt
MAX_WAITING = 1_000
DRAIN = 3.0  # seconds that a shutdown waits for deliveries


class DeliveryOutcome(StrEnum):
    DELIVERED = "delivered"
    FAILED = "failed"
    DROPPED = "dropped"  # never tried to the end: too many were waiting, or the proxy shut down


class Webhook:
    def __init__(self, source: ConfigSource, count: Callable[[DeliveryOutcome], None]) -> None:
        self._source = source
        self._count = count
        self._waiting: deque[Alert] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._client: aiohttp.ClientSession | None = None

    def send(self, alert: Alert) -> None:
        if not self._source.current.webhook:
            return
        if len(self._waiting) >= MAX_WAITING:
            self._count(DeliveryOutcome.DROPPED)
            return
        self._waiting.append(alert)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_waiting())

    async def close(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender], timeout=DRAIN)
            self._sender.cancel()
            await asyncio.wait([self._sender])
        if self._waiting:
            log.warning("alerts were not delivered before the shutdown", alerts=len(self._waiting))
        for _ in self._waiting:
            self._count(DeliveryOutcome.DROPPED)
        if self._client:
            await self._client.close()

    async def _send_waiting(self) -> None:
        while self._waiting:
            self._count(await self._deliver(self._waiting[0]))
            self._waiting.popleft()

    async def _deliver(self, alert: Alert) -> DeliveryOutcome:
        import stamina  # it takes a noticeable part of the start of `loopstop run`, and most runs have no alert
        from stamina.exceptions import TryAgain

        stamina.instrumentation.set_on_retry_hooks(())  # they would log each retry, and add a metric
        attempts = stamina.retry_context(
            on=(),
            attempts=ATTEMPTS,
            timeout=None,
            wait_initial=FIRST_PAUSE,
            wait_max=MAX_PAUSE,
            wait_jitter=FIRST_PAUSE,
            wait_exp_base=GROWTH,
        )
        with suppress(TryAgain):  # raised by the last attempt
            async for attempt in attempts:
                config = self._source.current  # a reload can mend the URL between attempts
                if not config.webhook:
                    return DeliveryOutcome.DROPPED
                with attempt:
                    try:
                        response = await self._post(config.webhook, message_of(alert, public_origin(config)))
                    except Exception as error:
                        problem = (
                            "ConnectError" if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
                        )
                        raise TryAgain from None
                    if response.status < 300:
                        return DeliveryOutcome.DELIVERED
                    problem = f"HTTP {response.status}"
                    if is_transient(response.status):
                        raise TryAgain(after=min(retry_after(response.headers.get("retry-after", "")), MAX_PAUSE))
        log.warning("the webhook did not take an alert", kind=alert.kind.value, run=str(alert.run), problem=problem)
        return DeliveryOutcome.FAILED

    async def _post(self, address: str, message: dict[str, object]) -> aiohttp.ClientResponse:
        if self._client is None:
            # Loading the root certificates would hold up streams.
            connector = aiohttp.TCPConnector(ssl=await asyncio.to_thread(ssl_context))
            self._client = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(TIMEOUT))
        url = URL(address, encoded="%" in address)  # a signature may cover the escapes
        async with self._client.post(url, json=message, proxy=proxy_for(url), allow_redirects=False) as response:
            return response
