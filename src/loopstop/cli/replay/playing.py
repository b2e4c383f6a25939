"""Plays each transcript through the guard, and prints the result."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.outcomes import ReplayedTranscript, outcome_of, surroundings_of
from loopstop.analysis.replay import Player
from loopstop.analysis.savings import Savings
from loopstop.analysis.transcripts import Transcript
from loopstop.cli.exit_status import STOPPED
from loopstop.cli.reading import Transcripts
from loopstop.cli.replay.embedding import LocalEmbedding
from loopstop.cli.replay.explanation import explanation
from loopstop.cli.replay.rows import json_line
from loopstop.cli.replay.summary import run_lines, summary
from loopstop.config import Config, Options, load
from loopstop.config.values import suggestion
from loopstop.embeddings.encoders import missing_library
from loopstop.guard.plays import Play
from loopstop.guard.policy import Policy


class _Played(Struct, frozen=True):
    outcome: ReplayedTranscript
    steps: list[str]  # for --explain
    embedding_problem: str


def replay(
    paths: Sequence[Path],
    config: Path | None,
    profile: str | None,
    key: str | None,
    opinion: str,
    explain: str | None,
    as_json: bool,
    no_embeddings: bool,
    check: bool,
) -> None:
    settings = load(Options(config=config, profile=profile))
    policy, assumed = _policy_of(settings, key), None if opinion == "none" else Play[opinion.upper()]
    embed = None if no_embeddings or settings.embedder.backend == "off" else LocalEmbedding(settings.embedder)
    # JSON has one play only.
    play = partial(_play, policy, embed, (assumed or Play.ASSUMED) if as_json else assumed, explain, as_json)
    transcripts, savings, lines, problem, has_any = Transcripts(paths, settings, play), Savings(), [], "", False
    for played in filter(None, transcripts):
        share, problem, has_any = savings.add(played.outcome), problem or played.embedding_problem, True
        lines += [json_line(played.outcome, share)] if as_json else played.steps
    if not has_any:
        missing = "no transcript" if explain is None else f'no transcript with the id "{explain}"'
        raise click.ClickException(f"there is {missing} in {', '.join(map(str, paths))}")
    if problem:
        advice = "" if missing_library(settings.embedder) else " Replay downloads nothing; `loopstop check` fetches it."
        click.secho(f"Without embeddings, the guard only counts repeats: {problem}.{advice}", fg="yellow", err=True)
    if not as_json:
        runs = [line for touched in savings.touched for line in run_lines(touched, with_task=explain is None)]
        if explain is None:
            lines = [*runs, *([""] if runs else []), *summary(savings, policy, assumed)]
        else:
            lines += ["", *(runs or ["The guard would have done nothing."])]
    click.echo("\n".join(lines))
    if check and any(Play.ASSUMED in touched.run.stops for touched in savings.touched):
        sys.exit(STOPPED)
    transcripts.fail_if_skipped()


def _play(
    policy: Policy,
    embed: LocalEmbedding | None,
    play: Play | None,
    only: str | None,
    as_json: bool,
    transcript: Transcript,
) -> _Played | None:
    if only not in (None, transcript.id):
        return None
    steps = []
    if only is not None and not as_json:
        # It is played twice, and the turns of a session's file can be read only once.
        recording = replace(transcript.recording, turns=tuple(transcript.recording.turns))
        transcript = replace(transcript, recording=recording)
        steps = list(
            explanation(Player(recording, surroundings_of(transcript, policy, embed, play or Play.ASSUMED)).play())
        )
    return _Played(outcome_of(transcript, policy, embed, play), steps, embed.problem if embed else "")


def _policy_of(config: Config, key: str | None) -> Policy:
    if key is not None and key not in config.keys:
        advice = suggestion(key, config.keys) if config.keys else "name the file with --config"
        raise click.ClickException(f"--key: no configured key has that name; {advice}")  # it may be the secret itself
    return config.policy_of("", key or "")
