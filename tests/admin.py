"""An operator at a running proxy: the token, a client for the API, and a receiver for the webhook."""

import asyncio
import contextlib

import httpx
from aiohttp import web

from loopstop.config import Options, load
from loopstop.dashboard.token import admin_token

SECRET_PATH = "/services/marker-webhook-secret"


def token():
    """It is in the test's own data folder."""
    return admin_token(load(Options()))


def visitor(proxy, **options):
    return httpx.AsyncClient(base_url=f"{proxy.url}/loopstop", trust_env=False, verify=False, timeout=20, **options)


async def ask(proxy, path, method="GET", **options):
    """The API's answer."""
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as client:
        return (await client.request(method, f"/api{path}", **options)).raise_for_status().json()


async def latest_run(proxy):
    return (await ask(proxy, "/runs"))["runs"][0]


def named(session):
    """The options of an agent that names its session."""
    return {"headers": {"x-loopstop-session": session}}


class Receiver:
    def __init__(self, statuses):
        self.url = ""
        self.messages = []  # of every attempt
        self.answering = asyncio.Event()
        self.answering.set()
        self._statuses = list(statuses)

    async def handle(self, request):
        self.messages.append(await request.json())
        await self.answering.wait()
        return web.Response(status=self._statuses.pop(0) if self._statuses else 200, text="ok")

    async def received(self, count):
        async with asyncio.timeout(10):
            while len(self.messages) < count:
                await asyncio.sleep(0.01)
        return self.messages


@contextlib.asynccontextmanager
async def receiving(*statuses):
    """A webhook that answers with these statuses, and then with 200."""
    receiver = Receiver(statuses)
    app = web.Application()
    app.router.add_post(SECRET_PATH, receiver.handle)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}{SECRET_PATH}"
    try:
        yield receiver
    finally:
        receiver.answering.set()
        await runner.cleanup()
