"""Prompts, replies, and the one distribution over tokens that sampling and scoring share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Finite, so that 0 * log(0) is 0 in the entropy and in its gradient.
IMPOSSIBLE = -1e9

# What a position may choose from: rows of `Vocabulary.bias`.
ANYTHING, TEXT, TEXT_BUT_STOP = range(3)


@dataclass(eq=False)
class Prompt:
    """One encoded observation. Prompts are shared by identity, never by their ids: other images have the same ids."""

    ids: Tensor
    """[P]"""
    per_token: dict[str, Tensor] = field(default_factory=dict)
    """The processor's other outputs with one value per token, each [P]."""
    media: dict[str, Any] = field(default_factory=dict)
    """Pixels and their sizes, as the processor gave them."""
    positions: Tensor | None = None
    """[P], or [3, P] under M-RoPE. Filled on first use."""
    features: dict[str, Any] | None = None
    """What a frozen vision tower made of `media`. It serves the sampler, the reference and every epoch."""

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """The model's keyword arguments for a batch of one."""
        rows = {"input_ids": self.ids, "attention_mask": torch.ones_like(self.ids), **self.per_token}
        inputs = {name: row[None] for name, row in rows.items()} | self.media
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


@dataclass
class Tokens:
    """A reply's ids, and the terms on which they were drawn."""

    ids: Tensor
    """[U]"""
    choices: Tensor
    """[U]: `ANYTHING`, `TEXT` or `TEXT_BUT_STOP`."""
    temperature: float = 1.0
    support: list[Tensor] | None = None
    """For each token, the ids that top-k and top-p left."""


class Vocabulary:
    """Which of a model's outputs are text, and which end a reply."""

    def __init__(self, size: int, text: Iterable[int], stop: Collection[int], device: torch.device) -> None:
        self.stop = frozenset(stop)
        bias = torch.zeros(3, size)
        bias[TEXT:] = IMPOSSIBLE
        bias[TEXT:, [token for token in text if token < size]] = 0
        bias[TEXT_BUT_STOP, list(self.stop)] = IMPOSSIBLE
        self.bias = bias.to(device)

    def restrict(self, logits: Tensor, choices: Tensor, temperature: Tensor | float) -> Tensor:
        """[N, V] logits in fp32, scaled, with what each position may not choose made impossible."""
        return logits.float() / temperature + self.bias[choices]
