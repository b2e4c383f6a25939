"""Plays a recording through the engine, over memory, as the proxy would have played it live.

A recording cannot react. Notices change nothing in it, and a refused answer is dropped with its results and the next
one is offered in its place (the last one again, if there is no other). After a stop the rest is skipped, or in a
session all up to the user's next message.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.recording import RecordedTurn, Recording
from loopstop.engine.bill import Bill
from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.cache import CachedLineage, LineageCache
from loopstop.engine.caller import Caller
from loopstop.engine.engine import Engine
from loopstop.engine.turn import Turn
from loopstop.guard.commands import Answered, Ask, Ending, Fail, GetOpinion, Judge, Release
from loopstop.guard.evidence import Evidence
from loopstop.guard.guard import Recalled
from loopstop.guard.history.steps import Answer, Judgment, Message, Role
from loopstop.guard.ladder import RunState
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.matching import Matcher
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import Match, StoredSession
from loopstop.guard.outcome import Changes, Delivery, Outcome
from loopstop.guard.policy import UNLIMITED, Policy
from loopstop.guard.progress.assessments import Opinion, StepAssessment
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.signals.base import Vectors
from loopstop.guard.spending.spend import BYTES_PER_TOKEN, Usage
from loopstop.guard.steering import RequestTraits
from loopstop.guard.tools.breaker import Breaker
from loopstop.guard.wording.notices import DECLARATION, makes_offer

EmbedFunction = Callable[[Sequence[str]], "Vectors | None"]

MESSAGES_KEPT = 256  # of a session's history, besides its opening: the guard looks back less far
_CLOSING = Answer("I could not finish.")  # a recording has no closing answer


class Surroundings(Struct, frozen=True):
    """The policy, and stand-ins for the proxy's embedder, its knowledge of the client and its second opinions."""

    policy: Policy
    embed: EmbedFunction | None = None
    is_last_word: Callable[[Answer], bool] = lambda _: False
    opinion: Callable[[int, str], Opinion] = lambda position, question: Opinion.FAILED
    declares: Callable[[int], bool] = lambda position: False  # whether the answer to an offer has the words


class ReplayedAnswer(Struct):
    """What the guard did about one recorded answer."""

    position: int  # among the answers, from 0
    run: int  # the position of its run's first answer
    action: Action
    run_state: RunState
    notices: tuple[str, ...] = ()  # those that were added on the way to it
    asked: bool = False  # the guard wanted an opinion on it, or at a checkpoint before it
    is_fresh: bool = False  # nothing before it has a bearing on the verdicts from here on
    is_skipped: bool = False  # it comes after a stop, so it would never have been asked for
    is_locked: bool = False  # the lock turned its task away, which saves nothing: the task can be sent again
    assessment: StepAssessment | None = None  # of the step that it made, once the next answer has been offered

    @property
    def was_offered(self) -> bool:
        """Whether it follows an offer to declare a repetition."""
        return any(map(makes_offer, self.notices))


def enforced(policy: Policy) -> Policy:
    """What an observing policy would be if it were enforced."""
    return policy if policy.enforce else replace(policy, enforce=True, opinion=replace(policy.opinion, enabled=True))


class KnownHistory(list[Message]):
    """A `History` that is never searched for its answers, since the turn before each request is known."""

    previous = ""
    message = list.__getitem__

    def prefix(self, count: int) -> int:
        return 0


class _Start(Struct, frozen=True):
    """What a request starts from."""

    position: int
    previous: Match | None = None
    session: StoredSession | None = None


