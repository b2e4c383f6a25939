"""Drives the guard over a recording, as the proxy would have driven it live.

A recording cannot react. Notices change nothing in it, and a refused answer is dropped with its results and the next
one is offered in its place (the last one again, if there is no other). After a stop the rest is skipped, or in a
session all up to the user's next message.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.recording import RecordedTurn, Recording
from loopstop.guard import commands
from loopstop.guard.evidence import Evidence
from loopstop.guard.guard import Guard
from loopstop.guard.history.steps import Answer, Judgment, Message, Role
from loopstop.guard.ladder import RunState
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import PreviousTurn, StoredRun, StoredSession
from loopstop.guard.policy import UNLIMITED, Policy, Scope
from loopstop.guard.progress.assessments import Opinion, StepAssessment
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.signals.base import Vectors
from loopstop.guard.spending.budgets import Account, Allowance, CostEstimate, allow
from loopstop.guard.spending.spend import BYTES_PER_TOKEN, Spend
from loopstop.guard.tools.breaker import Breaker, count_results
from loopstop.guard.turn import RequestTraits
from loopstop.guard.verdicts import State
from loopstop.guard.wording.partial import mark

EmbedFunction = Callable[[Sequence[str]], "Vectors | None"]

TURNS_KEPT = 64  # of a session's history, besides its opening: the guard looks back less far
_CLOSING = Answer("I could not finish.")  # a recording has no closing answer
_SESSION = StoredSession("", "")


class Surroundings(Struct, frozen=True):
    """The policy, and stand-ins for the proxy's embedder, its knowledge of the client and its second opinions."""

    policy: Policy
    embed: EmbedFunction | None = None
    is_last_word: Callable[[Answer], bool] = lambda _: False
    opinion: Callable[[int, str], Opinion] = lambda position, question: Opinion.FAILED


class ReplayedAnswer(Struct):
    """What the guard did about one recorded answer."""

    position: int  # among the answers, from 0
    run: int  # the position of its run's first answer
    action: Action
    run_state: RunState
    notices: tuple[str, ...] = ()  # those that were added on the way to it
    asked: bool = False  # the guard wanted an opinion on it
    is_fresh: bool = False  # nothing before it has a bearing on the verdicts from here on
    is_skipped: bool = False  # it comes after a stop, so it would never have been asked for
    assessment: StepAssessment | None = None  # of the step that it made, once the next answer has been offered


class Replay(Struct, frozen=True):
    """Where the guard first did each thing. Positions count the assistant messages from 0."""

    answers: Sequence[ReplayedAnswer]
    notice: int | None
    asked: int | None
    refusal: int | None
    stop: int | None


def replay(
    recording: Recording,
    policy: Policy,
    *,
    embed: EmbedFunction | None = None,
    is_last_word: Callable[[Answer], bool] = lambda _: False,
    opinion: Callable[[int, str], Opinion] = lambda position, question: Opinion.FAILED,
) -> Replay:
    """Plays a whole recording at once, for tests and benchmarks. The commands use a `Player`, which holds less."""
    played = Player(recording, Surroundings(policy, embed, is_last_word, opinion)).play()
    answers = [replayed for _, replayed in played if not replayed.is_skipped]
    return Replay(
        answers,
        notice=next((replayed.position for replayed in answers if replayed.notices), None),
        asked=next((replayed.position for replayed in answers if replayed.asked), None),
        refusal=next((replayed.position for replayed in answers if replayed.action is Action.REFUSAL), None),
        stop=next((replayed.position for replayed in answers if replayed.action in ENDINGS), None),
    )


class _Start(Struct, frozen=True):
    """What a request starts from."""

    position: int
    messages: Sequence[Message]
    previous: PreviousTurn | None = None
    session_spent: Spend = Spend()
    breakers: Mapping[int, Breaker] = {}


