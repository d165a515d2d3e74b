"""Merges the layers of settings, in order: defaults, the adapter's, the preset, a saved run, `config=`, arguments."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from vla_rl.config.layers import Layer, Value, as_layer, find_config, read_arguments, read_yaml, text_of
from vla_rl.config.saved import changed_settings, read_saved
from vla_rl.config.schema import PRESETS, Config
from vla_rl.config.typed import apply_layer
from vla_rl.errors import UserError
from vla_rl.plugins import BUILT_IN, anchored, load_plugin, names_code

PLUGINS = ("adapter", "data", "env")
EVERYTHING = (*PLUGINS, "reward")


def load_config(arguments: Sequence[str], uses: Collection[str] = EVERYTHING) -> Config:
    """The settings of one command. Of a saved run's adapter, data, env and reward, only those in `uses` are read."""
    given = read_arguments(arguments)
    if name := text_of(given, "config"):
        given = _stack(read_yaml(find_config(name)), given)
    # Most mistakes show here, before any plugin and its libraries are imported.
    early = apply_layer(Config(), {key: value for key, value in given.items() if _section(key) not in PLUGINS})

    saved = _saved(early)
    layer = _stack(_inherited(saved, early, given, uses), given)
    if not early.trust_code:
        _refuse_saved_code({key: value for key, value in layer.items() if key not in given})

    if not text_of(layer, "adapter.name"):
        raise UserError(
            f"Choose a policy with adapter= ({', '.join(BUILT_IN['adapter'])}), or name a recipe with config=."
        )
    adapter = _plugin_class("adapter", layer)
    preset = as_layer(PRESETS.get(text_of(layer, "loss.name") or "grpo", {}))
    defaults = as_layer(adapter.defaults)
    if early.init and text_of(saved, "data.name") != text_of(defaults, "data.name"):
        defaults.pop("data.name", None)  # Going on from other data with a built-in task would be an accident.
    layer = _stack(_stack(defaults, preset), layer)
    if _names_a_file(layer) and not text_of(layer, "data.name"):
        layer["data.name"] = Value("prompts")

    classes = {kind: _plugin_class(kind, layer) for kind in PLUGINS if text_of(layer, f"{kind}.name")}
    config = apply_layer(Config(**{kind: cls.Config() for kind, cls in classes.items()}), layer)
    if config.reward is None and "data" in classes:
        config.reward = classes["data"].default_reward
    _resolve(config)
    # Saved weights fix these. A run's adapter.model may be given anew, since its weights have a fingerprint.
    key, fixed = ("run", ("lora.", "init")) if early.run else ("init", ("adapter.model",))
    if changes := changed_settings(saved, config, only=fixed):
        raise UserError(f"The weights of {key}= do not fit these settings: {'; '.join(changes)}. Leave them out.")
    return config


def _names_a_file(layer: Layer) -> bool:
    return bool(text_of(layer, "data.path") or text_of(layer, "data.val_path"))


def _section(key: str) -> str:
    return key.partition(".")[0]


def _plugin_class(kind: str, layer: Layer) -> Any:
    name = anchored(text_of(layer, f"{kind}.name") or "")
    cls = load_plugin(kind, name)
    base = type(getattr(Config(), kind))
    if not (isinstance(getattr(cls, "Config", None), type) and issubclass(cls.Config, base)):
        parent = {"adapter": "ModelAdapter", "data": "DataBackend", "env": "Env"}[kind]
        raise UserError(f"{kind}={name} must subclass vla_rl.{parent}, and its Config vla_rl.{base.__name__}.")
    return cls


def _stack(lower: Layer, upper: Layer) -> Layer:
    """`upper` over `lower`. Another source of tasks, or another preset, drops the settings of the one it replaces."""
    stale: set[str] = set()
    old_data, new_data = text_of(lower, "data.name"), text_of(upper, "data.name")
    if _names_a_file(upper):
        stale |= {"env", "data"} if old_data in BUILT_IN["data"] and old_data != "prompts" else {"env"}
    if new_data:
        stale |= {"env", "data"} if old_data and anchored(old_data) != anchored(new_data) else {"env"}
    if text_of(upper, "env.name"):
        stale |= {"data", "reward"}
    old_loss, new_loss = text_of(lower, "loss.name"), text_of(upper, "loss.name")
    if old_loss and new_loss and old_loss != new_loss:
        stale |= {key for preset in PRESETS.values() for key in preset}
    kept = {key: value for key, value in lower.items() if not {key, _section(key)} & stale and key not in upper}
    return kept | upper


def _saved(early: Config) -> Layer:
    if early.run or not early.init:
        return read_saved("run", early.run) if early.run else {}
    # A run holds its own copy of its starting weights, so it continues without the run that it started from.
    output = Path(early.output or "").expanduser()
    orphaned = early.output and (output / "init").is_dir() and not Path(early.init).expanduser().exists()
    return read_saved("output", output) if orphaned else read_saved("init", early.init)


