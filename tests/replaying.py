"""Reads or plays a whole recording at once, for tests and benchmarks. The commands stream, and so hold less."""

from collections.abc import Sequence

from msgspec import Struct

from loopstop.analysis.recording import as_reported
from loopstop.analysis.replay import Player, ReplayedAnswer, Surroundings
from loopstop.analysis.transcripts import parts_of, transcripts_in
from loopstop.guard.records import ENDINGS, Action


class Replay(Struct, frozen=True):
    """Where the guard first did each thing. Positions count the assistant messages from 0."""

    answers: Sequence[ReplayedAnswer]
    notice: int | None
    asked: int | None
    refusal: int | None
    stop: int | None


def replay(recording, policy, **surroundings):
    played = Player(recording, Surroundings(policy, **surroundings)).play()
    answers = [replayed for _, replayed in played if not replayed.is_skipped]
    return Replay(
        answers,
        notice=next((replayed.position for replayed in answers if replayed.notices), None),
        asked=next((replayed.position for replayed in answers if replayed.asked), None),
        refusal=next((replayed.position for replayed in answers if replayed.action is Action.REFUSAL), None),
        stop=next((replayed.position for replayed in answers if replayed.action in ENDINGS), None),
    )


def read_transcripts(path, advance=lambda _: None):
    """Go through each one's turns before taking the next."""
    for part in parts_of(path, advance):
        yield from transcripts_in(part, as_reported)
