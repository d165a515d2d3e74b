"""The order in which tasks are drawn."""

from collections.abc import Sequence

import numpy as np

from vla_rl.records import Task
from vla_rl.seeds import derive_seed


class TaskStream:
    """Endless shuffled epochs. The task of a draw follows from the seed, so the count of draws is all the state."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self.tasks, self._seed = tasks, seed
        self.drawn = 0
        self._epoch, self._order = -1, np.empty(0, dtype=int)

    def take(self, count: int) -> range:
        """The next draws. Every rank takes all of them, and loads only its share."""
        self.drawn += count
        return range(self.drawn - count, self.drawn)

    def task(self, draw: int) -> Task:
        epoch, place = divmod(draw, len(self.tasks))
        if epoch != self._epoch:
            # RandomState is the generator whose output NumPy promises never to change.
            generator = np.random.RandomState(derive_seed(self._seed, "order", epoch))
            self._epoch, self._order = epoch, generator.permutation(len(self.tasks))
        return self.tasks[int(self._order[place])]
