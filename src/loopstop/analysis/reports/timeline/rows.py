"""A timeline in reading order: each step, followed by what the proxy did about it, where that is worth a line."""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.reports.rescues import OBSTACLES, RescueTurn
from loopstop.analysis.reports.sentences import RESCUE_ENDS
from loopstop.analysis.reports.timeline import Decision, ReachedCheckpoint, Timeline, TimelineStep
from loopstop.analysis.wording import dollars
from loopstop.guard.history.excerpts import Excerpt, made_readable
from loopstop.guard.progress.assessments import ConfirmedBy, Declaration, Opinion
from loopstop.guard.records import ENDINGS, Action, Failure
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.wording import plural

FAILURES = {  # a tool's own failure is shown on its step
    Failure.UPSTREAM_STATUS: "The provider answered with an error",
    Failure.UPSTREAM_UNREACHABLE: "The provider could not be reached",
    Failure.UPSTREAM_BROKE_OFF: "The provider broke off its answer",
    Failure.CLIENT_LEFT: "The client disconnected before the end of the answer",
    Failure.GUARD_ERROR: "The guard had an internal error, and passed the request on unchecked",
}

_OPINIONS = {
    Opinion.STUCK: "Second opinion: stuck",
    Opinion.WORKING: "Second opinion: working",
    Opinion.FAILED: "The request for a second opinion failed",
    Opinion.NOT_ASKED: "No second opinion could be asked",
    Opinion.NOT_NEEDED: "So much repetition needs no second opinion",
}
_DECLARED = "The model declared that it repeats on purpose"
_MISS = "The model neither declared a purpose nor found anything new"
_SECOND_MISS = "Again no declaration and nothing new, so the loop is confirmed"
_MODES = {True: "From here on, the key was enforced", False: "From here on, the key was only observed"}
# What was done, and what would have been under `observe`.
_HEADINGS = {
    Action.NOTICE: ("Notice", "Would have added a notice"),
    Action.REFUSAL: ("Answer refused", "Would have refused the answer"),
    Action.FINISH: ("Ended with a closing answer from the model", "Would have asked for a closing answer"),
    Action.STOP: ("Stopped", "Would have stopped the run"),
}


class TimelineEvent(Struct, frozen=True):
    kind: str  # notice, opinion, declaration, checkpoint, refusal, rescue, recovery, stop, failure, again or mode
    heading: str
    notice: str
    decision: Decision

    @property
    def details(self) -> list[str]:
        decision = self.decision
        has_status = self.kind in ("failure", "again", "stop") and decision.status >= 400
        is_repeated = decision.times > 1 and self.kind != "mode"
        return [f"HTTP {decision.status}"] * has_status + [f"{decision.times} times"] * is_repeated


class TimelineRow(Struct, frozen=True):
    number: int
    step: TimelineStep | None  # None for the start of the run, and for a step that is in another run
    excerpt: Excerpt | None  # the step's, made readable
    tokens: int  # this and dollars: of the requests that produced the step's answer
    dollars: float
    estimated: bool
    events: list[TimelineEvent]


def rows_of(timeline: Timeline) -> list[TimelineRow]:
    steps = {step.number: step for step in timeline.steps}
    after: defaultdict[int, list[Decision]] = defaultdict(list)
    events: defaultdict[int, list[TimelineEvent]] = defaultdict(list)
    for before, decision in zip([None, *timeline.decisions], timeline.decisions, strict=False):
        after[decision.after_step].append(decision)
        events[decision.after_step] += _events_after(before, decision)
    return [
        TimelineRow(
            number,
            step := steps.get(number),
            made_readable(step.excerpt) if step and step.excerpt else None,
            sum(decision.tokens for decision in after[number - 1]),
            sum(decision.dollars for decision in after[number - 1]),
            any(decision.estimated for decision in after[number - 1]),
            events[number],
        )
        for number in sorted({*steps, *after})
    ]


def _events_after(before: Decision | None, decision: Decision) -> list[TimelineEvent]:
    if before and before.enforced != decision.enforced:
        return [TimelineEvent("mode", _MODES[decision.enforced], "", decision), *_events_of(decision)]
    if before and before.enforced and {before.action, decision.action} <= ENDINGS and not decision.tokens:
        return [TimelineEvent("again", "The client asked again, and was told of the stop", "", decision)]
    return _events_of(decision)


