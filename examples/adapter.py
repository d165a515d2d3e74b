"""A custom adapter: a Gaussian policy over an env's state.

vla-rl check-adapter adapter=examples/adapter.py:Gaussian env=Pendulum-v1 env.max_steps=10
vla-rl train adapter=examples/adapter.py:Gaussian env=Pendulum-v1 optim.lr=3e-3
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

from vla_rl import AdapterConfig, Decision, ModelAdapter, Scores


@dataclass
class GaussianConfig(AdapterConfig):
    width: int = 64


class Gaussian(ModelAdapter):
    """A decision has one unit: the whole action."""

    Config = GaussianConfig

    def fit(self, robots):
        for robot in robots:
            self.fitted = {"states": len(robot.states), "actions": len(robot.actions)}

    def create_model(self):
        width, sizes = self.config.width, self.fitted
        return nn.Sequential(nn.Linear(sizes["states"], width), nn.Tanh(), nn.Linear(width, 2 * sizes["actions"]))

    def encode(self, observation):
        return torch.tensor(observation.state, dtype=torch.float32, device=self.device)

    def distribution(self, model, prompts):
        mean, log_std = model(torch.stack(prompts)).float().chunk(2, -1)
        return Normal(mean, log_std.exp())

    def sample(self, model, prompts, sampling):
        policy = self.distribution(model, prompts)
        noise = np.stack([np.random.default_rng(seed).normal(size=self.fitted["actions"]) for seed in sampling.seeds])
        actions = policy.mean + (not sampling.greedy) * policy.stddev * policy.mean.new_tensor(noise)
        rows = zip(prompts, actions, policy.log_prob(actions).sum(-1, keepdim=True), strict=True)
        return [Decision(prompt, action.cpu().numpy(), 1, logprob, action) for prompt, action, logprob in rows]

    def forward(self, model, decisions, units):
        policy = self.distribution(model, [decision.prompt for decision in decisions])
        actions = torch.stack([decision.data for decision in decisions])
        return Scores(policy.log_prob(actions).sum(-1), policy.entropy().sum(-1))
