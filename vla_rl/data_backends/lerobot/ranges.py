"""The range of each dimension of a stream of rows, in bounded memory."""

from typing import Any

import numpy as np

KEPT_NUMBERS = 2**24
"""64 MB of them."""
QUANTILES = {"q01": 0.01, "q50": 0.5, "q99": 0.99}


class Ranges:
    """Extremes, mean and deviation are exact. So are the quantiles, up to `KEPT_NUMBERS`.

    Beyond that they come from a uniform sample of the rows: whenever it is full, each row's chance is halved.
    """

    def __init__(self, width: int) -> None:
        self._count, self._mean, self._squares = 0, np.zeros(width), np.zeros(width)
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)
        self._sample = np.empty((max(KEPT_NUMBERS // width, 100), width), np.float32)
        self._kept, self._chance, self._random = 0, 1.0, np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        """`rows` is [frames, dimensions]."""
        exact, total = rows.astype(np.float64), self._count + len(rows)
        shift = exact.mean(0) - self._mean
        # Chan's update. A plain sum of squares loses a small spread around a large mean.
        self._squares += len(rows) * (exact.var(0) + shift**2 * self._count / total)
        self._mean += shift * len(rows) / total
        self._count, self._low, self._high = (
            total,
            np.minimum(self._low, rows.min(0)),
            np.maximum(self._high, rows.max(0)),
        )

        rows = self._thinned(rows, self._chance)
        while self._kept + len(rows) > len(self._sample):
            kept, rows = self._thinned(self._sample[: self._kept], 0.5), self._thinned(rows, 0.5)
            self._sample[: len(kept)], self._kept, self._chance = kept, len(kept), self._chance / 2
        self._sample[self._kept : self._kept + len(rows)] = rows
        self._kept += len(rows)

    def summary(self) -> dict[str, Any]:
        columns = self._sample[: self._kept].T
        quantiles = np.array([np.quantile(one.astype(np.float64), list(QUANTILES.values())) for one in columns]).T
        found = {"min": self._low, **dict(zip(QUANTILES, quantiles, strict=True)), "max": self._high}
        found |= {"mean": self._mean, "std": np.sqrt(self._squares / self._count)}
        return {name: values.tolist() for name, values in found.items()} | {
            "constant": np.flatnonzero(self._low == self._high).tolist(),
            "frames": self._count,
            "quantiles_exact": self._kept == self._count,
        }

    def _thinned(self, rows: np.ndarray, chance: float) -> np.ndarray:
        return rows if chance == 1 else rows[self._random.random(len(rows)) < chance]
