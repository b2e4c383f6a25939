import json
import random
import tracemalloc

import pytest
from msgspec.structs import replace

from loopstop.guard.evidence import Evidence
from loopstop.guard.history.conversation import steps_of
from loopstop.guard.history.fingerprints import fingerprint
from loopstop.guard.history.steps import Answer, Call, Result, Step, Task
from loopstop.guard.policy import BALANCED, Policy, ToolPolicy
from loopstop.guard.progress.assessments import CallOutcome, Progress, StepKind, decode_assessments, encode_assessments
from loopstop.guard.verdicts import State
from tests.guard.healthy import HEALTHY
from tests.guard.loops import LOOPS
from tests.guard.runs import fold, items_of, state_after, verdicts_after
from tests.guard.scripts import prose, step, word

SAME = step("read", {"path": "a"}, prose("a"))


def test_repetition_alone_asks_for_a_notice_and_no_more():
    states = [state_after([SAME] * count) for count in (1, 2, 3, 30)]
    assert states == [State.HEALTHY, State.HEALTHY, State.ADVISED, State.ADVISED]


def test_a_finding_counts_only_the_steps_that_brought_nothing():
    for count in (3, 4, 9):
        assert verdicts_after([SAME] * count)[0].finding.facts["steps"] == count - 1


def test_a_place_that_differs_each_time_is_learned_as_noise():
    results = [f"worker {word(n)} of the pool: there is nothing to do" for n in range(4)]
    _, assessments = fold(items_of([step("sync", {}, result) for result in results]))
    assert [each.kind for each in assessments[2:]] == [StepKind.ALTERED, StepKind.REPEAT, StepKind.REPEAT]


def test_learned_noise_does_not_hide_a_real_change():
    results = [f"worker {word(n)} of the pool: there is nothing to do" for n in range(4)]
    _, assessments = fold(items_of([step("sync", {}, result) for result in [*results, prose("news")]]))
    assert assessments[-1].progress is Progress.PROGRESS


def test_a_short_result_that_is_all_new_is_no_noise():
    assert verdicts_after([step("next", {}, f"{word(n)} {word(-n)} {word(n / 3)}") for n in range(1, 20)]) == []


def test_an_edit_is_progress_even_if_its_result_only_shows_known_lines():
    edits = [step("edit", {"path": "a", "new": prose(n, 2)}, f"{prose('a', 20)}\n{prose(n, 2)}") for n in range(9)]
    assert verdicts_after([step("read", {"path": "a"}, prose("a", 20)), *edits]) == []


def test_ignored_lines_are_never_new():
    steps = [step("bash", {}, f"nothing to do\nTip: {prose(n, 3).replace(chr(10), ' ')}") for n in range(4)]
    assert verdicts_after(steps) == []
    assert verdicts_after(steps, Policy(tools=(("bash", ToolPolicy(ignore_lines=("tip: *",))),)))


def test_a_pattern_for_an_argument_marks_only_the_calls_that_match():
    policy = Policy(tools=(("bash(kubectl wait *)", ToolPolicy(polling=True)),))
    assert verdicts_after([step("bash", {"command": "kubectl wait pod/a"}, "no")] * 30, policy) == []
    assert verdicts_after([step("bash", {"command": "kubectl get pod/a"}, "no")] * 30, policy)


def test_a_result_that_was_waited_for_weighs_less():
    task, *steps = items_of([SAME] * 20)
    assert fold([task, *(replace(each, seconds=60) for each in steps)])[0].verdicts(BALANCED) == []


def test_new_content_leads_back_down():
    evidence, _ = fold(items_of([SAME] * 4 + [step("read", {"path": "b"}, prose("b"))]))
    assert (evidence.verdicts(BALANCED), evidence.loop_count) == ([], 0)


def test_only_the_repeated_call_is_futile_and_the_warning_names_its_tool():
    [verdict] = verdicts_after([step("list", {}, "a b"), *[SAME] * 4])
    assert verdict.futile == {fingerprint(SAME[0].calls[0])}
    assert "read" in str(verdict.finding)


def test_a_stale_step_says_which_one_it_repeats():
    _, assessments = fold(items_of([SAME, step("list", {}, prose("list")), SAME]))
    assert (assessments[3].progress, assessments[3].repeats, assessments[3].calls[0].similarity) == (
        Progress.STALE,
        1,
        1.0,
    )


def test_a_person_who_interrupts_with_news_is_progress():
    [task, *steps] = items_of([SAME] * 4)
    _, assessments = fold([task, *steps, Step(steps[0].answer, steps[0].results, reply=prose("advice", 3))])
    assert assessments[-1].progress is Progress.PROGRESS


@pytest.mark.parametrize("settings", [ToolPolicy(polling=True), ToolPolicy(exempt=True)])
def test_a_tool_that_is_marked_may_repeat(settings):
    assert verdicts_after([SAME] * 30, Policy(tools=(("re*", settings),))) == []


