"""The tasks of an env: seeds to reset it with."""

from collections.abc import Sequence

from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.records import Task

HELD_OUT_STARTS, TRAINING_STARTS = 10_000, 1_000_000


class EnvStarts(DataBackend):
    """The lowest seeds are held out, and training never uses them."""

    default_validation_count = 200

    def training(self) -> Sequence[Task]:
        return LazyTasks(TRAINING_STARTS, lambda index: _start(HELD_OUT_STARTS + index))

    def held_out(self) -> Sequence[Task]:
        return LazyTasks(HELD_OUT_STARTS, _start)


def _start(seed: int) -> Task:
    return Task(f"the start with seed {seed}", seed=seed)
