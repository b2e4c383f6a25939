"""What format 3 adds, and how that is filled in for the runs that a store already has."""

_WITH_SPEND = ("runs", "sessions", "key_days")

_COLUMNS = (
    # Of `tokens`, those for which no price was known.
    *(f"ALTER TABLE {table} ADD COLUMN unpriced BIGINT NOT NULL DEFAULT 0" for table in _WITH_SPEND),
    # Of `money`, what a subscription's tokens would have cost.
    *(f"ALTER TABLE {table} ADD COLUMN notional BIGINT NOT NULL DEFAULT 0" for table in _WITH_SPEND),
    # A row for each turn that had to do with a rescue; see `records.RescueRecord`.
    """CREATE TABLE rescues (
    turn {id},
    run BIGINT NOT NULL,
    model TEXT NOT NULL,
    enforced INTEGER NOT NULL,
    began INTEGER NOT NULL,
    ended TEXT NOT NULL,
    steps INTEGER NOT NULL,
    tokens BIGINT NOT NULL,
    money BIGINT NOT NULL)""",
    "CREATE INDEX rescues_by_run ON rescues (run)",
    # From here on, `enforced`, `reason` and `finding` are those of a run's stop, once it has one.
    "ALTER TABLE runs ADD COLUMN stop_scope TEXT",  # of the budget that stopped it
    "ALTER TABLE runs ADD COLUMN stop_pending INTEGER NOT NULL DEFAULT 0",  # an operator's, which no request has met
    "ALTER TABLE runs ADD COLUMN resumed_at DOUBLE PRECISION",  # a request that continues it then starts afresh
    "ALTER TABLE runs ADD COLUMN followed_by BIGINT",  # the run in which its agent went on after the stop
    "ALTER TABLE runs ADD COLUMN reviewed_at DOUBLE PRECISION",  # when it last got a mark, or lost it
    "ALTER TABLE runs ADD COLUMN failed_status INTEGER",  # of its latest request, if the provider failed that
    "ALTER TABLE runs ADD COLUMN asked_step INTEGER",  # under observe: where an opinion would first have been asked
    # Its spend up to its stop, or else up to `asked_step`.
    *(f"ALTER TABLE runs ADD COLUMN prior_{name} BIGINT" for name in ("rounds", "tool_calls", "tokens", "money")),
    "ALTER TABLE runs ADD COLUMN prior_seconds DOUBLE PRECISION",
    "ALTER TABLE runs ADD COLUMN prior_unpriced BIGINT",
    "ALTER TABLE runs ADD COLUMN prior_notional BIGINT NOT NULL DEFAULT 0",
    "CREATE INDEX runs_asked ON runs (id) WHERE asked_step IS NOT NULL",
    "ALTER TABLE sessions ADD COLUMN enforced INTEGER NOT NULL DEFAULT 1",  # at its latest request
    "ALTER TABLE sessions ADD COLUMN folded TEXT",  # a name that is not ASCII, as `accounts.folded` gives it
    # The key's latest requests that the provider failed, in a row.
    "ALTER TABLE key_days ADD COLUMN failures BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE key_days ADD COLUMN failed_status INTEGER",
    "ALTER TABLE key_days ADD COLUMN failed_at DOUBLE PRECISION",
)

# For the MCP relay.
_TOOLS = (
    # A row for each day, tool and kind of event, with how often that happened.
    """CREATE TABLE tool_days (
    day TEXT NOT NULL,                       -- 2027-01-31, in UTC
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    event TEXT NOT NULL,                     -- see `tool_events.ToolEvent`
    enforced INTEGER NOT NULL,
    times BIGINT NOT NULL,
    PRIMARY KEY (day, server, tool, event, enforced))""",
    # A row for each kind of event, for the metrics. A counter must not fall, so these are never pruned.
    """CREATE TABLE tool_totals (
    event TEXT NOT NULL,
    enforced INTEGER NOT NULL,
    times BIGINT NOT NULL,
    PRIMARY KEY (event, enforced))""",
    # Rows as in `breakers`, for the servers at /mcp/NAME. Format 4 moves them there.
    """CREATE TABLE tool_breakers (
    owner TEXT NOT NULL,                     -- a digest or an id of the client, a slash, and the server's name
    circuit BIGINT NOT NULL,
    tool TEXT NOT NULL,
    outages INTEGER NOT NULL,
    since DOUBLE PRECISION NOT NULL,
    open_until DOUBLE PRECISION,
    probing BIGINT NOT NULL,                 -- the call that is its probe
    PRIMARY KEY (owner, circuit))""",
)

