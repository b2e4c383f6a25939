"""Follows a conversation when its token rotates, as those of subscriptions and clouds do.

A key is known by its hash, so a new token is a new key. Each answer to such a token therefore leaves proofs in the
store: digests of that answer, the account and the session's name, without the token. A request that shows one goes on
in that session, and in no other of the old key. A session's name alone proves nothing. From then on the two tokens
share a day, a month and the plan's windows.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.lineage.matching import MAX_ANSWERS, Matcher, digest_of_answer, is_unguessable
from loopstop.guard.lineage.stored import Links, Match

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Rotation:
    """For one request with such a token."""

    def __init__(self, account: str, own: Matcher) -> None:
        """`account` is what stays the same when the token rotates."""
        self._own, self._scope = own, f"subscription {account} {own.name or ''}"
        self._has_private_name = bool(own.name and (account.strip() or _UUID.search(own.name)))
        # Once a token has shown a proof, its requests without a history, such as a new sub-agent's, join the session.
        self._membership = [digest(self._scope, own.key)] if own.name else []

    async def find(self, links: Links) -> tuple[Matcher, Match | None]:
        """The matcher for the key under which the session began, and what it finds."""
        own, owner = self._own, await links.owner_of(self._membership)
        if not owner and (match := await own.find(links)):
            return own, match
        owner = owner or await links.owner_of(self._shown())
        if not owner:
            return own, None
        key, session = owner
        matcher = Matcher(own.history, key, own.name, own.user, own.now, session)
        match = await matcher.find(links)
        # Without a name, only a link to one of its turns leads into the session.
        return (matcher, match) if match or matcher.name else (own, None)

    def left_by(self, matcher: Matcher, answer: Answer, handles: Sequence[str], *, accepted: bool) -> list[int]:
        """The handles for this turn. `accepted` says that the provider has answered to the token."""
        proofs = [*self._proofs(answer, matcher.length), *(digest(self._scope, handle) for handle in handles)]
        return proofs + self._membership if accepted and matcher.key != self._own.key else proofs

    def _shown(self) -> list[int]:
        """The proofs that this request shows."""
        request = self._own.history
        proofs = [digest(self._scope, request.previous)] if request.previous else []
        answers = (index for index in reversed(range(len(request))) if request.message(index).role is Role.ASSISTANT)
        for index in islice(answers, MAX_ANSWERS):
            message = request.message(index)
            proofs += [digest(self._scope, message.reference)] if message.reference else self._proofs(message, index)
        return proofs

    def _proofs(self, answer: Answer | Message, index: int) -> Iterator[int]:
        """A common answer could be guessed. It counts only with what led to it, and an unguessable session name."""
        if is_unguessable(answer):
            yield digest_of_answer(self._scope, answer)
        elif self._has_private_name:
            yield digest_of_answer(f"{self._scope} {self._own.opening} {self._own.preceding(index)}", answer)
