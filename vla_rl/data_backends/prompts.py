"""`data.path=`: prompts and conversations in the shapes that TRL takes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.schema import DataConfig, setting
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.data_backends.conversation import Conversation, parse_message, up_to
from vla_rl.data_backends.media import looks_like_media
from vla_rl.data_backends.tables import Table, read_table
from vla_rl.errors import UserError, blaming, unknown
from vla_rl.records import Action, Observation, Task, message_text
from vla_rl.seeds import derive_seed

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
UNREAD_COLUMNS = ("audio", "audios", "tools", "chat_template_kwargs")


@dataclass
class PromptConfig(DataConfig):
    path: str | None = setting(None, "A JSONL, JSON or Parquet file, a datasets folder or a Hub id.", free=True)
    split: str = setting("train", "Of a folder or Hub dataset.", free=True)
    subset: str | None = setting(None, "The Hub dataset's configuration, such as main.", free=True)
    val_path: str | None = setting(None, "Held-out rows, in the same forms as data.path.", free=True)
    val_split: str | None = setting(None, "The held-out split of a folder or Hub dataset.", free=True)
    holdout: int = setting(0, "Hold this many rows of data.path out, the same for every seed.", low=0, free=True)
    prompt_column: str | None = setting(None, "Unset: the first of prompt, messages, question and problem.")
    completion_column: str = setting("completion", "What SFT trains on, unless the prompt holds assistant turns.")
    image_column: str | None = setting(None, "Unset: image and images.")
    reward_columns: list[str] = setting(
        [], "Columns of media or tools that are for rewards, not for the model.", free=True
    )
    video_fps: float = setting(2.0, "Frames taken from each second of a video.", above=0)
    video_frames: int = setting(32, "The most frames of a video; the rate is halved until they fit.", low=2)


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
        if not config.path:
            raise UserError("data=prompts needs data.path: a file, a folder or a Hub id.")
        table = read_table("data.path", config.path, config.split, config.subset)
        held_out = Table([], table.folder)
        if config.holdout and (config.val_path or config.val_split):
            raise UserError("Set data.holdout, or data.val_path and data.val_split, but not both.")
        if config.val_path or config.val_split:
            split = config.val_split or "train"
            held_out = read_table("data.val_path", config.val_path or config.path, split, config.subset)
        elif config.holdout:
            table, held_out = _hold_out(table, config.holdout)
        self._fingerprint = table.fingerprint()
        if held_out.fingerprint() == self._fingerprint:
            raise UserError("The held-out rows are the training rows. Check data.val_path and data.val_split.")
        if config.image_column and not any(config.image_column in values for _, values in table.rows):
            raise unknown("column in data.image_column", config.image_column, table.rows[0][1])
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
            for key in ("tool_calls", "reasoning_content", "thinking"):
                if any(row.conversation.messages[turn].get(key) for turn in row.taught):
                    raise UserError(f"{row.name}: SFT trains a message's content only. Write its {key} there, as text.")

    def _parse(self, table: Table) -> list[_Row]:
        rows = []
        for name, values in table.rows:
            with blaming(name):
                rows.append(self._row(name, {key: one for key, one in values.items() if one is not None}, table.folder))
        return rows

    def _row(self, name: str, values: dict[str, Any], folder: Path) -> _Row:
        config = self.config
        wanted = [config.prompt_column] if config.prompt_column else PROMPT_COLUMNS
        column = next((key for key in wanted if key in values), None)
        if column is None:
            raise UserError(
                f"no value in the column {' or '.join(wanted)}. "
                f"Add one, or set data.prompt_column to one of {', '.join(values)}."
            )
        image_columns = [config.image_column] if config.image_column else ["image", "images"]
        _refuse_unread(values, {column, *image_columns, "video", "videos", *config.reward_columns}, folder)
        images = [image for key in image_columns for image in _listed(values.get(key))]
        videos = [*([values["video"]] if values.get("video") else []), *_listed(values.get("videos"))]

        prompt = values[column]
        conversation = Conversation.parse(prompt, images, videos, folder)
        messages = conversation.messages
        asked = len(messages)
        if config.completion_column in values:
            completion = values[config.completion_column]
            if not isinstance(completion, list | dict):
                completion = {"role": "assistant", "content": str(completion)}
            messages += [parse_message(message, folder) for message in _listed(completion)]
        first_taught = asked if len(messages) > asked else 1
        taught = [turn for turn in range(first_taught, len(messages)) if messages[turn]["role"] == "assistant"]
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
            (up_to(whole, turn), message_text(whole.messages[turn])) for turn in row.taught
        ]
        return Task(row.name, up_to(whole, row.asked), dict.fromkeys(self._columns) | row.columns, demonstrations)


def _refuse_unread(values: dict[str, Any], read: Collection[str], folder: Path) -> None:
    """A column that is plainly meant for the model is used or refused, never ignored."""
    for key, value in values.items():
        if key in read or (key in UNREAD_COLUMNS and not value):
            continue
        if key in UNREAD_COLUMNS:
            remedy = "Remove it, or set"
        elif looks_like_media(key, value, folder):
            remedy = f"Set data.image_column={key} to show it images from there, or"
        else:
            continue
        raise UserError(
            f"the model would not see the column '{key}'. {remedy} data.reward_columns=[{key}] to keep it for rewards."
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _hold_out(table: Table, count: int) -> tuple[Table, Table]:
    if count >= len(table.rows):
        raise UserError(f"data.holdout={count} leaves none of the {len(table.rows)} rows to train on.")
    held = set(sorted(range(len(table.rows)), key=lambda index: derive_seed("holdout", index))[:count])
    parts = ([row for index, row in enumerate(table.rows) if (index in held) == side] for side in (False, True))
    training, held_out = (Table(rows, table.folder) for rows in parts)
    return training, held_out