# The number of a `key_days.day` since 1970, by arithmetic that both databases have. Its year begins in March.
_MONTH = "CAST(SUBSTR(day, 6, 2) AS INTEGER)"
_YEAR = f"(CAST(SUBSTR(day, 1, 4) AS INTEGER) - (14 - {_MONTH}) / 12)"
DAY_NUMBER = f"""(365 * {_YEAR} + {_YEAR} / 4 - {_YEAR} / 100 + {_YEAR} / 400 + (153 * (({_MONTH} + 9) % 12) + 2) / 5
    + CAST(SUBSTR(day, 9, 2) AS INTEGER) - 719469)"""

# Earlier formats do not say what had no price. It is taken to be each request that used tokens and cost nothing.
_UNPRICED = (
    """CREATE TEMPORARY TABLE free AS SELECT run, id / 2048000000 / 86400 AS day_number, SUM(tokens) AS tokens
    FROM turns WHERE money = 0 AND tokens > 0 GROUP BY 1, 2""",
    """UPDATE runs SET unpriced = own.tokens FROM (SELECT run, SUM(tokens) AS tokens FROM free GROUP BY run) own
    WHERE own.run = runs.id""",
    """UPDATE sessions SET unpriced = own.tokens
    FROM (SELECT session, SUM(unpriced) AS tokens FROM runs WHERE unpriced > 0 GROUP BY session) own
    WHERE own.session = sessions.id""",
    f"""UPDATE key_days SET unpriced = CASE WHEN own.tokens < key_days.tokens THEN own.tokens ELSE key_days.tokens END
    FROM (SELECT key, day_number, SUM(free.tokens) AS tokens FROM free JOIN runs ON runs.id = free.run
        GROUP BY 1, 2) own
    WHERE own.key = key_days.key AND own.day_number = {DAY_NUMBER}""",
    "DROP TABLE free",
    *(f"UPDATE {table} SET unpriced = tokens WHERE money = 0" for table in _WITH_SPEND),
)

_STOP_TURN = "turns.run = runs.id AND turns.at = runs.stopped_at"
_AFTER_STOP = "turns.run = runs.id AND turns.at > runs.stopped_at"
# A run kept the mode of its first request, and its turns tell that of its stop. Only an observed request passes while
# the run is stopped, or has the model's calls released with its stop. It takes exactly one round.
_STOPS = (
    f"""UPDATE runs SET enforced = 0 WHERE stopped_at IS NOT NULL AND enforced = 1
    AND EXISTS (SELECT 1 FROM turns WHERE {_STOP_TURN} AND turns.rounds = 1)
    AND EXISTS (SELECT 1 FROM turns WHERE {_AFTER_STOP} AND turns.state = 4 AND turns.action = 'pass')""",
    """UPDATE runs SET enforced = 1 WHERE stopped_at IS NOT NULL AND enforced = 0 AND finished = 0 AND EXISTS (
        SELECT 1 FROM turns WHERE turns.run = runs.id AND turns.state = 4 AND turns.action IN ('finish', 'stop')
        AND turns.failure NOT LIKE 'upstream%' AND turns.failure <> 'client_left'
        AND (turns.rounds <> 1 OR (turns.tool_calls = 0 AND runs.tool_calls > 0 AND turns.step = runs.steps)))""",
    # A stop that lapsed lost its reason.
    f"""UPDATE runs SET reason = turns.reason, finding = turns.finding
    FROM turns WHERE {_STOP_TURN} AND runs.state < 4""",
    # The answer that ended a run counted as a step, if a framework sent it back.
    f"""UPDATE runs SET steps = stopped_step WHERE stopped_at IS NOT NULL AND enforced = 1 AND steps > stopped_step
    AND NOT EXISTS (SELECT 1 FROM turns WHERE {_AFTER_STOP} AND turns.rounds > 0)""",
    """UPDATE runs SET stop_scope = CASE WHEN finding LIKE 'The run''s budget%' THEN 'run'
        WHEN finding LIKE 'The session''s budget%' THEN 'session' WHEN finding LIKE 'The key''s daily%' THEN 'day'
        WHEN finding LIKE 'The key''s monthly%' THEN 'month' END
    WHERE stopped_at IS NOT NULL""",
)

