"""Keeps issued keys from using each other's data at the provider, where they all share one key."""

import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from cachetools import LRUCache

from loopstop.dialects.base import UnreadableError
from loopstop.dialects.metered.paths import fetched_response, may_refer_to_stored
from loopstop.dialects.stored import Reference, references_in
from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.errors import DeniedError
from loopstop.engine.offload import offload
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.records import Alert
from loopstop.store import owners
from loopstop.store.base import StoreError, Transaction

MAX_REMEMBERED = 50_000  # ids whose owner is known without the store, at about 150 bytes each


class Ownership:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: LRUCache[int, None] = LRUCache(MAX_REMEMBERED)  # digests of a key and an id that it owns

    async def check(self, key: str, method: str, path: str, body: bytes) -> None:
        """Raises `DeniedError` if the request of an issued key names something that is not its own."""
        references = await offload(len(body), _references, method, path, body)
        unknown = [each for each in references if digest(key, each.id) not in self._known]
        if not unknown:
            return
        try:
            assert self._ledger.store
            foreign = await self._ledger.store.write(partial(owners.first_foreign, key=key, references=unknown))
        except StoreError:
            message = "Loopstop's store is down, so it cannot check whose stored data this is. Try again shortly."
            raise DeniedError(503, "store_unavailable", message) from None
        if foreign:
            raise DeniedError(404, "not_found", f'This key has nothing stored under the id "{foreign.id[:200]}".')
        self._remember(key, (reference.id for reference in unknown))

    async def give(self, key: str, ids: Collection[str]) -> None:
        """Record that these ids are the issued key's. Call it before its client sees them."""
        if not (new := [id_ for id_ in ids if id_ and digest(key, id_) not in self._known]):
            return
        self._remember(key, new)

        async def posting(tx: Transaction) -> Sequence[Alert]:
            await owners.give(tx, key, new, time.time())
            return ()

        await self._ledger.post(posting)

    def _remember(self, key: str, ids: Iterable[str]) -> None:
        for id_ in ids:
            self._known[digest(key, id_)] = None


def _references(method: str, path: str, body: bytes) -> list[Reference]:
    if fetched := fetched_response(method, path):
        return [Reference(fetched)]
    try:
        return references_in(body) if method == "POST" and may_refer_to_stored(path) else []
    except UnreadableError:
        message = "The body is not a JSON object in a known encoding, so Loopstop cannot check what it refers to."
        raise DeniedError(400, "invalid_json", message) from None
