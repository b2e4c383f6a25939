"""Keeps a lineage together across `/responses/compact`, whose answer takes the place of the history."""

from collections.abc import Sequence

from loopstop.dialects import DIALECTS
from loopstop.dialects.base import TooDeepError, UnreadableError
from loopstop.frameworks import end_user
from loopstop.guard.records import Alert
from loopstop.proxy.context import RequestContext
from loopstop.proxy.sessions.matching import AnswerMatcher, handle_of
from loopstop.proxy.sessions.rotation import Rotation
from loopstop.store import turns
from loopstop.store.base import Transaction


async def link_compaction(context: RequestContext, request: bytes, answer: bytes, tx: Transaction) -> Sequence[Alert]:
    """Make the compaction item in `answer` a handle of the turn that `request` continues."""
    try:
        read = DIALECTS["responses"].read(context.path, request)
        matcher = AnswerMatcher(read, context.caller.key, context.session_name, end_user(read, context.headers))
    except (UnreadableError, TooDeepError):
        return ()
    compaction = read.compaction_in(answer)
    if context.caller.is_subscription:
        matcher, match = await Rotation(context, matcher).find(tx)
    else:
        match = await matcher.find(tx)
    if compaction and match and not match.is_guess:  # a handle counts as knowledge
        await turns.give_handle(tx, handle_of(matcher.key, compaction), match.link.turn)
    return ()
