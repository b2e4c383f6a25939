"""Claude on Google's Vertex AI: Messages, with the model in the path."""

import re

from msgspec.structs import replace

from loopstop.dialects.messages import MESSAGES

VERTEX = replace(
    MESSAGES,
    name="vertex",
    paths=re.compile(
        r"/publishers/anthropic/models/(?!count-tokens:)(?P<model>[^/:]+):(?P<action>rawPredict|streamRawPredict)/?\Z"
    ),
    plain_action="rawPredict",
    variant_of=MESSAGES,
)
