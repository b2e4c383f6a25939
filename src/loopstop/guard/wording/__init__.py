"""What the guard writes: `notices` to the model, the `question` for an opinion, and `partial` answers."""


def plural(number: float, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
