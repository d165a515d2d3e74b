"""What files of prompts and files of traces share: their settings, and which columns make up a conversation."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config.schema import DataConfig, setting
from vla_rl.data_backends.conversation import Conversation, parse_message
from vla_rl.data_backends.media import looks_like_media
from vla_rl.data_backends.tables import Table, read_table
from vla_rl.errors import UserError, unknown
from vla_rl.seeds import derive_seed

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
UNREAD_COLUMNS = ("audio", "audios", "chat_template_kwargs")


@dataclass
class RowConfig(DataConfig):
    path: str | None = setting(None, "A JSONL, JSON or Parquet file, a datasets folder or a Hub id.", free=True)
    split: str = setting("train", "Of a folder or Hub dataset.", free=True)
    subset: str | None = setting(None, "The Hub dataset's configuration, such as main.", free=True)
    val_path: str | None = setting(None, "Held-out rows, in the same forms as data.path.", free=True)
    val_split: str | None = setting(None, "The held-out split of a folder or Hub dataset.", free=True)
    holdout: int = setting(0, "Hold this many rows of data.path out, the same for every seed.", low=0, free=True)
    prompt_column: str | None = setting(None, "Unset: the first of prompt, messages, question and problem.")
    completion_column: str = setting("completion", "What is trained on, unless the prompt holds assistant turns.")
    image_column: str | None = setting(None, "Unset: image and images.")
    reward_columns: list[str] = setting(
        [], "Columns of media or tools that are for rewards, not for the model.", free=True
    )
    video_fps: float = setting(2.0, "Frames taken from each second of a video.", above=0)
    video_frames: int = setting(32, "The most frames of a video; the rate is halved until they fit.", low=2)


class Reading(NamedTuple):
    conversation: Conversation
    column: str
    """That holds the prompt."""
    asked: int
    """How many of the messages come from it."""
    turns: list[int]
    """The assistant's messages that are trained on."""


def read_parts(config: RowConfig) -> tuple[Table, Table]:
    """The rows of `data.path`, and those of `data.val_path` or `data.val_split`."""
    if not config.path:
        raise UserError(f"data={config.name} needs data.path: a file, a folder or a Hub id.")
    table = read_table("data.path", config.path, config.split, config.subset)
    if config.image_column and not any(config.image_column in values for _, values in table.rows):
        raise unknown("column in data.image_column", config.image_column, table.rows[0][1])
    if not (config.val_path or config.val_split):
        return table, Table([], table.folder)
    if config.holdout:
        raise UserError("Set data.holdout, or data.val_path and data.val_split, but not both.")
    held_out = read_table("data.val_path", config.val_path or config.path, config.val_split or "train", config.subset)
    if len(held_out.rows) == len(table.rows) and held_out.fingerprint() == table.fingerprint():
        raise UserError("The held-out rows are the training rows. Check data.val_path and data.val_split.")
    return table, held_out


def held_out_indices(size: int, count: int, what: str) -> set[int]:
    if count >= size:
        raise UserError(f"data.holdout={count} leaves none of the {size} {what} to train on.")
    return set(sorted(range(size), key=lambda index: derive_seed("holdout", index))[:count]) if count else set()


def read_conversation(config: RowConfig, values: dict[str, Any], folder: Path) -> Reading:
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

    conversation = Conversation.parse(values[column], images, videos, folder)
    conversation.tools = [] if "tools" in config.reward_columns else _tools(values.get("tools"))
    messages, asked = conversation.messages, len(conversation.messages)
    if config.completion_column in values:
        completion = values[config.completion_column]
        if not isinstance(completion, list | dict):
            completion = {"role": "assistant", "content": str(completion)}
        messages += [parse_message(message, folder) for message in _listed(completion)]
    first = asked if len(messages) > asked else 1
    turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
    return Reading(conversation, column, asked, turns)


def _tools(value: Any) -> list[dict[str, Any]]:
    try:
        tools = _without_nulls(json.loads(value) if isinstance(value, str) and value else value or [])
        if isinstance(tools, list) and all(isinstance(tool.get("function", tool)["name"], str) for tool in tools):
            return tools
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise UserError(f"tools must be a list of JSON schemas of functions, each with a name, not {str(value)[:80]}.")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every schema the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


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
