"""The record of a decision. Logs, metrics, the store and the webhook all consume it."""

from enum import StrEnum

from msgspec import Struct

from loopstop.guard.history.steps import Judgment
from loopstop.guard.policy import Scope
from loopstop.guard.progress.assessments import ConfirmedBy, Declaration, Opinion
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.spending.checkpoints import Checkpoint
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import Reason, State


class Action(StrEnum):
    PASS = "pass"
    NOTICE = "notice"
    REFUSAL = "refusal"
    RESCUE = "rescue"  # the stronger model answered
    FINISH = "finish"  # the model wrote the closing answer
    STOP = "stop"  # the proxy did, or sent an error


ENDINGS = frozenset({Action.FINISH, Action.STOP})


class Shown(Struct, frozen=True):
    """What the client is told has been done, and why."""

    action: Action
    reason: Reason
    session: str  # its name
    run: int


class Failure(StrEnum):
    """What went wrong in a turn, if anything did."""

    NONE = ""
    TOOL_FAILURE = "tool_failure"
    TOOL_OUTAGE = "tool_outage"
    UPSTREAM_STATUS = "upstream_status"
    UPSTREAM_UNREACHABLE = "upstream_unreachable"
    UPSTREAM_BROKE_OFF = "upstream_broke_off"
    CLIENT_LEFT = "client_left"
    GUARD_ERROR = "guard_error"


class RescueRecord(Struct, frozen=True, omit_defaults=True):
    """What a turn had to do with a rescue."""

    model: str
    has_begun: bool = False
    end: RescueEnd = RescueEnd.NONE
    # That model's part of the turn's spend.
    steps: int = 0
    tokens: int = 0
    money: int = 0


class RunLabel(Struct, frozen=True):
    """How a request's run is shown. No decision rests on it."""

    agent: str = ""  # such as "Codex"
    folder: str = ""  # the last part of its working folder: only with `folders`, and only in a run's first turn
    is_side: bool = False  # a run that has only such requests is not listed or counted, though its spend is


class Gap(StrEnum):
    """What we could not do for a request that passed. Each value is an event of the log, and a column of `key_days`."""

    UNMETERED = "unmetered"  # it may have cost money that no budget counts
    UNGUARDED = "unguarded"  # a conversation that was charged, but not watched for loops


class Record(Struct, frozen=True, kw_only=True):
    """One turn. It holds no key and no text of the conversation, apart from `label.folder`."""

    turn: int
    run: int  # 0 for a metered request that is no conversation, such as embeddings
    session: str
    key: str  # the key's SHA-256
    key_name: str  # its name in the configuration or the store, or ""
    user: str = ""  # the end user that the request names
    teams: tuple[str, ...] = ()  # the key's
    dialect: str
    model: str
    at: float  # when the request arrived, in seconds since the epoch
    side: bool = False  # a request for a summary, a title or the like
    label: RunLabel = RunLabel()
    is_subagent: bool = False  # the client says so
    heard_of: tuple[int, ...] = ()  # the stopped runs whose last answer came back to this one, as a sub-agent's does
    notional: bool = False  # a subscription pays, so its money is only what the tokens would have cost
    paid_money: int = 0  # of `spend`, what went on a key that the proxy holds, which is never notional
    step: int = 0  # how many steps the run had behind it
    state: State = State.HEALTHY
    action: Action = Action.PASS
    enforced: bool = True  # False under `observe`: the action is what would have been done
    reason: Reason = Reason.NONE
    finding: str = ""
    scope: Scope | None = None  # of the budget that the reason is about
    notices: tuple[str, ...] = ()  # those that this turn added
    refusals: int = 0
    folded_steps: int = 0  # that this turn left out
    opinion: Opinion = Opinion.NONE  # what came of a suspicion in this turn
    declarations: tuple[Declaration, ...] = ()  # what came of offers in this turn, in order
    confirmed_by: ConfirmedBy = ConfirmedBy.NONE
    checkpoint: Checkpoint | None = None
    rescue: RescueRecord | None = None
    was_rescued: bool = False  # its run has had a rescue
    loop_count: int = 0  # stale steps running
    failure: Failure = Failure.NONE
    judgment: Judgment = Judgment.NONE  # what the agent said of its latest result...
    finished: bool = False  # ...and, apart from that, whether it went on to finish
    spend: Spend = Spend()
    run_spend: Spend = Spend()  # the whole run so far, this turn included
    estimated: bool = False
    unpriced_tokens: int = 0  # of `spend`, those whose cost is not known
    gap: Gap | None = None
    status: int = 200
    degraded: bool = False  # decided without embeddings
    added_seconds: float = 0.0  # from the request's last byte until it was sent on

    @property
    def notional_money(self) -> int:
        return max(self.spend.money - self.paid_money, 0) if self.notional else 0


class AlertKind(StrEnum):
    STOP = "stop"
    BUDGET_WARNING = "budget_warning"
    KEY_BUDGET = "key_budget"
    USER_BUDGET = "user_budget"
    TEAM_BUDGET = "team_budget"
    PLAN_WINDOW = "plan_window"
    BREAKER = "breaker"
    STALLED = "stalled"


class Alert(Struct, frozen=True, kw_only=True):
    """Something that an operator should hear of, once."""

    kind: AlertKind
    finding: str
    key: str
    key_name: str
    session: str
    run: int
    user: str = ""
    agent: str = ""  # this and `folder`: see `RunLabel`
    folder: str = ""
    reason: Reason = Reason.NONE
    enforced: bool = True

    @classmethod
    def about(cls, record: Record, kind: AlertKind) -> "Alert":
        return cls(
            kind=kind,
            finding=record.finding,
            key=record.key,
            key_name=record.key_name,
            session=record.session,
            run=record.run,
            user=record.user,
            reason=record.reason,
            enforced=record.enforced,
        )
