"""The fast path: a prompt and its images go through the model once, however many replies it has."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from vla_rl.adapters.autoregressive.attention import Blocks, Layout, attending
from vla_rl.adapters.autoregressive.cache import SharedCache
from vla_rl.adapters.autoregressive.drafts import Chooser, Draft
from vla_rl.adapters.autoregressive.head import score_tokens
from vla_rl.adapters.autoregressive.tokens import Prompt, Tokens, Vocabulary
from vla_rl.adapters.autoregressive.vision import media_features, positions
from vla_rl.records import Scores

# Prompts are prefilled together up to this many tokens, which bounds the activations.
PREFILL_TOKENS = 8192


class Packed:
    def __init__(self, device: torch.device, frozen_vision: bool) -> None:
        self.device, self.frozen_vision = device, frozen_vision

    def score(self, model: Any, prompts: Sequence[Prompt], replies: Sequence[Tokens], vocabulary: Vocabulary) -> Scores:
        """Score `replies[i]` after `prompts[i]`, all in one row."""
        pairs = groupby(zip(prompts, replies, strict=True), key=lambda pair: pair[0])
        # A reply's last token predicts nothing, so it is not fed in.
        families = [(prompt, [reply.ids[:-1] for _, reply in siblings]) for prompt, siblings in pairs]
        layout = Blocks([(len(prompt.ids), [len(ids) for ids in fed]) for prompt, fed in families], self.device)
        hidden = self._run_row(model, families, layout)

        predictors: list[int] = []
        end = 0
        for prompt, fed in families:
            end += len(prompt.ids)
            last_of_prompt = end - 1
            for ids in fed:
                predictors += [last_of_prompt, *range(end, end + len(ids))]
                end += len(ids)
        hidden = hidden.index_select(0, torch.tensor(predictors, device=self.device))
        return score_tokens(model.get_output_embeddings(), hidden, replies, vocabulary)

    def read(self, model: Any, prompts: Sequence[Prompt]) -> Sequence[Tensor]:
        """Each prompt's last hidden states, [P, H], from one row."""
        lengths = [len(prompt.ids) for prompt in prompts]
        layout = Blocks([(length, []) for length in lengths], self.device)
        return self._run_row(model, [(prompt, []) for prompt in prompts], layout).split(lengths)

    def write(self, model: Any, drafts: Sequence[Draft], chooser: Chooser) -> None:
        """Complete the drafts: one prefill per prompt, then one token a step for those that are still open."""
        prompts = list(dict.fromkeys(draft.prompt for draft in drafts))
        owners = [prompts.index(draft.prompt) for draft in drafts]
        last, states = self._prefill(model, prompts)
        head = model.get_output_embeddings()
        chooser.extend(drafts, head(last)[owners])

        cache = SharedCache(states, owners, steps=max(draft.limit for draft in drafts) - 1)
        del states
        after = {prompt: _after(positions(model, prompt), 1) for prompt in prompts}
        while rows := [row for row, draft in enumerate(drafts) if draft.open]:
            drafts = [drafts[row] for row in rows]
            cache.advance(rows)
            ids = torch.tensor([draft.ids[-1:] for draft in drafts])
            places = torch.stack([after[draft.prompt] for draft in drafts], dim=-2) + len(drafts[0].ids) - 1
            chooser.extend(drafts, head(self._run(model, ids, places, cache)[:, 0]))

    def _prefill(self, model: Any, prompts: Sequence[Prompt]) -> tuple[Tensor, list[list[tuple[Tensor, Tensor]]]]:
        """Each prompt's last hidden state, [prompts, H], and its keys and values by layer."""
        last, states = [], []
        together = max(1, PREFILL_TOKENS // max(len(prompt.ids) for prompt in prompts))
        for first in range(0, len(prompts), together):
            some = prompts[first : first + together]
            layout = Blocks([(len(prompt.ids), []) for prompt in some], self.device, record=True)
            hidden = self._run_row(model, [(prompt, []) for prompt in some], layout)
            end = 0
            for prompt in some:
                span = slice(end, end := end + len(prompt.ids))
                last.append(hidden[end - 1].clone())
                # Under autocast, RoPE leaves keys in fp32. Attention reads them in the type of the values.
                states.append([(k[0, :, span].to(v.dtype), v[0, :, span]) for k, v in layout.recorded or []])
        return torch.stack(last), states

    def _run_row(self, model: Any, families: Sequence[tuple[Prompt, Sequence[Tensor]]], layout: Blocks) -> Tensor:
        """Hidden states [S, H] of [prompt, its replies, next prompt, ...]. Every reply continues its prompt."""
        ids, places = [], []
        for prompt, fed in families:
            own = positions(model, prompt)
            ids += [prompt.ids, *fed]
            places += [own, *(_after(own, len(reply)) for reply in fed)]
        features = media_features(model, [prompt for prompt, _ in families], self.device, self.frozen_vision)
        media = {"mm_encoder_outputs": features} if features else {}
        return self._run(model, torch.cat(ids)[None], torch.cat(places, dim=-1).unsqueeze(-2), layout, **media)[0]

    def _run(self, model: Any, ids: Tensor, places: Tensor, layout: Layout, **media: Any) -> Tensor:
        ids = ids.to(self.device)
        with attending(layout):
            # Without a mask, transformers would read positions that start again as a row of separate documents.
            output = model.base_model(
                input_ids=ids,
                position_ids=places.to(self.device),
                attention_mask=torch.ones_like(ids),
                use_cache=False,
                **media,
            )
        return output.last_hidden_state


def _after(prompt_positions: Tensor, length: int) -> Tensor:
    """The positions of `length` text tokens that follow a prompt: [length], or [3, length]."""
    return (prompt_positions.max() + 1 + torch.arange(length)).expand(*prompt_positions.shape[:-1], -1)
