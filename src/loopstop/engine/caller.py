"""Whose request it is."""

from msgspec import Struct

from loopstop.config.owners import Team
from loopstop.guard.policy import Policy


class Caller(Struct, frozen=True):
    key: str  # its SHA-256; that of the empty string if the client sent none
    name: str  # empty for a key that is neither configured nor issued
    policy: Policy
    issued: bool = False
    upstream: str | None = None
    account: str | None = None  # for a token that rotates: what stays the same
    is_subscription: bool = False
    teams: tuple[Team, ...] = ()

    @property
    def rotates(self) -> bool:
        return self.account is not None
