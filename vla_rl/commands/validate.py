"""`validate`: score a run, or an untrained model, on held-out tasks."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from vla_rl.commands import assembly, report
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.parallel.world import World
from vla_rl.rollout.showing import show
from vla_rl.rollout.validation import validate
from vla_rl.trainers import checkpoints

log = logging.getLogger(__name__)


def run(arguments: Sequence[str], world: World) -> list[dict[str, Any]]:
    config = assembly.configure(arguments, world)
    with world.together():
        adapter, data = assembly.make_adapter(config, world), assembly.make_data(config)
        collector = assembly.make_collector(config, adapter, data)
    with closing(collector):
        with world.together():
            if not (tasks := data.held_out()):
                log.info("The data has no held-out part, so its own rows are scored, trained on or not.")
                tasks = data.training()
            if not (collector.can_reward or tasks[0].demonstrations):
                raise UserError("There is nothing to score: set reward=, or give rows with a completion.")
            tasks, robots = assembly.limited(config, data, tasks), assembly.robots_of(data, collector)
            if not (collector.envs or data.trajectories()):
                assembly.refuse_output(arguments)
        policy = assembly.load_policy(config, adapter, world, robots)
        result = validate(config, policy, collector, tasks)
        if folder := _folder(config, arguments):
            try:
                result |= show(config, policy, collector, tasks, data.trajectories(), folder)
            except UserError as error:
                log.warning("The scores stand, but there are no videos or plots: %s", error)
            if result.keys() & {"videos", "plots"} and not _has_output(config, arguments):
                report.refresh(folder.parent.parent)
    return [result]


def _has_output(config: Config, arguments: Sequence[str]) -> bool:
    return bool(config.output) and any(argument.startswith("output=") for argument in arguments)


def _folder(config: Config, arguments: Sequence[str]) -> Path | None:
    """Where videos and plots go: `output=`, or else into the run."""
    if config.output and _has_output(config, arguments):
        return Path(config.output).expanduser()
    if not config.run:
        return None
    checkpoint = checkpoints.find_checkpoint("run", config.run)
    in_a_run = checkpoint.absolute().parent.name == "checkpoints"
    return checkpoints.run_of(checkpoint) / "validation" / checkpoint.name if in_a_run else None
