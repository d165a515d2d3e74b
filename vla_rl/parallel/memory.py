"""Running out of memory: noticing it, and trying again."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from vla_rl.errors import UserError, one_line

T = TypeVar("T")

SIGNS = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    in_words = isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)
    return in_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def explained(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(f"Out of memory while {doing}. {remedy} The cause: {one_line(error)[:300]}") from error
        raise


def retried(attempt: Callable[[], T], shrink: Callable[[], bool]) -> T:
    """Make the attempt again for as long as it runs out of memory and `shrink` can make it smaller."""
    while True:
        try:
            return attempt()
        except Exception as error:
            if not (is_out_of_memory(error) and shrink()):
                raise
        gc.collect()  # Only now has the traceback let go of the activations.
        torch.cuda.empty_cache()
