"""`env=metaworld`: several MetaWorld tasks behind one env, with starts that follow from the seed."""

import ctypes.util
import functools
import importlib.util
import os
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from vla_rl.config.schema import EnvConfig, setting
from vla_rl.envs.base import Env, Transition
from vla_rl.errors import UserError, unknown
from vla_rl.records import Action, Observation

LONGEST_EPISODE = 500


@dataclass
class MetaWorldConfig(EnvConfig):
    tasks: list[str] = setting(
        ["reach", "push", "door-open", "drawer-open", "window-open"], "Names without -v3. Starts take them in turn."
    )
    repeat: int = setting(2, "Simulator steps for which each action is held.", low=1, high=LONGEST_EPISODE)
    cameras: list[str] = setting([], "Such as corner2 or gripperPOV. With any, the state is the hand's alone.")
    size: int = setting(96, "The cameras' width and height in pixels.", low=16, high=480)


class MetaWorld(Env):
    """An episode ends at its first success, which is the only reward.

    Without cameras the state is the hand, the gripper, the object and the goal, and the three offsets between them.
    """

    Config = MetaWorldConfig
    action_limits = (-np.ones(4), np.ones(4))
    _idle: ClassVar[dict[str, list[Any]]] = defaultdict(list)
    """Simulators by task. They are slow to build, so the envs of a process pass them around."""

    def __init__(self, config: MetaWorldConfig) -> None:
        super().__init__(config)
        known = [name.removesuffix("-v3") for name in _package().ALL_V3_ENVIRONMENTS]
        for task in config.tasks or [""]:
            if task not in known:
                raise unknown("task in env.tasks", task, known)
        self.cameras, self.fps = config.cameras, 80 / config.repeat
        self._simulator: Any = None

    def reset(self, seed: int) -> Observation:
        self.close()
        self.label = self.config.tasks[seed % len(self.config.tasks)]
        idle = self._idle[self.label]
        self._simulator = idle.pop() if idle else simulator_class(self.label)()
        self._raw = self._simulator.start(seed)
        return self._observe()

    def step(self, action: Action) -> Transition:
        for _ in range(self.config.repeat):
            self._raw, _, _, truncated, info = self._simulator.step(action)
            if (success := bool(info["success"])) or truncated:
                break
        return Transition(self._observe, float(success), success or truncated, success)

    def expert(self) -> np.ndarray:
        policy = importlib.import_module("metaworld.policies").ENV_POLICY_MAP[f"{self.label}-v3"]()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant\\(s\\) may be too high")  # Actions are clipped.
            return policy.get_action(self._raw.copy())  # Some write to their input.

    def render(self) -> Image.Image:
        return self._simulator.photograph("corner3", 192)

    def close(self) -> None:
        if self._simulator is not None:
            self._idle[self.label].append(self._simulator)
            self._simulator = None

    def _observe(self) -> Observation:
        hand, thing, goal = self._raw[:3], self._raw[4:7], self._raw[-3:]
        parts = [self._raw[:4]] if self.cameras else [self._raw[:7], goal, thing - hand, goal - thing, goal - hand]
        images = [self._simulator.photograph(camera, self.config.size) for camera in self.cameras]
        return Observation.ask(self.label.replace("-", " "), images, np.concatenate(parts).astype(np.float32))


@functools.cache
def _package() -> Any:
    if importlib.util.find_spec("metaworld") is None:
        raise UserError("env=metaworld needs its extra: in the project's folder, pip install '.[metaworld]'.")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        for backend, library in (("egl", "EGL"), ("osmesa", "OSMesa")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)
    return importlib.import_module("metaworld")


@functools.cache
def simulator_class(task: str) -> Any:
    """MetaWorld ignores `reset(seed=)`. Seeding it takes private attributes, so its version is pinned."""
    plain = _package().ALL_V3_ENVIRONMENTS[f"{task}-v3"]
    import mujoco

    whole_state = mujoco.mjtState.mjSTATE_INTEGRATION

    class Simulator(plain):  # type: ignore[misc,valid-type]
        settled: ClassVar[dict[int, np.ndarray]] = {}
        """For the latest seed, the physics one step before the hand has come to rest."""

        def __init__(self) -> None:
            super().__init__()
            self._set_task_called = self.seeded_rand_vec = True
            self._freeze_rand_vec = self._partially_observable = False
            del self.sawyer_observation_space
            self._renderers: dict[int, Any] = {}

        def start(self, seed: int) -> np.ndarray:
            self.seed(seed)
            self._start, self._rehearsed = seed, False
            return self.reset()[0]

        def _reset_hand(self, steps: int = 50) -> None:
            """A reset does this twice and throws the first away. The second is the same for a whole group."""
            if self._rehearsed and self._start in self.settled:
                mujoco.mj_setState(self.model, self.data, self.settled[self._start], whole_state)
            elif self._rehearsed:
                super()._reset_hand(steps - 1)
                self.settled.clear()
                self.settled[self._start] = np.empty(mujoco.mj_stateSize(self.model, whole_state))
                mujoco.mj_getState(self.model, self.data, self.settled[self._start], whole_state)
            self._rehearsed = True
            super()._reset_hand(1)

        def photograph(self, camera: str, size: int) -> Image.Image:
            cameras = [self.model.camera(index).name for index in range(self.model.ncam)]
            if camera not in cameras:
                raise unknown("camera in env.cameras", camera, cameras)
            if size not in self._renderers:
                # Antialiasing, shadows and reflections take most of the time without a GPU.
                self.model.vis.quality.offsamples = 0
                self._renderers[size] = mujoco.Renderer(self.model, size, size)
                for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                    self._renderers[size].scene.flags[flag] = False
            self._renderers[size].update_scene(self.data, camera)
            picture = Image.fromarray(self._renderers[size].render())
            return picture.rotate(180) if camera.startswith("corner") else picture  # These hang upside down.

    return Simulator
