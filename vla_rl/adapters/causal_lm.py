"""`adapter=causal_lm`: any Hugging Face causal language model."""

from typing import Any, ClassVar

from transformers import AutoModelForCausalLM

from vla_rl.adapters.autoregressive.adapter import AutoregressiveAdapter


class CausalLMAdapter(AutoregressiveAdapter):
    defaults: ClassVar[dict[str, Any]] = {"adapter.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "largest"}
    model_class = AutoModelForCausalLM
