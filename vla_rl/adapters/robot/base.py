"""What every robot adapter does: knowing its robots, real units in and out, and open-loop validation."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.adapters.base import ModelAdapter
from vla_rl.adapters.robot import bodies, open_loop
from vla_rl.adapters.robot.bodies import Body, Statistics
from vla_rl.config import exports
from vla_rl.config.robots import RobotSettings
from vla_rl.errors import UserError, blaming
from vla_rl.records import Action, Decision, Group, Observation, Robot, Sampling, Scores, Task
from vla_rl.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Situation:
    """One encoded observation."""

    body: Body
    inputs: Any
    """The backbone's."""
    state: np.ndarray
    """Normalised, in the robot's own dimensions."""


class RobotAdapter(RobotSettings, ModelAdapter):
    """Subclasses work on normalised chunks [steps, slots], and implement `act`, `score` and `imitate`."""

    @property
    @abstractmethod
    def chunk(self) -> int:
        """Actions per decision."""

    @property
    def executed(self) -> int:
        return self.config.execute or self.chunk

    # Robots and their statistics

    @cached_property
    def bodies(self) -> dict[str, Body]:
        return {name: Body.read(saved) for name, saved in self.fitted["robots"].items()}

    @property
    def width(self) -> int:
        """Slots in the action layout."""
        return len(self.fitted["actions"])

    def fit(self, robots: Sequence[Robot]) -> None:
        if self.executed > self.chunk:
            raise UserError(f"adapter.execute={self.executed} must not exceed the chunk's length, {self.chunk}.")
        self.fitted = self.fitted or self.exported.fitted
        first = not self.fitted
        if first:
            empty: dict[str, Any] = {"robots": {}, "actions": [], "states": [], "cameras": 0}
            self.fitted = empty | self.fixed_layout()
        for name in dict.fromkeys(robot.name for robot in robots):
            same = [robot for robot in robots if robot.name == name]
            if name not in self.fitted["robots"] and (first or any(robot.recordings for robot in same)):
                if not first:
                    known = ", ".join(self.fitted["robots"])
                    log.warning("Adding the robot '%s' to %s. If it is no new one, set data.robot=.", name, known)
                self._add(self.measure(same), same[0], grow=first and not self.fixed_layout())
        if not self.fitted["robots"]:
            raise UserError(
                f"adapter={self.config.name} has no robot or action statistics yet. Give a trained policy with run= "
                "or init=, a LeRobot dataset with data.path=, or an env that has action_limits."
            )
        for robot in robots:
            body = bodies.find_body(self.bodies, robot.name)
            body.check(robot)
            body.warn_of_differences(robot)

    def fixed_layout(self) -> dict[str, Any]:
        """`actions`, `states` and `cameras`, if the model dictates them. Otherwise the first data does."""
        return {}

    def measure(self, robots: Sequence[Robot]) -> Body:
        return bodies.measure(robots, self.action_statistics, self.state_statistics)

    def action_statistics(self, actions: np.ndarray) -> Statistics:
        return bodies.by_percentiles(actions)

    def state_statistics(self, states: np.ndarray) -> Statistics:
        return bodies.by_deviation(states)

    def _add(self, body: Body, robot: Robot, grow: bool) -> None:
        fitted = self.fitted
        actions = bodies.place(robot.actions, fitted["actions"], grow)
        states = bodies.place(robot.states, fitted["states"], grow)
        if grow:
            fitted["cameras"] = max(fitted["cameras"], len(robot.cameras))
        if actions is None or states is None or len(robot.cameras) > fitted["cameras"]:
            raise UserError(
                f"{robot.source} has {len(robot.actions)} action dimensions, {len(robot.states)} state dimensions and "
                f"{len(robot.cameras)} cameras, but the policy has room for {self.width}, {len(fitted['states'])} and "
                f"{fitted['cameras']}. Start a new policy, on data=mix if it is to know several robots."
            )
        body.action.slots, body.state.slots = actions, states
        fitted["robots"][body.name] = asdict(body)
        vars(self).pop("bodies", None)

    # Acting and learning

    @abstractmethod
    def read(self, observation: Observation, state: np.ndarray) -> Any:
        """The model's inputs, given the normalised state."""

    @abstractmethod
    def act(self, model: Any, situations: Sequence[Situation], sampling: Sampling) -> list[Decision]:
        """As `sample`. A decision's action is the `command` of its chunk."""

    @abstractmethod
    def score(self, model: Any, decisions: Sequence[Decision]) -> Scores:
        """As `forward`."""

    @abstractmethod
    def imitate(self, situation: Situation, chunk: np.ndarray, steps: int, seed: int) -> tuple[int, Any]:
        """The units and data of a recorded chunk [steps, own dimensions], of which the first `steps` are real."""

    def encode(self, observation: Observation) -> Any:
        if observation.videos:
            raise UserError(f"adapter={self.config.name} reads cameras as images, not as video.")
        body = bodies.find_body(self.bodies, observation.robot)
        body.check_observation(observation)
        state = body.state.normalise(np.zeros(0) if observation.state is None else np.asarray(observation.state))
        return Situation(body, self.read(observation, state), state)

    def sample(self, model: nn.Module, prompts: Sequence[Any], sampling: Sampling) -> list[Decision]:
        if sampling.top_k or sampling.top_p < 1:
            raise UserError(f"adapter={self.config.name} has no rollout.top_k or top_p. Use rollout.temperature.")
        return self.act(model, prompts, sampling)

    def forward(self, model: nn.Module, decisions: Sequence[Decision], units: slice) -> Scores:
        return self.score(model, decisions)

    def demonstrate(self, prompt: Any, action: Action, seed: int) -> Decision:
        if isinstance(action, str):
            raise UserError(
                f"adapter={self.config.name} can learn text only on a VLM backbone, from rows with no state."
            )
        recorded, size = np.atleast_2d(action)[: self.chunk], len(prompt.body.action.slots)
        if recorded.shape[1] != size or not np.isfinite(recorded).all():
            raise UserError(f"the action must be {size} finite numbers, not {recorded[0].tolist()}.")
        units, data = self.imitate(prompt, self.whole_chunk(prompt.body, recorded), len(recorded), seed)
        return Decision(prompt, recorded, units, data=data)

    def whole_chunk(self, body: Body, actions: np.ndarray) -> np.ndarray:
        """The first chunk of `actions`, normalised. Past the episode's end, the last action is held."""
        return body.action.normalise(actions[np.minimum(np.arange(self.chunk), len(actions) - 1)])

    def command(self, situation: Situation, chunk: np.ndarray) -> np.ndarray:
        """What is carried out of a normalised chunk [steps, own dimensions], in the robot's units."""
        if not np.isfinite(chunk).all():
            raise UserError("The model's actions are not finite. Lower optim.lr, or set precision=fp32.")
        return situation.body.action.restore(chunk[: self.executed])

    def mask(self, body: Body, steps: int) -> np.ndarray:
        """[chunk, slots]: the robot's own dimensions in the first `steps` actions."""
        mask = np.zeros((self.chunk, self.width), bool)
        mask[:steps, body.action.slots] = True
        return mask

    def own(self, situations: Sequence[Situation]) -> Tensor:
        """[situations, 1, slots]: each robot's own dimensions."""
        masks = {body: self.mask(body, 1)[:1] for body in {one.body for one in situations}}
        return self.stack([masks[one.body] for one in situations])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def stack(self, arrays: Sequence[np.ndarray]) -> Tensor:
        return self.tensor(np.stack(arrays))

    def distinct(self, situations: Sequence[Situation]) -> tuple[list[Situation], Tensor]:
        """Each situation once, and for each of those given, its place among them."""
        places = {situation: place for place, situation in enumerate(dict.fromkeys(situations))}
        return list(places), torch.tensor([places[one] for one in situations], device=self.device)

    # Validation

    def evaluate(self, model: nn.Module, groups: Sequence[Group]) -> list[dict[str, float]]:
        recorded = [group for group in groups if open_loop.has_actions(group.task)]
        situations = [group.episodes[0].decisions[0].prompt for group in recorded]
        chunks = self._best_chunks(model, situations, [group.draw for group in recorded])
        figures = {
            group: open_loop.errors(group.task, situation.body, chunk)
            for group, situation, chunk in zip(recorded, situations, chunks, strict=True)
        }
        return [figures.get(group, {}) for group in groups]

    def illustrate(self, model: nn.Module, trajectory: Sequence[Task], path: Path) -> None:
        chunks = []
        for frame, task in enumerate(trajectory[:: self.executed]):
            with blaming(task.name):
                situation = self.encode(task.observation)
            chunks += self._best_chunks(model, [situation], [frame])
        open_loop.plot(trajectory[0], situation.body, chunks, path)

    def _best_chunks(self, model: nn.Module, situations: Sequence[Situation], keys: Sequence[int]) -> list[np.ndarray]:
        sampling = Sampling([derive_seed("open loop", key) for key in keys], temperature=0)
        return [np.asarray(one.action) for one in self.act(model, situations, sampling)] if situations else []

    # Export

    @cached_property
    def exported(self) -> exports.Export:
        """What `adapter.model` holds, if it is an export of ours."""
        export = exports.read(self.config.model, self.kind, self.Config, Body.read)
        export.check(self.config)
        return export

    def export(self, model: nn.Module, path: Path) -> None:
        exports.write(path, self.kind, self.config, self.fitted)

    def load_export(self, path: Path) -> nn.Module:
        if not exports.is_export(path):
            raise UserError(f"{path} has no {exports.ROBOT_FILE}, which holds a robot policy's action statistics.")
        # A new adapter in this one's place, so that nothing cached comes from the other model.
        fresh = type(self)(replace(self.config, model=str(path)), self.device, self.dtype)
        self.__dict__ = vars(fresh) | {"fitted": self.fitted}
        self.fit(())
        return self.create_model()
