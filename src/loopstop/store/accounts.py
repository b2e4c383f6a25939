"""Reserving against budgets before a request, and charging them after it."""

import time
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import astuple, replace

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.lineage.stored import StoredSession
from loopstop.guard.records import Failure, Record
from loopstop.guard.spending.budgets import Account, Reservation, ReservationState
from loopstop.guard.spending.spend import Spend
from loopstop.store import rotations
from loopstop.store.base import Transaction, first_id_at
from loopstop.store.links import SPEND
from loopstop.store.payers import OF_TEAM, OF_USER, Payer

DAY = 86_400.0  # seconds
LEASE = 30.0  # seconds that a reservation outlives the last sign of life from its process
OWED_FOR = 31 * DAY  # the same for a background response: by then its month is over

COLUMNS = SPEND.format("")  # what a budget can limit
# What is added up for a run, a session and a key's day. The last two are parts of `tokens` and of `money`.
MEASURES = (*Spend.__struct_fields__, "unpriced", "notional")
TOTALS = ", ".join(MEASURES)
SUMS = ", ".join(f"COALESCE(SUM({column}), 0)" for column in Spend.__struct_fields__)

_UPSTREAM_FAILURES = (Failure.UPSTREAM_STATUS, Failure.UPSTREAM_UNREACHABLE)


def adding(table: str) -> str:
    """The SET clause of an upsert that adds to a row's spend."""
    return ", ".join(f"{column} = {table}.{column} + excluded.{column}" for column in MEASURES)


_CHARGE_KEY = f"""INSERT INTO key_days (key, day, key_name, failures, failed_status, failed_at, {TOTALS})
    VALUES ({", ".join("?" * (6 + len(MEASURES)))}) ON CONFLICT (key, day) DO UPDATE SET key_name = excluded.key_name,
    failures = CASE WHEN excluded.tokens > 0 THEN 0 ELSE key_days.failures END + excluded.failures,
    failed_status = COALESCE(excluded.failed_status, key_days.failed_status),
    failed_at = COALESCE(excluded.failed_at, key_days.failed_at), {adding("key_days")}"""
_CHARGE_SESSION = f"""INSERT INTO sessions (id, key, name, folded, last_at, enforced, {TOTALS})
    VALUES ({", ".join("?" * (6 + len(MEASURES)))}) ON CONFLICT (id) DO UPDATE SET folded = excluded.folded,
    last_at = excluded.last_at, enforced = excluded.enforced, {adding("sessions")}"""


class Keys(Struct, frozen=True):
    """The keys that share a day and a month."""

    condition: str  # in SQL, with a placeholder for `owner`
    owner: str


def day_of(at: float) -> str:
    return _written_day(at // DAY)


@lru_cache(maxsize=1)
def _written_day(number: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * DAY))


def totals(record: Record) -> tuple[float, ...]:
    """The values for `TOTALS`."""
    return *astuple(record.spend), record.unpriced_tokens, record.notional_money


def failed_status(record: Record) -> int | None:
    """The status of a request that the provider refused, or could not be reached for."""
    if record.failure not in _UPSTREAM_FAILURES:
        return None
    is_probe = not record.run and record.status in (404, 405)  # clients try out paths that a provider may not have
    return None if is_probe else record.status


def folded(name: str) -> str:
    """A name as searches compare it. The databases' own LOWER can be relied on for ASCII alone."""
    return unicodedata.normalize("NFC", name.casefold())


async def lock(tx: Transaction, payer: Payer) -> None:
    """No other request of its key or its teams can reserve until the transaction ends."""
    for team in payer.teams:  # always in this order, so that no two requests wait for each other
        await tx.lock(digest("team", team.name))
    await tx.lock(digest((await keys_of(tx, payer)).owner))


async def read(tx: Transaction, payer: Payer, accounts: Sequence[Account], now: float) -> list[Account]:
    """The payer's accounts as they are now, with what other requests have reserved."""
    keys = await keys_of(tx, payer)
    return [await _read(tx, payer, keys, account, now) for account in accounts]


async def is_stopped(tx: Transaction, session: StoredSession) -> bool:
    """Whether an operator has stopped it by now."""
    return bool(await tx.fetch("SELECT 1 FROM sessions WHERE id = ? AND held = 1", session.id))


async def reserve(tx: Transaction, payer: Payer, spend: Spend, state: ReservationState, now: float) -> None:
    await tx.fetch(
        """INSERT INTO reservations (turn, key, end_user, teams, session, run, tokens, money, state, expires_at)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (turn) DO UPDATE
        SET run = excluded.run, tokens = excluded.tokens, money = excluded.money, state = excluded.state""",
        *(payer.turn, payer.key, payer.user, "".join(_listed(team.name) for team in payer.teams)),
        *(payer.session.id if payer.session else "", payer.run.id if payer.run else 0),
        *(spend.tokens, spend.money, int(state), now + (OWED_FOR if state is ReservationState.OWED else LEASE)),
    )


