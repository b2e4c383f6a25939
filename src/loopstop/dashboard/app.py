"""Builds the Litestar application."""

from collections.abc import Callable
from pathlib import Path

from litestar import Litestar, Router, get, post
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.response import Redirect
from litestar.static_files import create_static_files_router

from loopstop.config import ConfigSource
from loopstop.config.urls import API, ROOT
from loopstop.dashboard import api, pages
from loopstop.dashboard.access import HEADERS, Access
from loopstop.dashboard.backend import Backend
from loopstop.dashboard.errors import error_response
from loopstop.dashboard.parameters import RunQuery, StepQuery
from loopstop.store.base import Store
from loopstop.telemetry.health import Health

_MAX_BODY = 4096  # bytes: a token or a review mark


def create_app(source: ConfigSource, store: Store, health: Callable[[], Health]) -> Litestar:
    access, backend = Access(source, store), Backend(source, store, health)

    @get("/", sync_to_thread=False)
    def home() -> Redirect:
        return Redirect(ROOT)

    static = create_static_files_router("/static", [Path(__file__).with_name("static")])
    sign_in = get("/sign-in")(access.follow_link), post("/sign-in")(access.send_form)
    sign_out = post("/sign-out")(access.sign_out)
    dashboard = Router(
        ROOT,
        route_handlers=[
            Router("/", route_handlers=[*sign_in, sign_out, static], include_in_schema=False),
            Router("/", route_handlers=pages.HANDLERS, guards=[access.require_token], include_in_schema=False),
            Router("/api", route_handlers=api.HANDLERS, guards=[access.require_token]),
        ],
        guards=[access.require_own_site],
        dependencies={
            "proxy": Provide(lambda: backend, sync_to_thread=False),
            "wanted": Provide(RunQuery, sync_to_thread=False),
            "steps": Provide(StepQuery, sync_to_thread=False),
        },
        response_headers=HEADERS,
        request_max_body_size=_MAX_BODY,
    )
    return Litestar(
        [dashboard, Router("/", route_handlers=[home], include_in_schema=False)],
        logging_config=None,  # Litestar's own would replace ours
        exception_handlers={Exception: error_response, 404: error_response, 500: error_response},
        openapi_config=OpenAPIConfig(
            title="Loopstop",
            version="1",
            description="Runs, stops and spend, as the dashboard shows them.",
            path=API,
            render_plugins=[JsonRenderPlugin()],
            use_handler_docstrings=True,
            components=Components(security_schemes={"adminToken": SecurityScheme(type="http", scheme="bearer")}),
            security=[{"adminToken": []}],
        ),
    )
