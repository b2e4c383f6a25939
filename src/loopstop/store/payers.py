"""Whose budgets a request counts against."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

from msgspec import Struct

from loopstop.config.owners import Team
from loopstop.guard.lineage.stored import StoredRun, StoredSession
from loopstop.guard.policy import NO_PERIOD_LIMITS, UNLIMITED, Limits, PeriodLimits, Policy, Scope
from loopstop.guard.spending.budgets import Account
from loopstop.guard.spending.spend import NOTHING

DAILY = frozenset({Scope.DAY, Scope.USER_DAY, Scope.TEAM_DAY})
OF_USER = frozenset({Scope.USER_DAY, Scope.USER_MONTH})
OF_TEAM = frozenset({Scope.TEAM_DAY, Scope.TEAM_MONTH})


class Payer(Struct, frozen=True):
    turn: int
    key: str
    key_name: str
    policy: Policy
    is_issued: bool = False  # its day and month then belong to its name, with those of revoked keys
    rotates: bool = False  # its day and month are shared by the tokens that it has rotated through
    teams: tuple[Team, ...] = ()
    user: str = ""  # an end user belongs to the key: under another key, the same name is somebody else
    user_limits: PeriodLimits = NO_PERIOD_LIMITS
    session: StoredSession | None = None
    run: StoredRun | None = None
    gap: float = 0.0  # seconds before the request that count as its own

    @property
    def needs_price(self) -> bool:
        """Whether somebody has set a dollar budget that binds it."""
        policy = self.policy
        if policy.needs_price or policy.waives_price or not (self.user or self.teams):
            return policy.needs_price
        return any(limits.money is not None for _, limits, _ in self._periods())

    def accounts(self, now: float) -> list[Account]:
        """Those that have limits, from the innermost owner outwards. Only `accounts.read` knows a period's spend."""
        found = []
        if self.run and (limits := self.policy.final_run) != UNLIMITED:
            found.append(Account(Scope.RUN, limits, self.run.spend, owner=self.run.id))
        if self.session and (limits := self.policy.session) != UNLIMITED:
            found.append(Account(Scope.SESSION, limits, self.session.spend, owner=self.session.id))
        return found + self.periods(now)

    def periods(self, now: float) -> list[Account]:
        """The accounts for a day or a month."""
        if not (self.user or self.teams) and self.policy.day == UNLIMITED == self.policy.month:
            return []
        return [
            Account(scope, limits, NOTHING, NOTHING, owner, *map(str, period_of(scope, now)))
            for scope, limits, owner in self._periods()
            if limits != UNLIMITED
        ]

    def _periods(self) -> Iterator[tuple[Scope, Limits, str]]:
        key = self.key_name if self.is_issued else self.key
        yield Scope.USER_DAY, self.user_limits.day, self.user
        yield Scope.USER_MONTH, self.user_limits.month, self.user
        yield Scope.DAY, self.policy.day, key
        yield Scope.MONTH, self.policy.month, key
        for team in self.teams:
            yield Scope.TEAM_DAY, team.limits.day, team.name
            yield Scope.TEAM_MONTH, team.limits.month, team.name


def period_of(scope: Scope, now: float) -> tuple[date, date]:
    """The first day of this day or month, and of the next."""
    today = datetime.fromtimestamp(now, UTC).date()
    if scope in DAILY:
        return today, today + timedelta(days=1)
    return today.replace(day=1), (today.replace(day=28) + timedelta(days=4)).replace(day=1)
