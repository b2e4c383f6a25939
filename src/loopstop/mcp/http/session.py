"""What the requests of one client share."""

from typing import TYPE_CHECKING

from loopstop.mcp.breakers import Breakers
from loopstop.mcp.recorder import Recorder
from loopstop.mcp.relay import ToolRelay
from loopstop.mcp.server import Server
from loopstop.mcp.tool_list import ToolList
from loopstop.proxy.recent import Recent

if TYPE_CHECKING:
    from loopstop.mcp.http.exchange import Exchange

MAX_SESSIONS = 10_000  # also the most clients without a session whose lists of tools are kept


class McpSession:
    def __init__(self, server: Server, tools: ToolList) -> None:
        self.relay = ToolRelay(server, tools)
        self.resumable: dict[bytes, Exchange] = {}  # unfinished calls, by the id of each event that their client got


class McpSessions:
    def __init__(self, recorder: Recorder, breakers: Breakers) -> None:
        self._recorder = recorder
        self._breakers = breakers
        self._tools: Recent[str, ToolList] = Recent(MAX_SESSIONS)  # by client, for requests without a session
        self._sessions: Recent[tuple[str, str], McpSession] = Recent(MAX_SESSIONS)

    def find(self, name: str, client: str, session_id: str) -> McpSession:
        """A request without a session's id gets one to itself, since other clients use the same request ids."""
        server = Server(name, self._recorder, self._breakers, client)
        if not session_id:
            return McpSession(server, self._tools.put(client, self._tools.get(client) or ToolList()))
        key = client, session_id  # each session may have other tools
        return self._sessions.put(key, self._sessions.get(key) or McpSession(server, ToolList()))
