"""Which components have failed and are using their fallback."""

from msgspec import Struct


class Health(Struct, frozen=True):
    embedder: str  # "ready", "loading", "missing", "failing" or "off"
    store_problem: str = ""
    opinions_failing: bool = False
    configuration_problem: str = ""

    @property
    def degraded(self) -> bool:
        return any(self.components().values())

    def components(self) -> dict[str, bool]:
        """Each one's name, and whether it is using its fallback."""
        return {
            "embedder": self.embedder not in ("ready", "off"),
            "store": bool(self.store_problem),
            "opinions": self.opinions_failing,
            "configuration": bool(self.configuration_problem),
        }

    def summary(self) -> dict[str, str]:
        """What `/healthz` says. Anyone may read that, so the causes are left to the log."""
        return {
            "status": "degraded" if self.degraded else "ok",
            "guard": "embeddings" if self.embedder == "ready" else "counting",
            "embedder": self.embedder,
            "store": "down" if self.store_problem else "ok",
            **({"opinions": "failing"} if self.opinions_failing else {}),
            **({"configuration": "not reloaded"} if self.configuration_problem else {}),
        }
