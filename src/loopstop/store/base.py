"""What both databases offer. SQL is written once, with `?` for each argument, and we make the ids."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Row = Sequence[Any]

_TAG_BITS = 11
_tag = secrets.randbits(_TAG_BITS)
_last_id = 0


class StoreError(Exception):
    """The store is locked, full, gone or unusable. The message names the cause."""


class StatementError(StoreError):
    """The store works, but has refused a statement of this transaction. Trying it again will not help."""


class Transaction(Protocol):
    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        """Run one statement, and return its rows, if it has any."""

    async def change(self, sql: str, *arguments: object) -> bool:
        """Run one statement, and tell whether it changed a row. In SQLite, RETURNING would take twice as long."""

    async def lock(self, name: int) -> None:
        """Keep every other transaction that locks this name waiting until this one ends."""


Work = Callable[[Transaction], Awaitable[T]]


class Store(ABC):
    problem: str = ""  # why the last write failed; empty while the store works

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """Run `work` atomically, and return once it is committed. Raises `StoreError`.

        `work` may be run again after a rollback, so it awaits nothing but the transaction and changes
        nothing else that a second run would not overwrite. Cancelling the caller does not cancel it.
        """

    @abstractmethod
    async def read(self, sql: str, *arguments: object) -> Sequence[Row]:
        """Run a query of any length without holding up requests. Raises `StoreError`."""

    @abstractmethod
    def empty_log(self) -> None:
        """Soon drop the copies of deleted rows that the database's log holds, where a client can."""

    @abstractmethod
    async def close(self) -> None:
        """Finish the writes that are waiting, and close the database."""


def among(values: Sequence[object]) -> str:
    """An IN clause with a placeholder for each value."""
    return f"IN ({', '.join('?' * len(values))})"


def new_id() -> int:
    """For a run or a turn: the time in microseconds, and a tag that tells processes apart."""
    global _last_id
    _last_id = max(_last_id + 1, time.time_ns() // 1000)
    return _last_id << _TAG_BITS | _tag


def first_id_at(seconds: float) -> int:
    """No id made from this time on is lower."""
    return int(seconds * 1_000_000) << _TAG_BITS
