"""A rank's share of a step, laid out as one flat row of units."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vla_rl.records import Group, Pass


class Totals(NamedTuple):
    """What one update covers, over all ranks and passes."""

    samples: int
    decisions: int
    units: int


class Units:
    """Each tensor has one entry per unit: sample after sample, and within a sample decision after decision."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self.groups, self.device = groups, device
        self.episodes = [episode for group in groups for episode in group.episodes]
        self.decisions = [decision for episode in self.episodes for decision in episode.decisions]
        self.sample_of = [sample for sample, episode in enumerate(self.episodes) for _ in episode.decisions]
        """For each decision, the index of its episode."""
        self.draw_of = [group.draw for group in groups for episode in group.episodes for _ in episode.decisions]

        sizes = torch.tensor([decision.units for decision in self.decisions], dtype=torch.long)
        self._starts = [0, *sizes.cumsum(0).tolist()]
        self.decision = torch.arange(len(sizes)).repeat_interleave(sizes).to(device)
        self.sample = torch.tensor(self.sample_of, dtype=torch.long).repeat_interleave(sizes).to(device)
        self.turns = torch.tensor([len(episode.decisions) for episode in self.episodes], device=device)[self.sample]
        """How many decisions the unit's sample has."""

        self.old = torch.zeros(len(self.sample), device=device)
        """Log-probs under the policy before this step's updates, or under the one that drew a trace."""
        self.current = torch.zeros_like(self.old)
        """Log-probs as last scored. A ratio over several passes reads its other units here."""
        self.reference: Tensor | None = None
        self.drawn: Tensor | None = None
        """Log-probs under the sampler, if some samples are from older weights."""
        self.is_stale: Tensor | None = None
        self.advantage = torch.zeros_like(self.old)
        self.supervised: Tensor | None = None
        """Under SFT, each unit's loss as last computed."""

    def index(self, one_pass: Pass) -> Tensor:
        """Where the units of a pass lie."""
        spans = [range(self._starts[row], self._starts[row + 1])[one_pass.units] for row in one_pass.rows]
        return torch.tensor([unit for span in spans for unit in span], dtype=torch.long, device=self.device)

    def by_decision(self, values: Tensor) -> Sequence[Tensor]:
        return values.cpu().split([one.units for one in self.decisions]) if self.decisions else ()

    def mark_stale(self, step: int) -> None:
        """Samples whose weights were older than those that `step` starts from need an importance weight."""
        stale = [any(one.version < step - 1 for one in episode.decisions) for episode in self.episodes]
        self.is_stale = torch.tensor(stale, dtype=torch.bool, device=self.device)[self.sample]
        self.drawn = self.sampled(otherwise=self.old).clone()

    def sampled(self, otherwise: Tensor) -> Tensor:
        """The log-probs that the units were drawn with, and `otherwise` for decisions that have none."""
        parts = zip(self.decisions, self.by_decision(otherwise), strict=True)
        drawn = [other if one.logprobs is None else one.logprobs.to(other) for one, other in parts]
        return torch.cat(drawn).to(otherwise) if drawn else otherwise


def segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    """For each unit, the sum of `values` over all the units in its segment. `segments` is sorted."""
    count = int(segments[-1]) + 1 if len(segments) else 0
    return values.new_zeros(count).index_add(0, segments, values)[segments]
