"""Users' own adapters, with answers that a test can work out."""

import threading
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from vla_rl import ModelAdapter


class Doubling(ModelAdapter):
    """Its action is twice the state, of two numbers. The prompt chooses a fault."""

    entered: ClassVar = threading.Event()
    released: ClassVar = threading.Event()

    def create_model(self):
        return nn.Linear(1, 1)

    def encode(self, observation):
        return observation

    def sample(self, model, prompts, sampling):
        raise NotImplementedError

    def forward(self, model, decisions, units):
        raise NotImplementedError

    def predict(self, model, prompts, sampling):
        texts = [prompt.text for prompt in prompts]
        if "slow" in texts:
            self.entered.set()
            self.released.wait()
        if "crash" in texts:
            raise RuntimeError("the arm fell off")
        actions = torch.tensor(np.stack([prompt.state for prompt in prompts])) @ (2 * torch.eye(2))
        odd = {"talk": {"completion": "hello"}, "nan": {"actions": [np.nan, 0]}}
        return [odd.get(text, {"actions": row, "heard": text}) for text, row in zip(texts, actions, strict=True)]
