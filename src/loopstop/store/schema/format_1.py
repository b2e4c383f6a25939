"""The tables of the first release."""

_SPEND = """
    rounds BIGINT NOT NULL DEFAULT 0,
    tool_calls BIGINT NOT NULL DEFAULT 0,
    tokens BIGINT NOT NULL DEFAULT 0,
    money BIGINT NOT NULL DEFAULT 0,
    seconds DOUBLE PRECISION NOT NULL DEFAULT 0"""

STATEMENTS = (
    # A row for each session of a key, with what all its runs have spent.
    f"""CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,                       -- the key's SHA-256
    name TEXT NOT NULL DEFAULT '',           -- as the client gave it, or as it was told in a header
    last_at DOUBLE PRECISION NOT NULL,
    stops INTEGER NOT NULL DEFAULT 0,        -- in a row
    held INTEGER NOT NULL DEFAULT 0,         -- an operator stopped it
    resumed_at DOUBLE PRECISION NOT NULL DEFAULT 0,  -- a run last heard of before this starts afresh
    {_SPEND})""",
    # A row for each run: one agent's work on one task, with its state, its stop and its spend.
    f"""CREATE TABLE runs (
    id {{id}},
    session TEXT NOT NULL,
    key TEXT NOT NULL,
    key_name TEXT NOT NULL DEFAULT '',
    dialect TEXT NOT NULL,
    model TEXT NOT NULL,
    enforced INTEGER NOT NULL,
    forked_from BIGINT,                      -- the run whose evidence and spend it started with
    started_at DOUBLE PRECISION NOT NULL,
    last_at DOUBLE PRECISION NOT NULL,
    state INTEGER NOT NULL DEFAULT 0,        -- under observe it stays at stopped while the run goes on
    reason TEXT NOT NULL DEFAULT '',         -- this and finding: of the latest change of state
    finding TEXT NOT NULL DEFAULT '',
    stopped_at DOUBLE PRECISION,
    stopped_step INTEGER,
    degraded INTEGER NOT NULL DEFAULT 0,     -- it was stopped without embeddings
    finished INTEGER NOT NULL DEFAULT 0,     -- its latest answer was the agent's own last word
    steps INTEGER NOT NULL DEFAULT 0,
    judgments TEXT NOT NULL DEFAULT '',      -- a Judgment for each step's result, the first step's first
    awaited_tool TEXT,                       -- this and due_at: while a call with a timeout is out
    due_at DOUBLE PRECISION,
    stall_reported INTEGER NOT NULL DEFAULT 0,
    review TEXT,                             -- an operator's mark on the stop: 'right' or 'wrong'
    {_SPEND})""",
    "CREATE INDEX runs_by_session ON runs (session)",
    "CREATE INDEX runs_stopped ON runs (stopped_at) WHERE stopped_at IS NOT NULL",
    "CREATE INDEX runs_due ON runs (due_at) WHERE due_at IS NOT NULL",
    # A row for each request of a run. The code has other names for four columns: `thread` is the lineage, `mark` the
    # answer's digest, `trail` a `TurnState`, and `readings` the steps' assessments.
    f"""CREATE TABLE turns (
    id {{id}},
    run BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    -- How a later request finds this turn's answer. Without an answer, prefix and mark are null.
    thread BIGINT NOT NULL,
    parent BIGINT,
    prefix BIGINT,
    mark BIGINT,
    opening BIGINT NOT NULL,
    preceding BIGINT NOT NULL,
    position INTEGER NOT NULL,
    continued BIGINT NOT NULL DEFAULT 0,     -- a digest of the first request that continued it; see links.py
    trail {{blob}} NOT NULL,                 -- what that request needs besides readings and notices
    -- The steps that arrived with the request, and the decision.
    readings {{blob}} NOT NULL,              -- guard.readings
    excerpts TEXT,                           -- only if the operator opts in: JSON, step number to Excerpt
    step INTEGER NOT NULL,
    state INTEGER NOT NULL,
    action TEXT NOT NULL,
    reason TEXT NOT NULL,
    finding TEXT NOT NULL,
    notices TEXT,                            -- a JSON list of those that this turn added
    refusals INTEGER NOT NULL,
    failure TEXT NOT NULL,
    status INTEGER NOT NULL,
    estimated INTEGER NOT NULL,
    {_SPEND})""",
    "CREATE INDEX turns_by_run ON turns (run)",
    "CREATE INDEX turns_by_prefix ON turns (prefix, mark, continued, id)",
    "CREATE INDEX turns_by_mark ON turns (mark, id)",
    # A row for each digest by which a later request finds a turn, such as that of the provider's id for its answer.
    # `owed` marks a background response that has not been charged yet.
    """CREATE TABLE handles (
    handle {id},
    turn BIGINT NOT NULL,
    owed INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX handles_by_turn ON handles (turn)",
    # A row for each distinct call that a run has planned.
    """CREATE TABLE plan_trace (
    run BIGINT NOT NULL,
    semantic_hash BIGINT NOT NULL,
    step INTEGER NOT NULL,                   -- where it was first planned
    status TEXT NOT NULL,                    -- the Progress of its latest step
    tool TEXT NOT NULL,
    result_similarity DOUBLE PRECISION NOT NULL,
    times INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (run, semantic_hash))""",
    # A row for each key and day, with what it has spent.
    f"""CREATE TABLE key_days (
    key TEXT NOT NULL,
    day TEXT NOT NULL,                       -- 2027-01-31, in UTC
    key_name TEXT NOT NULL DEFAULT '',
    exhausted INTEGER NOT NULL DEFAULT 0,    -- the operator has been told
    {_SPEND},
    PRIMARY KEY (key, day))""",
    # A row for each request that is under way, with what is set aside for it from its budgets.
    """CREATE TABLE reservations (
    turn {id},
    key TEXT NOT NULL,
    session TEXT NOT NULL,
    run BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    money BIGINT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL)""",
    # A row for each tool's circuit whose latest calls ended in outages. A call that works removes it.
    """CREATE TABLE breakers (
    owner TEXT NOT NULL,                     -- a session's id, or a key's SHA-256
    circuit BIGINT NOT NULL,
    key TEXT NOT NULL,
    tool TEXT NOT NULL,
    outages INTEGER NOT NULL,
    since DOUBLE PRECISION NOT NULL,
    open_until DOUBLE PRECISION,             -- null while closed; once past, one probe may go
    probing BIGINT NOT NULL DEFAULT 0,       -- the run whose probe is out
    PRIMARY KEY (owner, circuit))""",
    # A row for each key that the proxy has issued, revoked or not.
    """CREATE TABLE issued_keys (
    sha256 TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    upstream TEXT,
    created_at DOUBLE PRECISION NOT NULL,
    revoked_at DOUBLE PRECISION)""",
)
