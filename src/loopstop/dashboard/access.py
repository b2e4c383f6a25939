"""Who may see the dashboard: the holder of the admin token, and only from the dashboard's own site."""

import hmac
import re
import secrets
import time
from typing import Any

from litestar.connection import ASGIConnection
from litestar.datastructures import Cookie
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException
from litestar.handlers import BaseRouteHandler
from litestar.params import FromQuery, URLEncodedBody
from litestar.response import Redirect
from msgspec import Struct

from loopstop.config import ConfigSource
from loopstop.config.urls import ROOT, public_origin, site_problem
from loopstop.dashboard.render import AnyRequest
from loopstop.dashboard.token import admin_token
from loopstop.store import Store, sign_outs

Connection = ASGIConnection[Any, Any, Any, Any]

SIGNED_IN_FOR = 7 * 86_400  # seconds
_OWN_PAGE = re.compile(rf"{ROOT}(?:[/?][!-~]*)?")

# Tool names and excerpts are escaped. Should one ever slip through, it can still run and load nothing.
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-store",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Credentials(Struct):
    token: str = ""


class Access:
    def __init__(self, source: ConfigSource, store: Store) -> None:
        self._source = source
        self._store = store

    def __deepcopy__(self, _: object) -> "Access":
        """Litestar copies its routers with their guards, and a store cannot be copied."""
        return self

    async def require_own_site(self, connection: Connection, _: BaseRouteHandler) -> None:
        """Another site can point a name of its own at this address, or make the operator's browser send a form."""
        headers = connection.headers
        if problem := site_problem(self._source.current, headers.get("host", ""), headers.get("origin")):
            raise PermissionDeniedException(problem)

    async def require_token(self, connection: Connection, _: BaseRouteHandler) -> None:
        scheme, _space, token = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_token(token):
            return
        if not await self._signed_in_browser(connection):
            raise NotAuthorizedException(
                "The admin token is needed, as 'Authorization: Bearer TOKEN'.", headers={"www-authenticate": "Bearer"}
            )
        # A browser names the origin of every POST, and the cookie alone does not show that the operator meant it.
        if connection.scope.get("method") != "GET" and "origin" not in connection.headers:
            raise PermissionDeniedException("A change needs an Origin header, or the token itself.")

    async def follow_link(self, request: AnyRequest, token: FromQuery[str] = "") -> Redirect:
        return await self._sign_in(request, token, ROOT)

    async def send_form(
        self, request: AnyRequest, data: URLEncodedBody[Credentials], back: FromQuery[str] = ROOT
    ) -> Redirect:
        return await self._sign_in(request, data.token, back)

    async def _sign_in(self, connection: Connection, token: str, page: str) -> Redirect:
        """Trades the admin token for a cookie. It comes from the link on the terminal, or is typed into a form."""
        if not self._is_token(token):
            raise NotAuthorizedException("That is not the admin token.", extra={"rejected": bool(token), "back": page})
        # A browser keeps its id, so that signing out also ends the cookies that it had before.
        browser = await self._signed_in_browser(connection) or secrets.token_hex(16)
        response = return_to(page)
        response.set_cookie(self._cookie(connection, browser))
        return response

    async def sign_out(self, request: AnyRequest) -> Redirect:
        if browser := await self._signed_in_browser(request):
            await sign_outs.add(self._store, browser)
        response = return_to(ROOT)
        response.delete_cookie(self._cookie_name(), path=ROOT)
        return response

    def _is_token(self, text: str) -> bool:
        return _same(text.strip(), admin_token(self._source.current))

    async def _signed_in_browser(self, connection: Connection) -> str | None:
        """The id in the request's cookie, unless that is forged, has expired or was signed out."""
        claim, _, signature = connection.cookies.get(self._cookie_name(), "").rpartition(".")
        if not _same(signature, self._signature(f"cookie {claim}")):
            return None
        browser, _, expires = claim.partition(".")
        return None if time.time() >= int(expires) or await sign_outs.has(self._store, browser) else browser

    def _signature(self, text: str) -> str:
        """It derives from the token, so every replica accepts it."""
        return hmac.new(admin_token(self._source.current).encode(), text.encode(errors="replace"), "sha256").hexdigest()

    def _cookie_name(self) -> str:
        """Browsers share cookies among ports, so two proxies on one host need different names."""
        return f"loopstop-{self._signature('loopstop dashboard')[:8]}"

    def _cookie(self, connection: Connection, browser: str) -> Cookie:
        config, claim = self._source.current, f"{browser}.{int(time.time()) + SIGNED_IN_FOR}"
        behind_tls = public_origin(config).lower() == f"https://{connection.headers.get('host', '').lower()}"
        return Cookie(
            self._cookie_name(),
            value=f"{claim}.{self._signature(f'cookie {claim}')}",
            path=ROOT,  # so it never goes upstream
            max_age=SIGNED_IN_FOR,
            httponly=True,
            samesite="lax",  # a link in an alert opens signed in
            secure=behind_tls,
        )


def return_to(page: str) -> Redirect:
    """The page comes from the request, so anything but one of the dashboard's leads to the overview."""
    return Redirect(page if _OWN_PAGE.fullmatch(page) else ROOT, status_code=303)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
