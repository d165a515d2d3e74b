"""`validate`: score a run, or an untrained model, on held-out tasks."""

import logging
from collections.abc import Sequence
from typing import Any

from vla_rl.commands import assembly
from vla_rl.errors import UserError
from vla_rl.parallel.world import World
from vla_rl.rollout.validation import validate

log = logging.getLogger(__name__)


def run(arguments: Sequence[str], world: World) -> list[dict[str, Any]]:
    config = assembly.configure(arguments, world)
    with world.together():
        assembly.refuse_output(arguments)
        adapter, data = assembly.make_adapter(config, world), assembly.make_data(config)
        collector = assembly.make_collector(config, adapter, data)
        if not (tasks := data.held_out()):
            log.info("The data has no held-out part, so its own rows are scored, trained on or not.")
            tasks = data.training()
        if not (collector.can_reward or tasks[0].demonstrations):
            raise UserError("There is nothing to score: set reward=, or give rows with a completion.")
    policy = assembly.load_policy(config, adapter, world)
    return [validate(config, policy, collector, assembly.limited(config, data, tasks))]
