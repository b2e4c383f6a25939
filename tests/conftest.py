"""A real proxy in front of the provider stand-in. `tests/provider/__init__.py` shows how they are used."""

import asyncio
import contextlib
import os
import shutil
import signal
from dataclasses import dataclass

import httpx
import pytest

from loopstop.config import Options
from tests.provider import DIALECTS, Agent, Provider

pytest_plugins = ["tests.configs", "tests.homes", "tests.logs", "tests.processes", "tests.stores"]

# Under nohup or in a background job these are ignored, and so would be by the commands that the tests send them to.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@dataclass
class Proxy:
    url: str  # the origin
    db: str
    records: list  # one for each turn that has ended
    stop: object  # `await proxy.stop()` drains it before the test ends

    async def recorded(self, count):
        """The records, once there are this many. A turn's record can follow its answer."""
        async with asyncio.timeout(5):
            while len(self.records) < count:
                await asyncio.sleep(0.005)
        return self.records


@pytest.fixture(autouse=True, scope="session")
def _nothing_of_the_developer(tmp_path_factory):
    """No test reads the developer's configuration, or reaches their service manager."""
    programs = tmp_path_factory.mktemp("programs")
    for name in ("systemctl", "journalctl", "launchctl"):
        (programs / name).symlink_to(shutil.which("false"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(programs), prepend=os.pathsep)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        for name in [name for name in os.environ if name == "LOOPSTOP_CONFIG" or name.startswith("OTEL_")]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def _own_data_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
async def provider():
    async with Provider() as provider:
        yield provider
    assert not provider.rejections, "a real provider would have refused a request"


@pytest.fixture
async def start_proxy(provider, tmp_path):
    """`await start_proxy(profile="strict", policy={"run": {"tokens": 900}})`: keywords are tables of the TOML file.

    The proxies of one test share a store unless given a `db`, so a second one is a replica or a restart.
    """
    from loopstop.proxy.server.serving import running  # the guard's tests need no server

    async with contextlib.AsyncExitStack() as proxies:

        async def start(*, profile=None, db=None, upstream=provider.url, config=None, **tables):
            db = db or str(tmp_path / "loopstop.db")
            overrides = {"embedder": {"backend": "off"}} | tables
            options = Options(config=config, upstream=upstream, port=0, db=db, profile=profile, overrides=overrides)
            records = []
            own = await proxies.enter_async_context(contextlib.AsyncExitStack())
            serving = await own.enter_async_context(running(options, records.append))
            return Proxy(serving.url, db, records, own.aclose)

        yield start


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy()


@pytest.fixture
async def make_agent():
    """`make_agent(proxy, dialect, stream=True)`, or the provider in place of a proxy. See `Agent` for the rest."""
    agents = []

    def make(server, *arguments, **options):
        agents.append(Agent(server.url.removesuffix("/v1"), *arguments, **options))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.close()


@pytest.fixture
async def http():
    """A client for requests that no SDK would send."""
    headers = {"authorization": "Bearer sk-test", "content-type": "application/json"}
    async with httpx.AsyncClient(headers=headers, timeout=20, trust_env=False, verify=False) as client:
        yield client