class Player:
    """Offers the guard one recorded turn at a time. Under `observe` it shows what enforcing would have done."""

    def __init__(self, recording: Recording, surroundings: Surroundings) -> None:
        policy = replace(surroundings.policy, day=UNLIMITED, month=UNLIMITED)  # only the store counts those
        self._recording, self._surroundings = recording, replace(surroundings, policy=enforced(policy))
        self._request: _Request | None = None  # the latest
        self._last: tuple[RecordedTurn, ReplayedAnswer] | None = None
        self._run = (0, 0)  # the id of the latest run, and the position of its first answer
        # As they were before the latest request.
        self._history, self._opening_length = KnownHistory(), 0
        self._assessments: list[StepAssessment] = []  # that make up the evidence
        self._lineages = LineageCache(inf)

    @property
    def _outcome(self) -> Outcome:
        assert self._request
        return self._request.outcome

    def play(self) -> Iterator[tuple[RecordedTurn, ReplayedAnswer]]:
        for turn in self._recording.turns:
            yield turn, self.offer(turn)
        yield from self.repeat_refused()
        if self._request and self._last and not self._request.has_ended:
            self._begin(replace(self._last[0], opening=None)).offer(None, 0)  # only to assess the last step
            self._note_assessment()

    def offer(self, turn: RecordedTurn) -> ReplayedAnswer:
        """Take the next turn of the recording."""
        request, last = self._request, self._last
        position = last[1].position + 1 if last else 0
        is_reopened = turn.opening is not None or (self._recording.is_session and last and last[0].is_followed_by_user)
        if request is None or last is None or is_reopened or not (request.has_ended or request.has_refused):
            was_stopped = request is not None and request.has_ended and turn.opening is None
            replayed = self._answer(self._begin(turn), turn, position)
            self._note_assessment()
            if was_stopped and last and replayed.action is Action.STOP and self._outcome.record.scope:
                replayed = _skipped_after(last[1])  # its session's budget is still spent
        elif request.has_ended:
            replayed = _skipped_after(last[1])
        else:
            replayed = self._answer(request, turn, position)
        self._last = turn, replayed
        return replayed

    def repeat_refused(self) -> Iterator[tuple[RecordedTurn, ReplayedAnswer]]:
        """At the end of the recording: offer the last answer again, for as long as it is refused."""
        while self._request and self._last and self._request.has_refused:
            turn, replayed = self._last
            self._last = turn, self._answer(self._request, turn, replayed.position)
            yield self._last

    def fork(self, surroundings: Surroundings) -> tuple["Player", ReplayedAnswer]:
        """Copies this player, and plays the latest request again in these. Returns the copy and its result."""
        assert self._request
        other, evidence = Player(self._recording, surroundings), Evidence()
        other._history, other._opening_length = KnownHistory(self._history), self._opening_length
        other._assessments, other._run = self._assessments.copy(), self._run
        for assessment in self._assessments:
            evidence.add(assessment)
        start, (first, *others) = self._request.start_at, self._request.offered
        if start.previous:
            cached = CachedLineage(start.previous.link, breakers=self._request.breakers, recalled=Recalled(evidence))
            other._lineages.put(start.previous.link.lineage, cached)
        replayed = other._answer(other._open(start, first), first, start.position)
        other._last = first, replayed
        for turn in others:
            replayed = other.offer(turn)
        return other, replayed

    def _begin(self, turn: RecordedTurn) -> "_Request":
        """The request to which this turn is the answer."""
        request, last, history = self._request, self._last, self._history
        position = last[1].position + 1 if last else 0
        if request is None or last is None or turn.opening is not None:
            self._history, self._opening_length = KnownHistory(turn.opening or ()), len(turn.opening or ())
            self._assessments, self._lineages = [], LineageCache(inf)
            return self._open(_Start(position, None, request.outcome.link.session if request else None), turn)
        outcome, messages, previous = request.outcome, last[0].messages, request.start_at.previous
        if request.has_ended:
            messages = [message for message in messages if message.role is Role.USER]
        if outcome.delivery.status and not outcome.delivery.answer:  # it was turned away, so the next goes on as it did
            previous = previous and replace(previous, link=replace(previous.link, session=outcome.link.session))
        else:
            self._assessments = [] if outcome.link.state.fresh else self._assessments
            self._assessments += outcome.assessments
            if self._recording.is_session and len(history) > self._opening_length + 2 * MESSAGES_KEPT:
                del history[self._opening_length : -MESSAGES_KEPT]
            run = replace(outcome.link.run, last_at=last[0].answered_at)
            previous = Match(replace(outcome.link, run=run), len(history))
            history += [Message(Role.ASSISTANT, outcome.record.finding)] if request.has_ended else []
        history += messages
        return self._open(_Start(position, previous, outcome.link.session), turn)

    def _open(self, start: _Start, turn: RecordedTurn) -> "_Request":
        self._request = _Request(self._surroundings, start, turn)
        self._request.begin(self._lineages, self._history, has_tools=self._recording.has_tools)
        return self._request

    def _answer(self, request: "_Request", turn: RecordedTurn, position: int) -> ReplayedAnswer:
        replayed = request.offer(turn, position)
        if request.outcome.record.run != self._run[0]:
            self._run = request.outcome.record.run, request.start_at.position
        replayed.run = self._run[1]
        return replayed

    def _note_assessment(self) -> None:
        steps = [each for each in self._outcome.assessments if each.is_step]
        if self._last and steps:
            self._last[1].assessment = steps[-1]


def _skipped_after(replayed: ReplayedAnswer) -> ReplayedAnswer:
    position, is_locked = replayed.position + 1, replayed.is_locked
    return ReplayedAnswer(position, replayed.run, Action.PASS, RunState(), is_skipped=True, is_locked=is_locked)


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """Hands control back to the player. Nothing else in a replay ever waits, so it needs no event loop."""
    yield


