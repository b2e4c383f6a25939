"""Counts, for each key and day, the requests that passed without being metered or guarded."""

from enum import StrEnum

from loopstop.store.accounts import day_of
from loopstop.store.base import Transaction


class Gap(StrEnum):
    """Each value is an event of the log, and a column of `key_days`."""

    UNMETERED = "unmetered"  # it may have cost money that no budget counts
    UNGUARDED = "unguarded"  # a conversation that was charged, but not watched for loops


async def count(tx: Transaction, key: str, gap: Gap, now: float) -> None:
    """Call it once the request is settled, which makes the row."""
    await tx.fetch(f"UPDATE key_days SET {gap} = {gap} + 1 WHERE key = ? AND day = ?", key, day_of(now))
