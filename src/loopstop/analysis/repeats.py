"""Finds the steps that an earlier file had too, as a resumed or forked session does."""

from collections.abc import Sequence

from loopstop.analysis.transcripts import Origin


class Repeats:
    def __init__(self) -> None:
        self._sessions: dict[int, str] = {}  # by each step's key, the first session that had it
        self._formats: dict[str, str] = {}  # by session

    def take(self, origin: Origin, keys: Sequence[int]) -> list[str | None]:
        """For each step of a transcript, the session that had it before, or None if it is new."""
        if not origin.session:
            return [None] * len(keys)
        # Harnesses keep a session both as the agent wrote it and as a trajectory.
        if self._formats.setdefault(origin.session, origin.format) != origin.format:
            return [origin.session] * len(keys)
        earlier = []
        for key in keys:
            earlier.append(self._sessions.get(key))
            self._sessions.setdefault(key, origin.session)
        return earlier
