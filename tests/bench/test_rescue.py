"""The rescue benchmark's harness, through the real proxy, with scripted models."""

import re

import pytest

from bench.rescue.models import WEAK, Completion
from bench.rescue.report import tables, wilson
from bench.rescue.runs import run_all
from bench.rescue.tasks import KINDS, Call, MissingStep, NextPage, generate


class ScriptedModels:
    """The weak one always reads the first page. The strong one reads on, unless it sees a loop to copy."""

    def complete(self, model, messages, grammar):
        calls = [message["content"] for message in messages if message["role"] == "assistant"]
        if model == WEAK or not calls or calls.count("list_orders(1)") > 1:
            text = "list_orders(1)"
        elif found := re.search(r"tracking number (\d+)", messages[-1]["content"]):
            text = f"final_answer({found[1]})"
        else:
            text = "list_orders(2)"
        if text.partition("(")[0] not in grammar:  # the run is being ended
            text = re.search(r'"(\w+)"', grammar)[1] + '("I give up")'
        return Completion(text, 100, 10)


async def test_each_condition_has_its_effect_on_models_that_copy_a_loop():
    [runs] = [runs async for runs in run_all(ScriptedModels(), generate((NextPage,), 1, seed=1))]

    named = {(run.situation.name, run.condition): run for run in runs}
    assert {name for name, run in named.items() if run.attempt.is_solved} == {
        ("3B alone", "no guard"),
        ("360M", "folding and rescue"),
        ("3B given a loop", "folding"),
        ("3B given a loop", "folding and rescue"),
    }
    assert all(run.was_stopped != run.attempt.is_solved for run in runs if run.condition != "no guard")
    assert named["360M", "folding and rescue"].was_rescued
    assert named["360M", "stop only"].tokens < named["360M", "no guard"].tokens
    assert "| 360M, no guard | 0 (0% to 79%) | 1,320 (1,320 to 1,320) | 0 | 0 | 0 | 0 |" in tables(runs)


@pytest.mark.parametrize("kind", KINDS)
def test_the_obvious_call_never_brings_the_answer(kind):
    for task in generate((kind,), 6, seed=1):
        assert task.value not in task.result(task.obvious, [task.obvious])


def test_the_obvious_call_works_after_the_missing_step():
    [task] = generate((MissingStep,), 1, seed=1)

    assert task.value in task.result(task.obvious, [Call("unlock", task.name)])


def test_an_interval_is_wilsons():
    assert wilson(9, 12) == pytest.approx((0.468, 0.911), abs=0.001)
