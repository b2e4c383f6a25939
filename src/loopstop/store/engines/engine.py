"""What the two engines share: tracking outages, and the statements that bring a store up to date."""

from collections.abc import Sequence
from typing import Any

from loopstop.store import schema
from loopstop.store.base import StatementError, Store, StoreError

LOCK_TIMEOUT = 2.0  # seconds that a write waits for a store that has been working
PROBE_EVERY = 0.5  # seconds between checks of whether a store that is down has come back


class Engine(Store):
    """Tracks outages in `problem`, and logs the start and the end of each once."""

    def __init__(self, db: str) -> None:
        self.name = printable_name(db)
        self._closing = False

    def empty_log(self) -> None:
        """A server looks after its own."""

    def _outage(self, cause: object) -> StoreError:
        was_working = not self.problem
        self.problem = f"{self.name}: {cause}"
        if was_working:
            _log().error("the store is down", cause=self.problem)
        return StoreError(self.problem)

    def _refusal(self, cause: object) -> StatementError:
        error = StatementError(f"{self.name}: {cause}")
        _log().error("the store refused a transaction", cause=str(error))
        return error

    def _recovered(self) -> None:
        self.problem = ""
        _log().info("the store is back", store=self.name)


def _log() -> Any:
    import structlog  # slow to import, and commands that read the store have nothing to log

    return structlog.get_logger()


def printable_name(db: str) -> str:
    """A path or URL without the password, which may stand before the host or in the query."""
    scheme, is_url, rest = db.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if is_url else db


def storable(arguments: Sequence[object]) -> list[object]:
    """Clients can send text with a NUL or half a surrogate pair, which a database may refuse."""
    return [
        each.encode(errors="replace").decode().replace("\0", "?")
        if type(each) is str and ("\0" in each or not each.isascii())
        else each
        for each in arguments
    ]


def latest_version() -> int:
    return len(schema.MIGRATIONS)


def statements_from(version: int, *, store: str, id_type: str, blob_type: str, clustered: str = "") -> list[str]:
    """Each engine runs them in one transaction, under a lock."""
    if version > latest_version():
        raise StoreError(
            f"{store} was written by a newer version of Loopstop (schema {version}; this one knows "
            f"{latest_version()}): upgrade Loopstop, or choose another store with --db"
        )
    return [
        statement.replace("{id}", id_type).replace("{blob}", blob_type).replace("{clustered}", clustered)
        for migration in schema.MIGRATIONS[version:]
        for statement in migration
    ]
