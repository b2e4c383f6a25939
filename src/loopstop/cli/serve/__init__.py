"""`loopstop serve`. `process` does the work."""

import signal
from typing import Any

import click

from loopstop.cli.options import config_option, db_option, profile_option, upstream_option
from loopstop.config import Options


@click.command("serve")
@upstream_option
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="The port to listen on; 0 picks a free one.  [default: 8787]"
)
@config_option
@db_option
@profile_option
@click.option(
    "--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="How many processes serve requests."
)
@click.option("--as-service", is_flag=True, hidden=True)  # as `loopstop setup` starts it
def command(workers: int, as_service: bool, **flags: Any) -> None:
    """Start the proxy and its dashboard.

    SIGHUP reloads the configuration. SIGTERM or Ctrl-C shuts the proxy down once open requests have finished.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the configuration is watched
    from loopstop.cli.serve.as_service import CACHE_BYTES, start_watching
    from loopstop.cli.serve.process import serve

    if as_service:
        start_watching()
    serve(Options(**flags, cache_bytes=CACHE_BYTES if as_service else None), workers)
