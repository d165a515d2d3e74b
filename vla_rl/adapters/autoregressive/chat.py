"""Messages to token ids, through the model's own chat template, with users' text kept as text."""

import copy
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from vla_rl.adapters.autoregressive.tokens import Prompt
from vla_rl.errors import UserError, one_line
from vla_rl.records import Message, Reply, message_text

# Stands in for ids that must not pass through the template and the tokenizer. The model never sees it.
SLOT = "<|vla_rl_slot|>"


class Chat:
    def __init__(self, processor: Any, use_template: bool, template_options: dict[str, Any]) -> None:
        self._processor = copy.deepcopy(processor)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._templated = use_template and bool(processor.chat_template)
        self._options = template_options
        self._tokenizer.add_tokens([SLOT], special_tokens=True)
        self._slot = self._tokenizer.convert_tokens_to_ids(SLOT)
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        special |= {*self._tokenizer.all_special_tokens, *getattr(processor, "all_special_multimodal_tokens", ())}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._lead = ""
        self.end_of_turn: int | None = self._tokenizer.eos_token_id
        if self._templated:
            self._study_template()

    def _study_template(self) -> None:
        """Learn what the template writes around an assistant's text."""
        question = [{"role": "user", "content": "Question"}]
        opening = self._render(question, [], prompt_reply=True)
        before, _, after = self._render([*question, {"role": "assistant", "content": "@@"}], [], False).partition("@@")
        if before.removeprefix(opening).isspace():
            self._lead = before.removeprefix(opening)
        if closing := self._special.match(after.lstrip()):
            self.end_of_turn = self._tokenizer.convert_tokens_to_ids(closing[0])

    def prompt(self, messages: Sequence[Message], **media: Any) -> Prompt:
        """Encode a conversation up to the start of the assistant's reply. `media` goes to the processor."""
        slots: list[Sequence[int]] = []
        text = self._render(messages, slots, prompt_reply=True)
        encoded = dict(
            self._processor(text=[text], **media, add_special_tokens=self._adds_bos(text), return_tensors="pt")
        )
        ids = encoded.pop("input_ids")[0]
        encoded.pop("attention_mask", None)
        if not len(ids):
            raise UserError("The prompt is empty.")
        in_slot = ids == self._slot
        if int(in_slot.sum()) != len(slots):
            raise UserError("The chat template dropped or repeated part of a message. Check the messages' roles.")

        repeats = torch.ones_like(ids).masked_scatter(
            in_slot, torch.tensor([len(slot) for slot in slots], dtype=torch.long)
        )
        per_token = {
            name: encoded.pop(name)[0].repeat_interleave(repeats)
            for name, value in list(encoded.items())
            if name.endswith(("_ids", "_mask")) and isinstance(value, Tensor) and value.shape == (1, len(ids))
        }
        filling = torch.tensor([token for slot in slots for token in slot], dtype=ids.dtype)
        ids = ids.repeat_interleave(repeats).masked_scatter(in_slot.repeat_interleave(repeats), filling)
        encoded.pop("labels", None)
        return Prompt(ids, per_token, encoded)

    def reply_ids(self, text: str) -> list[int]:
        """The ids that a model would have to write for `text` to be its whole turn."""
        return self._as_text(self._lead + text) + ([] if self.end_of_turn is None else [self.end_of_turn])

    def _adds_bos(self, text: str) -> bool:
        """A template writes its own special tokens, except that some processors' leave BOS to the tokenizer."""
        bos = self._tokenizer.bos_token
        return not self._templated or (self._processor is not self._tokenizer and not (bos and text.startswith(bos)))

    def _render(self, messages: Sequence[Message], slots: list[Sequence[int]], prompt_reply: bool) -> str:
        safe = [self._protect(message, slots) for message in messages]
        if not self._templated:
            if len(safe) > 1:
                raise UserError(
                    "A conversation needs a chat template. Use an instruction-tuned model, or text prompts."
                )
            parts = safe[0]["content"] if safe and not isinstance(safe[0]["content"], str) else []
            marks = [getattr(self._processor, f"{part['type']}_token", "") for part in parts if "text" not in part]
            return "".join([*marks, *map(message_text, safe)])
        try:
            return self._processor.apply_chat_template(
                safe, tokenize=False, add_generation_prompt=prompt_reply, **self._options
            )
        except TemplateError as error:
            raise UserError(f"The model's chat template refused the messages: {one_line(error)}") from error

    def _protect(self, message: Message, slots: list[Sequence[int]]) -> Message:
        """The message in the form that the template takes, with a slot for each special token and sampled reply."""

        def slot(ids: Sequence[int]) -> str:
            slots.append(ids)
            return SLOT

        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape(key): escape(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return [escape(inner) for inner in value]
            if isinstance(value, str):
                return self._special.sub(lambda match: slot(self._as_text(match[0])), value)
            return value

        content = message["content"]
        parts: list[dict[str, Any]] = []
        given = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for kind, run in groupby(given, key=lambda part: part["type"]):
            if kind != "text":
                parts += [{"type": kind} for _ in run]
                continue
            texts = [part["text"] for part in run]
            if len(texts) == 1 and isinstance(texts[0], Reply):
                ids = texts[0].token_ids
                parts.append({"type": kind, "text": slot(ids[:-1] if ids[-1:] == (self.end_of_turn,) else ids)})
            else:
                # Joined first, so that two halves cannot meet as a special token.
                parts.append({"type": kind, "text": escape("".join(texts))})
        rest = {key: escape(value) for key, value in message.items() if key != "content"}
        is_text_model = self._processor is self._tokenizer
        return {**rest, "content": message_text({"content": parts}) if is_text_model else parts}

    def _as_text(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        for match in self._special.finditer(text):
            # A token that is in the base vocabulary too, or is not flagged as special, survives the splitting.
            if len(match[0]) > 1 and self._tokenizer.convert_tokens_to_ids(match[0]) in ids:
                return self._as_text(text[: match.start() + 1]) + self._as_text(text[match.start() + 1 :])
        return ids
