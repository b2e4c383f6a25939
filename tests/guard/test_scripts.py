import pytest

from loopstop.guard.policy import PROFILES
from loopstop.guard.progress.assessments import Opinion
from tests.guard.healthy import HEALTHY
from tests.guard.loops import LOOPS
from tests.guard.runs import played

# Each of their steps has something new, as a batch has, so only an opinion or a budget ends them.
EVER_NEW = {"a_new_note_between_the_same_calls", "searches_that_miss_in_new_words"}
SHORT = [kind for kind, script in HEALTHY.items() if len(script.messages) <= 2 * 52]


@pytest.mark.parametrize("kind", LOOPS)
def test_a_loop_is_stopped_soon_after_an_opinion(kind):
    result = played(LOOPS[kind])
    assert result.notice <= result.stop <= LOOPS[kind].stop_by


@pytest.mark.parametrize("kind", sorted(LOOPS.keys() - EVER_NEW))
def test_without_opinions_the_leash_ends_a_loop(kind):
    assert played(LOOPS[kind], opinion=Opinion.FAILED).stop is not None


@pytest.mark.parametrize("kind", LOOPS)
def test_under_steer_a_loop_is_never_refused_or_ended(kind):
    result = played(LOOPS[kind], PROFILES["steer"])
    assert (result.asked, result.refusal, result.stop) == (None, None, None)


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_repetition_is_never_refused_or_stopped_and_costs_few_opinions(kind):
    result = played(HEALTHY[kind])
    assert (result.refusal, result.stop) == (None, None)
    assert sum(moment.asked for moment in result.answers) <= 6


@pytest.mark.parametrize("kind", SHORT)
def test_healthy_repetition_within_the_leash_needs_no_opinion(kind):
    result = played(HEALTHY[kind], opinion=Opinion.FAILED)
    assert (result.refusal, result.stop) == (None, None)


def test_embeddings_spare_no_loop_and_harm_no_healthy_run(embed):
    assert [kind for kind, script in LOOPS.items() if played(script, embed=embed).stop > script.stop_by] == []
    results = {kind: played(script, embed=embed) for kind, script in HEALTHY.items()}
    assert [kind for kind, result in results.items() if (result.refusal, result.stop) != (None, None)] == []


@pytest.mark.parametrize(
    "kind", ["paging_through_a_file", "writing_many_records", "a_long_refactoring", "filling_in_forms"]
)
def test_ordinary_work_gets_no_notice(kind):
    assert played(HEALTHY[kind]).notice is None


@pytest.mark.parametrize("kind", ["reading_rows_of_numbers_with_one_call", "records_that_each_fail_in_their_own_way"])
def test_results_that_keep_saying_something_new_outlast_the_leash(kind):
    result = played(HEALTHY[kind], opinion=Opinion.FAILED)
    assert (result.notice, result.asked, result.stop) == (None, None, None)
