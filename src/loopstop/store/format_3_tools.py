"""What format 3 adds for the MCP relay."""

STATEMENTS: tuple[str, ...] = ()
