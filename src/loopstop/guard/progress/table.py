"""The progress table: what one call amounted to. It asks whether the call is known, and how much of its result is."""

from msgspec import Struct

from loopstop.guard.history.steps import ATTACHMENT
from loopstop.guard.policy import ToolPolicy
from loopstop.guard.progress.assessments import Outcome, Progress, StepKind
from loopstop.guard.progress.content import Content
from loopstop.guard.progress.novelty import Novelty, novelty_of
from loopstop.guard.progress.plans import FEW_PAIRS, Plan
from loopstop.guard.progress.seen import Earlier, Seen
from loopstop.guard.progress.words import words_in

EXTRA_ATTEMPTS = 2  # after a failure that looks transient
LITTLE = 16  # new words: in the result of a known call, this many are not yet progress
FEW_WORDS = 2  # the same for a call that resembles a recent one
FEW_FIGURES = 6  # the same, where nothing but figures is new
ONE_WORD = 2  # new pairs of words that changing one word of a call makes
NEW_TEXT = 8  # with more, a call writes something of its own, and a long result may only echo that
BARE = 3  # words: in a result with fewer, a new figure is the content, and no meter
NO_NOISE = 0.8  # of a result's words: noise stands among old words, so this many new ones are none
PLAINLY_NEW = 600  # bytes of unseen pieces: for a new call, so many need no closer look
MAX_COMPARED = 6_000  # the same for a known call
SHORT_ANSWER = 48  # new pairs of words: a final answer with more is work in itself, as the next part of a text is
RECEIPT = 300  # bytes: a result this short may only say that the call was carried out

MEANINGS = {
    StepKind.CONTENT: (Progress.PROGRESS, "the result was new"),
    StepKind.DETAIL: (Progress.PROGRESS, "a detail of the result was new"),
    StepKind.NAMED: (Progress.PROGRESS, "it acted on a target that the task or an earlier result named"),
    StepKind.CHANGE: (Progress.PROGRESS, "it made a change not tried before"),
    StepKind.NEW_FAILURE: (Progress.PROGRESS, "it failed in a new way"),
    StepKind.POLL: (Progress.WAITING, "the policy says that the tool polls"),
    StepKind.RETRY: (Progress.NEUTRAL, "it was a permitted attempt"),
    StepKind.EXEMPT: (Progress.NEUTRAL, "the policy exempts the tool"),
    StepKind.ALTERED: (Progress.STALE, "the same call gave almost the same result"),
    StepKind.REREAD: (Progress.STALE, "it read again what the run had seen"),
    StepKind.FRUITLESS: (Progress.STALE, "it tried other words, and nothing new came back"),
    StepKind.REJECTED: (Progress.STALE, "a new attempt failed for a known reason"),
    StepKind.VARIED: (Progress.STALE, "a variant of a recent call brought nothing new"),
    StepKind.REWORDED: (Progress.STALE, "a reworded call brought nothing new"),
    StepKind.REVISIT: (Progress.STALE, "it went back to an earlier call, and got nothing new"),
    StepKind.REPEAT: (Progress.STALE, "the same call brought nothing new"),
    StepKind.DROPPED: (Progress.STALE, "the client dropped the answer, and asked again"),
    StepKind.REFUSED: (Progress.REFUSED, "it only planned futile calls"),
}


class Attempt(Struct, frozen=True):
    """One call with what came of it."""

    plan: Plan
    content: Content
    outcome: Outcome
    failure: int  # a digest of its cause, or 0
    is_dialogue: bool = False  # the call is a plain answer, and the result may be a person's reply
    sent_back: bool = False  # see `Step.sent_back`


class Appraisal(Struct, frozen=True):
    kind: StepKind
    earlier: Earlier | None = None  # the same call
    times: int = 0  # see `Trace.times`
    is_novel: bool = False  # see `Trace.is_novel`
    noise: frozenset[int] = frozenset()  # see `Trace.noise`


def appraise(attempt: Attempt, settings: ToolPolicy, seen: Seen) -> Appraisal:
    if settings.exempt:
        return Appraisal(StepKind.EXEMPT)
    if earlier := seen.calls.get(attempt.plan.intent):
        return _of_known_call(attempt, earlier, settings, seen)
    return _of_new_call(attempt, settings, seen)


def _novelty_in(attempt: Attempt, seen: Seen, enough: int) -> Novelty:
    pieces, plan = attempt.content.unseen.values(), attempt.plan
    if not pieces:
        return Novelty(0)
    return novelty_of(pieces, seen.known_words(plan, plan.codes), seen.noise, plan.shape, enough)


