"""Adapts a request that was written for one model to another model of the same upstream.

`table` has a row for each known difference, with its reason. A row's change works on a `draft` of the request, and
comes from `settings` or `history`. `availability` has the differences that no change can bridge.
"""
