"""`data=lerobot`: recorded episodes, as one task per frame."""

import bisect
import hashlib
import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby

import numpy as np

from vla_rl.config.schema import DataConfig, setting
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.data_backends.lerobot.cameras import choose_cameras, find_clips, short_name
from vla_rl.data_backends.lerobot.episodes import Recorded, read_episodes
from vla_rl.data_backends.lerobot.files import HubFolder, open_folder
from vla_rl.data_backends.lerobot.metadata import Metadata
from vla_rl.data_backends.lerobot.pictures import Pictures
from vla_rl.errors import UserError, blaming
from vla_rl.records import Observation, Recording, Robot, Task
from vla_rl.seeds import derive_seed

log = logging.getLogger(__name__)

ACTION_KEYS = ("action", "actions")
STATE_KEYS = ("observation.state", "state")


@dataclass
class LeRobotConfig(DataConfig):
    path: str | None = setting(None, "A LeRobot dataset, v2.0 to v3.0: its folder or its Hub id.", free=True)
    revision: str | None = setting(None, "A Hub dataset's branch, tag or commit.", free=True)
    episodes: list[int] = setting([], "The episodes to use, such as [0,1,5]. Empty: all.")
    holdout: float = setting(0.1, "The share of the episodes to hold out, the same for every seed.", low=0, high=1)
    val_episodes: list[int] = setting([], "The episodes to hold out, in place of data.holdout.")
    cameras: list[str] | None = setting(None, "In order, such as [top,wrist]; [] is none. Unset: all, as declared.")
    state: str | None = setting(None, "The state's column, or none. Unset: observation.state or state.")
    action: str | None = setting(None, "The action's column. Unset: action or actions.")
    robot: str | None = setting(None, "The robot's name. Unset: the dataset's robot_type.")
    workers: int = setting(2, "Threads that decode pictures ahead of their use.", low=0, free=True)


class LeRobotData(DataBackend):
    """Numbers are read and files are checked at the start. A picture is decoded when its frame is drawn."""

    Config = LeRobotConfig
    default_validation_count = 1000

    def __init__(self, config: LeRobotConfig) -> None:
        super().__init__(config)
        if not config.path:
            raise UserError("data=lerobot needs data.path: a dataset's folder or its Hub id.")
        folder = open_folder(config.path, config.revision)
        metadata = Metadata(folder.root)
        self._name = config.path if isinstance(folder, HubFolder) else folder.root.resolve().name
        training, held_out = _split(config, metadata.episodes)
        action, state = _action_key(config, metadata), _state_key(config, metadata)
        episodes = read_episodes(folder, metadata, sorted(training | held_out), action, state)
        self._training = [episode for episode in episodes if episode.index in training]
        self._held_out = [episode for episode in episodes if episode.index in held_out]

        cameras = choose_cameras(folder, metadata, episodes, config.cameras)
        clips = [find_clips(folder, metadata, episodes, key) for key in cameras]
        self._clips = {episode.index: [own[place] for own in clips] for place, episode in enumerate(episodes)}
        self._pictures = Pictures([clip for own in clips for clip in own], folder.root, metadata.fps)
        self.workers = config.workers if cameras else 0
        self._robot = Robot(
            name=config.robot or metadata.robot or "robot",
            source=f"data.path={config.path}",
            actions=metadata.names(action, episodes[0].actions.shape[1]),
            states=metadata.names(state, episodes[0].states.shape[1]),
            cameras=[short_name(key) for key in cameras],
            recordings=[Recording(episode.states, episode.actions) for episode in self._training],
            fps=metadata.fps,
        )

    def training(self) -> Sequence[Task]:
        return self._frames(self._training)

    def held_out(self) -> Sequence[Task]:
        if not self._held_out:
            return []
        # Each episode's frames are shuffled and then spaced evenly, so any prefix holds its share of every episode.
        generator = np.random.RandomState(0)
        places = [(generator.permutation(len(one)) + generator.rand()) / len(one) for one in self._held_out]
        order, frames = np.argsort(np.concatenate(places), kind="stable"), self._frames(self._held_out)
        return LazyTasks(len(order), lambda index: frames[int(order[index])])

    def trajectories(self) -> Sequence[Sequence[Task]]:
        return [LazyTasks(len(episode), partial(self._task, episode)) for episode in self._held_out or self._training]

    def robots(self) -> Sequence[Robot]:
        return [self._robot]

    def columns(self) -> Collection[str]:
        return ("episode", "frame", "previous_action")

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(json.dumps(self._robot.cameras).encode(), digest_size=8)
        for episode in self._training:
            instructions = [(text, len(list(run))) for text, run in groupby(episode.instructions)]
            digest.update(json.dumps([episode.states.shape, episode.actions.shape, instructions]).encode())
            digest.update(episode.states.tobytes() + episode.actions.tobytes())
        return f"{len(self._training)} episodes, {sum(map(len, self._training))} frames, {digest.hexdigest()}"

    def _frames(self, episodes: Sequence[Recorded]) -> Sequence[Task]:
        starts = [0, *accumulate(map(len, episodes))]

        def make(index: int) -> Task:
            place = bisect.bisect_right(starts, index) - 1
            return self._task(episodes[place], index - starts[place])

        return LazyTasks(starts[-1], make)

    def _task(self, episode: Recorded, frame: int) -> Task:
        name = f"{self._name}, episode {episode.index}, frame {frame}"
        with blaming(name):
            images = [self._pictures.get(clip, frame) for clip in self._clips[episode.index]]
        state = episode.states[frame].copy() if self._robot.states else None
        observation = Observation.ask(episode.instructions[frame], images, state, self._robot.name)
        columns = {"episode": episode.index, "frame": frame, "previous_action": episode.actions[max(frame - 1, 0)]}
        return Task(name, observation, columns, [(observation, episode.actions[frame:])])


def _split(config: LeRobotConfig, present: Collection[int]) -> tuple[set[int], set[int]]:
    """The training episodes and the held-out ones."""
    for key, indices in (("episodes", config.episodes), ("val_episodes", config.val_episodes)):
        if missing := [index for index in indices if index not in present]:
            raise UserError(
                f"data.{key}: {config.path} has no episode {missing[0]}. "
                f"Choose among its {len(present)} episodes, from {min(present)} to {max(present)}."
            )
    chosen, held_out = set(config.episodes or present), set(config.val_episodes)
    if not held_out and config.holdout:
        count = min(max(round(config.holdout * len(chosen)), 1), len(chosen) - 1)
        held_out = set(sorted(chosen, key=lambda index: (derive_seed("holdout", index), index))[:count])
    if chosen <= held_out:
        raise UserError("data.val_episodes leaves no episode to train on. Hold fewer out, or add to data.episodes.")
    return chosen - held_out, held_out


def _action_key(config: LeRobotConfig, metadata: Metadata) -> str:
    key = config.action or next((key for key in ACTION_KEYS if key in metadata.features), None)
    if key is None:
        raise UserError(
            f"{config.path} declares no feature {' or '.join(ACTION_KEYS)}. "
            f"Set data.action to one of {', '.join(metadata.features)}."
        )
    return key


def _state_key(config: LeRobotConfig, metadata: Metadata) -> str | None:
    if config.state:
        return None if config.state == "none" else config.state
    key = next((key for key in STATE_KEYS if key in metadata.features), None)
    if key is None and (alike := [key for key in metadata.features if "state" in key]):
        log.warning("%s is read without a state. To use one of %s, set data.state.", config.path, ", ".join(alike))
    return key
