"""Lets a policy act on tasks. A question is an episode of one step."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from typing import Any

from torch import nn

from vla_rl.adapters.base import ModelAdapter
from vla_rl.envs.pool import EnvPool
from vla_rl.envs.seats import Call, Outcome
from vla_rl.errors import PromptTooLong, UserError, blaming
from vla_rl.parallel import wire
from vla_rl.parallel.memory import explained, retried
from vla_rl.records import Decision, Episode, Group, Observation, Sampling, Task
from vla_rl.rewards.calling import Rewards
from vla_rl.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Actor:
    """An episode in progress."""

    group: Group
    index: int
    observation: Observation | None
    """What it has yet to answer."""
    paused: Decision | None = None
    """The answer so far."""
    seat: int = -1

    @property
    def over(self) -> bool:
        return self.observation is None

    @property
    def episode(self) -> Episode:
        return self.group.episodes[self.index]

    @property
    def last(self) -> Decision | None:
        return self.episode.decisions[-1] if self.episode.decisions else None

    def forget(self) -> None:
        """Drop what holds only for the present weights."""
        for decision in filter(None, (self.last, self.paused)):
            decision.memory = None


@dataclass
class Collector:
    adapter: ModelAdapter
    batch: int
    """The most episodes in progress, unless one group has more, and the most decisions sampled at once."""
    rewards: Rewards | None = None
    envs: EnvPool | None = None
    tick: Callable[[], None] = lambda: None
    """Called whenever it has got further."""
    version: int = 0
    """Of the weights that it samples from."""
    _fits: int = sys.maxsize
    """The most decisions at once that have not run out of memory."""
    _seats: set[int] = field(default_factory=set)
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
        groups, draws, together = [], list(tasks), max(1, self.batch // size)
        for start in range(0, len(draws), together):
            some, actors = self.begin({draw: tasks[draw] for draw in draws[start : start + together]}, size, watch)
            while actors:
                actors = self.turn(model, actors, sampling, seed)
            groups += some
        return self.answered(groups)

    def answered(self, groups: Sequence[Group]) -> list[Group]:
        """Without the questions that were too long."""
        return [group for group in groups if self.envs or group.episodes[0].decisions]

    def close(self) -> None:
        for part in (self.envs, self.rewards):
            if part:
                part.close()

    def tell_rewards(self, step: int) -> None:
        """Which step is in the making."""
        if self.rewards:
            self.rewards.trainer_state.global_step = step - 1

    def reward(self, groups: Sequence[Group]) -> None:
        """Score answers to questions. An env has rewarded its episodes already."""
        if self.rewards:
            columns = [self.adapter.reward_columns(group.episodes[0].decisions[0].prompt) for group in groups]
            self.rewards.score(groups, columns)

    def begin(self, tasks: Mapping[int, Task], size: int, watch: str = "") -> tuple[list[Group], list[Actor]]:
        """Empty groups, and an actor for each episode that has started."""
        groups = [Group(task, draw, [Episode() for _ in range(size)]) for draw, task in tasks.items()]
        actors = [Actor(group, index, group.task.observation) for group in groups for index in range(size)]
        if self.envs:
            self._seat(actors)
            self._start(self.envs, actors, watch)
        return groups, self._still_going(actors)

    def turn(self, model: nn.Module, actors: Sequence[Actor], sampling: Sampling, seed: int) -> list[Actor]:
        """Each actor answers, or writes on until it pauses. Returns those whose episodes go on."""
        turns, earlier = self._encode(actors), [actor.last for actor in actors if actor.last]
        answering = [actor for actor, _ in turns]
        while turns:
            turns = turns[self._decide_some(model, turns, replace(sampling, continues=bool(self.envs)), seed) :]
        for decision in earlier:
            decision.memory = None
        if self.envs:
            self._step(self.envs, [actor for actor in answering if not actor.paused])
        return self._still_going(actors)

    def replay(self, actors: Sequence[Actor]) -> bool:
        """Bring envs to where these saved actors' were, by seed and actions. Says whether all got there."""
        if not self.envs:
            return True
        self._seat(actors)
        histories = {
            one.seat: [Call(one.seat, "start", (one.group.task.seed, ""))]
            + [Call(one.seat, "act", (decision.action,)) for decision in one.episode.decisions]
            for one in actors
        }
        seen: dict[int, Observation | None] = {}
        for calls in zip_longest(*histories.values()):
            going = [call for call in calls if call]
            seen |= {call.seat: outcome.observation for call, outcome in zip(going, self.envs.run(going), strict=True)}
            self.tick()
        # Through the wire, as the saved one came: an image's class and metadata would tell them apart.
        now = wire.decode(wire.encode([seen[actor.seat] for actor in actors]))
        if all(new and old.observation and new.same_as(old.observation) for new, old in zip(now, actors, strict=True)):
            return True
        self._seats -= set(histories)
        return False

    def _seat(self, actors: Sequence[Actor]) -> None:
        """In the lowest free seats, so that envs are used again. Carried episodes keep theirs during validation."""
        free = (seat for seat in count() if seat not in self._seats)
        for actor, seat in zip(actors, free, strict=False):
            actor.seat = seat
            self._seats.add(seat)

    def _still_going(self, actors: Sequence[Actor]) -> list[Actor]:
        self.tick()
        for actor in actors:
            if actor.over:
                actor.forget()
                self._seats.discard(actor.seat)
        return [actor for actor in actors if not actor.over]

    def _start(self, envs: EnvPool, actors: Sequence[Actor], watch: str) -> None:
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

    def _step(self, envs: EnvPool, actors: Sequence[Actor]) -> None:
        outcomes = envs.run([Call(actor.seat, "act", (actor.episode.decisions[-1].action,)) for actor in actors])
        for actor, outcome in zip(actors, outcomes, strict=True):
            _take(actor, outcome)
            if outcome.observation is None and outcome.taken:
                whole = actor.episode.decisions.pop()
                actor.episode.decisions.append(self.adapter.shorten(whole, outcome.taken))
                actor.episode.decisions[-1].version = whole.version

    def _encode(self, actors: Sequence[Actor]) -> list[tuple[Actor, Any]]:
        """Each actor that has something to answer, with its prompt.

        Siblings that have seen the same so far, pixels included, share one prompt and come together.
        """
        kin: dict[tuple[int, int], list[tuple[Observation, list[Actor]]]] = {}
        turns = [(actor, self.adapter.resume(actor.paused)) for actor in actors if actor.paused]
        for actor in actors:
            if (seen := actor.observation) is not None and not actor.paused:
                sights = kin.setdefault((actor.group.draw, id(actor.last and actor.last.prompt)), [])
                if (alike := next((some for other, some in sights if seen.same_as(other)), None)) is None:
                    sights.append((seen, alike := []))
                alike.append(actor)
        for seen, alike in (sight for sights in kin.values() for sight in sights):
            try:
                with blaming(alike[0].group.task.name):
                    last = alike[0].last
                    prompt = self.adapter.follow(last, seen) if last else self.adapter.encode(seen)
                turns += [(actor, prompt) for actor in alike]
            except PromptTooLong as error:
                (_cut_short if alike[0].last else _fail)(alike, str(error))
        return turns

    def _decide_some(self, model: nn.Module, turns: Sequence[tuple[Actor, Any]], sampling: Sampling, seed: int) -> int:
        """As many of the first turns as fit. Seeds go with the turns, so fewer at once give the same decisions."""

        def attempt() -> list[Decision]:
            some = turns[: min(self.batch, self._fits)]
            seeds = [derive_seed(seed, one.group.draw, one.index, len(one.episode.decisions)) for one, _ in some]
            decisions = self.adapter.sample(model, [prompt for _, prompt in some], replace(sampling, seeds=seeds))
            _check_decisions(self.adapter, decisions, len(some))
            return decisions

        def shrink() -> bool:
            if (failed := min(self.batch, self._fits, len(turns))) > 1:
                self._fits = failed // 2
                log.warning("Out of memory. This rank goes on sampling %d at once (rollout.batch).", self._fits)
            return failed > 1

        remedy = "Lower rollout.max_new_tokens, or use shorter prompts or smaller images."
        if sampling.continues or sampling.pause_after:
            remedy += " Episodes in progress hold memory too: lower rollout.batch, or with rounds add ranks."
        with explained("sampling one decision", remedy):
            decisions = retried(attempt, shrink)
        self.tick()
        for (actor, _), decision in zip(turns, decisions, strict=False):
            decision.version = actor.paused.version if actor.paused else self.version
            actor.paused = decision if decision.paused else None
            if not decision.paused:
                actor.observation = None
                actor.episode.decisions.append(decision)
        return len(decisions)


