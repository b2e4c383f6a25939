"""Azure names a deployment in the path."""

import re

_DEPLOYMENT = re.compile(r"[^?]*/openai/deployments/([^/?]+)/")


def deployment_in(url: str) -> str | None:
    """On Azure it is the path that chooses the model, whatever the body says."""
    found = _DEPLOYMENT.match(url) if "/deployments/" in url else None
    return found[1] if found else None
