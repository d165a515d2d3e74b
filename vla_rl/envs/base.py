"""The interface of an environment."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from vla_rl.config.schema import EnvConfig
from vla_rl.records import Action, Observation


class Transition(NamedTuple):
    observation: Observation
    """All that the policy sees next. For a conversation, that is the whole of it so far."""
    reward: float = 0.0
    done: bool = False
    success: bool | None = None


class Env(ABC):
    """One episode at a time. An episode's reward is the sum over its steps."""

    Config: ClassVar[type[EnvConfig]] = EnvConfig
    """The dataclass behind `env.*`."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def reset(self, seed: int) -> Observation:
        """Begin an episode. The same seed must give the same start, which the episodes of a group share."""

    @abstractmethod
    def step(self, action: Action) -> Transition:
        """Take text, or an array in the robot's units."""

    def close(self) -> None:  # noqa: B027
        """Called when the episode is over."""
