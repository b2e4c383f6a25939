"""What format 3 adds for the MCP relay."""

STATEMENTS: tuple[str, ...] = (
    """CREATE TABLE tool_days (
    day TEXT NOT NULL,                       -- 2027-01-31, in UTC
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    event TEXT NOT NULL,                     -- see `tool_events.ToolEvent`
    enforced INTEGER NOT NULL,
    times BIGINT NOT NULL,
    PRIMARY KEY (day, server, tool, event, enforced))""",
    # The same counts for the metrics. A counter must not fall, so these rows are never pruned.
    """CREATE TABLE tool_totals (
    event TEXT NOT NULL,
    enforced INTEGER NOT NULL,
    times BIGINT NOT NULL,
    PRIMARY KEY (event, enforced))""",
)
