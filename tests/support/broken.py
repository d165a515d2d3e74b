"""The toy adapters, each with one mistake that people make."""

import copy
from dataclasses import replace

import torch
from torch import nn

from tests.support.toys import Block, Flow, Unmask
from vla_rl import Scores


class Whole(Unmask):
    """Scores whole decisions, through `normalise`."""

    def plan(self, decisions, micro_batch):
        return super(Unmask, self).plan(decisions, micro_batch)

    def forward(self, model, decisions, units):
        rows = torch.cat([self.masked(one.prompt, one.data, range(self.LENGTH)) for one in decisions])
        logprobs = self.normalise(self.logits(model, rows))
        return Scores(logprobs.gather(1, torch.cat([one.data for one in decisions])[:, None])[:, 0])

    def logits(self, model, rows):
        return model(rows)

    def normalise(self, logits):
        return logits.log_softmax(-1)


class Shifted(Whole):
    def normalise(self, logits):
        return logits.roll(1, 0).log_softmax(-1)


class Noisy(Whole):
    def normalise(self, logits):
        return nn.functional.dropout(logits).log_softmax(-1)


class Lukewarm(Whole):
    """Only its sampler knows of the temperature."""

    def sample(self, model, prompts, sampling):
        return super().sample(lambda rows: model(rows) / sampling.temperature, prompts, sampling)


class Stale(Whole):
    def prepare(self, model):
        self.sampler = copy.deepcopy(model)

    def sample(self, model, prompts, sampling):
        return super().sample(self.sampler, prompts, sampling)


class BatchMean(Whole):
    def normalise(self, logits):
        return (logits - logits.mean(0)).log_softmax(-1)


class SharedDetached(Whole):
    """Only a pass's first decision sends its gradient into the embedding."""

    def logits(self, model, rows):
        embedded = model[0](rows)
        return model[1:](torch.cat([embedded[: self.LENGTH], embedded[self.LENGTH :].detach()]))


class HalfDetached(Whole):
    def normalise(self, logits):
        return logits - logits.logsumexp(-1, keepdim=True).detach()


class FrozenByMistake(Whole):
    def logits(self, model, rows):
        return model[1:](model[0](rows).detach())


class WrongAction(Whole):
    """What it says has nothing to do with what it drew."""

    def sample(self, model, prompts, sampling):
        decisions = super().sample(model, prompts, sampling)
        return [replace(one, action=str(seed % 50)) for one, seed in zip(decisions, sampling.seeds, strict=True)]


class AlwaysGreedy(Whole):
    def sample(self, model, prompts, sampling):
        return super().sample(model, prompts, replace(sampling, temperature=0))


class ColdDraw(Whole):
    """The temperature shapes its draw, but not its log-probs."""

    def sample(self, model, prompts, sampling):
        decisions = super().sample(lambda rows: model(rows) / sampling.temperature, prompts, sampling)
        return [replace(one, logprobs=self.forward(model, [one], slice(None)).logprobs) for one in decisions]


class Drifting(Flow):
    """It draws around another mean than it scores by."""

    def sample(self, model, prompts, sampling):
        honest = self.transition
        self.transition = lambda *given: (honest(*given)[0] + 0.2, honest(*given)[1])
        decisions = super().sample(model, prompts, sampling)
        del self.transition
        return [replace(one, logprobs=self.forward(model, [one], slice(None)).logprobs) for one in decisions]


class Mirrored(Flow):
    """Its log-probs are those of the opposite noise."""

    def forward(self, model, decisions, units):
        states = torch.stack([one.prompt for one in decisions])[:, None].expand(-1, self.STEPS, -1)
        xs = torch.stack([one.data for one in decisions])
        t = (1 - torch.arange(self.STEPS) / self.STEPS)[None, :, None].expand(len(xs), -1, -1)
        mean, std = self.transition(model, states, xs[:, :-1], t)
        for one, own in zip(decisions, mean.detach(), strict=True):
            vars(one).setdefault("mirrored", 2 * own - one.data[1:])
        mirrored = torch.stack([one.mirrored for one in decisions])
        return Scores(torch.distributions.Normal(mean, std).log_prob(mirrored).sum(-1).flatten())


class Forgetful(Whole):
    def load_export(self, path):
        model = super().load_export(path)
        model[0].reset_parameters()
        return model


class OneSeed(Whole):
    def sample(self, model, prompts, sampling):
        seeds = [sampling.seeds[0] + index for index in range(len(prompts))]
        return super().sample(model, prompts, replace(sampling, seeds=seeds))


class SkipsALayer(Whole):
    """It reads a layer's weights without calling the layer, so FSDP has not gathered them."""

    def logits(self, model, rows):
        assert isinstance(model[2], Block)
        return nn.Sequential(*model[2])(model[:2](rows))
