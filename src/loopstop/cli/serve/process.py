"""Starts the proxy, and prints its addresses."""

import sys
from functools import partial
from urllib.parse import quote

import click
import structlog
import uvloop

from loopstop.config import Config, ConfigError, ConfigSource, Options
from loopstop.config.urls import LOOPBACK_OF_ANY, ROOT
from loopstop.dashboard.token import admin_link
from loopstop.mcp.http.endpoint import Endpoint
from loopstop.proxy.server import serving
from loopstop.proxy.server.workers import Workers
from loopstop.telemetry import otlp
from loopstop.telemetry.log import configure_logging


def serve(options: Options, workers: int) -> None:
    configure_logging()
    if problem := otlp.problem():
        structlog.get_logger().warning(problem)
    serving.raise_file_limit()
    uvloop.run(_serve(options, workers))


async def _serve(options: Options, workers: int) -> None:
    source = ConfigSource(options)
    with await serving.claim(source.current) as listener:
        announce = partial(_announce, source.current, serving.origin_of(listener))
        if workers == 1:
            await serving.serve_alone(listener, source, Endpoint, announce)
        else:
            await Workers(options, listener, Endpoint).serve(workers, announce)


def _announce(config: Config, origin: str) -> None:
    where = f"{origin} and on all other interfaces" if config.host in LOOPBACK_OF_ANY else origin
    click.echo(f"Loopstop is listening on {where}, with the {config.policy.profile} profile. For your agent:\n")
    click.secho(f"  export OPENAI_BASE_URL={origin}/v1\n  export ANTHROPIC_BASE_URL={origin}\n", bold=True)
    for name in config.mcp:
        click.echo(f"MCP server: {origin}/mcp/{quote(name, safe='')}")
    click.echo(f"Dashboard: {dashboard_address(config, origin)}")


def dashboard_address(config: Config, origin: str) -> str:
    """The dashboard's link as it may be printed, or the reason why it is closed."""
    try:
        link = admin_link(config, origin)
    except ConfigError as error:
        return f"closed. {error}"
    # The link holds the admin token, and anything but a terminal may be a log.
    return link if sys.stdout.isatty() else f"{origin}{ROOT} (its token is in {config.dashboard.token_file})"
