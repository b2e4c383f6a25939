"""What one process remembers of recent lineages. Where there is no store, or that is down, it is all that is known."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

from cachetools import Cache, LRUCache
from msgspec import Struct
from msgspec.structs import replace

from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.offload import offload
from loopstop.guard.evidence import Evidence
from loopstop.guard.guard import Recalled
from loopstop.guard.history.steps import Answer
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.stored import UNCLAIMED, Link, NoticePosition, StoredSession
from loopstop.guard.outcome import Outcome
from loopstop.guard.progress.assessments import decode_assessments
from loopstop.guard.subagents import Brief
from loopstop.guard.tools.breaker import Breaker
from loopstop.store import ancestry
from loopstop.store.base import StoreError

SNAPSHOT_AFTER = 16  # turns read in one go; adding so many takes about as long as restoring a snapshot
EVIDENCE_SHARE = 0.75  # of the capacity. It is kept apart, so that it cannot push out the text that the store lacks.
REBUILD_COST = 32  # a byte of assessments takes as long as this many of a request
MAX_BRIEFS = 2048

_BARE_WEIGHT, _STEP_WEIGHT, _NOTICE_WEIGHT = 3000, 1000, 500  # bytes


class CachedLineage(Struct):
    link: Link | None = None  # its latest answer
    before: Link | None = None  # the one before, for a retry without the store
    handles: Sequence[int] = ()
    notices: dict[int, Sequence[str]] = {}  # by turn
    breakers: dict[int, Breaker] = {}  # as counted without the store
    recalled: Recalled = Recalled()
    # This text is kept only where a request that lacks the answer may continue it.
    answer: Answer | None = None
    detour: bytes = b""

    @property
    def weight(self) -> int:
        """Roughly, the bytes held besides the evidence."""
        text = len(self.detour) + len(self.recalled.task)
        if self.answer:
            text += len(self.answer.text) + sum(len(call.arguments) for call in self.answer.calls)
        return _BARE_WEIGHT + text + _STEP_WEIGHT * len(self.recalled.recent) + _NOTICE_WEIGHT * len(self.notices)

    async def catch_up(self, link: Link, positions: Sequence[NoticePosition], ledger: Ledger) -> None:
        """Read what this process lacks of the turns up to `link`. If they cannot be read, there is no evidence."""
        known, evidence, turns = self.link.turn if self.link else 0, self.recalled.evidence, list[ancestry.Ancestor]()
        is_current = known == link.turn and evidence is not None
        if known != link.turn:
            self.recalled, self.answer, self.detour = Recalled(task=self.recalled.task), None, b""
        self.link = link
        unknown = [at.turn for at in positions if not at.by_rescue and at.turn not in self.notices] if positions else ()
        if (is_current and not unknown) or not ledger.store or ledger.is_down:
            return
        with suppress(StoreError):
            self.notices |= await ancestry.notices(ledger.store, unknown)
            turns += () if is_current else await ancestry.read(ledger.store, link.turn, known if evidence else 0)
        if not turns:
            return
        size = REBUILD_COST * sum(len(turn.assessments) for turn in turns)
        evidence = await offload(size, _rebuilt, turns, evidence if turns[0].parent == known else None)
        self.recalled = replace(self.recalled, evidence=evidence)
        if len(turns) > SNAPSHOT_AFTER:
            snapshot = evidence.snapshot()
            await ledger.attempt(lambda tx: ancestry.save_snapshot(tx, link.lineage, link.turn, snapshot))

    def add(self, outcome: Outcome, linked: Linked) -> None:
        link, delivery = outcome.link, outcome.delivery
        if self.link and self.link.run.id == link.run.id:
            self.link = replace(self.link, run=link.run, session=link.session)
        if not delivery.answer:  # the evidence has taken in steps that no later request can build on
            self.recalled = replace(self.recalled, evidence=None)
            return
        self.before = self.link and replace(self.link, continued=linked.matcher.identity)
        self.link, self.handles, self.recalled = link, outcome.handles, outcome.recalled
        self.answer, self.detour = delivery.answer if outcome.can_be_bridged else None, delivery.detour
        if outcome.record.notices:
            self.notices[link.turn] = outcome.record.notices


def _rebuilt(turns: Sequence[ancestry.Ancestor], earlier: Evidence | None) -> Evidence:
    """`earlier` is the evidence before the first of these turns."""
    start = max((at for at, turn in enumerate(turns) if turn.state.fresh), default=None)
    evidence = earlier if earlier and start is None else Evidence()
    if not start and turns[0].snapshot:
        evidence, start = Evidence.restored(turns[0].snapshot), 1
    for turn in turns[start:]:
        for assessment in decode_assessments(turn.assessments):
            evidence.add(assessment)
    return evidence


class LineageCache:
    """A turn takes its lineage out and puts it back, so no two turns ever share one. It also serves as `Links`."""

    def __init__(self, capacity: float) -> None:
        weight = attrgetter("weight")
        self._lineages: LRUCache[int, CachedLineage] = LRUCache(capacity * (1 - EVIDENCE_SHARE), weight)
        self._evidence: LRUCache[int, Evidence] = LRUCache(capacity * EVIDENCE_SHARE, weight)

    def take(self, lineage: int) -> CachedLineage:
        cached, evidence = self._lineages.pop(lineage, None), self._evidence.pop(lineage, None)
        if cached and evidence:
            cached.recalled = replace(cached.recalled, evidence=evidence)
        return cached or CachedLineage()

    def put(self, lineage: int, cached: CachedLineage) -> None:
        evidence, cached.recalled = cached.recalled.evidence, replace(cached.recalled, evidence=None)
        self._evidence.pop(lineage, None)  # a retry that overlapped this turn may have left its own
        with suppress(ValueError):  # it is larger than the whole cache
            self._lineages[lineage] = cached
            if evidence:
                self._evidence[lineage] = evidence

    def answer_of(self, link: Link) -> Answer | None:
        cached = self._lineages.get(link.lineage)
        return cached.answer if cached and cached.link and cached.link.turn == link.turn else None

    async def exact(self, prefix: int, answer_digest: int, session: str, request: int) -> Link | None:
        return None

    async def alike(self, answer_digest: int, session: str) -> list[Link]:
        alike = [link for link in self._links(session) if link.answer_digest == answer_digest]
        return sorted(alike, key=attrgetter("turn"), reverse=True)

    async def after_history(self, prefix: int, session: str, request: int) -> Link | None:
        answers = (link for link in self._links(session) if link.prefix == prefix)
        return next((link for link in answers if link.continued <= UNCLAIMED or link.continued == request), None)

    async def by_handle(self, handle: int) -> Link | None:
        return next((cached.link for cached in self._all() if handle in cached.handles), None)

    async def turns_of(self, handles: Sequence[int]) -> dict[int, int]:
        sought = set(handles)
        return {each: one.link.turn for one in self._all() if one.link for each in sought.intersection(one.handles)}

    async def owner_of(self, handles: Sequence[int]) -> tuple[str, str] | None:
        """A link does not say whose key it has, so a token that rotates during an outage is not followed."""
        return None

    async def session(self, session_id: str) -> StoredSession | None:
        return max((link.session for link in self._links(session_id)), key=attrgetter("last_at"), default=None)

    async def claim(self, link: Link, request: int) -> bool:
        return True

    def _all(self) -> Iterator[CachedLineage]:
        """Reading an item of the cache in the usual way would count as a use."""
        return (Cache.__getitem__(self._lineages, lineage) for lineage in self._lineages)

    def _links(self, session: str) -> Iterator[Link]:
        links = (link for cached in self._all() for link in (cached.link, cached.before))
        return (link for link in links if link and session in ("", link.session.id))


class Briefs:
    """The text that a tree's checkpoint shows of its agents, by run. The store keeps none."""

    def __init__(self) -> None:
        self._briefs: LRUCache[int, Brief] = LRUCache(MAX_BRIEFS)

    def of(self, run: int) -> Brief:
        return self._briefs.get(run) or Brief()

    def add(self, run: int, new: Brief) -> None:
        old = self.of(run)
        self._briefs[run] = Brief(old.task or new.task, new.step or old.step)
