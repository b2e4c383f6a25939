"""The tables. Entry n of `MIGRATIONS` takes a store from version n to n + 1; a released one never changes.

The SQL is the same for both databases, but for `{id}`, `{blob}` and `{clustered}`, with which SQLite keeps a table in
the order of its primary key. Times are seconds since the epoch, flags are 0 or 1, and money is in units of
`spend.DOLLAR`. Ids of runs and turns rise with time.
"""

from loopstop.store.schema import format_1, format_2, format_3, format_4

MIGRATIONS: tuple[tuple[str, ...], ...] = tuple(each.STATEMENTS for each in (format_1, format_2, format_3, format_4))
