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

    @property
    def last(self) -> Decision | None:
        return self.episode.decisions[-1] if self.episode.decisions else None


@dataclass
class Collector:
    adapter: ModelAdapter
    batch: int
    """The most episodes in progress, unless one group has more, and the most decisions sampled at once."""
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
        sampling, together = replace(sampling, continues=bool(self.envs)), max(1, self.batch // size)
        for start in range(0, len(groups), together):
            self._play(model, groups[start : start + together], sampling, seed, watch)
        return [group for group in groups if self.envs or group.episodes[0].decisions]

    def close(self) -> None:
        for part in (self.envs, self.rewards):
            if part:
                part.close()

    def reward(self, groups: Sequence[Group]) -> None:
        """Score answers to questions. An env has rewarded its episodes already."""
        if self.rewards:
            columns = [self.adapter.reward_columns(group.episodes[0].decisions[0].prompt) for group in groups]
            self.rewards.score(groups, columns)

    def _play(self, model: nn.Module, groups: Sequence[Group], sampling: Sampling, seed: int, watch: str) -> None:
        places = [(group, index) for group in groups for index in range(len(group.episodes))]
        actors = [_Actor(group, index, seat, group.task.observation) for seat, (group, index) in enumerate(places)]
        if self.envs:
            self._start(self.envs, actors, watch)
        while actors:
            turns, earlier = self._encode(actors), [actor.last for actor in actors if actor.last]
            for start in range(0, len(turns), self.batch):
                self._decide(model, turns[start : start + self.batch], sampling, seed)
            for decision in earlier:
                decision.memory = None
            actors = [actor for actor, _ in turns]
            if self.envs:
                self._step(self.envs, actors)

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

    def _encode(self, actors: Sequence[_Actor]) -> list[tuple[_Actor, Any]]:
        """Each actor that has something to answer, with its prompt.

        Siblings that have seen the same so far, pixels included, share one prompt and come together.
        """
        kin: dict[tuple[int, int], list[tuple[Observation, list[_Actor]]]] = {}
        for actor in actors:
            if (seen := actor.observation) is not None:
                sights = kin.setdefault((actor.group.draw, id(actor.last and actor.last.prompt)), [])
                if (alike := next((some for other, some in sights if seen.same_as(other)), None)) is None:
                    sights.append((seen, alike := []))
                alike.append(actor)
        turns = []
        for seen, alike in (sight for sights in kin.values() for sight in sights):
            try:
                with blaming(alike[0].group.task.name):
                    last = alike[0].last
                    prompt = self.adapter.follow(last, seen) if last else self.adapter.encode(seen)
                turns += [(actor, prompt) for actor in alike]
            except PromptTooLong as error:
                (_cut_short if alike[0].last else _fail)(alike, str(error))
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
        _fail([actor], f"{actor.group.task.name}: {outcome.error}")
    else:
        actor.observation = outcome.observation
        outcome.add_to(actor.episode)


def _fail(actors: Sequence[_Actor], reason: str) -> None:
    log.warning("Skipping %s", reason)
    for actor in actors:
        actor.observation, actor.episode.reward, actor.episode.success, actor.episode.error = None, None, None, reason


def _cut_short(actors: Sequence[_Actor], reason: str) -> None:
    """As by `env.max_steps`. Episodes that run long tend to be losing, so leaving them out would flatter the policy."""
    log.warning("Ending %s", reason)
    for actor in actors:
        actor.observation, actor.episode.decisions[-1].truncated = None, True
        actor.episode.notes["ended"] = reason


def _check_decisions(adapter: ModelAdapter, decisions: Sequence[Decision], count: int) -> None:
    name = f"{type(adapter).__name__}.sample"
    if len(decisions) != count:
        raise UserError(f"{name} returned {len(decisions)} decisions for {count} prompts.")
    for decision in decisions:
        if decision.units < 1 or decision.logprobs is None or decision.logprobs.shape != (decision.units,):
            raise UserError(f"{name} must give each decision one or more units, and logprobs of the shape [units].")
