"""What requests use up, in whole units."""

from decimal import ROUND_CEILING, Decimal

from msgspec import Struct
from msgspec.structs import replace

# Money is counted in ten-billionths of a dollar: exact for any price per million tokens with four
# decimals, and a 64-bit column still holds $900 million.
DOLLAR = 10**10
BYTES_PER_TOKEN = 4
# The most that one request reserves or is charged. No real one comes near, and so no client's or provider's number
# can overflow the store's sums.
MAX_TOKENS = 10**10
MAX_MONEY = 10_000 * DOLLAR


def tokens_in(size: int) -> int:
    """An estimate, for text of this many bytes."""
    return -(-size // BYTES_PER_TOKEN)


def money_of(dollars: Decimal) -> int:
    return int((dollars * DOLLAR).to_integral_value(ROUND_CEILING))


def dollars_of(money: int) -> Decimal:
    return Decimal(money) / DOLLAR


class Service(Struct, frozen=True):
    """What changes a model's price, as a request asks for it or an answer reports it. Empty where it does not say."""

    tier: str = ""  # such as "priority" or "flex"
    speed: str = ""
    region: str = ""
    caches_12h: bool = False


UNSPECIFIED = Service()


class Usage(Struct, frozen=True):
    """The tokens of one answer."""

    input: int = 0  # all of it, cached or not
    output: int = 0  # all of it, reasoning included
    cache_read: int = 0  # part of `input`
    cache_write: int = 0  # part of `input`
    cache_write_hour: int = 0  # part of `cache_write`: kept for an hour, at a higher price
    reasoning: int = 0  # part of `output`
    money: int | None = None  # the cost, where the provider reported it
    estimated: bool = False
    cache_write_12h: int | None = None  # part of `cache_write`, where the provider reported it
    service: Service = UNSPECIFIED
    # Tokens that are not text, by the name of their price, such as "input_audio". They are part of the counts above.
    media: tuple[tuple[str, int], ...] = ()
    other_models: tuple[tuple[str, "Usage"], ...] = ()  # the parts that an advisor or a fallback model used

    @property
    def tokens(self) -> int:
        return self.input + self.output

    def without(self, part: "Usage") -> "Usage":
        counts = ("input", "output", "cache_read", "cache_write", "cache_write_hour", "reasoning")
        return replace(self, **{name: max(getattr(self, name) - getattr(part, name), 0) for name in counts})


class Spend(Struct, frozen=True):
    """What a turn, run, session or key has used of everything that a budget can limit."""

    rounds: int = 0
    tool_calls: int = 0
    tokens: int = 0
    money: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(
            self.rounds + other.rounds,
            self.tool_calls + other.tool_calls,
            self.tokens + other.tokens,
            self.money + other.money,
            self.seconds + other.seconds,
        )


NOTHING = Spend()
