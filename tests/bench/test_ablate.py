import pytest

from bench.detection.ablate import Experiment, effect_of, scripted_runs
from bench.detection.ablations import ablations, applied

ABLATIONS = ablations()
SCRIPTS = {"one_successful_read", "a_clock_in_one_result", "guessed_paths", "a_few_wrong_guesses"}


@pytest.fixture(scope="module")
def experiment():
    return Experiment({"scripts": [run for run in scripted_runs() if run.id in SCRIPTS]}, embed=None)


def named(*parts):
    return next(each for each in ABLATIONS if all(part in each.name for part in parts))


def test_every_ablation_applies_and_leaves_the_guard_as_it_was(experiment):
    for ablation in ABLATIONS:
        with applied(ablation.module, ablation.tree, ablation.edits):
            pass
    assert experiment.played(experiment.cases) == experiment.baseline


@pytest.mark.parametrize(
    "parts", [("loop.WEIGHTS: 0 for", "REPEAT"), ("kind: REPEAT",), ("Seen.add", "trace.noise"), ("STRONG: doubled",)]
)
def test_taking_out_what_a_case_needs_makes_it_wrong(experiment, parts):
    assert "now wrong" in effect_of(named(*parts), experiment, experiment.cases, is_quick=False)


def test_a_rule_is_tried_only_on_the_runs_in_which_it_decides_something(experiment):
    row = named("table.KNOWN_CALL: without the row", "ALTERED")
    decided = experiment.runs_decided_by([each for each in ABLATIONS if each.is_rule], experiment.cases)
    assert [run.id for run in decided[row]] == ["a_clock_in_one_result"]