def _take(actor: Actor, outcome: Outcome) -> None:
    """A crashed env is a failed episode: named, counted and left without a reward."""
    if outcome.error:
        _fail([actor], f"{actor.group.task.name}: {outcome.error}")
    else:
        actor.observation = outcome.observation
        outcome.add_to(actor.episode)


def _fail(actors: Sequence[Actor], reason: str) -> None:
    log.warning("Skipping %s", reason)
    for actor in actors:
        actor.observation, actor.episode.reward, actor.episode.success, actor.episode.error = None, None, None, reason


def _cut_short(actors: Sequence[Actor], reason: str) -> None:
    """As by `env.max_steps`. Episodes that run long tend to be losing, so leaving them out would flatter the policy."""
    log.warning("Ending %s", reason)
    for actor in actors:
        actor.observation, actor.episode.decisions[-1].truncated = None, True
        actor.episode.notes["ended"] = reason


def _check_decisions(adapter: ModelAdapter, decisions: Sequence[Decision], prompts: int) -> None:
    name = f"{type(adapter).__name__}.sample"
    if len(decisions) != prompts:
        raise UserError(f"{name} returned {len(decisions)} decisions for {prompts} prompts.")
    for decision in decisions:
        if decision.units < 1 or decision.logprobs is None or decision.logprobs.shape != (decision.units,):
            raise UserError(f"{name} must give each decision one or more units, and logprobs of the shape [units].")
