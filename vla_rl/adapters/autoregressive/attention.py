"""Attention in which the replies of a group share one copy of their prompt.

transformers lets a model's mask and attention functions be replaced by name. Inside `attending(layout)` the mask
function hands the layout itself to every layer, where it computes the attention. The layout thus travels as an
argument, and is there again when a checkpointed layer is recomputed. Outside, the model runs on plain SDPA.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from vla_rl.errors import UserError

NAME = "vla_rl_sdpa"


class CannotPack(UserError):
    """The model asked for more than plain causal attention."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot be packed: {reason}. Set adapter.packing=false.")
        self.reason = reason


class Layout(ABC):
    """Which tokens of a forward pass see which."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From query [B, H, S, D] and key and value [B, H_kv, S, D] to [B, S, H, D]."""


class Blocks(Layout):
    """One row: a prompt, each of its replies, the next prompt, and so on. A reply sees its prompt and itself.

    Attention runs block by block, so its cost is linear in the number of replies.
    """

    def __init__(self, lengths: Sequence[tuple[int, Sequence[int]]], device: torch.device, record: bool = False):
        """`lengths` holds, for each prompt, its length and those of its replies."""
        self.sizes = [size for prompt, replies in lengths for size in (prompt, sum(replies))]
        self.replies = [_Replies(prompt, replies, device) if sum(replies) else None for prompt, replies in lengths]
        self.recorded: list[tuple[Tensor, Tensor]] | None = [] if record else None
        """Each layer's keys and values."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.recorded is not None:
            self.recorded.append((key, value))
        parts = list(zip(*(states.split(self.sizes, dim=2) for states in (query, key, value)), strict=True))
        outputs = []
        for prompt, own, replies in zip(parts[::2], parts[1::2], self.replies, strict=True):
            outputs.append(_sdpa(*prompt, is_causal=True, scale=scale)[0].transpose(0, 1))
            if replies:
                outputs.append(replies.attend(own, prompt, scale))
        return torch.cat(outputs)[None]


class _Replies:
    """The replies to one prompt, as a batch padded on the right, where causality alone hides the padding."""

    def __init__(self, prompt: int, lengths: Sequence[int], device: torch.device) -> None:
        sizes = torch.tensor([length for length in lengths if length])
        self.shape = (len(sizes), int(sizes.max()))
        steps = torch.arange(self.shape[1])
        real = steps < sizes[:, None]
        self.padded = (((sizes.cumsum(0) - sizes)[:, None] + steps) * real).flatten().to(device)
        self.unpadded = real.flatten().nonzero()[:, 0].to(device)
        self.mask = torch.ones(len(steps), prompt + len(steps), dtype=torch.bool, device=device).tril(prompt)

    def attend(self, own: Sequence[Tensor], prompt: Sequence[Tensor], scale: float | None) -> Tensor:
        query, key, value = (
            states[0].transpose(0, 1).index_select(0, self.padded).unflatten(0, self.shape).transpose(1, 2)
            for states in own
        )
        key = torch.cat([prompt[1].expand(len(key), -1, -1, -1), key], dim=2)
        value = torch.cat([prompt[2].expand(len(value), -1, -1, -1), value], dim=2)
        output = _sdpa(query, key, value, attn_mask=self.mask, scale=scale)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.unpadded)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    if query.is_cuda and key.shape[1] != query.shape[1]:
        # CUDA's memory-efficient kernel, the one that takes masks and fp32, does not share keys between heads.
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    return scaled_dot_product_attention(query, key, value, enable_gqa=key.shape[1] != query.shape[1], **options)


_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


@contextmanager
def attending(layout: Layout) -> Iterator[None]:
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def _mask(*args: Any, mask_function: Any = causal_mask_function, **kwargs: Any) -> Any:
    layout = _layout.get()
    if layout is None:
        return sdpa_mask(*args, mask_function=mask_function, **kwargs)
    # Some models build a windowed mask that no layer then uses.
    return layout if mask_function is causal_mask_function else CannotPack("its attention is not plainly causal")


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, CannotPack):
        raise attention_mask
    if not isinstance(attention_mask, Layout):
        if _layout.get() is not None:
            raise CannotPack("it makes its own attention mask")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    for extra in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(extra) is not None:
            raise CannotPack(f"its attention uses {extra}")
    return attention_mask.attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
