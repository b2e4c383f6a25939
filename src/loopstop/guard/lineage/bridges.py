"""Keeps a lineage together where a request no longer has our answer in its history.

A turn leaves keys in the store, and such a request looks for them: sentences of the answer that it may quote and, in a
named session, keys for the latest turn and for the task. When in doubt, a request starts a new lineage.
"""

import re
from binascii import crc_hqx
from functools import cached_property
from operator import eq

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.conversation import user_text
from loopstop.guard.history.fingerprints import arguments_of, encoded, without_text
from loopstop.guard.history.steps import Answer, Call, Role
from loopstop.guard.lineage.position import PAUSE, IncomingRequest, RunPosition
from loopstop.guard.lineage.stored import Bridge, Continuation, PreviousTurn, TurnState
from loopstop.guard.progress.words import packed, unpacked
from loopstop.guard.verdicts import State

REACH = 60_000  # characters of a request's user messages that are read
MAX_SENTENCES = 512
MIN_QUOTE, MIN_SUMMARY = 20, 32  # bytes of a sentence that counts as quoted
MIN_FIELD = 3  # the same for a field of an answer in JSON; one below `MIN_QUOTE` counts only for the same task
MAX_FIELDS = 8
QUOTES = 3  # sentences of an answer, the longest, by which it can be found
MIN_GROWTH = 16  # bytes that a step adds to a rebuilt history
ESTABLISHED = 8  # rebuilt turns running, after which the history may stop growing, as a window does
RESEND_SECONDS = 60.0  # the same request after a longer wait is on a schedule

_SENTENCE_END = re.compile(r"""[.!?:](?:\s|$)|\\n|[\n<>"{}\u3002\uff01\uff1f\uff1a]""")
_DIGITS = b"0123456789"


class Key(Struct, frozen=True):
    """The driver makes a digest of it, with the client's key and the session's name."""

    kind: str
    quote: str = ""


LATEST, TASK = Key("latest"), Key("task")  # the driver also puts the task's text into a task's key


