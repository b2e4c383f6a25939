"""Whether the standard `OTEL_*` variables ask for traces, and whether we can export them. It imports no SDK."""

import os
import re
from importlib.util import find_spec

HTTP, GRPC = "http/protobuf", "grpc"

_EXPORTERS = {HTTP: "http", GRPC: "grpc"}
_HEADER = re.compile(r"\s*([\w.-]+\s*=.*)?")


def is_wanted() -> bool:
    """Where the exporter is named but no endpoint is, the SDK sends to its default on this machine."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return not is_disabled and ("otlp" in exporters if exporters else bool(_setting("ENDPOINT")))


def protocol() -> str:
    return _setting("PROTOCOL").lower() or HTTP


def problem() -> str:
    """Why traces that are wanted cannot be exported, if so. The command says it, since each worker would repeat it."""
    if not is_wanted():
        return ""
    if protocol() not in _EXPORTERS:
        cause = (
            f'the OTLP protocol "{protocol()}" is not supported; set OTEL_EXPORTER_OTLP_PROTOCOL to {HTTP} or {GRPC}'
        )
    elif not all(map(_is_installed, ("sdk.trace", f"exporter.otlp.proto.{_EXPORTERS[protocol()]}"))):
        cause = "OTEL_* variables ask for them, but the otel extra is missing; add it, or set OTEL_TRACES_EXPORTER=none"
    elif not all(map(_HEADER.fullmatch, _setting("HEADERS").split(","))):  # the SDK would log it, secret and all
        cause = "OTEL_EXPORTER_OTLP_HEADERS must have the form name=value,name=value"
    else:
        return ""
    return f"no traces are exported: {cause}"


def _setting(name: str) -> str:
    own, general = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
    return own or general


def _is_installed(module: str) -> bool:
    try:
        return find_spec(f"opentelemetry.{module}") is not None
    except ModuleNotFoundError:  # one of its parents
        return False
