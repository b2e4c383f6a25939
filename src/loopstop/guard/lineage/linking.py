"""Links a request to the turn before it, by every means in order, and claims that turn's answer."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.lineage.bridges import Bridges
from loopstop.guard.lineage.matching import Matcher, session_id, unnamed_session
from loopstop.guard.lineage.position import IncomingRequest, RunPosition, locate
from loopstop.guard.lineage.rotation import Rotation
from loopstop.guard.lineage.stored import GIVEN_BACK, UNCLAIMED, Bridge, Continuation, Link, Links, Match, StoredSession
from loopstop.guard.policy import Policy


class Linked(Struct, frozen=True):
    """A request, with its place among the earlier turns."""

    turn: int
    lineage: int  # a fork or a side request has one of its own, so that it neither sees nor evicts the other's text
    request: IncomingRequest
    previous: Match | None
    position: RunPosition
    is_claim: bool  # it is the first request to continue that answer
    matcher: Matcher
    bridges: Bridges
    rotation: Rotation | None
    own_detour: bytes | None  # over a bridge: that of the answer which the request itself names


class Linker:
    """For one try at one request. It changes nothing but the `Links` that it is given."""

    def __init__(
        self,
        policy: Policy,
        request: IncomingRequest,
        matcher: Matcher,
        turn: int,
        answer_of: Callable[[Link], Answer | None] = lambda _: None,
    ) -> None:
        """`answer_of` gives an earlier answer with its text, if this process still has that."""
        self._policy, self._request, self._matcher, self._turn = policy, request, matcher, turn
        self._answer_of = answer_of
        self._rotation = None if request.account is None else Rotation(request.account, matcher)

    async def link(self, links: Links) -> Linked:
        while True:
            if self._rotation:
                self._matcher, match = await self._rotation.find(links)
            else:
                match = await self._matcher.find(links)
            matcher, known = self._matcher, match.link.session if match else None
            is_other_session = matcher.session and not (known and known.id == matcher.session)
            session = await links.session(matcher.session) if is_other_session else None
            linked = self.after(match, session)
            is_free = match and match.link.continued <= UNCLAIMED  # otherwise a later answer may have been dropped
            if not is_free and (bridged := await linked.bridges.find(links)):
                own_detour = match.link.state.detour if match else b""
                linked = replace(self.after(bridged, session or known), bridges=linked.bridges, own_detour=own_detour)
            if (match := linked.previous) and match.is_guess and not (linked.position.claims or matcher.session):
                # A side request claims no answer, so any number of strangers could make this guess.
                return self.after(None, None)
            if not (match and linked.is_claim) or await links.claim(match.link, matcher.identity):
                return linked

    def after(self, match: Match | None, session: StoredSession | None) -> Linked:
        """The request as the continuation of `match`. `session` is the one that it names, if that has had a turn."""
        matcher, turn = self._matcher, self._turn
        if match and matcher.session in ("", match.link.session.id):
            session = match.link.session
        elif not session:
            name = matcher.name or unnamed_session(matcher.key, turn)
            session = StoredSession(session_id(matcher.key, name), name)
        if match and match.link.continued != UNCLAIMED:
            is_retry = match.link.continued in (GIVEN_BACK, matcher.identity)
            match = replace(match, continuation=Continuation.RETRY if is_retry else Continuation.FORK)
        request = self._continuing(match) if match else replace(self._request, messages=matcher.messages())
        position = locate(self._policy, request, match, session, turn, matcher.now)
        lineage, is_claim = turn, False
        if match and position.claims and match.continuation is not Continuation.FORK:
            lineage, is_claim = match.link.lineage, match.link.continued <= UNCLAIMED
        bridges = Bridges(request, matcher, is_matched=match is not None)
        return Linked(turn, lineage, request, match, position, is_claim, matcher, bridges, self._rotation, None)

    def _continuing(self, match: Match) -> IncomingRequest:
        request, state = self._request, match.link.state
        messages, traits = self._matcher.messages(match.index or 0), request.traits
        if match.index is None:  # the answer is not in the history
            calls = state.action if match.bridge is Bridge.REBUILT else state.planned
            answer = self._answer_of(match.link) or Answer(calls=calls)
            messages.insert(0, Message(Role.ASSISTANT, answer.text, answer.calls, reasoning=answer.reasoning))
        if not match.bridge:
            traits = replace(traits, had_finish=state.has_finish)
            if request.chained and state.holds_tools:
                traits = replace(traits, has_tools=True, holds_tools=True)
        return replace(request, messages=messages, traits=traits)
