"""Requests that are not guarded, such as embeddings: what their `paths` are for, what a `request` may use, and
the `reader` that finds what it did use.
"""
