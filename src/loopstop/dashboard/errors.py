"""Errors, as a page for a browser and as JSON for the API."""

from http import HTTPStatus
from typing import Any

import structlog
from litestar import MediaType, Response
from litestar.exceptions import HTTPException, ValidationException

from loopstop.config import ConfigError
from loopstop.config.urls import API, ROOT
from loopstop.dashboard.access import HEADERS
from loopstop.dashboard.render import AnyRequest, here, render
from loopstop.store.base import StoreError


def error_response(request: AnyRequest, error: Exception) -> Response[Any]:
    status, message = _explain(error)
    headers = HEADERS | (getattr(error, "headers", None) or {})
    path = request.scope["path"]
    if path.startswith(API) or not path.startswith(ROOT):
        return Response({"error": {"status": status, "message": message}}, status_code=status, headers=headers)
    if status == HTTPStatus.UNAUTHORIZED:
        back = here(request) if request.method == "GET" else ROOT
        page = render("sign_in", getattr(error, "extra", None) or {"rejected": False, "back": back})
    else:
        page = render("error", {"heading": HTTPStatus(status).phrase, "message": message})
    return Response(page, status_code=status, headers=headers, media_type=MediaType.HTML)


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case ValidationException(extra=list(problems)):
            return 400, "; ".join(f"{problem.get('key')}: {problem['message']}" for problem in problems)
        case HTTPException() if error.status_code < 500:
            return error.status_code, error.detail
        case StoreError():
            return 503, f"The dashboard cannot use the store: {error}"
        case ConfigError():  # the details are left out, since the caller has not shown the token
            return 503, "The admin token's file cannot be used. The proxy said why when it started."
    structlog.get_logger().error("the dashboard failed", exc_info=error)
    return 500, "Something went wrong in the dashboard. The proxy's log says where."
