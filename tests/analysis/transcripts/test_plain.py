import gzip
import json
import random

import pytest

from loopstop.analysis.transcripts import Transcript, UnreadablePart, files
from tests import saved

STEPS = saved.assessment(3)
ONE = saved.chat(STEPS, id="one")


def steps_in(transcript):
    steps = [exchange.sequel for exchange in transcript.recording.turns[:-1]]
    return [(s.answer.calls[0].tool, json.loads(s.answer.calls[0].arguments), s.results[0].text) for s in steps]


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda body, history: json.dumps(body), id="a request"),
        pytest.param(lambda body, history: json.dumps(body, indent=2), id="indented"),
        pytest.param(lambda body, history: json.dumps(body, indent=0), id="at the margin"),
        pytest.param(lambda body, history: json.dumps([body], indent=2), id="a list of requests"),
        pytest.param(lambda body, history: f"[\n{json.dumps(body)}\n]", id="a list with one to a line"),
        pytest.param(lambda body, history: json.dumps(history), id="a bare history"),
        pytest.param(lambda body, history: json.dumps([history]), id="a list of histories"),
        pytest.param(lambda body, history: json.dumps({"messages": history}), id="any history as messages"),
        pytest.param(lambda body, history: json.dumps({"request": body}), id="a logged request"),
        pytest.param(lambda body, history: saved.json_lines(*history), id="a message to a line"),
        pytest.param(lambda body, history: f"\ufeff\r\n{json.dumps(body)}\r\n\r\n", id="saved on Windows"),
        pytest.param(lambda body, history: "\ufeff" + json.dumps(body, indent=2).replace("\n", "\r\n"), id="Notepad"),
        pytest.param(lambda body, history: gzip.compress(json.dumps(body).encode()), id="gzipped"),
    ],
)
@pytest.mark.parametrize("dialect", saved.FORMATS)
def test_every_format_and_layout_reads_the_same(read, dialect, write):
    body = saved.FORMATS[dialect](STEPS)

    [transcript] = read(write(body, *body.values()))

    assert transcript.request.dialect.name == dialect
    assert transcript.recording.turns[0].opening[-1].text == saved.TASK
    assert steps_in(transcript) == STEPS


def test_a_transcript_without_an_id_is_named_by_its_place(read, tmp_path):
    found = read(saved.json_lines(ONE, saved.chat(STEPS, id=7, outcome=" Success"), saved.chat(STEPS)))

    assert [each.id for each in found] == ["one", "7", f"{tmp_path}/saved:3"]
    assert [each.outcome for each in found] == ["", "success", ""]


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [{"role": "us', "not JSON"),
        ("hello", "not JSON"),
        ('{"id": "x"}', "no conversation"),
        ('{"messages": [{"speaker": "me"}]}', "no conversation"),
        ('{"messages": 5}', "no conversation"),
        ('[{"role": "user", "content": "Hi"}, {"role": "Assistant"}]', 'message 2 has the role "Assistant"'),
        ("[]", "no conversation"),
        ("42", "no conversation"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_reported_with_its_number_and_the_rest_goes_on(read, position, line, cause):
    lines = [json.dumps(ONE)] * 2
    lines.insert(position, line)

    found = read("\n".join(lines))

    problem = found.pop(position)
    assert f"saved:{position + 1}: {cause}" in str(problem)
    assert [each.id for each in found] == ["one", "one"]


def test_a_mistake_in_an_indented_file_is_reported_once_with_its_line(read):
    [problem] = read('{\n  "messages": [\n    {"role": "user" "content": "Hi"}\n  ]\n}\n')

    assert "saved:3: not JSON" in str(problem)


def test_a_truncated_archive_gives_what_it_holds(read):
    many = saved.json_lines(*(saved.chat(saved.assessment(pages)) for pages in range(30)))

    *found, problem = read(gzip.compress(many.encode())[:-200])

    assert len(found) > 10
    assert "ended before" in problem.cause


def test_half_an_emoji_does_not_lose_a_transcript(read):
    [transcript] = read(json.dumps(saved.chat([("read", {}, "cut off at \ud83d")])))

    assert steps_in(transcript)[0][2].startswith("cut off at")


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 2**20)

    [problem] = read(gzip.compress(b" " * 2**21))

    assert "longer than 1 MB" in problem.cause


def test_no_damage_makes_the_reader_raise(read):
    chance = random.Random(1)
    whole = saved.json_lines(*(write(STEPS) for write in saved.FORMATS.values())).encode()
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(3):
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randrange(9)] = chance.choice([b"", b"\n", b'"', b"[", b"}", b"\xff", b"null"])
        found = read(bytes(damaged))
        assert found
        assert all(isinstance(each, Transcript | UnreadablePart) for each in found)


def test_a_scratchpad_in_one_prompt_is_read_as_its_steps(read):
    pad = "".join(f"\nThought: Look.\nAction: Search[{n}]\nObservation: Page {n}." for n in range(3))

    [transcript] = read(json.dumps([{"role": "user", "content": f"Question: Who wrote it?{pad}\nThought:"}]))

    assert len(transcript.recording.turns) == 3


def test_a_log_of_requests_is_not_taken_for_a_session(read):
    [transcript] = read(json.dumps({"type": "request", "sessionId": "1", "request": ONE}))

    assert steps_in(transcript) == STEPS
