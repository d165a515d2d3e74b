"""Adapters that meet faults, or whose decisions are hard to send."""

import os
import signal
import time
from dataclasses import replace

import torch

from tests.support.toys import Flow, Unmask


class Unlucky(Unmask):
    """$FAULT strikes rank $FAULTY_RANK in its $FAULTY_CALL-th call of $FAULTY_METHOD."""

    calls = 0

    def strike(self, method):
        if (os.environ.get("FAULTY_RANK"), os.environ.get("FAULTY_METHOD")) != (os.environ.get("RANK"), method):
            return
        self.calls += 1
        if self.calls == int(os.environ["FAULTY_CALL"]):
            fault = os.environ["FAULT"]
            if fault == "hang":
                print("Hanging.", flush=True)
                time.sleep(1000)
            if fault == "raise":
                raise ZeroDivisionError("the adapter has a bug")
            os.kill(os.getpid(), getattr(signal, fault))

    def sample(self, model, prompts, sampling):
        self.strike("sample")
        return super().sample(model, prompts, sampling)

    def forward(self, model, decisions, units):
        self.strike("forward")
        return super().forward(model, decisions, units)


class Cramped(Unmask):
    """On $CRAMPED_RANK, it samples at most 5 at once, and scores at most 2.

    The backward pass fails late, when part of the gradient has been added already, and not in the first pass.
    """

    def is_cramped(self):
        return os.environ.get("CRAMPED_RANK", "0") == os.environ.get("RANK", "0")

    def sample(self, model, prompts, sampling):
        if self.is_cramped() and len(prompts) > 5:
            torch.empty(2**60, dtype=torch.uint8)  # The CPU allocator's own error.
        return super().sample(model, prompts, sampling)

    def forward(self, model, decisions, units):
        def full(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if not (self.is_cramped() and len(decisions) > 2 and units.start == 1):
            return super().forward(model, decisions, units)
        if not torch.is_grad_enabled():
            full()
        hook = model[0].register_forward_hook(lambda _, __, output: output.register_hook(full) and None)
        try:
            return super().forward(model, decisions, units)
        finally:
            hook.remove()


class Opaque:
    pass


class Unsendable(Unmask):
    def sample(self, model, prompts, sampling):
        decisions = super().sample(model, prompts, sampling)
        for decision in decisions:
            decision.data = (decision.data, Opaque())
        return decisions


class Unsavable(Flow):
    def encode(self, observation):
        return super().encode(observation), Opaque()

    def sample(self, model, prompts, sampling):
        decisions = super().sample(model, [state for state, _ in prompts], sampling)
        return [replace(decision, prompt=prompt) for decision, prompt in zip(decisions, prompts, strict=True)]

    def forward(self, model, decisions, units):
        return super().forward(model, [replace(one, prompt=one.prompt[0]) for one in decisions], units)


class NotFinite(Unmask):
    def sample(self, model, prompts, sampling):
        decisions = super().sample(model, prompts, sampling)
        decisions[-1].logprobs[0] = torch.nan
        return decisions
