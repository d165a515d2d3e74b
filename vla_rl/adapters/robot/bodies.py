"""The robots that a policy knows: each one's statistics, and its place in the layout that all of them share."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vla_rl.errors import UserError, unknown
from vla_rl.records import Observation, Robot

log = logging.getLogger(__name__)

# Percentiles that span less than this share of the 0.05th to 99.95th have missed something rare, such as a gripper
# closing. What is rarer still is taken for a glitch.
MIN_SPAN_OF_PERCENTILES = 0.02
MAX_SHARE_OUTSIDE = 0.25

Statistics = tuple[np.ndarray, np.ndarray]
"""A centre and a spread for each dimension."""


@dataclass
class Scale:
    """Between a robot's units and the model's, and between its dimensions and their slots in the layout."""

    centre: list[float]
    spread: list[float]
    """0 for a constant dimension, which is 0 to the model and decodes to its constant."""
    slots: list[int]

    @classmethod
    def of(cls, statistics: Statistics) -> "Scale":
        centre, spread = statistics
        return cls(centre.tolist(), spread.tolist(), list(range(len(centre))))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.centre), np.array(self.spread)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        centre, spread = self.arrays
        return ((values - centre) / np.where(spread > 0, spread, np.inf)).astype(np.float32)

    def restore(self, values: np.ndarray) -> np.ndarray:
        centre, spread = self.arrays
        return (centre + spread * values).astype(np.float32)

    def pad(self, values: np.ndarray, width: int) -> np.ndarray:
        padded = np.zeros((*values.shape[:-1], width), values.dtype)
        padded[..., self.slots] = values
        return padded


def by_percentiles(values: np.ndarray) -> Statistics:
    """The 1st to the 99th percentile of [frames, dimensions] become -1 to 1."""
    quantiles = np.quantile(values.astype(np.float64), [[0.01, 0.99], [0.0005, 0.9995], [0, 1]], axis=0)
    usual, wide, whole = quantiles
    chosen = np.where(np.ptp(usual, axis=0) < MIN_SPAN_OF_PERCENTILES * np.ptp(wide, axis=0), wide, usual)
    low, high = np.where(np.ptp(chosen, axis=0) == 0, whole, chosen)
    return (high + low) / 2, (high - low) / 2


def by_deviation(values: np.ndarray, floor: float = 0.0) -> Statistics:
    values = values.astype(np.float64)
    return values.mean(0), np.maximum(values.std(0) * (np.ptp(values, axis=0) > 0), floor)


@dataclass(eq=False)
class Body:
    name: str
    action: Scale
    state: Scale
    cameras: list[str]
    action_names: list[str]
    state_names: list[str]
    mean_action: list[float]
    fps: float | None

    @classmethod
    def of(cls, robot: Robot, action: Scale, state: Scale) -> "Body":
        names = list(robot.cameras), list(robot.actions), list(robot.states)
        return cls(robot.name, action, state, *names, action.centre, robot.fps)

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Body":
        scales: dict[str, Any] = {name: Scale(**saved[name]) for name in ("action", "state")}
        return cls(**saved | scales)

    def check(self, robot: Robot) -> None:
        """Refuse a dataset or env that does not fit this body."""
        self._check_sizes(robot.source, len(robot.states), len(robot.cameras), len(robot.actions))
        for kind, theirs, mine in (
            ("cameras", robot.cameras, self.cameras),
            ("actions", robot.actions, self.action_names),
            ("states", robot.states, self.state_names),
        ):
            if list(theirs) != mine and sorted(theirs) == sorted(mine):
                raise UserError(
                    f"{robot.source} has the {kind} {', '.join(theirs)}, but the policy learned them in the order "
                    f"{', '.join(mine)}. Give them in that order."
                )

    def warn_of_differences(self, robot: Robot) -> None:
        """Of those that may be meant."""
        if self.fps and robot.fps and not math.isclose(self.fps, robot.fps, rel_tol=0.05):
            log.warning("The policy learned at %g steps a second, but %s has %g.", self.fps, robot.source, robot.fps)
        if robot.recordings:
            centre, spread = self.action.arrays
            outside = sum((np.abs(one.actions - centre) > 3 * spread + 1e-6).sum(0) for one in robot.recordings)
            shares = outside / np.sum([len(one.actions) for one in robot.recordings])
            if shares.max() > MAX_SHARE_OUTSIDE:
                log.warning(
                    "%.0f%% of the action '%s' in %s lies far outside the statistics of the robot '%s', which are "
                    "kept. To measure new ones, give it another name with data.robot=.",
                    *(100 * shares.max(), robot.actions[shares.argmax()], robot.source, self.name),
                )

    def check_observation(self, seen: Observation) -> None:
        state = np.zeros(0) if seen.state is None else np.asarray(seen.state)
        if state.ndim != 1 or not np.isfinite(state).all():
            raise UserError(f"the state must be a vector of finite numbers, not {state.tolist()}.")
        self._check_sizes("the input", len(state), len(seen.images), len(self.action.slots))

    def _check_sizes(self, source: str, states: int, cameras: int, actions: int) -> None:
        names = f" ({', '.join(self.cameras)})" if self.cameras else ""
        for given, known, what, remedy in (
            (
                actions,
                len(self.action.slots),
                "action dimensions",
                "If they are two robots, name them with data.robot=.",
            ),
            (states, len(self.state.slots), "state dimensions", "Check data.state, env.state or state=."),
            (cameras, len(self.cameras), f"cameras{names}", "Check data.cameras, env.cameras or image=."),
        ):
            if given != known:
                raise UserError(
                    f"The policy's robot '{self.name}' has {known} {what}, but {source} has {given}. {remedy}"
                )


def find_body(bodies: dict[str, Body], name: str | None) -> Body:
    """Datasets and simulators seldom agree on a name, so a policy with one robot takes any."""
    if name in bodies:
        return bodies[name]
    if len(bodies) == 1:
        return next(iter(bodies.values()))
    raise unknown("robot", name or "", bodies, " Name it with env.robot=, data.robot= or, for predict, robot=.")


def measure(
    robots: Sequence[Robot], actions: Callable[[np.ndarray], Statistics], states: Callable[[np.ndarray], Statistics]
) -> Body:
    """One robot, from the training frames of all its datasets. An env has only its action limits to go by."""
    robot, recordings = robots[0], [recording for robot in robots for recording in robot.recordings]
    body = Body.of(robot, _unit(robot.actions), _unit(robot.states))
    for other in robots[1:]:
        body.check(other)
    if recordings:
        recorded_states, recorded_actions = (np.concatenate(part) for part in zip(*recordings, strict=True))
        body.mean_action = recorded_actions.mean(0, np.float64).tolist()
        body.action = Scale.of(actions(recorded_actions))
        body.state = Scale.of(states(recorded_states)) if robot.states else body.state
    elif robot.limits and np.isfinite(robot.limits).all():
        low, high = robot.limits
        body.action = Scale.of(((high + low) / 2, (high - low) / 2))
        body.mean_action = body.action.centre
    else:
        raise UserError(f"{robot.source} has no finite action limits to scale by. Start from SFT, with init=.")
    return body


def _unit(names: Sequence[str]) -> Scale:
    return Scale.of((np.zeros(len(names)), np.ones(len(names))))


def place(names: Sequence[str], layout: list[str], grow: bool) -> list[int] | None:
    """Slots for a robot's dimensions, or None if there is no room.

    A name that the layout has keeps its slot. Others get new slots if it can `grow`, and else any that are left.
    """
    if grow:
        layout += [name for name in names if name not in layout]
    if len(names) > len(layout):
        return None
    left = (slot for slot, name in enumerate(layout) if name not in names)
    return [layout.index(name) if name in layout else next(left) for name in names]
