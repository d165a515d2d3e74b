"""Runs an adapter's forward passes over a rank's decisions, in step with the other ranks."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from vla_rl.errors import UserError
from vla_rl.parallel.policy import Policy
from vla_rl.records import Decision, Pass, Scores
from vla_rl.tally import Tally
from vla_rl.trainers.objectives import Objective
from vla_rl.trainers.units import Totals, Units


class Passes:
    """Every rank makes the same number of passes. One with fewer of its own repeats a spare decision at no weight."""

    def __init__(self, policy: Policy, units: Units, spare: Decision | None, micro_batch: int, tally: Tally) -> None:
        self._policy, self._adapter, self._world = policy, policy.adapter, policy.world
        self._units, self._spare, self._micro_batch, self._tally = units, spare, micro_batch, tally

    def score(self, rows: Sequence[int], into: Tensor) -> None:
        """Write the log-probs of these decisions into their places, without gradients."""
        for one in self._plan(rows):
            scores = self._policy.score(partial(self._forward, one))
            if one:
                into[self._units.index(one)] = scores.logprobs.float()
                if into is self._units.old:
                    self._count(scores)

    def backward(
        self, rows: Sequence[int], objective: Objective, totals: Totals, old_known: bool, moved: bool
    ) -> float:
        """Accumulate the gradient of one update, and return this rank's part of its loss.

        `moved` says that the weights have changed since `units.old` was scored.
        """
        units, plan = self._units, self._plan(rows)
        if moved and objective.couples_units and any(self._world.gather(self._splits_a_sample(plan))):
            self.score(rows, into=units.current)
        sums: dict[str, Tensor] = {"loss": torch.zeros((), device=units.device)}

        def loss_of(one: Pass | None, model: nn.Module) -> Tensor:
            scores = self._forward(one, model)
            if one is None:
                return 0 * scores.logprobs.sum()
            index = units.index(one)
            units.current[index] = scores.logprobs.detach().float()
            if not old_known:
                units.old[index] = units.current[index]
                self._count(scores)
            loss, figures = objective.loss(scores, units, index, totals)
            for name, values in (figures | {"loss": loss}).items():
                sums[name] = sums.get(name, 0) + values.detach().sum()
            return loss

        for number, one in enumerate(plan, 1):
            self._policy.backward(partial(loss_of, one), last=number == len(plan))
        for name in objective.figures:
            self._tally.mean(name, float(sums.get(name, 0)), totals.units * self._world.is_main)
        return sums["loss"].item()

    def _plan(self, rows: Sequence[int]) -> list[Pass | None]:
        """The adapter's passes, with rows counted as in `units`, and then None for each repeat."""
        decisions = self._units.decisions
        with self._world.together():
            planned = self._adapter.plan([decisions[row] for row in rows], self._micro_batch) if rows else []
            plan = [Pass([rows[place] for place in places], units) for places, units in planned]
            covered = [
                (row, unit) for one in plan for row in one.rows for unit in range(decisions[row].units)[one.units]
            ]
            if len(set(covered)) != len(covered) or len(covered) != sum(decisions[row].units for row in rows):
                raise UserError(f"{type(self._adapter).__name__}.plan must cover each unit of each decision once.")
        return [*plan, *[None] * (max(self._world.gather(len(plan))) - len(plan))]

    def _forward(self, one: Pass | None, model: nn.Module) -> Scores:
        if one is None:
            assert self._spare is not None
            return self._adapter.forward(model, [self._spare], self._adapter.plan([self._spare], 1)[0].units)
        decisions = [self._units.decisions[row] for row in one.rows]
        scores = self._adapter.forward(model, decisions, one.units)
        expected = sum(len(range(decision.units)[one.units]) for decision in decisions)
        for name, values in {"logprobs": scores.logprobs, "entropy": scores.entropy, **scores.stats}.items():
            if values is not None and values.shape != (expected,):
                raise UserError(
                    f"{type(self._adapter).__name__}.forward returned {name} of the shape {list(values.shape)}. "
                    f"It must be [{expected}]: one value per unit, decision after decision."
                )
        if torch.is_grad_enabled() and not scores.logprobs.requires_grad:
            raise UserError(
                f"{type(self._adapter).__name__}.forward returned logprobs that have no gradient. "
                "They must not be detached, and some trained weight must take part in every sample."
            )
        return scores

    def _splits_a_sample(self, plan: Sequence[Pass | None]) -> bool:
        samples = [sample for one in plan if one for sample in {self._units.sample_of[row] for row in one.rows}]
        return len(samples) > len(set(samples))

    def _count(self, scores: Scores) -> None:
        for name, values in {"entropy": scores.entropy, **scores.stats}.items():
            if values is not None:
                self._tally.mean(name, values.detach().float().sum().item(), len(values))
