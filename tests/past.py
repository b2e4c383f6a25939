"""Writes made-up runs straight into a store, at any time in the past, for what reads or prunes them."""

import hashlib
import itertools
import json
import time

from loopstop.guard.lineage.stored import TurnState
from loopstop.guard.plays import AFTER_STOP, HARSH_PLAYS
from loopstop.guard.progress.assessments import (
    CallAssessment,
    Progress,
    StepAssessment,
    StepKind,
    Trace,
    encode_assessments,
)
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import State
from loopstop.store.accounts import MEASURES, day_of
from loopstop.store.base import first_id_at
from loopstop.store.links import encode_turn_state
from loopstop.store.spend_days import PRIMARY_KEY

DAY = 86_400
TOKENS = 1_000  # of each turn
MONEY = DOLLAR // 100  # of each turn
FINDING = "The last 3 steps brought nothing new."
NOTICE = f"[Loopstop notice] {FINDING} Try another way."

_serial = itertools.count()
_PROGRESS = {"p": Progress.PROGRESS, "s": Progress.STALE, "w": Progress.WAITING}


def sha256(key):
    return hashlib.sha256(key.encode()).hexdigest()


async def insert(tx, table, *rows, conflict=""):
    for start in range(0, len(rows), 500):
        some = rows[start : start + 500]
        slots = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(some))
        values = [value for row in some for value in row.values()]
        await tx.fetch(f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES {slots} {conflict}", *values)


async def add_spend(store, day, dollars, *, notional=0, estimated=0, **others):
    """One request of that day, with no run."""
    money = {"money": dollars, "notional": notional, "estimated": estimated}
    figures = {name: round(amount * DOLLAR) for name, amount in money.items()}
    await store.write(lambda tx: charge(tx, day, **others, rounds=1, tokens=TOKENS, **figures))


async def charge(tx, day, key="ci", user="", model="gpt-4o", team="", **figures):
    """With no `model` it writes only what a store of format 2 has."""
    owner, of_key = {"key": sha256(key), "day": day}, {name: figures[name] for name in MEASURES if name in figures}
    await _add(tx, "key_days", "key, day", owner | {"key_name": key}, of_key)
    if model is None:
        return
    figures = dict.fromkeys(("estimated", *MEASURES), 0) | figures
    for name in {"", user}:
        names = owner | {"end_user": name, "model": model, "team": team}
        await _add(tx, "spend_days", PRIMARY_KEY, names, figures | {"requests": figures["rounds"]})


async def _add(tx, table, unique, owner, spend):
    sets = [f"{column} = {table}.{column} + excluded.{column}" for column in spend]
    sets += ["last_at = excluded.last_at"] * (table == "sessions")
    await insert(tx, table, owner | spend, conflict=f"ON CONFLICT ({unique}) DO UPDATE SET {', '.join(sets)}")


async def add_run(store, *arguments, **options):
    return await store.write(lambda tx: write_run(tx, *arguments, **options))


async def write_run(
    tx,
    steps="pp",
    *,
    ago=3600,
    key="ci",
    session=None,
    name="",
    tool="search",
    stop=None,
    excerpt=None,
    is_format_2=False,
    **columns,
):
    """`steps` has a letter for each: progress, stale or waiting. `stop` is a reason. Returns the run's id."""
    at = time.time() - ago
    run = first_id_at(at) + next(_serial) % 2048
    session = session or f"{run:x}"
    enforced = bool(columns.get("enforced", 1))
    turns = [_turn(run, at, number, steps, tool, excerpt, enforced) for number in range(len(steps) + 1)]
    spend = {"rounds": len(turns), "tool_calls": len(steps), "tokens": TOKENS * len(turns), "money": MONEY * len(turns)}
    row = {"id": run, "session": session, "key": sha256(key), "key_name": key, "dialect": "chat", "model": "gpt-4o"}
    row |= {"enforced": 1, "started_at": at, "last_at": at, "steps": len(steps), **spend}
    if stop:
        verdict = {"state": int(State.STOPPED), "reason": stop, "finding": FINDING}
        row |= verdict | {"stopped_at": at, "stopped_step": len(steps)}
        turns[columns.get("stopped_step", -1)] |= verdict | {"action": "stop"}
    if (step := (row | columns).get("stopped_step", columns.get("asked_step"))) is not None and not enforced:
        later = {name: amount // len(turns) * (len(steps) - step) for name, amount in spend.items()}
        later |= {"run": run, "key": sha256(key), "day_number": int(at // DAY), "used_up": ""}
        plays = {"plays": int(AFTER_STOP if stop else HARSH_PLAYS), "seconds": 0.0, "unpriced": 0, "notional": 0}
        await insert(tx, "skipped", later | plays)
    await insert(tx, "runs", row | columns)
    await insert(tx, "turns", *turns)
    await insert(tx, "handles", {"handle": run, "turn": turns[-1]["id"]})
    plan = {"run": run, "semantic_hash": 1, "step": 1, "status": "progress", "tool": tool, "result_similarity": 0.0}
    await insert(tx, "plan_trace", plan)
    owner = {"id": session, "key": sha256(key), "name": name, "last_at": at, "stops": int(bool(stop))}
    await _add(tx, "sessions", "id", owner, spend)
    model = None if is_format_2 else (row | columns)["model"]
    await charge(tx, day_of(at), key, columns.get("end_user", ""), model, **spend)
    return run


def _turn(run, at, number, steps, tool, excerpt, enforced):
    assessment = StepAssessment(0, Progress.TASK)
    if number:
        progress = _PROGRESS[steps[number - 1]]
        stale = progress is Progress.STALE
        why = "the same call gave the same result" if stale else "its result was new"
        repeats = steps.rfind("p", 0, number) + 1 if stale else 0
        calls = (CallAssessment(tool, number, number, 1),)
        kind = StepKind.REPEAT if stale else StepKind.CONTENT
        found = {"kind": kind, "traces": (Trace(kind),), "pieces": bytes(0 if stale else 120)}
        assessment = StepAssessment(number, progress, why, repeats or None, calls=calls, **found)
    advised = steps[:number].endswith("psss")
    text = {"thought": excerpt, "calls": [f"{tool} {excerpt}"], "results": [excerpt]}
    return {
        "id": run + 2048 * number,
        "run": run,
        "at": at,
        **dict.fromkeys(("thread", "prefix", "mark", "opening", "preceding"), hash((run, number))),
        "position": number,
        "trail": encode_turn_state(TurnState(enforced=enforced, prompt=TOKENS)),
        "readings": encode_assessments((assessment,)),
        "excerpts": json.dumps({number: text}) if excerpt else None,
        "step": number,
        "state": int(advised),
        "action": "notice" if advised else "pass",
        "reason": "loop" if advised else "",
        "finding": FINDING if advised else "",
        "notices": json.dumps([{"text": NOTICE}]) if advised else None,
        "refusals": 0,
        "failure": "",
        "status": 200,
        "estimated": 0,
        "rounds": 1,
        "tokens": TOKENS,
        "money": MONEY,
    }
