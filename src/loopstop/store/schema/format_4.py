"""What format 4 adds."""

_WINDOW = """name TEXT NOT NULL,
    used DOUBLE PRECISION NOT NULL,          -- percent
    resets_at DOUBLE PRECISION NOT NULL,
    seen_at DOUBLE PRECISION NOT NULL,
    resets TEXT NOT NULL"""

_SPEND = """rounds BIGINT NOT NULL,
    tool_calls BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    money BIGINT NOT NULL,
    seconds DOUBLE PRECISION NOT NULL"""

STATEMENTS = (
    # The requests outside runs that have been charged; see `accounts.is_first_charge`.
    "CREATE TABLE charges (turn {id})",
    # Only a cache, of the evidence up to this turn; see ancestry.py.
    """CREATE TABLE snapshots (
    lineage {id},
    turn BIGINT NOT NULL,
    version TEXT NOT NULL,                   -- of Loopstop; another one does not read it
    evidence {blob} NOT NULL)""",
    # Checkpoints. `passed` is a JSON object of numbers, or empty; a run's own counts until it is in a tree.
    "ALTER TABLE runs ADD COLUMN passed TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN tree BIGINT",  # the root's id, in a run that has sub-agents or is one
    "CREATE INDEX runs_by_tree ON runs (tree, id) WHERE tree IS NOT NULL",
    f"""CREATE TABLE trees (
    root {{id}},
    last_at DOUBLE PRECISION NOT NULL,
    passed TEXT NOT NULL,
    subagents INTEGER NOT NULL DEFAULT 0,
    reason TEXT NOT NULL DEFAULT '',         -- this and finding: of the checkpoint that it failed
    finding TEXT NOT NULL DEFAULT '',
    {_SPEND})""",
    # See `records.RunLabel`. A run that has had only side requests has `side`, unless an alert told of its stop.
    "ALTER TABLE runs ADD COLUMN agent TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN folder TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN side INTEGER NOT NULL DEFAULT 0",
    # For `loopstop status`: the `stopped_at` that it has shown, and the session that a status line asks about.
    "ALTER TABLE runs ADD COLUMN seen_stop DOUBLE PRECISION NOT NULL DEFAULT 0",
    "CREATE INDEX sessions_by_name ON sessions (name)",
    # The dashboard refuses the cookies of these browsers.
    "CREATE TABLE sign_outs (browser TEXT PRIMARY KEY)",
    # The tokens of one subscription or cloud account, the first among them; see rotations.py.
    "CREATE TABLE rotations (key TEXT PRIMARY KEY, first_key TEXT NOT NULL)",
    "CREATE INDEX rotations_by_first_key ON rotations (first_key)",
    f"""CREATE TABLE plan_windows (
    key TEXT NOT NULL,                       -- the subscription's first token
    account BIGINT NOT NULL,                 -- a digest of the account that the client names
    {_WINDOW},
    alerted_until DOUBLE PRECISION,          -- the reset of the latest period that had an alert
    PRIMARY KEY (key, name))""",
    # The windows whose reserve a session's sub-agents may use.
    f"CREATE TABLE allowed_windows (session TEXT NOT NULL, {_WINDOW}, PRIMARY KEY (session, name))",
    # The MCP relay's breakers join the proxy's, with an empty key.
    """INSERT INTO breakers (key, owner, circuit, tool, outages, since, open_until, probing)
    SELECT '', owner, circuit, tool, outages, since, open_until, probing FROM tool_breakers""",
    "DROP TABLE tool_breakers",
    "ALTER TABLE breakers ADD COLUMN enforced INTEGER NOT NULL DEFAULT 1",
    # End users and teams.
    "ALTER TABLE runs ADD COLUMN end_user TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN folded_user TEXT",  # as `sessions.folded`
    "ALTER TABLE reservations ADD COLUMN end_user TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE reservations ADD COLUMN teams TEXT NOT NULL DEFAULT ''",
    f"CREATE TABLE team_days (team TEXT NOT NULL, day TEXT NOT NULL, {_SPEND}, PRIMARY KEY (team, day))",
    "CREATE TABLE budget_alerts (digest {id}, resets TEXT NOT NULL)",  # those that have been sent
    f"""CREATE TABLE spend_days (
    day TEXT NOT NULL,
    key TEXT NOT NULL,
    end_user TEXT NOT NULL,                  -- this and model: empty if it is not known
    model TEXT NOT NULL,
    key_name TEXT NOT NULL,
    team TEXT NOT NULL,                      -- the key's teams when it was last charged, with ", " between them
    requests BIGINT NOT NULL,                -- to a provider
    estimated BIGINT NOT NULL,               -- of `money`
    {_SPEND},
    unpriced BIGINT NOT NULL,
    notional BIGINT NOT NULL,
    PRIMARY KEY (day, key, end_user, model))""",
)
