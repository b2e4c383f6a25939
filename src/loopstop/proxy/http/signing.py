"""Signs a request to AWS with an upstream's credentials. botocore comes with the `aws` extra."""

import asyncio
from typing import Any

from loopstop.config import Upstream
from loopstop.engine.errors import UpstreamError
from loopstop.engine.offload import offload

SERVICE = "bedrock"


async def signed(
    upstream: Upstream, method: str, url: str, headers: list[tuple[str, str]], body: bytes
) -> list[tuple[str, str]]:
    """The headers to send. Only those that AWS acts on are signed, since a forward proxy may change the others."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    covered = {name: value for name, value in headers if name.startswith(("content-type", "x-amzn-"))}
    request = AWSRequest(method, url, covered, body)
    signer = SigV4Auth(await _credentials_of(upstream), SERVICE, upstream.aws_region)
    await offload(len(body), signer.add_auth, request)
    others = [header for header in headers if not header[0].startswith(("content-type", "x-amz"))]
    return [*others, *request.headers.items()]


async def _credentials_of(upstream: Upstream) -> Any:
    from botocore.credentials import RefreshableCredentials

    credentials = upstream.signs_with
    if not (isinstance(credentials, RefreshableCredentials) and credentials.refresh_needed()):
        return credentials.get_frozen_credentials()
    try:
        return await asyncio.to_thread(credentials.get_frozen_credentials)
    except Exception as error:  # its text may quote what a credential process printed
        cause = type(error).__name__
        raise UpstreamError(f"The AWS credentials of [upstreams.{upstream.name}] were not renewed: {cause}") from None
