"""The exit statuses of the commands that run another program, or check its runs."""

import click

from loopstop.analysis.wording import printable

STOPPED = 123
NOTHING_GUARDED = 125
OUTLIVED, NOT_EXECUTABLE, NOT_FOUND = 124, 126, 127  # as in timeout(1)


def shell_status(status: int) -> int:
    """A child's exit status as a shell gives it. Python's is negative for a signal."""
    return 128 - status if status < 0 else status


def cannot_run(program: str, error: OSError) -> int:
    """Say why the program did not start, and return the status for that."""
    is_missing = isinstance(error, FileNotFoundError)
    cause = "command not found" if is_missing else error.strerror
    if is_missing and " " in program:
        cause = f"{cause}; give the command and each argument separately"
    click.echo(f"loopstop: cannot run {printable(program)}: {cause}", err=True)
    return NOT_FOUND if is_missing else NOT_EXECUTABLE
