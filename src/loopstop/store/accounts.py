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
from loopstop.store.base import Row, Transaction, first_id_at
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


_Query = tuple[str, Sequence[object]]  # what follows SELECT, and its arguments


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
    # Reservations first: a request that settles between the two reads is then counted twice, not missed.
    reserved = await _fetch_each(tx, [_reserved_query(payer, keys, account, now) for account in accounts])
    return [
        account.with_reservations(map(_reservation, rows), payer.turn)
        for account, rows in zip(await with_spend(tx, keys, accounts), reserved, strict=True)
    ]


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


async def with_spend(tx: Transaction, keys: Keys, accounts: Sequence[Account]) -> list[Account]:
    """Each with what has been charged to it."""
    spent = await _fetch_each(tx, [_spent_query(keys, account) for account in accounts])
    return [replace(each, spent=Spend(*rows[0])) if rows else each for each, rows in zip(accounts, spent, strict=True)]


async def _fetch_each(tx: Transaction, queries: Sequence[_Query]) -> list[list[Row]]:
    """The rows of each query, in one round trip, since a key's other requests are waiting."""
    found: list[list[Row]] = [[] for _ in queries]
    sql = " UNION ALL ".join([f"SELECT {at}, {text}" for at, (text, _) in enumerate(queries)])
    for row in await tx.fetch(sql, *[each for _, arguments in queries for each in arguments]) if queries else ():
        found[row[0]].append(row[1:])
    return found


def _reserved_query(payer: Payer, keys: Keys, account: Account, now: float) -> _Query:
    owners: tuple[object, ...]
    if account.scope in OF_TEAM:
        belongs, owners = "teams LIKE ?", (f"%{_listed(str(account.owner))}%",)
    elif account.scope in OF_USER:
        belongs, owners = f"{keys.condition} AND end_user = ?", (keys.owner, account.owner)
    elif account.begins:
        belongs, owners = keys.condition, (keys.owner,)
    else:
        belongs, owners = f"{account.scope} = ?", (account.owner,)
    begins = datetime.fromisoformat(account.begins).replace(tzinfo=UTC).timestamp() if account.begins else 0
    text = f"""state, MIN(turn), COUNT(*), SUM(tokens), SUM(money) FROM reservations
        WHERE {belongs} AND turn <> ? AND expires_at > ? AND (state <> {ReservationState.OWED:d} OR turn >= ?)
        GROUP BY state, turn < ?"""
    return text, (*owners, payer.turn, now, first_id_at(begins), payer.turn)


def _reservation(row: Row) -> Reservation:
    return Reservation(ReservationState(row[0]), row[1], Spend(row[2], 0, row[3], row[4]))


def _spent_query(keys: Keys, account: Account) -> _Query:
    owner, begins = account.owner, account.begins
    if account.scope in OF_TEAM:
        return f"{SUMS} FROM team_days WHERE team = ? AND day >= ?", (owner, begins)
    if account.scope in OF_USER:
        text = f"{SUMS} FROM spend_days WHERE end_user = ? AND {keys.condition} AND day >= ?"
        return text, (owner, keys.owner, begins)
    if begins:
        return f"{SUMS} FROM key_days WHERE {keys.condition} AND day >= ?", (keys.owner, begins)
    return f"{COLUMNS} FROM {account.scope}s WHERE id = ?", (owner,)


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
