"""What format 4 adds."""

from loopstop.store.schema.format_3 import DAY_NUMBER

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

_MEASURES = ("rounds", "tool_calls", "tokens", "money", "seconds")
_TOTALS = (*_MEASURES, "unpriced", "notional")
# A key's day is split by its runs' models, as far as its turns are still stored. It is not split if they add up to
# more, as when one ended after midnight, or if only a part of it was notional. Each round counts as a request.
_EARLIER_SPEND = (
    f"""CREATE TEMPORARY TABLE told AS SELECT key, turns.id / 2048000000 / 86400 AS day_number, model,
        SUM(turns.money * estimated) AS estimated, {", ".join(f"SUM(turns.{each}) AS {each}" for each in _MEASURES)},
        SUM(CASE WHEN turns.money = 0 THEN turns.tokens ELSE 0 END) AS unpriced
    FROM turns JOIN runs ON runs.id = turns.run WHERE model <> '' AND turns.rounds + turns.tokens > 0
    GROUP BY 1, 2, 3""",
    f"""INSERT INTO spend_days SELECT '', key, day, model, '', rounds, estimated, {", ".join(_TOTALS)} FROM (
        SELECT told.*, day, CASE WHEN own.notional > 0 THEN told.money ELSE 0 END AS notional,
            own.notional IN (0, own.money) AND SUM(told.rounds) OVER days <= own.rounds
            AND SUM(told.money) OVER days <= own.money AND SUM(told.unpriced) OVER days <= own.unpriced
            AND SUM(told.tokens - told.unpriced) OVER days <= own.tokens - own.unpriced AS fits
        FROM key_days own JOIN told ON told.key = own.key AND told.day_number = {DAY_NUMBER}
        WINDOW days AS (PARTITION BY own.key, day)) split WHERE fits""",
    "DROP TABLE told",
    f"""INSERT INTO spend_days SELECT '', key, day, '', '', SUM(rounds), 0, {", ".join(map("SUM({})".format, _TOTALS))}
    FROM (SELECT key, day, {", ".join(_TOTALS)} FROM key_days
        UNION ALL SELECT key, day, {", ".join(f"-{each}" for each in _TOTALS)} FROM spend_days) rest
    GROUP BY key, day HAVING SUM(rounds) > 0 OR SUM(tokens) > 0 OR SUM(money) > 0""",
)

# Earlier releases did not note what is sure. So all that a run spent from its first notice, question or stop on may
# have been saved: in the plays of `plays.AFTER_STOP` (21) after the stop, and else in the harsh ones (20).
_EARLIER_SKIPPED = f"""INSERT INTO skipped SELECT run, key, turns.id / 2048000000 / 86400,
        CASE WHEN step > stopped_step THEN 21 ELSE 20 END, '', {", ".join(f"SUM(turns.{each})" for each in _MEASURES)},
        SUM(CASE WHEN turns.money = 0 THEN turns.tokens ELSE 0 END),
        SUM(CASE WHEN runs.notional > 0 THEN turns.money ELSE 0 END)
    FROM runs JOIN turns ON run = runs.id WHERE enforced = 0 AND (stopped_at IS NOT NULL OR asked_step IS NOT NULL)
        AND (step >= stopped_step OR step >= asked_step OR turns.state > 0)
    GROUP BY 1, 2, 3, 4"""

STATEMENTS = (
    # A row for each request outside a run that has been charged; see `accounts.is_first_charge`.
    "CREATE TABLE charges (turn {id})",
    # A row for each long lineage, with its evidence up to this turn. It is only a cache; see ancestry.py.
    """CREATE TABLE snapshots (
    lineage {id},
    turn BIGINT NOT NULL,
    version TEXT NOT NULL,                   -- of Loopstop; another one does not read it
    evidence {blob} NOT NULL)""",
    # Checkpoints. `passed` is a JSON object of numbers, or empty; a run's own counts until it is in a tree.
    "ALTER TABLE runs ADD COLUMN passed TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN tree BIGINT",  # the root's id, in a run that has sub-agents or is one
    "CREATE INDEX runs_by_tree ON runs (tree, id) WHERE tree IS NOT NULL",
    # A row for each run that has sub-agents, with what they have all spent together.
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
    # A row for each browser that has signed out. The dashboard refuses its cookie.
    "CREATE TABLE sign_outs (browser TEXT PRIMARY KEY)",
    # A row for each known token of a subscription or cloud account, with that account's first; see rotations.py.
    "CREATE TABLE rotations (key TEXT PRIMARY KEY, first_key TEXT NOT NULL)",
    "CREATE INDEX rotations_by_first_key ON rotations (first_key)",
    # A row for each window of a subscription's plan, as the provider last reported it.
    f"""CREATE TABLE plan_windows (
    key TEXT NOT NULL,                       -- the subscription's first token
    account BIGINT NOT NULL,                 -- a digest of the account that the client names
    {_WINDOW},
    alerted_until DOUBLE PRECISION,          -- the reset of the latest period that had an alert
    PRIMARY KEY (key, name))""",
    # A row for each window whose reserve a session's sub-agents may use.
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
    # A row for each team and day, with what its keys have spent.
    f"CREATE TABLE team_days (team TEXT NOT NULL, day TEXT NOT NULL, {_SPEND}, PRIMARY KEY (team, day))",
    # A row for each day on which a key had spent before it joined a team: its part of `team_days`.
    f"""CREATE TABLE brought_days (team TEXT NOT NULL, key TEXT NOT NULL, day TEXT NOT NULL, {_SPEND},
    PRIMARY KEY (team, key, day))""",
    # A row for each alert about a budget that has been sent, until that budget resets.
    "CREATE TABLE budget_alerts (digest {id}, resets TEXT NOT NULL)",
    # A row for each end user, key, day, model and set of teams, with what was spent.
    f"""CREATE TABLE spend_days (
    end_user TEXT NOT NULL,                  -- empty for all requests together; see spend_days.py
    key TEXT NOT NULL,
    day TEXT NOT NULL,
    model TEXT NOT NULL,                     -- empty if it is not known
    team TEXT NOT NULL,                      -- the key's teams at the time, with ", " between them
    requests BIGINT NOT NULL,                -- to a provider
    estimated BIGINT NOT NULL,               -- of `money`
    {_SPEND},
    unpriced BIGINT NOT NULL,
    notional BIGINT NOT NULL,
    PRIMARY KEY (end_user, key, day, model, team)) {{clustered}}""",
    *_EARLIER_SPEND,
    # A row for each observed run, day and set of plays, with the spend that enforcing might have saved; see skipped.py.
    # The columns `runs.prior_*` are no longer used.
    f"""CREATE TABLE skipped (
    run BIGINT NOT NULL,                     -- 0 for what belongs to no one run
    key TEXT NOT NULL,
    day_number BIGINT NOT NULL,              -- since 1970
    plays INTEGER NOT NULL,                  -- this and `used_up`: see `plays.Preview`
    used_up TEXT NOT NULL,
    {_SPEND},
    unpriced BIGINT NOT NULL,
    notional BIGINT NOT NULL,
    PRIMARY KEY (run, key, day_number, plays, used_up)) {{clustered}}""",
    _EARLIER_SKIPPED,
)
