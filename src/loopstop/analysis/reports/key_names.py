"""What each key in the store is called now, whatever it was called when it was used."""

from enum import StrEnum

from msgspec import Struct

from loopstop.analysis.wording import key_label
from loopstop.config import Config
from loopstop.guard.policy import BALANCED, Policy
from loopstop.store.base import Store, among


class KeyStatus(StrEnum):
    ISSUED = "issued"
    REVOKED = "revoked"
    CONFIGURED = "configured"
    REPLACED = "replaced"  # the configuration now gives its name to another key
    OTHER = "other"


class NamedKey(Struct, frozen=True):
    sha256: str  # a budget belongs to an issued key's name, so the latest key of that name stands for them all
    name: str = ""
    status: KeyStatus = KeyStatus.OTHER
    policy: Policy = BALANCED

    @property
    def label(self) -> str:
        return key_label(self.sha256, self.name)


class KeyNames(dict[str, NamedKey]):
    """By SHA-256. A key that has spent nothing has no name."""

    def __missing__(self, sha256: str) -> NamedKey:
        return NamedKey(sha256)


async def read_key_names(store: Store, config: Config | None, *hashes: str) -> KeyNames:
    """Of these keys, or else of all that were used. Without a configuration, a key keeps the name it last had."""
    rows = await store.read(
        f"""SELECT used.key, (SELECT key_name FROM key_days WHERE key = used.key ORDER BY day DESC LIMIT 1),
            latest.sha256, latest.name, latest.revoked_at, (SELECT first_key FROM rotations WHERE key = used.key)
        FROM (SELECT DISTINCT key FROM key_days {f"WHERE key {among(hashes)}" if hashes else ""}) used
        LEFT JOIN issued_keys own ON own.sha256 = used.key
        LEFT JOIN issued_keys latest ON latest.sha256 = (
            SELECT sha256 FROM issued_keys WHERE name = own.name ORDER BY created_at DESC LIMIT 1)""",
        *hashes,
    )
    return KeyNames(
        (sha256, as_issued(config, latest, name, revoked_at) if latest else _own(config, sha256, last_name, first))
        for sha256, last_name, latest, name, revoked_at, first in rows
    )


def as_issued(config: Config | None, sha256: str, name: str, revoked_at: float | None) -> NamedKey:
    status = KeyStatus.ISSUED if revoked_at is None else KeyStatus.REVOKED
    return NamedKey(sha256, name, status, config.policy_of(sha256, name) if config else BALANCED)


def _own(config: Config | None, sha256: str, last_name: str, first_token: str | None) -> NamedKey:
    """A subscription's tokens share their budgets, so the first stands for those that have no name."""
    key = not_issued(config, sha256, last_name)
    return not_issued(config, first_token, "") if first_token and not key.name else key


def not_issued(config: Config | None, sha256: str, last_name: str) -> NamedKey:
    if config is None:
        return NamedKey(sha256, last_name, KeyStatus.CONFIGURED if last_name else KeyStatus.OTHER)
    if settings := config.keys_by_sha256.get(sha256):
        return NamedKey(sha256, settings.name, KeyStatus.CONFIGURED, settings.policy)
    return NamedKey(
        sha256, last_name, KeyStatus.REPLACED if last_name in config.keys else KeyStatus.OTHER, config.policy
    )


async def read_key(store: Store, config: Config | None, sha256: str) -> NamedKey:
    return (await read_key_names(store, config, sha256)).get(sha256) or not_issued(config, sha256, "")
