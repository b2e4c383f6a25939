"""The commands that work on the store, so that the proxy need not be running.

Each has a module of its own name. `source` opens the store, `target` finds the run or session that was asked for,
`terminal` lays text out, and `report_tables` has the text of the report.
"""
