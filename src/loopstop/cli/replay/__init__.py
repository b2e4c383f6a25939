"""`loopstop replay`. `playing` does the work.

The output is written by `summary`, by `rows` for --json, and by `explanation` for --explain.
"""

from typing import Any

import click

from loopstop.cli.options import PATH, config_option, key_option, profile_option


@click.command("replay")
@click.argument("paths", nargs=-1, required=True, type=PATH)
@click.option("--explain", metavar="ID", help="Show each step of the transcript with this id.")
@click.option("--json", "as_json", is_flag=True, help="Write one JSON line for each transcript.")
@config_option
@profile_option
@key_option("Use the policy that --config gives this key.")
@click.option(
    "--opinion",
    type=click.Choice(["none", "stuck", "working", "declared", "undeclared"], case_sensitive=False),
    default="none",
    show_default=True,
    help="Replay asks no model whether a run is stuck. Assume that it would always give this answer. The last two are "
    "for a subscription: the model always declares that it repeats on purpose, or never.",
)
@click.option("--no-embeddings", is_flag=True, help="Do not use the embedding model, which finds reworded repeats.")
@click.option("--check", is_flag=True, help="Exit with status 123 if a run would have been stopped.")
def command(**options: Any) -> None:
    """Show where and why the guard would have acted on saved sessions, and what that would have saved.

    PATHS are files or folders, such as ~/.claude/projects or ~/.codex/sessions. It reads Claude Code's sessions,
    Codex's rollouts, ATIF trajectories, and transcripts in the Chat Completions, Responses or Messages format.
    Nothing leaves the machine. What cannot be read is reported and skipped, and the exit status is then 1.
    """
    from loopstop.cli.replay.playing import replay

    replay(**options)
