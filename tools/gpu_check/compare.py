"""How far one outcome is from another."""

import torch
from torch import Tensor

from tools.gpu_check.checks import Errors
from tools.gpu_check.trial import Outcome

# A tensor whose numbers are below this share of the typical size is mostly rounding, and is judged against that.
FLOOR = 0.03


def errors(outcome: Outcome, plain: Outcome, device: torch.device, in_bf16: bool) -> Errors:
    """A NaN anywhere gives a NaN.

    In bf16 the update is judged as a whole: where the true gradient is near zero, as in a key's bias, Adam makes full
    steps of the rounding.
    """
    return Errors(
        (outcome.logprobs - plain.logprobs).abs().max().item(),
        (outcome.reference - plain.logprobs).abs().max().item(),
        _relative(outcome.gradient, plain.gradient, device, pooled=False),
        _relative(outcome.update, plain.update, device, pooled=in_bf16),
    )


def _relative(found: dict[str, Tensor], expected: dict[str, Tensor], device: torch.device, pooled: bool) -> float:
    """The worst tensor's error. If `pooled`, one over all tensors, which can hide a small one that is wholly wrong."""
    if found.keys() != expected.keys():
        raise RuntimeError(f"The trained weights differ, as in {min(found.keys() ^ expected.keys())}.")
    rows = []
    for name, tensor in expected.items():
        right = tensor.to(device)
        rows.append(torch.stack([(found[name].to(device) - right).square().mean(), right.square().mean()]))
    squares = torch.stack(rows)
    difference, size = (squares.sum(0, keepdim=True) if pooled else squares).sqrt().unbind(1)
    return (difference / size.clamp(min=FLOOR * size.median())).max().item()
