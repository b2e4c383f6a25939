"""What a turn of a subscription reads and writes besides the usual: its token's rotation, and its plan's windows."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.outcome import Outcome
from loopstop.guard.records import Alert, AlertKind
from loopstop.guard.spending.windows import ALERT_ABOVE, PlanState
from loopstop.guard.verdicts import Reason
from loopstop.store import plan_windows, rotations
from loopstop.store.base import Transaction


class Subscription(Struct, frozen=True):
    key: str  # of its first token
    account: int  # a digest. Any client can name any account, so this only keeps an alert from repeating.
    plan: PlanState  # as the request found it

    @classmethod
    async def load(cls, tx: Transaction | None, key: str, linked: Linked) -> "Subscription":
        """Call it before the request is weighed, since a token that it joins brings its day and month."""
        plan, request = PlanState(), linked.request
        if tx:
            if linked.matcher.key != key:
                await rotations.join(tx, key, linked.matcher.key)
            key = await rotations.first_key(tx, key) or key
            allowed = await plan_windows.allowed_in(tx, linked.position.session.id) if request.agent else ()
            plan = PlanState(await plan_windows.read(tx, key), allowed)
        return cls(key, digest((request.account or "").strip() or key), plan)

    async def save(self, tx: Transaction, outcome: Outcome) -> Sequence[Alert]:
        changed = [window for window in outcome.delivery.windows if all(map(window.differs_from, self.plan.windows))]
        if changed:
            await plan_windows.save(tx, self.key, self.account, changed)
        await plan_windows.allow(tx, outcome.record.session, outcome.allowed_windows)
        return [
            replace(Alert.about(outcome.record, AlertKind.PLAN_WINDOW), finding=str(window), reason=Reason.NONE)
            for window in changed
            if window.used > ALERT_ABOVE and await plan_windows.claim_alert(tx, self.key, self.account, window)
        ]
