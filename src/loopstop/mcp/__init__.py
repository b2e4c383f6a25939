"""The relay for tools: it stands between an agent and an MCP server, and gives calls timeouts, retries and breakers.

The `relay` follows one client's `messages`, and decides what becomes of each of its `calls`. It has a `clock` for each
try, which stops during `input_waits`. The `server` has the breakers, and the `tool_list` says which tools are safe to
retry. The `recorder` counts it all in the store, and `wording` has what the agent is told.

The two transports, `stdio` and `http`, move bytes and decide nothing. Only `http` may import the proxy, since an agent
waits for `loopstop mcp` to start.
"""
