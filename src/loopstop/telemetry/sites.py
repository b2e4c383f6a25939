"""Which names and origins are this proxy's own.

Another site can point a name of its own at this address, or make a browser send a request here.
"""

from ipaddress import ip_address
from urllib.parse import urlsplit

from loopstop.config import Config
from loopstop.telemetry.urls import public_origin


def is_own_host(config: Config, host: str) -> bool:
    """`host` is the Host header. An address is always accepted, since no other site can have it."""
    name = _name_in(host)
    if name == "localhost" or _is_address(name):
        return True
    return bool(name) and name in (urlsplit(public_origin(config)).hostname, *map(_name_in, config.dashboard.hosts))


def is_own_origin(config: Config, host: str, origin: str) -> bool:
    own = (public_origin(config), f"http://{host}", f"https://{host}")
    return bool(origin) and origin.lower() in map(str.lower, own)


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
