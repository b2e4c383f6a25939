"""Recorded runs with their outcomes, and the figures that a guard gets on them.

A corpus is gzipped JSON Lines. A run has an `id`, a `source`, an `outcome` (success, failure or
exhausted; without one it counts as a success), and `tools` and `messages` in Chat Completions form.
A scripted case adds `stop_by`: the step by which it must be ended, or null if it is healthy.
"""

import csv
import gzip
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from loopstop.analysis.replay import EmbedFunction
from loopstop.analysis.transcripts import Transcript, UnreadablePart
from loopstop.config.settings import EmbedderSettings
from loopstop.embeddings.embedder import Embedder
from loopstop.guard.policy import BALANCED, Policy
from loopstop.guard.progress.assessments import Opinion
from tests.replaying import Replay, read_transcripts, replay

MIN_RUNS = 20  # a source with fewer runs of an outcome gives no figure for it
NEVER = -1
LABELS = Path(__file__).with_name("opinions.csv")

Opinions = Callable[[str, int, str], Opinion]  # for a run's id, a position in it and the question


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    source: str
    outcome: str
    transcript: Transcript
    costs: np.ndarray  # of each step: its whole prompt and its answer, in characters
    is_case: bool = False
    stop_by: int | None = None


def read_runs(paths: Iterable[Path]) -> list[Run]:
    runs = []
    for path in paths:
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            for run, transcript in zip(map(json.loads, lines), read_transcripts(path), strict=True):
                if isinstance(transcript, UnreadablePart):
                    raise SystemExit(str(transcript))
                outcome, case = run["outcome"] or "success", ("stop_by" in run, run.get("stop_by"))
                runs.append(Run(run["id"], run["source"], outcome, transcript, _costs(run), *case))
    return runs


def read_labels() -> dict[tuple[str, int], Opinion]:
    """The model-labelled opinions, by a run's id and a position in it."""
    with LABELS.open(encoding="utf-8") as lines:
        return {(line["id"], int(line["step"])): Opinion(line["opinion"]) for line in csv.DictReader(lines)}


def _costs(run: dict) -> np.ndarray:
    messages = run["messages"]
    sizes = [
        len(message.get("content") or "") + len(json.dumps(message.get("tool_calls") or "")) for message in messages
    ]
    return (len(json.dumps(run["tools"])) + np.cumsum(sizes))[[message["role"] == "assistant" for message in messages]]


def embedding() -> EmbedFunction:
    """The default model, asked once for each text."""
    embedder = Embedder(EmbedderSettings())
    if not embedder.load():
        raise SystemExit(f"The embedding model is needed: {embedder.problem}")
    vector = cache(lambda text: embedder.embed_now([text])[0])
    return lambda texts: np.stack([vector(text) for text in texts])


class Scorer:
    """Each figure is a mean over the sources, so that no large one decides it."""

    def __init__(self, runs: Sequence[Run], counts: Callable[[Run], bool] = lambda _: True) -> None:
        sources = np.array([run.source for run in runs])
        outcomes = np.array([run.outcome for run in runs])
        counted = np.array([counts(run) for run in runs])
        totals = np.array([run.costs.sum() for run in runs])

        def shares(chosen: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            groups = [chosen & counted & (sources == source) for source in np.unique(sources)]
            groups = [group / sizes[group].sum() for group in groups if group.sum() >= MIN_RUNS]
            return np.mean(groups, axis=0) if groups else np.full(len(runs), np.nan)

        self.successes = shares(outcomes == "success", np.ones(len(runs)))
        self._exhausted = shares(outcomes == "exhausted", np.ones(len(runs)))
        self._unsolved = shares(outcomes != "success", totals)
        # The step that is stopped is still paid for, as a closing answer.
        self._spared = np.concatenate([run.costs.sum() - run.costs.cumsum() for run in runs])
        self._starts = np.cumsum([0] + [len(run.costs) for run in runs[:-1]])

    def of_stops(self, stops: np.ndarray) -> dict[str, float]:
        """`stops` has the position of the answer at which each run was stopped, or `NEVER`."""
        stopped = stops != NEVER
        return {
            "harm": self.successes @ stopped,
            "saved": self._unsolved @ (self._spared[self._starts + stops] * stopped),
            "caught": self._exhausted @ stopped,
        }

    def of_replays(self, replays: Sequence[Replay]) -> dict[str, float]:
        return self.of_stops(np.array([NEVER if one.stop is None else one.stop for one in replays])) | {
            "asked": self.successes @ np.array([one.asked is not None for one in replays]),
            "noticed": self.successes @ np.array([one.notice is not None for one in replays]),
        }


def replayed(
    runs: Iterable[Run], embed: EmbedFunction | None, opinions: Opinions, policy: Policy = BALANCED
) -> list[Replay]:
    return [
        replay(
            run.transcript.recording,
            policy,
            embed=embed,
            is_last_word=partial(run.transcript.is_last_word, policy),
            opinion=partial(opinions, run.id),
        )
        for run in runs
    ]


def row(name: str, figures: dict[str, float]) -> str:
    """A line of a Markdown table."""
    cells = ("" if np.isnan(value) else f"{value:.1%}" for value in figures.values())
    return f"| {name} | {' | '.join(cells)} |"
