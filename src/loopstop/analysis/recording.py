"""A saved conversation, as the series of requests that made it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Config
from loopstop.engine.billing.prices import cache_saving, cost_of, rate_of, target_of, token_prices
from loopstop.frameworks import marked
from loopstop.guard.history.conversation import steps_of
from loopstop.guard.history.steps import Answer, Message, Role, Step, Task
from loopstop.guard.spending.budgets import MAX_GAP, CostEstimate
from loopstop.guard.spending.spend import BYTES_PER_TOKEN, Spend, Usage

FRAME_CHARACTERS = 40  # the role, ids and punctuation around each message and call


class Charge(Struct, frozen=True):
    """What one request cost, and the prices behind that. See `CostEstimate` for the last three."""

    money: int | None = None  # None for a model without a price
    input_price: float = 0.0
    output_price: float = 0.0
    cache_saving: float = 0.0


Pricing = Callable[[str, Usage], Charge]  # for a model's name

_UNPRICED = Charge()


def as_reported(model: str, usage: Usage) -> Charge:
    """A `Pricing` without a price list: only a cost that the file reports is known."""
    return Charge(usage.money)


def at_current_prices(config: Config, model: str, usage: Usage) -> Charge:
    """What the usage would cost today: by the configuration, or by the price list that is installed."""
    look_up = partial(rate_of, config, target_of(config.upstream))
    rate = look_up(model, usage.service)
    # As in the proxy, the cost that a provider reports wins.
    money = cost_of(usage, rate, look_up)[0] if rate and usage.money is None else usage.money
    return Charge(money, *token_prices(rate, usage.input), cache_saving(rate))


class RecordedExchange(Struct):
    """One answer and what followed it, as a file has them. Times are in seconds since the epoch, or 0."""

    messages: list[Message]  # the answer, and all up to the next one
    opening: Sequence[Message] | None = None  # the messages before it, unless it goes on from the last exchange
    key: int = 0  # the same in every file that repeats this answer; 0 if that cannot be told
    model: str = ""
    usages: list[Usage] = []  # as reported: its own, and then those of side requests such as a compaction
    asked_at: float = 0.0
    answered_at: float = 0.0


class RecordedTurn(Struct, frozen=True, kw_only=True):
    """One request, its answer, and what came of that."""

    answer: Answer
    messages: Sequence[Message]  # this, `opening`, `key` and the times: see `RecordedExchange`
    opening: Sequence[Message] | None
    key: int
    asked_at: float
    answered_at: float
    uses_tools: bool  # the conversation has had tools so far
    usage: Usage
    growth: int  # tokens of its prompt that the request before did not have
    charge: Charge
    spend: Spend  # with that of side requests, and without the wait before it

    @property
    def sequel(self) -> Task | Step:
        """The step that the answer and its results make, or the task that follows it."""
        return steps_of(self.messages, self.uses_tools)[-1]

    @property
    def is_followed_by_user(self) -> bool:
        """Whether a person, or a hook that speaks as one, has the next word."""
        return any(message.role is Role.USER and not message.is_feedback for message in self.messages)

    def starts_run_after(self, last: "RecordedTurn") -> bool:
        return self.opening is not None or isinstance(last.sequel, Task)

    def estimate(self, *, has_tools: bool, has_work: bool, step_seconds: float = 0.0) -> CostEstimate:
        return CostEstimate(
            self.usage.input,
            input_price=self.charge.input_price,
            output_price=self.charge.output_price,
            growth=self.growth,
            step_seconds=step_seconds,
            has_tools=has_tools,
            has_work=has_work,
        )


class Recording(Struct, frozen=True):
    turns: Iterable[RecordedTurn]  # one for each answer; those of a session's file can be gone through only once
    has_tools: bool
    # It is a coding agent's session. A stop ends only its run there, and the user's next message starts another.
    is_session: bool = False


def recording_of(messages: Sequence[Message], *, has_tools: bool, preamble: int = 0) -> Recording:
    """`preamble` is the size in characters of what each request has besides messages, such as tools."""
    starts = [index for index, message in enumerate(messages) if message.role is Role.ASSISTANT] + [len(messages)]
    exchanges = (
        RecordedExchange(list(messages[start:end]), messages[:start] if start == starts[0] else None)
        for start, end in pairwise(starts)
    )
    return Recording(tuple(turns_of(exchanges, has_tools=has_tools, preamble=preamble)), has_tools)


def turns_of(
    exchanges: Iterable[RecordedExchange], *, has_tools: bool, pricing: Pricing = as_reported, preamble: int = 0
) -> Iterator[RecordedTurn]:
    """Tokens are estimated only while none have been reported. After that, an answer without usage is free."""
    uses_tools, is_reported, prompt, growth = has_tools, False, 0, 0
    for exchange in exchanges:
        said = exchange.messages[0]
        if exchange.opening is not None:
            prompt, growth = preamble // BYTES_PER_TOKEN + sum(map(_tokens, exchange.opening)), 0
        if exchange.usages:
            usage, is_reported = exchange.usages[0], True
            growth = max(usage.input - prompt, 0) if exchange.opening is None and usage.input else 0
            charge, tokens = _charge_of(exchange, pricing), sum(each.tokens for each in exchange.usages)
        elif is_reported:
            usage, charge, tokens = Usage(prompt + growth), Charge(0), 0
        else:
            usage = Usage(prompt + growth, _tokens(said), estimated=True)
            charge, tokens = _UNPRICED, usage.tokens
        uses_tools = uses_tools or bool(said.calls)
        # An answer that took longer than this means that the machine slept.
        seconds = min(max(exchange.answered_at - exchange.asked_at, 0.0), MAX_GAP)
        yield RecordedTurn(
            answer=Answer(said.text, said.calls, said.reasoning),
            messages=list(map(marked, exchange.messages)),
            opening=exchange.opening and list(map(marked, exchange.opening)),
            key=exchange.key,
            asked_at=exchange.asked_at,
            answered_at=exchange.answered_at,
            uses_tools=uses_tools,
            usage=usage,
            growth=growth,
            charge=charge,
            spend=Spend(1, len(said.calls), tokens, charge.money or 0, seconds),
        )
        prompt, growth = usage.input or prompt, sum(map(_tokens, exchange.messages))


def _charge_of(exchange: RecordedExchange, pricing: Pricing) -> Charge:
    own, *others = (pricing(exchange.model, usage) for usage in exchange.usages)
    if own.money is None or not others:
        return own
    return replace(own, money=own.money + sum(other.money or 0 for other in others))


def _tokens(message: Message) -> int:
    characters = FRAME_CHARACTERS + len(message.text)
    for result in message.results:
        characters += len(result.text)
    for call in message.calls:
        characters += FRAME_CHARACTERS + len(call.tool) + len(call.arguments)
    return characters // BYTES_PER_TOKEN
