"""The setting that would have let a run pass, for a stop that is marked wrong.

`limits` raises the budgets that it met, and `exemptions` allows the repetition that it was stopped for.
`likeness` names the calls that repeated.
"""

from itertools import groupby

from msgspec import Struct

from loopstop.analysis.reports.key_names import KeyStatus, NamedKey, read_key
from loopstop.analysis.reports.remedies.exemptions import exemptions, turned_off
from loopstop.analysis.reports.remedies.limits import OWNERS, UNKNOWN_USER, Settings, higher_limits
from loopstop.analysis.reports.runs import Run, select_runs
from loopstop.config import Config
from loopstop.config.tables import dotted
from loopstop.guard.policy import Scope
from loopstop.guard.tool_patterns import split_pattern
from loopstop.guard.verdicts import BUDGET_REASONS, Reason
from loopstop.store.base import Store
from loopstop.store.controls import Mark

_PASTE = "Paste it into the configuration. If the file already has one of these tables, set the values in that table."
_CUT_SHORT = "The run did not finish, so its real needs are not known. These limits are generous."
_ANY_KEY = "An end user's exception holds for that name under every key."
_NO_USER = f"The end user's name is no longer stored. Write it in place of {UNKNOWN_USER}."
_SMALLER_RESERVE = "Runs may then use all of the plan. A smaller share would only stop them later."
_OTHER_CHECKPOINTS = "A run may then begin any number of sub-agents. Its other checkpoints still count them."
_FINGERPRINTS = "Each # is a fingerprint, so that it covers only calls like those that were stopped."
_WHOLE_TOOL = 'It covers every call of that tool, though budgets still apply. For only some, write "{}(PATTERN)".'
_SIGNALS_OFF = "This stop was not about any one call, so that check is turned off for all of them."
_NO_CALLS = "The store does not show which calls were stopped. Fill in the tool, and a pattern for its argument."


class Remedy(Struct, frozen=True):
    setting: str  # TOML, or the options of `loopstop run` if its limit was the one met
    note: str


async def read_remedy(store: Store, config: Config | None, now: float, run: Run) -> Remedy | None:
    """None unless the run's stop is marked wrong."""
    if run.review is not Mark.WRONG or run.reason is Reason.OPERATOR:
        return None
    run = await _stop_before_lock(store, config, now, run)
    key = await read_key(store, config, run.key_sha256)
    if run.reason is Reason.PLAN_RESERVE:
        return Remedy(_toml({("plan_reserve",): '"none"'}, key), f"{_PASTE} {_SMALLER_RESERVE}")
    if run.reason is Reason.SUBAGENTS:
        return Remedy(_toml(turned_off({"subagents"}, key.policy), key), f"{_PASTE} {_OTHER_CHECKPOINTS}")
    settings = await higher_limits(store, config, key, run)
    if run.reason not in BUDGET_REASONS:
        settings |= await exemptions(store, key.policy, run)
    notes = [_CUT_SHORT] if run.reason in BUDGET_REASONS and not run.finished else []
    if run.stop_scope is Scope.COMMAND:
        options = (f"--{name.replace('_', '-')} {value}" for (_, name), value in settings.items())
        command = " ".join(["loopstop run", *options]).replace('"', "")
        return Remedy(command, " ".join(["The limit that stopped it was an option of `loopstop run`.", *notes]))
    if not settings:
        return Remedy(_toml({("tools", "TOOL(PATTERN)", "polling"): "true"}, key), _NO_CALLS)
    entries = [split_pattern(path[1]) for path in sorted(settings) if path[0] == "tools"]
    notes += [_FINGERPRINTS] * any(entry.fingerprints for entry in entries)
    notes += [_WHOLE_TOOL.format(entry.name) for entry in entries if entry.is_whole_tool][:1]
    notes += [_ANY_KEY if run.user else _NO_USER] * any(path[0] == "users" for path in settings)
    notes += [_SIGNALS_OFF] * (("signals_off",) in settings)
    return Remedy(_toml(settings, key), " ".join([_PASTE, *notes]))


async def _stop_before_lock(store: Store, config: Config | None, now: float, run: Run) -> Run:
    """A run that the lock turned away did nothing itself, so the stop before it is the one to prevent."""
    if run.spend.rounds or run.steps or run.stop_scope:
        return run
    before = """WHERE session = ? AND id < ? AND reason = ? AND stopped_at IS NOT NULL AND rounds > 0
        ORDER BY id DESC LIMIT 1"""
    return next(iter(await select_runs(store, config, now, before, run.session, int(run.id), run.reason.value)), run)


def _toml(settings: Settings, key: NamedKey) -> str:
    """A policy's settings go in the key's own policy if the key has a name, and otherwise in the global one."""
    has_entry = key.status in (KeyStatus.ISSUED, KeyStatus.REVOKED, KeyStatus.CONFIGURED)
    policy = ("keys", key.name, "policy") if has_entry else ("policy",)
    placed = {path if path[0] in OWNERS else (*policy, *path): value for path, value in settings.items()}
    tables = groupby(sorted(placed, key=lambda path: path[:-1]), key=lambda path: path[:-1])
    return "\n\n".join(
        "\n".join([f"[{dotted(table)}]", *(f"{path[-1]} = {placed[path]}" for path in paths)])
        for table, paths in tables
    )
