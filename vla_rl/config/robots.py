"""The settings of the built-in robot adapters, which load without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl.config import exports
from vla_rl.config.adapters import AdapterSettings, DecoderConfig, VisionConfig
from vla_rl.config.schema import AdapterConfig, setting


@dataclass
class RobotConfig(AdapterConfig):
    """A setting with `shape=True` is part of the trained model, so it cannot differ from an export's."""

    execute: int | None = setting(None, "Actions of a chunk that are carried out before the next. Unset: all.", low=1)


@dataclass
class HeadedConfig(VisionConfig, DecoderConfig, RobotConfig):
    model: str | None = setting(None, "A VLM's Hub id or folder, or an export. Unset: the small built-in backbone.")
    chunk: int = setting(8, "Actions per decision.", low=1, shape=True)
    width: int = setting(256, "Of the head; a multiple of 32.", low=32, shape=True)
    depth: int = setting(2, "Layers in the head.", low=1, shape=True)
    image_size: int = setting(48, "What the built-in backbone resizes cameras to.", low=8, shape=True)
    state_floor: float = setting(0.01, "The least std that a state dimension is divided by.", above=0, shape=True)
    freeze_backbone: bool = setting(False, "Train the head alone. The VLM then runs once per observation.")


@dataclass
class FlowMatchingConfig(RobotConfig):
    denoising_steps: int = setting(4, "Steps from noise to a chunk.", low=1)
    noise: float = setting(0.5, "Flow-SDE's noise level, times rollout.temperature. RL explores by it.", above=0)
    stochastic: str = setting(
        "all", "Which steps RL samples and trains: all, or one at random.", choices=("all", "one")
    )
    greedy_noise: float = setting(0.0, "The std of the starting noise in greedy decoding.", low=0, free=True)


@dataclass
class ActionTokensConfig(HeadedConfig):
    codec: str = setting("bins", "Even bins, or FAST fitted on the data.", choices=("bins", "fast"), shape=True)
    bins: int = setting(256, "Bins per dimension.", low=2, shape=True)
    vocabulary: int = setting(1024, "The most FAST tokens.", low=1, shape=True)
    decoding: str = setting(
        "auto",
        "In one pass, token by token, or by unmasking. auto is parallel, or autoregressive for FAST.",
        choices=("auto", "parallel", "autoregressive", "unmask"),
        shape=True,
    )
    rounds: int = setting(4, "Passes per chunk when unmasking.", low=1, shape=True)
    soft_labels: float = setting(
        0.01, "In SFT, a bin's label is a Gaussian with this share of the range as std.", low=0
    )


@dataclass
class FlowConfig(HeadedConfig, FlowMatchingConfig):
    predicts: str = setting(
        "action",
        "What the expert outputs. The clean action is easier for a small one.",
        choices=("action", "velocity"),
        shape=True,
    )


@dataclass
class PI0AdapterConfig(VisionConfig, FlowMatchingConfig):
    denoising_steps: int = setting(10, "Steps from noise to a chunk.", low=1)
    stochastic: str = setting(
        "one", "Which steps RL samples and trains: all, or one at random.", choices=("all", "one")
    )
    greedy_noise: float = setting(1.0, "The std of the starting noise in greedy decoding.", low=0, free=True)
    processor: dict[str, Any] = setting({}, "Passed to the processor.")
    freeze_backbone: bool = setting(False, "Train the action expert alone.")


class RobotSettings(AdapterSettings):
    Config: ClassVar[type[AdapterConfig]] = RobotConfig
    reads = "lerobot"
    defaults: ClassVar[dict[str, Any]] = {"loss.clip_high": 0.28}
    kind: ClassVar[str]

    @classmethod
    def defaults_given(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """An export brings its own settings, and a preset that was asked for its own clip."""
        defaults = {
            key: one for key, one in cls.defaults.items() if key != "loss.clip_high" or "loss.name" not in given
        }
        saved = exports.read(str(given.get("adapter.model") or ""), cls.kind, cls.Config).settings
        return defaults | {f"adapter.{name}": value for name, value in saved.items()}


class HeadedSettings(RobotSettings):
    @classmethod
    def defaults_given(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults, sft = super().defaults_given(given), given.get("trainer.name") == "sft"
        if not exports.vlm_in(str(given.get("adapter.model") or "")):
            return defaults | {"optim.lr": 2e-3 if sft else 3e-4, "batch_size": 128, "micro_batch": 1024}
        return defaults if "optim.lr" in given else defaults | {"optim.group_lr.head": 2e-4 if sft else 2e-5}


class ActionTokensSettings(HeadedSettings):
    Config: ClassVar[type[AdapterConfig]] = ActionTokensConfig
    defaults: ClassVar[dict[str, Any]] = HeadedSettings.defaults | {"loss.ratio": "decision"}
    kind = "action_tokens"


class FlowSettings(HeadedSettings):
    Config: ClassVar[type[AdapterConfig]] = FlowConfig
    kind = "flow"


class PI0Settings(RobotSettings):
    Config: ClassVar[type[AdapterConfig]] = PI0AdapterConfig
    defaults: ClassVar[dict[str, Any]] = RobotSettings.defaults | {"adapter.model": "lerobot/pi0_base"}
    kind = "pi0"
