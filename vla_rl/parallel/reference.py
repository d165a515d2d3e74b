"""The KL reference, without a second model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vla_rl.parallel.policy import Policy
from vla_rl.parallel.shards import Shard, local


class Reference:
    """The starting values of the trained weights, sharded as those are, and swapped in to score.

    Frozen weights are shared with the policy, so under LoRA the reference is as small as the LoRA matrices.
    """

    def __init__(self, policy: Policy, offload: bool = False) -> None:
        self._policy = policy
        self.weights = {name: weight.detach().clone() for name, weight in policy.trained().items()}

    def state(self) -> Iterator[tuple[str, Shard]]:
        return ((name, Shard.of(weight)) for name, weight in self.weights.items())

    def load(self, fill: Callable[[str, Shard], None]) -> None:
        for name, shard in self.state():
            fill(name, shard)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for name, weight in self._policy.trained().items():
            if self._policy.sharded:
                # FSDP gathers from its own view of this memory, so the contents must move.
                live, kept = local(weight), local(self.weights[name])
                held = live.clone()
                live.copy_(kept)
                kept.copy_(held)
            else:
                weight.data, self.weights[name] = self.weights[name], weight.data
