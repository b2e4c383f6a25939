"""A session's spend, and whether it is stopped."""

from datetime import datetime

from msgspec import Struct

from loopstop.analysis.reports.key_names import read_key
from loopstop.analysis.reports.units import Totals, moment, totals_of
from loopstop.config import Config
from loopstop.store import accounts
from loopstop.store.base import Store
from loopstop.store.controls import RESUMABLE


class Session(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    key: str  # its name, or the start of its SHA-256
    enforced: bool  # now; otherwise its key is only observed, and a stop changes nothing
    held: bool  # an operator stopped it
    stops: int  # by the guard, in a row
    resumable: bool  # a resume would change something
    resumed_at: datetime | None
    runs: int
    spend: Totals


async def read_session(store: Store, session: str, config: Config | None = None) -> Session | None:
    """Without the proxy's configuration, the session is taken to be enforced if its latest request was."""
    rows = await store.read(
        f"""SELECT name, key, enforced, held, stops, resumed_at,
        EXISTS (SELECT 1 FROM runs WHERE session = sessions.id AND {RESUMABLE}),
        (SELECT COUNT(*) FROM runs WHERE session = sessions.id AND side = 0), {accounts.TOTALS}
        FROM sessions WHERE id = ?""",
        session,
    )
    if not rows:
        return None
    name, sha256, enforced, held, stops, resumed_at, has_stopped_runs, runs, *spend = rows[0]
    key = await read_key(store, config, sha256)
    return Session(
        id=session,
        name=name,
        key=key.label,
        enforced=key.policy.enforce if config else bool(enforced),
        held=bool(held),
        stops=stops,
        resumable=bool(held or stops or has_stopped_runs),
        resumed_at=moment(resumed_at) if resumed_at else None,
        runs=runs,
        spend=totals_of(spend),
    )
