"""The four runs of the demo, and what is printed about them."""

import asyncio
import logging
import signal
import tempfile
import textwrap
from pathlib import Path

import click
import uvloop

from loopstop.cli.demo.agent import MAX_STEPS, AgentStep, work
from loopstop.cli.demo.model import HEALTHY_TASK, LOOPING_TASK, NAME, STRONGER, demo_script, scripted_model
from loopstop.cli.serve.process import dashboard_address
from loopstop.config import Options
from loopstop.guard.history.excerpts import clip
from loopstop.guard.records import Action, Record
from loopstop.guard.wording import plural
from loopstop.proxy.routing.keys import sha256_of
from loopstop.proxy.server import serving
from loopstop.telemetry.log import configure_logging

PRICED_AS = {NAME: "gpt-4o-mini", STRONGER: "gpt-4o"}  # so that the dashboard has dollars to show
KEY, RESCUED_KEY = "demo", "demo-with-rescue"
WIDTH = 100
STEPS_SHOWN = 4  # of the unguarded loop


def play(port: int, dashboard: bool) -> None:
    configure_logging(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="loopstop-demo-") as folder:
        uvloop.run(_demonstrate(Path(folder), port, dashboard))


async def _demonstrate(folder: Path, port: int, dashboard: bool) -> None:
    records: asyncio.Queue[Record] = asyncio.Queue()
    overrides = {
        "excerpts": True,
        "embedder": {"backend": "off"},
        "prices": {name: {"same_as": model} for name, model in PRICED_AS.items()},
        "keys": {"with-rescue": {"sha256": sha256_of(RESCUED_KEY), "policy": {"rescue": {"model": STRONGER}}}},
        "dashboard": {"token_file": str(folder / "token")},
    }
    async with scripted_model(demo_script) as model:
        options = Options(upstream=model, port=port, db=str(folder / "demo.db"), overrides=overrides)
        async with serving.running(options, records.put_nowait) as proxy:
            click.echo("The models here are scripted. The proxy is real.")
            await _unguarded(model)
            for title, session, key, task in (
                ("2. The same loop, through Loopstop", "invoice", KEY, LOOPING_TASK),
                ("3. The same loop, with a stronger model to rescue it", "rescue", RESCUED_KEY, LOOPING_TASK),
                ("4. A healthy run, through Loopstop", "ledger", KEY, HEALTHY_TASK),
            ):
                await _guarded(title, f"{proxy.url}/s/{session}/v1", key, task, records)
            click.echo("\nGuard your own agent with: loopstop run -- python my_agent.py")
            if not dashboard:
                click.echo("See these runs in a browser with: loopstop demo --dashboard")
                return
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            click.echo(f"\nDashboard: {dashboard_address(proxy.config, proxy.url)}\nCtrl-C closes it.")
            await stop.wait()


async def _unguarded(base_url: str) -> None:
    _introduce("1. A loop, unguarded", LOOPING_TASK)
    steps = [step async for step in work(base_url, KEY, LOOPING_TASK)]
    for number, step in enumerate(steps[:STEPS_SHOWN], 1):
        _show(number, step)
    click.secho(f"      … and so on, until the agent's own limit of {MAX_STEPS} steps.", dim=True)
    _conclude(len(steps), sum(step.tokens for step in steps), "No answer.", "red")


async def _guarded(title: str, base_url: str, key: str, task: str, records: asyncio.Queue[Record]) -> None:
    _introduce(title, task)
    seen: list[Record] = []
    async for step in work(base_url, key, task):
        seen.append(record := await records.get())
        for notice in record.notices:
            _paragraph("to model", notice, "yellow")
        if record.action is Action.RESCUE:
            _paragraph("rescue", "The stronger model takes this step.", "magenta")
        _show(len(seen), step)
    if all(record.action is Action.PASS for record in seen):
        outcome = "Left alone: every step brought something new."
    elif seen[-1].was_rescued:
        steps = plural(sum(record.action is Action.RESCUE for record in seen), "step")
        outcome = f"Rescued in {steps}, and finished on its own model."
    else:
        refusals = plural(sum(record.refusals for record in seen), "repeated call")
        outcome = f"Warned, refused {refusals}, and ended with a partial answer."
    _conclude(len(seen), seen[-1].run_spend.tokens, outcome, "green")


def _introduce(title: str, task: str) -> None:
    click.echo(f"\n{click.style(title, bold=True)}\n   Task: {task}")


def _show(number: int, step: AgentStep) -> None:
    if step.result is None:
        _paragraph("answer", step.said, "cyan")
    else:
        click.echo(clip(f"{number:>4}  {step.said} -> {step.result}", WIDTH))


def _paragraph(label: str, text: str, colour: str) -> None:
    lead = f"      {label}: "
    click.secho(textwrap.fill(" ".join(text.split()), WIDTH, initial_indent=lead, subsequent_indent=" " * 8), fg=colour)


def _conclude(steps: int, tokens: int, outcome: str, colour: str) -> None:
    click.secho(f"   {plural(steps, 'step')}, {tokens:,} tokens. {outcome}", fg=colour, bold=True)
