"""LoRA through peft, on any adapter's model. The model keeps its class and its attributes."""

from collections.abc import Sequence

from torch import nn

from vla_rl.config.schema import LoraConfig
from vla_rl.errors import UserError, one_line, unknown


def add_lora(model: nn.Module, layers: Sequence[str], config: LoraConfig) -> None:
    """Add LoRA to those of `layers` that are not frozen and match `config.targets`, and freeze all else."""
    import peft

    layers = [name for name in layers if model.get_parameter(f"{name}.weight").requires_grad]
    if config.targets:
        for target in config.targets:
            if not any(_ends_with(name, target) for name in layers):
                raise unknown("layer in lora.targets", target, {name.rpartition(".")[2] for name in layers})
        layers = [name for name in layers if any(_ends_with(name, target) for target in config.targets)]
    if not layers:
        raise UserError("The model has no trainable linear layer to add LoRA to. Set lora.rank=0.")
    # A pattern is matched in full. Names in a list would match as endings, and so could reach frozen layers.
    pattern = "|".join(name.replace(".", r"\.") for name in layers)
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=pattern)
    try:
        peft.inject_adapter_in_model(settings, model)
    except ValueError as error:
        raise UserError(f"peft cannot add LoRA: {one_line(error)[:300]} Choose layers with lora.targets.") from error


def merge_lora(model: nn.Module) -> None:
    """Fold each LoRA update into its layer, leaving the plain architecture."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge(safe_merge=True)
            model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
