"""A transcript, as `--json` gives it."""

import msgspec

from loopstop.analysis.outcomes import ReplayedRun, ReplayedTranscript
from loopstop.analysis.savings import Amount, Share
from loopstop.dialects.codec import encodable
from loopstop.guard.plays import Play
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import Reason

_ACTS = ("notice", "asked", "refusal", "stop")


def json_line(outcome: ReplayedTranscript, share: Share) -> str:
    """Each position is the first in any of its runs. Steps that an earlier file had are left out of the amounts."""
    runs, spent, saved = share.runs, share.spent, share.saved
    run_rows = list(map(_run_row, runs))
    # The reason and the finding are those of the first run that was stopped, or else of the last that was touched.
    main_run = next((run for run in runs if Play.ASSUMED in run.stops), runs[-1] if runs else None)
    row = {
        "id": encodable(outcome.id),
        **{act: next((run[act] for run in run_rows if run[act] is not None), None) for act in _ACTS},
        "reason": main_run.reason if main_run else Reason.NONE,
        "finding": main_run.finding if main_run else "",
        "outcome": outcome.recorded_outcome,
        "steps": spent.steps,
        "tokens": spent.tokens,
        "saved_steps": saved.steps,
        "saved_tokens": saved.tokens,
        "dollars": _dollars(spent, spent),
        "saved_dollars": _dollars(saved, spent),
        "unpriced_tokens": spent.unpriced,
        "saved_unpriced_tokens": saved.unpriced,
        "repeated_steps": share.repeated_steps,
        "session": encodable(outcome.origin.session) or None,
        "runs": run_rows,
    }
    return msgspec.json.encode(row).decode()


def _run_row(run: ReplayedRun) -> dict[str, object]:
    """Positions count the transcript's answers from 0."""
    return {
        "start": run.start,
        "notice": run.notice,
        "asked": run.asked,  # the guard would have sought a second opinion
        "refusal": run.refusal,
        "stop": run.stops[Play.ASSUMED].position if Play.ASSUMED in run.stops else None,
        "reason": run.reason,  # this and finding: of the last thing that the guard did
        "finding": run.finding,
    }


def _dollars(amount: Amount, whole: Amount) -> float | None:
    """None if no token has a price."""
    return amount.money / DOLLAR if whole.tokens > whole.unpriced else None
