"""Finds the base URL that Codex would use. The flag that replaces it wins over all of Codex's files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from loopstop.cli.setup.agents import CODEX, CODEX_SYSTEM_FILE, base_url_place, settings_file, settings_in, value_at

_PROFILE_FLAG = re.compile(r"(?:--profile(?:=|$)|-p=?)([\w-]*)")


class BaseUrl(NamedTuple):
    setting: str  # as `codex -c` names it
    url: str  # empty for OpenAI's own


def base_url(arguments: Sequence[str], environment: Mapping[str, str]) -> BaseUrl:
    """`arguments` may be those of a script. Raises `ValueError` if it is not certain where Codex's key belongs."""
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
    return BaseUrl(".".join(place) if url else "openai_base_url", url)


def _profile_in(arguments: Sequence[str]) -> str:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if argument == "--":
            break
        if flag := _PROFILE_FLAG.fullmatch(argument):
            return flag[1] or following
    return ""
