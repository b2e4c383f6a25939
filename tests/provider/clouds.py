"""The stand-in's Bedrock and Vertex AI: Messages with the model in the path, AWS's frames, and its signatures."""

import base64
import hashlib
import hmac
import json
import re
import zlib
from urllib.parse import quote, unquote

from botocore.eventstream import EventStreamBuffer

from tests.provider.messages import Messages
from tests.provider.script import require

EVENT_STREAM = "application/vnd.amazon.eventstream"
MODELS = {"bedrock": "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "vertex": "claude-sonnet-4-5@20250929"}
PATHS = {
    "bedrock": r"/model/(?P<model>[^/]+)/invoke(?P<stream>-with-response-stream)?",
    "vertex": r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/(?!count-tokens)(?P<model>[^/]+):"
    r"(?:rawPredict|(?P<stream>streamRawPredict))",
}


def cloud_at(path):
    return next((name for name, pattern in PATHS.items() if re.fullmatch(pattern, path)), "")


class Cloud(Messages):
    def read(self, asked):
        """Leaves in `asked.json` what the path says too."""
        found = re.fullmatch(PATHS[asked.dialect], asked.path.partition("?")[0])
        streamed = bool(found["stream"])
        require("anthropic_version" in asked.json, "anthropic_version: Field required")
        require("model" not in asked.json, "model: Extra inputs are not permitted")
        if asked.dialect == "bedrock":
            require("stream" not in asked.json, "stream: Extra inputs are not permitted")
        else:
            require(asked.json.get("stream", False) == streamed, "the path and the body disagree about streaming")
        asked.json |= {"model": unquote(found["model"]), "stream": streamed}
        super().read(asked)


class Bedrock(Cloud):
    def events(self, asked, answer):
        return map(chunk, super().events(asked, answer))

    def error(self, message):
        return {"message": message}


def frame(name, payload, kind="event"):
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
        for key, value in fields.items()
    )
    body = headers + json.dumps(payload, separators=(",", ":")).encode()
    return _checked(_checked((len(body) + 16).to_bytes(4) + len(headers).to_bytes(4)) + body)


def chunk(event):
    """The frame for a server-sent event. Bedrock pads each, to hide the length of its token."""
    data = event.partition(b"data: ")[2].strip()
    return frame("chunk", {"bytes": base64.b64encode(data).decode(), "p": "abcdefghijklmnop"[: len(data) % 16]})


def events_in(body):
    """The JSON in each chunk, as botocore reads it, checksums and all."""
    buffer = EventStreamBuffer()
    buffer.add_data(bytes(body))
    payloads = [json.loads(message.payload) for message in buffer]
    return [json.loads(base64.b64decode(each["bytes"])) if "bytes" in each else {"type": "error"} for each in payloads]


def _checked(data):
    return data + zlib.crc32(data).to_bytes(4)


def require_signature(asked, key, secret, region):
    """SigV4 as AWS documents it, over the request as it has arrived."""
    pattern = (
        rf"AWS4-HMAC-SHA256 Credential={key}/(\d+/{region}/bedrock/aws4_request), SignedHeaders=(.+), Signature=(.+)"
    )
    found = re.fullmatch(pattern, asked.headers.get("authorization", ""))
    require(found, "the request is not signed with this key, for this region")
    scope, names, signature = found[1], found[2].split(";"), found[3]
    needed = {name for name in asked.headers if name.startswith(("host", "content-type", "x-amz"))}
    require(needed <= set(names), "a header is not signed")
    path, _, query = asked.path.partition("?")
    headers = "".join(f"{name}:{asked.headers[name]}\n" for name in names)
    request = "\n".join([asked.method, quote(path), query, headers, found[2], hashlib.sha256(asked.body).hexdigest()])
    text = f"AWS4-HMAC-SHA256\n{asked.headers['x-amz-date']}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signed = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        signed = hmac.digest(signed, part.encode(), "sha256")
    require(signed.hex() == signature, "the signature does not match")
