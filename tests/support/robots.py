"""Robots, recordings and settings for the tests of robot policies."""

from pathlib import Path

import numpy as np
import torch
import transformers as tf

from tests.support import tiny
from vla_rl import Observation, Recording, Robot
from vla_rl.config.loading import load_config
from vla_rl.envs.pool import EnvPool

SIMS = Path(__file__).with_name("sims.py")
RAIL = [f"env={SIMS}:Rail", "env.workers=0"]
SMALL = ["adapter.chunk=4", "adapter.width=32", "adapter.image_size=12"]
TOKENS = ["adapter=action_tokens", *SMALL, "adapter.bins=9"]
HEADS = {
    "parallel": TOKENS,
    "unmask": [*TOKENS, "adapter.decoding=unmask", "adapter.rounds=3"],
    "autoregressive": [*TOKENS, "adapter.decoding=autoregressive"],
    "fast": [*TOKENS, "adapter.codec=fast", "adapter.vocabulary=80"],
    "flow": ["adapter=flow", *SMALL],
    "flow, one step": ["adapter=flow", *SMALL, "adapter.stochastic=one", "adapter.predicts=velocity"],
}


def robot(name="arm", actions="xy", states="abc", cameras=1, low=100, high=200):
    """With two smooth episodes. Each letter names a dimension."""
    random, clock = np.random.default_rng(len(actions)), np.linspace(0, 6, 60)[:, None]
    recordings = [
        Recording(
            random.normal(size=(60, len(states))).astype(np.float32),
            (low + (high - low) * (1 + np.sin(clock + random.uniform(0, 6, len(actions)))) / 2).astype(np.float32),
        )
        for _ in range(2)
    ]
    return Robot(name, f"data.path={name}", list(actions), list(states), list("tw"[:cameras]), recordings)


def seen_by(robot, seed=0, text="go"):
    images = [tiny.picture(seed + camera, (28, 28)) for camera in range(len(robot.cameras))]
    return Observation.ask(text, images, np.random.default_rng(seed).normal(size=len(robot.states)), robot.name)


def pool(*settings):
    return EnvPool(load_config(settings, uses=["env"]).env)


def save_pi0(kind, folder):
    """With the statistics of a published checkpoint, for the rail's sizes."""
    torch.manual_seed(0)
    words = tiny.tokenizer("<image>")
    words.add_special_tokens({"bos_token": "<|im_start|>"})
    box = {"size": {"max_height": 16, "max_width": 16}, "pad_size": {"height": 16, "width": 16}}
    statistics = {"state_mean": [0.1] * 3, "state_std": [2.0] * 3, "actions_mean": [150, 140], "actions_std": [9, 20]}
    if kind == "pi05":
        statistics = {"state_q01": [-3] * 3, "state_q99": [2] * 3, "actions_q01": [100, 120], "actions_q99": [200, 160]}
    images, names = tf.PI0ImageProcessor(**box, image_seq_length=4), kind.upper()
    processor = getattr(tf, f"{names}Processor")(images, words, **statistics, max_state_dim=5, chunk_size=4)
    text = tiny.TEXT | {"model_type": "gemma", "head_dim": 8, "vocab_size": len(processor.tokenizer)}
    vision = {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 8, "vision_use_head": False}
    vlm = {"model_type": "paligemma", "text_config": text, "vision_config": tiny.VISION | vision, "projection_dim": 32}
    config = getattr(tf, f"{names}Config")(
        vlm_config=vlm | {"image_token_index": processor.image_token_id},
        dit_config=text | {"hidden_size": 16},
        chunk_size=4,
        max_action_dim=5,
        **({"max_state_dim": 5} if kind == "pi0" else {}),
    )
    model = getattr(tf, f"{names}ForConditionalGeneration")(config)
    for name, weight in model.named_parameters():
        if "norm.dense." in name:
            torch.nn.init.normal_(weight, std=0.3)  # At zero they would shut the VLM out.
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
