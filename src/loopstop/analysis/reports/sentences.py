"""What the reports mean, in the words that both the pages and the commands use."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from math import isclose

from msgspec import Struct

from loopstop.analysis.reports.keys import TOO_LITTLE, effect
from loopstop.analysis.reports.overview.breakers import OpenBreaker
from loopstop.analysis.reports.overview.observed import Observed, ObservedKey
from loopstop.analysis.reports.overview.problems import FailingProvider, Problems, SpentBudget
from loopstop.analysis.reports.rescues import Rescues
from loopstop.analysis.reports.runs import Run, Status
from loopstop.analysis.reports.sessions import Session
from loopstop.analysis.reports.units import Totals
from loopstop.analysis.wording import REASONS, ago, amount, count, dollars
from loopstop.config import Config
from loopstop.guard.history.excerpts import clip
from loopstop.guard.policy import Scope
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.verdicts import BUDGET_REASONS, Reason
from loopstop.guard.wording import plural
from loopstop.store.payers import period_of
from loopstop.store.turns import ACTIVE_FOR

NAME_LENGTH = 48  # characters of a name that a list shows
MAX_NAMED = 3  # how many keys one sentence names, and how many spent budgets get a note

ABOUT_SAVING = "The saving depends on what the models say. It is below zero if notices and opinions cost more."
STATUSES = {status: status.replace("_", " ").capitalize() for status in Status}
RESCUE_ENDS = {  # those of a rescue that failed
    RescueEnd.NO_PROGRESS: "it made no progress",
    RescueEnd.BUDGET: "the budget could not pay for it",
    RescueEnd.NO_PRICE: "it has no price",
    RescueEnd.STORED: "the provider stores this conversation, so an answer cannot be taken back",
    RescueEnd.PROVIDER: "the provider rejected the request, or gave no answer",
}
_SHARED_BUDGETS = {
    Scope.SESSION: "Session's",
    Scope.DAY: "Key's daily",
    Scope.MONTH: "Key's monthly",
    Scope.USER_DAY: "User's daily",
    Scope.USER_MONTH: "User's monthly",
    Scope.TEAM_DAY: "Team's daily",
    Scope.TEAM_MONTH: "Team's monthly",
}
_BUDGET_STAYS = "The budget that stopped it still applies, unless it has been changed."
_RANDOM_ID = re.compile(r"[0-9a-f-]{16,}|ses_\w{20,}")  # a UUID, one that we once gave, or one of opencode's
_ADVICE = {
    401: "Check the key that is sent to it.",
    402: "Check the account's credit.",
    403: "Check what the key may do.",
    404: "Check the upstream's URL and the model's name.",
    429: "Check the account's rate limits and quota.",
}


class Note(Struct, frozen=True):
    tone: str  # good, info, warn or bad
    heading: str
    text: str
    run: str | None = None  # a run to link to; its id completes the text
    key: str | None = None  # whose runs it is about


def mode(profile: str, enforced: bool) -> str:
    if not enforced:
        return f"{profile} profile, not enforced"
    return "observe profile, but enforced" if profile == "observe" else f"{profile} profile"


def enforcement(config: Config) -> str:
    """The global policy, and the keys for which the opposite holds."""
    policy = config.policy
    others = [name for name, key in config.keys.items() if key.policy.enforce != policy.enforce]
    exception = f"; {'not ' * policy.enforce}enforced for {keys(others)}" if others else ""
    return mode(policy.profile, policy.enforce) + exception


def money(spend: Totals) -> str:
    """A subscription is not billed by the token, so its part is marked."""
    if not spend.notional_dollars:
        return dollars(spend.dollars)
    is_all = isclose(spend.notional_dollars, spend.dollars)
    return f"{dollars(spend.dollars)} " + ("notional" if is_all else f"({dollars(spend.notional_dollars)} notional)")


def rescues(found: Rescues) -> Iterator[str]:
    if found.rescues:
        used = f"{plural(found.steps, 'answer')}, {amount(found.tokens, 'tokens')}, {dollars(found.dollars)}"
        yield f"{plural(found.rescues, 'rescue')} in {plural(found.runs, 'run')} used {used}."
        yield f"Of those runs, {found.finished:,} went on to finish, and {found.stopped:,} had to be stopped."
    if found.would_begin:
        yield f"Under observe, {plural(found.would_begin, 'rescue')} would have begun."
    for end, runs in found.given_up.items():
        yield f"The stronger model was given up in {plural(runs, 'run')}: {RESCUE_ENDS[end]}."


def cost(spend: Totals) -> str:
    if not spend.unpriced_tokens:
        return money(spend)
    return f"{money(spend)} + {count(spend.unpriced_tokens)} unpriced tokens" if spend.dollars else "unpriced"


def saved(found: Run | Observed | ObservedKey) -> str:
    """The dollars that enforcing would have saved."""
    ends = found.sure_saving or Totals(), found.saving or Totals()
    if not any(each.unpriced_tokens for each in ends):
        return _range(found, money)
    return f"{_range(found, money)} + unpriced tokens" if any(each.dollars for each in ends) else "unpriced"


def tokens_saved(found: Run | Observed | ObservedKey) -> str:
    return _range(found, lambda spend: count(spend.tokens))


def _range(found: Run | Observed | ObservedKey, word: Callable[[Totals], str]) -> str:
    """It is one figure where both ends read the same."""
    least = found.sure_saving or Totals()
    low, high = word(least), word(found.saving or Totals())
    return high if low == high else f"{low} to {high}" if least.tokens else f"up to {high}"


def spent(spend: Totals) -> str:
    """Tokens and dollars, and how many of the tokens those dollars leave out."""
    tokens = amount(spend.tokens, "tokens")
    if spend.unpriced_tokens and not spend.dollars:
        return f"{tokens}, unpriced"
    unpriced = f" ({count(spend.unpriced_tokens)} unpriced)" if spend.unpriced_tokens else ""
    return f"{tokens}{unpriced}, {money(spend)}"


def name(run: Run) -> str:
    """A session's name is left out if it is only its id, or is random and there is something better."""
    if run.session_name == run.session or (run.name and _RANDOM_ID.fullmatch(run.session_name)):
        return run.name
    return " · ".join(filter(None, (run.name, run.session_name)))


