"""Makes the samples for calibration, from the store or from a transcript."""

import time
from array import array
from collections.abc import Callable, Iterable
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.calibration import Demand, RunHealth, Sample, largest
from loopstop.analysis.repeats import Repeats
from loopstop.analysis.reports.search import of_key_named
from loopstop.analysis.transcripts import Origin, Transcript
from loopstop.config import Config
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
    JOIN runs r ON r.id = t.run
    WHERE r.tokens > 0 AND (r.finished = 1 OR r.tool_calls = 0 OR r.stopped_at IS NOT NULL OR r.last_at < ?)"""


async def stored_samples(
    store: Store, key_name: str | None, prices: Callable[[str, int], tuple[float, float]], config: Config | None = None
) -> list[Sample]:
    """Every run, or those of one key. `prices` takes a model's name and a prompt's size."""
    of_key, arguments = ("1 = 1", ()) if key_name is None else await of_key_named(store, config, key_name)
    rows = await store.read(f"{_RUNS} AND {of_key}", time.time() - MAX_GAP, *arguments)
    samples = []
    for stopped_at, reason, review, enforced, judgments, model, tokens, seconds, *columns in rows:
        spent = Spend(*columns)
        health = RunHealth.HEALTHY if stopped_at is None else _health_of_stopped(reason, review, bool(enforced))
        # The store keeps what each request cost, not what was expected of it, so assume the run's largest.
        estimate = CostEstimate(tokens, None, *prices(model, tokens), growth=tokens, step_seconds=seconds)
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


def transcript_sample(transcript: Transcript) -> TranscriptSample:
    """A transcript is healthy unless its `outcome` says otherwise, or the proxy ended it."""
    demand, spent, unknown, ending = Demand(has_tools=transcript.recording.has_tools), Spend(), set(), None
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
