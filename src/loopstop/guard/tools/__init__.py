"""Failing tools: how long a retry waits, and when a breaker opens. The MCP relay uses both too."""
