"""The settings that a run was saved with: writing them, finding them, and comparing them with new ones."""

import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

import yaml

from vla_rl import __version__
from vla_rl.config.layers import Layer, read_yaml
from vla_rl.config.schema import Config
from vla_rl.config.typed import settings
from vla_rl.errors import UserError

CONFIG_FILE = "config.yaml"


def to_yaml(config: Config) -> str:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
    tree = _plain(dataclasses.asdict(config)) | {"versions": {"vla_rl": __version__, **versions}}
    # These describe one invocation. Above all, a run cannot vouch for its own code.
    for key in ("config", "run", "trust_code", "prompt", "image", "video"):
        del tree[key]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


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


def changed_settings(saved: Layer, config: Config) -> list[str]:
    """The differences that would make `config` another run than the saved one, in words."""
    return [
        f"{key} was {saved[key].parsed} and is now {value}"
        for key, value, _, rules in settings(config)
        if key in saved and not rules.get("free") and _portable(saved[key].parsed) != _portable(_plain(value))
    ]


def _plain(value: Any) -> Any:
    """As it reads back from a file: a plugin's settings may hold tuples or paths."""
    return json.loads(json.dumps(value, default=str))


def _portable(value: Any) -> Any:
    """Without folder names, so that a project can move. Fingerprints guard the data and the weights themselves."""
    if isinstance(value, dict):
        return {_portable(key): _portable(inner) for key, inner in value.items()}
    return re.sub(r"^/.*/", "", value) if isinstance(value, str) else value
