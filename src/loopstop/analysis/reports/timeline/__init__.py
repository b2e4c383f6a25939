"""One run, step by step. `rows` puts it in reading order.

A turn's row holds the steps whose results came with its request, and the decision then taken. So a
step's cost is in the turn before the one that holds its assessment.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import attrgetter

import msgspec
from msgspec import Struct

from loopstop.analysis.reports.remedies import Remedy, read_remedy
from loopstop.analysis.reports.rescues import Rescues, RescueTurn, read_rescue_turns, read_rescues
from loopstop.analysis.reports.runs import Run, read_skipped, select_runs
from loopstop.analysis.reports.sessions import Session, read_session
from loopstop.analysis.reports.units import IN_ORDER, Totals, moment, totals_of
from loopstop.config import Config
from loopstop.guard.history.excerpts import Excerpt, readable
from loopstop.guard.history.steps import Judgment
from loopstop.guard.plays import Play
from loopstop.guard.progress.assessments import (
    CallOutcome,
    ConfirmedBy,
    Declaration,
    Opinion,
    Progress,
    StepAssessment,
    decode_assessments,
)
from loopstop.guard.records import Action, Failure
from loopstop.guard.verdicts import Reason, State
from loopstop.store import accounts
from loopstop.store.base import Row, Store
from loopstop.store.links import decode_notices, decode_turn_state

WINDOW = 200  # steps on a page
MAX_STEPS = 1_000  # when `first` is given, as it is by a page that grows while it is read
CONTEXT = 20  # steps shown after the one asked for
MAX_TURNS = 2_000  # turns on a page, since some frameworks keep asking after a stop

_compared = attrgetter(
    *("after_step", "action", "enforced", "finding", "notices", "refusals", "opinion", "declarations", "checkpoint"),
    *("rescue", "failure", "status"),
)
_decode_excerpts = msgspec.json.Decoder(dict[int, Excerpt]).decode
_TURNS = f"""SELECT at, readings, excerpts, step, state, action, reason, finding, notices, refusals, failure, status,
    estimated, trail, id, {accounts.COLUMNS}, 0, 0 FROM turns WHERE run = ?"""


class ToolCall(Struct, frozen=True):
    tool: str
    outcome: CallOutcome
    seen_before: float  # the share of its result that the run had already seen


class TimelineStep(Struct, frozen=True, kw_only=True):
    number: int
    progress: Progress
    why: str
    repeats: int | None  # the earlier step's number
    judgment: str  # what the agent said of the result: useful, useless or none
    calls: list[ToolCall]
    excerpt: Excerpt | None


class ReachedCheckpoint(Struct, frozen=True):
    reached: str  # such as "1,000 rounds"
    passed: bool
    opinion: Opinion  # without STUCK or WORKING, the recent steps decided


class Decision(Struct, kw_only=True):
    """What the proxy did about the request that followed a step. Identical ones in a row are counted as one."""

    after_step: int
    at: datetime
    state: str
    action: Action
    enforced: bool  # False under observe: the action is what would have been done
    reason: Reason
    finding: str
    notices: list[str]  # word for word as the model got them
    refusal_notices: list[int]  # which of them, counted from 0, tell why an answer was refused
    folds: dict[int, int]  # for each of them that tells of a fold: how many of the latest steps were left out
    refusals: int
    refused_tools: list[str]
    opinion: Opinion  # what came of a suspicion
    declarations: list[Declaration]  # what came of offers, in order
    confirmed_by: ConfirmedBy  # if this request confirmed a loop
    checkpoint: ReachedCheckpoint | None
    rescue: RescueTurn | None
    failure: Failure
    status: int
    times: int = 1
    tokens: int
    dollars: float
    estimated: bool


class Timeline(Struct, frozen=True, kw_only=True):
    run: Run
    session: Session | None
    task: str | None  # an excerpt, if excerpts are kept
    first_step: int  # this and last_step: the part of the run that is given
    last_step: int
    steps: list[TimelineStep]
    decisions: list[Decision]
    rescues: Rescues
    spend_after_stop: Totals | None  # under observe
    remedy: Remedy | None  # for a stop that is marked wrong


async def read_timeline(
    store: Store,
    now: float,
    run_id: int,
    around: int | None = None,
    config: Config | None = None,
    *,
    first: int | None = None,
    last: int | None = None,
) -> Timeline | None:
    """Up to `WINDOW` steps that include step `around`; by default, those that led to the stop, or the latest.

    With `first`, it has the steps from that one to `last`, or to the end.
    """
    runs = await select_runs(store, config, now, "WHERE id = ?", run_id)
    if not runs:
        return None
    run = runs[0]
    if first is None:
        last = min(run.steps, max((around or run.stopped_step or run.steps) + CONTEXT, WINDOW))
        first = max(1, last - WINDOW + 1)
    else:
        last = min(run.steps, last or run.steps, first + MAX_STEPS - 1)
        first = max(1, min(first, last))
    turns = await store.read(
        f"{_TURNS} AND step BETWEEN ? AND ? {IN_ORDER} LIMIT ?", run_id, first - 1, last, MAX_TURNS
    )
    # A history that the proxy first met later on has all its steps in that one turn.
    following = await store.read(f"{_TURNS} AND step > ? {IN_ORDER} LIMIT 1", run_id, last)
    ((judgments,),) = await store.read("SELECT MAX(judgments) FROM runs WHERE id = ?", run_id)

    assessments: dict[int, StepAssessment] = {}
    excerpts: dict[int, Excerpt] = {}
    for _, blob, text, *_ in (*turns, *following):
        assessments |= {each.number: each for each in decode_assessments(blob) if each.is_step}
        excerpts |= _decode_excerpts(text) if text else {}
    skipped = (await read_skipped(store, [run])).get(run.id)
    return Timeline(
        run=run,
        session=await read_session(store, run.session, config),
        task=readable(excerpts[0].thought) if 0 in excerpts else None,
        first_step=first,
        last_step=last,
        steps=[
            _step_of(assessments[number], judgments or "", excerpts.get(number))
            for number in range(first, last + 1)
            if number in assessments
        ],
        decisions=_decisions_of(turns, await read_rescue_turns(store, run_id)),
        rescues=await read_rescues(store, f"rescues.run = {run_id:d}"),
        spend_after_stop=skipped.saved_in(Play.ASSUMED) if skipped and run.stopped_at else None,
        remedy=await read_remedy(store, config, now, run),
    )


def _step_of(assessment: StepAssessment, judgments: str, excerpt: Excerpt | None) -> TimelineStep:
    return TimelineStep(
        number=assessment.number,
        progress=assessment.progress,
        why=assessment.why,
        repeats=assessment.repeats,
        judgment=Judgment(judgments[assessment.number - 1 : assessment.number] or Judgment.NONE).name.lower(),
        calls=[ToolCall(call.tool, call.outcome, call.similarity) for call in assessment.calls],
        excerpt=excerpt,
    )


def _decisions_of(turns: Sequence[Row], rescues: Mapping[int, RescueTurn]) -> list[Decision]:
    decisions: list[Decision] = []
    for decision in (_decision_of(turn, rescues) for turn in turns):
        if decisions and _compared(decisions[-1]) == _compared(decision):
            decisions[-1].times += 1
            decisions[-1].tokens += decision.tokens
            decisions[-1].dollars += decision.dollars
            decisions[-1].estimated |= decision.estimated
        else:
            decisions.append(decision)
    return decisions


def _decision_of(turn: Row, rescues: Mapping[int, RescueTurn]) -> Decision:
    at, blob, _, step, state, action, reason, finding, notices, refusals, failure, status, estimated = turn[:13]
    trail, turn_id, *spend = turn[13:]
    assessments = decode_assessments(blob)
    refused = [each for each in assessments if each.progress is Progress.REFUSED]
    totals, told = totals_of(spend), decode_notices(notices or "[]")
    turn_state, opinions = decode_turn_state(trail), [each for each in reversed(assessments) if each.opinion]
    checkpoint = turn_state.checkpoint
    return Decision(
        after_step=step,
        at=moment(at),
        state=State(state).name.lower(),
        action=Action(action),
        enforced=turn_state.enforced,
        reason=Reason(reason),
        finding=finding,
        notices=[notice.text for notice in told],
        refusal_notices=[at for at, notice in enumerate(told) if notice.refusal],
        folds={at: notice.folded_steps for at, notice in enumerate(told) if notice.folded_steps},
        refusals=refusals,
        refused_tools=list(dict.fromkeys(call.tool for assessment in refused for call in assessment.calls)),
        opinion=next((each.opinion for each in opinions if not each.declaration), Opinion.NONE),
        declarations=[each.declaration for each in assessments if each.declaration],
        confirmed_by=next(filter(None, (each.confirmed_by for each in opinions)), ConfirmedBy.NONE),
        checkpoint=ReachedCheckpoint(checkpoint.reached, checkpoint.is_passed, checkpoint.opinion)
        if checkpoint
        else None,
        rescue=rescues.get(turn_id),
        failure=Failure(failure),
        status=status,
        tokens=totals.tokens,
        dollars=totals.dollars,
        estimated=bool(estimated),
    )
