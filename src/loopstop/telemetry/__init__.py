"""Where records and alerts go: `events` in the `log`, the `metrics`, the `webhook`, `programs` and `traces`.

`telemetry` hands them out. None of these is given a key or the text of a conversation, apart from a folder's name.
`alerts` words an alert, `health` says what is degraded, `stalls` finds stalled runs, `otlp` says whether traces are
wanted, and `line_queue` keeps a slow reader of the log from holding up requests.
"""
