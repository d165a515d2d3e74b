"""`data=mix`: several datasets, each drawn with a share of its own."""

import bisect
import dataclasses
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.layers import as_layer
from vla_rl.config.schema import Config, DataConfig, setting
from vla_rl.config.typed import apply_layer, settings
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.errors import UserError, blaming, unknown
from vla_rl.plugins import BUILT_IN, load_plugin
from vla_rl.records import Robot, Task
from vla_rl.seeds import derive_seed

EXAMPLE = "data.sources='[{path: a, weight: 2}, {path: b}]'"
# An epoch is shuffled as an array of 8 bytes a draw.
LONG_EPOCH = 50_000_000
LONGEST_EPOCH = 500_000_000


@dataclass
class MixConfig(DataConfig):
    # Free so that a source may move. The fingerprint covers all that may not change.
    sources: list[Any] = setting(
        [], "Maps of a backend's settings, plus weight and label: [{path: a, weight: 2}, {path: b}].", free=True
    )

    def __post_init__(self) -> None:
        """Paths become absolute, as `data.path` does, so that a saved run finds them from any folder."""
        self.sources = [
            {key: _anchored(key, value) for key, value in source.items()} if isinstance(source, dict) else source
            for source in self.sources
        ]


@dataclass
class _Source:
    data: DataBackend
    weight: float
    label: str

    def labelled(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return LazyTasks(len(tasks), lambda index: dataclasses.replace(tasks[index], label=self.label))


class Mix(DataBackend):
    """An epoch repeats each source as often as its weight asks, so a uniform shuffle of it draws the right shares."""

    Config = MixConfig
    default_validation_count = 1000

    def __init__(self, config: MixConfig) -> None:
        super().__init__(config)
        if not config.sources:
            raise UserError(f"data=mix needs a list of datasets, such as {EXAMPLE}.")
        # Every map is checked before any dataset is read, which may take minutes.
        checked = []
        for place, source in enumerate(config.sources):
            with blaming(_source_name(place, source)):
                checked.append(_checked(source))
        self._sources = []
        for place, ((backend, own, weight), label) in enumerate(zip(checked, _labels(config.sources), strict=True)):
            with blaming(_source_name(place, config.sources[place])):
                self._sources.append(_Source(backend(own), weight, label))
        self._tasks = [source.labelled(source.data.training()) for source in self._sources]
        self._starts = [0, *accumulate(_draws(self._sources, [len(tasks) for tasks in self._tasks]))]
        self.workers = max(source.data.workers for source in self._sources)

    def training(self) -> Sequence[Task]:
        return LazyTasks(self._starts[-1], self._task)

    def held_out(self) -> Sequence[Task]:
        parts = [source.labelled(source.data.held_out()) for source in self._sources]
        owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        places = np.concatenate([np.arange(len(part)) for part in parts])
        order = np.argsort(places, kind="stable")
        return LazyTasks(len(order), lambda index: parts[owners[order[index]]][int(places[order[index]])])

    def trajectories(self) -> Sequence[Sequence[Task]]:
        parts = [[source.labelled(tasks) for tasks in source.data.trajectories()] for source in self._sources]
        return [tasks for turn in zip_longest(*parts) for tasks in turn if tasks is not None]

    def robots(self) -> Sequence[Robot]:
        return [robot for source in self._sources for robot in source.data.robots()]

    def columns(self) -> Collection[str]:
        """Those of every source, since a reward function is called on all tasks."""
        first, *others = (source.data.columns() for source in self._sources)
        return [key for key in first if all(key in columns for columns in others)]

    def check_demonstrations(self) -> None:
        for source in self._sources:
            with blaming(f"data.sources, {source.label}"):
                source.data.check_demonstrations()

    def fingerprint(self) -> str:
        fixed = [
            {one.key: one.value for one in settings(source.data.config) if not one.rules.get("free")}
            for source in self._sources
        ]
        parts = " + ".join(source.data.fingerprint() for source in self._sources)
        return f"{parts}; weights and settings {derive_seed(json.dumps([self._starts, fixed])):x}"

    def _task(self, index: int) -> Task:
        place = bisect.bisect_right(self._starts, index) - 1
        tasks, draws = self._tasks[place], self._starts[place + 1] - self._starts[place]
        # Scaling, where a remainder would not, spreads the tasks that get one more draw over the whole source.
        return tasks[(index - self._starts[place]) * len(tasks) // draws]


def _anchored(key: Any, value: Any) -> Any:
    if str(key).endswith("path") and isinstance(value, str) and value and Path(value).expanduser().exists():
        return str(Path(value).expanduser().absolute())
    return value


def _source_name(place: int, source: Any) -> str:
    known = isinstance(source, dict) and (source.get("label") or source.get("path") or source.get("name"))
    return f"data.sources, source {place + 1}" + (f" ({known})" if known else "")


def _checked(source: Any) -> tuple[type[DataBackend], DataConfig, float]:
    """One source's backend, settings and weight."""
    if not isinstance(source, dict):
        raise UserError(f"a source must be a map, not {source!r}. Write {EXAMPLE}.")
    weight = source.get("weight", 1)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise UserError(f"weight must be a number above 0, not {weight!r}.")
    if isinstance(source.get("label"), list | dict):
        raise UserError(f"label must be text, not {source['label']!r}.")
    name = str(source.get("name") or ("prompts" if Path(str(source.get("path"))).is_file() else "lerobot"))
    if name not in (names := BUILT_IN["data"].keys() - {"mix"}):
        raise unknown("name", name, names, " A mix takes built-in backends only.")
    backend = load_plugin("data", name)
    valid = ["weight", "label", *(field.name for field in dataclasses.fields(backend.Config))]
    for key in source:
        if key not in valid:
            raise unknown(f"{name} setting", str(key), valid, " Put a space after each colon." * (":" in str(key)))
    own = {f"data.{key}": value for key, value in (source | {"name": name}).items() if key not in ("weight", "label")}
    return backend, apply_layer(Config(data=backend.Config()), as_layer(own)).data, weight


def _labels(sources: Sequence[dict[str, Any]]) -> list[str]:
    given = [None if source.get("label") in (None, "") else str(source["label"]) for source in sources]
    labels: list[str] = []
    for source, label in zip(sources, given, strict=True):
        if label in labels:
            raise UserError(f"data.sources has the label '{label}' twice. Change one.")
        if label is None:
            label = stem = Path(str(source.get("path") or source.get("name"))).resolve().name
            number = 1
            while label in labels or label in given:
                number += 1
                label = f"{stem}-{number}"
        labels.append(label)
    return labels


def _draws(sources: Sequence[_Source], sizes: Sequence[int]) -> list[int]:
    """How many of an epoch's draws each source gets.

    The epoch is the shortest that holds every task, meets the shares to 1%, and draws no task over 10% more often
    than another of its source. The last is given up where it would take more than `LONG_EPOCH` draws.
    """
    weights = np.array([source.weight for source in sources], float)
    shares = weights / weights.sum()
    needed = sizes / shares
    if needed.max() > LONGEST_EPOCH:
        raise UserError(
            f"data.sources: '{sources[needed.argmax()].label}' has so small a weight for its size that it would take "
            f"{needed.max():.2g} draws to see it once. Raise its weight, or select less of it."
        )
    for scale in range(1, 101):
        exact = shares * needed.max() * scale
        draws = exact.round().astype(int)
        even = (draws % sizes == 0) | (draws // sizes >= 10)
        if np.allclose(draws, exact, rtol=0.005) and (even.all() or needed.max() * (scale + 1) > LONG_EPOCH):
            break
    return draws.tolist()
