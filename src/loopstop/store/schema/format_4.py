"""What format 4 adds."""

STATEMENTS = (
    # The requests outside runs that have been charged; see `accounts.is_first_charge`.
    "CREATE TABLE charges (turn {id})",
    # Only a cache, of what the turns up to this one fold to; see ancestry.py.
    """CREATE TABLE snapshots (
    lineage {id},
    turn BIGINT NOT NULL,
    version TEXT NOT NULL,                   -- of Loopstop; another one does not read it
    evidence {blob} NOT NULL)""",
    # The dashboard refuses the cookies of these browsers.
    "CREATE TABLE sign_outs (browser TEXT PRIMARY KEY)",
    # The MCP relay's breakers join the proxy's, with an empty key.
    """INSERT INTO breakers (key, owner, circuit, tool, outages, since, open_until, probing)
    SELECT '', owner, circuit, tool, outages, since, open_until, probing FROM tool_breakers""",
    "DROP TABLE tool_breakers",
)
