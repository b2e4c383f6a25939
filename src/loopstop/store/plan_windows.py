"""Each subscription's latest windows, and the sessions in which a person has opened the reserve."""

from collections.abc import Iterable

from msgspec.structs import astuple

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.spending.windows import RESET_TOLERANCE, Window
from loopstop.store.base import Transaction

_COLUMNS = "name, used, resets_at, seen_at, resets"
_REPLACE = """DO UPDATE SET used = excluded.used, resets_at = excluded.resets_at, seen_at = excluded.seen_at,
    resets = excluded.resets"""


async def read(tx: Transaction, key: str) -> tuple[Window, ...]:
    return tuple(Window(*row) for row in await tx.fetch(f"SELECT {_COLUMNS} FROM plan_windows WHERE key = ?", key))


async def save(tx: Transaction, key: str, account: int, windows: Iterable[Window]) -> None:
    """A slow answer does not replace a later report. The account stays locked until the transaction ends."""
    await tx.lock(digest("windows", str(account)))
    sql = f"""INSERT INTO plan_windows (key, account, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (key, name) {_REPLACE}, account = excluded.account WHERE plan_windows.seen_at <= excluded.seen_at"""
    for window in windows:
        await tx.fetch(sql, key, account, *astuple(window))


async def claim_alert(tx: Transaction, key: str, account: int, window: Window) -> bool:
    """True once in each period of a saved window, even for a new token of the account that has shown no proof."""
    sql = """UPDATE plan_windows SET alerted_until = ? WHERE key = ? AND name = ? AND NOT EXISTS (
        SELECT 1 FROM plan_windows WHERE account = ? AND name = ? AND alerted_until > ?)"""
    same_period = max(window.seen_at, window.resets_at - RESET_TOLERANCE)
    return await tx.change(sql, window.resets_at, key, window.name, account, window.name, same_period)


async def allowed_in(tx: Transaction, session: str) -> tuple[Window, ...]:
    rows = await tx.fetch(f"SELECT {_COLUMNS} FROM allowed_windows WHERE session = ?", session)
    return tuple(Window(*row) for row in rows)


async def allow(tx: Transaction, session: str, windows: Iterable[Window]) -> None:
    sql = f"""INSERT INTO allowed_windows (session, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (session, name) {_REPLACE}"""
    for window in windows:
        await tx.fetch(sql, session, *astuple(window))
