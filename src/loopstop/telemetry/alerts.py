"""An alert as words for a person, as fields for a program, and as a message for Slack that has both."""

from html import escape

from loopstop.analysis.wording import key_label, printable, run_name
from loopstop.config.urls import ROOT
from loopstop.guard.history.excerpts import clip
from loopstop.guard.records import Alert, AlertKind

_MAX_TEXT_LENGTH = 580  # Slack takes 3,000 characters in a section, and escaping can turn one into five

# What happened, and what would have under `observe`.
_HEADLINES = {
    AlertKind.STOP: ("Loopstop stopped a run", "Loopstop would have stopped a run"),
    AlertKind.BUDGET_WARNING: ("A budget is nearly spent", "A budget is nearly spent, but not enforced"),
    AlertKind.KEY_BUDGET: ("A key's budget is used up", "A key's budget is used up, but not enforced"),
    AlertKind.USER_BUDGET: ("An end user's budget is used up", "An end user's budget is used up, but not enforced"),
    AlertKind.TEAM_BUDGET: ("A team's budget is used up", "A team's budget is used up, but not enforced"),
    AlertKind.PLAN_WINDOW: ("A subscription is near its limit", "A subscription is near its limit"),
    AlertKind.BREAKER: ("A tool's breaker opened", "A tool's breaker would have opened"),
    AlertKind.STALLED: ("A run is stalled", "A run is stalled"),
}


def headline_of(alert: Alert) -> str:
    return _HEADLINES[alert.kind][not alert.enforced]


def details_of(alert: Alert) -> str:
    name = "" if alert.user else run_name(alert.agent, alert.folder)
    return _one_line(f"{name or _key_of(alert)}: {alert.finding}")


def fields_of(alert: Alert, dashboard_origin: str) -> dict[str, object]:
    return {
        "kind": alert.kind,
        "reason": alert.reason,
        "enforced": alert.enforced,
        "name": run_name(alert.agent, alert.folder),
        "key": key_label(alert.key, alert.key_name),
        "user": alert.user or None,
        "session": alert.session,
        "run": str(alert.run) if alert.run else None,
        "link": f"{dashboard_origin}{ROOT}/runs/{alert.run}" if alert.run and dashboard_origin else None,
    }


def message_of(alert: Alert, dashboard_origin: str) -> dict[str, object]:
    """What Slack's incoming webhooks accept."""
    fields = fields_of(alert, dashboard_origin)
    whose = f"{fields['name']}, {_key_of(alert)}" if fields["name"] else _key_of(alert)
    # The agent chooses the names of its tools and its folder. Escaped, they cannot mention anyone or
    # disguise a link; in a plain_text block, they are neither formatted nor linked.
    text = escape(_one_line(f"{headline_of(alert)} ({whose}). {alert.finding}"), quote=False)
    blocks: list[object] = [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}]
    if link := fields["link"]:
        blocks.append({"type": "context", "elements": [{"type": "mrkdwn", "text": f"<{link}|See the run>"}]})
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "blocks": blocks, "loopstop": fields}


def _key_of(alert: Alert) -> str:
    key = f"key {key_label(alert.key, alert.key_name)}"
    return f"user {alert.user}, {key}" if alert.user else key


def _one_line(text: str) -> str:
    return clip(printable(text), _MAX_TEXT_LENGTH)
