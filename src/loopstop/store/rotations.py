"""Which tokens are known to be one subscription's. They share a day, a month and the plan's windows."""

from loopstop.guard.history.fingerprints import digest
from loopstop.store.base import Transaction

HAS_FIRST_KEY = "key IN (SELECT key FROM rotations WHERE first_key = ?)"


async def first_key(tx: Transaction, key: str) -> str | None:
    """The token that stands for the subscription. None if no rotation to or from this one is known."""
    rows = await tx.fetch("SELECT first_key FROM rotations WHERE key = ?", key)
    return rows[0][0] if rows else None


async def join(tx: Transaction, key: str, earlier: str) -> None:
    """`key` has shown a proof from a session of `earlier`. The tokens that were joined to it before come along."""
    if (own := await first_key(tx, key)) and own == await first_key(tx, earlier):
        return
    await tx.lock(digest("rotations"))
    own, first = await first_key(tx, key) or key, await first_key(tx, earlier) or earlier
    sql = "INSERT INTO rotations (key, first_key) VALUES (?, ?), (?, ?) ON CONFLICT (key) DO NOTHING"
    await tx.fetch(sql, earlier, first, key, first)
    await tx.fetch("UPDATE rotations SET first_key = ? WHERE first_key = ?", first, own)
