"""The dashboard: `pages` and the JSON `api` under /loopstop, which `app` puts together.

Agents reach the same port, so `access` protects everything that shows or changes a run.
"""
