"""The text of `loopstop replay`: a few lines for each run that the guard would have touched, and the totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

import click

from loopstop.analysis.savings import Amount, Savings, TouchedRun
from loopstop.analysis.wording import REASONS, count, dollars, printable
from loopstop.guard.plays import Play
from loopstop.guard.policy import Policy
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.wording import plural

LONG_LIST = 8  # runs; after more, the summary names the largest savings again
LARGEST = 3

_CONDITIONS = {
    Play.STUCK: "each opinion says STUCK",
    Play.WORKING: "each opinion says WORKING",
    Play.UNDECLARED: "the model never declares",
    Play.DECLARED: "the model always declares",
}
_FOR_ONE_RUN = {
    Play.STUCK: "If the opinion is STUCK",
    Play.WORKING: "If the opinion is WORKING",
    Play.UNDECLARED: "On a subscription, if the model never declares",
    Play.DECLARED: "On a subscription, if the model always declares",
}


def run_lines(touched: TouchedRun, *, with_task: bool = True) -> Iterator[str]:
    run, stop = touched.run, touched.run.stops.get(Play.ASSUMED)
    firsts = {
        "notice": run.notice,
        "opinion": run.asked,
        "refusal": run.refusal,
        "stop": stop.position if stop else None,
    }
    acts = ", ".join(f"{act} at step {position + 1}" for act, position in firsts.items() if position is not None)
    name = click.style(printable(touched.transcript), bold=True, fg="red" if stop else "yellow")
    outcome = f" ({printable(touched.recorded_outcome)})" if touched.recorded_outcome else ""
    yield f"{name}{outcome}: {acts or f'from step {run.start + 1}'} of {touched.steps}{_saving(touched, Play.ASSUMED)}"
    if run.at and with_task:
        yield click.style(f"  {_local_time(run.at)}  {printable(run.task)}", dim=True)
    if run.reason:
        yield f"  {REASONS[run.reason]}: {printable(run.finding)}"
    for play, assumption in _FOR_ONE_RUN.items():
        if (other := run.stops.get(play)) != stop:
            without = "ended already" if touched.is_ended(play) else "no stop"
            result = f"stop at step {other.position + 1}" if other else without
            yield f"  {assumption}: {result}{_saving(touched, play)}"


def summary(savings: Savings, policy: Policy, only: Play | None) -> Iterator[str]:
    """Each run is counted in one group. Savings that depend on an opinion are given on top of the sure ones."""
    spent, about = savings.spent, "about " if savings.is_estimated else ""
    ended = [each for each in savings.touched if each.is_surely_ended]
    others = [each for each in savings.touched if not each.is_surely_ended]
    asked = [each for each in others if each.run.asked is not None or each.run.stops]
    yield click.style(f"{_read(savings)}, {plural(spent.steps, 'step')}, {policy.profile} profile", bold=True)
    yield f"  Spent: {about}{_cost(spent)}"
    if savings.repeated_steps:
        yield f"  Counted once: {plural(savings.repeated_steps, 'step')} that resumed or forked sessions repeat"
    if not savings.touched:
        yield "  The guard would have done nothing, and saved nothing."
        return
    sure = sum((each.skipped.least for each in ended), Amount())
    heading = f"Ended, if {_CONDITIONS[only]}" if only else "Surely ended"
    yield f"  {heading}: {plural(len(ended), 'run')}{_reasons(ended)}"
    if ended:
        yield f"    Saved: {_saved(sure, spent, about)}"
        yield from _by_outcome(savings, ended)
    other, extra, further = ("other run", " more", "a further ") if ended else ("run", "", "")
    if asked:
        remark = "." if only else ". Replay has no model to ask."
        yield f"  Opinion asked: {plural(len(asked), other)}{remark}"
    for play, assumption in (
        (Play.ASSUMED, "Without an opinion"),
        (Play.STUCK, "If each is STUCK"),
        (Play.UNDECLARED, _FOR_ONE_RUN[Play.UNDECLARED]),
    ):
        more = sum((each.skipped.saved_in(play) for each in savings.touched), Amount()) - sure
        runs = sum(each.is_ended(play) for each in asked)
        if runs or more.steps or (asked and not only):
            saving = f", saving {further}{_saved(more, spent, about)}" if more.steps else ""
            sooner = sum(each.skipped.saved_in(play) != each.skipped.least for each in ended)
            result = f"{runs:,}{extra} ended" + (f" and {sooner:,} sooner" if sooner else "")
            yield f"{'    ' if asked else '  '}{assumption}: {result}{saving}"
    if steered := len(others) - len(asked):
        yield f"  Only a notice or a refusal: {plural(steered, 'other run' if ended or asked else 'run')}"
    yield from _largest(savings.touched)
    yield "  Add --explain ID to go through one of them step by step."


def _read(savings: Savings) -> str:
    sessions = plural(len(savings.sessions), "session")
    sessions += f" with {plural(savings.subagents, 'sub-agent')}" if savings.subagents else ""
    parts = ((savings.sessions, sessions), (savings.transcripts, plural(savings.transcripts, "transcript")))
    return " and ".join(text for some, text in parts if some)


def _reasons(ended: Sequence[TouchedRun]) -> str:
    reasons = Counter(REASONS[each.run.reason].lower() for each in ended)
    return f" ({', '.join(f'{reason} {runs:,}' for reason, runs in reasons.most_common())})" if ended else ""


def _by_outcome(savings: Savings, ended: Sequence[TouchedRun]) -> Iterator[str]:
    if outcomes := savings.recorded_outcomes.most_common():
        cut = Counter(each.recorded_outcome for each in ended)
        shares = (f"{printable(outcome)} {cut[outcome]:,} of {runs:,}" for outcome, runs in outcomes)
        yield f"    By recorded outcome: {', '.join(shares)}"


def _largest(touched: Sequence[TouchedRun]) -> Iterator[str]:
    saving = [each for each in touched if each.skipped.saved_in(Play.STUCK).tokens]
    if len(touched) > LONG_LIST and saving:
        yield "  Most to save:"
        for each in sorted(saving, key=lambda each: -each.skipped.saved_in(Play.STUCK).tokens)[:LARGEST]:
            yield f"    {printable(each.transcript)}: up to {_cost(each.skipped.saved_in(Play.STUCK))}"


def _saving(touched: TouchedRun, play: Play) -> str:
    return f", saving {_cost(touched.skipped.saved_in(play))}" if touched.skipped.saved_in(play).tokens else ""


def _saved(saved: Amount, spent: Amount, about: str) -> str:
    share = f" ({saved.tokens / spent.tokens:.1%})" if saved.tokens else ""
    return f"{plural(saved.steps, 'step')}, {about}{_cost(saved, share)}"


def _cost(amount: Amount, share: str = "") -> str:
    """Tokens without a price are marked, so that they do not look free."""
    tokens = f"{count(amount.tokens)} tokens{share}"
    if amount.unpriced == amount.tokens:
        return f"{tokens}, unpriced" if amount.tokens else tokens
    unpriced = f", of which {count(amount.unpriced)} unpriced" if amount.unpriced else ""
    return f"{dollars(amount.money / DOLLAR)} and {tokens}{unpriced}"


def _local_time(at: float) -> str:
    try:
        return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"
    except (ValueError, OverflowError):  # past the year 9999, in this time zone
        return ""
