"""The service under our own supervisor, with real processes."""

import asyncio
import os
import shutil
import socket
import sysconfig
import tomllib
from pathlib import Path

from loopstop.cli.setup.service import is_serving
from tests.commands import environment, loopstop
from tests.processes import until


async def test_the_service_outlives_a_taken_port_a_kill_and_an_upgrade(home, tmp_path, monkeypatch):
    script = Path(sysconfig.get_path("scripts"), "loopstop")
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in (old, new):
        folder.mkdir()
    shutil.copy(script, old)
    monkeypatch.setenv("PATH", str(new), prepend=os.pathsep)

    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        config = home.write(".config/loopstop/loopstop.toml", f"port = {taken}\n")
        setups = [
            await asyncio.create_subprocess_exec(old / "loopstop", "setup", "--yes", env=environment()) for _ in "12"
        ]
        assert [await each.wait() for each in setups] == [0, 0]
    port = tomllib.loads(config.read_text())["port"]
    assert port != taken and is_serving(port)
    assert len(home.processes()) == 2

    (killed := home.proxy()).kill()
    await until(lambda: not killed.is_running() and is_serving(port))

    outdated = home.proxy()
    shutil.copy(script, new)
    shutil.rmtree(old)
    await until(lambda: not outdated.is_running() and is_serving(port))
    assert str(new / "loopstop") in home.proxy().cmdline()

    home.proxy().parent().kill()  # undoing finds the proxy even without its supervisor
    assert (await loopstop("setup", "--undo")).status == 0
    await until(lambda: not home.processes())
    assert config.read_text() == f"port = {taken}\n"
