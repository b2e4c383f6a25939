"""Links a request to an earlier answer that is not in its history, as after a summary.

A turn leaves keys in the store, and such a request looks them up: sentences of the answer that it may quote and, in a
named session, keys for the latest turn and for the task. A key only finds a candidate, and `_bridge_to` decides.

One API key may serve thousands of strangers whose prompts share sentences. A missed link only delays a stop, but a
wrong one can stop a stranger's run. So a request starts a new lineage when in doubt.
"""

from binascii import crc32, crc_hqx
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from operator import eq

from msgspec import Struct
from msgspec.structs import replace
from propcache import cached_property

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.conversation import user_text
from loopstop.guard.history.fingerprints import digest, encoded, fingerprint, without_text
from loopstop.guard.history.sentences import REACH, ends_of, sentences_in, texts_in
from loopstop.guard.history.steps import ATTACHMENT, Answer, Message, Role
from loopstop.guard.lineage.matching import LONG_TEXT, Matcher
from loopstop.guard.lineage.position import PAUSE, IncomingRequest, RunPosition
from loopstop.guard.lineage.stored import UNCLAIMED, Bridge, Continuation, Link, Links, Match, TurnState
from loopstop.guard.progress.words import packed, unpacked
from loopstop.guard.verdicts import State

MAX_TRIED = 6  # quoted turns that one request is compared with
MAX_SENTENCES = 512  # of a request that are looked up
MAX_REMEMBERED = 32  # sentences of an answer, the longest, that a request is compared with
MAX_QUOTES = 3  # sentences of an answer, the longest, that become keys
MAX_FIELDS = 8  # of an answer in JSON, each of which adds a key
MIN_QUOTE, MIN_SUMMARY_QUOTE = 20, 32  # bytes of a sentence that becomes a key
# Bytes of a quoted JSON field. One shorter than `MIN_QUOTE` links only requests whose prompts begin alike.
MIN_FIELD = 3
MIN_GROWTH = 16  # bytes that a step adds to a rebuilt history
ESTABLISHED = 8  # rebuilt requests in a row, after which the history may stop growing, as a sliding window does
RESEND_SECONDS = 60.0  # the same request after a longer wait is a scheduled job

_DIGITS = b"0123456789"


class Key(Struct, frozen=True):
    """It is stored as a handle: a digest of it, together with the API key, the session's name and the end user."""

    kind: str
    quote: str = ""


LATEST, TASK = Key("latest"), Key("task")  # the handle of `TASK` includes the task's text
WITHOUT_CALLS = "without calls"  # a kind of key, whose handle includes the history before the last answer


