"""The Streamable HTTP transport, at /mcp/NAME on the proxy's port.

The `endpoint` takes each request, once `access` has checked it, and finds its `session`. An `exchange` is that request
with its response. It reaches the `upstream` server in one `fetch` or more, whose `events` it passes on.
"""
