"""The training loop, for every adapter and objective."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from vla_rl.config.schema import Config
from vla_rl.parallel.shards import Shard
from vla_rl.rollout.sources import Source
from vla_rl.tally import Tally
from vla_rl.trainers import checkpoints
from vla_rl.trainers.checkpoint_files import Part
from vla_rl.trainers.health import Health
from vla_rl.trainers.interrupts import Interrupts
from vla_rl.trainers.learner import Learner
from vla_rl.trainers.mfu import flop_rates
from vla_rl.trainers.profiling import profiled
from vla_rl.trainers.run_folder import RunFolder
from vla_rl.trainers.samples import Sample, first_samples
from vla_rl.trainers.saver import Saver
from vla_rl.trainers.tracking import Tracking
from vla_rl.trainers.utilisation import GpuMeter
from vla_rl.trainers.weights import Weights

log = logging.getLogger(__name__)

# Every row has these. One that a step did not measure is null.
ALWAYS_LOGGED = ("reward", "loss", "grad_norm", "kl", "logprob_gap")


@dataclass
class Trainer:
    config: Config
    weights: Weights
    source: Source
    learner: Learner
    folder: RunFolder
    saver: Saver
    data_fingerprint: str
    validate: Callable[[], dict[str, Any]]
    step: int = 0
    signal: int = 0
    """The number of the signal that has stopped it."""

    def __post_init__(self) -> None:
        self.world = self.learner.world
        self._tracking, self._gpu = Tracking(), GpuMeter(self.world.device)

    def run(self, interrupts: Interrupts) -> None:
        """To the last step, or until a signal has reached any rank. Either way the last step is saved."""
        with self._tracking:
            with self.world.together():
                if self.world.is_main:
                    self.folder.write_config(self.config)
                    self.folder.rewind(self.step)
                    self._tracking.start(self.config, self.folder)
            try:
                with self.world.progress.expected():
                    self._train(interrupts)
            finally:
                self.saver.wait()  # After an error too: it is the checkpoint to continue from.

    def _train(self, interrupts: Interrupts) -> None:
        config, health = self.config, Health(self.world.is_main, self.learner.policy.adapter.dtype, self.config.steps)
        if config.validation.every and self.step == 0:
            self._validate()
        bar = tqdm(total=config.steps, initial=self.step, desc="train", unit="step", disable=not self.world.is_main)
        with bar, logging_redirect_tqdm([logging.getLogger("vla_rl")]):
            while self.step < config.steps and not self.signal:
                metrics, samples, failures = self.train_step()
                if config.validation.every and self._is_due(config.validation.every):
                    metrics |= {f"val/{name}": value for name, value in self._validate().items()}
                thumbnails = {name: image for sample in samples for name, image in sample.thumbnails.items()}
                self._log(thumbnails, samples=[sample.row for sample in samples], metrics=[metrics])
                with self.world.together():
                    health.check(metrics, failures)
                    self.saver.check()
                self.signal = max(self.world.gather(interrupts.signal or self.source.signal))
                if self._is_due(config.save.every) or self.signal:
                    self.save()
                bar.set_postfix({k: metrics[k] for k in ("reward", "loss") if metrics[k] is not None}, refresh=False)
                bar.update()

    def train_step(self) -> tuple[dict[str, Any], list[Sample], list[str]]:
        """Draw a batch and learn from it. Returns, over all ranks, the metrics, some samples, and why any failed."""
        tally, objective = Tally(), self.learner.objective
        self.step += 1
        with (
            profiled(self.config, self.step, self.world),
            self._gpu.watching(tally),
            tally.timed("step", self.world.wait_for_device),
        ):
            batch = self.source.next(self.step, tally)
            self.learner.update(batch, self.step, tally)
            self.source.weights_changed(self.step, tally)
        tally.peak("peak_memory_gb", self.world.peak_memory_gb())

        mine = first_samples(batch.groups, self.step, self.config.log.samples)
        tallies, samples = zip(*self.world.gather((tally, mine)), strict=True)
        metrics: dict[str, Any] = {"step": self.step} | dict.fromkeys(ALWAYS_LOGGED) | Tally.merge(tallies)
        metrics["tokens_per_second"] = metrics["tokens"] / metrics["time/step"]
        metrics |= flop_rates(self.config, self.learner.policy, metrics.pop("flops"), metrics["time/step"])
        metrics["precision_bits"] = 8 * self.learner.policy.adapter.dtype.itemsize
        rates = self.learner.optimizer.rates(self.step)
        metrics["lr"] = next(iter(rates.values()))
        metrics |= {f"lr/{name}": rate for name, rate in rates.items() if len(rates) > 1}
        if metrics["kl"] is not None and math.isfinite(metrics["kl"]):
            metrics["kl_coefficient"] = objective.kl_coefficient
            drawn = len(batch.draws) * self.config.rollout.group_size
            objective.adapt(metrics["kl"], round(metrics["samples"]) if batch.recorded else drawn)
        in_order = sorted((sample for some in samples for sample in some), key=lambda sample: sample.row["group"])
        return metrics, in_order[: self.config.log.samples], [reason for one in tallies for reason in one.failures]

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.steps or (every > 0 and self.step % every == 0)

    def _validate(self) -> dict[str, Any]:
        start = time.perf_counter()
        result = self.validate() | {"time": time.perf_counter() - start}
        self._log({}, validation=[{"step": self.step, **result}])
        figures = ", ".join(f"{name} {result[name]:.3f}" for name in ("reward", "loss") if result.get(name) is not None)
        log.info("Step %d: held-out %s on %d items.", self.step, figures or "nothing scored", result["count"])
        return result

    def _log(self, thumbnails: dict[str, bytes], **logs: list[dict[str, Any]]) -> None:
        with self.world.together():
            if self.world.is_main and thumbnails:
                self.folder.write_thumbnails(thumbnails)
            for name, rows in logs.items() if self.world.is_main else ():
                self.folder.append(name, rows)
                self._tracking.append(name, rows)

    def parts(self) -> dict[str, Iterable[tuple[str, Shard]]]:
        """This rank's rows of the tensors that a checkpoint holds."""
        return {
            "model": [(name, Shard.of(tensor)) for name, tensor in self.weights.tensors().items()],
            "optimizer": self.learner.optimizer.state(),
            "reference": self.learner.reference.state() if self.learner.reference else (),
        }

    def save(self) -> None:
        with self.world.together():
            drawn, carried = self.source.state()
        state = {
            "step": self.step,
            "drawn": drawn,
            "kl_coefficient": self.learner.objective.kl_coefficient,
            "data": self.data_fingerprint,
            "pretrained": self.weights.fingerprint,
            "fitted": self.learner.policy.adapter.fitted,
        }
        self.saver.save(state, self.parts(), carried)

    def resume(self, checkpoint: Path) -> None:
        with self.world.together():
            checkpoints.load(checkpoint, "model", self.weights.tensors())
            self.learner.optimizer.load(Part(checkpoint, "optimizer").fill)
            if self.learner.reference:
                self.learner.reference.load(Part(checkpoint, "reference").fill)
            state = checkpoints.read_state(checkpoint)
            self.source.restore(state["step"], state["drawn"], checkpoints.read_carried(checkpoint))
        self.step, self.learner.objective.kl_coefficient = state["step"], state["kl_coefficient"]
        log.info("Continuing from %s.", checkpoint)
