"""Reserving against budgets before a request, and charging them after it."""

import time
import unicodedata
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import astuple, replace

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.lineage.stored import StoredRun, StoredSession
from loopstop.guard.policy import UNLIMITED, Policy, Scope
from loopstop.guard.records import Failure, Record
from loopstop.guard.spending.budgets import Account, Reservation, ReservationState
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.store import rotations
from loopstop.store.base import Transaction, first_id_at
from loopstop.store.links import SPEND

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


class Payer(Struct, frozen=True):
    """Whose budgets a request counts against."""

    turn: int
    key: str
    key_name: str
    policy: Policy
    is_issued: bool = False  # its day and month then belong to its name, with those of revoked keys
    rotates: bool = False  # its day and month are shared by the tokens that it has rotated through
    session: StoredSession | None = None
    run: StoredRun | None = None
    gap: float = 0.0  # seconds before the request that count as its own

    @property
    def has_key_budget(self) -> bool:
        return self.policy.day != UNLIMITED or self.policy.month != UNLIMITED

    def accounts(self, now: float) -> list[Account]:
        """Those that have limits, from the innermost owner outwards. Only `read` knows the spend of a period."""
        policy, found = self.policy, []
        for scope, limits, owner in (
            (Scope.RUN, policy.final_run, self.run),
            (Scope.SESSION, policy.session, self.session),
        ):
            if owner and limits != UNLIMITED:
                found.append(Account(scope, limits, owner.spend, owner=owner.id))
        for scope, limits in ((Scope.DAY, policy.day), (Scope.MONTH, policy.month)):
            if limits != UNLIMITED:
                key, (begins, resets) = self.key_name if self.is_issued else self.key, _period(scope, now)
                found.append(Account(scope, limits, NOTHING, owner=key, begins=str(begins), resets=str(resets)))
        return found


class _Keys(Struct, frozen=True):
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


async def read(tx: Transaction, payer: Payer, accounts: Sequence[Account], now: float) -> list[Account]:
    """The payer's accounts as they are now. No other request of its key can reserve until the transaction ends."""
    keys = await _keys_of(tx, payer)
    await tx.lock(digest(keys.owner))
    return [await _read(tx, payer, keys, account, now) for account in accounts]


async def is_stopped(tx: Transaction, session: StoredSession) -> bool:
    """Whether an operator has stopped it by now."""
    return bool(await tx.fetch("SELECT 1 FROM sessions WHERE id = ? AND held = 1", session.id))


async def reserve(tx: Transaction, payer: Payer, spend: Spend, state: ReservationState, now: float) -> None:
    await tx.fetch(
        """INSERT INTO reservations (turn, key, session, run, tokens, money, state, expires_at)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (turn) DO UPDATE
        SET run = excluded.run, tokens = excluded.tokens, money = excluded.money, state = excluded.state""",
        *(payer.turn, payer.key, payer.session.id if payer.session else "", payer.run.id if payer.run else 0),
        *(spend.tokens, spend.money, int(state), now + (OWED_FOR if state is ReservationState.OWED else LEASE)),
    )


async def _keys_of(tx: Transaction, payer: Payer) -> _Keys:
    if payer.is_issued:
        return _Keys("key IN (SELECT sha256 FROM issued_keys WHERE name = ?)", payer.key_name)
    first = await rotations.first_key(tx, payer.key) if payer.rotates else None
    return _Keys(rotations.HAS_FIRST_KEY, first) if first else _Keys("key = ?", payer.key)


async def _read(tx: Transaction, payer: Payer, keys: _Keys, account: Account, now: float) -> Account:
    if account.begins:
        belongs, account = keys.condition, replace(account, owner=keys.owner)
        spent, period = f"SELECT {SUMS} FROM key_days WHERE {belongs} AND day >= ?", [account.begins]
        first_turn = first_id_at(datetime.fromisoformat(account.begins).replace(tzinfo=UTC).timestamp())
    else:
        belongs, spent = f"{account.scope} = ?", f"SELECT {COLUMNS} FROM {account.scope}s WHERE id = ?"
        first_turn, period = 0, []
    # Reservations first: a request that settles between the two reads is then counted twice, not missed.
    rows = await tx.fetch(
        f"""SELECT state, MIN(turn), COUNT(*), SUM(tokens), SUM(money) FROM reservations
        WHERE {belongs} AND turn <> ? AND expires_at > ? AND (state <> {ReservationState.OWED:d} OR turn >= ?)
        GROUP BY state, turn < ?""",
        *(account.owner, payer.turn, now, first_turn, payer.turn),
    )
    others = [Reservation(ReservationState(row[0]), row[1], Spend(row[2], 0, row[3], row[4])) for row in rows]
    rows = await tx.fetch(spent, account.owner, *period)
    return replace(account, spent=Spend(*rows[0]) if rows else account.spent).with_reservations(others, payer.turn)


def _period(scope: Scope, now: float) -> tuple[date, date]:
    """The first day of this day or month, and of the next."""
    today = datetime.fromtimestamp(now, UTC).date()
    if scope is Scope.DAY:
        return today, today + timedelta(days=1)
    return today.replace(day=1), (today.replace(day=28) + timedelta(days=4)).replace(day=1)


async def renew(tx: Transaction, turns: list[int], now: float) -> None:
    sql = f"UPDATE reservations SET expires_at = ? WHERE turn = ? AND state <> {ReservationState.OWED:d}"
    for turn in turns:
        await tx.fetch(sql, now + LEASE, turn)


async def is_first_charge(tx: Transaction, turn: int) -> bool:
    """False if it is being tried again after a commit that went unconfirmed. For a request with no row in `turns`."""
    return await tx.change("INSERT INTO charges (turn) VALUES (?) ON CONFLICT (turn) DO NOTHING", turn)


async def settle(tx: Transaction, payer: Payer, record: Record, now: float) -> None:
    """Charge the key and the session, and free the reservation."""
    charged = totals(record)
    if session := payer.session:
        names = session.name, None if session.name.isascii() else folded(session.name)
        await tx.fetch(_CHARGE_SESSION, session.id, payer.key, *names, now, int(record.enforced), *charged)
    await tx.fetch("DELETE FROM reservations WHERE turn = ?", payer.turn)
    failure = (1, status, now) if (status := failed_status(record)) else (0, None, None)
    # Last, because all the key's other requests wait for this row until the commit.
    await tx.fetch(_CHARGE_KEY, payer.key, day_of(now), payer.key_name, *failure, *charged)
    if gap := record.gap:
        await tx.fetch(f"UPDATE key_days SET {gap} = {gap} + 1 WHERE key = ? AND day = ?", payer.key, day_of(now))


async def is_first_exhaustion(tx: Transaction, payer: Payer, scope: Scope, now: float) -> bool:
    """If the key's day or month is used up, note that. True only for the first request of the day to find it so."""
    account = next((each for each in payer.accounts(now) if each.scope is scope and each.begins), None)
    if not account:
        return False
    keys = await _keys_of(tx, payer)
    noted = f"SELECT 1 FROM key_days WHERE {keys.condition} AND day = ? AND exhausted = 1"
    if not (await _read(tx, payer, keys, account, now)).is_nearly_spent or await tx.fetch(
        noted, keys.owner, day_of(now)
    ):
        return False
    sql = "UPDATE key_days SET exhausted = 1 WHERE key = ? AND day = ? AND exhausted = 0"
    return await tx.change(sql, payer.key, day_of(now))