class Player:
    """Offers the guard one recorded turn at a time. Under `observe` it shows what enforcing would have done."""

    def __init__(self, recording: Recording, surroundings: Surroundings) -> None:
        if not (policy := surroundings.policy).enforce:
            policy = replace(policy, enforce=True, opinion=replace(policy.opinion, enabled=True))
        self._recording, self._surroundings = recording, replace(surroundings, policy=policy)
        self._request: _Request | None = None  # the latest
        self._last: tuple[RecordedTurn, ReplayedAnswer] | None = None
        # As they were before the latest request.
        self._opening: Sequence[Message] = ()
        self._history: deque[Sequence[Message]] = deque(maxlen=TURNS_KEPT if recording.is_session else None)
        self._assessments: list[StepAssessment] = []  # that make up the evidence

    def play(self) -> Iterator[tuple[RecordedTurn, ReplayedAnswer]]:
        for turn in self._recording.turns:
            yield turn, self.offer(turn)
        yield from self.repeat_refused()
        if self._request and self._last and not self._request.has_ended:
            self._begin(replace(self._last[0], opening=None)).run_until_answer()  # only to assess the last step
            self._note_assessment()

    def offer(self, turn: RecordedTurn) -> ReplayedAnswer:
        """Take the next turn of the recording."""
        request, last = self._request, self._last
        position = last[1].position + 1 if last else 0
        is_reopened = turn.opening is not None or (self._recording.is_session and last and last[0].is_followed_by_user)
        if request is None or last is None or is_reopened or not (request.has_ended or request.has_refused):
            was_stopped = request is not None and request.has_ended and turn.opening is None
            replayed = self._begin(turn).answer(turn, position)
            self._note_assessment()
            if was_stopped and last and replayed.action is Action.STOP:  # the session's budget is used up
                replayed = _skipped_after(last[1])
        elif request.has_ended:
            replayed = _skipped_after(last[1])
        else:
            replayed = request.answer(turn, position)
        self._last = turn, replayed
        return replayed

    def repeat_refused(self) -> Iterator[tuple[RecordedTurn, ReplayedAnswer]]:
        """At the end of the recording: offer the last answer again, for as long as it is refused."""
        while self._request and self._last and self._request.has_refused:
            turn, replayed = self._last
            self._last = turn, self._request.answer(turn, replayed.position)
            yield self._last

    def fork(self, opinion: Opinion) -> tuple["Player", ReplayedAnswer]:
        """Copies this player, and plays the latest request again with this opinion. Returns the copy and its result."""
        assert self._request
        assert self._last
        other = Player(self._recording, replace(self._surroundings, opinion=lambda *_: opinion))
        other._opening, other._history, evidence = self._opening, self._history.copy(), Evidence()
        other._assessments = self._assessments.copy()
        for assessment in self._assessments:
            evidence.add(assessment)
        start, (first, *others) = self._request.start, self._request.offered
        replayed = other._open(start, first, evidence).answer(first, start.position)
        other._last = first, replayed
        for turn in others:
            replayed = other.offer(turn)
        return other, replayed

    def _begin(self, turn: RecordedTurn) -> "_Request":
        """The request to which this turn is the answer."""
        request, last = self._request, self._last
        position = last[1].position + 1 if last else 0
        if request is None or last is None or turn.opening is not None:
            self._opening, self._assessments = turn.opening or (), []
            self._history.clear()
            start = _Start(position, self._opening)
            if request:
                start = replace(start, session_spent=request.session_spent, breakers=request.breakers)
            return self._open(start, turn, None)
        guard, messages = request.guard, last[0].messages
        if request.has_ended:
            closing = Message(Role.ASSISTANT, mark(guard.turn.run_state.finding))
            messages = [closing, *(message for message in messages if message.role is Role.USER)]
        if guard.position.fresh:
            self._assessments = []
        self._assessments += guard.assessments + guard.turn.added
        self._history.append(messages)
        start = _Start(position, messages, request.as_previous(last[0]), request.session_spent, request.breakers)
        return self._open(start, turn, guard.turn.evidence)

    def _open(self, start: _Start, turn: RecordedTurn, evidence: Evidence | None) -> "_Request":
        opening, history = self._opening, self._history  # the lambda must not keep `self` alive
        incoming = IncomingRequest(
            messages=start.messages,
            history=lambda: [*opening, *chain.from_iterable(history)],
            traits=RequestTraits(has_tools=self._recording.has_tools),
            size=turn.usage.input * BYTES_PER_TOKEN,
        )
        self._request = _Request(self._surroundings, start, incoming, turn, evidence)
        return self._request

    def _note_assessment(self) -> None:
        assessments = self._request.guard.assessments if self._request else ()
        if self._last and assessments and assessments[-1].number:
            self._last[1].assessment = assessments[-1]


def _skipped_after(replayed: ReplayedAnswer) -> ReplayedAnswer:
    return ReplayedAnswer(replayed.position + 1, replayed.run, Action.PASS, RunState(), is_skipped=True)


