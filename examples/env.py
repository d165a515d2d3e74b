"""A custom env: a conversation in which the policy finds a number by calling a tool.

vla-rl record env=examples/env.py:Guess output=runs/guesses
vla-rl train adapter=causal_lm trainer=sft data.path=runs/guesses/episodes.jsonl lora.rank=16 output=runs/guess-sft
vla-rl train init=runs/guess-sft env=examples/env.py:Guess lora.rank=16 rollout.max_new_tokens=40
"""

import random
from dataclasses import dataclass

from vla_rl import Env, EnvConfig, Observation, Reply, ToolCall, Transition

GUESS = {
    "type": "function",
    "function": {
        "name": "guess",
        "description": "Says whether the secret is higher or lower.",
        "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
    },
}


@dataclass
class GuessConfig(EnvConfig):
    max_steps: int = 4
    highest: int = 15


class Guess(Env):
    Config = GuessConfig
    in_process = True

    def reset(self, seed):
        self.low, self.high = 1, self.config.highest
        self.secret = random.Random(seed).randint(self.low, self.high)
        self.seen = Observation.ask(f"Find my number from 1 to {self.high}.")
        self.seen.tools = [GUESS]
        return self.seen

    def step(self, action):
        self.seen = self.seen.answered(action)
        if len(action.tool_calls) != 1:
            self.seen = self.seen.then(action.tool_error or "Call guess once.")
            return Transition(self.seen, success=False)
        number = action.tool_calls[0].arguments["number"]
        if number < self.secret:
            self.low, hint = max(self.low, number + 1), "higher"
        elif number > self.secret:
            self.high, hint = min(self.high, number - 1), "lower"
        else:
            return Transition(self.seen, reward=1.0, done=True, success=True)
        self.seen = self.seen.then(hint, role="tool")
        return Transition(self.seen, success=False)

    def expert(self):
        return Reply.calling(ToolCall("guess", {"number": (self.low + self.high) // 2}))
