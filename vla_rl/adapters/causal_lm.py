"""`adapter=causal_lm`: any Hugging Face causal language model."""

from transformers import AutoModelForCausalLM

from vla_rl.adapters.autoregressive.adapter import AutoregressiveAdapter
from vla_rl.config.adapters import CausalLMSettings


class CausalLMAdapter(CausalLMSettings, AutoregressiveAdapter):
    model_class = AutoModelForCausalLM
