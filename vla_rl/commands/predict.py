"""`predict`: a policy's output for a prompt, or for each row of a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from vla_rl.adapters.base import ModelAdapter
from vla_rl.commands import assembly
from vla_rl.config.commands import uses_of
from vla_rl.config.schema import Config
from vla_rl.data_backends.conversation import Conversation
from vla_rl.data_backends.prompts import PromptConfig
from vla_rl.errors import UserError, blaming
from vla_rl.parallel.world import World
from vla_rl.plain import plain
from vla_rl.records import Robot, Task
from vla_rl.rollout.validation import validation_sampling
from vla_rl.seeds import derive_seed

WHOLE: dict[str, Any] = {"holdout": 0, "val_path": None, "val_split": None, "val_episodes": []}
"""The data settings that hold nothing out."""


def run(arguments: Sequence[str], world: World) -> Iterator[dict[str, Any]]:
    """Results come in the order of the inputs, as soon as each batch is done."""
    config = assembly.configure(arguments, world, uses := uses_of("predict", arguments))
    with world.together():
        assembly.refuse_output(arguments)
        tasks, robots = _inputs(config, "data" in uses)
        adapter = assembly.make_adapter(config, world)
    policy = assembly.load_policy(config, adapter, world, robots)
    size = config.rollout.batch * world.size
    for start in range(0, len(tasks), size):
        mine = world.share(range(len(tasks))[start : start + size])
        done = world.gather(policy.infer(partial(_predict, config, adapter, tasks, mine)))
        yield from (result for _, result in sorted(pair for part in done for pair in part.items()))


def _inputs(config: Config, reads_data: bool) -> tuple[Sequence[Task], Sequence[Robot]]:
    if config.prompt is not None:
        if reads_data:
            raise UserError("Give prompt= or data.path=, not both.")
        with blaming("prompt="):
            conversation = Conversation.parse(config.prompt, config.image, config.video, Path())
            seen = conversation.load(PromptConfig.video_fps, PromptConfig.video_frames)
        state = None if config.state is None else np.array(config.state, np.float32)
        return [Task("prompt=", replace(seen, state=state, robot=config.robot))], ()
    extras = config.image or config.video or config.state or config.robot
    if extras or not (reads_data or getattr(config.data, "path", None)):
        raise UserError("predict needs prompt=, with any image=, video= or state=, or data.path=.")
    config.data = replace(config.data, **{key: value for key, value in WHOLE.items() if hasattr(config.data, key)})
    data = assembly.make_data(config)
    # A file is predicted whole. A generated task has no end, so its held-out items stand for it.
    return assembly.limited(config, data, data.held_out()) or data.training(), data.robots()


def _predict(
    config: Config, adapter: ModelAdapter, tasks: Sequence[Task], indices: Sequence[int], model: nn.Module
) -> dict[int, dict[str, Any]]:
    prompts = []
    for index in indices:
        task = tasks[index]
        with blaming(task.name):
            prompts.append(adapter.encode(task.observation))
    sampling = replace(validation_sampling(config), seeds=[derive_seed(config.seed, "predict", i) for i in indices])
    return dict(zip(indices, plain(adapter.predict(model, prompts, sampling)) if prompts else [], strict=True))
