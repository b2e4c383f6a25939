"""What format 3 adds for the dashboard and the reports."""

STATEMENTS: tuple[str, ...] = ()
