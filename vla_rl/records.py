"""The plain records that pass between data, adapters, rollouts and the trainer.

A policy sees an `Observation` and makes a `Decision` out of units, each with one log-prob. An `Episode` is a list
of decisions with a reward, and a `Group` holds the episodes that share one task.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

Message = dict[str, Any]
"""`{"role": ..., "content": ...}`. Content is text, or a list of parts whose `type` is text, image or video."""

Action = str | np.ndarray
"""Text, one action [dimensions], or a chunk [steps, dimensions]. Arrays are in the robot's own units."""

ALL_UNITS = slice(None)


class Reply(str):
    """Sampled text that remembers its tokens, so that rewards and later turns get the ids that were drawn."""

    token_ids: tuple[int, ...] = ()


@dataclass
class Video:
    """Frames, and how many of them make a second."""

    frames: list[Image]
    fps: float


@dataclass(eq=False)
class Observation:
    """All that a policy sees at one decision. Image and video parts in `messages` take the media in order."""

    messages: list[Message] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    state: np.ndarray | None = None
    robot: str | None = None
    """Whose state and cameras these are. It matters to a policy that knows several robots."""

    @classmethod
    def ask(
        cls, text: str, images: Sequence[Image] = (), state: np.ndarray | None = None, robot: str | None = None
    ) -> Observation:
        """One user turn, with the images before the text."""
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        return cls([{"role": "user", "content": parts}], list(images), state=state, robot=robot)

    @property
    def text(self) -> str:
        """The text of all messages, one message a line."""
        return "\n".join(message_text(message) for message in self.messages)

    def same_as(self, other: Observation) -> bool:
        """Equal in content, pixels included."""
        same_media = self.images == other.images and self.videos == other.videos
        same_state = np.array_equal(np.asarray(self.state), np.asarray(other.state))
        return self.messages == other.messages and self.robot == other.robot and same_media and same_state


def message_text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass
class Task:
    """One item of a dataset, or one start of an env."""

    name: str
    """How messages refer to it, such as `train.jsonl, line 12`."""
    observation: Observation = field(default_factory=Observation)
    columns: dict[str, Any] = field(default_factory=dict)
    """Passed to reward functions by name."""
    demonstrations: list[tuple[Observation, Action]] = field(default_factory=list)
    """What SFT trains on: one pair for each recorded turn. A robot's action is all the rest of its episode."""
    seed: int = 0
    """Passed to `Env.reset`."""
    label: str = ""
    """The dataset, or the kind of task in an env. Loss and success are also reported by label."""


class Recording(NamedTuple):
    """The numbers of one recorded episode."""

    states: np.ndarray
    """[frames, state dimensions], which may be none."""
    actions: np.ndarray
    """[frames, action dimensions]"""


@dataclass
class Robot:
    """What a dataset or an env says about its robot. Dimensions that have no names are called "0", "1", ..."""

    name: str
    source: str
    """How messages refer to the dataset or env, such as `data.path=demos`."""
    actions: Sequence[str]
    states: Sequence[str]
    cameras: Sequence[str]
    recordings: Sequence[Recording] = ()
    """A dataset's training episodes."""
    limits: tuple[np.ndarray, np.ndarray] | None = None
    """An env's lowest and highest action."""
    fps: float | None = None


class Step(NamedTuple):
    """One step of an env, as it is recorded."""

    observation: Observation
    action: Action
    reward: float


@dataclass(frozen=True)
class Sampling:
    """How to draw decisions. Sample `i` takes all its randomness from `seeds[i]`. Temperature 0 is greedy."""

    seeds: Sequence[int] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    max_new_tokens: int = 256
    min_new_tokens: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


@dataclass(eq=False)
class Decision:
    """One output of a policy. Only the adapter reads `prompt` and `data`."""

    prompt: Any
    """The object that `encode` returned. Siblings hold the very same object."""
    action: Action
    """What the env or the reward receives."""
    units: int
    """How many log-probs the decision has."""
    logprobs: Tensor | None = None
    """[units], as drawn. None for a demonstration."""
    data: Any = None
    """Whatever `forward` needs to score the decision again."""
    truncated: bool = False
    """Cut off by a length limit."""


class Pass(NamedTuple):
    """One forward pass: which decisions, by index, and which of each one's units."""

    rows: Sequence[int]
    units: slice = ALL_UNITS


@dataclass
class Scores:
    """What `forward` returns. Every tensor is [units in the pass]: decision after decision, with no padding."""

    logprobs: Tensor
    entropy: Tensor | None = None
    stats: dict[str, Tensor] = field(default_factory=dict)
    """Averaged over the step's units and logged by name."""


@dataclass(eq=False)
class Episode:
    """One sample. A `reward` of None means that it could not be scored, so it earns no advantage."""

    decisions: list[Decision] = field(default_factory=list)
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Unweighted, by reward function."""
    success: bool | None = None
    error: str | None = None
    """Why the env failed, if it did."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Extra columns for samples.jsonl."""
    frames: list[Image] = field(default_factory=list)
    """One per step, if the episode was filmed."""
    steps: list[Step] = field(default_factory=list)
    """Kept only if the episode was recorded."""

    @property
    def units(self) -> int:
        return sum(decision.units for decision in self.decisions)


@dataclass(eq=False)
class Group:
    """The episodes of one task. `draw` counts the tasks drawn before it, over all ranks."""

    task: Task
    draw: int
    episodes: list[Episode]
    figures: list[tuple[str, float]] = field(default_factory=list)
    """Metrics that reward functions logged."""

    @property
    def scored(self) -> list[float]:
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    @property
    def flat(self) -> bool:
        """No episode did better than another, so the group teaches nothing."""
        return len(set(self.scored)) < 2


@dataclass
class Batch:
    """One rank's share of a step."""

    groups: list[Group]
    draws: list[int]
    """The `draw` of each group in the step, on all ranks, in order."""
    spare: Decision | None
    """What this rank scores, at zero weight, while ranks with more passes finish theirs."""
