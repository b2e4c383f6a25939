"""What enforcing would have changed for the runs that were only observed."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from loopstop.analysis.reports.key_names import NamedKey
from loopstop.analysis.reports.runs import ASKED, SPENT_SINCE, Run, Status, select_runs, status_conditions
from loopstop.analysis.reports.units import Totals, totals_of
from loopstop.config import Config
from loopstop.store.base import Store

LARGEST = 5


class Tally(Struct, frozen=True):
    runs: int = 0
    finished: int = 0  # of them, those that went on to finish by the agent's own choice
    saving: Totals = Totals()  # what all of them spent afterwards

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.runs + other.runs, self.finished + other.finished, self.saving + other.saving)


class ObservedKey(Struct, frozen=True):
    key: str  # its name, or the start of its SHA-256
    ended: Tally
    asked: Tally


class Observed(Struct, frozen=True, kw_only=True):
    ended: Tally  # the runs that would have been ended
    asked: Tally  # the others on which an opinion would have been asked; only STUCK would have saved anything
    keys: list[ObservedKey]  # the largest saving first
    keys_total: int
    largest: list[Run]  # of both kinds, those that spent most afterwards


async def read_observed(
    store: Store, config: Config, names: Mapping[str, NamedKey], now: float, first_id: int, most_keys: int
) -> Observed:
    """Covers the runs from `first_id` on."""
    would_stop = status_conditions(now)[Status.WOULD_STOP]
    savings = ", ".join(f"SUM({each})" for each in SPENT_SINCE)

    async def by_key(condition: str) -> defaultdict[str, Tally]:
        tallies: defaultdict[str, Tally] = defaultdict(Tally)
        sql = f"""SELECT key, COUNT(*), SUM(finished), {savings} FROM runs
            WHERE {condition} AND id >= ? AND side = 0 GROUP BY key"""
        for sha256, runs, finished, *saving in await store.read(sql, first_id):
            tallies[names.get(sha256, NamedKey(sha256)).label] += Tally(runs, finished, totals_of(saving))
        return tallies

    ended, asked = await by_key(would_stop), await by_key(ASKED)
    keys = sorted((ObservedKey(key, ended[key], asked[key]) for key in {*ended, *asked}), key=_by_saving)
    largest = f"""WHERE ({would_stop} OR {ASKED}) AND id >= ? AND side = 0 AND tokens > prior_tokens
        ORDER BY money - prior_money DESC, tokens - prior_tokens DESC LIMIT {LARGEST}"""
    return Observed(
        ended=sum(ended.values(), Tally()),
        asked=sum(asked.values(), Tally()),
        keys=keys[:most_keys],
        keys_total=len(keys),
        largest=await select_runs(store, config, now, largest, first_id) if keys else [],
    )


def _by_saving(key: ObservedKey) -> tuple[float, int, str]:
    saving = key.ended.saving + key.asked.saving
    return -saving.dollars, -saving.tokens, key.key
