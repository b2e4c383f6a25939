"""What enforcing might have saved on observed requests, or added to them, for each run and day."""

from msgspec.structs import replace

from loopstop.guard.outcome import Outcome
from loopstop.guard.plays import HARSH_PLAYS, OVERHEAD, Preview
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import Record
from loopstop.guard.verdicts import State
from loopstop.store.accounts import DAY, MEASURES, TOTALS, adding, totals
from loopstop.store.base import Transaction

PRIMARY_KEY = "run, key, day_number, plays, used_up"

_ADD = f"""INSERT INTO skipped ({PRIMARY_KEY}, {TOTALS}) VALUES ({", ".join("?" * (5 + len(MEASURES)))})
    ON CONFLICT ({PRIMARY_KEY}) DO UPDATE SET {adding("skipped")}"""
# Which agent began a sub-agent is not known, so it may be the root or any earlier one that is still at work.
_ENDED_PARENT = f"""SELECT 1 FROM runs WHERE tree = ? AND id < ? AND (id = tree OR finished = 0) AND enforced = 0
    AND (stopped_at IS NOT NULL OR asked_step IS NOT NULL OR state <> {State.HEALTHY:d}) LIMIT 1"""


async def save(tx: Transaction, outcome: Outcome) -> None:
    """For an observed turn, once its run has been written."""
    record, preview = outcome.record, outcome.link.state.preview
    if Opinion.NOT_ASKED in (record.opinion, record.checkpoint and record.checkpoint.opinion):
        sql = "UPDATE runs SET asked_step = ? WHERE id = ? AND asked_step IS NULL AND stopped_at IS NULL"
        await tx.fetch(sql, record.step, record.run)
    if record.is_subagent and not (preview and preview.skipped) and await _may_not_have_begun(tx, outcome):
        preview = replace(preview or Preview(), skipped=HARSH_PLAYS)
    if not preview:
        return
    await add(tx, record.run, preview, record)
    if preview.overhead.tokens and record.spend.tokens:
        run = record.run if preview.skipped else 0
        await _add_part(tx, run, OVERHEAD, record, -preview.overhead.tokens, -preview.overhead.money)


async def add(tx: Transaction, run: int, preview: Preview, record: Record) -> None:
    spend, day = record.spend, int(record.at // DAY)
    if preview.skipped:
        await tx.fetch(_ADD, run, record.key, day, int(preview.skipped), str(preview.used_up or ""), *totals(record))
    elif tokens := min(preview.surplus, spend.tokens):  # an earlier run's doing, so it is no saving on this one
        await _add_part(tx, 0, HARSH_PLAYS, record, tokens, spend.money * tokens // spend.tokens)


async def _add_part(tx: Transaction, run: int, plays: int, record: Record, tokens: int, money: int) -> None:
    """Tokens and money that are no whole request. They are unpriced or notional if the record's are."""
    measures = 0, 0, tokens, money, 0.0, tokens if record.unpriced_tokens else 0, money if record.notional else 0
    await tx.fetch(_ADD, run, record.key, int(record.at // DAY), plays, "", *measures)


async def _may_not_have_begun(tx: Transaction, outcome: Outcome) -> bool:
    """For a sub-agent. Its first turn decides, and the others go by that."""
    run = outcome.record.run
    if run == outcome.record.turn:
        return bool(await tx.fetch(_ENDED_PARENT, outcome.tree.root, run))
    return bool(await tx.fetch("SELECT 1 FROM skipped WHERE run = ? LIMIT 1", run))
