"""The relay for tools: it stands between an agent and an MCP server, and gives calls timeouts, retries and breakers.

The `relay` follows one client's `messages`, and decides what becomes of each of its `calls`. Each try has a `clock`,
which stops for the user. `outcomes` tells an outage from a failure. The `tool_list` says which tools are safe to retry,
and the `server` which calls its `breakers` admit. The `recorder` counts it all, and `wording` is for the agent.

The two transports, `stdio` and `http`, carry out what the relay decides. Only `http` imports the proxy, since an agent
waits for `loopstop mcp` to start.
"""
