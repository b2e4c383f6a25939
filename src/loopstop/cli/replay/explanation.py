"""A replayed transcript, step by step."""

from collections.abc import Iterable, Iterator
from itertools import islice, tee, zip_longest

import click

from loopstop.analysis.recording import RecordedTurn
from loopstop.analysis.replay import ReplayedAnswer
from loopstop.analysis.wording import printable
from loopstop.guard.history.excerpts import one_line
from loopstop.guard.history.steps import Judgment, Role, Step, Task
from loopstop.guard.progress.assessments import Progress, StepAssessment
from loopstop.guard.records import Action
from loopstop.guard.wording import plural

LINE = 110  # characters of each thought, call and result

_COLOURS = {Progress.PROGRESS: "green", Progress.STALE: "yellow"}
_HELD_BACK = {
    Action.REFUSAL: "refused: the agent never gets this answer",
    Action.FINISH: "stopped: the model is asked for a closing answer instead",
    Action.STOP: "stopped",
}
_JUDGED = {Judgment.USEFUL: "useful", Judgment.USELESS: "useless"}


def explanation(played: Iterable[tuple[RecordedTurn, ReplayedAnswer]]) -> Iterator[str]:
    shown_as: dict[int, int] = {}  # an assessment's number within its run, to its number here
    skipped = 0
    # A step is assessed when the next answer is offered.
    current, ahead = tee(played)
    for (turn, replayed), following in zip_longest(current, (replayed for _, replayed in islice(ahead, 1, None))):
        if turn.opening is not None:
            yield _task("\n".join([message.text for message in turn.opening if message.role is Role.USER][-1:]))
        if replayed.is_skipped:
            skipped += 1
        else:
            yield from _step(turn, replayed, shown_as)
        if skipped and not (following and following.is_skipped):
            yield click.style(f"      The run has {plural(skipped, 'more step')} in the recording.", dim=True)
            skipped = 0
        if following and following.run != replayed.run and turn.is_followed_by_user:
            yield _task([message.text for message in turn.messages if message.role is Role.USER][-1])


def _step(turn: RecordedTurn, replayed: ReplayedAnswer, shown_as: dict[int, int]) -> Iterator[str]:
    number = replayed.position + 1
    for notice in replayed.notices:
        yield click.style(f"      notice  {printable(' '.join(notice.split()))}", fg="magenta")
    if replayed.asked:
        yield click.style("      opinion a model would be asked here whether the run is stuck", fg="cyan")
    if replayed.action in _HELD_BACK:
        verdict = click.style(f"{_HELD_BACK[replayed.action]}. {printable(replayed.run_state.finding)}", fg="red")
    elif replayed.assessment:
        shown_as[replayed.assessment.number] = number
        verdict = _verdict(replayed.assessment, shown_as)
    else:
        verdict = "the last step before a rewind" if turn.answer.calls else "the answer to the task"
    yield f"{number:>4}  {verdict}"
    yield from _content(turn, let_through=replayed.action not in _HELD_BACK, is_assessed=bool(replayed.assessment))


def _verdict(assessment: StepAssessment, shown_as: dict[int, int]) -> str:
    remarks = [assessment.why] if assessment.why else []
    if assessment.repeats in shown_as:
        remarks.append(f"repeats step {shown_as[assessment.repeats]}")
    if assessment.judgment in _JUDGED:
        remarks.append(f"the agent found the last result {_JUDGED[assessment.judgment]}")
    progress = click.style(assessment.progress.value, fg=_COLOURS.get(assessment.progress), bold=True)
    return f"{progress}: {'; '.join(remarks)}" if remarks else progress


def _content(turn: RecordedTurn, *, let_through: bool, is_assessed: bool) -> Iterator[str]:
    answer, sequel = turn.answer, turn.sequel
    parts = [("said", answer.text or answer.reasoning)]
    parts += [("call", f"{call.tool} {call.arguments}") for call in answer.calls]
    if let_through and isinstance(sequel, Step):
        parts += [*(("result", result.text or "(empty)") for result in sequel.results), ("reply", sequel.reply)]
    elif isinstance(sequel, Task) and is_assessed:  # a message that only sent the agent back
        parts.append(("reply", sequel.text))
    for label, text in parts:
        if text:
            yield f"      {click.style(label.ljust(6), dim=True)}  {_line(text)}"


def _task(text: str) -> str:
    return click.style(f"Task  {_line(text)}", bold=True)


def _line(text: str) -> str:
    return printable(one_line(text, LINE))