class _Request:
    """One request, which takes a further recorded answer after each refusal.

    To the engine it is the `Responder`, the `Clock` and the `Embedding`.
    """

    changes: Changes
    faults: list[Exception]
    breakers: dict[int, Breaker]  # as it found them
    outcome: Outcome  # so far
    cancel_scope: AbstractContextManager[None] = nullcontext()
    status = "ready"

    def __init__(self, surroundings: Surroundings, start: _Start, turn: RecordedTurn) -> None:
        self.start_at, self.offered = start, list[RecordedTurn]()
        self.has_ended = self.has_refused = False
        self._surroundings, self._first, self._now, self._seconds = surroundings, turn, turn.asked_at, 0.0
        self._offer: RecordedTurn | None = None  # until it has been given as an answer
        self._position, self._notices_reported, self._asked, self._is_last_word = 0, 0, False, False

    def begin(self, lineages: LineageCache, history: KnownHistory, *, has_tools: bool) -> None:
        engine, charge = Engine(Ledger(), lineages, self, clock=self), self._first.charge
        self._bill = Bill(engine, Caller("", "", self._surroundings.policy), "", "")
        self._turn, matcher = Turn(engine, self._bill, self), Matcher(history, "", "replay", "", self._now)
        request = IncomingRequest(
            history=matcher.messages,
            traits=RequestTraits(has_tools=has_tools),
            size=self._first.usage.input * BYTES_PER_TOKEN,
            prices=lambda _: (charge.input_price, charge.output_price),
            cache_saving=charge.cache_saving,
            is_named=True,
        )
        with suppress(StopIteration):
            self._turn.begin(request, matcher, (self.start_at.previous, self.start_at.session)).send(None)
        self._running: Coroutine[Any, Any, Outcome] = self._turn.run()

    def offer(self, turn: RecordedTurn | None, position: int) -> ReplayedAnswer:
        """Runs until the turn passes, is refused or ends the run; without a turn, as far as it gets."""
        self.offered += [turn] if turn else []
        self._offer, self._position, self._asked, self.has_refused = turn, position, False, False
        try:
            while not self.has_refused:
                self._running.send(None)
            self.outcome = self._turn.so_far()
        except StopIteration as done:
            self.outcome = done.value
        if self.faults:
            raise self.faults[0]
        record, state = self.outcome.record, self.outcome.link.state
        # A turn that has refused an answer keeps that as its action, also once it lets another through.
        action = (
            Action.REFUSAL if self.has_refused else Action.PASS if record.action is Action.REFUSAL else record.action
        )
        self.has_ended = action in ENDINGS
        notices = tuple(notice.text for notice in self.outcome.notices[self._notices_reported :])
        self._notices_reported += len(notices)
        is_fresh = state.fresh and len(self.offered) == 1
        return ReplayedAnswer(
            position, 0, action, state.run_state, notices, self._asked, is_fresh, is_locked=self._is_locked
        )

    def start(self, linked: Linked, cached: CachedLineage) -> None:
        self.breakers, self._is_locked = cached.breakers, linked.position.locked

    async def ask(self, ask: Ask) -> Answered:
        while (turn := self._offer) is None:
            self.has_refused = True
            await _next_turn()
        self._offer, self._now, self._seconds = None, turn.answered_at, self._seconds + turn.spend.seconds
        self._bill.add(replace(turn.usage, money=turn.spend.money), rounds=1)
        self._bill.add(Usage(turn.spend.tokens - turn.usage.tokens, money=0))  # of side requests
        is_closing = self._turn.shown().action is Action.FINISH
        self._answer = _CLOSING if is_closing else turn.answer
        if ask.notices and makes_offer(ask.notices[-1]) and self._surroundings.declares(self._position):
            self._answer = replace(self._answer, text=f"{DECLARATION} {self._answer.text}")
        self._is_last_word = not is_closing and self._surroundings.is_last_word(turn.answer)
        return Answered([self._answer], 0 if is_closing else turn.usage.output, self._is_last_word, at=self._now)

    async def consult(self, aside: GetOpinion | Judge) -> Opinion | Judgment:
        if isinstance(aside, Judge):
            return Judgment.NONE
        self._asked = True
        return self._surroundings.opinion(self._position, aside.question)

    async def deliver(self, ending: Ending | Exception) -> Delivery:
        if isinstance(ending, Release):
            return Delivery(answer=self._answer, finished=self._is_last_word)
        return Delivery(status=402) if isinstance(ending, Fail) else Delivery(answer=_CLOSING, own=True)

    async def embed(self, texts: Sequence[str]) -> "Vectors | None":
        return self._surroundings.embed(texts) if self._surroundings.embed else None

    def time(self) -> float:
        return self._now

    def monotonic(self) -> float:
        return self._seconds
