"""Metrics that each rank adds to, merged so that the result does not depend on how the work was split."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class Tally:
    """Named means, counts, peaks and times. A name may be known to only some ranks."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, float] = {}
        self.failures: list[str] = []
        """Why each failed sample failed."""

    def mean(self, name: str, total: float, count: float = 1) -> None:
        """Add `count` values whose sum is `total`."""
        self._totals[name] += total
        self._weights[name] += count

    def count(self, name: str, amount: float = 1) -> None:
        self._totals[name] += amount

    def peak(self, name: str, value: float) -> None:
        # `max` would hide a NaN or not, depending on the order.
        if math.isnan(value) or value > self._peaks.get(name, -math.inf):
            self._peaks[name] = value

    @contextmanager
    def timed(self, phase: str, wait: Callable[[], None]) -> Iterator[None]:
        """Add the time spent inside, and in `wait` for the device, to `time/<phase>`. The slowest rank counts."""
        start = time.perf_counter()
        yield
        wait()
        name = f"time/{phase}"
        self._peaks[name] = self._peaks.get(name, 0.0) + time.perf_counter() - start

    @staticmethod
    def merge(tallies: Iterable["Tally"]) -> dict[str, float]:
        whole = Tally()
        for tally in tallies:
            for name, total in tally._totals.items():
                whole._totals[name] += total
            for name, weight in tally._weights.items():
                whole._weights[name] += weight
            for name, value in tally._peaks.items():
                whole.peak(name, value)
        weights = {name: whole._weights.get(name, 1) for name in whole._totals}
        means = {name: whole._totals[name] / weight for name, weight in weights.items() if weight}
        return dict(sorted((means | whole._peaks).items()))
