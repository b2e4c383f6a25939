"""Runs whose tool has not answered in time. No request comes from them, so the store has to be asked."""

from loopstop.analysis.wording import duration
from loopstop.guard.records import Alert, AlertKind
from loopstop.guard.verdicts import Reason
from loopstop.store.base import Store
from loopstop.store.turns import ACTIVE_FOR, AWAITS_RESULT

# A result that is long overdue, as after a restart of the proxy, is no news.
_UNREPORTED = f"due_at BETWEEN ? AND ? AND stall_reported = 0 AND {AWAITS_RESULT}"


async def claim_stalls(store: Store, now: float) -> list[Alert]:
    """The alerts for newly stalled runs. However many processes ask, each goes to one of them."""
    if not await store.read(f"SELECT 1 FROM runs WHERE {_UNREPORTED} LIMIT 1", now - ACTIVE_FOR, now):
        return []
    claim = f"""UPDATE runs SET stall_reported = 1 WHERE {_UNREPORTED}
        RETURNING id, session, key, key_name, enforced, awaited_tool, last_at, agent, folder, end_user"""
    rows = await store.write(lambda transaction: transaction.fetch(claim, now - ACTIVE_FOR, now))
    return [
        Alert(
            kind=AlertKind.STALLED,
            finding=f"The run has waited {duration(now - last_at)} for {tool}, which is past that tool's timeout.",
            key=key,
            key_name=key_name,
            session=session,
            run=run,
            user=user,
            agent=agent,
            folder=folder,
            reason=Reason.TIMEOUT,
            enforced=bool(enforced),
        )
        for run, session, key, key_name, enforced, tool, last_at, agent, folder, user in rows
    ]
