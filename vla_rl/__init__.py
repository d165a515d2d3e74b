"""Reinforcement learning for vision-language-action models.

The names in `__all__` are the public API. Everything else is internal and may change.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `vla-rl --help` does not wait for torch.
_HOMES = {
    "AdapterConfig": "config.schema",
    "CausalLMAdapter": "adapters.causal_lm",
    "DataBackend": "data_backends.base",
    "DataConfig": "config.schema",
    "Decision": "records",
    "DiffusionLMAdapter": "adapters.diffusion_lm",
    "Env": "envs.base",
    "EnvConfig": "config.schema",
    "Group": "records",
    "ModelAdapter": "adapters.base",
    "Observation": "records",
    "Pass": "records",
    "Qwen25VLAdapter": "adapters.qwen2_5_vl",
    "Recording": "records",
    "Reply": "records",
    "Robot": "records",
    "Sampling": "records",
    "Scores": "records",
    "Task": "records",
    "ToolCall": "records",
    "Trace": "records",
    "Transition": "envs.base",
    "UserError": "errors",
    "VLMAdapter": "adapters.vlm",
    "Video": "records",
    "check_adapter": "commands.check_adapter",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vla_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vla_rl.{_HOMES[name]}"), name)