def test_an_exempt_call_does_not_hide_the_loop_beside_it():
    def both(n):
        calls = (Call("a", "log", str(n)), Call("b", "read", "{}"))
        return Step(Answer(calls=calls), (Result("b", "same"), Result("a", prose(n))))

    policy = Policy(tools=(("log", ToolPolicy(exempt=True)),))
    assert fold(map(both, range(5)), policy)[0].verdicts(policy)[0].state is State.ADVISED


def test_results_are_matched_in_order_when_every_id_is_the_same():
    calls = (Call("0", "a", "{}"), Call("0", "b", "{}"))
    _, [assessment] = fold([Step(Answer(calls=calls), (Result("0", "fine"), Result("0", "Error: no")))])
    assert [call.outcome for call in assessment.calls] == [CallOutcome.OK, CallOutcome.FAILURE]


def test_a_signal_can_be_switched_off():
    assert verdicts_after([SAME] * 9, Policy(signals_off=frozenset({"loop"}))) == []


def test_a_replica_with_only_the_stored_assessments_judges_alike():
    for script in (*LOOPS.values(), *HEALTHY.values()):
        items = steps_of(script.messages, script.has_tools)[:12]
        original, assessments = fold(items[:-1])
        replica = Evidence()
        for assessment in decode_assessments(encode_assessments(assessments)):
            replica.add(assessment)
        assert replica.verdicts(BALANCED) == original.verdicts(BALANCED)
        assert fold(items[-1:], evidence=replica)[1] == fold(items[-1:], evidence=original)[1]


def test_evidence_that_is_restored_from_a_snapshot_judges_alike():
    for script in (*LOOPS.values(), *HEALTHY.values()):
        items = steps_of(script.messages, script.has_tools)[:12]
        original, _ = fold(items[:-2])
        restored = Evidence.restored(original.snapshot())
        assert fold(items[-2:], evidence=restored)[1] == fold(items[-2:], evidence=original)[1]
        assert restored.verdicts(BALANCED) == original.verdicts(BALANCED)


def test_a_snapshot_stops_growing_and_a_wide_circle_is_still_a_loop():
    def read(page):
        return step("read", {"path": f"chapter-{page}"}, "\n".join(f"{word(page)} {line}" for line in range(300)))

    evidence, _ = fold(items_of(map(read, range(150))))
    size = len(evidence.snapshot())
    fold(items_of(map(read, range(150, 300)))[1:], evidence=evidence)
    assert len(evidence.snapshot()) < 1.1 * size
    fold(items_of(map(read, range(20)))[1:], evidence=evidence)
    assert evidence.verdicts(BALANCED)[0].state is State.ADVISED


def test_assessments_and_verdicts_hold_no_text_of_the_conversation():
    marked = step("read", {"path": "zebrafinch"}, "Error: zebrafinch is missing", "That zebrafinch is irrelevant.")
    evidence, assessments = fold(items_of([marked] * 6, task="Find the zebrafinch."))
    assert b"zebra" not in encode_assessments(assessments)
    assert b"zebra" not in evidence.snapshot()
    assert "zebra" not in repr(evidence.verdicts(BALANCED))


def test_a_change_in_the_middle_of_a_huge_result_is_seen_and_its_assessment_stays_small():
    half = prose("huge", 200) * 100
    _, assessments = fold(items_of([step("dump", {}, half + middle + half) for middle in ("a", "b", "b")]))
    assert [assessment.kind for assessment in assessments[2:]] == [StepKind.ALTERED, StepKind.REPEAT]
    assert len(encode_assessments(assessments)) < 4_000


def test_any_text_can_be_read_and_stored():
    parts = [
        "\ud800",
        "\0",
        "한글",
        "İ",
        "²",
        "```",
        "Action: ",
        "<code>",
        "{",
        '"',
        "9" * 5000,
        "\n1\t",
        " times",
        "[" * 999,
    ]
    chance = random.Random(0)
    for _ in range(200):
        task, thought, value, result = ("".join(chance.choices(parts, k=chance.randrange(6))) for _ in range(4))
        calls = (Call("", "search", value), Call("", "sh", json.dumps({"command": value, "limit": 10**30})))
        steps = [Step(Answer(thought, calls), (Result("", result),)), Step(Answer(thought), reply=result)]
        _, assessments = fold([Task(task), *steps, *steps])
        assert decode_assessments(encode_assessments(assessments)) == tuple(assessments)


@pytest.mark.parametrize(("steps", "lines"), [(1, 1), (8, 3), (40, 60), (300, 10)])
def test_its_weight_is_about_the_memory_that_it_holds(steps, lines):
    _, assessments = fold(items_of([step("read", {"path": word(page)}, prose(page, lines)) for page in range(steps)]))
    stored = encode_assessments(assessments)

    tracemalloc.start()
    evidence = Evidence()
    for assessment in decode_assessments(stored):
        evidence.add(assessment)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert 0.6 < held / evidence.weight < 1.4
