"""The speed and memory of `loopstop replay`, as a user runs it.

    python -m bench.replay PATH...                  on these files or folders
    python -m bench.replay --sessions MB PATH...    on Claude Code sessions of that size in all, made from their steps

Memory is the peak of the proportional set sizes of the command and its workers together. The sessions go round the
steps of the transcripts as often as it takes, with new ids. `--one-file` puts them all into one session.
"""

import argparse
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from loopstop.analysis.recording import Recording
from loopstop.analysis.transcripts import Transcript
from loopstop.analysis.transcripts.files import File, files_in
from loopstop.guard.history.fingerprints import arguments_of
from loopstop.guard.history.steps import Role
from tests.replaying import read_transcripts
from tests.sessions import ClaudeCode, fresh_id

MODEL = "claude-sonnet-4-5"


def files_of(paths: Sequence[Path]) -> list[File]:
    return [file for file in files_in(paths) if isinstance(file, File)]


def recordings(paths: Sequence[Path]) -> Iterator[Recording]:
    for file in cycle(files_of(paths)):
        yield from (found.recording for found in read_transcripts(file.path) if isinstance(found, Transcript))


def add(session: ClaudeCode, recording: Recording) -> None:
    for turn in recording.turns:
        calls = [
            {"type": "tool_use", "id": fresh_id("toolu_"), "name": call.tool, "input": arguments_of(call)}
            for call in turn.answer.calls
        ]
        for message in turn.opening or ():
            if message.role is Role.USER:
                session.say(message.text)
        session.blocks({"type": "text", "text": turn.answer.text}, *calls)
        results = (result for message in turn.messages for result in message.results)
        for call, result in zip(calls, results, strict=False):
            session.say([{"type": "tool_result", "tool_use_id": call["id"], "content": result.text}], 1)
        for message in turn.messages:
            if message.role is Role.USER:
                session.say(message.text)


def write_sessions(folder: Path, paths: Sequence[Path], size: int, *, one_file: bool) -> None:
    session = ClaudeCode(MODEL)
    for recording in recordings(paths):
        session = session if one_file else ClaudeCode(MODEL)
        add(session, recording)
        with (folder / session.name()).open("a", encoding="utf-8") as file:
            size -= file.write(session.text())
        session.lines.clear()
        if size <= 0:
            return


def measure(paths: Sequence[Path], options: Sequence[str]) -> None:
    command = [sys.executable, "-m", "loopstop", "replay", *map(str, paths), *options]
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        process = psutil.Popen(command, stdout=output)
        while True:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
                break
        wall, used = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        output.seek(0)
        if not (found := re.search(r"([\d,]+) steps?, \w+ profile", output.read())):
            raise SystemExit("replay gave no summary")
    steps, size = int(found[1].replace(",", "")), sum(file.size for file in files_of(paths))
    print(f"{size / 1e6:,.0f} MB on disk, {steps:,} steps, load {os.getloadavg()[0]:.1f}")
    print(
        f"{wall:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, {steps / wall:,.0f} steps/s, {peak / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--sessions", type=int, metavar="MB")
    parser.add_argument("--one-file", action="store_true")
    parser.add_argument("--no-embeddings", dest="options", action="append_const", const="--no-embeddings", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.sessions:
            write_sessions(Path(folder), args.paths, args.sessions * 10**6, one_file=args.one_file)
        measure([Path(folder)] if args.sessions else args.paths, args.options)


if __name__ == "__main__":
    main()