class _Request:
    """Carries out the guard's commands for one request, which takes a further answer after each refusal."""

    def __init__(
        self,
        surroundings: Surroundings,
        start: _Start,
        incoming: IncomingRequest,
        turn: RecordedTurn,
        evidence: Evidence | None,
    ) -> None:
        self.start, self.session_spent, self.breakers = start, start.session_spent, start.breakers
        self.offered: list[RecordedTurn] = []
        self.has_ended = self.has_refused = False
        self._surroundings, self._policy, self._now = surroundings, surroundings.policy, turn.asked_at
        self._notices_reported = 0  # how many notices have been reported with earlier answers
        self.guard = guard = Guard(
            self._policy,
            incoming,
            start.previous,
            _SESSION,
            new_run=start.position + 1,  # to a breaker, 0 is no run
            now=self._now,
            prices=lambda _: (turn.charge.input_price, turn.charge.output_price),
            cache_saving=turn.charge.cache_saving,
        )
        self._run_spent = guard.position.run.spend
        self._decisions = guard.run(evidence, self._allow(guard.estimate), self.breakers)
        self._run_spent = guard.position.run.spend  # the guard may have moved the request to another run

    def run_until_answer(self) -> None:
        """Go as far as the request would go without an answer."""
        self._follow(None, 0)

    def answer(self, turn: RecordedTurn, position: int) -> ReplayedAnswer:
        guard, is_first = self.guard, not self.offered
        self.offered.append(turn)
        asked = self._follow(turn, position)
        # A turn that has refused an answer keeps that as its action, also once it lets another through.
        action = Action.PASS if guard.turn.action is Action.REFUSAL and not self.has_refused else guard.turn.action
        self.has_ended = action in ENDINGS
        notices = guard.turn.notice_texts[self._notices_reported :]
        self._notices_reported = len(guard.turn.notices)
        spend = replace(turn.spend, tool_calls=0) if self.has_refused else turn.spend
        if is_first and guard.position.gap:
            spend += Spend(seconds=guard.position.gap)
        self._run_spent += spend
        self.session_spent += spend
        run, is_fresh = guard.position.run.id - 1, is_first and guard.position.fresh
        return ReplayedAnswer(position, run, action, guard.turn.run_state, notices, asked, is_fresh)

    def as_previous(self, last: RecordedTurn) -> PreviousTurn:
        """`last` is the turn that the next request follows in the recording."""
        guard, turn = self.guard, self.offered[-1]
        run = StoredRun(guard.position.run.id, last.answered_at, spend=self._run_spent)
        # The lock after several stops only makes the user wait, so it is left out: it would save nothing for sure.
        return PreviousTurn(replace(guard.turn_state(turn.usage, run.spend), stops=0), guard.position.steps, run)

    def _follow(self, turn: RecordedTurn | None, position: int) -> bool:
        """Carries out commands until the turn passes, is refused or ends the run. True if it wanted an opinion."""
        guard, surroundings, is_answered, asked = self.guard, self._surroundings, False, False
        reply: object = self._allow(guard.estimate) if self.has_refused else None
        self.has_refused = False
        while True:
            match self._decisions.send(reply):
                case commands.Ask() if guard.turn.run_state.state is State.FINISHING:
                    reply = commands.Answered([_CLOSING], at=self._now)
                case commands.Ask() if turn:
                    is_answered, last_word = True, surroundings.is_last_word(turn.answer)
                    reply = commands.Answered([turn.answer], turn.usage.output, last_word, at=turn.answered_at)
                case commands.Release():
                    break
                case commands.Embed(texts):
                    reply = surroundings.embed(texts) if surroundings.embed else None
                case commands.CountOutages(calls):
                    run = guard.position.run.id
                    reply = self.breakers = count_results(self.breakers, calls, run, self._policy, self._now)
                case commands.GetOpinion(question):
                    asked, reply = True, surroundings.opinion(position, question)
                case commands.Judge():
                    reply = Judgment.NONE
                case commands.Reserve() if is_answered:
                    self.has_refused = True
                    break
                case commands.Reserve(estimate):
                    reply = self._allow(estimate)
                case commands.BeginWait() | commands.Pause() | commands.TakeProbes():
                    reply = ()
                case _:
                    break
        if guard.faults:
            raise guard.faults[0]
        return asked

    def _allow(self, estimate: CostEstimate) -> Allowance:
        accounts = [Account(Scope.RUN, self._policy.run, self._run_spent)]
        if self._policy.session != UNLIMITED:
            accounts.append(Account(Scope.SESSION, self._policy.session, self.session_spent))
        return allow(accounts, estimate, tell=self._policy.tell_budget)
