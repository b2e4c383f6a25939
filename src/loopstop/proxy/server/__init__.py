"""The process: the `app` with its `operator_routes`, and `serving` it on a port, alone or in `workers`.

`warm_up` loads what is slow to load, and `housekeeping` does the periodic work.
"""
