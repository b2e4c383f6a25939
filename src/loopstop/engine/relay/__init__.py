"""Live traffic: `relay.begin` gives a request its turn, whose answers come from the provider.

`relay` amends the request as the guard asks, sends it in `rounds`, and has `endings` written in place of an answer.
`asides` are our own requests, and `switching` hands the conversation to another model and back.
"""