# `id + 0` keeps PostgreSQL from walking a whole table in the order of its ids.
_SESSIONS = (
    """UPDATE sessions SET enforced = 0
    WHERE (SELECT enforced FROM runs WHERE session = sessions.id ORDER BY id + 0 DESC LIMIT 1) = 0""",
    # A run has the id of its first turn.
    """UPDATE runs SET followed_by = next.run FROM (
        SELECT parent.run AS after, MIN(later.id) AS run FROM runs later JOIN turns own ON own.id = later.id
        JOIN turns parent ON parent.id = own.parent WHERE later.forked_from IS NULL AND own.state < 4 GROUP BY 1) next
    WHERE next.after = runs.id AND stopped_at IS NOT NULL AND enforced = 1""",
    """UPDATE runs SET resumed_at = sessions.resumed_at FROM sessions
    WHERE sessions.id = runs.session AND stopped_at IS NOT NULL AND runs.enforced = 1
    AND runs.last_at < sessions.resumed_at
    AND (followed_by IS NULL OR followed_by / 2048000000.0 > sessions.resumed_at)""",
    """UPDATE runs SET stopped_at = last_at, stopped_step = steps, stop_pending = 1, reason = 'operator',
        finding = 'An operator stopped this session.'
    WHERE stopped_at IS NULL AND finished = 0 AND id IN (
        SELECT (SELECT MAX(id + 0) FROM runs WHERE session = sessions.id)
        FROM sessions WHERE held = 1 AND enforced = 1)""",
    """UPDATE runs SET failed_status = (
        SELECT CASE WHEN failure IN ('upstream_status', 'upstream_unreachable') THEN status END
        FROM turns WHERE run = runs.id ORDER BY id + 0 DESC LIMIT 1)
    WHERE finished = 0 AND stopped_at IS NULL""",
)

# In format 2, an opinion is the last of a turn's assessments. A number of 9 bytes or 1, and 2 flags, follow it.
_WAS_NOT_ASKED = """CAST('not_asked' AS {blob})
    IN (SUBSTR(readings, LENGTH(readings) - 19, 9), SUBSTR(readings, LENGTH(readings) - 11, 9))"""
_OBSERVED = (
    f"""UPDATE runs SET asked_step = asked.step FROM (
        SELECT run, MIN(step) AS step FROM turns WHERE {_WAS_NOT_ASKED} GROUP BY run) asked
    WHERE asked.run = runs.id AND enforced = 0 AND (stopped_step IS NULL OR asked.step <= stopped_step)""",
    """UPDATE runs SET (prior_rounds, prior_tool_calls, prior_tokens, prior_money, prior_seconds, prior_unpriced) = (
        SELECT runs.rounds - COALESCE(SUM(rounds), 0), runs.tool_calls - COALESCE(SUM(tool_calls), 0),
            runs.tokens - COALESCE(SUM(tokens), 0), runs.money - COALESCE(SUM(money), 0),
            runs.seconds - COALESCE(SUM(seconds), 0), runs.unpriced - COALESCE(SUM(tokens) FILTER (WHERE money = 0), 0)
        FROM turns WHERE run = runs.id AND step > COALESCE(runs.stopped_step, runs.asked_step))
    WHERE stopped_at IS NOT NULL OR asked_step IS NOT NULL""",
)

STATEMENTS: tuple[str, ...] = (*_COLUMNS, *_TOOLS, *_UNPRICED, *_STOPS, *_SESSIONS, *_OBSERVED)
