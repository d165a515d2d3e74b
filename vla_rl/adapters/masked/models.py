"""Which class loads a masked model, and which of its modules are its layers."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from vla_rl.errors import UserError


def class_for(config: Any, name: str, trust_remote_code: bool) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    if config.model_type == "Dream":
        raise UserError(f"adapter.model={name} predicts each token from the place before it, which is not supported.")
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in remote:
        return AutoModelForMaskedLM
    if "AutoModelForCausalLM" in remote or getattr(config, "is_causal", True) is False:
        return AutoModelForCausalLM
    if "AutoModel" in remote:
        return AutoModel
    raise UserError(f"adapter.model={name} is a {config.model_type} model, not a masked LM. Use adapter=causal_lm.")


def layer_classes(model: Any) -> set[type[nn.Module]]:
    """Those in the list that has one entry per layer. A model that repeats one layer, as ALBERT does, has none."""
    count = getattr(model.config, "num_hidden_layers", None)
    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList) and len(one) == count]
    return {type(layer) for layer in lists[0]} if lists else set()
