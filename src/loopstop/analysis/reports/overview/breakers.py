"""The breakers that are open."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from loopstop.analysis.reports.key_names import Key
from loopstop.analysis.reports.units import moment
from loopstop.guard.history.fingerprints import tool_key
from loopstop.store.base import Store
from loopstop.store.turns import ACTIVE_FOR

MAX_BREAKERS = 50


class OpenBreaker(Struct, frozen=True, kw_only=True):
    tool: str
    # A few digits that tell apart the hosts and programs behind a general tool, whose names are not stored.
    # Empty if the whole tool is cut off.
    target: str
    key: str
    session: str | None  # None if all of the key's runs share it
    session_name: str
    outages: int
    open_until: datetime  # after this, one call may probe the tool


async def read_open_breakers(store: Store, names: Mapping[str, Key], now: float) -> list[OpenBreaker]:
    """One whose probe has long been due is left out: nobody is calling that tool."""
    rows = await store.read(
        f"""SELECT tool, circuit, key, owner, (SELECT name FROM sessions WHERE id = owner), outages, open_until
        FROM breakers WHERE open_until > ? ORDER BY open_until DESC LIMIT {MAX_BREAKERS}""",
        now - ACTIVE_FOR,
    )
    breakers = [
        OpenBreaker(
            tool=tool,
            target="" if circuit == tool_key(tool) else f"{circuit % 16**4:04x}",
            key=names.get(key, Key(key)).label,
            session=None if owner == key else owner,
            session_name=session_name or "",
            outages=outages,
            open_until=moment(open_until),
        )
        for tool, circuit, key, owner, session_name, outages, open_until in rows
    ]
    return sorted(breakers, key=lambda breaker: (breaker.tool, breaker.target, breaker.session_name))
