"""`demo`: a short run on real weights that shows held-out reward before and after."""

from collections.abc import Sequence
from typing import Any

from vla_rl.commands import train
from vla_rl.parallel.world import World


def run(arguments: Sequence[str], world: World) -> list[dict[str, Any]]:
    return train.run(["config=demo", *arguments], world)
