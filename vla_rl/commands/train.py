"""`train`: start a run, or continue it."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from vla_rl.commands import assembly
from vla_rl.config.checks import check_rewards, check_training
from vla_rl.config.loading import load_config
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, blaming
from vla_rl.parallel.policy import Policy
from vla_rl.parallel.world import World
from vla_rl.rollout.sources import Demonstrations, Rollouts, Traces
from vla_rl.rollout.validation import validate
from vla_rl.trainers import checkpoints, weights
from vla_rl.trainers.learner import Learner
from vla_rl.trainers.loop import Trainer
from vla_rl.trainers.objectives import GRPO, Supervised
from vla_rl.trainers.run_folder import RunFolder

log = logging.getLogger(__name__)


def run(arguments: Sequence[str], world: World) -> list[dict[str, Any]]:
    config = assembly.configure(arguments, world)
    folder = RunFolder(assembly.output_of(config))
    try:
        trainer = build_trainer(config, world, folder)
        with closing(trainer.source.collector):
            trainer.run()
        del trainer  # The export needs its memory.
        latest = checkpoints.list_checkpoints(folder.path)[-1]
        with world.together():
            if world.is_main and not weights.is_export_of(folder.path / "model", latest):
                weights.export(config, assembly.make_adapter(config), latest, folder.path / "model")
    finally:
        folder.release()
    summary: dict[str, Any] = {"run": str(folder.path), "step": checkpoints.read_state(latest)["step"]}
    scores = {row["step"]: row.get("reward", row.get("loss")) for row in folder.read("validation")}
    return [
        summary | {name: scores[step] for name, step in (("before", 0), ("after", summary["step"])) if step in scores}
    ]


def build_trainer(config: Config, world: World, folder: RunFolder) -> Trainer:
    """Everything that a run needs, at its last checkpoint if it has one."""
    sft = config.trainer.name == "sft"
    config.output = str(folder.path)
    with world.together():
        check_training(config)
        adapter, data = assembly.make_adapter(config, world), assembly.make_data(config)
        collector = assembly.make_collector(config, adapter, data)
        held_out, robots = assembly.limited(config, data, data.held_out()), assembly.robots_of(data, collector)
        recorded = not (sft or config.env.name) and bool(data.training()[0].traces)
        check_rewards(config, recorded)
        if sft:
            data.check_demonstrations()
        if config.validation.every and not held_out:
            raise UserError("validation.every needs held-out data: set data.val_path, data.val_split or data.holdout.")
        if not config.init:
            adapter.processor  # noqa: B018  A model that cannot be had should fail before a folder is made.
    with world.together():
        if world.is_main:
            folder.claim(config)
            if config.init and not folder.has_progress:
                _copy_init(config, folder.path / "init")
    with world.together():
        latest = next(reversed(checkpoints.list_checkpoints(folder.path)), None)
        if latest:
            _check_continuation(config, latest, data.fingerprint())
            adapter.fitted = checkpoints.read_state(latest)["fitted"]
        start = weights.Weights.start(config, adapter, folder.path, robots)

    recompute = world.on_cuda if config.activation_checkpointing is None else config.activation_checkpointing
    policy = Policy(adapter, start.model, world, config.parallel.name, recompute)
    objective = Supervised(adapter.extract_loss) if sft else GRPO(config.loss, config.rollout.max_new_tokens)
    source = (Demonstrations if sft else Traces if recorded else Rollouts)(config, policy, collector, data)
    validation = partial(validate, config, policy, collector, held_out)
    with world.together():
        learner = Learner(config, policy, objective, source.is_recorded)
    trainer = Trainer(config, start, source, learner, folder, data.fingerprint(), validation)
    if latest:
        trainer.resume(latest)
    count = sum(weight.numel() for weight in policy.trained().values())
    log.info("Training %s parameters on %d x %s in %s.", f"{count:,}", world.size, world.device.type, adapter.dtype)
    return trainer


def _check_continuation(config: Config, checkpoint: Path, fingerprint: str) -> None:
    state = checkpoints.read_state(checkpoint)
    if state["data"] != fingerprint:
        raise UserError(
            f"The data has changed since {checkpoint}: it was {state['data']} and is now {fingerprint}. "
            "Restore data.path and data.holdout, or start a new run from this one with init= and another output."
        )
    if state["step"] > config.steps:
        raise UserError(f"steps={config.steps}, but {checkpoint} is further already. Raise steps or change output.")


def _copy_init(config: Config, path: Path) -> None:
    """Give the run its own copy of its starting weights: the earlier run may go on, move or be deleted."""
    checkpoint = checkpoints.find_checkpoint("init", config.init or "")
    if weights.is_export_of(finished := checkpoints.run_of(checkpoint) / "model", checkpoint):
        weights.copy_export(finished, path)
    else:
        # The adapter is this run's, which the user has typed or trusted.
        remote = [f"adapter.{key}={value}" for key, value in vars(config.adapter).items() if key == "trust_remote_code"]
        with blaming(f"init={config.init}"):
            earlier = load_config([f"run={checkpoint}", f"adapter={config.adapter.name}", *remote], uses=["adapter"])
        weights.export(earlier, assembly.make_adapter(earlier), checkpoint, path)
