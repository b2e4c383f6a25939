"""Gives a request its guard, with all that the store and the cache know of its run."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects.base import Amendments, Request, Tool
from loopstop.dialects.codec import mapping
from loopstop.dialects.ids import TRACE
from loopstop.guard.commands import Commands, Placement
from loopstop.guard.guard import Guard
from loopstop.guard.history.fingerprints import digest, encoded
from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.lineage.bridges import Bridges
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import (
    UNKNOWN_INDEX,
    Bridge,
    Continuation,
    NoticePosition,
    PreviousTurn,
    StoredSession,
    TurnState,
)
from loopstop.guard.spending.budgets import Allowance
from loopstop.guard.tools.breaker import Breaker
from loopstop.guard.turn import RequestTraits
from loopstop.guard.wording.notices import FINISH_ARGUMENT, FINISH_DESCRIPTION, FINISH_TOOL
from loopstop.proxy.billing.bill import Bill
from loopstop.proxy.billing.prices import cache_saving, token_prices
from loopstop.proxy.context import MAX_NAME_LENGTH, RequestContext
from loopstop.proxy.http.rejections import Amendment
from loopstop.proxy.sessions.bridging import BridgeFinder
from loopstop.proxy.sessions.matching import AnswerMatcher, Match, session_id
from loopstop.proxy.sessions.rotation import Rotation
from loopstop.proxy.sessions.switching import Switching
from loopstop.store import ancestry, links
from loopstop.store.base import StoreError, Transaction
from loopstop.store.links import UNCLAIMED
from loopstop.store.tools import breakers

SNAPSHOT_AFTER = 16  # turns folded in one go; folding so many takes about as long as restoring a snapshot

_FINISH_SCHEMA = {"type": "object", "properties": {FINISH_ARGUMENT: {"type": "string"}}, "required": [FINISH_ARGUMENT]}
FINISH = Tool(FINISH_TOOL, FINISH_DESCRIPTION, _FINISH_SCHEMA)


class GuardedRequest:
    """A conversation's request with its guard, its bill and its place in the store. Call `load` first."""

    match: Match | None
    claimed: bool  # it is the first request to continue that answer
    previous: PreviousTurn | None
    bridges: Bridges
    guard: Guard
    amendments: Amendments  # what every request of the conversation needs

    def __init__(self, context: RequestContext, request: Request) -> None:
        self.context = context
        self.request = request
        self.bill = Bill(context, request.model, request.service)
        user = frameworks.end_user(request, context.headers)
        self.matcher = AnswerMatcher(request, context.caller.key, context.session_name, user)
        self.bridge_finder = BridgeFinder(self.matcher)
        self.agent = frameworks.subagent_name(context.headers)
        self.rotation = Rotation(context, self.matcher) if context.caller.is_subscription else None
        self.switching = Switching(context, request, self.bill)
        self.detour = b""  # from the last answer that the run's own model is sure to accept
        self.target = context.destination.base_url, request.model[:MAX_NAME_LENGTH]  # see `Rejections`
        self.has_finish: bool | None = None  # see `TurnState.has_finish`
        self.notice_positions: tuple[NoticePosition, ...] = ()
        self.from_memory = False  # the store was down
        self._own_detour: bytes | None = None  # over a bridge: that of the answer which the request names
        self._size = request.text_size()
        self._cache = context.services.lineages

    @property
    def target_for_key(self) -> tuple[str, ...]:
        """One key's odd request must not turn the notices off for all."""
        return *self.target, self.context.caller.key

    @property
    def placement(self) -> Placement:
        rejections = self.context.services.rejections
        if rejections.has(Amendment.ANY_NOTICE, self.target_for_key):
            return Placement.NOWHERE
        return Placement.JOINED if rejections.has(Amendment.USUAL_NOTICE, self.target) else Placement.USUAL

    def with_new_notices(self, amendments: Amendments, texts: Sequence[str], placement: Placement) -> Amendments:
        """These go at the end of the request."""
        end = len(self.request)
        joined = amendments.joined | {end} if placement else amendments.joined
        return replace(amendments, notices=(*amendments.notices, *((end, text) for text in texts)), joined=joined)

    def drop_amendments(self) -> None:
        """The upstream has answered the request as the client wrote it, so later requests must begin the same."""
        self.notice_positions, self.has_finish = tuple(at for at in self.notice_positions if at.by_rescue), False
        self.amendments = Amendments(detour=self.amendments.detour)

    async def load(self) -> Commands:
        await self.bill.require_price(stream=self.request.stream, may_try=not self.request.background)
        found = await self.bill.transact(self._find)
        if found is None:
            self.from_memory = True
            self.match = self.matcher.find_among(list(self._cache.links()))
            self.claimed = bool(self.match and self.match.link.continued <= UNCLAIMED)
            self._make_guard(self._incoming(), None)
            found = await self.bill.reserve_in(None, self.guard.estimate), {}
        # A fork or a side request gets a lineage of its own, so that it neither sees nor evicts the other's text.
        link = self.match.link if self.match else None
        goes_on = link and (self.claimed or link.continued == self.matcher.identity) and self.guard.position.claims
        self.lineage_id = link.lineage if link and goes_on else self.bill.id
        self.cached = self._cache.take(self.lineage_id)
        has_evidence = self.match and await self._catch_up(self.match)
        self.amendments = self._amendments()
        position = self.guard.position
        commands = self.guard.run(self.cached.evidence if has_evidence else None, *found, self.cached.recent)
        if self.guard.position.run is not position.run:  # the evidence has moved the request to another run
            self._address_bill()
        return commands

    async def _find(self, tx: Transaction) -> tuple[Allowance, dict[int, Breaker]]:
        """Find the run, claim the answer that the request continues and reserve, all in one transaction."""
        while True:
            match, matcher = await self._find_answer(tx), self.matcher
            incoming = self._incoming()
            is_free = match and match.link.continued <= UNCLAIMED  # otherwise a later answer may have been dropped
            if not is_free and (bridged := await self.bridge_finder.find(tx, self.bridges, self.bill.at)):
                self._own_detour = match.link.turn_state.detour if match else b""
                match = self.match = bridged
                incoming = self._incoming()
            is_named = matcher.session and not (match and match.link.session.id == matcher.session)
            self._make_guard(incoming, await links.session(tx, matcher.session) if is_named else None)
            if match and match.is_guess and not (self.guard.position.claims or matcher.session):
                # A side request claims no answer, so any number of strangers could make this guess.
                match = self.match = None
                self._make_guard(self._incoming(), None)
            position = self.guard.position
            self.claimed = bool(match and match.link.continued <= UNCLAIMED and position.claims)
            if not (match and self.claimed) or await links.claim(tx, match.link, matcher.identity):
                break
        alone = self.claimed or position.run.id == self.bill.id
        allowance = await self.bill.reserve_in(tx, self.guard.estimate, alone=alone)
        may_have_breakers = position.session.has_breakers or not position.session.last_at
        return allowance, await breakers.load(tx, self.bill.payer) if may_have_breakers else {}

    async def _find_answer(self, tx: Transaction) -> Match | None:
        if self.rotation:
            self.matcher, self.match = await self.rotation.find(tx)
            self.bridge_finder = BridgeFinder(self.matcher)
        else:
            self.match = await self.matcher.find(tx)
        return self.match

    def _make_guard(self, incoming: IncomingRequest, named: StoredSession | None) -> None:
        bill, match, previous, rate = self.bill, self.match, None, self.bill.rate
        if match and self.matcher.session in ("", match.link.session.id):
            session = match.link.session
        else:
            name = self.matcher.name or f"{bill.id:x}"
            session = named or StoredSession(session_id(self.matcher.key, name), name)
        if match:
            link, continuation = match.link, Continuation.FIRST
            if link.continued != UNCLAIMED:
                is_retry = link.continued in (links.GIVEN_BACK, self.matcher.identity)
                continuation = Continuation.RETRY if is_retry else Continuation.FORK
            previous = PreviousTurn(link.turn_state, link.step, link.run, continuation, match.bridge, match.is_guess)
        self.previous = previous
        self.guard = Guard(
            bill.payer.policy,
            incoming,
            previous,
            session,
            new_run=bill.id,
            now=bill.at,
            prices=lambda prompt: token_prices(rate, prompt),
            cache_saving=cache_saving(rate),
        )
        self._address_bill()

    def _address_bill(self) -> None:
        position = self.guard.position
        self.bill.payer = replace(self.bill.payer, session=position.session, run=position.run)
        self.bill.gap = position.gap

    def _incoming(self) -> IncomingRequest:
        request, match, policy, switching = self.request, self.match, self.context.caller.policy, self.switching
        messages = self.matcher.messages(match.index or 0 if match else 0)
        if match and match.index is None:  # the answer is not in the history
            answer = self._cache.answer_of(match.link, may_act_in_text=match.bridge is Bridge.REBUILT)
            messages.insert(0, Message(Role.ASSISTANT, answer.text, answer.calls, reasoning=answer.reasoning))
        before = match.link.turn_state if match and not match.bridge else TurnState()
        if request.previous and before.holds_tools:
            request.has_tools = request.holds_tools = True
        self.has_finish = before.has_finish
        traits = RequestTraits(
            has_tools=request.has_tools,
            streamed=request.stream,
            can_trim=request.can_trim_tools,
            has_terminal=policy.contract == "always" and bool(frameworks.terminal_tool(request, policy)),
            had_finish=before.has_finish,
            placement=self.placement,
            kept=request.stored or (request.background and not request.stream),
        )
        incoming = IncomingRequest(
            messages=messages,
            history=self.matcher.messages,
            traits=traits,
            size=self._size,
            identity=self.matcher.identity,
            max_output=None if request.max_output is None else request.max_output * request.choices,
            is_side=frameworks.is_side_request(request, self.context.headers),
            agent=digest(self.agent) if self.agent else 0,
            setup=partial(_setup_of, request),
            instructions=request.instructions,
            user=self.matcher.user_digest,
            answers_in_json=not (match and match.index) and request.response_schema() is not None,
            chained=bool(request.previous),
            may_be_copied=not request.stored,
            rescue_model=lambda: switching.model,
            is_named=bool(self.matcher.name),
        )
        if not (match and match.bridge):
            self.bridges = Bridges(incoming, is_matched=match is not None)
        return incoming

    async def _catch_up(self, match: Match) -> bool:
        """Bring the cached lineage up to the answer that the request continues. False if its evidence is lost."""
        cached, link = self.cached, match.link
        if not cached.link or cached.link.turn != link.turn:
            cached.answer, cached.detour, cached.recent = Answer(), b"", ()
        self.notice_positions = self.matcher.notice_positions(match)
        # Until this turn has an answer, the evidence stands at no turn.
        cached.link, folded, cached.folded = link, cached.folded, 0
        ledger, ancestors = self.context.services.ledger, list[ancestry.Ancestor]()
        unknown = [at.turn for at in self.notice_positions if not at.by_rescue and at.turn not in cached.notices]
        if folded == link.turn and not unknown:
            return True
        if not self.from_memory:
            with suppress(StoreError):
                cached.notices |= await ancestry.notices(ledger.store, unknown)
                ancestors += await ancestry.read(ledger.store, link.turn, folded) if folded != link.turn else ()
        if folded == link.turn:
            return True
        cached.catch_up(ancestors, folded)
        if len(ancestors) > SNAPSHOT_AFTER and cached.evidence:
            snapshot = cached.evidence.snapshot()
            await ledger.attempt(lambda tx: ancestry.save_snapshot(tx, link.lineage, link.turn, snapshot))
        return bool(ancestors)

    def _amendments(self) -> Amendments:
        """What every request of this conversation needs: its notices back in place, and our own traces removed."""
        cached, before = self.cached, self.guard.before
        # A history never seen may hold an answer of ours too.
        is_unknown = (not self.match or self.match.bridge is not None) and len(self.request) > 2
        detour = (cached.detour or before.detour) if self._own_detour is None else self._own_detour
        self.detour = detour if self.request.previous else b""
        # The provider does hold an answer of the stronger model, so its detour is only for when that is rejected.
        is_spare = before.by_rescue
        self.switching.load(before.switch, self.notice_positions, self.detour if is_spare else b"")
        amendments = Amendments(
            add_tool=FINISH if self.has_finish and self.request.has_tools else None,
            scrub=before.scrub or (is_unknown and TRACE in self.request.body),
            detour=b"" if is_spare else self.detour,
        )
        return self._with_notices(amendments) if self.notice_positions else amendments

    def _with_notices(self, amendments: Amendments) -> Amendments:
        # The provider keeps the notices of a history that it holds, so those are not put back.
        positions = [at for at in self.notice_positions if at.index != UNKNOWN_INDEX and not at.by_rescue]
        return replace(
            amendments,
            notices=tuple((at.index, text) for at in positions for text in self.cached.notices.get(at.turn, ())),
            joined=frozenset(at.index for at in positions if at.joined),
        )


def _setup_of(request: Request) -> tuple[int, int]:
    """See `IncomingRequest.setup`. Digits are left out, since a system prompt may hold a clock."""
    instructions = encoded(request.instructions()).translate(None, b"0123456789")
    offered = [*(tool.name for tool in request.tools()), *mapping(mapping(request.response_schema()).get("properties"))]
    return digest(*sorted(offered)), digest(instructions)
