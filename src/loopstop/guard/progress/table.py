"""The progress table, which names the kind of each call. The first row whose condition holds gives the kind.

There is one table for a call that the lineage has made before, and one for a new call. `assessments.MEANINGS` explains
the kinds. Some rows change no recorded run, and are there for settings or for healthy work that no recording shows.
"""

from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from loopstop.guard.policy import ToolPolicy
from loopstop.guard.progress.assessments import CallOutcome, StepKind
from loopstop.guard.progress.content import Content, Novelty, novelty_of
from loopstop.guard.progress.plans import FEW_PAIRS, Plan
from loopstop.guard.progress.seen import Earlier, Seen
from loopstop.guard.progress.words import SHORT, words_in

# The measurements are those of `bench.detection.ablate` on the runs and cases of docs/detection.md.
EXTRA_ATTEMPTS = 2  # an outage may pass by itself, so it gets this many more attempts
LITTLE = 16  # a repeated call needs more new words than this for new content; 8 and 32 gave the same harm
FEW_WORDS = 2  # a new call needs more new words than this; at 4, filling in a web form was stopped
FEW_FIGURES = 6  # up to this many new figures, with no new word, may be only a timestamp or a counter
MOSTLY_NEW = 0.8  # if this share of a result's words is new, they are not noise
LONG_ANSWER = 48  # an answer with more new pairs of words than this is work in itself, such as the next part of a text
SAMPLE_PIECES = 8  # at the start of what is new in a result, that show whose words it has
# These two save time. With more bytes than this in unseen pieces, a result is new without a count of its words.
PLAINLY_NEW = 600  # for a new call
PLAINLY_CHANGED = 6_000  # for a repeated call


class CallFacts(Struct):
    """One call with its result, and the facts about them that the table asks for."""

    plan: Plan
    content: Content
    outcome: CallOutcome
    failure: int  # a digest of the cause, or 0 if it did not fail
    is_dialogue: bool  # the call is an answer in words, and the result may be a person's reply
    sent_back: bool  # see `Step.sent_back`
    settings: ToolPolicy
    seen: Seen
    earlier: Earlier | None  # the last time that the same call was made
    novelty: Novelty = Novelty(0)

    @property
    def follows_progress(self) -> bool:
        """Whether there has been progress since the same call was last made."""
        return self.earlier is not None and self.seen.last_progress > self.earlier.clock

    @property
    def follows_new_call(self) -> bool:
        return self.earlier is not None and self.seen.last_new_call > self.earlier.clock

    @property
    def follows_other_work(self) -> bool:
        """Whether a call unlike the recent ones came in between. A changed result is then its effect, and not noise."""
        return self.earlier is not None and self.seen.last_new_shape > self.earlier.clock

    @property
    def times(self) -> int:
        """How often the same call has been made since the last progress."""
        return self.earlier.times if self.earlier and not self.follows_progress else 0

    @property
    def is_permitted_retry(self) -> bool:
        # After any other failure, the last permitted attempt already counts as a repeat.
        extra = EXTRA_ATTEMPTS if self.outcome is CallOutcome.OUTAGE else -1
        return bool(self.failure) and 0 < self.times < self.settings.attempts + extra

    @property
    def fails_again(self) -> bool:
        return bool(self.failure) and self.seen.last_failed

    @property
    def is_rearranged(self) -> bool:
        """Whether the result has only known lines, but differs from this call's latest results."""
        return self.earlier is not None and not self.content.unseen and self.content.digest not in self.earlier.results

    @property
    def new_share(self) -> float:
        """The share of the result's words that are new."""
        return self.novelty.count / (len(words_in(self.content.data)) or 1)

    @property
    def has_news(self) -> bool:
        """Whether the result of a new call says more than a detail."""
        return self.novelty.count > FEW_WORDS and (self.novelty.words > 0 or not self.differs_in_figures)

    @property
    def differs_in_figures(self) -> bool:
        """Whether the call is like a recent one, and only a few figures in its result are new."""
        return 0 < self.novelty.count <= FEW_FIGURES and not self.novelty.words and self.is_variant

    @property
    def is_read_back(self) -> bool:
        """Whether what is new in the result is only what the agent itself has just written, such as a file."""
        return self.seen.are_own_words(self.plan, b"\n".join(islice(self.content.unseen.values(), SAMPLE_PIECES)))

    @property
    def is_variant(self) -> bool:
        return self.seen.is_variant(self.plan)

    @property
    def is_rewording(self) -> bool:
        """Whether a search is a variant of a recent one, or a call got the same result with words added or dropped."""
        return (self.plan.is_phrase and self.is_variant) or self.seen.is_padded(self.plan, self.content.digest)

    @property
    def new_pairs(self) -> int:
        return self.seen.new_pairs(self.plan)

    @property
    def is_other_work(self) -> bool:
        """Whether the call has new wording, and goes to another tool or program than the last step did."""
        seen, plan = self.seen, self.plan
        is_elsewhere = plan.circuit not in seen.last_circuits and not seen.is_recent_shape(plan)
        return is_elsewhere and (bool(seen.new_words(plan)) or self.new_pairs > FEW_WORDS)


