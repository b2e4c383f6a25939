"""Requests that the proxy has kept waiting, and whose client has had no answer. Each is a handle of its turn."""

from loopstop.store.base import Transaction


async def begin(tx: Transaction, request: int, turn: int) -> bool:
    """False if an earlier try of this request is noted already."""
    sql = "INSERT INTO handles (handle, turn) VALUES (?, ?) ON CONFLICT (handle) DO NOTHING RETURNING turn"
    return bool(await tx.fetch(sql, request, turn))


async def end(tx: Transaction, request: int) -> None:
    await tx.fetch("DELETE FROM handles WHERE handle = ?", request)
