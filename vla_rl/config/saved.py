"""The settings that a run was saved with: writing them, finding them, and comparing them with new ones."""

import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from vla_rl import __version__
from vla_rl.config.layers import Layer, read_yaml
from vla_rl.config.schema import ABOUT_ONE_COMMAND, Config
from vla_rl.config.typed import settings
from vla_rl.config.yaml_text import SAVED_MARK, written
from vla_rl.errors import UserError

CONFIG_FILE = "config.yaml"


def to_yaml(config: Config) -> str:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
    tree = _plain(dataclasses.asdict(config)) | {"versions": {"vla_rl": __version__, **versions}}
    return written({key: value for key, value in tree.items() if key not in ABOUT_ONE_COMMAND})


def is_a_run_s(path: Path) -> bool:
    """Whether a file of settings was saved by a run, or lies in one."""
    in_a_run = any((path.parent / name).exists() for name in ("checkpoints", "state.json", "metrics.jsonl"))
    return (in_a_run and path.name == CONFIG_FILE) or SAVED_MARK.encode() in path.read_bytes()


def read_saved(key: str, folder: str | Path) -> Layer:
    """The settings of the run or checkpoint that `key=folder` names."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise UserError(f"{key}={folder}: there is no such folder. Give a run's folder or one of its checkpoints.")
    if not (path / CONFIG_FILE).is_file():
        raise UserError(
            f"{key}={folder} is not a run or a checkpoint: it has no {CONFIG_FILE}. "
            "For a model's folder, use adapter.model= instead."
        )
    return read_yaml(path / CONFIG_FILE)


def changed_settings(saved: Layer, config: Config, only: tuple[str, ...] = ("",)) -> list[str]:
    """The differences that would make `config` another run than the saved one, in words. `only` holds prefixes."""
    return [
        f"{key} was {saved[key].parsed} and is now {value}"
        for key, value, _, rules in settings(config)
        if key in saved and key.startswith(only) and not rules.get("free")
        if not _same(saved[key].parsed, _plain(value))
    ]


def _plain(value: Any) -> Any:
    """As it reads back from a file: a plugin's settings may hold tuples or paths."""
    return json.loads(json.dumps(value, default=str))


def _same(old: Any, new: Any) -> bool:
    """Equal, or the same file name in a new place when the old place is gone, so that a project can move."""
    if isinstance(old, dict) and isinstance(new, dict):
        return len(old) == len(new) and all(
            any(_same(key, other) and _same(value, new[other]) for other in new) for key, value in old.items()
        )
    if isinstance(old, str) and isinstance(new, str) and old.startswith("/") and Path(old).name == Path(new).name:
        old_place, new_place = (Path(re.sub(r"\.py:\w+$", ".py", name)) for name in (old, new))
        return not old_place.exists() or old_place.resolve() == new_place.resolve()
    return old == new
