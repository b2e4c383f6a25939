"""Single values as people type them. Each reader returns the value, or raises `ValueError` with what to write.

No message repeats a value that could be a secret.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from loopstop.guard.spending.spend import money_of

T = TypeVar("T")
Reader = Callable[[Any], T]

# Sums of these must fit the store's 64-bit columns.
MAX_COUNTED = 10**15
MAX_DOLLARS = 10**8
MAX_MULTIPLIER = 100
MAX_SECONDS = 100 * 365 * 86400

_NO_LIMIT = ("none", "unlimited", "off")
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?)"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_BYTES = {"kb": 2**10, "mb": 2**20, "gb": 2**30}
_SECONDS = {
    name: Decimal(length)
    for names, length in (
        ("ms", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w week weeks", "604800"),
    )
    for name in names.split()
}


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if close := get_close_matches(word, choices, n=1):
        return f'did you mean "{close[0]}"?'
    return f"choose from {', '.join(choices)}"


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("expected one line of text in quotes")
    return value.strip()


def paragraph(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected text in quotes")
    return value.strip()


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false, without quotes")
    return value


def choice(*known: str) -> Reader[str]:
    spellings = {name.replace("-", "_"): name for name in known}

    def read(value: object) -> str:
        word = text(value).lower()
        if (name := spellings.get(word.replace("-", "_"))) is None:
            raise ValueError(f'unknown value "{word}"; {suggestion(word, known)}')
        return name

    return read


def each(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """A list, or one item by itself."""
    return lambda value: tuple(map(reader, value if isinstance(value, list | tuple) else [value]))


def or_none(reader: Reader[T]) -> Reader[T | None]:
    """Lets "none" lift a limit, or undo a setting of the layer below."""

    def read(value: object) -> T | None:
        if isinstance(value, str) and value.strip().lower() in _NO_LIMIT:
            return None
        try:
            return reader(value)
        except ValueError as error:
            raise ValueError(f'{error}, or "none"') from None

    return read


def count(least: int = 0, most: int = MAX_COUNTED) -> Reader[int]:
    def read(value: object) -> int:
        number = _amount(value, _MULTIPLES)
        if number is None or not least <= number <= most or number != int(number):
            bounds = f"{least} or more" if most == MAX_COUNTED else f"{least} to {most}"
            raise ValueError(f"expected a whole number, {bounds}")
        return int(number)

    return read


def dollars(value: object) -> int:
    number = _amount(value.strip().removeprefix("$") if isinstance(value, str) else value, {"": 1})
    if number is None or not 0 <= number <= MAX_DOLLARS:
        raise ValueError(f"expected dollars such as 50 or 0.25, up to {MAX_DOLLARS:_}")
    return money_of(number)


def percent(value: object) -> float:
    """It must have its sign, since 0.5 could mean half or a two-hundredth."""
    written = value.strip() if isinstance(value, str) else ""
    number = _amount(written[:-1], {"": 1}) if written.endswith("%") else None
    if number is None or number >= 100:
        raise ValueError('expected a share below 100%, such as "10%"')
    return float(number)


def multipliers(value: object) -> dict[str, Decimal]:
    if isinstance(value, Mapping):
        numbers = {name: _amount(written, {"": 1, "x": 1}) or Decimal() for name, written in value.items()}
        if all(name and 0 < number <= MAX_MULTIPLIER for name, number in numbers.items()):
            return numbers
    raise ValueError(f"expected a table such as {{ ultrafast = 6 }}, with numbers above 0 and up to {MAX_MULTIPLIER}")


def size(value: object) -> int:
    number = _amount(value, _BYTES) if isinstance(value, str) else None
    if number is None:
        raise ValueError('expected a size such as "32MB"')
    return int(number)


def duration(value: object) -> float:
    """Seconds. A bare number is seconds already."""
    seconds = _amount(value, {"": 1})
    if seconds is None and isinstance(value, str) and re.fullmatch(rf"({_NUMBER} *[a-z]+ *)+", value.strip().lower()):
        parts = re.findall(rf"{_NUMBER} *([a-z]+)", value.lower())
        if all(unit in _SECONDS for _, unit in parts):
            seconds = sum((Decimal(number) * _SECONDS[unit] for number, unit in parts), Decimal())
    if seconds is None or not 0 <= seconds <= MAX_SECONDS:
        raise ValueError('expected a duration such as "90s", "30m", "1h30m" or "7d"')
    return float(seconds)


def timeout(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError('expected a duration above zero, such as "30s"')
    return seconds


def age(value: object) -> float:
    """A duration that must have its unit: someone who writes 30 for days would lose everything."""
    if _amount(value, {"": 1}) is not None:
        raise ValueError('expected a duration with its unit, such as "30d"')
    return timeout(value)


def sha256(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", value.strip()):
        raise ValueError('expected the 64 hex digits that `printf %s "$KEY" | sha256sum` prints, not the key itself')
    return value.strip().lower()


def variable(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := text(value)):
        raise ValueError('expected the name of an environment variable, such as "OPENAI_API_KEY", not the key itself')
    return name


def header(value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name := text(value).lower()):
        raise ValueError('expected the name of a header, such as "api-key"')
    return name


def program(value: object) -> tuple[str, ...]:
    """A program and its arguments. A bare name could find a file that an agent has put on the PATH."""
    if isinstance(value, list) and all(isinstance(word, str) and "\0" not in word for word in value):
        words = tuple(value)
        if not words or Path(words[0]).is_absolute():
            return words
    raise ValueError('expected a list of a program\'s full path and its arguments, such as ["/opt/tell", "--flag"]')


def url(value: object) -> str:
    address = text(value)
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in address:
            return address
    raise ValueError("expected a URL that starts with http:// or https://")


def base_url(value: object) -> str:
    parts = urlsplit(address := url(value))
    if "@" in parts.netloc:
        raise ValueError("a URL cannot hold a user or a password; give the upstream a key_env or a key_file")
    if endpoint := re.search(r"/(chat/completions|responses|messages)/*$", parts.path):
        raise ValueError(f'expected a base URL; leave out "/{endpoint[1]}"')
    return address


def name_or_base_url(value: object) -> str:
    return base_url(value) if re.search(r"[:/.]|^localhost$", name := text(value)) else name


def database(value: object) -> str:
    db = text(value)
    scheme, is_url, rest = db.partition("://")
    if db == ":memory:" or (is_url and scheme.lower() not in ("postgresql", "postgres")):
        raise ValueError("expected the path of an SQLite file, or a postgresql:// URL")
    return f"postgresql://{rest}" if is_url else db


def _amount(value: object, units: dict[str, int]) -> Decimal | None:
    """A finite number, exactly as it was written, or text that is a number and one of the units."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return number if number.is_finite() else None
    if isinstance(value, str):
        match = re.fullmatch(rf"{_NUMBER} *([a-z]*)", value.strip().lower().replace("_", ""))
        if match and match[2] in units:
            return Decimal(match[1]) * units[match[2]]
    return None