async def release(tx: Transaction, turn: int) -> None:
    await tx.fetch("DELETE FROM reservations WHERE turn = ?", turn)


async def user_of(tx: Transaction, turn: int) -> str:
    """The end user for whom this turn has reserved."""
    rows = await tx.fetch("SELECT end_user FROM reservations WHERE turn = ?", turn)
    return rows[0][0] if rows else ""


def _listed(team: str) -> str:
    """As `reservations.teams` lists it: a digest, which has no character that means something to LIKE."""
    return f"({digest(team)})"


async def keys_of(tx: Transaction, payer: Payer) -> Keys:
    if payer.is_issued:
        return Keys("key IN (SELECT sha256 FROM issued_keys WHERE name = ?)", payer.key_name)
    first = await rotations.first_key(tx, payer.key) if payer.rotates else None
    return Keys(rotations.HAS_FIRST_KEY, first) if first else Keys("key = ?", payer.key)


async def _read(tx: Transaction, payer: Payer, keys: Keys, account: Account, now: float) -> Account:
    owners: tuple[object, ...]
    if account.scope in OF_TEAM:
        belongs, owners = "teams LIKE ?", (f"%{_listed(str(account.owner))}%",)
    elif account.scope in OF_USER:
        belongs, owners = f"{keys.condition} AND end_user = ?", (keys.owner, account.owner)
    else:
        belongs, owners = (
            (keys.condition, (keys.owner,)) if account.begins else (f"{account.scope} = ?", (account.owner,))
        )
    begins = datetime.fromisoformat(account.begins).replace(tzinfo=UTC).timestamp() if account.begins else 0
    # Reservations first: a request that settles between the two reads is then counted twice, not missed.
    rows = await tx.fetch(
        f"""SELECT state, MIN(turn), COUNT(*), SUM(tokens), SUM(money) FROM reservations
        WHERE {belongs} AND turn <> ? AND expires_at > ? AND (state <> {ReservationState.OWED:d} OR turn >= ?)
        GROUP BY state, turn < ?""",
        *(*owners, payer.turn, now, first_id_at(begins), payer.turn),
    )
    others = [Reservation(ReservationState(row[0]), row[1], Spend(row[2], 0, row[3], row[4])) for row in rows]
    return (await with_spend(tx, keys, account)).with_reservations(others, payer.turn)


async def with_spend(tx: Transaction, keys: Keys, account: Account) -> Account:
    """With what has been charged to it."""
    if account.scope in OF_TEAM:
        rows = await tx.fetch(
            f"SELECT {SUMS} FROM team_days WHERE team = ? AND day >= ?", account.owner, account.begins
        )
    elif account.scope in OF_USER:
        sql = f"SELECT {SUMS} FROM spend_days WHERE end_user = ? AND {keys.condition} AND day >= ?"
        rows = await tx.fetch(sql, account.owner, keys.owner, account.begins)
    elif account.begins:
        rows = await tx.fetch(
            f"SELECT {SUMS} FROM key_days WHERE {keys.condition} AND day >= ?", keys.owner, account.begins
        )
    else:
        rows = await tx.fetch(f"SELECT {COLUMNS} FROM {account.scope}s WHERE id = ?", account.owner)
    return replace(account, spent=Spend(*rows[0])) if rows else account


async def renew(tx: Transaction, turns: list[int], now: float) -> None:
    sql = f"UPDATE reservations SET expires_at = ? WHERE turn = ? AND state <> {ReservationState.OWED:d}"
    for turn in turns:
        await tx.fetch(sql, now + LEASE, turn)


async def is_first_charge(tx: Transaction, turn: int) -> bool:
    """False if it is being tried again after a commit that went unconfirmed. For a request with no row in `turns`."""
    return await tx.change("INSERT INTO charges (turn) VALUES (?) ON CONFLICT (turn) DO NOTHING", turn)


async def settle(tx: Transaction, payer: Payer, record: Record, now: float) -> None:
    """Charge the key and the session."""
    charged = totals(record)
    if session := payer.session:
        names = session.name, None if session.name.isascii() else folded(session.name)
        await tx.fetch(_CHARGE_SESSION, session.id, payer.key, *names, now, int(record.enforced), *charged)
    failure = (1, status, now) if (status := failed_status(record)) else (0, None, None)
    # Late, because all the key's other requests wait for this row until the commit.
    await tx.fetch(_CHARGE_KEY, payer.key, day_of(now), payer.key_name, *failure, *charged)
    if gap := record.gap:
        await tx.fetch(f"UPDATE key_days SET {gap} = {gap} + 1 WHERE key = ? AND day = ?", payer.key, day_of(now))
