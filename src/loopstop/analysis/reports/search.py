"""Finding runs by what an operator has at hand. Each search is an SQL condition on `runs`, with its arguments."""

import re
from collections.abc import Callable
from urllib.parse import unquote

from loopstop.analysis.reports.key_names import read_key_names
from loopstop.config import Config
from loopstop.store.accounts import folded
from loopstop.store.base import Store, among

Condition = tuple[str, tuple[object, ...]]

MAX_ID = 2**63 - 1
MAX_HASHES = 10_000  # the most keys that one search can match, since a statement takes only so many arguments
MAX_NAME = 1_000  # characters that are compared with names; a longer text can still have a run's id
MIN_HASH = 4  # characters: a shorter text, such as "cd", would be the start of some other key's hash

_RUN_NAME = "CASE folder WHEN '' THEN agent ELSE agent || ' in ' || folder END"  # see `wording.run_name`
# A day keeps only the last name that a key had on it, so the runs are asked.
_NAMES_USED = "SELECT DISTINCT key, key_name FROM runs"
# A run's id: alone, in the command that a stop names, or in a link. Punctuation is often copied along with it.
_RUN_ID = re.compile(r"(?:^\W*|\bloopstop\s+\w+\s+|\b(?:show|run)\s+|/runs/)([0-9]{19})(?![\w-])", re.IGNORECASE)
# The end of an id, as in "Run …123456", which is what the pages call a run that has no name.
_END_OF_ID = re.compile(r"(?:run\s*)?[….]*([0-9]{6,18})", re.IGNORECASE)
_SESSION_IN_LINK = re.compile(r"/loopstop/(?:runs\?(?:.*&)?session=|api/sessions/)([^&#/\s]+)")


def run_id_in(text: str) -> int | None:
    visible = "".join(each for each in text if each.isprintable() or each.isspace())  # see `frameworks.final_message`
    found = _RUN_ID.search(visible)
    return int(found[1]) if found and int(found[1]) <= MAX_ID else None


def session_id_in(text: str) -> str:
    found = _SESSION_IN_LINK.search(text)
    return unquote(found[1]) if found else text.lower()


def sessions_named(name: str, *, in_part: bool = False) -> Condition:
    """A condition on `sessions` that matches a name in any letter case.

    A session last used before format 3 has no folded name, so the usual ways to write the name are tried too.
    """
    name = name[:MAX_NAME]
    forms = dict.fromkeys((folded(name), name, name.lower(), name.upper(), name.title(), name.capitalize()))
    patterns = [f"%{_literal(form)}%" if in_part else _literal(form) for form in forms][: 1 if name.isascii() else None]
    return " OR ".join(["LOWER(COALESCE(folded, name)) LIKE LOWER(?) ESCAPE '!'"] * len(patterns)), tuple(patterns)


async def of_key(store: Store, config: Config | None, key: str, *, by_hash: bool = True) -> Condition:
    """The runs of the key that has this name, or once had it, or (`by_hash`) whose SHA-256 starts with this."""
    return await _of_keys(store, config, key if by_hash else "", lambda name: name == key)


async def matching(store: Store, config: Config | None, text: str) -> Condition:
    if (run := run_id_in(text)) is not None and await store.read("SELECT 1 FROM runs WHERE id = ?", run):
        return "id = ?", (run,)
    sought = folded(text)
    keys, of_keys = await _of_keys(store, config, text, lambda name: sought in folded(name))
    named, patterns = sessions_named(text, in_part=True)
    end, part = _END_OF_ID.fullmatch(text), f"%{_literal(text[:MAX_NAME])}%"
    by_id = f"id % {10 ** len(end[1])} = {int(end[1])}" if end else "1 = 0"
    return (
        f"""session = ? OR LOWER(model) LIKE LOWER(?) ESCAPE '!' OR {keys} OR {by_id}
        OR session IN (SELECT id FROM sessions WHERE {named}) OR LOWER({_RUN_NAME}) LIKE LOWER(?) ESCAPE '!'
        OR (end_user <> '' AND LOWER(COALESCE(folded_user, end_user)) LIKE ? ESCAPE '!')""",
        (session_id_in(text), part, *of_keys, *patterns, part, f"%{_literal(sought[:MAX_NAME])}%"),
    )


async def _of_keys(store: Store, config: Config | None, start: str, is_meant: Callable[[str], bool]) -> Condition:
    keys = await read_key_names(store, config)
    names = [*await store.read(_NAMES_USED), *((sha256, key.name) for sha256, key in keys.items())]
    is_hash = len(start) >= MIN_HASH
    meant = {sha256 for sha256, name in names if is_meant(name) or (is_hash and sha256.startswith(start.lower()))}
    latest = {keys[sha256].sha256 for sha256 in meant & keys.keys()}
    hashes = (*meant, *(sha256 for sha256, key in keys.items() if key.sha256 in latest and sha256 not in meant))
    return (f"key {among(hashes[:MAX_HASHES])}", hashes[:MAX_HASHES]) if hashes else ("1 = 0", ())


def _literal(text: str) -> str:
    return text.replace("!", "!!").replace("%", "!%").replace("_", "!_")
