"""The answer that ends a run: the model's closing words, or a summary of its steps."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.excerpts import one_line
from loopstop.guard.history.steps import Answer, Call, Step
from loopstop.guard.progress.assess import with_results
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.progress.failures import outcome_of
from loopstop.guard.spending.budgets import SUBJECTS
from loopstop.guard.spending.windows import SUBJECT
from loopstop.guard.wording.notices import FINISH_ARGUMENT, FINISH_TOOL

MARK = "[loopstop]"
MAX_FOUND = 5
MAX_TRIED = 6

# With its tools taken away, a model may write its next call out as text.
_CALL_MARKUP = re.compile(r"<\|?(?:tool_calls?|function[=_ ]|invoke )|\[TOOL_CALLS\]|DSML")
_SHOW = re.compile(r"loopstop show (\d{1,20})")
_TEXT_ACTION = re.compile(r"```|<code>|^\W{0,4}Action\b[ \d]{0,4}:", re.MULTILINE)


def mark(finding: str) -> str:
    return f"{MARK} This run was stopped before it was done. {finding}"


def error(finding: object, stop_message: str | None, going_on: str = "") -> str:
    """The message for a request that is turned away. A program reads it, so it always gives the cause."""
    return f"{stop_message} {finding}" if stop_message else f"{MARK} {finding} {going_on}".rstrip()


def next_steps(run: int, *, is_barred: bool) -> str:
    """An agent with a shell reads this too, so it must not name the command that lifts an operator's stop."""
    going_on = "Once that is lifted, send a new message to go on." if is_barred else "Send a new message to go on."
    return f"{going_on} For details: loopstop show {run}"


def runs_named_in(text: str) -> tuple[int, ...]:
    """Reads our own `next_steps` where an agent has passed them on."""
    return tuple(map(int, _SHOW.findall(text)))


def is_budget_stop(text: str) -> bool:
    """Reads our own mark in a saved answer: whether a budget ended the run."""
    line = text.partition(MARK)[2].partition("\n")[0]
    return any(subject.removeprefix("Team {owner}") in line for subject in (*SUBJECTS.values(), SUBJECT))


def finish_text(answer: Answer) -> str:
    """What the model gave the `finish` tool."""
    for call in answer.calls:
        if call.tool == FINISH_TOOL:
            try:
                given = msgspec.json.decode(call.arguments.encode(errors="replace"), type=dict[str, object])
            except (msgspec.MsgspecError, RecursionError):
                return ""
            text = given.get(FINISH_ARGUMENT, given or "")
            return text.strip() if isinstance(text, str) else msgspec.json.encode(text).decode()
    return ""


def is_another_action(text: str, *, acts_in_text: bool) -> bool:
    """Whether text that should have closed the run goes on with it."""
    return bool(_CALL_MARKUP.search(text) or (acts_in_text and _TEXT_ACTION.search(text)))


def summary_of_steps(steps: Sequence[Step]) -> str:
    """What the run found, what it tried and what failed last, in its own words alone."""
    tried: Counter[str] = Counter()
    found: dict[str, str] = {}
    failure = thought = ""
    for step in steps:
        calls, said = planned_in(step.answer)
        thought = said if step.answer.text and said.strip() else thought
        for action, text, outcome in _exchanges(calls, step):
            tried[action] += 1
            if outcome is not CallOutcome.OK:
                failure = f"{action}: {text}"
            elif text:
                found.setdefault(text, action)
    if not tried:
        return ""
    sections = [
        _listed("What it found", [f"{action}: {text}" for text, action in found.items()][-MAX_FOUND:] or ["Nothing."]),
        _listed("What it tried", _attempts(tried)),
    ]
    if failure:
        sections.append(_listed("What failed last", [failure]))
    if thought:
        sections.append(_listed("Its last note", [one_line(thought, 300)]))
    return "\n\n".join(sections)


def _exchanges(calls: Sequence[Call], step: Step) -> Iterator[tuple[str, str, CallOutcome]]:
    for call, result in with_results(calls, step):
        yield one_line(f"{call.tool} {call.arguments}", 120), one_line(result.text, 300), outcome_of(result)


def _attempts(tried: Counter[str]) -> list[str]:
    lines = [action if times == 1 else f"{action} ({times} times)" for action, times in tried.most_common(MAX_TRIED)]
    return lines if len(tried) <= MAX_TRIED else [*lines, f"and {len(tried) - MAX_TRIED} more"]


def _listed(heading: str, lines: Sequence[str]) -> str:
    return "\n- ".join([f"{heading}:", *lines])
