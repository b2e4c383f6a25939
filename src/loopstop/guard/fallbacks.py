"""What is given up, and in which order, when a provider rejects a request that we have changed."""

from collections.abc import Callable
from enum import Enum, auto

from loopstop.guard.commands import REJECTED, AllowedTools, Ask, Failed, Fallback

SAFE_OUTPUT = 4096  # every model accepts a limit this low, so a rejection has another cause
NOT_FOUND = 404  # for a response that the provider no longer holds


class Remember(Enum):
    """For whom a fallback that has worked is used at once from then on."""

    MODEL = auto()  # at that upstream
    KEY = auto()  # with that model: one key's odd request must not turn the notices off for all


def _may_be_notice(ask: Ask, failed: Failed) -> bool:
    return bool(ask.notices) and (failed.status in REJECTED or failed.may_be_template)


def _may_be_fold(ask: Ask, failed: Failed) -> bool:
    return ask.fold is not None and (failed.status in (*REJECTED, NOT_FOUND) or failed.may_be_template)


def _may_be_trimming(ask: Ask, failed: Failed) -> bool:
    return ask.tools is AllowedTools.ONLY_FINISH and failed.status in REJECTED


def _may_be_limit(ask: Ask, failed: Failed) -> bool:
    return (ask.max_output or 0) > SAFE_OUTPUT and failed.status in REJECTED


def _may_be_anything(ask: Ask, failed: Failed) -> bool:
    return failed.is_amended and ask.tools is AllowedTools.OWN and failed.status in REJECTED


# In order: what is given up, when it may be the cause, and for whom that is remembered.
FALLBACKS: tuple[tuple[Fallback, Callable[[Ask, Failed], bool], Remember | None], ...] = (
    (Fallback.OTHER_MODELS_TRACES, lambda _, failed: failed.may_be_switch, None),
    (Fallback.USAGE_OPTION, lambda _, failed: failed.blames_usage_option, Remember.MODEL),
    (Fallback.FOLD, _may_be_fold, None),
    (Fallback.RESCUE, lambda ask, _: ask.model is not None, None),
    (Fallback.TRIMMED_TOOLS, _may_be_trimming, None),
    (Fallback.NOTICE_PLACE, _may_be_notice, Remember.MODEL),
    (Fallback.OUTPUT_LIMIT, _may_be_limit, None),
    (Fallback.NOTICES, _may_be_notice, Remember.KEY),
    (Fallback.EVERYTHING, _may_be_anything, None),
)


def next_fallback(ask: Ask, failed: Failed) -> Fallback | None:
    """The first that may be the cause. Another model's traces go bit by bit, so that fallback may be chosen again."""
    for fallback, may_be_cause, _ in FALLBACKS:
        if (fallback not in ask.given_up or fallback is Fallback.OTHER_MODELS_TRACES) and may_be_cause(ask, failed):
            return fallback
    return None
