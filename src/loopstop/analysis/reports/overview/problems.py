"""What keeps agents from working now, though the guard itself is healthy."""

from collections.abc import Sequence
from datetime import date, datetime

from msgspec import Struct

from loopstop.analysis.reports.key_names import KeyNames, read_key_names
from loopstop.analysis.reports.keys import Budget, KeySpend, TeamSpend, read_keys
from loopstop.analysis.reports.units import moment
from loopstop.config import Config
from loopstop.guard.policy import UNLIMITED
from loopstop.store.accounts import day_of
from loopstop.store.base import Store

FAILURES = 3  # a key is failing after this many failed requests in a row, or after one if none has succeeded today
REMEMBERED = 3600.0  # seconds: agents give up, so the request that would show a recovery may never come


class FailingProvider(Struct, frozen=True):
    status: int  # of the latest failure; 502 and 504 may be the proxy's own, for a provider out of reach
    keys: list[str]
    requests: int
    last_at: datetime


class SpentBudget(Struct, frozen=True):
    key: str  # empty for a team's
    budget: Budget
    enforced: bool
    resets: date | None

    @property
    def owner(self) -> str:
        return f"key {self.key}" if self.key else f"team {self.budget.team}"


class Problems(Struct, frozen=True):
    failing: list[FailingProvider]
    spent: list[SpentBudget]


async def read_problems(store: Store, config: Config, now: float) -> Problems:
    """Reads the keys first. A caller that already has them uses `problems_of`."""
    has_budgets = any(policy.day != UNLIMITED or policy.month != UNLIMITED for policy in config.policies)
    names = await read_key_names(store, config)
    if not (has_budgets or config.owners.teams):
        return await problems_of(store, names, [], [], now)
    return await problems_of(store, names, *await read_keys(store, config, names, now, moment(now).date()), now)


async def problems_of(
    store: Store, names: KeyNames, keys: Sequence[KeySpend], teams: Sequence[TeamSpend], now: float
) -> Problems:
    rows = await store.read(
        f"""SELECT key, failures, failed_status, failed_at FROM key_days own
        WHERE day >= ? AND failed_at > ? AND failures > 0 AND (failures >= {FAILURES} OR tokens = 0)
        AND NOT EXISTS (SELECT 1 FROM key_days WHERE key = own.key AND day > own.day) ORDER BY failed_at DESC""",
        *(day_of(now - REMEMBERED), now - REMEMBERED),
    )
    failing = []
    for status in dict.fromkeys(row[2] for row in rows):
        own = [row for row in rows if row[2] == status]
        labels = dict.fromkeys(names[sha256].label for sha256, *_ in own)
        failing.append(FailingProvider(status, list(labels), sum(row[1] for row in own), moment(own[0][3])))
    spent = [SpentBudget("", team.spent, team.enforced, team.resets) for team in teams if team.spent]
    spent += [
        SpentBudget(key.key, key.spent, key.enforced, key.resets) for key in keys if key.spent and not key.spent.team
    ]
    return Problems(failing, spent)
