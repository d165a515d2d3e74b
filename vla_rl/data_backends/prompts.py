"""`data.path=`: prompts and conversations, in the shapes that TRL, verl, LLaVA, ShareGPT and OpenAI use."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vla_rl.config.schema import setting
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.data_backends.columns import ANSWERS
from vla_rl.data_backends.conversation import Conversation, reply_of, up_to
from vla_rl.data_backends.holdout import held_out_count, held_out_of
from vla_rl.data_backends.media import Inspector
from vla_rl.data_backends.parts import Fault, check_split, evened, mixed_columns, parts_of, refusing
from vla_rl.data_backends.rows import RowConfig, read_conversation
from vla_rl.data_backends.summary import Summary
from vla_rl.data_backends.template import fields_of
from vla_rl.errors import UserError, blaming
from vla_rl.records import Action, Observation, Task, message_text


@dataclass
class PromptConfig(RowConfig):
    template: str = setting("", "The wording of each prompt, with {{prompt}} and any other {{column}} filled in.")


@dataclass(slots=True)
class _Row:
    name: str
    columns: dict[str, Any]
    conversation: Conversation
    asked: int
    """How many of the messages are the prompt."""
    taught: list[int]
    """The messages that SFT trains on."""


class PromptData(DataBackend):
    """Every row is checked when the file is read. Images are decoded when their row is drawn."""

    Config = PromptConfig

    def __init__(self, config: PromptConfig) -> None:
        super().__init__(config)
        parts, self._refuse = parts_of(config, fields_of(config.template)), refusing(config)
        rows, *apart = [list(part.read(partial(_row, config), self._refuse)) for part in parts]
        check_split(parts, config.holdout, len(rows), "rows", self._refuse)
        held = held_out_of(range(len(rows)), config.holdout)
        self._training = [row for index, row in enumerate(rows) if index not in held]
        self._held_out = apart[0] if apart else [rows[index] for index in sorted(held)]
        self._fingerprint = parts[0].fingerprint() + (f", {len(held)} held out" if held else "")
        self._mixed = mixed_columns(parts)
        for some in [rows, *apart]:
            _answer_from_last_turns(some)
        self._columns = list(dict.fromkeys(key for row in (*self._training, *self._held_out) for key in row.columns))

    def training(self) -> Sequence[Task]:
        return LazyTasks(len(self._training), lambda index: self._task(self._training[index]))

    def held_out(self) -> Sequence[Task]:
        return LazyTasks(len(self._held_out), lambda index: self._task(self._held_out[index]))

    def columns(self) -> Collection[str]:
        parts = [rows for rows in (self._training, self._held_out) if rows]
        return [key for key in self._columns if all(any(key in row.columns for row in rows) for rows in parts)]

    def fingerprint(self) -> str:
        return self._fingerprint

    def check_demonstrations(self) -> None:
        for row in (*self._training, *self._held_out):
            try:
                _check_taught(row)
            except UserError as error:
                self._refuse(f"{row.name}: {error}")

    @classmethod
    def survey(cls, config: PromptConfig, show: int, fault: Fault) -> dict[str, Any]:
        parts, inspector = (
            parts_of(config, fields_of(config.template)),
            Inspector(config.video_fps, config.video_frames),
        )

        def inspected(name: str, values: dict[str, Any], folder: Path) -> tuple[_Row, Any]:
            row = _row(config, name, values, folder)
            return row, inspector.decode(row.conversation.parts())

        summaries = [Summary(show) for _ in parts]
        for part, summary in zip(parts, summaries, strict=True):
            last_replies: list[str | None] = []
            for row, media in part.read(inspected, fault):
                messages = row.conversation.messages
                replies = [message_text(messages[turn]) for turn in row.taught]
                del row.columns["prompt"]
                summary.add(row.name, messages[: row.asked], replies, media.sizes, media.videos, row.columns)
                last_replies += [_last_reply(row)] if len(last_replies) < show else []
            if not any(key in ANSWERS for key, _ in part.types()):
                for shown, reply in zip(summary.first, last_replies, strict=True):
                    shown["columns"] |= {"answer": reply} if reply else {}
        check_split(parts, config.holdout, parts[0].rows, "rows", fault)
        mixed = mixed_columns(parts)
        result, *apart = [part.report(summary, mixed) for part, summary in zip(parts, summaries, strict=True)]
        return result | {"held_out": apart[0] if apart else {"rows": held_out_count(config.holdout, parts[0].rows)}}

    @classmethod
    def survey_demonstrations(cls, config: PromptConfig, fault: Fault) -> None:
        for part in parts_of(config):
            for _ in part.read(lambda *row: _check_taught(_row(config, *row)), fault):
                pass

    def _task(self, row: _Row) -> Task:
        try:
            with blaming(row.name):
                whole = row.conversation.load(self.config.video_fps, self.config.video_frames)
        except UserError as error:
            self._refuse(str(error))
        demonstrations: list[tuple[Observation, Action]] = [
            (up_to(whole, turn), reply_of(whole.messages[turn])) for turn in row.taught
        ]
        columns = dict.fromkeys(self._columns) | evened(row.columns, self._mixed)
        return Task(row.name, up_to(whole, row.asked), columns, demonstrations)


def _row(config: PromptConfig, name: str, values: dict[str, Any], folder: Path) -> _Row:
    conversation, column, prompt, asked, taught = read_conversation(config, values, folder, config.template)
    while conversation.messages[asked - 1]["role"] == "assistant":
        if column == "prompt" or asked == 1:
            raise UserError(
                "the prompt ends with an assistant message, and a reply cannot be begun for the model. "
                "End it with the user's, or set data.columns='{messages: prompt}' if that is the answer."
            )
        asked -= 1
        prompt = prompt[:asked]
    return _Row(name, {**values, "prompt": prompt}, conversation, asked, taught)


def _answer_from_last_turns(rows: Sequence[_Row]) -> None:
    """In a file of conversations with no answers, the reply that the model is not shown is what rewards compare to."""
    if not any(key in row.columns for row in rows for key in ANSWERS):
        for row in rows:
            if (reply := _last_reply(row)) is not None:
                row.columns["answer"] = reply or None


def _last_reply(row: _Row) -> str | None:
    replies = row.conversation.messages[row.asked :]
    return message_text(replies[-1]) if replies and replies[-1]["role"] == "assistant" else None


def _check_taught(row: _Row) -> None:
    if not row.taught:
        # UltraChat has the whole conversation beside its first question.
        if isinstance(row.columns.get("messages"), list) and isinstance(row.columns["prompt"], str):
            raise UserError(
                "prompt has no reply for SFT. To train on messages, set data.columns='{messages: messages}'."
            )
        raise UserError(
            "there is nothing for SFT to train on: no assistant turn and no column 'completion'. "
            f"Set data.columns='{{completion: NAME}}' to one of {', '.join(row.columns)}."
        )
    row.conversation.check_trainable(row.taught)
