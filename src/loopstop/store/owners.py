"""Which issued key owns each response, conversation, item or container that the provider stores."""

from collections.abc import Iterable

from loopstop.dialects.stored import Reference
from loopstop.guard.history.fingerprints import digest
from loopstop.store.base import Transaction

_INSERT = "INSERT INTO owners (stored, key, given_at) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


async def give(tx: Transaction, key: str, ids: Iterable[str], now: float) -> None:
    for id_ in ids:
        await tx.fetch(_INSERT, digest(id_), key, now)


async def first_foreign(tx: Transaction, key: str, references: Iterable[Reference]) -> Reference | None:
    """The first of these that is not the key's. The key claims those that are claimable and have no owner."""
    await tx.lock(digest("owners"))
    for reference in references:
        owners = await _owners_of(tx, reference.id)
        if reference.claimable and not owners:
            await tx.fetch(_INSERT, digest(reference.id), key, None)
        elif key not in owners:
            return reference
    return None


async def _owners_of(tx: Transaction, id_: str) -> list[str]:
    """An answer with no row in `owners` is found by its handle, which is a digest of its key and its id."""
    if rows := await tx.fetch("SELECT key FROM owners WHERE stored = ?", digest(id_)):
        return [key for (key,) in rows]
    keys = [key for (key,) in await tx.fetch("SELECT sha256 FROM issued_keys")]
    return [key for key in keys if await tx.fetch("SELECT 1 FROM handles WHERE handle = ?", digest(key, id_))]
