"""Responses over WebSocket: the engine's second transport.

The `endpoint` makes the handshake, and a `connection` hands each `response.create` to the engine. A client may send
only new items, so the connection keeps each lane's history, and the engine sees whole requests as it does over HTTP.
The `source` leaves out again what the provider's socket (`upstream`) still holds.
"""
