"""What the guard would have done to each run of a transcript, under each thing that an opinion could have said.

Replay has no model to ask. So it goes on as if no opinion had come, and from the first one that is sought it
also plays the run with every opinion WORKING, and with every opinion STUCK. A stop is sure if all three have it.
"""

from array import array
from collections.abc import Iterable
from enum import IntEnum
from functools import partial

from msgspec import Struct

from loopstop.analysis.recording import RecordedTurn
from loopstop.analysis.replay import EmbedFunction, Player, ReplayedAnswer, Surroundings
from loopstop.analysis.transcripts import Origin, Transcript
from loopstop.guard.history.excerpts import one_line
from loopstop.guard.history.steps import Message, Role
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.verdicts import Reason

TASK_SHOWN = 100  # characters
UNPRICED = -1
MAX_DEFERRED = 256  # turns

_LETS_THROUGH = (Action.PASS, Action.NOTICE)


class Play(IntEnum):
    """A way to play a run, as a bit. Where the caller says what the opinions are, all three are the same."""

    ASSUMED = 1  # as the caller says, or else without an opinion
    WORKING = 2  # every opinion is WORKING
    STUCK = 4  # every opinion is STUCK


_PLAYS = tuple(Play)
EVERY_PLAY = sum(Play)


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


def player_of(transcript: Transcript, policy: Policy, embed: EmbedFunction | None, opinion: Opinion | None) -> Player:
    """`opinion` is what every opinion says. If it is None, no opinion comes."""
    assumed, is_last_word = opinion or Opinion.FAILED, partial(transcript.is_last_word, policy)
    return Player(transcript.recording, Surroundings(policy, embed, is_last_word, lambda *_: assumed))


def outcome_of(
    transcript: Transcript, policy: Policy, embed: EmbedFunction | None, opinion: Opinion | None
) -> ReplayedTranscript:
    """`opinion` is what every opinion says. If it is None, the run is played in all three ways."""
    plays = _Plays(player_of(transcript, policy, embed, opinion), may_fork=opinion is None)
    builder = _OutcomeBuilder(transcript)
    for turn in transcript.recording.turns:
        builder.add(turn, plays.offer(turn))
    for play, replayed in plays.repeat_refused():
        builder.add_act(play, replayed)
    return builder.close()


class _Plays:
    """Runs the three plays. The other two fork from the assumed one at an opinion, until its evidence is reset."""

    def __init__(self, player: Player, *, may_fork: bool) -> None:
        self._player, self._may_fork = player, may_fork
        self._forks: dict[Play, Player] = {}
        self._deferred: list[RecordedTurn] = []  # turns that the WORKING play has not been offered yet
        self._has_refused = False  # the assumed play has refused or stopped since the fork

    def offer(self, turn: RecordedTurn) -> dict[Play, ReplayedAnswer]:
        replayed = self._player.offer(turn)
        by_play = dict.fromkeys(_PLAYS, replayed)
        if replayed.is_fresh:
            self._forks, self._deferred, self._has_refused = {}, [], False
        if self._forks:
            by_play[Play.STUCK] = self._forks[Play.STUCK].offer(turn)
            self._deferred.append(turn)
            # WORKING only holds the guard back, so that play matters only once the assumed one refuses or stops.
            self._has_refused |= replayed.action not in _LETS_THROUGH
            if self._has_refused or len(self._deferred) == MAX_DEFERRED:
                by_play[Play.WORKING] = self._catch_up()
        elif replayed.asked and self._may_fork:
            for play, opinion in ((Play.STUCK, Opinion.STUCK), (Play.WORKING, Opinion.WORKING)):
                self._forks[play], by_play[play] = self._player.fork(opinion)
        return by_play

    def _catch_up(self) -> ReplayedAnswer:
        *_, replayed = map(self._forks[Play.WORKING].offer, self._deferred)
        self._deferred = []
        return replayed

    def repeat_refused(self) -> Iterable[tuple[Play, ReplayedAnswer]]:
        assumed = [replayed for _, replayed in self._player.repeat_refused()]
        for play in _PLAYS:
            is_apart = play in self._forks and not (play is Play.WORKING and self._deferred)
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
