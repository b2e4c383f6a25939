"""Whose request it is."""

from msgspec import Struct

from loopstop.guard.policy import Policy


class Caller(Struct, frozen=True):
    key: str  # its SHA-256; that of the empty string if the client sent none
    name: str  # empty for a key that is neither configured nor issued
    policy: Policy
    issued: bool = False
    upstream: str | None = None
    account: str | None = None  # for a subscription: what stays the same when its token rotates

    @property
    def is_subscription(self) -> bool:
        return self.account is not None
