"""The Streamable HTTP transport, at /mcp/NAME on the proxy's port.

The `endpoint` takes each request, once `access` has checked it. An `exchange` is that request with its response. It
reaches the `upstream` server in one `fetch` or more, which put what they read in the client's `outbox`.
"""
