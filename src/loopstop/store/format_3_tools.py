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
    # As `breakers`, for the servers at /mcp/NAME.
    """CREATE TABLE tool_breakers (
    owner TEXT NOT NULL,                     -- a SHA-256 of the server's name and URL and of the client's credentials
    circuit BIGINT NOT NULL,
    tool TEXT NOT NULL,
    outages INTEGER NOT NULL,
    since DOUBLE PRECISION NOT NULL,
    open_until DOUBLE PRECISION,
    probing BIGINT NOT NULL,                 -- the call that is its probe
    PRIMARY KEY (owner, circuit))""",
)
