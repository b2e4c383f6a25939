"""Finds the base URL that Codex would use. The flag that replaces it wins over all of Codex's files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from loopstop.cli.setup.agents import CODEX, CODEX_SYSTEM_FILE, base_url_place, settings_file
from loopstop.cli.setup.documents import settings_in, value_at

_PROFILE_FLAG = re.compile(r"(?:--profile(?:=|$)|-p=?)([\w-]*)")


def base_url(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[str, str]:
    """The setting, as `codex -c` names it, and its URL if it has one. Raises `ValueError` if that is not certain."""
    own = settings_file(CODEX, environment)
    is_command = Path(arguments[0]).name == "codex"
    files = [CODEX_SYSTEM_FILE, own]
    if is_command and (profile := _profile_in(arguments)):
        files.append(own.with_name(f"{profile}.config.toml"))
    layers = [settings_in(file) for file in reversed(files)]  # the first one that has a setting wins
    place = base_url_place(CODEX, next((layer for layer in layers if "model_provider" in layer), {}))
    url = next((str(url) for layer in layers if (url := value_at(layer, place))), "")
    if not is_command:
        for file in sorted(own.parent.glob("*.config.toml")):
            if value_at(settings_in(file), place):
                raise ValueError(f"the command may choose the profile in {file}, which has another base URL")
    return ".".join(place) if url else "openai_base_url", url


def _profile_in(arguments: Sequence[str]) -> str:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if argument == "--":
            break
        if flag := _PROFILE_FLAG.fullmatch(argument):
            return flag[1] or following
    return ""
