"""`loopstop setup`: starts the proxy as a service, and points Claude Code, Codex and Gemini CLI at it.

`agents` reads the agents' settings, and `pointing` says how each must change. `plan` gathers all changes, and `steps`
makes or undoes them. `edits` writes files and keeps the record for undoing, and `documents` reads and changes
them. `service` has the service managers, of which `supervisor` is our own.
"""

import click


@click.command("setup")
@click.option("--yes", is_flag=True, help="Do not ask. Excerpts of conversations stay off.")
@click.option("--undo", is_flag=True, help="Stop the service, and remove what setup added. Recorded runs are kept.")
@click.option("--supervise", is_flag=True, hidden=True)  # for the agents' session-start hook
def command(yes: bool, undo: bool, supervise: bool) -> None:
    """Keep the proxy running as a service, and point Claude Code, Codex and Gemini CLI at it.

    It says what it will change, and asks once. You can run it again at any time.
    """
    if supervise:
        from loopstop.cli.setup.service import Supervisor

        Supervisor().revive()
        return
    from loopstop.cli.setup import steps

    with steps.one_at_a_time():
        if undo:
            steps.undo()
        else:
            steps.set_up(ask=not yes)
