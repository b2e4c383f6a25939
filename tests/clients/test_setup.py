"""`loopstop setup` with real Claude Code and Codex, from a fresh home folder to the undo. The model is scripted."""

import sys
from dataclasses import replace
from itertools import count

import pytest

from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS
from tests.processes import until

pytestmark = pytest.mark.timeout(900)

# One script, since the service and the agent must share a network namespace. "$@" is the agent.
STORY = """
set -e
"$PYTHON" -m loopstop setup --yes
"$@" > looping.txt 2>&1 || true
touch second-session
kill -9 -"$(cat data/loopstop/setup/supervisor.pid)"  # as a reboot would
"$@" > healthy.txt 2>&1
"$PYTHON" -m loopstop setup --undo
"""


@pytest.mark.parametrize("name", ["claude-code", "codex"])
async def test_after_setup_a_loop_is_stopped_and_a_session_outlives_the_proxy(name, provider, home):
    agent = FRAMEWORKS[name]
    if name == "codex":  # a user would trust the hook with /hooks
        agent = replace(agent, command=(*agent.command, "--dangerously-bypass-hook-trust"))
    files = [
        home.write(".claude/settings.json", '{\r\n\t"permissions": { "allow": ["Bash(cat *)"] }\r\n}\r\n'),
        home.write(".codex/config.toml", f'# Mine.\nopenai_base_url = "{provider.url}"  # a gateway\n'),
    ]
    before = [file.read_bytes() for file in files]
    looping, healthy, requests = models.never_gives_up(agent.manner), models.healthy(agent.manner), count()
    killed = []

    def script(asked):
        if not (home.path / "second-session").exists() or not asked.dialect:
            return looping(asked)
        if next(requests) == 1:
            killed.append(home.proxy())
            killed[0].kill()
            return agent.manner.read("season.txt")  # which never arrives
        return healthy(asked)

    provider.script = script
    variables = {"PYTHON": sys.executable, "XDG_DATA_HOME": str(home.path / "data"), "LOOPSTOP_EMBEDDER": "off"}
    origin = provider.url.removesuffix("/v1")
    ran = await agent.run(origin, home.path, wrapper=("bash", "-c", STORY, "bash"), variables=variables)

    outputs = {file.stem: file.read_text() for file in home.path.glob("*.txt")}
    assert ran.status == 0, (ran.output, outputs)
    assert "[loopstop]" in outputs["looping"]
    assert killed and models.ANSWER in outputs["healthy"] and "[loopstop]" not in outputs["healthy"]
    assert [file.read_bytes() for file in files] == before
    assert not (home.path / ".codex/hooks.json").exists() and not (home.path / ".config/loopstop").exists()
    await until(lambda: not home.processes())


async def test_after_setup_gemini_cli_is_guarded_and_its_hook_revives_the_proxy(provider, home):
    agent, origin = FRAMEWORKS["gemini-cli"], provider.url.removesuffix("/v1")
    file = home.write(".gemini/.env", line := f"{agent.variable}={origin}\n")
    looping, healthy = models.never_gives_up(agent.manner), models.healthy(agent.manner)
    provider.script = lambda asked: (healthy if (home.path / "second-session").exists() else looping)(asked)
    variables = {"PYTHON": sys.executable, "XDG_DATA_HOME": str(home.path / "data"), "LOOPSTOP_EMBEDDER": "off"}
    variables[agent.variable] = None

    ran = await agent.run(origin, home.path, wrapper=("bash", "-c", STORY, "bash"), variables=variables)

    assert ran.status == 0, ran.output
    assert "[loopstop]" in (home.path / "looping.txt").read_text()
    assert models.ANSWER in (home.path / "healthy.txt").read_text()
    assert file.read_text() == line
