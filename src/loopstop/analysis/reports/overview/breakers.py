"""The breakers that are open, in the proxy and in the MCP relays."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.reports.key_names import KeyNames
from loopstop.analysis.reports.units import moment
from loopstop.guard.history.fingerprints import tool_key
from loopstop.store.base import Store
from loopstop.store.tools.breakers import RELAY, applies
from loopstop.store.turns import ACTIVE_FOR

MAX_BREAKERS = 50


class OpenBreaker(Struct, frozen=True, kw_only=True):
    tool: str
    # A few digits that tell apart the hosts and programs behind a general tool, whose names are not stored.
    # Empty if the whole tool is cut off.
    target: str
    key: str = ""  # empty in an MCP relay
    session: str | None = None  # None if all of the key's runs share it, and in an MCP relay
    session_name: str = ""
    server: str | None = None  # in an MCP relay: the server's name
    clients: int = 1  # in an MCP relay: how many processes or credentials have this breaker open
    enforced: bool  # False under `observe`: it would be open, and refuses nothing
    outages: int
    open_until: datetime  # after this, one call may probe the tool


async def read_open_breakers(store: Store, names: KeyNames, now: float, *, in_proxy: bool) -> list[OpenBreaker]:
    """A breaker whose probe has long been due is left out: nobody is calling that tool.

    The proxy goes by each key's policy as it is now. A command knows only how it was at the latest request.
    """
    found: dict[tuple[str | None, str, int, int], OpenBreaker] = {}
    for whose in ("key <> ?", "key = ?"):  # so that neither kind crowds the other out
        rows = await store.read(
            f"""SELECT tool, circuit, breakers.key, owner, name, outages, open_until,
                COALESCE(sessions.enforced, breakers.enforced) FROM breakers LEFT JOIN sessions ON id = owner
            WHERE breakers.{whose} AND open_until > ? ORDER BY open_until DESC LIMIT {MAX_BREAKERS}""",
            *(RELAY, now - ACTIVE_FOR),
        )
        for tool, circuit, key, owner, session_name, outages, open_until, enforced in rows:
            if in_proxy and key != RELAY:
                if not applies(names[key].policy, tool, is_shared=owner == key):
                    continue
                enforced = names[key].policy.enforce
            server = owner.partition("/")[2] if key == RELAY else None
            place = server, owner if server is None else "", circuit, enforced  # a server's clients share one entry
            if latest := found.get(place):
                found[place] = replace(latest, clients=latest.clients + 1)
                continue
            found[place] = OpenBreaker(
                tool=tool,
                target="" if circuit == tool_key(tool) else f"{circuit % 16**4:04x}",
                key=names[key].label,
                session=None if key in (owner, RELAY) else owner,
                session_name=session_name or "",
                server=server,
                enforced=bool(enforced),
                outages=outages,
                open_until=moment(open_until),
            )
    return sorted(found.values(), key=lambda each: (each.tool, each.target, each.server or "", each.session_name))
