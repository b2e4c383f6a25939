"""`loopstop demo`. `scenes` runs a small `agent` against a scripted `model`."""

import click


@click.command("demo")
@click.option(
    "--dashboard", is_flag=True, help="Keep running afterwards, so that you can see the runs in the dashboard."
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The proxy's port.  [default: a free one]")
def command(dashboard: bool, port: int) -> None:
    """Watch four runs: a loop without Loopstop, the same loop stopped, the same loop rescued by a stronger model, and a
    healthy run that is left alone.

    The models are scripted, so no API key is needed. The proxy is real. Nothing is saved.
    """
    from loopstop.cli.demo.scenes import play

    play(port, dashboard)
