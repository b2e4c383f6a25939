"""The proxy's `breakers`, and the breakers and counts of the MCP relay."""
