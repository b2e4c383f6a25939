"""Logs why a provider turned down a request that the proxy had changed."""

import structlog

from loopstop.dialects.base import Request
from loopstop.dialects.reasons import reason_in
from loopstop.engine.bill import MAX_NAME_LENGTH
from loopstop.engine.ports import Context
from loopstop.engine.relay.rounds import Round

log = structlog.get_logger()


def log_rejection(context: Context, request: Request, rescue_model: str | None, body: bytes, sent: Round) -> None:
    held = (f"{upstream.key} {upstream.query}" for upstream in context.config.upstreams.values())
    reason = reason_in(sent.error or b"", body, (*context.headers.values(), *held), is_whole=not request.previous)
    log.warning("rejected", model=rescue_model or request.model[:MAX_NAME_LENGTH], status=sent.status, reason=reason)
