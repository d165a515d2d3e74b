"""The ranks of a job, and the few ways in which they talk. A single process is a world of one."""

import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vla_rl.errors import UserError, describe

T = TypeVar("T")

# Ranks wait for each other while one downloads a model, samples long replies or exports.
TIMEOUT = timedelta(hours=1)


class World:
    """Control messages go over gloo on any hardware, so that ranks can agree on an error before a device is chosen."""

    def __init__(self, size: int | None = None, rank: int = -1, rendezvous: str = "env://") -> None:
        """By default, as torchrun's variables say."""
        self.size = size or int(os.environ.get("WORLD_SIZE", 1))
        self.rank = 0
        self.device = torch.device("cpu")
        self.group: Any = None
        """The process group for tensors on `device`."""
        if self.size > 1:
            dist.init_process_group("gloo", rendezvous, TIMEOUT, size or -1, rank)
            self.rank = dist.get_rank()

    def alone(self) -> "World":
        """A world of one, on this rank's device."""
        world = World(1)
        world.device = self.device
        return world

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def use_device(self, name: str) -> None:
        """Take this rank's device, given the `device` setting."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
            with self.together():
                if local_rank >= torch.cuda.device_count():
                    raise UserError(
                        f"Rank {self.rank} needs GPU {local_rank}, but this machine has {torch.cuda.device_count()}. "
                        "Lower --nproc-per-node, or set device=cpu."
                    )
            self.device = torch.device("cuda", local_rank)
            torch.cuda.set_device(self.device)
        if self.size > 1:
            self.group = dist.new_group(backend="nccl", timeout=TIMEOUT) if self.on_cuda else dist.group.WORLD

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's items. Each item goes to exactly one rank."""
        return items[self.rank :: self.size]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on any rank is raised on all of them. The code inside must not talk to other ranks."""
        try:
            yield
        except UserError as error:
            self._raise_first_failure(UserError(str(error)), error)
            raise
        except Exception as error:
            self.gather(RuntimeError(f"Rank {self.rank} failed with {describe(error)}"))
            raise
        self._raise_first_failure(None)

    def _raise_first_failure(self, mine: Exception | None, cause: Exception | None = None) -> None:
        for failure in self.gather(mine):
            if isinstance(failure, UserError):
                failure.on_all_ranks = True
            if failure is not None:
                raise failure from cause

    def wait_for_device(self) -> None:
        if self.on_cuda:
            torch.cuda.synchronize()

    def peak_memory_gb(self) -> float:
        """Since the process began: tensors on the GPU, or resident memory on a CPU."""
        if self.on_cuda:
            return torch.cuda.max_memory_allocated() / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
