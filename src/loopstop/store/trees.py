"""A run together with its sub-agents: what they have spent, and their checkpoints."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import astuple

from loopstop.guard.outcome import Outcome
from loopstop.guard.progress.assessments import decode_assessments
from loopstop.guard.spending.checkpoints import RECENT_STEPS, Passed, Tree
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.guard.subagents import Member
from loopstop.guard.verdicts import Reason
from loopstop.store.accounts import COLUMNS
from loopstop.store.base import Transaction
from loopstop.store.links import MAX_CANDIDATES, decode_passed, decode_turn_state

MAX_MEMBERS = 256  # runs that a checkpoint looks at

# A request for a title or the like makes a run too, but no call, and so it begins no sub-agent.
_LATEST_ROOT = f"""SELECT MAX(COALESCE(tree, id)) FROM (
    SELECT id, tree, tool_calls FROM runs WHERE session BETWEEN ? AND ? ORDER BY session DESC, id DESC
    LIMIT {MAX_CANDIDATES}) latest WHERE tree IS NOT NULL OR tool_calls > 0"""
_BEGIN = f"""INSERT INTO trees (root, last_at, passed, {COLUMNS})
    SELECT id, last_at, passed, {COLUMNS} FROM runs WHERE id = ? ON CONFLICT (root) DO NOTHING"""
# Time counts only from the tree's last request on.
_ADD = """UPDATE trees SET subagents = subagents + ?, rounds = rounds + ?, tool_calls = tool_calls + ?,
    tokens = tokens + ?, money = money + ?, seconds = seconds + CASE WHEN last_at > ? THEN ? - last_at ELSE ? END,
    last_at = ? WHERE root = ?"""


def _encoded(passed: Passed) -> str:
    return msgspec.json.encode(passed, order="sorted").decode() if passed else ""


async def find(tx: Transaction, root: int, sessions: Sequence[str], run: int) -> Tree:
    """See `commands.FindTree`. A sub-agent whose parent is unknown begins a tree with its own `run`."""
    for session in sessions:
        root = root or (await tx.fetch(_LATEST_ROOT, session, session))[0][0]
    root = root or run
    rows = await tx.fetch(f"SELECT passed, subagents, reason, finding, {COLUMNS} FROM trees WHERE root = ?", root)
    if not rows:
        return Tree(root, NOTHING, {})
    passed, subagents, reason, finding, *spend = rows[0]
    return Tree(root, Spend(*spend), decode_passed(passed), subagents, Reason(reason), finding)


async def claim_checkpoint(tx: Transaction, tree: Tree, passed: Passed) -> list[Member] | None:
    """See `commands.ClaimCheckpoint`. The members come without their text."""
    sql = "UPDATE trees SET passed = ? WHERE root = ? AND passed = ?"
    if not await tx.change(sql, _encoded(passed), tree.root, _encoded(tree.passed)):
        return None
    latest = await tx.fetch(f"SELECT id FROM runs WHERE tree = ? ORDER BY id DESC LIMIT {MAX_MEMBERS}", tree.root)
    return [await _member(tx, run) for run in dict.fromkeys([*(row[0] for row in latest), tree.root])]


async def _member(tx: Transaction, run: int) -> Member:
    task_words, is_subagent = b"", False
    # A run has the id of its first turn, whose first assessment is that of its task.
    for readings, state in await tx.fetch("SELECT readings, trail FROM turns WHERE id = ?", run):
        task_words = b"".join(each.names for each in decode_assessments(readings)[:1])
        is_subagent = bool(decode_turn_state(state).agent)
    sql = f"SELECT id, readings FROM turns WHERE run = ? ORDER BY id + 0 DESC LIMIT {RECENT_STEPS}"
    turns = reversed(await tx.fetch(sql, run))
    steps = [(turn, each) for turn, readings in turns for each in decode_assessments(readings) if each.is_step]
    return Member(run, is_subagent, task_words, steps)


async def save(tx: Transaction, outcome: Outcome) -> None:
    """Call it once the turn's run has been written."""
    before, run, tree, record = outcome.run, outcome.link.run, outcome.tree, outcome.record
    if (run.tree, run.passed) != (before.tree, before.passed) or before.forked_from:
        sql = "UPDATE runs SET tree = COALESCE(?, tree), passed = ? WHERE id = ?"
        await tx.fetch(sql, run.tree or None, _encoded(run.passed), run.id)
    if not tree.root:
        return
    spend = record.spend
    if not before.tree and await tx.change(_BEGIN, tree.root):
        await tx.fetch("UPDATE runs SET tree = id WHERE id = ?", tree.root)
        spend = NOTHING if tree.root == run.id else spend  # the tree has just taken over its root's spend
    *counts, seconds = astuple(spend)
    times = run.last_at - seconds, run.last_at, seconds, run.last_at
    await tx.fetch(_ADD, int(outcome.is_new_subagent), *counts, *times, tree.root)
    if record.checkpoint and not record.checkpoint.is_passed:
        sql = "UPDATE trees SET reason = ?, finding = ? WHERE root = ?"
        await tx.fetch(sql, tree.reason.value, tree.finding, tree.root)
