"""Asks whether the proxy is up."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException

TIMEOUT = 2.0  # seconds


def health_at(host: str, port: int) -> dict[str, str]:
    """What /healthz says. Empty if nothing answers there as the proxy does."""
    try:
        with closing(HTTPConnection(host, port, TIMEOUT)) as connection:
            connection.request("GET", "/healthz")
            health = json.loads(connection.getresponse().read(4096))
    except (OSError, HTTPException, ValueError):
        return {}
    return health if isinstance(health, dict) and health.keys() >= {"status", "guard", "store"} else {}
