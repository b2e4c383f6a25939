import pytest
from msgspec.structs import replace

from loopstop.analysis import calibration
from loopstop.analysis.calibration import RunHealth, Sample
from loopstop.analysis.recording import recording_of
from loopstop.analysis.samples import transcript_sample
from loopstop.analysis.tolerance import Guarantee
from loopstop.analysis.transcripts import Transcript
from loopstop.guard.policy import BALANCED, Limits
from loopstop.guard.spending.spend import Spend
from tests.guard.scripts import conversation, prose, step
from tests.replaying import replay

GUARANTEE = Guarantee(0.05, 0.95)


def runs(rounds, health=RunHealth.HEALTHY, judgments=""):
    return [Sample(health, Spend(n, tokens=100 * n), Spend(n, tokens=100 * n), (judgments,)) for n in rounds]


@pytest.mark.parametrize("measure", ["rounds", "tool_calls", "tokens"])
def test_a_demand_is_the_least_limit_that_leaves_a_run_untouched(measure):
    messages = conversation("Read it.", [step("read", {"page": page}, prose(page)) for page in range(9)])
    recording = recording_of(messages + conversation("Thanks.", []), has_tools=True)
    demand = getattr(transcript_sample(Transcript("", recording)).sample.demand, measure)

    assert replay(recording, replace(BALANCED, run=Limits(**{measure: demand}))).stop is None
    assert replay(recording, replace(BALANCED, run=Limits(**{measure: demand - 1}))).stop is not None


def test_unhealthy_runs_have_no_part_in_the_limits():
    samples = runs(range(1, 60)) + runs([400] * 50, RunHealth.UNHEALTHY)

    assert calibration.guaranteed(samples, ["rounds"], GUARANTEE) == {"rounds": 59}


def test_limits_are_rounded_up():
    assert calibration.guaranteed(runs([121] * 93), ["rounds", "tokens"], GUARANTEE) == {
        "rounds": 130,
        "tokens": 13_000,
    }


def test_a_run_that_was_cut_short_counts_as_over_any_limit():
    samples = runs(range(1, 60)) + runs([2], RunHealth.CUT_SHORT)

    assert calibration.guaranteed(samples, ["rounds"], GUARANTEE) is None
    assert calibration.runs_needed(samples, ["rounds"], GUARANTEE) == 93


def test_the_percentile_rule_and_its_cost():
    samples = runs([10] * 95 + [24] * 5) + runs([120], RunHealth.UNHEALTHY)

    budget = calibration.by_percentile(samples, ["rounds"])

    assert budget == {"rounds": 12}
    assert calibration.cost_of(budget, samples) == calibration.Cost(5, 1, 95 * 1000 + 6 * 1200, 0)


@pytest.mark.parametrize(
    ("judgments", "length"),
    [
        pytest.param(["+++"] * 50, 5, id="no evidence changes nothing"),
        pytest.param(["xxx-xxxx+"], 8, id="one late recovery lengthens it"),
        pytest.param(["x+"] * 3, 5, id="a few early ones do not shorten it"),
        pytest.param(["x+xx+"] * 50, 3, id="many do"),
        pytest.param(["x+"] * 50 + ["+xxx"], 4, id="but not so far as to end a healthy run"),
        pytest.param(["xx+"] * 200 + ["x" * 30 + "+"], 5, id="one freak among many is not waited for"),
    ],
)
def test_the_useless_streak_follows_how_late_tools_recovered(judgments, length):
    samples = [sample for each in judgments for sample in runs([1], judgments=each)]

    assert calibration.useless_streak(samples, 5, GUARANTEE).length == length
