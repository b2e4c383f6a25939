"""The breakers in the store, where every process sees the same ones.

The proxy's belong to a session or a key. An MCP relay's have no key, and their owner is a client's id, a slash and the
server's name.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import astuple

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import CallAssessment
from loopstop.guard.tools.breaker import Breaker, count_results, has_opened, with_probe
from loopstop.store.base import Store, Transaction
from loopstop.store.payers import Payer

Key = tuple[str, int]  # an owner and a circuit
Change = Callable[[Breaker | None], Breaker | None]

RELAY = ""  # in place of a key's SHA-256
_SELECT = "SELECT owner, circuit, tool, outages, since, open_until, probing, enforced FROM breakers"


def _owner(payer: Payer, tool: str) -> str:
    return payer.session.id if payer.session and payer.policy.tool(tool).breaker.scope == "session" else payer.key


def applies(policy: Policy, tool: str, *, is_shared: bool) -> bool:
    """False for a breaker that has been turned off since it opened, or given another scope."""
    rule = policy.tool(tool).breaker
    return bool(rule.outages) and is_shared == (rule.scope != "session")


async def load(tx: Transaction, payer: Payer) -> dict[int, Breaker]:
    """The breakers that apply to this request, by circuit."""
    rows = await tx.fetch(f"{_SELECT} WHERE owner IN (?, ?)", payer.key, payer.session.id if payer.session else "")
    return {row[1]: Breaker(*row[1:]) for row in rows if applies(payer.policy, row[2], is_shared=row[0] == payer.key)}


async def count(
    tx: Transaction, payer: Payer, run: int, calls: Sequence[CallAssessment], now: float
) -> tuple[dict[int, Breaker], list[Breaker]]:
    """Count a step's results. Returns the updated breakers, and those that have just opened."""
    await tx.lock(digest(payer.key))
    before = await load(tx, payer)
    after = count_results(before, calls, run, payer.policy, now)
    for gone in before.keys() - after.keys():
        await _save(tx, payer.key, (_owner(payer, before[gone].tool), gone), None)
    for breaker in set(after.values()).difference(before.values()):
        await _save(tx, payer.key, (_owner(payer, breaker.tool), breaker.circuit), breaker)
    return after, [breaker for circuit, breaker in after.items() if has_opened(before.get(circuit), breaker)]


async def take_probes(tx: Transaction, payer: Payer, run: int, circuits: set[int], now: float) -> list[Breaker]:
    """Let this run probe each of these circuits that is due for it. Returns those that still block this run."""
    blocked = []
    await tx.lock(digest(payer.key))
    for breaker in (await load(tx, payer)).values():
        if breaker.circuit not in circuits or not breaker.is_open:
            continue
        if breaker.may_probe(now, run):
            probed = with_probe(breaker, run, payer.policy.tool(breaker.tool), now)
            await _save(tx, payer.key, (_owner(payer, breaker.tool), breaker.circuit), probed)
        else:
            blocked.append(breaker)
    return blocked


async def of_relays(store: Store, after: float, limit: int) -> dict[Key, Breaker]:
    """The relays' latest breakers, the oldest first."""
    sql = f"{_SELECT} WHERE key = ? AND COALESCE(open_until, since) > ? ORDER BY COALESCE(open_until, since) DESC"
    rows = await store.read(f"{sql} LIMIT ?", RELAY, after, limit)
    return {(row[0], row[1]): Breaker(*row[1:]) for row in reversed(rows)}


async def change_in_relay(tx: Transaction, changes: Sequence[tuple[Key, Change]]) -> list[bool]:
    """Make these changes in order. Returns whether each one opened its breaker."""
    await tx.lock(digest(RELAY))
    opened = []
    for key, change in changes:
        rows = await tx.fetch(f"{_SELECT} WHERE owner = ? AND circuit = ?", *key)
        before = Breaker(*rows[0][1:]) if rows else None
        if (after := change(before)) != before:
            await _save(tx, RELAY, key, after)
        opened.append(has_opened(before, after))
    return opened


async def _save(tx: Transaction, sha256: str, key: Key, breaker: Breaker | None) -> None:
    """None removes it."""
    await tx.fetch("DELETE FROM breakers WHERE owner = ? AND circuit = ?", *key)
    if breaker:
        sql = "INSERT INTO breakers (key, owner, circuit, tool, outages, since, open_until, probing, enforced)"
        *fields, enforced = astuple(breaker)
        await tx.fetch(f"{sql} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", sha256, key[0], *fields, int(enforced))
