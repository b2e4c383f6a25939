"""Messages as a client or a server writes them."""

import json

STATELESS = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
OUTAGE = "503 Service Unavailable"


def request(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params}


def call(id, tool="search", meta=None, **arguments):
    return request(id, "tools/call", name=tool, arguments=arguments, **{"_meta": meta} if meta else {})


def response(id, **result):
    return {"jsonrpc": "2.0", "id": id, "result": result}


def result(id, text="found", is_error=False):
    return response(id, content=[{"type": "text", "text": text}], isError=is_error)


def outage(id):
    return result(id, OUTAGE, is_error=True)


def listing(id, next_cursor=None, **hints):
    """`hints` has each tool's one true annotation, or None."""
    tools = [{"name": name, "annotations": {hint: True} if hint else {}} for name, hint in hints.items()]
    return response(id, tools=tools, **{"nextCursor": next_cursor} if next_cursor else {})


def error_text(message):
    assert message["result"]["isError"] is True
    return message["result"]["content"][0]["text"]


def line(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n"
