"""The adapter for Hugging Face models whose unit is the next token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig, GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from vla_rl.adapters.autoregressive import attention, kernels, pretrained, probe
from vla_rl.adapters.autoregressive.chat import Chat
from vla_rl.adapters.autoregressive.drafts import Chooser, Draft
from vla_rl.adapters.autoregressive.packed import Packed
from vla_rl.adapters.autoregressive.rows import Rows
from vla_rl.adapters.autoregressive.tokens import ANYTHING, Prompt, Tokens, Vocabulary
from vla_rl.adapters.autoregressive.vision import vision_parameters
from vla_rl.adapters.base import ModelAdapter
from vla_rl.config.schema import AdapterConfig, setting
from vla_rl.errors import PromptTooLong, UserError, one_line
from vla_rl.records import Action, Decision, Observation, Pass, Reply, Sampling, Scores

log = logging.getLogger(__name__)


@dataclass
class AutoregressiveConfig(AdapterConfig):
    processor: dict[str, Any] = setting({}, "Passed to the processor, such as adapter.processor.max_pixels=200704.")
    chat_template: bool = setting(True, "Put text prompts into the model's chat template, if it has one.")
    template: dict[str, Any] = setting({}, "Passed to the chat template, such as enable_thinking.")
    max_prompt_tokens: int | None = setting(None, "Longer rows are skipped and counted. Unset: the context.", low=1)
    packing: bool = setting(True, "Process a group's prompt once, where the architecture allows.", free=True)
    attention: str = setting("auto", "For the vision tower and plain rows: auto, sdpa, eager, ...", free=True)
    liger: bool = setting(True, "Use Liger's kernels on CUDA.", free=True)
    trust_remote_code: bool = setting(False, "Run the code that comes with the model.", free=True)


class AutoregressiveAdapter(ModelAdapter):
    Config: ClassVar[type[AdapterConfig]] = AutoregressiveConfig
    model_class: ClassVar[Any]
    processor_class: ClassVar[Any]

    vocabulary: Vocabulary
    path: Packed | Rows

    # Building the model

    @cached_property
    def model_config(self) -> Any:
        if not self.config.model:
            raise UserError("Set adapter.model to a Hub id or a folder.")
        with pretrained.loading(self.config.model):
            return AutoConfig.from_pretrained(self.config.model, trust_remote_code=self.config.trust_remote_code)

    def load_processor(self) -> Any:
        self.check_model(self.model_config)
        config = self.config
        return pretrained.load_processor(self.processor_class, config.model, config.processor, config.trust_remote_code)

    def check_model(self, model_config: Any) -> None:
        """Refuse a model that is for another adapter, before its weights are fetched."""

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.processor, self.config.chat_template, self.config.template)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return getattr(self.model_config.get_text_config(), "max_position_embeddings", None) or 2**31

    def create_model(self) -> nn.Module:
        self._try_options()
        return pretrained.load_model(self.model_class, self.config.model, self.config.trust_remote_code)

    def _try_options(self) -> None:
        """The processor checks its options only when it is used. Use it now, before the weights are fetched."""
        options = {
            f"adapter.{part}.{key}": value
            for part in ("processor", "template")
            for key, value in getattr(self.config, part).items()
        }
        template = str(self.processor.chat_template)
        if unused := [key for key in self.config.template if key not in template]:
            raise UserError(
                f"The model's chat template has no use for adapter.template.{unused[0]}. Check its spelling."
            )
        if options:
            try:
                self.tokenize(self.example())
            except Exception as error:
                given = " ".join(f"{key}={value}" for key, value in options.items())
                raise UserError(f"The processor cannot work with {given}: {one_line(error)[:300]}") from error

    def example(self) -> Observation:
        """An input that uses all of the processor."""
        return Observation.ask("Hello")

    def lora_layers(self, model: Any) -> list[str]:
        head = model.get_output_embeddings()
        return [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not head
            # A router of experts returns more than a product, and Mamba's kernels read its out_proj directly.
            if "Router" not in type(layer).__name__ and not name.endswith(("mixer.out_proj", "mamba.out_proj"))
        ]

    def get_transformer_layer_cls(self, model: Any) -> set[type[nn.Module]]:
        """The decoder's layers. The vision tower is left to the root, because not every rank has an image."""
        classes = self.get_checkpointed_layer_cls(model.get_decoder())
        return {cls for cls in classes if "CrossAttention" not in cls.__name__}

    def get_checkpointed_layer_cls(self, model: nn.Module) -> set[type[nn.Module]]:
        return {type(layer) for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)}

    def prepare(self, model: Any) -> None:
        ends = [model.generation_config.eos_token_id, self.tokenizer.eos_token_id, self.chat.end_of_turn]
        stop = {int(token) for end in ends if end is not None for token in np.ravel(end)}
        text = set(self.tokenizer.get_vocab().values()) - (self.media_token_ids() - stop)
        self.vocabulary = Vocabulary(model.get_output_embeddings().weight.shape[0], text, stop, self.device)

        own = kernels.use_attention(model, self.config.attention, self.device, self.dtype)
        if self.config.liger and self.device.type == "cuda":
            kernels.use_liger(model)
        obstacle = self._start_packing(model) if self.config.packing else "adapter.packing is false"
        if obstacle:
            model.config.get_text_config()._attn_implementation_internal = own
            self.path = Rows(self.device)
            if probe.sees_the_future(model, self.path, self.tokenize(self.example()), self.vocabulary, self.dtype):
                raise UserError(
                    f"adapter.model={self.config.model} is not causal: a token's log-prob depends on later tokens. "
                    "Choose a model that writes from left to right."
                )
            log.info("Using plain rows with %s attention, which is slower, because %s.", own, obstacle)
        else:
            log.info("Packing each group, with SDPA by blocks. Other attention: %s.", own)

    def _start_packing(self, model: Any) -> str | None:
        """Switch to the fast path, or say why not."""
        if obstacle := probe.obstacle_in_config(model):
            return obstacle
        model.config.get_text_config()._attn_implementation_internal = attention.NAME
        frozen = not any(weight.requires_grad for weight in vision_parameters(model))
        self.path = Packed(self.device, frozen)
        try:
            prompts = [self.tokenize(observation) for observation in self.trial_observations()]
        except UserError as error:
            return f"it cannot be tried out ({error})"
        return probe.obstacle_in_trial(model, self.path, prompts, self.vocabulary, self.dtype)

    def trial_observations(self) -> list[Observation]:
        """What the fast path is tried on. The first is text alone."""
        return [Observation.ask("Name the capital of France, in one word.")]

    def media_token_ids(self) -> set[int]:
        """Tokens that stand for or enclose media. They are never sampled."""
        return set()

    # Acting and scoring

    def tokenize(self, observation: Observation) -> Prompt:
        if observation.images or observation.videos:
            raise UserError(f"adapter={self.config.name} reads text only, not images or video. Use adapter=vlm.")
        return self.chat.prompt(observation.messages)

    def encode(self, observation: Observation) -> Prompt:
        if observation.state is not None:
            raise UserError(f"adapter={self.config.name} cannot read a state vector. Describe the state in text.")
        prompt = self.tokenize(observation)
        limit = min(self.config.max_prompt_tokens or self.context, self.context - 1)
        if len(prompt.ids) > limit:
            raise PromptTooLong(
                f"the prompt has {len(prompt.ids)} tokens, and the limit is {limit} "
                "(adapter.max_prompt_tokens, or the model's context)."
            )
        return prompt

    def sample(self, model: nn.Module, prompts: Sequence[Prompt], sampling: Sampling) -> list[Decision]:
        chooser = Chooser(self.vocabulary, sampling)
        drafts = [
            Draft(prompt, min(sampling.max_new_tokens, self.context - len(prompt.ids)), np.random.default_rng(seed))
            for prompt, seed in zip(prompts, sampling.seeds, strict=True)
        ]
        self.path.write(model, drafts, chooser)
        return [self._decision(draft, chooser.tokens(draft)) for draft in drafts]

    def _decision(self, draft: Draft, tokens: Tokens) -> Decision:
        reply = Reply(self.tokenizer.decode(draft.ids[:-1] if draft.stopped else draft.ids, skip_special_tokens=True))
        reply.token_ids = tuple(draft.ids)
        return Decision(draft.prompt, reply, len(draft.ids), torch.tensor(draft.logprobs), tokens, not draft.stopped)

    def forward(self, model: nn.Module, decisions: Sequence[Decision], units: slice) -> Scores:
        prompts, replies = [decision.prompt for decision in decisions], [decision.data for decision in decisions]
        return self.path.score(model, prompts, replies, self.vocabulary)

    def plan(self, decisions: Sequence[Decision], micro_batch: int) -> list[Pass]:
        return super().plan(decisions, micro_batch if isinstance(self.path, Packed) else 1)

    def demonstrate(self, prompt: Prompt, action: Action, seed: int) -> Decision:
        if not isinstance(action, str):
            raise UserError(f"adapter={self.config.name} writes text, so it cannot learn from an array.")
        ids = torch.tensor(self.chat.reply_ids(action))
        if (length := len(prompt.ids) + len(ids)) > self.context:
            raise PromptTooLong(f"prompt and answer have {length} tokens, and the model's context is {self.context}.")
        return Decision(prompt, action, len(ids), data=Tokens(ids, torch.full_like(ids, ANYTHING)))

    # Export

    def export(self, model: Any, path: Path) -> None:
        model.save_pretrained(path)
        self.processor.save_pretrained(path)

    def load_export(self, path: Path) -> nn.Module:
        self.config = replace(self.config, model=str(path))
        for cached in ("model_config", "processor", "chat"):
            vars(self).pop(cached, None)
        return self.create_model()