def _rescue_answers(rescue: RescueTurn, *, enforced: bool) -> str:
    if not enforced:
        return f"Would have begun a rescue by {rescue.model}" if rescue.began else ""
    what = "Rescue" if rescue.began else "Rescue goes on"
    price = f" for {dollars(rescue.dollars)}" if rescue.dollars else ""
    return f"{what}: {plural(rescue.steps, 'answer')} from {rescue.model}{price}" if rescue.steps else ""


def _rescue_end(rescue: RescueTurn) -> tuple[str, str]:
    """The event's kind and heading."""
    if rescue.end in OBSTACLES:
        return "failure", f"{rescue.model} could not be used: {RESCUE_ENDS[rescue.end]}"
    if rescue.end is RescueEnd.PROGRESS:
        return "recovery", "Progress, so back to the run's own model"
    return "failure", f"Rescue ended: {rescue.model} made no progress"


def _fold_heading(heading: str, steps: int, decision: Decision) -> str:
    first, last = max(decision.after_step - steps + 1, 1), decision.after_step
    which = f"step {last}" if first == last else f"steps {first} to {last}"
    return f"{heading}, and {which} folded: left out for the model, as repeats"


def _checkpoint_heading(checkpoint: ReachedCheckpoint) -> str:
    outcome = f"Checkpoint at {checkpoint.reached} {'passed' if checkpoint.passed else 'failed'}"
    if checkpoint.opinion in (Opinion.STUCK, Opinion.WORKING):
        return f"{outcome}: the second opinion was {checkpoint.opinion}"
    return f"{outcome}: most recent steps were progress" if checkpoint.passed else outcome


def _events_of(decision: Decision) -> list[TimelineEvent]:
    """One request can take a run all the way from a notice, through refusals, to its end."""

    def event(action: Action, text: str) -> TimelineEvent:
        kind = "stop" if action in ENDINGS else action.value
        return TimelineEvent(kind, _HEADINGS[action][not decision.enforced], text, decision)

    notices, refusals = decision.notices.copy(), decision.refusal_notices
    ends = decision.action in ENDINGS
    closing = notices.pop() if ends and notices and len(notices) - 1 not in refusals else ""
    events = [event(Action.REFUSAL if at in refusals else Action.NOTICE, text) for at, text in enumerate(notices)]
    for at, steps in decision.folds.items():
        if at < len(events):
            events[at] = replace(events[at], heading=_fold_heading(events[at].heading, steps, decision))
    if decision.opinion:
        at = min(refusals, default=len(events)) if decision.opinion is not Opinion.NOT_NEEDED else 0
        is_preview = decision.opinion is Opinion.NOT_ASKED and not decision.enforced
        heading = "Would have sought a second opinion" if is_preview else _OPINIONS[decision.opinion]
        events.insert(at, TimelineEvent("opinion", heading, "", decision))
    if rescue := decision.rescue:
        # A rescue begins with the last notice. The refusals after that are of the stronger model's answers.
        after_notices = [at for at, each in enumerate(events, 1) if each.kind == "notice" and rescue.began]
        if heading := _rescue_answers(rescue, enforced=decision.enforced):
            events.insert(max(after_notices, default=0), TimelineEvent("rescue", heading, "", decision))
        if rescue.end in OBSTACLES or (rescue.end and decision.enforced):
            events.append(TimelineEvent(*_rescue_end(rescue), "", decision))
    before = [("checkpoint", _checkpoint_heading(decision.checkpoint))] if decision.checkpoint else []
    if Declaration.MISSED in decision.declarations:
        before.append(("declaration", _SECOND_MISS if decision.confirmed_by is ConfirmedBy.MISSED_OFFERS else _MISS))
    events[:0] = [TimelineEvent(kind, heading, "", decision) for kind, heading in before]
    if Declaration.DECLARED in decision.declarations:
        events.append(TimelineEvent("declaration", _DECLARED, "", decision))
    if decision.failure in FAILURES:
        events.append(TimelineEvent("failure", FAILURES[decision.failure], "", decision))
    if ends:
        events.append(event(decision.action, closing))
    return events
