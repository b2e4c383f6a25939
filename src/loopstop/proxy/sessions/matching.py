"""Recognising the answer that a request continues: the last one in its history that we relayed."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects.base import Request
from loopstop.guard.history.conversation import opening_of
from loopstop.guard.history.fingerprints import digest, fingerprint
from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.lineage.stored import UNKNOWN_INDEX, Bridge, NoticePosition
from loopstop.store import links
from loopstop.store.base import Transaction
from loopstop.store.links import UNCLAIMED, Link

MAX_ANSWERS = 6  # how far back a history is searched; the later ones may be the client's own
# A call id this long is random, and a text this long is no stock phrase: either belongs to one conversation.
UNIQUE_ID = 16
UNIQUE_TEXT = 200

_ID, _TEXT = attrgetter("id"), attrgetter("text")


def digest_of_answer(key: str, answer: Answer | Message) -> int:
    """An answer's meaning. Where it has calls its text is left out, since clients drop or replace that."""
    if answer.calls:
        return digest(key, *[f"{call.id} {fingerprint(call)}" for call in answer.calls])
    return digest(key, answer.text.strip())


def is_unique(answer: Answer | Message) -> bool:
    return any(len(call.id) >= UNIQUE_ID for call in answer.calls) or len(answer.text) >= UNIQUE_TEXT


def handle_of(key: str, provider_id: str) -> int:
    return digest(key, provider_id)


def session_id(key: str, name: str) -> str:
    return f"{digest(key, name) % 2**64:016x}"


class Match(Struct, frozen=True):
    link: Link
    index: int | None  # where its answer stands in this history; None if the provider holds it, or over a bridge
    bridge: Bridge | None = None


