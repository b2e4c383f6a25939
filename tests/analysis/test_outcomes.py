import random

import pytest

from loopstop.analysis.outcomes import outcome_of
from loopstop.analysis.recording import recording_of
from loopstop.analysis.transcripts import Transcript
from loopstop.guard.plays import Play
from loopstop.guard.policy import BALANCED
from tests.guard.scripts import conversation, prose, step

KINDS = (
    lambda n: step("search", {"query": "report"}, "No results found."),
    lambda n: step("refund", {"order": 7}, "Error: the order is not refundable"),
    lambda n: step("bash", {"command": f"unzip -P {n:04} a.zip"}, "wrong password"),
    lambda n: step("read", {"page": n}, prose(n)),
)


@pytest.mark.parametrize("seed", range(20))
def test_each_play_stops_where_a_replay_with_only_that_play_does(seed):
    chance = random.Random(seed)
    kinds = [kind for kind in chance.choices(KINDS, k=5) for _ in range(chance.choice([2, 5, 12, 60, 170]))]
    messages = conversation("Sort this out.", [kind(number) for number, kind in enumerate(kinds)])
    transcript = Transcript("one", recording_of(messages, has_tools=True))

    def stops(only):
        return next((run.stops for run in outcome_of(transcript, BALANCED, None, only).runs), {})

    assert stops(None) == {play: stop for play in Play if (stop := stops(play).get(Play.ASSUMED))}
