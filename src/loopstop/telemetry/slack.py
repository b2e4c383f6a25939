"""An alert as a message that Slack's incoming webhooks accept, with the same facts as fields for other receivers."""

from html import escape

from loopstop.analysis.wording import key_label, printable
from loopstop.guard.history.excerpts import clip
from loopstop.guard.records import Alert, AlertKind
from loopstop.telemetry.urls import ROOT

_MAX_TEXT_LENGTH = 580  # Slack takes 3,000 characters in a section, and escaping can turn one into five

# What happened, and what would have under `observe`.
_HEADLINES = {
    AlertKind.STOP: ("Loopstop stopped a run", "Loopstop would have stopped a run"),
    AlertKind.KEY_BUDGET: ("A key's budget is used up", "A key's budget is used up, but not enforced"),
    AlertKind.PLAN_WINDOW: ("A subscription is near its limit", "A subscription is near its limit"),
    AlertKind.BREAKER: ("A tool's breaker opened", "A tool's breaker would have opened"),
    AlertKind.STALLED: ("A run is stalled", "A run is stalled"),
}


def message_of(alert: Alert, dashboard_origin: str) -> dict[str, object]:
    key = key_label(alert.key, alert.key_name)
    headline = _HEADLINES[alert.kind][not alert.enforced]
    # A finding names tools, and the agent chooses those names. Escaped, they cannot mention anyone or
    # disguise a link; in a plain_text block, they are neither formatted nor linked.
    text = escape(clip(printable(f"{headline} (key {key}). {alert.finding}"), _MAX_TEXT_LENGTH), quote=False)
    blocks: list[object] = [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}]
    link = f"{dashboard_origin}{ROOT}/runs/{alert.run}" if alert.run and dashboard_origin else None
    if link:
        blocks.append({"type": "context", "elements": [{"type": "mrkdwn", "text": f"<{link}|See the run>"}]})
    return {
        "text": text,
        "mrkdwn": False,
        "unfurl_links": False,
        "blocks": blocks,
        "loopstop": {
            "kind": alert.kind,
            "reason": alert.reason,
            "enforced": alert.enforced,
            "key": key,
            "session": alert.session,
            "run": str(alert.run) if alert.run else None,
            "link": link,
        },
    }
