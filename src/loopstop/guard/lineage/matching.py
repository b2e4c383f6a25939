"""Recognising the answer that a request continues: the last one in its history that we relayed.

Our answer after the history that it answered, or a provider's id, is a certain match. Any other is a guess, which
never links different end users. In an unnamed session it must also be the only candidate, and not yet continued.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter, eq
from typing import Protocol

from msgspec.structs import replace
from propcache import cached_property

from loopstop.guard.folding import Fold
from loopstop.guard.history.actions import has_action
from loopstop.guard.history.conversation import opening_of
from loopstop.guard.history.fingerprints import digest, fingerprint
from loopstop.guard.history.sentences import ends_of
from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.lineage.stored import (
    UNCLAIMED,
    UNKNOWN_INDEX,
    Bridge,
    Folded,
    Link,
    Links,
    Match,
    NoticePosition,
    outside_folds,
)

LONG_TEXT = 200  # bytes; a text this long is no stock phrase
MAX_ANSWERS = 6  # how far back a history is searched; the later ones may be the client's own
RANDOM_ID = 16  # characters; local servers give shorter call ids, such as "call_0", again and again

_ID, _TEXT = attrgetter("id"), attrgetter("text")


def digest_of_answer(key: str, answer: Answer | Message) -> int:
    """An answer's meaning. Where it has calls its text is left out, since clients drop or replace that."""
    if answer.calls:
        return digest(key, *[f"{call.id} {fingerprint(call)}" for call in answer.calls])
    return digest(key, answer.text.strip())


def is_unguessable(answer: Answer | Message) -> bool:
    """Whether nobody could guess the answer."""
    return _has_random_id(answer) or len(answer.text) >= LONG_TEXT


def _has_random_id(answer: Answer | Message) -> bool:
    """Some providers build an id from the tool's name and a counter, as in "functions.read:0"."""
    return any(len(call.id) >= RANDOM_ID and f"{call.tool}:" not in call.id for call in answer.calls)


def session_id(key: str, name: str) -> str:
    """A name that `unnamed_session` gave this key is the id itself, so a client may send it back."""
    return name if len(name) == 32 and name[16:] == _signed(key, name[:16]) else _signed(key, name)


def unnamed_session(key: str, turn: int) -> str:
    """Both the id and the name of a session that begins with this turn."""
    start = f"{turn:016x}"
    return start + _signed(key, start)


def _signed(key: str, text: str) -> str:
    return f"{digest(key, text) % 2**64:016x}"


class History(Protocol):
    """A request's messages. `dialects.base.Request` explains each member."""

    previous: str

    def __len__(self) -> int: ...

    def message(self, index: int) -> Message: ...

    def prefix(self, count: int) -> int: ...