def _of_known_call(attempt: Attempt, earlier: Earlier, settings: ToolPolicy, seen: Seen) -> Appraisal:
    content, moved_on = attempt.content, seen.progressed > earlier.clock
    novelty = Novelty(LITTLE + 1) if content.new_size > MAX_COMPARED else _novelty_in(attempt, seen, LITTLE)
    shows = _has_new_attachment(content)
    # A new picture shows the effect of a new call. A person who says mostly new things is no loop.
    if (shows and seen.tried_new_call > earlier.clock) or (attempt.is_dialogue and _is_mostly_new(content, novelty)):
        return Appraisal(StepKind.CONTENT)
    if novelty.count > LITTLE:
        return Appraisal(_learned(attempt))
    if novelty.words >= BARE and novelty.words >= NO_NOISE * len(words_in(content.data)):
        return Appraisal(StepKind.DETAIL)
    is_recheck = seen.tried_new_shape > earlier.clock  # so a difference is an effect, and no noise
    times = 0 if moved_on else earlier.times
    if settings.polling:
        kind = StepKind.POLL
    elif attempt.failure and 0 < times < _attempts(attempt, settings):
        kind = StepKind.RETRY
    elif is_recheck and (novelty.count or (not content.unseen and content.digest not in earlier.results)):
        return Appraisal(StepKind.DETAIL)
    elif novelty.count or shows:
        kind = StepKind.ALTERED
    else:
        kind = StepKind.REVISIT if moved_on or is_recheck else StepKind.REPEAT
    return Appraisal(kind, earlier, times, noise=frozenset() if shows else novelty.places)


def _of_new_call(attempt: Attempt, settings: ToolPolicy, seen: Seen) -> Appraisal:
    plan, content = attempt.plan, attempt.content
    is_plainly_new = content.new_size > PLAINLY_NEW or _has_new_attachment(content)
    novelty = Novelty(LITTLE + 1, LITTLE + 1) if is_plainly_new else _novelty_in(attempt, seen, FEW_WORDS)
    new_words = novelty.words if attempt.sent_back else novelty.count
    has_other_figures = 0 < new_words <= FEW_FIGURES and not novelty.words and seen.is_variant(plan)
    if attempt.failure and seen.failed and plan.is_phrase and seen.is_variant(plan):
        return Appraisal(StepKind.REWORDED, is_novel=True)
    if new_words > FEW_WORDS and not has_other_figures:
        return Appraisal(_learned(attempt), is_novel=True)
    is_known_failure, is_novel = attempt.failure in seen.pieces, bool(seen.new_words(plan))
    if settings.polling:
        return Appraisal(StepKind.POLL, is_novel=is_novel)
    if content.size <= RECEIPT and seen.is_next_target(plan):
        return Appraisal(StepKind.NAMED, is_novel=is_novel)
    if attempt.failure and not is_known_failure:
        return Appraisal(StepKind.NEW_FAILURE, is_novel=is_novel)
    if new_words and not is_known_failure:
        is_altered = has_other_figures and len(content.data.split()) >= BARE
        return Appraisal(StepKind.ALTERED if is_altered else StepKind.DETAIL, is_novel=is_novel)
    return _of_call_without_news(attempt, seen, is_novel=is_novel)


def _of_call_without_news(attempt: Attempt, seen: Seen, *, is_novel: bool) -> Appraisal:
    """A new call got nothing new or a known failure, so the call itself must tell."""
    plan, content = attempt.plan, attempt.content
    new_pairs = seen.new_pairs(plan)
    is_other_work = (
        (is_novel or new_pairs > ONE_WORD) and plan.circuit not in seen.circuits and not seen.is_recent_shape(plan)
    )
    if attempt.sent_back and new_pairs:
        kind = StepKind.FRUITLESS if new_pairs <= SHORT_ANSWER else StepKind.CONTENT
    elif (attempt.is_dialogue and new_pairs) or (is_other_work and content.size <= RECEIPT and not attempt.failure):
        kind = StepKind.CHANGE
    elif seen.is_rewording(plan, content.digest):
        kind = StepKind.REWORDED
    elif seen.is_variant(plan) or (new_pairs <= FEW_PAIRS and not is_novel):
        kind = StepKind.REWORDED if plan.is_phrase else StepKind.VARIED
    elif attempt.failure:
        kind = StepKind.REJECTED
    elif plan.is_phrase:
        kind = StepKind.FRUITLESS
    else:
        kind = StepKind.REREAD if content.size > RECEIPT and new_pairs <= NEW_TEXT else StepKind.CHANGE
    return Appraisal(kind, is_novel=is_novel or (new_pairs > FEW_PAIRS and kind is StepKind.CHANGE))


def _learned(attempt: Attempt) -> StepKind:
    return StepKind.NEW_FAILURE if attempt.failure else StepKind.CONTENT


def _attempts(attempt: Attempt, settings: ToolPolicy) -> int:
    """How many tries of a failing call raise no suspicion."""
    return settings.attempts + EXTRA_ATTEMPTS if attempt.outcome is Outcome.OUTAGE else settings.attempts - 1


def _has_new_attachment(content: Content) -> bool:
    attachments = ATTACHMENT.findall(content.data)
    return bool(attachments) and any(each[1:-1] in piece for each in attachments for piece in content.unseen.values())


def _is_mostly_new(content: Content, novelty: Novelty) -> bool:
    return 2 * novelty.count >= len(content.data.split()) > 0
