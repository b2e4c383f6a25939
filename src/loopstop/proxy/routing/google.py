"""Gemini-style requests: which they are, and whether they go to Google's own API or to Vertex AI."""

import re
from collections.abc import Container

from msgspec.structs import replace

from loopstop.config import Config, Upstream
from loopstop.config.providers import GOOGLE, VERTEX
from loopstop.dialects import dialect_at
from loopstop.dialects.gemini import GEMINI
from loopstop.proxy.routing.clouds import at_host_for

# Under `/v1`, other paths such as `/v1/files` are OpenAI's too.
GEMINI_PATH = re.compile(r"(/upload|/download)?/v1(alpha|beta)/|/v1/(models/[^/]+:\w+Content|interactions)")
_VERTEX_PATH = re.compile(r"/v1(beta1)?/(projects/[^/]+/locations/|publishers/google/)")


def is_gemini_style(path: str, headers: Container[str]) -> bool:
    if dialect := dialect_at(path):
        return dialect is GEMINI
    return "x-goog-api-key" in headers or bool(GEMINI_PATH.match(path) or _VERTEX_PATH.match(path))


def upstream_for(config: Config, chosen: Upstream | None, path: str) -> Upstream:
    """`chosen` is the caller's own upstream. Google's API, as an upstream, stands for Vertex AI too."""
    is_vertex = _VERTEX_PATH.match(path) is not None
    usual = config.upstream if is_vertex and VERTEX.is_at(config.upstream.host) else config.gemini_upstream
    upstream = chosen or usual
    if upstream.path == GOOGLE.path:  # its own API is beside the OpenAI-style one
        upstream = replace(upstream, path="")
    if is_vertex and upstream.host == GOOGLE.host:
        upstream = replace(upstream, origin=f"https://{VERTEX.host}", host=VERTEX.host)
    return at_host_for(upstream, path)
