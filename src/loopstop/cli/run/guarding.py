"""Starts a private proxy, runs the command behind it, and reports how that went."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import uvloop
from msgspec.structs import asdict, replace

from loopstop.analysis.wording import duration
from loopstop.cli import ENVIRONMENT
from loopstop.cli.exit_status import NOTHING_GUARDED, OUTLIVED, STOPPED, cannot_run
from loopstop.cli.run.agents import AGENTS
from loopstop.cli.run.bypasses import agent_bypasses, other_bypasses
from loopstop.cli.run.child import AgentProcess
from loopstop.cli.run.environment import Redirection, environment_for, redirect
from loopstop.cli.run.flags import with_flags
from loopstop.cli.run.messages import say, warn, warn_of_format, warn_of_silence
from loopstop.cli.run.summary import Summary
from loopstop.config import Options, load
from loopstop.config.spelling import LIMIT_SETTINGS
from loopstop.embeddings.encoders import missing_library
from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.guard.policy import Limits
from loopstop.guard.records import Gap, Record
from loopstop.guard.spending.spend import DOLLAR
from loopstop.mcp.http.endpoint import Endpoint
from loopstop.proxy.server import serving
from loopstop.telemetry import otlp
from loopstop.telemetry.log import configure_logging, flush_log

DRAIN_SECONDS = 1  # short, because no client is left once the command has exited
READING_SECONDS = 3  # before a full-screen agent hides a warning that it is not guarded


def run_guarded(arguments: Sequence[str], log: TextIO | None, grace: float, check: bool, **flags: Any) -> None:
    # The terminal belongs to the command, so the proxy logs to a file or not at all.
    configure_logging(logging.INFO if log else logging.CRITICAL + 1, log)
    limits = Limits(**{measure: flags.pop(name) for measure, name in LIMIT_SETTINGS.items()})
    options = Options(host="127.0.0.1", **flags)
    settings = load(options)
    options, command = replace(options, overrides=_overrides(limits, settings.keys)), Path(arguments[0]).name
    redirection = redirect(options, settings, ENVIRONMENT, arguments)
    unguarded = [*agent_bypasses(arguments, redirection, ENVIRONMENT)]
    for warning in (*unguarded, *other_bypasses(command, redirection, load(redirection.options), ENVIRONMENT)):
        warn(warning)
    if problem := missing_library(settings.embedder):
        say(f"embeddings are unavailable, so the guard only counts repeats: {problem}.")
    if problem := otlp.problem():
        warn(problem)
    if unguarded and command in AGENTS and sys.stderr.isatty():
        time.sleep(READING_SECONDS)
    with TemporaryDirectory(prefix="loopstop-") as folder:
        sys.exit(uvloop.run(_run(arguments, redirection, limits, grace, check, Path(folder))))


def _overrides(limits: Limits, keys: Iterable[str]) -> dict[str, object]:
    """One run may use all that the command may, whatever the profile or a key's policy says."""
    given = {LIMIT_SETTINGS[measure]: limit for measure, limit in asdict(limits).items() if limit is not None}
    if "dollars" in given:
        given["dollars"] = Decimal(given["dollars"]) / DOLLAR
    own = {"policy": {"run": given}}
    return {"drain": DRAIN_SECONDS, **own, "keys": dict.fromkeys(keys, own)}


async def _run(
    arguments: Sequence[str], redirection: Redirection, limits: Limits, grace: float, check: bool, folder: Path
) -> int:
    child, command_budget = AgentProcess(), CommandBudget(limits)
    summary = Summary(command_budget)

    def take_note(record: Record) -> None:
        if record.gap is Gap.UNGUARDED and not summary.unguarded:
            warn_of_format()
        summary.add(record)

    async with serving.running(redirection.options, take_note, command_budget, Endpoint) as proxy:
        environment = environment_for(redirection, proxy.config, proxy.url, ENVIRONMENT)
        try:
            child.start(*with_flags(arguments, redirection, proxy.url, environment, folder))
        except OSError as error:
            return cannot_run(arguments[0], error)
        command_budget.started_at = time.monotonic()
        serving.raise_file_limit()  # only now, so that the command keeps its own
        silence = asyncio.create_task(warn_of_silence(lambda: summary.has_had_request))
        status = await child.wait(limits.seconds + grace if limits.seconds and proxy.config.policy.enforce else None)
        silence.cancel()
    flush_log()
    for line in summary.lines():
        say(line)
    if child.outlived:
        say(f"ended the command: it was still running {duration(grace)} after its deadline.")
        return OUTLIVED
    if summary.was_main_agent_stopped or (check and summary.stops):
        return STOPPED
    return NOTHING_GUARDED if check and not summary.runs else status
