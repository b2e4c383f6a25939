"""Starting the proxies that are compared, and reading their CPU time and memory."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.speed import provider

PORT = 8787
UPSTREAM = f"http://127.0.0.1:{provider.PORT}/v1"
PORTKEY_HOME = Path.home() / ".cache" / "loopstop-bench" / "portkey"


class Target(NamedTuple):
    port: int
    process: psutil.Process | None = None
    headers: tuple = ()

    def cpu(self):
        """Seconds so far, of the process and all that it has started."""
        return sum(sum(process.cpu_times()[:4]) for process in self._family())

    def megabytes(self):
        return sum(process.memory_info().rss for process in self._family()) / 2**20

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]


DIRECT = Target(provider.PORT)


def install_portkey():
    if (PORTKEY_HOME / "node_modules").exists():
        return
    PORTKEY_HOME.mkdir(parents=True, exist_ok=True)
    # Its streams fail with any later version of the server library.
    wanted = {"dependencies": {"@portkey-ai/gateway": "1.15.2"}, "overrides": {"@hono/node-server": "1.13.5"}}
    (PORTKEY_HOME / "package.json").write_text(json.dumps(wanted))
    subprocess.run(["npm", "install", "--ignore-scripts", "--silent"], cwd=PORTKEY_HOME, check=True)


@contextmanager
def _started(command_in, headers=()):
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w+") as log:
        environment = os.environ | {"XDG_DATA_HOME": folder, "XDG_CONFIG_HOME": folder, "HF_HUB_OFFLINE": "1"}
        process = psutil.Popen(command_in(Path(folder)), env=environment, stdout=log, stderr=log)
        try:
            while not _accepts():
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.1)
            yield Target(PORT, process, headers)
        finally:
            process.terminate()
            process.wait()


def _accepts():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", PORT))


@contextmanager
def loopstop(*options):
    """With its defaults: the balanced profile, the store, the log and the embedder."""
    command = [sys.executable, "-m", "loopstop", "serve", "--upstream", UPSTREAM, "--port", str(PORT), *options]
    with _started(lambda _: command) as target:
        while (
            embedder := json.load(urllib.request.urlopen(f"http://127.0.0.1:{PORT}/healthz"))["embedder"]
        ) == "loading":
            time.sleep(0.1)
        if embedder != "ready":
            raise SystemExit(f"the embedding model is {embedder}; run `loopstop serve` once to fetch it")
        yield target


def portkey():
    script = PORTKEY_HOME / "node_modules/@portkey-ai/gateway/build/start-server.js"
    headers = (("x-portkey-provider", "openai"), ("x-portkey-custom-host", UPSTREAM))
    return _started(lambda _: ["node", script, f"--port={PORT}", "--headless"], headers)


def bare_relay():
    return _started(lambda _: [sys.executable, "-m", "bench.speed.bare_relay", str(PORT), UPSTREAM.removesuffix("/v1")])