def _inherited(saved: Layer, early: Config, given: Layer, uses: Collection[str]) -> Layer:
    """What `run=` brings, which is nearly everything, or what `init=` brings, which is the adapter."""
    if early.run:
        unused = {*EVERYTHING, "output", "device", "precision"} - set(uses)
        if text_of(given, "data.path"):
            unused |= {
                "data.split",
                "data.subset",
                "data.val_path",
                "data.val_split",
                "data.holdout",
                "validation.count",
            }
        return {key: value for key, value in saved.items() if not {key, _section(key)} & unused}
    name, saved_name = text_of(given, "adapter.name"), text_of(saved, "adapter.name") or ""
    if name and Path(name).name != Path(saved_name).name:
        return {key: value for key, value in saved.items() if key == "adapter.model"}
    return {key: value for key, value in saved.items() if _section(key) == "adapter"}


def _refuse_saved_code(saved: Layer) -> None:
    names = [(kind, text_of(saved, f"{kind}.name") or "") for kind in PLUGINS]
    names += [("reward", name) for name in reward_weights(saved.get("reward", Value(None)).parsed)]
    code = [f"{kind}={name}" for kind, name in names if names_code(name)]
    code += [f"{key}=true" for key, value in saved.items() if key.endswith(".trust_remote_code") and value.parsed]
    if code:
        raise UserError(
            f"The saved run would run code: {', '.join(code)}. If you trust it, type that again or add trust_code=true."
        )


def reward_weights(reward: Any) -> dict[str, float]:
    """Any form of the `reward` setting, as a map from a function's name to its weight."""
    weights: dict[str, float] = {}
    for entry in [] if reward is None else reward if isinstance(reward, list) else [reward]:
        if isinstance(entry, dict) and "name" in entry and set(entry) <= {"name", "weight"}:
            entry = {str(entry["name"]): entry.get("weight", 1.0)}
        for name, weight in entry.items() if isinstance(entry, dict) else [(entry, 1.0)]:
            if not isinstance(name, str) or type(weight) not in (int, float) or not math.isfinite(weight):
                raise UserError(
                    f"Cannot read reward={reward}. Write a name, a list such as reward=[number,format], "
                    "or weights such as 'reward={number: 1, format: 0.2}'."
                )
            if anchored(name) in weights:
                raise UserError(f"reward lists {name} twice. List it once, with a weight.")
            weights[anchored(name)] = float(weight)
    return weights


def _resolve(config: Config) -> None:
    """Fill in the defaults that depend on other settings, and make paths absolute."""
    config.reward = reward_weights(config.reward)
    for kind in PLUGINS:
        section = getattr(config, kind)
        section.name = section.name and anchored(section.name)
        for field in dataclasses.fields(section):
            value = getattr(section, field.name)
            is_place = field.name == "model" or field.name.endswith("path")
            if is_place and isinstance(value, str) and Path(value).expanduser().exists():
                setattr(section, field.name, str(Path(value).expanduser().absolute()))
    config.init = config.init and str(Path(config.init).expanduser().absolute())
    if config.optim.lr is None:
        config.optim.lr = (10 if config.trainer.name == "sft" else 1) * (20 if config.lora.rank else 1) / 1e6
    if config.lora.alpha is None and config.lora.rank:
        config.lora.alpha = 2.0 * config.lora.rank


def check_training(config: Config) -> None:
    """Refuse settings that are each valid but cannot train together."""
    rollout, loss, optim = config.rollout, config.loss, config.optim
    sft = config.trainer.name == "sft"
    size_key, size = ("batch_size", config.batch_size) if sft else ("rollout.groups", rollout.groups)
    mistakes = {
        "run= is for validate, predict and export. Use output= to continue a run, or init= to start from one.": (
            config.run
        ),
        "prompt=, image= and video= are for predict. Train on a file with data.path=.": (
            config.prompt is not None or config.image or config.video
        ),
        "trainer=sft needs demonstrations: give data.path= in place of env=.": sft and config.env.name,
        "trainer=sft has no KL or entropy term. Remove loss.kl and loss.entropy.": sft and (loss.kl or loss.entropy),
        f"Choose a reward: reward= takes {', '.join(BUILT_IN['reward'])} or file.py:function.": (
            config.data.name and not (sft or config.reward)
        ),
        f"trainer.minibatches={config.trainer.minibatches} must not exceed {size_key}={size}.": (
            config.trainer.minibatches > size
        ),
        "rollout.min_new_tokens must not exceed rollout.max_new_tokens.": (
            rollout.min_new_tokens > rollout.max_new_tokens
        ),
        "rollout.top_k=1 makes all samples of a group equal. Use 0, or 2 and more.": rollout.top_k == 1,
        "loss.kl_target needs a starting coefficient: set loss.kl above 0.": loss.kl_target and not loss.kl,
        "lora.targets needs lora.rank above 0.": config.lora.targets and not config.lora.rank,
        "optim.decay_steps must exceed optim.warmup_steps.": 0 < optim.decay_steps <= optim.warmup_steps,
    }
    for message, made in mistakes.items():
        if made:
            raise UserError(message)
