"""What the guard would have done to each run of a transcript, under each thing that a model could have said.

Replay has no model to ask. So it goes on as if no opinion had come, and from the first opinion or offer on it also
plays the run in each other way of `Play`. A stop is sure if all of them have it.
"""

from array import array
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.recording import RecordedTurn
from loopstop.analysis.replay import EmbedFunction, Player, ReplayedAnswer, Surroundings, enforced
from loopstop.analysis.transcripts import Origin, Transcript
from loopstop.guard.history.excerpts import one_line
from loopstop.guard.history.steps import Message, Role
from loopstop.guard.plays import Play
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.verdicts import Reason

TASK_SHOWN = 100  # characters
UNPRICED = -1
MAX_DEFERRED = 256  # turns

_LETS_THROUGH = (Action.PASS, Action.NOTICE)
_PLAYS = tuple(Play)
_LENIENT = (Play.WORKING, Play.DECLARED)
_OPINIONS = {Play.WORKING: Opinion.WORKING, Play.STUCK: Opinion.STUCK}


class Stop(Struct, frozen=True):
    position: int
    reason: Reason
    finding: str


class ReplayedRun(Struct):
    """A run, or the whole of a plain transcript. Positions count the transcript's answers from 0."""

    start: int
    end: int  # after its last answer
    at: float
    task: str
    # Each is the first, in the assumed play.
    notice: int | None = None
    asked: int | None = None
    refusal: int | None = None
    reason: Reason = Reason.NONE  # this and finding: of the last thing that the guard did there
    finding: str = ""
    stops: dict[Play, Stop] = {}

    @property
    def acts(self) -> list[int]:
        """The positions at which the guard would have done something."""
        firsts = (self.notice, self.asked, self.refusal, *(stop.position for stop in self.stops.values()))
        return [position for position in firsts if position is not None]


class ReplayedTranscript(Struct):
    """What replay made of one transcript: a few numbers for each step, and the runs that the guard touched."""

    id: str
    origin: Origin
    recorded_outcome: str
    keys: "array[int]"
    tokens: "array[int]"
    money: "array[int]"  # or `UNPRICED`
    skipped: bytearray  # the plays in which the step comes after a stop
    runs: list[ReplayedRun]  # those that the guard would have touched
    is_estimated: bool = False  # some of the tokens are estimates


def surroundings_of(transcript: Transcript, policy: Policy, embed: EmbedFunction | None, play: Play) -> Surroundings:
    is_last_word, opinion = partial(transcript.is_last_word, policy), _OPINIONS.get(play, Opinion.FAILED)
    if play in (Play.DECLARED, Play.UNDECLARED):
        policy = replace(enforced(policy), opinion=enforced(policy).for_subscription().opinion)
    return Surroundings(policy, embed, is_last_word, lambda *_: opinion, lambda _: play is Play.DECLARED)


def outcome_of(
    transcript: Transcript, policy: Policy, embed: EmbedFunction | None, only: Play | None
) -> ReplayedTranscript:
    """Without `only`, the run is played in every way."""
    surroundings = partial(surroundings_of, transcript, policy, embed)
    plays = _Plays(Player(transcript.recording, surroundings(only or Play.ASSUMED)), None if only else surroundings)
    builder = _OutcomeBuilder(transcript)
    for turn in transcript.recording.turns:
        builder.add(turn, plays.offer(turn))
    for play, replayed in plays.repeat_refused():
        builder.add_act(play, replayed)
    return builder.close()


