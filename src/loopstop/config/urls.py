"""Where the dashboard's pages are, and which names and origins are this proxy's own.

Another site can point a name of its own at this address, or make a browser send a request here.
"""

from ipaddress import ip_address
from urllib.parse import urlsplit

from loopstop.config.settings import Config

ROOT = "/loopstop"
API = f"{ROOT}/api"
LOOPBACK_OF_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for the hosts that stand for all interfaces


def public_origin(config: Config) -> str:
    """Where an operator's browser finds this proxy; empty if the configuration does not tell."""
    if config.dashboard.url:
        return config.dashboard.url.rstrip("/").removesuffix(ROOT)
    if not config.port:
        return ""
    host = "localhost" if config.host in LOOPBACK_OF_ANY else config.host
    return f"http://[{host}]:{config.port}" if ":" in host else f"http://{host}:{config.port}"


def site_problem(config: Config, host: str, origin: str | None) -> str:
    """Why a request with these Host and Origin headers is refused. Empty if it is not."""
    if not _is_own_host(config, host):
        return "Loopstop is not served under this name. Add it to dashboard.hosts."
    if origin is not None and not _is_own_origin(config, host, origin):
        return "Loopstop refuses requests whose Origin header names another site."
    return ""


def _is_own_host(config: Config, host: str) -> bool:
    """`host` is the Host header. An address is always accepted, since no other site can have it."""
    name = _name_in(host)
    if name == "localhost" or _is_address(name):
        return True
    return bool(name) and name in (urlsplit(public_origin(config)).hostname, *map(_name_in, config.dashboard.hosts))


def _is_own_origin(config: Config, host: str, origin: str) -> bool:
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