class Bridges:
    """For one request."""

    def __init__(self, request: IncomingRequest, *, is_matched: bool) -> None:
        """`is_matched` says that its history has an answer of ours, or that the provider holds one."""
        self._request = request
        self._is_matched = is_matched or request.chained
        self._has_history = self._is_matched or any(message.role is Role.ASSISTANT for message in request.messages)

    def sought(self) -> list[Key]:
        """In the order in which they are to be tried."""
        named = [TASK, *([] if self._has_history else [LATEST])] if self._request.is_named else []
        if self._is_matched:
            return named
        least = MIN_FIELD if self._request.answers_in_json and not self._has_history else MIN_QUOTE
        quotes = [self._key_for(each) for each in reversed(self._sentences) if len(encoded(each)) >= least]
        return [*sorted(quotes, key=lambda key: key.kind != "quote"), *named]

    def bridge_to(self, key: Key, previous: PreviousTurn, now: float) -> Bridge | None:
        """The bridge to a turn that left this key, if there is one."""
        state, request, waited = previous.state, self._request, now - previous.run.last_at
        if key == TASK:
            is_resent = state.request == request.identity and waited < RESEND_SECONDS
            if is_resent and (state.planned or state.run_state.state is State.STOPPED):
                return Bridge.RESENT
            return Bridge.RESTARTED if state.failed and not self._has_history and waited < PAUSE else None
        if state.is_summary:
            return Bridge.SUMMARY if key.quote and request.traits.has_tools else None
        if self._has_history or not state.sentences or state.request == request.identity or waited >= PAUSE:
            return None
        if not self._is_same_agent(state):  # a sub-agent's task quotes its parent's answer too
            return None
        earlier = set(unpacked(state.sentences))
        kept, has_grown = len(earlier & self._codes) / len(earlier), request.size >= state.size + MIN_GROWTH
        # The page that an agent looks at may change, so with a quote half is enough. Without one, it may be a batch
        # of items under one template: that replaces a sentence each time, and a history keeps them all.
        is_kept = kept >= 0.5 if key.quote else kept == 1
        return (
            Bridge.REBUILT if is_kept and (key.kind == "quote" or has_grown or state.rebuilt >= ESTABLISHED) else None
        )

    def left_by_turn(
        self, state: TurnState, answer: Answer, position: RunPosition, previous: PreviousTurn | None, *, finished: bool
    ) -> tuple[TurnState, list[Key]]:
        """What this request's turn leaves: its state with what a bridge needs, and its keys."""
        request, keys = self._request, []
        is_repeated = previous and (previous.continuation is not Continuation.FIRST or previous.bridge)
        may_be_resent = not finished and (not self._has_history or is_repeated)
        if request.is_named and not position.side and (may_be_resent or state.failed):
            keys.append(TASK)
            state = replace(state, planned=without_text(answer.calls))
        is_asked = position.side or position.said or position.starts_task
        is_mid_task = position.steps and not position.between_tasks
        if is_mid_task and position.uses_tools and not answer.calls and is_asked:
            quotes = [] if state.failed else _longest(_sentences_in(answer.text), MIN_SUMMARY)
            return replace(state, is_summary=bool(quotes)), keys + quotes
        if self._has_history:
            return state, keys
        rebuilt = previous.state.rebuilt + 1 if previous and previous.bridge is Bridge.REBUILT else 0
        said = _sentences_in("\n".join([answer.text, *(call.arguments for call in answer.calls)]))
        # A sentence that the model took from the prompt will be in the next prompt too, history or not.
        keys += _longest(said if rebuilt else [each for each in said if each not in self._text], MIN_QUOTE)
        if request.answers_in_json:  # its longest sentences are often in a field of thoughts, which is not quoted
            fields = [each for each in _longest_in_fields(answer.text) if rebuilt or not self._has(each)]
            keys += [key for key in map(self._key_for, fields) if key not in keys]
        is_whole = len(self._sentences) < MAX_SENTENCES and len(self._text) < REACH
        keys += [LATEST] if request.is_named and is_whole else []
        action = without_text(planned_in(answer)[0])
        return replace(
            state, action=action, sentences=packed(self._codes), rebuilt=rebuilt, setup=request.setup()
        ), keys

    def _has(self, sentence: str) -> bool:
        """A short one may well be part of a longer word or sentence."""
        return sentence in (self._text if len(encoded(sentence)) >= MIN_QUOTE else self._sentences)

    def _key_for(self, sentence: str) -> Key:
        if len(encoded(sentence)) >= MIN_QUOTE:
            return Key("quote", sentence)
        return Key("short quote", "\n".join([*self._sentences[:2], sentence]))

    def _is_same_agent(self, state: TurnState) -> bool:
        """An agent may change its tools or its system prompt from step to step, but hardly both."""
        is_alike = not state.setup or any(map(eq, state.setup, self._request.setup()))
        return is_alike and state.agent == self._request.agent

    @cached_property
    def _text(self) -> str:
        return user_text(self._request.history())[:REACH]

    @cached_property
    def _sentences(self) -> list[str]:
        return _sentences_in(self._text)

    @cached_property
    def _codes(self) -> set[int]:
        return {crc_hqx(encoded(sentence).translate(None, _DIGITS), 0) for sentence in self._sentences}


def _sentences_in(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, _SENTENCE_END.split(text[:REACH])))))[:MAX_SENTENCES]


def _longest_in_fields(text: str) -> list[str]:
    """The longest sentence of each text in a JSON object."""
    texts = [value for value in arguments_of(Call("", "", text)).values() if isinstance(value, str)][:MAX_FIELDS]
    longest = (max(_sentences_in(value), key=len, default="") for value in texts)
    return [sentence for sentence in longest if len(encoded(sentence)) >= MIN_FIELD]


def _longest(sentences: list[str], least: int) -> list[Key]:
    longest = sorted(sentences, key=len)[-QUOTES:]
    return [Key("quote", sentence) for sentence in longest if len(encoded(sentence)) >= least]
