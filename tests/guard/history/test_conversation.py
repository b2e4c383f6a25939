from loopstop.guard.history.conversation import steps_of
from loopstop.guard.history.steps import Answer, Message, Role, Step, Task
from tests.guard.scripts import said, step

OPENING = [Message(Role.SYSTEM, "Be brief."), Message(Role.USER, "Find it.")]
LOOK = step("look", {}, "nothing")
LOOKED = Step(Answer(calls=LOOK[0].calls), LOOK[1].results)


def test_a_person_after_a_plain_answer_starts_a_new_run():
    messages = [*OPENING, *LOOK, *said("It is gone.", "Look again."), *LOOK]
    assert steps_of(messages, uses_tools=True) == [
        Task("Find it."),
        LOOKED,
        Task("Look again.", Answer("It is gone.")),
        LOOKED,
    ]


def test_a_frameworks_feedback_continues_the_run():
    assert steps_of(said("Hm.", "Observation: none"), uses_tools=True) == [
        Step(Answer("Hm."), reply="Observation: none", is_feedback=True)
    ]


def test_without_tools_every_pair_of_messages_is_a_step():
    assert steps_of([*OPENING, *said("ls", "a.txt")], uses_tools=False)[1:] == [Step(Answer("ls"), reply="a.txt")]


def test_text_and_calls_sent_apart_are_one_answer():
    [only] = steps_of([Message(Role.ASSISTANT, "Looking."), *LOOK], uses_tools=True)
    assert only.answer == Answer("Looking.", LOOK[0].calls)
