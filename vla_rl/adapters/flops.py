"""What a pass over some decisions costs. Only matrix products count, a multiplication and an addition as two."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Flops:
    forward: float = 0
    backward: float = 0
    once: float = 0
    """Forward work that is not in `forward`, since its result serves all later passes."""

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(self.forward + other.forward, self.backward + other.backward, self.once + other.once)

    def __mul__(self, times: float) -> "Flops":
        return Flops(self.forward * times, self.backward * times, self.once * times)

    @staticmethod
    def estimated(forward: float, model: nn.Module) -> "Flops":
        """The inputs' gradients cost one forward pass, and the weights' another if all are trained."""
        sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
        share = sum(size for size, trained in sizes if trained) / sum(size for size, _ in sizes)
        return Flops(forward, forward * (1 + share))
