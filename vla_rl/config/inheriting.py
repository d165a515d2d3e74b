"""What a command takes over from a saved run."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from vla_rl.config.layers import Layer, Value, section_of, text_of
from vla_rl.config.rewards import reward_weights
from vla_rl.config.saved import read_saved
from vla_rl.config.schema import EVERYTHING, PLUGINS, Config
from vla_rl.errors import UserError
from vla_rl.objects import is_object
from vla_rl.plugins import names_code

ABOUT_ITS_DATA = {"validation.count", "validation.skip"} | {
    f"data.{key}"
    for key in ("split", "subset", "val_path", "val_split", "holdout", "episodes", "val_episodes", "revision")
}
ABOUT_ONE_COMMAND = {
    *("config", "run", "trust_code", "prompt", "image", "video", "state", "robot", "record", "serve", "port", "show")
}
"""No run saves these, so one that has them was edited."""
SWITCHES = ("trust_remote_code", "unsafe_code", "fetch_urls")
"""At any depth, these let files run code or reach the network."""
RUN_THEIR_DATA = ("code", "code_share")
"""Rewards that run the tests in a data file."""
IMPORT_PATH = re.compile(r".+\.py(:.*)?|[A-Za-z_][\w.]*:[A-Za-z_].*")


def saved_settings(early: Config) -> Layer:
    """Those of the run that `run=` or `init=` names, if either is set."""
    if early.run or not early.init:
        return read_saved("run", early.run) if early.run else {}
    # A run holds its own copy of its starting weights, so it continues without the run that it started from.
    output = Path(early.output or "").expanduser()
    orphaned = early.output and (output / "init").is_dir() and not Path(early.init).expanduser().exists()
    return read_saved("output", output) if orphaned else read_saved("init", early.init)


def inherited(saved: Layer, early: Config, given: Layer, uses: Collection[str]) -> Layer:
    """What `run=` brings, which is nearly everything, or what `init=` brings, which is the adapter."""
    if early.run:
        unused = {*EVERYTHING, "output", "device", "precision"} - set(uses)
        unused |= ABOUT_ONE_COMMAND | ({"rewards"} if "reward" in unused else set())
        if text_of(given, "data.path"):
            unused |= ABOUT_ITS_DATA
        return {key: value for key, value in saved.items() if not {key, section_of(key)} & unused}
    name, saved_name = text_of(given, "adapter.name"), text_of(saved, "adapter.name") or ""
    if name and Path(name).name != Path(saved_name).name:
        return {key: value for key, value in saved.items() if key == "adapter.model"}
    return {key: value for key, value in saved.items() if section_of(key) == "adapter"}


def refuse_saved_code(saved: Layer) -> None:
    """`saved` is what would be taken over and was not typed again."""
    code = [f"{kind}={name}" for kind in PLUGINS if names_code(name := text_of(saved, f"{kind}.name") or "")]
    rewards = reward_weights(saved.get("reward", Value(None)).parsed)
    code += [f"reward={name}" for name in rewards if names_code(name) or name in RUN_THEIR_DATA]
    if "/" in (attention := text_of(saved, "adapter.attention") or ""):  # A kernel on the Hub.
        code.append(f"adapter.attention={attention}")
    for key, value in saved.items():
        if key.removesuffix(".name") not in EVERYTHING:
            code += [
                f"{key}={_typed(leaf)}" if inner == key else f"{key} (with {inner.rpartition('.')[2]}: {_typed(leaf)})"
                for inner, leaf in _leaves(key, value.parsed, set())
                if _is_risky(inner, leaf)
            ]
    if code:
        raise UserError(
            f"The saved run would run code or fetch files: {', '.join(dict.fromkeys(code))}. "
            "If you trust it, type that again or add trust_code=true."
        )


def _typed(value: Any) -> str:
    return "true" if value is True else str(value)


def _is_risky(key: str, value: Any) -> bool:
    if key.rpartition(".")[2] in SWITCHES:
        return bool(value)
    # An env may import what its options name, as Gymnasium does with an id.
    may_import = key.startswith("env.options") or (key.startswith("data.sources") and key.endswith(".name"))
    return isinstance(value, str) and (is_object(value) or (may_import and bool(IMPORT_PATH.fullmatch(value))))


def _leaves(key: str, value: Any, seen: set[tuple[str, int]]) -> Iterator[tuple[str, Any]]:
    """With their dotted keys. YAML's aliases can repeat a list a billion times."""
    if not isinstance(value, dict | list | tuple | set):
        yield key, value
    elif (place := (key.rpartition(".")[2], id(value))) not in seen:
        seen.add(place)
        for name, inner in value.items() if isinstance(value, dict) else ((None, one) for one in value):
            yield from _leaves(key if name is None else f"{key}.{name}", inner, seen)
