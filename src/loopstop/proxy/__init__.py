"""The reverse proxy: transport, keys and routes. It carries bytes and events, and knows nothing of runs.

The `gateway` takes each HTTP request, and `websocket` each turn on a socket. Both give the engine a source and a sink,
and `requests` has what they do alike. What is no conversation goes `unguarded`.
"""
