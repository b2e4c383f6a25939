"""Every decision. Nothing here uses the network, the disk or a clock.

A `guard` decides one client request. Its `lineage` says which run that belongs to. The new steps go into the run's
`evidence`, where each signal may give a verdict, as do budgets and checkpoints (`spending`) and breakers (`tools`).
A verdict on repetition needs `confirmation`. The `ladder` takes the highest, and `steering` says what to do about it.
All of that leaves as `commands`, which `observe` disarms, and ends in an `outcome`.
"""
