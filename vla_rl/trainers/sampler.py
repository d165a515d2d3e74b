"""The loop of a rank that only samples, rewards, and scores under the reference."""

from dataclasses import dataclass
from pathlib import Path

import torch

from vla_rl.config.schema import Config
from vla_rl.parallel import wire
from vla_rl.parallel.link import Link, Round
from vla_rl.parallel.reference import Reference
from vla_rl.parallel.shards import Shard
from vla_rl.records import Batch
from vla_rl.rollout.deliveries import Delivery
from vla_rl.rollout.sources import Rollouts
from vla_rl.tally import Tally
from vla_rl.trainers import checkpoints
from vla_rl.trainers.checkpoint_files import Part
from vla_rl.trainers.interrupts import Interrupts
from vla_rl.trainers.pass_size import PassSize
from vla_rl.trainers.passes import Passes
from vla_rl.trainers.profiling import profiled
from vla_rl.trainers.units import Units
from vla_rl.trainers.utilisation import GpuMeter
from vla_rl.trainers.weights import Weights


@dataclass
class Sampler:
    """The samplers make each step's batch together, as the ranks of a synchronous run do, but ahead of the learners."""

    config: Config
    weights: Weights
    source: Rollouts
    link: Link
    step: int = 0

    def __post_init__(self) -> None:
        config, self.policy, self.world = self.config, self.source.policy, self.source.world
        self._size = PassSize(self.policy.adapter, config.micro_batch, config.micro_tokens)
        self._gpu = GpuMeter(self.world.device)
        with self.world.together():
            self._reference = Reference(self.policy, config.offload.reference) if config.loss.kl else None

    def resume(self, checkpoint: Path) -> None:
        with self.world.together():
            checkpoints.load(checkpoint, "model", self.weights.tensors())
            if self._reference:
                self._reference.load(Part(checkpoint, "reference").fill)
            state = checkpoints.read_state(checkpoint)
            self.step = state["step"]
            self.source.restore(self.step, state["drawn"], checkpoints.read_carried(checkpoint))

    def run(self, interrupts: Interrupts) -> None:
        """Until the learners leave. After the last batch, `Link.close` waits for them."""
        with self.world.progress.expected():
            while self.step < self.config.steps:
                self.step, tally = self.step + 1, Tally()
                with profiled(self.config, self.step, self.world), self._gpu.watching(tally):
                    with tally.timed("sampler_idle", self.world.wait_for_device), self.world.together():
                        is_wanted = self._catch_up()
                    if not all(self.world.gather(is_wanted)):
                        return
                    batch = self.source.next(self.step, tally)
                    self._score_reference(batch, tally)
                tally.peak("peak_memory_gb", self.world.peak_memory_gb())
                with self.world.together():
                    messages = self._pack(batch, tally, interrupts.signal)
                self.link.send(messages)

    def _catch_up(self) -> bool:
        """Wait for weights that are new enough for this step, which is the back-pressure, and take any newer ones.

        The very newest are taken only when they must be. They all but never come in time, and without them a run
        with `rollout.staleness=1` does not depend on timing.
        """
        rollout, source = self.config.rollout, self.source
        while True:
            following = source.version + rollout.send_every - source.version % rollout.send_every
            is_too_old = self.step - 1 - source.version > rollout.staleness
            if not (is_too_old or (self.link.waiting and following < self.step - 1)):
                return not self.link.other_side_left
            if (messages := self.link.receive()) is None:
                return False
            self._take(messages, following)

    def _take(self, messages: Round, version: int) -> None:
        own = {name: Shard.of(weight) for name, weight in self.policy.trained().items()}
        missing = sum(shard.values.numel() for shard in own.values())
        for message in messages:
            sent_version, shards = wire.decode(message)
            for name, rows in shards.items():
                missing -= own[name].take(rows.values, rows.start, len(torch.atleast_1d(rows.values)))
            if sent_version != version:
                raise RuntimeError(f"Weights of version {sent_version} came in place of version {version}.")
        if missing:
            raise RuntimeError(f"The weights of version {version} differ from this model's by {missing} numbers.")
        self.source.version = version

    def _score_reference(self, batch: Batch, tally: Tally) -> None:
        if self._reference:
            units = Units(batch.groups, self.world.device)
            scores = torch.zeros_like(units.old)
            with tally.timed("reference", self.world.wait_for_device), self._reference.swapped_in():
                Passes(self.policy, units, None, self._size, tally).score(range(len(units.decisions)), scores)
            for decision, own in zip(units.decisions, units.by_decision(scores), strict=True):
                decision.reference = own

    def _pack(self, batch: Batch, tally: Tally, signal: int) -> list[bytearray]:
        """Groups are dealt to the learners in turn. The sampler's other news goes to just one."""
        learners, (drawn, carried) = len(self.link.peers), self.source.state()
        messages = []
        for learner in range(learners):
            wanted = batch.draws[learner::learners]
            groups = [group.portable() for group in batch.groups if group.draw in wanted]
            news = (tally, carried) if learner == self.world.rank % learners else (Tally(), {})
            messages.append(wire.encode(Delivery(self.step, batch.draws, groups, drawn, *news, signal)))
        return messages
