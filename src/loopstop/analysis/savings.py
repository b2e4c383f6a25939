"""Adds up the outcomes of many transcripts. A step, or a run, that several files have counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

from loopstop.analysis.outcomes import UNPRICED, ReplayedRun, ReplayedTranscript
from loopstop.analysis.repeats import Repeats
from loopstop.analysis.skipped import Skipped
from loopstop.guard.plays import Play


class Amount(Struct, frozen=True):
    steps: int = 0
    tokens: int = 0
    money: int = 0
    unpriced: int = 0  # those of the tokens that `money` leaves out

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(*map(sub, astuple(self), astuple(other)))


class TouchedRun(Struct):
    """A run that the guard would have touched."""

    transcript: str  # its id
    recorded_outcome: str
    steps: int  # of the whole transcript
    run: ReplayedRun
    # The step at which a run is stopped is still paid for, as its closing answer.
    skipped: Skipped[Amount]

    def is_ended(self, play: Play) -> bool:
        """The plays may divide the steps into runs differently, so an earlier run's stop can end this one too."""
        return play in self.run.stops or self.skipped.saved_in(play).steps > 0

    @property
    def is_surely_ended(self) -> bool:
        return all(map(self.is_ended, Play))


class Share(Struct, frozen=True):
    """What one transcript adds."""

    spent: Amount
    saved: Amount  # in the assumed play
    repeated_steps: int
    runs: list[ReplayedRun]


class Savings:
    def __init__(self) -> None:
        self.spent = Amount()
        self.is_estimated = False
        self.transcripts = self.subagents = self.repeated_steps = 0  # `transcripts` are the plain ones
        self.sessions: set[str] = set()
        self.recorded_outcomes: Counter[str] = Counter()
        self.touched: list[TouchedRun] = []
        self._by_first_step: dict[int, TouchedRun] = {}
        self._repeats = Repeats()

    def add(self, outcome: ReplayedTranscript) -> Share:
        is_new = [session is None for session in self._repeats.take(outcome.origin, outcome.keys)]
        new = [position for position, each in enumerate(is_new) if each]
        spent, origin, saved, runs = _amount(outcome, new), outcome.origin, Amount(), []
        self.spent += spent
        self.repeated_steps += len(is_new) - len(new)
        self.is_estimated |= outcome.is_estimated and bool(new)
        if not origin.session:
            self.transcripts += 1
        else:
            self.sessions.add(origin.session)
            self.subagents += origin.is_subagent and bool(new)
        if outcome.recorded_outcome:
            self.recorded_outcomes[outcome.recorded_outcome] += 1
        for run in outcome.runs:
            own = [position for position in range(run.start, run.end) if is_new[position]]
            if own and (touched := self._touched(outcome, run, is_new)):
                runs.append(run)
                saved += _add_savings(touched, outcome, own)
        return Share(spent, saved, len(is_new) - len(new), runs)

    def _touched(self, outcome: ReplayedTranscript, run: ReplayedRun, is_new: list[bool]) -> TouchedRun | None:
        """A run that several files have is listed once, as the file with the most stops has it."""
        key = outcome.keys[run.start]
        if touched := self._by_first_step.get(key):
            if len(run.stops) >= len(touched.run.stops):
                touched.transcript, touched.steps, touched.run = outcome.id, len(is_new), run
            return touched
        if not run.stops and not any(is_new[position] for position in run.acts):
            return None
        touched = TouchedRun(outcome.id, outcome.recorded_outcome, len(is_new), run, Skipped(Amount()))
        self.touched.append(touched)
        if key:
            self._by_first_step[key] = touched
        return touched


def _add_savings(touched: TouchedRun, outcome: ReplayedTranscript, positions: list[int]) -> Amount:
    """Returns what the assumed play saves."""
    by_plays = defaultdict(list)
    for position in positions:
        by_plays[outcome.skipped[position]].append(position)
    for plays, steps in by_plays.items():
        touched.skipped.add(plays, _amount(outcome, steps))
    return _amount(outcome, (each for each in positions if outcome.skipped[each] & Play.ASSUMED))


def _amount(outcome: ReplayedTranscript, positions: Iterable[int]) -> Amount:
    steps = tokens = money = unpriced = 0
    for position in positions:
        steps += 1
        tokens += outcome.tokens[position]
        if outcome.money[position] == UNPRICED:
            unpriced += outcome.tokens[position]
        else:
            money += outcome.money[position]
    return Amount(steps, tokens, money, unpriced)
