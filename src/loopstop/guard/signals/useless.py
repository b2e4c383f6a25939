"""Judged useless: the agent says that result after result is of no use, and queries again anyway.

After "Judged Useless, Queried Anyway" (arXiv 2610.06191).
"""

import re
import tomllib
from collections.abc import Iterator
from functools import lru_cache
from importlib.resources import files
from itertools import filterfalse

from msgspec import field

from loopstop.guard.confirmation import LEASH, leash_for
from loopstop.guard.history.fingerprints import tool_key
from loopstop.guard.history.steps import Answer, Judgment
from loopstop.guard.policy import BALANCED, Policy
from loopstop.guard.progress.assessments import PHRASE, Progress, StepAssessment, StepKind
from loopstop.guard.signals.base import Signal
from loopstop.guard.verdicts import Finding, Reason, State, Suspicion, Verdict

MAX_THOUGHT = 400  # characters of a thought in which its first two sentences are sought
LAPSE = 4  # a streak is over after more steps of progress than this with no result judged useless

_LANGUAGES = tomllib.loads(files(__package__).joinpath("phrases.toml").read_text("utf-8")).values()
_MEANINGS = ("useless", "absent", "useful")


def _phrases(meaning: str) -> list[str]:
    return [phrase for language in _LANGUAGES for phrase in language.get(meaning, ())]


# This pattern and those of `_pattern` start with a class of characters, which is faster than a look-behind or `\b`.
_SENTENCE_END = re.compile(r"[.!?。！？\n](?:(?<=\w\w[.!?])\s+|(?<=[。！？])|(?<=\n)\n)")  # noqa: RUF001
# A clause that says what the agent will do, or asks a question, judges nothing.
_INTENTION = re.compile(rf"\b(?:{'|'.join(_phrases('intention'))})\b(?:(?!because|since|but )[^\s,;]++\s?| )*+")


def _pattern(meaning: str, *, only_ascii: bool) -> re.Pattern[str]:
    phrases = _phrases(meaning)
    spaced = r"\W(?:{})".format("|".join(filter(str.isascii, phrases)))
    return re.compile(spaced if only_ascii else "|".join([spaced, *(p for p in phrases if not p.isascii())]))


_PATTERNS = {only: [_pattern(meaning, only_ascii=only) for meaning in _MEANINGS] for only in (False, True)}
# The phrases of other scripts are slow to search for, and a text without any of their letters needs no search.
_LETTERS = {letter for meaning in _MEANINGS for phrase in _phrases(meaning) for letter in phrase}
_OTHER_LETTER = re.compile(f"[{''.join(filterfalse(str.isascii, _LETTERS))}]")


def judgment_of(answer: Answer) -> Judgment:
    return judgment_in(answer)[0]


def judgment_in(answer: Answer) -> tuple[Judgment, bool]:
    """How the answer's first two sentences judge the result before it, and whether they only say "nothing found"."""
    for thought in filter(None, (answer.text, answer.reasoning)):
        if said := _said_in(thought[:MAX_THOUGHT]):
            return said
    return Judgment.NONE, False


@lru_cache(maxsize=256)  # an answer is read when it is relayed, and again when the next request brings its result
def _said_in(thought: str) -> tuple[Judgment, bool] | None:
    opening = "; ".join(_SENTENCE_END.split(thought.lstrip(), 2)[:2]).lower()
    # The patterns need a character before their first word.
    opening = " " + _INTENTION.sub("", opening.replace("\u2019", "'").replace("n't", " not"))
    useless, absent, useful = _PATTERNS[opening.isascii() or not _OTHER_LETTER.search(opening)]
    if (is_judged := useless.search(opening)) or absent.search(opening):
        return Judgment.USELESS, not is_judged
    return (Judgment.USEFUL, False) if useful.search(opening) else None


class Useless(Signal):
    _streak: dict[str, int] = field(default_factory=dict)  # results judged useless, by tool
    _longest: dict[str, int] = field(default_factory=dict)  # the most that each tool has had in one streak
    _unjudged: str | None = None  # the tool of the last step, whose result the next thought will judge
    _quiet: int = 0  # steps of progress since a result was judged useless
    _absences: int = 0  # judgments in the streak that only said "nothing found"

    def add(self, assessment: StepAssessment) -> None:
        if not assessment.is_step:
            return
        if self._unjudged is not None:
            self._count(assessment.judgment, self._unjudged)
            self._absences += assessment.reports_absence
        self._unjudged = _tool_to_judge(assessment)
        if self._unjudged is not None and assessment.judged is not Judgment.NONE:
            self._count(assessment.judged, self._unjudged)
            self._unjudged = None
        self._quiet += assessment.progress is Progress.PROGRESS
        if self._quiet > LAPSE and self._streak:
            self._streak.clear()
        self._absences = self._absences if self._streak else 0

    def _count(self, judgment: Judgment, tool: str) -> None:
        if judgment is Judgment.USEFUL:
            self._streak.clear()
        elif judgment is Judgment.USELESS:
            self._quiet = 0
            self._streak[tool] = self._streak.get(tool, 0) + 1
            self._longest[tool] = max(self._longest.get(tool, 0), self._streak[tool])

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        limit = policy.useless_streak
        for tool, longest in self._longest.items():
            if longest >= limit and (backup := policy.tool(tool).backup):
                finding = Finding(
                    "{streak} results in a row from {tool} were judged useless, so it is retired.",
                    {"streak": longest, "tool": tool},
                )
                yield Verdict(
                    Reason.USELESS, State.ADVISED, finding, f"Use {backup} instead.", frozenset({tool_key(tool)})
                )
        if self._streak:
            streak = sum(count for tool, count in self._streak.items() if not policy.tool(tool).backup)
            if streak and streak >= limit - 1:
                state = State.FINISHING if streak >= limit else State.WARNED
                finding = Finding("{streak} results in a row were judged useless.", {"streak": streak})
                # Finding nothing may be the point, as in an audit, so a streak that relies on it needs confirmation.
                is_outright = streak - self._absences >= min(streak, limit)
                leash = leash_for(limit, BALANCED.useless_streak, LEASH, policy)
                suspicion = Suspicion(streak, leash, is_lasting=True) if leash and not is_outright else None
                yield Verdict(Reason.USELESS, state, finding, suspicion=suspicion)


def _tool_to_judge(assessment: StepAssessment) -> str | None:
    """The step's tool, or None if a useless result would not show that the tool is of no use."""
    if not assessment.traces or assessment.traces[0].waits or assessment.kind is StepKind.EXEMPT:
        return None
    # Most entries of a list are of no use, and a search for each of them may rightly find nothing.
    if assessment.sifting and (assessment.kind is StepKind.NAMED or assessment.traces[0].form != PHRASE):
        return None
    return assessment.calls[0].tool if assessment.calls else ""
