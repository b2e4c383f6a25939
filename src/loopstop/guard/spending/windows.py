"""A subscription's windows: the periods, such as five hours and a week, in which its plan allows so much use."""

from math import ceil

from msgspec import Struct

SUBJECT = "The subscription's"  # how each finding about a window begins
ALERT_ABOVE = 90.0  # percent used
RESET_TOLERANCE = 600.0  # seconds by which two answers may differ about the same reset


class Window(Struct, frozen=True, array_like=True):
    """One window, as an answer of the provider reported it."""

    name: str  # such as "5h" or "7d"
    used: float  # percent
    resets_at: float  # this and the next: seconds since the epoch
    seen_at: float
    resets: str  # `resets_at` as it is shown, such as "2027-01-31 at 14:00 UTC"

    def is_same_period(self, earlier: "Window") -> bool:
        """Whether this is a later report on the same window, with no reset in between."""
        has_reset = earlier.resets_at <= self.seen_at or abs(self.resets_at - earlier.resets_at) > RESET_TOLERANCE
        return self.name == earlier.name and not has_reset

    def differs_from(self, earlier: "Window") -> bool:
        """Whether it has changed enough to be stored again."""
        return not self.is_same_period(earlier) or ceil(self.used) != ceil(earlier.used)

    def __str__(self) -> str:
        return f"{SUBJECT} {self.name} window is {self.used:g}% used, and resets on {self.resets}."


class PlanState(Struct, frozen=True, array_like=True):
    """What a conversation, or the store, knows of a subscription's windows."""

    windows: tuple[Window, ...] = ()
    allowed: tuple[Window, ...] = ()  # those whose reserve a person's message has opened, until they reset
