"""A run's folder: claiming it, and the logs in it. Only the main rank writes."""

import fcntl
import json
import math
import os
from pathlib import Path
from typing import Any

from vla_rl.config.layers import read_yaml
from vla_rl.config.saved import CONFIG_FILE, changed_settings, to_yaml
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, one_line
from vla_rl.trainers import atomic
from vla_rl.trainers.checkpoints import list_checkpoints

LOGS = ("metrics", "samples", "validation")


def to_json(value: Any) -> str:
    """One line of strict JSON: arrays become lists, and NaN and infinity null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(inner) for inner in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(value), default=str)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    @property
    def has_progress(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return bool(list_checkpoints(self.path)) or (metrics.is_file() and metrics.stat().st_size > 0)

    def claim(self, config: Config) -> None:
        """Refuse a folder that holds anything but this same run, or that another job is writing."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot use output={self.path} as a folder: {one_line(error)}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another job is writing output={self.path}. Choose another output.") from error
        except OSError:
            pass  # Some cluster file systems have no locks.

        saved_file = self.path / CONFIG_FILE
        is_run = saved_file.is_file() and b"\nversions:\n  vla_rl:" in saved_file.read_bytes()
        is_empty = all(entry.name.startswith(atomic.SCRATCH) for entry in self.path.iterdir())
        if not (is_run or is_empty) or (self.path / "state.json").exists():
            raise UserError(f"output={self.path} holds files that are not a run. Choose a new or empty folder.")
        if (self.path / "model").exists() and not list_checkpoints(self.path):
            raise UserError(
                f"output={self.path} holds a finished model, but no checkpoint to continue from. Choose another "
                f"output; to train on from that model, set adapter.model={self.path / 'model'}."
            )
        if self.has_progress and (changes := changed_settings(read_yaml(saved_file), config)):
            raise UserError(
                f"output={self.path} holds another run: {'; '.join(changes)}. "
                "Choose another output, or restore those settings to continue it."
            )
        if not self.has_progress:
            self.write_config(config)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def write_config(self, config: Config) -> None:
        atomic.write_file(self.path / CONFIG_FILE, to_yaml(config))

    def rewind(self, step: int) -> None:
        """Drop what was logged after the checkpoint of `step`, since those steps are about to be made again."""
        for name in LOGS:
            if (self.path / f"{name}.jsonl").is_file():
                kept = [row for row in self.read(name) if step and row["step"] <= step]
                atomic.write_file(self.path / f"{name}.jsonl", "".join(f"{to_json(row)}\n" for row in kept))

    def read(self, name: str) -> list[dict[str, Any]]:
        path = self.path / f"{name}.jsonl"
        # A kill can leave half a line, with no newline after it.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.is_file() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON: {one_line(error)}. Remove that line.") from error

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(f"{to_json(row)}\n" for row in rows)
