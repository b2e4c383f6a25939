import json
import random

import pytest

from loopstop.guard.history.excerpts import HEAD, SLACK, TAIL, Excerpt, clip, made_readable, readable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[1;31mFAILED\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07\x1b(B", "FAILED link"),
        ("10%\r50%\r100%\r\ndone\r\n", "100%\ndone"),
        ('{"stdout": "a\\n\\u001b[32mb", "code": 1}', "stdout:\na\nb\ncode: 1"),
        ('[{"type": "text", "text": "caf\\u00e9"}]', "type: text\ntext: café"),
        ('{"a": {"b": [1, 2], "c": {}}}', "a.b: [1,2]\na.c: {}"),
        ("[INFO] {not json}", "[INFO] {not json}"),
        ("[" * 100_000, f"{'[' * HEAD}\n[…]\n{'[' * TAIL}"),
    ],
    ids=range(7),
)
def test_a_text_reads_as_a_person_would_see_it(text, shown):
    assert readable(text) == shown


def test_any_text_keeps_both_ends_within_a_bound_and_no_control_character():
    chance = random.Random(0)
    pieces = ["word ", "\n", "\x1b[31m", "\x1b", "\x1b]", "\x00", "\x9b", '"', "\\", "é", "{", "\t"]
    for _ in range(100):
        middle = "".join(chance.choices(pieces, k=chance.choice((0, 10, 1_000, 20_000))))
        text = f"start\n{middle}\nend"
        for shown in (readable(text), readable(json.dumps([text] * chance.choice((1, 1, 45))))):
            assert (shown[:5], shown[-3:]) == ("start", "end")
            assert len(shown) <= HEAD + TAIL + SLACK
            assert shown.replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize("padding", range(12))
def test_an_excerpt_of_an_earlier_format_is_readable_wherever_it_was_cut(padding):
    stored = clip(json.dumps({"output": "x" * padding + "\x1b[32mok\n" * 100}))

    shown = made_readable(Excerpt(calls=('bash {"command": "ls"}',), results=(stored,)))

    assert shown.calls == ("bash command: ls",)
    assert shown.results[0].startswith(f"output:\n{'x' * padding}ok\nok\n")