def whose(run: Run) -> str:
    return f"user {clip(run.user, NAME_LENGTH)} · key {run.key}" if run.user else f"key {run.key}"


def _cause(run: Run) -> str:
    """A run that has spent nothing can be stopped by a budget that it shares, so that says whose it is."""
    if run.stop_scope in _SHARED_BUDGETS and run.reason in BUDGET_REASONS:
        return f"{_SHARED_BUDGETS[run.stop_scope]} {REASONS[run.reason].lower()}"
    return "By an operator" if run.reason is Reason.OPERATOR else REASONS[run.reason]


def is_out_of_budget(run: Run, now: datetime) -> bool:
    """Whether the budget that stopped it counts against a new run too, and has not been reset."""
    if run.stopped_at is None or run.stop_scope in (None, Scope.RUN):
        return False
    if run.stop_scope in (Scope.SESSION, Scope.COMMAND):
        return True
    return now.date() < period_of(run.stop_scope, run.stopped_at.timestamp())[1]


def is_live(run: Run, now: datetime) -> bool:
    """Whether more steps are to be expected. A stop that was only observed does not end them."""
    if run.status is Status.WOULD_STOP:
        return not (run.finished or run.followed_by) and (now - run.last_at).total_seconds() < ACTIVE_FOR
    return run.status in (Status.ACTIVE, Status.STALLED)


def why(run: Run) -> tuple[str, str]:
    """Why a run stands out in a list: a short label, and a sentence. Both are empty for a healthy run."""
    if run.stopped_at:
        since = {"resumed": run.resumed_at, "finished anyway": run.finished, f"marked {run.review}": run.review}
        return ", ".join([_cause(run), *(words for words, is_so in since.items() if is_so)]), run.finding
    if run.status is Status.STALLED:
        return "Overdue result", f"Waiting for {run.awaited_tool}"
    if run.failed_status:
        return "Provider error", f"Its latest request failed with HTTP {run.failed_status}."
    if run.asked_step is not None:
        return "Might be stopped", f"An opinion would have been asked after step {run.asked_step}."
    if run.rescue_end in RESCUE_ENDS:
        return "Rescue failed", f"The stronger model did not help: {RESCUE_ENDS[run.rescue_end]}."
    if run.rescued:
        label = "Rescued" if run.rescue_end else "Finished by the stronger model" if run.finished else "Rescue begun"
        return label, f"A stronger model took over. {run.finding}".strip()
    if run.reason:
        return f"{REASONS[run.reason]}, {'would be ' * (not run.enforced)}{run.state}", run.finding
    return ("Might end sooner", "A notice, or an earlier stop, might have ended it.") if run.saving else ("", "")


def verdict(run: Run) -> str:
    """The heading of a run's stop: where it came, and for what reason."""
    what = "Stopped" if run.enforced else "Would have been stopped"
    where = f"after step {run.stopped_step}" if run.stopped_step else "before its first step"
    if run.reason is Reason.OPERATOR:
        return f"{what} by an operator {where}"
    return f"{what} {where}: {_cause(run).lower()}"


def without_embeddings(run: Run) -> str:
    return "This was decided without embeddings." if run.degraded else ""


def afterwards(run: Run) -> str:
    """What a run did after its stop, or after an opinion would have been asked."""
    at = run.asked_step if run.stopped_step is None else run.stopped_step
    if at is None or run.steps <= at:
        return "The agent finished with its next answer." if at is not None and run.finished else ""
    return f"It went on for {plural(run.steps - at, 'more step')}{', and then finished' * run.finished}."


