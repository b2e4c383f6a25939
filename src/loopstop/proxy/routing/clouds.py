"""Bedrock and Vertex AI: which requests are for them, at which host, and which the proxy may sign."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from loopstop.config import Config, Upstream
from loopstop.config.providers import BEDROCK, VERTEX, Provider, provider_at
from loopstop.engine.caller import Caller
from loopstop.engine.errors import DeniedError

# As the client sent it. Of all characters, only the slash and the colons of an ARN may be percent-encoded.
MODEL_PATH = re.compile(
    r"/model/([\w.:-]|%2F|%3A){1,300}/(invoke|invoke-with-response-stream|converse|converse-stream|count-tokens)",
    re.ASCII,
)
SHORT_LIVED = ("ya29.", "bedrock-api-key-")  # the prefixes of tokens that a client replaces within hours

_PROFILES = "/inference-profiles"  # Claude Code asks its base URL for this list
_BEDROCK_PATH = re.compile(rf"/model/.{{1,300}}/(invoke|converse|count-tokens)[\w-]*/?\Z|{_PROFILES}\b")
_VERTEX_PATH = re.compile(r"/locations/[a-z0-9-]{1,40}/publishers/anthropic/")
_LOCATION = re.compile(r"/locations/(?P<location>[a-z0-9-]{1,40})/")
_VERTEX = Upstream("vertex", f"https://{VERTEX.host}", VERTEX.host, VERTEX.path, provider=VERTEX.id)


def cloud_of(path: str) -> Provider | None:
    return BEDROCK if _BEDROCK_PATH.search(path) else VERTEX if _VERTEX_PATH.search(path) else None


def upstream_for(cloud: Provider, config: Config, caller: Caller, usual: Upstream, path: str) -> Upstream:
    """`usual` is where an Anthropic-style request would go. Raises `DeniedError` if that is another provider."""
    upstream = usual
    if caller.upstream is None and usual.provider != cloud.id:
        if config.upstream.provider == cloud.id:
            upstream = config.upstream
        elif cloud is VERTEX and usual.assumed and not caller.issued:
            upstream = _VERTEX
    if provider_at(upstream.host) not in (None, cloud):
        problem = f"This request is for {cloud.host}, so Loopstop did not send it to {upstream.host}."
        raise DeniedError(400, "no_upstream", f"{problem} Start Loopstop with --anthropic-upstream {cloud.url}")
    return at_host_for(upstream, path)


def at_host_for(upstream: Upstream, path: str) -> Upstream:
    """Vertex AI has a host for each location, and its global one stands for them all. Bedrock has one for its lists."""
    if upstream.host == VERTEX.host and (found := _LOCATION.search(path)) and found["location"] != "global":
        place = found["location"]
        host = f"aiplatform.{place}.rep.googleapis.com" if place in ("us", "eu") else f"{place}-{VERTEX.host}"
    elif path.startswith(_PROFILES) and upstream.host == BEDROCK.host.replace("REGION", upstream.aws_region):
        host = upstream.host.replace("bedrock-runtime", "bedrock")
    else:
        return upstream
    return replace(upstream, origin=f"https://{host}", host=host)


def refuse_signed(headers: Mapping[str, str]) -> None:
    """With 400, since clients take 401 and 403 for expired credentials and try again."""
    if headers.get("authorization", "").startswith("AWS4-"):
        message = (
            "A request signed with AWS SigV4 cannot pass a proxy. Set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key. "
            "Or have Loopstop sign: set aws_credentials under [upstreams.NAME], and set AWS_BEARER_TOKEN_BEDROCK to "
            "a key from `loopstop keys create`."
        )
        raise DeniedError(400, "signed_request", message)
