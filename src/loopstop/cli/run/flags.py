"""Gives Claude Code and Codex the proxy's URL on their command line, also where a script starts them."""

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from loopstop.cli.run.claude_code import CLOUD_URLS
from loopstop.cli.run.environment import Redirection

# Takes a wrapper's folder off the PATH. A user's own wrapper that looks there for the real program would never end.
_LEAVE_PATH = 'case $PATH in *"$own:"*) PATH=${PATH%%"$own:"*}${PATH#*"$own:"} ;; esac'
# These decide where a program's requests belong. If a script changes one, its key may be for another upstream.
_DECIDING = {
    "claude": ("HOME", "CLAUDE_CONFIG_DIR", "ANTHROPIC_BASE_URL", *CLOUD_URLS.values()),
    "codex": ("HOME", "CODEX_HOME"),
}


def with_flags(
    arguments: Sequence[str], redirection: Redirection, origin: str, environment: Mapping[str, str], folder: Path
) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment. A script that starts such a program finds a wrapper in `folder`."""
    (first, *rest), changed = arguments, dict(environment)
    for program, path in redirection.programs.items():
        flags, search_path = _flags(program, redirection, origin), environment.get("PATH", "")
        if found := shutil.which(program, path=search_path):
            real = shlex.quote(str(Path(found).absolute()))
            checks = [_check(name, environment.get(name, ""), origin + path, program) for name in _DECIDING[program]]
            lines = "#!/bin/sh", f"own={shlex.quote(str(folder))} real={real}", _LEAVE_PATH, *checks
            (folder / program).write_text("\n".join([*lines, f'exec "$real" {shlex.join(flags)} "$@"']))
            (folder / program).chmod(0o700)
            changed["PATH"] = f"{folder}:{search_path}"
        if Path(first).name == program:
            first, rest = shutil.which(first, path=search_path) or first, [*flags, *rest]
    return [first, *rest], changed


def _check(name: str, value: str, url: str, program: str) -> str:
    """Shell code that starts the program as it is, unless the variable has this value or the program's own URL."""
    warning = shlex.quote(f"loopstop: warning: {program} may not be guarded, because the command has changed ${name}.")
    unchanged = f"{shlex.quote(value)} | {shlex.quote(url)}"
    return f'case ${name} in {unchanged}) ;; *) echo {warning} >&2; exec "$real" "$@" ;; esac'


def _flags(program: str, redirection: Redirection, origin: str) -> list[str]:
    """Claude Code's settings win over its environment, and Codex reads no variable."""
    url = origin + redirection.programs[program]
    if program == "codex":
        return ["-c", f"{redirection.codex_setting}={json.dumps(url)}"]
    cloud_urls = {name: origin + path for name, path in redirection.paths.items() if name in CLOUD_URLS.values()}
    return ["--settings", json.dumps({"env": {"ANTHROPIC_BASE_URL": url} | cloud_urls})]