def last_line(run: Run, now: datetime) -> str:
    """The last line of a timeline. It is empty if the timeline already ends with the stop."""
    if run.finished:
        return "The agent finished by its own choice."
    if run.reason is Reason.OPERATOR and run.stopped_at and run.stopped_at >= run.last_at:
        return f"An operator stopped this run {ago(run.stopped_at, now)}."
    if run.status is Status.STOPPED and run.stopped_step == run.steps:
        return ""
    return f"The last request came {ago(run.last_at, now)}."


def notes(run: Run, session: Session | None, now: datetime) -> Iterator[Note]:
    """What has become of a run, and what applies to it now."""
    if session and session.held:
        yield Note("bad", "An operator stopped this session.", hold(session))
    if run.followed_by:
        cause = f"This run was resumed {ago(run.resumed_at, now)}." if run.resumed_at else "A new message followed."
        yield Note("info", cause, "The agent went on in run", run.followed_by)
    elif run.resumed_at:
        budget = f" {_BUDGET_STAYS}" * is_out_of_budget(run, now)
        text = f"If its agent goes on, it starts afresh.{budget}"
        yield Note("good", f"This session was resumed {ago(run.resumed_at, now)}.", text)
    elif run.resumable and is_out_of_budget(run, now):
        yield Note("info", "A resume resets no budget.", _BUDGET_STAYS)
    if session and session.resumed_at and session.resumed_at > run.last_at and not (session.held or run.resumed_at):
        yield Note("good", f"This session was resumed {ago(session.resumed_at, now)}.", "That did not change this run.")
    if session and session.enforced != run.enforced:
        then = "When this run was stopped" if run.status is Status.STOPPED else "Earlier"
        if session.enforced:
            yield Note("info", "This key is enforced now.", f"{then} it was only observed, so nothing was changed.")
        else:
            yield Note("info", "This key is only observed now.", f"{then} it was enforced.")
    yield from _trouble(run, now)
    if run.saving and run.saving.tokens:
        yield Note("info", "If enforced:", f"it would have saved {tokens_saved(run)} tokens ({saved(run)}).")


def session_label(session: Session) -> str:
    name = f'"{session.name}"' if session.name not in ("", session.id) else session.id
    return f"session {name} of key {session.key}"


def hold(session: Session) -> str:
    """What an operator's stop means for this session."""
    if session.enforced:
        return "Its requests do not reach the provider until it is resumed."
    return "Its key is only observed, so its requests still reach the provider."


def _trouble(run: Run, now: datetime) -> Iterator[Note]:
    if run.due_at and run.due_at <= now:
        cause = "The tool hangs, or the agent has ended. Only the MCP relay can interrupt a tool."
        yield Note("warn", "Stalled.", f"The result of {run.awaited_tool} was due {ago(run.due_at, now)}. {cause}")
    if run.stopped_at:
        return
    if run.state != "healthy" and run.enforced and not run.finished:
        yield Note("warn", f"{run.state.capitalize()}.", run.finding)
    if run.failed_status:
        yield Note("bad", "Provider error.", f"{why(run)[1]} {_ADVICE.get(run.failed_status, '')}".strip())
    if run.asked_step is not None:
        text = f"That could have led to a stop only if it had said STUCK. {afterwards(run)}".strip()
        yield Note("info", f"An opinion would have been asked after step {run.asked_step}.", text)


def problems(found: Problems, now: datetime) -> Iterator[Note]:
    yield from (_failing(each, now) for each in found.failing)
    yield from map(_spent_budget, found.spent[:MAX_NAMED])
    if rest := found.spent[MAX_NAMED:]:
        yield Note("warn", "More budgets are short.", f"They are those of {_some([each.owner for each in rest])}.")


def _failing(failing: FailingProvider, now: datetime) -> Note:
    requests = "request" if failing.requests == 1 else plural(failing.requests, "request")
    text = f"The last {requests} of {keys(failing.keys)} failed, the latest {ago(failing.last_at, now)}."
    return Note(
        "bad",
        f"Requests to the provider are failing with HTTP {failing.status}.",
        f"{text} {_ADVICE.get(failing.status, '')}".strip(),
        key=failing.keys[0] if len(failing.keys) == 1 else None,
    )


def _spent_budget(found: SpentBudget) -> Note:
    budget, is_daily = found.budget, found.budget.scope is Scope.DAY
    used = f"It has used {amount(budget.used, budget.measure)} of {amount(budget.limit, budget.measure)}"
    used += ", which leaves too little to go on." if budget.used < budget.limit and not budget.has_room else "."
    what = TOO_LITTLE if budget.has_room else "has run out"
    heading = f"The {'daily' if is_daily else 'monthly'} budget of {found.owner} {what}."
    text = f"{used} {effect(found.enforced, found.resets)}"
    return Note("bad" if found.enforced else "warn", heading, text, key=found.key or None)


def keys(names: Sequence[str]) -> str:
    return f"{'key' if len(names) == 1 else 'keys'} {_some(names)}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def shared_by(breaker: OpenBreaker) -> str:
    if breaker.server is not None:
        return f"MCP server {breaker.server}" + f", for {breaker.clients:,} clients" * (breaker.clients > 1)
    return f"session {breaker.session_name or breaker.session}" if breaker.session else "all runs"
