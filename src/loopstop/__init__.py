"""Loopstop: a reverse proxy that ends agent runs which have stopped learning anything.

`guard` makes the decisions and touches nothing. `proxy` carries them out. docs/architecture.md has the rest.
`status_line` and `defaults` stand outside the packages, so that they are quick to import.
"""
