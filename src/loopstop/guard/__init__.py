"""Every decision. No decision uses the network, the disk or a clock itself: the engine does that for it.

A `guard` decides one client request. Its `lineage` says which run that belongs to. The new steps go into the run's
`evidence`, where each signal may give a verdict, as do budgets and checkpoints (`spending`) and breakers (`tools`).
`weighing` finds which are confirmed. The `ladder` takes the highest, and `steering` says what to do about it.
All of that leaves as `commands`, which the `observe` profile makes harmless, and ends in an `outcome`.
"""