class _Plays:
    """Runs all plays. The others fork from the assumed one at an opinion or an offer, until its evidence is reset."""

    def __init__(self, player: Player, surroundings: Callable[[Play], Surroundings] | None) -> None:
        """Without `surroundings` it never forks."""
        self._player, self._surroundings = player, surroundings
        self._forks: dict[Play, Player] = {}
        self._deferred: list[RecordedTurn] = []  # turns that the lenient plays have not been offered yet
        self._has_refused = False  # the assumed play has refused or stopped since the fork

    def offer(self, turn: RecordedTurn) -> dict[Play, ReplayedAnswer]:
        replayed = self._player.offer(turn)
        by_play = dict.fromkeys(_PLAYS, replayed)
        if replayed.is_fresh:
            self._forks, self._deferred, self._has_refused = {}, [], False
        if self._forks:
            by_play |= {play: fork.offer(turn) for play, fork in self._forks.items() if play not in _LENIENT}
            self._deferred.append(turn)
            # The lenient plays only hold the guard back, so they matter only once the assumed one refuses or stops.
            self._has_refused |= replayed.action not in _LETS_THROUGH
            if self._has_refused or len(self._deferred) == MAX_DEFERRED:
                by_play |= {play: [*map(self._forks[play].offer, self._deferred)][-1] for play in _LENIENT}
                self._deferred = []
        elif self._surroundings and (replayed.asked or replayed.was_offered):
            for play in _PLAYS[1:]:
                self._forks[play], by_play[play] = self._player.fork(self._surroundings(play))
        return by_play

    def repeat_refused(self) -> Iterable[tuple[Play, ReplayedAnswer]]:
        assumed = [replayed for _, replayed in self._player.repeat_refused()]
        for play in _PLAYS:
            is_apart = play in self._forks and not (play in _LENIENT and self._deferred)
            own = [replayed for _, replayed in self._forks[play].repeat_refused()] if is_apart else assumed
            yield from ((play, replayed) for replayed in own)


class _OutcomeBuilder:
    """Collects what happened to each turn into a `ReplayedTranscript`."""

    def __init__(self, transcript: Transcript) -> None:
        columns = array("q"), array("q"), array("q")
        self._outcome = ReplayedTranscript(
            transcript.id, transcript.origin, transcript.outcome, *columns, bytearray(), []
        )
        self._is_session = transcript.recording.is_session
        self._run: ReplayedRun | None = None
        self._last_messages: Iterable[Message] = ()  # since the last answer

    def add(self, turn: RecordedTurn, by_play: dict[Play, ReplayedAnswer]) -> None:
        outcome, assumed = self._outcome, by_play[Play.ASSUMED]
        if self._run is None or (self._is_session and assumed.run != self._run.start):
            self._end_run()
            said = [message.text for message in turn.opening or self._last_messages if message.role is Role.USER]
            task = one_line(said[-1], TASK_SHOWN) if said else ""
            self._run = ReplayedRun(assumed.position, assumed.position, turn.asked_at, task)
        self._run.end, self._last_messages, skipped = assumed.position + 1, turn.messages, 0
        for play, replayed in by_play.items():
            if replayed.is_skipped:
                skipped |= 0 if replayed.is_locked else play
            elif replayed.run_state.state or replayed.asked or replayed.notices:
                self.add_act(play, replayed)
        outcome.keys.append(turn.key)
        outcome.tokens.append(turn.spend.tokens)
        outcome.money.append(UNPRICED if turn.charge.money is None else turn.charge.money)
        outcome.skipped.append(skipped)
        outcome.is_estimated |= turn.usage.estimated

    def add_act(self, play: Play, replayed: ReplayedAnswer) -> None:
        run, position, run_state = self._run, replayed.position, replayed.run_state
        assert run
        if replayed.action in ENDINGS:
            run.stops.setdefault(play, Stop(position, run_state.reason, run_state.finding))
        if play is not Play.ASSUMED:
            return
        if run_state.state:
            run.reason, run.finding = run_state.reason, run_state.finding
        if replayed.notices and run.notice is None:
            run.notice = position
        if replayed.asked and run.asked is None:
            run.asked = position
        if replayed.action is Action.REFUSAL and run.refusal is None:
            run.refusal = position

    def close(self) -> ReplayedTranscript:
        self._end_run()
        return self._outcome

    def _end_run(self) -> None:
        if self._run and self._run.acts:
            self._outcome.runs.append(self._run)
