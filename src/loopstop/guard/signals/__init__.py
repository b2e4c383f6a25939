"""Signals, one to a file. To add one, subclass `base.Signal` and list it here."""

from collections.abc import Mapping

from loopstop.guard.signals.attempts import Attempts
from loopstop.guard.signals.babble import Babble
from loopstop.guard.signals.base import Signal
from loopstop.guard.signals.drift import Drift
from loopstop.guard.signals.loop import Loop
from loopstop.guard.signals.neighbours import Neighbours
from loopstop.guard.signals.resent import Resent
from loopstop.guard.signals.running import Running
from loopstop.guard.signals.timeout import Timeout
from loopstop.guard.signals.useless import Useless

# By their names in `signals_off`. Of two verdicts that ask for the same state, the earlier one gives the reason.
SIGNALS: Mapping[str, type[Signal]] = {
    "loop": Loop,
    "attempts": Attempts,
    "resent": Resent,
    "useless": Useless,
    "running": Running,
    "timeout": Timeout,
    "neighbours": Neighbours,
    "drift": Drift,
    "babble": Babble,
}
