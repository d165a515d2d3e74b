"""The `meta/` folder, in one form for all versions: features, instructions, and where each episode's files are."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.data_backends.lerobot.files import Places, open_table, refuse_pointer
from vla_rl.data_backends.tables import read_table
from vla_rl.errors import UserError

log = logging.getLogger(__name__)

VERSIONS = ("v2.0", "v2.1", "v3.0")
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


@dataclass
class Entry:
    """One object of a metadata file."""

    name: str
    """How messages refer to it."""
    values: dict[str, Any]

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
            raise self.wrong(key, "a number, 0 or above")
        return value

    def whole(self, key: str) -> int:
        if self.number(key) % 1:
            raise self.wrong(key, "a whole number")
        return int(self.values[key])

    def text(self, key: str) -> str:
        if not isinstance(self.values.get(key), str):
            raise self.wrong(key, "text")
        return self.values[key]

    def wrong(self, key: str, kind: str) -> UserError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return UserError(f"{self.name}: '{key}' {found}, and must be {kind}. Mend it, or download the file again.")


class Metadata:
    """Totals, splits, shapes, codecs and statistics are never relied on, since published ones are often wrong."""

    def __init__(self, root: Path) -> None:
        self._root = root
        path = root / "meta/info.json"
        if not path.is_file():
            inner = next(root.glob("*/meta/info.json"), None)
            remedy = f"Did you mean {inner.parents[1]}?" if inner else "Give the folder that holds meta/ and data/."
            raise UserError(f"{root} is not a LeRobot dataset: it has no meta/info.json. {remedy}")
        self._info = info = Entry(str(path), self._json("info.json")[0].values)
        version = info.text("codebase_version")
        if version not in VERSIONS:
            raise UserError(
                f"{path}: unknown codebase_version '{version}'. Convert the dataset to one of {', '.join(VERSIONS)}."
            )
        self.shares_files = version == "v3.0"
        """Whether a table or a video holds many episodes."""
        self.fps = info.number("fps")
        if not self.fps:
            raise info.wrong("fps", "above 0")
        self.robot = info.text("robot_type") if info.values.get("robot_type") else None
        features = info.values.get("features")
        if not isinstance(features, dict) or not all(isinstance(one, dict) for one in features.values()):
            raise info.wrong("features", "a map from each key to its dtype and shape")
        self.features: dict[str, dict[str, Any]] = features
        episodes = list(self._episode_tables()) if self.shares_files else self._json("episodes.jsonl")
        self.episodes = _by_index(episodes, "episode_index")
        if isinstance(total := info.values.get("total_episodes"), int) and total > len(self.episodes):
            log.warning("%s declares %d episodes, but only %d are listed beside it.", path, total, len(self.episodes))
        tasks = list(self._task_table()) if self.shares_files else self._json("tasks.jsonl")
        self.instructions = {index: entry.text("task") for index, entry in _by_index(tasks, "task_index").items()}

    def names(self, key: str | None, count: int) -> list[str]:
        """Of a feature's dimensions."""
        names = list(_flattened(self.features.get(key or "", {}).get("names")))
        return names if len(names) == len(set(names)) == count else [str(index) for index in range(count)]

    def table_places(self, episode: int) -> Places:
        return self._places("data_path", episode, "data", "")

    def lists_video(self, episode: int, key: str) -> bool:
        return not self.shares_files or self.episodes[episode].values.get(f"videos/{key}/file_index") is not None

    def video_places(self, episode: int, key: str) -> Places:
        return self._places("video_path", episode, f"videos/{key}", key)

    def video_span(self, episode: int, key: str) -> tuple[float, float]:
        """The seconds of its file that an episode is said to take."""
        if not self.shares_files:
            return 0.0, math.inf
        entry = self.episodes[episode]
        return entry.number(f"videos/{key}/from_timestamp"), entry.number(f"videos/{key}/to_timestamp")

    def _places(self, kind: str, episode: int, prefix: str, key: str) -> Places:
        """By the declared template and then by the standard one, since converted datasets often declare it wrongly."""
        if self.shares_files:
            entry = self.episodes[episode]
            options = [{field: entry.whole(f"{prefix}/{field}") for field in ("chunk_index", "file_index")}]
        else:
            size = self._info.whole("chunks_size") if self._info.values.get("chunks_size") else 1000
            options = [{"episode_chunk": episode // size}, {"episode_chunk": 0}]
        places = []
        for template in (self._info.values.get(kind), (V3_PATHS if self.shares_files else V2_PATHS)[kind]):
            for fields in options:
                try:
                    places.append(template.format(episode_index=episode, video_key=key, **fields))  # type: ignore[union-attr]
                except (AttributeError, LookupError, TypeError, ValueError):
                    continue  # The standard template always formats, and a file that is not found is an error.
        return list(dict.fromkeys(places))

    def _file(self, name: str) -> Path:
        path = self._root / "meta" / name
        if not path.is_file() or not path.stat().st_size:
            raise UserError(f"{path} is missing or empty. Download or copy the dataset's whole meta folder.")
        return path

    def _json(self, name: str) -> list[Entry]:
        path = self._file(name)
        refuse_pointer(path)
        return [Entry(*row) for row in read_table("data.path", str(path), "train", None).rows]

    def _episode_tables(self) -> Iterator[Entry]:
        paths = sorted(self._root.glob("meta/episodes/chunk-*/file-*.parquet"))
        for path in paths or [self._file("episodes/chunk-000/file-000.parquet")]:
            yield from _table_entries(path)

    def _task_table(self) -> Iterator[Entry]:
        for entry in _table_entries(self._file("tasks.parquet")):
            # The text is a pandas index, which early writers left unnamed.
            entry.values.setdefault("task", entry.values.get("__index_level_0__"))
            yield entry


def _table_entries(path: Path) -> list[Entry]:
    with open_table(path) as file:
        rows = file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pylist()
    if not rows:
        raise UserError(f"{path} has no rows. Record an episode, or download the file again.")
    return [Entry(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)]


def _by_index(entries: list[Entry], key: str) -> dict[int, Entry]:
    found: dict[int, Entry] = {}
    for entry in entries:
        if (first := found.setdefault(entry.whole(key), entry)).values != entry.values:
            raise UserError(f"{entry.name} repeats the {key} of {first.name}. Remove or renumber one of them.")
    return dict(sorted(found.items()))


def _flattened(names: Any) -> Iterator[str]:
    if isinstance(names, dict) and all(isinstance(place, int) for place in names.values()):
        names = sorted(names, key=names.__getitem__)
    if isinstance(names, str):
        yield names
    elif isinstance(names, dict | list):
        for inner in names.values() if isinstance(names, dict) else names:
            yield from _flattened(inner)
