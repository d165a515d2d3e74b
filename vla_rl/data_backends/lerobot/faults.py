"""Training stops at the first fault and check-data goes on. Both run the same checks, each with its own `Fault`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

from vla_rl.errors import UserError

Fault = Callable[[str], None]
LEAVE_OUT = "Mend the episode, or leave it out with data.episodes."
MOST_SPANS = 50


def refuse(message: str) -> None:
    raise UserError(message)


@contextmanager
def reporting(fault: Fault) -> Iterator[None]:
    """A `UserError` ends the block and goes to `fault`."""
    try:
        yield
    except UserError as error:
        fault(str(error))


def spans(numbers: Iterable[int]) -> str:
    """Rising numbers as `2, 5-9`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:MOST_SPANS])
    return named + (f" and {sum(map(len, runs[MOST_SPANS:]))} more" if runs[MOST_SPANS:] else "")
