"""Remembers which of our amendments an upstream has rejected, so that the next request does not try them again."""

import time
from enum import Enum, auto

from loopstop.proxy.recent import Recent

MAX_REMEMBERED = 1024
REMEMBER_SECONDS = 3600.0  # the model behind a name can change


class Amendment(Enum):
    USAGE_OPTION = auto()
    USUAL_NOTICE = auto()
    ANY_NOTICE = auto()


class Rejections:
    def __init__(self) -> None:
        self._until: Recent[tuple[Amendment, tuple[str, ...]], float] = Recent(MAX_REMEMBERED)

    def has(self, amendment: Amendment, where: tuple[str, ...]) -> bool:
        return bool(self._until) and self._until.get((amendment, where), 0.0) > time.monotonic()

    def add(self, amendment: Amendment, where: tuple[str, ...]) -> None:
        self._until.put((amendment, where), time.monotonic() + REMEMBER_SECONDS)
