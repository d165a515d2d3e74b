"""The training loop, for every adapter and objective."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from vla_rl.config.schema import Config
from vla_rl.records import Batch
from vla_rl.rollout.sources import Source
from vla_rl.tally import Tally
from vla_rl.trainers import checkpoints
from vla_rl.trainers.health import Health
from vla_rl.trainers.learner import Learner
from vla_rl.trainers.run_folder import RunFolder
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
    data_fingerprint: str
    validate: Callable[[], dict[str, Any]]
    step: int = 0

    def __post_init__(self) -> None:
        self.world = self.learner.world

    def run(self) -> None:
        config, health = self.config, Health(self.world.is_main, self.learner.policy.adapter.dtype, self.config.steps)
        with self.world.together():
            if self.world.is_main:
                self.folder.write_config(config)
                self.folder.rewind(self.step)
        if config.validation.every and self.step == 0:
            self._validate()
        bar = tqdm(total=config.steps, initial=self.step, desc="train", unit="step", disable=not self.world.is_main)
        with bar, logging_redirect_tqdm([logging.getLogger("vla_rl")]):
            while self.step < config.steps:
                metrics, samples, failures = self.train_step()
                if config.validation.every and self._is_due(config.validation.every):
                    metrics |= {f"val/{name}": value for name, value in self._validate().items()}
                self._log("samples", samples)
                self._log("metrics", [metrics])
                with self.world.together():
                    health.check(metrics, failures)
                if self._is_due(config.save.every):
                    self._save()
                bar.set_postfix({k: metrics[k] for k in ("reward", "loss") if metrics[k] is not None}, refresh=False)
                bar.update()

    def train_step(self) -> tuple[dict[str, Any], list[dict[str, Any]], list[str]]:
        """Draw a batch and learn from it. Returns, over all ranks, the metrics, some samples, and why any failed."""
        tally, objective = Tally(), self.learner.objective
        if self.source.collector.rewards:
            self.source.collector.rewards.trainer_state.global_step = self.step
        self.step += 1
        with tally.timed("step", self.world.wait_for_device):
            batch = self.source.next(tally)
            self.learner.update(batch, self.step, tally)
        tally.peak("peak_memory_gb", self.world.peak_memory_gb())

        tallies, samples = zip(*self.world.gather((tally, self._samples(batch))), strict=True)
        metrics: dict[str, Any] = {"step": self.step} | dict.fromkeys(ALWAYS_LOGGED) | Tally.merge(tallies)
        metrics["tokens_per_second"] = metrics["tokens"] / metrics["time/step"]
        rates = self.learner.optimizer.rates(self.step)
        metrics["lr"] = next(iter(rates.values()))
        metrics |= {f"lr/{name}": rate for name, rate in rates.items() if len(rates) > 1}
        if metrics["kl"] is not None and math.isfinite(metrics["kl"]):
            metrics["kl_coefficient"] = objective.kl_coefficient
            drawn = len(batch.draws) * self.config.rollout.group_size
            objective.adapt(metrics["kl"], round(metrics["samples"]) if batch.recorded else drawn)
        in_order = sorted((row for rows in samples for row in rows), key=lambda row: row["group"])
        return metrics, in_order[: self.config.log.samples], [reason for one in tallies for reason in one.failures]

    def _samples(self, batch: Batch) -> list[dict[str, Any]]:
        rows = []
        pairs = [(group, episode) for group in batch.groups for episode in group.episodes]
        for group, episode in pairs[: self.config.log.samples]:
            actions = [decision.action for decision in episode.decisions]
            is_answer = len(actions) == 1 and isinstance(actions[0], str)
            rows.append(
                episode.notes
                | {"step": self.step, "group": group.draw, "task": group.task.name}
                | {"prompt": group.task.observation.text}
                | ({"completion": actions[0]} if is_answer else {"actions": actions})
                | {"reward": episode.reward, "rewards": episode.rewards}
                | ({"error": episode.error} if episode.error else {})
                | ({"tool_errors": episode.tool_errors} if episode.tool_errors else {})
            )
        return rows

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.steps or (every > 0 and self.step % every == 0)

    def _validate(self) -> dict[str, Any]:
        start = time.perf_counter()
        result = self.validate() | {"time": time.perf_counter() - start}
        self._log("validation", [{"step": self.step, **result}])
        figures = ", ".join(f"{name} {result[name]:.3f}" for name in ("reward", "loss") if result.get(name) is not None)
        log.info("Step %d: held-out %s on %d items.", self.step, figures or "nothing scored", result["count"])
        return result

    def _log(self, name: str, rows: list[dict[str, Any]]) -> None:
        with self.world.together():
            if self.world.is_main:
                self.folder.append(name, rows)

    def _tensors(self) -> dict[str, Tensor]:
        reference = self.learner.reference.weights if self.learner.reference else {}
        return (
            self.weights.tensors()
            | {f"optimizer.{name}": tensor for name, tensor in self.learner.optimizer.state().items()}
            | {f"reference.{name}": tensor for name, tensor in reference.items()}
        )

    def _save(self) -> None:
        state = {
            "step": self.step,
            "drawn": self.source.stream.drawn,
            "kl_coefficient": self.learner.objective.kl_coefficient,
            "data": self.data_fingerprint,
            "pretrained": self.weights.fingerprint,
            "fitted": self.learner.policy.adapter.fitted,
        }
        checkpoints.save(self.folder.path, self._tensors(), state, self.config.save.keep, self.world)

    def resume(self, checkpoint: Path) -> None:
        with self.world.together():
            self.weights.check(checkpoint)
            checkpoints.load(checkpoint, self._tensors())
            state = checkpoints.read_state(checkpoint)
        self.step, self.source.stream.drawn = state["step"], state["drawn"]
        self.learner.objective.kl_coefficient = state["kl_coefficient"]
        log.info("Continuing from %s.", checkpoint)