class Matcher:
    def __init__(self, history: History, key: str, name: str | None, user: str, now: float, session: str = "") -> None:
        """`name` is the client's name for its session. It searches one `session` only, if that is given or named."""
        self.history, self.key, self.name, self.user, self.now = history, key, name, user, now
        self.session = session_id(key, name) if name else session
        self.user_digest = digest(user) if user else 0
        # The messages of a request that continues a stored response are only the end of its history.
        self._salt = digest(key, history.previous) if history.previous else digest(key)
        self.length, self.message = len(history), history.message
        self.prefix = history.prefix(self.length) ^ self._salt
        self.identity = self._identity() % 2**62 + 1  # the same for a retry
        self._digests: dict[int, int] = {}  # of the answers that were read ahead, by their index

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

    def history_before_last_answer(self) -> int:
        """A digest of all that precedes the assistant's last unbroken messages, however many those are."""
        start = next((start for start, _ in self._answers()), 0)
        while start and self.message(start - 1).role is Role.ASSISTANT:
            start -= 1
        return self.history.prefix(start) ^ self._salt

    def read_answers(self) -> None:
        """Decode and digest now what `find` will need."""
        for start, index in self._answers():
            self.history.prefix(start)
            self._digests[index] = digest_of_answer(self.key, self.message(index))

    async def find(self, links: Links) -> Match | None:
        if self.history.previous:
            link = await links.by_handle(digest(self.key, self.history.previous))
            return Match(link, None) if link else None
        for start, index in self._answers():
            if match := await self._find_answer(links, start, index):
                # A client may split one answer into several messages.
                return replace(match, index=start) if match.link.position == start != index else match
        return None

    def notice_positions(self, match: Match) -> tuple[NoticePosition, ...]:
        """Where the conversation's notices stand in this history. Those whose place is gone are dropped."""
        link, at = match.link, match.index
        positions = link.state.notice_positions
        # A notice names the tools of earlier steps, so it stays only if those steps are known to be this request's.
        if match.is_guess and not self.name and (at is None or self.history.prefix(at) ^ self._salt != link.prefix):
            positions = tuple(placement for placement in positions if placement.by_rescue)
        if not positions or (at is None and match.bridge is Bridge.RESENT):
            return positions
        if self.history.previous:
            return tuple(replace(placement, index=UNKNOWN_INDEX, folded=None) for placement in outside_folds(positions))
        if at is None:
            return ()
        if any(placement.index == UNKNOWN_INDEX for placement in positions):
            return self._found_by_answer(positions, at)
        if at == link.position and self.history.prefix(at) ^ self._salt == link.prefix:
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
                    is_whole = not placement.folded or placement.folded == self.folded(index, placement.folded)
                    moved += [replace(placement, index=index)] if is_whole else []
                    break
        return tuple(sorted(moved, key=lambda placement: placement.index))

    def folded(self, end: int, fold: Fold | Folded) -> Folded | None:
        """The fold as it would be before the message at `end`. None if the history does not reach back so far."""
        if fold.reach > end:
            return None
        answers = (self.message(end - fold.reach), self.message(end - fold.messages))
        return Folded(fold.messages, fold.reach, digest(*(str(digest_of_answer(self.key, each)) for each in answers)))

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
        said = [str(self.length), self.history.previous]
        for message in map(self.message, reversed(range(self.length))):
            if message.role is Role.ASSISTANT:
                return digest(*said, message.text, message.reference, *map(_ID, message.calls))
            if message.role is not Role.SYSTEM:
                said += [message.text, *map(_TEXT, message.results)]
        return digest(*said) if self.history.previous else self.prefix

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

    async def _find_answer(self, links: Links, start: int, index: int) -> Match | None:
        answer = self.message(index)
        if answer.reference and (link := await links.by_handle(digest(self.key, answer.reference))):
            return Match(link, index)
        answer_digest = self._digests.get(index) or digest_of_answer(self.key, answer)
        prefix = self.history.prefix(start) ^ self._salt
        link = await links.exact(prefix, answer_digest, self.session, self.identity)
        if link and link.state.user == self.user_digest:
            return Match(link, index)
        same_answer = await links.alike(answer_digest, self.session)
        return self._by_answer([*same_answer, *filter(None, [link])], prefix, index) or self._by_history(
            await links.after_history(prefix, self.session, self.identity), index
        )

    def _availability(self, link: Link) -> tuple[bool, bool]:
        return link.continued <= UNCLAIMED, link.continued == self.identity

    def _may_guess(self, link: Link) -> bool:
        if self.name:
            return link.state.user in (0, self.user_digest)
        is_free = link.continued <= UNCLAIMED and link.run.last_at <= self.now
        return is_free and link.state.user == self.user_digest

    def _by_answer(self, candidates: Sequence[Link], prefix: int, index: int) -> Match | None:
        """Of the turns that gave the answer at this index, the one that this conversation grew from."""
        answer = self.message(index)

        def likeness(link: Link) -> tuple[object, ...]:
            same_place = link.opening == self.opening, link.preceding == self.preceding(index)
            return link.state.user == self.user_digest, same_place, self._availability(link), link.position == index

        # Two end users may well get one short answer to one prompt. A longer one shows a conversation that they share.
        may_be_shared = self.name or is_unguessable(answer)
        known = [
            link
            for link in candidates
            if link.prefix == prefix and (may_be_shared or link.state.user in (0, self.user_digest))
        ]
        is_only = len({link.turn for link in candidates}) == 1
        if known or (is_only and _has_random_id(answer)):
            return Match(max(known or candidates, key=likeness), index)
        guesses = [
            link for link in candidates if self._may_guess(link) and self._may_follow(link, index, is_only=is_only)
        ]
        if len(guesses) == 1 or (guesses and self.name):
            return Match(max(guesses, key=likeness), index, is_guess=True)
        return None

    def _may_follow(self, link: Link, index: int, *, is_only: bool) -> bool:
        """Whether this history may be the turn's own, edited. `is_only` says that no other turn gave its answer."""
        answer, same_preceding = self.message(index), link.preceding == self.preceding(index)
        if not answer.calls and index not in (0, link.position) and not same_preceding:
            return False  # an example in a prompt may well say what the model has just said
        if self.name:
            return is_unguessable(answer) or same_preceding or any(self._availability(link))
        if is_only and link.state.is_original:
            return True
        if index == link.position:  # only the system prompt or an older message has changed
            return same_preceding and link.opening == self.opening
        # An agent's sliding window has dropped the oldest messages.
        return same_preceding and index < link.position and bool(answer.calls or has_action(answer.text))

    def _by_history(self, link: Link | None, index: int) -> Match | None:
        """The turn that answered this very history, if the message at `index` is its answer as the client wrote it."""
        if not link:
            return None
        answer, state = self.message(index), link.state
        if not state.text_ends:  # an older version stored the turn, and nothing of its answer
            return Match(link, index, is_guess=True)
        same_ends, first = list(map(eq, state.text_ends, ends_of(answer.text))), state.first_call
        if first and not answer.calls and all(same_ends) and state.user == self.user_digest:
            return Match(link, index)  # our answer without its calls
        if answer.calls and first:
            is_rewritten = any(call.tool == first[0].tool for call in answer.calls)
        else:
            is_rewritten = any(same_ends) or any(call.tool in answer.text for call in first)
        return Match(link, index, is_guess=True) if (is_rewritten or self.name) and self._may_guess(link) else None
