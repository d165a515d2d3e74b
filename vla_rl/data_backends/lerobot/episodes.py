"""The numbers of recorded episodes, out of the Parquet tables and into memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute

from vla_rl.data_backends.lerobot.files import Folder, Places, open_table
from vla_rl.data_backends.lerobot.metadata import Metadata
from vla_rl.errors import UserError, blaming

LEAVE_OUT = "Mend the episode, or leave it out with data.episodes."


@dataclass
class Recorded:
    """One episode without its pictures. Each array has one row per frame."""

    index: int
    states: np.ndarray
    actions: np.ndarray
    instructions: list[str]
    timestamps: np.ndarray
    table: Path
    rows: np.ndarray
    """Where the frames are in `table`."""

    def __len__(self) -> int:
        return len(self.actions)


def read_episodes(
    folder: Folder, metadata: Metadata, indices: Sequence[int], action: str, state: str | None
) -> list[Recorded]:
    """In the order of `indices`. Each table is read once, however many of the episodes it holds."""
    by_table: dict[Places, list[int]] = {}
    for index in indices:
        by_table.setdefault(tuple(metadata.table_places(index)), []).append(index)
    found: dict[int, Recorded] = {}
    for (places, wanted), path in zip(by_table.items(), folder.find_each(list(by_table)), strict=True):
        if path is None:
            raise UserError(
                f"Episode {wanted[0]} has no table: {folder.root / places[0]} is missing. "
                "Download it, or choose other episodes with data.episodes."
            )
        found |= {episode.index: episode for episode in _read_table(path, metadata, wanted, action, state)}
    episodes = [found[index] for index in indices]
    for episode in episodes:
        for key, own, first in (
            (action, episode.actions, episodes[0].actions),
            (state, episode.states, episodes[0].states),
        ):
            if own.shape[1] != first.shape[1]:
                raise UserError(
                    f"{episode.table}, episode {episode.index}: '{key}' has {own.shape[1]} dimensions, "
                    f"and in episode {episodes[0].index} it has {first.shape[1]}. {LEAVE_OUT}"
                )
    return episodes


def _read_table(
    path: Path, metadata: Metadata, wanted: Sequence[int], action: str, state: str | None
) -> Iterator[Recorded]:
    with open_table(path) as file:
        present = file.schema_arrow.names
        for setting, key in (("action", action), ("state", state)):
            if key and key not in present:
                raise UserError(f"{path} has no column '{key}'. Set data.{setting} to one of {', '.join(present)}.")
        keys = {action, state, "timestamp", "task_index", "episode_index", "frame_index"}
        table = file.read([key for key in present if key in keys], use_threads=False).combine_chunks()
    for index, rows in zip(wanted, _rows(path, table, metadata, wanted), strict=True):
        with blaming(f"{path}, episode {index}"):
            length = metadata.episodes[index].whole("length") if metadata.shares_files else len(rows)
            if not len(rows):
                raise UserError(f"the table has no frames of it. {LEAVE_OUT}")
            if len(rows) != length:
                raise UserError(
                    f"the table has {len(rows)} of its frames, and meta/episodes says {length}. {LEAVE_OUT}"
                )
            own = table.take(rows)
            timed = "timestamp" in present
            yield Recorded(
                index,
                _numbers(own, state, np.float32) if state else np.empty((length, 0), np.float32),
                _numbers(own, action, np.float32),
                _instructions(own, metadata, index),
                _numbers(own, "timestamp", np.float64)[:, 0] if timed else np.arange(length) / metadata.fps,
                path,
                rows,
            )


def _rows(path: Path, table: pyarrow.Table, metadata: Metadata, wanted: Sequence[int]) -> list[np.ndarray]:
    """The rows of each wanted episode, in the order of its frames."""
    order = np.arange(len(table))
    if not len(table):
        return [order for _ in wanted]
    with blaming(str(path)):
        if "frame_index" in table.column_names:
            order = np.argsort(_numbers(table, "frame_index", np.float64)[:, 0], kind="stable")
        if not metadata.shares_files:
            return [order for _ in wanted]
        if "episode_index" not in table.column_names:
            raise UserError("there is no column 'episode_index' to tell its episodes apart. Add one.")
        owners = _numbers(table, "episode_index", np.float64)[:, 0]
    order = order[np.argsort(owners[order], kind="stable")]
    starts, ends = (np.searchsorted(owners[order], wanted, side) for side in ("left", "right"))
    return [order[start:end].copy() for start, end in zip(starts, ends, strict=True)]


def _numbers(table: pyarrow.Table, key: str, dtype: type[np.floating]) -> np.ndarray:
    """[rows, dimensions], read-only, from a column of numbers or of lists of them, fixed, variable or nested."""
    values = table[key].combine_chunks()
    if isinstance(values, pyarrow.ExtensionArray):
        values = values.storage
    while hasattr(values.type, "value_type") and not pyarrow.types.is_dictionary(values.type):
        lengths = pyarrow.compute.list_value_length(values).fill_null(0).to_numpy()
        if (odd := np.flatnonzero((lengths != lengths.max()) | (lengths == 0))).size:
            frame = odd[0] * len(table) // len(lengths)
            raise UserError(f"'{key}' is empty or shorter than the others at frame {frame}. {LEAVE_OUT}")
        values = values.flatten()
    kinds = (pyarrow.types.is_floating, pyarrow.types.is_integer, pyarrow.types.is_boolean)
    if not any(is_kind(values.type) for is_kind in kinds):
        raise UserError(f"'{key}' holds {values.type}, not numbers. Check data.action and data.state.")
    with np.errstate(over="ignore"):
        numbers = values.to_numpy(zero_copy_only=False).astype(dtype).reshape(len(table), -1)
    if not np.isfinite(numbers).all():
        frame, dimension = np.argwhere(~np.isfinite(numbers))[0]
        kind = "NaN" if np.isnan(numbers[frame, dimension]) else "infinite"
        raise UserError(f"'{key}' is {kind} at frame {frame}, dimension {dimension}. {LEAVE_OUT}")
    numbers.flags.writeable = False
    return numbers


def _instructions(table: pyarrow.Table, metadata: Metadata, episode: int) -> list[str]:
    if "task_index" not in table.column_names:
        tasks = metadata.episodes[episode].values.get("tasks")
        if not (isinstance(tasks, list) and len(tasks) == 1 and isinstance(tasks[0], str)):
            raise UserError("it has no column 'task_index', and not exactly one task in the metadata. Add either.")
        return tasks * len(table)
    indices = _numbers(table, "task_index", np.float64)[:, 0].astype(int).tolist()
    if missing := set(indices) - metadata.instructions.keys():
        raise UserError(f"its task_index {min(missing)} is not among the tasks in meta/. Add that instruction there.")
    return [metadata.instructions[index] for index in indices]
