"""Reads the command line and YAML files into layers: flat maps from a dotted key to a value."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vla_rl.config.schema import Config
from vla_rl.errors import UserError, one_line, unknown

SECTIONS = {name: type(value) for name, value in vars(Config()).items() if dataclasses.is_dataclass(value)}


class Value(NamedTuple):
    """A value as YAML reads it, and as it was typed: a text setting takes `007` or `no` as they stand."""

    parsed: Any
    text: str | None = None


Layer = dict[str, Value]


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 1e-6 as text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_arguments(arguments: Sequence[str]) -> Layer:
    layer: Layer = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key or key.startswith("-"):
            raise UserError(f"'{argument}' is not a setting. Write key=value, such as steps=10, or see --help.")
        try:
            parsed = yaml.load(text, _Loader)
        except (yaml.YAMLError, ValueError):
            parsed = text  # Free text, such as a prompt. A setting of another type refuses it by name.
        _put(layer, key, Value(parsed, text))
    return layer


def read_yaml(path: Path) -> Layer:
    try:
        content = path.read_bytes()
        parsed, typed = yaml.load(content, _Loader), yaml.load(content, yaml.BaseLoader)
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read the settings in {path}: {one_line(error)}") from error
    if not isinstance(parsed, dict | None):
        raise UserError(f"{path} must hold lines of 'key: value'.")
    layer: Layer = {}
    for key, value in (parsed or {}).items():
        if key != "versions":
            _put(layer, str(key), Value(value, _as_typed(typed, key)), typed.get(key))
    return layer


def as_layer(settings: dict[str, Any]) -> Layer:
    layer: Layer = {}
    for key, value in settings.items():
        _put(layer, key, Value(value))
    return layer


def _as_typed(typed: Any, key: Any) -> str | None:
    text = typed.get(key) if isinstance(typed, dict) else None
    return text if isinstance(text, str) else None


def _put(layer: Layer, key: str, value: Value, typed: Any = None) -> None:
    if key in SECTIONS and isinstance(value.parsed, dict):
        for name, inner in value.parsed.items():
            _put(layer, f"{key}.{name}", Value(inner, _as_typed(typed, name)))
        return
    if key in SECTIONS and hasattr(SECTIONS[key], "name"):
        key += ".name"
    layer.pop(key, None)  # The last of a repeated key wins, also over keys that it overlaps.
    layer[key] = value


def text_of(layer: Layer, key: str) -> str | None:
    """The value of a text setting, or None if it is unset or null."""
    parsed, text = layer.get(key, Value(None))
    if parsed is None and text in (None, "", "null"):
        return None
    return str(parsed) if text is None else text


def recipe_folder() -> Path:
    here = Path(__file__).parent
    return here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "configs"


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(recipe_folder().glob("*.yaml"))}


def find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name not in recipes():
        raise unknown("config file or recipe", name, recipes())
    return recipes()[name]


def section_of(key: str) -> str:
    return key.partition(".")[0]
