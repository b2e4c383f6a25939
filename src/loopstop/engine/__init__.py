"""Carries out the guard's decisions: it loads, reserves, asks and saves, over the store or over memory.

It knows no transport. A `turn` takes one request from its beginning to a frozen `Outcome`, and gets its answers from
a responder: the `relay` for live traffic, which takes them from a source and gives them to a sink (`ports`), or a
recording. Other requests that can cost money are `metered`. Both pay with a `bill`, at the prices that
its `meter` finds. A `trace` notes what a request did, if spans are exported.
"""
