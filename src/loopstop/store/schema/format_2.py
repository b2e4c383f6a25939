"""What format 2 changes."""

STATEMENTS = (
    # A row for each stored id and each issued key that owns it. Some servers give several keys one id.
    """CREATE TABLE owners (
    stored BIGINT NOT NULL,                  -- a digest of the provider's id
    key TEXT NOT NULL,
    given_at DOUBLE PRECISION,               -- null where the key claimed it: such a row is never pruned
    PRIMARY KEY (stored, key))""",
    "CREATE INDEX owners_by_age ON owners (given_at)",
    "ALTER TABLE reservations ADD COLUMN state INTEGER NOT NULL DEFAULT 0",  # see `budgets.ReservationState`
    "CREATE INDEX reservations_by_key ON reservations (key)",
    "CREATE INDEX issued_keys_by_name ON issued_keys (name)",
    # Each notice was a string, and becomes a `Notice`. Only its words told a refusal from the others.
    """UPDATE turns SET notices = REPLACE(
        REPLACE('[{"text":' || SUBSTR(notices, 2, LENGTH(notices) - 2) || '}]', '","[Loop', '"},{"text":"[Loop'),
        '{"text":"[Loopstop notice] Your last answer was discarded',
        '{"refusal":true,"text":"[Loopstop notice] Your last answer was discarded')
    WHERE notices IS NOT NULL""",
    # Numbers of requests; see `records.Gap`.
    "ALTER TABLE key_days ADD COLUMN unmetered BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE key_days ADD COLUMN unguarded BIGINT NOT NULL DEFAULT 0",
    # For the searches in links.py. No two have the same order, so that no search can be planned on the wrong one.
    "CREATE INDEX turns_by_history ON turns (prefix, continued, id DESC)",
    "DROP INDEX turns_by_run",
    "CREATE INDEX turns_by_run ON turns (run, mark, id DESC)",
    "DROP INDEX runs_by_session",
    "CREATE INDEX runs_by_session ON runs (session, id)",
)
