"""The proxy's breakers in the store, where every process sees the same ones."""

from collections.abc import Sequence

from msgspec.structs import astuple

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.progress.assessments import CallAssessment
from loopstop.guard.tools.breaker import Breaker, count_results, has_opened, with_probe
from loopstop.store.accounts import Payer
from loopstop.store.base import Transaction


def _owner(payer: Payer, tool: str) -> str:
    return payer.session.id if payer.session and payer.policy.tool(tool).breaker.scope == "session" else payer.key


async def load(tx: Transaction, payer: Payer) -> dict[int, Breaker]:
    """The breakers that apply to this request, by circuit. One that has been turned off since it opened does not."""
    rows = await tx.fetch(
        "SELECT owner, circuit, tool, outages, since, open_until, probing FROM breakers WHERE owner IN (?, ?)",
        payer.key,
        payer.session.id if payer.session else "",
    )
    return {
        row[1]: Breaker(*row[1:])
        for row in rows
        if row[0] == _owner(payer, row[2]) and payer.policy.tool(row[2]).breaker.outages
    }


async def _load_to_change(tx: Transaction, payer: Payer) -> dict[int, Breaker]:
    await tx.lock(digest(payer.key))
    return await load(tx, payer)


async def _save(tx: Transaction, payer: Payer, breaker: Breaker) -> None:
    await tx.fetch(
        """INSERT INTO breakers (owner, key, circuit, tool, outages, since, open_until, probing)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (owner, circuit) DO UPDATE SET outages = excluded.outages,
        since = excluded.since, open_until = excluded.open_until, probing = excluded.probing""",
        _owner(payer, breaker.tool),
        payer.key,
        *astuple(breaker),
    )


async def count(
    tx: Transaction, payer: Payer, run: int, calls: Sequence[CallAssessment], now: float
) -> tuple[dict[int, Breaker], list[Breaker]]:
    """Count a step's results. Returns the updated breakers, and those that have just opened."""
    before = await _load_to_change(tx, payer)
    after = count_results(before, calls, run, payer.policy, now)
    for gone in before.keys() - after.keys():
        await tx.fetch("DELETE FROM breakers WHERE owner = ? AND circuit = ?", _owner(payer, before[gone].tool), gone)
    for breaker in set(after.values()).difference(before.values()):
        await _save(tx, payer, breaker)
    return after, [breaker for circuit, breaker in after.items() if has_opened(before.get(circuit), breaker)]


async def take_probes(tx: Transaction, payer: Payer, run: int, circuits: set[int], now: float) -> list[Breaker]:
    """Let this run probe each of these circuits that is due for it. Returns those that still block this run."""
    blocked = []
    for breaker in (await _load_to_change(tx, payer)).values():
        if breaker.circuit not in circuits or not breaker.is_open:
            continue
        if breaker.may_probe(now, run):
            await _save(tx, payer, with_probe(breaker, run, payer.policy.tool(breaker.tool), now))
        else:
            blocked.append(breaker)
    return blocked
