"""A transcript, as `--json` gives it."""

from collections.abc import Iterable

from msgspec import Struct

from loopstop.analysis.outcomes import Play, ReplayedRun, ReplayedTranscript
from loopstop.analysis.savings import Amount, Share
from loopstop.dialects.codec import encodable
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import Reason


class RunRow(Struct, frozen=True):
    """Positions count the transcript's answers from 0."""

    start: int
    notice: int | None
    asked: int | None  # the guard would have sought a second opinion
    refusal: int | None
    stop: int | None
    reason: Reason  # this and finding: of the last thing that the guard did
    finding: str


class TranscriptRow(Struct, frozen=True, kw_only=True):
    """Each position is the first in any of its runs. Steps that an earlier file had are left out of the amounts."""

    id: str
    notice: int | None
    asked: int | None
    refusal: int | None
    stop: int | None
    reason: Reason  # this and finding: of its first run that was stopped, or else of the last that was touched
    finding: str
    outcome: str
    steps: int
    tokens: int
    saved_steps: int
    saved_tokens: int
    dollars: float | None  # None if no token has a price
    saved_dollars: float | None
    unpriced_tokens: int
    saved_unpriced_tokens: int
    repeated_steps: int
    session: str | None
    runs: list[RunRow]


def row_of(outcome: ReplayedTranscript, share: Share) -> TranscriptRow:
    runs, spent, saved = list(map(_run_row, share.runs)), share.spent, share.saved
    main_run = next((run for run in runs if run.stop is not None), runs[-1] if runs else None)
    return TranscriptRow(
        id=encodable(outcome.id),
        notice=_first(run.notice for run in runs),
        asked=_first(run.asked for run in runs),
        refusal=_first(run.refusal for run in runs),
        stop=_first(run.stop for run in runs),
        reason=main_run.reason if main_run else Reason.NONE,
        finding=main_run.finding if main_run else "",
        outcome=outcome.recorded_outcome,
        steps=spent.steps,
        tokens=spent.tokens,
        saved_steps=saved.steps,
        saved_tokens=saved.tokens,
        dollars=_dollars(spent, spent),
        saved_dollars=_dollars(saved, spent),
        unpriced_tokens=spent.unpriced,
        saved_unpriced_tokens=saved.unpriced,
        repeated_steps=share.repeated_steps,
        session=encodable(outcome.origin.session) or None,
        runs=runs,
    )


def _run_row(run: ReplayedRun) -> RunRow:
    stop = run.stops.get(Play.ASSUMED)
    return RunRow(
        run.start, run.notice, run.asked, run.refusal, stop.position if stop else None, run.reason, run.finding
    )


def _first(positions: Iterable[int | None]) -> int | None:
    return next((position for position in positions if position is not None), None)


def _dollars(amount: Amount, whole: Amount) -> float | None:
    return amount.money / DOLLAR if whole.tokens > whole.unpriced else None
