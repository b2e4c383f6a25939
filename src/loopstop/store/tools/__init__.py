"""The `breakers` of the proxy and the MCP relay, and the relay's counts in `tool_events`."""