Table = tuple[tuple[StepKind, Callable[[CallFacts], object]], ...]

# fmt: off
KNOWN_CALL: Table = (
    # A screenshot shows the effect of the call before it. Without a new call, only a clock in it may have moved.
    (StepKind.CONTENT,     lambda call: call.content.has_new_attachment and call.follows_new_call),
    # A person whose reply is at least half new is not repeating themselves.
    (StepKind.CONTENT,     lambda call: call.is_dialogue and call.new_share >= 0.5),
    (StepKind.NEW_FAILURE, lambda call: call.novelty.count > LITTLE and call.failure),
    (StepKind.DETAIL,      lambda call: call.novelty.count > LITTLE and call.is_read_back),
    (StepKind.CONTENT,     lambda call: call.novelty.count > LITTLE),
    # A short result that is nearly all new, such as the next title from a queue, must not be learned as noise.
    (StepKind.DETAIL,      lambda call: call.novelty.words > FEW_WORDS and call.new_share >= MOSTLY_NEW),
    (StepKind.POLL,        lambda call: call.settings.polling),
    (StepKind.RETRY,       lambda call: call.is_permitted_retry),
    (StepKind.DETAIL,      lambda call: call.follows_other_work and (call.novelty.count or call.is_rearranged)),
    (StepKind.ALTERED,     lambda call: call.novelty.count or call.content.has_new_attachment),
    (StepKind.REVISIT,     lambda call: call.follows_progress or call.follows_other_work),
    (StepKind.REPEAT,      lambda _: True),
)

NEW_CALL: Table = (
    (StepKind.CONTENT,     lambda call: not call.failure and call.has_news and not call.is_read_back),
    (StepKind.DETAIL,      lambda call: not call.failure and call.has_news),
    # A failed search often suggests other searches, which look like news.
    (StepKind.REWORDED,    lambda call: call.fails_again and call.plan.is_phrase and call.is_variant),
    (StepKind.NEW_FAILURE, lambda call: call.has_news),
    (StepKind.POLL,        lambda call: call.settings.polling),
    # A bare "ok" repeats by nature, so the target has to show the progress.
    (StepKind.NAMED,       lambda call: call.content.size <= SHORT and call.seen.is_next_target(call.plan)),
    (StepKind.NEW_FAILURE, lambda call: call.failure and not call.seen.is_recent_failure(call.failure)),
    (StepKind.REWORDED,    lambda call: call.failure and call.is_rewording),
    (StepKind.VARIED,      lambda call: call.failure and not call.is_dialogue),
    # In a result of a word or two, the figure is the answer. In a longer one it may be a counter.
    (StepKind.ALTERED,     lambda call: call.differs_in_figures and len(call.content.data.split()) > FEW_WORDS),
    (StepKind.DETAIL,      lambda call: call.novelty.count),
    # From here on the result has nothing new, so only the call itself can show progress.
    (StepKind.CONTENT,     lambda call: call.sent_back and call.new_pairs > LONG_ANSWER),
    (StepKind.FRUITLESS,   lambda call: call.sent_back and call.new_pairs),
    (StepKind.CHANGE,      lambda call: call.is_dialogue and call.new_pairs),
    (StepKind.CHANGE,      lambda call: call.content.size <= SHORT and call.is_other_work),
    (StepKind.REWORDED,    lambda call: call.is_rewording),
    (StepKind.FRUITLESS,   lambda call: call.plan.is_phrase),
    (StepKind.VARIED,      lambda call: call.is_variant),
    # A call with much new text is writing something, and its long result may only echo that.
    (StepKind.REREAD,      lambda call: call.content.size > SHORT and call.new_pairs <= 2 * FEW_PAIRS),
    (StepKind.CHANGE,      lambda _: True),
)
# fmt: on


def kind_of(call: CallFacts) -> StepKind:
    """Fills in `call.novelty`, and looks the call up in its table."""
    if call.settings.exempt:
        return StepKind.EXEMPT
    call.novelty = _novelty_in(call)
    for kind, condition in KNOWN_CALL if call.earlier else NEW_CALL:
        if condition(call):
            return kind
    raise AssertionError("the last row of each table always holds")


def _novelty_in(call: CallFacts) -> Novelty:
    content, plan, seen = call.content, call.plan, call.seen
    enough, plainly_new = (LITTLE, PLAINLY_CHANGED) if call.earlier else (FEW_WORDS, PLAINLY_NEW)
    if not content.unseen:
        return Novelty(0)
    if content.new_size > plainly_new or (not call.earlier and content.has_new_attachment):
        return Novelty(enough + 1, enough + 1)
    novelty = novelty_of(content, seen.known_words(plan, plan.codes), seen.noise, plan.shape, enough)
    # A program that sends the agent back to work may number its reminders, so figures do not count there.
    return Novelty(novelty.words, novelty.words) if call.sent_back and not call.earlier else novelty
