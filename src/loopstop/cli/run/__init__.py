"""`loopstop run`."""

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import click
import uvloop
from msgspec.structs import replace

from loopstop.analysis.wording import duration, printable
from loopstop.cli import ENVIRONMENT
from loopstop.cli.options import config_option, db_option, profile_option, upstream_option
from loopstop.cli.run.child import Child
from loopstop.cli.run.claude_code import ways_around
from loopstop.cli.run.environment import Adoption, adopt, arguments_for, environment_for
from loopstop.cli.run.summary import Summary
from loopstop.config import Options, load, values
from loopstop.config.policies import LIMIT_FIELDS
from loopstop.guard.policy import Limits
from loopstop.mcp.http.endpoint import Endpoint
from loopstop.proxy.billing.command_budget import CommandBudget
from loopstop.proxy.server import serving
from loopstop.telemetry.log import configure_logging

# The last three are as in timeout(1).
STOPPED, OUTLIVED, NOT_EXECUTABLE, NOT_FOUND = 123, 124, 126, 127
DRAIN_SECONDS = 1  # short, because no client is left once the command has exited

_READERS: dict[str, values.Reader[Any]] = {
    "tokens": values.count(),
    "dollars": values.dollars,
    "rounds": values.count(),
    "tool_calls": values.count(),
    "time": values.timeout,
    "grace": values.duration,
}


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--tokens", metavar="N", help="The most tokens, such as 500000 or 2m.")
@click.option("--dollars", metavar="AMOUNT", help="The most dollars.")
@click.option("--rounds", metavar="N", help="The most requests to a model.")
@click.option("--tool-calls", metavar="N", help="The most tool calls.")
@click.option("--time", metavar="DURATION", help="The deadline, by the clock, such as 90s or 10m.")
@click.option("--grace", metavar="DURATION", default="10s", show_default=True, help="How long it may outlive --time.")
@upstream_option
@config_option
@db_option
@profile_option
@click.option("--log", type=click.File("a", "utf-8", lazy=False), metavar="FILE", help="Append the proxy's log here.")
@click.argument("arguments", metavar="-- COMMAND", nargs=-1, required=True, type=click.UNPROCESSED)
def command(arguments: Sequence[str], log: TextIO | None, grace: str, **flags: Any) -> None:
    """Run COMMAND behind a private proxy. The limits are for the whole command, over all its runs and keys.

    The exit status is the command's, or 123 if its main agent was stopped, or 124 if it had to be ended.
    """
    # The terminal belongs to the command, so the proxy logs to a file or not at all.
    configure_logging(logging.INFO if log else logging.CRITICAL + 1, log)
    given = {name: text for name, text in flags.items() if name in _READERS and text is not None}
    limits = Limits(**{LIMIT_FIELDS.get(name, name): _read(name, text) for name, text in given.items()})
    chosen = {name: value for name, value in flags.items() if name not in _READERS}
    options = Options(host="127.0.0.1", port=0, **chosen)
    settings = load(options)
    adoption = adopt(replace(options, overrides=_overrides(given, [*settings.keys])), settings, ENVIRONMENT)
    for name in adoption.left_alone:
        _say(f"warning: ${name} names a further upstream, so requests that use it are not guarded.")
    for cause in ways_around(arguments, ENVIRONMENT):
        _say(f"warning: Claude Code is not guarded, because {printable(cause)}.")
    sys.exit(uvloop.run(_run(arguments, adoption, limits, _read("grace", grace))))


def _read(name: str, text: str) -> Any:
    try:
        return _READERS[name](text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=f"--{name.replace('_', '-')}") from None


def _overrides(limits: Mapping[str, str], keys: Sequence[str]) -> dict[str, object]:
    """One run may use all that the command may, whatever the profile or a key's policy says."""
    own = {"policy": {"run": limits}}
    return {"drain": DRAIN_SECONDS, **own, "keys": dict.fromkeys(keys, own)}


async def _run(arguments: Sequence[str], adoption: Adoption, limits: Limits, grace: float) -> int:
    child, command_budget = Child(), CommandBudget(limits)
    summary = Summary(command_budget)
    async with serving.running(adoption.options, summary.add, command_budget, Endpoint) as proxy:
        environment = environment_for(adoption, proxy.config, proxy.url, ENVIRONMENT)
        try:
            child.start(arguments_for(arguments, proxy.url), environment)
        except OSError as error:
            _say(f"cannot run {printable(arguments[0])}: {error.strerror}")
            return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
        command_budget.started_at = time.monotonic()
        serving.raise_file_limit()  # only now, so that the command keeps its own
        status = await child.wait(limits.seconds + grace if limits.seconds and proxy.config.policy.enforce else None)
    for line in summary.lines():
        _say(line)
    if child.outlived:
        _say(f"ended the command: it was still running {duration(grace)} after its deadline.")
        return OUTLIVED
    return STOPPED if summary.was_main_agent_stopped else status


def _say(line: str) -> None:
    click.echo(f"{click.style('loopstop:', bold=True)} {line}", err=True)
