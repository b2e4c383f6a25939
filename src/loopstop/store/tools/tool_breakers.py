"""The MCP relay's breakers: those that workers and replicas share, and copies of a stdio relay's open ones."""

from collections.abc import Callable, Sequence

from msgspec.structs import astuple

from loopstop.guard.tools.breaker import Breaker
from loopstop.store.base import Store, Transaction

Key = tuple[str, int]  # an owner and a circuit
Change = Callable[[Breaker | None], Breaker | None]

_COLUMNS = "circuit, tool, outages, since, open_until, probing"
_LOCK = 0x6D637062


async def latest(store: Store, after: float, limit: int) -> dict[Key, Breaker]:
    rows = await store.read(
        f"""SELECT owner, {_COLUMNS} FROM tool_breakers WHERE COALESCE(open_until, since) > ?
        ORDER BY COALESCE(open_until, since) DESC LIMIT ?""",
        after,
        limit,
    )
    return {(row[0], row[1]): Breaker(*row[1:]) for row in reversed(rows)}


async def change(store: Store, changes: Sequence[tuple[Key, Change]]) -> list[tuple[Breaker | None, Breaker | None]]:
    """Make these changes in order. Returns each one's breaker before and after."""

    async def work(transaction: Transaction) -> list[tuple[Breaker | None, Breaker | None]]:
        await transaction.lock(_LOCK)
        breakers: dict[Key, Breaker | None] = {}
        states = []
        for key, changed in changes:
            if key not in breakers:
                sql = f"DELETE FROM tool_breakers WHERE owner = ? AND circuit = ? RETURNING {_COLUMNS}"
                breakers[key] = next((Breaker(*row) for row in await transaction.fetch(sql, *key)), None)
            states.append((breakers[key], changed(breakers[key])))
            breakers[key] = states[-1][1]
        for (owner, _), breaker in breakers.items():
            if breaker:
                sql = f"INSERT INTO tool_breakers (owner, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
                await transaction.fetch(sql, owner, *astuple(breaker))
        return states

    return await store.write(work)
