"""Tells the operator once that a day or month budget is nearly spent, and once a day that it is used up."""

from msgspec.structs import replace

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.policy import Scope
from loopstop.guard.records import Alert, AlertKind, Record
from loopstop.guard.spending.budgets import NEARLY_SPENT, Account, Bound, CostEstimate, allow
from loopstop.guard.verdicts import Reason
from loopstop.store.accounts import Keys, day_of, keys_of, with_spend
from loopstop.store.base import Store, Transaction
from loopstop.store.payers import OF_TEAM, OF_USER, Payer


async def claim(tx: Transaction, payer: Payer, record: Record, exhausted: Scope | None, now: float) -> list[Alert]:
    """Call it once the record is charged. `exhausted` is the budget that stopped the request, if one did."""
    keys, alerts = await keys_of(tx, payer), []
    for account in await with_spend(tx, keys, payer.periods(now)):
        kind, owner = _owner_of(account, keys)
        if account.scope is exhausted:
            # Of a key's teams, the finding names the one whose cap it was.
            is_meant = account.scope not in OF_TEAM or account.subject in record.finding
            met = next((bound for bound in account.bounds() if bound.reason is record.reason), None)
            if is_meant and met and met.is_nearly_spent:
                if kind is not AlertKind.USER_BUDGET:
                    await _is_first(tx, account, *_refusal_by(met, "".join(owner)))
                if await _is_first(tx, account, kind, *owner, day_of(now)):
                    alerts.append(Alert.about(record, kind))
        near = [bound for bound in account.bounds() if bound.limit - bound.left >= NEARLY_SPENT * bound.limit]
        # With its limits, so that a budget which has been raised gets a warning of its own.
        if (
            near
            and record.spend.tokens
            and await _is_first(tx, account, account.scope, *owner, account.begins, str(account.limits))
        ):
            finding = replace(near[0], left=max(near[0].left, 0)).finding("has {left} left")
            warning = Alert.about(record, AlertKind.BUDGET_WARNING)
            alerts.append(replace(warning, reason=near[0].reason, finding=str(finding)))
    return alerts


async def measure_run_out(store: Store, account: Account) -> Reason | None:
    """The limit of a key or a team that has no room for any request, or is nearly spent and has turned one away."""
    if refusal := allow([account], CostEstimate(has_tools=True)).refusal:
        return refusal.reason
    sql = "SELECT 1 FROM budget_alerts WHERE digest = ?"
    for bound in account.bounds():
        if bound.is_nearly_spent and await store.read(sql, digest(*_refusal_by(bound, str(account.owner)))):
            return bound.reason
    return None


def _refusal_by(bound: Bound, owner: str) -> tuple[str, ...]:
    """With its limit, so that it no longer counts once that is raised."""
    return "refusal", bound.account.scope, owner, bound.account.begins, bound.reason, str(bound.limit)


def _owner_of(account: Account, keys: Keys) -> tuple[AlertKind, tuple[str, str]]:
    if account.scope in OF_TEAM:
        return AlertKind.TEAM_BUDGET, ("", str(account.owner))
    if account.scope in OF_USER:
        return AlertKind.USER_BUDGET, (keys.owner, str(account.owner))
    return AlertKind.KEY_BUDGET, (keys.owner, "")


async def _is_first(tx: Transaction, account: Account, *identity: str) -> bool:
    sql = "INSERT INTO budget_alerts (digest, resets) VALUES (?, ?) ON CONFLICT (digest) DO NOTHING"
    return await tx.change(sql, digest(*identity), account.resets)
