"""Ways to put scripted steps before the guard."""

from loopstop.analysis.recording import recording_of
from loopstop.guard.evidence import Evidence
from loopstop.guard.history.conversation import steps_of
from loopstop.guard.policy import BALANCED
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.verdicts import State
from tests.guard.scripts import conversation
from tests.replaying import replay


def fold(items, policy=BALANCED, embed=None, evidence=None):
    """The evidence of one run, and its assessments."""
    evidence, assessments = evidence or Evidence(), []
    for item in items:
        commands, vectors = evidence.take_in(item, policy), None
        try:
            while True:
                texts = commands.send(vectors).texts
                vectors = embed(texts) if embed else None
        except StopIteration as done:
            assessments.append(done.value)
    assert not evidence.faults
    return evidence, assessments


def items_of(steps, task="Sort this out."):
    return steps_of(conversation(task, steps)[:-1], uses_tools=True)


def verdicts_after(steps, policy=BALANCED, task="Sort this out.", embed=None):
    return fold(items_of(steps, task), policy, embed)[0].verdicts(policy)


def state_after(steps, policy=BALANCED):
    return max((verdict.state for verdict in verdicts_after(steps, policy)), default=State.HEALTHY)


def played(script, policy=BALANCED, embed=None, opinion=None):
    """Unless it is given, every opinion is the truth."""
    opinion = opinion or (Opinion.STUCK if script.stop_by else Opinion.WORKING)
    recording = recording_of(script.messages, has_tools=script.has_tools)
    return replay(recording, policy, embed=embed, opinion=lambda *_: opinion)
