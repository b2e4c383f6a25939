"""Wire formats. A dialect turns requests and answers into the guard's types and back, and knows no policy.

Each has a package that defines its `Dialect`, with its `request` (reading and amending), `history`, `reader` and
`writer`; `bedrock` and `vertex` only vary `messages`. The modules beside them hold what the dialects share, `metered`
reads the other paths that report usage, and `adapting` fits a request to another model. Nothing here does I/O.
"""

from functools import lru_cache

from loopstop.dialects.base import Dialect
from loopstop.dialects.bedrock import BEDROCK
from loopstop.dialects.chat import CHAT
from loopstop.dialects.gemini import GEMINI
from loopstop.dialects.messages import MESSAGES
from loopstop.dialects.responses import RESPONSES
from loopstop.dialects.vertex import VERTEX

DIALECTS = {dialect.name: dialect for dialect in (CHAT, RESPONSES, MESSAGES, BEDROCK, VERTEX, GEMINI)}


@lru_cache(maxsize=64)
def dialect_at(path: str) -> Dialect | None:
    """The dialect that is posted to this path, under whatever prefix a provider has."""
    if "/threads/" in path:  # the Assistants API has a `/threads/{id}/messages` of its own
        return None
    return next((dialect for dialect in DIALECTS.values() if dialect.paths.search(path)), None)
