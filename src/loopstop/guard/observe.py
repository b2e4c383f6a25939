"""The `observe` profile. The guard decides and records as ever, and here its commands are made to change nothing."""

from collections.abc import Generator
from typing import Any

from msgspec.structs import replace

from loopstop.guard.commands import Ask, Command, Commands, CutTest, Ending, Failed, Release, Reserve
from loopstop.guard.fallbacks import next_fallback
from loopstop.guard.records import Action
from loopstop.guard.steering import Steering
from loopstop.guard.verdicts import State


def observed(commands: Commands, steering: Steering) -> Commands:
    """The request goes upstream once, as it came, and its answer is released."""
    was_stopped, asked = steering.run_state.state is State.STOPPED, False
    command = next(commands)
    while not isinstance(command, Ending) and not (asked and isinstance(command, Reserve)):
        if not isinstance(command, Ask):
            command = commands.send((yield command))
        elif steering.run_state.state is State.FINISHING:
            steering.stop(action=Action.FINISH)  # no closing answer will come
            break
        else:
            asked, reply = True, (yield from _ask_unchanged(steering, command.is_cut and _never(command.is_cut)))
            command = Release() if isinstance(reply, Failed) else commands.send(reply)
    if was_stopped:
        steering.action = Action.PASS  # the run goes on, and its stop is recorded once
    if not asked:
        yield from _ask_unchanged(steering, None)
    yield Release()


def _ask_unchanged(steering: Steering, is_cut: CutTest | None) -> Generator[Command, Any, object]:
    """Even this may be rejected because of us: it asks for usage, and keeps what enforcing once added."""
    ask = Ask(given_up=steering.given_up, whole_calls=False, is_cut=is_cut)
    while isinstance(reply := (yield ask), Failed) and (fallback := next_fallback(ask, reply)):
        ask = replace(ask, given_up=ask.given_up | {fallback})
    return reply


def _never(is_cut: CutTest) -> CutTest:
    return lambda *stream: is_cut(*stream) and False
