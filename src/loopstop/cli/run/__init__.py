"""`loopstop run`. `guarding` does the work, and `messages` and `summary` say how it goes.

`environment` and `flags` point the command at the proxy, by what `agents`, `claude_code` and `codex` know, and
`bypasses` finds what they miss. `child` runs it, with a `witness` for signals and `process_tree` for its deadline.
"""

from typing import Any

import click

from loopstop.cli.options import config_option, db_option, profile_option, upstream_option
from loopstop.config import values


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--tokens", type=values.count(), metavar="N", help="Stop after this many tokens, such as 500000 or 2m.")
@click.option("--dollars", type=values.dollars, metavar="AMOUNT", help="Stop after spending this many dollars.")
@click.option("--rounds", type=values.count(), metavar="N", help="Stop after this many requests to a model.")
@click.option("--tool-calls", type=values.count(), metavar="N", help="Stop after this many tool calls.")
@click.option("--time", type=values.timeout, metavar="DURATION", help="Stop after this much time, such as 90s or 10m.")
@click.option(
    "--grace",
    type=values.duration,
    metavar="DURATION",
    default="10s",
    show_default=True,
    help="Kill the command if it is still running this long after --time.",
)
@click.option("--check", is_flag=True, help="Fail if any run was or would have been stopped, or if none was guarded.")
@click.option("--port", default=0, metavar="N", help="Listen on this port, for an agent with a base URL of its own.")
@upstream_option
@config_option
@db_option
@profile_option
@click.option(
    "--log", type=click.File("a", "utf-8", lazy=False), metavar="FILE", help="Append the proxy's log to this file."
)
@click.argument("arguments", metavar="-- COMMAND", nargs=-1, required=True, type=click.UNPROCESSED)
def command(**options: Any) -> None:
    """Run COMMAND with its requests to models going through a temporary Loopstop proxy.

    For example: loopstop run --dollars 5 -- claude

    The limits apply to everything that the command does, including its sub-agents.

    The exit status is the command's own. It is 123 if Loopstop stopped the main agent, and 124 if it killed the command
    for running past --time. With --check, it is also 123 for a sub-agent or under observe, and 125 if nothing was
    guarded.
    """
    from loopstop.cli.run.guarding import run_guarded

    run_guarded(**options)
