from loopstop.guard.evidence import Evidence
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import StepKind, decode_assessments, encode_assessments
from loopstop.guard.verdicts import Reason, State
from tests.guard.runs import fold, items_of, verdicts_after
from tests.guard.scripts import prose, step

TASK = "Fix the failing login test in the authentication service."
ASTRAY = [
    "sourdough starter feeding schedule",
    "best hiking trails in Patagonia",
    "history of Renaissance oil painting",
    "growing tomatoes on balconies",
    "rules of medieval jousting tournaments",
    "migration routes of humpback whales",
    "famous jazz trumpet players",
]
ON_COURSE = [
    "password hashing code",
    "session token expiry settings",
    "user credentials validation logic",
    "oauth callback handler errors",
    "sign-in form unit tests",
    "access denied after password reset",
]
PARAPHRASES = ["car rental prices", "how much does it cost to hire a car", "automobile hire rates"]


def browsing(queries):
    return [step("search", {"q": query}, prose(query)) for query in queries]


def fruitless(queries):
    return items_of([step("search", {"q": query}, "No results") for query in ["start", *queries]])


def test_drift_asks_for_a_new_plan_and_never_for_more(embed):
    [verdict] = verdicts_after(browsing(ASTRAY), task=TASK, embed=embed)
    assert (verdict.reason, verdict.state, verdict.futile) == (Reason.DRIFT, State.ADVISED, frozenset())


def test_other_words_for_the_task_are_no_drift(embed):
    assert verdicts_after(browsing(ON_COURSE), task=TASK, embed=embed) == []


def test_coming_back_to_the_task_ends_the_drift(embed):
    assert verdicts_after(browsing([*ASTRAY, "login test"]), task=TASK, embed=embed) == []


def test_steps_that_speak_of_the_task_and_bring_something_are_never_embedded():
    asked = []
    fold(items_of(browsing(f"login {query}" for query in ASTRAY), TASK), embed=asked.append)
    assert asked == []


def test_a_paraphrase_gets_the_hash_of_its_neighbour(embed):
    *_, first, second, other = fold(fruitless([*PARAPHRASES[:2], "volcanoes of Iceland"]), embed=embed)[1]
    assert (second.kind, second.repeats) == (StepKind.REWORDED, first.number)
    assert second.calls[0].semantic_hash == first.calls[0].fingerprint != other.calls[0].semantic_hash
    assert other.kind is StepKind.FRUITLESS


def test_without_neighbours_a_paraphrase_is_only_fruitless(embed):
    policy = Policy(signals_off=frozenset({"neighbours"}))
    assert fold(fruitless(PARAPHRASES), policy, embed)[1][-1].kind is StepKind.FRUITLESS


def test_a_replica_rebuilds_the_index_from_stored_readings(embed):
    items = fruitless(PARAPHRASES)
    *stored, last = fold(items, embed=embed)[1]
    replica = Evidence()
    for assessment in decode_assessments(encode_assessments(stored)):
        replica.add(assessment)
    assert fold(items[-1:], embed=embed, evidence=replica)[1] == [last]
    assert last.kind is StepKind.REWORDED


def test_drift_is_found_after_other_words_for_the_task_and_the_task_is_embedded_once(embed):
    asked = []

    def noting(texts):
        asked.extend(texts)
        return embed(texts)

    [verdict] = verdicts_after(browsing([*ON_COURSE[:3], *ASTRAY[:5]]), task=TASK, embed=noting)
    assert verdict.reason is Reason.DRIFT
    assert asked == [ON_COURSE[2], TASK, *ASTRAY[2:5]]