class AnswerMatcher:
    def __init__(self, request: Request, key: str, name: str | None, *, session: str = "") -> None:
        """It searches one `session` only, if that is given or named."""
        self.request = request
        self.key = key
        self.name = name
        self.session = session_id(key, name) if name else session
        self._salt = digest(key)
        self.length = len(request)
        self.prefix = self._prefix(self.length)
        self.message = request.message
        self.identity = self._identity() % 2**62 + 1  # the same for a retry

    def messages(self, start: int = 0) -> list[Message]:
        return list(map(self.message, range(start, self.length)))

    @cached_property
    def opening(self) -> int:
        return digest(opening_of(map(self.message, range(self.length))))

    def preceding(self, index: int) -> int:
        """A digest of what the answer at this index replied to."""
        if not index:
            return 0
        message = self.message(index - 1)
        return digest(message.text, *map(_TEXT, message.results))

    async def find(self, tx: Transaction) -> Match | None:
        if self.request.previous:
            link = await links.by_handle(tx, handle_of(self.key, self.request.previous))
            return Match(link, None) if link else None
        for start, index in self._answers():
            if link := await self._find_answer(tx, start, index):
                return Match(link, start if link.position == start else index)
        return None

    def find_among(self, candidates: Sequence[tuple[Link, Sequence[int]]]) -> Match | None:
        """The same search without the store, among links and their handles."""
        if self.request.previous:
            handle = handle_of(self.key, self.request.previous)
            return next((Match(link, None) for link, handles in candidates if handle in handles), None)
        for start, index in self._answers():
            answer_digest, prefix = digest_of_answer(self.key, self.message(index)), self._prefix(start)
            own = [link for link, _ in candidates if self.session in ("", link.session.id)]
            same_history = (link for link in own if link.prefix == prefix and any(self._freedom(link)))
            link = self._likeliest([link for link in own if link.answer_digest == answer_digest], index) or next(
                same_history, None
            )
            if link:
                return Match(link, start if link.position == start else index)
        return None

    def notice_positions(self, match: Match) -> tuple[NoticePosition, ...]:
        """Where the conversation's notices stand in this history. Those whose place is gone are dropped."""
        link, at = match.link, match.index
        positions = link.turn_state.notice_positions
        if not positions or (at is None and match.bridge is Bridge.RESENT):
            return positions
        if self.request.previous:
            return tuple(replace(placement, index=UNKNOWN_INDEX) for placement in positions)
        if at is None:
            return ()
        if any(placement.index == UNKNOWN_INDEX for placement in positions):
            return self._found_by_answer(positions, at)
        if at == link.position and self._prefix(at) == link.prefix:
            return positions
        moved = []
        for placement in positions:
            shifted = placement.index + at - link.position
            for index in (shifted, placement.index):
                if not 0 < index <= at or (answer := self.message(index)).role is not Role.ASSISTANT:
                    continue
                if (
                    index == at == shifted
                    or at == link.position
                    or digest_of_answer(self.key, answer) == placement.answer_digest
                ):
                    moved.append(replace(placement, index=index))
                    break
        return tuple(sorted(moved, key=lambda placement: placement.index))

    def _found_by_answer(self, positions: Sequence[NoticePosition], last: int) -> tuple[NoticePosition, ...]:
        """For a history that the provider held until now."""
        waiting, found = list(positions), []
        for index in range(last + 1):
            if (answer := self.message(index)).role is Role.ASSISTANT:
                meaning = digest_of_answer(self.key, answer)
                turn = next((each.turn for each in waiting if each.answer_digest == meaning), None)
                found += [replace(each, index=index) for each in waiting if each.turn == turn]
                waiting = [each for each in waiting if each.turn != turn]
        return tuple(found)

    def _identity(self) -> int:
        """Where there is an answer to go on from, the system prompt is left out, since it may hold a clock."""
        said = [str(self.length), self.request.previous]
        for message in map(self.message, reversed(range(self.length))):
            if message.role is Role.ASSISTANT:
                return digest(*said, message.text, message.reference, *map(_ID, message.calls))
            if message.role is not Role.SYSTEM:
                said += [message.text, *map(_TEXT, message.results)]
        return digest(*said) if self.request.previous else self.prefix

    def _prefix(self, count: int) -> int:
        return self.request.prefix(count) ^ self._salt

    def _answers(self) -> Iterator[tuple[int, int]]:
        """The latest answers: where the assistant's unbroken messages start, and the index of one of them."""
        found = 0
        for index in reversed(range(self.length)):
            if self.message(index).role is Role.ASSISTANT:
                start = index
                while start and index - start < MAX_ANSWERS and self.message(start - 1).role is Role.ASSISTANT:
                    start -= 1
                yield start, index
                found += 1
                if found == MAX_ANSWERS:
                    return

    async def _find_answer(self, tx: Transaction, start: int, index: int) -> Link | None:
        answer = self.message(index)
        if answer.reference and (link := await links.by_handle(tx, handle_of(self.key, answer.reference))):
            return link
        answer_digest, prefix = digest_of_answer(self.key, answer), self._prefix(start)
        return (
            await links.exact(tx, prefix, answer_digest, self.session, self.identity)
            or self._likeliest(await links.alike(tx, answer_digest, self.session), index)
            # Some frameworks write the answer into their history in words of their own.
            or await links.after_history(tx, prefix, self.session, self.identity)
        )

    def _freedom(self, link: Link) -> tuple[bool, bool]:
        return link.continued <= UNCLAIMED, link.continued == self.identity

    def _likeliest(self, candidates: Sequence[Link], index: int) -> Link | None:
        """Of the turns that gave this answer to another history, the one that this conversation grew from."""
        if not candidates:
            return None
        answer, opening, preceding = self.message(index), self.opening, self.preceding(index)
        unique = is_unique(answer)

        def may_be(link: Link) -> bool:
            if not answer.calls and index not in (0, link.position) and link.preceding != preceding:
                return False  # an example in a prompt may well say what the model has just said
            if unique:
                return True
            free = any(self._freedom(link))
            # A history that has lost its opening is shorter than it was, and nobody else has gone on from it.
            windowed = free and index < link.position
            return (free or link.preceding == preceding) and (link.opening == opening or windowed or bool(self.session))

        return max(
            filter(may_be, candidates),
            key=lambda link: (
                link.opening == opening,
                link.preceding == preceding,
                self._freedom(link),
                link.position == index,
            ),
            default=None,
        )
