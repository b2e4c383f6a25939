"""The reverse proxy: transport, keys and routes. It carries bytes and events, and knows nothing of runs.

The `gateway` takes each request, and gives the engine a source and a sink for it.
What is no conversation goes `unguarded`.
"""
