"""What all outgoing connections share: which proxy to use, which certificates to trust, and when to try again."""

import os
import ssl
import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache

import certifi
from yarl import URL


def ssl_context() -> ssl.SSLContext:
    """Trusts `SSL_CERT_FILE`, else `SSL_CERT_DIR`, else certifi's roots: on macOS, Python may have none of its own."""
    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if folder and not file:
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=file or certifi.where())


def proxy_for(url: URL) -> str | None:
    """By `HTTPS_PROXY` and `NO_PROXY`. aiohttp's own look-up takes a thread for each request, and reads `.netrc`."""
    return _proxy_for(url.scheme, f"{url.host}:{url.port}")


@lru_cache(maxsize=64)
def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = None if urllib.request.proxy_bypass(host) else proxies.get(scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def is_transient(status: int) -> bool:
    """Whether a request that got this HTTP status may succeed if it is sent again."""
    return status in (408, 429) or status >= 500


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, which has a number of them or a date. 0 for anything else."""
    with suppress(ValueError, OverflowError):
        return float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
