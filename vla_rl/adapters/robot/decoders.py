"""The orders in which a token head writes a chunk. Each has `write`, and `logits` to score what was written.

A chunk's tokens lie in a row of `length` places, and `real` marks those that are in use.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.adapters.robot.backbones import Features
from vla_rl.adapters.robot.experts import Context, take

IMPOSSIBLE = -1e9
Choose = Callable[[Tensor], Tensor]
"""From logits [rows, places, vocabulary] to ids."""


class Decoder(nn.Module):
    def __init__(self, expert: Any) -> None:
        super().__init__()
        self.expert = expert

    def read(self, features: Features, body: Tensor) -> Context:
        return self.expert.read(features, body)


class Unmasking(Decoder):
    """Reveals the places [chunk x slots] from left to right, in `rounds` blocks. One round is parallel decoding."""

    def __init__(self, expert: Any, chunk: int, width: int, rounds: int, bins: int) -> None:
        super().__init__(expert)
        self.chunk, self.length, self.bins = chunk, chunk * width, bins
        edges = sorted({self.length * number // rounds for number in range(rounds + 1)})
        self.blocks = list(map(slice, edges, edges[1:]))

    def _pass(self, context: Context, ids: Tensor, shown: Tensor) -> Tensor:
        values = (2 * ids / (self.bins - 1) - 1) * shown
        inputs = torch.stack([values, shown.float()], -1).view(len(ids), self.chunk, -1)
        return self.expert(context, inputs).view(len(ids), self.length, self.bins)

    def write(self, context: Context, own: Tensor, choose: Choose) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, their logits and `real`, given the places [rows, length] that each robot has."""
        ids, logits = torch.zeros_like(own, dtype=torch.long), []
        places = torch.arange(self.length, device=own.device)
        for block in self.blocks:
            logits.append(self._pass(context, ids, own & (places < block.start))[:, block])
            ids[:, block] = choose(logits[-1])
        return ids, torch.cat(logits, 1), own

    def logits(self, context: Context, own: Tensor, ids: Tensor) -> Tensor:
        """All rounds in one batch."""
        rounds, places = len(self.blocks), torch.arange(self.length, device=own.device)
        shown = torch.cat([own & (places < block.start) for block in self.blocks])
        context = take(context, torch.arange(len(ids), device=own.device).repeat(rounds))
        logits = self._pass(context, ids.repeat(rounds, 1), shown).chunk(rounds)
        return torch.cat([part[:, block] for part, block in zip(logits, self.blocks, strict=True)], 1)


class NextToken(Decoder):
    """One token after another. Only tokens that fit in what is left of the chunk can be drawn, so all decode."""

    EMBEDDING = 64
    lengths: Tensor

    def __init__(self, expert: Any, lengths: np.ndarray) -> None:
        super().__init__(expert)
        self.embedding = nn.Embedding(len(lengths) + 1, self.EMBEDDING)  # The last one begins a chunk.
        self.register_buffer("lengths", torch.tensor(lengths), persistent=False)

    def _pass(self, context: Context, previous: Tensor, filled: Tensor, size: Tensor, past: Any = None) -> Tensor:
        """`filled` counts the entries before each token. It is the token's position, and says what still fits."""
        filled = torch.minimum(filled, size - 1)
        logits = self.expert(context, self.embedding(previous), filled, past)
        return logits.masked_fill(self.lengths > (size - filled)[..., None], IMPOSSIBLE)

    def write(self, context: Context, own: Tensor, choose: Choose) -> tuple[Tensor, Tensor, Tensor]:
        size, past = own.sum(1, keepdim=True), dict[int, Tensor]()
        ids, filled = [torch.full_like(size, len(self.lengths))], torch.zeros_like(size)
        logits, real = [], []
        while (filled < size).any():
            real.append(filled < size)
            logits.append(self._pass(context, ids[-1], filled, size, past))
            ids.append(choose(logits[-1]))
            filled = filled + self.lengths[ids[-1]]
        return torch.cat(ids[1:], 1), torch.cat(logits, 1), torch.cat(real, 1)

    def logits(self, context: Context, own: Tensor, ids: Tensor) -> Tensor:
        previous = nn.functional.pad(ids[:, :-1], (1, 0), value=len(self.lengths))
        return self._pass(context, previous, self.lengths[ids].cumsum(1) - self.lengths[ids], own.sum(1, keepdim=True))