class Bridges:
    """The keys that one request looks up, and those that its turn leaves."""

    def __init__(self, request: IncomingRequest, matcher: Matcher, *, is_matched: bool) -> None:
        """`is_matched` says that its history has an answer of ours."""
        self._request, self._matcher = request, matcher
        self.found_task: tuple[int, int | None] | None = None  # the handle of `TASK` and its turn, if it was looked up
        self._is_matched = is_matched or request.chained
        self._has_history = self._is_matched or any(message.role is Role.ASSISTANT for message in request.messages)

    async def find(self, links: Links) -> Match | None:
        keys = {self._handle(key): key for key in self._keys_to_find()}
        known = await links.turns_of(list(keys)) if keys else {}
        self.found_task = next(((handle, known.get(handle)) for handle, key in keys.items() if key == TASK), None)
        # A history quotes many answers, and continues the latest.
        quoted = {turn: handle for handle, turn in known.items() if keys[handle].quote}
        latest = [quoted[turn] for turn in sorted(quoted, reverse=True)[:MAX_TRIED]]
        for handle in [*latest, *(handle for handle, key in keys.items() if handle in known and not key.quote)]:
            link = await links.by_handle(handle)
            if link and link.continued <= UNCLAIMED and (bridge := self._bridge_to(keys[handle], link)):
                is_same_request = bridge is Bridge.RESENT and link.prefix == self._matcher.prefix
                return Match(link, None, bridge, is_guess=not is_same_request)
        return None

    def _handle(self, key: Key) -> int:
        matcher, text = self._matcher, key.quote
        if key == TASK:  # all that the user's side says first, since its first message may be the same for every task
            messages = map(matcher.message, range(matcher.length))
            text = user_text(takewhile(lambda message: message.role is not Role.ASSISTANT, messages))
        elif key.kind == WITHOUT_CALLS:
            text += str(matcher.history_before_last_answer())
        return digest(matcher.key, matcher.session + matcher.user, key.kind, text)

    def _keys_to_find(self) -> list[Key]:
        keys = []
        if not self._is_matched:
            shortest = MIN_FIELD if not self._has_history and self._request.answers_in_json() else MIN_QUOTE
            quotes = [each for each in islice(self._counts, MAX_SENTENCES) if _size(each) >= shortest]
            keys += [self._key_for(each, repeated=False) for each in quotes]
            keys += [self._key_for(each, repeated=True) for each in quotes if self._counts[each] > 1]
        if (answer := self._last_answer) and not answer.calls and self._request.traits.has_tools:
            keys.append(_key_without_calls(answer.text))
        if self._request.is_named:
            keys += [TASK] if self._has_history else [TASK, LATEST]
        return keys

    def _bridge_to(self, key: Key, link: Link) -> Bridge | None:
        """How the request continues the turn that left this key, if it does."""
        state, request, waited = link.state, self._request, self._matcher.now - link.run.last_at
        if waited < 0:  # the request began before that answer was given
            return None
        if key.kind == WITHOUT_CALLS:
            return Bridge.WITHOUT_CALLS if waited < RESEND_SECONDS else None
        if key == TASK:
            is_resent = state.request == request.identity and waited < RESEND_SECONDS
            if is_resent and (state.planned or state.run_state.state is State.STOPPED):
                return Bridge.RESENT
            return Bridge.RESTARTED if state.failed and not self._has_history and waited < PAUSE else None
        if state.is_summary:
            has_summary = request.is_named or _is_most_of_long_answer(self._added(state), state)
            return Bridge.SUMMARY if key.quote and request.traits.has_tools and has_summary else None
        return Bridge.REBUILT if waited < PAUSE and self._is_rebuilt(state, is_quoted=bool(key.quote)) else None

    def left_by_turn(
        self, state: TurnState, answer: Answer, position: RunPosition, previous: Match | None, *, finished: bool
    ) -> tuple[TurnState, list[int]]:
        """The turn's state with what only a bridge needs, and the handles of the keys by which it can be found."""
        request, keys = self._request, []
        has_task_key = request.is_named and not position.side
        if has_task_key and (state.failed or (not finished and self._may_be_resent(answer, previous))):
            keys.append(TASK)
            state = replace(state, planned=without_text(answer.calls))
        if (answer.calls or state.failed) and not position.side and previous and self._has_lost_calls(previous):
            keys.append(_key_without_calls(answer.text))
        is_asked = position.side or position.said or position.starts_task
        is_mid_task = position.steps and not position.between_tasks
        if is_mid_task and position.uses_tools and not answer.calls and is_asked:
            state, quotes = self._as_summary(state, answer)
            return state, [*map(self._handle, keys + quotes)]
        if not (request.is_named or position.uses_tools) and _size(answer.text) >= LONG_TEXT:
            own = self._own_sentences(answer)
            state = replace(state, is_original=len(own) > 1 and 2 * _size(*own) > _size(*_longest([answer.text])))
        if not self._has_history:
            state, quotes = self._as_step_to_rebuild(state, answer, previous)
            keys += quotes
        return state, [*map(self._handle, keys)]

    def _may_be_resent(self, answer: Answer, previous: Match | None) -> bool:
        """Whether the same request, sent again, would be a loop. If it gets different answers, it is being sampled."""
        if previous and previous.bridge is Bridge.RESENT and previous.link.state.planned:
            return list(map(fingerprint, answer.calls)) == list(map(fingerprint, previous.link.state.planned))
        is_repeated = previous and (previous.continuation is not Continuation.FIRST or previous.bridge)
        return bool(is_repeated) or not self._has_history

    def _has_lost_calls(self, previous: Match) -> bool:
        """Whether the request has the text of the answer that it continues, but not its calls."""
        if previous.bridge or not previous.link.state.first_call:
            return previous.bridge is Bridge.WITHOUT_CALLS
        answer = self._last_answer
        return answer is not None and not answer.calls and ends_of(answer.text) == previous.link.state.text_ends

    def _as_summary(self, state: TurnState, answer: Answer) -> tuple[TurnState, list[Key]]:
        """For an answer in the middle of a task, which the client may put in place of its history."""
        if state.failed:
            return state, []
        # A second summary may well repeat the first, which is in its prompt.
        may_repeat = self._request.is_named and state.was_summarised
        own = _longest([answer.text]) if may_repeat else self._own_sentences(answer)
        keys = [Key("quote", each) for each in own[:MAX_QUOTES] if _size(each) >= MIN_SUMMARY_QUOTE]
        written = tuple((_code(each), 0) for each in own)
        return replace(state, is_summary=bool(keys), written=written, written_size=_size(*own)), keys

    def _as_step_to_rebuild(
        self, state: TurnState, answer: Answer, previous: Match | None
    ) -> tuple[TurnState, list[Key]]:
        """For an answer to a request without history. The client may add it to that request's one message."""
        request, texts = self._request, texts_in(answer)
        times = {sentence: self._times_in_prompt(sentence) for sentence in _longest(texts)}
        quotes = [each for each in islice(times, MAX_QUOTES) if _size(each) >= MIN_QUOTE]
        if request.answers_in_json():
            quotes += [each for text in texts[:MAX_FIELDS] for each in _longest([text])[:1] if each not in quotes]
        keys = [self._key_for(each, repeated=bool(times.get(each))) for each in quotes]
        if request.is_named and len(self._counts) < MAX_SENTENCES and len(self._text) < REACH:
            keys.append(LATEST)
        # The longest of several texts is often the model's thoughts, which clients leave out.
        thoughts = set(sentences_in(max(texts, key=len))) if len(texts) > 1 else set()
        if previous and previous.bridge is Bridge.REBUILT:
            end = max((self._text.rfind(each) + len(each) for each in self._added(previous.link.state)), default=0)
            history = (end, _code(self._text[:end])) if end else None
            state = replace(state, rebuilt=previous.link.state.rebuilt + 1, rebuilt_history=history)
        return replace(
            state,
            action=without_text(planned_in(answer)[0]),
            sentences=packed(self._codes),
            setup=request.setup(),
            written=tuple((_code(sentence), count) for sentence, count in times.items()),
            written_size=_size(*(sentence for sentence in times if sentence not in thoughts)),
        ), keys

    def _is_rebuilt(self, state: TurnState, *, is_quoted: bool) -> bool:
        """Whether the request is the earlier one with its answer added."""
        request = self._request
        if self._has_history or not state.sentences or state.request == request.identity:
            return False
        if not self._is_same_agent(state):  # a sub-agent's task quotes its parent's answer too
            return False
        earlier = set(unpacked(state.sentences))
        kept = len(earlier & self._codes) / len(earlier)
        # A batch under one template replaces a sentence each time, and a history keeps them all. But the page that
        # an agent looks at may change, so with better evidence half is enough.
        if kept < 0.5:
            return False
        added, is_established = self._added(state), state.rebuilt >= ESTABLISHED
        if request.is_named:
            has_grown = request.size >= state.size + MIN_GROWTH
            return bool(added) or (is_established and is_quoted) or (kept == 1 and (has_grown or is_established))
        has_answer = is_established or 2 * _size(*added) > state.written_size
        return (has_answer and (kept == 1 or self._has_history_of(state))) or _is_most_of_long_answer(added, state)

    def _has_history_of(self, state: TurnState) -> bool:
        """Whether the request begins as the earlier one did, up to the end of the steps that that one quoted."""
        if not state.rebuilt_history:
            return False
        length, code = state.rebuilt_history
        return _code(self._text[:length]) == code

    def _is_same_agent(self, state: TurnState) -> bool:
        """An agent may change its tools or its system prompt from step to step, but hardly both."""
        is_alike = not state.setup or any(map(eq, state.setup, self._request.setup()))
        return is_alike and state.agent == self._request.agent

    def _added(self, state: TurnState) -> list[str]:
        """The sentences of the earlier answer that this request has more often than that answer's prompt had."""
        times = dict(state.written)
        return [sentence for sentence, count in self._counts.items() if count > times.get(_code(sentence), count)]

    def _own_sentences(self, answer: Answer) -> list[str]:
        """The longest of those that the model did not copy from its prompt."""
        if self._request.chained and not self._request.is_named:  # the provider holds most of the prompt
            return []
        return [sentence for sentence in _longest([answer.text]) if sentence not in self._prompt]

    def _times_in_prompt(self, sentence: str) -> int:
        """A short sentence counts only where it stands alone, since it may be part of a longer word."""
        return self._counts[sentence] or int(_size(sentence) >= MIN_QUOTE and sentence in self._prompt)

    def _key_for(self, sentence: str, *, repeated: bool) -> Key:
        """A sentence that the prompt had already is found only by a request that repeats it."""
        start = () if _size(sentence) >= MIN_QUOTE else islice(self._counts, 2)
        return Key("repeated quote" if repeated else "quote", "\n".join([*start, sentence]))

    @cached_property
    def _last_answer(self) -> Message | None:
        """None if a result follows it, which shows that the client has run its calls."""
        for message in reversed(self._request.messages):
            if message.results or message.role is Role.ASSISTANT:
                return None if message.results or self._request.chained else message
        return None

    @cached_property
    def _prompt(self) -> str:
        """All that the model read, as far as the request has it."""
        texts = [self._request.instructions()]
        for message in self._request.history():
            texts += [message.text, *(result.text for result in message.results)]
        return "\n".join(texts)

    @cached_property
    def _text(self) -> str:
        return user_text(self._request.history())[:REACH]

    @cached_property
    def _counts(self) -> Counter[str]:
        """The sentences of the user's messages."""
        return Counter(sentences_in(self._text))

    @cached_property
    def _codes(self) -> set[int]:
        """Those sentences without what changes at every step: counters, clocks and screenshots."""
        sentences = map(encoded, islice(self._counts, MAX_SENTENCES))
        return {crc_hqx(ATTACHMENT.sub(b"", sentence).translate(None, _DIGITS), 0) for sentence in sentences}


def _is_most_of_long_answer(sentences: Sequence[str], state: TurnState) -> bool:
    return len(sentences) > 1 and _size(*sentences) >= max(LONG_TEXT, state.written_size // 2 + 1)


def _key_without_calls(text: str) -> Key:
    return Key(WITHOUT_CALLS, str(ends_of(text)))


def _longest(texts: Iterable[str]) -> Sequence[str]:
    """The longest sentences of these texts, the longest first."""
    sentences = dict.fromkeys(each for text in texts for each in sentences_in(text) if _size(each) >= MIN_FIELD)
    return sorted(sentences, key=len, reverse=True)[:MAX_REMEMBERED]


def _size(*texts: str) -> int:
    return len(encoded("".join(texts)))


def _code(text: str) -> int:
    return crc32(encoded(text))
