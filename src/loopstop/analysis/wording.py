"""Figures and names as an operator reads them, in the dashboard, the report, the log and the webhook."""

from datetime import datetime

from loopstop.guard.verdicts import Reason

REASONS = {
    Reason.NONE: "",
    Reason.LOOP: "Loop",
    Reason.USELESS: "Results judged useless",
    Reason.DRIFT: "Drift from the task",
    Reason.BABBLE: "Babble",
    Reason.ATTEMPTS: "Failed attempts",
    Reason.FAILURES: "Failures in a row",
    Reason.TIMEOUT: "Tool timeout",
    Reason.BREAKER: "Open breaker",
    Reason.ROUNDS: "Round budget",
    Reason.TOOL_CALLS: "Tool call budget",
    Reason.TOKENS: "Token budget",
    Reason.DOLLARS: "Dollar budget",
    Reason.TIME: "Time budget",
    Reason.PLAN_RESERVE: "Plan reserve",
    Reason.SUBAGENTS: "Sub-agents",
    Reason.OPERATOR: "Operator",
}


def key_label(sha256: str, name: str) -> str:
    return name or sha256[:12]


def run_name(agent: str, folder: str) -> str:
    """Such as "Codex in shop". Empty for an agent that we do not know."""
    return f"{agent} in {printable(folder)}" if folder else agent


def printable(text: str) -> str:
    """Escapes untrusted text, so that it cannot move a terminal's cursor or start a line of its own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int) -> str:
    """Writes a number in full below 10,000, and from there with three digits: 12.3k, 4.56M."""
    if number < 0:
        return f"-{count(-number)}"
    if number < 10_000:
        return f"{number:,}"
    rounded = float(f"{number:.3g}")
    unit, suffix = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if rounded >= pair[0])
    return f"{rounded / unit:g}{suffix}"


def dollars(amount: float) -> str:
    if amount < 0:
        return f"-{dollars(max(-amount, 0.0001))}"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}".removesuffix("00") if 0 < amount < 0.1 else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g} s"
    for limit, unit, name in ((90, 1, "s"), (5400, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds / 86_400:.0f} days"


def ago(moment: datetime, now: datetime) -> str:
    seconds = (now - moment).total_seconds()
    if seconds < 0:
        return f"in {duration(round(-seconds) or 1)}"
    return "just now" if seconds < 10 else f"{duration(seconds)} ago"


def amount(number: float, measure: str) -> str:
    """An amount of something that a budget can limit, with its unit."""
    if measure == "dollars":
        return dollars(number)
    if measure == "seconds":
        return duration(number)
    return f"{count(int(number))} {measure.replace('_', ' ')}"
