"""Makes the samples for calibration, from the store or from a transcript."""

import time
from array import array
from collections.abc import Iterable
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.calibration import RunHealth, Sample, largest
from loopstop.analysis.recording import RecordedTurn
from loopstop.analysis.repeats import Repeats
from loopstop.analysis.reports.search import of_key
from loopstop.analysis.transcripts import Origin, Transcript
from loopstop.config import Config
from loopstop.engine.billing.prices import rate_of, target_of, token_prices
from loopstop.guard.signals.useless import judgment_of
from loopstop.guard.spending.budgets import MAX_GAP, CostEstimate, to_go_on
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import BUDGET_REASONS
from loopstop.guard.wording.partial import MARK, is_budget_stop
from loopstop.store.base import Store

_SOLVED = ("success", "succeeded", "successful", "solved", "resolved", "passed", "pass", "ok", "healthy")

# A run that is still going has not shown what it needs, and one without a round was never relayed.
_RUNS = """SELECT r.stopped_at, r.reason, r.review, r.enforced, r.judgments, r.model, t.tokens, t.seconds,
        r.rounds, r.tool_calls, r.tokens, r.money, r.seconds
    FROM (SELECT run, MAX(tokens) AS tokens, MAX(seconds) AS seconds FROM turns GROUP BY run) t
    JOIN runs r ON r.id = t.run AND r.side = 0
    WHERE r.tokens > 0 AND (r.finished = 1 OR r.tool_calls = 0 OR r.stopped_at IS NOT NULL OR r.last_at < ?)"""


async def stored_samples(store: Store, config: Config, key: str | None) -> list[Sample]:
    """Every run, or those of the key with this name."""
    wanted, arguments = ("1 = 1", ()) if key is None else await of_key(store, config, key, by_hash=False)
    rows = await store.read(f"{_RUNS} AND {wanted}", time.time() - MAX_GAP, *arguments)
    samples = []
    for stopped_at, reason, review, enforced, judgments, model, tokens, seconds, *columns in rows:
        spent = Spend(*columns)
        health = RunHealth.HEALTHY if stopped_at is None else _health_of_stopped(reason, review, bool(enforced))
        prices = token_prices(rate_of(config, target_of(config.upstream), model), tokens)
        # The store keeps what each request cost, not what was expected of it, so assume the run's largest.
        estimate = CostEstimate(tokens, None, *prices, growth=tokens, step_seconds=seconds)
        before_last = replace(spent, rounds=spent.rounds - 1)
        samples.append(Sample(health, spent, before_last + to_go_on(estimate), (judgments,)))
    return samples


def _health_of_stopped(reason: str, review: str | None, enforced: bool) -> RunHealth:
    """A stop by a signal shows an unhealthy run, and one by a budget does not. A review mark overrides both."""
    if review == "right" or (review is None and reason not in BUDGET_REASONS):
        return RunHealth.UNHEALTHY
    return RunHealth.CUT_SHORT if enforced else RunHealth.HEALTHY


class TranscriptSample(Struct, frozen=True):
    """One transcript's sample, before the steps that other files repeat are taken out."""

    origin: Origin
    sample: Sample
    keys: "array[int]"  # this and the next two: of each step
    tokens: "array[int]"
    money: "array[int]"


class _Demand:
    """Works out, turn by turn, the lowest run limits that would leave a conversation untouched."""

    def __init__(self, *, has_tools: bool) -> None:
        self.most = Spend()
        self.judgments: list[str] = []  # of each run
        self._has_tools, self._spent = has_tools, Spend()
        self._last: RecordedTurn | None = None
        self._last_seconds = 0.0

    def add(self, turn: RecordedTurn) -> Spend:
        """Returns what the turn spent, with the wait before it."""
        if self._last is None or turn.starts_run_after(self._last):
            self._spent, self._last_seconds, gap = Spend(), 0.0, 0.0
            self.judgments.append("")
        else:
            gap = min(max(turn.asked_at - self._last.answered_at, 0.0), MAX_GAP)
            self.judgments[-1] += judgment_of(turn.answer)
        estimate = turn.estimate(
            has_tools=self._has_tools, has_work=self._spent.rounds > 0, step_seconds=self._last_seconds
        )
        spend = turn.spend + Spend(seconds=gap)
        before, self._spent = self._spent + Spend(seconds=gap), self._spent + spend
        self.most = largest([self.most, before + to_go_on(estimate), self._spent])
        self._last, self._last_seconds = turn, spend.seconds
        return spend


def transcript_sample(transcript: Transcript) -> TranscriptSample:
    """A transcript is healthy unless its `outcome` says otherwise, or the proxy ended it.

    Its runs are not independent, so they make one sample, which needs what the largest does.
    """
    demand, spent, unknown, ending = _Demand(has_tools=transcript.recording.has_tools), Spend(), set(), None
    keys, tokens, money = array("q"), array("q"), array("q")
    for turn in transcript.recording.turns:
        spent += demand.add(turn)
        keys.append(turn.key)
        tokens.append(turn.spend.tokens)
        money.append(turn.spend.money)
        if turn.charge.money is None:
            unknown.add("money")
        if not turn.answered_at:
            unknown.add("seconds")
        said = (turn.answer.text, *(call.arguments for call in turn.answer.calls))
        ending = ending or next((text for text in said if MARK in text), None)
    if transcript.outcome and transcript.outcome not in _SOLVED:
        health = RunHealth.UNHEALTHY
    elif ending is None:
        health = RunHealth.HEALTHY
    else:
        health = RunHealth.CUT_SHORT if transcript.outcome or is_budget_stop(ending) else RunHealth.UNHEALTHY
    sample = Sample(health, spent, demand.most, tuple(demand.judgments), frozenset(unknown))
    return TranscriptSample(transcript.origin, sample, keys, tokens, money)


def independent_samples(found: Iterable[TranscriptSample]) -> list[Sample]:
    """A session makes one sample with its sub-agents, and with the sessions that resume or fork it."""
    samples: list[Sample] = []
    repeats, places = Repeats(), dict[str, int]()  # each session's index in `samples`
    for each in found:
        sample, session = each.sample, each.origin.session
        if not session:
            samples.append(sample)
        elif each.keys:
            earlier = repeats.take(each.origin, each.keys)
            is_new = [other is None for other in earlier]
            tokens, money = sum(compress(each.tokens, is_new)), sum(compress(each.money, is_new))
            sample = replace(sample, spent=replace(sample.spent, tokens=tokens, money=money))
            related = (places[name] for name in (session, *earlier) if name in places)
            if (place := places.setdefault(session, next(related, len(samples)))) == len(samples):
                samples.append(sample)
            elif any(is_new):
                samples[place] = _merged(samples[place], sample)
    return samples


def _merged(one: Sample, other: Sample) -> Sample:
    return Sample(
        max(one.health, other.health),
        one.spent + other.spent,
        largest([one.demand, other.demand]),
        one.judgments + other.judgments,
        one.unknown | other.unknown,
    )
