"""The real LiteLLM proxy, in a network namespace where all that it can reach is one port."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx

from tests.clients.frameworks import QUIET
from tests.clients.installs import installed
from tests.clients.sealed import open_door, sealed

PORT = 8787  # Loopstop's own, so that a recipe's URLs work as they are written

# Virtual keys need Prisma, which downloads its engines. LiteLLM's hook for keys gives it the same record of a holder.
AUTH = """
from litellm.proxy._types import UserAPIKeyAuth

async def holder(request, api_key):
    name = api_key.removeprefix("sk-")
    return UserAPIKeyAuth(api_key=api_key, user_id=name, key_alias=f"key of {name}")
"""


@dataclass
class LiteLLM:
    url: str  # the origin. The key `sk-NAME` belongs to the user NAME.
    listener: socket.socket  # on PORT, in the namespace

    async def lead_to(self, server):
        """Until the result is closed, LiteLLM finds `server` on PORT."""
        return await open_door(self.listener.dup(), urlsplit(server.url).port, bytearray())


@contextlib.contextmanager
def serving(folder, *configs):
    """Each of `configs` is YAML, and adds to the tables of the others. `folder` is its home."""
    install = installed("litellm")
    (folder / "auth.py").write_text(AUTH)
    tables = {"general_settings:": "\n  custom_auth: auth.holder"}
    for name, table in re.findall(r"(?m)^(\w+:)(.*(?:\n .*)*)", "\n".join(configs)):
        tables[name] = tables.get(name, "") + table
    (folder / "config.yaml").write_text("\n".join(map("".join, tables.items())))
    env = QUIET | {
        "PATH": f"{install / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(folder),
        "CONFIG_FILE_PATH": str(folder / "config.yaml"),
        "LITELLM_MASTER_KEY": "sk-master-of-the-tests",
        "LITELLM_TELEMETRY": "False",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    ours, theirs = socket.socketpair()
    # It inherits a socket of this namespace, which is how requests get in.
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as entrance, (folder / "log").open("w") as log:
        url = f"http://127.0.0.1:{entrance.getsockname()[1]}"
        command = ("uvicorn", "litellm.proxy.proxy_server:app", "--fd", str(entrance.fileno()))
        process = subprocess.Popen(
            sealed(command, PORT, theirs),
            cwd=folder,
            env=env,
            pass_fds=[theirs.fileno(), entrance.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        theirs.close()
        _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
    try:
        assert descriptors, f"no network namespace: {(folder / 'log').read_text()}"
        with socket.socket(fileno=descriptors[0]) as listener:
            try:
                httpx.get(f"{url}/health/liveliness", timeout=300, trust_env=False).raise_for_status()
            except httpx.HTTPError as error:
                raise AssertionError((folder / "log").read_text()) from error
            yield LiteLLM(url, listener)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
