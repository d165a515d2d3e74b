"""Sources hand the trainer finished groups. Fresh rollouts and recorded demonstrations differ only here."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence

from vla_rl.config.schema import Config
from vla_rl.data_backends.base import DataBackend
from vla_rl.errors import UserError
from vla_rl.parallel.policy import Policy
from vla_rl.records import Batch, Decision, Group, Sampling, Task
from vla_rl.rollout import recorded
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.stream import TaskStream
from vla_rl.tally import Tally

MAX_SKIPPED_IN_A_STEP = 200


def sampling_of(config: Config) -> Sampling:
    rollout = config.rollout
    return Sampling(
        (), rollout.temperature, rollout.top_k, rollout.top_p, rollout.max_new_tokens, rollout.min_new_tokens
    )


class Source(ABC):
    """Draws tasks for all ranks alike, and makes this rank's share of them into groups."""

    is_recorded = False
    """Whether another policy than the present one drew the samples."""

    def __init__(self, config: Config, policy: Policy, collector: Collector, data: DataBackend) -> None:
        self.config, self.policy, self.collector, self.world = config, policy, collector, policy.world
        self.stream = TaskStream(data.training(), config.seed, data.workers)
        self._skipped_at_first = data.skipped

    @property
    @abstractmethod
    def size(self) -> int:
        """Groups per step, over all ranks."""

    @property
    def refills(self) -> int:
        """Rounds in which flat groups are replaced."""
        return 0

    @abstractmethod
    def make(self, draws: Sequence[int], tally: Tally) -> list[Group]:
        """The groups of these draws, less those that are skipped. All ranks call this together."""

    @abstractmethod
    def make_spare(self, draws: Sequence[int]) -> list[Group]:
        """As `make`, for the sake of any one decision: unrewarded and uncounted."""

    def next(self, tally: Tally) -> Batch:
        mine: list[Group] = []
        kept: list[int] = []
        usable: list[int] = []
        rounds = skipped = 0
        while len(kept) < self.size and rounds <= self.refills:
            # A round goes on until it has replaced its skipped rows.
            missing = self.size - len(kept)
            while missing:
                groups = self.make(self.world.share(self.stream.take(missing)), tally)
                mine += groups
                facts = [(group.draw, group.flat, _first_decision([group]) is not None) for group in groups]
                everyone = sorted(fact for part in self.world.gather(facts) for fact in part)
                kept += [draw for draw, flat, _ in everyone if not (flat and self.refills)]
                usable += [draw for draw, _, acted in everyone if acted]
                missing -= len(everyone)
                skipped += missing
                if skipped > MAX_SKIPPED_IN_A_STEP + self.size:
                    with self.world.together():
                        raise UserError(f"{skipped} prompts in a step were too long. Raise adapter.max_prompt_tokens.")
            rounds += 1
        self.stream.prefetch(self.world.share(range(self.stream.drawn, self.stream.drawn + self.size)))
        tally.peak("skipped_rows", skipped)
        tally.peak("epoch", self.stream.drawn / len(self.stream.tasks))

        spare = _first_decision(mine)
        if usable and not all(self.world.gather(spare is not None)):
            spare = _first_decision([*mine, *self.make_spare([] if spare else usable[:1])])
        return Batch([group for group in mine if group.draw in kept], kept, spare, self.is_recorded)

    def tasks(self, draws: Sequence[int]) -> dict[int, Task]:
        return {draw: self.stream.task(draw) for draw in draws}


def _first_decision(groups: Sequence[Group]) -> Decision | None:
    return next((one for group in groups for episode in group.episodes for one in episode.decisions), None)


class Rollouts(Source):
    """Samples from the policy as it is now."""

    @property
    def size(self) -> int:
        return self.config.rollout.groups

    @property
    def refills(self) -> int:
        return self.config.rollout.refills

    def _act(self, draws: Sequence[int], size: int) -> list[Group]:
        sampling, seed = sampling_of(self.config), self.config.seed
        return self.policy.infer(lambda model: self.collector.act(model, self.tasks(draws), size, sampling, seed))

    def make(self, draws: Sequence[int], tally: Tally) -> list[Group]:
        with tally.timed("sample", self.world.wait_for_device):
            groups = self._act(draws, self.config.rollout.group_size)
        with tally.timed("reward", self.world.wait_for_device), self.world.together():
            self.collector.reward(groups)
        _count_groups(groups, tally)
        return groups

    def make_spare(self, draws: Sequence[int]) -> list[Group]:
        return self._act(draws, 1)


class Traces(Rollouts):
    """Samples that were drawn and rewarded elsewhere."""

    is_recorded = True

    def make(self, draws: Sequence[int], tally: Tally) -> list[Group]:
        with tally.timed("encode", self.world.wait_for_device):
            groups = self.make_spare(draws)
        _count_groups(groups, tally)
        tally.peak("skipped_traces", self._skipped_at_first)
        return groups

    def make_spare(self, draws: Sequence[int]) -> list[Group]:
        with self.world.together():
            return recorded.replay(self.policy.adapter, self.tasks(draws), sampling_of(self.config))


class Demonstrations(Source):
    """Recorded answers, for SFT."""

    @property
    def size(self) -> int:
        return self.config.batch_size

    def make(self, draws: Sequence[int], tally: Tally) -> list[Group]:
        with tally.timed("encode", self.world.wait_for_device):
            groups = self.make_spare(draws)
        for group in groups:
            _count_length(group.episodes[0].units, tally)
        return groups

    def make_spare(self, draws: Sequence[int]) -> list[Group]:
        with self.world.together():
            return recorded.demonstrate(self.policy.adapter, self.tasks(draws), self.config.seed)


def _count_groups(groups: Sequence[Group], tally: Tally) -> None:
    for group in groups:
        count_episodes(group, tally)
        tally.count("samples", len(group.episodes))
        tally.mean("flat_share", group.flat)
        if len(group.scored) > 1:
            tally.mean("reward_std", statistics.stdev(group.scored))


def count_episodes(group: Group, tally: Tally) -> None:
    """Add a group's rewards, lengths and failures to the metrics."""
    for episode in group.episodes:
        _count_length(episode.units, tally)
        tally.mean("truncated_share", any(decision.truncated for decision in episode.decisions))
        tally.count("failed", episode.error is not None)
        if episode.error:
            tally.failures.append(episode.error)
        if group.task.observation.tools:
            tally.count("tool_calls", sum(len(getattr(one.action, "tool_calls", ())) for one in episode.decisions))
            tally.count("malformed_tool_calls", len(episode.tool_errors))
        values = {"reward": episode.reward, "success": episode.success}
        values |= {f"reward/{name}": value for name, value in episode.rewards.items()}
        if group.task.label:
            values[f"success/{group.task.label}"] = episode.success
        for name, value in values.items():
            if value is not None:
                tally.mean(name, value)
        tally.mean("unscored_share", episode.reward is None)
    for name, value in group.figures:
        tally.mean(f"logged/{name}", value)


def _count_length(units: int, tally: Tally) -> None:
    tally.count("tokens", units)
    tally.mean("length/mean", units)
    tally.peak("length/max", units)
