"""Keeps a client's retry from meeting the wait of ours that made it give up.

A wait is noted in the store before it begins, since the retry may reach another replica before this one has seen the
client leave.
"""

from functools import partial

import structlog

from loopstop.guard.history.fingerprints import digest
from loopstop.guard.lineage.stored import Continuation
from loopstop.proxy.sessions.loading import GuardedRequest
from loopstop.store import waits

log = structlog.get_logger()


class Wait:
    def __init__(self, guarded: GuardedRequest) -> None:
        self._guarded = guarded
        self._request: int | None = None  # once it has begun: a digest that is the same for a retry

    async def begin(self) -> bool:
        """Whether an earlier try of this request was kept waiting, and got no answer."""
        guarded, matcher = self._guarded, self._guarded.matcher
        follows = guarded.match.link.turn if guarded.match else matcher.prefix
        self._request = digest("wait", matcher.key, matcher.session, str(follows), str(matcher.identity))
        noting = partial(waits.begin, request=self._request, turn=guarded.bill.id)
        is_first = await guarded.context.services.ledger.attempt(noting)
        if is_first is None:  # the store is down
            is_first = not guarded.previous or guarded.previous.continuation is not Continuation.RETRY
        if not is_first:
            log.warning("a client gave up waiting, so its retry gets no opinion, judge, backoff, refusal or rescue")
        return not is_first

    async def end(self) -> None:
        """The client has stayed for its answer."""
        if self._request is not None:
            await self._guarded.context.services.ledger.attempt(partial(waits.end, request=self._request))
