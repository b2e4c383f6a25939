"""What the requests of one client share."""

from typing import TYPE_CHECKING

from loopstop.mcp.recent import Recent
from loopstop.mcp.recorder import Recorder
from loopstop.mcp.relay import Relay
from loopstop.mcp.server import Server
from loopstop.mcp.tool_list import ToolList

if TYPE_CHECKING:
    from loopstop.mcp.http.exchange import Exchange

MAX_SESSIONS = 10_000  # and as many pairs of a server and a credential


class Session:
    def __init__(self, server: Server, tools: ToolList) -> None:
        self.relay = Relay(server, tools)
        self.resumable: dict[bytes, Exchange] = {}  # unfinished calls, by the id of each event that their client got


class Sessions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._servers: Recent[tuple[str, str, bytes], tuple[Server, ToolList]] = Recent(MAX_SESSIONS)
        self._sessions: Recent[tuple[Server, str], Session] = Recent(MAX_SESSIONS)

    def find(self, name: str, url: str, credential: bytes, session_id: str) -> Session:
        """A request without a session's id gets one to itself, since other clients use the same request ids."""
        caller = name, url, credential
        server, tools = self._servers.put(
            caller, self._servers.get(caller) or (Server(name, self._recorder), ToolList())
        )
        if not session_id:
            return Session(server, tools)
        key = server, session_id  # each session may have other tools
        return self._sessions.put(key, self._sessions.get(key) or Session(server, ToolList()))
