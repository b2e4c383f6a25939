"""What the log says of a decision, a gap and an alert."""

import logging

import structlog

from loopstop.analysis.wording import key_label, run_name
from loopstop.guard.history.steps import Judgment
from loopstop.guard.records import Alert, Record
from loopstop.guard.spending.checkpoints import Checkpoint
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import State
from loopstop.telemetry.log import output

log = structlog.get_logger()

_LOWER_NAMES = {member: member.name.lower() for member in (*State, *Judgment)}


def log_decision(record: Record) -> None:
    """One for each request, so it goes straight to the output: structlog would copy its fields three times."""
    if output.level <= logging.INFO:
        output.write(str(output.render(None, "info", {"event": "decision", **decision_fields(record)})))


def decision_fields(record: Record) -> dict[str, object]:
    """A turn's span has them too."""
    spend, run_spend = record.spend, record.run_spend
    return {
        "action": str(record.action),
        "state": _LOWER_NAMES[record.state],
        "reason": str(record.reason),
        "enforced": record.enforced,
        "run": str(record.run),
        "step": record.step,
        "loop_count": record.loop_count,
        "refusals": record.refusals,
        **({"folded_steps": record.folded_steps} if record.folded_steps else {}),
        "opinion": str(record.opinion),
        "confirmed_by": str(record.confirmed_by),
        **({"declaration": " ".join(record.declarations)} if record.declarations else {}),
        **(_checkpoint_fields(record.checkpoint) if record.checkpoint else {}),
        **_rescue_fields(record),
        "failure": str(record.failure),
        "judgment": _LOWER_NAMES[record.judgment],
        "finished": record.finished,
        "status": record.status,
        "tokens": spend.tokens,
        "dollars": spend.money / DOLLAR,
        "notional": record.notional,
        **({"paid_dollars": record.paid_money / DOLLAR} if record.notional and record.paid_money else {}),
        "estimated": record.estimated,
        "run_tokens": run_spend.tokens,
        "run_dollars": run_spend.money / DOLLAR,
        "elapsed": round(run_spend.seconds * 1000) / 1000,  # `round` with digits goes by way of text
        "added_ms": round(record.added_seconds * 10**6) / 1000,
        "degraded": record.degraded,
        "key": key_label(record.key, record.key_name),
        **({"user": record.user} if record.user else {}),
        "model": record.model,
        "dialect": record.dialect,
        "session": record.session,
        "turn": str(record.turn),
        "finding": record.finding,
    }


def _checkpoint_fields(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "checkpoint": checkpoint.reached,
        "checkpoint_passed": checkpoint.is_passed,
        "checkpoint_opinion": str(checkpoint.opinion),
    }


def _rescue_fields(record: Record) -> dict[str, object]:
    if not (rescue := record.rescue):
        return {}
    return {"rescue_model": rescue.model, "rescue_dollars": rescue.money / DOLLAR, "rescue_end": rescue.end.value}


def log_gap(record: Record, method: str, path: str) -> None:
    """A request has passed unmetered or unguarded. `path` has no query, which could hold a key."""
    key = key_label(record.key, record.key_name)
    log.warning(str(record.gap), method=method, path=path, key=key, model=record.model, turn=str(record.turn))


def log_alert(alert: Alert) -> None:
    log.warning(
        "alert",
        kind=alert.kind.value,
        reason=alert.reason.value,
        enforced=alert.enforced,
        run=str(alert.run),
        name=run_name(alert.agent, alert.folder),
        key=key_label(alert.key, alert.key_name),
        user=alert.user,
        session=alert.session,
        finding=alert.finding,
    )
