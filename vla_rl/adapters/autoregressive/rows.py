"""The plain path: each reply in a row of its own, through the model's own `forward` and `generate`.

It serves the architectures that cannot be packed, and the tests hold the fast path to it.
"""

import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from vla_rl.errors import UserError
from vla_rl.records import Scores
from vla_rl.text.drafts import Chooser, Draft
from vla_rl.text.head import score_tokens
from vla_rl.text.tokens import Prompt, Tokens, Vocabulary


class Rows:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def score(self, model: Any, prompts: Sequence[Prompt], replies: Sequence[Tokens], vocabulary: Vocabulary) -> Scores:
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        logits = []
        for prompt, reply in zip(prompts, replies, strict=True):
            only_scored = {"logits_to_keep": len(reply.ids)} if trims else {}
            output = model(
                **_followed_by(model, prompt, reply.ids[:-1]).inputs(self.device), use_cache=False, **only_scored
            )
            logits.append(output.logits[0, -len(reply.ids) :])
        return score_tokens(lambda chunk: chunk, torch.cat(logits), replies, vocabulary)

    def read(self, model: Any, prompts: Sequence[Prompt]) -> Sequence[Tensor]:
        """Each prompt's last hidden states, [P, H]."""
        return [model.base_model(**one.inputs(self.device), use_cache=False).last_hidden_state[0] for one in prompts]

    def write(self, model: Any, drafts: Sequence[Draft], chooser: Chooser) -> None:
        # `generate` fills whatever is left unset from the checkpoint's generation_config.json.
        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            for _, siblings in groupby(drafts, key=lambda draft: draft.prompt):
                self._generate(model, list(siblings), chooser)
        finally:
            model.generation_config = own

    def _generate(self, model: Any, siblings: list[Draft], chooser: Chooser) -> None:
        """`generate` keeps the model's own kind of cache. The tokens are ours: it is left no other choice."""

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, draft in enumerate(siblings) if draft.open]
            if rows:
                chooser.extend([siblings[row] for row in rows], logits[rows])
            chosen = torch.tensor([draft.ids[-1:] for draft in siblings], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([not draft.open for draft in siblings], device=self.device)

        prompt = siblings[0].prompt
        if prompt.resumes and prompt.after:
            prompt = _followed_by(model, prompt.after.prompt, prompt.after.data.ids)
        model.generate(
            **prompt.inputs(self.device),
            generation_config=GenerationConfig(
                do_sample=True, num_return_sequences=len(siblings), max_new_tokens=siblings[0].limit
            ),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
            synced_gpus=False,
        )


def _followed_by(model: Any, prompt: Prompt, ids: Tensor) -> Prompt:
    """The prompt and a reply, whose tokens are marked as `generate` would mark them.

    PaliGemma, for one, lets the tokens that are marked like its prompt see each other in both directions.
    """
    if prompt.after:
        raise UserError(
            "A turn was sampled with packing, which this rank could not use. Set adapter.packing=false for all ranks."
        )
    marks = model._update_model_kwargs_for_generation({}, {name: row[None] for name, row in prompt.per_token.items()})
    per_token = {name: torch.cat([row, marks[name][0, -1:].expand(len(ids))]) for name, row in prompt.per_token.items()}
    return Prompt(torch.cat([prompt.ids, ids]), per_token, prompt.media)
