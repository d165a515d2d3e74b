"""A prompt's pictures as the language model takes them: features, and positions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.text.tokens import Prompt


def vision_parameters(model: Any) -> list[nn.Parameter]:
    """Everything but the language model and its head: the tower and its connector."""
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    language = {id(weight) for part in parts for weight in part.parameters()}
    return [weight for weight in model.parameters() if id(weight) not in language]


def media_features(model: Any, prompts: Sequence[Prompt], device: torch.device, frozen: bool) -> dict[str, Any]:
    """The `mm_encoder_outputs` for a row that holds `prompts` in order. A frozen tower sees each prompt once."""
    outputs: dict[str, list[Any]] = {}
    for prompt in prompts:
        features = _encode(model.base_model, prompt, device) if prompt.features is None else prompt.features
        if frozen:
            prompt.features = features
        for modality, output in features.items():
            outputs.setdefault(modality, []).append(output)
    return {modality: _join(parts) for modality, parts in outputs.items()}


def _encode(backbone: Any, prompt: Prompt, device: torch.device) -> dict[str, Any]:
    features = {}
    for modality, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if pixels in prompt.media:
            encode = getattr(backbone, f"get_{modality}_features")
            features[modality] = _join([encode(**_accepted(encode, prompt.inputs(device)), return_dict=True)])
    return features


def _join(outputs: Sequence[Any]) -> Any:
    """One encoder output with the images of all, and only the fields that a language model reads."""
    pooled = [output.pooler_output for output in outputs]
    fields: dict[str, Any] = {
        "pooler_output": torch.cat(pooled)
        if isinstance(pooled[0], Tensor)
        else [one for many in pooled for one in many]
    }
    if getattr(outputs[0], "deepstack_features", None) is not None:
        layers = zip(*(output.deepstack_features for output in outputs), strict=True)
        fields["deepstack_features"] = [[one for many in layer for one in many] for layer in layers]
    return type(outputs[0])(last_hidden_state=None, **fields)


def positions(model: Any, prompt: Prompt) -> Tensor:
    """[P], or [3, P] for a model with M-RoPE. They are always passed, so no state on the model is read."""
    if prompt.positions is None:
        flat = torch.arange(len(prompt.ids))
        rope_index = getattr(model.base_model, "get_rope_index", None)
        if rope_index is None:
            own = flat
        elif prompt.media:
            own = rope_index(**_accepted(rope_index, prompt.inputs(flat.device)))[0][:, 0]
        else:
            own = flat.expand(3, -1)
        after = prompt.after
        prompt.positions = own + following(positions(model, after.prompt), after.units)[..., -1:] if after else own
    return prompt.positions


def following(prompt_positions: Tensor, length: int) -> Tensor:
    """The positions of `length` text tokens that follow a prompt: [length], or [3, length]."""
    return (prompt_positions.max() + 1 + torch.arange(length)).expand(*prompt_positions.shape[:-1], -1)


def _accepted(function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}
