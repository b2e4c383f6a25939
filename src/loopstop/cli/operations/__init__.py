"""The commands that work on the store, so that the proxy need not be running.

Each has a module of its own name. `target` finds the run or session that was asked for, and `terminal` lays text out.
"""
