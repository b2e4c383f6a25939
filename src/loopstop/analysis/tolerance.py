"""Distribution-free tolerance limits, from order statistics.

Of n samples, remove the largest m times, each time by a measure chosen beforehand. Whatever their
distribution, the chance that a new sample would have been among those removed is Beta(m, n - m + 1)
(Tukey's statistically equivalent blocks, 1947), and ties only lower it. So several limits can share
one risk exactly, where splitting it evenly among them would need twice the samples.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import exp, inf, lgamma, log, log1p

from msgspec import Struct

MAX_SAMPLES = 2**40


class Guarantee(Struct, frozen=True):
    """With this confidence, at most the share `risk` of new samples is over any limit."""

    risk: float = 0.01
    confidence: float = 0.95

    def blocks(self, samples: int) -> int:
        """How many of the samples may be removed: the largest m with P(Binomial(n, risk) < m) <= 1 - confidence."""
        below = 0.0
        for taken in range(samples + 1):
            ways = lgamma(samples + 1) - lgamma(taken + 1) - lgamma(samples - taken + 1)
            below += exp(ways + taken * log(self.risk) + (samples - taken) * log1p(-self.risk))
            if below > 1 - self.confidence:
                return taken
        return samples

    def samples_needed(self, blocks: int) -> int:
        enough = 1
        while enough < MAX_SAMPLES and self.blocks(enough) < blocks:
            enough *= 2
        return bisect_left(range(enough), blocks, key=self.blocks)

    def limits(self, samples: Sequence[Sequence[float]]) -> list[float] | None:
        """A limit for each measure of the samples, or None if there are too few. A sample may be infinite."""
        if not samples:
            return None
        limits = [inf] * len(samples[0])
        columns = zip(*samples, strict=True)
        rankings = [iter(sorted(range(len(samples)), key=column.__getitem__, reverse=True)) for column in columns]
        taken: set[int] = set()
        for block in range(self.blocks(len(samples))):
            measure = block % len(limits)
            largest = next(index for index in rankings[measure] if index not in taken)
            taken.add(largest)
            limits[measure] = samples[largest][measure]
        return None if inf in limits else limits
