"""Reads files and folders of transcripts for a command, with a progress bar and a line for each problem.

`workers` has the processes that share the work.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Generic, TypeVar

import click
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from loopstop.analysis.recording import at_current_prices
from loopstop.analysis.transcripts import Transcript, UnreadablePart
from loopstop.analysis.transcripts.files import File, files_in
from loopstop.analysis.wording import printable
from loopstop.cli.reading.workers import Job, ReaderPool, ShowProgress
from loopstop.config import Config
from loopstop.guard.wording import plural

T = TypeVar("T")

MAX_HELD = 100  # problems held back until a file found in a folder proves to have transcripts


class Transcripts(Generic[T]):
    """Yields what `work` makes of each transcript, in the order of the files. `work` may run in another process."""

    def __init__(self, paths: Sequence[Path], config: Config, work: Callable[[Transcript], T]) -> None:
        self._paths, self._job = paths, Job(work, partial(at_current_prices, config))
        self._console = Console(stderr=True, soft_wrap=True)
        self._problems = 0

    def fail_if_skipped(self) -> None:
        if self._problems:
            raise click.ClickException(f"skipped {plural(self._problems, 'part')} that could not be read")

    def __iter__(self) -> Iterator[T]:
        files = []
        for found in files_in(self._paths):
            if isinstance(found, File):
                files.append(found)
            else:
                self._report(found)
        # The workers are forked first, since the bar has a thread.
        with ReaderPool(self._job, files) as workers, self._bar(files) as show:
            for file, results in groupby(workers.results(show), itemgetter(0)):
                is_transcript_file, held = file.is_named, deque[UnreadablePart](maxlen=MAX_HELD)
                for _, result in results:
                    if not isinstance(result, UnreadablePart):
                        is_transcript_file = True
                        while held:
                            self._report(held.popleft())
                        yield result
                    elif is_transcript_file or result.is_certain:
                        self._report(result)
                    else:
                        held.append(result)

    @contextmanager
    def _bar(self, files: Sequence[File]) -> Iterator[ShowProgress]:
        console = self._console
        with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=sum(file.size for file in files) or None)
            yield lambda file, done: bar.update(
                task, completed=done, description=escape(printable(file.path.name[:40]))
            )

    def _report(self, problem: UnreadablePart) -> None:
        self._problems += 1
        self._console.out(printable(str(problem)), style="yellow", highlight=False)
