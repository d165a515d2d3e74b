"""Lets a policy act on tasks. A question is an episode of one step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from vla_rl.adapters.base import ModelAdapter
from vla_rl.envs.pool import EnvPool
from vla_rl.envs.seats import Call, Outcome
from vla_rl.errors import PromptTooLong, UserError, blaming
from vla_rl.records import Decision, Episode, Group, Observation, Sampling, Task
from vla_rl.rewards.calling import Rewards
from vla_rl.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass
class _Actor:
    """An episode in progress. It is over when it has nothing more to answer."""

    group: Group
    index: int
    seat: int
    observation: Observation | None

    @property
    def episode(self) -> Episode:
        return self.group.episodes[self.index]


@dataclass
class Collector:
    adapter: ModelAdapter
    batch: int
    """The most decisions sampled at once."""
    rewards: Rewards | None = None
    envs: EnvPool | None = None
    _warned_of_starts: bool = False

    @property
    def can_reward(self) -> bool:
        return bool(self.rewards or self.envs)

    def act(
        self, model: nn.Module, tasks: Mapping[int, Task], size: int, sampling: Sampling, seed: int, watch: str = ""
    ) -> list[Group]:
        """`size` episodes of each task, by its draw. A task whose prompt is too long gets no group.

        `watch` is "film" or "record" to keep each episode's frames or steps.
        """
        groups = [Group(task, draw, [Episode() for _ in range(size)]) for draw, task in tasks.items()]
        everyone = [
            _Actor(group, index, place * size + index, group.task.observation)
            for place, group in enumerate(groups)
            for index in range(size)
        ]
        if self.envs:
            self._start(self.envs, everyone, watch)
        while actors := [actor for actor in everyone if actor.observation is not None]:
            turns = self._encode(actors, groups)
            for start in range(0, len(turns), self.batch):
                self._decide(model, turns[start : start + self.batch], sampling, seed)
            if self.envs:
                self._step(self.envs, [actor for actor, _ in turns])
        return groups

    def close(self) -> None:
        if self.envs:
            self.envs.close()

    def reward(self, groups: Sequence[Group]) -> None:
        """Score answers to questions. An env has rewarded its episodes already."""
        if self.rewards:
            for group in groups:
                self.rewards.score(group, self.adapter.reward_columns(group.episodes[0].decisions[0].prompt))

    def demonstrate(self, tasks: Mapping[int, Task], seed: int) -> list[Group]:
        """Each task's recorded turns, as a group of one episode."""
        groups = []
        for draw, task in tasks.items():
            try:
                with blaming(task.name):
                    if not task.demonstrations:
                        raise UserError("there is no demonstration to train on.")
                    decisions = [
                        self.adapter.demonstrate(self.adapter.encode(seen), action, derive_seed(seed, draw, turn))
                        for turn, (seen, action) in enumerate(task.demonstrations)
                    ]
                groups.append(Group(task, draw, [Episode(decisions)]))
            except PromptTooLong as error:
                log.warning("Skipping %s", error)
        return groups

    def _start(self, envs: EnvPool, actors: Sequence[_Actor], watch: str) -> None:
        firsts: dict[int, Observation] = {}
        outcomes = envs.run([Call(actor.seat, "start", (actor.group.task.seed, watch)) for actor in actors])
        for actor, outcome in zip(actors, outcomes, strict=True):
            _take(actor, outcome)
            if outcome.observation is not None:
                task = actor.group.task
                task.observation, task.label = firsts.setdefault(actor.group.draw, outcome.observation), outcome.label
                if not (self._warned_of_starts or outcome.observation.same_as(task.observation)):
                    self._warned_of_starts = True
                    log.warning(
                        "env=%s gave two different first observations for seed %d. A group's episodes must share "
                        "their start, or luck is taken for skill. Make reset() depend on its seed alone.",
                        envs.config.name,
                        task.seed,
                    )

    def _step(self, envs: EnvPool, actors: Sequence[_Actor]) -> None:
        outcomes = envs.run([Call(actor.seat, "act", (actor.episode.decisions[-1].action,)) for actor in actors])
        for actor, outcome in zip(actors, outcomes, strict=True):
            _take(actor, outcome)
            if outcome.observation is None and outcome.taken:
                actor.episode.decisions[-1] = self.adapter.shorten(actor.episode.decisions[-1], outcome.taken)

    def _encode(self, actors: Sequence[_Actor], groups: list[Group]) -> list[tuple[_Actor, Any]]:
        """Each actor with its prompt. Neighbours that see the same, pixels included, share one."""
        turns: list[tuple[_Actor, Any]] = []
        for actor in actors:
            seen, before = actor.observation, turns[-1][0] if turns else None
            if seen is None or actor.group not in groups:
                actor.observation = None
            elif before and before.group is actor.group and before.observation and seen.same_as(before.observation):
                turns.append((actor, turns[-1][1]))
            else:
                try:
                    with blaming(actor.group.task.name):
                        turns.append((actor, self.adapter.encode(seen)))
                except PromptTooLong as error:
                    _fail(actor, str(error))
                    if not self.envs:
                        groups.remove(actor.group)
        return turns

    def _decide(self, model: nn.Module, turns: Sequence[tuple[_Actor, Any]], sampling: Sampling, seed: int) -> None:
        seeds = [derive_seed(seed, one.group.draw, one.index, len(one.episode.decisions)) for one, _ in turns]
        decisions = self.adapter.sample(model, [prompt for _, prompt in turns], replace(sampling, seeds=seeds))
        _check_decisions(self.adapter, decisions, len(turns))
        for (actor, _), decision in zip(turns, decisions, strict=True):
            actor.observation = None
            actor.episode.decisions.append(decision)


def _take(actor: _Actor, outcome: Outcome) -> None:
    """A crashed env is a failed episode: named, counted and left without a reward."""
    if outcome.error:
        _fail(actor, f"{actor.group.task.name}: {outcome.error}")
    else:
        actor.observation = outcome.observation
        outcome.add_to(actor.episode)


def _fail(actor: _Actor, reason: str) -> None:
    log.warning("Skipping %s", reason)
    actor.observation, actor.episode.reward, actor.episode.success, actor.episode.error = None, None, None, reason


def _check_decisions(adapter: ModelAdapter, decisions: Sequence[Decision], count: int) -> None:
    name = f"{type(adapter).__name__}.sample"
    if len(decisions) != count:
        raise UserError(f"{name} returned {len(decisions)} decisions for {count} prompts.")
    for decision in decisions:
        if decision.units < 1 or decision.logprobs is None or decision.logprobs.shape != (decision.units,):
            raise UserError(f"{name} must give each decision one or more units, and logprobs of the shape [units].")
