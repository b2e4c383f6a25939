"""Shows the plan and carries it out, or undoes it. No agent is pointed at a service that does not answer."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from loopstop.cli import ENVIRONMENT
from loopstop.cli.setup import service
from loopstop.cli.setup.agents import agents_using, settings_file
from loopstop.cli.setup.documents import read
from loopstop.cli.setup.edits import Edit, SetupRecord, read_record, setup_folder, without_edits, write
from loopstop.cli.setup.plan import SetupPlan, make_plan
from loopstop.cli.setup.service import MANAGERS, Manager
from loopstop.defaults import PORT, config_file

LOG_LINES = 5  # shown if the service does not start


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Locks the home folder itself, so that no lock file is left behind. A failed read or write becomes a message."""
    home = os.open(Path.home(), os.O_RDONLY)
    try:
        try:
            fcntl.flock(home, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            click.echo("Waiting for another `loopstop setup` to finish.")
            fcntl.flock(home, fcntl.LOCK_EX)
        yield
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    finally:
        os.close(home)


def set_up(ask: bool) -> None:
    earlier = read_record()
    record = earlier or SetupRecord(service.running_manager().name)
    manager, plan = MANAGERS[record.manager], make_plan(config_file(), record, ENVIRONMENT)
    files = {service.launcher(): service.launcher_text(plan.config_file, ENVIRONMENT)} | manager.files()
    must_start = not service.is_serving(plan.port) or any(read(file) != text for file, text in files.items())
    _show(plan, manager, must_start)
    if not (must_start or plan.config_edit() or any(pointing.edits for pointing in plan.pointings)):
        click.echo("There is nothing to change.")
        return
    excerpts = ask and _ask(offer_excerpts=plan.config_text is None)
    record.port = plan.port
    try:
        if edit := plan.config_edit(excerpts):
            if edit.found is not None and any("?" in str(change.value) for change in edit.changes):
                edit.file.chmod(0o600)  # a gateway's URL may have a key in its query
            _make(edit, record.config_edits, record)
        if must_start:
            _start(manager, files, record)
    except (click.ClickException, OSError):
        if not earlier:
            _remove_service(record)
        raise
    for pointing in plan.pointings:
        record.base_urls[str(pointing.agent.file)] = pointing.agent.base_url or ""
        for edit in pointing.edits:
            _make(edit, record.agent_edits, record)
    click.secho(f"Loopstop is running on port {plan.port}.", bold=True)
    if names := ", ".join(each.agent.name for each in plan.pointings):
        click.echo(f"New sessions of {' and '.join(names.rsplit(', ', 1))} are guarded.")
    click.echo("`loopstop status` shows what it sees, and `loopstop setup --undo` removes it.")


def undo() -> None:
    """It needs neither the proxy nor a valid configuration."""
    if not (record := read_record()):
        click.echo(f"There is nothing to undo: {setup_folder()} has no record of a setup.")
        _name_agents_using(PORT)
        return
    if not _restore(record.agent_edits):
        raise click.ClickException(
            "the service still runs, since an agent may need it; repair that file and undo again"
        )
    _remove_service(record)
    click.echo("Removed the service, and kept the recorded runs. Restart any open session of your agents.")
    _name_agents_using(record.port)


def _name_agents_using(port: int) -> None:
    for name in agents_using(port, ENVIRONMENT):
        click.echo(f"{name} still points at port {port}. Change its base URL in {settings_file(name, ENVIRONMENT)}.")


def _show(plan: SetupPlan, manager: Manager, must_start: bool) -> None:
    def section(title: str, lines: list[str]) -> None:
        click.secho(title, bold=True)
        click.echo("".join(f"  {line}\n" for line in lines))

    if edit := plan.config_edit():
        section("Configuration", _described(edit))
    if must_start:
        writes = [f"Write {file}" for file in (service.launcher(), *manager.files())]
        section("Service", [f"Keep the proxy running on port {plan.port}, under {manager.name}.", *writes])
    for pointing in plan.pointings:
        lines = [line for edit in pointing.edits for line in _described(edit)]
        route = f"Its requests go through Loopstop to {pointing.agent.destination(plan.config)}."
        section(pointing.agent.name, [route, *lines, *(pointing.notes if lines else ())])
    for name, reason in plan.left_alone.items():
        section(name, [f"It is left alone: {reason}."])
    if not (plan.pointings or plan.left_alone):
        section("Agents", ["Found no Claude Code, Codex or Gemini CLI. Run setup again once you have one."])


def _described(edit: Edit) -> list[str]:
    settings = [
        f"  {'.'.join(change.place)} {'+=' if change.appends else '='} {json.dumps(change.value, ensure_ascii=False)}"
        for change in edit.changes
    ]
    return [f"{'Write' if edit.found is None else 'Change'} {edit.file}:", *settings]


def _ask(offer_excerpts: bool) -> bool:
    """Whether the user wants excerpts. Raises `Abort` if they want no setup."""
    if not offer_excerpts:
        click.confirm("Go ahead?", abort=True)
        return False
    click.echo("Loopstop can keep short excerpts of conversations on this machine, to show you what a loop repeated.")
    answer = click.prompt("Go ahead? [y]es, yes with [e]xcerpts, or [N]o", "n", show_default=False).strip().lower()
    if answer not in ("y", "yes", "e", "excerpts"):
        raise click.Abort
    return answer.startswith("e")


def _make(edit: Edit, edits: list[Edit], record: SetupRecord) -> None:
    if read(edit.file) != edit.found:
        raise click.ClickException(f"{edit.file} has changed meanwhile; run setup again")
    edits.append(edit)
    _write(edit.file, edit.edited, record)


def _write(file: Path, text: str, record: SetupRecord, mode: int = 0o600) -> None:
    record.new_folders += [str(folder) for folder in (*file.parents, *setup_folder().parents) if not folder.exists()]
    record.save()
    write(file, text, mode)


def _start(manager: Manager, files: dict[Path, str], record: SetupRecord) -> None:
    for file, text in files.items():
        _write(file, text, record, 0o700 if file == service.launcher() else 0o644)
    manager.restart()
    if not service.wait_until_serving(record.port):
        log = manager.log().splitlines()[-LOG_LINES:]
        raise click.ClickException(
            "\n".join(["the service did not start, so no agent was changed. Its log ends:", *log])
        )


def _restore(edits: list[Edit]) -> bool:
    """Whether all files could be restored."""
    is_complete = True
    for file in dict.fromkeys(edit.file for edit in edits):
        try:
            if (text := without_edits(file, edits)) != read(file):
                write(file, text)
                click.echo(f"{'Deleted' if text is None else 'Restored'} {file}")
        except (OSError, ValueError) as error:
            click.echo(f"Not restored: {error}", err=True)
            is_complete = False
    return is_complete


def _remove_service(record: SetupRecord) -> None:
    manager = MANAGERS[record.manager]
    manager.stop()
    for file in manager.files():
        file.unlink(missing_ok=True)
    _restore(record.config_edits)
    shutil.rmtree(setup_folder(), ignore_errors=True)
    for folder in sorted(record.new_folders, key=len, reverse=True):
        with suppress(OSError):  # something else is in it by now
            Path(folder).rmdir()
