"""Rounds and spells the limits that calibration and remedies propose."""

from math import ceil

from loopstop.guard.spending.spend import dollars_of

DIGITS = 2  # significant digits of a limit; more would be noise, and rounding up only lowers the risk


def rounded_up(limit: float) -> int:
    whole = max(ceil(limit), 1)
    step: int = 10 ** max(len(str(whole)) - DIGITS, 0)
    return ceil(whole / step) * step


def as_toml(measure: str, limit: int) -> str:
    """`measure` is a field of `Spend`."""
    if measure == "money":
        return f"{dollars_of(limit):f}"
    if measure == "seconds":
        minutes, seconds = divmod(limit, 60)
        if not seconds:
            return f'"{minutes}m"'
        return f'"{minutes}m{seconds}s"' if minutes else f'"{seconds}s"'
    return f"{limit:_}" if limit >= 10_000 else str(limit)
