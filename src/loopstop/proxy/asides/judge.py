"""The side-channel judge: a model is asked about the latest result, on a copy that the agent never sees."""

import asyncio
import re
from functools import partial

import structlog
from msgspec.structs import replace

from loopstop.guard.history.steps import Judgment
from loopstop.guard.policy import JudgePolicy
from loopstop.proxy.asides.routing import beside_the_request
from loopstop.proxy.http.replies import UpstreamError
from loopstop.proxy.rounds import Round
from loopstop.proxy.sessions.loading import GuardedRequest

QUESTION = (
    "Pause the task. Did the latest result bring anything that helps with it? Answer with one word: USEFUL or USELESS."
)
MAX_OUTPUT = 512  # tokens: one word, and room for a model that reasons first

_WORD = re.compile(r"\b(not useful|useless)\b|\buseful\b", re.IGNORECASE)

log = structlog.get_logger()


async def judge(guarded: GuardedRequest, policy: JudgePolicy) -> Judgment:
    """No judgment if the judge fails, is late, says neither word, or may not be asked with this key."""
    context, request, bill = guarded.context, guarded.request, guarded.bill
    if (aside := beside_the_request(context, "judge", policy.model)) is None:
        return Judgment.NONE
    usual = guarded.switching.amended(guarded.amendments, guarded.switching.switch)
    amendments = replace(
        guarded.with_new_notices(usual, [QUESTION], guarded.placement),
        no_tools=request.has_tools,
        max_output=MAX_OUTPUT,
        aside=True,
        model=policy.model,
    )
    rate = bill.rate_of(policy.model or request.model, request.service, at=aside.destination)
    asked = Round(context, guarded.guard.estimate.prompt, aside=aside)
    try:
        async with asyncio.timeout(policy.timeout):
            body = request.amend(amendments, context.destination.address)
            await asked.run(body, partial(request.reader, amendments), as_sent=False)
        if asked.reader is None:
            raise UpstreamError(f"status {asked.status}")
    except (TimeoutError, UpstreamError) as error:
        log.warning("the judge gave no answer", cause=str(error) or "timeout")
        return Judgment.NONE
    finally:
        bill.add(asked.usage, rate)
    word = _WORD.search(asked.reader.answers()[0].text)
    return Judgment.NONE if word is None else Judgment.USELESS if word[1] else Judgment.USEFUL
