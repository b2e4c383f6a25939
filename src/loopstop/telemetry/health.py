"""Which components have failed and are using their fallback."""

import time

from msgspec import Struct

from loopstop.guard.progress.assessments import Opinion

FAILED_OPINIONS = 3  # in a row
FORGET_AFTER = 3600.0  # seconds: opinions are rare, so the one that would show a recovery may never come


class Health(Struct, frozen=True):
    embedder: str  # "ready", "loading", "missing", "failing" or "off"
    store_problem: str = ""
    opinions_failing: bool = False

    @property
    def degraded(self) -> bool:
        return any(self.components().values())

    def components(self) -> dict[str, bool]:
        """Each one's name, and whether it is using its fallback."""
        return {
            "embedder": self.embedder not in ("ready", "off"),
            "store": bool(self.store_problem),
            "opinions": self.opinions_failing,
        }

    def summary(self) -> dict[str, str]:
        """What `/healthz` says. Anyone may read that, so the store's problem is left to the log."""
        return {
            "status": "degraded" if self.degraded else "ok",
            "guard": "embeddings" if self.embedder == "ready" else "counting",
            "embedder": self.embedder,
            "store": "down" if self.store_problem else "ok",
            **({"opinions": "failing"} if self.opinions_failing else {}),
        }


class OpinionHealth:
    def __init__(self) -> None:
        self._failures, self._failed_at = 0, 0.0

    @property
    def is_failing(self) -> bool:
        return self._failures >= FAILED_OPINIONS and time.monotonic() - self._failed_at < FORGET_AFTER

    def add(self, opinion: Opinion) -> None:
        if opinion is Opinion.FAILED:
            self._failures, self._failed_at = self._failures + 1, time.monotonic()
        elif opinion in (Opinion.STUCK, Opinion.WORKING):
            self._failures = 0
