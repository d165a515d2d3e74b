"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vla_rl.errors import UserError, describe
from vla_rl.plugins import load_plugin
from vla_rl.records import Group

PROVIDED = ("prompts", "completions", "completion_ids", "image_sizes", "trainer_state", "log_metric", "log_extra")
FROM_ADAPTERS = ("model_image_sizes",)


@dataclass
class _Function:
    name: str
    call: Callable[..., Any]
    weight: float

    def __post_init__(self) -> None:
        if not callable(self.call) or inspect.isclass(self.call):
            raise UserError(f"reward={self.name} must be a function, or an object that can be called.")
        parameters = inspect.signature(self.call).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self.takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.takes = {one.name for one in named}
        self.needs: list[Sequence[str]] = [(one.name,) for one in named if one.default is one.empty]
        if hasattr(self.call, "needs_one_of"):
            self.needs.append(self.call.needs_one_of)


class Rewards:
    """The weighted sum of some functions. Each is called once per group, so results do not depend on the ranks."""

    def __init__(self, weights: dict[str, float], columns: Collection[str], steps: int) -> None:
        short = [name.rpartition(":")[2] for name in weights]
        self._functions = [
            _Function(label if short.count(label) == 1 else name, load_plugin("reward", name), weight)
            for label, (name, weight) in zip(short, weights.items(), strict=True)
        ]
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=steps)
        self._loop: asyncio.AbstractEventLoop | None = None
        for function in self._functions:
            for options in function.needs:
                if not set(options) & {*columns, *PROVIDED, *FROM_ADAPTERS}:
                    raise UserError(
                        f"reward={function.name} needs the column {' or '.join(map(repr, options))}, but "
                        f"each part of the data has "
                        f"only {', '.join(columns)}. Add the column, or rename the function's argument."
                    )

    def score(self, group: Group, adapter_columns: dict[str, Any]) -> None:
        """Set the reward of each episode. It stays None where every function returned None or NaN."""
        for function in self._functions:
            arguments = self._arguments(group, adapter_columns)
            values = self._call(
                function, arguments, f"reward={function.name} on {group.task.name}", len(group.episodes)
            )
            for episode, value in zip(group.episodes, values, strict=True):
                episode.rewards[function.name] = value
                if value is not None:
                    episode.reward = (episode.reward or 0.0) + function.weight * value

    def _arguments(self, group: Group, adapter_columns: dict[str, Any]) -> dict[str, Any]:
        task, episodes = group.task, group.episodes
        sizes = [image.size for image in task.observation.images]
        # A copy, so that a function that edits its arguments cannot change the dataset.
        columns = copy.deepcopy({"image_sizes": sizes, **adapter_columns, **task.columns})
        if task.observation.images:
            shown = {"image": task.observation.images[0], "images": task.observation.images}
            columns |= {name: value for name, value in shown.items() if columns.get(name)}
        prompt = columns.pop("prompt", task.observation.text)
        actions = [episode.decisions[-1].action for episode in episodes]
        is_chat = isinstance(prompt, list)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.notes[column] = value

        return {name: [value] * len(episodes) for name, value in columns.items()} | {
            "prompts": [prompt] * len(episodes),
            "completions": [[{"role": "assistant", "content": action}] if is_chat else action for action in actions],
            "completion_ids": [list(getattr(action, "token_ids", ())) for action in actions],
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: group.figures.append((name, float(value))),
            "log_extra": log_extra,
        }

    def _call(self, function: _Function, arguments: dict[str, Any], where: str, count: int) -> list[float | None]:
        try:
            result = function.call(**{k: v for k, v in arguments.items() if function.takes_all or k in function.takes})
            if inspect.isawaitable(result):
                # One loop for the whole run: clients that a function keeps are bound to it.
                self._loop = self._loop or asyncio.new_event_loop()
                result = self._loop.run_until_complete(result)
            result = list(result) if inspect.isgenerator(result) else result
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{where} raised {describe(error)}. Mend it, or return None for a sample that cannot be scored."
            ) from error

        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != count:
            raise UserError(
                f"{where} returned {str(result)[:80]}. It must return a list of {count}, one per completion."
            )
        return [_as_reward(value, where) for value in result]


def _as_reward(value: Any, where: str) -> float | None:
    if value is None:
        return None
    is_number = hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
    if not is_number or math.isinf(value):
        raise UserError(f"{where} returned {str(value)[:80]!r}. A reward must be a finite number, or None.")
    return None if math.isnan(value) else float(value)
