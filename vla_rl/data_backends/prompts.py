"""`data.path=`: prompts and conversations in the shapes that TRL takes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.schema import setting
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.data_backends.conversation import Conversation, reply_of, up_to
from vla_rl.data_backends.rows import RowConfig, held_out_indices, read_conversation, read_parts
from vla_rl.data_backends.tables import Table
from vla_rl.errors import UserError, blaming
from vla_rl.records import Action, Observation, Task


@dataclass
class PromptConfig(RowConfig):
    instruction: str = setting("", "Added to the last user message of each prompt, such as how to answer.")


@dataclass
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
        table, held_out = read_parts(config)
        if held := held_out_indices(len(table.rows), config.holdout, "rows"):
            parts = ([row for at, row in enumerate(table.rows) if (at in held) == side] for side in (False, True))
            table, held_out = [Table(rows, table.folder) for rows in parts]
        self._fingerprint = table.fingerprint()
        self._training, self._held_out = self._parse(table), self._parse(held_out)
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
            if not row.taught:
                raise UserError(
                    f"{row.name} has nothing for SFT to train on: no assistant turn and no column "
                    f"'{self.config.completion_column}'. Set data.completion_column to one of {', '.join(row.columns)}."
                )
            with blaming(row.name):
                row.conversation.check_trainable(row.taught)

    def _parse(self, table: Table) -> list[_Row]:
        rows = []
        for name, values in table.rows:
            with blaming(name):
                rows.append(self._row(name, {key: one for key, one in values.items() if one is not None}, table.folder))
        return rows

    def _row(self, name: str, values: dict[str, Any], folder: Path) -> _Row:
        conversation, column, asked, taught = read_conversation(self.config, values, folder)
        messages, prompt = conversation.messages, values[column]
        if self.config.instruction and (users := [one for one in messages[:asked] if one["role"] == "user"]):
            users[-1]["content"].append({"type": "text", "text": f"\n\n{self.config.instruction}"})
        if messages[asked - 1]["role"] == "assistant":
            if column == "prompt" or asked == 1:
                raise UserError(
                    "the prompt ends with an assistant message, and a reply cannot be begun for the model. "
                    "End it with the user's, or name the column messages if that is the answer."
                )
            asked -= 1
            prompt = prompt[:asked]
        return _Row(name, {**values, "prompt": prompt}, conversation, asked, taught)

    def _task(self, row: _Row) -> Task:
        with blaming(row.name):
            whole = row.conversation.load(self.config.video_fps, self.config.video_frames)
        demonstrations: list[tuple[Observation, Action]] = [
            (up_to(whole, turn), reply_of(whole.messages[turn])) for turn in row.taught
        ]
        return Task(row.name, up_to(whole, row.asked), dict.fromkeys(self._columns) | row.columns, demonstrations)
