"""What holds for every agent's files."""

import gzip
import json
import random
from itertools import pairwise

import pytest
import zstandard

from loopstop.analysis.outcomes import outcome_of
from loopstop.analysis.samples import transcript_sample
from loopstop.analysis.transcripts import Transcript
from loopstop.guard.history.steps import Step, Task
from loopstop.guard.policy import BALANCED
from tests import saved
from tests.replaying import read_transcripts
from tests.sessions import CACHED, TOKENS, WRITERS, ClaudeCode, Codex

STEPS = saved.assessment(3)
every_format = pytest.mark.parametrize("writer", WRITERS)
line_by_line = pytest.mark.parametrize("writer", [ClaudeCode, Codex])


def steps_in(turns):
    steps = [turn.sequel for turn in turns if turn.answer.calls]
    return [(s.answer.calls[0].tool, json.loads(s.answer.calls[0].arguments), s.results[0].text) for s in steps]


@every_format
def test_steps_usage_and_times_are_read(read, writer):
    session = writer().task(saved.TASK, STEPS, wait=30).task("Thanks. Now the next.", [])

    [transcript] = read(session)

    turns = transcript.recording.turns
    assert (transcript.id, turns[0].opening[-1].text, steps_in(turns)) == (session.id, saved.TASK, STEPS)
    assert [type(turn.sequel) for turn in turns[:4]] == [Step, Step, Step, Task]
    assert [(turn.spend.tokens, turn.usage.cache_read) for turn in turns] == [(TOKENS, CACHED)] * 5
    assert all(30 <= after.asked_at - before.answered_at <= 31 for before, after in pairwise(turns[:4]))


@every_format
@pytest.mark.parametrize(
    "write",
    [
        pytest.param(gzip.compress, id="gzip"),
        pytest.param(zstandard.compress, id="zstd"),
        pytest.param(lambda data: zstandard.compress(data[:900]) + zstandard.compress(data[900:]), id="two frames"),
        pytest.param(lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), id="saved on Windows"),
    ],
)
def test_compression_and_line_ends_make_no_difference(turns, writer, write):
    session = writer().task(saved.TASK, STEPS)

    assert turns(write(session.text().encode())) == turns(session)


@every_format
def test_a_compaction_starts_no_task(turns, writer):
    found = turns(writer().say(saved.TASK).work(STEPS[:2]).compact().work(STEPS[2:]))

    assert steps_in(found) == STEPS
    assert [(turn.opening is None, turn.is_followed_by_user) for turn in found[1:]] == [(True, False)] * 2


@line_by_line
def test_unknown_kinds_of_line_are_passed_over(turns, writer):
    session = writer().task(saved.TASK, STEPS)
    expected = turns(session)
    for at in (0, 1, 4, 4, 9, 99):
        session.lines.insert(at, {"type": "telemetry", "uuid": 7, "message": "hello", "payload": [1]})
    session.lines += [[], 42, None, {}, {"type": "response_item", "payload": {"type": "ghost_snapshot"}}]

    assert turns(session.text()) == expected


@line_by_line
def test_a_last_line_may_be_cut_anywhere(read, writer):
    whole = writer().task(saved.TASK, STEPS).say("Déjà vu 🙂").text().replace("\\u00e9", "é").encode()

    for cut in range(1, 150):
        [transcript] = read(whole[:-cut])
        assert steps_in(transcript.recording.turns) == STEPS


@line_by_line
def test_a_damaged_line_is_named_and_the_rest_is_read(read, writer):
    lines = writer().task(saved.TASK, STEPS).text().splitlines(keepends=True)
    lines.insert(3, '{"type": "assis\n')

    transcript, problem = read("".join(lines))

    assert steps_in(transcript.recording.turns) == STEPS
    assert "saved:4: not JSON" in str(problem)


@line_by_line
def test_a_file_is_read_no_further_than_the_turns_that_are_taken(writer, tmp_path):
    path, read = writer().task(saved.TASK, [("read", {}, "x" * 5_000)] * 500).save(tmp_path), []

    found = read_transcripts(path, read.append)
    next(iter(next(found).recording.turns))

    assert sum(read) < path.stat().st_size / 4


@every_format
def test_no_damage_makes_reading_or_playing_raise(tmp_path, writer):
    chance, path = random.Random(2), tmp_path / "saved"
    odd = [None, True, -1, 1e300, 10**30, "", "\ud83d", "0001-01-01", "9999-12-31T23:59:59-23:00", [], [[]], {}, [{}]]

    def damaged(value):
        if chance.random() < 0.03:
            return chance.choice(odd)
        if isinstance(value, dict):
            return {name: damaged(each) for name, each in value.items() if chance.random() > 0.02}
        return [damaged(each) for each in value] if isinstance(value, list) else value

    session = writer().task(saved.TASK, saved.LOOP[:5]).compact().task("Go on.", STEPS)
    lines, played = session.lines, 0
    for number in range(150):
        session.lines = [damaged(line) for line in lines if chance.random() > 0.05]
        path.write_text(session.text())
        for found in read_transcripts(path):
            if isinstance(found, Transcript):
                result = outcome_of(found, BALANCED, None, None) if number % 2 else transcript_sample(found)
                played += bool(result.keys)
    assert played > 30
