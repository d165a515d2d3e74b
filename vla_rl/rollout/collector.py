"""Lets a policy act on tasks. A question is an episode of one step."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from vla_rl.adapters.base import ModelAdapter
from vla_rl.envs.base import Env
from vla_rl.errors import PromptTooLong, UserError, blaming, describe
from vla_rl.records import Decision, Episode, Group, Observation, Sampling, Task
from vla_rl.rewards.calling import Rewards
from vla_rl.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass
class _Actor:
    """An episode in progress. It is over when it has nothing more to answer."""

    group: Group
    index: int
    observation: Observation | None = None
    env: Env | None = None

    @property
    def episode(self) -> Episode:
        return self.group.episodes[self.index]


@dataclass
class Collector:
    adapter: ModelAdapter
    batch: int
    """The most decisions sampled at once."""
    rewards: Rewards | None = None
    make_env: Callable[[], Env] | None = None

    @property
    def can_reward(self) -> bool:
        return bool(self.rewards or self.make_env)

    def act(self, model: nn.Module, tasks: Mapping[int, Task], size: int, sampling: Sampling, seed: int) -> list[Group]:
        """`size` episodes of each task, by its draw. A task whose prompt is too long gets no group."""
        groups = [Group(task, draw, [Episode() for _ in range(size)]) for draw, task in tasks.items()]
        everyone = [_Actor(group, index, group.task.observation) for group in groups for index in range(size)]
        try:
            for actor in everyone if self.make_env else ():
                self._reset(actor)
            while actors := [actor for actor in everyone if actor.observation is not None]:
                turns = self._encode(actors, groups)
                for start in range(0, len(turns), self.batch):
                    self._decide(model, turns[start : start + self.batch], sampling, seed)
        finally:
            for actor in everyone:
                if actor.env:
                    with _as_failure(actor):
                        actor.env.close()
        return groups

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

    def _reset(self, actor: _Actor) -> None:
        assert self.make_env
        actor.env = self.make_env()
        with _as_failure(actor):
            actor.observation = actor.env.reset(actor.group.task.seed)
            actor.episode.reward = 0.0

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
                    if not actor.env:
                        groups.remove(actor.group)
        return turns

    def _decide(self, model: nn.Module, turns: Sequence[tuple[_Actor, Any]], sampling: Sampling, seed: int) -> None:
        seeds = [derive_seed(seed, one.group.draw, one.index, len(one.episode.decisions)) for one, _ in turns]
        decisions = self.adapter.sample(model, [prompt for _, prompt in turns], replace(sampling, seeds=seeds))
        _check_decisions(self.adapter, decisions, len(turns))
        for (actor, _), decision in zip(turns, decisions, strict=True):
            episode, actor.observation = actor.episode, None
            episode.decisions.append(decision)
            if actor.env:
                with _as_failure(actor):
                    step = actor.env.step(decision.action)
                    episode.reward, episode.success = _finite((episode.reward or 0.0) + step.reward), step.success
                    if not step.done and len(episode.decisions) < actor.env.config.max_steps:
                        actor.observation = step.observation


@contextmanager
def _as_failure(actor: _Actor) -> Iterator[None]:
    """A crashed env is a failed episode: named, counted and left without a reward."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        _fail(actor, f"{actor.group.task.name}: the env raised {describe(error)}")


def _fail(actor: _Actor, reason: str) -> None:
    log.warning("Skipping %s", reason)
    actor.observation, actor.episode.reward, actor.episode.success, actor.episode.error = None, None, None, reason


def _finite(reward: float) -> float:
    if not abs(reward) < float("inf"):
        raise ValueError(f"its reward is {reward}")
    return float(reward)


def _check_decisions(adapter: ModelAdapter, decisions: Sequence[Decision], count: int) -> None:
    name = f"{type(adapter).__name__}.sample"
    if len(decisions) != count:
        raise UserError(f"{name} returned {len(decisions)} decisions for {count} prompts.")
    for decision in decisions:
        if decision.units < 1 or decision.logprobs is None or decision.logprobs.shape != (decision.units,):
            raise UserError(f"{name} must give each decision one or more units, and logprobs of the shape [units].")
