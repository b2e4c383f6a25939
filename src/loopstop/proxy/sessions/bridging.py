"""Keeps the keys of `guard.lineage.bridges` in the store, among the handles, and looks for them there."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from loopstop.guard.history.conversation import user_text
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Role
from loopstop.guard.lineage.bridges import TASK, WITHOUT_CALLS, Bridges, Key
from loopstop.guard.lineage.stored import Bridge, PreviousTurn
from loopstop.proxy.sessions.matching import AnswerMatcher, Match
from loopstop.store import links, turns
from loopstop.store.base import Transaction
from loopstop.store.links import UNCLAIMED

MAX_TRIED = 6  # quoted turns that one request is compared with


class BridgeFinder:
    def __init__(self, matcher: AnswerMatcher) -> None:
        self._matcher = matcher
        self._task_turn: dict[Key, int | None] = {}  # who had the task's key when the request came, if it looked

    async def find(self, tx: Transaction, bridges: Bridges, now: float) -> Match | None:
        keys = {self._handle(key): key for key in bridges.keys_to_find()}
        known = await links.turns_of(tx, list(keys)) if keys else {}
        self._task_turn = {key: known.get(handle) for handle, key in keys.items() if key == TASK}
        # A history quotes many answers, and continues the latest.
        quoted = {turn: handle for handle, turn in known.items() if keys[handle].quote}
        latest = [quoted[turn] for turn in sorted(quoted, reverse=True)[:MAX_TRIED]]
        for handle in [*latest, *(handle for handle, key in keys.items() if handle in known and not key.quote)]:
            link = await links.by_handle(tx, handle)
            if not link or link.continued > UNCLAIMED:
                continue
            if bridge := bridges.bridge_to(keys[handle], PreviousTurn(link.turn_state, link.step, link.run), now):
                is_same_request = bridge is Bridge.RESENT and link.prefix == self._matcher.prefix
                return Match(link, None, bridge, is_guess=not is_same_request)
        return None

    async def leave(self, tx: Transaction, keys: Sequence[Key], turn: int) -> None:
        """Requests for one task that overlap are samples, not a loop, so none of them keeps the task's key."""
        for key in keys:
            handle = self._handle(key)
            overlaps = key in self._task_turn and await turns.take_handle(tx, handle) != self._task_turn[key]
            if not overlaps:
                await turns.give_handle(tx, handle, turn)

    def _handle(self, key: Key) -> int:
        matcher = self._matcher
        text = self._task if key == TASK else key.quote
        if key.kind == WITHOUT_CALLS:
            text += str(matcher.history_before_last_answer())
        return digest(matcher.key, matcher.session + matcher.user, key.kind, text)

    @cached_property
    def _task(self) -> str:
        """All that the user's side says before the first answer: the first message may be the same for every task."""
        messages = map(self._matcher.message, range(len(self._matcher.request)))
        return user_text(takewhile(lambda message: message.role is not Role.ASSISTANT, messages))
