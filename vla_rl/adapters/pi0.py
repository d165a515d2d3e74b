"""`adapter=pi0`: transformers' own PI0 and PI05, so that published checkpoints can be trained on."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor, DynamicCache, GradientCheckpointingLayer

from vla_rl.adapters.robot import backbones, bodies
from vla_rl.adapters.robot.base import Situation
from vla_rl.adapters.robot.bodies import Body, Scale, Statistics
from vla_rl.adapters.robot.experts import Context, take
from vla_rl.adapters.robot.flow_matching import FlowMatching
from vla_rl.config.robots import PI0Settings
from vla_rl.errors import UserError
from vla_rl.records import Decision, Observation, Robot
from vla_rl.text import pretrained

CLASSES = {"pi0": "PI0ForConditionalGeneration", "pi05": "PI05ForConditionalGeneration"}
MAX_CAMERAS = 8


class _Prefix(DynamicCache):
    """The VLM's keys and values. Using them leaves them as they are, so steps can share them and be recomputed."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.given, self.written = tensors, dict[int, tuple[Tensor, Tensor]]()
        for layer in range(len(tensors) // 2):
            super().update(tensors[2 * layer], tensors[2 * layer + 1], layer)

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.given:
            self.written[layer] = keys, values
            return keys, values
        return torch.cat([self.given[2 * layer], keys], -2), torch.cat([self.given[2 * layer + 1], values], -2)


class PI0Adapter(PI0Settings, FlowMatching):
    @cached_property
    def model_config(self) -> Any:
        with pretrained.loading(self.config.model):
            config = AutoConfig.from_pretrained(self.config.model, trust_remote_code=False)
        if config.model_type not in CLASSES:
            raise UserError(
                f"adapter.model={self.config.model} is a {config.model_type} model, not PI0 or PI05. "
                "To put a new action expert on a VLM, use adapter=flow."
            )
        return config

    @property
    def chunk(self) -> int:
        return self.model_config.chunk_size

    @property
    def is_pi05(self) -> bool:
        return self.model_config.model_type == "pi05"

    # Statistics

    def fixed_layout(self) -> dict[str, Any]:
        states = getattr(self.model_config, "max_state_dim", self.processor.max_state_dim)
        # No dimension has one of these names, so each robot's take the first slots, in order.
        slots = {"actions": self.model_config.max_action_dim, "states": states}
        return {kind: [""] * count for kind, count in slots.items()} | {"cameras": MAX_CAMERAS}

    def action_statistics(self, actions: np.ndarray) -> Statistics:
        return bodies.by_percentiles(actions) if self.is_pi05 else bodies.by_deviation(actions)

    def state_statistics(self, states: np.ndarray) -> Statistics:
        return self.action_statistics(states)

    def measure(self, robots: Sequence[Robot]) -> Body:
        """In an env, a published checkpoint keeps the statistics in its processor."""
        if any(robot.recordings for robot in robots):
            return super().measure(robots)
        body = Body.of(robots[0], self._published("actions"), self._published("state"))
        body.check(robots[0])
        return body

    def _published(self, feature: str) -> Scale:
        low, high, mean, std = (
            getattr(self.processor, f"{feature}_{name}", None) for name in ("q01", "q99", "mean", "std")
        )
        if low is not None and high is not None:
            return Scale.of((np.add(high, low) / 2, np.subtract(high, low) / 2))
        if mean is None or std is None:
            raise UserError(
                f"adapter.model={self.config.model} has no statistics of its {feature}. Run trainer=sft first, or give "
                f"adapter.processor.{feature}_mean and adapter.processor.{feature}_std."
            )
        return Scale.of((np.array(mean), np.array(std)))

    # Building the model

    def load_processor(self) -> Any:
        self.model_config  # noqa: B018  It refuses another kind of model.
        return pretrained.load_processor(AutoProcessor, self.config.model, self.config.processor, False)

    def create_model(self) -> nn.Module:
        cls = getattr(transformers, CLASSES[self.model_config.model_type])
        return pretrained.load_model(cls, self.config.model, False)

    def parameter_groups(self, model: Any) -> dict[str, list[nn.Parameter]]:
        language, vlm = list(model.model.vlm.language_model.parameters()), list(model.model.vlm.parameters())
        return {"language": language, "vision": _without(vlm, language), "head": _without(model.parameters(), vlm)}

    def freeze(self, model: Any, lora: bool) -> None:
        groups, config = self.parameter_groups(model), self.config
        frozen = groups["vision"] if (lora if config.freeze_vision is None else config.freeze_vision) else []
        frozen = groups["vision"] + groups["language"] if config.freeze_backbone else frozen
        unused = getattr(model.model.dit, "embed_tokens", nn.Module()).parameters()
        for weight in (*frozen, *unused):
            weight.requires_grad_(False)

    def get_transformer_layer_cls(self, model: Any) -> set[type[nn.Module]]:
        return {type(layer) for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)}

    def export(self, model: Any, path: Path) -> None:
        """With one robot, its statistics go into the processor too, for plain transformers."""
        super().export(model, path)
        model.save_pretrained(path)
        processor, (body, *others) = copy.copy(self.processor), self.bodies.values()
        for feature, scale in (("actions", body.action), ("state", body.state)):
            centre, spread = np.array(scale.centre), np.array(scale.spread)
            values = {"q01": centre - spread, "q99": centre + spread} if self.is_pi05 else {}
            for name, value in (values | {"mean": centre, "std": spread}).items():
                setattr(processor, f"{feature}_{name}", None if others else value.tolist())
        processor.save_pretrained(path)

    # Acting

    def read(self, observation: Observation, state: np.ndarray) -> tuple[Tensor, Tensor]:
        """Ids and pixels as the processor makes them, except that special tokens in the instruction stay text."""
        if not observation.images:
            raise UserError("adapter=pi0 needs at least one camera.")
        processor, tokenizer = self.processor, self.processor.tokenizer
        states = torch.from_numpy(state)[None] if len(state) else None
        (prompt,) = processor.build_prompts([observation.text], [observation.images], states)
        opening, bos, text = prompt.partition(tokenizer.bos_token)
        ids = tokenizer.encode(opening + bos, add_special_tokens=False)
        ids += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return torch.tensor(ids), processor.image_processor(observation.images, return_tensors="pt")["pixel_values"]

    def count_tokens(self, decisions: Sequence[Decision], units: slice) -> int:
        return sum(len(one.inputs[0]) for one in {one.prompt for one in decisions}) + len(decisions) * self.chunk

    def context(self, model: Any, situations: Sequence[Situation]) -> Context:
        distinct, rows = self.distinct(situations)
        (ids, real), (pixels, cameras) = (
            backbones.padded([one.inputs[part].to(self.device) for one in distinct]) for part in range(2)
        )
        embedded, prefix = model.model.embed_prefix(ids, pixels, cameras), _Prefix()
        hidden = model.model.vlm(
            inputs_embeds=embedded,
            attention_mask=real.long(),
            position_ids=real.cumsum(-1) - 1,
            token_type_ids=torch.zeros_like(ids),
            cache=prefix,
            use_cache=True,
        ).last_hidden_state
        states = self.stack([one.body.state.pad(one.state, len(self.fitted["states"])) for one in distinct])
        # Only keys and values are used, but FSDP gathers a layer for its backward pass when its output's begins.
        anchor = hidden.flatten()[:0].sum()
        tensors = [tensor for _, pair in sorted(prefix.written.items()) for tensor in pair]
        return take((states, real, *tensors[:-1], tensors[-1] + anchor), rows)

    def velocity(self, model: Any, context: Context, x: Tensor, times: Tensor, own: Tensor) -> Tensor:
        states, real, *tensors = context
        state = {} if self.is_pi05 else {"state": states}
        output = model(**state, noise=x, timestep=times.flatten(), attention_mask=real.long(), cache=_Prefix(tensors))
        return output.logits.float()

    def training_time(self, random: np.random.Generator) -> float:
        config = self.model_config
        share = random.beta(config.time_sampling_beta_alpha, config.time_sampling_beta_beta)
        return share * config.time_sampling_scale + config.time_sampling_offset


def _without(weights: Any, others: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    excluded = set(map(id, others))
    return [weight for weight in weights if id(weight) not in excluded]
