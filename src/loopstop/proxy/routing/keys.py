"""Who is calling. A key is known by its SHA-256, and is never logged or stored."""

import asyncio
import hashlib
import secrets
from collections.abc import Mapping
from urllib.parse import parse_qs
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from loopstop.config import Config
from loopstop.engine.caller import Caller
from loopstop.engine.errors import DeniedError
from loopstop.proxy.routing import clouds, subscriptions
from loopstop.store import Store, StoreError, issued_keys
from loopstop.store.engines.engine import LOCK_TIMEOUT
from loopstop.store.issued_keys import IssuedKey

# Where several are sent, the provider goes by its own header, so those come first.
CREDENTIAL_HEADERS = ("api-key", "x-api-key", "x-goog-api-key", "authorization")
ISSUED_PREFIX = "lsk-"

# The issued keys that were valid when they were last looked up. They go on working while the store is down.
_last_seen: WeakKeyDictionary[Store, dict[str, IssuedKey]] = WeakKeyDictionary()


def new_key() -> str:
    return ISSUED_PREFIX + secrets.token_hex(24)


def sha256_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def keys_in(headers: Mapping[str, str]) -> dict[str, str]:
    """The key in each credential header, without a scheme such as "Bearer"."""
    return {name: words[-1] for name in CREDENTIAL_HEADERS if (words := headers.get(name, "").split())}


async def identify(headers: Mapping[str, str], config: Config, store: Store, query: str = "") -> Caller:
    """Raises `DeniedError`."""
    clouds.refuse_signed(headers)
    keys = [*keys_in(headers).values()]
    if "key=" in query:  # Gemini's own paths take it there too
        keys += parse_qs(query).get("key", ())
    for key in keys:
        if key.startswith(ISSUED_PREFIX):
            return await _issued_caller(sha256_of(key), config, store)
    caller = _own_caller([sha256_of(key) for key in keys or [""]], config)
    if subscriptions.is_subscription(headers, keys):
        policy, account = caller.policy.for_subscription(), subscriptions.account_of(headers)
        return replace(caller, policy=policy, account=account, is_subscription=True)
    if keys and keys[0].startswith(clouds.SHORT_LIVED):
        return replace(caller, account="")
    return caller


def _own_caller(hashes: list[str], config: Config) -> Caller:
    """A configured key keeps its budget, whatever is sent beside it."""
    for sha256 in hashes:
        if known := config.keys_by_sha256.get(sha256):
            return Caller(
                sha256, known.name, known.policy, upstream=known.upstream, teams=config.owners.teams_of(known.name)
            )
    if config.unknown_keys == "refuse":
        raise _unknown_key()
    return Caller(hashes[0], "", config.policy, teams=config.owners.teams_of(""))


async def _issued_caller(sha256: str, config: Config, store: Store) -> Caller:
    """Asks the store every time, so that a revocation holds at once in every process."""
    last_seen = _last_seen.setdefault(store, {})
    try:
        async with asyncio.timeout(LOCK_TIMEOUT):
            issued = await issued_keys.find(store, sha256)
    except (StoreError, TimeoutError):
        if (issued := last_seen.get(sha256)) is None:
            raise DeniedError(503, "store_down", "The key cannot be checked while Loopstop's store is down.") from None
    if issued is None or issued.revoked_at is not None:
        last_seen.pop(sha256, None)
        raise DeniedError(401, "invalid_api_key", "This key has been revoked.") if issued else _unknown_key()
    last_seen[sha256] = issued
    upstream = config.upstream_of(sha256, issued.name) or issued.upstream
    policy, teams = config.policy_of(sha256, issued.name), config.owners.teams_of(issued.name)
    return Caller(sha256, issued.name, policy, issued=True, upstream=upstream, teams=teams)


def _unknown_key() -> DeniedError:
    message = "This proxy does not know this key. Its operator can issue one with `loopstop keys create NAME`."
    return DeniedError(401, "invalid_api_key", message)
