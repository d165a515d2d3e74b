"""A VLM with depth and point-cloud encoders that reasons and then acts, in the manner of MobileVLA-R1.

vla-rl train adapter=examples/mobile_vla.py:MobileVLA data=examples/mobile_vla.py:Corridor trainer=sft output=runs/nav
vla-rl train init=runs/nav trust_code=true data=examples/mobile_vla.py:Corridor rollout.max_new_tokens=48
"""

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_model, save_model
from torch import nn

from vla_rl import DataBackend, Observation, Task, UserError, VLMAdapter

TOKENS = 5
"""Four for the depth image, and one for the cloud."""


@dataclass(eq=False)
class Sensed(Observation):
    depth: np.ndarray | None = None
    """[height, width], in metres."""
    points: np.ndarray | None = None
    """[N, 3]"""


class Sensors(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.depth = nn.Sequential(nn.Conv2d(1, 32, 4, 4), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Conv2d(32, width, 1))
        self.each_point = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, width))

    def forward(self, depth, points):
        """[TOKENS, width]"""
        return torch.cat([self.depth(depth[None]).flatten(1).T, self.each_point(points).amax(0, keepdim=True)])


class MobileVLA(VLMAdapter):
    """Each prompt gets ids below 0 of its own, which the embedding layer is made to answer with the sensors' tokens.

    So it does not matter how the prompts are laid out, and a group still shares its prompt.
    """

    def create_model(self):
        model = super().create_model()
        model.sensors = Sensors(model.get_input_embeddings().embedding_dim)
        return model

    def freeze(self, model, lora):
        super().freeze(model, lora)
        model.sensors.requires_grad_(True)

    def lora_layers(self, model):
        return [name for name in super().lora_layers(model) if not name.startswith("sensors.")]

    def new_parameters(self, model):
        return list(model.sensors.parameters())

    def parameter_groups(self, model):
        new = set(self.new_parameters(model))
        groups = {name: [one for one in old if one not in new] for name, old in super().parameter_groups(model).items()}
        return groups | {"sensors": self.new_parameters(model)}

    def encode(self, observation):
        if getattr(observation, "depth", None) is None or getattr(observation, "points", None) is None:
            raise UserError("MobileVLA needs observations with depth and points.")
        # From the content, not from a counter: prompts that other ranks made may share a pass with this one.
        digest = hashlib.blake2b(observation.depth.tobytes() + observation.points.tobytes(), digest_size=7).digest()
        prompt, own = super().encode(observation), torch.arange(TOKENS) - TOKENS * (1 + int.from_bytes(digest))
        end = int((prompt.ids == self.chat.end_of_turn).nonzero()[-1])  # Of the user's turn.

        def inserted(row, new):
            return torch.cat([row[:end], new.to(row), row[end:]])

        marks = {name: inserted(row, torch.zeros(TOKENS)) for name, row in prompt.per_token.items()}
        prompt = replace(prompt, ids=inserted(prompt.ids, own), per_token=marks)
        prompt.sensed = [
            torch.tensor(one, device=self.device).float() for one in (observation.depth, observation.points)
        ]
        return self.within_limit(prompt)

    @contextmanager
    def sensing(self, model, prompts):
        prompts = [prompt.after.prompt if prompt.resumes else prompt for prompt in prompts]
        prompts, layer = list(dict.fromkeys(prompts)), model.get_input_embeddings()
        keys = torch.cat([prompt.ids[prompt.ids < 0] for prompt in prompts]).to(self.device)
        tokens, plain = torch.cat([model.sensors(*prompt.sensed) for prompt in prompts]), layer.forward

        def embed(ids):
            words = plain(ids.clamp(min=0))
            return torch.where(ids[..., None] < 0, tokens[(ids[..., None] == keys).int().argmax(-1)].to(words), words)

        layer.forward = embed
        try:
            yield
        finally:
            del layer.forward

    def sample(self, model, prompts, sampling):
        with self.sensing(model, prompts):
            return super().sample(model, prompts, sampling)

    def forward(self, model, decisions, units):
        with self.sensing(model, [decision.prompt for decision in decisions]):
            return super().forward(model, decisions, units)

    def export(self, model, path):
        sensors = model.sensors
        del model.sensors
        super().export(model, path)
        model.sensors = sensors
        save_model(sensors, path / "sensors.safetensors")

    def load_export(self, path):
        model = super().load_export(path)
        load_model(model.sensors, path / "sensors.safetensors")
        return model


class Corridor(DataBackend):
    """Made-up scenes in the dark. Only the depth shows a wall ahead, and only the cloud the side of the goal."""

    default_reward = "reason_then_act"

    def training(self):
        return [self.scene(seed) for seed in range(32, 288)]

    def held_out(self):
        return [self.scene(seed) for seed in range(32)]

    def scene(self, seed):
        random, blocked, side = np.random.default_rng(seed), seed % 2, 1 if seed // 2 % 2 else -1
        seen = Sensed.ask("Go to the goal.", [Image.new("RGB", (56, 56))])
        seen.depth = random.normal(0.5 if blocked else 3, 0.1, (16, 16))
        seen.points = random.normal([2, 2 * side, 0], 0.2, (32, 3))
        action, velocity = "turn" if blocked else "walk", [1 - blocked, 0, side]
        answer = f"<think>{'wall' if blocked else 'free'}</think><answer>{action} {velocity}</answer>"
        return Task(f"scene {seed}", seen, {"action": action, "velocity": velocity}, [(seen, answer)])
