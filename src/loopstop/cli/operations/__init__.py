"""The commands that work on the store, so that the proxy need not be running.

`terminal` has what they print with, and `target` finds the run or session that was asked for.
"""
